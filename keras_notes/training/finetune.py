"""`keras-notes finetune`: `fit` on the user's recordings, keeping the original weights unless validation improves."""

import math
import shutil
import sys
from collections.abc import Hashable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_notes import zoo
from keras_notes.core import registry
from keras_notes.core.annotations import Clip
from keras_notes.core.config import TrainingConfig
from keras_notes.core.constants import HOP, SAMPLE_RATE
from keras_notes.core.errors import LabelError, ModelError, OptionError
from keras_notes.core.files import StrPath, check_not_inputs, check_writable, write_json
from keras_notes.data import corpus, datasets
from keras_notes.data.batches import Batch, collate_clips
from keras_notes.formats.recording_sources import find_training_subsets
from keras_notes.formats.splits import split_recordings
from keras_notes.models.base import LEARNING_RATE, Transcriber
from keras_notes.synthesis.microphone import add_user_noise
from keras_notes.training import checkpoints
from keras_notes.training.callbacks import KeepBest, NoteScores, Outcome
from keras_notes.training.recipe import Recipe
from keras_notes.training.train import create_optimizer

EPOCHS = 15
CLIP_SECONDS, BATCH_SIZE = 3, 4
MAX_EPOCH_STEPS = 100
PASSES_PER_EPOCH = 4  # over the training audio, up to MAX_EPOCH_STEPS
MAX_VALIDATION_SECONDS = 300
MIN_XLA_STEPS = 50  # in a shorter run, compiling takes longer than the faster steps save
SETTINGS_FILE = "finetune.json"


def finetune(
    folder: StrPath,
    model: StrPath = registry.DEFAULT_MODEL,
    *,
    out: StrPath,
    epochs: int = EPOCHS,
    learning_rate: float = LEARNING_RATE,
    validation_split: float = 0.2,
    noise: StrPath | None = None,
    seed: int = 0,
    trust_labels: bool = False,
    force: bool = False,
) -> Outcome:
    """Fine-tune a model on labelled recordings, and save the best weights as a model directory.

    Repeating the call resumes an interrupted run.

    Args:
        folder: A directory of recordings, each with a label file or musical score of the same name.
        model: A zoo name, a model directory or a `.keras` file.
        out: The output directory.
        epochs: The maximum number of epochs.
        learning_rate: The peak of the learning rate schedule.
        validation_split: The fraction of the recordings to use for validation.
        noise: A directory of noise recordings to mix in.
        seed: The random seed; the same value reproduces a run.
        trust_labels: Whether to skip checking the labels against the audio.
        force: Whether to ignore any checkpoint and overwrite an existing model in `out`.

    Example:
        >>> outcome = kn.finetune("examples/clips", "lstmp_80_20", out="tuned", epochs=1)
        Tuning on ...
        >>> outcome.epochs, outcome.latest > 0.9  # the validation note F1 of the fine-tuned weights
        (1, True)
    """
    if epochs < 1 or not learning_rate > 0 or not 0 < validation_split < 1 or seed < 0:
        raise OptionError(
            "expected positive epochs and learning_rate, a validation_split between 0 and 1 and a non-negative seed, "
            f"but got {epochs=}, {learning_rate=}, {validation_split=}, {seed=}"
        )
    out, run_directory = Path(out), Path(out, checkpoints.RUN_DIRECTORY)
    model_path = registry.locate_model(model)
    settings = [str(path and Path(path).resolve()) for path in (folder, model_path, noise)]
    settings += map(str, (epochs, learning_rate, validation_split, seed))
    check_not_inputs([out], [model_path])
    is_resumed = not force and checkpoints.is_resumed_run(out, SETTINGS_FILE, settings, "use --force to overwrite it")
    zoo.check_output_directory(out, overwrite=True)
    check_writable(run_directory / SETTINGS_FILE)

    strategy = _select_strategy()
    keras.utils.set_random_seed(seed)
    with strategy.scope():
        tuned_model = zoo.load(model)
    if not isinstance(tuned_model, Transcriber):
        raise ModelError(f"{model} is not a transcriber of the zoo's families; train it with Keras's compile and fit")
    if tuned_model.abilities.rhythm:
        raise OptionError(
            "finetune selects epochs by note metrics, which the rhythm model lacks; "
            "call fit with kn.data.from_folder(directory, rhythm=True)"
        )
    (labelled_recordings,) = find_training_subsets(folder)
    clips_by_path = corpus.load_recordings(
        labelled_recordings, check_labels=not trust_labels, reject_misaligned=True, model=model_path
    )
    noises = corpus.load_noises(noise) if noise else []
    for path, clip in clips_by_path.items():
        tuned_model.check_labels(clip.annotations, str(path))
    groups = [source.group for source in labelled_recordings]  # recordings that share their labels stay in one subset
    training_clips, validation_clips = _split_validation(list(clips_by_path.values()), groups, validation_split, seed)
    training_seconds = sum(len(clip.audio) for clip in training_clips) / SAMPLE_RATE
    epoch_steps = int(np.clip(PASSES_PER_EPOCH * training_seconds / CLIP_SECONDS / BATCH_SIZE, 10, MAX_EPOCH_STEPS))
    replica_count = strategy.num_replicas_in_sync
    # XLA more than halves the step time, but needs few shapes and a single device.
    use_xla = replica_count == 1 and epochs * epoch_steps >= MIN_XLA_STEPS
    with strategy.scope():
        training_config = TrainingConfig(epochs, epoch_steps, learning_rate=learning_rate)
        tuned_model.compile(create_optimizer(training_config, averaged_steps=epoch_steps // 2), jit_compile=use_xla)
        tuned_model.optimizer.build(tuned_model.trainable_variables)
    tuned_model.recipe = Recipe(seed=seed, noises=noises, original=tuned_model.get_weights())

    if not is_resumed:
        shutil.rmtree(run_directory / checkpoints.CHECKPOINT_DIRECTORY, ignore_errors=True)
    write_json(run_directory / SETTINGS_FILE, settings)
    validation_seconds = sum(len(clip.audio) for clip in validation_clips) / SAMPLE_RATE
    print(f"Tuning on {training_seconds:.0f} s, with {validation_seconds:.0f} s for validation.")
    validation_batches = _build_validation_batches(validation_clips, noises, seed)
    keep_best = KeepBest(NoteScores(validation_batches, run_directory), folder=run_directory)
    initial_epoch = keep_best.epochs_done
    tuned_model.fit(
        datasets.build_step_dataset(
            partial(_sample_batch, training_clips, replica_count, seed), initial_epoch * epoch_steps
        ),
        initial_epoch=initial_epoch,
        epochs=initial_epoch if keep_best.should_stop else epochs,
        steps_per_epoch=epoch_steps,
        callbacks=[keep_best, *checkpoints.create_common_callbacks(run_directory)],
        verbose=1 if sys.stdout.isatty() else 2,
    )
    zoo.save(tuned_model, out, {"held_back": keep_best.outcome.after}, overwrite=True)
    (run_directory / SETTINGS_FILE).unlink()
    shutil.rmtree(keep_best.directory)
    return keep_best.outcome


def _sample_batch(recordings: Sequence[Clip], replica_count: int, seed: int, step: int) -> Batch:
    """Sample excerpts of `recordings`, determined by `seed` and `step`. Untimed ones are bucketed by length, uncut."""
    rng, clip_samples = np.random.default_rng((seed, step)), CLIP_SECONDS * SAMPLE_RATE
    lengths = np.array([len(clip.audio) for clip in recordings])
    length_buckets = np.floor(np.log2(lengths.max() / lengths)).clip(max=3) + 1
    bucket_ids = np.where([clip.annotations.has_times for clip in recordings], 0, length_buckets)
    bucket_id = rng.choice(bucket_ids, p=lengths / lengths.sum())
    sampling_weights = lengths * (bucket_ids == bucket_id)
    max_samples = int(sampling_weights.max()) if bucket_id else clip_samples
    clips = []
    clip_count = math.ceil(BATCH_SIZE * clip_samples / max_samples) * replica_count
    for index in rng.choice(len(sampling_weights), clip_count, p=sampling_weights / sampling_weights.sum()):
        # Widen the range at both ends, or a recording's first and last notes would be undersampled.
        max_start = max(lengths[index] - max_samples, 0)
        start_sample = (
            int(np.clip(rng.uniform(-clip_samples / 4, max_start + clip_samples / 4), 0, max_start)) // HOP * HOP
        )
        clips.append(recordings[index].crop(start_sample, start_sample + max_samples))
    return collate_clips(clips, max_samples)


def _select_strategy() -> tf.distribute.Strategy:
    gpus = tf.config.list_logical_devices("GPU")
    should_mirror = len(gpus) > 1 and not tf.distribute.has_strategy()
    return tf.distribute.MirroredStrategy() if should_mirror else tf.distribute.get_strategy()


def _split_validation(
    recordings: list[Clip], groups: Sequence[Hashable], fraction: float, seed: int
) -> tuple[list[Clip], list[Clip]]:
    """Hold out `fraction` of `recordings` by group or, if there is only one group, the end of each recording."""
    if len(set(groups)) > 1:
        return split_recordings(recordings, fraction, seed, groups)
    training_clips, validation_clips = [], []
    for clip in recordings:
        if not clip.annotations.has_times or len(clip.audio) < SAMPLE_RATE:
            raise LabelError(
                "validation needs two recordings with separate labels and performers, or recordings of at least 1 s "
                "with note times; add a recording"
            )
        split_index = max(int((1 - fraction) * len(clip.audio)) // HOP, 1) * HOP
        training_clips.append(clip.crop(0, split_index))
        validation_clips.append(clip.crop(split_index, len(clip.audio)))
    return training_clips, validation_clips


def _build_validation_batches(recordings: list[Clip], noises: list[Any], seed: int) -> list[Batch]:
    rng = np.random.default_rng(seed)
    spans = [(recording, *span) for recording in recordings for span in recording.split_spans(40)]
    batches, sample_count = [], 0
    for index in rng.permutation(len(spans)):
        if sample_count < MAX_VALIDATION_SECONDS * SAMPLE_RATE:
            clip = Clip.crop(*spans[index])
            batches.append(collate_clips([replace(clip, audio=add_user_noise(rng, clip.audio, noises))]))
            sample_count += len(clip.audio)
    return batches
