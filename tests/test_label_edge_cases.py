"""Edge cases in MIDI and CSV parsing."""

import struct

import numpy as np
import pytest

import keras_notes as kn
from keras_notes.errors import LabelError

SINGLE_NOTE_EVENTS = "60 903c50  60 803c00"  # 0x60 ticks = 0.5 s
SINGLE_NOTE_ROW = (0.5, 1, 60)


def build_midi(*tracks, extra_chunk=b""):
    contents = [bytes.fromhex(track + "00 ff2f00") for track in tracks]
    header = b"MThd" + struct.pack(">IHHH", 6, 1, len(tracks), 96)
    return header + extra_chunk + b"".join(b"MTrk" + struct.pack(">I", len(content)) + content for content in contents)


def wrap_in_riff(content):
    return b"RIFF" + struct.pack("<I", len(content) + 12) + b"RMIDdata" + struct.pack("<I", len(content)) + content


def write_and_load_rows(path, content):
    path.write_bytes(content)
    return [(note.onset, note.offset, note.pitch) for note in kn.Notes.load(path)]


MIDI_FILES = {
    "a key of nine flats": (build_midi("00 ff5902 f705" + SINGLE_NOTE_EVENTS), [SINGLE_NOTE_ROW]),
    "a data byte over 127": (build_midi("00 b00aff" + SINGLE_NOTE_EVENTS), [SINGLE_NOTE_ROW]),
    "system messages": (build_midi("00 f702fafb  00 f0037e7ff7  00 fe" + SINGLE_NOTE_EVENTS), [SINGLE_NOTE_ROW]),
    "an unknown chunk type": (build_midi(SINGLE_NOTE_EVENTS, extra_chunk=b"XFKM\0\0\0\3abc"), [SINGLE_NOTE_ROW]),
    "a RIFF wrapper": (wrap_in_riff(build_midi(SINGLE_NOTE_EVENTS)), [SINGLE_NOTE_ROW]),
    "bytes after the last track": (build_midi(SINGLE_NOTE_EVENTS) + b"\x1a" * 30, [SINGLE_NOTE_ROW]),
    "an unknown meta event": (build_midi("30 ff4b0161  30 903c50  60 803c00"), [SINGLE_NOTE_ROW]),
    "running status across a meta event": (build_midi("60 903c50  30 ff010161  30 3c00"), [SINGLE_NOTE_ROW]),
    "all notes off": (build_midi("60 903c50  60 b07b00  60 b00740"), [SINGLE_NOTE_ROW]),
    "all notes off on another track": (build_midi("60 903c50  8300 ff010161", "8140 b07b00"), [SINGLE_NOTE_ROW]),
    "all notes off with sustain pedal on": (build_midi("00 b0407f  60 903c50  60 b07b00  60 b04000"), [(0.5, 1.5, 60)]),
    "all sound off with sustain pedal on": (
        build_midi("00 b0407f  60 903c50  60 b07800  60 b04000"),
        [SINGLE_NOTE_ROW],
    ),
    "missing note-off": (build_midi("60 903c50  00 904050  60 804000"), [SINGLE_NOTE_ROW, (0.5, 1, 64)]),
    "note-on before the previous note-off": (
        build_midi("60 903c50  60 903c50  02 803c00  5e 903c50  02 803c00  5e 803c00"),
        [SINGLE_NOTE_ROW, (1, 1.5, 60), (1.5, 2, 60)],
    ),
    "two note-ons and one note-off": (
        build_midi("60 903c50  60 903c50  60 803c00  60 903c50  60 803c00"),
        [SINGLE_NOTE_ROW, (1, 1.5, 60), (2, 2.5, 60)],
    ),
}


@pytest.mark.parametrize("case_name", MIDI_FILES)
def test_irregular_midi_files_are_parsed(tmp_path, case_name):
    content, expected_rows = MIDI_FILES[case_name]
    assert write_and_load_rows(tmp_path / "a.mid", content) == expected_rows


@pytest.mark.parametrize(
    "text",
    [
        "Start (ms),End (ms),Pitch (Hz)\n500,1000,110\n",
        "Start (ms),End (ms),Pitch\n500.000,1000.000,45\n",
        "onset_ms;offset_s;pitch_hz\n500;1,0;110,0\n",
        "Onset in ms\tOffset [milliseconds]\tPitch (MIDI number)\n500\t1000\t45\n",
        "onset,duration,pitch\n0.5,0.5,45\n",
        "Pitch;Length (ms);Start (in sec.);Velocity (0 - 127)\nA2;500;0,5;64\n",
        "onset,Duration (beats),offset,pitch\n0.5,4,1,45\n",
        "start_time,end_time,instrument,note,start_beat,end_beat,note_value\n22050,44100,1,45,1.0,0.5,Eighth\n",
        "start_time,end_time,instrument,note,start_beat,end_beat,note_value\n0.5,1,1,45,1.0,0.5,Eighth\n",
        'onset,offset,pitch,comment\n0.5,1,A2,"soft,\nthen louder"\n',
    ],
)
def test_column_units_are_converted(tmp_path, text):
    assert write_and_load_rows(tmp_path / "a.csv", text.encode()) == [(0.5, 1, 45)]


def test_repeated_header_changes_units_of_following_rows(tmp_path):
    text = b"Start (s),End (s),Pitch\n0.5,1,60\nStart (ms),End (ms),Pitch\n1000,1500,62\n"
    assert write_and_load_rows(tmp_path / "a.csv", text) == [SINGLE_NOTE_ROW, (1, 1.5, 62)]


@pytest.mark.parametrize("name", ['Violin, "solo"', "2", "Flûte; 1|2", "=A1+1", "'=quoted", "'cello"])
def test_part_names_round_trip_and_stay_text(tmp_path, name):
    kn.Notes([kn.Note(0, 1, 40, part="Bass"), kn.Note(0, 1, 60, part=name)]).save(tmp_path / "a.csv")
    assert list(kn.Notes.load(tmp_path / "a.csv").parts) == ["Bass", name]
    text = (tmp_path / "a.csv").read_text(encoding="utf-8")
    assert text.startswith("onset,offset,pitch,velocity,confidence,part\n0.0000,1.0000,40,,1.000,Bass\n")
    assert ",=" not in text


def test_contour_units_are_converted(tmp_path):
    (tmp_path / "a.f0.csv").write_text("Time (ms),Frequency (kHz)\n10,0.22\n")
    assert np.asarray(kn.Contour.load(tmp_path / "a.f0.csv")).tolist() == [[0.01, 220, 1]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("Start (beats),End (beats),Pitch\n1,2,60", "line 1: .* is in 'beats'"),
        ("Start (ms);End (ms);Pitch\n1.250;2.000;60", "'1.250' ms may have a decimal mark or a thousands separator"),
        ("Start (min.sec),End (min.sec),pitch\n1.30,1.31,60", "line 1: .* is in 'min.sec'"),
        ("Start (min:sec),End (min:sec),pitch\n1:30,1:31,60", "line 1: .* is in 'min:sec'"),
        ("Start (10 ms),End (10 ms),pitch\n50,100,60", "line 1: .* is in '10 ms'"),
        ("onset,Duration (1/100 s),pitch\n1,50,60", "line 1: .* is in '1/100 s'"),
        ("Start (s ms),End (s ms),pitch\n1,2,60", "line 1: .* is in 's ms'"),
        ("onset,offset,Pitch (cents from 440 Hz)\n1,2,100", "line 1: .* is in 'cents from 440 hz'"),
        ("onset,offset,Pitch (piano key)\n1,2,40", "line 1: .* is in 'piano key'"),
        ("onset,offset,pitch,Velocity (%)\n1,2,60,50", "line 1: .* is in '%'"),
        ("Start (ms),End,Pitch\n500,1000,60", r"line 1: 'Start \(ms\)' has a unit, but 'End' has none"),
        ("onset,release,pitch\n1,2,60", "line 1: the header .* has no column for offset or duration$"),
        ("Take 1\nonset,pitch\n1,60", "line 2: the header .* has no column for offset or duration$"),
        ("start_10ms,end_10ms,pitch\n1,2,60", "line 1: .*start_10ms.* has no column for onset, offset or duration$"),
        ("onset_ticks,offset_ticks,pitch\n1,2,60", "line 1: .* is in 'ticks'"),
        ("onset,offset,Pitch (cents)\n1,2,60", "line 1: .* is in 'cents'"),
        ('onset,offset,pitch,comment\n1,2,60,"soft\n2,3,62,\n3,4,64,', "line 2: a quotation mark is left open"),
        ('onset,offset,pitch,comment\n1,2,60,\n2,3,62,"soft\n3,4,64,loud"', "line 3: a quotation mark is left open"),
    ],
)
def test_ambiguous_tables_are_rejected(tmp_path, text, message):
    with pytest.raises(LabelError, match=message):
        write_and_load_rows(tmp_path / "a.csv", text.encode())
