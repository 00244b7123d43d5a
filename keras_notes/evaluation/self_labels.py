"""Detection of labels that equal a model's own transcription. They give perfect metrics and no training signal."""

import warnings
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

from keras_notes.core.annotations import Annotations
from keras_notes.core.contour import Contour
from keras_notes.core.errors import LabelError, LabelWarning, format_list
from keras_notes.core.note_array import NoteArray
from keras_notes.core.notes import Notes
from keras_notes.core.registry import DEFAULT_MODEL
from keras_notes.inference.transcription import transcribe
from keras_notes.runtime.graph import Graph
from keras_notes.runtime.loading import load_graph

TIME_TOLERANCE_SECONDS = 0.0015  # MIDI stores times to about a millisecond
FREQUENCY_TOLERANCE_HZ = 0.02
MIN_NOTE_COUNT = 3  # fewer notes can match by chance, unless their velocities match too
MAX_LISTED_PATHS = 5


def remove_self_labels(
    annotations: Mapping[Path, Annotations], graph: Graph | None = None, estimates: Mapping[Path, Notes] | None = None
) -> dict[Path, Annotations]:
    """Return `annotations` without the notes or contours that equal the output of `graph` or the default model.

    `estimates` is the output of `graph`, if already computed. Raises LabelError if a recording has no labels left.
    """
    default_graph = load_graph(DEFAULT_MODEL)
    filtered_labels = {}
    for path, labels in annotations.items():
        if graph:
            labels = _remove_matching_labels(
                labels, estimates[path] if estimates else _transcribe_source(path, labels, graph)
            )
        if graph is not default_graph:
            labels = _remove_matching_labels(labels, _transcribe_source(path, labels, default_graph))
        filtered_labels[path] = labels
    if empty_paths := [str(path) for path, labels in filtered_labels.items() if labels.is_empty]:
        names = format_list(empty_paths, MAX_LISTED_PATHS)
        raise LabelError(f"the labels of {names} are, note for note, a model's own output; correct or remove them")
    if changed_paths := [str(path) for path, labels in filtered_labels.items() if labels != annotations[path]]:
        message = f"ignored notes or contours that are a model's own uncorrected output: {', '.join(changed_paths)}"
        warnings.warn(message, LabelWarning, stacklevel=2)
    return filtered_labels


def _transcribe_source(recording: Path, labels: Annotations, graph: Graph) -> Notes:
    """Transcribe `recording` with `graph`. Return no notes if the first note of `labels` is not detected."""
    if labels.contour and graph.spec.has_contour:
        return transcribe(recording, graph, rhythm_model=None)
    if labels.timed_notes:
        first_note = labels.timed_notes[:1]
        initial_notes = transcribe(
            recording, graph, rhythm_model=None, end=float(first_note.onset[0]) + 2 * TIME_TOLERANCE_SECONDS
        )
        if _compare_note_starts(first_note, initial_notes.array).any():
            return transcribe(recording, graph, rhythm_model=None)
    return Notes()


def _remove_matching_labels(labels: Annotations, estimate: Notes) -> Annotations:
    if labels.timed_notes and _are_notes_equal(labels.timed_notes, estimate.array):
        labels = replace(labels, notes=None)
    if labels.contour and estimate.contour and _are_contours_equal(labels.contour, estimate.contour):
        labels = replace(labels, contour=None)
    return labels


def _are_notes_equal(labels: NoteArray, estimate: NoteArray) -> bool:
    if len(labels) != len(estimate) or (len(labels) < MIN_NOTE_COUNT and not labels.velocity[0]):
        return False
    labels, estimate = (notes[np.lexsort((notes.onset, notes.pitch))] for notes in (labels, estimate))
    is_same_offset = abs(labels.offset - estimate.offset) <= TIME_TOLERANCE_SECONDS
    if labels.channel is not None and estimate.release is not None:  # a MIDI file's offsets follow from its pedal
        is_same_offset |= abs(labels.release - estimate.release) <= TIME_TOLERANCE_SECONDS
        is_same_offset |= abs(labels.release - estimate.offset) <= TIME_TOLERANCE_SECONDS
    return bool(np.all(_compare_note_starts(labels, estimate) & is_same_offset))


def _compare_note_starts(labels: NoteArray, estimate: NoteArray) -> np.ndarray:
    """Return a mask of where `labels` and `estimate` have equal pitch, onset and velocity (if nonzero)."""
    is_same_velocity = (labels.velocity == 0) | (labels.velocity == estimate.velocity)
    is_same_onset = abs(labels.onset - estimate.onset) <= TIME_TOLERANCE_SECONDS
    return (labels.pitch == estimate.pitch) & is_same_onset & is_same_velocity


def _are_contours_equal(labels: Contour, estimate: Contour) -> bool:
    is_comparable = len(labels) == len(estimate) and bool(labels.frequency.any())
    return is_comparable and np.allclose(labels.frequency, estimate.frequency, rtol=1e-4, atol=FREQUENCY_TOLERANCE_HZ)
