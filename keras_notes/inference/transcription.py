"""Transcription of whole recordings, by pushing large blocks through a `Stream`."""

import math
import os
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from threading import Event
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from keras_notes.analysis.bar_grid import build_detected_score
from keras_notes.analysis.piano_detection import PianoDetector
from keras_notes.audio import AudioSource, read_blocks
from keras_notes.audio.decoding import CorruptInterval, create_corruption_error, read_duration
from keras_notes.core.beats import BeatGrid
from keras_notes.core.constants import DEFAULT_SENSITIVITY
from keras_notes.core.contour import Contour
from keras_notes.core.errors import OptionError
from keras_notes.core.files import StrPath
from keras_notes.core.notes import Notes
from keras_notes.core.registry import DEFAULT_MODEL, RHYTHM_MODEL
from keras_notes.inference.consumers import BlockQueue, NoteCollector
from keras_notes.inference.piano import add_releases, is_piano_recording
from keras_notes.inference.rhythm import RhythmDetector, contains_drums, load_rhythm_graph
from keras_notes.inference.segments import split_segments, transcribe_segments
from keras_notes.inference.song import POLYPHONIC_MODEL, PartTranscriber
from keras_notes.inference.stream import Stream
from keras_notes.runtime.buffering import align_blocks
from keras_notes.runtime.graph import Graph
from keras_notes.runtime.loading import load_graph

WARMUP_SECONDS = 31  # processed before `start`: the models' longest context, so a range matches the full transcription
POST_ROLL_SECONDS = 1  # processed after `end`, for notes that are detected late
MIN_BEATS_WITHOUT_DRUMS = 32
MIN_SEGMENT_SECONDS, MAX_SEGMENT_SECONDS = 60, 200  # shorter segments are mostly warmup; longer ones use more memory


def transcribe(
    audio: AudioSource | ArrayLike,
    model: StrPath | Graph = DEFAULT_MODEL,
    *,
    sample_rate: float | None = None,
    start: float = 0,
    end: float | None = None,
    parts: bool = False,
    rhythm_model: StrPath | Graph | None = RHYTHM_MODEL,
    progress: Callable[[float], Any] | None = None,
    min_pitch: float | str = 0,
    max_pitch: float | str = 127,
    sensitivity: float = DEFAULT_SENSITIVITY,
    providers: Sequence[str] | None = None,
    threads: int | None = None,
) -> Notes:
    """Transcribe `audio` with `model`, and return its notes; for a solo piano, with key releases and pedals.

    Args:
        audio: A path, a binary file object, or an array of samples.
        model: A zoo name, a model directory, an ONNX or LiteRT file, or "hf://user/name".
        sample_rate: The sample rate in Hz, if `audio` is an array.
        start, end: The range of onsets to keep, in seconds. Times remain relative to the recording's start.
        parts: Whether to separate the notes into "melody", "accompaniment", "bass" and "drums", with chord symbols.
        rhythm_model: Detects the beats and drums; as `model` of `detect_rhythm`. With None, or where the recording has
            no steady pulse, the beats are estimated from the notes.
        progress: Called with the seconds of audio processed since its last call.
        min_pitch, max_pitch, sensitivity, providers: As for `Stream`.
        threads: The thread count. By default a long recording is split across all cores.

    Raises:
        TruncatedError: If the file is corrupt within the range. Its `notes` cover all the decodable audio.

    Example:
        >>> notes = kn.transcribe("examples/clips/ode_to_joy.flac", model="piano")
        >>> [note.name for note in notes[:4]]
        ['E4', 'E4', 'F4', 'G4']
    """
    end = math.inf if end is None else end
    if not 0 <= start < end:
        raise OptionError(f"expected 0 <= start < end, but got start={start} and end={end}")
    cpu_count = threads or os.process_cpu_count() or 1
    seconds = read_duration(Path(audio)) if cpu_count > 1 and isinstance(audio, str | os.PathLike) else 0
    if cpu_count > 1 and sample_rate and hasattr(audio, "shape"):
        seconds = max(audio.shape, default=0) / sample_rate
    seconds = min(seconds, end) - max(start - WARMUP_SECONDS, 0)
    segment_count = cpu_count * math.ceil(seconds / cpu_count / MAX_SEGMENT_SECONDS)
    segment_count = 1 if parts else min(segment_count, int(seconds / MIN_SEGMENT_SECONDS))
    graph = load_graph(model, providers, 1 if threads and segment_count > 1 else threads)
    model_sample_rate, hop = graph.spec.sample_rate, graph.spec.hop
    create_stream = partial(
        Stream, sample_rate=model_sample_rate, min_pitch=min_pitch, max_pitch=max_pitch, sensitivity=sensitivity
    )
    part_transcriber = None
    if parts:
        is_polyphonic_model = model == DEFAULT_MODEL or graph is load_graph(POLYPHONIC_MODEL)
        part_transcriber = PartTranscriber(graph, is_polyphonic_model, create_stream)
    collector, *other_collectors = (
        part_transcriber.collectors if part_transcriber else [NoteCollector(create_stream(graph))]
    )
    # Pairs of a block callback and whether it is thread-safe.
    consumers: list[tuple[Callable[[np.ndarray], None], bool]] = [
        (other_collector.push, True) for other_collector in other_collectors
    ]
    rhythm_detector = None
    if rhythm_model is not None:
        rhythm_graph = load_rhythm_graph(rhythm_model)
        rhythm_detector = RhythmDetector(rhythm_graph, model_sample_rate)
        consumers.append((rhythm_detector.push, rhythm_graph.is_thread_safe))
    piano_detector = PianoDetector()
    consumers.append((piano_detector.push, False))
    first_sample = max(int((start - WARMUP_SECONDS) * model_sample_rate) // hop * hop, 0)
    sample_count, progress = 0, progress or (lambda seconds: None)
    corrupt_intervals: list[CorruptInterval] = []

    def iter_blocks(queues: list[BlockQueue]) -> Iterator[np.ndarray]:
        nonlocal sample_count
        blocks = read_blocks(audio, model_sample_rate, sample_rate, corrupt_intervals)
        for block in align_blocks(blocks, graph.spec.frames_per_run * hop):
            skip_count = min(max(first_sample - sample_count, 0), len(block))
            sample_count += len(block)
            if skip_count:
                progress(skip_count / model_sample_rate)
            for queue in queues:
                queue.push(block[skip_count:])
            yield block[skip_count:]
            if sample_count > (end + POST_ROLL_SECONDS) * model_sample_rate:
                break

    notes = None
    with ExitStack() as stack:
        # The reader runs ahead of the other models by up to one segment for each thread, so that they don't delay it.
        queues, max_pending_seconds = [], cpu_count * MAX_SEGMENT_SECONDS if segment_count > 1 else MIN_SEGMENT_SECONDS
        for consume, is_thread_safe in consumers:
            executor = ThreadPoolExecutor(1) if is_thread_safe and cpu_count > 1 else None
            if executor:
                stack.callback(executor.shutdown, cancel_futures=True)
            queues.append(BlockQueue(consume, executor, max_pending_seconds * model_sample_rate))
        if segment_count > 1 and graph.is_thread_safe:
            segment_and_warmup_lengths = (
                math.ceil(length_seconds * model_sample_rate / hop) * hop
                for length_seconds in (seconds / segment_count + 1, WARMUP_SECONDS)
            )
            segments = split_segments(iter_blocks(queues), *segment_and_warmup_lengths)
            notes = transcribe_segments(segments, partial(create_stream, graph), cpu_count, progress).to_notes()
        else:
            for block in iter_blocks(queues):
                collector.push(block)
                progress(len(block) / model_sample_rate)
        for queue in queues:
            queue.join()
    rhythm = rhythm_detector.finish() if rhythm_detector else None
    shift_seconds = first_sample / model_sample_rate
    processed_seconds = sample_count / model_sample_rate - shift_seconds
    if part_transcriber:
        notes = part_transcriber.finish(rhythm.drum_hits if rhythm else None, processed_seconds)
    elif notes is None:
        notes = collector.finish()
    is_piano = not parts and is_piano_recording(graph, notes, piano_detector)
    notes = _shift_and_crop(notes, shift_seconds, start, end) if start or end < math.inf else notes
    notes = add_releases(notes) if is_piano else notes
    if rhythm and rhythm.beats is not None and notes.full_array:
        has_drums = contains_drums(rhythm.drum_hits, processed_seconds)
        notes = _attach_beats(notes, rhythm.beats.shift_times(shift_seconds), has_drums)
    if parts:
        notes.instrumentation = replace(notes.instrumentation, chords=tuple(notes.chords))
    notes.source = None if hasattr(audio, "read") else (audio, sample_rate)
    if gaps := [gap for gap in corrupt_intervals if gap.start < end and (gap.end is None or gap.end >= start)]:
        error = create_corruption_error(audio, gaps)
        error.notes = notes
        raise error
    if start and start * model_sample_rate >= sample_count:
        raise OptionError(
            f"start is {start:g} s, but the recording lasts only {sample_count / model_sample_rate:.2f} s"
        )
    return notes


def _attach_beats(notes: Notes, beats: BeatGrid, has_drums: bool) -> Notes:
    """Return `notes` with bars from the detected `beats`, or unchanged if the notation model is more reliable.

    That is the case if `has_drums` is false and either there are fewer than `MIN_BEATS_WITHOUT_DRUMS` beats, or the two
    tempo estimates differ by a factor of about two.
    """
    if not has_drums:
        detected_tempo = 60 / float(np.median(np.diff(beats.times)))
        if len(beats) < MIN_BEATS_WITHOUT_DRUMS or 0.9 < abs(math.log2(notes.tempo / detected_tempo)) < 1.1:
            return notes
    note_array, structure = build_detected_score(notes.full_array, beats)
    return Notes(note_array, notes.contour, None, structure, notes.instrumentation)


def _shift_and_crop(notes: Notes, shift: float, start: float, end: float) -> Notes:
    note_array, contour = notes.full_array.map_times(lambda times: (times + shift).round(4)), None
    note_array = note_array.replace(offset=note_array.offset.clip(max=end))[
        (note_array.onset >= start) & (note_array.onset < end)
    ]
    if notes.contour is not None:
        contour_rows = (notes.contour[:] + [shift, 0, 0]).round(4)
        contour = Contour(contour_rows[(contour_rows[:, 0] >= start) & (contour_rows[:, 0] < end)])
    return Notes(note_array, contour, instrumentation=notes.instrumentation)


def transcribe_all(
    paths: Iterable[Path],
    graph: Graph,
    progress: Callable[[float], Any] | None = None,
    threads: int | None = None,
    rhythm_model: StrPath | Graph | None = None,
    **options: Any,
) -> Generator[tuple[Path, Future[Notes]]]:
    """Yield each of `paths` in order, with the future of its `transcribe` call with `graph` and `options`.

    Closing the generator cancels the pending calls.
    """
    cpu_count, paths = threads or os.process_cpu_count() or 1, list(paths)
    pool_size, stop_event = max(min(cpu_count, len(paths)), 1) if graph.is_thread_safe else 1, Event()

    def report_progress(seconds: float) -> None:
        if stop_event.is_set():
            raise CancelledError
        if progress:
            progress(seconds)

    pool = ThreadPoolExecutor(pool_size)  # threads suffice, as ONNX Runtime and FFmpeg release the GIL
    options["rhythm_model"] = rhythm_model
    run_job = partial(transcribe, model=graph, progress=report_progress, threads=cpu_count // pool_size, **options)
    jobs = ((path, pool.submit(run_job, path)) for path in paths)
    try:
        pending_jobs = deque(islice(jobs, 8 * pool_size))  # bounded, as completed results stay in memory
        while pending_jobs:
            yield pending_jobs.popleft()
            pending_jobs.extend(islice(jobs, 1))
    finally:
        stop_event.set()
        pool.shutdown(cancel_futures=True)
