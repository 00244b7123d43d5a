"""Detection of labels that are time-shifted or transposed relative to a zoo model's transcription."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from keras_notes.core.annotations import Annotations
from keras_notes.core.contour import Contour
from keras_notes.core.note_array import NoteArray
from keras_notes.evaluation.metrics import compute_edit_distance
from keras_notes.inference.transcription import transcribe

CHECK_DURATION_SECONDS = 20  # from the first label
MAX_SHIFT_SECONDS = 5
MAX_SEMITONES = 36
TIME_TOLERANCE_SECONDS = 0.05
AMBIGUOUS_SEMITONES = (1, 12, 19, 24)  # typical model errors on a mistuned or unusual instrument


@dataclass(frozen=True)
class LabelMisalignment:
    seconds: float  # label time minus audio time
    semitones: int

    @property
    def is_certain(self) -> bool:
        return bool(self.seconds) or abs(self.semitones) not in AMBIGUOUS_SEMITONES

    def __str__(self) -> str:
        time_direction = "later" if self.seconds > 0 else "earlier"
        pitch_suffix = "s" * (abs(self.semitones) > 1) + (" above" if self.semitones > 0 else " below")
        phrases = [f"shifted {abs(self.seconds):.2f} s {time_direction} than the audio"] * bool(self.seconds)
        phrases += [f"transposed {abs(self.semitones)} semitone{pitch_suffix} the audio"] * bool(self.semitones)
        return f"the labels seem to be {' and '.join(phrases)}"


def detect_misalignment(recording: Path, labels: Annotations) -> LabelMisalignment | None:
    if labels.notes and not labels.has_times:
        return _detect_transposition(labels.notes.pitch, transcribe(recording, rhythm_model=None).array.pitch)
    reference = _get_onset_points(labels.notes) if labels.notes else _sample_voiced_points(labels.contour or Contour())
    if not len(reference):
        return None
    first_time = reference[0, 0]
    time_range = {"start": max(first_time - MAX_SHIFT_SECONDS, 0), "end": first_time + CHECK_DURATION_SECONDS}
    if labels.notes:
        estimate = _get_onset_points(transcribe(recording, rhythm_model=None, **time_range).array)
    else:
        estimate = _sample_voiced_points(
            transcribe(recording, "zoo://melody", rhythm_model=None, **time_range).contour or Contour()
        )
    return _detect_shift(reference[reference[:, 0] < time_range["end"]], estimate)


def _get_onset_points(notes: NoteArray) -> np.ndarray:
    return np.c_[notes.onset, notes.pitch]


def _sample_voiced_points(contour: Contour) -> np.ndarray:
    times = np.arange(0, contour.time.max(initial=0), 2 * TIME_TOLERANCE_SECONDS)
    points = np.c_[times, contour.pitches_at(times)]
    return points[points[:, 1] > 0]


def _detect_shift(reference: np.ndarray, estimate: np.ndarray) -> LabelMisalignment | None:
    """Estimate the time shift and transposition from a histogram of all `reference` minus `estimate` differences."""
    time_differences, pitch_differences = (reference[:, None] - estimate).reshape(-1, 2).T
    max_lag = round(100 * MAX_SHIFT_SECONDS)
    bin_edges = (np.arange(-max_lag, max_lag + 2) - 0.5) / 100, np.arange(-MAX_SEMITONES, MAX_SEMITONES + 2) - 0.5
    votes = np.histogram2d(time_differences, pitch_differences, bin_edges)[0]
    window_size = round(200 * TIME_TOLERANCE_SECONDS)
    padded_votes = np.pad(votes, [(window_size // 2, window_size // 2), (0, 0)])
    votes = np.lib.stride_tricks.sliding_window_view(padded_votes, window_size, 0).sum(-1)
    # Music is repetitive, so prefer the smaller of two shifts with nearly equal votes.
    weights = 1 - abs(np.arange(len(votes)) - max_lag)[:, None] / max_lag / 10
    time_bin, pitch_bin = np.unravel_index((votes * weights).argmax(), votes.shape)
    if not _is_significant(votes[time_bin, pitch_bin], votes[max_lag, MAX_SEMITONES], len(reference)):
        return None
    is_inlier = abs(time_differences - (time_bin - max_lag) / 100) <= TIME_TOLERANCE_SECONDS + 0.01
    is_inlier &= abs(pitch_differences - pitch_bin + MAX_SEMITONES) <= 0.5
    shift_seconds = float(np.median(time_differences[is_inlier]))
    shift_seconds = shift_seconds if abs(shift_seconds) > TIME_TOLERANCE_SECONDS else 0
    transposition = int(pitch_bin - MAX_SEMITONES)
    return LabelMisalignment(shift_seconds, transposition) if shift_seconds or transposition else None


def _detect_transposition(reference: np.ndarray, estimate: np.ndarray) -> LabelMisalignment | None:
    note_count = max(len(reference), len(estimate))
    semitone_shifts = range(-MAX_SEMITONES, MAX_SEMITONES + 1)
    match_counts = {shift: note_count - compute_edit_distance(reference, estimate + shift) for shift in semitone_shifts}
    best_shift = max(match_counts, key=match_counts.__getitem__)
    return (
        LabelMisalignment(0, best_shift)
        if _is_significant(match_counts[best_shift], match_counts[0], note_count)
        else None
    )


def _is_significant(shifted_count: float, unshifted_count: float, total_count: int) -> bool:
    return shifted_count >= max(2 * unshifted_count + 3, 0.45 * total_count, 5)
