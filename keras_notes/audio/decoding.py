"""Decoding of a file's default audio track, at its presentation timestamps."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np

from keras_notes.audio import headers
from keras_notes.audio.frames import AudioGap, read_frames
from keras_notes.audio.samples import BLOCK_SAMPLES, to_mono
from keras_notes.core.errors import AudioError, TruncatedError, format_list
from keras_notes.core.files import StrPath

type AudioSource = StrPath | IO[bytes]
type Block = tuple[np.ndarray, float]  # mono samples, and their rate

# With a file object and no protocols, a playlist with an audio suffix can open no other file. Probing a WAV's first
# packets for an embedded codec would take as long as transcribing a second of it.
FFMPEG_OPTIONS = {"protocol_whitelist": "none", "max_probe_packets": "1"}
MAX_AMPLITUDE = 16  # float samples may exceed full scale, and some programs use the integer scale
OUTLIER_RATIO = 1000  # an outlier's minimum ratio to the 99th percentile of its block
MERGE_GAP_SECONDS = 0.5  # corrupt intervals that are closer than this are merged
MAX_LISTED_GAPS = 5


@dataclass(frozen=True)
class CorruptInterval:
    """An unreadable interval, in seconds. If `end` is None, the file is truncated at `start`."""

    start: float
    end: float | None = None


def create_corruption_error(source: Any, intervals: list[CorruptInterval]) -> TruncatedError:
    formatted_intervals = [
        f"{interval.start:.2f} to {interval.end:.2f} s" for interval in intervals if interval.end is not None
    ]
    messages = (
        [f"damaged at {format_list(formatted_intervals, MAX_LISTED_GAPS)}, which counts as silence"]
        if formatted_intervals
        else []
    )
    if intervals[-1].end is None:
        messages.append(f"truncated or damaged; only its first {intervals[-1].start:.2f} s could be read")
    return TruncatedError(f"{_get_source_name(source)}: {'; '.join(messages)}")


def decode_blocks(source: AudioSource, intervals: list[CorruptInterval]) -> Iterator[Block]:
    """Yield the mono blocks of `source`. Corrupt audio is replaced by silence and recorded in `intervals`."""
    import av

    try:
        with ExitStack() as stack:
            file = stack.enter_context(open(source, "rb")) if isinstance(source, str | os.PathLike) else source
            yield from _decode_file(file, intervals)
    except av.FFmpegError as error:
        message = f"not a readable audio file, or a truncated one ({error.strerror})"
        raise AudioError(f"{_get_source_name(source)}: {message}") from error
    except (OSError, ValueError) as error:
        raise AudioError(f"{_get_source_name(source)}: {getattr(error, 'strerror', None) or error}") from error


def read_duration(path: Path) -> float:
    """Return the duration in seconds from the header of `path`, or 0 if it is unknown."""
    import av

    with suppress(av.FFmpegError, OSError, ValueError):
        if path.is_file():  # a pipe can be read only once
            with path.open("rb") as file, _open_container(file) as container:
                return (container.duration or 0) / 1e6
    return 0


def _decode_file(file: IO[bytes], intervals: list[CorruptInterval]) -> Iterator[Block]:
    assembler = _BlockAssembler(intervals)
    is_truncated, exceeds_header_length = headers.inspect_length(file)
    options = {"ignore_length": str(int(exceeds_header_length))}
    if headers.is_adts_aac(file):  # its parser would hide the bytes that were skipped
        options["fflags"] = "noparse+nofillin"
    first_byte: int | None = 0
    while first_byte is not None:  # repeats only for a chained Ogg whose streams differ in format
        with _open_container(file, skip_initial_bytes=str(first_byte), **options) as container:
            if not (stream := container.streams.best("audio")):
                raise AudioError("the file has no audio track")
            declared_seconds, final_gap = headers.get_declared_seconds(container, stream), None
            for frame_or_gap in read_frames(container, stream, file):
                if isinstance(frame_or_gap, AudioGap) and frame_or_gap.last_valid_byte is not None:
                    final_gap = frame_or_gap
                else:
                    yield from assembler.add(frame_or_gap)
            yield from assembler.flush()
            search_start = max(final_gap.last_valid_byte or 0, first_byte) if final_gap else None
            first_byte = None if search_start is None else headers.find_next_ogg_stream(file, search_start)
            if first_byte:
                file.seek(0)
            elif final_gap and declared_seconds <= 0:  # an error after the declared duration is only a trailing tag
                is_truncated = True
    if not assembler.seconds:
        raise AudioError("the file contains no decodable audio")
    if is_truncated or assembler.seconds < declared_seconds:
        intervals.append(CorruptInterval(assembler.seconds))


class _BlockAssembler:
    """Regroups frames of any format into mono blocks, and fills gaps with silence."""

    def __init__(self, intervals: list[CorruptInterval]) -> None:
        self.seconds = 0.0  # the total duration of the blocks so far
        self._corrupt_intervals = intervals
        self._converter: Any = None
        self._sample_rate = 16000  # for silence before the first frame

    def add(self, item: Any) -> Iterator[Block]:
        if isinstance(item, AudioGap):
            yield from self.flush()
            if item.is_corruption:
                self._record_corruption(self.seconds, self.seconds + item.seconds)
            silence_samples = round(item.seconds * self._sample_rate)
            for start in range(0, silence_samples, BLOCK_SAMPLES):
                yield np.zeros(min(silence_samples - start, BLOCK_SAMPLES), np.float32), self._sample_rate
            self.seconds += silence_samples / self._sample_rate
            return
        try:
            blocks = self._converter.resample(item) if self._converter else None
        except ValueError:  # the format has changed
            yield from self.flush()
            blocks = None
        if blocks is None:
            import av

            # Keep the channel layout, as FFmpeg's downmix changes the level.
            self._converter = av.AudioResampler(format="flt", frame_size=BLOCK_SAMPLES)
            self._sample_rate = item.sample_rate
            blocks = self._converter.resample(item)
        for block in blocks:
            yield self._to_mono(block)

    def flush(self) -> Iterator[Block]:
        converter, self._converter = self._converter, None
        for block in converter.resample(None) if converter else ():
            yield self._to_mono(block)

    def _to_mono(self, block: Any) -> Block:
        samples, channel_count = block.to_ndarray()[0], block.layout.nb_channels
        if not -MAX_AMPLITUDE < samples.min() <= samples.max() < MAX_AMPLITUDE:
            # Zero the outliers: one would raise RelativeLevel's reference peak and mask the following seconds.
            magnitudes = np.nan_to_num(abs(samples), nan=np.inf, posinf=np.inf)
            valid_magnitudes = magnitudes[(magnitudes > 0) & (magnitudes < 2**32)]
            percentile_99 = float(np.quantile(valid_magnitudes, 0.99, method="lower")) if len(valid_magnitudes) else 0
            is_outlier = magnitudes > max(OUTLIER_RATIO * percentile_99, MAX_AMPLITUDE)
            for time in (self.seconds + np.flatnonzero(is_outlier) // channel_count / self._sample_rate).tolist():
                self._record_corruption(time, time + 1 / self._sample_rate)
            samples = np.where(is_outlier, 0, samples)
        self.seconds += block.samples / self._sample_rate
        return to_mono(samples, channel_count), self._sample_rate

    def _record_corruption(self, start: float, end: float) -> None:
        if self._corrupt_intervals and start - (self._corrupt_intervals[-1].end or 0) < MERGE_GAP_SECONDS:
            start = self._corrupt_intervals.pop().start
        self._corrupt_intervals.append(CorruptInterval(start, end))


def _open_container(file: IO[bytes], **options: str) -> Any:
    import av

    if headers.is_empty(file):  # FFmpeg would seek before the start, and PyAV would print that error later
        raise AudioError("the file is empty")
    return av.open(file, "r", options=FFMPEG_OPTIONS | options)


def _get_source_name(source: Any) -> Any:
    return source if isinstance(source, str | os.PathLike) else getattr(source, "name", "the file object")
