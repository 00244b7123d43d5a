"""Resolution of model names to directories."""

import difflib
import json
import os
import re
from functools import cache
from pathlib import Path
from typing import Any

from keras_notes.core import checksums, hub
from keras_notes.core.errors import ModelError, create_install_error
from keras_notes.core.files import StrPath


class ZooName(str):
    """A built-in model name, which resolves to the zoo even if a local directory has the same name."""


DEFAULT_MODEL = ZooName("polyphonic")
FEATURED_MODELS = (DEFAULT_MODEL, "piano", "piano_large", "melody", "lstmp_80_20")
CONFIG_FILE, METRICS_FILE, CARD_FILE = "config.json", "metrics.json", "README.md"
WEIGHTS_FILE, GRAPH_FILE = "model.weights.h5", "model.onnx"
FRAME_GRAPH_FILE = "frame.onnx"  # optional: the portable single-frame graph, which is faster for live input
PROVENANCE_FILE = "provenance.json"
NOTATION_MODEL = ZooName("notation")  # stored in the zoo directory, but not a transcriber
RHYTHM_MODEL = ZooName("rhythm")  # likewise; it outputs beats and drums
ZOO_PREFIX = "zoo://"
HUB_FILES = CONFIG_FILE, WEIGHTS_FILE, GRAPH_FILE, FRAME_GRAPH_FILE, METRICS_FILE, CARD_FILE, checksums.FILE_NAME

_PACKAGE_DIRECTORY = Path(__file__).parents[1]
_WHEEL_ZOO_DIRECTORY = _PACKAGE_DIRECTORY / "_zoo"
ZOO_DIRECTORY = _WHEEL_ZOO_DIRECTORY if _WHEEL_ZOO_DIRECTORY.is_dir() else _PACKAGE_DIRECTORY.parent / "zoo"
TRACKING_DIRECTORY = ZOO_DIRECTORY / "_tracking"  # post-processing graphs for melody graphs of format 1


def names() -> list[str]:
    """Return the names of the pretrained transcribers. It takes no arguments.

    Example:
        >>> "lstmp_80_20" in kn.zoo.names()
        True
    """
    return sorted(_list_packaged_models() - {NOTATION_MODEL, RHYTHM_MODEL})


@cache
def _list_packaged_models() -> frozenset[str]:
    return frozenset(config.parent.name for config in ZOO_DIRECTORY.glob(f"*/{CONFIG_FILE}"))


def list_models_featured_first(*, only_featured: bool = False) -> list[str]:
    """Return `FEATURED_MODELS` and the rhythm model, then the other transcribers in natural sort order."""
    featured_names = [
        name for name in (*FEATURED_MODELS, RHYTHM_MODEL) if (ZOO_DIRECTORY / name / METRICS_FILE).is_file()
    ]
    other_names = sorted(
        set(names()) - set(featured_names), key=lambda name: re.sub(r"\d+", lambda n: n[0].zfill(9), name)
    )
    return [ZooName(name) for name in (featured_names if only_featured else featured_names + other_names)]


def locate_model(model: StrPath) -> Path:
    """Resolve `model` (a zoo name, "zoo://name", "hf://user/name" or a path) to a local directory or file."""
    if isinstance(model, str) and model.removeprefix(ZOO_PREFIX) in _list_packaged_models():
        directory = ZOO_DIRECTORY / model.removeprefix(ZOO_PREFIX)
        is_explicit = isinstance(model, ZooName) or model.startswith(ZOO_PREFIX)
        if not is_explicit and _is_model_directory(model) and not directory.samefile(model):
            raise ModelError(
                f"{model!r} is both a zoo name and a model directory here; "
                f"write ./{model} for the directory, or {ZOO_PREFIX}{model} for the zoo's model"
            )
        return directory
    if isinstance(model, str) and model.startswith(hub.URL_PREFIX):
        return hub.download_files(model, HUB_FILES)
    if str(model) and Path(model).exists():
        if not (Path(model).is_file() or Path(model).is_dir()):  # reading a named pipe would block forever
            raise ModelError(f"{model} is neither a regular file nor a directory")
        return Path(model)
    suggestions = ", ".join(difflib.get_close_matches(str(model).lower().removeprefix(ZOO_PREFIX), names(), cutoff=0))
    raise ModelError(f"no zoo model, directory or file is named {str(model)!r}; nearest names: {suggestions}")


def _is_model_directory(path: str) -> bool:
    return any(os.path.isfile(Path(path, name)) for name in (WEIGHTS_FILE, GRAPH_FILE))


def find_file(directory: Path, name: str) -> Path:
    """Return the path of the file `name` in `directory`. Raise `ModelError` if it is missing."""
    if not (path := directory / name).is_file():
        if directory.parent == _WHEEL_ZOO_DIRECTORY and name == WEIGHTS_FILE:  # keras-notes-runtime omits these files
            raise create_install_error("keras")
        if directory.parent == _WHEEL_ZOO_DIRECTORY and name == GRAPH_FILE:
            raise ModelError(
                f"keras-notes-runtime omits the graph of {directory.name}; "
                f"pass the path of zoo/{directory.name} in the source directory as the model"
            )
        hint = f"; write it with: keras-notes export {directory} --out {path}" if name == GRAPH_FILE else ""
        hint = hint if (directory / WEIGHTS_FILE).is_file() else ", so it is not a model directory"
        raise ModelError(f"{directory} has no {name}{hint}")
    return path


def read_metrics(directory: Path) -> dict[str, Any]:
    return json.loads(find_file(directory, METRICS_FILE).read_bytes())
