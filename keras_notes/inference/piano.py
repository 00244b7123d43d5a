"""The key releases and the sustain pedal that `transcribe` adds to the notes of a piano."""

import numpy as np

from keras_notes.analysis.piano_detection import MIN_PIANO_PROBABILITY, PianoDetector
from keras_notes.analysis.releases import estimate_releases
from keras_notes.core.constants import SAMPLE_RATE
from keras_notes.core.instrumentation import Instrumentation
from keras_notes.core.notes import Notes
from keras_notes.core.pedals import pedals_to_controls
from keras_notes.core.registry import GRAPH_FILE, ZOO_DIRECTORY
from keras_notes.runtime.graph import Graph

PIANO_GRAPH_PATHS = {(ZOO_DIRECTORY / name / GRAPH_FILE).absolute() for name in ("piano", "piano_large")}
MIN_OVERLAP_SECONDS = 0.06  # more than between the notes of a line model


def is_piano_recording(graph: Graph, notes: Notes, detector: PianoDetector) -> bool:
    """Return whether `graph` is one of the zoo's piano models, or its `notes` overlap and `detector` finds a piano."""
    if getattr(graph, "path", None) in PIANO_GRAPH_PATHS:
        return True
    array = notes.array
    if graph.spec.has_contour or graph.spec.sample_rate != SAMPLE_RATE:
        return False
    has_overlap = np.any(array.offset[:-1] > array.onset[1:] + MIN_OVERLAP_SECONDS)
    return bool(has_overlap) and detector.compute_probability(array) > MIN_PIANO_PROBABILITY


def add_releases(notes: Notes) -> Notes:
    """Return `notes` with releases and a pedal. Their deviations become empty, as a piano has no pitch bends."""
    releases, pedals = estimate_releases(notes.array)
    deviations = None if notes.array.deviations is None else np.full(len(notes), b"", object)
    instrumentation = Instrumentation(controls=pedals_to_controls([(0, pedals)]))
    return Notes(notes.array.replace(release=releases, deviations=deviations), instrumentation=instrumentation)
