"""Generators of non-musical audio: background noise, mains hum, motors, knocks, clicks and speech."""

from collections.abc import Sequence

import numpy as np
from numpy.random import Generator

from keras_notes.core.constants import SAMPLE_RATE
from keras_notes.synthesis import signals
from keras_notes.synthesis.signals import compute_rms, db_to_amplitude, interpolate_linear, sample_log_uniform

_WAVETABLE_SIZE = 1 << 14  # samples


def generate_background(rng: Generator, length: int) -> np.ndarray:
    """Generate `length` samples of stationary noise with an RMS of about 1."""
    noise = _generate_coloured_noise(rng, length)
    if rng.random() < 0.25:  # amplitude modulation, as from a fan
        modulation_depth, point_count = rng.uniform(0, 0.6), 2 + int(length * sample_log_uniform(rng, 1e-4, 4e-3))
        noise *= 1 + modulation_depth * interpolate_linear(rng.uniform(-1, 1, point_count), length)
    if rng.random() < 0.6:
        for _ in range(rng.integers(1, 3)):
            noise += _generate_motor_noise(rng, length) * signals.sample_gain(rng, -12, 10)
    return noise / compute_rms(noise)


def generate_mains_hum(rng: Generator, length: int) -> np.ndarray:
    """Generate `length` samples of hum at 50 or 60 Hz, with an RMS of 1."""
    return _render_random_harmonics(rng, np.full(length, rng.choice([50, 60]) + rng.normal(0, 0.05)), max_slope=2.5)


def generate_knocks(rng: Generator, length: int, recordings: Sequence[np.ndarray]) -> np.ndarray:
    """Generate `length` samples with 1 to 5 impulsive noises, synthetic or from `recordings`, of peak at most 1."""
    audio = np.zeros(length, np.float32)
    for _ in range(rng.integers(1, 6)):
        if len(recordings) and rng.random() < 0.7:
            knock = signals.sample_item(rng, recordings)
        else:
            knock = _generate_coloured_noise(rng, 4096) * np.exp(-np.arange(4096) / sample_log_uniform(rng, 20, 600))
        start = int(rng.integers(length))
        signals.mix_into(audio, knock * (db_to_amplitude(rng.uniform(-15, 0)) / abs(knock).max()), start)
    return audio


def generate_clicks(rng: Generator, length: int) -> np.ndarray:
    """Generate `length` samples of one or two resonant ticks at a constant period, with peaks of at most 1."""
    ticks = []
    for _ in range(rng.integers(1, 3)):
        mode_hz = sample_log_uniform(rng, 350, 6000, rng.choice([1, 1, 2, 4, 12]))
        decay_rates = sample_log_uniform(rng, 40, 500) * rng.lognormal(0, 0.3, len(mode_hz))
        tick = signals.sum_damped_sinusoids(mode_hz, decay_rates, rng.lognormal(0, 0.7, len(mode_hz)) + 0j, 2400)
        tick[:400] += rng.standard_normal(400) * np.exp(np.arange(400) / -50) * abs(tick).max() * rng.random() ** 2
        ticks.append(tick * (rng.uniform(0.5, 1) / abs(tick).max()))
    audio, period_samples = np.zeros(length, np.float32), int(sample_log_uniform(rng, 0.2, 1.2) * SAMPLE_RATE)
    for beat_index, start in enumerate(range(int(rng.integers(period_samples)), length, period_samples)):
        signals.mix_into(audio, ticks[beat_index % len(ticks)], start)
    return audio


def sample_ambience(rng: Generator, length: int, recordings: Sequence[np.ndarray]) -> np.ndarray:
    """Return `length` samples of one of `recordings`, looped at a random speed, with an RMS of about 1."""
    recording = signals.sample_item(rng, recordings)
    positions = rng.uniform(0, len(recording)) + sample_log_uniform(rng, 0.7, 1.4) * np.arange(length)
    return signals.interpolate_cubic(recording, positions % len(recording)) / compute_rms(recording)


def generate_speech(rng: Generator, length: int) -> np.ndarray:
    """Generate `length` samples of speech-like syllables with a continuously varying pitch and an RMS of about 1."""
    audio = np.zeros(length, np.float32)
    speaker_hz, start_sample = sample_log_uniform(rng, 85, 300), int(rng.integers(3000))
    while start_sample < length - 100:
        syllable_length = min(int(sample_log_uniform(rng, 1200, 6000)), length - start_sample)
        centre_hz = speaker_hz * rng.lognormal(0, 0.15)
        log_steps = rng.normal(0, sample_log_uniform(rng, 0.008, 0.08), 4)
        f0_hz = centre_hz * np.exp(interpolate_linear(np.cumsum(log_steps), syllable_length))
        harmonic_hz = np.arange(1, int(5000 / f0_hz.max())) * f0_hz.mean()
        attenuation = 1 + (harmonic_hz / sample_log_uniform(rng, 300, 8000, (2, 1))) ** 2  # low-pass, as in nasals
        spectra = [signals.sample_vowel(rng, harmonic_hz) * np.exp(1j * harmonic_hz / 300) / row for row in attenuation]
        start_wave, end_wave = (_render_wavetable(spectrum, f0_hz) for spectrum in spectra)
        times = np.arange(syllable_length, dtype=np.float32) / SAMPLE_RATE
        envelope = np.minimum(times / sample_log_uniform(rng, 0.004, 0.05), 1) * np.minimum(times[::-1] / 0.03, 1)
        envelope *= interpolate_linear(rng.lognormal(0, 0.35, 4), syllable_length) * rng.lognormal(0, 0.4)
        audio[start_sample : start_sample + syllable_length] = (
            start_wave + (end_wave - start_wave) * times / times[-1]
        ) * envelope
        if rng.random() < 0.5:
            consonant_audio = generate_consonant(rng) * 2
            signals.mix_into(audio, consonant_audio, start_sample - len(consonant_audio) + int(rng.integers(200)))
        start_sample += syllable_length + int(rng.choice([0, 500, 1500, 4000]) * rng.random())
    return audio


def generate_consonant(rng: Generator) -> np.ndarray:
    """Generate a fricative or plosive, scaled relative to a vowel with an RMS of 1."""
    sample_count = int(rng.integers(200, 2000))
    spectrum = np.fft.rfft(rng.standard_normal(2048))
    spectrum *= interpolate_linear(db_to_amplitude(rng.normal(0, 11, rng.integers(6, 30))), 1025)
    envelope = np.hanning(sample_count) if rng.random() < 0.5 else np.exp(np.linspace(0, -4, sample_count))
    shaped_noise = np.fft.irfft(spectrum)[:sample_count] * envelope
    return shaped_noise * (db_to_amplitude(rng.uniform(-26, -6)) / compute_rms(shaped_noise))


def _render_wavetable(harmonics: np.ndarray, frequencies: np.ndarray) -> np.ndarray:
    """Render a waveform with the complex amplitudes `harmonics` and the per-sample fundamental `frequencies`."""
    wavetable = np.fft.irfft(np.r_[0, harmonics], _WAVETABLE_SIZE).astype(np.float32)
    positions = np.cumsum(frequencies, dtype=np.float64) * (_WAVETABLE_SIZE / SAMPLE_RATE)
    return wavetable[positions.astype(np.int64) & (_WAVETABLE_SIZE - 1)] / compute_rms(wavetable)


def _generate_coloured_noise(rng: Generator, length: int) -> np.ndarray:
    n_fft = 1 << (length - 1).bit_length()
    octaves = np.log2(np.linspace(15, SAMPLE_RATE / 2, 513) / 15)
    shape_db = rng.uniform(-7, 0.5) * octaves + np.interp(octaves, np.linspace(0, 9, 10), rng.normal(0, 4, 10))
    white_noise = rng.standard_normal(n_fft + 2, np.float32).view(np.complex64)
    noise = np.fft.irfft(white_noise * interpolate_linear(db_to_amplitude(shape_db), len(white_noise)), n_fft)[:length]
    return noise / compute_rms(noise)


def _render_random_harmonics(rng: Generator, f0_hz: np.ndarray, max_slope: float) -> np.ndarray:
    """Render 3 to 49 harmonics of `f0_hz` with an RMS of 1. Harmonic n falls off by n to at most `max_slope`."""
    harmonic_numbers = np.arange(1, min(int(7800 / f0_hz.max()), int(rng.integers(3, 50))) + 1)
    amplitudes = rng.lognormal(0, rng.uniform(0.2, 1.3), len(harmonic_numbers))
    amplitudes /= harmonic_numbers ** rng.uniform(-0.2, max_slope)
    return _render_wavetable(amplitudes * signals.sample_phases(rng, len(harmonic_numbers)), f0_hz)


def _generate_motor_noise(rng: Generator, length: int) -> np.ndarray:
    """Generate `length` samples of mains hum, or of harmonic motor noise with a drifting fundamental frequency."""
    is_mains = rng.random() < 0.15
    base_hz = rng.choice([50, 60, 100, 120]) if is_mains else sample_log_uniform(rng, 40, 700)
    drift_depth = 0 if is_mains else 0.45 * rng.random() ** 1.5
    point_count = 2 + int(length / SAMPLE_RATE * sample_log_uniform(rng, 0.2, 3))
    f0_hz = base_hz * np.exp(drift_depth * interpolate_linear(rng.uniform(-1, 1, point_count), length))
    audio = _render_random_harmonics(rng, f0_hz, max_slope=1.2)
    if not is_mains and rng.random() < 0.3:  # amplitude modulation
        audio *= interpolate_linear(rng.uniform(0, 1.5, point_count + 1), length)
    return audio
