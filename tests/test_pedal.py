"""Key releases and the sustain pedal: in note files, and as `transcribe` estimates them."""

import json
from dataclasses import replace

import numpy as np
import pretty_midi
import pytest
from conftest import ODE_PATH, assert_same_notes

import keras_notes as kn
from keras_notes.analysis import piano_detection, releases
from keras_notes.core.constants import SAMPLE_RATE
from keras_notes.core.contour import midi_to_hz
from keras_notes.core.errors import LabelError
from keras_notes.core.note_array import NoteArray
from keras_notes.synthesis.instruments.piano import Piano

ARPEGGIO = (0, 7, 12, 16, 19, 24)
PEDALLED_NOTES = kn.Notes(
    kn.Note(0.5 + 1.5 * bar + 0.25 * step, 2 + 1.5 * bar, root + interval, 70, release=0.7 + 1.5 * bar + 0.25 * step)
    for bar, root in enumerate((48, 41, 43, 45))
    for step, interval in enumerate(ARPEGGIO)
)
PEDAL_TIMES = np.array([(0.6 + 1.5 * bar, 2 + 1.5 * bar) for bar in range(4)])


def get_pedal_times(notes):
    return np.array([(pedal.onset, pedal.offset) for pedal in notes.pedals])


def get_releases(notes):
    return [note.release for note in notes]


@pytest.mark.parametrize("suffix", [".mid", ".csv", ".json"])
def test_releases_and_pedals_round_trip(tmp_path, suffix):
    notes = kn.Notes.load(*PEDALLED_NOTES.save(tmp_path / f"a{suffix}"))
    assert_same_notes(notes, PEDALLED_NOTES)
    for edited_notes in (notes, notes.transpose(2), notes[:], kn.Notes(list(notes))):
        assert get_releases(edited_notes) == pytest.approx(get_releases(PEDALLED_NOTES), abs=0.001)
        assert get_pedal_times(edited_notes) == pytest.approx(PEDAL_TIMES, abs=0.002)


def test_midi_has_note_offs_at_releases_and_cc_64(tmp_path):
    (track,) = pretty_midi.PrettyMIDI(*PEDALLED_NOTES.save(tmp_path / "a.mid")).instruments
    assert [note.duration for note in track.notes] == pytest.approx([0.2] * 24, abs=0.002)
    assert [(change.number, change.value) for change in track.control_changes] == [(64, 127), (64, 0)] * 4


def test_note_that_outlasts_the_pedal_keeps_its_offset_in_midi(tmp_path):
    path = PEDALLED_NOTES.save(tmp_path / "a.json")[0]
    document = json.loads(path.read_text())
    path.write_text(json.dumps(document | {"pedals": document["pedals"][:2]}))
    offsets = kn.Notes.load(*kn.Notes.load(path).save(tmp_path / "a.mid")).array.offset
    # A release within MAX_DAMPING_SECONDS of the offset needs no pedal, and is written.
    assert offsets == pytest.approx([2] * 6 + [3.5] * 6 + [5] * 5 + [4.95] + [6.5] * 5 + [6.45], abs=0.001)


def test_each_part_keeps_its_own_pedal_in_json(tmp_path):
    notes = kn.Notes([kn.Note(0, 3, 80, part="flute"), *(replace(note, part="piano") for note in PEDALLED_NOTES)])
    parts = kn.Notes.load(*notes.save(tmp_path / "a.json")).parts
    assert not parts["flute"].pedals and get_pedal_times(parts["piano"]) == pytest.approx(PEDAL_TIMES)


def test_notes_without_a_pedal_have_no_release(tmp_path):
    notes = kn.Notes.load(*kn.Notes([kn.Note(0, 1, 60)]).save(tmp_path / "a.mid"))
    assert notes[0].release is None and notes.pedals == []
    assert all("release" not in notes.save(tmp_path / name)[0].read_text() for name in ("a.csv", "a.json"))


def test_release_outside_an_edited_note_becomes_its_offset():
    note = kn.Note(1, 3, 60, release=2)
    assert get_releases(kn.Notes([replace(note, offset=1.5), replace(note, onset=4, offset=6)])) == [1.5, 6]


@pytest.mark.parametrize(
    ("pedals", "message"),
    [
        (3, "list of objects"),
        ([{"onset": 1}], "pedal 1: the offset is missing"),
        ([{"onset": 2, "offset": 1}], "onset <= offset"),
        ([{"onset": 1, "offset": 2, "part": "harp"}], "'harp'"),
    ],
)
def test_invalid_json_pedals_raise(tmp_path, pedals, message):
    (tmp_path / "a.json").write_text(json.dumps({"notes": [], "pedals": pedals}))
    with pytest.raises(LabelError, match=message):
        kn.Notes.load(tmp_path / "a.json")


def test_default_model_finds_the_pedal_and_releases_of_a_piano():
    audio = Piano((0,), None).render(np.random.default_rng(0), PEDALLED_NOTES.array, 0, 7 * SAMPLE_RATE)
    notes = kn.transcribe(audio / abs(audio).max(), sample_rate=SAMPLE_RATE, rhythm_model=None)
    assert get_pedal_times(notes) == pytest.approx(PEDAL_TIMES, abs=0.2)
    assert np.median([note.release - note.onset for note in notes]) == pytest.approx(0.22, abs=0.06)


def test_sustained_tones_get_no_releases():
    seconds = np.arange(3 * SAMPLE_RATE) / SAMPLE_RATE
    audio = sum(
        0.1 / harmonic * np.sin(2 * np.pi * harmonic * midi_to_hz(48 + interval) * seconds) * (seconds > 0.3 * step)
        for step, interval in enumerate(ARPEGGIO[:4], 1)
        for harmonic in range(1, 6)
    )
    notes = kn.transcribe(audio, sample_rate=SAMPLE_RATE, rhythm_model=None)
    assert len(notes) >= 3 and set(get_releases(notes)) == {None} and not notes.pedals


def test_piano_model_gives_an_unpedalled_line_releases_and_no_pedal():
    notes = kn.transcribe(ODE_PATH, "piano", rhythm_model=None, start=1, end=5)
    assert notes and not notes.pedals
    assert get_releases(notes) == pytest.approx([note.offset for note in notes], abs=0.081)


def test_releases_do_not_depend_on_the_chunk_size(monkeypatch):
    notes = NoteArray.concatenate(PEDALLED_NOTES.array.shift_times(6 * index) for index in range(20))
    expected, pedals = releases.estimate_releases(notes)
    monkeypatch.setattr(releases, "CHUNK_NOTES", 150)
    assert len(pedals) == 80 and releases.estimate_releases(notes)[0] == pytest.approx(expected)


def test_piano_detector_stores_a_bounded_number_of_excerpts():
    detector = piano_detection.PianoDetector()
    for _ in range(200):
        detector.push(np.ones(50_000, np.float32))
    assert list(detector._excerpts) == list(range(0, 157, 16))
