"""Detection of beats and drum hits with the rhythm model, in recordings and in streams."""

import sys
from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from keras_notes.analysis.beats import BeatPredictor, track_beats
from keras_notes.analysis.drums import DrumPicker
from keras_notes.audio import AudioSource, read_blocks
from keras_notes.audio.samples import Resampler
from keras_notes.core.beats import BeatEvent, BeatGrid
from keras_notes.core.constants import FRAME_RATE
from keras_notes.core.families import RHYTHM_OUTPUTS
from keras_notes.core.files import StrPath
from keras_notes.core.note_array import NoteArray
from keras_notes.core.registry import RHYTHM_MODEL
from keras_notes.runtime.buffering import BufferedGraph
from keras_notes.runtime.graph import Frames, Graph
from keras_notes.runtime.loading import load_graph

MIN_HITS_PER_SECOND = 1  # on average, for a recording to count as having drums
FRAMES_PER_RUN = 500  # each run also copies the layers' histories, so shorter runs are slower


@dataclass(frozen=True)
class Rhythm:
    """The beats and drums of a recording, as returned by `detect_rhythm`.

    Args:
        beats: A `BeatGrid` of at least eight beats, or None if the recording has no steady pulse.
        drum_hits: Arrays named `onset`, `pitch` (General MIDI keys), `velocity` and `confidence`; empty without drums.

    Example:
        >>> rhythm = kn.detect_rhythm("examples/clips/arpeggio.flac")
        >>> len(rhythm.drum_hits)
        0
    """

    beats: BeatGrid | None
    drum_hits: NoteArray


def detect_rhythm(
    audio: AudioSource | ArrayLike,
    model: StrPath | Graph = RHYTHM_MODEL,
    *,
    sample_rate: float | None = None,
    providers: Sequence[str] | None = None,
    threads: int | None = None,
) -> Rhythm:
    """Detect the beats, downbeats and drum hits of `audio`, without transcribing its notes.

    Args:
        audio, sample_rate, providers, threads: As for `transcribe`.
        model: "rhythm", or a fine-tuned one as a Keras model, a model directory, or an ONNX or LiteRT file.

    Example:
        >>> clicks = np.tile(np.r_[np.random.default_rng(0).normal(0, 0.2, 100), np.zeros(7900)], 20)
        >>> beats = kn.detect_rhythm(clicks, sample_rate=16000).beats
        >>> round(60 / float(np.median(np.diff(beats.times))))
        120
    """
    graph = load_rhythm_graph(model, providers, threads)
    detector = RhythmDetector(graph)
    for block in read_blocks(audio, graph.spec.sample_rate, sample_rate):
        detector.push(block)
    return detector.finish()


def load_rhythm_graph(
    model: StrPath | Graph = RHYTHM_MODEL, providers: Sequence[str] | None = None, threads: int | None = None
) -> Graph:
    return load_graph(model, providers, threads, outputs=RHYTHM_OUTPUTS)


def contains_drums(drum_hits: NoteArray, duration_seconds: float) -> bool:
    return len(drum_hits) > MIN_HITS_PER_SECOND * duration_seconds


class RhythmDetector:
    """Detects beats and drum hits in one recording with `graph`, using 2 MB of memory per hour of audio.

    `push` takes mono float32 blocks at `sample_rate`, which defaults to the sample rate of `graph`.
    """

    def __init__(self, graph: Graph, sample_rate: float | None = None) -> None:
        spec = graph.spec
        self._resampler = Resampler(sample_rate or spec.sample_rate, spec.sample_rate)
        self._graph, self._hop = BufferedGraph(graph, FRAMES_PER_RUN), spec.hop
        self._next_frame = -round(spec.latency * spec.sample_rate / spec.hop)  # the next output's frame index
        self._activations = array("f")  # beat and downbeat, by frame
        self._drum_picker = DrumPicker()

    def push(self, samples: np.ndarray) -> None:
        self._add_frames(self._graph.run_samples(self._resampler.push(samples), FRAMES_PER_RUN))

    def finish(self) -> Rhythm:
        """Flush the buffered samples, and return the detected `Rhythm`. Times are relative to the first sample."""
        self._add_frames(self._graph.run_samples(self._resampler.flush(), FRAMES_PER_RUN))
        frame_count = self._graph.sample_count // self._hop
        self._add_frames(self._graph.run_tail(), frame_count)
        beat, downbeat = np.frombuffer(self._activations, np.float32).reshape(-1, 2).T
        hits = self._drum_picker.to_hits()
        return Rhythm(track_beats(beat, downbeat, contains_drums(hits, frame_count / FRAME_RATE)), hits)

    def _add_frames(self, chunks: Iterable[Frames], frame_count: int = sys.maxsize) -> None:
        """Store the outputs in `chunks` for audio frames 0 to `frame_count`, discarding the latency and the padding."""
        for frames in chunks:
            frame_slice = slice(max(-self._next_frame, 0), max(frame_count - self._next_frame, 0))
            self._next_frame += len(frames["beat"])
            self._activations.frombytes(
                np.hstack([frames["beat"][frame_slice], frames["downbeat"][frame_slice]]).tobytes()
            )
            self._drum_picker.add_frames(frames["drums"][frame_slice], frames["drum_velocity"][frame_slice])


class BeatStream:
    """Predicts the beats of mono float32 audio at `sample_rate`, from the graph's causal outputs."""

    def __init__(self, graph: Graph, sample_rate: float) -> None:
        self._resampler = Resampler(sample_rate, graph.spec.sample_rate)
        self._graph = BufferedGraph(graph, FRAMES_PER_RUN)
        self._predictor = BeatPredictor()

    def push(self, samples: np.ndarray) -> list[BeatEvent]:
        events = []
        for frames in self._graph.run_samples(self._resampler.push(samples)):
            events += self._predictor.predict_beats(frames["live_beat"][:, 0], frames["live_downbeat"][:, 0])
        return events
