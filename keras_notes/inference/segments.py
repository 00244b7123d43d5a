"""Parallel transcription of a long recording in segments, each with a warmup that restores the stream's state."""

from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from keras_notes.audio.samples import concatenate_blocks
from keras_notes.core.contour import Contour
from keras_notes.inference.stream import Stream
from keras_notes.runtime.decoding import Event, NoteAccumulator

CHUNK_SAMPLES = 1 << 18  # the samples between two progress reports


class Segment(NamedTuple):
    warmup: np.ndarray
    samples: np.ndarray
    start: int  # the index of `samples[0]` in the recording
    is_last: bool


def split_segments(blocks: Iterator[np.ndarray], length: int, warmup_length: int) -> Iterator[Segment]:
    """Split `blocks` into segments. `length` and `warmup_length` are in samples, and multiples of the hop."""
    warmup, start, buffer, sample_count = concatenate_blocks([]), 0, [], 0
    for block in blocks:
        buffer.append(block)
        sample_count += len(block)
        if sample_count > length:
            samples, sample_count = concatenate_blocks(buffer), sample_count - length
            buffer = [samples[length:].copy()]
            yield Segment(warmup, samples[:length], start, False)
            warmup, start = samples[length - warmup_length : length].copy(), start + length
            del samples
    yield Segment(warmup, concatenate_blocks(buffer), start, True)


def transcribe_segments(
    segments: Iterator[Segment], create_stream: Callable[[], Stream], threads: int, progress: Callable[[float], Any]
) -> NoteAccumulator:
    """Transcribe `segments` on `threads` threads, and accumulate the events that a single stream would emit.

    `create_stream` is called once per segment, and `progress` with the seconds of audio in each processed chunk.
    """
    accumulator, pool = NoteAccumulator(), ThreadPoolExecutor(threads)
    futures: deque[Future[Any]] = deque()

    def collect_results(max_pending: int) -> None:
        while len(futures) > max_pending:
            start_time, active_pitches, outputs = futures.popleft().result()
            accumulator.begin_segment(start_time, active_pitches)
            for output in outputs:
                accumulator.add(*output)

    try:
        for segment in segments:
            futures.append(pool.submit(_transcribe_segment, create_stream(), segment, progress))
            del segment
            collect_results(threads - 1)
        collect_results(0)
    finally:
        pool.shutdown(cancel_futures=True)
    return accumulator


def _transcribe_segment(
    stream: Stream, segment: Segment, progress: Callable[[float], Any]
) -> tuple[float, set[int], list]:
    """Run `segment` through `stream`. Return its start time, its initially active pitches, and the outputs.

    Each output is the events, contour and deviations of one `push` or `flush`, with the recording's times.
    """
    last_kind_by_pitch = {event.pitch: event.kind for event in stream.push(segment.warmup)}
    shift_seconds, outputs = (segment.start - len(segment.warmup)) / stream.sample_rate, []

    def add_output(events: list[Event]) -> None:
        contour = None if stream.contour is None else Contour((stream.contour[:] + [shift_seconds, 0, 0]).round(4))
        events = [replace(event, time=round(event.time + shift_seconds, 4)) for event in events]
        outputs.append((events, contour, stream.deviations))

    for chunk in np.split(segment.samples, range(CHUNK_SAMPLES, len(segment.samples), CHUNK_SAMPLES)):
        add_output(stream.push(chunk))
        progress(len(chunk) / stream.sample_rate)
    if segment.is_last:
        add_output(stream.flush())
    active_pitches = {pitch for pitch, kind in last_kind_by_pitch.items() if kind == "note_on"}
    return segment.start / stream.sample_rate, active_pitches, outputs
