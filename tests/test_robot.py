"""examples/robot: the Python and C++ programs match `kn.transcribe`, using only the ONNX file."""

import json
import os
import re
import signal
import subprocess
import sys
import threading
from contextlib import contextmanager
from dataclasses import asdict

import onnx
import pytest
import soundfile
from conftest import CHORDS_PATH, NOTE_MODEL_NAMES, ROOT, assert_same_notes

import keras_notes as kn
from keras_notes.runtime.decoding import Event, events_to_notes

ROBOT_DIRECTORY = ROOT / "examples" / "robot"
PIANO_GRAPH_PATH = ROOT / "zoo" / "piano" / "model.onnx"
AARCH64_LIBRARY_DIRECTORY = "/usr/aarch64-linux-gnu/lib"  # Debian's, for cross-compiling
CORTEX_A72_CPUINFO = "processor: {}\nCPU implementer: 0x41\nCPU architecture: 8\nCPU part: 0xd08\n\n"
TIMEOUT_SECONDS = 300

pytestmark = pytest.mark.skipif(os.name != "posix", reason="the example programs need a POSIX system")


def build_cpp_program(build_directory, root_variable, *options, source_directory=ROBOT_DIRECTORY, name="listen"):
    assert root_variable in os.environ, f"{root_variable} is not set; see .ci/install_programs"
    options = [f"-DONNXRUNTIME_ROOT={os.environ[root_variable]}", "-DCMAKE_CXX_FLAGS=-Werror", *options]
    subprocess.run(["cmake", "-S", source_directory, "-B", build_directory, *options], check=True)
    subprocess.run(["cmake", "--build", build_directory], check=True)
    return build_directory / name


@pytest.fixture(scope="module", params=["python", pytest.param("c++", marks=pytest.mark.full)])
def listen_command(request, tmp_path_factory):
    if request.param == "python":
        return [sys.executable, ROBOT_DIRECTORY / "listen.py"]
    return [build_cpp_program(tmp_path_factory.mktemp("native"), "ONNXRUNTIME_ROOT")]


@pytest.fixture(scope="module")
def chord_samples():
    """Return int16 samples that end in the middle of a hop, while notes are active."""
    return soundfile.read(CHORDS_PATH, dtype="int16")[0][:40_123]


def encode_pcm(samples):
    return samples.astype("<i2").tobytes()


def run_command(command, pcm):
    return subprocess.run(command, input=pcm, capture_output=True, timeout=TIMEOUT_SECONDS)


@contextmanager
def start_process(command):
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as process:
        watchdog = threading.Timer(TIMEOUT_SECONDS, process.kill)
        watchdog.start()
        try:
            yield process
        finally:
            watchdog.cancel()
            process.kill()


def assert_events_match_transcribe(lines, samples, model, sample_rate=16000):
    events = [Event(**json.loads(line)) for line in lines]
    estimated, expected = events_to_notes(events), kn.transcribe(samples, model, sample_rate=sample_rate)
    assert len(events) == 2 * len(expected) > 0
    assert_same_notes(estimated, expected)
    assert [note.velocity for note in estimated] == pytest.approx([note.velocity for note in expected], abs=1)
    assert [note.confidence for note in estimated] == pytest.approx([note.confidence for note in expected], abs=0.002)


def copy_piano_graph(path, **metadata):
    """Copy the piano graph to `path` with `metadata` overridden. A value of None removes its key."""
    graph = onnx.load(PIANO_GRAPH_PATH)
    fields = {field.key: field.value for field in graph.metadata_props} | metadata
    onnx.helper.set_model_props(graph, {key: str(value) for key, value in fields.items() if value is not None})
    onnx.save(graph, path)
    return path


def write_48_khz_graph(path):
    """Write a piano graph that decimates its input by 3, with another sample rate, hop, latency and lowest pitch."""
    graph = onnx.load(copy_piano_graph(path, sample_rate=48000, hop=960, latency=0.061, lowest_pitch=30))
    for node in graph.graph.node:
        node.input[:] = ["decimated" if name == "audio" else name for name in node.input]
    slice_inputs = {"decimate_start": 0, "decimate_end": sys.maxsize, "decimate_axis": 1, "decimate_step": 3}
    for name, value in slice_inputs.items():
        graph.graph.initializer.append(onnx.helper.make_tensor(name, onnx.TensorProto.INT64, [1], [value]))
    graph.graph.node.insert(0, onnx.helper.make_node("Slice", ["audio", *slice_inputs], ["decimated"]))
    onnx.save(graph, path)
    return path


def assert_exits_with_error(result, expected_message):
    assert (result.returncode, result.stdout) == (1, b"")
    (line,) = result.stderr.decode().splitlines()
    assert expected_message in line


@pytest.mark.parametrize("file_name", ["model.onnx", "frame.onnx"])
@pytest.mark.parametrize("name", [*NOTE_MODEL_NAMES, "melody"])
def test_listen_matches_transcribe(listen_command, chord_samples, name, file_name):
    result = run_command([*listen_command, ROOT / "zoo" / name / file_name], encode_pcm(chord_samples))
    assert (result.returncode, result.stderr) == (0, b"")
    assert_events_match_transcribe(result.stdout.splitlines(), chord_samples, name)


@pytest.mark.full
def test_listen_matches_transcribe_on_aarch64(tmp_path, chord_samples):
    cross_compile_options = ["-DCMAKE_SYSTEM_NAME=Linux", "-DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++"]
    program = build_cpp_program(tmp_path, "ONNXRUNTIME_AARCH64_ROOT", *cross_compile_options)
    # Under qemu, ONNX Runtime crashes on the host's /proc/cpuinfo, so substitute that of a Raspberry Pi 4.
    (tmp_path / "root/proc").mkdir(parents=True)
    (tmp_path / "root/lib").symlink_to(AARCH64_LIBRARY_DIRECTORY)
    (tmp_path / "root/proc/cpuinfo").write_text(
        "".join(CORTEX_A72_CPUINFO.format(core) for core in range(os.cpu_count()))
    )
    result = run_command(
        ["qemu-aarch64", "-cpu", "cortex-a72", "-L", tmp_path / "root", program, PIANO_GRAPH_PATH],
        encode_pcm(chord_samples),
    )
    assert result.returncode == 0, result.stderr
    assert_events_match_transcribe(result.stdout.splitlines(), chord_samples, PIANO_GRAPH_PATH)


@pytest.mark.full
def test_another_cmake_project_streams_through_the_header(tmp_path, chord_samples):
    source_directory = ROOT / "tests/cpp_consumer"
    program = build_cpp_program(tmp_path, "ONNXRUNTIME_ROOT", source_directory=source_directory, name="robot")
    assert not list(tmp_path.rglob("listen"))
    samples = (chord_samples / 32768).astype("float32")
    samples[100] = 0
    input_samples = samples.copy()
    input_samples[100] = float("nan")
    lines = run_command([program, PIANO_GRAPH_PATH, "16000"], input_samples.tobytes()).stdout.splitlines()
    for half in (lines[: len(lines) // 2], lines[len(lines) // 2 :]):
        assert_events_match_transcribe(half, samples, PIANO_GRAPH_PATH)
    assert_exits_with_error(run_command([program, PIANO_GRAPH_PATH, "48000"], b""), "--sample-rate 48000")


def test_listen_reads_timing_from_metadata(listen_command, chord_samples, tmp_path):
    model, samples = write_48_khz_graph(tmp_path / "other.onnx"), chord_samples.repeat(3)
    result = run_command([*listen_command, model], encode_pcm(samples))
    assert_events_match_transcribe(result.stdout.splitlines(), samples, model, sample_rate=48000)


@pytest.mark.parametrize("termination", ["end of input", signal.SIGINT, signal.SIGTERM], ids=str)
def test_listen_prints_each_event_in_the_same_hop_as_stream(listen_command, chord_samples, termination):
    stream, lines, bytes_sent = kn.Stream(PIANO_GRAPH_PATH, sample_rate=16000), [], 0
    chunk_size = 333  # samples; not a multiple of the hop
    with start_process([*listen_command, PIANO_GRAPH_PATH]) as process:
        for start in range(0, 24_000, chunk_size):
            if events := stream.push(chord_samples[start : start + chunk_size]):
                # The odd byte offset splits a 16-bit sample across consecutive writes.
                end = 2 * (start + chunk_size) + 1
                process.stdin.write(encode_pcm(chord_samples)[bytes_sent:end])
                bytes_sent = end
                for event in events:
                    lines.append(process.stdout.readline())
                    assert asdict(Event(**json.loads(lines[-1]))) == pytest.approx(asdict(event), abs=0.002)
        if termination == "end of input":
            process.stdin.close()
        else:
            process.send_signal(termination)
        lines += process.stdout.readlines()
        assert process.wait() == 0
    assert_events_match_transcribe(lines, chord_samples[: bytes_sent // 2], PIANO_GRAPH_PATH)


def test_empty_input_produces_no_events(listen_command):
    result = run_command([*listen_command, PIANO_GRAPH_PATH], b"")
    assert (result.returncode, result.stdout, result.stderr) == (0, b"", b"")


@pytest.mark.parametrize(
    ("metadata", "expected_message"),
    [
        ({"bins_per_key": 3}, "melody"),
        ({"format_version": 3}, "format_version is newer"),
        ({"latency": None}, "has no latency"),
        ({"hop": 0}, "out of range"),
    ],
)
def test_listen_rejects_unsupported_metadata(listen_command, tmp_path, metadata, expected_message):
    assert_exits_with_error(
        run_command([*listen_command, copy_piano_graph(tmp_path / "model.onnx", **metadata)], bytes(4000)),
        expected_message,
    )


def test_listen_rejects_missing_or_truncated_file(listen_command, tmp_path):
    model = tmp_path / "model.onnx"
    assert_exits_with_error(run_command([*listen_command, model], b""), f"{model}: No such file")
    model.write_bytes(PIANO_GRAPH_PATH.read_bytes()[:50_000])
    assert_exits_with_error(run_command([*listen_command, model], b""), "protobuf")


def test_listen_prints_usage_without_model_or_piped_input(listen_command):
    assert_exits_with_error(run_command(listen_command, b""), "usage")
    master_fd, slave_fd = os.openpty()
    with open(master_fd), open(slave_fd):
        result = subprocess.run(
            [*listen_command, PIANO_GRAPH_PATH], stdin=slave_fd, capture_output=True, timeout=TIMEOUT_SECONDS
        )
    assert_exits_with_error(result, "-r 16000")


def test_the_script_imports_only_numpy_and_a_runtime():
    imports = re.findall(r"^ *(?:import|from) (\w+)", (ROBOT_DIRECTORY / "listen.py").read_text(), re.MULTILINE)
    assert set(imports) - sys.stdlib_module_names == {"numpy", "onnxruntime", "ai_edge_litert"}
