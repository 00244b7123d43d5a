"""The base class of the transcription models: training, decoding, export and serialisation."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any, Self

import keras
import numpy as np
from keras import ops

from keras_notes.audio import AudioSource
from keras_notes.core.annotations import Annotations
from keras_notes.core.config import ModelConfig
from keras_notes.core.constants import SAMPLE_RATE
from keras_notes.core.errors import LabelError, OptionError
from keras_notes.core.files import StrPath
from keras_notes.core.notes import Notes
from keras_notes.export.dispatch import export_graph, get_graph_format
from keras_notes.export.dynamic_shapes import wrap_step_function
from keras_notes.export.keras_graph import KerasGraph
from keras_notes.inference.transcription import transcribe
from keras_notes.layers.base import Tensor, apply_trainable_overrides, get_trainable_overrides
from keras_notes.layers.streaming import StreamingState
from keras_notes.layers.tracking import MelodyTracking
from keras_notes.models.components import create_muon
from keras_notes.models.targets import NoteTargets, assert_all, complete_labels, has_array_labels
from keras_notes.runtime.decoding import frames_to_notes
from keras_notes.runtime.graph import GraphSpec

LEARNING_RATE = 2e-3
EMA_STEPS = 10
NETWORK_WEIGHTS_PATH = "layers/functional"  # the group of `network` in every stored weights file
RECIPE_ARRAYS_FILE = "recipe.npz"  # among the assets of a .keras file


class Transcriber(keras.Model):
    """Maps float32 audio of shape `(batch, samples)` at `sample_rate` to a dict of per-frame outputs.

    `backbone` is a `keras.Model` from audio to features, with shared weights. `abilities` lists the supported features,
    and `recipe` configures fine-tuning in `fit`. A subclass supplies the causal `network`, the `decision` layer,
    `compute_note_loss`, `compute_distillation_loss` and `update_metric`.
    """

    sample_rate = SAMPLE_RATE
    feature_layer = "trunk"  # name of the backbone's output layer
    train_function: Any
    test_function: Any

    def __init__(
        self, config: ModelConfig, network: keras.Model, decision: keras.Layer, delay_frames: int, **kwargs: Any
    ) -> None:
        # A functional model on the graph of `network`, which `get_layer`, `summary` and `plot_model` therefore show.
        super().__init__(inputs=network.input, outputs=network.output, **{"name": config.name, **kwargs})
        self.output_names = None  # they would name the last operations, and `compile` must match the outputs' keys
        self.autocast = False
        self.config = config
        family = config.family_spec
        self.abilities, self.hop = family.abilities, family.hop
        self.recipe: Any = None
        self.predict_teacher_onsets: Callable[[Tensor], Tensor] | None = None  # set by `train` for distillation
        self.network = network
        self.decision = decision
        self.delay_frames = delay_frames
        self.tracking = None
        if self.abilities.contour:
            frame_rate = self.sample_rate / self.hop
            self.tracking = MelodyTracking(family.lowest_pitch, family.bins_per_key, frame_rate, name="tracking")
        latency_seconds = (delay_frames + (self.tracking.lag if self.tracking else 0)) * self.hop / self.sample_rate
        self.graph_spec = GraphSpec.from_config(config, latency_seconds)
        self.streaming_graph = KerasGraph(self, self.graph_spec)

    @property
    def backbone(self) -> keras.Model:
        return keras.Model(self.input, self.get_layer(self.feature_layer).output, name="backbone")

    # Keras stores each weight under the name of the first attribute in `dir(model)` that leads to it. These three
    # methods keep the paths of the released files.
    def _obj_type(self) -> str:
        return "Layer"

    def __dir__(self) -> list[str]:
        return [*set(super().__dir__()) - {"backbone", "layers"}, NETWORK_WEIGHTS_PATH]

    def __getattr__(self, name: str) -> Any:
        return self.network if name == NETWORK_WEIGHTS_PATH else object.__getattribute__(self, name)

    def call(self, audio: Tensor, training: bool = False) -> dict[str, Tensor]:
        if StreamingState.get_current() is None:  # not streaming: pad with zeros, as flushing a stream does
            audio = ops.pad(audio, [(0, 0), (0, self.hop - 1 + self.graph_spec.tail_samples)])
        return self.network(audio, training=training)

    def compute_output_spec(self, audio: Tensor, training: bool = False) -> dict[str, Tensor]:
        return self.network.compute_output_spec(keras.KerasTensor((audio.shape[0], None)))

    def build_targets(self, labels: dict[str, Tensor], outputs: dict[str, Tensor]) -> NoteTargets:
        frame_counts = (ops.cast(labels["length"], "int32") + self.hop - 1 + self.graph_spec.tail_samples) // self.hop
        frame_count = ops.shape(outputs["velocity"])[1]
        return NoteTargets(labels, frame_counts, frame_count, self.delay_frames, self.sample_rate / self.hop)

    def compute_note_loss(self, targets: NoteTargets, outputs: dict[str, Tensor]) -> Tensor:
        """Compute the supervised loss of `outputs` against `targets`, summed over the batch."""
        raise NotImplementedError

    def compute_distillation_loss(self, targets: NoteTargets, outputs: dict[str, Tensor]) -> Tensor:
        """Compute the unlabelled outputs' divergence from `targets.original_outputs`, as `(batch, frames)`."""
        raise NotImplementedError

    def update_metric(self, targets: NoteTargets, outputs: dict[str, Tensor]) -> None:
        """Update the model family's Keras metric with one batch of `targets` and `outputs`."""
        raise NotImplementedError

    def compute_loss(
        self, x: Any = None, y: Any = None, y_pred: Any = None, sample_weight: Any = None, training: bool = True
    ) -> Tensor:
        if self.loss is not None:  # a custom loss was passed to `compile`
            return super().compute_loss(x, y, y_pred, sample_weight, training)
        targets = self.build_targets(complete_labels(x, y, sample_weight), y_pred)
        if not (self.abilities.contour or self.abilities.rhythm):
            assert_all(targets.has_notes, "this model needs note labels, but a clip has has_notes=False")
        if self.predict_teacher_onsets:
            targets.teacher_onsets = self.predict_teacher_onsets(x)[:, : targets.frame_count]
        loss = self.compute_note_loss(targets, y_pred)
        if targets.original_outputs is not None:
            loss += ops.sum(targets.frame_mask * self.compute_distillation_loss(targets, y_pred))
        return (loss / targets.seconds + sum(self.losses)) / _get_replica_count()

    def check_labels(self, annotations: Annotations, name: str) -> None:
        """Raise `LabelError`, naming the recording `name`, if this model cannot train on `annotations`."""
        if annotations.notes is None and not self.abilities.contour:
            raise LabelError(f"{name} has only a contour, but {self.name} needs note labels; use --model melody")
        if not annotations.has_times and not self.abilities.untimed_labels:
            raise LabelError(f"{name}: {self.name} needs each note's times; a CTC model such as lstmp_80_20 doesn't")
        for pitch in annotations.notes.rounded_pitch.tolist() if annotations.notes else ():
            if pitch not in self.config.family_spec.pitches:
                raise LabelError(f"{name} has the pitch {pitch}, outside the pitch range of {self.name}")

    def _maybe_symbolic_build(self, *args: Any, **kwargs: Any) -> None:
        """Build only the optimiser under a distribution strategy: Keras would average the labels across replicas."""
        if not getattr(self, "_distribute_strategy", None):
            super()._maybe_symbolic_build(*args, **kwargs)
        elif self.optimizer and not self.optimizer.built:
            with self._distribute_strategy.scope():
                self.optimizer.build(self.trainable_variables)

    def make_train_function(self, force: bool = False) -> None:
        if force or self.train_function is None:
            super().make_train_function(force)
            if keras.backend.backend() == "tensorflow":
                run_step = wrap_step_function(self, self.train_step, self.train_function)
                self.train_function = partial(self._build_optimizer_and_run, run_step)

    def make_test_function(self, force: bool = False) -> None:
        if force or self.test_function is None:
            super().make_test_function(force)
            if keras.backend.backend() == "tensorflow":
                self.test_function = wrap_step_function(self, self.test_step, self.test_function)

    def _build_optimizer_and_run(self, run_step: Callable[[Any], Any], iterator: Any) -> Any:
        if not self.optimizer.built and self.trainable_weights:  # a step that creates variables is traced twice
            self.optimizer.build(self.trainable_weights)
        return run_step(iterator)

    def train_step(self, *state_and_data: Any) -> Any:
        return super().train_step(*_pad_empty_batch(state_and_data))

    def test_step(self, *state_and_data: Any) -> Any:
        return super().test_step(*_pad_empty_batch(state_and_data))

    def compute_metrics(self, x: Any, y: Any, y_pred: Any, sample_weight: Any = None) -> dict[str, Tensor]:
        if has_array_labels(y):
            self.update_metric(self.build_targets(complete_labels(x, y, sample_weight), y_pred), y_pred)
        return super().compute_metrics(x, y, y_pred, sample_weight)

    def compile(self, optimizer: Any = None, *args: Any, **kwargs: Any) -> None:
        """Compile as in Keras, by default with the built-in loss and a Muon optimiser configured for fine-tuning."""
        if keras.backend.backend() == "tensorflow":
            kwargs.setdefault("jit_compile", False)  # XLA recompiles for each input length and skips assertions
        super().compile(optimizer or create_muon(LEARNING_RATE, averaged_steps=EMA_STEPS), *args, **kwargs)

    def fit(self, *args: Any, **kwargs: Any) -> keras.callbacks.History:
        """Train as in Keras, applying `recipe` unless it is None or the model was compiled with a custom loss."""
        if self.recipe is None or self.loss is not None:
            return super().fit(*args, **kwargs)
        bound_arguments = inspect.signature(super().fit).bind(*args, **kwargs)
        bound_arguments.apply_defaults()
        return super().fit(**self.recipe.build_fit_arguments(self, bound_arguments.arguments))

    def compile_from_config(self, config: dict[str, Any]) -> None:
        """Restore the optimiser on loading, which Keras skips for a model that overrides `compile`."""
        self.compile(**keras.saving.deserialize_keras_object(config))
        self.optimizer.build(self.trainable_variables)

    def apply_decision(self, outputs: dict[str, Tensor]) -> dict[str, Tensor]:
        """Convert the `outputs` of `predict` or a call to the exported graph's outputs."""
        decisions = self.decision(outputs)
        return self.tracking(decisions) if self.tracking else decisions

    def decode(self, outputs: dict[str, Tensor]) -> list[Notes]:
        """Decode the `outputs` of `predict` or a call into one `Notes` per clip."""
        decisions = keras.tree.map_structure(ops.convert_to_numpy, self.apply_decision(outputs))
        duration = (decisions["onset"].shape[1] * self.hop - self.graph_spec.tail_samples) / self.sample_rate
        frames_by_clip = (
            {name: batch[index] for name, batch in decisions.items()} for index in range(len(decisions["onset"]))
        )
        return [frames_to_notes(self.graph_spec, [frames], duration) for frames in frames_by_clip]

    def transcribe(self, audio: AudioSource | np.ndarray, **options: Any) -> Notes:
        """Transcribe `audio` with the current weights. `options` are those of `keras_notes.transcribe`."""
        return transcribe(audio, self.streaming_graph, **options)

    def export(
        self,
        filepath: StrPath,
        format: str | None = None,
        verbose: bool | None = None,
        input_signature: Any = None,
        *,
        sample_rate: int | None = None,
        portable: bool = False,
        precision: str = "float32",
        **keras_options: Any,
    ) -> float | None:
        """Export a streaming graph if `filepath` ends in .onnx or .tflite, and otherwise a Keras SavedModel.

        `sample_rate`, `portable`, `precision` and the return value are as in `keras_notes.export_onnx`. A .tflite graph
        always processes one frame per call.
        """
        format = format or get_graph_format(filepath) or "tf_saved_model"
        if format not in ("onnx", "litert"):
            if sample_rate is not None or portable or precision != "float32":
                raise OptionError(f"sample_rate, portable and precision need ONNX or LiteRT, but got format={format!r}")
            default_signature = [keras.InputSpec(dtype="float32", shape=(None, None), name="audio")]
            return super().export(filepath, format, verbose, input_signature or default_signature, **keras_options)
        if unknown_options := [*keras_options, *(["input_signature"] if input_signature else [])]:
            raise TypeError(f"export to {format} got an unexpected keyword argument {unknown_options[0]!r}")
        return export_graph(self, filepath, format, sample_rate=sample_rate, portable=portable, precision=precision)

    def get_config(self) -> dict[str, Any]:
        return {
            "config": asdict(self.config),
            "name": self.name,
            "dtype": keras.dtype_policies.serialize(self.dtype_policy),
            "trainable": self.trainable,
            "trainable_overrides": get_trainable_overrides(self.network, self.trainable),
            "recipe": self.recipe and self.recipe.get_config(),
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        arguments = {"config": ModelConfig.from_dict(config["config"]), "name": config["name"]}
        with use_dtype_policy(keras.dtype_policies.get(config.get("dtype")).name):
            model = cls(**arguments)
        model.trainable = config.get("trainable", True)
        frozen_layers = dict.fromkeys(config.get("frozen", ()), False)  # in files of 0.3.0 and earlier
        apply_trainable_overrides(model.network, config.get("trainable_overrides", frozen_layers))
        if (recipe := config.get("recipe", {})) is not None:
            model.recipe = keras.saving.get_registered_object("keras_notes>Recipe")(**recipe)
        return model

    def save_assets(self, directory: str) -> None:
        if self.recipe is not None:
            self.recipe.save_arrays(Path(directory, RECIPE_ARRAYS_FILE))

    def load_assets(self, directory: str | None) -> None:
        if directory and (path := Path(directory, RECIPE_ARRAYS_FILE)).is_file():
            self.recipe = self.recipe.load_arrays(path)


@contextmanager
def use_dtype_policy(name: str | None) -> Iterator[None]:
    """Set Keras's global dtype policy to `name` inside the context. None keeps the current policy."""
    previous_policy = keras.config.dtype_policy()
    keras.config.set_dtype_policy(name or previous_policy)
    try:
        yield
    finally:
        keras.config.set_dtype_policy(previous_policy)


def _get_replica_count() -> int:
    if keras.backend.backend() != "tensorflow":
        return 1
    import tensorflow as tf

    return tf.distribute.get_strategy().num_replicas_in_sync


def _pad_empty_batch(data: Any) -> Any:
    """Pad empty tensors to size 1 on axes 0 and 1, as a partial last batch can leave a replica with no clip."""
    if _get_replica_count() == 1:
        return data

    def pad_tensor(tensor: Tensor) -> Tensor:
        pad_sizes = [ops.maximum(1 - size, 0) if axis < 2 else 0 for axis, size in enumerate(ops.shape(tensor))]
        fill_value = ops.cast(tensor.dtype == "bool", tensor.dtype)
        padded_tensor = ops.pad(tensor, [(0, count) for count in pad_sizes], constant_values=fill_value)
        padded_tensor.set_shape([None if axis < 2 else size for axis, size in enumerate(tensor.shape)])
        return padded_tensor

    return keras.tree.map_structure(pad_tensor, data)
