"""Offline alignment of a performance's notes with a score's."""

from dataclasses import dataclass

import numpy as np

from keras_notes.core.note_array import NoteArray
from keras_notes.following.beam_search import BeamSearch, ScoreOnsets

TOLERANCE_RANGE_SECONDS = (0.25, 0.8)  # bounds on a match's time tolerance, which grows with the gap between chords
MIN_COST_MARGIN, COST_MARGIN_PER_NOTE = 35, 0.15  # how far a prefix of the notes may exceed its maximum cost


@dataclass(frozen=True)
class AlignedSegment:
    """A part of the performance without jumps. Each array has one entry for each score note that it covers."""

    performed_indices: range  # into the performance's notes
    score_indices: np.ndarray  # into the score's notes
    expected_times: np.ndarray  # seconds
    match_indices: np.ndarray  # the index of the performed note with the same pitch, or -1


def align_performance(
    notes: NoteArray, onsets: ScoreOnsets, max_mean_cost: float = np.inf
) -> tuple[list[AlignedSegment], float]:
    """Align `notes` with `onsets`. Return the segments and the mean search cost per note.

    The search stops once it is unlikely to end below `max_mean_cost`, with no segments and an infinite cost.
    """
    search, pitches = BeamSearch(onsets), notes.rounded_pitch
    backpointers: list[np.ndarray] = []
    cost_margin = MIN_COST_MARGIN + COST_MARGIN_PER_NOTE * len(notes)
    for time, pitch in zip(notes.onset.tolist(), pitches.tolist(), strict=True):
        search.advance(time, pitch)
        if search.total_cost > min(max_mean_cost * len(notes), max_mean_cost * len(backpointers) + cost_margin):
            return [], np.inf
        columns = [search.hypotheses[name] for name in ("onset_index", "is_match", "is_jump", "parent")]
        backpointers.append(np.stack(columns, 1, dtype=np.int32))
    path, parent = np.zeros((len(backpointers), 3), int), 0
    for index in range(len(backpointers) - 1, -1, -1):
        *path[index], parent = backpointers[index][parent]
    path_onsets, is_match, is_jump = path.T
    score_notes = onsets.score.notes
    chord_ids, distinct_indices = onsets.onset_indices, find_distinct_notes(score_notes)
    bar_indices = onsets.score.structure.find_bar_indices(onsets.quarters + 1e-3)
    segment_starts = [0, *(np.flatnonzero(is_jump[1:]) + 1).tolist()]
    segments = []
    for span in map(range, segment_starts, [*segment_starts[1:], len(path_onsets)], strict=True):
        matched_indices = np.array([index for index in span if is_match[index]], int)
        if len(matched_indices):
            first_onset = path_onsets[matched_indices[0]]
            if not span.start and not is_jump[0]:  # includes wrong notes at the start, and the rest of the first bar
                first_onset = path_onsets[path_onsets >= 0][0]
                first_onset = 0 if bar_indices[first_onset] == bar_indices[0] else first_onset
            indices = distinct_indices[
                slice(*np.searchsorted(chord_ids[distinct_indices], [first_onset, path_onsets[span[-1]] + 1]))
            ]
            times = _map_score_times(
                notes.onset[matched_indices], path_onsets[matched_indices], onsets.seconds, chord_ids[indices]
            )
            match_indices = _match_by_pitch(notes.onset, pitches, span, score_notes.pitch[indices], times)
            segments.append(AlignedSegment(span, indices, times, match_indices))
    return segments, search.total_cost / max(len(path_onsets), 1)


def find_distinct_notes(notes: NoteArray) -> np.ndarray:
    """Return the indices of `notes` sorted by position and pitch, with duplicates of both removed."""
    return np.unique(np.rint(notes.quarter * 1e4).astype(int) * 128 + notes.rounded_pitch, return_index=True)[1]


def _map_score_times(times: np.ndarray, indices: np.ndarray, score_times: np.ndarray, query: np.ndarray) -> np.ndarray:
    """Interpolate the performance time of each onset index in `query`, from matched notes' `times` and `indices`."""
    unique_indices, starts, counts = np.unique(indices, return_index=True, return_counts=True)
    median_times = (times[starts + (counts - 1) // 2] + times[starts + counts // 2]) / 2
    knots, query_times = score_times[unique_indices], score_times[query]
    slope = np.ptp(median_times) / np.ptp(knots) if len(knots) > 1 else 1
    return np.interp(query_times, knots, median_times - slope * knots) + slope * query_times


def _match_by_pitch(
    onsets: np.ndarray, pitches: np.ndarray, span: range, score_pitches: np.ndarray, times: np.ndarray
) -> np.ndarray:
    """Return the performed index, or -1, for each score note expected at `times`. Nearest equal pitches match first."""
    chord_times = np.unique(times)
    gaps = np.diff(chord_times, prepend=-np.inf, append=np.inf)
    max_gaps = np.maximum(gaps[1:], gaps[:-1])[np.searchsorted(chord_times, times)]
    tolerances, candidate_pairs = (1.2 * max_gaps).clip(*TOLERANCE_RANGE_SECONDS), []
    for pitch in set(score_pitches.tolist()):
        score_indices = np.flatnonzero(score_pitches == pitch)
        performed_indices = span.start + np.flatnonzero(pitches[span.start : span.stop] == pitch)
        insertion_indices = np.searchsorted(onsets[performed_indices], times[score_indices])
        for score_index, insertion_index in zip(score_indices.tolist(), insertion_indices.tolist(), strict=True):
            candidates = performed_indices[max(insertion_index - 2, 0) : insertion_index + 2].tolist()
            candidate_pairs += [(abs(onsets[index] - times[score_index]), score_index, index) for index in candidates]
    match_indices, used_indices = np.full(len(score_pitches), -1), set()
    for distance, score_index, index in sorted(candidate_pairs):
        if distance <= tolerances[score_index] and match_indices[score_index] < 0 and index not in used_indices:
            match_indices[score_index] = index
            used_indices.add(index)
    return match_indices
