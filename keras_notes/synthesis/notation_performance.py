"""The notes of a score passage as the notation model gets them: performed, pedalled and imperfectly transcribed."""

from collections.abc import Sequence

import numpy as np
from numpy.random import Generator

from keras_notes.core.note_array import NoteArray
from keras_notes.core.score import ScoreStructure
from keras_notes.synthesis.composition.expression import perform_score
from keras_notes.synthesis.signals import sample_log_uniform

QUANTISED_PROBABILITY, REAL_TIMING_PROBABILITY = 0.06, 0.35
PEDAL_PROBABILITIES = {"piano": 0.8, "accompaniment": 0.75, "ensemble": 0.5, "hymn": 0.3, "tune": 0.1, "song": 0.05}
TRANSCRIBED_PROBABILITY = 0.4  # the other performances are exact, like a MIDI keyboard's
MISSING_RELEASES_PROBABILITY = 0.45  # of a transcribed performance
MAX_SUSTAIN_SECONDS = 4.0


def extract_beat_durations(structure: ScoreStructure) -> np.ndarray:
    """Return the (bar, beat) durations in seconds of the performance in `structure.tempi`, from its second bar."""
    metre = structure.metres[0]
    bar_count = int(structure.tempi[-1, 0] // metre.bar_quarters) - 1
    quarters = metre.bar_quarters + metre.quarters_per_beat * np.arange(bar_count * metre.beat_count + 1)
    return np.diff(structure.quarters_to_seconds(quarters)).reshape(bar_count, metre.beat_count)


def simulate_note_errors(rng: Generator, notes: NoteArray) -> NoteArray:
    """Merge the unisons of `notes`, drop some notes, mostly on partials of lower ones, and add false octaves.

    `notes` are sorted by position, then pitch.
    """
    keys = 256 * np.rint(48 * notes.quarter) + notes.pitch
    is_unique = np.diff(keys, prepend=-1) != 0
    error_rate, random_values = float(rng.choice([0, 0.005, 0.035])), rng.random(len(notes))
    is_partial = np.isin(keys, np.r_[keys + 12, keys + 19, keys + 24])
    is_kept = is_unique & (random_values >= error_rate * (1 + 4 * is_partial))
    indices = np.repeat(np.arange(len(notes)), is_kept * (1 + (random_values > 1 - 0.5 * error_rate)))
    return notes[indices].replace(pitch=notes.pitch[indices] + 12 * (np.diff(indices, prepend=-1) == 0))


def perform_passage(
    rng: Generator,
    notes: NoteArray,
    beat_quarters: np.ndarray,
    beat_count: int,
    quarter_seconds: float,
    kind: str,
    timings: Sequence[np.ndarray],
) -> NoteArray:
    """Return a performance of `notes`, sorted by onset.

    `beat_quarters` are the beats' positions from a bar line, and `beat_count` their number per bar. `kind` is a key of
    `PEDAL_PROBABILITIES`, and `timings` are results of `extract_beat_durations`.
    """
    bar_lines, is_melody = beat_quarters[::beat_count], kind in ("tune", "song")
    has_real_timing = bool(timings) and not is_melody and rng.random() < REAL_TIMING_PROBABILITY
    max_rubato = 0.7 if is_melody or has_real_timing else 1
    notes = perform_score(rng, notes, bar_lines, quarter_seconds, pedal_probability=0, max_rubato=max_rubato)
    if rng.random() < QUANTISED_PROBABILITY:
        onset = notes.quarter * quarter_seconds - 0.07 * (notes.value == 0)
        durations = np.maximum(notes.value * quarter_seconds * rng.uniform(0.7, 1.05), 0.05)
        notes = notes.replace(onset=onset, offset=onset + durations)
    elif has_real_timing:
        notes = _apply_real_timing(rng, notes, bar_lines, timings[int(rng.integers(len(timings)))])
    notes = notes.replace(release=notes.offset)
    if rng.random() < PEDAL_PROBABILITIES[kind]:
        notes = apply_harmonic_pedal(rng, notes, beat_quarters, bar_lines)
    if kind in ("song", "hymn") or rng.random() < 0.1:  # singers and ensembles have more onset jitter
        notes = notes.replace(onset=notes.onset + rng.normal(0, rng.uniform(0, 0.03), len(notes)))
    if rng.random() < TRANSCRIBED_PROBABILITY:
        notes = _simulate_timing_errors(rng, notes)
    notes = notes.replace(velocity=np.full(len(notes), 70.0)) if rng.random() < 0.2 else notes
    return notes[np.argsort(notes.onset, kind="stable")]


def _apply_real_timing(rng: Generator, notes: NoteArray, bar_lines: np.ndarray, durations: np.ndarray) -> NoteArray:
    """Stretch `notes` by the relative (bar, beat) `durations` of a real performance, with the bar lines aligned."""
    bar_seconds = np.ptp(notes.onset) / max(len(bar_lines) - 2, 1) + 0.1
    bar_ratio = 2.0 ** round(np.log2(np.median(durations.sum(axis=1)) / bar_seconds))
    knot_spacing = (bar_lines[1] - bar_lines[0]) * bar_ratio / durations.shape[1]
    knot_quarters = np.arange(bar_lines[0], bar_lines[-1] + knot_spacing, knot_spacing)
    knot_times = np.interp(knot_quarters, notes.quarter, np.sort(notes.onset))
    knot_times[[0, -1]] += -1, np.max(notes.offset - notes.onset)
    indices = durations.shape[1] * rng.integers(len(durations)) + np.arange(len(knot_times) - 1)
    stretches = (durations.take(indices, mode="wrap") / np.median(durations)).clip(0.6, 2) ** rng.uniform(0.5, 1.2)
    stretched_times = np.r_[0, np.cumsum(np.diff(knot_times) * stretches)]
    return notes.map_times(lambda times: np.interp(times, knot_times, stretched_times))


def apply_harmonic_pedal(
    rng: Generator, notes: NoteArray, beat_quarters: np.ndarray, bar_lines: np.ndarray
) -> NoteArray:
    """Sustain `notes` with a pedal that changes mostly on bar lines and new bass notes; release some keys early."""
    quarters, chord_starts = np.unique(notes.quarter.round(3), return_index=True)
    times, bass_pitches = np.sort(notes.onset)[chord_starts], np.minimum.reduceat(notes.pitch, chord_starts)
    previous_basses = bass_pitches.take(np.arange(len(times))[:, None] - np.arange(1, 4), mode="clip")
    is_new_bass = (bass_pitches < previous_basses.min(axis=1) + 3) & ((bass_pitches - previous_basses[:, 0]) % 12 > 0)
    is_on_beat, is_on_bar_line = (np.isin(quarters, grid.round(3)) for grid in (beat_quarters, bar_lines))
    change_weights = 0.08 + 1.5 * is_on_bar_line + rng.uniform(0, 0.6) * is_on_beat
    change_weights += is_new_bass * (0.2 + is_on_beat) * (bass_pitches < np.median(notes.pitch))
    change_rate = sample_log_uniform(rng, 0.6, 3) * np.sqrt(np.diff(times, append=times[-1] + 0.3) / 0.2)
    change_times = times[rng.random(len(times)) > np.exp(-change_rate * change_weights)]
    change_times = np.r_[times[0] - 1, change_times, times[-1] + 1, np.inf]
    lift_times = np.sort(change_times + rng.normal(rng.uniform(0, 0.07), 0.03, len(change_times)))
    span_indices = np.searchsorted(lift_times, notes.release).clip(1)
    is_span_pedalled = rng.random(len(lift_times)) < rng.uniform(0.1, 1.5)
    is_sustained = is_span_pedalled[span_indices] & (notes.release > lift_times[span_indices - 1] + 0.15)
    offset = np.where(
        is_sustained, np.minimum(lift_times[span_indices], notes.release + MAX_SUSTAIN_SECONDS), notes.offset
    )
    early_releases = np.maximum(notes.onset, lift_times[span_indices - 1] + 0.1)
    early_releases += rng.lognormal(np.log(rng.uniform(0.12, 0.4)), 0.6, len(notes))
    is_early = is_sustained & (rng.random(len(notes)) < rng.uniform(0, 0.7))
    order = np.lexsort((notes.onset, notes.pitch))  # a note ends at the next onset on its key
    offset[order[:-1]] = np.minimum(
        offset[order[:-1]], np.where(np.diff(notes.pitch[order]), np.inf, notes.onset[order[1:]])
    )
    return notes.replace(offset=offset, release=np.minimum(np.where(is_early, early_releases, np.inf), notes.release))


def _simulate_timing_errors(rng: Generator, notes: NoteArray) -> NoteArray:
    """Add a transcriber's errors to the times of `notes`. A key release under the pedal is nearly inaudible."""
    onset = notes.onset + rng.normal(0, 0.005, len(notes))
    durations = np.minimum(notes.offset - onset, rng.lognormal(0.7, 0.6, len(notes)))  # a quiet note ends early
    offset = onset + (durations + rng.normal(0.01, 0.025, len(notes))).clip(0.04)
    if rng.random() < MISSING_RELEASES_PROBABILITY:
        return notes.replace(onset=onset, offset=offset, release=None)
    release = onset + (notes.release - onset).clip(0.04) * rng.lognormal(0, 0.4, len(notes))
    return notes.replace(
        onset=onset, offset=offset, release=np.where(notes.offset > notes.release, np.minimum(release, offset), offset)
    )
