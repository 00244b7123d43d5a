"""Conversion of note files to scores, and the options that override the analysis."""

import json
import re
import shutil
import zipfile
from xml.etree import ElementTree

import mido
import music21
import pytest
from conftest import ROOT, assert_same_notes, get_pitches
from test_notation import JIG_TUNE, MIXED_RHYTHM_TUNE, ODE_TUNE, format_part, perform_tune, save_and_parse

import keras_notes as kn
from keras_notes.cli import main
from keras_notes.errors import LabelError, OptionError

SCORE_PATH = ROOT / "examples/scores/ode_to_joy.musicxml"


@pytest.fixture(scope="module")
def external_score(tmp_path_factory):
    """A score written by music21, with a pickup, a tie, a triplet, a change of metre and lyrics."""
    part = music21.converter.parse("tinyNotation: 3/4 r2 g4 c'2.~ c'4 trip{d'8 e'-8 f'#8} g'4 2/4 a'4. b'8 c''2")
    part.recurse().notes[0].lyric = "Lä"
    first = part["Measure"].first()
    first.remove(first.notesAndRests.first(), shiftOffsets=True)
    first.paddingLeft = 2
    return music21.stream.Score([part]).write("musicxml", tmp_path_factory.mktemp("edited") / "song.musicxml")


def test_a_score_is_read_in_every_encoding_and_container(external_score, tmp_path):
    notes, text = kn.Notes.load(external_score), external_score.read_text(encoding="utf-8")
    assert [note.name for note in notes] == ["G4", "C5", "D5", "D#5", "F#5", "G5", "A5", "B5", "C6"]
    assert [round(note.offset - note.onset, 3) for note in notes[:3]] == [0.5, 2, 0.167]
    assert (notes.time_signature, notes.tempo, notes.downbeats.tolist()) == ("3/4", 120, [0.5, 2, 3.5, 4.5])
    (tmp_path / "wide.xml").write_text(re.sub("(?i)utf-8", "UTF-16", text), encoding="utf-16")
    (tmp_path / "MARKED.MUSICXML").write_text(text.replace("\n", "\r\n"), encoding="utf-8-sig")
    with zipfile.ZipFile(tmp_path / "packed.mxl", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(
            "META-INF/container.xml", '<container><rootfiles><rootfile full-path="s.xml"/></rootfiles></container>'
        )
        archive.writestr("s.xml", text)
    assert [kn.Notes.load(path) for path in tmp_path.iterdir()] == [notes] * 3


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("score-partwise", "html", "<html>"),
        ("</part>", "", "mismatched"),
        ("<octave>4", "<octave>40", "outside MIDI"),
        ("<duration>96", "<duration>nan", "duration"),
    ],
)
def test_a_bad_score_names_the_cause(tmp_path, old, new, message):
    (tmp_path / "a.musicxml").write_text(SCORE_PATH.read_text().replace(old, new))
    with pytest.raises(LabelError, match=message):
        kn.Notes.load(tmp_path / "a.musicxml")


def test_a_corrected_score_is_engraved_as_it_is_or_for_another_instrument(external_score, tmp_path, capsys):
    assert main(["convert", str(external_score), "--out-dir", str(tmp_path), "--format", "svg", "--format", "mid"]) == 0
    assert "Lä" in (tmp_path / "song.svg").read_text(encoding="utf-8")
    assert "120 beats a minute, 3/4, C major" in capsys.readouterr().out
    assert_same_notes(kn.Notes.load(tmp_path / "song.mid"), kn.Notes.load(external_score))
    assert main(["convert", str(external_score), "-o", str(external_score), "--force"]) == 1

    part = tmp_path / "part.musicxml"
    assert (
        main(["convert", str(external_score), "-o", str(part), "--instrument", "clarinet", "--transpose", "-12"]) == 0
    )
    assert_same_notes(kn.Notes.load(part), kn.Notes.load(external_score).transpose(-12))
    (written_part,) = music21.converter.parse(part, forceSource=True).parts
    assert format_part(written_part) == "A3 D4:4 E4:1/3 F4:1/3 G#4:1/3 A4 B4:3/2 C#5:1/2 D5:2"
    assert [item.ratioString for item in written_part["TimeSignature"]] == ["3/4", "2/4"]
    assert written_part["KeySignature"].first().sharps == 2


@pytest.mark.parametrize(
    ("name", "clef", "written_pitch", "program"),
    [
        ("viola", "C", "F#4", 41),
        ("Cello", "F", "F#4", 42),
        ("alto sax", "G", "D#5", 65),
        ("horn", "G", "C#5", 60),
        ("flute", "G", "F#4", 73),
    ],
)
def test_instrument_sets_clef_transposition_and_program(tmp_path, name, clef, written_pitch, program):
    (part,) = save_and_parse(perform_tune(ODE_TUNE), tmp_path, instrument=name).parts
    assert (part["Clef"].first().sign, part["Note"].first().nameWithOctave) == (clef, written_pitch)
    assert get_pitches(kn.Notes.load(tmp_path / "a.musicxml")) == get_pitches(perform_tune(ODE_TUNE))
    assert (
        mido.MidiFile(*perform_tune(ODE_TUNE).save(tmp_path / "a.mid", instrument=name)).tracks[1][0].program == program
    )
    with pytest.raises(OptionError, match="nearest: clarinet"):
        perform_tune(ODE_TUNE).save(tmp_path / "a.mid", instrument="clarnet")


def test_notation_options_override_the_analysis(tmp_path):
    notes, hints = perform_tune(MIXED_RHYTHM_TUNE), {"tempo": 100, "time_signature": "4/4"}
    for index, pickup in ((1, 1), (3, 3)):
        (part,) = save_and_parse(notes, tmp_path, **hints, first_downbeat=notes[index].onset + 0.04).parts
        assert part["Measure"].first().duration.quarterLength == pickup
    assert "1/3" not in format_part(save_and_parse(notes, tmp_path, **hints, triplets=False).parts[0])
    note_text = format_part(save_and_parse(notes, tmp_path, **hints, shortest=8).parts[0])
    assert "1/3" in note_text and "/4" not in note_text
    with pytest.raises(OptionError, match="the notes span"):
        notes.save(tmp_path / "a.mid", first_downbeat=500)


def test_notes_have_beats_and_a_key():
    notes = perform_tune(JIG_TUNE, 105)
    assert (notes.time_signature, notes.key, notes.transpose(3).key) == ("6/8", "G major", "Bb major")
    assert notes.beats[:3] == pytest.approx([0.6 + n * 60 / 105 for n in range(3)], abs=0.02)
    assert notes.downbeats == pytest.approx(notes.beats[::2])


def test_a_long_piece_changes_its_key(tmp_path):
    first = perform_tune(f"{JIG_TUNE} " * 24, 105)
    second = perform_tune(f"{JIG_TUNE} " * 24, 105, start=first[-1].onset + 2 * 60 / 105).transpose(3)
    (path,) = kn.Notes([*first, *second]).save(tmp_path / "a.musicxml")
    assert [fifths.text for fifths in ElementTree.parse(path).iter("fifths")] == ["1", "-2"]


def test_a_sustained_note_gets_a_separate_voice(tmp_path):
    melody, chords = (
        perform_tune("E5 D5 C5 D5 E5 F5 G5 E5 " * 4, duration_ratio=0.95),
        perform_tune("G4:4 A4:4 " * 4, duration_ratio=0.97),
    )
    notes = kn.Notes([*melody, *chords, *perform_tune("C3+C2:4 F2+F3:4 " * 4, duration_ratio=0.97)])
    upper_staff = save_and_parse(notes, tmp_path, tempo=100, time_signature="4/4", first_downbeat=0.6).parts[0]
    assert [[note.quarterLength for note in voice.notes] for voice in upper_staff["Measure"][2].voices] == [
        [1] * 4,
        [4],
    ]


@pytest.mark.parametrize(("paper", "width"), [("a4", 595), ("letter", 612)])
def test_pdf_pages_have_the_paper_width(tmp_path, paper, width):
    content = (
        perform_tune(f"{ODE_TUNE} " * 14).save(tmp_path / "a.pdf", paper=paper, title='#panic("<b>") $')[0].read_bytes()
    )
    widths = [round(float(item)) for item in re.findall(rb"/MediaBox ?\[0 0 ([\d.]+)", content)]
    assert len(widths) > 1 and set(widths) == {width}


def test_convert_takes_every_readable_suffix_from_a_directory(tmp_path, ode_labels):
    for name in ("a.mid", "b.notes.csv", "c.csv", "d.json", "nested/e.musicxml"):
        ode_labels.save(tmp_path / "in" / name)
    shutil.copy(SCORE_PATH, tmp_path / "in/f.XML")
    shutil.copy(tmp_path / "in/c.csv", tmp_path / "in/g.tsv")
    assert main(["convert", str(tmp_path / "in"), "--format", "csv", "--out-dir", str(tmp_path / "out")]) == 0
    paths = sorted((tmp_path / "out").rglob("*.csv"))
    assert [path.name[0] for path in paths] == list("abcdfge")
    assert all(get_pitches(kn.Notes.load(path)) == get_pitches(ode_labels) for path in paths)


def test_convert_names_the_other_files_that_it_skips_in_a_directory(tmp_path, ode_labels, capsys):
    ode_labels.save(tmp_path / "take.mid")
    ode_labels.save(tmp_path / "take.json")
    kn.Contour([(0, 440)]).save(tmp_path / "take.f0.csv")
    foreign_files = {"config.json": "{}", "index.csv": "name,year", "pom.xml": "<project/>", "lyrics.txt": "Freude"}
    for name, content in foreign_files.items():
        (tmp_path / name).write_text(content)
    assert main(["convert", str(tmp_path), "--format", "musicxml", "--out-dir", str(tmp_path / "out")]) == 0
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["take.musicxml"]
    assert set(re.findall(r"skipped .*[/\\](.*?): ", capsys.readouterr().err)) == {"take.json", *foreign_files}


def test_convert_reports_a_damaged_file_in_a_directory_and_converts_the_rest(tmp_path, ode_labels, capsys):
    ode_labels.save(tmp_path / "good.json")
    (tmp_path / "damaged.xml").write_bytes(SCORE_PATH.read_bytes()[:900])
    assert main(["convert", str(tmp_path), "--format", "mid", "--out-dir", str(tmp_path / "out")]) == 1
    assert "damaged.xml is not readable MusicXML" in capsys.readouterr().err
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["good.mid"]


@pytest.mark.parametrize("name", ["take.xml", "take.musicxml", "take.mid", "take.csv", "take.tsv", "take.json"])
def test_compare_takes_a_performance_in_every_readable_format(tmp_path, name, capsys):
    written_suffix = {"take.xml": ".musicxml", "take.tsv": ".csv"}.get(name, name[4:])
    kn.Notes.load(SCORE_PATH).save(tmp_path / f"saved{written_suffix}")[0].rename(tmp_path / name)
    assert main(["compare", str(tmp_path / name), str(SCORE_PATH)]) == 0
    assert [note["status"] for note in json.loads(capsys.readouterr().out)["notes"]] == ["right"] * 15
