"""Decision layers, which convert a network's frame outputs to the outputs of an exported graph.

All but `LeadDecision` take `sounding` (logits), `onset_shift` (frames) and `velocity` (0 to 1) per frame and key.
"""

import math
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np
from keras import ops

from keras_notes.core.constants import DEFAULT_SENSITIVITY, LOWEST_PITCH
from keras_notes.core.errors import ModelError
from keras_notes.core.families import HEAD_OUTPUTS, RULES, Switches, add_default_constants, get_default_rules
from keras_notes.layers import streaming
from keras_notes.layers.base import Float32Layer, Outputs, Tensor, register
from keras_notes.layers.streaming import compute_moving_max, count_frames_since, delay_by_lags, delay_sequence

SENSITIVITY_RANGE_LOGITS = 6.0  # the range of the logit bias, from sensitivity 0 to 1
HYSTERESIS = 1.0  # in logits: the fall below the threshold that must precede a fast repeated onset
PEAK_WAIT_FRAMES = 3  # the latency of peak detection, from the first of an onset's three frames


@register
class GreedyDecision(Float32Layer):
    """Greedy CTC decoding per frame: a note starts where its key becomes the most probable class.

    It also takes `logits`, `(batch, frames, 1 + keys)` with the blank first.

    Example:
        >>> inputs = dict.fromkeys(["sounding", "onset_shift", "velocity"], np.zeros((1, 3, 1), "float32"))
        >>> inputs["logits"] = np.float32([[9, 0], [0, 9], [0, 9]]).reshape(1, 3, -1)
        >>> np.ravel(kn.layers.GreedyDecision()(inputs)["onset"]).tolist()
        [0.0, 1.0, 0.0]
    """

    def call(self, inputs: Outputs) -> Outputs:
        classes = ops.arange(inputs["logits"].shape[-1], dtype="float32")
        logits = inputs["logits"] + ops.minimum(classes, 1.0) * _get_sensitivity_bias()
        # `ops.argmax` uses an operation that ONNX lacks.
        argmax = ops.max(ops.cast(logits >= ops.max(logits, -1, keepdims=True), "float32") * classes, -1, keepdims=True)
        (previous_argmax,) = delay_by_lags(argmax, [1])
        onset = ops.logical_and(ops.equal(argmax, classes[1:]), ops.not_equal(argmax, previous_argmax))
        return _build_outputs(inputs, onset, inputs["sounding"] > 0, ops.softmax(inputs["logits"])[:, :, 1:])


@dataclass(frozen=True)
class _Onsets:
    """A boolean onset mask, with the shift, velocity and confidence at each onset."""

    mask: Tensor
    shift: Tensor
    velocity: Tensor
    confidence: Tensor

    def __or__(self, other: _Onsets) -> _Onsets:
        pairs = (self.shift, other.shift), (self.velocity, other.velocity), (self.confidence, other.confidence)
        return _Onsets(self.mask | other.mask, *(ops.where(other.mask, new, old) for old, new in pairs))


@register
class ThresholdDecision(Float32Layer):
    """Starts a note where its key's `onset` logit rises through a threshold, with hysteresis.

    A key above `held_threshold` with no such note also gets one, backdated to the start of its activation.

    Args:
        onset_threshold: The probability above which an onset is detected.
        sounding_threshold: The probability below which a note ends, unless `onset` is still above its threshold.
        sure_threshold: If given, only an onset above this probability is reported immediately. A weaker one is
            reported `confirm_frames` later if its key has become active, which rejects clicks.
        held_threshold: The `sounding` probability above which a key with no onset gets a note.
        late_threshold: The threshold for a late onset's probability, summed with that of the likelier adjacent key.
        wait_frames: If not 0, the layer also takes the logits `late_onset` and the `late_onset_shift`, delayed by this
            many frames. A note starts at each peak of `late_onset` that `onset` missed.
        rules: The enabled rules by name, each with a dict of constants to override. By default "weak_onsets" and
            "held_notes", and with `wait_frames` also "late_onsets", "sung_notes" and "mains_hum".

    Example:
        >>> inputs = dict.fromkeys(["sounding", "onset_shift", "velocity"], np.zeros((1, 3, 1), "float32"))
        >>> inputs["onset"] = np.float32([-9, 9, 9]).reshape(1, 3, -1)
        >>> np.ravel(kn.layers.ThresholdDecision()(inputs)["onset"]).tolist()
        [0.0, 1.0, 0.0]
    """

    def __init__(
        self,
        onset_threshold: float = 0.5,
        sounding_threshold: float = 0.5,
        sure_threshold: float | None = None,
        held_threshold: float = 0.8,
        late_threshold: float = 0.5,
        wait_frames: int = 0,
        rules: Switches | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.onset_threshold = onset_threshold
        self.sounding_threshold = sounding_threshold
        self.sure_threshold = sure_threshold
        self.held_threshold = held_threshold
        self.late_threshold = late_threshold
        self.wait_frames = wait_frames
        self.rules = _resolve_rules(get_default_rules(wait_frames) if rules is None else rules, ["peak_picking"])
        if "late_onsets" in self.rules and not wait_frames:
            raise ModelError(f'The rule "late_onsets" needs a positive wait_frames. Received: {wait_frames=}')
        if "sung_notes" in self.rules and "late_onsets" not in self.rules:
            raise ModelError(f'The rule "sung_notes" needs "late_onsets" or "peak_picking". Received: rules={rules}')

    def call(self, inputs: Outputs) -> Outputs:
        is_strong, is_above = _detect_rising_edges(inputs["onset"], self.sure_threshold or self.onset_threshold)
        sounding = is_above | (inputs["sounding"] > compute_logit(self.sounding_threshold))
        onsets = _Onsets(is_strong, inputs["onset_shift"], inputs["velocity"], ops.sigmoid(inputs["onset"]))
        if "weak_onsets" in self.rules and self.sure_threshold:
            onsets |= self._confirm_weak_onsets(inputs, onsets, **self.rules["weak_onsets"])
        if "late_onsets" in self.rules:
            onsets |= self._detect_late_onsets(inputs, onsets.mask, **self.rules["late_onsets"])
        return _apply_shared_rules(self, inputs, onsets, sounding, is_strong, self.wait_frames)

    def _confirm_weak_onsets(
        self, inputs: Outputs, base: _Onsets, confirm_frames: int, confirm_threshold: float, new_sound_threshold: float
    ) -> _Onsets:
        """Return onsets not in `base` whose key is active `confirm_frames` later but not before (a click or echo)."""
        is_rising, _ = _detect_rising_edges(inputs["onset"], self.onset_threshold)
        weak_onsets = delay_sequence(ops.cast(is_rising, "float32"), confirm_frames)
        is_unreported = weak_onsets > compute_moving_max(ops.cast(base.mask, "float32"), confirm_frames + 1)
        is_new = delay_sequence(ops.sigmoid(inputs["sounding"]), confirm_frames + 2) < new_sound_threshold
        is_sounding = inputs["sounding"] + _get_sensitivity_bias() > compute_logit(confirm_threshold)
        lag_frames = confirm_frames - 1
        shift, velocity, confidence = (
            delay_sequence(x, lag_frames) for x in (base.shift, base.velocity, base.confidence)
        )
        return _Onsets(is_unreported & is_new & is_sounding, shift - lag_frames, velocity, confidence)

    def _detect_late_onsets(self, inputs: Outputs, onset_mask: Tensor, tolerance_frames: int) -> _Onsets:
        """Return the peaks of `late_onset`, one frame late, that have no `onset_mask` within `tolerance_frames`."""
        moving_mean = sum(delay_by_lags(ops.sigmoid(inputs["late_onset"] + _get_sensitivity_bias()), [0, 1])) / 2
        neighbour_probability = (
            ops.maximum(*_get_adjacent_keys(moving_mean)) if "sung_notes" in self.rules else 0 * moving_mean
        )
        centre_probability, adjacent_max = (delay_sequence(x, 1) for x in (moving_mean, neighbour_probability))
        next_max, *previous_maxima = delay_by_lags(ops.maximum(moving_mean, neighbour_probability), [0, 2, 3, 4])
        is_peak = (centre_probability >= ops.maximum(adjacent_max, next_max)) & (
            centre_probability > reduce(ops.maximum, previous_maxima)
        )
        probability = ops.minimum(centre_probability + adjacent_max, 1.0)
        window_frames = self.wait_frames + tolerance_frames
        recent_onsets = compute_moving_max(_max_pool_keys(ops.cast(onset_mask, "float32")), window_frames)
        shift_frames = sum(delay_by_lags(inputs["late_onset_shift"], [1, 2])) / 2 - (self.wait_frames + 1.5)
        mask = is_peak & (probability > self.late_threshold) & (recent_onsets < 0.5)
        return _Onsets(mask, shift_frames, delay_sequence(inputs["velocity"], self.wait_frames + 1), probability)


@register
class PeakDecision(Float32Layer):
    """Starts a note at each peak of its key's `onset` above a threshold. It adds PEAK_WAIT_FRAMES of latency.

    `onset`, `onset_shift` and `velocity` must precede a note's target frame by `PEAK_WAIT_FRAMES`, the latency of peak
    detection. `sounding` must precede it by one frame: a peak's probability is reduced if its key is then inactive.

    Args:
        onset_threshold: The threshold for the onset probability, summed over the peak's three frames.
        sounding_threshold: The probability below which a note ends.
        held_threshold: As for `ThresholdDecision`.
        advance: Frames subtracted from each onset time, as a piano's MIDI events slightly precede its audio.
        rules: As for `ThresholdDecision`, from "held_notes", which is the default, "sung_notes" and "mains_hum".

    Example:
        >>> inputs = dict.fromkeys(["sounding", "onset_shift", "velocity"], np.zeros((1, 5, 1), "float32"))
        >>> inputs["onset"] = np.float32([0, 9, 0, -9, -9]).reshape(1, 5, -1)
        >>> np.ravel(kn.layers.PeakDecision()(inputs)["onset"]).tolist()
        [0.0, 0.0, 0.0, 1.0, 0.0]
    """

    def __init__(
        self,
        onset_threshold: float = 0.5,
        sounding_threshold: float = 0.5,
        held_threshold: float = 0.9,
        advance: float = 0.0,
        rules: Switches | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.onset_threshold = onset_threshold
        self.sounding_threshold = sounding_threshold
        self.held_threshold = held_threshold
        self.advance = advance
        self.rules = _resolve_rules({"held_notes": {}} if rules is None else rules, ["weak_onsets", "late_onsets"])

    def call(self, inputs: Outputs) -> Outputs:
        is_peak, probability = detect_peaks(inputs["onset"])
        if "sung_notes" in self.rules:  # a pitch between two keys splits the probability: sum it on the larger
            lower_key, upper_key = _get_adjacent_keys(probability)
            is_peak &= (probability >= lower_key) & (probability > upper_key)
            probability = ops.minimum(probability + ops.maximum(lower_key, upper_key), 1.0)
        probability *= ops.sqrt(ops.sigmoid(inputs["sounding"]))
        inputs = inputs | {"sounding": delay_sequence(inputs["sounding"], 1)}
        threshold = ops.sigmoid(compute_logit(self.onset_threshold) - _get_sensitivity_bias())
        mask = is_peak & (probability > threshold)
        shift = delay_sequence(inputs["onset_shift"], 2) + (1 - self.advance)
        onsets = _Onsets(mask, shift, delay_sequence(inputs["velocity"], 2), probability)
        sounding = delay_sequence(ops.cast(mask, "float32"), 1) > 0
        sounding |= inputs["sounding"] > compute_logit(self.sounding_threshold)
        return _apply_shared_rules(self, inputs, onsets, sounding, is_strong=mask)


@register
class LeadDecision(Float32Layer):
    """Computes the inputs of `MelodyTracking`: the probabilities `salience` and `voicing`, and the melody's onsets.

    For each frame it takes the logits `pitch`, `voicing` and `onset`, the `onset_shift` and the `velocity`.

    Args:
        onset_threshold: The probability above which an onset is detected.
        voicing_threshold: The voicing probability that is mapped to 0.5.

    Example:
        >>> inputs = dict.fromkeys(["voicing", "onset", "onset_shift", "velocity"], np.ones((1, 9, 1), "float32"))
        >>> sorted(kn.layers.LeadDecision()(inputs | {"pitch": np.ones((1, 9, 264), "float32")}))
        ['onset', 'onset_shift', 'salience', 'velocity', 'voicing']
    """

    def __init__(self, onset_threshold: float = 0.5, voicing_threshold: float = 0.5, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.onset_threshold = onset_threshold
        self.voicing_threshold = voicing_threshold

    def call(self, inputs: Outputs) -> Outputs:
        voicing_bias = _get_sensitivity_bias() - compute_logit(self.voicing_threshold)
        return {
            "salience": ops.softmax(inputs["pitch"]),
            "voicing": ops.sigmoid(inputs["voicing"] + voicing_bias),
            "onset": ops.cast(_detect_rising_edges(inputs["onset"], self.onset_threshold)[0], "float32"),
            "onset_shift": inputs["onset_shift"],
            "velocity": ops.clip(inputs["velocity"] * 127, 1, 127),
        }


def detect_peaks(logits: Tensor) -> tuple[Tensor, Tensor]:
    """Return a mask of the peaks in `logits`, two frames late, and each peak's probability over its three frames."""
    lag_0, lag_1, peak, lag_3, lag_4 = delay_by_lags(ops.sigmoid(logits), range(5))
    is_peak = (peak >= ops.maximum(lag_1, lag_0)) & (peak > ops.maximum(lag_3, lag_4))
    return is_peak, ops.minimum((lag_3 + peak + lag_1) / 2, 1.0)


def _resolve_rules(rules: Switches, unsupported_names: list[str]) -> Switches:
    supported_rules = {name: constants for name, constants in RULES.items() if name not in unsupported_names}
    return add_default_constants(rules, supported_rules, "rules")


def _apply_shared_rules(
    layer: Any, inputs: Outputs, onsets: _Onsets, sounding: Tensor, is_strong: Tensor, wait_frames: int = 0
) -> Outputs:
    """Apply "held_notes" and "mains_hum" if `layer.rules` has them, and return the graph's outputs."""
    if constants := layer.rules.get("held_notes"):
        onsets |= _detect_held_notes(inputs, sounding, onsets.mask, layer.held_threshold, wait_frames, **constants)
    mask = onsets.mask
    if constants := layer.rules.get("mains_hum"):
        mask &= is_strong | ~_detect_mains_hum(onsets.shift, **constants)
    merged_inputs = inputs | {"onset_shift": onsets.shift, "velocity": onsets.velocity}
    return _build_outputs(merged_inputs, mask, sounding, onsets.confidence)


def _detect_held_notes(
    inputs: Outputs, sounding: Tensor, onset: Tensor, threshold: float, wait_frames: int, **constants: int
) -> _Onsets:
    """Return onsets for keys whose `sounding` probability stays above `threshold` with no `onset` since activation."""
    probability = ops.sigmoid(inputs["sounding"] + _get_sensitivity_bias())
    window_frames = wait_frames + constants["clear_frames"]  # in frames; long enough to include every late onset
    min_probability = streaming.compute_moving_min(probability, window_frames)
    is_stable = ops.cast(min_probability > threshold, "float32")
    is_new = is_stable * (1 - delay_sequence(is_stable, 1))
    # A note on an adjacent key counts too, as a voice between two keys activates both.
    note_starts = _max_pool_keys(ops.maximum(ops.cast(onset, "float32"), delay_sequence(is_new, 1)))
    note_age = count_frames_since(note_starts, constants["max_wait_frames"])
    active_age = count_frames_since(ops.cast(sounding, "float32"), constants["max_wait_frames"], invert=True)
    lower_key, upper_key = _get_adjacent_keys(min_probability)
    mask = (is_new > 0) & (active_age < note_age) & (min_probability >= lower_key) & (min_probability > upper_key)
    return _Onsets(mask, 0.5 - active_age, delay_sequence(inputs["velocity"], window_frames - 2), probability)


def _detect_rising_edges(logits: Tensor, threshold: float) -> tuple[Tensor, Tensor]:
    """Return masks of where `logits` rise through the probability `threshold`, and of where they are above it."""
    bias = _get_sensitivity_bias() + HYSTERESIS - compute_logit(threshold)
    biased_logits = ops.relu(logits + bias)  # 0, also the initial state, is the lower hysteresis threshold
    lag_1, lag_2, lag_3, lag_4 = delay_by_lags(biased_logits, [1, 2, 3, 4])
    was_below = ops.maximum(ops.maximum(lag_2, lag_3), lag_4) <= HYSTERESIS
    is_above = biased_logits > HYSTERESIS
    return is_above & (lag_1 <= HYSTERESIS) & (was_below | (ops.minimum(lag_1, lag_2) <= 0)), is_above


def _detect_mains_hum(shift: Tensor, max_pitch: int, opening_frames: int, max_wait_frames: int) -> Tensor:
    """Return a mask of notes up to `max_pitch` that start within `opening_frames`, as hum resembles an organ's bass."""
    window_frames = max_wait_frames + opening_frames
    elapsed_frames = window_frames * streaming.compute_moving_mean(0 * shift[:, :, :1] + 1, window_frames)
    is_low = np.arange(shift.shape[-1]) + LOWEST_PITCH <= max_pitch
    return (elapsed_frames + shift < opening_frames) & is_low


def _get_adjacent_keys(x: Tensor) -> tuple[Tensor, Tensor]:
    """Return `x` at the key below and at the key above each key, zero-padded."""
    padded_values = ops.pad(x, [(0, 0), (0, 0), (1, 1)])
    return padded_values[:, :, :-2], padded_values[:, :, 2:]


def _max_pool_keys(x: Tensor) -> Tensor:
    return ops.maximum(x, ops.maximum(*_get_adjacent_keys(x)))


def _get_sensitivity_bias() -> Tensor:
    state = streaming.StreamingState.get_current()
    return SENSITIVITY_RANGE_LOGITS * (state.sensitivity - DEFAULT_SENSITIVITY) if state else 0.0


def compute_logit(probability: float) -> float:
    return math.log(probability / (1 - probability))


def _build_outputs(inputs: Outputs, onset: Tensor, sounding: Tensor, confidence: Tensor) -> Outputs:
    return {
        "onset": ops.cast(onset, "float32"),
        "sounding": ops.cast(onset | sounding, "float32"),
        "onset_shift": inputs["onset_shift"],
        "velocity": ops.clip(inputs["velocity"] * 127, 1, 127),
        "confidence": confidence,
        "activation": ops.sigmoid(inputs["sounding"]),
        **{name: inputs[name] for name in HEAD_OUTPUTS if name in inputs},
    }
