"""Guards against telemetry, overwritten inputs, corrupt models and evaluation on a model's own predictions."""

import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
from conftest import MODEL_NAME, ODE_PATH, ROOT, assert_same_notes

import keras_notes as kn
from keras_notes.cli import main
from keras_notes.core import checksums, registry
from keras_notes.errors import LabelError, LabelWarning, ModelError, OptionError
from keras_notes.runtime.loading import load_graph

TINY_MODEL_DIRECTORY = ROOT / "tests" / "format_1" / "tiny"


@pytest.fixture(autouse=True)
def _set_up_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "takes").mkdir()
    shutil.copy(ODE_PATH, "takes/take.flac")


@pytest.mark.parametrize(
    "command",
    [
        ["-m", "keras_notes", "transcribe", "takes"],
        ["-m", "keras_notes", "listen", "--stdin", "--sample-rate", "16000"],
        [ROOT / "examples/robot/listen.py", ROOT / "zoo/piano/model.onnx"],
    ],
    ids=["transcribe", "listen", "robot"],
)
def test_onnx_runtime_stores_no_device_id(tmp_path, command):
    """Use a minimal environment, because ONNX Runtime disables telemetry when it detects CI variables."""
    (home_directory := tmp_path / "home").mkdir()
    environment = {"HOME": str(home_directory), "PYTHONPATH": os.environ.get("PYTHONPATH", "")}
    subprocess.run([sys.executable, *command], env=environment, input=bytes(6400), check=True, capture_output=True)
    assert not list(home_directory.rglob("*"))


@pytest.mark.parametrize("output_format", ["mid", "csv"])
@pytest.mark.parametrize(
    ("labelling_model", "evaluated_model"),
    [(MODEL_NAME, MODEL_NAME), (registry.DEFAULT_MODEL, MODEL_NAME), ("melody", "melody"), ("piano", "piano")],
    ids=str,
)
def test_uncorrected_transcription_is_rejected_as_labels(output_format, labelling_model, evaluated_model):
    assert (
        main(["transcribe", "takes", "--model", labelling_model, "--format", output_format, "--out-dir", "takes"]) == 0
    )
    with pytest.raises(LabelError, match="take.flac are, note for note, a model's own"):
        kn.evaluate("takes", evaluated_model)
    with pytest.raises(LabelError, match="note for note"):
        kn.finetune("takes", evaluated_model, out="tuned")


def test_corrected_transcription_is_accepted_as_labels():
    *other_notes, last_note = kn.transcribe(ODE_PATH)
    kn.Notes([*other_notes, replace(last_note, pitch=last_note.pitch + 2)]).save("takes/take.mid")
    assert 0.9 < kn.evaluate("takes")["note_f1"] < 1


def test_uncorrected_contour_is_ignored_when_notes_are_corrected():
    notes = kn.transcribe(ODE_PATH, "melody")
    kn.Notes(notes[1:], notes.contour).save("takes/take.notes.csv")
    with pytest.warns(LabelWarning, match="a model's own"):
        assert set(kn.evaluate("takes", "melody")) == {"note_f1", "note_offset_f1", "recognition_rate"}


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("export mine.keras --out mine.keras", "also an input"),
        ("export mine.keras --out link.onnx", "also an input"),
        ("export mine --out mine/model.weights.h5", "must end in .onnx"),
        ("export mine --out other.pb", "must end in .onnx"),
        ("transcribe takes/take.flac --model mine -o mine/config.json", "also an input"),
        ("transcribe takes/take.flac take.notes.wav --format wav", "also an input"),
        ("finetune takes --model mine --out mine", "also an input"),
        ("prepare --noise takes --out takes", "also an input"),
    ],
)
def test_commands_do_not_overwrite_inputs(tmp_path, capsys, command, cause):
    shutil.copytree(TINY_MODEL_DIRECTORY, "mine")
    shutil.copy(TINY_MODEL_DIRECTORY.with_suffix(".keras"), "mine.keras")
    shutil.copy(ODE_PATH, "take.notes.wav")
    os.symlink("mine.keras", "link.onnx")
    original_contents = {path: path.read_bytes() for path in tmp_path.rglob("*.*")}
    assert main([*command.split(), "--force"]) == 1
    assert cause in capsys.readouterr().err
    assert {path: path.read_bytes() for path in tmp_path.rglob("*.*")} == original_contents


@pytest.mark.parametrize(
    ("name", "load_model"),
    [(registry.WEIGHTS_FILE, kn.zoo.load), (registry.GRAPH_FILE, lambda path: kn.Stream(path, sample_rate=16000))],
)
def test_corrupt_model_file_is_rejected(tmp_path, name, load_model):
    path = shutil.copytree(registry.locate_model(MODEL_NAME), tmp_path / "copy") / name
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 0x40
    path.write_bytes(content)
    with pytest.raises(ModelError, match=f"{name} is damaged: it has changed"):
        load_model(path.parent)


def test_export_into_model_directory_updates_checksum(tmp_path):
    directory = shutil.copytree(TINY_MODEL_DIRECTORY, tmp_path / "mine")
    checksums.record_checksum(directory / registry.GRAPH_FILE)
    assert main(["export", "mine", "--out", "mine/model.onnx", "--force", "--sample-rate", "48000"]) == 0
    assert load_graph(directory).spec.sample_rate == 48000


@pytest.mark.parametrize("name", kn.zoo.names())
def test_zoo_checksums_match_files(name):
    directory = registry.locate_model(name)
    paths = [*sorted(directory.glob("*.onnx")), directory / registry.WEIGHTS_FILE]
    expected_lines = [f"{checksums.compute_sha256(path)}  {path.name}" for path in paths]
    assert (directory / checksums.FILE_NAME).read_text().splitlines() == expected_lines


def test_unknown_keyword_arguments_are_rejected(model):
    for invalid_call in (
        lambda: kn.transcribe(ODE_PATH, channels=2),
        lambda: model.transcribe(ODE_PATH, channels=2),
        lambda: model.export("a.onnx", samplerate=48000),
        lambda: kn.data.from_folder("nowhere", batchsize=2),
        lambda: kn.Notes().to_pretty_midi(audio=ODE_PATH),
    ):
        with pytest.raises(TypeError, match="unexpected keyword argument"):
            invalid_call()
    with pytest.raises(OptionError, match="must end in .onnx"):
        model.export("a.keras", format="onnx")


@pytest.mark.parametrize(
    ("reference_frames", "predicted_frames", "expected_f1"),
    [([3, 6], [4], 2 / 3), ([4], [3, 5], 2 / 3), ([0, 9], [2, 7], 1), ([0], [9], 0)],
)
def test_onset_f1_matches_each_onset_once(reference_frames, predicted_frames, expected_f1):
    piano_rolls = np.zeros((2, 1, 10, 1), "float32")
    piano_rolls[0, 0, reference_frames] = piano_rolls[1, 0, predicted_frames] = 1
    assert float(kn.metrics.OnsetF1()(*piano_rolls)) == pytest.approx(expected_f1)


def test_engraving_in_worker_thread_matches_main_thread(tmp_path, ode_labels):
    ode_labels.save("here.svg", title="Ode")
    with ThreadPoolExecutor() as pool:
        pool.submit(ode_labels.save, "there.svg", title="Ode").result()
    assert (tmp_path / "there.svg").read_bytes() == (tmp_path / "here.svg").read_bytes()


@pytest.mark.parametrize(
    ("pipe_path", "command"),
    [
        ("takes/take.mid", "evaluate takes"),
        ("robot.onnx", "transcribe takes --model robot.onnx"),
        ("mine.keras", "export mine.keras --out a.onnx"),
        ("config.json", "train config.json --out run"),
        ("takes/model.onnx", "transcribe takes/take.flac --model takes"),
    ],
)
def test_named_pipe_is_rejected(capsys, pipe_path, command):
    os.mkfifo(pipe_path)
    assert main(command.split()) == 1
    assert os.path.basename(pipe_path) in capsys.readouterr().err


@pytest.mark.skipif(sys.platform != "linux", reason="other platforms reject non-UTF-8 file names")
def test_transcribe_accepts_non_utf_8_file_name(tmp_path):
    name = os.fsdecode(b"\xe9tude")
    shutil.copy(ODE_PATH, f"takes/{name}.flac")
    format_flags = [f"--format={output_format}" for output_format in ("mid", "musicxml", "svg", "png")]
    command = [sys.executable, "-m", "keras_notes", "transcribe", "takes", *format_flags]
    subprocess.run(command, check=True, env=os.environ | {"PYTHONIOENCODING": "utf-8:strict"}, capture_output=True)
    assert_same_notes(kn.Notes.load(f"{name}.mid"), kn.Notes.load("take.mid"))
    assert ">tude<" in (tmp_path / f"{name}.musicxml").read_text()
