"""The models that `transcribe(parts=True)` adds, and the assembly of their results into parts."""

from collections.abc import Callable

import numpy as np

from keras_notes.analysis.parts import separate_parts
from keras_notes.core.instrumentation import Instrumentation, Part
from keras_notes.core.note_array import NoteArray
from keras_notes.core.notes import Notes
from keras_notes.inference.consumers import BassDetectingGraph, NoteCollector
from keras_notes.inference.stream import Stream
from keras_notes.runtime.graph import Graph
from keras_notes.runtime.loading import load_graph

POLYPHONIC_MODEL, MELODY_MODEL = "zoo://polyphonic", "zoo://melody"
DRUM_PART = Part("drums", is_drum=True)


class PartTranscriber:
    """Separates the notes of `graph` into parts. The caller pushes each block into all of `collectors`.

    The first collector runs `graph`. It supplies the melody if it is a melody model, or else the accompaniment.
    The bass always comes from `POLYPHONIC_MODEL`, because `BassDetector` is trained on that model's activations.
    """

    def __init__(self, graph: Graph, is_polyphonic_model: bool, create_stream: Callable[[Graph], Stream]) -> None:
        self._bass_graph = BassDetectingGraph(graph if is_polyphonic_model else load_graph(POLYPHONIC_MODEL))
        self._is_melody_model = graph.spec.has_contour
        graphs: list[Graph] = [self._bass_graph] if is_polyphonic_model else [graph, self._bass_graph]
        if not self._is_melody_model:
            graphs.append(load_graph(MELODY_MODEL))
        streams = [create_stream(stream_graph) for stream_graph in graphs]
        self._pitch_range = streams[0].pitch_range
        self.collectors = [NoteCollector(stream) for stream in streams]

    def finish(self, drum_hits: NoteArray | None, duration: float) -> Notes:
        """Return the notes separated into parts, including `drum_hits`. `duration` is the audio length in seconds."""
        transcriptions = [collector.finish() for collector in self.collectors]
        melody, notes = transcriptions if self._is_melody_model else (transcriptions[-1], transcriptions[0])
        bass_candidates = self._bass_graph.detector.finish().select_pitch_range(*self._pitch_range)
        bass_candidates = bass_candidates.replace(offset=bass_candidates.offset.clip(max=duration))[
            bass_candidates.onset < duration
        ]
        assert melody.contour is not None
        separated_parts = separate_parts(notes.array, bass_candidates, melody.array, melody.contour)
        notes_by_part = {Part(name, part.program): part.notes for name, part in separated_parts.items()}
        if drum_hits:
            notes_by_part[DRUM_PART] = drum_hits.replace(frequency=np.zeros(len(drum_hits)))
        contour = melody.contour if self._is_melody_model else None
        if not notes_by_part:
            return Notes((), contour)
        indexed_arrays = (
            array.replace(part=np.full(len(array), index)) for index, array in enumerate(notes_by_part.values())
        )
        return Notes(
            NoteArray.concatenate(indexed_arrays), contour, instrumentation=Instrumentation(tuple(notes_by_part))
        )
