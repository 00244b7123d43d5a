"""The fine-tuning recipe that `fit` applies to a pretrained model.

Each batch is augmented and extended with synthetic clips. A frozen copy of the model gives the targets for those clips
and for unlabelled outputs, which limits forgetting (Li and Hoiem, 2016) and keeps the thresholds calibrated.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import count
from pathlib import Path
from typing import Any, Self

import keras
import numpy as np
from numpy.random import Generator

from keras_notes import models
from keras_notes.core.annotations import Clip
from keras_notes.core.constants import SAMPLE_RATE
from keras_notes.core.errors import OptionError
from keras_notes.core.note_array import NoteArray
from keras_notes.data import sources
from keras_notes.data.augmentation import augment_clip, mix_clips
from keras_notes.data.batches import Batch, collate_clips, uncollate_batch
from keras_notes.export.dynamic_shapes import trace_predict_function
from keras_notes.layers.base import register
from keras_notes.models.targets import complete_labels
from keras_notes.synthesis.microphone import add_user_noise
from keras_notes.synthesis.pack import Pack
from keras_notes.training import batch_sources

MIX_PROBABILITY = 0.6
REHEARSAL_SECONDS = 4
SAMPLE_MULTIPLE = SAMPLE_RATE // 2  # batch lengths are rounded up to this, as each new length recompiles the step


@register
@dataclass(frozen=True)
class Recipe:
    """Configures augmentation and rehearsal in `fit`. A pretrained model has one as `model.recipe`; None disables it.

    Args:
        vary: Whether to augment with pitch shifts, reverb and, for a polyphonic model, mixes of two clips.
        rehearsal: The number of synthetic clips added per training clip. 0 also disables distillation.
        seed: The random seed. If None, `keras.utils.set_random_seed` determines it.
        noises: Arrays at 16 kHz to mix into every clip, such as a robot's motors.
        original: The weights to distil from; by default the model's weights when `fit` begins.

    Example:
        >>> model = kn.zoo.load("piano")
        >>> model.recipe = kn.Recipe(rehearsal=0.5)
    """

    vary: bool = True
    rehearsal: float = 0.25
    seed: int | None = None
    noises: Sequence[Any] = field(default=(), repr=False)
    original: Sequence[np.ndarray] | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        if not 0 <= self.rehearsal <= 4:
            raise OptionError(f"expected a rehearsal from 0 to 4, but got {self.rehearsal}")

    def get_config(self) -> dict[str, Any]:
        return {"vary": self.vary, "rehearsal": self.rehearsal, "seed": None if self.seed is None else int(self.seed)}

    def save_arrays(self, path: Path) -> None:
        """Write `noises` and `original`, which are too large for the config, to an .npz file if there are any."""
        arrays: dict[str, Any] = {f"noises_{index}": noise[:] for index, noise in enumerate(self.noises)}
        arrays |= {f"original_{index}": weight for index, weight in enumerate(self.original or ())}
        if arrays:
            np.savez(path, **arrays)

    def load_arrays(self, path: Path) -> Self:
        """Return a copy with the `noises` and `original` that `save_arrays` wrote."""
        with np.load(path) as arrays:
            noises, original_weights = (
                [arrays[key] for key in arrays if key.startswith(n)] for n in ("noises", "original")
            )
        return replace(self, noises=noises or (), original=original_weights or None)

    def build_fit_arguments(self, model: models.Transcriber, arguments: dict[str, Any]) -> dict[str, Any]:
        """Convert the `arguments` of `model.fit` to those for `keras.Model.fit`, with this recipe applied to `x`."""
        batch_source, epoch_steps = arguments["x"], arguments["steps_per_epoch"]
        if arguments["y"] is not None:
            batch_source, arguments = batch_sources.batch_arrays(arguments)
        elif not hasattr(batch_source, "__iter__") or hasattr(batch_source, "shape"):
            raise TypeError('Expected labels such as {"notes": rows} as y, or a kn.data dataset; got y=None')
        elif isinstance(batch_source, Iterator) and not epoch_steps:
            batch_source = batch_sources.collect_batches(batch_source)
        epoch_steps = epoch_steps or batch_sources.count_batches(batch_source)
        builder = FineTuningBatchBuilder(self, model)
        step_counter = count(arguments["initial_epoch"] * epoch_steps)

        def build_batch(input_batch: Any) -> Batch:
            return builder.build_batch(next(step_counter), input_batch)

        if isinstance(batch_source, keras.utils.PyDataset):
            epoch_count = max(arguments["epochs"] - arguments["initial_epoch"], 1)
            batch_count = math.ceil(epoch_steps / model.steps_per_execution) * model.steps_per_execution  # as in Keras
            shuffle = arguments["shuffle"]
            batches = batch_sources.iterate_py_dataset(batch_source, build_batch, epoch_count, batch_count, shuffle)
        else:
            batches = map(build_batch, batch_sources.repeat_batches(batch_source))
        callbacks = arguments["callbacks"] or []
        if model.optimizer.use_ema and not isinstance(callbacks, keras.callbacks.CallbackList):
            callbacks = [_WeightAveraging(epoch_steps), *keras.tree.flatten(callbacks)]
        dataset = batch_sources.to_backend_dataset(batches)
        return arguments | {"x": dataset, "steps_per_epoch": epoch_steps, "shuffle": False, "callbacks": callbacks}


class FineTuningBatchBuilder:
    """Adds augmentation and rehearsal to the user's batches, deterministically for a given step and input batch."""

    def __init__(self, recipe: Recipe, model: models.Transcriber) -> None:
        self._recipe = recipe
        self._model = model
        self._seed = int(np.random.randint(2**31)) if recipe.seed is None else recipe.seed
        music = model.config.family_spec.rehearsal_music
        trained_music = {stream.music for stream in model.config.training.split_streams()}
        music = ("ensembles", "ensembles", "piano") if trained_music & {"ensembles", "arrangements"} else music
        self._clip_sources = [sources.create_clip_source(name, Pack(), REHEARSAL_SECONDS, self._seed) for name in music]
        self._replica_count = getattr(getattr(model, "distribute_strategy", None), "num_replicas_in_sync", 1)
        self._original_weights = model.get_weights() if recipe.original is None else recipe.original

    @cached_property
    def _original_model(self) -> models.Transcriber:
        original_model = models.build_model(self._model.config, "float32")
        original_model.set_weights(self._original_weights)
        trace_predict_function(original_model, (None, None))
        return original_model

    def build_batch(self, step: int, input_batch: Any) -> Batch:
        rng = np.random.default_rng((self._seed, 1, step))
        audio, labels, sample_weight = keras.utils.unpack_x_y_sample_weight(input_batch)
        audio = keras.ops.convert_to_numpy(audio).astype(np.float32)
        labels = keras.tree.map_structure(keras.ops.convert_to_numpy, complete_labels(audio, labels, sample_weight))
        clips = uncollate_batch((audio, labels))
        padded_length = math.ceil(audio.shape[1] / SAMPLE_MULTIPLE) * SAMPLE_MULTIPLE
        for clip in clips:
            self._model.check_labels(clip.annotations, "a clip")
        user_clips = self._augment_clips(rng, clips, labels["weight"], padded_length) if self._recipe.vary else clips
        rehearsal_count = (
            math.ceil(self._recipe.rehearsal * len(user_clips) / self._replica_count) * self._replica_count
        )
        rehearsal_clips = [
            self._generate_rehearsal_clip(step * rehearsal_count + i, padded_length) for i in range(rehearsal_count)
        ]
        audio, batch_labels = collate_clips(user_clips + rehearsal_clips, padded_length, 128)
        batch_labels["weight"] = np.r_[labels["weight"], np.zeros(rehearsal_count)].astype(np.float32)
        if rehearsal_count:
            batch_labels["is_rehearsal"] = np.arange(len(audio)) >= len(user_clips)
            batch_labels["original"] = self._original_model.predict_on_batch(audio)
        return np.stack(
            [add_user_noise(rng, row, self._recipe.noises) for row in audio], dtype=np.float32
        ), batch_labels

    def _augment_clips(self, rng: Generator, clips: list[Clip], weights: np.ndarray, length: int) -> list[Clip]:
        """Augment `clips` and crop them to `length`. For a polyphonic model, also mix pairs with MIX_PROBABILITY."""
        augmented_clips, pitches = [], self._model.config.family_spec.pitches
        for index, clip in enumerate(clips):
            augmented_clips.append(augment_clip(rng, clip, length, pitches))
            if self._model.abilities.polyphonic and rng.random() < MIX_PROBABILITY:
                other_clip = clips[rng.choice(np.flatnonzero(weights >= weights[index]))]
                if other_clip is not clip:
                    augmented_clips[-1] = mix_clips(
                        rng, augmented_clips[-1], augment_clip(rng, other_clip, length, pitches)
                    )
        return augmented_clips

    def _generate_rehearsal_clip(self, index: int, length: int) -> Clip:
        clip = self._clip_sources[index % len(self._clip_sources)](index).crop(0, length)
        return clip.replace_annotations(notes=NoteArray.from_rows())


class _WeightAveraging(keras.callbacks.Callback):
    """Assigns the optimiser's moving average of the weights after each epoch, for better and more stable metrics."""

    def __init__(self, epoch_steps: int) -> None:
        super().__init__()
        self._epoch_steps = epoch_steps

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        if batch + 1 >= self._epoch_steps:
            self.model.optimizer.finalize_variable_values(self.model.trainable_variables)
