"""What a `.keras` file and a model directory keep, and what saving one may replace."""

import json
import shutil
from pathlib import Path

import h5py
import keras
import numpy as np
import pytest
from conftest import CLIPS_DIRECTORY, MODEL_NAME
from keras.src.saving.serialization_lib import SafeModeScope

import keras_notes as kn
from keras_notes.core import registry
from keras_notes.errors import ModelError, OutputError
from keras_notes.models.base import Transcriber, use_dtype_policy
from keras_notes.runtime.graph import OnnxGraph

TINY_MODEL_DIRECTORY = Path(__file__).with_name("format_1") / "tiny"


@pytest.fixture
def _skip_export(monkeypatch):
    monkeypatch.setattr(Transcriber, "export", lambda *_: None)


def list_layer_settings(model):
    return sorted(
        (layer.name, layer.trainable, layer.compute_dtype) for layer in model._flatten_layers() if layer.weights
    )


def list_trainable_flags(model):
    return [weight.trainable for weight in model.weights]


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


@pytest.mark.parametrize(
    "layer_class", [kn.layers.HarmonicTrunk, kn.layers.LookAheadTrunk, kn.layers.KeyLSTMP, kn.layers.LeadFollower]
)
def test_sublayers_inherit_trainable_and_dtype_from_the_config(layer_class):
    layer = layer_class.from_config(layer_class(2, trainable=False, dtype="mixed_bfloat16").get_config())
    assert {(part.trainable, part.compute_dtype) for part in layer._flatten_layers()} == {(False, "bfloat16")}


def test_sublayers_that_build_creates_get_their_trainable_flags():
    layer = kn.layers.DilatedBlocks([1, 2], trainable=False)
    layer.build((None, None, 2))
    assert not any(list_trainable_flags(layer))
    layer.output_layers[-1].trainable = True
    layer = type(layer).from_config(layer.get_config())
    layer.build((None, None, 2))
    assert list_trainable_flags(layer) == [False] * 6 + [True] * 2


@pytest.mark.parametrize("has_custom_head", [False, True])
def test_keras_file_keeps_partly_frozen_layers_and_the_dtype_policy(has_custom_head, tmp_path):
    with use_dtype_policy("mixed_float16"):
        model = kn.zoo.load(MODEL_NAME)
    model.backbone.trainable = False
    model.get_layer("trunk").blocks[-1].trainable = True
    if has_custom_head:
        model = keras.Model(model.input, keras.layers.Dense(1)(model.backbone.output))
    model.save(tmp_path / "a.keras")
    loaded_model = kn.zoo.load(tmp_path / "a.keras")
    assert list_layer_settings(loaded_model) == list_layer_settings(model)
    assert list_trainable_flags(loaded_model) == list_trainable_flags(model)
    assert len(loaded_model.get_layer("trunk").blocks[-1].trainable_weights) == 4


def test_keras_file_keeps_the_whole_recipe_and_a_frozen_model(tmp_path):
    model, noises = kn.zoo.load(TINY_MODEL_DIRECTORY), [np.full(9, index, "float32") for index in range(12)]
    model.recipe = kn.Recipe(False, 0.5, seed=7, noises=noises, original=[weight + 1 for weight in model.get_weights()])
    model.trainable = False
    model.save(tmp_path / "a.keras")
    loaded_model = keras.saving.load_model(tmp_path / "a.keras")
    np.testing.assert_equal(vars(loaded_model.recipe), vars(model.recipe))
    assert not any(list_trainable_flags(loaded_model))


def test_frozen_layers_in_a_config_of_0_3_0_stay_frozen(model):
    config = {"config": model.get_config()["config"], "name": "old", "frozen": ["trunk"], "recipe": None}
    assert len(type(model).from_config(config).trainable_weights) == 6


def test_weights_keep_the_paths_of_released_files(model, tmp_path):
    def list_weight_paths(path):
        with h5py.File(path) as file:
            file.visit((names := []).append)
            return {name for name in names if isinstance(file[name], h5py.Dataset) and name.startswith("layers/")}

    model.save_weights(tmp_path / "a.weights.h5")
    expected = list_weight_paths(registry.locate_model(MODEL_NAME) / registry.WEIGHTS_FILE)
    assert list_weight_paths(tmp_path / "a.weights.h5") == expected
    assert len(expected) == len(model.weights)


@pytest.mark.usefixtures("_skip_export")
@pytest.mark.parametrize("existing_name", [MODEL_NAME, "piano"])
def test_replacing_a_model_needs_overwrite_and_keeps_none_of_its_figures(existing_name, tmp_path):
    directory = shutil.copytree(registry.locate_model(existing_name), tmp_path / "mine")
    original_files, model = read_files(directory), kn.zoo.load(MODEL_NAME, pretrained=False)
    with pytest.raises(OutputError, match="overwrite=True"):
        kn.zoo.save(model, directory)
    assert read_files(directory) == original_files
    kn.zoo.save(model, directory, overwrite=True)
    assert (directory / "README.md").read_text().startswith("# mine")
    assert registry.read_metrics(directory)["scores"] == {}
    assert set(read_files(directory)) == {"README.md", "SHA256SUMS", "config.json", "metrics.json", "model.weights.h5"}


@pytest.mark.usefixtures("_skip_export")
def test_card_is_kept_only_for_identical_weights(tmp_path):
    model = kn.zoo.load(TINY_MODEL_DIRECTORY)
    kn.zoo.save(model, tmp_path)
    (tmp_path / "README.md").write_text("note_f1: .9")
    for offset in (0, 1):
        model.weights[0].assign_add(np.full(model.weights[0].shape, offset, "float32"))
        kn.zoo.save(model, tmp_path, overwrite=True)
        assert ((tmp_path / "README.md").read_text() == "note_f1: .9") == (offset == 0)


@pytest.mark.parametrize(("name", "overwrite"), [("config.json", True), ("README.md", True), ("model.onnx", False)])
def test_save_keeps_the_files_of_a_directory_without_weights(model, tmp_path, name, overwrite):
    (tmp_path / name).write_text("mine")
    with pytest.raises(OutputError, match=name):
        kn.zoo.save(model, tmp_path, overwrite=overwrite)
    assert read_files(tmp_path) == {name: b"mine"}


@pytest.mark.full
@pytest.mark.parametrize("policy", ["float32", "mixed_bfloat16"])
def test_custom_head_saves_with_a_float32_graph_and_loads(policy, ode_samples, tmp_path):
    with use_dtype_policy(policy):
        backbone = kn.zoo.load(MODEL_NAME).backbone
        backbone.trainable = False
        features = kn.layers.LSTMP(4, return_sequences=True, dropout=0.1)(backbone.output[:, :, :, 0])
        model = keras.Model(backbone.input, keras.layers.Dense(3)(features))
        model.compile("adam", "mse")
        kn.zoo.save(model, tmp_path)
    loaded_model, audio = kn.zoo.load(tmp_path), ode_samples[:16000]
    np.testing.assert_equal(loaded_model.get_weights(), model.get_weights())
    assert (list_trainable_flags(loaded_model), loaded_model.compiled) == (list_trainable_flags(model), False)
    outputs, _ = OnnxGraph(tmp_path / "model.onnx").run(audio, None)
    assert outputs["output"] == pytest.approx(loaded_model(audio[None]).numpy()[0], abs=1e-3)
    assert not np.array_equal(kn.zoo.load(tmp_path, pretrained=False).get_weights()[0], model.get_weights()[0])


@pytest.mark.full
def test_custom_head_that_pools_over_time_saves_without_a_graph(model, ode_samples, tmp_path):
    classifier = keras.Sequential([model.backbone, keras.layers.GlobalAveragePooling2D(), keras.layers.Dense(3)])
    expected = classifier(audio := ode_samples[None, :8000]).numpy()
    with pytest.warns(UserWarning, match="without model.onnx"):
        kn.zoo.save(classifier, tmp_path / "own")
    assert kn.zoo.load(tmp_path / "own")(audio).numpy() == pytest.approx(expected)
    with pytest.raises(ModelError, match="not a transcriber"):
        kn.finetune(CLIPS_DIRECTORY, tmp_path / "own", out=tmp_path / "tuned")


class UnregisteredLayer(keras.layers.Identity):
    pass


@pytest.mark.parametrize(
    ("create_layer", "cause"),
    [(lambda: keras.layers.Lambda(lambda x: -x), "[Ll]ambda"), (UnregisteredLayer, "Unregistered")],
)
def test_model_that_needs_code_is_neither_saved_nor_loaded(create_layer, cause, tmp_path):
    model = keras.Sequential([keras.Input((1,)), create_layer()])
    with pytest.raises(ModelError, match=f"{cause}.*holds no code"):
        kn.zoo.save(model, tmp_path / "own")
    assert not list(tmp_path.iterdir())
    (tmp_path / "config.json").write_text(json.dumps({"format_version": 1, **json.loads(model.to_json())}))
    with SafeModeScope(False), pytest.raises(ModelError, match=f"{cause}.*holds no code"):
        kn.zoo.load(tmp_path, pretrained=False)
