"""Input buffering that lets a streaming graph process chunks of any length."""

from collections.abc import Iterable, Iterator

import numpy as np

from keras_notes.core.constants import DEFAULT_SENSITIVITY
from keras_notes.runtime.graph import Frames, Graph


class BufferedGraph:
    """Holds the state of `graph` and buffers unprocessed samples. Each graph call has at most `max_frames` frames."""

    def __init__(self, graph: Graph, max_frames: int, sensitivity: float = DEFAULT_SENSITIVITY) -> None:
        self._graph = graph
        self._max_frames = max_frames
        self._sensitivity = sensitivity
        self._state = None
        self._buffer = np.zeros(0, np.float32)
        self.sample_count = 0

    def run_samples(self, samples: np.ndarray, frame_multiple: int = 1) -> Iterator[Frames]:
        """Buffer the mono `samples`, and yield the graph's outputs in chunks of at most `max_frames`.

        The total frame count is rounded down to a multiple of `frame_multiple`; the remaining samples stay buffered.
        """
        hop = self._graph.spec.hop
        self.sample_count += len(samples)
        samples = np.concatenate([self._buffer, samples])
        frame_count = len(samples) // (hop * frame_multiple) * frame_multiple
        samples, self._buffer = samples[: frame_count * hop], samples[frame_count * hop :].copy()
        chunk_size = hop * self._max_frames
        for start in range(0, len(samples), chunk_size):
            frames, self._state = self._graph.run(samples[start : start + chunk_size], self._state, self._sensitivity)
            yield frames

    def run_tail(self) -> Iterator[Frames]:
        """Pad the buffer with zeros to a whole hop plus `spec.tail_samples`, and yield the remaining output frames."""
        spec = self._graph.spec
        return self.run_samples(np.zeros(-len(self._buffer) % spec.hop + spec.tail_samples, np.float32))


def align_blocks(blocks: Iterable[np.ndarray], run_samples: int) -> Iterator[np.ndarray]:
    """Regroup `blocks` so that each but the last is a multiple of `run_samples`, as whole runs are the fastest."""
    buffer = np.zeros(0, np.float32)
    for block in blocks:
        buffer = np.concatenate([buffer, block])
        if aligned_size := len(buffer) // run_samples * run_samples:
            yield buffer[:aligned_size]
            buffer = buffer[aligned_size:]
    yield buffer
