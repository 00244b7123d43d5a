"""Measure each export format in its runtime: file size, CPU time per frame, and accuracy.

usage: python benchmarks/runtimes.py MODEL LABELLED_DIRECTORY [OTHER_GRAPH...]

MODEL is a zoo model with a frame.onnx. Each OTHER_GRAPH, such as an earlier release's, is also timed.
"""

import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import keras_notes as kn
from keras_notes import audio
from keras_notes.core import registry
from keras_notes.runtime.graph import OnnxGraph, run_per_frame
from keras_notes.runtime.loading import load_graph

model_name, directory, *other_paths = sys.argv[1:]
recordings, model_directory = audio.find_recordings(Path(directory)), registry.locate_model(model_name)


def load_openvino_graph(path):
    sys.modules["openvino_telemetry"] = None  # OpenVINO falls back to a stub that sends no telemetry
    import openvino

    graph = OnnxGraph(path)
    options = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": 1}
    request = openvino.Core().compile_model(path, "CPU", options).create_infer_request()
    inputs, outputs = request.model_inputs, request.model_outputs
    zero_state = {n: np.zeros(t.shape, np.float32) for t in inputs for n in t.names if n.startswith("state_")}
    output_indices = {n: index for index, tensor in enumerate(outputs) for n in tensor.names}

    def run_frame(samples, state, sensitivity):
        results = request.infer({"audio": samples[None], **(state or zero_state)}).to_tuple()
        frame_outputs = {n: results[output_indices[n]][0] for n in graph.spec.outputs}
        return frame_outputs, {n: results[output_indices[f"new_{n}"]] for n in zero_state}

    graph.run, graph.is_thread_safe = lambda *args: run_per_frame(run_frame, graph.spec.hop, *args), False
    return graph


def measure_push_microseconds(graph, chunks):
    stream, start = kn.Stream(graph, graph.spec.sample_rate), time.process_time()
    for chunk in chunks:
        stream.push(chunk)
    return (time.process_time() - start) / len(chunks) * 1e6


def format_identical_note_count(graph):
    """Return "M of N": how many notes from `graph` on three recordings match the zoo model's within 1 ms."""
    match_count = note_count = 0
    for path in recordings[:3]:
        expected, actual = (
            np.array([(n.onset, n.offset, n.pitch) for n in kn.transcribe(path, m, rhythm_model=None)])
            for m in (model_name, graph)
        )
        match_count += (abs(expected[:, None] - actual).max(axis=2) <= 0.001).sum()
        note_count += max(len(expected), len(actual))
    return f"{match_count} of {note_count}"


with tempfile.TemporaryDirectory() as temporary_directory:
    model = kn.zoo.load(model_name)
    paths = {
        "ONNX Runtime": model_directory / registry.GRAPH_FILE,
        "portable": model_directory / registry.FRAME_GRAPH_FILE,
    }
    for label, file_name, precision in (
        ("LiteRT", "a.tflite", "float32"),
        ("LiteRT, int8", "b.tflite", "int8"),
        ("int8", "c.onnx", "int8"),
    ):
        model.export(paths.setdefault(label, Path(temporary_directory, file_name)), precision=precision)
    paths |= {other_path: Path(other_path) for other_path in other_paths}
    graphs = {label: load_graph(path) for label, path in paths.items()}
    paths["OpenVINO"], graphs["OpenVINO"] = paths["portable"], load_openvino_graph(paths["portable"])
    chunks = np.resize(audio.read_samples(recordings[0], 16000), (250, 320))
    push_times = np.median(
        [[measure_push_microseconds(graph, chunks) for graph in graphs.values()] for _ in range(7)], axis=0
    )
    for (label, graph), push_microseconds in zip(graphs.items(), push_times, strict=True):
        if "int8" in label or label == "ONNX Runtime":
            start, note_f1 = time.process_time(), kn.evaluate(directory, graph)["note_f1"]
            summary = f"note_f1 {note_f1} in {time.process_time() - start:.1f} s"
        else:
            summary = "" if label in other_paths else f"{format_identical_note_count(graph)} the same"
        size_mb = paths[label].stat().st_size / 1e6
        print(f"| {label} | {size_mb:.2f} MB | {push_microseconds:.0f} µs | {summary} |", flush=True)
