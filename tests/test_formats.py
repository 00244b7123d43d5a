import json
import wave

import mido
import numpy as np
import pretty_midi
import pytest
from conftest import ODE_PATH, assert_same_notes, run_python
from PIL import Image

import keras_notes as kn
from keras_notes import formats
from keras_notes.core.annotations import Annotations
from keras_notes.errors import AudioError, LabelError, OptionError, OutputError
from keras_notes.evaluation import report
from keras_notes.formats import png

TWO_NOTES = kn.Notes([kn.Note(0.5, 1.25, 60), kn.Note(1.5, 2.0, 70)])
CONTOUR_TIMES = np.arange(220) / 100
GLIDE_CONTOUR = kn.Contour(
    np.c_[CONTOUR_TIMES, 440 * 2 ** ((np.where(CONTOUR_TIMES < 1.4, 59.5 + CONTOUR_TIMES, 70) - 69) / 12)]
)
NOTES_WITH_CONTOUR = kn.Notes(TWO_NOTES, GLIDE_CONTOUR)


@pytest.mark.parametrize("suffix", [".mid", ".csv", ".json", ".MID"])
@pytest.mark.parametrize("note_count", [0, 200])
def test_notes_round_trip_through_each_format(tmp_path, suffix, note_count):
    rng = np.random.default_rng(0)
    times = np.cumsum(rng.uniform(0.01, 0.5, note_count + 1))
    notes = kn.Notes(
        kn.Note(times[i], times[i + 1], int(rng.integers(60, 63)), int(rng.integers(1, 128))) for i in range(note_count)
    )
    notes.save(tmp_path / f"take{suffix}")
    loaded_notes = kn.Notes.load(tmp_path / f"take{suffix}")
    assert_same_notes(loaded_notes, notes)
    assert [note.velocity for note in loaded_notes] == [note.velocity for note in notes]
    assert [path.name for path in tmp_path.iterdir()] == [f"take{suffix}"]


def test_note_name_uses_scientific_pitch_notation():
    assert [kn.Note(0, 1, pitch).name for pitch in (21, 60, 70, 108)] == ["A0", "C4", "A#4", "C8"]


@pytest.mark.parametrize(
    "text",
    [
        "onset,offset,pitch\n0.5,1.25,60\n1.5,2,70",
        "\ufeffOnset;Offset;PITCH\r\n0,5;1,25;60\r\n;;\r\n1,5;2;70\r\n",
        "My take, Monday\n\npitch\tonset\toffset\tcomment\nBb4\t1.5\t2\tsoft\nC4\t.5\t1.25\n",
        '"onset", "offset", "pitch",\r"0,5", "1,25", 60.0,\r1.5 , 2 , A#4,',
    ],
)
def test_csv_dialects_are_parsed(tmp_path, text):
    (tmp_path / "a.csv").write_bytes(text.encode())
    assert kn.Notes.load(tmp_path / "a.csv") == TWO_NOTES


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "0.5,1,60,80", "no header line"),
        ("a.csv", "onset,offset,pitch\n\n1,2,loud", "line 3: the pitch 'loud' is not a number"),
        ("a.csv", "onset,offset,pitch\n1,0.5,60", "line 2: expected 0 <= onset <= offset"),
        ("a.csv", "onset,offset,pitch\nnan,1,60", "line 2: expected 0 <= onset"),
        ("a.csv", "onset,offset,pitch\n1,2,440", "pitch from 0 to 127"),
        ("a.csv", "onset,offset,pitch\n1,5,2,5,60", "5 cells, and the table has 3"),
        ("a.csv", "onset,offset,pitch\n1,2", "the pitch is missing"),
        ("a.csv", "onset,offset,pitch\n#REF!,2,60", "the onset '#REF!' is not a number"),
        ("a.json", "[1]", "must contain an object"),
        ("a.json", '{"notes": [{"onset": 1}]}', "note 1: the offset is missing"),
        ("a.json", '{"notes": [], "drum_hits": [{"onset": 1}]}', "drum hit 1: the offset is missing"),
        ("a.json", '{"format_version": 2, "notes": []}', "format_version 2"),
        ("a.mid", "MThd", "not a readable MIDI file"),
        (
            "a.json",
            '{"notes": [], "contour": {"time": [0], "frequency": []}}',
            "contour: expected lists of equal length",
        ),
        ("a.json", '{"notes": [], "contour": {"time": [0]}}', "contour: the frequency is missing"),
        ("a.svg", "<svg/>", "must end in one of .mid, .midi, .csv, .tsv, .txt, .json, .musicxml"),
        ("a.doc", "", "must end in one of"),
    ],
)
def test_invalid_file_error_names_file_and_cause(tmp_path, name, content, message):
    (tmp_path / name).write_text(content)
    with pytest.raises(LabelError, match=f"{name}.*{message}"):
        kn.Notes.load(tmp_path / name)


def test_midi_reader_applies_sustain_pedal_and_skips_drums(tmp_path):
    midi = kn.Notes([kn.Note(0, 0.5, 60), kn.Note(1, 1.2, 62), kn.Note(2, 2.2, 62), kn.Note(4, 5, 64)]).to_pretty_midi()
    midi.instruments[0].control_changes = [pretty_midi.ControlChange(64, *change) for change in [(127, 1.1), (0, 3)]]
    midi.instruments.append(pretty_midi.Instrument(0, is_drum=True))
    midi.instruments[1].notes.append(pretty_midi.Note(90, 38, 0, 1))
    midi.write(tmp_path / "a.mid")
    expected = [kn.Note(0, 0.5, 60), kn.Note(1, 2, 62), kn.Note(2, 3, 62), kn.Note(4, 5, 64)]
    assert_same_notes(kn.Notes.load(tmp_path / "a.mid"), expected)


def build_note_on(note, time=0, channel=0, velocity=64):
    return mido.Message("note_on", note=note, time=time, channel=channel, velocity=velocity)


@pytest.mark.parametrize("midi_type", [0, 1])
def test_midi_reader_applies_tempo_changes_and_per_channel_pedal(tmp_path, midi_type):
    tempo_messages = [mido.MetaMessage("set_tempo", tempo=1_000_000, time=100)]
    pedal_messages = [
        mido.Message("control_change", channel=1, control=64, value=v, time=t) for v, t in [(127, 0), (0, 300)]
    ]
    note_messages = [
        build_note_on(60),
        build_note_on(62, channel=1),
        build_note_on(60, 200, velocity=0),
        build_note_on(62, channel=1, velocity=0),
    ]
    tracks = [mido.MidiTrack(track) for track in (note_messages, pedal_messages, tempo_messages)]
    tracks = tracks if midi_type else [mido.merge_tracks(tracks)]
    mido.MidiFile(type=midi_type, ticks_per_beat=100, tracks=tracks).save(tmp_path / "a.mid")
    assert_same_notes(kn.Notes.load(tmp_path / "a.mid"), [kn.Note(0, 1.5, 60), kn.Note(0, 2.5, 62)])


@pytest.mark.parametrize(
    ("division", "delta_ticks", "message"), [(-6360, 1, "SMPTE"), (0, 1, "SMPTE"), (1, 10**8, "lasts")]
)
def test_midi_with_invalid_division_or_duration_is_rejected(tmp_path, division, delta_ticks, message):
    mido.MidiFile(
        ticks_per_beat=division, tracks=[[build_note_on(60), build_note_on(60, delta_ticks, velocity=0)]]
    ).save(tmp_path / "a.mid")
    with pytest.raises(LabelError, match=message):
        kn.Notes.load(tmp_path / "a.mid")


def test_midi_round_trips_ten_hours_and_overlapping_notes_of_same_pitch(tmp_path):
    notes = kn.Notes([kn.Note(0.1, 3, 60), kn.Note(1, 2, 60), *(kn.Note(t, t + 0.3, 64) for t in (5, 9, 36000.123))])
    notes.save(tmp_path / "a.mid")
    assert_same_notes(kn.Notes.load(tmp_path / "a.mid"), notes)
    assert notes.to_pretty_midi().get_end_time() == pytest.approx(36000.423, abs=0.001)


def test_midi_writer_imports_no_large_dependencies(tmp_path):
    code = """import sys, keras_notes as kn
kn.Notes(kn.Note(t / 2, t / 2 + 0.4, 60) for t in range(9)).save(sys.argv[1])
print(*{name.split(".")[0] for name in sys.modules})"""
    imported_packages = set(run_python(code, str(tmp_path / "a.mid")).split())
    assert not imported_packages & {"pretty_midi", "scipy", "librosa", "music21", "verovio", "matplotlib", "keras"}


def test_pitch_bends_match_contour(tmp_path):
    NOTES_WITH_CONTOUR.save(tmp_path / "a.mid", pitch_bends=True)
    for midi in (pretty_midi.PrettyMIDI(tmp_path / "a.mid"), NOTES_WITH_CONTOUR.to_pretty_midi(pitch_bends=True)):
        times, bends = np.array([(bend.time, bend.pitch / 4096) for bend in midi.instruments[0].pitch_bends]).T
        assert len(times) > 100
        assert bends == pytest.approx(np.where(times < 1.4, times - 0.5, 0), abs=0.01)
    assert not NOTES_WITH_CONTOUR.to_pretty_midi().instruments[0].pitch_bends
    with pytest.raises(OptionError, match="melody model"):
        TWO_NOTES.save(tmp_path / "b.mid", pitch_bends=True)


@pytest.mark.parametrize(
    ("name", "expected_names"),
    [
        ("a.b.notes.csv", ["a.b.notes.csv", "a.b.f0.csv"]),
        ("a.csv", ["a.csv", "a.f0.csv"]),
        ("a.f0.csv", ["a.f0.csv"]),
    ],
)
def test_contour_is_written_to_sidecar_file(tmp_path, name, expected_names):
    paths = NOTES_WITH_CONTOUR.save(tmp_path / name)
    assert (
        paths
        == formats.list_output_paths(tmp_path / name, True)
        == [tmp_path / expected_name for expected_name in expected_names]
    )
    assert set(tmp_path.iterdir()) == set(paths)
    assert kn.Contour.load(paths[-1])[:] == pytest.approx(GLIDE_CONTOUR[:], abs=0.01)


def test_json_includes_contour_only_when_present(tmp_path):
    assert kn.Notes.load(*NOTES_WITH_CONTOUR.save(tmp_path / "a.json")).contour[:] == pytest.approx(
        GLIDE_CONTOUR[:], abs=1e-5
    )
    assert "contour" not in json.loads(TWO_NOTES.save(tmp_path / "b.json")[0].read_text())
    with pytest.raises(LabelError, match="no contour"):
        TWO_NOTES.save(tmp_path / "b.f0.csv")


def test_rendered_audio_has_note_frequencies(tmp_path):
    samples = TWO_NOTES.to_audio(8000)
    assert not samples[:4000].any()
    assert [abs(np.fft.rfft(samples[start : start + 4000], 8000)).argmax() for start in (4000, 12000)] == [262, 466]
    with wave.open(str(*TWO_NOTES.save(tmp_path / "a.wav"))) as file:
        saved_samples = np.frombuffer(file.readframes(file.getnframes()), np.int16)
        assert saved_samples / 32767 == pytest.approx(TWO_NOTES.to_audio(file.getframerate()), abs=1e-4)


def test_rendered_audio_does_not_overwrite_source_recording(tmp_path):
    (tmp_path / "take.wav").write_text("precious")
    with pytest.raises(OutputError, match="is the recording"):
        kn.Notes(TWO_NOTES, source=(tmp_path / "take.wav", None)).save(tmp_path / "take.wav")
    assert (tmp_path / "take.wav").read_text() == "precious"


def test_spectrogram_aligns_with_note_time_and_pitch():
    samples = kn.Notes([kn.Note(9, 10, 69)]).to_audio(8000)
    log_spectrogram = png.compute_spectrogram((samples, 8000), (8, 10), (60, 78))
    assert 60 + log_spectrogram[:, 150].argmax() / png.ROWS_PER_KEY == pytest.approx(69, abs=0.3)
    assert not log_spectrogram[:, :90].any()


def test_png_includes_title_and_source_spectrogram(tmp_path):
    png_without_audio, notes_with_source = (
        NOTES_WITH_CONTOUR._repr_png_(),
        kn.Notes(NOTES_WITH_CONTOUR, GLIDE_CONTOUR, (ODE_PATH, None)),
    )
    assert Image.open(*notes_with_source[:1].save(tmp_path / "a.png")).text["Title"] == "ode_to_joy"
    assert Image.open(*kn.Notes().save(tmp_path / "a.png", title="$\\x$ 音")).text["Title"] == "$\\x$ 音"
    assert NOTES_WITH_CONTOUR.save(tmp_path / "a.png", title="", audio=ODE_PATH)[0].read_bytes() != png_without_audio
    assert (
        kn.Notes(NOTES_WITH_CONTOUR, GLIDE_CONTOUR, (tmp_path / "gone.wav", None))
        .save(tmp_path / "a.png", title="")[0]
        .read_bytes()
        == png_without_audio
    )
    with pytest.raises(AudioError, match="gone.wav"):
        NOTES_WITH_CONTOUR.save(tmp_path / "a.png", audio=tmp_path / "gone.wav")


def test_report_supports_each_annotation_type(tmp_path):
    estimated_notes = kn.Notes([kn.Note(0.5, 1.25, 72), kn.Note(3, 4, 65)])
    results = {
        tmp_path / "<b>&.wav": (Annotations(contour=GLIDE_CONTOUR), NOTES_WITH_CONTOUR),
        tmp_path / "untimed.wav": (Annotations.from_pitches([60, 62, 70]), TWO_NOTES),
        ODE_PATH: (Annotations(TWO_NOTES.array), estimated_notes),
    }
    html = report.write_report(results, tmp_path / "report").read_text()
    assert html.index("ode_to_joy") < html.index("untimed") < html.index("&lt;b&gt;&amp;.wav")
    image_paths = list((tmp_path / "report").glob("*.png"))
    assert len(image_paths) == 7 and all(f'src="{image_path.name}"' in html for image_path in image_paths)
    confusion_counts, no_pitch = report.count_confusions(results)["notes"], report.NO_PITCH
    assert np.argwhere(confusion_counts).tolist() == [
        [60, 60],
        [60, 72],
        [62, no_pitch],
        [70, 70],
        [70, no_pitch],
        [no_pitch, 65],
    ]


def test_report_handles_empty_reference_and_estimate(tmp_path):
    html = report.write_report({ODE_PATH: (Annotations(kn.Notes().array), kn.Notes())}, tmp_path).read_text()
    assert "note_f1 1.000" in html
    assert Image.open(tmp_path / "errors_by_key.png").text["Title"] == "Of 0 true notes, 0 missed; 0 false ones"
