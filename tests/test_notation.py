import json
import os
import re
import shutil
import subprocess
from fractions import Fraction
from xml.etree import ElementTree

import mido
import music21
import numpy as np
import pretty_midi
import pytest
from conftest import assert_same_notes

import keras_notes as kn
from keras_notes.analysis.analyzer import analyse_notes
from keras_notes.analysis.features import BEAT_PERIODS, infer_releases
from keras_notes.analysis.periodicity import LAG_BEATS, measure_periodicity
from keras_notes.core.key import Key
from keras_notes.core.note_array import NoteArray
from keras_notes.core.notes import midi_to_note, note_to_midi
from keras_notes.core.options import WriteOptions
from keras_notes.core.score import BAR_DTYPE, SCORE_NOTE_DTYPE, Score, ScoreStructure
from keras_notes.errors import LabelError, OptionError
from keras_notes.formats import engraving
from keras_notes.notation.layout import lay_out_score
from keras_notes.synthesis.notation_examples import NotationBatchGenerator

# Each token is a note, a chord or a rest, with an optional ":duration" in beats (default 1).
ODE_TUNE = "F#4 F#4 G4 A4 A4 G4 F#4 E4 D4 D4 E4 F#4 F#4:3/2 E4:1/2 E4:2"
ODE_TUNE += " F#4 F#4 G4 A4 A4 G4 F#4 E4 D4 C#4 E4 F#4 E4:3/2 D4:1/2 D4:2"
AMAZING_GRACE_TUNE = "C4 F4:2 A4:1/2 F4:1/2 A4:2 G4 F4:2 D4 C4:2 C4 F4:2 A4:1/2 F4:1/2 A4:2 G4 C5:2 Bb4 A4:2 G4 F4:3"
JIG_TUNE = " ".join(f"{name}:1/3" for name in ["B4", "G4", "G4", "D4", "G4", "G4"]) + " B4:2/3 C5:1/3 D5:2/3 B4:1/3 "
JIG_TUNE = 2 * (JIG_TUNE + "C5:1/3 A4:1/3 A4:1/3 F#4:2/3 A4:1/3 G4:2 ")
MIXED_RHYTHM_TUNE = "G4 C5:3/2 D5:1/2 E5:1/3 D5:1/3 C5:1/3 D5 E5:2 rest A4:3/4 B4:1/4 C5:5 F#4 G4 B4 C5:4"


def perform_tune(tune, tempo=100, start=0.6, duration_ratio=0.9, acceleration=0.0, jitter=0.008):
    rng, notes, time = np.random.default_rng(0), [], start
    for token in tune.split():
        names, _, beats = token.partition(":")
        seconds = Fraction(beats or 1) * 60 / tempo / (1 + acceleration * time)
        for name in names.split("+") if names != "rest" else []:
            onset = max(time + rng.normal(0, jitter), 0)
            notes.append(kn.Note(onset, onset + duration_ratio * seconds, note_to_midi(name)))
        time += seconds
    return kn.Notes(notes)


def generate_random_notes(seed, note_count):
    rng = np.random.default_rng(seed)
    onsets = rng.exponential(0.25, note_count).cumsum().tolist()
    return kn.Notes(kn.Note(onset, onset + rng.uniform(0.01, 2), int(rng.integers(0, 128))) for onset in onsets)


def save_and_parse(notes, directory, **options):
    return music21.converter.parse(*notes.save(directory / "a.musicxml", **options), forceSource=True)


def format_part(part):
    names_and_lengths = [
        (note.nameWithOctave.replace("-", "b") if note.isNote else "rest", note.quarterLength)
        for note in part.stripTies().flatten().notesAndRests
    ]
    return " ".join(name if length == 1 else f"{name}:{Fraction(length)}" for name, length in names_and_lengths)


@pytest.mark.parametrize(
    ("tune", "tempo", "metre", "key", "pickup_start"),
    [
        (ODE_TUNE, 120, "4/4", "D major", 0),
        (AMAZING_GRACE_TUNE, 90, "3/4", "F major", 48),
        (JIG_TUNE, 105, "6/8", "G major", 0),
    ],
)
def test_tempo_metre_and_key_are_inferred(tune, tempo, metre, key, pickup_start):
    score = lay_out_score(perform_tune(tune, tempo), WriteOptions())
    assert score.tempo == pytest.approx(tempo, rel=0.02)
    assert (str(score.bar_lines[0].metre), str(score.bar_lines[0].key), score.pickup_start) == (
        metre,
        key,
        pickup_start,
    )


@pytest.mark.parametrize("start", [0, 0.05, 0.6, 7.3])
def test_midi_bar_lines_track_accelerating_tempo(tmp_path, start):
    notes = perform_tune(f"{AMAZING_GRACE_TUNE} rest:2 {AMAZING_GRACE_TUNE}", start=start, acceleration=0.004)
    notes.save(tmp_path / "a.mid", time_signature="3/4")
    assert_same_notes(kn.Notes.load(tmp_path / "a.mid"), notes)
    midi = pretty_midi.PrettyMIDI(tmp_path / "a.mid")
    downbeats = midi.get_downbeats()
    assert max(abs(downbeats - note.onset).min() for note in notes if note.offset - note.onset > 0.75) < 0.03
    assert midi.get_tempo_changes()[1].max() <= 960
    assert midi.key_signature_changes[0].key_number == 5


def test_constant_tempo_is_written_as_one_tempo_event():
    times, tempi = (
        perform_tune(JIG_TUNE, 100, jitter=0.003).to_pretty_midi(tempo="100", time_signature="6/8").get_tempo_changes()
    )
    assert tempi[times > 0.5] == pytest.approx([150], abs=0.01)  # MIDI tempo is in quarter notes per minute


def test_quantize_aligns_notes_to_grid(tmp_path):
    file = mido.MidiFile(*perform_tune(ODE_TUNE, jitter=0.02).save(tmp_path / "a.mid", quantize=True, tempo=100))
    beats = np.cumsum([message.time for message in file.tracks[1]]) / file.ticks_per_beat
    onset_beats, offset_beats = (
        beats[[message.type == message_type for message in file.tracks[1]]] for message_type in ("note_on", "note_off")
    )
    assert onset_beats[0] % 4 == 0
    assert list(offset_beats - onset_beats) == [Fraction(token.partition(":")[2] or 1) for token in ODE_TUNE.split()]


def test_tempo_is_reestimated_after_long_silence():
    first_piece = perform_tune(f"{ODE_TUNE} " * 11, 100)
    second_piece = perform_tune(f"{ODE_TUNE} " * 2, 84, start=first_piece[-1].offset + 5)
    times, tempi = kn.Notes([*first_piece, *second_piece]).to_pretty_midi().get_tempo_changes()
    assert np.interp([60, second_piece[20].onset], times, tempi) == pytest.approx([100, 84], rel=0.04)


def test_bar_lines_realign_after_pause():
    waltz = "C3+C4+G4+E5:2 D5 " * 16
    score = lay_out_score(
        perform_tune(f"{waltz} C3+C4+G4+E5:4 {waltz}"), WriteOptions.parse(tempo=100, time_signature="3/4")
    )
    onset_positions = [s.start for bar in score.staves[1] for s in bar.voices[0] if s.heads and not s.ends_tie]
    assert len(onset_positions) == 33 and set(onset_positions) == {0}


@pytest.mark.parametrize("downbeat_index", [0, 1, 2, 3])
def test_first_downbeat_overrides_the_predicted_bar_lines_throughout(downbeat_index):
    notes = perform_tune("C3+G3+E5 D5 E5 G5 G2+D3+D5 B4 D5 F5 " * 8)
    downbeat_time = 0.6 + 0.6 * downbeat_index
    options = WriteOptions.parse(tempo=100, time_signature="4/4", first_downbeat=downbeat_time)
    assert analyse_notes(notes, options).downbeats[-16:] == pytest.approx(downbeat_time + 2.4 * np.arange(16), abs=0.03)


def test_hints_keep_exact_rhythm_whose_accents_contradict_the_bars():
    notes = perform_tune("C3+C4+G4+E5:2 D5 " * 8 + "D5 " + "C3+C4+G4+E5:2 D5 " * 16, start=0, jitter=0)
    options = WriteOptions.parse(tempo=100, time_signature="3/4", first_downbeat=0)
    assert analyse_notes(notes, options).rhythm.steps == pytest.approx(notes.array.onset / 0.6 * 24)


def test_first_downbeat_may_be_a_rest():
    options = WriteOptions.parse(tempo=100, time_signature="4/4", first_downbeat=0.3)
    steps = analyse_notes(perform_tune(ODE_TUNE), options).rhythm.steps
    assert steps[:4].tolist() == [12, 36, 60, 84]


def test_eight_bars_with_final_ritardando_stay_eight_bars():
    notes = perform_tune("A2+E5 E3+A3+C#5 E3+A3+C#5:1/2 D5:1/2 E2+B4 E3+G#3+D5 E3+G#3+B4 " * 4, jitter=0.015).array
    notes = kn.Notes(notes.map_times(lambda times: times + 0.08 * (times - 11).clip(0) ** 2))
    score = lay_out_score(notes, WriteOptions.parse(tempo=100, time_signature="3/4", first_downbeat=0.6))
    assert [notes[bar.voices[0][0].heads[0].note_index].pitch for bar in score.staves[1]] == [45, 40] * 4


@pytest.mark.parametrize(
    ("metre", "bar_lengths", "expected_metres"),
    [("3/4", [3, 3, 2, 3], ["3/4", "3/4", "2/4", "3/4"]), ("6/8", [6, 6], ["6/8", "6/8"])],
)
def test_given_beats_keep_their_bar_lines_under_a_time_signature(metre, bar_lengths, expected_metres):
    numbers = np.concatenate([np.arange(length) for length in bar_lengths])
    beats = kn.BeatGrid(0.6 + 0.6 * np.arange(len(numbers)), numbers == 0)
    analysis = analyse_notes(perform_tune("C4 " * len(beats)), WriteOptions.parse(beats=beats, time_signature=metre))
    assert [str(bar.metre) for bar in analysis.bars] == expected_metres
    assert analysis.downbeats == pytest.approx(beats.times[beats.is_downbeat], abs=0.001)


@pytest.mark.parametrize(
    ("tune", "beat_count", "expected"),
    [(JIG_TUNE, 2, "6/8"), (ODE_TUNE, 4, "4/4"), (AMAZING_GRACE_TUNE.removeprefix("C4 "), 3, "3/4")],
)
def test_given_beats_get_their_subdivision_despite_rubato_within_each_beat(tune, beat_count, expected):
    notes, beat_times = perform_tune(tune, 60, start=0, jitter=0).array, np.arange(33.0)
    notes = kn.Notes(notes.map_times(lambda times: 0.7 * (times + 0.07 * np.sin(np.pi * times) ** 2)))
    beats = kn.BeatGrid(0.7 * beat_times, beat_times % beat_count == 0)
    assert str(analyse_notes(notes, WriteOptions.parse(beats=beats)).rhythm.metre) == expected


def test_swing_on_given_beats_is_notated_in_simple_metre():
    notes = perform_tune("C3+E4:2/3 G4:1/3 E3+A4:2/3 G4:1/3 G3+Bb4:2/3 A4:1/3 A3+G4:2/3 E4:1/3 " * 6)
    beats = kn.BeatGrid(0.6 + 0.6 * np.arange(25), np.arange(25) % 4 == 0)
    analysis = analyse_notes(notes, WriteOptions.parse(beats=beats))
    assert (str(analysis.rhythm.metre), analysis.swing) == ("4/4", pytest.approx((1, 2 / 3), abs=0.02))


def test_long_rest_keeps_its_bars():
    options = WriteOptions.parse(tempo=100, time_signature="4/4")
    steps = analyse_notes(perform_tune(f"{ODE_TUNE} rest:400 {ODE_TUNE}"), options).rhythm.steps
    assert (steps[30:] - steps[:30]).tolist() == [432 * 24] * 30


def test_notes_that_end_together_are_released_at_the_next_onset_of_their_hand():
    notes = NoteArray.from_rows([(0, 2, 40, 80), (0, 2, 72, 80), (0.5, 2, 74, 80), (1, 2, 76, 80), (2, 3, 76, 80)])
    assert infer_releases(notes).release.tolist() == [2, 0.5, 1, 2, 3]


def test_periodicity_peaks_at_the_length_of_a_repeated_bar():
    notes = perform_tune("C3+E5 G3 C5 " * 12, tempo=60 / BEAT_PERIODS[9]).array
    similarities = measure_periodicity(notes)[9, :-4].reshape(len(LAG_BEATS), -1)[:, 1:].sum(axis=1)
    assert set(LAG_BEATS[np.argsort(-similarities)[:4]]) == {3, 6, 9, 12}


def test_training_batches_are_reproducible_and_label_the_bar_lines():
    rows = [(quarter, 1, 60 + quarter % 3, 0, 0, 0, 0) for quarter in range(900)]
    rows += [(quarter, 3, 40, 4, 0, 1, 0) for quarter in range(0, 900, 3)]
    bars = np.array([(quarter, 0, 3, 4, 0, 0) for quarter in range(0, 900, 3)], BAR_DTYPE)
    score = Score.from_records(np.array(rows, SCORE_NOTE_DTYPE), ScoreStructure(bars, np.array([[0, 90.0]])))
    timing = Score(score.notes[:0], ScoreStructure(bars, np.c_[np.arange(60), 90 + np.arange(60) % 7]))
    generator = NotationBatchGenerator([score, timing], batch_size=2, seed=0)
    for step in range(4):
        (inputs, labels), (repeated_inputs, _) = generator.generate_batch(step), generator.generate_batch(step)
        assert all(np.array_equal(inputs[name], repeated_inputs[name]) for name in inputs)
        assert set(labels["position"][labels["staff"] == 1].tolist()) <= {0}
        assert set(labels["position"].ravel().tolist()) == {0, 24, 48}


@pytest.mark.parametrize("duration_ratio", [0.9, 1.0])
def test_pickup_dots_triplets_ties_and_rests_are_notated(tmp_path, duration_ratio):
    (part,) = save_and_parse(
        perform_tune(MIXED_RHYTHM_TUNE, duration_ratio=duration_ratio),
        tmp_path,
        tempo=100,
        time_signature="4/4",
        key="C",
    ).parts
    assert format_part(part) == MIXED_RHYTHM_TUNE
    assert [bar.duration.quarterLength for bar in part["Measure"]] == [1, 4, 4, 4, 4, 4]
    assert [note.tie.type for note in part["Note"] if note.tie] == ["start", "stop"]


def test_pedalled_piano_is_notated_on_two_staves_without_ties(tmp_path):
    unpedalled_notes = perform_tune("C3+G3+E5 D5 C5+G5 E5 F2+C3+F5 A5 G5 F5 " * 3)
    pedalled_notes = kn.Notes(
        kn.Note(note.onset, 0.6 + 2.4 * ((note.onset - 0.5) // 2.4 + 1), note.pitch) for note in unpedalled_notes
    )
    upper_staff, lower_staff = save_and_parse(pedalled_notes, tmp_path, tempo=100, time_signature="4/4").parts
    assert [part["Clef"].first().sign for part in (upper_staff, lower_staff)] == ["G", "F"]
    assert [(len(chord), chord.quarterLength) for chord in lower_staff.flatten().notesAndRests] == [(2, 4)] * 6
    assert [(note.quarterLength, note.tie) for note in upper_staff.flatten().notesAndRests] == [(1, None)] * 24


@pytest.mark.parametrize("bar_count", [10, 16])
def test_lower_staff_changes_clef_for_long_high_passage(tmp_path, bar_count):
    notes = perform_tune("C3+G3+E5:2 D5 " * bar_count + "E4+G4+E6:2 D6 " * 10)
    staves = save_and_parse(notes, tmp_path, tempo=100, time_signature="3/4").parts
    clefs = [[(clef.measureNumber, clef.sign) for clef in staff["Clef"]] for staff in staves]
    assert clefs == [[(1, "G")], [(1, "F"), (bar_count + 1, "G")]]


def test_detuned_low_melody_is_notated_in_tune_in_bass_clef(tmp_path):
    pitch_errors = np.random.default_rng(0).uniform(-0.2, 0.2, 99)
    detuned_notes = kn.Notes(
        kn.Note(note.onset, note.offset, note.pitch - 12.4 + pitch_error)
        for note, pitch_error in zip(perform_tune(ODE_TUNE), pitch_errors, strict=False)
    )
    (part,) = save_and_parse(detuned_notes, tmp_path, tempo=100).parts
    assert format_part(part) == ODE_TUNE.replace("4", "3")
    assert part["Clef"].first().sign == "F"


@pytest.mark.parametrize(
    ("key", "sharp_count", "pitch", "spelling"),
    [
        ("Bb major", -2, 63, ("E", -1, 4)),
        ("f# minor", 3, 65, ("E", 1, 4)),
        ("Am", 0, 68, ("G", 1, 4)),
        ("AM", 3, 68, ("G", 1, 4)),
        ("bm", 2, 70, ("A", 1, 4)),
        ("Eb", -3, 68, ("A", -1, 4)),
        ("G-flat", -6, 59, ("C", -1, 4)),
    ],
)
def test_key_determines_signature_and_pitch_spelling(key, sharp_count, pitch, spelling):
    tonic = 60 + 7 * (sharp_count + 3 * Key.parse(key).is_minor) % 12
    pitches = [tonic, tonic + 2, tonic + 4 - Key.parse(key).is_minor, tonic + 7, tonic, pitch, tonic, tonic + 7, tonic]
    score = lay_out_score(perform_tune(" ".join(map(midi_to_note, pitches))), WriteOptions.parse(key=key))
    noteheads = [notehead for staff in score.staves for bar in staff for s in bar.voices[0] for notehead in s.heads]
    assert (Key.parse(key).sharps, next(notehead.spelling for notehead in noteheads if notehead.note_index == 5)) == (
        sharp_count,
        spelling,
    )


def test_accidentals_apply_until_end_of_bar(tmp_path):
    (path,) = perform_tune("F#4 F#4 G4 Bb4 F#4 G4 F4:2").save(
        tmp_path / "a.musicxml", tempo=100, time_signature="4/4", key="Gm", first_downbeat=0.6
    )
    accidentals = [note.findtext("accidental") for note in ElementTree.parse(path).iter("note")]
    assert accidentals == ["sharp", None, None, None, "sharp", None, "natural"]


@pytest.mark.parametrize("metre", [None, "3/4", "6/8", "2/2", "7/8", "3/8"])
@pytest.mark.parametrize("note_count", [0, 1, 70])
def test_random_notes_produce_complete_bars_and_preserve_midi_times(tmp_path, metre, note_count):
    notes = generate_random_notes(note_count, note_count)
    assert_same_notes(kn.Notes.load(*notes.save(tmp_path / "a.mid", time_signature=metre)), notes)
    score = save_and_parse(notes, tmp_path, time_signature=metre)
    bars = [bar for bar in score["Measure"] if bar.number]
    voice_durations = {
        sum(Fraction(element.quarterLength) for element in voice.notesAndRests)
        for bar in bars
        for voice in bar.voices or [bar]
    }
    assert voice_durations == {score["TimeSignature"].first().barDuration.quarterLength}
    onset_pitches = [
        pitch for note in score.flatten().notes if not note.tie or note.tie.type == "start" for pitch in note.pitches
    ]
    assert note_count - 1 <= len(onset_pitches) <= note_count  # two onsets of the same pitch may merge


def test_svg_contains_all_pages_with_unique_ids(tmp_path, monkeypatch):
    monkeypatch.setattr(engraving, "BARS_PER_CHUNK", 12)
    (path,) = perform_tune(f"{ODE_TUNE} " * 5).save(tmp_path / "a.svg", tempo=100, time_signature="4/4")
    elements = list(ElementTree.parse(path).iter())
    classes, ids = ([element.get(name) for element in elements if element.get(name)] for name in ("class", "id"))
    assert (classes.count("note"), classes.count("page")) == (5 * len(ODE_TUNE.split()), 4)
    assert len(set(ids)) == len(ids)
    assert set(re.findall(r'href="#(.*?)"', path.read_text())) <= set(ids)


def test_title_is_escaped_in_each_format(tmp_path):
    title, expected_title = '<b>Für & 音楽\x00\udcff"x"', '<b>Für & 音楽  "x"'
    output_paths = {
        suffix: kn.Notes().save(tmp_path / f"a.{suffix}", title=title)[0] for suffix in ("musicxml", "svg", "mid")
    }
    assert ElementTree.parse(output_paths["musicxml"]).findtext("work/work-title") == expected_title
    assert ElementTree.parse(output_paths["svg"]).findtext("{*}text") == expected_title
    assert mido.MidiFile(output_paths["mid"], charset="utf-8").tracks[0].name == expected_title
    assert mido.MidiFile(*kn.Notes().save(tmp_path / "Für.mid")).tracks[0].name == "Für"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tempo": 0}, "20 to 400"),
        ({"tempo": "fast"}, "got 'fast'"),
        ({"tempo": float("nan")}, "got nan"),
        ({"time_signature": "4/3"}, "such as 3/4"),
        ({"time_signature": "0/4"}, "got '0/4'"),
        ({"key": "H"}, "such as G"),
        ({"key": "D# major"}, "write it as Eb major"),
        ({"audio": np.zeros(9)}, "sample_rate"),
    ],
)
def test_invalid_write_options_raise_option_error(tmp_path, options, message):
    with pytest.raises(OptionError, match=message):
        WriteOptions.parse(**options)
    with pytest.raises(OptionError, match=message):
        perform_tune(ODE_TUNE).save(tmp_path / "a.mid", **options)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("suffix", ["mid", "musicxml", "wav"])
def test_excessive_note_offset_is_rejected(tmp_path, suffix):
    with pytest.raises(LabelError, match="1e.09 s"):
        kn.Notes([kn.Note(0, 1e9, 60)]).save(tmp_path / f"a.{suffix}")


@pytest.mark.full
def test_musescore_opens_musicxml_output(tmp_path):
    pieces = [
        kn.Notes(),
        perform_tune("C4"),
        perform_tune(MIXED_RHYTHM_TUNE),
        perform_tune(JIG_TUNE),
        generate_random_notes(0, 300),
    ]
    paths = [notes.save(tmp_path / f"{index}.musicxml", title="<é&>")[0] for index, notes in enumerate(pieces)]
    (tmp_path / "jobs.json").write_text(json.dumps([{"in": str(path), "out": f"{path}.mscx"} for path in paths]))
    command = [shutil.which("mscore3") or "mscore", "-j", tmp_path / "jobs.json"]
    result = subprocess.run(command, env=os.environ | {"QT_QPA_PLATFORM": "offscreen"}, capture_output=True, text=True)
    assert result.returncode == 0 and "Error" not in result.stderr, result.stderr
    for path in paths:
        converted_tree = ElementTree.parse(f"{path}.mscx")
        assert len(converted_tree.findall(".//Note")) == len(ElementTree.parse(path).findall(".//pitch"))
        assert not converted_tree.findall(".//Measure[@len]")[2:]  # at most one pickup bar per staff
