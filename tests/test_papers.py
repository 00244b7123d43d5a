"""The papers' systems, and the whole zoo."""

import runpy
import sys
from dataclasses import replace
from difflib import SequenceMatcher
from itertools import groupby

import keras
import librosa
import numpy as np
import pytest
import soundfile
from conftest import ODE_PATH, ROOT, assert_same_notes, get_pitches

import keras_notes as kn
from keras_notes import models
from keras_notes.core import registry
from keras_notes.core.annotations import Annotations, Clip
from keras_notes.core.config import ModelConfig
from keras_notes.data.batches import collate_clips
from keras_notes.evaluation.metrics import compute_metrics
from keras_notes.runtime.decoding import events_to_notes
from keras_notes.synthesis.pack import Pack
from keras_notes.synthesis.paper_clips import EightNoteClipGenerator

FAMILY_MODEL_NAMES = ["lstmp_80_20", registry.DEFAULT_MODEL, "melody", "lstmp_80_20_paper", "cnn_late"]
TONES = (np.sin(2 * np.pi * np.outer(np.arange(16000) / 16000, [220, 659.26, 1760])) @ [0.5, 0.3, 0.2]).astype("f")


def test_the_fft_and_the_mel_bands_match_librosa():
    power = kn.layers.PowerSpectrum(1024, "hann", hop=736)(TONES[None])
    window = TONES[10 * 736 - 1024 : 10 * 736]
    options = {"n_fft": 1024, "center": False, "n_mels": 256, "norm": None}
    expected = librosa.feature.melspectrogram(y=window, sr=16000, **options)[:, 0] / 256**2
    assert kn.layers.MelBands(256)(power).numpy()[0, 9] == pytest.approx(expected, abs=1e-4)
    hamming = abs(librosa.stft(window, n_fft=1024, window="hamming", center=False)[:512, 0] / (0.54 * 512)) ** 2
    assert kn.layers.PowerSpectrum(1024, hop=736)(TONES[None]).numpy()[0, 9] == pytest.approx(hamming, abs=1e-4)


def test_the_constant_q_spectrum_matches_librosa():
    power = kn.layers.LogSpectrum(17, hop=736, bins_per_key=1)(TONES[None]).numpy()[0, 10]
    frequencies = librosa.cqt_frequencies(96, fmin=27.5)
    lengths = librosa.filters.wavelet_lengths(freqs=frequencies, sr=16000)[0]
    expected = 2 * abs(librosa.cqt(TONES, sr=16000, fmin=27.5, n_bins=96, scale=False))[:, 15] / lengths
    assert len(power) == 98  # up to the Nyquist frequency
    assert np.sqrt(power[:96]) == pytest.approx(expected, abs=0.03)


def test_fusion_stacks_averages_and_is_saved(tmp_path):
    inputs = [np.ones((1, 2, 3), "f"), np.full((1, 2, 3), 3, "f")]
    assert kn.layers.Fusion()(inputs).numpy()[0, 0].tolist() == [1, 1, 1, 3, 3, 3]
    assert kn.layers.Fusion(mode="average")(inputs).numpy()[0, 0].tolist() == [2, 2, 2]
    spectra = [keras.Input((None, 3)), keras.Input((None, 3))]
    model = keras.Model(spectra, kn.layers.Fusion([keras.layers.Dense(4), keras.layers.Dense(1)])(spectra))
    model.save(tmp_path / "a.keras")
    assert np.array_equal(keras.saving.load_model(tmp_path / "a.keras")(inputs), model(inputs))


def test_the_paper_model_transcribes_eight_notes():
    clips = map(EightNoteClipGenerator(Pack(), 8 * 16000, seed=5).generate_clip, range(3))
    pairs = [
        (
            kn.Notes(kn.Note(*row[:3]) for row in c.annotations.notes.to_rows()),
            kn.transcribe(c.audio, "lstmp_80_20_paper", sample_rate=16000),
        )
        for c in clips
    ]
    assert compute_metrics(pairs)["recognition_rate"] > 0.8  # on another piano than the one in its training data


def load_config(name):
    return ModelConfig.load(registry.locate_model(name) / registry.CONFIG_FILE)


def test_the_quick_tests_cover_every_family():
    families = {name: load_config(name).family for name in kn.zoo.names()}
    assert {families[name] for name in FAMILY_MODEL_NAMES} == set(families.values())


def create_zoo_params():
    """The quick tests cover `FAMILY_MODEL_NAMES`, and the full tests every other model."""
    return [pytest.param(name, marks=[] if name in FAMILY_MODEL_NAMES else pytest.mark.full) for name in kn.zoo.names()]


@pytest.mark.parametrize("name", create_zoo_params())
def test_every_model_loads_and_matches_its_graph_and_the_labels(name, ode_samples, ode_labels):
    model, directory = kn.zoo.load(name), registry.locate_model(name)
    assert model.count_params() == registry.read_metrics(directory)["weights"]
    assert registry.read_metrics(directory)["scores"]
    assert f"--out runs/{name}\n" in (directory / registry.CARD_FILE).read_text(encoding="utf-8")
    estimated = kn.transcribe(ODE_PATH, name)
    assert_same_notes(model.decode(model(ode_samples[None]))[0], estimated)
    # The papers' systems can't separate repeated notes, so compare the order of the pitches without repetitions.
    sequences = ([pitch for pitch, _ in groupby(get_pitches(notes))] for notes in (ode_labels, estimated))
    assert SequenceMatcher(None, *sequences).ratio() > (0.6 if name == "cnn_lstm" else 0.95)  # it is the weakest
    assert len(set(get_pitches(ode_labels)) & set(get_pitches(estimated))) >= 4
    if model.config.family in ("line", "chords", "melody"):
        assert compute_metrics([(ode_labels, estimated)])["note_f1"] > 0.9


@pytest.mark.parametrize("name", create_zoo_params())
def test_every_model_tunes_exports_and_streams(name, ode_samples, ode_labels, tmp_path):
    model = kn.zoo.load(name)
    original_weights = model.get_weights()
    model.compile(run_eagerly=True)
    loss = model.train_on_batch(*collate_clips([Clip(ode_samples[:12800], Annotations(ode_labels.array.crop(0, 0.8)))]))
    assert np.isfinite(loss).all()
    assert not all(map(np.array_equal, original_weights, model.get_weights(), strict=True))
    model.export(tmp_path / "tuned.onnx")
    stream = kn.Stream(tmp_path / "tuned.onnx", sample_rate=16000)
    events = [event for chunk in np.array_split(ode_samples, 97) for event in stream.push(chunk)] + stream.flush()
    assert_same_notes(events_to_notes(events), model.decode(model(ode_samples[None]))[0])


@pytest.mark.full
def test_the_papers_1024_cells_train(ode_samples, ode_labels):
    config = load_config("cnn_lstm")
    model = models.build_model(replace(config, architecture=config.architecture | {"lstm_units": 1024}))
    model.compile(keras.optimizers.Adam(1e-3))
    batch = collate_clips([Clip(ode_samples[:16000], Annotations(ode_labels.array.crop(0, 1)))])
    losses = [model.train_on_batch(*batch)[0] for _ in range(4)]
    assert losses[-1] < losses[0]


def run_example(name, monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
    runpy.run_path(str(ROOT / "examples" / name))


@pytest.mark.full
def test_the_lstmp_experiment(tmp_path, monkeypatch, capsys):
    options = ["--rows", "lstmp_80_20", "dlstm_2", "--epochs", "2", "--sequences", "10", "--gate-seeds", "1"]
    run_example("papers/lstmp.py", monkeypatch, tmp_path, *options)
    output = capsys.readouterr().out
    assert "`dlstm_2`" in output
    assert "free forget gate" in output
    assert {path.name for path in tmp_path.glob("*.png")} == {"figure_3.png", "figure_4.png"}


@pytest.mark.full
def test_the_melody_experiment_on_a_medleydb_directory(tmp_path, monkeypatch, capsys, ode_samples):
    for song in ("Ann_One", "Ben_Two", "Cy_Three"):
        for directory in (f"Audio/{song}", "Annotations/Melody_Annotations/MELODY2"):
            (tmp_path / "db" / directory).mkdir(parents=True, exist_ok=True)
        soundfile.write(tmp_path / f"db/Audio/{song}/{song}_MIX.wav", ode_samples, 16000)
        rows = kn.transcribe(ODE_PATH, "melody").contour[:, :2]
        np.savetxt(tmp_path / f"db/Annotations/Melody_Annotations/MELODY2/{song}_MELODY2.csv", rows, "%f", ",")
    run_example(
        "papers/melody.py", monkeypatch, tmp_path / "db", tmp_path / "out", "--models", "cnn_lstm", "--steps", 2
    )
    output = capsys.readouterr().out
    assert "| `cnn_lstm` |" in output
    assert "| piptrack |" in output
    assert (tmp_path / "out/figures.png").exists()
