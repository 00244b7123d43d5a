"""The `melody` model, its pitch tracking and its notes."""

import json

import numpy as np
import pytest
import soundfile
from conftest import assert_same_notes, get_pitches

import keras_notes as kn
from keras_notes.cli import main
from keras_notes.core.contour import hz_to_midi, midi_to_hz
from keras_notes.data import sources
from keras_notes.errors import ModelError
from keras_notes.runtime.decoding import NoteAccumulator
from keras_notes.synthesis.melody_clips import MelodyClipGenerator
from keras_notes.synthesis.pack import Pack

SAMPLE_RATE = 16000


def synthesize_voice(notes, vibrato_semitones=0.0, partial_count=12, gap_seconds=0.0):
    """Return a zero-padded harmonic waveform for the `(pitch, seconds)` pairs in `notes`, and its per-sample pitch."""
    pitch_curve = np.concatenate(
        [
            np.r_[np.full(int(seconds * SAMPLE_RATE), pitch), np.zeros(int(gap_seconds * SAMPLE_RATE))]
            for pitch, seconds in notes
        ]
    )
    pitch_curve = np.pad(pitch_curve, SAMPLE_RATE // 4)
    pitch_curve += (
        (pitch_curve > 0) * vibrato_semitones * np.sin(2 * np.pi * 5.5 * np.arange(len(pitch_curve)) / SAMPLE_RATE)
    )
    phase_cycles = np.cumsum(midi_to_hz(pitch_curve) * (pitch_curve > 0)) / SAMPLE_RATE
    tone = sum(
        np.sin(2 * np.pi * k * phase_cycles) / k * (k * midi_to_hz(pitch_curve) < 7500)
        for k in range(1, partial_count + 1)
    )
    noise = np.random.default_rng(0).normal(0, 1e-4, len(pitch_curve))
    return 0.2 * tone * np.convolve(pitch_curve > 0, np.full(300, 1 / 300), "same") + noise, pitch_curve


def transcribe_melody(waveform, **options):
    return kn.transcribe(waveform, "melody", sample_rate=SAMPLE_RATE, **options)


@pytest.mark.parametrize(("frequency_hz", "partial_count"), [(35, 12), (110, 12), (452, 12), (3000, 1)])
def test_contour_has_sub_semitone_accuracy_across_frequency_range(frequency_hz, partial_count):
    contour = transcribe_melody(
        synthesize_voice([(hz_to_midi(frequency_hz), 1.5)], partial_count=partial_count)[0]
    ).contour
    assert contour.pitches_at(np.arange(0.5, 1.6, 0.02)) == pytest.approx(float(hz_to_midi(frequency_hz)), abs=0.2)
    assert not contour.frequency[:8].any()


@pytest.mark.parametrize("depth_semitones", [0.3, 0.8])
def test_vibrato_is_transcribed_as_one_note(depth_semitones):
    assert get_pitches(transcribe_melody(synthesize_voice([(62, 2.5)], vibrato_semitones=depth_semitones)[0])) == [62]


def test_repeated_and_slurred_notes_are_separated():
    assert get_pitches(transcribe_melody(synthesize_voice([(57, 0.35)] * 4, gap_seconds=0.06)[0])) == [57] * 4
    assert get_pitches(
        transcribe_melody(synthesize_voice([(pitch, 0.4) for pitch in (60, 62, 64, 65, 64)], vibrato_semitones=0.3)[0])
    ) == [
        60,
        62,
        64,
        65,
        64,
    ]


@pytest.mark.parametrize("detuning_semitones", [-0.42, 0.42])
def test_constant_detuning_preserves_pitches(detuning_semitones):
    pitches = [60, 62, 64, 65, 67, 65, 64, 62, 60, 64, 67, 72]
    pitch_errors = np.array([0, -0.05, 0, -0.05, 0, 0, 0.15, -0.1, 0.15, 0, 0.18, 0.15]) * np.sign(detuning_semitones)
    waveform, _ = synthesize_voice(
        [(pitch, 0.4) for pitch in pitches + pitch_errors + detuning_semitones], gap_seconds=0.08
    )
    assert get_pitches(transcribe_melody(waveform)) == pitches


@pytest.mark.parametrize("noise_std", [0, 0.1])
def test_silence_and_noise_are_unvoiced(noise_std):
    notes = transcribe_melody(np.random.default_rng(0).normal(0, noise_std, 3 * SAMPLE_RATE))
    assert (len(notes), len(notes.contour), notes.contour.frequency.any()) == (0, 300, False)


def test_stream_matches_offline_transcription_within_latency_limit():
    waveform, _ = synthesize_voice([(pitch, 0.33) for pitch in (55, 57, 59, 60, 62)], gap_seconds=0.071)
    stream, accumulator, latencies = kn.Stream("melody", sample_rate=16000), NoteAccumulator(), []
    for end in range(80, len(waveform) + 80, 80):
        events = stream.push(waveform[end - 80 : end])
        accumulator.add(events, stream.contour)
        latencies += [end / SAMPLE_RATE - event.time for event in events if event.kind == "note_on"]
    accumulator.add(stream.flush(), stream.contour)
    assert_same_notes(accumulator.to_notes(), transcribe_melody(waveform))
    assert accumulator.to_notes().contour[:] == pytest.approx(
        transcribe_melody(waveform).contour[:], rel=1e-3, abs=1e-3
    )
    assert max(np.median(latencies), stream.latency) <= 0.21


def test_time_and_pitch_ranges_apply_to_contour():
    contour = transcribe_melody(
        synthesize_voice([(50, 1), (70, 1), (72, 1)])[0], start=1, end=2.2, min_pitch=60
    ).contour
    assert (contour.time[0], contour.time[-1]) == pytest.approx((1, 2.19))
    assert set(contour.pitches_at(np.array([1.1, 1.8])).round()) == {0, 70}


def test_hmm_ignores_single_outlier_frame():
    salience = np.full((20, 264), 1e-6, np.float32)
    salience[:, 100] = 1
    salience[10, [100, 136]] = 0.2, 0.8
    ones = np.ones((1, 20, 1), np.float32)
    melody_outputs = {
        "salience": salience[None],
        "voicing": ones,
        "onset": 0 * ones,
        "onset_shift": 0 * ones,
        "velocity": ones,
    }
    tracking_layer = kn.layers.MelodyTracking()
    tracked_outputs = {
        name: frames.numpy()[0, tracking_layer.lag :, 0] for name, frames in tracking_layer(melody_outputs).items()
    }
    assert hz_to_midi(tracked_outputs["frequency"]) == pytest.approx([54] * 15, abs=0.01)
    assert min(tracked_outputs["voicing"]) > 0.9


def test_corrected_contour_file_is_accepted_as_labels(tmp_path, capsys):
    soundfile.write(tmp_path / "hum.wav", synthesize_voice([(57, 0.6), (60, 0.6)])[0], SAMPLE_RATE)
    command = ["transcribe", str(tmp_path), "--model", "melody", "--format", "csv", "--out-dir", str(tmp_path)]
    assert main(command) == 0
    assert (tmp_path / "hum.f0.csv").read_text().startswith("time,frequency,confidence\n")
    (tmp_path / "hum.notes.csv").unlink()
    assert main(command) == 1  # the existing contour file may contain manual corrections
    assert main(["evaluate", str(tmp_path)]) == 1
    capsys.readouterr()
    corrected_contour = np.array(kn.Contour.load(tmp_path / "hum.f0.csv"))
    corrected_contour[-1, 1] = 220
    kn.Contour(corrected_contour).save(tmp_path / "hum.f0.csv")
    assert main(["evaluate", str(tmp_path), "--model", "melody"]) == 0
    assert json.loads(capsys.readouterr().out)["overall"] == pytest.approx(1 - 1 / len(corrected_contour), abs=0.001)
    ((_, labels),) = kn.data.from_folder(tmp_path).as_numpy_iterator()
    assert (labels["has_contour"][0], labels["has_notes"][0], labels["contour"][0, 25].round()) == (True, False, 57)


def test_karaoke_is_packed_and_remixed_with_contour(tmp_path):
    voice, pitch_curve = synthesize_voice([(55, 1), (59, 1), (62, 1)])
    soundfile.write(tmp_path / "ann_1.flac", np.c_[0 * voice, voice], SAMPLE_RATE)
    kn.Contour(
        np.c_[np.arange(len(pitch_curve)) / SAMPLE_RATE, midi_to_hz(pitch_curve) * (pitch_curve > 0)][::160]
    ).save(tmp_path / "ann_1.f0.csv")
    assert main(["prepare", "--karaoke", str(tmp_path), "--out", str(tmp_path / "pack")]) == 0
    assert not Pack.load(tmp_path / "pack", "piano").songs
    generator, is_frame_correct = (
        MelodyClipGenerator(Pack.load(tmp_path / "pack", "songs"), 2 * SAMPLE_RATE, seed=0),
        [],
    )
    for clip in map(generator.generate_clip, range(12)):
        estimated_pitches = transcribe_melody(clip.audio).contour.pitches_at(np.arange(100) / 50)
        expected_pitches = clip.annotations.contour.to_frames(100)
        is_frame_correct += list((abs(estimated_pitches - expected_pitches) < 0.5)[expected_pitches > 0])
    assert np.mean(is_frame_correct) > 0.7


@pytest.mark.parametrize("music", ["ensembles", "songs"])
def test_labelled_recordings_are_packed_and_pitch_shifted_with_labels(tmp_path, music):
    (directory := tmp_path / "choir").mkdir()
    pitches = (55.3, 59.2, 61.8, 57.4)
    soundfile.write(
        directory / "a.flac", synthesize_voice([(pitch, 0.8) for pitch in pitches], gap_seconds=0.2)[0], SAMPLE_RATE
    )
    detuned_notes = (kn.Note(0.25 + index, 1.05 + index, pitch + 0.3) for index, pitch in enumerate(pitches))
    kn.Notes(detuned_notes).save(directory / "a.notes.csv")
    assert main(["prepare", "--recordings", str(directory), "--out", str(tmp_path / "pack")]) == 0
    assert not Pack.load(tmp_path / "pack").recordings
    with pytest.raises(ModelError, match="no recordings named opera"):
        Pack.load(tmp_path / "pack", recordings=["opera"])
    pack = Pack.load(tmp_path / "pack", recordings=["choir"])
    assert pack.recordings["choir"][0].annotations.notes.pitch == pytest.approx(pitches, abs=0.1)
    pitch_errors = []
    for clip in map(sources.create_clip_source(music, pack, 2, 0, recording_fractions={"choir": 1}), range(12)):
        notes = clip.annotations.notes
        notes = notes[(notes.pitch % 1 > 0) & (notes.offset - np.maximum(notes.onset, 0) > 0.4)]
        pitch_errors += list(abs(transcribe_melody(clip.audio).contour.pitches_at(notes.offset - 0.2) - notes.pitch))
    assert len(pitch_errors) > 10
    assert np.median(pitch_errors) < 0.15
