"""The front end, the recurrent stack, the output scaling and the optimiser that the families share."""

from typing import Any

import keras
import numpy as np
from keras import ops

from keras_notes.core.constants import HOP
from keras_notes.layers import LSTMP, Dynamics, LogSpectrum, RelativeLevel, Retune
from keras_notes.layers.base import Tensor


def create_muon(learning_rate: Any, averaged_steps: int = 0, weight_decay: float = 0.01) -> keras.optimizers.Optimizer:
    """Create an optimiser that uses Muon for the hidden kernels, and Adam for the output layers and biases.

    If `averaged_steps` is positive, the final weights are an exponential moving average over about that many steps.
    """
    return keras.optimizers.Muon(
        learning_rate,
        weight_decay=weight_decay,
        adam_weight_decay=0.01,
        global_clipnorm=1.0,
        exclude_layers=["head", "classes"],
        use_ema=averaged_steps > 0,
        ema_momentum=1 - 1 / max(averaged_steps, 1),
    )


def build_front_end(retune: bool = True) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return the audio input, the log spectrogram, the velocity factors (`Dynamics`) and the pitch spectrum.

    The log spectrogram has two spectra as channels, with high resolution in frequency and in time respectively.
    """
    audio = keras.Input((None,), name="audio")
    spectra = [
        LogSpectrum(periods=68, max_window=2048, fall=0.25, hop=HOP, name="pitch_spectrum")(audio),
        LogSpectrum(periods=34, max_window=640, fall=0.25, hop=HOP, name="timing_spectrum")(audio),
    ]
    log_spectrogram = RelativeLevel(name="level")(spectra)
    log_spectrogram = Retune(name="retune")(log_spectrogram) if retune else log_spectrogram
    return audio, log_spectrogram, Dynamics(name="dynamics")(spectra[0]), spectra[0]


def apply_lstmp_stack(x: Tensor, units: int, projection_units: int | None, depth: int, coupled: bool = True) -> Tensor:
    """Apply `depth` LSTMP layers to `x`. With `projection_units=None` they are plain LSTM layers."""
    for index in range(depth):
        name = f"lstmp_{index + 1}" if index else "lstmp"
        x = LSTMP(units, projection_units, coupled, return_sequences=True, name=name)(x)
    return x


def build_multiscale_lstmp(units: int, projection_units: int, channels: int, min_gate_bias: float, name: str) -> LSTMP:
    """Build an LSTMP whose input gate biases give initial time constants of 1 to about `exp(-min_gate_bias)` steps."""
    layer = LSTMP(units, projection_units, return_sequences=True, name=name)
    layer.build((None, None, channels))
    layer.cell.bias.assign(np.r_[np.linspace(min_gate_bias, 1, units), np.ones(units), np.zeros(units)])
    return layer


def scale_key_outputs(sounding: Tensor, onset_shift: Tensor, velocity: Tensor, dynamics: Tensor) -> dict[str, Tensor]:
    """Scale and offset the per-key outputs, so that an untrained network starts near their typical values."""
    sounding, onset_shift, velocity = (ops.cast(x, "float32") for x in (sounding, onset_shift, velocity))
    return {"sounding": sounding - 3, "onset_shift": onset_shift, "velocity": (velocity / 4 + 0.5) * dynamics}
