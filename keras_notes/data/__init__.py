"""Training data as `tf.data` pipelines. TensorFlow is imported lazily, as the other submodules don't need it."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from keras_notes.core.errors import translate_import_errors

if TYPE_CHECKING:
    from keras_notes.data.datasets import from_arrays, from_folder, from_mirdata, synthetic

__all__ = ["from_arrays", "from_folder", "from_mirdata", "synthetic"]


@translate_import_errors()
def __getattr__(name: str) -> Any:
    if name in __all__:
        return getattr(import_module(f"{__name__}.datasets"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
