"""`keras-notes finetune`, and training on several devices."""

import shutil
import socket
import subprocess
import sys
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import keras
import numpy as np
import pretty_midi
import pytest
import soundfile
from conftest import CLIPS_DIRECTORY, MODEL_NAME, ODE_PATH, ROOT, get_pitches, load_clips, run_python
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import keras_notes as kn
from keras_notes.cli import main
from keras_notes.core.annotations import Annotations, Clip
from keras_notes.core.note_array import NoteArray
from keras_notes.data.augmentation import augment_clip, mix_clips
from keras_notes.data.batches import collate_clips
from keras_notes.errors import AudioError, OutputError
from keras_notes.training import callbacks
from keras_notes.training.finetune import _split_validation


def load_weights(model):
    return np.concatenate([weight.ravel() for weight in kn.zoo.load(model).get_weights()])


@pytest.mark.full
def test_finetune_restores_weights_and_reports_when_validation_f1_drops(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("keras_notes.training.finetune.MIN_XLA_STEPS", 1)  # XLA, as with the default epochs
    options = ["--model", "piano", "--out", str(tmp_path), "--epochs", "1", "--learning-rate", "0.5"]
    assert main(["finetune", str(CLIPS_DIRECTORY), *options]) == 0
    assert "made the model worse" in capsys.readouterr().out
    assert np.array_equal(load_weights(tmp_path), load_weights("piano"))
    assert kn.transcribe(ODE_PATH, tmp_path) == kn.transcribe(ODE_PATH, "piano")
    tags = {tag for log in tmp_path.rglob("events.*") for tag in EventAccumulator(str(log)).Reload().Tags()["tensors"]}
    assert {"epoch_loss", "note_f1", "piano_roll"} <= tags


@pytest.mark.parametrize(("blended_f1", "weight", "expected_f1"), [(0.89, 0.8, 0.89), (0.87, 1, 0.9)])
def test_tuned_weights_are_blended_with_the_original_unless_f1_drops(blended_f1, weight, expected_f1):
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, use_bias=False, kernel_initializer="ones")])
    outcome = callbacks.Outcome("note_f1", {"note_f1": 0.8}, {"note_f1": 0.9})
    callbacks.blend_weights(
        model, [np.zeros((1, 1))], SimpleNamespace(compute_metrics=lambda: {"note_f1": blended_f1}), outcome
    )
    assert model.get_weights()[0].item() == pytest.approx(weight)
    assert outcome.after == {"note_f1": expected_f1}


@pytest.fixture(scope="module")
def untimed_run(tmp_path_factory):
    """Fine-tune a model with a bias towards the blank class on untimed labels. Return its directory and outcome."""
    tmp_path = tmp_path_factory.mktemp("untimed")
    biased_model = kn.zoo.load(MODEL_NAME)
    bias = biased_model.network.get_layer("classes").bias
    bias.assign(bias + 13 * (np.arange(89) == 0))
    kn.zoo.save(biased_model, tmp_path / "biased")
    (data_directory := tmp_path / "data").mkdir()
    for path in CLIPS_DIRECTORY.glob("*.flac"):
        shutil.copy(path, data_directory)
        (data_directory / f"{path.stem}.txt").write_text(
            " ".join(n.name for n in kn.Notes.load(path.with_suffix(".notes.csv")))
        )
    return tmp_path, kn.finetune(data_directory, tmp_path / "biased", out=tmp_path / "complete", epochs=3)


@pytest.mark.full
def test_untimed_labels_raise_the_recognition_rate(untimed_run):
    _, outcome = untimed_run
    assert outcome.after["recognition_rate"] > outcome.before["recognition_rate"] + 0.2


@pytest.mark.full
def test_a_resumed_run_ends_with_the_same_weights(untimed_run, monkeypatch):
    tmp_path, outcome = untimed_run
    data_directory = tmp_path / "data"

    def raise_interrupt(callback, epoch, logs=None):
        if epoch == 1:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(kn.KeepBest, "on_epoch_begin", raise_interrupt)
        kn.finetune(data_directory, tmp_path / "biased", out=tmp_path / "resumed", epochs=3)
    with pytest.raises(OutputError, match="other settings"):
        kn.finetune(data_directory, tmp_path / "biased", out=tmp_path / "resumed", epochs=4)
    assert kn.finetune(data_directory, tmp_path / "biased", out=tmp_path / "resumed", epochs=3) == outcome
    assert load_weights(tmp_path / "resumed") == pytest.approx(load_weights(tmp_path / "complete"), abs=1e-4)


def test_every_recording_of_a_single_group_is_split_by_time():
    annotations = Annotations(NoteArray.from_rows([[0.1, 0.5, 60, 80], [1.7, 1.9, 62, 80]]))
    recordings = [Clip(np.zeros(32000, np.float32), annotations)] * 3
    subsets = _split_validation(recordings, ["take.mid"] * 3, fraction=0.2, seed=0)
    pitches = [[clip.annotations.notes.pitch.tolist() for clip in subset] for subset in subsets]
    assert pitches == [[[60]] * 3, [[62]] * 3]


def test_invalid_labels_are_rejected_before_training(tmp_path, ode_labels, capsys):
    shutil.copy(ODE_PATH, tmp_path / "take.flac")
    command = ["finetune", str(tmp_path), "--model", "piano", "--out", str(tmp_path / "tuned")]
    kn.Notes(replace(note, pitch=note.pitch + 2) for note in ode_labels).save(tmp_path / "take.mid")
    assert main(command) == 1
    assert "transposed 2 semitones" in capsys.readouterr().err
    (tmp_path / "take.mid").unlink()
    (tmp_path / "take.txt").write_text(" ".join(note.name for note in ode_labels))
    assert main(command) == 1
    assert "take.flac: piano needs each note's times" in capsys.readouterr().err
    assert not (tmp_path / "tuned").exists()


@pytest.mark.parametrize("duets", [False, True])
def test_augmentation_keeps_labels_aligned_with_audio(duets):
    recordings, rng = load_clips(CLIPS_DIRECTORY, check_labels=False), np.random.default_rng(0)
    clips = [augment_clip(rng, clip.crop(0, 64000), 48000, range(21, 109)) for clip in recordings * 3]
    clips = [mix_clips(rng, clip, clips[index - 1]) for index, clip in enumerate(clips)] if duets else clips
    note_metrics = kn.NoteScores([collate_clips(clips)])
    note_metrics.set_model(type("Onnx", (), {"transcribe": staticmethod(kn.transcribe)}))
    assert note_metrics.compute_metrics()["note_f1"] > 0.8
    assert any((clip.annotations.notes.velocity == 0).any() for clip in clips) == duets  # a second part's are unknown
    assert all(recording.annotations.notes.velocity.all() for recording in recordings)


def test_mixing_with_a_silent_clip_keeps_the_audio(ode_samples):
    active_clip = Clip(ode_samples[:16000], Annotations(NoteArray.from_rows([[0.1, 0.5, 64, 80]])))
    rest = Clip(np.zeros(16000), Annotations(NoteArray.from_rows()))
    duet = mix_clips(np.random.default_rng(0), rest, active_clip)
    assert duet.annotations.notes.pitch.tolist() == [64]
    assert abs(duet.audio).max() > 0.03 * abs(active_clip.audio).max()


def test_custom_noise_is_mixed_in(tmp_path):
    soundfile.write(tmp_path / "whine.wav", np.sin(2 * np.pi * 7000 * np.arange(8000) / 16000) / 2, 16000)

    def compute_tone_share(dataset):
        spectrum = abs(np.fft.rfft(next(iter(dataset))[0].numpy()[:, :16000])) ** 2
        return spectrum[:, 7000].sum() / spectrum.sum()

    assert (
        compute_tone_share(kn.data.from_folder(CLIPS_DIRECTORY, noise=tmp_path, seed=0))
        > 1e-3
        > compute_tone_share(kn.data.from_folder(CLIPS_DIRECTORY))
    )
    assert compute_tone_share(kn.data.synthetic(noise=tmp_path, seed=0)) > 1e-3


@pytest.mark.full
def test_a_soundfont_renders_the_synthetic_clips():
    soundfont = Path(pretty_midi.__file__).with_name("TimGM6mb.sf2")
    note_metrics = kn.NoteScores(kn.data.synthetic(soundfont=soundfont, program=71, seed=0).take(3))
    note_metrics.set_model(kn.zoo.load("polyphonic"))
    assert note_metrics.compute_metrics()["note_f1"] > 0.6
    with pytest.raises(AudioError, match="no instrument 'kazoo'.*71: Clarinet"):
        kn.data.synthetic(soundfont=soundfont, program="kazoo")


@pytest.mark.full
@pytest.mark.parametrize("name", [MODEL_NAME, "melody"])
def test_two_mirrored_devices_apply_the_same_update_as_one(name):
    code = """
import sys, numpy as np, tensorflow as tf
tf.config.threading.set_inter_op_parallelism_threads(32)  # with 8, TensorFlow deadlocks on these devices
tf.config.set_logical_device_configuration(tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 2)
import keras, keras_notes as kn
clips = kn.data.from_folder(sys.argv[1], batch_size=2, clip_seconds=1, shuffle=False)
steps = []
for strategy in (tf.distribute.get_strategy(), tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])):
    with strategy.scope():
        model = kn.zoo.load(sys.argv[2])
        model.compile(keras.optimizers.SGD(1e-3))
    recipe, model.recipe = model.recipe, None  # a recipe would sample other clips in each run
    before = model.get_weights()
    model.fit(clips.take(1), verbose=0)
    steps.append(np.concatenate([(a - b).ravel() for a, b in zip(model.get_weights(), before)]))
model.recipe = recipe
single_clips = kn.data.from_folder(sys.argv[1], batch_size=1, clip_seconds=1, shuffle=False).take(1).repeat(2)
loss = model.fit(single_clips, validation_data=single_clips, verbose=0).history["val_loss"][0]
print(np.linalg.norm(steps[0] - steps[1]) / np.linalg.norm(steps[0]), loss, len(model.transcribe(sys.argv[3])))
"""  # noqa: E501
    difference, loss, notes = map(float, run_python(code, CLIPS_DIRECTORY, name, ODE_PATH, timeout=900).split())
    assert difference < 0.01
    assert np.isfinite(loss)
    assert notes > 10


@pytest.mark.full
def test_two_workers_end_with_the_same_weights(tmp_path, ode_labels):
    with ExitStack() as stack:
        ports = [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(2)]
    command = [
        sys.executable,
        ROOT / "examples/multi_worker.py",
        CLIPS_DIRECTORY,
        tmp_path,
        "--steps",
        "2",
        "--workers",
    ]
    command += [f"127.0.0.1:{port}" for port in ports]
    with ExitStack() as stack:
        workers = [subprocess.Popen([*command, "--index", index], stdout=subprocess.PIPE, text=True) for index in "01"]
        for worker in workers:
            stack.callback(worker.kill)
        first, second = (worker.communicate(timeout=400)[0] for worker in workers)
    assert [worker.returncode for worker in workers] == [0, 0]
    assert first == second != ""
    assert not np.array_equal(load_weights(tmp_path), load_weights("piano"))
    assert get_pitches(kn.transcribe(ODE_PATH, tmp_path)) == get_pitches(ode_labels)
