"""Pitch tracking and note segmentation for a monophonic melody.

Every output depends on a bounded history, with no recurrence, so frames run in parallel and on any runtime.
"""

import math
from functools import partial, reduce
from typing import Any

import numpy as np
from keras import ops

from keras_notes.core.constants import BINS_PER_KEY, FRAME_RATE, LOWEST_PITCH
from keras_notes.core.contour import compute_bin_pitches
from keras_notes.layers import streaming
from keras_notes.layers.base import Float32Layer, Tensor, register
from keras_notes.layers.streaming import compute_moving_max, delay_by_lags, delay_sequence, prepend_history

LOOK_AHEAD_SECONDS = 0.1
MEAN_STEP_SEMITONES = 0.5  # from one frame to the next, excluding jumps
JUMP_PROBABILITY = 0.05  # of a transition to any pitch
SWITCH_PROBABILITY = 0.15  # of a transition between voiced and unvoiced
HISTORY_FRAMES = 2  # of the forward algorithm
REGISTER_WINDOW_SECONDS = 12
REGISTER_RADIUS_SEMITONES = 4  # no cost within this distance of the mean pitch
COST_PER_SEMITONE, MAX_COST = 0.5, 3.0  # in nats, outside that radius
MIN_NOTE_SECONDS = 0.06  # for a note with an onset from the network
MIN_LEGATO_SECONDS = 0.16  # for a note with none
MIN_STEP_SEMITONES, MIN_COARSE_STEP_SEMITONES = 1.6, 0.75  # to start a note; coarse is for bins_per_key=1
MAX_RANGE_SEMITONES, MAX_DETUNE_SEMITONES = 0.12, 0.2  # within these limits, a note is emitted early
MAX_WAIT_SECONDS = 0.8  # any other note is reported at its end, or after this time
MAX_NOTE_SECONDS = 30
TUNING_WINDOW_SECONDS = 12
MIN_TUNING_COHERENCE = 0.7  # of the pitch deviations over TUNING_WINDOW_SECONDS
TUNING_OFFSETS = np.linspace(-0.5, 0.5, 41, dtype="float32")


@register
class MelodyTracking(Float32Layer):
    """Converts the outputs of `LeadDecision` to notes, in the other decision layers' format, and a `frequency` contour.

    A hidden Markov model smooths the pitch and the voicing. A note starts at an onset, after silence, or at a sustained
    pitch change, and its key is that of its median pitch. All outputs are delayed by `lag` frames.

    Args:
        lowest_pitch: The MIDI number of the first key.
        bins_per_key: The resolution of `salience`. With 1, the network is assumed to detect no onsets.
        frame_rate: Frames per second.

    Example:
        >>> inputs = dict.fromkeys(["voicing", "onset", "onset_shift", "velocity"], np.ones((1, 9, 1), "float32"))
        >>> melody = kn.layers.LeadDecision()(inputs | {"pitch": np.ones((1, 9, 264), "float32")})
        >>> tuple(kn.layers.MelodyTracking()(melody)["sounding"].shape)
        (1, 9, 88)
    """

    def __init__(
        self,
        lowest_pitch: int = LOWEST_PITCH,
        bins_per_key: int = BINS_PER_KEY,
        frame_rate: float = FRAME_RATE,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.lowest_pitch = lowest_pitch
        self.bins_per_key = bins_per_key
        self.frame_rate = frame_rate
        self.lag = max(self._to_frames(LOOK_AHEAD_SECONDS), 4)

    def call(self, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        pitch, voicing = self._track_pitch(inputs["salience"], inputs["voicing"])  # both are delayed by one frame
        look_ahead_frames = self.lag - 1
        voiced = ops.cast(voicing > 0.5, "float32")
        onsets, onset_shifts = self._align_onsets(inputs["onset"], inputs["onset_shift"])
        # The prefix `next_` refers to the frame after the output frame.
        next_active = ops.maximum(_fill_gaps(voiced, look_ahead_frames - 1), compute_moving_max(onsets, 3))
        is_active = delay_sequence(next_active, 1)
        next_start = ops.maximum(onsets, next_active * (1 - is_active))
        next_start = ops.maximum(next_start, self._detect_pitch_steps(pitch, voiced, next_start, look_ahead_frames))
        is_start, is_last_frame = delay_sequence(next_start, 1), ops.maximum(next_start, 1 - next_active)

        max_age = self._to_frames(MAX_WAIT_SECONDS)
        ages = np.arange(max_age, -look_ahead_frames - 1, -1, dtype="float32")  # of the frames in a window
        start_features = [is_start, delay_sequence(onsets, 1), delay_sequence(onset_shifts, 1)]
        start_windows = _extract_windows(ops.concatenate(start_features, -1), max_age + 1)
        age = max_age + 1 - ops.max(start_windows[0] * (max_age + 1 - ages[: max_age + 1]), axis=-1, keepdims=True)
        start_mask = ops.cast(ops.equal(age, ages[: max_age + 1]), "float32")
        has_onset, start_shift = (ops.sum(start_mask * x, axis=-1, keepdims=True) for x in start_windows[1:])
        features = [pitch, voiced, voicing, delay_sequence(inputs["velocity"], 1)]
        pitches, is_voiced, voicings, velocities = _extract_windows(ops.concatenate(features, axis=-1), len(ages))
        in_note = ops.cast(ages <= age, "float32") * is_voiced
        past_mask = in_note * (ages >= 0)

        is_recent = ages <= (age - look_ahead_frames) / 2 + 1
        max_pitch = ops.max(ops.where(is_recent, pitches + 99 * (1 - is_voiced), 0.0), axis=-1, keepdims=True)
        min_pitch = ops.min(ops.where(is_recent, pitches, 999.0), axis=-1, keepdims=True)
        # The median skips the glide at the start of the note.
        median_pitch = _compute_median(pitches, past_mask * ops.cast(ages <= 0.8 * age + 0.5, "float32"))
        frame_count = ops.sum(past_mask, axis=-1, keepdims=True)
        min_durations = (float(self._to_frames(seconds)) for seconds in (MIN_NOTE_SECONDS, MIN_LEGATO_SECONDS))
        min_frames = ops.where(has_onset > 0, *min_durations)
        tuning_offset = self._estimate_tuning(
            median_pitch, is_last_frame * is_active * ops.cast(frame_count >= min_frames, "float32")
        )
        mid_pitch = (max_pitch + min_pitch) / 2 - tuning_offset
        is_stable = (max_pitch - min_pitch < MAX_RANGE_SEMITONES) & (is_last_frame < 0.5)
        is_stable &= ops.abs(mid_pitch - _round_half_up(mid_pitch)) < MAX_DETUNE_SEMITONES
        is_stable &= frame_count + look_ahead_frames - 1 >= 1.4 * min_frames - 0.5
        is_final = (frame_count >= min_frames) & ((is_last_frame > 0) | (age >= max_age))
        is_ready = ops.cast((is_stable | is_final) & (age <= max_age), "float32") * is_active
        is_earlier_in_note = ops.cast((ages[: max_age + 1] <= age) & (ages[: max_age + 1] > 0), "float32")
        was_ready = _extract_windows(is_ready, max_age + 1)[0] * is_earlier_in_note
        note_on = is_ready * (1 - ops.max(was_ready, axis=-1, keepdims=True))

        keys = np.arange(inputs["salience"].shape[-1] // self.bins_per_key, dtype="float32")
        note_pitch = _round_half_up(ops.where(is_stable, mid_pitch, median_pitch - tuning_offset))
        key = ops.clip(note_pitch - self.lowest_pitch, 0, len(keys) - 1)
        change_mask = ops.maximum(note_on, ops.maximum(is_start, 1 - is_active))
        active_key = _forward_fill(change_mask, note_on * (key + 1), self._to_frames(MAX_NOTE_SECONDS))
        sounding = ops.cast(ops.abs(active_key - (keys + 1)) < 0.5, "float32")
        return {
            "onset": sounding * note_on,
            "sounding": sounding,
            "onset_shift": sounding * (start_shift - 0.5 * (1 - has_onset) - age),
            "velocity": sounding * ops.max(in_note * velocities, axis=-1, keepdims=True),
            "confidence": sounding * ops.max(in_note * voicings, axis=-1, keepdims=True),
            "frequency": 440 * ops.exp((delay_sequence(pitch, look_ahead_frames) - 69) * (math.log(2) / 12)),
            "salience": delay_sequence(inputs["salience"], self.lag),
            "voicing": delay_sequence(voicing, look_ahead_frames),
        }

    def _to_frames(self, seconds: float) -> int:
        return max(round(seconds * self.frame_rate), 1)

    def _track_pitch(self, salience: Tensor, voicing: Tensor) -> tuple[Tensor, Tensor]:
        """Return the smoothed pitch and voicing probability, delayed by one frame."""
        bin_count = salience.shape[-1]
        pitches = compute_bin_pitches(bin_count, self.lowest_pitch, self.bins_per_key).astype("float32")
        prior = self._compute_register_prior(_locate_peak(salience, pitches), voicing, pitches)
        likelihood = salience * voicing * prior
        transitions = streaming.derive_constant(_build_transition_matrix, pitches[:, None], pitches)
        transition = partial(_apply_transition, transitions=transitions)
        posterior = _compute_posterior(likelihood + (1 - voicing) * (0.5 / bin_count), transition)
        # The posterior selects the peak, and the frame's salience interpolates between its bins.
        is_near_peak = ops.abs(pitches - _locate_peak(posterior, pitches)) < (0.7 if self.bins_per_key > 1 else 1.1)
        weights = ops.cast(is_near_peak, "float32") * (delay_sequence(salience, 1) + 1e-12)
        pitch = ops.sum(weights * pitches, axis=-1, keepdims=True) / ops.sum(weights, axis=-1, keepdims=True)
        evidence = ops.concatenate([ops.sum(likelihood, axis=-1, keepdims=True), 1 - voicing], axis=-1)
        posterior = _compute_posterior(evidence, lambda p: SWITCH_PROBABILITY + (1 - 2 * SWITCH_PROBABILITY) * p)
        return pitch, _normalise(posterior)[:, :, :1]

    def _compute_register_prior(self, pitch: Tensor, voicing: Tensor, pitches: np.ndarray) -> Tensor:
        """Return a prior over `pitches` that penalises distance from the mean pitch, beyond the network's context."""
        weight = ops.exp(20 * ops.log(voicing + 1e-2 * ops.cast(voicing < 0.5, "float32")))
        window_frames = self._to_frames(REGISTER_WINDOW_SECONDS)
        sums = _compute_moving_sum(ops.concatenate([weight, weight * pitch], axis=-1), window_frames)
        total_weight, mean_pitch = sums[:, :, :1], sums[:, :, 1:] / (sums[:, :, :1] + 1e-9)
        cost = ops.clip((ops.abs(pitches - mean_pitch) - REGISTER_RADIUS_SEMITONES) * COST_PER_SEMITONE, 0, MAX_COST)
        return ops.exp(cost * (-total_weight / (total_weight + 10)))

    def _align_onsets(self, onset: Tensor, shift: Tensor) -> tuple[Tensor, Tensor]:
        """Move each onset to the frame that `shift` points to, delayed by `lag - 1`, and return the residual shifts."""
        delay_frames = ops.clip(_round_half_up(-shift), 1, self.lag - 1)
        delay_mask = onset * ops.cast(ops.equal(delay_frames, np.arange(1, self.lag, dtype="float32")), "float32")
        channels = ops.stack([delay_mask, delay_mask * (shift + delay_frames)], axis=-1)
        lags = range(self.lag - 2, -1, -1)
        sums: Tensor = sum(x[:, :, index] for index, x in enumerate(delay_by_lags(channels, lags)))
        return ops.minimum(sums[:, :, :1], 1.0), sums[:, :, 1:]

    def _detect_pitch_steps(self, pitch: Tensor, voiced: Tensor, is_start: Tensor, look_ahead: int) -> Tensor:
        """Return 1 where the last `look_ahead` values of `pitch` differ from the preceding mean by the minimum step.

        A step within MIN_LEGATO_SECONDS after `is_start` is ignored.
        """
        history_frames = self._to_frames(MIN_LEGATO_SECONDS)
        pitches, is_voiced = _extract_windows(ops.concatenate([pitch, voiced], axis=-1), history_frames + look_ahead)
        pitch_deltas = pitches[:, :, history_frames:] - ops.mean(pitches[:, :, :history_frames], axis=-1, keepdims=True)
        distance = ops.maximum(
            ops.min(pitch_deltas, axis=-1, keepdims=True), -ops.max(pitch_deltas, axis=-1, keepdims=True)
        )
        min_step = MIN_STEP_SEMITONES if self.bins_per_key > 1 else MIN_COARSE_STEP_SEMITONES
        is_step = ops.cast(distance > min_step, "float32")
        is_step *= ops.min(is_voiced, axis=-1, keepdims=True) * (1 - compute_moving_max(is_start, history_frames))
        return is_step * (1 - delay_sequence(compute_moving_max(is_step, history_frames - 1), 1))

    def _estimate_tuning(self, median: Tensor, note_ends: Tensor) -> Tensor:
        """Return the tuning in semitones: the circular mean of `median` at `note_ends` over TUNING_WINDOW_SECONDS."""
        angle = math.tau * (median - _round_half_up(median))
        unit_vectors = ops.concatenate([ops.cos(angle), ops.sin(angle), 0 * angle + 1], axis=-1) * note_ends
        sums = delay_sequence(_compute_moving_sum(unit_vectors, self._to_frames(TUNING_WINDOW_SECONDS)), 1)
        phases = math.tau * TUNING_OFFSETS
        coherence = ops.matmul(sums[:, :, :2], np.stack([np.cos(phases), np.sin(phases)]))
        is_coherent = ops.max(coherence, axis=-1, keepdims=True) > MIN_TUNING_COHERENCE * (sums[:, :, 2:] + 1.8)
        return ops.where(is_coherent, _locate_peak(coherence, TUNING_OFFSETS + 1) - 1, 0.0)


def _build_transition_matrix(xp: Any, sources: Tensor, targets: Tensor) -> Tensor:
    transitions = xp.exp(-xp.minimum(xp.abs(sources - targets), 12.0) / MEAN_STEP_SEMITONES)
    return transitions * ((1 - JUMP_PROBABILITY) / xp.max(xp.sum(transitions, axis=0)))


def _apply_transition(posterior: Tensor, transitions: Tensor) -> Tensor:
    return ops.matmul(posterior, transitions) + JUMP_PROBABILITY / posterior.shape[-1]


def _compute_posterior(evidence: Tensor, transition: Any) -> Tensor:
    """Run the forward-backward algorithm, truncated to `HISTORY_FRAMES` back and one ahead, with one frame's delay."""
    evidence = _normalise(evidence + 1e-6)
    backward = forward = transition(evidence)
    for _ in range(HISTORY_FRAMES - 1):
        forward = transition(_normalise(evidence * (delay_sequence(forward, 1) + 1e-9)))
    return delay_sequence(evidence * (delay_sequence(forward, 1) + 1e-9), 1) * backward


def _normalise(x: Tensor) -> Tensor:
    return x / (ops.sum(x, axis=-1, keepdims=True) + 1e-30)


def _locate_peak(x: Tensor, positions: Any) -> Tensor:
    """Return the element of `positions`, which must be positive, at the argmax of `x`."""
    return ops.max(ops.cast(x >= ops.max(x, axis=-1, keepdims=True), "float32") * positions, axis=-1, keepdims=True)


def _compute_median(values: Tensor, mask: Tensor) -> Tensor:
    distances = ops.abs(ops.expand_dims(values, -1) - ops.expand_dims(values, -2))
    costs = ops.sum(distances * ops.expand_dims(mask, -2), axis=-1) + 1e4 * (1 - mask)
    weights = ops.softmax(-100 * costs)  # with an even count, the mean of the middle two
    return ops.sum(weights * values, axis=-1, keepdims=True)


def _round_half_up(x: Tensor) -> Tensor:
    return ops.floor(x + 0.5)


def _extract_windows(x: Tensor, frames: int) -> list[Tensor]:
    """Return a sliding window for each channel of `x`, as `(batch, time, frames)` with the oldest value first."""
    padded, identity = prepend_history(x, frames - 1), np.eye(frames, dtype="float32")[:, None]
    if x.shape[1] == 1:
        return [padded[:, None, :, channel] for channel in range(x.shape[-1])]
    return [ops.conv(padded[:, :, channel : channel + 1], identity) for channel in range(x.shape[-1])]


def _compute_moving_sum(x: Tensor, frames: int) -> Tensor:
    return frames * streaming.compute_moving_mean(x, frames)


def _fill_gaps(voiced: Tensor, lag: int) -> Tensor:
    """Return `voiced` delayed by `lag` frames, with gaps of one or two frames filled."""
    ahead_2, ahead_1, current, back_1, back_2 = delay_by_lags(voiced, range(lag - 2, lag + 3))
    return reduce(ops.maximum, [current, back_1 * ops.maximum(ahead_1, ahead_2), back_2 * ahead_1])


def _forward_fill(changes: Tensor, values: Tensor, frames: int) -> Tensor:
    """Return `values` (integers under 128) at the latest of `changes` within `frames`, or 0 if there is none."""
    padded = prepend_history(ops.concatenate([changes, values], axis=-1), frames - 1)
    change_count = ops.cumsum(padded[:, :, :1], axis=1)
    encoded = ops.max_pool(padded[:, :, :1] * (128 * change_count + padded[:, :, 1:]), frames, strides=1)
    return encoded - 128 * ops.floor(encoded / 128)
