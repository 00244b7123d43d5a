import shutil
import subprocess
from dataclasses import fields
from pathlib import Path

import librosa
import numpy as np
import pretty_midi
import pytest
import soundfile
from conftest import CLIPS_DIRECTORY, ODE_PATH

import keras_notes as kn
from keras_notes.cli import main
from keras_notes.core.annotations import BATCH_SCHEMA, FIELDS, Annotations, Clip
from keras_notes.core.contour import FrameContour
from keras_notes.core.note_array import NoteArray
from keras_notes.data.batches import collate_clips, uncollate_batch
from keras_notes.errors import AudioError, LabelError
from keras_notes.models.targets import complete_labels
from keras_notes.synthesis.chord_clips import ChordClipGenerator
from keras_notes.synthesis.instruments.line_instrument import LineInstrument
from keras_notes.synthesis.instruments.piano import Piano
from keras_notes.synthesis.pack import Pack


def list_onset_pitches(dataset):
    """Return, for each clip in `dataset`, the pitches of the notes whose onset is inside the clip."""
    tables = [table for _, labels in dataset for table in labels["notes"].numpy()]
    return [table[(table[:, 0] >= 0) & (table[:, 2] > 0), 2].tolist() for table in tables]


def estimate_peak_pitch(waveform):
    frequency_hz = abs(np.fft.rfft(waveform, 16000)).argmax()
    return 69 + 12 * np.log2(frequency_hz / 440)


def test_all_sources_have_same_element_spec(ode_samples, ode_labels):
    datasets = [
        kn.data.from_folder(CLIPS_DIRECTORY),
        kn.data.from_arrays([ode_samples], [ode_labels], sample_rate=16000),
        kn.data.synthetic(seed=0),
    ]
    assert datasets[0].element_spec == datasets[1].element_spec == datasets[2].element_spec
    for dataset in datasets:
        audio, labels = next(iter(dataset))
        assert audio.shape[1] == max(labels["length"])
        assert labels["notes"].numpy().any()


def test_annotation_fields_round_trip_through_batch_schema():
    notes = NoteArray.from_rows([[0.25, 0.5, 60, 80]])
    all_annotations = [Annotations(notes, has_ends=False), Annotations(contour=FrameContour(np.full(5, 60.5)))]
    audio, labels = collate_clips(
        [Clip(np.ones(1600), annotations) for annotations in [*all_annotations, Annotations.from_pitches([64])]]
    )
    assert [field.name for field in fields(Annotations)] == list(FIELDS)
    assert {name: (str(array.dtype), array.ndim - 1) for name, array in labels.items()} == {
        name: (dtype, len(shape)) for name, (dtype, shape) in BATCH_SCHEMA.items()
    }
    assert complete_labels(audio, {"notes": labels["notes"]}).keys() == {*BATCH_SCHEMA, "weight"}
    timed_annotations, contour_annotations, untimed_annotations = (
        clip.annotations for clip in uncollate_batch((audio, labels))
    )
    assert (timed_annotations.notes.to_rows().tolist(), timed_annotations.contour, timed_annotations.has_ends) == (
        notes.to_rows().tolist(),
        None,
        False,
    )
    assert (contour_annotations.notes, contour_annotations.contour.to_frames(5).tolist()) == (None, [60.5] * 5)
    assert (untimed_annotations.notes.pitch.tolist(), untimed_annotations.has_times) == ([64], False)


def test_clip_splitting_keeps_each_onset_once_and_aligned_with_audio():
    audio = np.zeros(160000)
    onsets = np.arange(0.25, 9.5, 0.5)
    audio[(onsets * 16000).astype(int)] = 1
    rows = [(onset, onset + 0.45, 40 + index) for index, onset in enumerate(onsets)]
    dataset = kn.data.from_arrays([audio], [rows], sample_rate=16000, clip_seconds=3, shuffle=False)
    assert sum(list_onset_pitches(dataset), []) == [row[2] for row in rows]
    ((clips, labels),) = dataset.as_numpy_iterator()
    for clip, table in zip(clips, labels["notes"], strict=True):
        assert np.flatnonzero(clip) / 16000 == pytest.approx(table[table[:, 0] > 0, 0], abs=1e-4)


def test_untimed_pitches_keep_order_in_single_clip(ode_samples):
    dataset = kn.data.from_arrays([ode_samples], [[64, 62, 67]], sample_rate=16000, clip_seconds=1)
    assert list_onset_pitches(dataset) == [[64, 62, 67]]
    assert not next(iter(dataset))[1]["has_times"]


def test_validation_split_holds_out_whole_recordings():
    arrays = [np.ones(32000)] * 5, [[(0, 0.5, 60 + index), (1, 1.5, 60 + index)] for index in range(5)]
    options = {"sample_rate": 16000, "validation_split": 0.4, "clip_seconds": 1}
    training_dataset, validation_dataset = kn.data.from_arrays(*arrays, subset="both", **options)
    training_pitches, validation_pitches = (
        sum(list_onset_pitches(dataset), []) for dataset in (training_dataset, validation_dataset)
    )
    assert (len(training_pitches), len(validation_pitches), set(training_pitches) & set(validation_pitches)) == (
        6,
        4,
        set(),
    )
    assert (
        sum(list_onset_pitches(kn.data.from_arrays(*arrays, subset="validation", **options)), []) == validation_pitches
    )
    with pytest.raises(LabelError, match="together with a subset"):
        kn.data.from_arrays(*arrays, **options)


def test_validation_split_depends_on_split_seed_but_not_on_seed():
    def list_pitches(subset, **options):
        arrays = [np.ones(1600)] * 8, [[(0, 0.1, 60 + index)] for index in range(8)]
        dataset = kn.data.from_arrays(*arrays, sample_rate=16000, validation_split=0.25, subset=subset, **options)
        return set(sum(list_onset_pitches(dataset), []))

    validation_pitches = list_pitches("validation")
    assert list_pitches("training", seed=1) == set(range(60, 68)) - validation_pitches
    assert list_pitches("validation", split_seed=1) != validation_pitches


def test_from_arrays_requires_and_applies_sample_rate():
    tone = np.sin(2 * np.pi * 440 * np.arange(48000) / 48000)
    with pytest.raises(AudioError, match="needs sample_rate="):
        kn.data.from_arrays([tone], [[(0, 1, 69)]])
    ((audio, _),) = kn.data.from_arrays([tone], [[(0, 1, 69)]], sample_rate=48000).as_numpy_iterator()
    assert estimate_peak_pitch(audio[0]) == 69


def test_augmentation_differs_per_epoch_and_is_seeded():
    def load_two_epochs():
        dataset = kn.data.from_folder(CLIPS_DIRECTORY, augment=True, shuffle=False, seed=3)
        return [[audio for audio, _ in dataset.as_numpy_iterator()][0] for _ in range(2)]

    first_epoch, second_epoch = load_two_epochs()
    assert not np.array_equal(first_epoch, second_epoch)
    assert np.array_equal([first_epoch, second_epoch], load_two_epochs())


def test_from_folder_pairs_labels_and_reports_missing_or_conflicting_files(tmp_path, ode_labels):
    with pytest.raises(LabelError, match="contains no recording"):
        kn.data.from_folder(tmp_path)
    shutil.copy(ODE_PATH, tmp_path / "take.1.flac")
    shutil.copy(ODE_PATH, tmp_path / "forgotten.flac")
    ode_labels.save(tmp_path / "take.1.MID")
    ode_labels.save(tmp_path / "take.1.notes.csv")
    with pytest.warns(UserWarning, match="forgotten.flac"):
        assert sum(list_onset_pitches(kn.data.from_folder(tmp_path, shuffle=False)), []) == [
            note.pitch for note in ode_labels
        ]
    ode_labels[1:].save(tmp_path / "take.1.notes.csv")
    with pytest.raises(LabelError, match="different notes"):
        kn.data.from_folder(tmp_path)


def test_labels_in_milliseconds_are_rejected(ode_samples):
    with pytest.raises(LabelError, match="have a note at 300.00 s"):
        kn.data.from_arrays([ode_samples], [[(300, 600, 60)]], sample_rate=16000)


def test_synthetic_clips_are_monophonic_and_deterministic_by_index():
    note_sequence = NoteArray.from_rows(
        [(beat / 4, beat / 4 + 0.4, pitch, 70) for beat in range(40) for pitch in (48, 60 + beat % 7)]
    )
    generator = ChordClipGenerator(Pack(note_sequences=[note_sequence]), 32000, seed=1)
    clips = [generator.generate_clip(index) for index in range(60)]
    for clip in clips:
        onset, offset, pitch, _ = clip.annotations.notes.to_rows().T
        assert len(clip.audio) == 32000
        assert abs(clip.audio).max() <= 1
        assert np.all((onset < offset) & (offset <= 2.001) & (pitch >= 21) & (pitch <= 108))
        assert np.all(np.diff(np.sort(onset[onset >= 0])) > 0.059)
    assert np.array_equal(
        ChordClipGenerator(Pack(note_sequences=[note_sequence]), 32000, seed=1).generate_clip(59).audio, clips[59].audio
    )


@pytest.mark.parametrize("music", ["piano", "ensembles"])
def test_synthetic_chords_have_no_overlapping_notes_of_same_pitch(music):
    clips = [ChordClipGenerator(Pack(), 24000, 2, music).generate_clip(index) for index in range(25)]
    assert any(np.any(np.diff(clip.annotations.notes.onset) < 0.02) for clip in clips)
    for clip in clips:
        assert abs(clip.audio).max() <= 1
        notes = clip.annotations.notes
        for pitch in set(notes.pitch):
            onsets, offsets = notes.onset[notes.pitch == pitch], notes.offset[notes.pitch == pitch]
            assert np.all(np.maximum(offsets[:-1] - onsets[1:], 0)[onsets[1:] >= 0] < 1e-6)


@pytest.mark.parametrize("is_voice", [False, True])
def test_line_instrument_renders_pitch_only_during_note(is_voice):
    for seed in range(5):
        waveform = LineInstrument((seed,), "voice" if is_voice else "wind").render(
            np.random.default_rng(seed), NoteArray.from_rows([[0.2, 1, 57, 80]]), 0, 24000
        )
        assert np.median(librosa.yin(waveform[6400:12800], fmin=150, fmax=400, sr=16000)) == pytest.approx(
            220, rel=0.05
        )
        assert not waveform[:200].any()  # a consonant may precede the onset
        assert not waveform[22000:].any()


def test_prepared_samples_render_with_correct_pitch_and_onset(tmp_path):
    times = np.arange(44100) / 44100
    for directory in ("bell", "noise", "midi"):
        (tmp_path / directory).mkdir()
    for name, frequency_hz in {"A4v3": 440, "C5v3": 523.25, "A4v12": 440}.items():
        note_samples = np.r_[np.zeros(5000), np.sin(2 * np.pi * frequency_hz * times) * np.exp(-3 * times) / 2]
        soundfile.write(tmp_path / "bell" / f"{name}.wav", note_samples, 44100)
    soundfile.write(tmp_path / "noise/clap.wav", np.random.default_rng(0).uniform(-1, 1, 999), 16000)
    kn.Notes([kn.Note(0, 1, 60)]).save(tmp_path / "midi/a.mid")
    archive = shutil.make_archive(tmp_path / "scores", "gztar", tmp_path / "midi")
    sources = {"--piano": "bell", "--noise": "noise", "--midi": archive, "--out": "pack"}
    assert main(["prepare", *(f"{option}={tmp_path / name}" for option, name in sources.items())]) == 0
    pack = Pack.load(tmp_path / "pack")
    assert (len(pack.noises), len(pack.note_sequences), sorted(pack.pianos["bell"])) == (1, 1, [23, 95])
    for seed in range(5):
        waveform = Piano((seed,), pack.pianos["bell"]).render(
            np.random.default_rng(0), NoteArray.from_rows([[0.1, 0.9, 70, 80]]), 0, 16000
        )
        assert estimate_peak_pitch(waveform) == pytest.approx(70, abs=0.42)
        assert np.argmax(abs(waveform) > 0.2 * abs(waveform).max()) / 16000 == pytest.approx(0.1, abs=0.005)
    assert len(list_onset_pitches(kn.data.synthetic(tmp_path / "pack", batch_size=2).take(2))) == 4


@pytest.mark.full
def test_soundfont_is_rendered_per_key(tmp_path):
    soundfont = Path(pretty_midi.__file__).with_name("TimGM6mb.sf2")
    subprocess.run(["keras-notes", "prepare", "--soundfont", soundfont, "--out", tmp_path], check=True)
    pack = Pack.load(tmp_path)
    assert len(pack.instruments) > 25
    assert round(estimate_peak_pitch(pack.instruments["TimGM6mb: Flute"][90][85])) == 85
    velocity_layer = pack.pianos["TimGM6mb"][90]
    assert len(velocity_layer) == 88
    assert [round(estimate_peak_pitch(velocity_layer[pitch])) for pitch in (72, 81, 96)] == [72, 81, 96]
