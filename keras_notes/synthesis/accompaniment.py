"""Synthetic accompaniments: drums, bass and chords on a common beat grid."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.random import Generator

from keras_notes.core.constants import SAMPLE_RATE
from keras_notes.core.note_array import NoteArray
from keras_notes.synthesis import effects, signals
from keras_notes.synthesis.composition import polyphonic
from keras_notes.synthesis.effects import PRE_ROLL, PRE_ROLL_START
from keras_notes.synthesis.instruments.line_instrument import LineInstrument
from keras_notes.synthesis.signals import compute_rms, db_to_amplitude, sample_log_uniform

BASS_RANGE = (26, 52)


@dataclass(frozen=True)
class Accompaniment:
    audio: np.ndarray  # includes the pre-roll; RMS 1
    beats: np.ndarray
    harmonies: np.ndarray


def synthesise_accompaniment(
    rng: Generator, length: int, sample_instrument: Callable[[], LineInstrument], drum_hits: Sequence[np.ndarray]
) -> Accompaniment:
    """Synthesise `length` samples plus the pre-roll, using `sample_instrument` and the recorded `drum_hits`."""
    beats, harmonies = polyphonic.compose_beats(rng, length / SAMPLE_RATE, sample_log_uniform(rng, 0.13, 0.45))
    total_length = PRE_ROLL + length

    def render_stem(instrument: LineInstrument, notes: NoteArray) -> np.ndarray:
        notes = notes.select_pitch_range(*instrument.pitch_range).limit_durations(instrument.max_duration)
        notes = notes[(notes.offset > PRE_ROLL_START) & (notes.onset < length / SAMPLE_RATE)]
        return instrument.render(rng, notes, PRE_ROLL_START, total_length, bend_depth=float(rng.choice([0, 0, 0.1])))

    def select_instrument(pitch: float) -> LineInstrument:
        candidates = [c for c in (sample_instrument() for _ in range(12)) if not c.is_voice] or [sample_instrument()]
        return min(candidates, key=lambda p: max(p.pitch_range[0] + 4 - pitch, pitch + 8 - p.pitch_range[1], 0))

    stems = []
    for centre_pitch in rng.normal(57, 8, rng.integers(1, 4)):
        notes = polyphonic.compose_hand(rng, beats, harmonies, centre_pitch, chord_probability=0.7)
        notes = notes.replace(velocity=notes.velocity * 80)
        stems.append((render_stem(select_instrument(centre_pitch), notes), rng.uniform(-8, 0)))
    if rng.random() < 0.8:
        bass = render_stem(select_instrument(35), polyphonic.compose_part(rng, beats, harmonies, BASS_RANGE, 80))
        stems.append((bass, rng.uniform(-6, 4)))
    if rng.random() < 0.7:
        stems.append((_synthesise_drums(rng, beats, total_length, drum_hits), rng.uniform(-10, 2)))
    mix = np.sum([stem * float(db_to_amplitude(level_db) / compute_rms(stem)) for stem, level_db in stems], axis=0)
    audio = effects.apply_reverb_and_eq(rng, mix, 0)
    return Accompaniment(audio / compute_rms(audio), beats, harmonies)


def _synthesise_drums(rng: Generator, beats: np.ndarray, length: int, drum_hits: Sequence[np.ndarray]) -> np.ndarray:
    audio = np.zeros(length, np.float32)
    for min_hz, max_hz, density in ((45, 110, 0.35), (150, 4000, 0.25), (3000, 7900, 0.8)):  # kick, snare, cymbal
        if len(drum_hits) and rng.random() < 0.6:
            hit = signals.sample_item(rng, drum_hits)
        else:
            mode_hz = sample_log_uniform(rng, min_hz, max_hz, max_hz // 40)
            decay_rates = sample_log_uniform(rng, 10, 60) * rng.lognormal(0, 0.3, len(mode_hz))
            hit = signals.sum_damped_sinusoids(mode_hz, decay_rates, rng.normal(size=len(mode_hz)), 8000)
        for beat_time in beats[np.resize(rng.random(8) < density, len(beats))]:
            gain = float(rng.uniform(0.5, 1) / abs(hit).max())
            signals.mix_into(audio, hit * gain, round((beat_time - PRE_ROLL_START) * SAMPLE_RATE))
    return audio
