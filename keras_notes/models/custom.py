"""A user's own Keras model in a model directory, whose `config.json` is then the model's Keras config."""

import json
from pathlib import Path
from typing import Any

import keras
from keras.src.saving.serialization_lib import ObjectSharingScope, SafeModeScope

from keras_notes.core.config import FORMAT_VERSION, MAX_CONFIG_BYTES
from keras_notes.core.errors import ModelError


def serialize_model(model: keras.Model) -> dict[str, Any]:
    """Return the Keras config of `model` as JSON data, uncompiled and without mixed precision."""
    if not model.built:
        raise ModelError(f"{model.name} is not built, so it has no weights; call it on a batch first")
    try:
        with ObjectSharingScope():
            config_json = json.dumps({"format_version": FORMAT_VERSION, **keras.saving.serialize_keras_object(model)})
    except (NotImplementedError, TypeError) as error:
        raise ModelError(f"{model.name} has no JSON config: {_format_root_cause(error)}") from error
    if len(config_json) > MAX_CONFIG_BYTES:
        raise ModelError(
            f"the config of {model.name} has {len(config_json):,} bytes, and the limit is {MAX_CONFIG_BYTES:,}"
        )
    return json.loads(config_json, object_hook=_remove_training_settings)


def deserialize_model(config: dict[str, Any], source: str | Path) -> keras.Model:
    """Build an untrained model from Keras's own and registered classes. `source` names the config in errors."""
    try:
        # The scope, unlike the argument `safe_mode`, overrides `keras.config.enable_unsafe_deserialization`.
        with ObjectSharingScope(), SafeModeScope(True):
            model = keras.saving.deserialize_keras_object(json.loads(json.dumps(config)))  # Keras modifies its input
    except (TypeError, ValueError, LookupError, AttributeError, RuntimeError) as error:
        raise ModelError(
            f"{source} can't be rebuilt from its config: {_format_root_cause(error)}. A model directory holds no code, "
            "so each layer must be Keras's own, or imported and registered with register_keras_serializable"
        ) from error
    if not isinstance(model, keras.Model):
        raise ModelError(f"{source} is not a model config: expected a keras.Model, but got {type(model).__name__}")
    return model


def _remove_training_settings(entry: dict[str, Any]) -> dict[str, Any]:
    entry.pop("compile_config", None)
    if entry.get("class_name") == "DTypePolicy" and entry["config"]["name"].startswith("mixed_"):
        entry["config"]["name"] = "float32"
    return entry


def _format_root_cause(error: BaseException) -> str:
    """Return the first sentence of the innermost error, as the outer ones quote the whole config."""
    while error.__context__:
        error = error.__context__
    return " ".join(str(error).split()).partition(". ")[0]
