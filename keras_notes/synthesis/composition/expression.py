"""Simulate a human performance of a score: rubato, timing jitter, pauses, accents, articulation and pedal."""

import numpy as np
from numpy.random import Generator

from keras_notes.core.note_array import NoteArray
from keras_notes.synthesis.signals import sample_log_uniform

GRACE_SECONDS = 0.07
MIN_DURATION_SECONDS = 0.035


def perform_score(
    rng: Generator,
    notes: NoteArray,
    bar_lines: np.ndarray,
    quarter_seconds: float,
    pedal_probability: float = 0.7,
    max_rubato: float = 1,
) -> NoteArray:
    """Return `notes` with performed times, from about 0 s, and velocities. `max_rubato` scales the tempo variation."""
    rubato = max_rubato * rng.choice([0.15, 0.5, 1, 1.6], p=[0.12, 0.33, 0.38, 0.17]) * rng.uniform(0.7, 1.3)
    positions, chord_ids = np.unique(notes.quarter, return_inverse=True)
    positions = np.r_[positions, (notes.quarter + notes.value).max() + 0.25]
    times = np.r_[0, np.cumsum(_sample_intervals(rng, positions, bar_lines, quarter_seconds, rubato))]
    pitch, staff = notes.pitch, notes.staff
    top_pitches = np.zeros(len(positions))
    np.maximum.at(top_pitches, chord_ids, pitch)
    is_top_note = pitch == top_pitches[chord_ids]

    onset = times[chord_ids] + rng.normal(0, rng.uniform(0.002, 0.012) * (0.5 + 0.6 * rubato), len(notes))
    onset -= is_top_note * rng.uniform(0, 0.022) * min(rubato, 1)  # the top note of a chord is early
    # Hand asynchrony.
    staff_shift_seconds = rng.normal(0, rng.uniform(0, 0.014) * rubato, (len(positions), staff.max() + 1))
    arpeggio_rates = (rng.random(len(positions)) < 0.015 * rubato**2) * rng.uniform(0.002, 0.008, len(positions))
    onset += staff_shift_seconds[chord_ids, staff] - arpeggio_rates[chord_ids] * (top_pitches[chord_ids] - pitch)
    onset -= (notes.value == 0) * GRACE_SECONDS * rng.uniform(0.6, 2, len(notes))

    notated_seconds = np.interp(notes.quarter + notes.value, positions, times) - times[chord_ids]
    offset = onset + np.maximum(_sample_durations(rng, notes, times[chord_ids], notated_seconds), MIN_DURATION_SECONDS)
    if rng.random() >= 1 - pedal_probability:
        offset = _apply_pedal(rng, offset, np.interp(bar_lines, positions, times), times)
    velocity = _sample_velocities(rng, notes, bar_lines, times[chord_ids], is_top_note)
    order = np.lexsort((onset, pitch))  # a note ends at the next onset on its key
    is_repeat = pitch[order[:-1]] == pitch[order[1:]]
    previous_indices, next_indices = order[:-1][is_repeat], order[1:][is_repeat]
    offset[previous_indices] = np.minimum(offset[previous_indices], onset[next_indices])
    return notes.replace(onset=onset, offset=offset, velocity=velocity)


def _sample_intervals(
    rng: Generator, positions: np.ndarray, bar_lines: np.ndarray, quarter_seconds: float, rubato: float
) -> np.ndarray:
    """Sample the time in seconds between consecutive score `positions`, which are in quarter notes."""
    nominal_intervals = np.diff(positions) * quarter_seconds
    times, interval_count = np.cumsum(nominal_intervals), len(nominal_intervals)
    log_stretch = _sample_drift(rng, times, 12) * rng.uniform(0.3, 1) * 0.12
    log_stretch += _sample_drift(rng, times, 2.5) * rng.uniform(0.3, 1) * 0.1
    log_stretch += _sample_drift(rng, times, 0.7) * rng.uniform(0, 0.07)
    is_at_bar_line = np.isin(positions[1:].round(4), bar_lines.round(4))
    log_stretch += rng.uniform(0, 0.08) * is_at_bar_line + rng.uniform(0, 0.05) * np.r_[False, is_at_bar_line[:-1]]
    for end_time in times[is_at_bar_line & (rng.random(interval_count) < 0.16)]:  # ritardando at the end of a phrase
        depth, ramp = rng.exponential(0.2), np.exp((times - end_time).clip(max=0) / rng.uniform(0.3, 1.5))
        log_stretch += depth * ramp * (times <= end_time)
    # Stretch or compress each interval according to its length relative to the median.
    log_stretch += rng.normal(0, 0.035) * np.log(nominal_intervals / np.median(nominal_intervals)).clip(-2, 2)
    log_stretch += rng.normal(0, rng.uniform(0.015, 0.06), interval_count)
    intervals = nominal_intervals * np.exp(rubato * log_stretch)
    has_pause = rng.random(interval_count) < 0.004 * rubato * (1 + 12 * (nominal_intervals > 0.7))
    return np.maximum(
        intervals + has_pause * rng.exponential(0.5, interval_count) + rng.normal(0, 0.004, interval_count), 0.02
    )


def _sample_drift(rng: Generator, times: np.ndarray, period: float) -> np.ndarray:
    """Evaluate at `times` a random piecewise linear curve with a knot every `period` seconds."""
    knots = np.arange(-rng.random(), times.max() / period + 1) * period
    return np.interp(times, knots, rng.normal(0, 1, len(knots)))


def _sample_durations(rng: Generator, notes: NoteArray, times: np.ndarray, notated_seconds: np.ndarray) -> np.ndarray:
    """Sample durations in seconds for `notes` from `notated_seconds`, switching between legato and staccato."""
    durations, staccato_bias = np.zeros(len(notes)), rng.normal(-0.5, 0.9)
    for staff in np.unique(notes.staff):
        staff_mask = notes.staff == staff
        staff_notated_seconds = notated_seconds[staff_mask]
        is_staccato = (_sample_drift(rng, times[staff_mask], 2.5) + staccato_bias > 0.3) & (
            staff_notated_seconds < rng.uniform(0.3, 0.8)
        )
        legato_durations = staff_notated_seconds * rng.uniform(0.8, 1) + rng.uniform(-0.03, 0.04)
        staccato_durations = np.minimum(staff_notated_seconds * rng.uniform(0.3, 0.7), rng.uniform(0.06, 0.22))
        durations[staff_mask] = np.where(is_staccato, staccato_durations, legato_durations)
    length_scales = np.where(rng.random(len(notes)) < rng.uniform(0, 0.15), rng.uniform(0.4, 1, len(notes)), 1)
    return durations * length_scales * rng.lognormal(0, rng.uniform(0.03, 0.18), len(notes)) + 0.06 * (notes.value == 0)


def _apply_pedal(rng: Generator, offset: np.ndarray, bar_times: np.ndarray, times: np.ndarray) -> np.ndarray:
    """Extend each `offset` under a random sustain pedal to the next pedal change, by at most 4 s."""
    subdivisions = rng.choice([1, 2, 3, 4])
    change_times = np.interp(
        np.arange(len(bar_times) * subdivisions) / subdivisions, np.arange(len(bar_times)), bar_times
    )
    change_times = np.r_[
        change_times[rng.random(len(change_times)) < 0.85], times[rng.random(len(times)) < rng.uniform(0, 0.3)]
    ]
    change_times = np.unique(times[np.searchsorted(times, change_times - 0.01).clip(max=len(times) - 1)])
    delays = rng.normal(0.03, 0.02, len(change_times)).clip(0, 0.02 + 0.06 * rng.random())
    release_times = np.maximum.accumulate(np.r_[-np.inf, change_times + delays, np.inf])
    release_indices = np.searchsorted(release_times, offset)
    is_pedal_down = _sample_drift(rng, offset.clip(0), 3) + rng.normal(0.7, 0.9) > 0
    is_sustained = is_pedal_down & (offset > release_times[release_indices - 1] + 0.1)
    return np.where(is_sustained, np.minimum(release_times[release_indices], offset + 4), offset)


def _sample_velocities(
    rng: Generator, notes: NoteArray, bar_lines: np.ndarray, times: np.ndarray, is_top: np.ndarray
) -> np.ndarray:
    velocity = rng.uniform(45, 80) + rng.uniform(2, 12) * _sample_drift(rng, times, 5)
    velocity += 3 * _sample_drift(rng, times, 0.8)
    velocity += rng.uniform(0, 14) * is_top + rng.uniform(0, 0.3) * (notes.pitch - 62)
    velocity += rng.uniform(-1, 5) * np.isin(notes.quarter.round(4), bar_lines.round(4))
    velocity += rng.uniform(0, 3) * np.log2((notes.value + 0.1) / (np.median(notes.value) + 0.1))
    return (velocity + rng.normal(0, rng.uniform(2, 7), len(notes))).clip(12, 120).round()


def limit_tempo(rng: Generator, notes: NoteArray, quarter_seconds: float) -> float:
    """Raise `quarter_seconds` until the 15th percentile inter-onset interval of `notes` lasts 65 to 120 ms or more."""
    interval_quarters = np.diff(np.unique(notes.quarter))
    short_interval_quarters = np.quantile(interval_quarters, 0.15) if len(interval_quarters) else 1
    return max(quarter_seconds, sample_log_uniform(rng, 0.065, 0.12) / short_interval_quarters)
