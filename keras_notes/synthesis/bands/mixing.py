"""Mixing of stems, with equalisers, echo, reverb and a compressor."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from keras_notes.core.beats import BeatGrid
from keras_notes.core.constants import SAMPLE_RATE
from keras_notes.synthesis.effects import ROOM_COUNT, compute_compressor_gain, compute_reverb_spectrum
from keras_notes.synthesis.signals import compute_rms, db_to_amplitude, interpolate_linear, sample_log_uniform

USED_ROOM_COUNT, USED_HALL_COUNT = 60, 24  # the spectrum of each is cached, at the length of a clip
FFT_MULTIPLE = 1 << 15
EQ_FREQUENCIES = np.linspace(1, SAMPLE_RATE / 2, 513)


class Stem(NamedTuple):
    audio: np.ndarray
    level_db: float
    reverb_db: float = 0  # relative to the mix's reverb level
    is_amplified: bool = False  # whether to filter it as a guitar cabinet does


class Performance(NamedTuple):
    """Unmixed stems and their labels."""

    stems: list[Stem]
    beats: BeatGrid = BeatGrid.from_rows([])
    drum_hits: np.ndarray = np.zeros((0, 3))  # rows of a time, a General MIDI key and a velocity
    reverb_db: tuple[float, float] = (-22, -3)  # the range of the mix's reverb level


def apply_overdrive(rng: Generator, audio: np.ndarray) -> np.ndarray:
    audio = audio - float(rng.uniform(0, 0.95)) * np.roll(audio, 1)
    bias = float(rng.uniform(0, 0.4))
    return np.tanh(audio * float(sample_log_uniform(rng, 1.5, 60) / compute_rms(audio)) + bias) - np.tanh(
        np.float32(bias)
    )


def apply_echo(rng: Generator, audio: np.ndarray, delay_seconds: float) -> np.ndarray:
    delay_samples = int(delay_seconds * SAMPLE_RATE)
    return audio + np.pad(audio[:-delay_samples], (delay_samples, 0)) * float(rng.uniform(0.15, 0.5))


def mix_stems(rng: Generator, stems: Sequence[Stem], sample_count: int, reverb_db: float) -> np.ndarray:
    """Mix `stems` to `sample_count` samples with reverb at `reverb_db`, and an RMS of at most 1.

    Each stem is normalised to its `level_db` after equalisation, with partial compensation for its rests.
    """
    n_fft = -(-(sample_count + SAMPLE_RATE) // FFT_MULTIPLE) * FFT_MULTIPLE
    dry_spectrum, wet_spectrum = np.zeros((2, n_fft // 2 + 1), np.complex64)
    master_curve = _sample_eq_curve(rng, rng.uniform(0, 4))
    master_curve /= np.sqrt(1 + (sample_log_uniform(rng, 15, 110) / EQ_FREQUENCIES) ** 4)
    master_curve /= np.sqrt(1 + (EQ_FREQUENCIES / sample_log_uniform(rng, 3500, 40000)) ** 8)
    for stem in stems:
        eq_curve = _sample_eq_curve(rng, 3) * master_curve
        if stem.is_amplified:
            eq_curve /= np.sqrt(
                (1 + (EQ_FREQUENCIES / rng.uniform(3000, 7000)) ** 6) * (1 + (90 / EQ_FREQUENCIES) ** 4)
            )
        spectrum = np.fft.rfft(stem.audio.astype(np.float32), n_fft, norm="ortho") * interpolate_linear(
            eq_curve, len(dry_spectrum)
        )
        block_powers = np.square(stem.audio[: sample_count // 8000 * 8000 : 5]).reshape(-1, 1600).mean(axis=1)
        active_fraction = (block_powers.mean() + 1e-20) / (block_powers.max() + 1e-20)
        spectrum *= float(
            db_to_amplitude(stem.level_db) * active_fraction**0.25 / (np.linalg.norm(spectrum.view(np.float32)) + 1e-9)
        )
        dry_spectrum += spectrum
        wet_spectrum += spectrum * float(db_to_amplitude(reverb_db + stem.reverb_db))
    room_index = ROOM_COUNT + rng.integers(USED_HALL_COUNT) if rng.random() < 0.35 else rng.integers(USED_ROOM_COUNT)
    mix = np.fft.irfft(
        dry_spectrum + wet_spectrum * compute_reverb_spectrum(int(room_index), n_fft), n_fft, norm="ortho"
    )[:sample_count]
    mix = _apply_compression(rng, mix / compute_rms(mix)) if rng.random() < 0.5 else mix
    mix /= compute_rms(mix)
    return np.tanh(mix * float(1 / rng.uniform(1.5, 4))) if rng.random() < 0.35 else mix


def _sample_eq_curve(rng: Generator, deviation_db: float) -> np.ndarray:
    octaves = np.log2(EQ_FREQUENCIES / 500).clip(-3)
    band_gains_db = np.interp(octaves, np.linspace(-3, 4, 10), rng.normal(0, deviation_db, 10))
    return db_to_amplitude(band_gains_db + rng.uniform(-1, 1.8) * octaves)


def _apply_compression(rng: Generator, audio: np.ndarray) -> np.ndarray:
    release_seconds, threshold = sample_log_uniform(rng, 0.05, 0.8), rng.uniform(0.7, 2)
    return audio * compute_compressor_gain(np.maximum(abs(audio), threshold), release_seconds, rng.uniform(0.3, 0.9))
