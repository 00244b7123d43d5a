import json
import multiprocessing
import os
import sys
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
from conftest import CLIPS_DIRECTORY, run_python

import keras_notes as kn
from keras_notes import audio
from keras_notes.cli import main
from keras_notes.core import checksums, registry
from keras_notes.core.annotations import Annotations
from keras_notes.core.config import ModelConfig, TrainingConfig
from keras_notes.core.note_array import NoteArray
from keras_notes.data.sources import create_clip_source, iterate_training_batches
from keras_notes.data.workers import interleave_workers
from keras_notes.errors import ModelError, OutputError
from keras_notes.synthesis import arrangement_clips
from keras_notes.synthesis.pack import Pack, Recording
from keras_notes.training import teacher, train
from keras_notes.training.checkpoints import Checkpoint

RECIPES_DIRECTORY = Path(__file__).parents[1] / "recipes"
TINY_CONFIG = ModelConfig(
    "tiny",
    "line",
    architecture={"units": 8, "projection_units": 4, "channels": 4, "lags": [[1]]},
    training=TrainingConfig(epochs=2, steps_per_epoch=6, batch_size=2, clip_seconds=1.0),
)


@pytest.fixture(scope="module")
def baseline_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("unbroken")
    TINY_CONFIG.save(directory / "tiny.json")
    assert main(["train", str(directory / "tiny.json"), "--out", str(directory / "run")]) == 0
    return directory / "run"


def read_losses(directory):
    return np.genfromtxt(directory / "training/log.csv", delimiter=",", names=True)["loss"]


def test_train_writes_loadable_model_and_logs(baseline_directory):
    assert len(kn.transcribe(np.zeros(16000), baseline_directory, sample_rate=16000)) == 0
    assert len(read_losses(baseline_directory)) == 2
    assert list(baseline_directory.rglob("events.out.tfevents.*"))


def test_blend_with_contributes_a_fifth_of_the_final_weights(baseline_directory, tmp_path):
    config = replace(TINY_CONFIG, training=replace(TINY_CONFIG.training, epochs=0, blend_with=str(baseline_directory)))
    models = train.train_model(config, tmp_path), train.build_untrained_model(config), kn.zoo.load(baseline_directory)
    blended, initial, other = (np.concatenate([w.ravel() for w in model.get_weights()]) for model in models)
    assert abs(initial - other).max() > 1e-3
    assert blended == pytest.approx(0.8 * initial + 0.2 * other, abs=1e-6)
    provenance = json.loads((tmp_path / "provenance.json").read_bytes())
    assert list(provenance["start_from_sha256"]) == [str(baseline_directory)]


@pytest.mark.full
def test_interrupted_run_resumes_to_same_weights(baseline_directory, tmp_path, monkeypatch):
    def interrupt_second_epoch(callback, epoch, logs=None):
        if epoch == 1:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Checkpoint, "on_epoch_begin", interrupt_second_epoch)
        train.train_model(TINY_CONFIG, tmp_path)
    resumed_model = train.train_model(TINY_CONFIG, tmp_path)
    assert read_losses(tmp_path) == pytest.approx(read_losses(baseline_directory), rel=1e-4)
    for actual_weights, expected_weights in zip(
        resumed_model.get_weights(), kn.zoo.load(baseline_directory).get_weights(), strict=True
    ):
        assert actual_weights == pytest.approx(expected_weights, abs=1e-4)


@pytest.mark.full
def test_extended_run_matches_training_its_config_from_scratch(baseline_directory, tmp_path):
    assert main(["train", str(baseline_directory), "--more", "1", "--out", str(tmp_path / "longer")]) == 0
    assert read_losses(tmp_path / "longer").size == 1
    baseline_model, extended_model = (kn.zoo.load(directory) for directory in (baseline_directory, tmp_path / "longer"))
    assert extended_model.config.training == replace(TINY_CONFIG.training, more_epochs=[1])
    provenance = json.loads((tmp_path / "longer/provenance.json").read_text())
    assert provenance["start_from_sha256"] == {
        str(baseline_directory): checksums.compute_sha256(baseline_directory / "model.weights.h5")
    }
    retrained_model = train.train_model(extended_model.config, tmp_path / "afresh")
    assert not np.allclose(extended_model.get_weights()[0], baseline_model.get_weights()[0], atol=1e-4)
    for actual_weights, expected_weights in zip(
        extended_model.get_weights(), retrained_model.get_weights(), strict=True
    ):
        assert actual_weights == pytest.approx(expected_weights, abs=1e-4)


def test_more_option_requires_model_directory(baseline_directory, tmp_path, capsys):
    assert main(["train", str(baseline_directory / "config.json"), "--more", "1", "--out", str(tmp_path / "run")]) != 0
    assert "model directory" in capsys.readouterr().err


def test_copy_weights_transfers_compatible_layers(model):
    target_model = kn.zoo.load("piano", pretrained=False)
    train.copy_weights(model, target_model)
    trunks = [transcriber.network.get_layer("trunk") for transcriber in (model, target_model)]
    assert np.array_equal(*(trunk.blocks[1].kernel for trunk in trunks))


@pytest.mark.parametrize(
    ("recording_fractions", "message"), [({"choir": 0.5}, "has no such recordings"), ({"a": 0.6, "b": 0.6}, "add up")]
)
def test_invalid_recording_fractions_are_rejected(tmp_path, recording_fractions, message):
    with pytest.raises(ModelError, match=message):
        train.train_model(
            replace(TINY_CONFIG, training=replace(TINY_CONFIG.training, recordings=recording_fractions)), tmp_path
        )


def test_resuming_with_different_config_is_rejected(baseline_directory):
    with pytest.raises(OutputError, match="other settings"):
        train.train_model(replace(TINY_CONFIG, name="other"), baseline_directory)


@pytest.mark.full
def test_jax_trains_with_only_keras_numpy_and_soundfile(tmp_path):
    TINY_CONFIG.save(tmp_path / "tiny.json")
    code = """
import sys
for name in "tensorflow tf2onnx onnx onnxruntime librosa av soxr pretty_midi mir_eval tensorboard".split():
    sys.modules[name] = None
from keras_notes.cli import main
sys.exit(main(["train", "tiny.json", "--out", "run"]))
"""
    run_python(code, cwd=tmp_path, env={**os.environ, "KERAS_BACKEND": "jax"})
    assert np.isfinite(read_losses(tmp_path / "run")).all()
    assert main(["export", str(tmp_path / "run"), "--out", str(tmp_path / "run/model.onnx")]) == 0


def test_workers_generate_distinct_batches_and_resume_deterministically():
    training_config = replace(TINY_CONFIG.training, workers=2)
    all_batches = [audio for audio, _ in islice(iterate_training_batches(training_config, Pack(), 0), 5)]
    resumed_batches = [audio for audio, _ in islice(iterate_training_batches(training_config, Pack(), 3), 2)]
    assert len({audio.tobytes() for audio in all_batches}) == 5
    assert np.array_equal(all_batches[3:], resumed_batches)
    assert not multiprocessing.active_children()


def test_streams_fill_their_parts_of_each_batch_and_reused_clips_resume_deterministically():
    notes = NoteArray.from_rows([(0.1, 3, 60, 0)])
    tracks = np.random.default_rng(0).integers(-999, 999, (16000, 1), np.int16)
    pack = Pack(recordings={"choir": [Recording("a", tracks, Annotations(notes, has_ends=False))]})
    streams = [{"batch_size": 1, "music": "eight_notes"}, {"music": "piano", "recordings": {"choir": 1}}]
    training_config = replace(TINY_CONFIG.training, streams=streams, clip_uses=3)
    batches = list(islice(iterate_training_batches(training_config, pack, 0), 6))
    assert all(labels["has_ends"].tolist() == [True, False, False] for _, labels in batches)
    assert len({clip.tobytes() for audio, _ in batches for clip in audio}) == 6
    assert np.array_equal(next(iterate_training_batches(training_config, pack, 5))[0], batches[5][0])


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"streams": [{"clip_seconds": 2}]}, "keys from music, batch_size, recordings"),
        ({"streams": [{"recordings": {"a": 2}}]}, "add up"),
        ({"streams": [{"batch_size": 0}]}, "batch_size"),
        ({"streams": [{"batch_size": 10**6}]}, "the limit is"),
        ({"clip_uses": 0}, "clip_uses"),
        ({"clip_uses": 2, "same_clips": True}, "same_clips"),
    ],
)
def test_invalid_streams_and_clip_uses_are_rejected(fields, message):
    with pytest.raises(ModelError, match=message):
        ModelConfig.from_dict({"name": "a", "family": "line", "training": fields})


def test_final_learning_rate_selects_a_linear_decay_after_the_warmup():
    training_config = TrainingConfig(1, 100, learning_rate=0.5, final_learning_rate=0.1, warmup_steps=9)
    optimizer, learning_rates = train.create_optimizer(training_config), []
    for step in (0, 9, 50, 100):
        optimizer.iterations.assign(step)
        learning_rates.append(float(optimizer.learning_rate))
    assert learning_rates == pytest.approx([0.05, 0.464, 0.3, 0.1])


def test_arrangements_label_bands_and_leave_drums_and_hum_unlabelled(monkeypatch):
    for category, has_notes in {"band": True, "bends": True, "drums": False, "hum": False}.items():
        monkeypatch.setattr(arrangement_clips, "CATEGORY_PROBABILITIES", {category: 1})
        clip = create_clip_source("arrangements", Pack(), 1.5, seed=0)(0)
        assert 0 < abs(clip.audio).max() <= 1.5
        assert bool(clip.annotations.notes) == has_notes


@pytest.mark.parametrize("path", sorted(RECIPES_DIRECTORY.rglob("*.json")), ids=lambda path: path.stem)
def test_recipe_starts_from_a_zoo_model_or_from_another_recipe(path):
    config = ModelConfig.load(path)
    run_directories = [f"runs/{other_path.stem}" for other_path in path.parent.glob("*.json") if other_path != path]
    assert config.training.start_from in (None, *registry.names(), registry.NOTATION_MODEL, *run_directories)


def test_worker_exit_raises_model_error():
    with pytest.raises(ModelError, match="exit code 3"):
        next(interleave_workers([partial(sys.exit, 3)]))


def test_teacher_onsets_align_with_student_target_frames():
    student = kn.zoo.load("piano")
    samples = audio.read_samples(CLIPS_DIRECTORY / "ode_to_joy.flac", 16000)[None, :32000]
    frame_indices, key_indices = np.nonzero(
        np.array(teacher.load_onset_teacher("piano_large", student)(samples))[0] > 0.5
    )
    reference_notes = [note for note in kn.Notes.load(CLIPS_DIRECTORY / "ode_to_joy.notes.csv") if note.onset < 1.95]
    assert (key_indices + 21).tolist() == [note.pitch for note in reference_notes]
    assert frame_indices == pytest.approx(
        [int(note.onset * 50) + student.delay_frames for note in reference_notes], abs=1
    )


def test_teacher_with_unsupported_student_is_rejected(tmp_path):
    with pytest.raises(ModelError, match="a student like piano"):
        train.train_model(
            replace(TINY_CONFIG, training=replace(TINY_CONFIG.training, teacher="piano_large")), tmp_path / "run"
        )
    assert not (tmp_path / "run").exists()


@pytest.mark.full
def test_divergence_stops_training_early_and_preserves_checkpoint(tmp_path, monkeypatch):
    steps_after_divergence = []

    def corrupt_weights(callback, epoch, logs=None):
        if epoch == 1:
            callback.model.set_weights([np.nan * weights for weights in callback.model.get_weights()])
            callback.on_train_batch_begin = lambda step, logs=None: steps_after_divergence.append(step)

    config = replace(TINY_CONFIG, training=replace(TINY_CONFIG.training, steps_per_epoch=30))
    monkeypatch.setattr(Checkpoint, "on_epoch_begin", corrupt_weights)
    with pytest.raises(ModelError, match="diverged in epoch 2"):
        train.train_model(config, tmp_path)
    assert 0 < len(steps_after_divergence) < 30
    model = train.build_untrained_model(config)
    Checkpoint(tmp_path / "training/checkpoint-1").restore(model)
    assert model.optimizer.iterations.numpy() == 30
    assert all(np.isfinite(weights).all() for weights in model.get_weights())


def test_interrupted_checkpoint_write_preserves_previous_checkpoint(tmp_path, monkeypatch):
    def write_partial_file(filepath, **options):
        Path(filepath).write_bytes(b"half")
        raise KeyboardInterrupt

    model, checkpoint = train.build_untrained_model(TINY_CONFIG), Checkpoint(tmp_path / "checkpoint")
    checkpoint.set_model(model)
    checkpoint.on_epoch_end(0)
    expected_contents = {path: path.read_bytes() for path in checkpoint.directory.iterdir()}
    monkeypatch.setattr(model, "save_weights", write_partial_file)
    with pytest.raises(KeyboardInterrupt):
        checkpoint.on_epoch_end(1)
    assert {path: path.read_bytes() for path in checkpoint.directory.iterdir()} == expected_contents
