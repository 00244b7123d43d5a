"""Callbacks for `fit`."""

import json
import tempfile
from collections.abc import Iterable
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import keras
import numpy as np

from keras_notes.core.annotations import Annotations, Clip
from keras_notes.core.constants import KEY_COUNT, LOWEST_PITCH, SAMPLE_RATE
from keras_notes.core.errors import OptionError
from keras_notes.core.files import StrPath, write_atomically, write_json
from keras_notes.core.note_array import NoteArray
from keras_notes.data.batches import Batch, uncollate_batch
from keras_notes.evaluation import metrics as evaluation
from keras_notes.models.targets import complete_labels
from keras_notes.training.batch_sources import is_infinite
from keras_notes.training.checkpoints import CHECKPOINT_DIRECTORY, Checkpoint

OUTCOME_FILE, ORIGINAL_WEIGHTS_FILE, BEST_WEIGHTS_FILE = "outcome.json", "original.weights.h5", "best.weights.h5"
ROLL_SECONDS = 12
PIXELS_PER_SECOND, PIXELS_PER_KEY = 80, 4
ROLL_COLOURS = np.array([(255, 255, 255), (60, 120, 230), (235, 100, 50), (60, 60, 60)], np.uint8)
METRIC_TOLERANCE = 0.004  # smaller metric differences are noise on a few recordings
MAX_ERROR_RATIO = 1.15  # smaller ratios of error rates are also treated as noise
BLEND_FACTOR = 0.8  # interpolation factor from the original weights (0) to the fine-tuned ones (1)


class NoteScores(keras.callbacks.Callback):
    """After each epoch, transcribes a finite dataset and adds `val_note_f1` and the other metrics to the logs.

    List it before the callbacks that monitor those. With `log_dir`, it also writes them to TensorBoard, with a piano
    roll of the first clip: blue is the reference, orange the estimate, and dark grey both.

    Args:
        dataset: Batches of `(audio, labels)`.
        log_dir: The TensorBoard log directory.

    Example:
        >>> clips = kn.data.from_folder("examples/clips")
        >>> history = kn.zoo.load("lstmp_80_20").fit(clips, callbacks=[kn.NoteScores(clips)], verbose=0).history
        >>> history["val_note_f1"][0] > 0.8
        True
    """

    def __init__(self, dataset: Iterable[Batch], log_dir: StrPath | None = None) -> None:
        if is_infinite(dataset):
            raise OptionError("NoteScores needs a finite dataset, but dataset is infinite; pass a part of it")
        super().__init__()
        self.dataset = dataset
        self.log_dir = log_dir

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        logs.update({f"val_{name}": value for name, value in self.compute_metrics(epoch).items()})

    def compute_metrics(self, step: int | None = None) -> dict[str, float]:
        batches = ((audio, complete_labels(audio, labels)) for audio, labels, *_ in self.dataset)
        clips = (clip for batch in batches for clip in uncollate_batch(keras.tree.map_structure(np.asarray, batch)))
        reference_estimate_pairs = [
            (_get_reference(clip), self.model.transcribe(clip.audio, sample_rate=SAMPLE_RATE, rhythm_model=None))
            for clip in clips
        ]
        metrics = evaluation.compute_metrics(reference_estimate_pairs)
        if self.log_dir and step is not None:
            import tensorflow as tf

            writer = tf.summary.create_file_writer(str(Path(self.log_dir, "validation")))
            with writer.as_default(step):
                for name, value in metrics.items():
                    tf.summary.scalar(name, value)
                reference, estimate = reference_estimate_pairs[0]
                piano_roll = _render_piano_roll(reference.timed_notes) + 2 * _render_piano_roll(estimate.array)
                tf.summary.image("piano_roll", ROLL_COLOURS[piano_roll][None])
            writer.close()
        return metrics


@dataclass
class Outcome:
    """The validation metrics of a fine-tuning run."""

    measure: str  # name of the monitored metric
    before: dict[str, float]
    after: dict[str, float]  # of the weights that were kept
    best_epoch: int = 0  # 0 if none was better than the original weights
    epochs: int = 0
    latest: float = 0  # the monitored metric in the last epoch
    highest: float = 0  # its maximum over all epochs


class KeepBest(Checkpoint):
    """Stops fine-tuning early and restores the best weights, or the original ones if no epoch improves on them.

    An epoch is accepted if it improves on the original weights and has at most 15% more errors than the best so far.
    The last accepted weights are averaged 80:20 with the original ones to reduce forgetting, if that meets the same
    criteria. `outcome.before` and `outcome.after` hold the validation metrics.

    Args:
        scores: The callback that evaluates each epoch. Don't also pass it to `fit`.
        patience: The number of epochs since the last accepted one after which training stops.
        folder: The checkpoint directory. To resume a run, pass it again, and `initial_epoch=epochs_done` to `fit`.

    Example:
        >>> training, validation = kn.data.from_folder("examples/clips", validation_split=0.3, subset="both")
        >>> model, keep_best = kn.zoo.load("piano"), kn.KeepBest(kn.NoteScores(validation))
        >>> model.compile(keras.optimizers.Adam(1.0))  # a learning rate high enough to degrade the model
        >>> logs = model.fit(training, callbacks=[keep_best], verbose=0).history
        >>> logs["val_note_f1"][0] < 0.5, keep_best.scores.compute_metrics()["note_f1"] > 0.9  # weights restored
        (True, True)
    """

    def __init__(self, scores: NoteScores, patience: int = 4, folder: StrPath | None = None) -> None:
        self._temporary_directory = tempfile.TemporaryDirectory(prefix="keras-notes-")
        super().__init__(Path(folder or self._temporary_directory.name, CHECKPOINT_DIRECTORY))
        self.scores = scores
        self.patience = patience
        outcome_path = self.directory / OUTCOME_FILE
        self.outcome = (
            Outcome(**json.loads(outcome_path.read_bytes())) if outcome_path.is_file() else Outcome("", {}, {})
        )

    @property
    def epochs_done(self) -> int:
        return self.outcome.epochs

    @property
    def should_stop(self) -> bool:
        outcome = self.outcome
        return outcome.epochs - (0 if outcome.highest == 1 else outcome.best_epoch) >= self.patience

    def on_train_begin(self, logs: Any = None) -> None:
        self.scores.set_model(self.model)
        if not self.model.optimizer.built:  # the checkpoint includes its state
            self.model.optimizer.build(self.model.trainable_variables)
        super().on_train_begin(logs)
        if not self.outcome.epochs:
            initial_metrics = self.scores.compute_metrics(step=-1)
            metric_name = next(name for name in ("note_f1", "overall", "recognition_rate") if name in initial_metrics)
            self.outcome = Outcome(metric_name, initial_metrics, initial_metrics)
            with write_atomically(self.directory / ORIGINAL_WEIGHTS_FILE) as temporary_path:
                self.model.save_weights(temporary_path)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self.scores.on_epoch_end(epoch, logs)
        outcome = self.outcome
        metrics = {name: logs[f"val_{name}"] for name in outcome.before}
        outcome.epochs, outcome.latest = epoch + 1, metrics[outcome.measure]
        sort_keys = [(values[outcome.measure], values.get("note_offset_f1", 0)) for values in (metrics, outcome.before)]
        if sort_keys[0] > sort_keys[1] and _is_within_tolerance(outcome.latest, outcome.highest):
            outcome.after, outcome.best_epoch = metrics, outcome.epochs  # within the tolerance, the later epoch wins
        outcome.highest = max(outcome.highest, outcome.latest)
        super().on_epoch_end(epoch, logs)
        self.model.stop_training |= self.should_stop

    def on_train_end(self, logs: Any = None) -> None:
        self.model.load_weights(self.directory / ORIGINAL_WEIGHTS_FILE)
        if self.outcome.best_epoch:
            original_weights = self.model.get_weights()
            self.model.load_weights(self.directory / BEST_WEIGHTS_FILE)
            blend_weights(self.model, original_weights, self.scores, self.outcome)

    def save_extra_files(self, directory: Path) -> None:
        write_json(directory / OUTCOME_FILE, asdict(self.outcome))
        if self.outcome.best_epoch == self.outcome.epochs:
            self.model.save_weights(directory / BEST_WEIGHTS_FILE)


def blend_weights(model: keras.Model, base_weights: list[np.ndarray], callback: NoteScores, outcome: Outcome) -> None:
    """Interpolate from `base_weights` to the weights of `model` by BLEND_FACTOR, and update `outcome.after`.

    Revert unless the metric from `callback` exceeds `outcome.before` and is within tolerance of `outcome.after`.
    """
    tuned_weights = model.get_weights()
    model.set_weights(
        [
            base_weight + BLEND_FACTOR * (tuned_weight - base_weight)
            for base_weight, tuned_weight in zip(base_weights, tuned_weights, strict=True)
        ]
    )
    blended_metrics = callback.compute_metrics()
    metric_value = blended_metrics[outcome.measure]
    if metric_value > outcome.before[outcome.measure] and _is_within_tolerance(
        metric_value, outcome.after[outcome.measure]
    ):
        outcome.after = blended_metrics
    else:
        model.set_weights(tuned_weights)


def _is_within_tolerance(value: float, best_value: float) -> bool:
    return 1 - value <= MAX_ERROR_RATIO * (1 - best_value) + METRIC_TOLERANCE


def _get_reference(clip: Clip) -> Annotations:
    """Return the annotations of `clip`, without the notes that have a negative onset."""
    if (notes := clip.annotations.timed_notes) is None:
        return clip.annotations
    return replace(clip.annotations, notes=notes[notes.onset >= 0].sort_by_onset())


def _render_piano_roll(notes: NoteArray | None) -> np.ndarray:
    piano_roll = np.zeros((KEY_COUNT, ROLL_SECONDS * PIXELS_PER_SECOND), int)
    for onset, offset, pitch, *_ in notes.to_rows() if notes else ():
        start_column, end_column = (round(time * PIXELS_PER_SECOND) for time in (onset, offset))
        piano_roll[
            np.clip(round(pitch) - LOWEST_PITCH, 0, KEY_COUNT - 1), start_column : max(end_column - 1, start_column + 1)
        ] = 1
    return piano_roll[::-1].repeat(PIXELS_PER_KEY, axis=0)
