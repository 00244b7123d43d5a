"""Monophonic piano: an LSTMP over the flattened harmonic trunk, trained with CTC."""

from collections.abc import Sequence
from typing import Any

import keras
from keras import ops

from keras_notes.core.config import ModelConfig
from keras_notes.core.constants import KEY_COUNT
from keras_notes.layers import GreedyDecision, HarmonicTrunk
from keras_notes.layers.base import Tensor, register
from keras_notes.losses import CTC, compute_ctc_loss
from keras_notes.metrics import RecognitionRate
from keras_notes.models.base import Transcriber
from keras_notes.models.components import apply_lstmp_stack, build_front_end, scale_key_outputs
from keras_notes.models.targets import NoteTargets, assert_all

DELAY_FRAMES = 3  # the look-ahead: frames from a note's onset to its target frame
ONSET_WINDOW_FRAMES = 3  # a note may be reported in any of these, so an ambiguous one can use more audio
DELAY_PENALTY = 0.3  # in nats, per frame after the target frame
BLANK_BIAS = 6.0  # most frames are blank; this initial bias saves a few hundred training steps
FLATTENED_CHANNELS = 2


@register
class LineTranscriber(Transcriber):
    """Outputs per frame: `logits` for the blank and 88 keys; per key, `sounding`, `onset_shift` and `velocity`."""

    def __init__(self, config: ModelConfig, **kwargs: Any) -> None:
        network = _build_network(**config.architecture)
        super().__init__(config, network, GreedyDecision(name="decision"), DELAY_FRAMES, **kwargs)
        self.recognition_rate = RecognitionRate()

    def compute_note_loss(self, targets: NoteTargets, outputs: dict[str, Tensor]) -> Tensor:
        is_monophonic = 2 * ops.count_nonzero(targets.has_onset, axis=1) <= targets.clip_frame_counts
        assert_all(is_monophonic, "this model is monophonic, with at most 25 notes a second, but a clip has more")
        clip_losses = compute_ctc_loss(_get_ctc_labels(targets), outputs["logits"], self.jit_compile)
        loss = ops.sum(targets.weights * clip_losses) + 0.5 * _compute_alignment_loss(targets, outputs["logits"])
        loss += targets.compute_detail_loss(outputs, ONSET_WINDOW_FRAMES)
        return loss + 0.02 * targets.compute_sounding_loss(outputs["sounding"])

    def compute_distillation_loss(self, targets: NoteTargets, outputs: dict[str, Tensor]) -> Tensor:
        class_loss = targets.distil_classes(outputs, "logits")
        detail_loss = targets.distil_details(outputs, ops.softmax(targets.original_outputs["logits"])[:, :, 1:])
        return 2 * (class_loss + detail_loss) + 0.3 * targets.distil_sounding(outputs)

    def update_metric(self, targets: NoteTargets, outputs: dict[str, Tensor]) -> None:
        self.recognition_rate.update_state(_get_ctc_labels(targets), outputs["logits"], targets.weights)


def _build_network(
    units: int, projection_units: int | None, channels: int, lags: Sequence[Sequence[int]], depth: int = 1
) -> keras.Model:
    audio, log_spectrogram, dynamics, _ = build_front_end()
    features = HarmonicTrunk(4 + FLATTENED_CHANNELS, channels, lags, name="trunk")(log_spectrogram)
    key_logits, sounding, onset_shift, velocity = ops.unstack(features, axis=-1)[:4]
    flat_features = keras.layers.Reshape((-1, KEY_COUNT * FLATTENED_CHANNELS), name="flatten")(features[:, :, :, 4:])
    recurrent_output = apply_lstmp_stack(flat_features, units, projection_units, depth)
    logits = keras.layers.Dense(1 + KEY_COUNT, kernel_initializer="zeros", name="classes")(recurrent_output)
    logits += ops.pad(key_logits - BLANK_BIAS, [(0, 0), (0, 0), (1, 0)])  # skip connection from each key
    outputs = {"logits": ops.cast(logits, "float32"), **scale_key_outputs(sounding, onset_shift, velocity, dynamics)}
    return keras.Model(audio, outputs, name="network")


def _get_ctc_labels(targets: NoteTargets) -> Tensor:
    return CTC.targets(ops.where(targets.has_onset, targets.keys + 1, 0), targets.clip_frame_counts)


def _compute_alignment_loss(targets: NoteTargets, logits: Tensor) -> Tensor:
    """Compute the loss that aligns CTC spikes to onsets: each note within its onset window, and blanks elsewhere."""
    log_probs = ops.log_softmax(logits)
    penalties = DELAY_PENALTY * ops.arange(ONSET_WINDOW_FRAMES, dtype="float32")
    onset_loss = ops.min(penalties - targets.gather_onset_windows(log_probs[:, :, 1:], ONSET_WINDOW_FRAMES), axis=-1)
    blank_weights = targets.frame_weights * (1 - ops.max(targets.build_onset_roll(0, ONSET_WINDOW_FRAMES), axis=-1))
    return ops.sum(targets.onset_weights * onset_loss) - ops.sum(blank_weights * log_probs[:, :, 0])
