"""Training targets built from a batch's labels, and the loss terms that the model families share."""

from copy import copy
from typing import Any, Self

import keras
from keras import ops

from keras_notes.core.annotations import BATCH_SCHEMA, FIELDS
from keras_notes.core.constants import FRAME_RATE, KEY_COUNT, LOWEST_PITCH
from keras_notes.core.note_array import ROW_COLUMNS
from keras_notes.layers.base import Tensor
from keras_notes.models.distillation_losses import compute_sigmoid_kl, compute_smooth_l1, compute_softmax_kl

ARRAY_LABELS = [name for name, field in FIELDS.items() if field.shape]
SNAP_FRAMES = 2


def has_array_labels(labels: Any) -> bool:
    return isinstance(labels, dict) and any(name in labels for name in ARRAY_LABELS)


def complete_labels(audio: Tensor, labels: Any, sample_weight: Tensor = None) -> dict[str, Tensor]:
    """Return every label of `BATCH_SCHEMA`, and each clip's `weight`. `labels` needs one of `ARRAY_LABELS`."""
    if not has_array_labels(labels):
        description = f"the keys {sorted(labels)}" if isinstance(labels, dict) else type(labels).__name__
        raise TypeError(f'Expected labels such as {{"notes": rows}}, or a kn.data dataset. Received: {description}')
    labels = {name: tensor.to_tensor() if hasattr(tensor, "to_tensor") else tensor for name, tensor in labels.items()}
    ones = ops.ones(ops.shape(audio)[:1])
    defaults = {name: ones > 0 for name, (dtype, _) in BATCH_SCHEMA.items() if dtype == "bool"}
    for name in ARRAY_LABELS:
        defaults[name] = ops.zeros((ops.shape(audio)[0], 1, *FIELDS[name].shape[1:]))
        defaults[f"has_{name}"] = ones > (name not in labels)
    all_labels = defaults | {"length": ops.cast(ones, "int32") * ops.shape(audio)[1], "weight": ones} | labels
    if "has_times" not in labels:
        all_labels["notes"] = _sort_notes(ops.cast(all_labels["notes"], "float32"))
    if sample_weight is not None:
        weights = keras.tree.flatten(sample_weight)[0]  # Keras repeats it for each label
        all_labels["weight"] *= ops.reshape(ops.cast(weights, "float32"), (-1,))
    return all_labels


def _sort_notes(notes: Tensor) -> Tensor:
    """Pad `notes` with any missing columns, and sort the rows by onset, with padding and negative onsets last."""
    if len(notes.shape) != 3 or notes.shape[-1] not in range(3, len(ROW_COLUMNS) + 1):
        raise ValueError(
            "Expected notes of shape (batch, rows, 3 or 4): onset, offset, pitch and optionally velocity, padded with "
            f"rows of zeros. Received: {notes.shape}"
        )
    notes = ops.pad(notes, [(0, 0), (0, 1), (0, len(ROW_COLUMNS) - notes.shape[-1])])
    order = ops.argsort(ops.where((notes[:, :, 2] > 0) & (notes[:, :, 0] >= 0), notes[:, :, 0], 1e9), axis=1)
    return ops.take_along_axis(notes, order[:, :, None], axis=1)


def assert_all(condition: Tensor, message: str) -> None:
    """Raise with `message` unless all of `condition` is true. Only TensorFlow can assert inside a compiled step."""
    if keras.backend.backend() == "tensorflow":
        import tensorflow as tf

        tf.debugging.Assert(ops.all(condition), [message])


class NoteTargets:
    """A batch's note labels, converted to the frame indices of a model whose outputs lag by `delay_frames`."""

    def __init__(
        self, labels: dict[str, Tensor], frame_counts: Tensor, frame_count: Tensor, delay_frames: int, frame_rate: float
    ) -> None:
        self.columns = dict(zip(ROW_COLUMNS, ops.unstack(ops.cast(labels["notes"], "float32"), axis=-1), strict=True))
        onset, offset, pitch, self.velocity, *_ = self.columns.values()
        keys = ops.cast(ops.round(pitch), "int32") - LOWEST_PITCH
        self.is_present = pitch > 0
        assert_all(~self.is_present | ((keys >= 0) & (keys < KEY_COUNT)), "MIDI pitches must be 21 to 108")
        self.keys = ops.clip(keys, 0, KEY_COUNT - 1)
        self.pitch_deviation = pitch - ops.round(pitch)  # from the nearest key, in semitones
        self.has_onset = self.is_present & (onset >= 0)  # a negative onset precedes the clip
        self.onset_frame, self.offset_frame = (time * frame_rate + delay_frames for time in (onset, offset))
        self.target_frame = ops.floor(self.onset_frame)  # the first frame in which each note should be reported
        self.frame_count = frame_count
        self.clip_frame_counts = frame_counts
        self.delay_frames = delay_frames
        self.frame_rate = frame_rate
        self.contour = labels["contour"]
        self.has_notes, self.has_contour = labels["has_notes"], labels["has_contour"]
        self.has_times, self.has_ends = labels["has_times"], labels["has_ends"]
        self.seconds = ops.cast(ops.sum(frame_counts), "float32") / frame_rate
        self.weights = labels["weight"]
        self.original_outputs: Any = labels.get("original")  # the outputs before fine-tuning
        self.is_rehearsal = labels.get("is_rehearsal")  # true for clips with distillation targets only
        self.teacher_onsets: Any = None  # the teacher's onset probabilities, aligned to the target frames
        clip_weights = (ops.cast(self.has_times, "float32") * self.weights)[:, None]
        self.onset_weights = ops.cast(self.has_onset, "float32") * clip_weights
        self.frame_mask = ops.cast(ops.arange(frame_count, dtype="int32") < frame_counts[:, None], "float32")
        self.frame_weights = self.frame_mask * clip_weights

    def get_distillation_mask(self, is_labelled: Tensor = True) -> Tensor:
        """Return a `(batch, 1)` mask that is 1 for rehearsal clips and where `is_labelled` is false."""
        return ops.cast(ops.logical_or(self.is_rehearsal, ops.logical_not(is_labelled)), "float32")[:, None]

    def distil_classes(self, outputs: dict[str, Tensor], name: str) -> Tensor:
        return self.get_distillation_mask() * compute_softmax_kl(self.original_outputs[name], outputs[name])

    def distil_details(self, outputs: dict[str, Tensor], weights: Tensor) -> Tensor:
        """Compute the timing and velocity distillation loss, with the original onset probabilities as `weights`."""
        timing_loss = compute_smooth_l1(self.original_outputs["onset_shift"], outputs["onset_shift"], weights)
        velocity_distance = compute_smooth_l1(self.original_outputs["velocity"], outputs["velocity"], weights)
        has_velocities = ops.any(self.velocity > 0, axis=1)
        velocity_loss = self.get_distillation_mask(has_velocities) * velocity_distance
        return 0.15 * self.get_distillation_mask(self.has_times) * timing_loss + velocity_loss

    def distil_sounding(self, outputs: dict[str, Tensor]) -> Tensor:
        divergence = compute_sigmoid_kl(self.original_outputs["sounding"], outputs["sounding"])
        return self.get_distillation_mask(self.has_times & self.has_ends) * divergence

    def snap_to_peaks(self, logits: Tensor, window_frames: int) -> Self:
        """Return a copy with each `target_frame` moved by up to SNAP_FRAMES to maximise `logits`, if fine-tuning.

        `onset_frame` is kept. Label errors of one or two frames would otherwise flatten the peaks below the threshold.
        """
        if self.original_outputs is None:
            return self
        search_frames = window_frames + 2 * SNAP_FRAMES
        window_logits = self.shift_frames(-SNAP_FRAMES).gather_onset_windows(ops.stop_gradient(logits), search_frames)
        shifts = range(-SNAP_FRAMES, SNAP_FRAMES + 1)
        mean_logits = [
            ops.mean(window_logits[:, :, start_index : start_index + window_frames], axis=-1)
            for start_index in range(len(shifts))
        ]
        penalised_logits = ops.stack(
            [mean - 0.3 * abs(shift) for mean, shift in zip(mean_logits, shifts, strict=True)], -1
        )
        targets = copy(self)
        targets.target_frame = self.target_frame + ops.cast(ops.argmax(penalised_logits, -1), "float32") - SNAP_FRAMES
        return targets

    def shift_frames(self, frame_count: int) -> Self:
        """Return a copy with all frame indices increased by `frame_count`, for outputs with that much more delay."""
        targets = copy(self)
        for name in ("onset_frame", "offset_frame", "target_frame"):
            setattr(targets, name, getattr(self, name) + frame_count)
        return targets

    def shift_to_second_nearest_keys(self) -> Self:
        """Return a copy with each note on its second nearest key, and `has_onset` only if detuned by over 20 cents."""
        targets = copy(self)
        targets.keys = ops.clip(self.keys + ops.cast(ops.sign(self.pitch_deviation), "int32"), 0, KEY_COUNT - 1)
        targets.has_onset = self.has_onset & (ops.abs(self.pitch_deviation) > 0.2)
        return targets

    def build_roll(self, start: Tensor, end: Tensor, mask: Tensor) -> Tensor:
        """Build a `(batch, frames, keys)` piano roll of the notes in `mask`, over frames `[start, end)`."""
        frame_indices = ops.arange(self.frame_count, dtype="float32")[:, None]
        is_active = (frame_indices >= start[:, None]) & (frame_indices < end[:, None]) & mask[:, None]
        return ops.minimum(ops.matmul(ops.cast(is_active, "float32"), ops.one_hot(self.keys, KEY_COUNT)), 1.0)

    def build_onset_roll(self, start: int, end: int, mask: Tensor = None) -> Tensor:
        """Call `build_roll` with frames relative to `target_frame`. `mask` defaults to `has_onset`."""
        mask = self.has_onset if mask is None else mask
        return self.build_roll(self.target_frame + start, self.target_frame + end, mask)

    def get_onset_windows(self, window_frames: int) -> Tensor:
        """Return the `(batch, notes, window_frames)` frame indices that start at each note's `target_frame`."""
        return ops.cast(self.target_frame, "int32")[:, :, None] + ops.arange(window_frames, dtype="int32")

    def gather_onset_windows(self, key_outputs: Tensor, length: int) -> Tensor:
        flat_shape = (ops.shape(key_outputs)[0], -1)
        indices = ops.clip(self.get_onset_windows(length), 0, self.frame_count - 1) * KEY_COUNT + self.keys[:, :, None]
        values = ops.take_along_axis(ops.reshape(key_outputs, flat_shape), ops.reshape(indices, flat_shape), axis=1)
        return ops.reshape(values, (*flat_shape, length))

    def compute_frame_loss(self, logits: Tensor, roll: Tensor) -> Tensor:
        return ops.sum(self.frame_weights[:, :, None] * ops.binary_crossentropy(roll, logits, from_logits=True))

    def compute_sounding_loss(self, logits: Tensor) -> Tensor:
        """Compute the binary cross-entropy of the `sounding` logits. A note between two keys is active on both.

        Either key may have been reported. Notes that began before the clip are masked, as they may have decayed.
        """
        end_frame = ops.maximum(ops.round(self.offset_frame), self.target_frame + 1)
        sounding_roll = self.build_roll(self.target_frame, end_frame, self.has_onset)
        ignored_roll = self.build_roll(self.target_frame, end_frame, self.is_present & ~self.has_onset)
        neighbour_targets = self.shift_to_second_nearest_keys()
        sounding_roll = ops.maximum(
            sounding_roll, neighbour_targets.build_roll(self.target_frame, end_frame, neighbour_targets.has_onset)
        )
        mask = (1 - ignored_roll) * ops.cast(self.has_ends, "float32")[:, None, None]
        return self.compute_frame_loss(logits * mask - 20 * (1 - mask), sounding_roll * mask)

    def compute_detail_loss(self, outputs: dict[str, Tensor], window_frames: int) -> Tensor:
        """Compute the L1 loss of onset timing and velocity, over each note's `window_frames` onset frames."""
        velocity = self.velocity[:, :, None]
        errors = ops.abs(self.gather_onset_windows(outputs["velocity"], window_frames) - velocity / 127)
        velocity_errors = ops.where(velocity > 0, errors, 0.0)
        velocity_loss = ops.sum(self.onset_weights * ops.mean(velocity_errors, axis=-1))
        return self.compute_timing_loss(outputs["onset_shift"], window_frames) + 0.5 * velocity_loss

    def compute_timing_loss(self, onset_shift: Tensor, window_frames: int) -> Tensor:
        indices = self.get_onset_windows(window_frames)
        errors = self.gather_onset_windows(onset_shift, window_frames) - self.onset_frame[:, :, None]
        timing_errors = ops.where(indices < self.frame_count, ops.abs(errors + ops.cast(indices, "float32")), 0.0)
        return 0.3 * ops.sum(self.onset_weights * ops.mean(timing_errors, axis=-1))


class ContourTargets:
    """The melody's MIDI `pitch` per frame, 0 if unvoiced: from the clip's contour, or else its highest active note."""

    def __init__(self, targets: NoteTargets) -> None:
        assert_all(targets.has_times, "this model needs each note's times or a contour, but a clip has neither")
        frame_times = (ops.arange(targets.frame_count, dtype="float32") - targets.delay_frames) / targets.frame_rate
        padded_contour = ops.pad(ops.cast(targets.contour, "float32"), [(0, 0), (1, 1)])
        indices = ops.cast(ops.round(frame_times * FRAME_RATE), "int32") + 1
        contour = ops.take(padded_contour, ops.clip(indices, 0, ops.shape(padded_contour)[1] - 1), axis=1)
        roll = targets.build_roll(ops.round(targets.onset_frame), ops.round(targets.offset_frame), targets.is_present)
        highest_pitch = ops.max(roll * ops.arange(LOWEST_PITCH, LOWEST_PITCH + KEY_COUNT, dtype="float32"), axis=-1)
        self.pitch = ops.where(targets.has_contour[:, None], contour, highest_pitch)
        self.voiced = ops.cast(self.pitch > 0, "float32")
        in_range = (self.pitch > LOWEST_PITCH - 4) & (self.pitch < LOWEST_PITCH + KEY_COUNT + 4)
        assert_all((self.pitch <= 0) | in_range, "MIDI pitches must be 21 to 108 (27.5 to 4,186 Hz)")
