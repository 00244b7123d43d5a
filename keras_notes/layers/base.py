"""The types, base classes and registration that the layers share."""

import inspect
import posixpath
from collections.abc import Mapping
from typing import Any, Self

import keras

Tensor = Any
Shape = tuple[Any, ...]
Outputs = dict[str, Tensor]

register = keras.saving.register_keras_serializable("keras_notes")


def get_constructor_arguments(layer: keras.Layer) -> dict[str, Any]:
    """Return the constructor arguments of `layer`, read from its attributes of the same names."""
    parameters = inspect.signature(type(layer)).parameters.values()
    return {param.name: getattr(layer, param.name) for param in parameters if param.kind is not param.VAR_KEYWORD}


def get_trainable_overrides(layer: keras.Layer, inherited_flag: bool, path: str = "") -> dict[str, bool]:
    """Return each `trainable` flag in `layer` that differs from its parent's, by the layer's path below `layer`."""
    overrides = {} if layer.trainable == inherited_flag else {path: layer.trainable}
    for sublayer in layer._flatten_layers(include_self=False, recursive=False):
        overrides |= get_trainable_overrides(sublayer, layer.trainable, posixpath.join(path, sublayer.name))
    return overrides


def apply_trainable_overrides(layer: keras.Layer, overrides: Mapping[str, bool], path: str = "") -> None:
    """Set the `trainable` flags in `layer` from `overrides`, parents first, as the setter is recursive."""
    if path in overrides:
        layer.trainable = overrides[path]
    for sublayer in layer._flatten_layers(include_self=False, recursive=False):
        apply_trainable_overrides(sublayer, overrides, posixpath.join(path, sublayer.name))


class Layer(keras.layers.Layer):
    """A layer whose config is its constructor's arguments, and whose sublayers inherit `trainable` and `dtype`."""

    _sublayer_count = 0  # the number of sublayers already configured
    _trainable_overrides: Mapping[str, bool] = {}  # from the config, for the sublayers that `build` creates

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        # Keras assigns `built` after `build`, so this also reaches the sublayers that `build` appends to a list.
        if new_sublayers := getattr(self, "_layers", [])[self._sublayer_count :]:
            self._sublayer_count += len(new_sublayers)
            for sublayer in new_sublayers:
                self._configure_sublayer(sublayer)

    def _configure_sublayer(self, sublayer: keras.Layer) -> None:
        if not self.trainable:
            sublayer.trainable = False
        apply_trainable_overrides(sublayer, self._trainable_overrides, sublayer.name)
        for layer in sublayer._flatten_layers():
            if not isinstance(layer, Float32Layer):
                layer.dtype_policy = self.dtype_policy

    def get_config(self) -> dict[str, Any]:
        config = {**super().get_config(), **get_constructor_arguments(self)}
        if overrides := get_trainable_overrides(self, self.trainable):
            config["trainable_overrides"] = overrides
        return config

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        arguments = dict(config)
        overrides = arguments.pop("trainable_overrides", {})
        layer = super().from_config(arguments)
        layer._trainable_overrides = overrides
        apply_trainable_overrides(layer, overrides)
        return layer


class Float32Layer(Layer):
    """A layer that stays in float32 under mixed precision, as a spectrum's dynamic range exceeds 16 bits."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**{**kwargs, "dtype": "float32"})
