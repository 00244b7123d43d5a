"""The model families. Importing this registers them, and their layers, with Keras."""

import keras

from keras_notes.core.config import ModelConfig
from keras_notes.core.errors import ModelError
from keras_notes.models import chords, classifier, eight_notes, line, melody, notation, rhythm  # noqa: F401
from keras_notes.models.base import Transcriber, use_dtype_policy


def build_model(config: ModelConfig, precision: str | None = None) -> Transcriber:
    """Build an untrained, uncompiled model. `precision` names a dtype policy that overrides Keras's global one."""
    model_class = keras.saving.get_registered_object(f"keras_notes>{config.family_spec.class_name}")
    try:
        with use_dtype_policy(precision):
            return model_class(config)
    except (TypeError, KeyError) as error:
        raise ModelError(f"invalid architecture in {config.name} for family={config.family!r}: {error}") from error
