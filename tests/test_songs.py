"""Beats from the audio, fixed tempi, beats files, chords, lead sheets and parts."""

from xml.etree import ElementTree

import numpy as np
import pretty_midi
import pytest
import soundfile
from conftest import CHORDS_PATH, MODEL_NAME, ODE_PATH, assert_same_notes

import keras_notes as kn
from keras_notes.analysis.bar_grid import build_detected_score
from keras_notes.cli import main
from keras_notes.core.errors import LabelError, OptionError
from keras_notes.inference import transcription

SAMPLE_RATE, TEMPO, START_SECONDS, BAR_COUNT = 16000, 100, 0.3, 6
PERIOD = 60 / TEMPO
TRIADS = [(60, 64, 67), (60, 65, 69), (62, 67, 71), (60, 64, 67)]


def create_band(start=0.0):
    """Return four bars at 120 bpm, with the chords C, F, G and C."""
    notes = []
    for beat in range(16):
        onset, triad = start + beat / 2, TRIADS[beat // 4]
        notes += [kn.Note(onset, onset + 0.5, pitch - 12, part="Piano") for pitch in triad]
        notes.append(kn.Note(onset, onset + 0.5, triad[beat % 3] + 12, part="Flute"))
        notes.append(kn.Note(onset, onset + 0.5, (36, 41, 43, 36)[beat // 4], part="Bass"))
    return kn.Notes(notes)


def create_grid(start=0.0, count=17, period=0.5):
    return kn.BeatGrid(start + period * np.arange(count), np.arange(count) % 4 == 0)


def attach_grid(notes, grid):
    array, structure = build_detected_score(notes.full_array, grid)
    return kn.Notes(array, structure=structure, instrumentation=notes.instrumentation)


def read_chord_roots(path):
    return [step.text for step in ElementTree.parse(path).iterfind(".//harmony/root/root-step")]


@pytest.fixture(scope="module")
def song_path(tmp_path_factory):
    """A melody and a bass over a synthetic kick, snare and hi-hat."""
    times = START_SECONDS + PERIOD * np.arange(4 * BAR_COUNT)
    notes = [kn.Note(time, time + 0.5, TRIADS[i // 4 % 4][i % 3] + 12) for i, time in enumerate(times)]
    notes += [kn.Note(time, time + 0.5, (36, 41, 43, 36)[i // 4 % 4]) for i, time in enumerate(times)]
    samples = 0.4 * np.pad(kn.Notes(notes).to_audio(SAMPLE_RATE), (0, SAMPLE_RATE))
    seconds, rng = np.arange(3200) / SAMPLE_RATE, np.random.default_rng(0)
    kick = np.sin(2 * np.pi * (55 * seconds + 2 * (1 - np.exp(-50 * seconds)))) * np.exp(-20 * seconds)
    for index, time in enumerate(START_SECONDS + PERIOD / 2 * np.arange(8 * BAR_COUNT)):
        noise, start = rng.normal(0, 0.3, len(seconds)), round(time * SAMPLE_RATE)
        snare = (noise + 0.4 * np.sin(2 * np.pi * 190 * seconds)) * np.exp(-25 * seconds)
        hi_hat = 0.2 * np.diff(noise, 2, prepend=[0, 0]) * np.exp(-60 * seconds)
        samples[start : start + len(seconds)] += 0.5 * (hi_hat + (kick, 0, snare, 0)[index % 4])
    path = tmp_path_factory.mktemp("song") / "song.wav"
    soundfile.write(path, samples / abs(samples).max(), SAMPLE_RATE)
    return path


@pytest.fixture(scope="module")
def song(song_path):
    return kn.transcribe(song_path, parts=True)


def assert_on_song_beats(notes):
    assert notes.structure.is_detected
    assert notes.tempo == pytest.approx(TEMPO, abs=1)
    assert abs(((notes.beats - START_SECONDS) / PERIOD + 0.5) % 1 - 0.5).max() * PERIOD < 0.05


def test_beats_come_from_the_audio_also_in_a_range(song_path):
    assert_on_song_beats(kn.transcribe(song_path, "melody", start=4, end=12))
    assert kn.transcribe(song_path, "melody", end=2, rhythm_model=None).structure is None


def test_solo_piano_keeps_the_bars_of_the_notation_model():
    notes = kn.transcribe(ODE_PATH)
    assert notes.downbeats.tolist() == kn.Notes(notes).downbeats.tolist()


def test_table_output_does_not_load_the_rhythm_model(tmp_path, monkeypatch):
    monkeypatch.setattr(transcription, "load_rhythm_graph", lambda model: pytest.fail("loaded the rhythm model"))
    assert main(["transcribe", str(ODE_PATH), "--model", MODEL_NAME, "-o", str(tmp_path / "notes.csv")]) == 0


@pytest.mark.parametrize("start", [0, 0.02, 0.05, 0.08, 0.2, 0.7, 1.4, 1.6, 2.9, 3.6, 4.5, 60])
def test_lead_in_has_a_plausible_tempo_and_notes_keep_their_times(start, tmp_path):
    notes = attach_grid(create_band(start), create_grid(start))
    midi = pretty_midi.PrettyMIDI(str(notes.save(tmp_path / "band.mid")[0]))
    times, tempi = midi.get_tempo_changes()
    assert abs(np.log2(tempi / 120)).max() < 0.6
    assert tempi[times > start + 0.5] == pytest.approx(120, rel=0.01)
    first_index = np.searchsorted(times, max(midi.get_downbeats()[1], 1) + 0.001) - 1
    assert tempi[first_index:] == pytest.approx(120, rel=0.01)
    assert abs(midi.get_downbeats() - (start + 2)).min() < 0.002
    assert sorted(n.start for i in midi.instruments for n in i.notes) == pytest.approx(notes.array.onset, abs=0.002)


def test_beats_are_extrapolated_over_earlier_and_later_notes():
    notes = attach_grid(create_band(1), create_grid(3, count=8))
    assert notes.beats == pytest.approx(1 + np.arange(16) / 2)
    assert notes.downbeats == pytest.approx([1, 3, 5, 7])


@pytest.mark.parametrize(
    ("options", "expected_downbeats"),
    [
        ({"time_signature": "3/4"}, [0, 1.5, 3]),
        ({"first_downbeat": 0.5}, [0, 0.5, 2.5]),
        ({"tempo": 60}, [0, 4]),
        ({"beats": np.arange(30) * 0.75, "time_signature": "2/4"}, [0, 1.5, 3]),
    ],
)
def test_options_override_the_detected_grid(options, expected_downbeats):
    downbeats = attach_grid(create_band(), create_grid()).to_pretty_midi(**options).get_downbeats()
    assert downbeats[: len(expected_downbeats)] == pytest.approx(expected_downbeats, abs=0.01)


def test_fixed_tempo_writes_one_tempo_and_true_times(tmp_path):
    notes = create_band(0.37).parts["Flute"]
    midi = pretty_midi.PrettyMIDI(str(notes.save(tmp_path / "flute.mid", fixed_tempo=92)[0]))
    assert midi.get_tempo_changes()[1] == pytest.approx([92], abs=0.001)
    assert_same_notes(kn.Notes.load(tmp_path / "flute.mid"), notes)


def test_beats_file_sets_the_bars(tmp_path):
    create_band(1).save(tmp_path / "band.csv")
    (tmp_path / "taps.csv").write_text("".join(f"{1 + i / 2},{(i + 2) % 3 + 1}\n" for i in range(12)))
    arguments = [tmp_path / "band.csv", "--beats", tmp_path / "taps.csv", "-o", tmp_path / "band.mid"]
    assert main(["convert", *map(str, arguments)]) == 0
    downbeats = pretty_midi.PrettyMIDI(str(tmp_path / "band.mid")).get_downbeats()
    assert downbeats[downbeats > 1] == pytest.approx([1.5, 3, 4.5, 6, 7.5], abs=0.002)


@pytest.mark.parametrize(
    "options",
    [{"beats": [1]}, {"beats": [2, 1]}, {"beats": {}}, {"beats": [1, 2], "tempo": 60}, {"fixed_tempo": 0}],
)
def test_invalid_rhythm_options_are_rejected(options, tmp_path):
    with pytest.raises(OptionError, match=r"beats|tempo"):
        create_band().save(tmp_path / "band.mid", **options)


def test_beats_file_with_one_beat_is_rejected(tmp_path):
    (tmp_path / "taps.csv").write_text("0.5\n")
    with pytest.raises(LabelError, match=r"taps\.csv: expected at least 2 beats"):
        create_band().save(tmp_path / "band.mid", beats=tmp_path / "taps.csv")


def test_chords_are_spelled_in_the_key():
    assert [chord.text for chord in create_band().transpose(3).chords] == ["Eb", "Ab", "Bb", "Eb"]
    assert kn.Notes().chords == []


@pytest.mark.parametrize("source_name", ["band.json", "band.mid", "band.musicxml"])
@pytest.mark.parametrize(
    ("options", "expected_roots"),
    [({}, "CFGC"), ({"bars": (2, 3)}, "FG"), ({"instrument": "clarinet"}, "DGAD"), ({"part": "Bass"}, "CFGC")],
)
def test_lead_sheet_has_one_staff_and_the_chords_of_all_parts(source_name, options, expected_roots, tmp_path):
    notes, path = kn.Notes.load(create_band().save(tmp_path / source_name, tempo=120)[0]), tmp_path / "lead.musicxml"
    options = options | ({} if notes.structure else {"tempo": 120})
    lead_sheet = kn.Notes.load(notes.save(path, lead_sheet=True, **options)[0])
    assert "".join(read_chord_roots(path)) == expected_roots
    assert len(lead_sheet) == 4 * len(expected_roots)
    assert (lead_sheet.array.pitch > 60).all() == ("part" not in options)


def test_plain_conversion_gains_no_chord_symbols(tmp_path):
    notes = create_band()
    assert notes.chords
    assert not read_chord_roots(notes.save(tmp_path / "band.musicxml")[0])
    assert not kn.Notes.load(notes.save(tmp_path / "band.mid")[0]).instrumentation.messages[1:]


def test_parts_are_tracks_and_staves_with_chord_symbols(song, tmp_path):
    assert_on_song_beats(song)
    assert {"bass", "drums"} < song.parts.keys()
    assert song.parts["drums"].is_drum
    midi = kn.Notes.load(song.save(tmp_path / "song.mid")[0])
    assert {name: len(part) for name, part in midi.parts.items()} == {n: len(p) for n, p in song.parts.items()}
    markers = [message.content.decode() for message in midi.instrumentation.messages if message.kind == "marker"]
    assert markers == [chord.text for chord in song.chords]
    assert list(kn.Notes.load(song.save(tmp_path / "song.musicxml")[0]).parts) == list(song.parts)
    assert read_chord_roots(tmp_path / "song.musicxml") == [chord.label[0] for chord in song.chords]
    assert song.parts["bass"].downbeats[1:3] == pytest.approx(song.downbeats[1:3])


@pytest.mark.parametrize("model", ["piano", "melody"])
def test_solo_piano_has_no_drums_and_silence_has_no_parts(model):
    assert {"melody", "accompaniment"} >= kn.transcribe(CHORDS_PATH, model, parts=True).parts.keys() != set()
    assert not kn.transcribe(np.zeros(8000), model, sample_rate=SAMPLE_RATE, parts=True).parts


def test_lead_sheet_command_writes_a_pdf(tmp_path):
    assert main(["transcribe", str(CHORDS_PATH), "--lead-sheet", "--out-dir", str(tmp_path)]) == 0
    assert [path.name for path in tmp_path.iterdir()] == ["cadence.pdf"]
