"""Beats and drums without Keras: the search, the detector, live beats, the label files and the band synthesis."""

import io
import json
import subprocess
import sys

import numpy as np
import pretty_midi
import pytest
import soundfile
import soxr
from conftest import CHORDS_PATH, CLIPS_DIRECTORY, MODEL_NAME, ROOT

import keras_notes as kn
from keras_notes.analysis.beats import track_beats
from keras_notes.analysis.drums import DrumPicker
from keras_notes.cli import main
from keras_notes.core.annotations import Annotations, Clip
from keras_notes.core.beats import BeatGrid, build_drum_hits
from keras_notes.data.batches import collate_clips, uncollate_batch
from keras_notes.data.sources import create_clip_source
from keras_notes.errors import LabelError, ModelError
from keras_notes.formats.rhythm_tables import read_beats, read_drum_hits
from keras_notes.inference.rhythm import RhythmDetector, detect_rhythm, load_rhythm_graph
from keras_notes.synthesis import noise
from keras_notes.synthesis.bands import drums
from keras_notes.synthesis.bands.material import ROLE_INDICES
from keras_notes.synthesis.pack import Pack

PERIOD_SECONDS = 0.55
BEAT_TIMES = 0.3 + PERIOD_SECONDS * np.arange(24)


@pytest.fixture(scope="module")
def song():
    """Six bars at 16 kHz: a rock beat, and one chord per bar."""
    roles = {"kick": BEAT_TIMES[::2], "snare": BEAT_TIMES[1::2], "closed_hat": np.r_[BEAT_TIMES, BEAT_TIMES + 0.275]}
    hits = np.array([(time, ROLE_INDICES[role], 100, 0) for role, times in roles.items() for time in times])
    bars = zip(BEAT_TIMES[::4], (48, 53, 55, 48, 57, 53), strict=True)
    notes = kn.Notes(kn.Note(time, time + 2.15, root + step, 80) for time, root in bars for step in (-12, 7, 12, 16))
    chords = notes.to_audio(16000)
    kit = drums.render_hits(np.random.default_rng(0), hits, {}, len(chords), is_machine=True)
    return (0.05 * (chords / chords.std() + kit / kit.std())).astype(np.float32)


@pytest.fixture(scope="module")
def song_rhythm(song):
    return detect_rhythm(song, sample_rate=16000)


def build_activations(times, bar_length):
    distances = np.arange(int(50 * times[-1]) + 10) - 50 * times[:, None]
    beat = 0.02 + 0.9 * np.exp(-0.5 * abs(distances).min(axis=0) ** 2)
    downbeat = np.where(abs(distances).argmin(axis=0) % bar_length == 1, 0.8, 0.1)
    return beat.astype(np.float32), downbeat.astype(np.float32)


def compute_distances(times, reference_times):
    return abs(np.subtract.outer(times, reference_times)).min(axis=1)


@pytest.mark.parametrize("bar_length", [3, 4])
def test_search_follows_gradual_tempo_change_past_its_buffer_and_bridges_gap(bar_length):
    times = np.cumsum(np.linspace(0.4, 0.7, 300))
    beat, downbeat = build_activations(times, bar_length)
    beat[4000:4100] = 0.02
    grid = track_beats(beat, downbeat, has_drums=True)[-299:]
    assert grid.times == pytest.approx(times[1:], abs=0.02)
    assert np.array_equal(grid.is_downbeat, np.arange(299) % bar_length == 0)
    assert track_beats(beat, downbeat, has_drums=False) is None  # without drums, only a constant tempo counts


def test_jittered_beats_give_steady_tempo():
    times = 0.5 * np.arange(1, 61) + np.random.default_rng(0).normal(0, 0.015, 60)
    intervals = np.diff(track_beats(*build_activations(times, 4), has_drums=True).times)
    assert abs(np.diff(times) / 0.5 - 1).max() > 0.08 > 0.04 > abs(intervals / 0.5 - 1).max()


def test_drum_picker_ignores_chunk_boundaries_and_isolated_hits():
    activations = np.zeros((2000, 5), np.float32)
    activations[0:400:10, 0], activations[1:400:10, 0], activations[1900, 1] = 0.9, 0.6, 0.9
    for chunk_size in (1, 7, 2000):
        picker = DrumPicker()
        for chunk in np.split(activations, range(chunk_size, 2000, chunk_size)):
            picker.add_frames(chunk, 100 * chunk)
        hits = picker.to_hits()
        assert hits.onset == pytest.approx(0.2 * np.arange(40) + 0.005)
        assert set(hits.pitch) == {36} and set(hits.velocity) == {90}


def test_song_gets_beats_downbeats_and_drum_hits(song_rhythm):
    beats, hits = song_rhythm.beats, song_rhythm.drum_hits
    assert beats.times[:24] == pytest.approx(BEAT_TIMES, abs=0.025)
    assert np.flatnonzero(beats.is_downbeat[:24]).tolist() == [0, 4, 8, 12, 16, 20]
    for key, times in ((36, BEAT_TIMES[::2]), (38, BEAT_TIMES[1::2])):
        assert np.mean(compute_distances(times, hits.onset[hits.pitch == key]) < 0.025) > 0.9
        assert np.count_nonzero(hits.pitch == key) < 1.25 * len(times)
    assert np.all((hits.velocity >= 1) & (hits.velocity <= 127))


def test_rhythm_is_independent_of_block_size_and_sample_rate(song, song_rhythm):
    detector = RhythmDetector(load_rhythm_graph(), 44100)
    for block in np.array_split(soxr.resample(song, 16000, 44100), 37):
        detector.push(block)
    assert detector.finish().beats.times == pytest.approx(song_rhythm.beats.times, abs=0.005)


@pytest.mark.parametrize("kind", ["empty", "silence", "noise", "speech"])
def test_audio_without_pulse_gets_no_beats_and_no_drums(kind):
    generators = {"noise": noise.generate_background, "speech": noise.generate_speech}
    samples = np.zeros(0 if kind == "empty" else 160000)
    samples = 0.1 * generators[kind](np.random.default_rng(0), len(samples)) if kind in generators else samples
    rhythm = detect_rhythm(samples, sample_rate=16000)
    assert rhythm.beats is None and not rhythm.drum_hits
    assert not [
        event for event in kn.Stream(MODEL_NAME, beats=True, sample_rate=16000).push(samples) if event.kind == "beat"
    ]


@pytest.mark.parametrize("path", [CHORDS_PATH, CLIPS_DIRECTORY / "fur_elise.flac"], ids=lambda path: path.stem)
def test_solo_piano_gets_no_drums(path):
    assert not detect_rhythm(path).drum_hits


def test_live_beats_arrive_early_and_are_independent_of_chunk_size(song):
    stream, events, lead_seconds = kn.Stream(MODEL_NAME, beats=True, sample_rate=16000), [], []
    for end in range(320, len(song), 320):
        beats = [event for event in stream.push(song[end - 320 : end]) if event.kind == "beat"]
        events += beats
        lead_seconds += [event.time - end / 16000 for event in beats]
    assert min(lead_seconds) > 0.099
    settled_events = [event for event in events if BEAT_TIMES[12] - 0.1 < event.time < BEAT_TIMES[-1] + 0.1]
    assert [event.time for event in settled_events] == pytest.approx(BEAT_TIMES[12:], abs=0.045)
    assert [event.beat for event in settled_events] == [1, 2, 3, 4] * 3
    assert [event.tempo for event in settled_events] == pytest.approx([60 / PERIOD_SECONDS] * 12, rel=0.03)
    stream.flush()
    assert [event for event in stream.push(song[:end]) if event.kind == "beat"] == events


def test_listen_prints_beats_and_saves_only_notes(song, monkeypatch, capsys, tmp_path):
    pcm = (song[:96000] * 32768).astype("<i2").tobytes()
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BufferedReader(io.BytesIO(pcm))))
    options = ["--model", MODEL_NAME, "--stdin", "--sample-rate", "16000", "--save", str(tmp_path / "take.csv")]
    assert main(["listen", "--beats", *options]) == 0
    lines = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    last_beat = [line for line in lines if line["kind"] == "beat"][-1]
    assert list(last_beat) == ["kind", "time", "beat", "tempo"]
    assert compute_distances([last_beat["time"]], BEAT_TIMES) < 0.045
    assert len(kn.Notes.load(tmp_path / "take.csv")) == sum(line["kind"] == "note_on" for line in lines)


@pytest.mark.full
def test_dancer_moves_on_each_beat(song):
    pcm, command = (song * 32768).astype("<i2").tobytes(), [sys.executable, ROOT / "examples" / "robot" / "dance.py"]
    lines = subprocess.run(command, input=pcm, capture_output=True, check=True).stdout.decode().splitlines()
    assert "bow left right left bow left right left" in " ".join(line.split()[0] for line in lines)


def test_rhythm_and_note_models_are_not_interchangeable(song):
    with pytest.raises(ModelError, match="beats and drums, not notes"):
        kn.transcribe(song, "rhythm", sample_rate=16000)
    with pytest.raises(ModelError, match="not a rhythm graph"):
        kn.Stream(MODEL_NAME, beats=MODEL_NAME, sample_rate=16000)


@pytest.mark.parametrize(
    ("text", "has_downbeats"),
    [
        ("time,beat\n0.5,4\n1.0,1\n1.5,2\n", True),
        ("\ufeffTime (ms);Downbeat\r\n500;0\r\n1000;1\r\n1500;\r\n", True),
        ("0.5\t4\n1\t1\n1.5\t2\n", True),
        ("0,5;4\n1,0;1\n1,5;2\n", True),
        ("0.5\n1\n1.5\n\n", False),
        ("time\n0,5\n1,0\n1,5\n", False),
    ],
)
def test_beats_file_variants_are_equivalent(text, has_downbeats, tmp_path):
    (path := tmp_path / "taps.csv").write_text(text, encoding="utf-8")
    beats = read_beats(path)
    assert beats.times.tolist() == [0.5, 1, 1.5]
    assert beats.is_downbeat.tolist() == [False, has_downbeats, False]


@pytest.mark.parametrize(
    ("read_file", "text", "message"),
    [
        (read_beats, "time,beat\n1.0,1\n0.5,2\n", "0.5 follows 1"),
        (read_beats, "0.5\n-1\n", "line 2.*at least 0 seconds"),
        (read_beats, "0.5,1.0\n1.0,1.5\n", "line 2.*integer beat"),
        (read_drum_hits, "time,key\n0.5,3\n", "line 2.*integer key"),
    ],
)
def test_invalid_rhythm_table_raises(read_file, text, message, tmp_path):
    (path := tmp_path / "labels.csv").write_text(text)
    with pytest.raises(LabelError, match=message):
        read_file(path)


def test_rhythm_labels_survive_cropping_and_batching():
    beats, hits = BeatGrid(np.arange(8) / 2, np.arange(8) % 4 == 0), build_drum_hits([(0.5, 36, 90), (1.5, 38, 0)])
    clip = Clip(np.zeros(64000), Annotations(beats=beats, drum_hits=hits)).crop(19200, 40000)
    labels = uncollate_batch(collate_clips([clip]))[0].annotations
    assert labels.beats.times == pytest.approx([-0.2, 0.3, 0.8, 1.3])
    assert labels.beats.is_downbeat.tolist() == [False, False, True, False]
    assert labels.drum_hits.to_rows() == pytest.approx(np.array([(0.3, 0.35, 38, 0)]))
    assert labels.notes is None


def write_midi(path, tracks):
    midi = pretty_midi.PrettyMIDI()
    for pitches in tracks:
        midi.instruments.append(pretty_midi.Instrument(0))
        midi.instruments[-1].notes = [pretty_midi.Note(90, p, i / 2, i / 2 + 0.4) for i, p in enumerate(pitches)]
    path.parent.mkdir(parents=True, exist_ok=True)
    midi.write(str(path))


@pytest.mark.full
def test_prepared_band_material_gives_reproducible_clips_with_audible_hits(tmp_path):
    source = tmp_path / "bands"
    write_midi(source / "grooves" / "rock.mid", [[36, 38] * 16])
    info = "style,bpm,beat_type,time_signature,midi_filename,duration\nrock,120,beat,4-4,rock.mid,16\n"
    (source / "grooves" / "info.csv").write_text(info)
    write_midi(source / "songs" / "001" / "001.mid", [[72, 74] * 32, [48, 55] * 32])
    np.savetxt(source / "songs" / "001" / "beat_midi.txt", [(i / 2, 0, i % 4 == 0) for i in range(65)])
    (source / "songs" / "001" / "chord_midi.txt").write_text("0 16 C:maj\n16 32 A:min7\n")
    for directory in (source / "drums" / "kick", source / "scores"):
        directory.mkdir(parents=True)
    soundfile.write(
        source / "drums" / "kick" / "hit.wav", np.sin(np.arange(3000) / 30) * np.linspace(1, 0, 3000), 16000
    )
    assert main(["prepare", "--bands", str(source), "--out", str(tmp_path / "pack")]) == 0
    pack = Pack.load(tmp_path / "pack", "bands")
    assert pack.bands.grooves[0].hits[:2].tolist() == [[0, 0, 90, 36], [1, 1, 90, 38]]
    assert pack.bands.songs[0].beats[[0, 33]].tolist() == [[1, 0, 4], [0, 9, 3]]
    assert len(pack.bands.drum_samples["kick"]) == 1

    clips = list(map(create_clip_source("bands", pack, 4, seed=0), range(8)))
    assert np.array_equal(create_clip_source("bands", pack, 4, seed=0)(5).audio, clips[5].audio)
    energy_ratios = []
    for clip in clips:
        hits = clip.annotations.drum_hits
        for start in (16000 * hits.onset[(hits.pitch == 38) & (hits.onset > 0.1) & (hits.onset < 3.9)]).astype(int):
            energy_ratios.append(
                np.diff(clip.audio[start : start + 400]).std() / np.diff(clip.audio[start - 500 : start - 100]).std()
            )
    assert np.median(energy_ratios) > 1.2
