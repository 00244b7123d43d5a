import gc
import os
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
import soundfile

import keras_notes as kn
from keras_notes.cli.training_commands import disable_malloc_trim
from keras_notes.data import corpus
from keras_notes.formats.recording_sources import find_training_subsets

ROOT = Path(__file__).parent.parent
CLIPS_DIRECTORY = ROOT / "examples" / "clips"
ODE_PATH = CLIPS_DIRECTORY / "ode_to_joy.flac"
CHORDS_PATH = ROOT / "examples" / "chords" / "cadence.flac"
MODEL_NAME = "lstmp_80_20"
NOTE_MODEL_NAMES = [MODEL_NAME, "piano"]  # a monophonic and a polyphonic model
SLOWEST_TEST_FILES = ["finetune", "papers", "docs", "models", "training", "fit", "web", "help", "runtime_distribution"]

disable_malloc_trim()  # before TensorFlow starts its threads
os.environ.pop("PYTHONUNBUFFERED", None)  # the commands that tests start buffer their output, as a user's do
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or each process may compile TensorFlow's sources again
# The xdist workers and their subprocesses inherit these. The workers already fill the cores, so thread pools only spin.
for variable_name in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "NUMBA_NUM_THREADS", "TF_NUM_INTRAOP_THREADS"):
    os.environ.setdefault(variable_name, "1")


def pytest_collection_modifyitems(items):
    """Run the slowest files first, so that the xdist workers finish together."""
    ranks = {f"test_{name}": rank for rank, name in enumerate(SLOWEST_TEST_FILES)}
    items.sort(key=lambda item: ranks.get(item.path.stem, len(ranks)))


def pytest_collection_finish():
    gc.freeze()  # the collector needn't traverse the imported modules
    if "tensorflow" in sys.modules:
        from tensorflow.python.util import tf_stack

        # TensorFlow records a stack trace for each graph operation, for error messages: about 15% of the tracing time.
        stack_trace = tf_stack.extract_stack()
        tf_stack.extract_stack = lambda stacklevel=1: stack_trace
        set_graph_optimizer_enabled(False)


def set_graph_optimizer_enabled(is_enabled):
    """Switch Grappler, which takes longer than the few steps of a test. Subprocesses and test_docs.py keep it on."""
    import tensorflow as tf

    tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": not is_enabled})


def get_pitches(notes):
    return [note.pitch for note in notes]


def assert_same_notes(first, second, tolerance_seconds=0.001):
    assert get_pitches(first) == get_pitches(second)
    for a, b in zip(first, second, strict=True):
        assert (a.onset, a.offset) == pytest.approx((b.onset, b.offset), abs=tolerance_seconds)


def load_clips(directory, **options):
    """Return the training clips of `directory`. `options` are those of `corpus.load_recordings`."""
    (recordings,) = find_training_subsets(directory)
    return list(corpus.load_recordings(recordings, **options).values())


def run_python(code, *arguments, **options):
    result = subprocess.run([sys.executable, "-c", code, *arguments], capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.fixture(scope="session")
def ode_samples():
    """The clip's samples at 16 kHz."""
    return soundfile.read(ODE_PATH, dtype="float32")[0]


@pytest.fixture(scope="session")
def ode_labels():
    return kn.Notes.load(ODE_PATH.with_suffix(".notes.csv"))


@pytest.fixture(scope="session")
def ode_transcription():
    return kn.transcribe(ODE_PATH, MODEL_NAME)


@pytest.fixture(scope="session")
def model():
    """Shared between tests, which must not modify its weights."""
    return kn.zoo.load(MODEL_NAME)


@pytest.fixture
def audio_server(tmp_path_factory):
    """A private PulseAudio server, whose only source is the monitor of its only sink."""
    home = tmp_path_factory.mktemp("pulse")
    environment = {**os.environ, "HOME": str(home), "XDG_RUNTIME_DIR": str(home), "PULSE_SERVER": f"unix:{home}/socket"}
    modules = [
        f"module-native-protocol-unix socket={home}/socket auth-anonymous=1",
        "module-null-sink sink_name=room rate=48000 norewinds=1 sink_properties=device.description=Room",
    ]
    command = ["pulseaudio", "-n", "--exit-idle-time=-1", *(f"--load={module}" for module in modules)]

    def wait_for(kind):
        for _ in range(600):
            if subprocess.run(["pactl", "list", "short", kind], env=environment, capture_output=True).stdout:
                return
            time.sleep(0.1)
        pytest.fail(f"no {kind} appeared")

    with subprocess.Popen(command, env=environment, stderr=subprocess.DEVNULL) as server:
        try:
            wait_for("sources")
            yield SimpleNamespace(environment=environment, wait_for=wait_for)
        finally:
            server.terminate()
