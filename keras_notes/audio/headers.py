"""Header parsing for what FFmpeg doesn't report: truncation, and the offsets of tags and chained streams."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any

UNKNOWN_SIZES = (range(0x7FFF0000, 0x80010000), range(0xFFFF0000, 1 << 32))  # placeholders in piped output
TOLERANCE_SECONDS = 0.25
TOLERANCE_BYTES = 64
MAX_WAV_CHUNKS = 64  # before a WAV's samples
OGG_MAGIC = b"OggS\0"
OGG_FIRST_PAGE_FLAG = 2
OGG_LAST_PAGE_FLAG = 4
MAX_OGG_PAGE_BYTES = 1 << 16


def inspect_length(file: IO[bytes]) -> tuple[bool, bool]:
    """Return whether `file` is truncated, and whether it is a WAV whose samples exceed the declared length."""
    if not _is_seekable(file):
        return False, False
    with _preserve_position(file) as start_offset:
        header, file_size = file.read(1 << 13), file.seek(0, os.SEEK_END)
        if header.startswith(b"RIFF"):
            return _inspect_wav(file, start_offset, file_size)
        if header.startswith(b"RF64"):
            return start_offset + int.from_bytes(header[20:28], "little") > file_size + TOLERANCE_BYTES, False
        if header.startswith(b"caff") and (data_offset := header.find(b"data\0\0")) > 0:
            data_size = int.from_bytes(header[data_offset + 4 : data_offset + 12], "big")
            return start_offset + data_offset + data_size > file_size + TOLERANCE_BYTES, False
        if header.startswith(OGG_MAGIC):
            tail = _peek_bytes(file, max(file_size - MAX_OGG_PAGE_BYTES, start_offset), MAX_OGG_PAGE_BYTES)
            _, marker, page = tail.rpartition(OGG_MAGIC)
            return bool(marker) and not (page and page[0] & OGG_LAST_PAGE_FLAG), False
    return False, False


def is_empty(file: IO[bytes]) -> bool:
    if not _is_seekable(file):
        return False
    with _preserve_position(file):
        return not file.seek(0, os.SEEK_END)


def _inspect_wav(file: IO[bytes], start: int, size: int) -> tuple[bool, bool]:
    position = start + 12
    for _ in range(MAX_WAV_CHUNKS):
        chunk_id, chunk_size = _read_chunk_header(file, position)
        position += 8 + chunk_size + chunk_size % 2
        if chunk_id == b"data" and not any(chunk_size in sizes for sizes in UNKNOWN_SIZES):
            # If the header is correct, a tag follows, or a chunk that fits in the file.
            chunk_id, chunk_size = _read_chunk_header(file, position)
            is_chunk = chunk_id.replace(b" ", b"a").replace(b"_", b"a").isalnum() and position + chunk_size <= size
            is_header_valid = is_chunk or size - position <= 4096 or skip_tags(file, position) > position
            return position > size + TOLERANCE_BYTES, not is_header_valid
    return False, False


def _read_chunk_header(file: IO[bytes], position: int) -> tuple[bytes, int]:
    header = _peek_bytes(file, position, 8)
    return header[:4], int.from_bytes(header[4:], "little")


def skip_tags(file: IO[bytes], position: int) -> int:
    """Return the offset of the first byte at or after `position` that is not in an ID3 or APE tag."""
    while True:
        header = _peek_bytes(file, position, 32)
        if header.startswith(b"TAG"):
            position += 128
        elif header.startswith((b"ID3\2", b"ID3\3", b"ID3\4")):
            position += 10 + sum(byte << 7 * index for index, byte in enumerate(header[9:5:-1]))
        elif header.startswith(b"APETAGEX"):
            position += 32 + int.from_bytes(header[12:16], "little")
        else:
            return position


def is_adts_aac(file: IO[bytes]) -> bool:
    return int.from_bytes(_peek_bytes(file, skip_tags(file, 0), 2)) & 0xFFF6 == 0xFFF0


def find_next_ogg_stream(file: IO[bytes], position: int) -> int | None:
    """Return the offset of the next chained Ogg stream within three pages after `position`, or None."""
    index = _peek_bytes(file, position + 1, 3 * MAX_OGG_PAGE_BYTES).find(OGG_MAGIC + bytes([OGG_FIRST_PAGE_FLAG]))
    return None if index < 0 else position + 1 + index


def get_declared_seconds(container: Any, stream: Any) -> float:
    """Return a lower bound on the duration of `stream` from its header, or 0 if FFmpeg only estimates it."""
    format_names = set(container.format.name.split(","))
    seconds = float((stream.duration or 0) * stream.time_base)
    if "mp3" in format_names:  # only a Xing header can declare more bytes than the file has
        declared_bytes = seconds * (stream.codec_context.bit_rate or 0) / 8
        return seconds - TOLERANCE_SECONDS if stream.start_time and declared_bytes > 1.001 * container.size > 0 else 0
    if seconds and format_names & {"aiff", "flac", "mp4", "w64"}:
        return seconds - TOLERANCE_SECONDS
    if "matroska" in format_names and len(container.streams) == 1:
        return ((container.duration or 0) - (container.start_time or 0)) / 1e6 - TOLERANCE_SECONDS
    return 0


def _peek_bytes(file: IO[bytes], position: int, size: int) -> bytes:
    """Read `size` bytes at `position` and restore the file position. Return no bytes for a pipe."""
    if not _is_seekable(file):
        return b""
    with _preserve_position(file):
        file.seek(position)
        return file.read(size)


def _is_seekable(file: IO[bytes]) -> bool:
    return hasattr(file, "seekable") and file.seekable()


@contextmanager
def _preserve_position(file: IO[bytes]) -> Iterator[int]:
    position = file.tell()
    try:
        yield position
    finally:
        file.seek(position)
