"""Streaming graphs, which map whole hops of samples and a state to frames and the next state."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from keras_notes.core.config import ModelConfig, check_format_version
from keras_notes.core.constants import DEFAULT_SENSITIVITY, LOWEST_PITCH, SAMPLE_RATE
from keras_notes.core.errors import ModelError, OptionError
from keras_notes.core.families import CONTOUR_OUTPUTS, FAMILIES, NOTE_OUTPUTS

MAX_REPORT_DELAY_FRAMES = 10  # the maximum delay of a note after its target frame
MAX_FORMAT_VERSION = max(family.graph_format_version for family in FAMILIES.values())
DEFAULT_FRAMES_PER_RUN, MAX_FRAMES_PER_RUN = 70, 1000
SENSITIVITY_STATE_KEY = "sensitivity_state"  # in a portable graph's metadata: the state that offsets the default
CPU_PROVIDER = "CPUExecutionProvider"

Frames = dict[str, np.ndarray]  # each output, with the frames along its first axis


@dataclass(frozen=True)
class GraphSpec:
    """A graph's output names, and the metadata that converts its frames and keys to seconds and pitches."""

    sample_rate: int
    hop: int
    latency: float  # frame `t` describes the time `t * hop / sample_rate - latency`
    outputs: tuple[str, ...] = ()  # without the states
    lowest_pitch: int = LOWEST_PITCH
    bins_per_key: int = 0  # of the output `salience`
    format_version: int = 1
    frames_per_run: int = DEFAULT_FRAMES_PER_RUN  # the fastest run length, and the maximum

    @property
    def has_notes(self) -> bool:
        return set(NOTE_OUTPUTS) <= set(self.outputs)

    @property
    def has_contour(self) -> bool:
        return set(CONTOUR_OUTPUTS) <= set(self.outputs)

    @property
    def tail_samples(self) -> int:
        """The zero padding that flushes a recording's last note, even if the model reports it late."""
        latency_frames = round(self.latency * self.sample_rate / self.hop)
        return (latency_frames + min(latency_frames, MAX_REPORT_DELAY_FRAMES)) * self.hop

    def to_metadata(self) -> dict[str, str]:
        keys = ["format_version", "sample_rate", "hop", "latency", "lowest_pitch", "frames_per_run"]
        keys += ["bins_per_key"] * self.has_contour
        return {key: str(getattr(self, key)) for key in keys}

    @classmethod
    def from_config(cls, config: ModelConfig, latency: float) -> GraphSpec:
        family = config.family_spec
        layout = family.lowest_pitch, family.bins_per_key, family.graph_format_version
        return cls(SAMPLE_RATE, family.hop, latency, config.graph_outputs, *layout)

    @classmethod
    def from_metadata(cls, fields: dict[str, str], outputs: Sequence[str], source: Path) -> GraphSpec:
        try:
            check_format_version(version := int(fields["format_version"]), source, MAX_FORMAT_VERSION)
            sample_rate, hop, lowest_pitch = (int(fields[key]) for key in ("sample_rate", "hop", "lowest_pitch"))
            latency = float(fields["latency"])
            if not (0 < hop <= sample_rate and 0 <= latency <= 10):
                raise ValueError(f"hop={hop}, sample_rate={sample_rate}, latency={latency}")
            frames_per_run = int(fields.get("frames_per_run", DEFAULT_FRAMES_PER_RUN))
            if not 0 < frames_per_run <= MAX_FRAMES_PER_RUN:
                raise ValueError(f"{frames_per_run=}")
            bins_per_key = int(fields.get("bins_per_key", 0))
            return cls(sample_rate, hop, latency, tuple(outputs), lowest_pitch, bins_per_key, version, frames_per_run)
        except KeyError as error:
            raise ModelError(f"{source} was not exported by keras-notes: its metadata has no {error}") from error
        except ModelError:
            raise
        except ValueError as error:
            raise ModelError(f"{source} is damaged: its metadata is invalid ({error})") from error


class Graph(Protocol):
    spec: GraphSpec
    is_thread_safe: bool  # whether several threads may run it at once

    def run(self, samples: np.ndarray, state: Any, sensitivity: float) -> tuple[Frames, Any]:
        """Run on whole hops of mono `samples`, and return the frames and the next state. `state` is initially None."""


class Session:
    """An ONNX Runtime session whose `new_state_` outputs are fed back as its `state_` inputs."""

    def __init__(self, path: Path, providers: Sequence[str] = (), threads: int = 1) -> None:
        import onnxruntime

        onnxruntime.disable_telemetry_events()  # for Windows, and if it was imported before this package
        if missing_providers := [name for name in providers if name not in onnxruntime.get_available_providers()]:
            provider_list = ", ".join(onnxruntime.get_available_providers())
            raise OptionError(f"this build of ONNX Runtime has no {missing_providers[0]}; it has {provider_list}")
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        options.log_severity_level = 4  # errors are raised as exceptions
        # Exported graphs are self-contained. A foreign graph could name any file in the working directory as weights.
        options.add_session_config_entry("session.model_external_initializers_file_folder_path", os.devnull)
        providers = [*dict.fromkeys([*providers, CPU_PROVIDER])]
        try:
            # ONNX Runtime's fallback would switch to the CPU on a provider's error, and print a banner to stdout.
            self._session = onnxruntime.InferenceSession(path.read_bytes(), options, providers, enable_fallback=False)
        except Exception as error:  # ONNX Runtime's exceptions have no common base class
            problem = "is not a readable ONNX file" if len(providers) == 1 else f"can't be loaded with {providers=}"
            raise ModelError(f"{path} {problem}: {' '.join(str(error).split())}") from error
        if inactive_providers := [name for name in providers if name not in self._session.get_providers()]:
            raise OptionError(
                f"ONNX Runtime couldn't start {inactive_providers[0]}; install its driver and libraries, "
                "or omit the provider to run on the CPU"
            )
        self.metadata = self._session.get_modelmeta().custom_metadata_map
        self.input_shapes = {tensor.name: tensor.shape for tensor in self._session.get_inputs()}
        self.outputs = [t.name for t in self._session.get_outputs() if not t.name.startswith("new_state_")]
        self.sensitivity_state = self.metadata.get(SENSITIVITY_STATE_KEY)  # fed as an input, not carried over
        state_names = (
            name for name in self.input_shapes if name.startswith("state_") and name != self.sensitivity_state
        )
        self.state_shapes = {name: self.input_shapes[name] for name in state_names}
        self._initial_state = {name: np.zeros(shape, np.float32) for name, shape in self.state_shapes.items()}
        self._fetch_names = [*self.outputs, *(f"new_{name}" for name in self._initial_state)]

    def run(self, inputs: dict[str, np.ndarray], state: Any = None) -> tuple[dict[str, np.ndarray], Any]:
        results = self._session.run(self._fetch_names, {**inputs, **(state or self._initial_state)})
        new_state = dict(zip(self._initial_state, results[len(self.outputs) :], strict=True))
        return dict(zip(self.outputs, results, strict=False)), new_state

    def run_bound(self, inputs: dict[str, np.ndarray], state: Any = None) -> tuple[Frames, BoundState]:
        """Run one frame of a graph with fixed shapes. The next run modifies the returned state in place."""
        if not isinstance(state, BoundState):
            state = BoundState(self._session, inputs, state or self._initial_state)
        return state.run_frame(inputs), state


class OnnxGraph:
    """An exported ONNX model. `open_frame_graph` loads its portable graph, which is faster on single frames."""

    is_thread_safe = True

    def __init__(
        self,
        path: Path,
        providers: Sequence[str] = (),
        threads: int = 1,
        open_frame_graph: Callable[[], Graph] | None = None,
    ) -> None:
        self.path = path
        self._session = Session(path, providers, threads)
        self.spec = GraphSpec.from_metadata(self._session.metadata, self._session.outputs, path)
        self._is_portable = self._session.input_shapes.get("audio") == [1, self.spec.hop]
        self._open_frame_graph = open_frame_graph

    @cached_property
    def _frame_graph(self) -> OnnxGraph | None:
        """The portable graph, unless its states differ, as they do if another release exported it."""
        graph = self._open_frame_graph() if self._open_frame_graph else None
        if isinstance(graph, OnnxGraph) and graph._session.state_shapes == self._session.state_shapes:
            return graph
        return None

    def run(self, samples: np.ndarray, state: Any, sensitivity: float = DEFAULT_SENSITIVITY) -> tuple[Frames, Any]:
        if len(samples) == self.spec.hop and self._frame_graph:
            return self._frame_graph.run(samples, state, sensitivity)
        if len(samples) > self.spec.hop and self._is_portable:
            return run_per_frame(self.run, self.spec.hop, samples, state, sensitivity)
        inputs = {"audio": samples[None]}
        if self._session.sensitivity_state:
            inputs[self._session.sensitivity_state] = np.array([sensitivity - DEFAULT_SENSITIVITY], np.float32)
        elif sensitivity != DEFAULT_SENSITIVITY:
            inputs["sensitivity"] = np.array(sensitivity, np.float32)
        if self._is_portable:
            return self._session.run_bound(inputs, state)
        results, state = self._session.run(inputs, state)
        return {name: batch[0] for name, batch in results.items()}, state


def run_per_frame(
    run: Callable[..., Any], hop: int, samples: np.ndarray, state: Any, sensitivity: float
) -> tuple[Frames, Any]:
    chunks = []
    for frame in samples.reshape(-1, hop):
        frames, state = run(frame, state, sensitivity)
        chunks.append(frames)
    return {name: np.concatenate([frames[name] for frames in chunks]) for name in chunks[0]}, state


class BoundState(Mapping[str, np.ndarray]):
    """The double-buffered state of a session with fixed shapes: each run swaps the input and output buffers.

    At one frame per run, copying the state in and out would take 20% of the run time.
    As a mapping it holds the latest state, from which another graph can continue.
    """

    def __init__(self, session: Any, inputs: Mapping[str, np.ndarray], state: Mapping[str, np.ndarray]) -> None:
        from onnxruntime import OrtValue

        self._session = session
        self._inputs = {name: np.array(value) for name, value in inputs.items()}
        outputs = (tensor for tensor in session.get_outputs() if not tensor.name.startswith("new_state_"))
        self._outputs = {tensor.name: np.zeros(tensor.shape, np.float32) for tensor in outputs}
        buffers_a, buffers_b = ({name: np.array(value) for name, value in state.items()} for _ in range(2))
        self._bindings = []
        for input_state, output_state in ((buffers_a, buffers_b), (buffers_b, buffers_a)):
            binding = session.io_binding()
            for name, array in (self._inputs | input_state).items():
                binding.bind_ortvalue_input(name, OrtValue.ortvalue_from_numpy(array))
            for name, array in (self._outputs | {f"new_{name}": value for name, value in output_state.items()}).items():
                binding.bind_ortvalue_output(name, OrtValue.ortvalue_from_numpy(array))
            self._bindings.append((binding, input_state))

    def run_frame(self, inputs: Mapping[str, Any]) -> dict[str, np.ndarray]:
        """Run one frame, and return its outputs without the batch axis."""
        for name, value in inputs.items():
            self._inputs[name][...] = value
        self._session.run_with_iobinding(self._bindings[0][0])
        self._bindings.reverse()
        return {name: batch[0].copy() for name, batch in self._outputs.items()}

    def __getitem__(self, name: str) -> np.ndarray:
        return self._bindings[0][1][name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._bindings[0][1])

    def __len__(self) -> int:
        return len(self._bindings[0][1])
