"""The rhythm model's per-frame targets, built from a batch's beats and drum hits."""

from typing import Any

import numpy as np
from keras import ops

from keras_notes.core.beats import DRUM_CLASSES
from keras_notes.core.constants import FRAME_RATE, HOP
from keras_notes.layers.base import Tensor

PERIOD_CLASSES = np.geomspace(0.22, 1.5, 36).astype("float32")  # in seconds
PHASE_COUNT = 12
NO_EVENT_FRAMES = 1e4  # the distance to the nearest beat or hit, if there is none
BEAT_SIGMA_FRAMES, DOWNBEAT_SIGMA_FRAMES, HIT_SIGMA_FRAMES = 1.25, 3.0, 0.8  # standard deviations of the targets
KEY_CLASSES = np.array([[key in keys for keys in DRUM_CLASSES.values()] for key in range(128)], "float32")


class RhythmTargets:
    """`values` and `weights` hold each output's target and loss weight, by clip and frame of the audio."""

    def __init__(self, labels: dict[str, Tensor], frame_count: Tensor) -> None:
        frame_indices = ops.arange(frame_count, dtype="float32")
        self.frame_count = frame_count
        self.frame_mask = ops.cast(frame_indices * HOP < ops.cast(labels["length"], "float32")[:, None], "float32")
        self.seconds = ops.maximum(ops.sum(self.frame_mask), 1) / FRAME_RATE
        self.original_outputs: Any = labels.get("original")  # the outputs before fine-tuning
        self.values: dict[str, Tensor] = {}
        self.weights: dict[str, Tensor] = {}
        self._is_labelled: dict[str, Tensor] = {}  # whether each clip has the labels for an output
        self._is_rehearsal = labels.get("is_rehearsal", False)
        self._clip_weights = labels["weight"]
        self._add_beat_targets(frame_indices, ops.cast(labels["beats"], "float32"), labels["has_beats"])
        self._add_drum_targets(frame_indices, ops.cast(labels["drum_hits"], "float32"), labels["has_drum_hits"])

    def get_distillation_mask(self, name: str) -> Tensor:
        """Return a `(batch, 1)` mask that is 1 for rehearsal clips and for clips without labels for output `name`."""
        is_distilled = ops.logical_or(self._is_rehearsal, ops.logical_not(self._is_labelled[name]))
        return ops.cast(is_distilled, "float32")[:, None]

    def _add_beat_targets(self, frames: Tensor, rows: Tensor, has_beats: Tensor) -> None:
        times, beat_numbers = ops.unstack(rows, axis=-1)
        lags = frames[:, None] - FRAME_RATE * times[:, None]  # (batch, frames, beats)
        is_beat, is_downbeat = (beat_numbers > 0)[:, None], (beat_numbers == 1)[:, None]
        frames_since_beat = _compute_masked_min(lags, is_beat & (lags >= 0))
        frames_until_beat = _compute_masked_min(-lags, is_beat & (lags < 0))
        distance = ops.minimum(frames_since_beat, frames_until_beat)
        period_frames = frames_since_beat + frames_until_beat
        self._add_target("beat", _compute_gaussian(distance, BEAT_SIGMA_FRAMES)[:, :, None], has_beats)

        is_nearest_downbeat = ops.cast(_compute_masked_min(ops.abs(lags), is_downbeat) <= distance, "float32")
        has_downbeats = ops.any(beat_numbers == 1, axis=1)
        proximity = _compute_gaussian(distance, DOWNBEAT_SIGMA_FRAMES)
        self._add_target("downbeat", is_nearest_downbeat[:, :, None], has_beats & has_downbeats, proximity)

        is_between_beats = ops.cast(period_frames < FRAME_RATE * PERIOD_CLASSES[-1], "float32")
        period_errors = ops.log(period_frames[:, :, None] / (FRAME_RATE * PERIOD_CLASSES))
        phase_errors = (frames_since_beat / period_frames)[:, :, None] - np.arange(
            PHASE_COUNT, dtype="float32"
        ) / PHASE_COUNT
        self._add_target("period", ops.softmax(-0.5 * ops.square(period_errors / 0.05)), has_beats, is_between_beats)
        self._add_target("phase", ops.softmax(12 * ops.cos(2 * np.pi * phase_errors)), has_beats, is_between_beats)

    def _add_drum_targets(self, frames: Tensor, rows: Tensor, has_hits: Tensor) -> None:
        times, keys, velocities = ops.unstack(rows, axis=-1)
        classes = ops.take(KEY_CLASSES, ops.cast(ops.clip(keys, 0, 127), "int32"), axis=0)  # (batch, hits, classes)
        distances = ops.abs(frames[:, None] - FRAME_RATE * times[:, None])  # (batch, frames, hits)
        class_distances = [_compute_masked_min(distances, mask[:, None] > 0) for mask in ops.unstack(classes, axis=-1)]
        self._add_target("drums", _compute_gaussian(ops.stack(class_distances, axis=-1), HIT_SIGMA_FRAMES), has_hits)

        # A velocity is a target in the two frames nearest to its hit. Other frames have the target 0, which is masked.
        is_near = ops.cast((distances < 1) & (velocities > 0)[:, None], "float32")
        velocity_sums, hit_counts = (ops.matmul(is_near, classes * x) for x in (velocities[:, :, None] / 127, 1.0))
        has_velocities = has_hits & ops.any(velocities > 0, axis=1)
        self._add_target("drum_velocity", velocity_sums / ops.maximum(hit_counts, 1), has_velocities)

    def _add_target(self, name: str, value: Tensor, is_labelled: Tensor, frame_weights: Tensor = 1.0) -> None:
        self.values[name], self._is_labelled[name] = value, is_labelled
        clip_weights = ops.cast(is_labelled, "float32") * self._clip_weights
        self.weights[name] = clip_weights[:, None] * self.frame_mask * frame_weights


def _compute_masked_min(distances: Tensor, mask: Tensor) -> Tensor:
    return ops.min(ops.where(mask, distances, NO_EVENT_FRAMES), axis=-1)


def _compute_gaussian(distance: Tensor, sigma: float) -> Tensor:
    return ops.exp(-0.5 * ops.square(distance / sigma))
