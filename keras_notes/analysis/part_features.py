"""Input features of the MLPs that assign notes to parts. Notes are sorted by onset; a `line` is monophonic."""

import numpy as np

from keras_notes.analysis.mlp import average_ranges
from keras_notes.core.contour import Contour, hz_to_midi
from keras_notes.core.note_array import NoteArray

CHORD_SECONDS = 0.05  # the onset tolerance of simultaneous notes
SAME_NOTE_SECONDS = 0.1  # the onset tolerance of two detections of one note
CONTEXT_SECONDS = 3.0  # on each side
WINDOW_SECONDS = 10.0
# Semitone intervals at which the default model duplicates a melody or bass note: unison, glides and partials.
DUPLICATE_INTERVALS = np.array([0, -1, 1, -2, 2, 12, 19, 24])


def find_pairs(times: np.ndarray, starts: np.ndarray, ends: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return indices into `times` and into `starts`, for each pair with `starts[j] <= times[i] < ends[j]`."""
    sort_order = np.argsort(times, kind="stable")
    start_indices, end_indices = np.searchsorted(times[sort_order], [starts, ends])
    pair_counts = (end_indices - start_indices).clip(0)
    range_indices = np.repeat(np.arange(len(starts)), pair_counts)
    return sort_order[
        np.arange(pair_counts.sum()) + (start_indices - pair_counts.cumsum() + pair_counts)[range_indices]
    ], range_indices


def find_onset_pairs(notes: NoteArray, others: NoteArray, tolerance_seconds: float) -> tuple[np.ndarray, np.ndarray]:
    return find_pairs(notes.onset, others.onset - tolerance_seconds, others.onset + tolerance_seconds)


def find_same_notes(notes: NoteArray, others: NoteArray) -> np.ndarray:
    """Return for each of `notes` the index of the nearest-onset note of equal pitch in `others`.

    The index is -1 if there is none within `SAME_NOTE_SECONDS`.
    """
    indices, other_indices = find_onset_pairs(notes, others, SAME_NOTE_SECONDS)
    pair_order = np.argsort(abs(notes.onset[indices] - others.onset[other_indices]), kind="stable")
    pair_order = pair_order[(notes.pitch[indices] == others.pitch[other_indices])[pair_order]]
    matched_indices, first_indices = np.unique(indices[pair_order], return_index=True)
    match_indices = np.full(len(notes), -1)
    match_indices[matched_indices] = other_indices[pair_order[first_indices]]
    return match_indices


def find_concurrent_notes(notes: NoteArray, line: NoteArray) -> np.ndarray:
    """Return for each of `notes` the index of the note of `line` active within `SAME_NOTE_SECONDS` of onset, or -1."""
    indices = np.searchsorted(line.onset, notes.onset + np.minimum(notes.offset - notes.onset, SAME_NOTE_SECONDS)) - 1
    return np.where(take_or_fill(line.offset, indices, -np.inf) > notes.onset, indices, -1)


def take_or_fill(values: np.ndarray, indices: np.ndarray, fill_value: float = 0) -> np.ndarray:
    """Return `values[indices]`, with `fill_value` for the index -1."""
    return np.append(values, fill_value)[indices]


def extract_bass_features(candidates: NoteArray, notes: NoteArray) -> np.ndarray:
    """Return a feature row for each of `candidates`, from the default model's `notes` and the nearby candidates."""
    probabilities, columns = candidates.confidence, []
    for tolerance_seconds in (CHORD_SECONDS, 0.13, 0.6, CONTEXT_SECONDS):
        indices, other_indices = find_onset_pairs(candidates, candidates, tolerance_seconds)
        intervals = candidates.pitch[other_indices] - candidates.pitch[indices]
        weights = probabilities[other_indices] ** 2 * (indices != other_indices)
        interval_bins = np.searchsorted([-12, -11, -5, 0, 1, 6, 12, 13], intervals, "right")
        columns.append(np.log1p(np.bincount(9 * indices + interval_bins, weights, 9 * len(candidates))).reshape(-1, 9))
    logits = np.log((probabilities + 1e-3) / (1.001 - probabilities))
    return np.column_stack([logits / 2, _extract_note_features(candidates, notes), *columns])


def extract_melody_features(melody: NoteArray, contour: Contour, notes: NoteArray, bass: NoteArray) -> np.ndarray:
    """Return a feature row for each note of `melody`, from `contour`, the default model's `notes`, and `bass`."""
    log_intervals = np.log1p(abs(np.diff(melody.pitch, prepend=melody.pitch[:1], append=melody.pitch[-1:]))) / 2
    gaps = np.sqrt((np.r_[melody.onset, np.inf] - np.r_[-np.inf, melody.offset]).clip(0, 1))
    voicing = average_ranges(contour.confidence, *np.searchsorted(contour.time, [melody.onset, melody.offset]))
    columns = [_extract_note_features(melody, notes), _extract_relative_features(melody, bass), 4 * (voicing - 0.8)]
    columns += [measure_pitch_motion(melody, contour) * 5, log_intervals[:-1], log_intervals[1:], gaps[:-1], gaps[1:]]
    return _append_context_means(np.column_stack(columns), melody)


def extract_accompaniment_features(notes: NoteArray, melody: NoteArray, bass: NoteArray) -> np.ndarray:
    columns = (
        _extract_note_features(notes, notes),
        _extract_relative_features(notes, melody),
        _extract_relative_features(notes, bass),
    )
    return _append_context_means(np.column_stack(columns), notes)


def extract_window_features(parts: list[NoteArray], notes: NoteArray, end_time: float) -> np.ndarray:
    """Return the mean features of `parts` in each nonempty window of about `WINDOW_SECONDS` up to `end_time`.

    The `confidence` of `parts` must be the MLPs' output. `notes` are the default model's.
    """
    window_edges, columns = np.linspace(0, end_time, max(round(end_time / WINDOW_SECONDS), 1) + 1), []
    index_ranges = [np.searchsorted(part.onset, [window_edges[:-1], window_edges[1:]]) for part in parts]
    total_counts = np.sum([ends - starts for starts, ends in index_ranges], axis=0)
    for part, (starts, ends) in zip(parts, index_ranges, strict=True):
        mean_features = average_ranges(
            np.column_stack([_extract_note_features(part, notes), part.confidence > 0.8]), starts, ends
        )
        columns += [
            mean_features,
            2 * (ends - starts) / total_counts.clip(1),
            np.log1p((ends - starts) / window_edges[1]),
        ]
    return np.column_stack(columns)[total_counts > 0]


def measure_pitch_motion(melody: NoteArray, contour: Contour) -> np.ndarray:
    """Return the mean absolute deviation of `contour` in each note of `melody`, in semitones, excluding the attack."""
    frame_indices, note_indices = find_pairs(contour.time, melody.onset + 0.04, melody.offset - 0.02)
    pitch_errors = hz_to_midi(contour.frequency[frame_indices]) - melody.pitch[note_indices]
    pitch_errors, note_indices = pitch_errors[abs(pitch_errors) < 1.5], note_indices[abs(pitch_errors) < 1.5]
    frame_counts = np.bincount(note_indices, minlength=len(melody)).clip(1)
    mean_errors = np.bincount(note_indices, pitch_errors, len(melody)) / frame_counts
    return np.bincount(note_indices, abs(pitch_errors - mean_errors[note_indices]), len(melody)) / frame_counts


def _extract_note_features(notes: NoteArray, others: NoteArray) -> np.ndarray:
    """Return a feature row for each of `notes`: pitch, confidence and duration, and those of its match in `others`.

    The row also counts, by pitch interval, the `others` that start or are active at the note's onset.
    """
    match_indices = find_same_notes(notes, others)
    durations = notes.offset - notes.onset, take_or_fill(others.offset - others.onset, match_indices)
    columns = [(notes.pitch - 55) / 12, 2 * notes.confidence - 1, take_or_fill(others.confidence, match_indices)]
    columns += [np.log(seconds.clip(0.05, 3) / 0.3) / 2 for seconds in durations]
    for indices, other_indices in (
        find_onset_pairs(notes, others, CHORD_SECONDS),
        find_pairs(notes.onset + CHORD_SECONDS, others.onset, others.offset),
    ):
        interval_bins = np.searchsorted([-9, -2, 3, 10], others.pitch[other_indices] - notes.pitch[indices], "right")
        columns.append(np.log1p(np.bincount(5 * indices + interval_bins, minlength=5 * len(notes))).reshape(-1, 5))
    return np.column_stack(columns)


def _extract_relative_features(notes: NoteArray, line: NoteArray) -> np.ndarray:
    """Return interval and timing features of `notes` relative to the concurrent note of `line`; zeros if none."""
    line_indices = find_concurrent_notes(notes, line)
    intervals = notes.pitch - take_or_fill(line.pitch, line_indices)
    time_differences = (
        abs(getattr(notes, name) - take_or_fill(getattr(line, name), line_indices)) for name in ("onset", "offset")
    )
    columns = [
        intervals[:, None] == DUPLICATE_INTERVALS,
        np.tanh(intervals / 12),
        take_or_fill(line.confidence, line_indices),
    ]
    return (
        np.column_stack([*columns, *(np.exp(-seconds / 0.1) for seconds in time_differences)])
        * (line_indices >= 0)[:, None]
    )


def _append_context_means(features: np.ndarray, notes: NoteArray) -> np.ndarray:
    index_ranges = np.searchsorted(notes.onset, [notes.onset - CONTEXT_SECONDS, notes.onset + CONTEXT_SECONDS])
    return np.concatenate([features, average_ranges(features, *index_ranges)], axis=1, dtype=np.float32)
