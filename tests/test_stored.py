"""Files saved by earlier releases load without data loss. `format_1/` is from 0.2.0, and `format_2/` from 0.3.0."""

import json
import lzma
import shutil
from pathlib import Path

import keras
import numpy as np
import onnx
import pytest
from conftest import ODE_PATH, assert_same_notes, get_pitches

import keras_notes as kn
from keras_notes.core import registry
from keras_notes.core.config import ModelConfig
from keras_notes.errors import ModelError
from keras_notes.runtime.decoding import events_to_notes
from keras_notes.runtime.graph import OnnxGraph

DIRECTORY_0_3_0 = Path(__file__).with_name("format_2")  # NAME.json is the 0.3.0 transcription by model NAME


@pytest.fixture
def format_1_directory():
    return Path(__file__).with_name("format_1")


def test_format_1_models_and_notes_load_unchanged(format_1_directory):
    expected = kn.Notes.load(format_1_directory / "heard.json")
    assert len(expected) > 5
    for name in ("heard.mid", "heard.notes.csv"):
        assert_same_notes(kn.Notes.load(format_1_directory / name), expected)
    assert_same_notes(kn.transcribe(ODE_PATH, format_1_directory / "tiny"), expected)
    for name in ("tiny", "tiny.keras"):
        estimated = kn.zoo.load(format_1_directory / name).transcribe(ODE_PATH)
        # The confidence filter excludes ties between classes.
        assert_same_notes(*([note for note in notes if note.confidence > 0.5] for notes in (estimated, expected)))


def test_format_1_melody_model_applies_current_tracking_to_graph_outputs():
    model_directory = Path(__file__).with_name("format_1") / "melody"
    notes, contour = (
        kn.Notes.load(model_directory / "ode_to_joy.notes.csv"),
        kn.Contour.load(model_directory / "ode_to_joy.f0.csv"),
    )
    estimated = kn.transcribe(ODE_PATH, model_directory)
    assert_same_notes(estimated, kn.zoo.load(model_directory).transcribe(ODE_PATH))
    assert [n.pitch for n in estimated] == [n.pitch for n in notes]
    assert [n.onset for n in estimated] == pytest.approx([n.onset for n in notes], abs=0.02)
    assert np.mean(abs(estimated.contour.pitches_at(contour.time) - contour.pitches_at(contour.time)) < 0.1) > 0.95


def test_a_score_of_0_2_0_loads(format_1_directory):
    score, expected = (kn.Notes.load(format_1_directory / f"melody/ode_to_joy.{s}") for s in ("musicxml", "notes.csv"))
    assert get_pitches(score) == get_pitches(expected)
    assert np.diff(score.array.onset) == pytest.approx(np.diff(expected.array.onset), abs=0.07)


def assert_same_as_0_3_0(notes, name):
    expected = kn.Notes.load(DIRECTORY_0_3_0 / f"{name}.json")
    assert len(expected) >= 3
    assert_same_notes(notes, expected)
    assert [note.velocity for note in notes] == pytest.approx([note.velocity for note in expected], abs=1)
    assert [note.frequency or 0 for note in notes] == pytest.approx([note.frequency or 0 for note in expected], abs=0.1)


@pytest.mark.parametrize(
    ("name", "heads", "rules"),
    [
        ("threshold", set(), {"weak_onsets", "held_notes"}),
        (
            "late_onset",
            {"late_onset", "frequency"},
            {"weak_onsets", "held_notes", "late_onsets", "sung_notes", "mains_hum"},
        ),
        ("look_ahead", set(), {"peak_picking", "held_notes"}),
    ],
)
def test_keras_files_of_0_3_0_get_their_implied_heads_and_rules(name, heads, rules):
    model = kn.zoo.load(DIRECTORY_0_3_0 / f"{name}.keras")
    assert (set(model.config.heads), set(model.config.rules), model.recipe) == (heads, rules, kn.Recipe())
    assert_same_as_0_3_0(model.transcribe(ODE_PATH), name)


def test_a_config_of_0_3_0_gets_the_constants_of_that_release():
    config = ModelConfig.load(DIRECTORY_0_3_0 / "late_onset/config.json")
    assert config.heads == {"late_onset": {"chances": 3}, "frequency": {"spectrum_lag_frames": 3}}
    assert config.rules == {
        "weak_onsets": {"confirm_frames": 4, "confirm_threshold": 0.65, "new_sound_threshold": 0.8},
        "held_notes": {"clear_frames": 6, "max_wait_frames": 45},
        "late_onsets": {"tolerance_frames": 6},
        "sung_notes": {},
        "mains_hum": {"max_pitch": 35, "opening_frames": 9, "max_wait_frames": 45},
    }


def test_a_decision_layer_of_0_3_0_gets_its_implied_rules():
    config = {"onset_threshold": 0.3, "sure_threshold": 0.6, "wait_frames": 4}
    entry = {"module": "keras_notes.layers.decision", "class_name": "ThresholdDecision", "config": config}
    layer = keras.saving.deserialize_keras_object(entry | {"registered_name": "keras_notes>ThresholdDecision"})
    assert layer.rules == ModelConfig.load(DIRECTORY_0_3_0 / "late_onset/config.json").rules


@pytest.mark.parametrize("name", ["late_onset", "melody"])
def test_model_directories_of_0_3_0_give_the_same_notes(name):
    assert_same_as_0_3_0(kn.transcribe(ODE_PATH, DIRECTORY_0_3_0 / name), name)
    assert_same_as_0_3_0(kn.zoo.load(DIRECTORY_0_3_0 / name).transcribe(ODE_PATH), name)


def test_a_graph_of_0_3_0_ignores_a_frame_graph_with_other_states(ode_samples):
    frame_graph = OnnxGraph(registry.locate_model("polyphonic") / registry.FRAME_GRAPH_FILE)
    stream = kn.Stream(
        OnnxGraph(DIRECTORY_0_3_0 / "late_onset/model.onnx", open_frame_graph=lambda: frame_graph), 16000
    )
    events = [event for chunk in np.split(ode_samples, [320, 3200, 3520]) for event in stream.push(chunk)]
    assert_same_as_0_3_0(events_to_notes(events + stream.flush()), "late_onset")


def test_a_melody_graph_of_format_2_gives_the_same_contour():
    contour = kn.transcribe(ODE_PATH, DIRECTORY_0_3_0 / "melody/model.onnx").contour
    for expected in (
        kn.Contour.load(DIRECTORY_0_3_0 / "melody.f0.csv"),
        kn.Notes.load(DIRECTORY_0_3_0 / "melody.json").contour,
    ):
        assert np.asarray(contour) == pytest.approx(np.asarray(expected), abs=0.05)


@pytest.mark.parametrize("filename", ["eight_notes.tflite", "line_int8.onnx", "line.keras", "classifier.keras"])
def test_a_model_file_of_0_3_0_gives_the_same_notes(tmp_path, filename):
    (path := tmp_path / filename).write_bytes(lzma.decompress((DIRECTORY_0_3_0 / f"{filename}.xz").read_bytes()))
    notes = kn.zoo.load(path).transcribe(ODE_PATH) if path.suffix == ".keras" else kn.transcribe(ODE_PATH, path)
    assert_same_as_0_3_0(notes, path.stem)


def test_note_files_of_0_3_0_load():
    expected = kn.Notes.load(DIRECTORY_0_3_0 / "melody.json")
    assert kn.Notes.load(DIRECTORY_0_3_0 / "melody.notes.csv") == expected
    assert_same_notes(kn.Notes.load(DIRECTORY_0_3_0 / "melody.mid"), expected)
    assert get_pitches(kn.Notes.load(DIRECTORY_0_3_0 / "melody.musicxml")) == get_pitches(expected)


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [("format_version", "99", "format_version 99"), ("hop", "0", "damaged"), ("latency", "soon", "damaged")],
)
def test_graph_with_invalid_metadata_is_rejected(format_1_directory, tmp_path, key, value, message):
    graph = onnx.load(format_1_directory / "tiny/model.onnx")
    next(entry for entry in graph.metadata_props if entry.key == key).value = value
    onnx.save(graph, tmp_path / "a.onnx")
    with pytest.raises(ModelError, match=message):
        kn.transcribe(ODE_PATH, tmp_path / "a.onnx")


@pytest.mark.parametrize("overrides", [{"units": 10**6}, {"lags": [[10**9]]}, {"lags": [[1]] * 999}, {"channels": -1}])
def test_config_exceeding_limits_is_rejected(format_1_directory, tmp_path, overrides):
    config = json.loads((shutil.copytree(format_1_directory / "tiny", tmp_path / "big") / "config.json").read_text())
    (tmp_path / "big/config.json").write_text(json.dumps(config | {"architecture": config["architecture"] | overrides}))
    with pytest.raises(ModelError, match="the limit is"):
        kn.zoo.load(tmp_path / "big")


@pytest.mark.parametrize("name", ["tiny/model.weights.h5", "tiny/config.json", "tiny.keras"])
def test_truncated_model_file_is_rejected(format_1_directory, tmp_path, name):
    path = shutil.copytree(format_1_directory, tmp_path / "copy") / name
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.raises(ModelError, match="damaged|not a model config"):
        kn.zoo.load(tmp_path / "copy" / name.split("/")[0])
