"""Polyphonic transcription: the harmonic trunk, then an LSTMP for each key on shared weights."""

from collections.abc import Sequence
from typing import Any

import keras
from keras import ops

from keras_notes.core.config import ModelConfig
from keras_notes.core.errors import ModelError
from keras_notes.layers import Delay, HarmonicTrunk, KeyFrequency, KeyLSTMP, LookAheadTrunk
from keras_notes.layers.base import Tensor, register
from keras_notes.layers.decision import PEAK_WAIT_FRAMES, PeakDecision, ThresholdDecision, compute_logit
from keras_notes.layers.streaming import delay_by_lags
from keras_notes.metrics import OnsetF1
from keras_notes.models.base import Transcriber
from keras_notes.models.components import build_front_end, scale_key_outputs
from keras_notes.models.distillation_losses import compute_sigmoid_kl
from keras_notes.models.targets import NoteTargets, assert_all

PEAK_LAG_FRAMES = 4  # frames from a note's onset to its peak in the pitch spectrum


@register
class ChordTranscriber(Transcriber):
    """Outputs per frame and key: `onset` and `sounding` (logits), `onset_shift` and `velocity`.

    A note's onset target lasts `chances` frames. The note is reported in the first frame above the threshold, without
    waiting for a peak, so a clear onset has lower latency than an ambiguous one.

    `look_ahead` holds the arguments of an optional `LookAheadTrunk`, a second stage that corrects these outputs.

    `config.heads` adds outputs. "frequency" is measured from the spectrum. "late_onset" and `late_onset_shift` classify
    each frame again `wait_frames` later, to detect notes with weak attacks. Under the rule "sung_notes", only these two
    are trained on notes with fractional pitches, as a singer glides into a note.
    """

    def __init__(self, config: ModelConfig, **kwargs: Any) -> None:
        architecture = dict(config.architecture)
        onset_window_frames, wait_frames = architecture.pop("chances"), architecture.pop("wait_frames", 0)
        if "late_onset" not in config.heads and (wait_frames or architecture.get("late_lags")):
            raise ModelError(f'wait_frames and late_lags need the head "late_onset", but heads={list(config.heads)}')
        network, delay_frames = _build_network(config, **architecture)
        arguments: dict[str, Any] = {**config.decision, "rules": config.rules, "name": "decision"}
        if "peak_picking" in config.rules:
            decision = PeakDecision(**arguments)
        else:
            decision = ThresholdDecision(wait_frames=wait_frames, **arguments)
        super().__init__(config, network, decision, delay_frames, **kwargs)
        self.onset_window_frames = onset_window_frames
        self.wait_frames = wait_frames
        self.onset_f1 = OnsetF1()

    def compute_note_loss(self, targets: NoteTargets, outputs: dict[str, Tensor]) -> Tensor:
        assert_all(targets.has_times, "this model needs each note's times, but a clip has has_times=False")
        heads, rules = self.config.heads, self.config.rules
        note_mask = targets.has_onset
        if "sung_notes" in rules and "late_onsets" in rules:
            note_mask &= targets.pitch_deviation == 0
        # Subtract the threshold's logit, or fine-tuning would shift the logits relative to that threshold.
        sounding_logits = outputs["sounding"] - compute_logit(self.decision.sounding_threshold)
        if "peak_picking" in rules:
            peak_targets = targets.shift_frames(-PEAK_WAIT_FRAMES).snap_to_peaks(outputs["onset"], 3)
            peak_roll = peak_targets.build_onset_roll(0, 3, note_mask) + peak_targets.build_onset_roll(1, 2, note_mask)
            loss = peak_targets.compute_frame_loss(outputs["onset"], peak_roll / 2) / 2
            loss += peak_targets.compute_detail_loss(outputs, 3)
            return loss + 0.08 * targets.shift_frames(-1).compute_sounding_loss(sounding_logits)
        onset_targets = targets.snap_to_peaks(outputs["onset"], self.onset_window_frames)
        loss = _compute_onset_loss(onset_targets, outputs["onset"], note_mask, self.onset_window_frames)
        if targets.teacher_onsets is not None:
            loss = (loss + _compute_teacher_loss(targets, outputs["onset"], self.onset_window_frames)) / 2
        loss += onset_targets.compute_detail_loss(outputs, self.onset_window_frames)
        if "late_onset" in heads:
            window_frames = heads["late_onset"]["chances"]
            late_targets = targets.shift_frames(self.wait_frames).snap_to_peaks(outputs["late_onset"], window_frames)
            loss += _compute_onset_loss(late_targets, outputs["late_onset"], late_targets.has_onset, window_frames)
            loss += late_targets.compute_timing_loss(outputs["late_onset_shift"], window_frames)
        return loss + 0.06 * targets.compute_sounding_loss(sounding_logits)

    def compute_distillation_loss(self, targets: NoteTargets, outputs: dict[str, Tensor]) -> Tensor:
        original_outputs = targets.original_outputs
        onset_kl = sum(
            compute_sigmoid_kl(original_outputs[name], outputs[name])
            for name in ("onset", "late_onset")
            if name in outputs
        )
        detail_loss = targets.distil_details(outputs, ops.sigmoid(original_outputs["onset"]))
        return targets.get_distillation_mask() * onset_kl + 0.4 * targets.distil_sounding(outputs) + detail_loss

    def update_metric(self, targets: NoteTargets, outputs: dict[str, Tensor]) -> None:
        estimated_onsets = self.decision(outputs)["onset"] * targets.frame_mask[:, :, None]
        self.onset_f1.update_state(targets.build_onset_roll(0, 1), estimated_onsets, targets.weights)


def _compute_onset_loss(targets: NoteTargets, logits: Tensor, note_mask: Tensor, onset_window_frames: int) -> Tensor:
    gap_roll = targets.build_onset_roll(-1, 0, note_mask)  # a zero frame, so a repeated note has a rising edge
    roll = targets.build_onset_roll(0, onset_window_frames, note_mask)
    return targets.compute_frame_loss(logits, roll * (1 - gap_roll)) / onset_window_frames


def _compute_teacher_loss(targets: NoteTargets, logits: Tensor, onset_window_frames: int) -> Tensor:
    gap_roll = ops.pad(targets.teacher_onsets[:, 1:], [(0, 0), (0, 1), (0, 0)])
    roll = ops.minimum(sum(delay_by_lags(targets.teacher_onsets, range(onset_window_frames))), 1.0)
    return targets.compute_frame_loss(logits, roll * (1 - gap_roll)) / onset_window_frames


def _build_network(
    config: ModelConfig,
    delay_frames: int,
    channels: int,
    lags: Sequence[Sequence[int]],
    features: int,
    units: int,
    projection_units: int | None,
    late_lags: Sequence[Sequence[int]] = (),
    look_ahead: dict[str, Any] | None = None,
) -> tuple[keras.Model, int]:
    """Return the network and its delay, in frames, from an onset to its detection."""
    audio, log_spectrogram, dynamics, spectrum = build_front_end()
    late_units = 2 if "late_onset" in config.heads else 0
    trunk = HarmonicTrunk(4 + features, channels, lags, late_units=late_units, late_lags=late_lags, name="trunk")
    trunk_output = trunk(log_spectrogram)
    recurrent_input = trunk_output[:, :, :, : trunk.units] if late_units else trunk_output
    lstm_output = KeyLSTMP(units, projection_units, name="lstmp")(recurrent_input)
    raw_outputs = trunk_output[:, :, :, :4] + keras.layers.Dense(4, name="head")(lstm_output)
    if look_ahead is not None:
        second_stage = LookAheadTrunk(4, **look_ahead, name="look_ahead")
        inputs = [ops.tanh(raw_outputs / 12) * 3, ops.tanh(trunk_output[:, :, :, 4:] / 4), ops.tanh(lstm_output / 4)]
        correction = second_stage([log_spectrogram, ops.concatenate(inputs, axis=-1)])
        raw_outputs = Delay(sum(second_stage.dilations), name="first_scores")(raw_outputs) + correction
        delay_frames += sum(second_stage.dilations)
        dynamics = Delay(delay_frames + 1 - PEAK_LAG_FRAMES, name="onset_dynamics")(dynamics)
    onset, sounding, onset_shift, velocity = ops.unstack(ops.cast(raw_outputs, "float32"), axis=-1)
    if "peak_picking" in config.rules:
        sounding = Delay(PEAK_WAIT_FRAMES - 1, name="sounding")(sounding)
        delay_frames += PEAK_WAIT_FRAMES
    outputs = {"onset": onset - 5, **scale_key_outputs(sounding, onset_shift, velocity, dynamics)}
    if late_units:
        late_onset, late_onset_shift = ops.unstack(ops.cast(trunk_output[:, :, :, trunk.units :], "float32"), axis=-1)
        outputs |= {"late_onset": late_onset - 5, "late_onset_shift": late_onset_shift}
    if "frequency" in config.heads:
        outputs["frequency"] = KeyFrequency(name="frequency")(spectrum)
        if (lag_frames := delay_frames - config.heads["frequency"]["spectrum_lag_frames"]) > 0:
            outputs["frequency"] = Delay(lag_frames, name="frequency_delay")(outputs["frequency"])
    return keras.Model(audio, outputs, name="network"), delay_frames
