"""Readers and writers of `NAME.notes.csv` and `NAME.f0.csv`.

The readers also accept tables from spreadsheets, Audacity, MAPS and MusicNet.
"""

import csv
import math
import re
from collections.abc import Mapping
from pathlib import Path

from keras_notes.core.contour import Contour
from keras_notes.core.errors import LabelError
from keras_notes.core.notes import Note, Notes, note_to_midi
from keras_notes.core.options import WriteOptions, sanitise_text
from keras_notes.formats.delimited_text import (
    FREQUENCY_UNITS,
    PITCH_UNITS,
    TIME_UNITS,
    VELOCITY_UNITS,
    TableLayout,
    parse_number,
    read_rows,
)

NOTE_LAYOUT = TableLayout(
    {
        "onset": ("onsettime", "onsets", "start", "starttime", "starttimes"),
        "offset": ("offsettime", "offsets", "end", "endtime", "endtimes"),
        "pitch": ("midipitch", "pitchmidi", "midi", "midinote", "note", "notename"),
        "velocity": (),
        "confidence": (),
        "frequency": (),
        "part": (),
        "release": (),
        "duration": ("durations", "dur", "length"),
    },
    required_count=3,
    units={
        **dict.fromkeys(("onset", "offset", "release", "duration"), TIME_UNITS),
        "pitch": PITCH_UNITS,
        "velocity": VELOCITY_UNITS,
        "frequency": FREQUENCY_UNITS,
    },
    substitutes={"offset": "duration"},
)
CONTOUR_LAYOUT = TableLayout(
    {"time": ("times", "seconds", "timestamp"), "frequency": ("f0", "hz", "freq", "frequencyhz"), "confidence": ()},
    required_count=2,
    units={"time": TIME_UNITS, "frequency": FREQUENCY_UNITS},
)
MUSICNET_HEADER = re.compile(rb"start_time\W+end_time\W+instrument\W+note\W+start_beat\W+end_beat\W+note_value", re.I)
MUSICNET_SAMPLE_RATE = 44100  # its times are integer sample counts, although its headings specify no unit
FORMULA_PATTERN = r"'*[-=+@]"  # a matching cell is escaped with an apostrophe, so spreadsheets don't evaluate it
MAX_FREQUENCY_HZ = 20000
ROWS_PER_WRITE = 10000


def write_notes(notes: Notes, path: Path, options: WriteOptions) -> None:
    has_frequency = notes.contour is not None or any(note.frequency for note in notes)
    has_parts = any(note.part for note in notes)
    has_releases = any(note.release is not None for note in notes)
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        optional_headings = ["frequency"] * has_frequency + ["part"] * has_parts + ["release"] * has_releases
        writer.writerow(["onset", "offset", "pitch", "velocity", "confidence", *optional_headings])
        for note in notes:
            row = [
                f"{note.onset:.4f}",
                f"{note.offset:.4f}",
                f"{note.pitch:g}",
                note.velocity,
                f"{note.confidence:.3f}",
            ]
            if has_frequency:
                row.append(f"{note.frequency:.2f}" if note.frequency else "")
            if has_parts:
                row.append(re.sub(f"^(?={FORMULA_PATTERN})", "'", sanitise_text(note.part or "")))
            if has_releases:
                row.append(f"{note.release:.4f}")
            writer.writerow(row)


def write_contour(contour: Contour, path: Path) -> None:
    with path.open("wb") as file:
        file.write(",".join(CONTOUR_LAYOUT.headings).encode() + b"\n")
        for start in range(0, len(contour), ROWS_PER_WRITE):
            rows = contour[start : start + ROWS_PER_WRITE]
            file.write(b"%.4f,%.2f,%.3f\n" * len(rows) % tuple(rows.ravel().tolist()))


def parse_notes(content: bytes, source: str) -> Notes:
    notes = Notes(read_rows(content, source, NOTE_LAYOUT, parse_note))
    if MUSICNET_HEADER.search(content) and not (notes.array.onset % 1 + notes.array.offset % 1).any():
        array = notes.array.map_times(lambda sample_counts: sample_counts / MUSICNET_SAMPLE_RATE)
        return Notes(array, instrumentation=notes.instrumentation)
    return notes


def parse_contour(content: bytes, source: str) -> Contour:
    return Contour(read_rows(content, source, CONTOUR_LAYOUT, parse_contour_row))


def parse_note(fields: Mapping[str, str]) -> Note:
    """Parse a row's `fields`, keyed by column name, into a `Note`. "pitch" is a MIDI number or a note name."""
    onset = parse_number(fields, "onset")
    has_duration = "duration" in fields and "offset" not in fields
    offset = round(onset + parse_number(fields, "duration"), 9) if has_duration else parse_number(fields, "offset")
    velocity = parse_number(fields, "velocity") if fields.get("velocity") else None
    if velocity is not None and not velocity.is_integer():
        raise LabelError(f"expected an integer velocity from 1 to 127, got {velocity}")
    confidence, frequency = parse_number(fields, "confidence", 1.0), parse_number(fields, "frequency", 0)
    named_pitch = note_to_midi(fields.get("pitch", ""))
    pitch = parse_number(fields, "pitch") if named_pitch is None else named_pitch
    pitch = int(pitch) if pitch.is_integer() else pitch
    velocity = None if velocity is None else int(velocity)
    part = re.sub(f"^'(?={FORMULA_PATTERN})", "", fields["part"]) if fields.get("part") else None
    release = parse_number(fields, "release") if fields.get("release") else None
    return Note(onset, offset, pitch, velocity, confidence, frequency if frequency > 0 else None, part, release)


def parse_contour_row(fields: Mapping[str, str]) -> tuple[float, float, float]:
    """Parse `fields` into (time, frequency, confidence). A negative or NaN frequency (unvoiced) becomes 0."""
    time, frequency = parse_number(fields, "time"), parse_number(fields, "frequency")
    confidence = parse_number(fields, "confidence", 1.0)
    if not 0 <= time < math.inf or frequency > MAX_FREQUENCY_HZ or not 0 <= confidence <= 1:
        raise LabelError(
            f"expected seconds >= 0, a frequency up to {MAX_FREQUENCY_HZ} Hz and a confidence from 0 to 1, "
            f"got {time}, {frequency} and {confidence}"
        )
    return time, frequency if frequency > 0 else 0.0, confidence
