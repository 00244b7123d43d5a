"""Selects the exporter for a file name. Each exporter is imported on first use, as its converter loads slowly."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from keras_notes.core.files import StrPath

if TYPE_CHECKING:
    import keras


def get_graph_format(path: StrPath) -> str | None:
    """Return Keras's name of the streaming graph format that the suffix of `path` implies, if any."""
    return {".onnx": "onnx", ".tflite": "litert"}.get(Path(path).suffix.lower())


def export_graph(
    model: keras.Model, path: StrPath, format: str | None = None, *, portable: bool = False, **options: Any
) -> float:
    """Call `export_litert` or `export_onnx` with `options`, according to `format` or else the suffix of `path`."""
    if (format or get_graph_format(path)) == "litert":
        from keras_notes.export.tflite import export_litert

        return export_litert(model, path, **options)
    from keras_notes.export.onnx_graph import export_onnx

    return export_onnx(model, path, portable=portable, **options)
