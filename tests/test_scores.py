"""Scores of piano performances: staves, pedal marks, dynamics, staccato, clefs and octave signs."""

import re
from dataclasses import replace
from xml.etree import ElementTree

import music21
import numpy as np
import pretty_midi
import pytest
import verovio
from test_musicxml import format_note, format_words, load_parts
from test_notation import ODE_TUNE, perform_tune

import keras_notes as kn
from keras_notes.cli import main
from keras_notes.core.options import WriteOptions
from keras_notes.errors import OptionError
from keras_notes.formats import engraving, png

BEAT_SECONDS = 0.6
RHYTHM_OPTIONS = {"tempo": 100, "time_signature": "4/4", "key": "C"}
RUN = "C5:1/4 D5:1/4 E5:1/4 F5:1/4 G5:1/4 F5:1/4 E5:1/4 D5:1/4 " * 2
PEDAL_BEATS = [(4.2, 8.05), (8.3, 12), (16.2, 19)]
MARK_TAGS = ("pedal", "dynamics", "staccato", "octave-shift")


def write_midi(path, *tracks, pedals=()):
    """Write and load a MIDI file at 100 bpm. A track is a program and rows of start and end beats, pitch, velocity."""
    midi = pretty_midi.PrettyMIDI(initial_tempo=60 / BEAT_SECONDS, resolution=480)
    for program, rows in tracks:
        midi.instruments.append(instrument := pretty_midi.Instrument(program))
        instrument.notes = [pretty_midi.Note(v, p, BEAT_SECONDS * s, BEAT_SECONDS * e) for s, e, p, v in rows]
    midi.instruments[0].control_changes = [
        pretty_midi.ControlChange(64, value, BEAT_SECONDS * beat)
        for pedal in pedals
        for beat, value in zip(pedal, (127, 0), strict=True)
    ]
    midi.write(str(path))
    return kn.Notes.load(path)


def list_staff_counts(path):
    return [int(part.findtext(".//staves", "1")) for part in ElementTree.parse(path).iter("part")]


def list_marks(path, tag):
    """Return the bar number and the type, or else the first child's tag, of each element with `tag`."""
    return [
        (int(measure.get("number")), element.get("type") or next((child.tag for child in element), None))
        for measure in ElementTree.parse(path).iter("measure")
        for element in measure.iter(tag)
    ]


@pytest.fixture(scope="module")
def performance(tmp_path_factory):
    """A pickup; 4 soft bars with pedal; 4 loud staccato bars; and 4 loud bars that are two octaves higher."""
    rows = [(3, 3.95, 67, 48)]
    for bar_index in range(12):
        start, velocity, shift = 4 + 4 * bar_index, 48 if bar_index < 4 else 82, 24 * (bar_index >= 8)
        length = 0.25 if 4 <= bar_index < 8 else 0.95
        rows += [(start + n, start + n + length, pitch + shift, velocity) for n, pitch in enumerate((72, 74, 76, 74))]
        rows += [(start, start + 3.9, pitch + shift, velocity - 5) for pitch in (48, 55)]
    return write_midi(tmp_path_factory.mktemp("piano") / "a.mid", (0, rows), pedals=PEDAL_BEATS)


@pytest.fixture(scope="module")
def score_path(performance, tmp_path_factory):
    return performance.save(tmp_path_factory.mktemp("piano") / "a.musicxml")[0]


@pytest.mark.parametrize("left_hand", ["C4:2 G3:2 ", "A3 rest:3 "])
def test_running_line_over_sparse_left_hand_gets_two_staves(tmp_path, left_hand):
    notes = kn.Notes([*perform_tune(RUN * 6), *perform_tune(left_hand * 6)])
    (path,) = notes.save(tmp_path / "a.musicxml", **RHYTHM_OPTIONS)
    array = kn.Notes.load(path).array
    assert list_staff_counts(path) == [2] and np.array_equal(array.staff, array.pitch < 72)


def test_solo_line_with_partials_and_guitar_get_one_staff_without_marks(tmp_path):
    line = perform_tune(ODE_TUNE, duration_ratio=0.3)
    line = kn.Notes([*line, *(replace(note, pitch=note.pitch + 12) for note in line[::6])])
    guitar_rows = [(beat, beat + 0.3, pitch, 60 + beat) for beat in range(16) for pitch in (40, 52, 59, 64, 68)]
    for notes in (line, write_midi(tmp_path / "a.mid", (24, guitar_rows), pedals=[(0, 4)])):
        (path,) = notes.save(tmp_path / "a.musicxml")
        assert list_staff_counts(path) == [1] and not any(list_marks(path, tag) for tag in MARK_TAGS)


def test_solo_line_in_the_guitar_range_gets_one_staff_with_an_octave_clef(tmp_path):
    line = perform_tune("A2 C3 E3 G3 A3 C4 E4 G4 A4 C5 A4 G4 E4 C4 G3 E3 " * 2)
    (path,) = line.save(tmp_path / "a.musicxml", **RHYTHM_OPTIONS)
    assert list_staff_counts(path) == [1] and ElementTree.parse(path).findtext(".//clef-octave-change") == "-1"
    assert [note.pitch for note in kn.Notes.load(path)] == [note.pitch for note in line]


def test_staves_option_overrides_the_estimate(performance, score_path, tmp_path):
    (line_path,) = perform_tune(ODE_TUNE).save(tmp_path / "line.musicxml")
    (one_staff_path,) = performance.save(tmp_path / "one.musicxml", staves=1)
    assert list_staff_counts(one_staff_path) == [1]
    for source, staff_count in ((line_path, 2), (one_staff_path, 2), (score_path, 1)):
        path = tmp_path / "a.musicxml"
        assert main(["convert", str(source), "--staves", str(staff_count), "-o", str(path), "--force"]) == 0
        assert list_staff_counts(path) == [staff_count]
        assert [(n.onset, n.pitch) for n in kn.Notes.load(path)] == [(n.onset, n.pitch) for n in kn.Notes.load(source)]
    (path,) = kn.Notes.load(score_path).save(tmp_path / "a.musicxml", staves=2)
    assert list_marks(path, "pedal") == list_marks(score_path, "pedal")


def test_two_staves_apply_only_to_the_keyboards_of_an_ensemble(tmp_path):
    rows = [(beat, beat + 1, 60 + beat, 80) for beat in range(8)]
    notes = write_midi(tmp_path / "a.mid", (40, rows), (0, rows))
    assert list_staff_counts(*notes.save(tmp_path / "a.musicxml", staves=2)) == [1, 2]
    hands = write_midi(tmp_path / "a.mid", (0, rows), (0, rows))
    assert list_staff_counts(*hands.save(tmp_path / "a.musicxml", staves=2)) == [1, 1]


@pytest.mark.parametrize(
    "options", [{"staves": 0}, {"staves": 3}, {"staves": "two"}, {"staves": 2, "lead_sheet": True}]
)
def test_invalid_staves_option_is_rejected(performance, tmp_path, options):
    with pytest.raises(OptionError, match="staves"):
        performance.save(tmp_path / "a.musicxml", **options)


def test_performance_gets_pickup_pedals_dynamics_staccato_clef_and_octave_sign(score_path):
    assert ElementTree.parse(score_path).find("part/measure").attrib == {"number": "1", "implicit": "yes"}
    assert list_marks(score_path, "pedal") == [(n, kind) for n in (2, 3, 5) for kind in ("start", "stop")]
    assert list_marks(score_path, "dynamics") == [(1, "p"), (6, "f")]
    assert [number for number, _ in list_marks(score_path, "staccato")] == sorted([6, 7, 8, 9] * 4)
    assert list_marks(score_path, "octave-shift") == [(10, "down"), (13, "stop")]
    assert [number for number, _ in list_marks(score_path, "clef")] == [1, 1, 10]


def test_marks_keep_pitches_and_times_in_each_reader(performance, score_path):
    expected = sorted((round(note.onset / BEAT_SECONDS) - 3, note.pitch) for note in performance)
    assert [(round(note.onset / BEAT_SECONDS, 3), note.pitch) for note in kn.Notes.load(score_path)] == expected
    score = music21.converter.parse(score_path, forceSource=True).toSoundingPitch().flatten()
    assert sorted((note.offset, pitch.midi) for note in score.notes for pitch in note.pitches) == expected
    toolkit = verovio.toolkit()
    toolkit.loadFile(str(score_path))
    onsets = [(entry["qstamp"], note_id) for entry in toolkit.renderToTimemap() for note_id in entry.get("on", ())]
    assert sorted((q, toolkit.getMIDIValuesForElement(note_id)["pitch"]) for q, note_id in onsets) == expected


def count_drawn_marks(notes, directory):
    groups = ElementTree.parse(*notes.save(directory / "a.svg")).iterfind(".//{*}g")
    classes = [group.get("class") for group in groups if len(group)]
    return [classes.count(name) for name in ("pedal", "dynam", "artic", "octave")]


@pytest.mark.parametrize(("bars_per_chunk", "octave_sign_count"), [(200, 1), (2, 3)])
def test_svg_draws_the_marks_in_each_chunk(performance, tmp_path, monkeypatch, bars_per_chunk, octave_sign_count):
    monkeypatch.setattr(engraving, "BARS_PER_CHUNK", bars_per_chunk)
    assert count_drawn_marks(performance, tmp_path) == [3, 2, 16, octave_sign_count]


def test_svg_draws_the_pedal_changes_of_a_loaded_score(score_path, tmp_path):
    pattern = r'(?s)<direction [^\n]*<pedal type="stop"[^\n]*(.*?)<pedal type="start"'
    source, change_count = re.subn(pattern, r'\1<pedal type="change"', score_path.read_text())
    (tmp_path / "a.musicxml").write_text(source)
    assert change_count == 2 and count_drawn_marks(kn.Notes.load(tmp_path / "a.musicxml"), tmp_path)[0] == 3


@pytest.mark.parametrize("options", [{}, {"key": "C"}, {"tempo": 100}, {"staves": 1}, {"tempo": 100, "bars": (2, 12)}])
def test_loaded_score_gains_no_marks(score_path, tmp_path, options):
    source = re.sub(r"<direction placement=\S+<direction-type><(pedal|dynamics|octave).*\n", "", score_path.read_text())
    (tmp_path / "a.musicxml").write_text(source.replace("<articulations><staccato/></articulations>", ""))
    (path,) = kn.Notes.load(tmp_path / "a.musicxml").save(tmp_path / "b.musicxml", **options)
    assert not any(list_marks(path, tag) for tag in MARK_TAGS)


def test_piano_roll_shows_the_pedals(performance, monkeypatch):
    monkeypatch.setattr(png, "encode_png", lambda axes: axes)
    (bars,) = [c for c in png.render_piano_roll(performance, WriteOptions()).collections if c.get_label() == "pedal"]
    spans = [path.get_extents().intervalx / BEAT_SECONDS for path in bars.get_paths()]
    assert np.allclose(spans, PEDAL_BEATS, atol=0.01)


def test_octave_sign_encloses_both_voices(tmp_path):
    rows = [(beat, beat + 0.95, 100 + beat % 2 * 3, 80) for beat in range(8)]
    rows += [(beat, beat + 3.95, pitch, 80) for beat in (0, 4) for pitch in (36, 48, 91)]
    (path,) = write_midi(tmp_path / "a.mid", (0, rows)).save(tmp_path / "a.musicxml")
    text = path.read_text()
    enclosed_text = text[text.index('type="down"') : text.index('<octave-shift type="stop"')]
    assert "<voice>2</voice>" in enclosed_text and len(re.findall("<octave>[67]", enclosed_text)) == 10
    assert re.findall(r"<voice>(\d)", enclosed_text)[-1] == "1"  # it has the last onset


@pytest.mark.parametrize("options", [{"lead_sheet": True}, {"part": 1}, {"bars": (1, 1)}])
def test_excerpt_keeps_the_swing_of_the_whole_piece(tmp_path, options):
    melody = [(beat, beat + 1, 72 + beat % 3, 80) for beat in range(15)] + [(15 + 2 / 3, 16, 72, 80)]
    bass = [(beat + s, beat + e, 40, 80) for beat in range(4, 16) for s, e in ((0, 2 / 3), (2 / 3, 1))]
    notes = write_midi(tmp_path / "a.mid", (53, melody), (33, bass))
    for source in (notes, kn.Notes.load(*notes.save(tmp_path / "a.musicxml"))):
        text = source.save(tmp_path / "b.musicxml", **options)[0].read_text()
        assert text.count("<words>Swing<") == 1 and "<actual-notes>" not in text


def test_swing_in_words_is_kept_in_another_part_and_in_later_bars(tmp_path):
    bars = [format_note("C4"), format_note("D4")]
    notes = load_parts(tmp_path, A=[format_words("Medium swing") + bars[0], bars[1]], B=bars)
    assert "Medium swing" in notes.save(tmp_path / "a.musicxml", part="B", bars=(2, 2))[0].read_text()
    assert "<words>Swing<" in notes.save(tmp_path / "a.musicxml", lead_sheet=True)[0].read_text()


@pytest.mark.parametrize(("words", "pair_beats"), [("Swing, 160 bpm", 1), ("Swing q = 116", 1), ("Swing 16ths", 0.5)])
def test_tempo_in_a_swing_mark_is_no_note_value(tmp_path, words, pair_beats):
    assert load_parts(tmp_path, A=[format_words(words) + format_note("C4")]).structure.swing == (pair_beats, 2 / 3)


@pytest.mark.parametrize("long_staff", [1, 2])
def test_staves_in_different_metres_are_aligned(tmp_path, long_staff):
    time = '<time number="{}"><beats>{}</beats><beat-type>{}</beat-type></time>'.format
    times = time(long_staff, 12, 8) + time(3 - long_staff, 4, 4)
    bar = format_note("C5", 3, f"<staff>{long_staff}</staff>") * 4 + "<backup><duration>12</duration></backup>"
    bar += format_note("C3", 2, f"<staff>{3 - long_staff}</staff>") * 4
    notes = load_parts(
        tmp_path, P=[f"<attributes><divisions>2</divisions>{times}<staves>2</staves></attributes>{bar}", bar]
    )
    assert [(n.onset, n.offset) for n in notes] == [(0.75 * i, 0.75 * (i + 1)) for i in range(8) for _ in range(2)]
    assert notes.time_signature == "12/8"
