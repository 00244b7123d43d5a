"""MusicXML keeps its parts, repeats, ties and marks through reading, transposition, selection and engraving."""

import re
import zlib
from xml.etree import ElementTree

import pytest
import typst
from conftest import ROOT, get_pitches

import keras_notes as kn
from keras_notes.cli import main
from keras_notes.core.instruments import Instrument
from keras_notes.errors import LabelError, OptionError, SkippedWarning

SCORES_DIRECTORY = ROOT / "tests" / "scores"
FORWARD = '<barline location="left"><repeat direction="forward"/></barline>'
BACKWARD = '<barline><repeat direction="backward"/></barline>'


def format_note(name, duration=4, children=""):
    pitch = f"<step>{name[0]}</step>{'<alter>1</alter>' * ('#' in name)}<octave>{name[-1]}</octave>"
    return f"<note><pitch>{pitch}</pitch><duration>{duration}</duration>{children}</note>"


def format_ending(numbers):
    return f'<barline><ending number="{numbers}" type="start"/><ending number="{numbers}" type="stop"/></barline>'


def format_words(text):
    return f"<direction><direction-type><words>{text}</words></direction-type></direction>"


def load_parts(directory, **parts):
    """Write and load a score whose parts are lists of measure contents, with one division per quarter note."""
    declarations = "".join(f'<score-part id="{name}"><part-name>{name}</part-name></score-part>' for name in parts)
    body = "".join(
        f'<part id="{name}">{"".join(f"<measure number='{n}'>{m}</measure>" for n, m in enumerate(measures, 1))}</part>'
        for name, measures in parts.items()
    )
    path = directory / "source.musicxml"
    path.write_text(f"<score-partwise><part-list>{declarations}</part-list>{body}</score-partwise>")
    return kn.Notes.load(path)


def list_elements(path):
    return [(element.tag, element.attrib, (element.text or "").strip()) for element in ElementTree.parse(path).iter()]


@pytest.fixture
def song(tmp_path):
    """A voice with the only tempo marks and endings, over a piano on two staves."""
    lyric, backup = "<lyric><text>la</text></lyric>", "<backup><duration>4</duration></backup>"
    voice = [format_note(name, children=lyric) for name in ("C5", "D5", "E5")]
    voice = [
        f'<sound tempo="60"/>{voice[0]}',
        f'<sound tempo="80"/>{voice[1]}{format_ending(1)}{BACKWARD}',
        voice[2] + format_ending(2),
    ]
    piano = [
        f"{format_note('C4')}{format_note(top, children='<chord/>')}{backup}"
        + format_note("C2", children="<voice>5</voice><staff>2</staff>")
        for top in ("C5", "F4", "G4")
    ]
    piano[0] = f"<attributes><key><fifths>1</fifths></key><staves>2</staves></attributes>{piano[0]}"
    return load_parts(tmp_path, Voice=voice, Piano=piano)


@pytest.mark.parametrize(
    ("marks", "expected_order"),
    [
        (["", FORWARD, BACKWARD, ""], "CDEDEF"),
        (["", '<barline><repeat direction="backward" times="3"/></barline>', ""], "CDCDCDE"),
        ([BACKWARD, BACKWARD], "CCDD"),
        (["", format_ending("1, 2") + BACKWARD, format_ending(3), ""], "CDCDCEF"),
        (["", format_ending(1), BACKWARD, format_ending(2)], "CDECF"),
        (["", format_ending(1) + BACKWARD, ""], "CDCE"),
        (["", format_ending(1) + BACKWARD, format_ending(2) + FORWARD, BACKWARD], "CDCEFEF"),
        (["", format_ending(1), format_ending(2)], "CDE"),
        ([BACKWARD, '<sound fine="yes"/>', '<sound dacapo="yes"/>'], "CCDECD"),
        (["", format_ending(1) + BACKWARD, format_ending(2), '<sound dacapo="yes"/>'], "CDCEFCEF"),
        (["", '<sound segno="s" tocoda="c"/>', '<sound dalsegno="s"/>', f'<sound coda="c"/>{BACKWARD}'], "CDEDFF"),
        ([format_words("Fine"), format_words("D.C. al Fine")], "CDC"),
        (['<sound segno="s"/>', format_words("D.C.")], "CD"),
    ],
)
def test_repeats_endings_and_jumps_are_unfolded(tmp_path, marks, expected_order):
    notes = load_parts(tmp_path, P=[format_note(f"{step}4") + mark for step, mark in zip("CDEF", marks, strict=False)])
    assert len(notes) == len(marks)
    assert [(note.name[0], note.onset) for note in notes.unfold()] == [(s, 2 * i) for i, s in enumerate(expected_order)]


def test_excessive_repeat_count_is_rejected(tmp_path):
    with pytest.raises(LabelError, match="limit of 200000 bars"):
        load_parts(tmp_path, P=['<barline><repeat direction="backward" times="999999999"/></barline>'])


def test_midi_and_wav_unfold_repeats_and_keep_parts_and_tempi(song, tmp_path):
    played = kn.Notes.load(*song.save(tmp_path / "a.mid"))
    assert {name: len(part) for name, part in played.parts.items()} == {"Voice": 4, "Piano": 12}
    assert [(note.name, note.onset) for note in played.parts["Voice"]] == [("C5", 0), ("D5", 4), ("C5", 7), ("E5", 11)]
    assert len(song.to_audio(8000)) / 8000 == pytest.approx(14, abs=0.1)
    assert len(kn.Notes.load(*kn.Notes.load(SCORES_DIRECTORY / "volta.musicxml").save(tmp_path / "b.mid"))) == 48


def test_tie_continues_into_each_ending(tmp_path):
    tied_note = format_note("C4", children='<tie type="stop"/>')
    first_bar = format_note("C4", children='<tie type="start"/>')
    notes = load_parts(tmp_path, P=[first_bar, tied_note + format_ending(1) + BACKWARD, tied_note + format_ending(2)])
    assert [(note.onset, note.offset) for note in notes.unfold()] == [(0, 4), (4, 8)]


def test_ties_join_only_adjacent_notes_of_each_voice():
    assert [(n.onset, n.offset) for n in kn.Notes.load(SCORES_DIRECTORY / "tie_two_voices.musicxml")] == [(0, 4)]
    first, *others = (note for note in kn.Notes.load(SCORES_DIRECTORY / "tie_open.musicxml") if note.name == "G4")
    assert (first.onset, first.offset, others[0].onset) == (1.5, 2, 6)


@pytest.mark.parametrize("name", ["timewise", "shift_jis"])
def test_timewise_and_multibyte_scores_are_read_and_written(name, tmp_path):
    notes = kn.Notes.load(SCORES_DIRECTORY / f"{name}.musicxml")
    assert len(notes) == 8 and kn.Notes.load(*notes.save(tmp_path / "a.musicxml")) == notes


def test_staff_transposition_composite_metre_and_tempo_offset_are_read(tmp_path):
    time = "<time><beats>2</beats><beat-type>4</beat-type><beats>3+1</beats><beat-type>8</beat-type></time>"
    transpose = '<transpose number="2"><chromatic>0</chromatic><octave-change>-1</octave-change></transpose>'
    tempo = '<direction><offset sound="yes">2</offset><sound tempo="60"/></direction>'
    notes = format_note("C4", 2) + format_note("C4", 2, "<staff>2</staff>")
    score = load_parts(tmp_path, P=[f"<attributes>{time}<staves>2</staves>{transpose}</attributes>{tempo}{notes}"])
    assert (score.time_signature, [(note.pitch, note.offset) for note in score]) == ("8/8", [(60, 1), (48, 3)])


@pytest.mark.parametrize("name", ["volta", "tempi", "split_bar", "after_grace", "cjk"])
def test_transposition_changes_only_pitches_and_keys(name, tmp_path):
    source = SCORES_DIRECTORY / f"{name}.musicxml"
    transposed = kn.Notes.load(*kn.Notes.load(source).transpose(3).save(tmp_path / "up.musicxml"))
    assert transposed == kn.Notes.load(source).transpose(3) and transposed.key == "Eb major"
    assert list_elements(*transposed.transpose(-3).save(tmp_path / "down.musicxml")) == list_elements(source)


def test_transposition_moves_chord_symbols_accidentals_and_remote_keys(tmp_path):
    (path,) = kn.Notes.load(SCORES_DIRECTORY / "chords.musicxml").transpose(2).save(tmp_path / "a.musicxml")
    assert ["".join(root.itertext()) for root in ElementTree.parse(path).iter("root")] == ["C", "G1"]
    key = "<attributes><key><fifths>6</fifths></key></attributes>"
    notes = load_parts(tmp_path, P=[format_note("F#4", 4, "<accidental>sharp</accidental>"), key + format_note("F#4")])
    tree = ElementTree.parse(*notes.transpose(4).save(tmp_path / "b.musicxml"))
    assert [element.text for element in tree.iter("fifths")] == ["4", "-2"]
    assert ["".join(pitch.itertext()) for pitch in tree.iter("pitch")] == ["A14", "B-14"]


def test_selected_part_keeps_the_tempi_and_endings_of_other_parts(song, tmp_path):
    assert [(note.name, note.part) for note in song[2:4]] == [("C5", "Voice"), ("C5", "Piano")]
    piano = kn.Notes.load(*song.save(tmp_path / "a.musicxml", part="piano"))
    expected = [(note.onset, note.pitch) for note in song.unfold().parts["Piano"]]
    assert list(piano.parts) == ["Piano"] and [(note.onset, note.pitch) for note in piano.unfold()] == expected
    with pytest.raises(OptionError, match="'Voice', 'Piano'"):
        song.save(tmp_path / "b.pdf", part="Viola")


def test_selected_bars_keep_their_numbers_key_and_tempo(song, tmp_path):
    (path,) = song.save(tmp_path / "a.musicxml", part=2, bars=(3, 3))
    excerpt = kn.Notes.load(path)
    assert (get_pitches(excerpt), excerpt.tempo, excerpt.key, excerpt[0].onset) == ([36, 60, 67], 80, "G major", 0)
    assert ElementTree.parse(path).find("part/measure").get("number") == "3"
    for bars, message in (("7-9", "within 1 to 3"), ("3-1", "such as 1-16")):
        with pytest.raises(OptionError, match=message):
            song.save(tmp_path / "b.mid", bars=bars)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("bass guitar", (33, "bass", -12)),
        ("Alto Flute", (73, "treble", -5)),
        ("ukulele", (24, "treble", 0)),
        ("tenor sax", (66, "treble", -14)),
        ("Clarinet in B♭", (71, "treble", -2)),
        ("E-flat clarinet", (71, "treble", 3)),
    ],
)
def test_instrument_names_match_whole(name, expected):
    instrument = Instrument.parse(name)
    assert (instrument.program, instrument.clef, instrument.semitones) == expected
    with pytest.raises(OptionError, match="nearest"):
        Instrument.parse(f"toy {name}")


def test_one_line_instrument_gets_one_playable_line(song, tmp_path):
    with pytest.raises(OptionError, match="'Voice', 'Piano' with --part"):
        song.save(tmp_path / "a.musicxml", instrument="clarinet")
    (path,) = song.save(tmp_path / "a.musicxml", instrument="clarinet", part="Piano")
    assert get_pitches(kn.Notes.load(path)) == [72, 65, 72, 67]
    with pytest.warns(SkippedWarning, match="range of the Tuba"):
        (path,) = song.save(tmp_path / "b.musicxml", instrument="tuba", part="Voice")
    assert get_pitches(kn.Notes.load(path)) == [60, 62, 64] and path.read_text().count("<lyric>") == 3


def test_compare_and_follower_accept_a_repeat_that_is_played_or_omitted(tmp_path):
    score, take = SCORES_DIRECTORY / "volta.musicxml", kn.Notes.load(SCORES_DIRECTORY / "volta_perfect.notes.csv")
    comparison = kn.compare(take, score)
    assert comparison.counts() == {"right": 48, "wrong": 0, "missed": 0, "extra": 0}
    follower = kn.Follower(score)
    positions = [follower.push([kn.Event("note_on", note.onset, note.pitch, 64, 1.0)]) for note in take]
    assert [(p.bar, p.quarter) for p in positions] == [(note.bar, note.quarter) for note in comparison.notes]
    second_pass = [note.quarter for note in comparison.notes].index(0, 1)
    assert kn.compare(take[second_pass:], score).counts()["missed"] == 0
    page = comparison.save(tmp_path / "a.html")[0].read_text()
    assert "voltaBracket" in page and 'color="#007A5E"' in page


def test_compare_command_selects_part_and_bars(song, tmp_path, capsys):
    kn.Notes([kn.Note(1, 2, 76)]).save(tmp_path / "take.json")
    arguments = [tmp_path / "take.json", tmp_path / "source.musicxml", "--part", "Voice", "--bars", "3"]
    assert main(["compare", *map(str, arguments)]) == 0
    assert re.findall(r'"status": "(\w+)".*?"bar": (\d)', capsys.readouterr().out) == [("right", "3")]


def test_pdf_embeds_the_music_font_and_names_the_composer(tmp_path):
    credit = '<identification><creator type="composer">Ψ</creator></identification><part-list>'
    source = (SCORES_DIRECTORY / "chords.musicxml").read_text(encoding="utf-8").replace("<part-list>", credit)
    (tmp_path / "a.musicxml").write_text(source, encoding="utf-8")
    content = kn.Notes.load(tmp_path / "a.musicxml").save(tmp_path / "a.pdf")[0].read_bytes()
    streams = re.findall(rb"FlateDecode[^>]*>>\s*stream\n(.*?)endstream", content, re.DOTALL)
    content += b"".join(map(zlib.decompress, streams))
    assert b"Leipzig" in content and b"<03A8>" in content  # the composer's letter, in a font's Unicode map


def test_pdf_warns_about_a_script_without_a_font(tmp_path, monkeypatch):
    load_fonts = typst.Fonts
    monkeypatch.setattr(typst, "Fonts", lambda font_paths: load_fonts(False, font_paths=font_paths))
    with pytest.warns(SkippedWarning, match="no font is installed for CJK, HANGUL, HIRAGANA;"):
        kn.Notes.load(SCORES_DIRECTORY / "cjk.musicxml").save(tmp_path / "a.pdf")
