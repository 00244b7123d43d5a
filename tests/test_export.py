"""Export of custom models, its check of streaming, and the properties of the zoo's graphs."""

from pathlib import Path

import keras
import numpy as np
import onnx
import onnxruntime
import pytest
from conftest import MODEL_NAME, ODE_PATH, assert_same_notes, get_pitches
from keras import ops

import keras_notes as kn
from keras_notes.cli import main
from keras_notes.core import registry
from keras_notes.errors import ModelError, OptionError
from keras_notes.export.builder import GraphBuilder
from keras_notes.export.kernel_compression import BLOCK_SAMPLES, factorise_kernel
from keras_notes.export.optimization import split_long_pools
from keras_notes.export.trunk import add_trunk
from keras_notes.export.trunk_tiles import TILE_FRAMES
from keras_notes.export.trunk_weights import Trunk
from keras_notes.layers.streaming import StreamingState, compute_moving_max, count_frames_since
from keras_notes.models.base import use_dtype_policy
from keras_notes.runtime.buffering import align_blocks
from keras_notes.runtime.graph import OnnxGraph
from keras_notes.runtime.litert_graph import LiteGraph


def open_graph(path):
    return LiteGraph(path) if path.suffix == ".tflite" else OnnxGraph(path)


def run_in_chunks(function, x, split_indices):
    states, results = None, []
    for chunk in np.split(x, split_indices, axis=1):
        with StreamingState(states) as streaming_state:
            results.append(function(ops.convert_to_tensor(chunk)))
        states = streaming_state.new_states
    return np.concatenate(results, axis=1)


def test_zoo_graphs_load_without_warnings(capfd):
    paths = sorted(registry.ZOO_DIRECTORY.glob("*/*.onnx"))
    for path in paths:
        graph = onnx.load(path).graph
        assert not {tensor.name for tensor in graph.input} & {tensor.name for tensor in graph.initializer}, path
        if path.parent.name in registry.FEATURED_MODELS:
            onnxruntime.InferenceSession(path)
    assert len(paths) > 30 and capfd.readouterr().err == ""


@pytest.mark.full
@pytest.mark.parametrize("sensitivity", [0.0, 0.5, 0.9])
def test_sensitivity_has_the_same_effect_in_both_graphs_and_in_keras(model, ode_samples, sensitivity):
    samples = ode_samples[:32000] + np.random.default_rng(0).normal(0, 0.1, 32000).astype(np.float32)
    sources = [model, *(registry.locate_model(MODEL_NAME) / name for name in ("model.onnx", "frame.onnx"))]
    expected, *others = (kn.transcribe(samples, x, sample_rate=16000, sensitivity=sensitivity) for x in sources)
    for notes in others:
        assert_same_notes(notes, expected)


def test_sensitivity_has_the_same_effect_in_the_ordinary_and_the_portable_graph(ode_samples):
    samples = ode_samples[:16000] + np.random.default_rng(0).normal(0, 0.1, 16000).astype(np.float32)
    paths = [registry.locate_model("piano") / name for name in (registry.GRAPH_FILE, registry.FRAME_GRAPH_FILE)]
    note_counts = []
    for sensitivity in (0.0, 0.5, 1.0):
        expected, actual = (kn.transcribe(samples, path, sample_rate=16000, sensitivity=sensitivity) for path in paths)
        assert_same_notes(actual, expected)
        note_counts.append(len(actual))
    assert note_counts == sorted(note_counts) and note_counts[0] < note_counts[-1]


@pytest.mark.full
def test_model_with_half_precision_weights_exports_in_float32(tmp_path, ode_labels):
    with use_dtype_policy("float16"):
        model = kn.zoo.load(MODEL_NAME)
    assert model.variable_dtype == "float16"
    model.export(tmp_path / "half.onnx")
    assert get_pitches(kn.transcribe(ODE_PATH, tmp_path / "half.onnx")) == get_pitches(ode_labels)


def test_export_rejects_a_model_whose_notes_depend_on_later_frames(tmp_path):
    audio = keras.Input((None,))
    power = keras.layers.AveragePooling1D(3, 1, "same")(kn.layers.PowerSpectrum(320, bins=88)(audio))
    # Only the sparse output `onset` differs, in far less than 1% of its values.
    is_loud = ops.cast(power > 0.5 * ops.max(power, axis=-1, keepdims=True) + 1e-4, "float32")
    onset = ops.relu(is_loud - kn.layers.Delay(1)(is_loud))
    outputs = dict.fromkeys(["sounding", "onset_shift", "velocity", "confidence"], 0 * onset) | {"onset": onset}
    with pytest.raises(ModelError, match="its notes are computed differently in chunks"):
        kn.export_onnx(keras.Model(audio, outputs), tmp_path / "own.onnx")
    assert not list(tmp_path.iterdir())


@pytest.mark.full
@pytest.mark.parametrize("file_name", ["own.onnx", "own.tflite"])
def test_a_head_that_averages_the_backbone_over_keys_exports(model, ode_samples, tmp_path, file_name):
    backbone, path = model.backbone, tmp_path / file_name
    own_model = keras.Model(backbone.input, keras.layers.Dense(3)(ops.mean(backbone.output, axis=2)))
    assert (kn.export_litert if path.suffix == ".tflite" else kn.export_onnx)(own_model, path) > 0.99
    graph, samples = open_graph(path), ode_samples[:6400]
    assert (graph.spec.sample_rate, graph.spec.hop) == (16000, 320)
    assert graph.run(samples, None)[0]["output"] == pytest.approx(own_model(samples[None]).numpy()[0], abs=2e-3)


def test_a_mean_after_a_transpose_exports_with_a_list_of_outputs_and_a_mixed_policy(tmp_path):
    audio = keras.Input((None,))
    features = kn.layers.KeyLSTMP(4, 3)(keras.layers.Reshape((-1, 8, 4))(kn.layers.PowerSpectrum(64)(audio)))
    head = keras.layers.Dense(2, dtype="mixed_bfloat16")
    own_model = keras.Model(audio, [head(ops.mean(features, axis=2)), ops.max(features, axis=3)])
    assert kn.export_onnx(own_model, tmp_path / "own.onnx") == 1
    assert OnnxGraph(tmp_path / "own.onnx").spec.outputs == ("output_0", "output_1")
    assert head.compute_dtype == "bfloat16"


@pytest.mark.full
def test_the_export_command_takes_a_custom_model(tmp_path):
    own_model = keras.Sequential([keras.Input((None,)), kn.layers.PowerSpectrum(64), keras.layers.Dense(2)])
    kn.zoo.save(own_model, tmp_path / "own")
    for path in (tmp_path / "own.onnx", tmp_path / "own.tflite"):
        assert main(["export", str(tmp_path / "own"), "--out", str(path)]) == 0
        assert open_graph(path).spec.outputs == ("output",)


def test_export_litert_rejects_another_suffix(model):
    with pytest.raises(OptionError, match=r"must end in \.tflite"):
        kn.export_litert(model, Path("own.onnx"))


def test_a_factorised_kernel_is_smaller_and_gives_the_same_products():
    times, frequencies = np.arange(500)[:, None], np.linspace(0.02, 0.08, 120)
    kernel = np.hanning(500)[:, None] * np.cos(2 * np.pi * times * frequencies)
    samples = np.random.default_rng(0).normal(size=500)
    blocks, factors = np.pad(samples, (12, 0)).reshape(-1, BLOCK_SAMPLES), factorise_kernel(kernel)
    products = np.concatenate([(blocks @ basis).ravel() @ reduced for basis, reduced in factors])
    assert products == pytest.approx(samples @ kernel, abs=0.02)
    assert sum(basis.size + reduced.size for basis, reduced in factors) < kernel.size / 3


@pytest.mark.parametrize("invert", [False, True])
@pytest.mark.parametrize("limit", [1, 5, 45])
def test_count_frames_since_is_independent_of_the_chunks(limit, invert):
    is_event = np.random.default_rng(0).random((1, 120, 3)) < 0.04
    expected, count = np.zeros(is_event.shape), np.full(3, 0 if invert else limit)  # the history is all zeros
    for frame in range(120):
        expected[0, frame] = count = np.where(is_event[0, frame], 0, np.minimum(count + 1, limit))
    inputs = (is_event ^ invert).astype(np.float32)
    assert np.array_equal(count_frames_since(ops.convert_to_tensor(inputs), limit, invert), expected)
    assert np.array_equal(
        run_in_chunks(lambda x: count_frames_since(x, limit, invert), inputs, [1, 2, 70, 71]), expected
    )


@pytest.mark.parametrize("frames", [2, 32, 33, 70])
def test_a_streamed_moving_max_matches_the_plain_one(frames):
    x = np.random.default_rng(0).random((1, 120, 3)).astype(np.float32)
    actual = run_in_chunks(lambda chunk: compute_moving_max(chunk, frames), x, [1, 50])
    assert np.array_equal(actual, compute_moving_max(ops.convert_to_tensor(x), frames))


def build_onnx_model(builder, input_shapes, output_names):
    inputs = [
        onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape) for name, shape in input_shapes.items()
    ]
    outputs = [onnx.helper.make_empty_tensor_value_info(name) for name in output_names]
    graph = onnx.helper.make_graph(builder.nodes, "test", inputs, outputs, builder.constants)
    return onnx.helper.make_model(graph, ir_version=8, opset_imports=[onnx.helper.make_opsetid("", 17)])


@pytest.mark.parametrize("is_second_stage", [False, True])
def test_trunk_nodes_match_the_layer_in_tiles_and_in_remainders(is_second_stage):
    rng, frame_count = np.random.default_rng(0), 3 * TILE_FRAMES + 8
    inputs = {"spectrogram": rng.random((1, frame_count, 200, 2), np.float32)}
    if is_second_stage:
        layer = kn.layers.LookAheadTrunk(2, channels=5, dilations=(1, 3), shared_channels=3, level_lag=0)
        inputs["features"] = rng.random((1, frame_count, 88, 3), np.float32)
    else:  # with equal lags, a lag longer than a tile, harmonics in one bin, and a harmonic above the last bin
        lags, harmonics = [(1, 3, 3), (2, 5, TILE_FRAMES + 2)], (0.3, 1, 1.001, 2, 7, 500)
        layer = kn.layers.HarmonicTrunk(2, 8, lags, harmonics, late_units=1, late_lags=[(2, 4)])
    layer_inputs = list(inputs.values()) if is_second_stage else inputs["spectrogram"]
    layer(keras.tree.map_structure(lambda x: keras.Input(x.shape[1:]), layer_inputs))
    layer.set_weights([rng.normal(0, 0.2, weight.shape) for weight in layer.weights])
    builder, trunk = GraphBuilder("trunk"), Trunk.from_layer(layer)
    states = {f"state_{index}": np.zeros(block.state_shape, np.float32) for index, block in enumerate(trunk.blocks)}
    shapes = {name: (1, None, *x.shape[2:]) for name, x in inputs.items()}
    output_names = add_trunk(builder, trunk, list(inputs), list(shapes.values()), list(states))
    onnx_model = build_onnx_model(builder, shapes | {name: x.shape for name, x in states.items()}, output_names)
    session, outputs = onnxruntime.InferenceSession(onnx_model.SerializeToString()), []
    for indices in np.split(np.arange(frame_count), [1, 2 * TILE_FRAMES + 6, 3 * TILE_FRAMES + 6]):
        *new_states, output = session.run(None, {name: x[:, indices] for name, x in inputs.items()} | states)
        states = dict(zip(states, new_states, strict=True))
        outputs.append(output)
    np.testing.assert_allclose(np.concatenate(outputs, axis=1), layer(layer_inputs), atol=1e-4)


@pytest.mark.parametrize("operation", ["AveragePool", "MaxPool"])
def test_a_split_pool_gives_the_same_values(operation):
    builder, x = GraphBuilder("test"), np.random.default_rng(0).normal(size=(1, 3, 1, 700)).astype(np.float32)
    output_name = builder.add_node(operation, "x", kernel_shape=[1, 600], strides=[1, 1])
    onnx_model = build_onnx_model(builder, {"x": x.shape}, [output_name])
    split_long_pools(onnx_model)
    assert len(onnx_model.graph.node) == 2
    windows = np.lib.stride_tricks.sliding_window_view(x, 600, axis=-1)
    expected = windows.max(axis=-1) if operation == "MaxPool" else windows.mean(axis=-1)
    (actual,) = onnxruntime.InferenceSession(onnx_model.SerializeToString()).run(None, {"x": x})
    np.testing.assert_allclose(actual, expected, atol=1e-6)


def test_aligned_blocks_are_whole_runs_and_keep_every_sample():
    samples = np.arange(47, dtype=np.float32)
    blocks = list(align_blocks(np.split(samples, [3, 3, 12, 41]), 10))
    assert [len(block) for block in blocks] == [10, 30, 7]
    np.testing.assert_array_equal(np.concatenate(blocks), samples)
