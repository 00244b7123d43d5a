"""`keras-notes train`: trains a model from a config into a directory. It needs only Keras, numpy and soundfile."""

import shutil
import sys
from collections.abc import Iterable, Sequence
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import keras
import numpy as np

from keras_notes import models, zoo
from keras_notes.core import registry
from keras_notes.core.config import ModelConfig, TrainingConfig
from keras_notes.core.errors import ModelError
from keras_notes.core.files import StrPath, write_json
from keras_notes.data import sources
from keras_notes.layers.base import Tensor, register
from keras_notes.models.components import create_muon
from keras_notes.synthesis.pack import Pack
from keras_notes.training import checkpoints, provenance, teacher
from keras_notes.training.callbacks import BLEND_FACTOR


@register
class LinearDecay(keras.optimizers.schedules.PolynomialDecay):
    """A linear decay of the learning rate, multiplied by a linear ramp from 0 to 1 over the first `warmup_steps`."""

    def __init__(
        self, initial_learning_rate: float, decay_steps: int, end_learning_rate: float, warmup_steps: int
    ) -> None:
        super().__init__(initial_learning_rate, decay_steps, end_learning_rate)
        self.warmup_steps = warmup_steps

    def __call__(self, step: Tensor) -> Tensor:
        warmup_factor = (keras.ops.cast(step, "float32") + 1) / (self.warmup_steps + 1)
        return super().__call__(step) * keras.ops.minimum(warmup_factor, 1.0)

    def get_config(self) -> dict[str, Any]:
        names = ("initial_learning_rate", "decay_steps", "end_learning_rate", "warmup_steps")
        return {name: getattr(self, name) for name in names}


def train_model(
    config: ModelConfig, output_directory: Path, pack: Pack | None = None, base_model: Path | None = None
) -> models.Transcriber:
    """Train a model into `output_directory`, resuming from its checkpoint if an earlier run was interrupted.

    `pack` overrides `config.training.sounds`. With `base_model`, only the last round runs, from that model's weights.
    """
    training_config, run_directory = config.training, output_directory / checkpoints.RUN_DIRECTORY
    checkpoints.is_resumed_run(output_directory, registry.CONFIG_FILE, asdict(config), "train into a new directory")
    streams = training_config.split_streams()
    set_names = list(dict.fromkeys(name for stream in streams for name in stream.recordings))
    if not pack and training_config.sounds:
        pack = Pack.load(training_config.sounds, [stream.music for stream in streams], set_names)
    pack = pack or Pack()
    if missing_names := [name for name in set_names if name not in pack.recordings]:
        raise ModelError(f"training.recordings names {missing_names[0]!r}, but training.sounds has no such recordings")
    pack = pack.ignore_offsets(training_config.onsets_only)
    round_configs = training_config.split_rounds()
    round_checkpoints = [
        checkpoints.Checkpoint(run_directory / f"checkpoint-{round_index + 1}")
        for round_index in range(len(round_configs))
    ]
    started_rounds = [
        round_index for round_index, checkpoint in enumerate(round_checkpoints) if checkpoint.directory.exists()
    ]
    first_round = len(round_configs) - 1 if base_model else max(started_rounds, default=0)
    initial_names = (
        [training_config.start_from]
        if isinstance(training_config.start_from, str)
        else training_config.start_from or []
    )
    initial_paths: Sequence[StrPath] = [base_model] if base_model else initial_names
    source_models: Iterable[keras.Model] = map(zoo.load, initial_paths)
    blend_models = {name: zoo.load(name) for name in [training_config.blend_with] if name}

    for round_index in range(first_round, len(round_configs)):
        # Validate `music` before writing anything.
        sources.iterate_training_batches(round_configs[round_index], pack, 0)
        model = build_untrained_model(replace(config, training=round_configs[round_index]))
        if training_config.teacher:
            model.predict_teacher_onsets = teacher.load_onset_teacher(training_config.teacher, model)
        write_json(run_directory / registry.CONFIG_FILE, asdict(config))
        if not (run_directory / registry.PROVENANCE_FILE).exists():
            provenance.write_provenance(
                run_directory / registry.PROVENANCE_FILE, pack, [*initial_paths, *blend_models], training_config.teacher
            )
        if round_index in started_rounds:
            round_checkpoints[round_index].restore(model)
        else:
            for source_model in source_models:
                copy_weights(source_model, model, only_frozen=bool(training_config.frozen) and not round_index)
        callbacks = [
            keras.callbacks.LambdaCallback(on_epoch_end=partial(_check_finite, model)),
            round_checkpoints[round_index],
        ]
        callbacks += [
            keras.callbacks.CSVLogger(run_directory / "log.csv", append=True),
            *checkpoints.create_common_callbacks(run_directory),
        ]
        if round_configs[round_index].epochs:
            fit_round(model, pack, callbacks=callbacks, verbose=1 if sys.stdout.isatty() else 2)
        source_models = [model]
    for blend_model in blend_models.values():
        copy_weights(blend_model, model, fraction=1 - BLEND_FACTOR)
    model.config = config
    zoo.save(model, output_directory, overwrite=True)
    shutil.copyfile(run_directory / registry.PROVENANCE_FILE, output_directory / registry.PROVENANCE_FILE)
    return model


def build_untrained_model(config: ModelConfig) -> models.Transcriber:
    """Build a seeded, untrained model, compiled with the optimiser of `config.training`."""
    training_config = config.training
    keras.utils.set_random_seed(training_config.seed)
    model = models.build_model(replace(config, decision={}), training_config.precision)  # thresholds are tuned later
    model.config = config
    for layer in model.network._flatten_layers():
        if layer.name in training_config.frozen:
            layer.trainable = False
    model.compile(create_optimizer(training_config))
    model.optimizer.build(model.trainable_variables)
    return model


def fit_round(model: models.Transcriber, pack: Pack, **options: Any) -> keras.callbacks.History:
    """Run the remaining epochs of `model.config.training` on data from `pack`."""
    training_config, initial_step = model.config.training, int(model.optimizer.iterations.numpy())
    return model.fit(
        sources.iterate_training_batches(training_config, pack, initial_step),
        initial_epoch=initial_step // training_config.steps_per_epoch,
        epochs=training_config.epochs,
        steps_per_epoch=training_config.steps_per_epoch,
        shuffle=False,
        **options,
    )


def copy_weights(source: keras.Model, target: keras.Model, only_frozen: bool = False, fraction: float = 1) -> None:
    """Move each weight of `target` by `fraction` of the way to the one in `source` with the same path and shape."""
    source_weights = {(weight.path, weight.shape): weight for weight in source.network.weights}
    weights: Sequence[Any] = target.network.non_trainable_weights if only_frozen else target.network.weights
    for weight in weights:
        if (weight.path, weight.shape) in source_weights:
            weight.assign((1 - fraction) * weight + fraction * source_weights[weight.path, weight.shape])


def create_optimizer(training: TrainingConfig, averaged_steps: int = 0) -> keras.optimizers.Optimizer:
    if training.optimizer == "adam":
        return keras.optimizers.Adam(training.learning_rate)
    total_steps = max(training.epochs * training.steps_per_epoch, 1)
    warmup_steps = min(total_steps // 10, 200) if training.warmup_steps is None else training.warmup_steps
    schedule: keras.optimizers.schedules.LearningRateSchedule
    if training.final_learning_rate is None:
        decay_steps = max(total_steps - warmup_steps, 1)
        schedule = keras.optimizers.schedules.CosineDecay(
            0.0, decay_steps, alpha=0.01, warmup_target=training.learning_rate, warmup_steps=warmup_steps
        )
    else:
        schedule = LinearDecay(training.learning_rate, total_steps, training.final_learning_rate, warmup_steps)
    if training.optimizer == "sgd":
        return keras.optimizers.SGD(schedule, momentum=0.9)
    if training.optimizer != "muon":
        raise ModelError(f"expected optimizer to be muon, adam or sgd, but got {training.optimizer!r}")
    return create_muon(schedule, averaged_steps, training.weight_decay)


def _check_finite(model: keras.Model, epoch: int, logs: dict[str, float]) -> None:
    """Raise ModelError if `logs["loss"]` or a weight of `model` is not finite, before the checkpoint is replaced."""
    if not all(np.isfinite(values).all() for values in (logs["loss"], *model.get_weights())):
        raise ModelError(f"training diverged in epoch {epoch + 1}; try a lower learning_rate, in a new directory")
