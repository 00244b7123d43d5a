"""Runs a half-precision model in float32, as streaming and export do."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import keras
from keras.src.backend.common.autocast_scope import AutocastScope


@contextmanager
def use_float32(model: keras.Model) -> Iterator[None]:
    """Make the layers of `model` compute in float32, and cast their variables on read, inside the context."""
    layers = [layer for layer in model._flatten_layers() if layer.compute_dtype in ("bfloat16", "float16", "float64")]
    with ExitStack() as stack:
        for layer in layers:
            stack.callback(setattr, layer, "dtype_policy", layer.dtype_policy)
            layer.dtype_policy = "float32"
        if layers:
            stack.enter_context(AutocastScope("float32"))
        yield
