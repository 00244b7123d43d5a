"""Load and save Keras models."""

import filecmp
import json
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Any

from keras_notes.core import checksums, registry
from keras_notes.core.catalog import describe
from keras_notes.core.config import ModelConfig, read_config_fields
from keras_notes.core.errors import ModelError, OutputError, translate_import_errors
from keras_notes.core.files import StrPath, write_atomically, write_json
from keras_notes.core.registry import CARD_FILE, CONFIG_FILE, GRAPH_FILE, METRICS_FILE, WEIGHTS_FILE, names

if TYPE_CHECKING:
    import keras

__all__ = ["describe", "load", "names", "save"]

DERIVED_FILES = GRAPH_FILE, registry.FRAME_GRAPH_FILE, registry.PROVENANCE_FILE  # valid for one set of weights


@translate_import_errors()
def load(model: StrPath, *, pretrained: bool = True) -> keras.Model:
    """Load a Keras model. A model of a zoo family is compiled; a custom model from a directory is not.

    Args:
        model: A zoo name, "zoo://name", a model directory, a `.keras` file or "hf://user/name".
        pretrained: If False, build the same architecture with random weights.

    Example:
        >>> model = kn.zoo.load("piano")
        >>> model.abilities.polyphonic, model.backbone.output.shape
        (True, (None, None, 88, 16))
    """
    path = registry.locate_model(model)
    if not path.is_dir() and path.suffix != ".keras":
        raise ModelError(f"{path} is not a model directory or .keras file, so it can't be loaded as a Keras model")
    config = _read_config(registry.find_file(path, CONFIG_FILE)) if path.is_dir() else None
    if config and pretrained:
        checksums.verify_checksum(registry.find_file(path, WEIGHTS_FILE))

    import keras  # a slow import, so it follows the validation of `model`

    from keras_notes import models
    from keras_notes.models import custom
    from keras_notes.training.recipe import Recipe

    try:
        if config is None:
            keras_model = keras.saving.load_model(path)
            if not pretrained:
                keras_model = _build_untrained_copy(keras_model)
        else:
            is_custom = isinstance(config, dict)
            keras_model = custom.deserialize_model(config, path) if is_custom else models.build_model(config)
            if pretrained:
                keras_model.load_weights(registry.find_file(path, WEIGHTS_FILE))
            if pretrained and not is_custom:
                keras_model.recipe = Recipe()
    except ModelError:
        raise
    except (OSError, ValueError) as error:
        raise ModelError(f"{path} is damaged: {str(error).splitlines()[0]}") from error
    if not keras_model.compiled and not _is_custom(keras_model):
        keras_model.compile()
    return keras_model


def _read_config(path: Path) -> Any:
    """Return the Keras config of a custom model as a dict, and otherwise a `ModelConfig`."""
    fields = read_config_fields(path)
    return fields if {"class_name", "format_version"} <= fields.keys() else ModelConfig.from_file_fields(fields, path)


def _build_untrained_copy(model: keras.Model, precision: str | None = None) -> keras.Model:
    """Build the architecture of `model`, uncompiled. A custom model is always built without mixed precision."""
    from keras_notes import models
    from keras_notes.models import custom

    if _is_custom(model):
        return custom.deserialize_model(custom.serialize_model(model), model.name)
    return models.build_model(model.config, precision)


def _is_custom(model: keras.Model) -> bool:
    return not isinstance(getattr(model, "config", None), ModelConfig)


def check_output_directory(directory: Path, overwrite: bool = False) -> None:
    """Raise `OutputError` if saving to `directory` would replace a model without `overwrite`, or any other files."""
    if directory.is_file():
        raise OutputError(f"{directory} is a file; a model is saved as a directory")
    existing_files = [name for name in (CONFIG_FILE, METRICS_FILE, CARD_FILE) if (directory / name).exists()]
    if existing_files and not (directory / WEIGHTS_FILE).exists():
        raise OutputError(f"{directory} contains no model, and saving one would overwrite its {existing_files[0]}")
    model_files = [name for name in (WEIGHTS_FILE, *DERIVED_FILES) if (directory / name).exists()]
    if model_files and not overwrite:
        raise OutputError(
            f"{directory} already contains a model's {model_files[0]}; to replace it, pass overwrite=True"
        )


def save(
    model: keras.Model, folder: StrPath, scores: dict[str, dict[str, float]] | None = None, *, overwrite: bool = False
) -> None:
    """Write a model directory, whose path is then accepted wherever a zoo name is.

    Args:
        model: A model from `load`, or a custom Keras model, such as a head on `model.backbone`. If a custom model can't
            be exported as a streaming graph, it is saved without one, with a warning.
        folder: The output directory.
        scores: The metrics for `metrics.json`, by test set and metric name.
        overwrite: Whether to replace an existing model, with its graphs, metrics and card.

    Example:
        >>> kn.zoo.save(kn.zoo.load("lstmp_80_20"), "my_model")
        >>> len(kn.transcribe("examples/clips/ode_to_joy.flac", "my_model"))
        15
    """
    import keras

    from keras_notes.models import custom

    folder, is_custom = Path(folder), _is_custom(model)
    check_output_directory(folder, overwrite)
    model_copy = _build_untrained_copy(model, "float32")  # no optimiser, whose state would be saved too
    with write_atomically(folder) as temporary_path:
        temporary_path.mkdir()
        if is_custom:  # a rebuilt model may list its weights in another order, so they are copied by path
            (temporary_path / CONFIG_FILE).write_text(json.dumps(custom.serialize_model(model)), encoding="utf-8")
            model.save_weights(temporary_path / WEIGHTS_FILE)
            model_copy.load_weights(temporary_path / WEIGHTS_FILE)
        else:
            model.config.save(temporary_path / CONFIG_FILE)
            model_copy.set_weights(model.get_weights())
        model_copy.save_weights(temporary_path / WEIGHTS_FILE)
        write_json(temporary_path / METRICS_FILE, {"weights": model_copy.count_params(), "scores": scores or {}})
        identical_files, *_ = filecmp.cmpfiles(folder, temporary_path, (CONFIG_FILE, WEIGHTS_FILE), shallow=False)
        if len(identical_files) < 2 or not (folder / CARD_FILE).exists():  # a card describes one model
            (temporary_path / CARD_FILE).write_text(_format_model_card(model, folder), encoding="utf-8")
        checksums.record_checksum(temporary_path / WEIGHTS_FILE)
        for name in DERIVED_FILES:
            (folder / name).unlink(missing_ok=True)
    if keras.backend.backend() == "tensorflow":
        _export_graph(model_copy, folder)


def _export_graph(model: keras.Model, directory: Path) -> None:
    from keras_notes.export.onnx_graph import export_onnx

    try:
        if _is_custom(model):
            export_onnx(model, directory / GRAPH_FILE)
        else:
            model.export(directory / GRAPH_FILE)
    except Exception as error:
        if not _is_custom(model):
            raise ModelError(f"the weights are saved in {directory}, but their export failed: {error}") from error
        warnings.warn(f"{model.name} is saved in {directory} without {GRAPH_FILE}: {error}", stacklevel=3)


def _format_model_card(model: keras.Model, directory: Path) -> str:
    title = f"# {directory.resolve().name}\n\n"
    if _is_custom(model):
        return (
            f"{title}A custom Keras model, which `keras_notes.zoo.load` loads. If it has layers of a pretrained model, "
            "the terms on that model's card apply.\n"
        )
    return (
        f"{title}{model.config.purpose}\n\n"
        f"Saved with the architecture of `{model.config.name}`. If it was fine-tuned from that model, the terms on "
        "that model's card apply.\n"
        "To evaluate it, run `keras-notes evaluate RECORDINGS --model THIS_DIRECTORY`.\n"
    )
