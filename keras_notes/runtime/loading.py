"""Loading and caching of a model's graph."""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from keras_notes.core import checksums, registry
from keras_notes.core.errors import ModelError, OptionError, translate_import_errors
from keras_notes.core.families import NOTE_OUTPUTS
from keras_notes.core.files import StrPath
from keras_notes.runtime.graph import Frames, Graph, OnnxGraph, Session

MAX_THREADS = 256


def load_graph(
    model: StrPath | Graph,
    providers: Sequence[str] | None = None,
    threads: int | None = None,
    outputs: Sequence[str] = NOTE_OUTPUTS,
) -> Graph:
    """Load `model`: a zoo name, a model directory, or an ONNX or LiteRT file. Cache it until the file changes.

    Raise `ModelError` if it lacks one of `outputs`.
    """
    if threads is not None and not 1 <= threads <= MAX_THREADS:
        raise OptionError(f"expected 1 to {MAX_THREADS} threads, but got {threads}")
    providers = (providers,) if isinstance(providers, str) else tuple(providers or ())
    if hasattr(model, "run"):
        return model  # type: ignore[return-value]
    if hasattr(model, "streaming_graph"):
        return _check_outputs(model.streaming_graph, outputs, "the model")
    path = registry.locate_model(model)
    if path == registry.ZOO_DIRECTORY / registry.NOTATION_MODEL:
        raise ModelError("the notation model reads notes, not audio; `keras-notes models` lists the transcribers")
    is_directory = path.is_dir()
    if is_directory:
        path = registry.find_file(path, registry.GRAPH_FILE)
    elif path.suffix == ".keras":
        raise ModelError(f"{path} must be exported first: keras-notes export {path} --out {path.with_suffix('.onnx')}")
    file_stat = path.stat()
    file_signature = file_stat.st_ino, file_stat.st_mtime_ns, file_stat.st_size
    graph = _load_cached_graph(path.absolute(), file_signature, is_directory, providers, threads or 1)
    return _check_outputs(graph, outputs, path)


def _check_outputs(graph: Graph, outputs: Sequence[str], source: StrPath) -> Graph:
    if not (missing_outputs := [name for name in outputs if name not in graph.spec.outputs]):
        return graph
    if outputs == NOTE_OUTPUTS and "beat" in graph.spec.outputs:
        raise ModelError(f"{source} detects beats and drums, not notes; `keras-notes models` lists the transcribers")
    kind = "transcriber" if outputs == NOTE_OUTPUTS else "rhythm"
    raise ModelError(f"{source} is not a {kind} graph: it has no output named {', '.join(missing_outputs)}")


@lru_cache(maxsize=8)
@translate_import_errors()
def _load_cached_graph(
    path: Path, version: tuple[int, ...], is_directory: bool, providers: tuple[str, ...], threads: int
) -> Graph:
    checksums.verify_checksum(path)
    graph: Graph
    if path.suffix.lower() == ".tflite":
        from keras_notes.runtime.litert_graph import LiteGraph

        if providers:
            raise OptionError(f"providers={providers} applies only to ONNX files, but {path} is a LiteRT file")
        graph = LiteGraph(path, threads)
    else:
        frame_graph_path = path.with_name(registry.FRAME_GRAPH_FILE)
        has_frame_graph = (
            is_directory and frame_graph_path.is_file() and checksums.have_checksums(path, frame_graph_path)
        )
        load_frame_graph = partial(_load_cached_graph.__wrapped__, frame_graph_path, version, False, providers, threads)
        graph = OnnxGraph(path, providers, threads, load_frame_graph if has_frame_graph else None)
    if graph.spec.has_contour and not graph.spec.has_notes:
        graph = _LegacyMelodyGraph(graph, path)
    return graph


class _LegacyMelodyGraph:
    """A melody graph of format 1, followed by the tracking graph that later formats include."""

    is_thread_safe = True

    def __init__(self, graph: Graph, path: Path) -> None:
        tracking_path = registry.TRACKING_DIRECTORY / f"bins_{graph.spec.bins_per_key}.onnx"
        if not tracking_path.is_file():
            raise ModelError(f"{path} is not a transcriber graph: it has no output named sounding")
        self._graph, self._tracking_session = graph, Session(tracking_path)
        latency = graph.spec.latency + float(self._tracking_session.metadata["latency"])
        self.spec = replace(graph.spec, latency=latency, outputs=tuple(self._tracking_session.outputs))

    def run(self, samples: np.ndarray, state: Any, sensitivity: float) -> tuple[Frames, Any]:
        graph_state, tracking_state = state or (None, None)
        melody_frames, graph_state = self._graph.run(samples, graph_state, sensitivity)
        inputs = {f"lead_{name}": frames[None] for name, frames in melody_frames.items()}
        results, tracking_state = self._tracking_session.run(inputs, tracking_state)
        return {name: batch[0] for name, batch in results.items()}, (graph_state, tracking_state)
