"""The import order, the declared dependencies, and the private Keras hooks that the package relies on."""

import ast
import re
import sys
import tomllib

import keras
import numpy as np
import pytest
from conftest import CLIPS_DIRECTORY, ROOT, run_python

import keras_notes as kn

PACKAGE_DIRECTORY = ROOT / "keras_notes"
ARCHITECTURE_PAGE = (ROOT / "docs/architecture.md").read_text(encoding="utf-8")
CONVENIENCE_MODULES = {"core/notes.py", "core/contour.py"}  # their methods import later subpackages on first use


def iterate_imports(directory):
    """Yield `(relative_path, dotted_name, is_module_level)` for each import in the files under `directory`."""
    for path in directory.rglob("*.py"):
        tree = ast.parse(path.read_text(encoding="utf-8"))
        for node in ast.walk(tree):
            if isinstance(node, ast.Import | ast.ImportFrom):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                for alias in node.names:
                    yield path.relative_to(directory).as_posix(), prefix + alias.name, node in tree.body


def list_third_party_imports(directory):
    names = {name.split(".")[0].lower() for _, name, _ in iterate_imports(directory)}
    return names - sys.stdlib_module_names - {"keras_notes", *(path.stem for path in directory.glob("*.py"))}


def parse_requirements(requirements):
    return {re.match(r"[\w-]+", requirement)[0].replace("-", "_").lower() for requirement in requirements}


def test_imports_follow_the_order_of_the_layout_table():
    table = ARCHITECTURE_PAGE.partition("| path | responsibility |")[2].partition("\n\n")[0]
    rows = [re.findall(r"`(\w+)", line.split("|")[1]) for line in table.splitlines() if line.startswith("| `")]
    ranks = {name: rank for rank, names in enumerate(rows) for name in names}
    assert set(ranks) == {path.stem for path in PACKAGE_DIRECTORY.glob("[!_]*") if path.name != "py.typed"}
    for path, name, is_eager in iterate_imports(PACKAGE_DIRECTORY):
        if name.startswith("keras_notes.") and not path.startswith("__") and name != "keras_notes.__version__":
            is_in_order = ranks[name.split(".")[1]] <= ranks[re.match(r"\w+", path)[0]]
            assert is_in_order or (path in CONVENIENCE_MODULES and not is_eager), f"{path} imports {name}"


def test_declared_dependencies_equal_the_imported_ones():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    extras = project["optional-dependencies"]
    declared_packages = parse_requirements(project["dependencies"] + extras["midi"] + extras["data"])
    # Keras's TensorBoard callback imports tensorboard.
    assert declared_packages == list_third_party_imports(PACKAGE_DIRECTORY) | {"tensorboard"}
    test_imports = {"pillow" if name == "pil" else name for name in list_third_party_imports(ROOT / "tests")}
    assert test_imports <= declared_packages | parse_requirements(extras["test"])


def test_adding_an_output_names_at_most_seven_existing_files():
    section = ARCHITECTURE_PAGE.partition("## Adding an output")[2].partition("\n## ")[0]
    paths = set(re.findall(r"`([\w/]+\.py)`", section))
    assert 0 < len(paths) <= 7
    assert [path for path in paths if not (PACKAGE_DIRECTORY / path).is_file()] == []


def test_parsing_label_files_imports_no_runtime():
    code = """
import sys
from keras_notes.formats.labels import read_labelled_directory
print(len(read_labelled_directory(sys.argv[1])), sorted({"keras_notes.runtime", "onnxruntime"} & set(sys.modules)))
"""
    assert run_python(code, CLIPS_DIRECTORY) == "3 []\n"


def test_errors_import_from_their_documented_path():
    from keras_notes.core import errors
    from keras_notes.errors import LabelError

    assert LabelError is kn.errors.LabelError is errors.LabelError


def test_keras_hook_maybe_symbolic_build_is_called_by_fit_and_can_read_the_strategy():
    """`Transcriber` overrides `_maybe_symbolic_build` and reads `_distribute_strategy` to support `tf.distribute`."""
    strategies = []

    class RecordingModel(keras.Sequential):
        def _maybe_symbolic_build(self, *arguments, **options):
            strategies.append(self._distribute_strategy)

    model = RecordingModel([keras.Input((1,)), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    model.fit(np.ones((1, 1)), np.ones(1), verbose=0)
    assert strategies == [None]


def test_keras_hook_flatten_layers_yields_nested_layers():
    """Export finds recurrent layers with `_flatten_layers`, and `train` finds frozen layers."""
    layer = kn.layers.KeyLSTMP(2)
    assert layer.lstmp in keras.Sequential([layer])._flatten_layers()


@pytest.mark.parametrize("metric", [kn.metrics.OnsetF1, kn.metrics.OverallAccuracy, kn.metrics.RecognitionRate])
def test_keras_hook_metric_direction_makes_callbacks_maximise(metric):
    """The metrics set `_direction`, which Keras reads for `mode="auto"`."""
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
    model.compile(metrics=[metric(name="monitored")])
    model._compile_metrics.build(np.ones((1, 1)), np.ones((1, 1)))
    callback = keras.callbacks.EarlyStopping("monitored")
    callback.set_model(model)
    callback.on_train_begin()
    for epoch, value in enumerate([0.2, 0.9, 0.5]):
        callback.on_epoch_end(epoch, {"monitored": value})
    assert callback.best == 0.9


def test_keras_hook_initial_epoch_does_not_outlive_a_restored_checkpoint(tmp_path):
    """`Checkpoint` resets the model's `_initial_epoch`, which `BackupAndRestore` sets."""
    from keras_notes.training.checkpoints import Checkpoint

    model, data = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)]), (np.ones((1, 1)), np.ones(1))
    model.compile("sgd", "mse")
    model.fit(*data, epochs=2, callbacks=[Checkpoint(tmp_path / "checkpoint")], verbose=0)
    assert model.fit(*data, epochs=1, callbacks=[Checkpoint(tmp_path / "checkpoint")], verbose=0).epoch == [0]
    assert model.fit(*data, epochs=1, verbose=0).epoch == [0]


def test_keras_hook_async_safe_keeps_callbacks_asynchronous(tmp_path, monkeypatch):
    """`TerminateOnNaN` is marked `async_safe`, or each step would wait for its loss."""
    from keras_notes.training.checkpoints import create_common_callbacks

    monkeypatch.setattr("keras.src.backend.IS_THREAD_SAFE", True)  # as on JAX
    callbacks = keras.callbacks.CallbackList(create_common_callbacks(tmp_path)[:1])
    assert callbacks._async_train


def test_keras_hook_obj_type_and_dir_determine_the_paths_of_weights(tmp_path):
    """`Transcriber` overrides `_obj_type` and `__dir__`, as a functional model would store its `layers` first."""
    import h5py

    class RenamingModel(keras.Sequential):
        def _obj_type(self):
            return "Layer"

        def __dir__(self):
            return ["a/b"]

        def __getattr__(self, name):
            return self.layers[0] if name == "a/b" else object.__getattribute__(self, name)

    RenamingModel([keras.Input((1,)), keras.layers.Dense(1)]).save_weights(tmp_path / "a.weights.h5")
    with h5py.File(tmp_path / "a.weights.h5") as file:
        assert (set(file), set(file["a/b/vars"])) == ({"a", "vars"}, {"0", "1"})


def test_keras_hook_array_adapters_batch_shuffle_and_split():
    """The recipe imports `ArrayDataAdapter` and `train_validation_split` from `keras.src`."""
    from keras_notes.training.batch_sources import batch_arrays

    arguments = dict.fromkeys(["sample_weight", "validation_data", "validation_batch_size"])
    arguments |= {"x": np.arange(10), "y": {"notes": np.arange(10)}, "batch_size": 3, "validation_split": 0.2}
    batches, remaining_arguments = batch_arrays(arguments | {"shuffle": True})
    first_epoch = [audio.tolist() for audio, labels in batches if np.array_equal(audio, labels["notes"])]
    assert (len(batches), list(map(len, first_epoch)), sorted(sum(first_epoch, []))) == (3, [3, 3, 2], list(range(8)))
    assert remaining_arguments["validation_data"][0].tolist() == [8, 9]
    batches.on_epoch_end()
    assert [audio.tolist() for audio, _ in batches] != first_epoch
