"""An exported `.tflite` graph, run by LiteRT."""

from pathlib import Path
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter

from keras_notes.core.constants import DEFAULT_SENSITIVITY
from keras_notes.core.errors import ModelError
from keras_notes.runtime.graph import Frames, GraphSpec, run_per_frame


class LiteGraph:
    is_thread_safe = False

    def __init__(self, path: Path, threads: int = 1) -> None:
        content = path.read_bytes()
        try:
            self._runner = Interpreter(model_content=content, num_threads=threads).get_signature_runner()
        except (ValueError, RuntimeError) as error:
            raise ModelError(f"{path} is not a readable LiteRT file: {' '.join(str(error).split())}") from error
        model = schema.Model.GetRootAs(content)
        entries = map(model.Metadata, range(model.MetadataLength()))
        buffers = {entry.Name().decode(): model.Buffers(entry.Buffer()) for entry in entries}
        metadata = {key: bytes(buffer.DataAsNumpy()).decode("latin-1") for key, buffer in buffers.items()}
        shapes = {name: details["shape"] for name, details in self._runner.get_input_details().items()}
        self._initial_state = {name: np.zeros(shapes[name], np.float32) for name in shapes if name.startswith("state_")}
        outputs = [name for name in self._runner.get_output_details() if not name.startswith("new_state_")]
        self.spec = GraphSpec.from_metadata(metadata, outputs, path)

    def run(self, samples: np.ndarray, state: Any, sensitivity: float = DEFAULT_SENSITIVITY) -> tuple[Frames, Any]:
        return run_per_frame(self._run_frame, self.spec.hop, samples, state or self._initial_state, sensitivity)

    def _run_frame(self, samples: np.ndarray, state: Any, sensitivity: float) -> tuple[Frames, Any]:
        results = self._runner(audio=samples[None], sensitivity=np.array(sensitivity, np.float32), **state)
        return {name: results[name][0] for name in self.spec.outputs}, {name: results[f"new_{name}"] for name in state}
