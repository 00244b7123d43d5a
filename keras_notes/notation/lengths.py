"""The notated length of each performed note, from the notation model, its key release and the notes around it."""

import numpy as np

from keras_notes.analysis.analyzer import Analysis
from keras_notes.analysis.features import NOTE_VALUES, detect_pedalled_notes, is_single_melody
from keras_notes.core.metre import BEAT_STEPS
from keras_notes.core.note_array import NoteArray

GRACE_LOG_PROB = np.log(0.6)  # threshold above which a note is a grace note
MIN_GRACE_LEAD_SECONDS = 0.045  # from a grace note to a neighbouring pitch that is quantised to the same step
SPLIT_COST, MELODY_SPLIT_COST = 1.0, 5.2  # in log probability, for a note whose length differs from its chord's
SOLO_TRUNCATION_FACTOR = 4.0  # a solo melody has no pedal, so its offsets are reliable
OFFSET_RELIABILITY = 0.5  # the weight of a note's offset as evidence of its length, relative to its key release
# The weight of each feature of `_compute_features`, for a melody and for other music. The second ones follow a softmax
# regression on the even-numbered half of the development performances, with a higher cost for an overlap.
FEATURE_WEIGHTS = {
    "model": (1.0, 0.62),
    "overlap": (-4.0, -0.9),
    "rest": (0.0, -0.7),
    "short_rest": (-0.5, 0.0),
    "rest_after_short_note": (0.0, -1.45),
    "unaligned_end": (-1.0, 0.0),
    "unaligned_overlap": (0.0, -0.2),
    "truncation": (-3.0, 0.0),
    "log_shortening": (0.0, -1.7),
    "log_overlap_extension": (0.0, -0.4),
    "ends_at_neighbour": (0.0, 0.95),
    "overlaps_neighbour": (0.0, -0.35),
    "overlaps_near_pitch": (0.0, -0.95),
    "crosses_bar_line": (0.0, -0.3),
    "syncopation": (0.0, -0.5),
    "repeats_interval": (0.0, 0.25),
    "rest_in_all_staves": (0.0, 0.45),
    "plain_value": (0.0, 0.95),
}


def choose_lengths(analysis: Analysis, indices: np.ndarray, steps: np.ndarray, is_melody: bool) -> np.ndarray:
    """Return the lengths in steps (0 for a grace note) of one staff's notes at `indices`, with the sorted `steps`.

    The notes of a chord get at most two different lengths.
    """
    assert analysis.predictions
    _, chord_starts, chord_ids = np.unique(steps, return_index=True, return_inverse=True)
    note_indices = np.arange(len(steps))
    is_grace = analysis.predictions["value"][indices, 0] > GRACE_LOG_PROB
    is_grace |= _detect_ornaments(analysis.notes[indices], steps)
    is_grace &= np.maximum.reduceat(np.where(is_grace, -1, note_indices), chord_starts)[chord_ids] > note_indices
    lengths = _list_candidate_lengths(steps)
    logits = np.zeros(lengths.shape, np.float32)
    for name, feature in _compute_features(analysis, indices, steps, lengths).items():
        logits += np.float32(FEATURE_WEIGHTS[name][not is_melody]) * feature
    logits = (logits - logits.max(axis=1, keepdims=True)) * ~is_grace[:, None]

    def choose_classes(mask: np.ndarray) -> np.ndarray:
        return np.add.reduceat(logits.clip(-6) * mask[:, None], chord_starts).argmax(axis=1)[chord_ids]

    chord_classes = choose_classes(np.ones(len(steps)))
    is_split = -logits[note_indices, chord_classes] > (MELODY_SPLIT_COST if is_melody else SPLIT_COST)
    return lengths[note_indices, np.where(is_split, choose_classes(is_split), choose_classes(~is_split))] * ~is_grace


def find_next_onsets(steps: np.ndarray) -> np.ndarray:
    """Return the next greater value in `steps` for each of `steps`, as floats; infinity for the maximum."""
    onset_steps = np.r_[np.unique(steps), np.inf]
    return onset_steps[np.searchsorted(onset_steps, steps, "right")]


def _detect_ornaments(notes: NoteArray, steps: np.ndarray) -> np.ndarray:
    """Return a mask of the `notes` that clearly precede a neighbouring pitch with the same one of `steps`."""
    is_ornament = np.zeros(len(notes), bool)
    for lag in (1, 2):
        is_ornament[:-lag] |= (
            (steps[lag:] == steps[:-lag])
            & (abs(notes.pitch[lag:] - notes.pitch[:-lag]) < 2.5)
            & (notes.onset[lag:] - notes.onset[:-lag] > MIN_GRACE_LEAD_SECONDS)
        )
    return is_ornament


def _compute_inter_onset_steps(steps: np.ndarray) -> np.ndarray:
    """Return a column of the distances to the next of `steps`; the longest of `NOTE_VALUES` for the last."""
    return np.nan_to_num(find_next_onsets(steps) - steps, posinf=NOTE_VALUES[-1]).astype(int)[:, None]


def _list_candidate_lengths(steps: np.ndarray) -> np.ndarray:
    """Return `NOTE_VALUES[1:]` for each of `steps`, with the distance to the next onset in place of the nearest."""
    inter_onset_steps, values = _compute_inter_onset_steps(steps), NOTE_VALUES[1:]
    is_nearest = abs(values - inter_onset_steps).argmin(axis=1)[:, None] == np.arange(len(values))
    return np.where(is_nearest & (inter_onset_steps <= 1.3 * values), inter_onset_steps, values)


def _measure_steps_to_pitch(steps: np.ndarray, pitches: np.ndarray, max_semitones: int) -> np.ndarray:
    """Return a column of the steps to the next onset within `max_semitones`; over 2 ** 31 if there is none."""
    keys = np.r_[np.sort((pitches << 32) + steps), 1 << 62]
    queries = (pitches[:, None] + np.arange(-max_semitones, max_semitones + 1) << 32) + steps[:, None]
    return (keys[np.searchsorted(keys, queries, "right")] - queries).min(axis=1, keepdims=True)


def _measure_pressed_steps(analysis: Analysis, notes: NoteArray, steps: np.ndarray) -> np.ndarray:
    """Return a column of the steps for which the keys of one staff's `notes` are held.

    Without `notes.release`, a note that the pedal sustains is taken to be held until the next of `steps`.
    """
    to_steps = analysis.rhythm.seconds_to_steps
    if notes.release is not None:
        return (to_steps(notes.release) - to_steps(notes.onset)).clip(0.5)[:, None]
    max_steps = np.where(detect_pedalled_notes(notes.offset, steps), find_next_onsets(steps) - steps, np.inf)
    return (to_steps(notes.offset) - to_steps(notes.onset)).clip(0.5, max_steps)[:, None]


def _compute_features(
    analysis: Analysis, indices: np.ndarray, steps: np.ndarray, lengths: np.ndarray
) -> dict[str, np.ndarray]:
    """Return a (note, candidate) matrix for each of `FEATURE_WEIGHTS`, given the candidate `lengths`."""
    assert analysis.predictions
    notes, rhythm, starts = analysis.notes[indices], analysis.rhythm, steps[:, None]
    ends, inter_onset_steps = starts + lengths, _compute_inter_onset_steps(steps)
    is_overlap, is_rest = lengths > inter_onset_steps, lengths < inter_onset_steps
    log_extension = np.log(lengths / _measure_pressed_steps(analysis, notes, steps), dtype=np.float32).clip(-3, 3)
    log_extension *= OFFSET_RELIABILITY if notes.release is None else 1
    sounding_steps = np.minimum(rhythm.seconds_to_steps(notes.offset)[:, None] - starts, inter_onset_steps).clip(1)
    log_truncation = np.log(sounding_steps / np.maximum(lengths, BEAT_STEPS / 4), dtype=np.float32).clip(0)
    neighbour_steps = _measure_steps_to_pitch(steps, notes.rounded_pitch, 2)
    all_onsets, bar_starts = np.r_[np.unique(rhythm.steps), np.inf], [*(bar.start for bar in analysis.bars), np.inf]
    plain_values = (2, 4, 8, 24, 48) if rhythm.metre.is_compound else (3, 6, 12, 24, 48, 96)
    return {
        "model": analysis.predictions["value"][indices, 1:].clip(-9),
        "overlap": is_overlap,
        "rest": is_rest,
        "short_rest": is_rest & (inter_onset_steps - lengths < BEAT_STEPS),
        "rest_after_short_note": is_rest & (lengths <= BEAT_STEPS // 4),
        "unaligned_end": ~np.isin(ends, rhythm.steps) & (ends % BEAT_STEPS > 0),
        "unaligned_overlap": is_overlap & ~np.isin(ends, steps),
        "truncation": log_truncation * (SOLO_TRUNCATION_FACTOR if is_single_melody(analysis.notes) else 1),
        "log_shortening": (-log_extension).clip(0),
        "log_overlap_extension": is_overlap * log_extension.clip(0),
        "ends_at_neighbour": lengths == neighbour_steps,
        "overlaps_neighbour": lengths > neighbour_steps,
        "overlaps_near_pitch": lengths > _measure_steps_to_pitch(steps, notes.rounded_pitch, 5),
        "crosses_bar_line": ends > np.take(bar_starts, np.searchsorted(bar_starts, starts, "right")),
        "syncopation": (starts % BEAT_STEPS > 0) & (starts % BEAT_STEPS + lengths > BEAT_STEPS),
        "repeats_interval": ~is_overlap & (lengths == _compute_inter_onset_steps(-steps)),
        "rest_in_all_staves": ends < all_onsets[np.searchsorted(all_onsets, starts, "right")],
        "plain_value": np.isin(lengths, plain_values),
    }
