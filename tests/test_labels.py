"""Parsing and validation of label files."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
import soundfile
from conftest import ODE_PATH, assert_same_notes, get_pitches, load_clips

import keras_notes as kn
from keras_notes.errors import LabelError, LabelWarning
from keras_notes.formats.labels import read_label_file, read_labelled_directory

TWO_NOTES = kn.Notes([kn.Note(0.5, 1.25, 60), kn.Note(1.5, 2.0, 70)])
CONTOUR = [[0, 0, 1], [0.01, 220.5, 1], [0.02, 0, 1]]


@pytest.fixture
def label_directory(tmp_path):
    shutil.copy(ODE_PATH, tmp_path / "take.flac")
    return tmp_path


def read_single_annotation(directory):
    (labels,) = read_labelled_directory(directory).values()
    return labels


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("take.txt", "0.500000\t1.250000\tC4\n\\\t100.0\t900.0\n1.500000\t2.000000\tBb4\n"),  # Audacity
        ("take.txt", "0,500000\t1,250000\t60\n1,500000\t2,000000\t70\n"),
        ("take.txt", "OnsetTime\tOffsetTime\tMidiPitch\r\n0.5\t1.25\t60\r\n\r\n1.5\t2\t70\r\n"),  # MAPS
        ("take.TSV", "Start (s)\tEnd (s)\tNote\n0.5\t1.25\tc4\n1.5\t2\tA#4\n"),
        ("take.csv", "0.5,1.25,60,\n1.5,2,70,\n"),
        ("take.notes.csv", "onset,offset,pitch,note\n0.5,1.25,60,soft\n1.5,2,70,\n"),
    ],
)
def test_timed_note_labels_are_parsed(label_directory, name, text):
    (label_directory / name).write_bytes(text.encode())
    assert kn.Notes(read_single_annotation(label_directory).timed_notes) == TWO_NOTES


@pytest.mark.parametrize("text", ["C4 E4 G4", "\ufeffc4, e4,\r\n\r\ng4\r\n", "# a triad\nC4\tE4\tG4\n", "60 64 67"])
def test_untimed_note_labels_are_parsed(label_directory, text):
    (label_directory / "take.txt").write_bytes(text.encode())
    labels = read_single_annotation(label_directory)
    assert (labels.notes.pitch.tolist(), labels.has_times) == ([60, 64, 67], False)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("take.f0.csv", "time,frequency\n0,0\n0.01,220.5\n0.02,-220\n"),
        ("take.f0.csv", "\ufeffPitch track\n\nTime (s);Frequency (Hz)\n0;0\n0,01;220,5\n;\n0,02;NaN\n"),
        ("take.csv", "0.00,0.0\n0.01,220.5\n0.02,0\n"),
        ("take.csv", "time,frequency,confidence\n0,0,1\n0.01,220.5,1\n0.02,0,1\n"),  # CREPE
        ("take.f0.txt", "  0.00   0\n  0.01   220.5\n  0.02   0\n"),
    ],
)
def test_contour_labels_are_parsed(label_directory, name, text):
    (label_directory / name).write_bytes(text.encode())
    assert np.asarray(read_single_annotation(label_directory).contour).tolist() == CONTOUR


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("take.txt", "C4 E4\nG4 H4\n", "line 2: 'H4' is not a note name"),
        ("take.txt", "0.5\t1.0\tC4\n1.5\t2.0\tchorus\n", "line 2: the pitch 'chorus'"),
        ("take.txt", "Joyful, joyful, we adore thee", "no header line"),
        ("take.txt", "n/a\t1.0\tC4\n1.5\t2.0\tD4\n", "line 1: the onset 'n/a'"),
        ("take.txt", "", "is empty"),
        ("take.f0.csv", "time,frequency\n0,220\n-1,220\n", "line 3: expected seconds"),
    ],
)
def test_invalid_label_error_names_file_and_line(label_directory, name, text, message):
    (label_directory / name).write_text(text)
    with pytest.raises(LabelError, match=f"{name}.*{message}"):
        read_single_annotation(label_directory)


def test_text_file_with_midi_labels_is_accepted_unless_notes_conflict(label_directory):
    TWO_NOTES.save(label_directory / "take.mid")
    for text in ("OnsetTime\tOffsetTime\tMidiPitch\n0.5\t1.1\t60\n1.5\t2.3\t70\n", "Joyful, joyful", "C4 Bb4"):
        (label_directory / "take.txt").write_text(text)
        assert_same_notes(kn.Notes(read_single_annotation(label_directory).timed_notes), TWO_NOTES)
    (label_directory / "take.txt").write_text("C4 B4")
    with pytest.raises(LabelError, match="different notes"):
        read_single_annotation(label_directory)


def test_contour_gap_is_unvoiced():
    contour = kn.Contour([(time / 100, 440) for time in (*range(10), *range(50, 60))])
    assert contour.pitches_at(np.array([0.05, 0.3, 0.555, 2])).tolist() == [69, 0, 69, 0]


@pytest.mark.parametrize(
    ("shift_seconds", "shift_semitones", "message"),
    [(0.2, 0, r"shifted 0\.[12]\d s later"), (-0.15, 0, "earlier"), (0, 2, "2 semitones above"), (0, -12, "12 semi")],
)
def test_misaligned_labels_emit_warning(label_directory, ode_labels, shift_seconds, shift_semitones, message):
    shifted_notes = (
        replace(
            note,
            onset=note.onset + shift_seconds,
            offset=note.offset + shift_seconds,
            pitch=note.pitch + shift_semitones,
        )
        for note in ode_labels
    )
    kn.Notes(shifted_notes).save(label_directory / "take.notes.csv")
    with pytest.warns(LabelWarning, match=f"take.flac: .*{message}"):
        load_clips(label_directory)


def test_transposed_untimed_labels_and_contours_are_reported(label_directory, ode_labels):
    (label_directory / "take.txt").write_text(" ".join(str(pitch + 3) for pitch in get_pitches(ode_labels)))
    with pytest.raises(LabelError, match="3 semitones above"):
        load_clips(label_directory, reject_misaligned=True)
    (label_directory / "take.txt").unlink()
    kn.Contour(kn.transcribe(ODE_PATH, "melody").contour[:] * [1, 2, 1]).save(label_directory / "take.f0.csv")
    with pytest.warns(LabelWarning, match="12 semitones above"):
        load_clips(label_directory)


@pytest.mark.filterwarnings("error::keras_notes.errors.LabelWarning")
def test_correct_labels_emit_no_warning_and_audio_loads_lazily(label_directory, ode_samples, ode_labels):
    ode_labels.save(label_directory / "take.mid")
    (clip,) = load_clips(label_directory)
    assert not isinstance(clip.audio, np.ndarray)
    assert np.array_equal(clip.audio[5000:9000], ode_samples[5000:9000])


def test_untimed_recording_over_duration_limit_is_rejected(tmp_path):
    soundfile.write(tmp_path / "long.wav", np.zeros(61 * 8000), 8000)
    (tmp_path / "long.txt").write_text("C4")
    with pytest.raises(LabelError, match="at most 60 s"):
        load_clips(tmp_path)


@pytest.mark.parametrize("name", ["a.mid", "a.notes.csv", "a.json", "a.f0.csv", "a.txt", "a.tsv"])
def test_fuzzed_files_parse_or_raise_label_error(tmp_path, name):
    path, rng, rejected_count = tmp_path / name, np.random.default_rng(0), 0
    if name in ("a.txt", "a.tsv"):
        path.write_text("0.5\t1\tC4\n1\t2\t62\n" if name == "a.tsv" else "C4 D4\nE4 F#4")
    else:
        kn.Notes(TWO_NOTES, kn.Contour(CONTOUR)).save(path)
    valid_content = path.read_bytes()
    fragments = [
        b"",
        b"\xff",
        b"\0",
        b"\n",
        b'"',
        b",",
        b"-",
        b"nan",
        b"inf",
        b"1e999",
        b"9" * 30,
        b"[",
        b"\t",
        b"\x80",
    ]
    for _ in range(150):
        start = int(rng.integers(len(valid_content)))
        path.write_bytes(
            valid_content[:start]
            + fragments[rng.integers(len(fragments))]
            + valid_content[start + rng.choice([0, 1, 3, 999]) :]
        )
        try:
            assert not read_label_file(path).is_empty
        except LabelError:
            rejected_count += 1
    assert 0 < rejected_count < 150


def test_file_over_size_limit_is_rejected(tmp_path):
    with (tmp_path / "a.mid").open("wb") as file:
        file.truncate(30_000_000)
    with pytest.raises(LabelError, match="limit of 20 MB"):
        read_label_file(tmp_path / "a.mid")
