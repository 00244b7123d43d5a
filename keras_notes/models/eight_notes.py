"""A replication of the LSTMP paper's model: a log power FFT, recurrent layers, and plain CTC over eight notes."""

from typing import Any

import keras
import numpy as np
from keras import ops

from keras_notes.core.config import ModelConfig
from keras_notes.core.constants import EIGHT_NOTES, KEY_COUNT, LOWEST_PITCH
from keras_notes.core.families import FAMILIES
from keras_notes.layers import LSTMP, Decibels, GreedyDecision, PowerSpectrum
from keras_notes.layers.base import Tensor, register
from keras_notes.layers.streaming import prepend_history
from keras_notes.losses import CTC, compute_ctc_loss
from keras_notes.metrics import RecognitionRate
from keras_notes.models.base import Transcriber
from keras_notes.models.components import apply_lstmp_stack
from keras_notes.models.targets import NoteTargets, assert_all

HOP = FAMILIES["eight_notes"].hop
BIN_COUNT = 160  # up to 4 kHz
DELAY_FRAMES = 2  # typical lag of a trained model's CTC spikes; plain CTC doesn't constrain their timing
DURATION_FRAMES = 6  # fixed, as CTC predicts no offsets
MAX_INITIAL_WEIGHT = 0.2
CLASS_TO_KEY = np.eye(1 + KEY_COUNT, dtype="float32")[[0, *(1 + pitch - LOWEST_PITCH for pitch in EIGHT_NOTES)]]


@register
class EightNoteTranscriber(Transcriber):
    """Outputs per frame: `logits` for the blank and the white keys from C4 to C5, and a `velocity`."""

    def __init__(self, config: ModelConfig, **kwargs: Any) -> None:
        network = _build_network(**config.architecture)
        super().__init__(config, network, _Decision(name="decision"), DELAY_FRAMES, **kwargs)
        self.feature_layer = [layer.name for layer in self.network.layers if isinstance(layer, LSTMP)][-1]
        self.recognition_rate = RecognitionRate()

    def compute_note_loss(self, targets: NoteTargets, outputs: dict[str, Tensor]) -> Tensor:
        assert_all(~targets.has_onset | (_get_class_labels(targets) > 0), "pitches must be the white keys C4 to C5")
        clip_losses = compute_ctc_loss(_get_ctc_labels(targets), outputs["logits"], self.jit_compile)
        return ops.sum(targets.weights * clip_losses)

    def compute_distillation_loss(self, targets: NoteTargets, outputs: dict[str, Tensor]) -> Tensor:
        return targets.distil_classes(outputs, "logits")

    def update_metric(self, targets: NoteTargets, outputs: dict[str, Tensor]) -> None:
        self.recognition_rate.update_state(_get_ctc_labels(targets), outputs["logits"], targets.weights)


def _get_ctc_labels(targets: NoteTargets) -> Tensor:
    return CTC.targets(_get_class_labels(targets), targets.clip_frame_counts)


def _get_class_labels(targets: NoteTargets) -> Tensor:
    return ops.where(targets.has_onset, ops.take(CLASS_TO_KEY.argmax(axis=0).astype("int32"), targets.keys + 1), 0)


def _build_network(units: int, projection_units: int | None, depth: int = 1, coupled: bool = True) -> keras.Model:
    audio = keras.Input((None,), name="audio")
    log_spectrogram = Decibels(name="level")(PowerSpectrum(HOP, "hamming", BIN_COUNT, HOP, name="spectrum")(audio))
    recurrent_output = apply_lstmp_stack((log_spectrogram - 0.4) * 4, units, projection_units, depth, coupled)
    outputs = {"logits": keras.layers.Dense(len(CLASS_TO_KEY), dtype="float32", name="classes")(recurrent_output)}
    outputs["velocity"] = 0.65 * ops.max(log_spectrogram, axis=-1, keepdims=True) ** 3
    network = keras.Model(audio, outputs, name="network")
    for weight in network.weights:
        weight.assign(keras.initializers.RandomUniform(-MAX_INITIAL_WEIGHT, MAX_INITIAL_WEIGHT)(weight.shape))
    return network


class _Decision(GreedyDecision):
    def call(self, outputs: dict[str, Tensor]) -> dict[str, Tensor]:
        logits = ops.matmul(outputs["logits"], CLASS_TO_KEY) - 1e4 * (1 - CLASS_TO_KEY.sum(axis=0))
        zeros = 0 * logits[:, :, 1:]
        key_outputs = {"sounding": zeros, "onset_shift": zeros, "velocity": zeros + outputs["velocity"]}
        decisions = super().call({"logits": logits, **key_outputs})
        active_notes = ops.max_pool(prepend_history(decisions["onset"], DURATION_FRAMES - 1), DURATION_FRAMES, 1)
        return decisions | {"sounding": active_notes, "activation": active_notes * 1.0}
