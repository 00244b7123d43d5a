"""The checks of labels against their audio that training and evaluation share."""

import warnings
from collections.abc import Mapping
from pathlib import Path

from keras_notes import audio
from keras_notes.audio.decoding import read_duration
from keras_notes.core.annotations import Annotations
from keras_notes.core.constants import SAMPLE_RATE
from keras_notes.core.errors import LabelError, LabelWarning
from keras_notes.evaluation.label_alignment import detect_misalignment

END_TOLERANCE_SECONDS = 0.1
CONTOUR_END_TOLERANCE_SECONDS = 1


def find_last_onset(labels: Annotations) -> float:
    """Return the later of the last onset in `labels` and its last voiced time minus CONTOUR_END_TOLERANCE_SECONDS."""
    last_onset = labels.timed_notes.onset.max() if labels.timed_notes else 0
    if labels.contour is not None:
        last_voiced_time = labels.contour.time[labels.contour.frequency > 0].max(initial=0)
        last_onset = max(last_onset, last_voiced_time - CONTOUR_END_TOLERANCE_SECONDS)
    return float(last_onset)


def check_label_times(labels: Annotations, duration: float, name: object) -> None:
    if (last_onset := find_last_onset(labels)) > duration + END_TOLERANCE_SECONDS:
        raise LabelError(
            f"{name} lasts {duration:.2f} s, but its labels have a note at {last_onset:.2f} s; "
            "are they shifted, or not in seconds?"
        )


def measure_duration(recording: Path, labels: Annotations) -> float:
    """Return the duration in the header of `recording`, or decode it if that is missing or too short for `labels`."""
    if (duration := read_duration(recording)) > find_last_onset(labels):
        return duration
    return sum(map(len, audio.read_blocks(recording, SAMPLE_RATE))) / SAMPLE_RATE


def check_alignment(annotations: Mapping[Path, Annotations], reject_misaligned: bool = False) -> None:
    """Warn about shifted or transposed `annotations`. If `reject_misaligned`, raise if any has `is_certain` set."""
    misalignments = {
        path: detected_misalignment
        for path, labels in annotations.items()
        if (detected_misalignment := detect_misalignment(path, labels))
    }
    message = "; ".join(f"{path}: {misalignment}" for path, misalignment in misalignments.items())
    if reject_misaligned and any(misalignment.is_certain for misalignment in misalignments.values()):
        raise LabelError(f"{message}. Correct the labels, or use --trust-labels")
    if misalignments:
        warnings.warn(message, LabelWarning, stacklevel=2)
