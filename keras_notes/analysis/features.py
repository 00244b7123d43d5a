"""The notation model's output classes and input features. Features are key-invariant and nearly tempo-invariant."""

from typing import NamedTuple

import numpy as np

from keras_notes.core.metre import BEAT_STEPS, METRE_CLASSES, Metre
from keras_notes.core.note_array import NoteArray

BEAT_PERIODS = np.geomspace(0.2, 3.2, 25)  # seconds per beat
MAX_STEP = 4 * BEAT_STEPS
NOTE_VALUES = np.array([0, 2, 3, 4, 6, 8, 9, 12, 16, 18, 20, 24, 28, 30, 32, 36, 40, 48, 60, 64, 72, 96, 120, 144, 192])
MAX_FIFTHS = 14  # maximum distance from the tonal centre on the line of fifths

OUTPUT_SIZES = {
    "reading": len(METRE_CLASSES) * len(BEAT_PERIODS),  # joint class of metre and beat period
    "step": MAX_STEP + 1,  # grid steps since the previous onset
    "position": 4 * BEAT_STEPS,  # grid steps since the bar line
    "value": len(NOTE_VALUES),  # class 0 is a grace note
    "staff": 2,
    "voice": 2,
    "key": 12,  # sharp count minus the tonal centre, modulo 12
    "spelling": 2 * MAX_FIFTHS + 1,
}
FEATURE_COUNT, CONTEXT_FEATURE_COUNT = 222, 48
CHORD_GAP_SECONDS = 0.035  # onsets within this gap are one chord in the features; the model may separate them
LOCAL_WINDOW_NOTES = 9  # length of the moving average
HARMONY_WINDOW_SECONDS = (0.5, 1.0, 2.0)
MIN_PEDALLED_ONSET_COUNT = 3
NEIGHBOUR_NOTES = 12  # on each side of a note, in `extract_context_features`


class ChordGroups(NamedTuple):
    starts: np.ndarray  # the index of each chord's first note
    sizes: np.ndarray  # each chord's note count
    times: np.ndarray  # each chord's mean onset
    ids: np.ndarray  # each note's chord index


def group_chords(onsets: np.ndarray) -> ChordGroups:
    """Group the sorted `onsets`, with a new chord after each gap of over `CHORD_GAP_SECONDS`."""
    is_start = np.diff(onsets, prepend=-np.inf) > CHORD_GAP_SECONDS
    starts = np.flatnonzero(is_start)
    sizes = np.diff(starts, append=len(onsets))
    return ChordGroups(starts, sizes, np.add.reduceat(onsets, starts) / sizes, np.cumsum(is_start) - 1)


def is_single_melody(notes: NoteArray) -> bool:
    """Return whether `notes` are at least 90% monophonic and span under 26 semitones, excluding outliers."""
    min_pitch, max_pitch = np.sort(notes.pitch)[[len(notes) // 25, -1 - len(notes) // 25]]
    return bool(np.mean(np.diff(notes.onset, prepend=-1) < CHORD_GAP_SECONDS) < 0.1 and max_pitch - min_pitch < 26)


def get_releases(notes: NoteArray) -> np.ndarray:
    """Return the key release times of `notes`, or their offsets if those are unknown."""
    return notes.offset if notes.release is None else notes.release


def detect_pedalled_notes(offsets: np.ndarray, onset_ids: np.ndarray) -> np.ndarray:
    """Return a mask of the `offsets` that `MIN_PEDALLED_ONSET_COUNT` distinct `onset_ids` share, as under the pedal."""
    order, offset_ids = np.argsort(offsets, kind="stable"), np.empty(len(offsets), int)
    offset_ids[order] = np.cumsum(np.diff(offsets[order], prepend=-np.inf) > 0.01)
    return np.bincount(np.unique((offset_ids << 32) + onset_ids) >> 32)[offset_ids] >= MIN_PEDALLED_ONSET_COUNT


def infer_releases(notes: NoteArray) -> NoteArray:
    """Return `notes` with the column `release`. If it is missing, pedalled keys end at the next onset in an octave."""
    if notes.release is not None:
        return notes
    chord_ids = group_chords(notes.onset).ids
    indices = (np.arange(len(notes))[:, None] + np.arange(1, NEIGHBOUR_NOTES + 1)).clip(max=len(notes) - 1)
    is_successor = (chord_ids[indices] > chord_ids[:, None]) & (abs(notes.pitch[indices] - notes.pitch[:, None]) < 12)
    is_successor &= detect_pedalled_notes(notes.offset, chord_ids)[:, None]
    return notes.replace(
        release=np.where(is_successor, notes.onset[indices], np.inf).min(axis=1).clip(max=notes.offset)
    )


def estimate_tonal_centre(notes: NoteArray) -> int:
    """Return the circular mean pitch of `notes` on the circle of fifths, 0 to 11; about 2 (D) in C major."""
    phasor = np.exp(2j * np.pi / 12 * 7 * notes.pitch.round()) @ np.sqrt((notes.offset - notes.onset).clip(0.05, 2))
    return round(np.angle(phasor) * 12 / (2 * np.pi)) % 12


def extract_features(notes: NoteArray, tonal_centre: int, is_first_passage: bool) -> tuple[np.ndarray, np.ndarray]:
    """Return `FEATURE_COUNT` features for each of `notes`, and the `log_seconds` for `add_metre_features`.

    Pitch classes are relative to `tonal_centre`. `is_first_passage` enables the features that mark the start.
    """
    onset, pitch, note_count = notes.onset, notes.pitch.round(), len(notes.onset)
    onset_gaps = np.diff(onset, prepend=onset[0] - 2)
    chord_starts, chord_sizes, chord_times, chord_ids = group_chords(onset)
    release = get_releases(notes)
    log_duration = np.log2((release - onset).clip(0.03))
    log_gaps = np.log2(np.r_[2, np.diff(chord_times), 2 ** log_duration[-1]])
    log_previous_gap, log_next_gap = log_gaps[:-1][chord_ids], log_gaps[1:][chord_ids]
    log_mean_gap = compute_moving_average(log_gaps[1:])[chord_ids]
    highest_pitch, lowest_pitch = np.maximum.reduceat(pitch, chord_starts), np.minimum.reduceat(pitch, chord_starts)
    previous_repeat, next_repeat = _measure_repeat_distances(pitch, chord_ids)
    scalars = [
        onset_gaps > CHORD_GAP_SECONDS,
        pitch == highest_pitch[chord_ids],
        pitch == lowest_pitch[chord_ids],
        np.log2(chord_sizes)[chord_ids],
        (highest_pitch[chord_ids] - pitch) / 12,
        (pitch - lowest_pitch[chord_ids]) / 12,
        (pitch - compute_moving_average(pitch)) / 12,
        (lowest_pitch - compute_moving_average(lowest_pitch))[chord_ids] / 8,
        (highest_pitch - compute_moving_average(highest_pitch))[chord_ids] / 8,
        np.diff(lowest_pitch, prepend=lowest_pitch[0])[chord_ids] / 8,
        np.diff(highest_pitch, prepend=highest_pitch[0])[chord_ids] / 8,
        (notes.velocity - compute_moving_average(notes.velocity)) / 10,
        (notes.velocity - notes.velocity.mean()) / 20,
        is_first_passage * np.exp(-np.arange(note_count) / 12),
        is_first_passage * (chord_ids == 0),
        *(_compute_chroma_novelty(notes, chord_times, seconds)[chord_ids] for seconds in HARMONY_WINDOW_SECONDS),
    ]
    columns = [
        np.zeros((note_count, len(METRE_CLASSES) + 22 + 12), np.float32),  # filled by `add_metre_features`
        np.stack(scalars, axis=1).clip(-3, 3),
        _encode_bins(np.log2(onset_gaps + 0.008), -7, -1.5, 11),
        _encode_bins(log_previous_gap, -4.7, 1.6, 16),
        _encode_bins(log_next_gap, -4.7, 1.6, 16),
        _encode_bins(log_next_gap - log_previous_gap, -2, 2, 15),
        _encode_bins(log_next_gap - log_mean_gap, -2, 2, 13),
        _encode_bins(log_duration, -4.5, 2, 10),
        _encode_bins(log_duration - log_next_gap, -2, 3, 12),
        _encode_bins(pitch, 30, 96, 10),
        _encode_bins(np.cbrt(np.diff(pitch, prepend=pitch[0])), -3, 3, 13),
        _encode_bins(np.sqrt(previous_repeat), 1, 4, 12),
        _encode_bins(np.sqrt(next_repeat), 1, 4, 12),
        _encode_bins(
            np.sqrt((np.searchsorted(chord_times, release - CHORD_GAP_SECONDS) - chord_ids).clip(0)), 1, 4, 10
        ),
        (7 * pitch[:, None] - tonal_centre) % 12 == np.arange(12),
    ]
    return np.concatenate(columns, axis=1, dtype=np.float32), np.stack([log_previous_gap, log_duration])


def extract_context_features(notes: NoteArray) -> np.ndarray:
    """Return `CONTEXT_FEATURE_COUNT` features for each of `notes`, on the pedal and on the neighbouring notes."""
    onset, pitch, release = notes.onset, notes.pitch, get_releases(notes)
    is_sustained = notes.offset > release + 0.02
    damper_times = np.sort(notes.offset[is_sustained])
    indices = np.arange(len(notes))[:, None] + np.r_[-NEIGHBOUR_NOTES:0, 1 : NEIGHBOUR_NOTES + 1]
    is_valid, indices = (indices >= 0) & (indices < len(notes)), indices.clip(0, len(notes) - 1)
    gaps, intervals = onset[indices] - onset[:, None], pitch[indices] - pitch[:, None]
    is_later = is_valid & (gaps > CHORD_GAP_SECONDS)
    is_held = is_valid & ~is_later & (release[indices] > onset[:, None] + 0.05)
    next_gap, voice_gap, hand_gap = (
        np.where(is_later & (abs(intervals) < max_interval), gaps, 4).min(axis=1) for max_interval in (128, 2.5, 7.5)
    )
    damper_counts = np.diff(np.searchsorted(damper_times, [onset - 0.04, onset + next_gap.clip(0.1, 0.3) - 0.04]).T)
    scalars = [np.full(len(notes), is_sustained.any()), is_sustained, np.log1p(damper_counts[:, 0])]
    for is_near in (is_held, is_valid & (abs(gaps) < 0.15), is_valid & (abs(gaps) < 0.5)):
        for distances in (intervals * is_near, -intervals * is_near):  # above the note, then below it
            max_distances = distances.max(axis=1)
            scalars += [max_distances.clip(0) / 12, max_distances > 14, np.sqrt((distances > 0).sum(axis=1)) / 2]
    log_duration = np.log2((release - onset).clip(0.03))
    columns = [
        np.stack(scalars, axis=1),
        _encode_bins(np.log2((notes.offset - onset).clip(0.03) / next_gap), -1, 4, 6) * is_sustained[:, None],
        _encode_bins(log_duration - np.log2(voice_gap), -2, 1.5, 8),
        _encode_bins(log_duration - np.log2(hand_gap), -2, 1.5, 8),
        _encode_bins(np.log2(hand_gap / next_gap), 0, 3, 5),
    ]
    return np.concatenate(columns, axis=1, dtype=np.float32)


def add_metre_features(features: np.ndarray, log_seconds: np.ndarray, metre: Metre, period: float) -> None:
    """Write `metre` (one of `METRE_CLASSES`) and the beat `period` into `features`; otherwise the model infers both."""
    log_gap, log_duration = log_seconds - np.log2(period)
    features[:, METRE_CLASSES.index(metre)] = 1
    timing_features = np.c_[_encode_bins(log_gap, -3.8, 2.2, 22), _encode_bins(log_duration, -3.5, 2.5, 12)]
    features[:, len(METRE_CLASSES) : len(METRE_CLASSES) + 34] = timing_features


def _encode_bins(values: np.ndarray, minimum: float, maximum: float, bin_count: int) -> np.ndarray:
    """Encode `values` as weights on `bin_count` evenly spaced bins, interpolating between the two nearest."""
    positions = ((values - minimum) * ((bin_count - 1) / (maximum - minimum))).clip(0, bin_count - 1).astype(np.float32)
    return np.maximum(1 - abs(positions[:, None] - np.arange(bin_count, dtype=np.float32)), 0)


def compute_moving_average(values: np.ndarray) -> np.ndarray:
    indices = np.arange(-(LOCAL_WINDOW_NOTES // 2), len(values) + LOCAL_WINDOW_NOTES // 2)
    return np.convolve(values.take(indices, mode="clip"), np.full(LOCAL_WINDOW_NOTES, 1 / LOCAL_WINDOW_NOTES), "valid")


def _measure_repeat_distances(pitch: np.ndarray, chord_ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each note's distance in `chord_ids` to the previous and the next note of equal `pitch`, or 99 if none."""
    pitch_order = np.argsort(pitch, kind="stable")
    distances = np.where(np.diff(pitch[pitch_order]) == 0, np.diff(chord_ids[pitch_order]), 99)
    previous_repeat, next_repeat = np.full((2, len(pitch)), 99)
    previous_repeat[pitch_order[1:]], next_repeat[pitch_order[:-1]] = distances, distances
    return previous_repeat, next_repeat


def _compute_chroma_novelty(notes: NoteArray, times: np.ndarray, seconds: float) -> np.ndarray:
    """Return the scaled cosine distance between the chroma of `notes` in the `seconds` before and after `times`."""
    cumulative_counts = np.cumsum(
        np.r_[-1, notes.pitch.round() % 12][:, None] == np.arange(12), axis=0, dtype=np.float32
    )
    start_counts, middle_counts, end_counts = (
        cumulative_counts[np.searchsorted(notes.onset, times + lag - 0.05)] for lag in (-seconds, 0, seconds)
    )
    left_chroma, right_chroma = middle_counts - start_counts + 0.01, end_counts - middle_counts + 0.01
    return 3 * (0.6 - (left_chroma * right_chroma).sum(1) / np.sqrt((left_chroma**2).sum(1) * (right_chroma**2).sum(1)))
