"""Random monophonic note sequences (one onset at a time), and excerpts of existing sequences."""

from collections.abc import Sequence

import numpy as np
from numpy.random import Generator

from keras_notes.core.constants import HIGHEST_PITCH, LOWEST_PITCH
from keras_notes.core.note_array import NoteArray
from keras_notes.synthesis.signals import sample_item, sample_log_uniform

MIN_INTERVAL_SECONDS = 0.06  # between onsets
LEAD_IN_SECONDS = 1.5  # notes start this long before a clip, and may still be audible in it
MAJOR_SCALE = (0, 2, 4, 5, 7, 9, 11)
CHORD_INTERVALS = ((0, 4, 7), (0, 3, 7), (0, 4, 7, 10), (0, 3, 6, 9), (0, 3, 7, 10), (0, 7))


def compose_line(rng: Generator, duration: float, note_sequences: Sequence[NoteArray] = ()) -> NoteArray:
    """Compose a random line of `duration` seconds, or sample a passage from `note_sequences`."""
    if rng.random() < 0.07:
        return fit_to_clip(rng, compose_repeats(rng, duration), duration)
    if len(note_sequences) and rng.random() < 0.25:
        passage = sample_passage(rng, sample_item(rng, note_sequences), duration)
        return fit_to_clip(rng, _reduce_to_monophonic(rng, passage), duration)
    return fit_to_clip(rng, _compose_random_line(rng, duration), duration)


def compose_repeats(rng: Generator, duration: float, pitch_range: tuple[int, int] = (33, 96)) -> NoteArray:
    """Compose `duration` seconds of repeated notes within `pitch_range`, at up to 14 notes per second."""
    note_rows, start_time = [], -rng.uniform(0, 0.5)
    while start_time < duration:
        period_seconds, note_count = sample_log_uniform(rng, 0.07, 0.2), int(rng.integers(3, 20))
        onsets = start_time + np.cumsum(period_seconds * rng.lognormal(0, rng.uniform(0, 0.08), note_count))
        pitch = np.full(note_count, rng.integers(pitch_range[0], pitch_range[1] + 1))
        velocities = rng.uniform(45, 100) * rng.lognormal(0, rng.uniform(0, 0.15), note_count)
        note_rows.append(np.c_[onsets, onsets + period_seconds * rng.uniform(0.5, 1.4), pitch, velocities])
        start_time = onsets[-1] + rng.choice([0, 0.3, 0.8])
    return NoteArray.from_rows(np.concatenate(note_rows))


def fit_to_clip(rng: Generator, notes: NoteArray, duration: float) -> NoteArray:
    """Fit `notes` to a clip of `duration` seconds and to the piano's range, and remove same-pitch overlaps.

    The clip randomly starts in silence, at an onset or during earlier notes.
    """
    notes = notes[np.argsort(notes.onset, kind="stable")].select_pitch_range(LOWEST_PITCH, HIGHEST_PITCH)
    if rng.random() < 0.55:
        notes = notes[notes.onset >= rng.uniform(0, 0.5) ** 2]
        if len(notes) and rng.random() < 0.5:
            notes = notes.shift_times(0.03 * rng.random() ** 3 - notes.onset[0])
    else:
        notes = notes[(notes.onset >= 0) | (notes.onset < -0.04)]  # drop onsets that are ambiguously near the start
    notes = notes[notes.onset < duration - 0.03]
    notes = notes[_find_next_onsets(notes) - notes.onset >= MIN_INTERVAL_SECONDS - 1e-6]  # merge unisons
    offset = np.minimum(np.maximum(notes.offset, notes.onset + 0.05), _find_next_onsets(notes))
    return notes.replace(offset=offset, velocity=np.clip(notes.velocity, 15, 127).round())


def apply_pedal(rng: Generator, notes: NoteArray) -> NoteArray:
    release_times = np.cumsum(rng.uniform(0.4, 2.5, len(notes))) - LEAD_IN_SECONDS
    return notes.replace(offset=np.r_[release_times, np.inf][np.searchsorted(release_times, notes.offset)])


def _compose_random_line(rng: Generator, duration: float) -> NoteArray:
    period_seconds = sample_log_uniform(rng, 0.075, 0.3) if rng.random() < 0.8 else sample_log_uniform(rng, 0.3, 1.5)
    note_count = int((LEAD_IN_SECONDS + duration) / MIN_INTERVAL_SECONDS) + 1
    note_values = (
        rng.choice([1, 0.5, 2, 3, 8], note_count, p=[0.72, 0.1, 0.12, 0.05, 0.01]) if rng.random() < 0.6 else 1
    )
    intervals = np.maximum(
        period_seconds * note_values * rng.lognormal(0, rng.uniform(0.02, 0.3), note_count), MIN_INTERVAL_SECONDS
    )
    onsets = np.cumsum(intervals) - intervals[0] - LEAD_IN_SECONDS
    note_count = int(np.searchsorted(onsets, duration))
    intervals, onsets = intervals[:note_count], onsets[:note_count]
    durations = rng.uniform(0.3, 1.3) * rng.lognormal(0, 0.25, note_count) * np.r_[intervals[1:], period_seconds]
    velocity_drift = np.cumsum(rng.normal(0, 2, note_count))
    velocities = (
        rng.uniform(35, 100) * rng.lognormal(0, rng.uniform(0.04, 0.45), note_count)
        + velocity_drift
        - velocity_drift.mean()
    )
    notes = NoteArray(
        onsets, onsets + durations.clip(min=0.05), _sample_pitches(rng, note_count).astype(float), velocities
    )
    if rng.random() < 0.5:  # a chord before the clip
        chord_size, onset = int(rng.integers(2, 6)), rng.uniform(-1, -0.05)
        pitches = rng.integers(28, 64) + rng.choice([0, 7, 12, 16, 15, 19, 24, 28], chord_size, replace=False)
        offset, velocity = onset + rng.uniform(0.3, 2.5), velocities.mean() * rng.uniform(0.9, 1.3)
        notes = NoteArray.concatenate([NoteArray.from_rows([(onset, offset, p, velocity) for p in pitches]), notes])
    return apply_pedal(rng, notes) if rng.random() < 0.45 else notes


def _sample_pitches(rng: Generator, note_count: int) -> np.ndarray:
    """Sample `note_count` pitches as scale runs, arpeggios, trills, repeated notes and leaps in a random register."""
    centre_candidates = [rng.uniform(LOWEST_PITCH, HIGHEST_PITCH + 6), rng.normal(62, 12), rng.uniform(16, 34)]
    centre_pitch = rng.choice(centre_candidates, p=[0.6, 0.3, 0.1])
    all_pitches = np.arange(LOWEST_PITCH, HIGHEST_PITCH + 1)
    root_pitch_class = rng.integers(12)
    pitches = [int(np.clip(centre_pitch, LOWEST_PITCH, HIGHEST_PITCH))]
    while len(pitches) < note_count:
        figure_length = rng.integers(3, 10)
        chord_intervals = sample_item(rng, CHORD_INTERVALS)
        run_steps = np.full(figure_length, rng.choice([-1, 1]))
        degrees, steps = [
            (MAJOR_SCALE, run_steps),
            (range(12), run_steps),
            (MAJOR_SCALE, rng.integers(-2, 3, figure_length)),
            (range(12), rng.integers(-5, 6, figure_length)),
            (chord_intervals, run_steps),
            (chord_intervals, np.resize(rng.integers(-4, 5, 2), figure_length)),
            (chord_intervals, rng.integers(-4, 5, figure_length)),
            (range(12), np.resize([1, -1], figure_length) * rng.choice([0, 1, 2, 3, 7, 12])),
            (range(12), rng.choice([0, 0, -12, 12, -7, 7, -19, 19], figure_length)),
            (range(12), rng.integers(-24, 25, figure_length)),
        ][rng.integers(10)]
        scale_pitches = all_pitches[np.isin((all_pitches - root_pitch_class) % 12, degrees)]
        indices = abs(scale_pitches - (pitches[-1] + centre_pitch) / 2).argmin() + np.cumsum(steps)
        last_index = len(scale_pitches) - 1
        pitches += scale_pitches[last_index - abs(indices % (2 * last_index) - last_index)].tolist()  # reflected
    is_repeated = rng.random(len(pitches)) < rng.choice([0, 0.1, 0.3])
    return np.repeat(pitches, 1 + is_repeated)[:note_count]


def sample_passage(rng: Generator, sequence: NoteArray, duration: float) -> NoteArray:
    """Sample an excerpt of `sequence` with random transposition, tempo and velocity scale."""
    time_scale, velocity_scale = sample_log_uniform(rng, 0.5, 1.2), rng.uniform(0.7, 1.2)
    pitch, velocity = sequence.pitch + rng.integers(-12, 13), sequence.velocity * velocity_scale
    notes = NoteArray(sequence.onset * time_scale, sequence.offset * time_scale, pitch, velocity)
    notes = notes.crop(rng.choice(notes.onset) + rng.uniform(-0.2, 0.2), duration + 0.5)
    return notes[notes.onset > -LEAD_IN_SECONDS]


def _reduce_to_monophonic(rng: Generator, notes: NoteArray) -> NoteArray:
    """Drop the `notes` from time 0 onwards that start within MIN_INTERVAL_SECONDS of the previous kept onset."""
    kept_indices, last_onset = [], -np.inf
    for index in np.argsort(notes.onset + rng.uniform(0, 0.02, len(notes))):
        if notes.onset[index] < 0 or notes.onset[index] >= last_onset + MIN_INTERVAL_SECONDS:
            kept_indices.append(index)
            last_onset = max(last_onset, notes.onset[index])
    return notes[kept_indices]


def _find_next_onsets(notes: NoteArray) -> np.ndarray:
    """Return the next onset at each note's pitch, or inf. `notes` must be sorted by onset."""
    is_later_repeat = np.triu(notes.pitch[:, None] == notes.pitch, 1)
    return np.where(is_later_repeat, notes.onset, np.inf).min(axis=1, initial=np.inf)
