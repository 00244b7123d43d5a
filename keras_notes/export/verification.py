"""Verifies that an exported graph, run in chunks, matches the Keras model run on the complete input."""

import numpy as np
import tensorflow as tf

from keras_notes.core.constants import DEFAULT_SENSITIVITY, EIGHT_NOTES
from keras_notes.core.errors import ModelError, OptionError
from keras_notes.core.note_array import NoteArray
from keras_notes.core.notes import Note, Notes
from keras_notes.evaluation.metrics import compute_note_f1
from keras_notes.export.tracing import StreamingModel
from keras_notes.export.trunk_tiles import TILE_FRAMES
from keras_notes.layers.streaming import StreamingState
from keras_notes.runtime.decoding import frames_to_notes
from keras_notes.runtime.graph import Frames, Graph

PRECISIONS = ("float32", "int8")
CHUNK_FRAME_COUNTS = (1, 7, TILE_FRAMES + 1)  # 1 frame exposes any look-ahead; the last runs a trunk's tile
MIN_NOTE_AGREEMENT = 0.9  # a note near a threshold may differ
MIN_CLOSE_FRACTION = 0.99
TIME_TOLERANCE_SECONDS = 0.001
NOTE_SECONDS = 0.3


def check_precision(precision: str) -> None:
    if precision not in PRECISIONS:
        raise OptionError(f"expected the precision {' or '.join(PRECISIONS)}, but got {precision!r}")


def measure_agreement(streaming_model: StreamingModel, graph: Graph, is_exact: bool) -> float:
    """Return the note F1 of `graph` against `streaming_model`, or the fraction of close values if it has no notes.

    Raise `ModelError` below MIN_NOTE_AGREEMENT or, if `is_exact`, below MIN_CLOSE_FRACTION.
    """
    spec, audio = graph.spec, _render_test_melody(graph, is_exact)
    with tf.device("CPU"), StreamingState():  # a GPU may multiply in TF32, which keeps only three digits
        expected = {name: output.numpy()[0] for name, output in streaming_model(audio[None]).items()}
    agreements = []
    for frame_count in CHUNK_FRAME_COUNTS if is_exact else CHUNK_FRAME_COUNTS[1:]:
        actual = _run_in_chunks(graph, audio, frame_count)
        close_fractions = {name: _compute_close_fraction(actual[name], expected[name], is_exact) for name in expected}
        worst_name = min(close_fractions, key=close_fractions.__getitem__)
        agreement = close_fractions[worst_name]
        if agreement < MIN_CLOSE_FRACTION and (is_exact or actual[worst_name].shape != expected[worst_name].shape):
            raise _create_streaming_error(streaming_model, f"output {worst_name!r} is")
        if spec.has_notes:
            duration = len(audio) / spec.sample_rate
            notes = [frames_to_notes(spec, [frames], duration).array for frames in (expected, actual)]
            agreement = _compute_exact_f1(*notes) if is_exact else compute_note_f1(*notes, with_offsets=False)
        if agreement < MIN_NOTE_AGREEMENT:
            if is_exact:
                raise _create_streaming_error(streaming_model, "its notes are")
            raise ModelError(
                f"in int8, {streaming_model.model.name} keeps only {agreement:.0%} of its notes; export it in float32"
            )
        agreements.append(agreement)
    return min(agreements)


def _render_test_melody(graph: Graph, is_short: bool) -> np.ndarray:
    pitches = (
        EIGHT_NOTES[::2] if is_short else [*EIGHT_NOTES, *EIGHT_NOTES[::-2], *EIGHT_NOTES[::2], *EIGHT_NOTES[::-1]]
    )
    notes = Notes(Note(0.06 + NOTE_SECONDS * i, NOTE_SECONDS * (i + 1), pitch, 80) for i, pitch in enumerate(pitches))
    audio = notes.to_audio(graph.spec.sample_rate)
    audio = np.pad(audio, (0, -len(audio) % graph.spec.hop + graph.spec.tail_samples))
    audio = np.pad(audio, (0, max((max(CHUNK_FRAME_COUNTS) + 1) * graph.spec.hop - len(audio), 0)))
    return (audio + np.random.default_rng(0).normal(0, 0.003, len(audio))).astype(np.float32)


def _run_in_chunks(graph: Graph, audio: np.ndarray, frame_count: int) -> Frames:
    state, chunk_outputs, chunk_size = None, [], frame_count * graph.spec.hop
    for start in range(0, len(audio), chunk_size):
        frames, state = graph.run(audio[start : start + chunk_size], state, DEFAULT_SENSITIVITY)
        chunk_outputs.append(frames)
    return {name: np.concatenate([np.atleast_1d(chunk[name]) for chunk in chunk_outputs]) for name in frames}


def _compute_close_fraction(actual: np.ndarray, expected: np.ndarray, is_exact: bool) -> float:
    if actual.shape != expected.shape:
        return 0.0
    tolerance = 1e-3 if is_exact else 0.05
    scale = np.clip(np.abs(expected).max(), 0.01, 1)  # so that an output with only small values is checked too
    return float(np.isclose(actual, expected, rtol=tolerance, atol=tolerance * scale).mean())


def _compute_exact_f1(expected: NoteArray, actual: NoteArray) -> float:
    """Return the F1 of `actual` against `expected`, matching pitches, and times within TIME_TOLERANCE_SECONDS."""
    expected_rows, actual_rows = (np.c_[notes.onset, notes.offset, notes.pitch] for notes in (expected, actual))
    match_count = (np.abs(expected_rows[:, None] - actual_rows).max(axis=2) <= TIME_TOLERANCE_SECONDS).any(axis=1).sum()
    note_count = len(expected) + len(actual)
    return float(2 * match_count / note_count) if note_count else 1.0


def _create_streaming_error(streaming_model: StreamingModel, subject: str) -> ModelError:
    return ModelError(
        f"{streaming_model.model.name} can't be exported: {subject} computed differently in chunks, as when a layer "
        "looks ahead or pools over time. Expected finite weights, and only keras_notes.layers or Keras's causal "
        "Conv1D, GRU and LSTM along time"
    )
