"""Beats, downbeats and drums: a causal stage with an LSTMP for streams, then a stage that looks ahead for files."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from keras import layers, ops

from keras_notes.core.annotations import Annotations
from keras_notes.core.beats import DRUM_CLASSES, LIVE_DELAY_FRAMES
from keras_notes.core.config import ModelConfig
from keras_notes.core.constants import FRAME_RATE
from keras_notes.core.errors import LabelError, ModelError
from keras_notes.layers import Decibels, Delay, LogSpectrum, MelBands, PowerSpectrum
from keras_notes.layers.base import Outputs, Tensor, register
from keras_notes.layers.rhythm import DilatedBlocks, RhythmDecision, RhythmFeatures
from keras_notes.metrics import OnsetF1
from keras_notes.models.base import Transcriber
from keras_notes.models.components import build_multiscale_lstmp
from keras_notes.models.distillation_losses import compute_sigmoid_kl, compute_smooth_l1, compute_softmax_kl
from keras_notes.models.rhythm_targets import PERIOD_CLASSES, PHASE_COUNT, RhythmTargets
from keras_notes.models.targets import assert_all

LEVEL_MEMORY_FRAMES = 150
MIN_GATE_BIAS = -5.0  # at initialisation; gives a cell a time constant of about 150 frames
SOFTMAX_OUTPUTS = ("period", "phase")  # auxiliary: they give every frame a target, and are not exported
HEAD_SIZES = {"beat": 1, "downbeat": 1, "period": len(PERIOD_CLASSES), "phase": PHASE_COUNT}  # of each stage
LOSS_WEIGHTS = {"beat": 1, "downbeat": 0.6, "period": 0.04, "phase": 0.08, "drums": 0.6, "drum_velocity": 0.15}
LOSS_WEIGHTS |= {"live_beat": 0.5, "live_downbeat": 0.25, "live_period": 0.03, "live_phase": 0.06}


@register
class RhythmModel(Transcriber):
    """Outputs `drum_velocity`, and the logits of the other names in `LOSS_WEIGHTS`, per frame.

    `downbeat` is conditional on the frame being a beat. The `live_` outputs lag by `LIVE_DELAY_FRAMES`, and the others
    by `delay_frames`.
    """

    def __init__(self, config: ModelConfig, **kwargs: Any) -> None:
        delay_frames = LIVE_DELAY_FRAMES + sum(config.architecture["look_ahead_dilations"])
        decision = RhythmDecision(**config.decision, name="decision")
        super().__init__(config, _build_network(**config.architecture), decision, delay_frames, **kwargs)
        self.beat_f1 = OnsetF1(name="beat_f1")

    def build_targets(self, labels: dict[str, Tensor], outputs: Outputs) -> Any:
        has_labels = ops.logical_or(labels["has_beats"] | labels["has_drum_hits"], labels.get("is_rehearsal", False))
        assert_all(has_labels, "this model needs beat or drum labels, but a clip has neither")
        return RhythmTargets(labels, ops.shape(outputs["beat"])[1] - self.graph_spec.tail_samples // self.hop)

    def compute_note_loss(self, targets: Any, outputs: Outputs) -> Tensor:
        loss = 0.0
        for name, output in self._remove_delays(outputs, targets.frame_count).items():
            target_name = name.removeprefix("live_")
            frame_losses = _compute_frame_losses(target_name, targets.values[target_name], output)
            loss += LOSS_WEIGHTS[name] * ops.sum(targets.weights[target_name] * frame_losses)
        return loss / FRAME_RATE

    def compute_distillation_loss(self, targets: Any, outputs: Outputs) -> Tensor:
        original_outputs, loss = self._remove_delays(targets.original_outputs, targets.frame_count), 0.0
        for name, output in self._remove_delays(outputs, targets.frame_count).items():
            target_name = name.removeprefix("live_")
            if name == "drum_velocity":
                divergence = compute_smooth_l1(original_outputs[name], output, ops.sigmoid(original_outputs["drums"]))
            else:
                compute_kl = compute_softmax_kl if target_name in SOFTMAX_OUTPUTS else compute_sigmoid_kl
                divergence = compute_kl(original_outputs[name], output)
            loss += LOSS_WEIGHTS[name] * targets.get_distillation_mask(target_name) * divergence
        return loss / FRAME_RATE

    def update_metric(self, targets: Any, outputs: Outputs) -> None:
        """Update `beat_f1` with the peaks of the output `beat`. It is lower than the F1 after the beat search."""
        curves = targets.values["beat"], ops.sigmoid(self._remove_delays(outputs, targets.frame_count)["beat"])
        mask = ops.sign(targets.weights["beat"])[:, :, None]
        self.beat_f1.update_state(*(_pick_peaks(curve * mask) for curve in curves))

    def check_labels(self, annotations: Annotations, name: str) -> None:
        if annotations.beats is None and annotations.drum_hits is None:
            raise LabelError(
                f"{name} has no beats or drum hits, which {self.name} needs as labels; "
                "pass kn.data.from_folder(directory, rhythm=True) to its fit"
            )

    def decode(self, outputs: Outputs) -> Any:
        raise ModelError(f"{self.name} detects beats and drums, not notes; use apply_decision for its activations")

    def transcribe(self, audio: Any, **options: Any) -> Any:
        raise ModelError(f"{self.name} detects beats and drums, not notes; use kn.detect_rhythm(audio, model)")

    def _remove_delays(self, outputs: Outputs, frame_count: Tensor) -> Outputs:
        """Align each of `outputs` with the `frame_count` frames of the audio."""
        delays = {name: LIVE_DELAY_FRAMES if name.startswith("live_") else self.delay_frames for name in LOSS_WEIGHTS}
        return {
            name: ops.cast(outputs[name][:, delay_frames : delay_frames + frame_count], "float32")
            for name, delay_frames in delays.items()
        }


def _compute_frame_losses(name: str, target: Tensor, output: Tensor) -> Tensor:
    if name in SOFTMAX_OUTPUTS:
        return -ops.sum(target * ops.log_softmax(output), axis=-1)
    if name == "drum_velocity":
        return ops.sum(ops.sign(target) * ops.abs(output - target), axis=-1)
    return ops.sum(ops.softplus(output) - target * output, axis=-1)


def _pick_peaks(curve: Tensor) -> Tensor:
    padded = ops.pad(curve, [(0, 0), (1, 1), (0, 0)])
    return (curve > 0.3) & (curve > padded[:, :-2]) & (curve >= padded[:, 2:])


def _build_network(
    features: int,
    channels: int,
    units: int,
    onset_dilations: Sequence[int],
    dilations: Sequence[int],
    look_ahead_dilations: Sequence[int],
) -> keras.Model:
    audio = keras.Input((None,), name="audio")
    spectra = MelBands(64)(PowerSpectrum(640, "hann")(audio)), LogSpectrum(bins_per_key=1)(audio)
    x = RhythmFeatures(name="features")([Decibels(LEVEL_MEMORY_FRAMES)(power) for power in spectra])
    x = DilatedBlocks(onset_dilations, name="onsets")(layers.Dense(features, name="input")(x))
    onset_features = layers.Dense(channels, name="bottleneck")(layers.LayerNormalization(name="onset_norm")(x))
    x = DilatedBlocks(dilations, name="context")(onset_features)
    lstmp = build_multiscale_lstmp(units, channels, channels, MIN_GATE_BIAS, "lstmp")
    x = layers.LayerNormalization(name="live_norm")(x + lstmp(layers.LayerNormalization(name="context_norm")(x)))
    live_outputs = _apply_head(layers.Dense(channels, "relu", name="live_hidden")(x), "live_")
    x = DilatedBlocks(look_ahead_dilations, look_ahead=True, name="look_ahead")(x + onset_features)
    x = layers.LayerNormalization(name="trunk")(x)
    drum_features = ops.concatenate([x, Delay(sum(look_ahead_dilations))(onset_features)], axis=-1)
    drum_features = layers.Dense(channels, "relu", name="drum_hidden")(drum_features)
    velocity = (
        layers.Dense(len(DRUM_CLASSES), kernel_initializer="zeros", name="velocity_head")(drum_features) / 4 + 0.7
    )
    drum_outputs = {
        "drums": layers.Dense(len(DRUM_CLASSES), name="drum_head")(drum_features) - 3,
        "drum_velocity": velocity,
    }
    return keras.Model(audio, {**live_outputs, **_apply_head(x, ""), **drum_outputs}, name="network")


def _apply_head(x: Tensor, prefix: str) -> dict[str, Tensor]:
    logits = layers.Dense(sum(HEAD_SIZES.values()), kernel_initializer="zeros", name=f"{prefix}head")(x)
    head_logits = ops.split(logits, np.cumsum(list(HEAD_SIZES.values()))[:-1].tolist(), axis=-1)
    outputs = {prefix + name: output_logits for name, output_logits in zip(HEAD_SIZES, head_logits, strict=True)}
    return outputs | {f"{prefix}beat": outputs[f"{prefix}beat"] - 2}
