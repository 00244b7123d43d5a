"""Simulation of the recording chain: additive noise, phone processing, noise gate and gain."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.random import Generator

from keras_notes.core.constants import SAMPLE_RATE
from keras_notes.core.note_array import NoteArray
from keras_notes.synthesis import noise
from keras_notes.synthesis.effects import apply_reverb_and_eq, compute_compressor_gain
from keras_notes.synthesis.pack import Pack
from keras_notes.synthesis.signals import compute_rms, db_to_amplitude, sample_gain, sample_item, sample_log_uniform

PHONE_PROBABILITY = 0.24
CODEC_HOP = 320  # samples
GATE_HOP = 160  # samples


def add_noise(
    rng: Generator,
    audio: np.ndarray,
    pack: Pack | None = None,
    loud_probability: float = 0.2,
    speech_probability: float = 0,
) -> np.ndarray:
    """Apply random noise and gain to `audio`, and randomly phone processing, clipping or 16-bit quantisation.

    `loud_probability` is the probability of an SNR below 14 dB, and `speech_probability` that of added speech.
    """
    pack, has_signal = pack or Pack(), audio.any()
    audio = audio / compute_rms(audio)
    if rng.random() < 0.25:
        knocks = noise.generate_knocks(rng, len(audio), pack.noises)
        audio += knocks * sample_gain(rng, -12, 14 if rng.random() < 0.8 else 32)
    if rng.random() < (0.08 if has_signal else 0.2):
        audio += apply_reverb_and_eq(rng, noise.generate_clicks(rng, len(audio)), 0) * sample_gain(rng, -6, 22)
    if pack.ambiences and rng.random() < (0.12 if has_signal else 0.7):
        ambience = noise.sample_ambience(rng, len(audio), pack.ambiences)
        audio += ambience * float(db_to_amplitude(rng.uniform(-30, -3) if has_signal else 10))
    if rng.random() < 0.92:
        snr_db = rng.uniform(-1, 14) if rng.random() < loud_probability else rng.uniform(14, 55)
        audio += noise.generate_background(rng, len(audio)) * float(db_to_amplitude(-snr_db))
    if rng.random() < (speech_probability if has_signal else 6 * speech_probability):
        speech = apply_reverb_and_eq(rng, noise.generate_speech(rng, len(audio)))
        audio += speech * sample_gain(rng, -20, 5 if has_signal else 15)
    if rng.random() < PHONE_PROBABILITY:
        audio = _simulate_phone(rng, audio)
    audio /= abs(audio).max() + 1e-9
    if rng.random() < 0.04:
        audio = np.clip(audio * rng.uniform(1, 3), -1, 1)
    if rng.random() < 0.04:  # a DC offset
        audio = (audio + rng.uniform(-1, 1)) / 2
    audio *= sample_gain(rng, -50, 0)
    return np.round(audio * 32768) / 32768 if rng.random() < 0.3 else audio


def add_faint_noise(rng: Generator, audio: np.ndarray) -> np.ndarray:
    """Add background noise to `audio` at an SNR of 25 to 60 dB, and apply a random gain."""
    background = noise.generate_background(rng, len(audio)) * float(db_to_amplitude(-rng.uniform(25, 60)))
    return apply_random_gain(rng, audio / compute_rms(audio) + background)


def apply_random_gain(rng: Generator, audio: np.ndarray) -> np.ndarray:
    """Scale `audio` to a random peak level between -40 and 0 dBFS."""
    return audio * float(db_to_amplitude(rng.uniform(-40, 0)) / (abs(audio).max() + 1e-9))


def apply_noise_gate(rng: Generator, audio: np.ndarray, notes: NoteArray) -> np.ndarray:
    """Set `audio` to zero between the `notes`, as a noise gate or an edit would."""
    is_open = np.zeros(len(audio) // GATE_HOP + 2)
    pre_seconds, post_seconds = rng.uniform(0.01, 0.06), sample_log_uniform(rng, 0.05, 0.4)
    for interval in np.c_[notes.onset - pre_seconds, notes.offset + post_seconds] * SAMPLE_RATE / GATE_HOP:
        start_frame, end_frame = np.maximum(interval, 0).astype(int)
        is_open[start_frame : end_frame + 1] = 1
    return audio * np.interp(np.arange(len(audio)) / GATE_HOP, np.arange(len(is_open)), is_open).astype(np.float32)


def add_user_noise(rng: Generator, audio: np.ndarray, noises: Sequence[Any]) -> np.ndarray:
    """With probability 0.8, add a random segment of one of `noises` to `audio` at an SNR of 0 to 20 dB."""
    if not noises or rng.random() < 0.2:
        return audio
    noise_audio = sample_item(rng, noises)
    start = int(rng.integers(max(len(noise_audio) - len(audio), 0) + 1))
    segment = np.resize(noise_audio[start : start + len(audio)], len(audio))
    return audio + segment * (max(compute_rms(audio), 1e-3) / compute_rms(segment) * sample_gain(rng, -20, 0))


def _simulate_phone(rng: Generator, audio: np.ndarray) -> np.ndarray:
    """Apply a band-pass filter, automatic gain control, clipping and low-bit-rate codec noise to `audio`."""
    n_fft = -(-len(audio) // 8192) * 8192
    frequencies = np.linspace(1, SAMPLE_RATE / 2, n_fft // 2 + 1, dtype=np.float32)
    bandpass = 1 / np.sqrt(1 + (rng.uniform(150, 400) / frequencies) ** rng.uniform(4, 9))
    bandpass /= np.sqrt(1 + (frequencies / rng.uniform(3400, 9000)) ** 20)
    audio = np.fft.irfft(np.fft.rfft(audio, n_fft) * bandpass, n_fft)[: len(audio)]
    audio *= _compute_agc_gain(rng, audio)
    audio = np.clip(audio * (rng.uniform(0.8, 2.2) / (abs(audio).max() + 1e-9)), -1, 1)
    # Codec noise has the spectral envelope of each frame. The frames use sine windows with 50% overlap.
    window = np.sin(np.pi * (np.arange(2 * CODEC_HOP, dtype=np.float32) + 0.5) / (2 * CODEC_HOP))
    blocks = np.pad(audio, (CODEC_HOP, CODEC_HOP + -len(audio) % CODEC_HOP)).reshape(-1, CODEC_HOP)
    spectra = np.fft.rfft(np.hstack([blocks[:-1], blocks[1:]]) * window)
    white_noise = rng.standard_normal((*spectra.shape, 2), np.float32).view(np.complex64)[..., 0]
    cumulative_power = np.cumsum(np.pad(abs(spectra) ** 2, [(0, 0), (5, 4)]), axis=1, dtype=np.float64)
    codec_noise_frames = (
        np.fft.irfft(white_noise * np.sqrt((cumulative_power[:, 9:] - cumulative_power[:, :-9]) / 9).astype(np.float32))
        * window
    )
    codec_noise = (codec_noise_frames[:-1, CODEC_HOP:] + codec_noise_frames[1:, :CODEC_HOP]).ravel()[: len(audio)]
    return audio + codec_noise * sample_gain(rng, -32, -10)


def _compute_agc_gain(rng: Generator, audio: np.ndarray) -> np.ndarray:
    """Return the per-sample gain for `audio` of an automatic gain control with instant attack and slow release."""
    magnitude, release_seconds = abs(audio), sample_log_uniform(rng, 0.1, 1.5)
    return compute_compressor_gain(magnitude + 0.05 * magnitude.max() + 1e-9, release_seconds, rng.uniform(0.5, 1))
