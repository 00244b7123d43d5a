"""Graphs for other runtimes, accelerators and several cores."""

import subprocess
import sys

import numpy as np
import onnx
import pytest
import soundfile
from conftest import CHORDS_PATH, MODEL_NAME, ODE_PATH, ROOT, assert_same_notes, run_python

import keras_notes as kn
from keras_notes.cli import main
from keras_notes.core import registry
from keras_notes.errors import ModelError, OptionError
from keras_notes.export import onnx_graph
from keras_notes.inference import transcription
from keras_notes.runtime.decoding import events_to_notes

STREAMING_MODEL_NAMES = [
    name for name in registry.FEATURED_MODELS if (registry.locate_model(name) / registry.FRAME_GRAPH_FILE).exists()
]
# The exported operators that onnx-tensorrt's docs/operators.md lists as supported.
SUPPORTED_OPERATORS = """
Abs Add And AveragePool Cast Clip Concat Constant Conv Cos CumSum Div Equal Exp Floor Gather GatherElements Gemm
GlobalAveragePool GlobalMaxPool Greater GreaterOrEqual Identity Less LessOrEqual Log MatMul Max MaxPool Min Mul Neg Not
Or Pad ReduceMax ReduceMean ReduceMin ReduceSum Relu Reshape Sigmoid Sin Slice Softmax Split Sqrt Squeeze Sub Tanh
Transpose Unsqueeze Where
"""


def sort_by_pitch(notes):
    return sorted(notes, key=lambda note: (note.pitch, note.onset))


@pytest.mark.parametrize("name", STREAMING_MODEL_NAMES)
def test_portable_graph_has_supported_operators_and_static_shapes_and_matches_transcribe(name):
    graph = onnx.load(registry.locate_model(name) / registry.FRAME_GRAPH_FILE).graph
    assert {node.op_type for node in graph.node} <= set(SUPPORTED_OPERATORS.split())
    assert all(
        dimension.dim_value
        for tensor in (*graph.input, *graph.output)
        for dimension in tensor.type.tensor_type.shape.dim
    )
    samples, stream = soundfile.read(CHORDS_PATH, dtype="float32")[0], kn.Stream(name, sample_rate=16000)
    events = [event for chunk in np.split(samples, range(320, 48000, 320)) for event in stream.push(chunk)]
    assert_same_notes(
        sort_by_pitch(events_to_notes(events + stream.flush())), sort_by_pitch(kn.transcribe(CHORDS_PATH, name))
    )


@pytest.mark.full
@pytest.mark.parametrize("name", STREAMING_MODEL_NAMES)
def test_openvino_matches_transcribe(name):
    code = """
import sys
sys.modules["openvino_telemetry"] = None  # OpenVINO falls back to a stub that sends no telemetry
import numpy as np, openvino, keras_notes as kn
from keras_notes.runtime.graph import OnnxGraph, run_per_frame
from pathlib import Path
compiled = openvino.Core().compile_model(sys.argv[1], "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
graph = OnnxGraph(Path(sys.argv[1]))
states = {n: np.zeros(t.shape, np.float32) for t in compiled.inputs for n in t.names if n.startswith("state_")}
def run_frame(samples, state, sensitivity):
    results = compiled({"audio": samples[None], **(state or states)})
    return {n: results[n][0] for n in graph.spec.outputs}, {n: results[f"new_{n}"] for n in states}
graph.run = lambda *arguments: run_per_frame(run_frame, graph.spec.hop, *arguments)
for note in kn.transcribe(sys.argv[2], graph):
    print(note.onset, note.offset, note.pitch)
"""
    stdout = run_python(code, registry.locate_model(name) / registry.FRAME_GRAPH_FILE, CHORDS_PATH)
    estimated = [kn.Note(*map(float, line.split())) for line in stdout.splitlines()]
    assert_same_notes(sort_by_pitch(estimated), sort_by_pitch(kn.transcribe(CHORDS_PATH, name)))


@pytest.mark.parametrize(
    "name", [MODEL_NAME, *(pytest.param(name, marks=pytest.mark.full) for name in ("polyphonic", "melody"))]
)
def test_litert_matches_transcribe(name, tmp_path, ode_samples):
    assert main(["export", name, "--out", str(path := tmp_path / "robot.tflite")]) == 0
    assert b"Flex" not in path.read_bytes()
    assert_same_notes(kn.transcribe(ODE_PATH, path, sensitivity=0.4), kn.transcribe(ODE_PATH, name, sensitivity=0.4))
    listen_command = [sys.executable, ROOT / "examples/robot/listen.py", path]
    stdout = subprocess.run(
        listen_command, input=(ode_samples * 32767).astype("<i2").tobytes(), capture_output=True, check=True
    ).stdout
    assert stdout.count(b"note_on") == len(kn.transcribe(ODE_PATH, name))


@pytest.mark.parametrize("suffix", ["tflite", pytest.param("onnx", marks=pytest.mark.full)])
def test_int8_export_preserves_notes_and_reports_agreement(suffix, tmp_path, capsys, ode_transcription):
    assert main(["export", MODEL_NAME, "--out", str(path := tmp_path / f"robot.{suffix}"), "--precision", "int8"]) == 0
    assert "agree 100.0%" in capsys.readouterr().out
    assert_same_notes(kn.transcribe(ODE_PATH, path), ode_transcription, tolerance_seconds=0.05)
    if suffix == "onnx":
        assert onnx.TensorProto.INT8 in {tensor.data_type for tensor in onnx.load(path).graph.initializer}
    else:
        assert kn.transcribe(ODE_PATH, path) != ode_transcription
        assert path.stat().st_size < 600e3


@pytest.mark.full
def test_export_rejects_quantised_graph_with_low_agreement(model, tmp_path, monkeypatch):
    def corrupt_output_bias(path):
        graph = onnx.load(path)
        for tensor in graph.graph.initializer:
            if list(tensor.dims) == [89]:  # the output layer's bias
                tensor.CopyFrom(onnx.numpy_helper.from_array(np.float32([99] + [0] * 88), tensor.name))
        onnx.save(graph, path)

    monkeypatch.setattr(onnx_graph, "quantise_file", corrupt_output_bias)
    with pytest.raises(ModelError, match="keeps only 0%"):
        model.export(tmp_path / "a.onnx", precision="int8")
    assert not list(tmp_path.iterdir())


def test_providers_and_threads_are_accepted_and_validated(ode_transcription, capsys):
    assert_same_notes(
        kn.transcribe(ODE_PATH, MODEL_NAME, providers=["CPUExecutionProvider"], threads=2), ode_transcription
    )
    assert main(["listen", "--provider", "AbacusExecutionProvider"]) == 1
    assert "no AbacusExecutionProvider; it has" in capsys.readouterr().err
    with pytest.raises(OptionError, match="threads"):
        kn.Stream(threads=0, sample_rate=16000)


@pytest.mark.parametrize(("name", "clip_path"), [("polyphonic", CHORDS_PATH), ("melody", ODE_PATH)])
def test_parallel_transcription_matches_serial_transcription(name, clip_path, monkeypatch):
    monkeypatch.setattr(transcription, "MIN_SEGMENT_SECONDS", 32)
    samples, progress_seconds = np.resize(soundfile.read(clip_path, dtype="float32")[0], 99 * 16000), []
    serial_notes = kn.transcribe(samples, name, sample_rate=16000, threads=1)
    parallel_notes = kn.transcribe(samples, name, sample_rate=16000, threads=3, progress=progress_seconds.append)
    note_sets = [
        {(round(n.onset, 3), round(n.offset, 3), n.pitch) for n in notes} for notes in (serial_notes, parallel_notes)
    ]
    assert len(note_sets[0] ^ note_sets[1]) <= 4 < len(serial_notes) / 20  # notes near a threshold may differ
    assert sum(progress_seconds) == pytest.approx(99) and max(progress_seconds) > 10
    assert np.array(parallel_notes.contour or []) == pytest.approx(
        np.array(serial_notes.contour or []), rel=1e-3, abs=1e-3
    )


def test_probabilities_match_labels_without_importing_tensorflow(ode_labels):
    code = "import sys, keras_notes as kn; kn.probabilities(sys.argv[1]); print('tensorflow' in sys.modules)"
    assert run_python(code, ODE_PATH) == "False\n"
    for name in registry.FEATURED_MODELS:
        probabilities = kn.probabilities(ODE_PATH, name)
        frame_indices = np.searchsorted(probabilities.times, [note.onset + 0.12 for note in ode_labels])
        assert probabilities.pitches[probabilities.sounding[frame_indices].argmax(axis=1)].tolist() == [
            note.pitch for note in ode_labels
        ]
        assert (probabilities.onset is None) == (name == "melody")
