"""Consumers of audio blocks, which run additional models in the same pass as the main model."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Executor, Future
from typing import Any

import numpy as np

from keras_notes.analysis.bass import BassDetector
from keras_notes.core.notes import Notes
from keras_notes.inference.stream import Stream
from keras_notes.runtime.decoding import NoteAccumulator
from keras_notes.runtime.graph import Frames, Graph


class BlockQueue:
    """Calls `consume` on each block in order, on the single-threaded `executor`, or synchronously if that is None.

    `push` blocks while more than `max_samples` are pending.
    """

    def __init__(self, consume: Callable[[np.ndarray], Any], executor: Executor | None, max_samples: int) -> None:
        self._consume, self._executor, self._max_samples = consume, executor, max_samples
        self._pending: deque[tuple[Future[Any], int]] = deque()
        self._sample_count = 0

    def push(self, block: np.ndarray) -> None:
        if self._executor is None:
            self._consume(block)
            return
        self._pending.append((self._executor.submit(self._consume, block), len(block)))
        self._sample_count += len(block)
        while self._sample_count > self._max_samples:
            self._wait_for_oldest()

    def join(self) -> None:
        while self._pending:
            self._wait_for_oldest()

    def _wait_for_oldest(self) -> None:
        future, sample_count = self._pending.popleft()
        self._sample_count -= sample_count
        future.result()


class NoteCollector:
    """Collects the notes and the contour of `stream`."""

    def __init__(self, stream: Stream) -> None:
        self._stream, self._accumulator = stream, NoteAccumulator()

    def push(self, block: np.ndarray) -> None:
        self._accumulator.add(self._stream.push(block), self._stream.contour, self._stream.deviations)

    def finish(self) -> Notes:
        self._accumulator.add(self._stream.flush(), self._stream.contour, self._stream.deviations)
        return self._accumulator.to_notes()


class BassDetectingGraph:
    """Wraps the default model's `graph` for one stream, and passes its activations to `detector`."""

    is_thread_safe = False

    def __init__(self, graph: Graph) -> None:
        self._graph, self.spec, self.detector = graph, graph.spec, BassDetector(-graph.spec.latency)

    def run(self, samples: np.ndarray, state: Any, sensitivity: float) -> tuple[Frames, Any]:
        frames, state = self._graph.run(samples, state, sensitivity)
        self.detector.push(frames["confidence"], frames["activation"])
        return frames, state
