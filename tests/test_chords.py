"""Chord symbols, and their estimation from notes."""

import mir_eval
import numpy as np
import pytest
from conftest import CHORDS_PATH

import keras_notes as kn
from keras_notes.analysis import chords
from keras_notes.core.chords import QUALITIES, ChordSymbol, format_label
from keras_notes.core.key import Key
from keras_notes.core.note_array import NoteArray

BEAT_TIMES = 0.5 * np.arange(4000)
C_MAJOR = Key(0)


def build_notes(labels, is_arpeggio=False):
    """Return a bar of 2 s for each label."""
    rows = []
    for index, label in enumerate(labels):
        if label != "N":
            root, _, quality = label.partition(":")
            pitches = 48 + mir_eval.chord.pitch_class_to_semitone(root) + np.array(QUALITIES[quality].intervals)
            if is_arpeggio:
                rows += [(2 * index + i / 4, 2 * index + (i + 1) / 4, pitches[i % len(pitches)], 80) for i in range(8)]
            else:
                rows += [(2 * index, 2 * index + 2, pitch, 80) for pitch in pitches]
    return NoteArray.from_rows(rows)


def estimate_spans(notes, keys=C_MAJOR, beat_times=BEAT_TIMES):
    return [(c.onset, c.offset, c.label) for c in chords.estimate_chords(notes, beat_times, beat_times[::4], keys)]


@pytest.mark.parametrize("is_arpeggio", [False, True])
@pytest.mark.parametrize("quality", QUALITIES)
def test_each_quality_is_recognised_in_each_key(quality, is_arpeggio, request):
    if (quality, is_arpeggio) == ("sus4", True):
        reason = "an arpeggio of Dsus4 has the pitch classes of Gsus2, and merges with the G7 that follows"
        request.applymarker(pytest.mark.xfail(reason=reason, strict=True))
    for sharps in range(-5, 7):
        key, tonic = Key(sharps), 7 * sharps
        degrees = [(0, "maj"), (2, quality), (7, "7"), (0, "maj")]
        labels = [format_label(tonic + degree, name, key) for degree, name in degrees]
        expected = [(2 * index, 2 * index + 2, label) for index, label in enumerate(labels)]
        assert estimate_spans(build_notes(labels, is_arpeggio), key) == expected


def test_transcribed_cadence_changes_chord_on_each_beat():
    notes = kn.transcribe(CHORDS_PATH, threads=1)
    texts = [chord.text for chord in chords.estimate_chords(notes.array, notes.beats, notes.downbeats, C_MAJOR)]
    assert texts == ["C", "Dm", "G7", "Am", "Dm", "G", "C"]


def test_long_silence_has_no_chord_and_short_silence_continues_the_chord():
    assert estimate_spans(build_notes(["C:maj", "N", "N", "G:maj"])) == [(0, 2, "C:maj"), (2, 6, "N"), (6, 8, "G:maj")]
    assert estimate_spans(build_notes(["C:maj", "N", "C:maj"])) == [(0, 6, "C:maj")]


def test_result_is_the_same_across_blocks():
    labels = ["C:maj", "A:min", "D:min7", "G:7"] * (chords.BLOCK_BEATS // 8 + 1)
    assert [label for _, _, label in estimate_spans(build_notes(labels))] == labels


@pytest.mark.parametrize("beat_times", [np.zeros(0), np.array([1.0]), BEAT_TIMES[3:6], BEAT_TIMES - 0.05])
def test_chords_cover_the_notes_whatever_the_beats_cover(beat_times):
    spans = estimate_spans(build_notes(["F:maj", "G:maj"]), beat_times=beat_times)
    assert [label for _, _, label in spans] == ["F:maj", "G:maj"]
    assert (spans[0][0], spans[0][1], spans[1][1]) == (0, spans[1][0], 4)


def test_no_notes_give_no_chords_and_an_instantaneous_note_gives_one():
    assert estimate_spans(NoteArray.from_rows()) == []
    assert len(estimate_spans(NoteArray.from_rows([(1, 1, 60, 80)]))) == 1


def test_each_root_is_spelled_in_the_key_of_its_bar():
    spans = estimate_spans(build_notes(["F#:maj", "B:maj", "F#:maj"]), [Key(5), Key(5), Key(-5)])
    assert [label for _, _, label in spans] == ["F#:maj", "B:maj", "Gb:maj"]


@pytest.mark.parametrize(
    ("label", "key"),
    [("Bb:maj", "C"), ("Ab:maj", "C"), ("G#:dim7", "Am"), ("F#:min", "C"), ("Cb:maj", "Gb"), ("E:maj", "Eb")]
    + [("A:maj", "Db"), ("E#:dim", "F#"), ("G:dim", "B")],
)
def test_root_spelling(label, key):
    assert ChordSymbol(0, 1, label).transpose(0, Key.parse(key)).label == label


def test_properties_for_writers():
    chord, no_chord = ChordSymbol(0, 1, "Bb:hdim7"), ChordSymbol(0, 1, "N")
    assert (chord.root, chord.musicxml_kind, chord.text) == (("B", -1), "half-diminished", "Bbm7b5")
    assert (no_chord.root, no_chord.musicxml_kind, no_chord.text) == (None, "none", "N.C.")
    assert (chord.transpose(-2, Key(3)).label, no_chord.transpose(3)) == ("G#:hdim7", no_chord)


def test_intervals_match_harte_syntax():
    for name, quality in QUALITIES.items():
        assert tuple(mir_eval.chord.encode(f"C:{name}")[1].nonzero()[0]) == quality.intervals


@pytest.mark.parametrize("arguments", [(0, 1, "H:maj"), (0, 1, "C:13"), (0, 1, None), (2, 1, "N"), (-1, 1, "N")])
def test_invalid_symbols_are_rejected(arguments):
    with pytest.raises(kn.errors.LabelError, match="expected"):
        ChordSymbol(*arguments)
