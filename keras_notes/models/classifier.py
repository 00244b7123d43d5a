"""The melody paper's networks, which classify each 46 ms frame as silence or a note from C0 to B8 (109 classes)."""

from collections.abc import Sequence
from typing import Any

import keras
from keras import layers, ops

from keras_notes.core.config import ModelConfig
from keras_notes.core.errors import ModelError
from keras_notes.core.families import FAMILIES
from keras_notes.layers import Decibels, Fusion, LeadDecision, LogSpectrum, MelBands, PowerSpectrum
from keras_notes.layers.base import Tensor, register
from keras_notes.models.base import Transcriber
from keras_notes.models.components import apply_lstmp_stack
from keras_notes.models.targets import ContourTargets, NoteTargets

HOP = FAMILIES["classifier"].hop
CLASS_COUNT = 109
CLASS_PITCH_OFFSET = FAMILIES["classifier"].lowest_pitch - 1  # A4 is class 58
BIN_COUNT = 256
CONV_SPECS = ((16, 7, True), (32, 3, True), (32, 3, True), (32, 3, False), (32, 3, True))  # filters, width, pooling
BRANCH_DEPTHS = {"stacked": 0, "early": 1, "late": 4}  # per fusion mode, the convolutions before the spectra merge
MARGIN_LOGIT_SCALE = 4.0


@register
class FrameClassifier(Transcriber):
    """Outputs per frame: `classes`, 109 logits with silence first, and a `velocity`."""

    def __init__(self, config: ModelConfig, **kwargs: Any) -> None:
        super().__init__(config, _build_network(**config.architecture), _Decision(name="decision"), 0, **kwargs)
        hidden_layers = [layer for layer in self.network.layers if layer.weights and layer.name != "classes"]
        self.feature_layer = hidden_layers[-1].name
        self.accuracy = keras.metrics.SparseCategoricalAccuracy(name="accuracy")

    def compute_note_loss(self, targets: NoteTargets, outputs: dict[str, Tensor]) -> Tensor:
        one_hot_labels, logits = ops.one_hot(_get_class_labels(targets), CLASS_COUNT), outputs["classes"]
        if self.config.architecture.get("lstm_units"):
            margins = (ops.sum(one_hot_labels * logits, axis=-1, keepdims=True) - logits) / MARGIN_LOGIT_SCALE
            losses = ops.mean(ops.relu(1 - margins) * (1 - one_hot_labels), axis=-1)
        else:
            losses = -ops.sum(one_hot_labels * ops.log_softmax(logits), axis=-1)
        return ops.sum(targets.frame_weights * losses) / targets.frame_rate

    def compute_distillation_loss(self, targets: NoteTargets, outputs: dict[str, Tensor]) -> Tensor:
        return targets.distil_classes(outputs, "classes") / targets.frame_rate

    def update_metric(self, targets: NoteTargets, outputs: dict[str, Tensor]) -> None:
        self.accuracy.update_state(_get_class_labels(targets), outputs["classes"], targets.frame_weights)


def _get_class_labels(targets: NoteTargets) -> Tensor:
    return ops.cast(ops.relu(ops.round(ContourTargets(targets).pitch) - CLASS_PITCH_OFFSET), "int32")


def _build_network(spectra: Sequence[str], fusion: str | None = None, lstm_units: int | None = None) -> keras.Model:
    if fusion not in ((None,) if len(spectra) == 1 else (*BRANCH_DEPTHS, "averaged")):
        raise ModelError(
            f"expected one spectrum, or two with fusion stacked, early, late or averaged; got {spectra=}, {fusion=}"
        )
    audio = keras.Input((None,), name="audio")
    log_spectrograms = [_build_log_spectrogram(audio, name) for name in spectra]
    if fusion is None:
        probabilities = _build_cnn(f"{spectra[0]}_cnn", 1)(log_spectrograms[0])
    elif fusion == "averaged":
        branches = [_build_cnn(f"{name}_cnn", 1) for name in spectra]
        probabilities = Fusion(branches, "average", dtype="float32", name="fusion")(log_spectrograms)
    else:
        branch_conv_specs = CONV_SPECS[: BRANCH_DEPTHS[fusion]]
        branches = [
            keras.Sequential(_build_conv_layers(branch_conv_specs), name=f"{name}_branch")
            for name in spectra
            if branch_conv_specs
        ]
        features = Fusion(branches, name="fusion")(log_spectrograms)
        probabilities = _build_cnn("fused_cnn", features.shape[-1], features.shape[-2], len(branch_conv_specs))(
            features
        )
    if lstm_units:
        recurrent_output = apply_lstmp_stack(4 * probabilities, lstm_units, None, depth=2)
        logits = MARGIN_LOGIT_SCALE * layers.Dense(CLASS_COUNT, dtype="float32", name="classes")(recurrent_output)
    else:
        logits = ops.log(probabilities + 1e-12)
    velocity = 0.65 * ops.max(log_spectrograms[0], axis=2) ** 3
    return keras.Model(audio, {"classes": logits, "velocity": velocity}, name="network")


def _build_log_spectrogram(audio: Tensor, name: str) -> Tensor:
    if name == "mel":
        power = MelBands(BIN_COUNT, name="mel")(PowerSpectrum(1024, "hann", hop=HOP, name="fft")(audio))
    elif name == "cqt":
        power = LogSpectrum(periods=17, max_window=2048, hop=HOP, bins_per_key=1, name="cqt")(audio)
    else:
        raise ModelError(f"expected each of spectra to be 'mel' or 'cqt', but got {name!r}")
    return ops.expand_dims(Decibels(size=None if name == "mel" else BIN_COUNT, name=f"{name}_level")(power), -1)


def _build_conv_layers(conv_specs: Sequence[tuple[int, int, bool]]) -> list[keras.Layer]:
    """Build the convolution, batch normalisation, pooling and ReLU layers, which act on the frequency axis only."""
    conv_layers = []
    for index, (filters, width, has_pooling) in enumerate(conv_specs):
        conv_layers.append(layers.Conv2D(filters, (1, width), padding="same", use_bias=False, name=f"conv_{index}"))
        conv_layers += [layers.BatchNormalization(momentum=0.95, name=f"norm_{index}")]
        conv_layers += [layers.MaxPooling2D((1, 2), name=f"pool_{index}")] * has_pooling + [
            layers.ReLU(name=f"relu_{index}")
        ]
    return conv_layers


def _build_cnn(name: str, channel_count: int, bin_count: int = BIN_COUNT, start_index: int = 0) -> keras.Sequential:
    """Build the CNN that outputs class probabilities, omitting its first `start_index` convolutions."""
    feature_count = BIN_COUNT // 2 ** sum(has_pooling for *_, has_pooling in CONV_SPECS) * CONV_SPECS[-1][0]
    head_layers = [
        layers.Reshape((-1, feature_count), name="features"),
        layers.Dense(256, "relu", name="hidden"),
        layers.Dropout(0.6, name="dropout"),
        layers.Dense(CLASS_COUNT, "softmax", dtype="float32", name="probabilities"),
    ]
    inputs = keras.Input((None, bin_count, channel_count))
    return keras.Sequential([inputs, *_build_conv_layers(CONV_SPECS[start_index:]), *head_layers], name=name)


class _Decision(LeadDecision):
    def call(self, outputs: dict[str, Tensor]) -> dict[str, Tensor]:
        silence_logit, note_logits = outputs["classes"][:, :, :1], outputs["classes"][:, :, 1:]
        voicing = ops.logsumexp(note_logits, axis=-1, keepdims=True) - silence_logit
        constants = {"onset": 0 * silence_logit - 99, "onset_shift": 0 * silence_logit}
        return super().call({"pitch": note_logits, "voicing": voicing, "velocity": outputs["velocity"], **constants})
