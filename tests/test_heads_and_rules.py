"""The heads and the decision rules of the family "chords" are independent switches of its config."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
from conftest import ODE_PATH, assert_same_notes, get_pitches

import keras_notes as kn
from keras_notes import models
from keras_notes.core import registry
from keras_notes.core.annotations import Annotations, Clip
from keras_notes.core.config import ModelConfig
from keras_notes.data.batches import collate_clips
from keras_notes.errors import ModelError
from keras_notes.runtime.loading import load_graph

ARCHITECTURE = {"channels": 4, "lags": [[1]], "features": 2, "units": 4, "projection_units": 2}
ARCHITECTURE |= {"delay_frames": 3, "chances": 3}
LOOK_AHEAD = {"look_ahead": {"channels": 4, "dilations": [1, 2]}}
LATE_ONSET = {"late_lags": [[2]], "wait_frames": 4}


def load_config(name):
    return ModelConfig.load(registry.locate_model(name) / registry.CONFIG_FILE)


def build_outputs(frame_count=30, key_count=88):
    """Return network outputs that represent silence."""
    logits = {name: np.full((1, frame_count, key_count), -9, np.float32) for name in ("onset", "sounding")}
    return logits | {name: np.zeros((1, frame_count, key_count), np.float32) for name in ("onset_shift", "velocity")}


def get_onset_keys(layer, outputs):
    return np.nonzero(np.asarray(layer(outputs)["onset"]))[2].tolist()


def test_each_zoo_graph_has_the_outputs_and_the_metadata_of_its_config():
    for name in kn.zoo.names():
        config, spec = load_config(name), load_graph(name).spec
        family = config.family_spec
        assert (set(spec.outputs), spec.has_contour) == (set(config.graph_outputs), family.abilities.contour), name
        assert (spec.hop, spec.lowest_pitch, spec.bins_per_key) == (
            family.hop,
            family.lowest_pitch,
            family.bins_per_key,
        )
        assert spec.format_version == family.graph_format_version


@pytest.mark.parametrize("name", ["piano", "piano_large", "polyphonic"])
def test_zoo_configs_state_their_heads_and_rules_with_all_constants(name):
    fields, config = json.loads((registry.locate_model(name) / registry.CONFIG_FILE).read_bytes()), load_config(name)
    assert (fields["heads"], fields["rules"]) == (config.heads, config.rules)


@pytest.mark.parametrize(
    ("extra_architecture", "heads", "rules"),
    [
        (LOOK_AHEAD, ["frequency"], ["peak_picking", "sung_notes", "held_notes", "mains_hum"]),
        (LOOK_AHEAD, [], ["held_notes"]),
        ({}, ["frequency"], ["peak_picking"]),
        (LATE_ONSET, ["late_onset"], ["late_onsets"]),
        (LATE_ONSET | LOOK_AHEAD, ["late_onset", "frequency"], ["late_onsets", "sung_notes"]),
    ],
)
def test_head_and_rule_combinations_produce_finite_loss_and_graph_outputs(
    extra_architecture, heads, rules, ode_samples, ode_labels
):
    switches = {"heads": {name: {} for name in heads}, "rules": {name: {} for name in rules}}
    config = ModelConfig("tiny", "chords", architecture=ARCHITECTURE | extra_architecture, **switches)
    model = models.build_model(config)
    audio, labels = collate_clips([Clip(ode_samples, Annotations(ode_labels.array)).crop(0, 16000)])
    outputs = model(audio)
    assert 0 < float(model.compute_loss(audio, labels, outputs)) < np.inf
    assert set(model.apply_decision(outputs)) == set(config.graph_outputs)
    assert ("frequency" in outputs, "late_onset" in outputs) == ("frequency" in heads, "late_onset" in heads)


@pytest.mark.full
def test_the_frequency_head_on_piano_large_measures_short_notes_and_exports(tmp_path):
    path = shutil.copytree(registry.locate_model("piano_large"), tmp_path / "model") / registry.CONFIG_FILE
    config = load_config("piano_large")
    replace(config, heads={"frequency": {}}, rules=config.rules | {"sung_notes": {}}).save(path)
    model = kn.zoo.load(tmp_path / "model")
    assert model.export(tmp_path / "a.onnx") == 1
    assert_same_notes(kn.transcribe(ODE_PATH, tmp_path / "a.onnx"), model.transcribe(ODE_PATH))
    pitches = [63.8, 67.8, 60.2, 71.75, 65.2, 69.8]
    reference_notes = kn.Notes(
        kn.Note(0.3 + 0.2 * index, 0.45 + 0.2 * index, pitch) for index, pitch in enumerate(pitches)
    )
    notes = kn.transcribe(reference_notes.to_audio(16000), tmp_path / "a.onnx", sample_rate=16000)
    assert get_pitches(notes) == [round(pitch) for pitch in pitches]
    assert [69 + 12 * np.log2(note.frequency / 440) for note in notes] == pytest.approx(pitches, abs=0.1)


def test_sung_notes_makes_peak_picking_sum_an_onset_that_two_keys_share():
    outputs = build_outputs()
    outputs["onset"][0, 10:13, 40:42], outputs["sounding"][0, 10:16, 40:42] = (
        [[-1.2, -1.6], [-0.5, -1], [-1.2, -1.6]],
        2,
    )
    assert get_onset_keys(kn.layers.PeakDecision(rules={}), outputs) == []
    assert get_onset_keys(kn.layers.PeakDecision(rules={"sung_notes": {}}), outputs) == [40]


@pytest.mark.parametrize("layer_class", [kn.layers.ThresholdDecision, kn.layers.PeakDecision])
def test_mains_hum_and_held_notes_switch_independently(layer_class):
    outputs = build_outputs()
    outputs["sounding"][0, 2:, [10, 50]] = 9  # pitches 31 and 71, with no attack
    held_notes = {"held_notes": {}}
    assert get_onset_keys(layer_class(rules={}), outputs) == []
    assert get_onset_keys(layer_class(rules=held_notes), outputs) == [10, 50]
    assert get_onset_keys(layer_class(rules=held_notes | {"mains_hum": {}}), outputs) == [50]
    assert get_onset_keys(layer_class(rules=held_notes | {"mains_hum": {"max_pitch": 30}}), outputs) == [10, 50]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"rules": {"hum": {}}}, "expected rules .* but got 'hum'"),
        ({"rules": {"held_notes": {"frames": 3}}}, "clear_frames.* but got 'held_notes'"),
        ({"rules": {"held_notes": {"max_wait_frames": 10**9}}}, "the limit is"),
        ({"rules": {"late_onsets": {}}}, "needs a positive wait_frames"),
        ({"rules": {"sung_notes": {}}}, '"sung_notes" needs'),
        ({"rules": {"peak_picking": {}, "weak_onsets": {}}}, "but got 'weak_onsets'"),
        ({"heads": {}, "architecture": ARCHITECTURE | LATE_ONSET}, 'need the head "late_onset"'),
        ({"heads": {"frequency": {}}, "family": "line"}, 'only the family "chords"'),
    ],
)
def test_invalid_switches_are_rejected(fields, message):
    with pytest.raises(ModelError, match=message):
        models.build_model(
            ModelConfig.from_dict({"name": "a", "family": "chords", "architecture": ARCHITECTURE} | fields)
        )
