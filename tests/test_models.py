"""The Keras side: tuning, saving and export."""

import json
import shutil

import h5py
import keras
import numpy as np
import onnx
import pytest
import tensorflow as tf
from conftest import (
    CLIPS_DIRECTORY,
    MODEL_NAME,
    ODE_PATH,
    assert_same_notes,
    get_pitches,
    run_python,
)

import keras_notes as kn
from keras_notes.cli import main
from keras_notes.core import registry
from keras_notes.core.annotations import Annotations, Clip
from keras_notes.core.note_array import NoteArray
from keras_notes.data.batches import collate_clips
from keras_notes.errors import ModelError
from keras_notes.runtime.decoding import events_to_notes
from keras_notes.runtime.graph import OnnxGraph


@pytest.fixture(scope="module", params=[MODEL_NAME, pytest.param("piano", marks=pytest.mark.full)])
def tuning_run(request):
    model = kn.zoo.load(request.param)
    clips = kn.data.from_folder(CLIPS_DIRECTORY, seed=0)
    model.transcribe(ODE_PATH)  # the function that this compiles must use the updated weights
    return model, model.fit(clips, validation_data=clips, epochs=3, verbose=0).history


@pytest.fixture(scope="module")
def tuned_directory(tuning_run, tmp_path_factory):
    directory = tmp_path_factory.mktemp("tuned")
    kn.zoo.save(tuning_run[0], directory)
    return directory


def test_fit_lowers_the_loss_and_keeps_the_notes(tuning_run):
    _, history = tuning_run
    assert history["val_loss"][-1] < history["val_loss"][0]
    (metric,) = {name for name in history if name.startswith("val_")} - {"val_loss"}
    assert history[metric][-1] > 0.9


def test_tuned_saved_loaded_and_exported_gives_the_tuned_notes(tuning_run, tuned_directory, tmp_path, ode_samples):
    expected = tuning_run[0].transcribe(ODE_PATH)
    assert expected != kn.transcribe(ODE_PATH, tuning_run[0].name)
    onnx_file = tmp_path / "robot.onnx"
    assert main(["export", str(tuned_directory), "--out", str(onnx_file)]) == 0
    for source in (tuned_directory, onnx_file):
        assert_same_notes(kn.transcribe(ODE_PATH, source), expected)
    stream = kn.Stream(onnx_file, sample_rate=16000)
    for size in (97, 320, 5000):
        events = [
            event
            for start in range(0, len(ode_samples), size)
            for event in stream.push(ode_samples[start : start + size])
        ]
        assert_same_notes(events_to_notes(events + stream.flush()), expected)


def test_a_saved_directory_has_the_files_of_a_zoo_model(tuned_directory):
    expected = {path.name for path in registry.locate_model(MODEL_NAME).iterdir()} - {registry.FRAME_GRAPH_FILE}
    assert {path.name for path in tuned_directory.iterdir()} == expected
    with h5py.File(tuned_directory / "model.weights.h5") as weights:
        assert "optimizer" not in weights


def test_the_graph_has_one_recurrence_and_the_documented_metadata(tuned_directory):
    onnx_model = onnx.load(tuned_directory / "model.onnx")
    operations = [node.op_type for node in onnx_model.graph.node]
    is_polyphonic = kn.zoo.describe(tuned_directory)["abilities"]["polyphonic"]  # its LSTMP for each key is a Scan
    # The loops are the trunk's tiles and its remainder.
    assert [operations.count(name) for name in ("LSTM", "Scan", "Loop")] == ([0, 1, 2] if is_polyphonic else [1, 0, 2])
    assert onnx_model.ByteSize() < 1e6
    assert {entry.key: float(entry.value) for entry in onnx_model.metadata_props} == {
        "format_version": 1,
        "sample_rate": 16000,
        "hop": 320,
        "latency": 0.06,
        "lowest_pitch": 21,
        "frames_per_run": 240,
    }


def test_predict_then_decode_gives_the_streams_notes(model, ode_samples, ode_transcription):
    estimated, silence = model.decode(model.predict(np.stack([ode_samples, 0 * ode_samples]), verbose=0))
    assert_same_notes(estimated, ode_transcription)
    assert len(silence) == 0


def test_a_keras_file_restores_weights_and_optimizer(tuning_run, tmp_path):
    tuning_run[0].save(tmp_path / "tuned.keras")
    code = "import sys, keras, keras_notes; print(keras.saving.load_model(sys.argv[1]).optimizer.iterations.numpy())"
    assert int(run_python(code, tmp_path / "tuned.keras")) == tuning_run[0].optimizer.iterations.numpy() > 0
    loaded = kn.zoo.load(tmp_path / "tuned.keras")
    assert loaded.optimizer.iterations.numpy() == tuning_run[0].optimizer.iterations.numpy() > 0
    assert all(np.array_equal(a, b) for a, b in zip(loaded.get_weights(), tuning_run[0].get_weights(), strict=True))


@pytest.mark.full
def test_importing_the_package_lets_keras_load_a_keras_file(model, tmp_path):
    model.save(tmp_path / "a.keras")
    code = "import sys, keras, keras_notes; print(keras.saving.load_model(sys.argv[1]).count_params())"
    assert int(run_python(code, tmp_path / "a.keras")) == model.count_params()


def test_keras_inspection_shows_the_layers_of_the_network(model, capsys):
    assert (model.input.shape, model.output["logits"].shape) == ((None, None), (None, None, 89))
    assert keras.Model(model.input, model.get_layer("lstmp").output).output.shape == (None, None, 20)
    model.summary(line_length=200)
    labels = " ".join(node.get("label") or "" for node in keras.utils.model_to_dot(model).get_nodes())
    for text in (capsys.readouterr().out, labels):
        assert all(name in text for name in ("LogSpectrum", "HarmonicTrunk", "LSTMP"))


def test_an_untrained_model_detects_no_notes(ode_samples):
    untrained = kn.zoo.load(MODEL_NAME, pretrained=False)
    assert untrained.compiled
    assert len(untrained.decode(untrained(ode_samples[None, :32000]))[0]) == 0


def compute_loss(model, *clips):
    audio, labels = collate_clips(clips)
    return float(model.compute_loss(audio, keras.tree.map_structure(tf.constant, labels), model(audio)))


def test_padding_does_not_affect_the_loss(model, ode_samples, ode_labels):
    short, long = (
        Clip(ode_samples[:16000], Annotations(ode_labels[:2].array)),
        Clip(ode_samples, Annotations(ode_labels.array)),
    )
    frame_counts = [model(clip.audio[None])["sounding"].shape[1] for clip in (short, long)]
    expected = np.average([compute_loss(model, short), compute_loss(model, long)], weights=frame_counts)
    assert compute_loss(model, short, long) == pytest.approx(expected, rel=1e-3)


def test_the_loss_of_untimed_labels_depends_on_their_order(model, ode_samples, ode_labels):
    in_order, reverse = (
        Clip(ode_samples, Annotations.from_pitches(get_pitches(ode_labels)[::step])) for step in (1, -1)
    )
    assert compute_loss(model, in_order) < 0.5 < 5 < compute_loss(model, reverse)


@pytest.mark.parametrize(
    ("rows", "message"), [([(0, 0.1, 15, 0)], "21 to 108"), ([(0, 0.1, 60, 0)] * 30, "at most 25 notes a second")]
)
def test_invalid_labels_raise(model, rows, message):
    with pytest.raises(tf.errors.InvalidArgumentError, match=message):
        compute_loss(model, Clip(np.zeros(8000), Annotations(NoteArray.from_rows(rows))))


def test_the_chord_models_need_times():
    with pytest.raises(tf.errors.InvalidArgumentError, match="needs each note's times"):
        compute_loss(kn.zoo.load("piano"), Clip(np.zeros(8000), Annotations.from_pitches([60])))


def test_corrupt_and_newer_directories_are_rejected(tmp_path):
    directory = shutil.copytree(registry.locate_model(MODEL_NAME), tmp_path / "copy")
    (directory / "model.weights.h5").write_bytes(b"not weights")
    with pytest.raises(ModelError, match="damaged"):
        kn.zoo.load(directory)
    (directory / "config.json").write_text(json.dumps({"format_version": 99}))
    with pytest.raises(ModelError, match="format_version 99"):
        kn.zoo.load(directory)


def build_custom_model(*layers):
    keras.utils.set_random_seed(0)
    return keras.Sequential([keras.Input((None,)), kn.layers.LogSpectrum(max_window=640), *layers])


@pytest.mark.parametrize("portable", [False, True])
def test_a_custom_stack_of_package_and_keras_layers_streams(tmp_path, ode_samples, portable):
    lstmp_layers = kn.layers.LSTMP(8, 3, return_sequences=True), kn.layers.LSTMP(5, return_sequences=True)
    causal = keras.layers.Conv1D(6, 3, padding="causal", dilation_rate=2, activation="tanh")
    model = build_custom_model(
        *lstmp_layers,
        causal,
        *(layer_class(4, return_sequences=True) for layer_class in (keras.layers.GRU, keras.layers.LSTM)),
    )
    model.set_weights(
        [weight + 0.2 * np.random.default_rng(0).normal(size=weight.shape) for weight in model.get_weights()]
    )
    kn.export_onnx(model, tmp_path / "own.onnx", portable=portable)
    outputs, _ = OnnxGraph(tmp_path / "own.onnx").run(ode_samples[:16000] * 20, None)
    assert outputs["output"] == pytest.approx(model(ode_samples[None, :16000] * 20).numpy()[0], abs=1e-4)
    with pytest.raises(ModelError, match="is not a transcriber graph"):
        kn.transcribe(ODE_PATH, tmp_path / "own.onnx")


def test_export_rejects_a_layer_without_streaming_state(tmp_path):
    model = build_custom_model(keras.layers.LayerNormalization(), keras.layers.Conv1D(4, 3, padding="same"))
    with pytest.raises(ModelError, match="differently in chunks"):
        kn.export_onnx(model, tmp_path / "own.onnx")
    assert not list(tmp_path.iterdir())
