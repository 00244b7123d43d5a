"""A track's decoded frames, and detection of the gaps between them."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO, Any

from keras_notes.audio import headers

UNTIMED_FORMATS = ("mp3", "aac")  # raw frames without timestamps; FFmpeg derives times by counting
# These formats have no pauses, so a gap of more samples than this is corruption. Vorbis times may be off by a block.
GAPLESS_FORMATS = {"ogg": 2048, "flac": 16}
MAX_JITTER_SECONDS = 0.1  # the timestamp error of phones and browsers
RESET_SECONDS = 1.0  # a timestamp that goes back this far starts a new timeline
DECAY_FACTOR = 0.97  # per frame, in the moving average of the bit rate
MAX_GAP_SECONDS = 3600


@dataclass(frozen=True)
class AudioGap:
    """Missing audio: either corruption or an intentional pause."""

    seconds: float
    is_corruption: bool = True
    last_valid_byte: int | None = None  # set only if the rest of the file is unreadable


def read_frames(container: Any, stream: Any, file: IO[bytes]) -> Iterator[Any]:
    """Yield the decoded frames of `stream` in order, with an `AudioGap` wherever audio is missing."""
    import av

    is_untimed = container.format.name in UNTIMED_FORMATS
    detector = _ByteGapDetector(file) if is_untimed else _TimestampGapDetector(container)
    if container.format.name == "flac":
        stream.codec_context.options = {"err_detect": "crccheck+explode"}
    last_byte = 0
    try:
        for packet in container.demux(stream):
            if not detector.accept_packet(packet):
                continue
            try:
                frames = packet.decode()
            except av.FFmpegError:
                detector.has_error = True
                continue
            last_byte = packet.pos or last_byte
            for frame in frames:
                if audio_gap := detector.detect_gap(packet, frame):
                    yield audio_gap
                yield frame
    except av.FFmpegError:
        detector.has_error = True
    else:
        detector.has_error &= not is_untimed  # tags and padding follow the last frame
    if detector.has_error:
        yield AudioGap(0, last_valid_byte=last_byte)


class _TimestampGapDetector:
    """Detects gaps from the frames' timestamps."""

    def __init__(self, container: Any) -> None:
        self.has_error = False  # since the last frame
        self._max_gap_samples = GAPLESS_FORMATS.get(container.format.name)
        # Audio may start after the video. In an audio-only file, time 0 is the first frame.
        starts_late = len(container.streams) > 1 and container.start_time is not None
        self._expected_time: float | None = container.start_time / 1e6 if starts_late else None
        self._has_started = False

    def accept_packet(self, packet: Any) -> bool:
        return True

    def detect_gap(self, packet: Any, frame: Any) -> AudioGap | None:
        time, has_error, has_started = frame.time, self.has_error, self._has_started
        self.has_error, self._has_started = False, True
        gap_seconds = 0 if time is None or self._expected_time is None else time - self._expected_time
        if self._expected_time is None or not -RESET_SECONDS < gap_seconds < MAX_GAP_SECONDS:
            self._expected_time, gap_seconds, has_error = time or 0, 0, has_error or gap_seconds > 0
        max_jitter = self._max_gap_samples / frame.sample_rate if self._max_gap_samples else MAX_JITTER_SECONDS
        audio_gap = None
        if has_error or gap_seconds > (max_jitter if has_started else 0.005):
            is_corruption = has_error or bool(self._max_gap_samples and has_started)
            audio_gap = AudioGap(max(gap_seconds, 0), is_corruption)
            self._expected_time += audio_gap.seconds
        self._expected_time += frame.samples / frame.sample_rate
        return audio_gap


class _ByteGapDetector:
    """Detects gaps from non-tag bytes between valid frames, and converts them to seconds by the average bit rate."""

    def __init__(self, file: IO[bytes]) -> None:
        self.has_error = False
        self._file = file
        self._next_byte: int | None = None  # after the last valid frame and any tags that follow it
        self._follows_tag = False
        self._byte_sum = self._seconds_sum = 0.0  # exponentially decaying sums over the valid frames

    def accept_packet(self, packet: Any) -> bool:
        """Return whether `packet` starts with a frame. FFmpeg prepends any bytes between two frames to the second."""
        if not packet.size or self._next_byte is None:
            return True
        is_frame = memoryview(packet)[0] == 0xFF
        if not is_frame or packet.pos != self._next_byte:
            tags_end = headers.skip_tags(self._file, self._next_byte)
            self._next_byte, self._follows_tag = tags_end, self._follows_tag or tags_end > self._next_byte
        return is_frame and (packet.pos or 0) >= self._next_byte

    def detect_gap(self, packet: Any, frame: Any) -> AudioGap | None:
        follows_tag, self._follows_tag, self.has_error = self._follows_tag, False, False
        if packet.pos is None:
            return None
        skipped_bytes = 0 if self._next_byte is None else packet.pos - self._next_byte
        frame_seconds = frame.samples / frame.sample_rate
        self._next_byte = packet.pos + packet.size
        self._byte_sum = DECAY_FACTOR * self._byte_sum + packet.size
        self._seconds_sum = DECAY_FACTOR * self._seconds_sum + frame_seconds
        if skipped_bytes <= 0:
            return None
        if follows_tag:  # only the frame in the tag's packet is lost
            return AudioGap(frame_seconds, is_corruption=False)
        return AudioGap(skipped_bytes * self._seconds_sum / self._byte_sum)
