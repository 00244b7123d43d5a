"""Synthesis of singing and rap: a continuous wavetable oscillator with pitch glides and moving formants."""

import numpy as np
from numpy.random import Generator

from keras_notes.core.constants import SAMPLE_RATE
from keras_notes.core.contour import midi_to_hz
from keras_notes.core.note_array import NoteArray
from keras_notes.synthesis.noise import generate_consonant
from keras_notes.synthesis.signals import db_to_amplitude, interpolate_linear, mix_into, sample_log_uniform

CONTROL_HOP = 160  # samples between the points of the pitch and loudness curves
TABLE_HOP = 4 * CONTROL_HOP  # samples between wavetables
TABLE_SIZE, HARMONIC_COUNT = 512, 64
FORMANT_RANGES_HZ = (280, 800, 2200, 3300, 4500), (900, 2400, 3100, 4300, 7000)
FORMANT_WIDTHS_HZ = np.array([80, 110, 170, 250, 500])


def render_vocals(rng: Generator, notes: NoteArray, sample_count: int, is_spoken: bool) -> np.ndarray:
    """Render `sample_count` samples of sung `notes`, or rap if `is_spoken`. `notes` must be sorted by onset."""
    table_count = -(-sample_count // TABLE_HOP)
    times = np.arange(table_count * TABLE_HOP // CONTROL_HOP + 1) * CONTROL_HOP / SAMPLE_RATE
    note_indices = (np.searchsorted(notes.onset, times) - 1).clip(0)
    elapsed_seconds, note_count = times - notes.onset[note_indices], len(notes)
    has_syllable = rng.random(note_count) < (1 if is_spoken else rng.uniform(0.5, 1))

    scoop_semitones = rng.normal(0 if is_spoken else -0.8, rng.uniform(0.3, 2), note_count)[note_indices]
    pitch = notes.pitch[note_indices] + scoop_semitones * np.exp(
        -abs(elapsed_seconds) / sample_log_uniform(rng, 0.03, 0.15)
    )
    pitch += _sample_curve(rng, len(times), 12) * (rng.uniform(0.8, 2.2) if is_spoken else rng.uniform(0.1, 0.7))
    vibrato = np.sin(2 * np.pi * rng.uniform(4.5, 6.8) * times) * (elapsed_seconds / 0.4).clip(0, 1)
    frequency_hz = midi_to_hz(_smooth_curve(pitch, rng.integers(3, 14)) + rng.uniform(-0.5, 0.9) * vibrato)

    release_gain = np.exp(
        -(times - notes.offset[note_indices] - rng.uniform(0, 0.15)).clip(0) / sample_log_uniform(rng, 0.02, 0.1)
    )
    closure_seconds = has_syllable * rng.uniform(0.03, 0.12, note_count)
    is_closed = (np.r_[notes.onset[1:], np.inf][note_indices] - times < np.r_[closure_seconds[1:], 0][note_indices]) & (
        elapsed_seconds > 0.04
    )
    levels_db = rng.normal(0, 2.5, note_count)[note_indices] + 2.5 * _sample_curve(rng, len(times), 10)
    levels_db -= is_closed * rng.uniform(3, 25, note_count)[note_indices] + rng.uniform(0, 8) * elapsed_seconds.clip(
        0, 1
    )
    amplitude_envelope = _smooth_curve(
        (elapsed_seconds > 0) * release_gain.round(4) * db_to_amplitude(levels_db), rng.integers(2, 8)
    )

    # Each syllable moves from one random vowel to another. A closure is a third one.
    note_progress = (elapsed_seconds / (notes.offset - notes.onset + 0.05)[note_indices]).clip(0, 1)[:, None]
    start_hz, end_hz, closure_hz = rng.uniform(*FORMANT_RANGES_HZ, (3, note_count + 1, 5))[
        :, np.cumsum(has_syllable)[note_indices]
    ]
    formants_hz = np.where(
        is_closed[:, None], closure_hz * [0.6, 1, 1, 1, 1], start_hz + (end_hz - start_hz) * note_progress**2
    )
    stride = TABLE_HOP // CONTROL_HOP
    wavetables = _build_wavetables(rng, frequency_hz[::stride], formants_hz[::stride])

    length = table_count * TABLE_HOP
    jitter = 1 + rng.normal(0, sample_log_uniform(rng, 0.002, 0.03), len(times))
    phases = np.cumsum(interpolate_linear(frequency_hz * jitter * (TABLE_SIZE / SAMPLE_RATE), length), dtype=np.float64)
    table_indices = (phases.astype(np.intp) % TABLE_SIZE).reshape(-1, TABLE_HOP) + TABLE_SIZE * np.arange(table_count)[
        :, None
    ]
    audio = wavetables.take(table_indices)
    audio += np.diff(wavetables, axis=0).take(table_indices) * np.linspace(0, 1, TABLE_HOP, dtype=np.float32)
    audio = audio.ravel() + (rng.random(length, np.float32) - 0.5) * float(db_to_amplitude(rng.uniform(-35, -5)))
    audio *= interpolate_linear(amplitude_envelope, length)
    consonants, consonant_gain = [generate_consonant(rng) for _ in range(8)], db_to_amplitude(rng.uniform(-3, 8))
    for onset in notes.onset[has_syllable & (rng.random(note_count) < 0.55)]:
        consonant_audio = consonants[rng.integers(len(consonants))]
        mix_into(audio, consonant_audio * consonant_gain, int(onset * SAMPLE_RATE) - len(consonant_audio))
    return audio[:sample_count]


def _build_wavetables(rng: Generator, frequency_hz: np.ndarray, formants_hz: np.ndarray) -> np.ndarray:
    """Return a wavetable of TABLE_SIZE samples with an RMS of 1 for each `frequency_hz`, filtered by `formants_hz`."""
    harmonic_hz = (frequency_hz[:, None] * np.arange(1, HARMONIC_COUNT + 1)).astype(np.float32)
    amplitudes = harmonic_hz ** -float(rng.uniform(0.2, 1.3)) * (harmonic_hz < SAMPLE_RATE / 2)
    for formant_hz, bandwidth_hz in zip(
        formants_hz.T.astype(np.float32), rng.uniform(1, 3) * FORMANT_WIDTHS_HZ, strict=True
    ):
        squared_ratios = np.square(harmonic_hz / formant_hz[:, None])
        amplitudes /= np.sqrt(
            np.square(1 - squared_ratios) + squared_ratios * np.square(float(bandwidth_hz) / formant_hz[:, None])
        )
    amplitudes /= np.linalg.norm(amplitudes, axis=1, keepdims=True) * 2**0.5
    spectra = np.pad(amplitudes * np.exp(2j * np.pi * rng.random(HARMONIC_COUNT, np.float32)), [(0, 0), (1, 0)])
    return np.fft.irfft(spectra, TABLE_SIZE, norm="ortho") * TABLE_SIZE**0.5


def _sample_curve(rng: Generator, length: int, knot_spacing: int) -> np.ndarray:
    return interpolate_linear(rng.normal(0, 1, 2 + length // knot_spacing), length)


def _smooth_curve(curve: np.ndarray, width: np.integer) -> np.ndarray:
    window = np.hanning(2 * (width // 2) + 3)
    return np.convolve(np.pad(curve, len(window) // 2, "edge"), window / window.sum(), "valid")
