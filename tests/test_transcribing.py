"""Offline and streaming inference with the pretrained models."""

import io
import shutil
from dataclasses import replace

import numpy as np
import pytest
import soundfile
import soxr
from conftest import (
    CHORDS_PATH,
    CLIPS_DIRECTORY,
    MODEL_NAME,
    NOTE_MODEL_NAMES,
    ODE_PATH,
    assert_same_notes,
    get_pitches,
    run_python,
)

import keras_notes as kn
from keras_notes import audio
from keras_notes.core import registry
from keras_notes.errors import AudioError, ModelError, OptionError
from keras_notes.evaluation.metrics import compute_edit_distance, compute_metrics
from keras_notes.runtime.decoding import events_to_notes
from keras_notes.runtime.loading import load_graph


def transcribe_chunks(stream, chunks):
    return events_to_notes([event for chunk in chunks for event in stream.push(chunk)] + stream.flush())


def test_transcription_matches_reference_pitches_onsets_and_offsets(ode_transcription, ode_labels):
    assert get_pitches(ode_transcription) == get_pitches(ode_labels)
    assert (
        max(
            abs(estimate.onset - reference.onset)
            for estimate, reference in zip(ode_transcription, ode_labels, strict=True)
        )
        < 0.025
    )
    assert (
        np.median(
            [
                abs(estimate.offset - reference.offset)
                for estimate, reference in zip(ode_transcription, ode_labels, strict=True)
            ]
        )
        < 0.05
    )


def test_default_model_transcribes_chords():
    reference = kn.Notes.load(CHORDS_PATH.with_suffix(".notes.csv"))
    assert compute_metrics([(reference, kn.transcribe(CHORDS_PATH))])["note_f1"] > 0.9


@pytest.mark.parametrize("cents", [-35, 35])
def test_detuned_piano_is_transcribed(ode_samples, ode_labels, cents):
    assert get_pitches(kn.transcribe(ode_samples, "piano", sample_rate=16000 * 2 ** (cents / 1200))) == get_pitches(
        ode_labels
    )


def test_quiet_passage_has_lower_velocities(ode_samples, ode_labels):
    notes = kn.transcribe(np.r_[ode_samples, ode_samples / 10], "piano", sample_rate=16000)
    loud_velocities, quiet_velocities = np.reshape([note.velocity for note in notes], (2, len(ode_labels)))
    assert np.all(quiet_velocities < 0.6 * loud_velocities)


@pytest.mark.parametrize("model_name", NOTE_MODEL_NAMES)
def test_notes_at_audio_boundaries_are_detected(ode_samples, ode_labels, model_name):
    trimmed_samples = ode_samples[int(ode_labels[2].onset * 16000) : int((ode_labels[5].onset + 0.08) * 16000)]
    notes = kn.transcribe(trimmed_samples, model_name, sample_rate=16000)
    assert get_pitches(notes) == get_pitches(ode_labels[2:6])
    assert notes[-1].offset <= len(trimmed_samples) / 16000 + 1e-4


@pytest.mark.parametrize(
    "waveform",
    [
        np.zeros(0),
        np.zeros(7),
        np.zeros(48000),
        np.random.default_rng(0).normal(0, 0.1, 48000),
        sum(np.sin(2 * np.pi * 50 * k * np.arange(48000) / 16000 + k * k) / (10 * k) for k in range(1, 9)),
    ],
    ids=["empty", "7 samples", "silence", "white noise", "mains hum"],
)
@pytest.mark.parametrize("model_name", [*NOTE_MODEL_NAMES, registry.DEFAULT_MODEL])
def test_silence_and_noise_produce_no_notes(waveform, model_name):
    assert len(kn.transcribe(waveform, model_name, sample_rate=16000)) == 0


@pytest.mark.parametrize("sample_rate", [16000, 8000, 44100, 48000])
@pytest.mark.parametrize("model_name", NOTE_MODEL_NAMES)
def test_streaming_matches_offline_for_any_chunking(ode_samples, sample_rate, model_name):
    samples = soxr.resample(ode_samples, 16000, sample_rate)
    offline_notes = kn.transcribe(samples, model_name, sample_rate=sample_rate)
    assert len(offline_notes) > 10
    stream, rng = kn.Stream(model_name, sample_rate=sample_rate), np.random.default_rng(sample_rate)
    for split_count in (3, 600):  # the second iteration also checks that flush resets the stream state
        split_indices = np.sort([0, 1, *rng.integers(len(samples), size=split_count)])
        assert_same_notes(transcribe_chunks(stream, np.split(samples, split_indices)), offline_notes)


@pytest.mark.parametrize(
    "convert_samples",
    [
        lambda x: x.astype("float64"),
        lambda x: (x * 2**15).astype("int16"),
        lambda x: (x * 2**31).astype("int32"),
        lambda x: (x * 2**15).astype("int16").tolist(),
        lambda x: (x * 255 + 128).astype("uint8"),
        lambda x: np.c_[0 * x, x],
        lambda x: np.stack([x, x, x]),
        lambda x: x / 30,
        lambda x: x + 0.2,
    ],
)
def test_array_dtypes_layouts_and_scales_are_accepted(ode_samples, ode_transcription, convert_samples):
    assert get_pitches(kn.transcribe(convert_samples(ode_samples), MODEL_NAME, sample_rate=16000)) == get_pitches(
        ode_transcription
    )


@pytest.mark.parametrize("first_chunk_size", [1, 3, 500])
def test_stream_accepts_stereo_chunks_of_any_size(ode_samples, ode_transcription, first_chunk_size):
    stereo_samples = np.c_[ode_samples, ode_samples]
    split_indices = np.cumsum([first_chunk_size, 1, 1, 2, 0, 30000, 1])
    assert_same_notes(
        transcribe_chunks(kn.Stream(MODEL_NAME, sample_rate=16000), np.split(stereo_samples, split_indices)),
        ode_transcription,
    )
    channels_first_stream = kn.Stream(MODEL_NAME, channels=2 if first_chunk_size < 9 else None, sample_rate=16000)
    assert_same_notes(
        transcribe_chunks(channels_first_stream, np.split(stereo_samples.T, split_indices, axis=1)), ode_transcription
    )
    assert_same_notes(
        transcribe_chunks(
            kn.Stream(MODEL_NAME, channels=2, sample_rate=16000), np.split(stereo_samples.ravel(), 2 * split_indices)
        ),
        ode_transcription,
    )


def test_rejected_chunk_preserves_stream_state(ode_samples, ode_transcription):
    stream = kn.Stream(MODEL_NAME, sample_rate=16000)
    events = stream.push(ode_samples[:20000])
    with pytest.raises(AudioError, match="NaN"):
        stream.push(np.full(500, np.nan))
    assert_same_notes(events_to_notes(events + stream.push(ode_samples[20000:]) + stream.flush()), ode_transcription)


def test_reset_clears_stream_state(ode_samples, ode_transcription):
    stream = kn.Stream(MODEL_NAME, sample_rate=16000)
    stream.push(ode_samples[:12345])
    stream.reset()
    assert_same_notes(transcribe_chunks(stream, [ode_samples]), ode_transcription)


@pytest.mark.parametrize("model_name", NOTE_MODEL_NAMES)
def test_median_note_on_delay_matches_stream_latency(ode_samples, model_name):
    stream, samples = kn.Stream(model_name, sample_rate=48000), soxr.resample(ode_samples, 16000, 48000)
    chunk_ends = range(48, len(samples), 48)
    delays = [
        end / 48000 - event.time
        for end in chunk_ends
        for event in stream.push(samples[end - 48 : end])
        if event.kind == "note_on"
    ]
    assert np.median(delays) == pytest.approx(stream.latency, abs=0.015)
    assert stream.latency < 0.1


@pytest.mark.parametrize("audio_format", ["WAV", "OGG", "MP3", "AIFF"])
def test_stereo_file_objects_are_transcribed(ode_samples, ode_transcription, audio_format):
    file = io.BytesIO()
    soundfile.write(file, soxr.resample(np.c_[ode_samples, ode_samples / 2], 16000, 44100), 44100, format=audio_format)
    file.seek(0)
    assert compute_metrics([(ode_transcription, kn.transcribe(file, MODEL_NAME))])["note_f1"] == 1


def test_playlist_with_wav_suffix_is_rejected(tmp_path):
    shutil.copy(ODE_PATH, tmp_path / "other.flac")
    (tmp_path / "take.wav").write_text("ffconcat version 1.0\nfile other.flac\n")
    with pytest.raises(AudioError, match="take.wav"):
        kn.transcribe(tmp_path / "take.wav")


def test_time_range_matches_slice_of_full_transcription(ode_samples):
    long_samples = np.tile(ode_samples, 7)
    expected_notes = [
        note for note in kn.transcribe(long_samples, MODEL_NAME, sample_rate=16000) if 34.5 <= note.onset < 37.2
    ]
    range_notes = kn.transcribe(long_samples, MODEL_NAME, sample_rate=16000, start=34.5, end=37.2)
    assert len(expected_notes) > 3
    assert_same_notes(range_notes, [replace(note, offset=min(note.offset, 37.2)) for note in expected_notes])


def test_pitch_range_filters_notes(ode_transcription):
    expected = kn.Notes(note for note in ode_transcription if 62 <= note.pitch <= 64)
    assert kn.transcribe(ODE_PATH, MODEL_NAME, min_pitch=62, max_pitch="E4") == expected


@pytest.mark.parametrize("model_name", NOTE_MODEL_NAMES)
def test_higher_sensitivity_detects_more_notes_in_noise(ode_samples, model_name):
    noisy_samples = ode_samples + np.random.default_rng(0).normal(0, 8 * ode_samples.std(), len(ode_samples))
    low_count, default_count, high_count = (
        len(kn.transcribe(noisy_samples, model_name, sample_rate=16000, sensitivity=s)) for s in (0, 0.5, 1)
    )
    assert low_count <= default_count <= high_count > low_count


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"start": 2, "end": 1}, "start < end"),
        ({"start": 99}, "lasts only"),
        ({"sensitivity": 2}, "from 0 to 1"),
        ({"min_pitch": 70, "max_pitch": 60}, "min_pitch <= max_pitch"),
        ({"max_pitch": 2000}, "MIDI number"),
        ({"min_pitch": "H2"}, "'H2'"),
    ],
)
def test_invalid_options_raise_option_error(options, message):
    with pytest.raises(OptionError, match=message):
        kn.transcribe(ODE_PATH, MODEL_NAME, **options)


@pytest.mark.parametrize("sample_rate", [8000, 22050, 44100, 96000])
def test_resampling_preserves_timing_and_duration(sample_rate):
    impulse = np.zeros(2 * sample_rate, "float32")
    impulse[sample_rate] = 1
    impulse.flags.writeable = False
    resampled_impulse = audio.read_samples(impulse, 16000, sample_rate)
    assert (resampled_impulse.argmax(), len(resampled_impulse)) == pytest.approx((16000, 32000), abs=2)


def test_array_input_requires_valid_sample_rate(ode_samples):
    with pytest.raises(AudioError, match="needs sample_rate"):
        kn.transcribe(ode_samples)
    with pytest.raises(AudioError, match="got 44.1"):
        kn.transcribe(ode_samples, sample_rate=44.1)


def test_graph_is_cached_until_file_changes(tmp_path):
    path = shutil.copy(registry.locate_model(MODEL_NAME) / "model.onnx", tmp_path / "robot.onnx")
    assert load_graph(path) is load_graph(path)
    path.write_bytes(path.read_bytes()[:5000])
    with pytest.raises(ModelError, match="not a readable ONNX file"):
        load_graph(path)


def test_inference_imports_no_training_dependencies(tmp_path):
    code = """
import sys, keras_notes as kn
from keras_notes.cli import main
kn.Stream(sample_rate=48000).push([0.0] * 4800), kn.zoo.names()
for command in (["transcribe", sys.argv[1]], ["models"], ["evaluate", sys.argv[1]]):
    assert main(command) == 0
print(sorted({"tensorflow", "keras", "librosa", "jax"} & set(sys.modules)))
"""
    assert run_python(code, CLIPS_DIRECTORY, cwd=tmp_path).splitlines()[-1] == "[]"


@pytest.mark.parametrize(
    ("reference", "estimate", "expected_distance"),
    [("", "ab", 2), ("abc", "", 3), ("kitten", "sitting", 3), ("abcd", "bcda", 2), ("aab", "aab", 0)],
)
def test_edit_distance_counts_insertions_deletions_and_substitutions(reference, estimate, expected_distance):
    assert (
        compute_edit_distance(np.array(list(reference.encode())), np.array(list(estimate.encode())))
        == expected_distance
    )


def test_compute_metrics_returns_f1_and_recognition_rate():
    reference = kn.Notes(kn.Note(i, i + 0.5, 60 + i) for i in range(4))
    estimate = kn.Notes([reference[0], kn.Note(1, 1.9, 61), kn.Note(2.1, 2.5, 62), kn.Note(3, 3.5, 70)])
    assert compute_metrics([(reference, estimate)]) == {
        "note_f1": 0.5,
        "note_offset_f1": 0.25,
        "recognition_rate": 0.75,
    }


def test_a_stream_requires_the_sample_rate():
    with pytest.raises(kn.errors.OptionError, match="needs sample_rate"):
        kn.Stream(MODEL_NAME)
