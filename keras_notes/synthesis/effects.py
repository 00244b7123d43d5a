"""Audio effects: reverberation, equalisation and amplifier distortion."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np
from numpy.random import Generator

from keras_notes.core.constants import SAMPLE_RATE
from keras_notes.core.contour import midi_to_hz
from keras_notes.synthesis import signals
from keras_notes.synthesis.signals import db_to_amplitude, sample_gain, sample_item, sample_log_uniform

PRE_ROLL = 4000  # samples rendered before a clip, so that their reverb tail extends into it
PRE_ROLL_START = -PRE_ROLL / SAMPLE_RATE  # in seconds from the clip's start
ROOM_COUNT, HALL_COUNT = 400, 60
ROOM_SAMPLES, HALL_SAMPLES = 16000, 40000  # impulse response lengths
HALL_PROBABILITY = 0.12
MEASURED_PROBABILITY = 0.12
ENVELOPE_HOP = 160  # samples; a compressor's attack time


def apply_reverb_and_eq(
    rng: Generator, audio: np.ndarray, max_wet_db: float = 6, impulse_responses: Sequence[np.ndarray] = ()
) -> np.ndarray:
    """Apply a random equaliser and reverb to `audio`.

    The reverb is one of `impulse_responses` with MEASURED_PROBABILITY, and otherwise synthetic. `max_wet_db` is the
    maximum reverb level of a synthetic room.
    """
    is_measured = len(impulse_responses) and rng.random() < MEASURED_PROBABILITY
    is_hall = rng.random() < HALL_PROBABILITY
    n_fft = -(-(len(audio) + (HALL_SAMPLES if is_measured or is_hall else ROOM_SAMPLES)) // 16384) * 16384
    spectrum = np.fft.rfft(audio, n_fft)
    if is_measured:
        impulse_response = sample_item(rng, impulse_responses)
        positions = np.arange(0, len(impulse_response), rng.uniform(0.85, 1.2))  # resampling changes the room size
        impulse_response = signals.interpolate_cubic(impulse_response, positions)
        reverb_spectrum = np.fft.rfft(impulse_response[:HALL_SAMPLES] / np.linalg.norm(impulse_response), n_fft)
        spectrum *= 1 + reverb_spectrum * sample_gain(rng, max_wet_db - 12, max_wet_db + 4)
    elif is_hall:
        reverb_spectrum = compute_reverb_spectrum(ROOM_COUNT + int(rng.integers(HALL_COUNT)), n_fft)
        spectrum *= 1 + reverb_spectrum * sample_gain(rng, max_wet_db - 14, max_wet_db + 2)
    elif rng.random() < 0.85:
        reverb_spectrum = compute_reverb_spectrum(int(rng.integers(ROOM_COUNT)), n_fft)
        spectrum *= 1 + reverb_spectrum * sample_gain(rng, max_wet_db - 24, max_wet_db)
    eq_curve = signals.interpolate_linear(_sample_eq_curve(rng), len(spectrum))
    return np.fft.irfft(spectrum * eq_curve, n_fft)[: len(audio)]


def compute_compressor_gain(magnitude: np.ndarray, release_seconds: float, exponent: float) -> np.ndarray:
    """Return a gain per sample: the peak envelope of the positive `magnitude`, to the power of `-exponent`."""
    peaks = np.maximum.reduceat(magnitude, np.arange(0, len(magnitude), ENVELOPE_HOP))
    release_ramp = np.arange(len(peaks)) * (ENVELOPE_HOP / SAMPLE_RATE) / release_seconds
    log_envelope = np.maximum.accumulate(np.log(peaks) + release_ramp) - release_ramp
    return signals.interpolate_linear(np.exp(-exponent * np.r_[log_envelope[0], log_envelope]), len(magnitude))


def apply_narrowband_filter(rng: Generator, audio: np.ndarray) -> np.ndarray:
    """Remove the frequencies of `audio` above 3.4 to 3.9 kHz, as a sample rate of 8 kHz does."""
    n_fft = -(-(len(audio) + 1024) // 8192) * 8192
    response = np.clip((rng.uniform(3500, 4000) - np.fft.rfftfreq(n_fft, 1 / SAMPLE_RATE)) / 200, 0, 1)
    return np.fft.irfft(np.fft.rfft(audio, n_fft) * response.astype(np.float32), n_fft)[: len(audio)]


def _sample_eq_curve(rng: Generator) -> np.ndarray:
    frequencies = np.linspace(1, SAMPLE_RATE / 2, 1025)
    octaves = np.log2(frequencies / 500)
    band_gains_db = np.interp(octaves, np.linspace(-4, 4, 12), rng.normal(0, rng.uniform(0, 5), 12))
    curve = db_to_amplitude(band_gains_db + rng.uniform(-3, 2) * np.maximum(octaves, -3))
    curve /= np.sqrt(1 + (sample_log_uniform(rng, 15, 140) / frequencies) ** 4)
    return curve / np.sqrt(1 + (frequencies / sample_log_uniform(rng, 3000, 20000)) ** 8)


@lru_cache(maxsize=2 * ROOM_COUNT)
def compute_reverb_spectrum(room_index: int, n_fft: int) -> np.ndarray:
    """Return the FFT of a synthetic impulse response with unit energy. `room_index` >= ROOM_COUNT selects a hall."""
    rng = np.random.default_rng(room_index)
    is_hall = room_index >= ROOM_COUNT
    length = HALL_SAMPLES if is_hall else ROOM_SAMPLES
    times = np.arange(length) / SAMPLE_RATE
    decay_rate = 6.9 / (sample_log_uniform(rng, 1.5, 4) if is_hall else sample_log_uniform(rng, 0.12, 1.8))
    white_noise = rng.standard_normal(length)
    lowpass_noise = np.convolve(white_noise, np.hanning(12), "same") / 2
    response = (lowpass_noise + white_noise * np.exp(-decay_rate * times)) * np.exp(-decay_rate * times)
    response[: rng.integers(30, 800 if is_hall else 300)] = 0
    response /= np.linalg.norm(response)
    response[rng.integers(15, 500, 8)] += rng.normal(0, rng.uniform(0, 0.5), 8)  # early reflections
    if is_hall:  # late reflections
        response[rng.integers(500, 2500, 4)] += rng.normal(0, rng.uniform(0, 0.25), 4)
    elif rng.random() < 0.4:  # sympathetic resonance: all strings (pedal down), or the undamped top ones
        string_hz = midi_to_hz(np.arange(rng.choice([28, 28, 89]), 109) + rng.normal(0, 0.1))
        mode_hz = (string_hz[:, None] * np.arange(1, 7) * (1 + 3e-4 * np.arange(6) ** 2)).ravel()
        phases = signals.sample_phases(rng, len(mode_hz))
        resonance = signals.sum_damped_sinusoids(mode_hz, 2 + mode_hz / 1500, phases, length)
        response += resonance * (rng.uniform(0.2, 0.8) / np.linalg.norm(resonance))
    response[-4000:] *= np.linspace(1, 0, 4000)
    return np.fft.rfft((response / np.linalg.norm(response)).astype(np.float32), n_fft)


def apply_distortion(rng: Generator, audio: np.ndarray) -> np.ndarray:
    """Soft-clip `audio` with 2x oversampling to limit aliasing, then low-pass it to simulate a loudspeaker."""
    n_fft = -(-len(audio) // 16384) * 16384
    oversampled = np.fft.irfft(np.fft.rfft(audio, n_fft), 2 * n_fft)
    bias = float(rng.uniform(0, 0.4))  # adds even harmonics
    drive = float(sample_log_uniform(rng, 2, 40) / (abs(oversampled).max() + 1e-9))
    oversampled = np.tanh(oversampled * drive + bias) - float(np.tanh(bias))
    frequencies = np.linspace(0, SAMPLE_RATE / 2, n_fft // 2 + 1, dtype=np.float32)
    lowpass_response = 1 / np.sqrt(1 + (frequencies / float(sample_log_uniform(rng, 2500, 9000))) ** 6)
    return np.fft.irfft(np.fft.rfft(oversampled)[: len(frequencies)] * lowpass_response, n_fft)[: len(audio)]
