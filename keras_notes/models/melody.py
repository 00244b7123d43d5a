"""Melody transcription, solo or in a mix: the harmonic trunk, then `LeadFollower` for pitch, voicing and onsets."""

from collections.abc import Sequence
from typing import Any

import keras
from keras import ops

from keras_notes.core.config import ModelConfig
from keras_notes.core.constants import BINS_PER_KEY, KEY_COUNT, LOWEST_PITCH
from keras_notes.core.contour import compute_bin_pitches
from keras_notes.layers import HarmonicTrunk, LeadDecision, LeadFollower
from keras_notes.layers.base import Tensor, register
from keras_notes.metrics import OverallAccuracy
from keras_notes.models.base import Transcriber
from keras_notes.models.components import build_front_end
from keras_notes.models.distillation_losses import compute_sigmoid_kl, compute_smooth_l1, compute_softmax_kl
from keras_notes.models.targets import ContourTargets, NoteTargets

DELAY_FRAMES = 4  # of the pitch and voicing outputs
ONSET_LAG_FRAMES = 2  # additional delay of the onset output
ONSET_WINDOW_FRAMES = 3
BIN_PITCHES = compute_bin_pitches(KEY_COUNT * BINS_PER_KEY, LOWEST_PITCH, BINS_PER_KEY).astype("float32")
SIGMA_SEMITONES = 0.2  # standard deviation of the Gaussian pitch target
MAX_GLIDE_SEMITONES = 4  # from a labelled note's pitch
NOTE_MARGIN_FRAMES = 10  # around a labelled note, in which frames may be voiced


@register
class MelodyTranscriber(Transcriber):
    """Outputs per frame: the logits `pitch` (three bins per key), `voicing` and `onset`; `onset_shift`; `velocity`."""

    def __init__(self, config: ModelConfig, **kwargs: Any) -> None:
        decision = LeadDecision(**config.decision, name="decision")
        super().__init__(config, _build_network(**config.architecture), decision, DELAY_FRAMES, **kwargs)
        self.overall_accuracy = OverallAccuracy()

    def compute_note_loss(self, targets: NoteTargets, outputs: dict[str, Tensor]) -> Tensor:
        contour_targets = ContourTargets(targets)
        distances = BIN_PITCHES - contour_targets.pitch[:, :, None]
        pitch_target, voicing = ops.softmax(-0.5 * ops.square(distances / SIGMA_SEMITONES)), contour_targets.voiced
        pitch_loss = -ops.sum(pitch_target * ops.log_softmax(outputs["pitch"]), axis=-1)
        if targets.original_outputs is None:  # note labels give the pitch only to the nearest semitone
            off_key_penalty = 30 * ops.cast(ops.abs(distances) > 0.7, "float32")
            note_loss = -ops.logsumexp(ops.log_softmax(outputs["pitch"]) - off_key_penalty, axis=-1)
        else:  # keep the original model's glides, vibrato and voicing boundaries
            glide_mask = ops.cast(abs(distances) < MAX_GLIDE_SEMITONES, "float32")
            glide_target = ops.softmax(targets.original_outputs["pitch"]) * glide_mask
            note_loss = compute_softmax_kl(ops.log(glide_target + 0.01 * pitch_target + 1e-20), outputs["pitch"])
            note_mask = ops.max_pool(voicing[:, :, None], 2 * NOTE_MARGIN_FRAMES + 1, strides=1, padding="same")
            original_voicing = (note_mask * ops.sigmoid(targets.original_outputs["voicing"]))[:, :, 0]
            voicing = ops.where(targets.has_contour[:, None], voicing, ops.maximum(voicing, original_voicing))
        pitch_loss = contour_targets.voiced * ops.where(targets.has_contour[:, None], pitch_loss, note_loss)
        voicing_loss = ops.binary_crossentropy(voicing, outputs["voicing"][:, :, 0], from_logits=True)
        contour_loss = ops.sum(targets.frame_weights * 0.2 * (pitch_loss + 1.5 * voicing_loss))
        return contour_loss + _compute_onset_loss(targets, outputs)

    def compute_distillation_loss(self, targets: NoteTargets, outputs: dict[str, Tensor]) -> Tensor:
        original_outputs = targets.original_outputs
        pitch_kl = ops.sigmoid(original_outputs["voicing"][:, :, 0]) * compute_softmax_kl(
            original_outputs["pitch"], outputs["pitch"]
        )
        voicing_kl, onset_kl = (
            compute_sigmoid_kl(original_outputs[name], outputs[name]) for name in ("voicing", "onset")
        )
        timing_loss = compute_smooth_l1(
            original_outputs["onset_shift"], outputs["onset_shift"], ops.sigmoid(original_outputs["onset"])
        )
        onset_loss = targets.get_distillation_mask(targets.has_notes) * (onset_kl + 0.1 * timing_loss)
        return targets.get_distillation_mask() * (pitch_kl + voicing_kl) + onset_loss

    def update_metric(self, targets: NoteTargets, outputs: dict[str, Tensor]) -> None:
        is_voiced = ops.cast(outputs["voicing"][:, :, 0] > 0, "float32")
        estimate = ops.take(BIN_PITCHES, ops.argmax(outputs["pitch"], -1)) * is_voiced
        self.overall_accuracy.update_state(ContourTargets(targets).pitch, estimate, targets.frame_weights)


def _compute_onset_loss(targets: NoteTargets, outputs: dict[str, Tensor]) -> Tensor:
    frame_indices = ops.arange(targets.frame_count, dtype="float32")[:, None]
    lags = frame_indices - (targets.target_frame[:, None] + ONSET_LAG_FRAMES)  # (batch, frames, notes)
    in_window = ops.cast((lags >= 0) & (lags < ONSET_WINDOW_FRAMES) & targets.has_onset[:, None], "float32")
    onset_loss = ops.binary_crossentropy(ops.max(in_window, -1), outputs["onset"][:, :, 0], from_logits=True)
    shifts = (targets.onset_frame - targets.target_frame)[:, None] - lags
    timing_loss = ops.sum(in_window * ops.abs(outputs["onset_shift"] + ONSET_LAG_FRAMES - shifts), axis=-1)
    weights = targets.frame_weights * ops.cast(targets.has_notes, "float32")[:, None]
    return ops.sum(weights * (onset_loss + 0.15 * timing_loss)) / ONSET_WINDOW_FRAMES


def _build_network(channels: int, lags: Sequence[Sequence[int]], features: int, units: int) -> keras.Model:
    audio, log_spectrogram, dynamics, _ = build_front_end(retune=False)
    trunk_output = HarmonicTrunk(features, channels, lags, name="trunk")(log_spectrogram)
    pitch_logits, frame_outputs = (
        ops.cast(x, "float32") for x in LeadFollower(3, units, units // 2, name="follower")(trunk_output)
    )
    outputs = {
        "pitch": pitch_logits,
        "voicing": frame_outputs[:, :, :1],
        "onset": frame_outputs[:, :, 1:2] - 2,
        "onset_shift": frame_outputs[:, :, 2:] - ONSET_LAG_FRAMES,
        "velocity": 0.5 * ops.sum(ops.softmax(pitch_logits[:, :, 1::BINS_PER_KEY]) * dynamics, -1, keepdims=True),
    }
    return keras.Model(audio, outputs, name="network")
