"""MIDI files keep their tracks, controllers and maps of tempo, metre and key."""

from xml.etree import ElementTree

import mido
import numpy as np
import pytest
from conftest import ROOT, assert_same_notes, get_pitches

import keras_notes as kn
from keras_notes.core.instrumentation import ALL_CHANNELS, CONTROL_DTYPE, Instrumentation, Message, Part
from keras_notes.core.metre import Metre
from keras_notes.core.score import ScoreStructure

SCORES_DIRECTORY = ROOT / "tests" / "scores"
BAND_PATH = ROOT / "examples" / "scores" / "band.mid"
SCALE_PITCHES = (60, 62, 64, 65, 67, 69, 71, 72)


def create_note(start, end, pitch, channel=0):
    """Return (quarter note, message) pairs."""
    fields = {"note": pitch, "channel": channel}
    return [(start, mido.Message("note_on", **fields)), (end, mido.Message("note_off", **fields))]


def create_control(quarter, control, value, channel=0):
    return quarter, mido.Message("control_change", control=control, value=value, channel=channel)


def create_scale(starts, length=0.18):
    return [
        event for i, start in enumerate(starts) for event in create_note(start, start + length, SCALE_PITCHES[i % 8])
    ]


def create_maps(tempi=(), metres=()):
    events = [(quarter, mido.MetaMessage("set_tempo", tempo=mido.bpm2tempo(bpm))) for quarter, bpm in tempi]
    return events + [(quarter, mido.MetaMessage("time_signature", numerator=count)) for quarter, count in metres]


def load_tracks(directory, *tracks, midi_type=1):
    midi = mido.MidiFile(type=midi_type)
    for events in tracks:
        events = sorted(events, key=lambda event: event[0])
        deltas = np.diff([round(480 * quarter) for quarter, _ in events], prepend=0).tolist()
        midi.tracks.append([message.copy(time=delta) for (_, message), delta in zip(events, deltas, strict=True)])
    midi.save(directory / "source.mid")
    return kn.Notes.load(directory / "source.mid")


def list_messages(path, *types):
    times = np.cumsum([message.time for message in mido.MidiFile(path)])
    pairs = zip(times.round(3).tolist(), mido.MidiFile(path), strict=True)
    return [(time, message.copy(time=0)) for time, message in pairs if message.type in types]


def describe_parts(notes):
    return {name: (part.program, part.is_drum, get_pitches(part)) for name, part in notes.parts.items()}


@pytest.mark.parametrize("suffix", ["mid", "musicxml", "json"])
def test_parts_programs_and_drums_survive_each_format(tmp_path, suffix):
    band = kn.Notes.load(BAND_PATH)
    violin, bass, drums = band.parts.values()
    assert (list(band.parts), violin.program, bass.program, drums.is_drum) == (
        ["Violin", "Bass", "Drums"],
        40,
        32,
        True,
    )
    assert len(band) == len(violin) + len(bass) and {note.part for note in band} == {"Violin", "Bass"}
    transposed = kn.Notes.load(*band.transpose(2).save(tmp_path / f"a.{suffix}"))
    assert describe_parts(transposed) == describe_parts(band.transpose(2))
    assert get_pitches(transposed.parts["Drums"]) == get_pitches(drums) != []
    if suffix != "json":
        assert transposed.key == "G major" and b"la" in (tmp_path / f"a.{suffix}").read_bytes()


@pytest.mark.parametrize("options", [{}, {"tempo": 77}])
def test_controllers_bends_and_texts_survive_midi_to_midi(tmp_path, options):
    events = [
        (0, mido.Message("sysex", data=(0x7E, 0x7F, 9, 1))),
        (0, mido.Message("program_change", program=5)),
        (0.5, mido.Message("pitchwheel", pitch=-300)),
        (1, mido.MetaMessage("lyrics", text="é")),
        (2, mido.MetaMessage("marker", text="Chorus")),
        (2.5, mido.Message("aftertouch", value=9)),
        (3, mido.Message("program_change", program=7)),
        *(create_control(*fields) for fields in ((0.1, 64, 127), (1.5, 11, 40), (3.5, 64, 0))),
    ]
    notes = load_tracks(tmp_path, events + create_scale(range(8), 0.5))
    (path,) = notes.save(tmp_path / "a.mid", **options)
    for message_type in {message.type for _, message in events} | {"note_on"}:
        actual, expected = (list_messages(file, message_type) for file in (path, tmp_path / "source.mid"))
        assert [message for _, message in actual] == [message for _, message in expected]
        assert [time for time, _ in actual] == pytest.approx([time for time, _ in expected], abs=0.0015)
    assert_same_notes(kn.Notes.load(path), notes)
    assert list_messages(path, "note_off")[0][0] == pytest.approx(0.25, abs=0.0015)  # the key's release


def test_events_at_one_tick_count_in_their_order(tmp_path):
    pedal_change = [create_control(1, 64, 0), create_control(1, 64, 127)]
    events = [create_control(0, 64, 127), *create_note(0, 1, 60), *pedal_change, *create_note(0, 1, 64)]
    notes = load_tracks(tmp_path, [*events, create_control(5, 64, 0)])
    assert [note.offset for note in notes] == [0.5, 2.5]
    assert kn.Notes.load(*notes.save(tmp_path / "a.mid")) == notes


def test_sostenuto_holds_only_the_keys_that_are_down(tmp_path):
    events = [*create_note(0, 1, 48), create_control(0.5, 66, 127), *create_note(1, 2, 60), create_control(4, 66, 0)]
    assert [note.offset for note in load_tracks(tmp_path, events)] == [2, 1]


def test_general_midi_2_banks_select_drums_or_pitches(tmp_path):
    events = [create_control(0, 0, 120, 2), create_control(0, 0, 121, 9)]
    notes = load_tracks(tmp_path, events + create_note(0, 0, 38, 2) + create_note(0, 1, 60, 9), midi_type=0)
    assert describe_parts(notes) == {"Drums": (0, True, [38]), "Piano": (0, False, [60])}
    assert describe_parts(kn.Notes.load(*notes.save(tmp_path / "a.mid"))) == describe_parts(notes)


def test_format_2_tracks_play_in_sequence(tmp_path):
    notes = load_tracks(tmp_path, create_note(0, 4, 60), create_note(0, 4, 62), midi_type=2)
    assert [(note.onset, note.part) for note in notes] == [(0, None), (2, None)]


@pytest.mark.parametrize(("name", "key"), [("waltz30", "F# major"), ("g_flat", "Gb major")])
def test_short_file_keeps_its_metre_and_key(tmp_path, name, key):
    score = kn.Notes.load(*kn.Notes.load(SCORES_DIRECTORY / f"{name}.mid").save(tmp_path / "a.musicxml"))
    assert (score.time_signature, score.tempo, score.key) == ("3/4", 60, key)


@pytest.mark.parametrize("jitter_seconds", [0, 0.005, 0.015])
def test_playing_to_a_click_keeps_changes_of_tempo_and_metre_in_both_directions(tmp_path, jitter_seconds):
    starts = np.arange(0, 34, 0.5)
    jitter = np.random.default_rng(0).normal(0, 1.5 * jitter_seconds, len(starts))
    maps = create_maps([(0, 90), (10, 60), (22, 100)], [(0, 5), (10, 3), (22, 4)])
    (path,) = load_tracks(tmp_path, maps, create_scale((starts + jitter).clip(0), 0.4)).save(tmp_path / "a.musicxml")
    assert kn.Notes.load(path).array.quarter.tolist() == starts.tolist()
    assert [element.text for element in ElementTree.parse(path).iter("per-minute")] == ["90", "60", "100"]
    (path,) = kn.Notes.load(path).save(tmp_path / "a.mid")
    for name, field in (("set_tempo", "tempo"), ("time_signature", "numerator")):
        actual, expected = (list_messages(file, name) for file in (path, tmp_path / "source.mid"))
        assert [(time, getattr(m, field)) for time, m in actual] == [(time, getattr(m, field)) for time, m in expected]


@pytest.mark.parametrize("gaps", [np.full(60, 0.75), np.random.default_rng(0).uniform(0.5, 0.7, 60)])
def test_performance_under_the_default_tempo_is_analysed(tmp_path, gaps):
    assert not load_tracks(tmp_path, create_scale(np.cumsum(gaps))).structure.is_on_grid


@pytest.mark.parametrize(
    ("played_offsets", "written_offsets", "expected_text"),
    [([0, 0.6], [0, 0.5], "<words>Swing<"), (np.arange(5) / 5, np.arange(5) / 5, "<actual-notes>5<")],
)
def test_swing_and_quintuplets_are_written_as_such(tmp_path, played_offsets, written_offsets, expected_text):
    beats = np.arange(8)[:, None]
    (path,) = load_tracks(tmp_path, create_scale((beats + played_offsets).ravel())).save(tmp_path / "a.musicxml")
    assert kn.Notes.load(path).array.quarter == pytest.approx((beats + written_offsets).ravel())
    assert expected_text in path.read_text()


def test_part_and_bars_are_selected_from_midi(tmp_path):
    bass = kn.Notes.load(BAND_PATH).parts["Bass"]
    (path,) = kn.Notes.load(BAND_PATH).save(tmp_path / "a.mid", part="bass", bars="2")
    excerpt = kn.Notes.load(path)
    assert (get_pitches(excerpt), excerpt[0].onset, excerpt.program) == (get_pitches(bass[4:8]), 0, 32)


def test_bars_are_selected_from_a_performance(tmp_path, ode_labels):
    (path,) = ode_labels.save(tmp_path / "a.musicxml", bars=(2, 3), time_signature="4/4", tempo=166)
    assert get_pitches(kn.Notes.load(path)) == get_pitches(ode_labels[4:12])
    assert [measure.get("number") for measure in ElementTree.parse(path).iter("measure")] == ["2", "3"]


@pytest.mark.parametrize("first_beat_time", [-1.2, 0, 1.3])
def test_constructed_parts_are_written_on_a_given_beat_grid(tmp_path, first_beat_time):
    beat_times = first_beat_time + np.r_[0, np.cumsum(np.linspace(0.62, 0.5, 12))]
    times = beat_times[2:-1].tolist()
    notes = [kn.Note(t, t + 0.4, pitch, part=name) for t in times for name, pitch in (("bass", 40), ("drums", 36))]
    controls = np.array([(times[1], 0, ALL_CHANNELS, 0xB0, 7, 90)], CONTROL_DTYPE)
    parts, messages = (Part("bass", 33), Part("drums", is_drum=True)), (Message(times[1], "marker", b"Em"),)
    structure = ScoreStructure.from_beats(beat_times, [Metre(3, 4)] * 4)
    song = kn.Notes(notes, structure=structure, instrumentation=Instrumentation(parts, controls, messages))
    assert song.downbeats == pytest.approx(beat_times[3:12:3])
    (path,) = song.save(tmp_path / "a.mid")
    assert_same_notes(kn.Notes.load(path), song)
    assert [time for time, _ in list_messages(path, "marker", "control_change")] == pytest.approx(
        [times[1]] * 2, abs=0.002
    )
    assert kn.Notes.load(path).downbeats == pytest.approx(song.downbeats, abs=0.002)
    score = kn.Notes.load(*song.save(tmp_path / "a.musicxml"))
    assert describe_parts(score) == describe_parts(song) and score.array.quarter.tolist() == list(range(2, 12))
