"""Chord symbols from notes and beats: an MLP scores each root and quality on each beat, and Viterbi decodes them."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from keras_notes.analysis.mlp import average_ranges, compute_logits, log_softmax
from keras_notes.analysis.search import decode_viterbi
from keras_notes.core.chords import NO_CHORD, QUALITIES, ChordSymbol, format_label
from keras_notes.core.key import Key
from keras_notes.core.note_array import NoteArray

EARLY_ONSET_BEATS = 0.15  # a note that starts at most this many beats before a beat belongs to that beat
MIN_NOTE_BEATS = 0.2
KEY_CONTEXT_BEATS = 24  # on each side
MIN_NO_CHORD_BEATS = 6  # a shorter silence continues the chord
CHANGE_COST, CHANGE_LOGIT_WEIGHT = 3.0, 2.0
SEVENTH_WEIGHT = 0.6  # of the log probability of a quality, given its triad
BLOCK_BEATS = 256
SCALAR_FEATURE_COUNT = 3

_TRIADS = [quality.intervals[:3] for quality in QUALITIES.values()]
HAS_SAME_TRIAD = np.array([[first == second for first in _TRIADS] for second in _TRIADS])
_ROTATIONS = (np.arange(12)[:, None] + np.arange(12)) % 12  # by root and interval


def estimate_chords(
    notes: NoteArray, beat_times: np.ndarray, downbeat_times: np.ndarray, keys: Key | Sequence[Key]
) -> list[ChordSymbol]:
    """Return contiguous chords that change on beats, from the beat of the first note to the end of the last note.

    `notes` must exclude drums. `keys` only spells the roots: it is one key, or a key for each of `downbeat_times`.
    """
    if not notes:
        return []
    beat_edges = compute_beat_edges(notes, beat_times)
    features, is_silent = extract_beat_features(notes, beat_edges, downbeat_times)
    states = _decode_states(features)
    for start, end in _find_runs(is_silent):
        if is_silent[start] and end - start >= MIN_NO_CHORD_BEATS:
            states[start:end] = -1
    keys = [keys] if isinstance(keys, Key) else keys
    key_indices = (np.searchsorted(downbeat_times, (beat_edges[:-1] + beat_edges[1:]) / 2) - 1).clip(0, len(keys) - 1)
    edge_times, qualities, chords = beat_edges.clip(0, notes.offset.max()).round(4).tolist(), list(QUALITIES), []
    for start, end in _find_runs(states):
        root, quality_index = divmod(int(states[start]), len(qualities))
        label = NO_CHORD if root < 0 else format_label(root, qualities[quality_index], keys[key_indices[start]])
        chords.append(ChordSymbol(edge_times[start], edge_times[end], label))
    return chords


def compute_beat_edges(notes: NoteArray, beat_times: np.ndarray) -> np.ndarray:
    """Return the boundary times of the beats that `notes` span. `beat_times` is extrapolated at its median period."""
    first_onset, last_offset = notes.onset.min(), notes.offset.max()
    extended_times = np.unique(beat_times) if len(beat_times) else np.array([first_onset])
    period = np.median(np.diff(extended_times)) if len(extended_times) > 1 else 0.5
    leading_times = np.arange(extended_times[0] - period, first_onset - 2 * period, -period)[::-1]
    extended_times = np.r_[
        leading_times, extended_times, np.arange(extended_times[-1] + period, last_offset + 2 * period, period)
    ]
    first_onset_beat, last_onset_beat = (
        np.interp([first_onset, notes.onset.max()], extended_times, np.arange(len(extended_times))) + EARLY_ONSET_BEATS
    )
    return extended_times[
        int(first_onset_beat) : max(int(np.searchsorted(extended_times, last_offset)), int(last_onset_beat) + 1) + 1
    ]


def extract_beat_features(
    notes: NoteArray, edges: np.ndarray, downbeat_times: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the features of `notes` in each beat between `edges`, and a mask of the silent beats.

    A row has chroma vectors, then `SCALAR_FEATURE_COUNT` scalars. `downbeat_times` gives the bar boundaries.
    """
    beat_count = len(edges) - 1
    beat_indices = np.arange(beat_count)
    chroma = _compute_chroma(notes, edges)
    is_downbeat = np.isin(beat_indices, np.interp(downbeat_times, edges, np.arange(len(edges)), -1, -1).round())
    bar_edges = np.unique(np.r_[0, beat_indices[is_downbeat], beat_count])
    bar_indices = np.searchsorted(bar_edges, beat_indices, "right")
    bar_starts, bar_ends = bar_edges[bar_indices - 1], bar_edges[bar_indices]
    is_mid_bar = 2 * beat_indices == bar_starts + bar_ends
    context_ranges = [
        (beat_indices - 1, beat_indices),
        (beat_indices + 1, beat_indices + 2),
        (beat_indices - 3, beat_indices),
        (beat_indices + 1, beat_indices + 4),
    ]
    context_ranges += [
        (np.maximum(bar_starts, beat_indices - 7), beat_indices),
        (beat_indices + 1, np.minimum(bar_ends, beat_indices + 8)),
    ]
    context_chromas = [average_ranges(chroma[:, :24], *bounds) for bounds in context_ranges]
    key_chroma = average_ranges(chroma[:, :12], beat_indices - KEY_CONTEXT_BEATS, beat_indices + KEY_CONTEXT_BEATS)
    key_chroma /= key_chroma.max(axis=1, keepdims=True) + 1e-6
    scalars = np.c_[is_downbeat, is_mid_bar, np.log2(2 * np.diff(edges)).clip(-2, 2)]
    return np.concatenate([chroma, *context_chromas, key_chroma, scalars], axis=1, dtype=np.float32), ~chroma.any(
        axis=1
    )


def rotate_to_roots(features: np.ndarray) -> np.ndarray:
    """Return 12 rows for each row of `features`, with the chroma vectors relative to each root."""
    chroma_size = features.shape[1] - SCALAR_FEATURE_COUNT
    chroma_columns = (np.arange(0, chroma_size, 12)[:, None] + _ROTATIONS[:, None]).reshape(12, -1)
    columns = np.c_[chroma_columns, np.tile(np.arange(chroma_size, features.shape[1]), (12, 1))]
    return features.take(columns, axis=1).reshape(-1, features.shape[1])


def split_logits(logits: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Split the MLP's `logits` into log probabilities, (beat, root * quality), and each beat's chord change logit."""
    logits = logits.reshape(-1, 12, len(QUALITIES) + 1)
    return log_softmax(logits[:, :, :-1].reshape(len(logits), -1)), logits[:, :, -1].mean(axis=1)


def _compute_chroma(notes: NoteArray, edges: np.ndarray) -> np.ndarray:
    """Return four chroma vectors per beat between `edges`: all `notes`, the lowest note, the low register, onsets."""
    beat_count, pitches = len(edges) - 1, notes.rounded_pitch
    onsets, offsets = (np.interp(times, edges, np.arange(len(edges))) for times in (notes.onset, notes.offset))
    onset_beats = np.minimum(onsets + EARLY_ONSET_BEATS, beat_count - 1).astype(int)
    onsets = np.maximum(onsets, onset_beats)
    offsets = np.where(offsets % 1 < EARLY_ONSET_BEATS, np.floor(offsets), offsets)
    offsets = np.maximum(offsets, np.minimum(onsets + MIN_NOTE_BEATS, onset_beats + 1))
    total_chroma, low_register_chroma, onset_counts, lowest_note_chroma = np.zeros((4, beat_count, 12), np.float32)
    np.add.at(onset_counts, (onset_beats, pitches % 12), 1)
    lower_note_coverage = np.zeros(beat_count)
    for pitch in np.unique(pitches).tolist():
        pitch_mask, coverage_deltas = pitches == pitch, np.zeros(beat_count + 2)
        for positions, sign in ((onsets[pitch_mask], 1), (offsets[pitch_mask], -1)):
            np.add.at(coverage_deltas, positions.astype(int), sign * (1 - positions % 1))
            np.add.at(coverage_deltas, positions.astype(int) + 1, sign * (positions % 1))
        coverage = np.sqrt(coverage_deltas.cumsum()[:beat_count].round(6).clip(0, 1))
        total_chroma[:, pitch % 12] += coverage
        low_register_chroma[:, pitch % 12] += coverage * np.interp(pitch, [43, 72], [1, 0])
        lowest_note_chroma[:, pitch % 12] += (
            coverage * (1 - lower_note_coverage) * np.interp(pitch, [48, 72], [1.5, 0.5])
        )
        lower_note_coverage = np.maximum(lower_note_coverage, coverage)
    return np.c_[np.sqrt(total_chroma), lowest_note_chroma, low_register_chroma, np.sqrt(onset_counts / 2)]


def _decode_states(features: np.ndarray) -> np.ndarray:
    """Decode one state, `root * len(QUALITIES) + quality_index`, for each beat (row) of `features`."""
    emissions, change_costs = np.empty((len(features), 12 * len(QUALITIES)), np.float32), np.empty(len(features))
    for start in range(0, len(features), BLOCK_BEATS):
        rows = slice(start, start + BLOCK_BEATS)
        log_probs, change_logits = split_logits(compute_logits("chords", rotate_to_roots(features[rows])))
        triad_log_probs = np.log(np.exp(log_probs).reshape(-1, len(QUALITIES)) @ HAS_SAME_TRIAD + 1e-30)
        emissions[rows] = SEVENTH_WEIGHT * log_probs + (1 - SEVENTH_WEIGHT) * triad_log_probs.reshape(log_probs.shape)
        change_costs[rows] = (CHANGE_COST - CHANGE_LOGIT_WEIGHT * change_logits).clip(0.1)
    is_change = 1 - np.eye(emissions.shape[1])
    return decode_viterbi(emissions, (-cost * is_change for cost in change_costs[1:]))


def _find_runs(values: np.ndarray) -> list[tuple[int, int]]:
    """Return the start and end index of each run of equal `values`."""
    return list(pairwise([0, *(np.flatnonzero(values[1:] != values[:-1]) + 1).tolist(), len(values)]))
