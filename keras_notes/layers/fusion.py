"""The methods of fusing two spectra in Liu, Shao and Wu (2017), section 3.6."""

from collections.abc import Sequence
from functools import reduce
from typing import Any, Self

import keras
from keras import ops
from keras.src.backend.common import get_keras_mask, set_keras_mask

from keras_notes.core.errors import ModelError
from keras_notes.layers.base import Shape, Tensor, register

MODES = ("stack", "average")


@register
class Fusion(keras.layers.Layer):
    """Takes a list of inputs, passes each through its own branch, and merges the results.

    Without branches this is the paper's stacking. Branches of one convolution give early fusion, deeper ones late
    fusion, and whole networks with `mode="average"` model averaging. As in Keras's merging layers, a step is masked if
    it is masked in every result.

    Args:
        branches: One layer for each input, or None.
        mode: "stack" concatenates the results on the last axis; "average" takes their mean.

    Example:
        >>> tuple(kn.layers.Fusion()([np.ones((1, 10, 64, 1), "float32")] * 2).shape)
        (1, 10, 64, 2)
    """

    def __init__(self, branches: Sequence[keras.Layer] | None = None, mode: str = "stack", **kwargs: Any) -> None:
        if mode not in MODES:
            raise ModelError(f"Expected a mode of {' or '.join(MODES)}. Received: mode={mode!r}")
        super().__init__(**kwargs)
        self.branches = list(branches or [])
        self.mode = mode

    def build(self, input_shape: list[Shape]) -> None:
        if self.branches and len(self.branches) != len(input_shape):
            raise ModelError(f"Expected one input for each of {len(self.branches)} branches. Received: {input_shape}")
        for branch, shape in zip(self.branches, input_shape, strict=False):
            if not branch.built:
                branch.build(shape)

    def call(self, inputs: list[Tensor], training: bool = False) -> Tensor:
        if self.branches:
            inputs = [branch(x, training=training) for branch, x in zip(self.branches, inputs, strict=True)]
        output = ops.concatenate(inputs, axis=-1) if self.mode == "stack" else sum(inputs) / len(inputs)
        # A branch that is a model has no `compute_mask`, so only its result shows whether it keeps the mask.
        set_keras_mask(output, _merge_masks([get_keras_mask(x) for x in inputs]))
        return output

    def compute_mask(self, inputs: list[Tensor], previous_mask: list[Tensor] | None) -> Tensor:
        masks = previous_mask or [None] * len(inputs)
        if self.branches:
            masks = [
                branch.compute_mask(x, mask) if branch.supports_masking else None
                for branch, x, mask in zip(self.branches, inputs, masks, strict=True)
            ]
        return _merge_masks(masks)

    def get_config(self) -> dict[str, Any]:
        branches = keras.saving.serialize_keras_object(list(self.branches))
        return {**super().get_config(), "branches": branches, "mode": self.mode}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        return cls(**{**config, "branches": keras.saving.deserialize_keras_object(config["branches"])})


def _merge_masks(masks: Sequence[Tensor]) -> Tensor:
    return None if any(mask is None for mask in masks) else reduce(ops.logical_or, masks)
