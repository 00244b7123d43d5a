"""Metrics of transcriptions against reference labels."""

import warnings
from collections.abc import Sequence

import numpy as np

from keras_notes.core.annotations import Annotations
from keras_notes.core.contour import DEFAULT_STEP_SECONDS, Contour, hz_to_midi, midi_to_hz
from keras_notes.core.errors import translate_import_errors
from keras_notes.core.note_array import NoteArray
from keras_notes.core.notes import Notes

MELODY_METRIC_NAMES = {
    "overall": "Overall Accuracy",
    "raw_pitch": "Raw Pitch Accuracy",
    "raw_chroma": "Raw Chroma Accuracy",
    "voicing_recall": "Voicing Recall",
    "voicing_false_alarm": "Voicing False Alarm",
}

EvaluationPair = tuple[Annotations | Notes, Notes]  # the reference and the estimate


@translate_import_errors()
def compute_metrics(pairs: Sequence[EvaluationPair]) -> dict[str, float]:
    """Compute each metric that the labels support: `recognition_rate` over all notes, the rest as means over clips."""
    timed_pairs, pitch_pairs, melody_metrics, metrics = [], [], [], {}
    for labels, estimate in pairs:
        reference = labels if isinstance(labels, Annotations) else Annotations(labels.array)
        if reference.notes is not None:
            estimated_notes = _apply_frequencies(estimate.array, reference.notes)
            pitch_pairs.append((reference.notes.pitch, estimated_notes.pitch))
            timed_pairs += [(reference.notes, estimated_notes)] * reference.has_times
        if reference.contour is not None and estimate.contour is not None:
            melody_metrics.append(_compute_melody_metrics(reference.contour, estimate.contour))
    if timed_pairs:
        metrics["note_f1"] = np.mean([compute_note_f1(*pair, with_offsets=False) for pair in timed_pairs])
        metrics["note_offset_f1"] = np.mean([compute_note_f1(*pair, with_offsets=True) for pair in timed_pairs])
    if pitch_pairs:
        error_count = sum(compute_edit_distance(*pair) for pair in pitch_pairs)
        metrics["recognition_rate"] = 1 - np.float64(error_count) / max(sum(len(pair[0]) for pair in pitch_pairs), 1)
    if melody_metrics:
        metrics |= {
            name: np.mean([clip_metrics[key] for clip_metrics in melody_metrics])
            for name, key in MELODY_METRIC_NAMES.items()
        }
    return {name: round(float(value), 3) for name, value in metrics.items()}


def _apply_frequencies(estimate: NoteArray, reference: NoteArray) -> NoteArray:
    """If `reference` has fractional pitches, replace the estimate's keys with its measured pitches."""
    if estimate.frequency is None or not reference.has_fractional_pitches:
        return estimate
    pitch = np.where(estimate.frequency > 0, hz_to_midi(estimate.frequency), estimate.pitch)
    return estimate.replace(pitch=pitch).sort_by_onset()


def compute_note_f1(reference: NoteArray, estimate: NoteArray, *, with_offsets: bool) -> float:
    note_count = len(reference) + len(estimate)
    return 2 * len(match_notes(reference, estimate, with_offsets=with_offsets)) / note_count if note_count else 1.0


def match_notes(reference: NoteArray, estimate: NoteArray, *, with_offsets: bool = False) -> list[tuple[int, int]]:
    """Return index pairs of `reference` and `estimate` notes that match within 50 cents and 50 ms.

    If `with_offsets`, the offsets must also match, within 50 ms or 20% of the duration.
    """
    from mir_eval import transcription

    all_notes = NoteArray.concatenate([reference, estimate])
    intervals = np.c_[all_notes.onset, np.maximum(all_notes.offset, all_notes.onset + 0.001)]
    # mir_eval compares every pair, so split the notes into groups at onset gaps above the tolerance.
    onset_order = np.argsort(all_notes.onset, kind="stable")
    gap_indices = np.flatnonzero(np.diff(all_notes.onset[onset_order]) > 0.051) + 1
    pairs = []
    for group in np.split(onset_order, gap_indices[np.diff(gap_indices // 200, prepend=0) > 0]):
        reference_indices, estimate_indices = group[group < len(reference)], group[group >= len(reference)]
        index_sets = reference_indices, estimate_indices
        intervals_and_frequencies = (
            array
            for note_indices in index_sets
            for array in (intervals[note_indices], midi_to_hz(all_notes.pitch[note_indices]))
        )
        matches = transcription.match_notes(*intervals_and_frequencies, offset_ratio=0.2 if with_offsets else None)
        pairs += [(int(reference_indices[i]), int(estimate_indices[j]) - len(reference)) for i, j in matches]
    return pairs


def _compute_melody_metrics(reference: Contour, estimate: Contour) -> dict[str, float]:
    from mir_eval import melody

    # mir_eval holds each row until the next, so a silence needs rows of its own.
    reference = reference.fill_gaps()
    estimate = estimate.fill_gaps(reference.time[-1] + DEFAULT_STEP_SECONDS)
    with warnings.catch_warnings(action="ignore"):  # mir_eval warns about silent clips
        return melody.evaluate(reference.time, reference.frequency, estimate.time, estimate.frequency)


def compute_edit_distance(reference: np.ndarray, estimate: np.ndarray) -> int:
    """Compute the Levenshtein distance between `reference` and `estimate` pitches, within 0.5 semitones."""
    # savings[j]: the edits saved by aligning with estimate[:j], relative to deleting and inserting every pitch.
    savings = np.zeros(len(estimate) + 1, int)
    for pitch in reference:
        diagonal_savings = savings[:-1] + np.where(abs(estimate - pitch) <= 0.5, 2, 1)
        savings[1:] = np.maximum.accumulate(np.maximum(savings[1:], diagonal_savings))
    return len(reference) + len(estimate) - int(savings[-1])
