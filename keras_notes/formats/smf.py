"""Parsing and encoding of the chunks and events of Standard MIDI Files (SMF).

Unneeded data is skipped, as in a MIDI player. mido and symusic each reject or mistime some playable files.
"""

import struct
from collections.abc import Iterator, Sequence

import numpy as np

from keras_notes.core.pedals import CONTROL_CHANGE, SUSTAIN_CONTROLLER

NOTE_OFF, NOTE_ON, CONTROL, PROGRAM, PRESSURE, BEND = 0x80, 0x90, CONTROL_CHANGE, 0xC0, 0xD0, 0xE0
SYSTEM_EXCLUSIVE, ESCAPE, META = 0xF0, 0xF7, 0xFF
TEXT, TRACK_NAME, PORT, END_OF_TRACK = 0x01, 0x03, 0x21, 0x2F
TEMPO, TIME_SIGNATURE, KEY_SIGNATURE = 0x51, 0x58, 0x59
BANK_SELECT, BANK_SELECT_LSB = 0, 32
PEDALS = SUSTAIN_PEDAL, SOSTENUTO_PEDAL = SUSTAIN_CONTROLLER, 66
DRUM_CHANNEL = 9
# The meta event type of each `Message.kind`, or the status byte of a system-exclusive message.
MESSAGE_TYPES = {"text": TEXT, "copyright": 2, "title": TRACK_NAME, "instrument": 4, "lyric": 5, "marker": 6, "cue": 7}
MESSAGE_TYPES |= {"sysex": SYSTEM_EXCLUSIVE}
MESSAGE_KINDS = {message_type: kind for kind, message_type in MESSAGE_TYPES.items()}
PART_KINDS = ("text", "instrument", "lyric")  # those that belong to the part in whose track they are
SYSTEM_DATA_BYTES = {0xF1: 1, 0xF2: 2, 0xF3: 1}  # other system messages have no data bytes
MAX_DELTA_TICKS = (1 << 28) - 1  # the largest four-byte variable-length quantity
FILE_HEADER = struct.Struct(">4sIHHh")
CHUNK_HEADER = struct.Struct(">4sI")

# (tick, status, data byte, data byte), or (tick, status, meta type or SYSTEM_EXCLUSIVE, content)
type Event = tuple[int, int, int, int | bytes]


def decode_text(content: bytes) -> str:
    """Decode a text event. The standard specifies no encoding: most programs use Latin-1, and newer ones UTF-8."""
    try:
        return content.decode()
    except UnicodeDecodeError:
        return content.decode("latin-1")


def encode_text(text: str) -> bytes:
    return text.encode("latin-1" if max(text, default="") <= "\xff" else "utf-8")


def split_tracks(content: bytes) -> tuple[int, int, list[bytes]]:
    """Return the format (0, 1 or 2), the ticks per quarter note and each track's bytes from the SMF `content`."""
    position = max(content.find(b"MThd"), 0) if content.startswith(b"RIFF") else 0
    if not content.startswith(b"MThd", position):
        raise ValueError("missing MThd header")
    _, length, file_format, track_count, ticks_per_quarter = FILE_HEADER.unpack_from(content, position)
    position += CHUNK_HEADER.size + length
    tracks: list[bytes] = []
    while len(tracks) < track_count:
        chunk_type, length = CHUNK_HEADER.unpack_from(content, position)
        position += CHUNK_HEADER.size + length
        if chunk_type == b"MTrk":
            tracks.append(content[position - length : position])
        if position > len(content):
            raise ValueError(f"unexpected end of data: expected {position} bytes, got {len(content)}")
    return file_format, ticks_per_quarter, tracks


def read_events(track: bytes, start_tick: int = 0) -> Iterator[Event]:
    """Yield the channel messages, meta events and system-exclusive messages of `track`."""
    position, tick, running_status = 0, start_tick, 0
    while position < len(track):
        delta_ticks, position = _read_varint(track, position)
        tick += delta_ticks
        status = track[position] if track[position] & 0x80 else running_status
        position += track[position] >> 7
        if not status:
            raise ValueError("a track begins with a data byte; expected a status byte")
        if status < SYSTEM_EXCLUSIVE:
            running_status, size = status, 1 if status & 0xF0 in (PROGRAM, PRESSURE) else 2
            yield tick, status, min(track[position], 127), min(track[position + size - 1], 127)
        elif status == META:
            meta_type = track[position]
            size, position = _read_varint(track, position + 1)
            yield tick, META, meta_type, track[position : position + size]
            if meta_type == END_OF_TRACK and not any(track[position:]):  # padding may follow
                return
        elif status in (SYSTEM_EXCLUSIVE, ESCAPE):
            size, position = _read_varint(track, position)
            if status == SYSTEM_EXCLUSIVE:
                yield tick, status, status, track[position : position + size]
        else:
            size = SYSTEM_DATA_BYTES.get(status, 0)
        position += size


def _read_varint(track: bytes, position: int) -> tuple[int, int]:
    """Return the variable-length quantity at `position`, and the position after it."""
    value = 0
    for index in range(position, position + 5):
        value = value << 7 | track[index] & 0x7F
        if track[index] < 0x80:
            return value, index + 1
    raise ValueError(f"the variable-length quantity at track byte {position} exceeds 5 bytes")


def encode_message(message_type: int, content: bytes) -> bytes:
    """Encode a meta event, or a system-exclusive message if `message_type` is SYSTEM_EXCLUSIVE."""
    size = len(content)
    varint = bytes([*(0x80 | size >> shift & 0x7F for shift in (21, 14, 7) if size >> shift), size & 0x7F])
    return bytes([META] * (message_type != SYSTEM_EXCLUSIVE) + [message_type]) + varint + content


def encode_track(messages: Sequence[tuple[int, bytes]], events: np.ndarray | None = None) -> bytes:
    """Encode a track chunk. At one tick, `messages` come first, and both inputs keep their order.

    Events are encoded from arrays, because one object per event takes ten times the time and memory.

    Args:
        messages: Pairs of a tick and the result of `encode_message`.
        events: Rows of a tick, a status byte and two data bytes.
    """
    events = np.zeros((0, 4), int) if events is None else events
    end_tick = max([int(events[:, 0].max(initial=0)), *(tick for tick, _ in messages)])
    messages = [*messages, *((tick, encode_message(TEXT, b"")) for tick in range(0, end_tick, MAX_DELTA_TICKS)[1:])]
    rows = np.r_[np.array([(tick, 0, 0, 0) for tick, _ in messages], int).reshape(-1, 4), events]
    sort_order = np.argsort(rows[:, 0], kind="stable")
    rows = rows[sort_order]
    varint_digits = np.diff(rows[:, 0], prepend=0)[:, None] >> [21, 14, 7, 0]
    byte_table = np.c_[(varint_digits & 0x7F | [0x80, 0x80, 0x80, 0]).astype(np.uint8), rows[:, 1:].astype(np.uint8)]
    is_event = sort_order >= len(messages)
    has_second_byte = is_event & ~np.isin(rows[:, 1] & 0xF0, (PROGRAM, PRESSURE))
    is_written = np.c_[varint_digits[:, :3] > 0, np.ones(len(rows), bool), is_event, is_event, has_second_byte]
    content, split_offsets = (
        byte_table[is_written].tobytes(),
        [0, *np.cumsum(is_written.sum(axis=1))[~is_event].tolist()],
    )
    segments = [
        content[split_offsets[i] : split_offsets[i + 1]] + messages[index][1]
        for i, index in enumerate(sort_order[~is_event])
    ]
    content = b"".join([*segments, content[split_offsets[-1] :], b"\0", encode_message(END_OF_TRACK, b"")])
    return CHUNK_HEADER.pack(b"MTrk", len(content)) + content


def encode_file(ticks_per_quarter: int, tracks: Sequence[bytes]) -> bytes:
    return FILE_HEADER.pack(b"MThd", 6, 1, len(tracks), ticks_per_quarter) + b"".join(tracks)
