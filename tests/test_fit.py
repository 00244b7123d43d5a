"""Keras workflows: custom datasets, sample weights, mixed precision, custom heads and SavedModel export."""

import itertools

import keras
import numpy as np
import pytest
import tensorflow as tf
from conftest import CLIPS_DIRECTORY, MODEL_NAME, ODE_PATH, ROOT, get_pitches

import keras_notes as kn
from keras_notes import models
from keras_notes.core.config import ModelConfig
from keras_notes.errors import LabelError, ModelError, OptionError
from keras_notes.export import verification
from keras_notes.models.base import Transcriber, use_dtype_policy
from keras_notes.training import batch_sources
from keras_notes.training.recipe import FineTuningBatchBuilder


@pytest.fixture(scope="module")
def training_arrays(ode_samples, ode_labels):
    """Return four 1 s clips and their labels, as unsorted (onset, offset, pitch) rows."""
    notes = np.zeros((4, 8, 3), np.float32)
    for start_seconds, table in enumerate(notes):
        rows = ode_labels.array.crop(start_seconds, 1).to_rows()[::-1, :3]
        table[-len(rows) :] = rows
    return ode_samples[:64000].reshape(4, -1), {"notes": notes}


def test_loss_accepts_notes_only_and_applies_sample_weights(model, training_arrays):
    audio, labels = training_arrays
    transposed_labels = {"notes": labels["notes"] + np.float32([0, 0, 1]) * (labels["notes"] > 0)}

    def compute_loss(labels, **options):
        return model.evaluate(audio, labels, verbose=0, **options)[0]

    assert compute_loss(labels) < 0.2 * compute_loss(transposed_labels)
    assert compute_loss(labels) == compute_loss(labels)  # evaluation applies no augmentation
    half_batch_losses = [
        compute_loss(transposed_labels, sample_weight=np.float32(weights)) for weights in ([1, 1, 0, 0], [0, 0, 2, 2])
    ]
    assert half_batch_losses[0] + half_batch_losses[1] / 2 == pytest.approx(compute_loss(transposed_labels), rel=1e-4)
    dataset = tf.data.Dataset.from_tensor_slices(training_arrays).batch(4)
    assert model.evaluate(dataset, verbose=0)[0] == pytest.approx(compute_loss(labels))


def test_recipe_augments_adds_rehearsal_clip_and_distills_original_outputs(model, training_arrays):
    audio, labels = FineTuningBatchBuilder(kn.Recipe(seed=0), model).build_batch(
        0, (*training_arrays, np.float32([1, 2, 3, 4]))
    )
    assert (labels["weight"].tolist(), labels["is_rehearsal"].tolist()) == ([1, 2, 3, 4, 0], [False] * 4 + [True])
    assert not np.allclose(audio[:4], training_arrays[0], atol=1e-3)
    outputs = model(audio)
    targets = model.build_targets(keras.tree.map_structure(tf.constant, labels), outputs)
    assert np.sum(model.compute_distillation_loss(targets, outputs)) == pytest.approx(0, abs=0.01)
    scaled_outputs = outputs | {"logits": outputs["logits"] * 0.5}
    assert [
        clip_loss.sum() > 0.5 for clip_loss in model.compute_distillation_loss(targets, scaled_outputs).numpy()
    ] == [False] * 4 + [True]


def test_fit_rejects_invalid_labels_and_missing_steps_per_epoch(model, training_arrays):
    with pytest.raises(TypeError, match="notes"):
        model.fit(training_arrays[0], {"pitches": training_arrays[1]["notes"]})
    with pytest.raises(LabelError, match="the pitch 1[2-9]"):
        model.fit(training_arrays[0], {"notes": training_arrays[1]["notes"] * np.float32([1, 1, 0.25])})
    with pytest.raises(OptionError, match="steps_per_epoch"):
        model.fit(kn.data.synthetic())
    assert kn.zoo.load(MODEL_NAME, pretrained=False).recipe is None


class RecordingDataset(keras.utils.PyDataset):
    """Returns the same batch for each index, and records the indices and the calls of its epoch hooks."""

    def __init__(self, batch, batch_count, **options):
        super().__init__(**options)
        self.batch, self.batch_count, self.events = batch, batch_count, []

    @property
    def num_batches(self):
        return self.batch_count

    def __getitem__(self, index):
        self.events.append(index)
        return self.batch or (np.array([index]),)

    def on_epoch_begin(self):
        self.events.append("begin")

    def on_epoch_end(self):
        self.events.append("end")


def test_infinite_inputs_are_rejected_without_steps_per_epoch(model, training_arrays):
    dataset = RecordingDataset(training_arrays, None)
    for source in (dataset, itertools.repeat(training_arrays)):
        with pytest.raises(OptionError, match="pass steps_per_epoch"):
            model.fit(source)
    for source in (dataset, tf.data.Dataset.from_tensors(training_arrays).repeat()):
        with pytest.raises(OptionError, match="finite dataset"):
            kn.NoteScores(source)


@pytest.mark.full
def test_fit_calls_the_epoch_hooks_of_an_infinite_py_dataset(training_arrays):
    dataset, model = RecordingDataset(training_arrays, None), kn.zoo.load(ROOT / "tests/format_1/tiny")
    model.recipe = kn.Recipe(rehearsal=0)
    model.compile("sgd")
    model.fit(dataset, epochs=2, steps_per_epoch=2, verbose=0)
    assert dataset.events == ["begin", 0, 1, "end", "begin", 2, 3, "end"]


@pytest.mark.parametrize(
    ("batch_count", "workers", "expected_indices"),
    [(2, 1, [0, 1] * 3), (3, 1, [0, 1, 2] * 2), (None, 1, list(range(6))), (2, 2, [0, 1] * 3), (1, 2, [0] * 6)],
)
def test_py_dataset_is_read_in_epochs_between_its_hooks(batch_count, workers, expected_indices):
    dataset = RecordingDataset(None, batch_count, workers=workers)
    batches = batch_sources.iterate_py_dataset(dataset, lambda batch: batch[0].item(), 3, 2, shuffle=False)
    assert list(itertools.islice(batches, 6)) == expected_indices
    assert [event if isinstance(event, str) else "" for event in dataset.events] == ["begin", "", "", "end"] * 3


@pytest.mark.full
@pytest.mark.parametrize(
    ("name", "policy"),
    [
        (MODEL_NAME, "mixed_float16"),
        ("melody", "mixed_bfloat16"),
        ("piano", "mixed_bfloat16"),
        ("piano_large", "mixed_bfloat16"),
    ],
)
def test_mixed_precision_trains_from_arrays(name, policy, training_arrays, ode_labels):
    with use_dtype_policy(policy):
        model = kn.zoo.load(name)
    assert [model.get_layer(layer).compute_dtype for layer in ("level", "trunk")] == ["float32", policy[6:]]
    initial_weights = model.get_weights()
    history = model.fit(*training_arrays, batch_size=1, verbose=0).history
    assert np.isfinite(history["loss"]).all()
    assert not all(map(np.array_equal, initial_weights, model.get_weights(), strict=True))
    with use_dtype_policy(policy):
        assert get_pitches(model.transcribe(ODE_PATH)) == get_pitches(ode_labels)
    model.set_weights([0 * weight for weight in initial_weights])
    assert get_pitches(model.transcribe(ODE_PATH)) != get_pitches(ode_labels)  # it uses the current weights


@pytest.mark.full
def test_ctc_model_trains_under_xla_with_the_same_loss(training_arrays):
    architecture = {"units": 4, "projection_units": 2, "channels": 2, "lags": []}
    model = models.build_model(ModelConfig("tiny", "line", architecture=architecture))
    model.compile("sgd", run_eagerly=True)
    expected_loss = model.test_on_batch(*training_arrays)[0]
    model.compile("sgd", jit_compile=True)
    losses = [model.train_on_batch(*training_arrays)[0] for _ in range(2)]
    assert losses[1] < losses[0] == pytest.approx(expected_loss, rel=1e-2)


def test_fit_traces_each_step_once_for_clips_of_any_length(monkeypatch):
    traced_shapes = []

    def record_shape(model, batch):
        traced_shapes.append(tuple(batch[0].shape))
        model.optimizer.apply([tf.zeros_like(model.weights[0])], model.weights[:1])
        return {}

    model = kn.zoo.load(ROOT / "tests/format_1/tiny", pretrained=False)
    model.compile("sgd")
    for name in ("train_step", "test_step"):
        monkeypatch.setattr(Transcriber, name, record_shape)
    clips = kn.data.from_arrays([np.zeros(n) for n in (800, 1600, 3200)], [[]] * 3, sample_rate=16000, batch_size=2)
    model.fit(clips, validation_data=clips, epochs=2, verbose=0)
    assert traced_shapes == [(None, None)] * 2
    assert model.optimizer.iterations.numpy() == 8


def test_saved_model_accepts_any_input_length(model, ode_samples, tmp_path):
    model.export(tmp_path / "served", verbose=False)
    saved_model = tf.saved_model.load(tmp_path / "served")
    for audio in (ode_samples[None, :9000], ode_samples[:40000].reshape(2, -1)):
        assert saved_model.serve(audio)["logits"].numpy() == pytest.approx(model(audio)["logits"].numpy(), abs=1e-3)


def test_custom_head_on_backbone_trains_and_reloads(training_arrays, tmp_path):
    backbone = kn.zoo.load(MODEL_NAME).backbone
    backbone.trainable = False
    pooled_features = keras.layers.GlobalAveragePooling2D()(backbone.output)
    custom_model = keras.Model(backbone.input, keras.layers.Dense(1)(pooled_features))
    custom_model.compile(keras.optimizers.Adam(0.02), "mse")
    losses = custom_model.fit(training_arrays[0], np.full(4, 9.0), epochs=3, verbose=0).history["loss"]
    assert losses[-1] < losses[0]
    custom_model.save(tmp_path / "own.keras")
    loaded_model = keras.saving.load_model(tmp_path / "own.keras")
    assert loaded_model(training_arrays[0]).numpy() == pytest.approx(custom_model(training_arrays[0]).numpy())
    assert len(loaded_model.trainable_weights) == 2
    assert loaded_model.optimizer.iterations.numpy() == 3


def test_failed_export_preserves_weights(model, tmp_path, monkeypatch):
    monkeypatch.setattr(verification.StreamingModel, "from_model", lambda *_: 1 / 0)
    (tmp_path / "model.onnx").write_bytes(b"of older weights")
    with pytest.raises(ModelError, match="the weights are saved"):
        kn.zoo.save(model, tmp_path, overwrite=True)
    assert not (tmp_path / "model.onnx").exists()
    assert all(map(np.array_equal, kn.zoo.load(tmp_path).get_weights(), model.get_weights(), strict=True))


@pytest.mark.full
def test_fitting_on_note_labels_preserves_melody_contour():
    model = kn.zoo.load("melody")
    model.fit(kn.data.from_folder(CLIPS_DIRECTORY, seed=0), epochs=3, verbose=0)
    times = np.arange(0, 5, 0.02)
    original_pitches, finetuned_pitches = (
        notes.contour.pitches_at(times) for notes in (kn.transcribe(ODE_PATH, "melody"), model.transcribe(ODE_PATH))
    )
    assert np.mean(abs(finetuned_pitches - original_pitches)[original_pitches > 0] < 0.1) > 0.95
