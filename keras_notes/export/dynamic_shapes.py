"""Traces Keras's step functions once on TensorFlow, for audio of any length.

Keras traces a step for the shapes of its first batch, and again whenever another axis changes. Each trace takes longer
than several training steps.
"""

from collections.abc import Callable
from typing import Any

import keras

from keras_notes.layers.base import Shape

StepFunction = Callable[[Any], Any]


def trace_predict_function(model: keras.Model, *input_shapes: Shape) -> None:
    """Trace `model.predict_on_batch` for a tuple of float32 inputs with `input_shapes`, or for one bare input."""
    if keras.backend.backend() == "tensorflow" and not model.run_eagerly:
        import tensorflow as tf

        specs = tuple(map(tf.TensorSpec, input_shapes))
        model.make_predict_function()
        model.predict_function.get_concrete_function([(specs if len(specs) > 1 else specs[0],)])


def wrap_step_function(model: keras.Model, step: StepFunction, keras_function: StepFunction) -> StepFunction:
    """Return a `train_function` or `test_function` that traces `step` for the dynamic axes that its dataset declares.

    It calls `keras_function` instead for audio of a fixed length, a custom loss, which may need static shapes, XLA,
    which compiles each shape anyway, and the execution modes that only Keras implements.
    """
    import tensorflow as tf

    traced_step = tf.function(step, autograph=False)

    def relax_shape(spec: tf.TensorSpec, tensor: tf.Tensor) -> tf.TensorSpec:
        return tf.TensorSpec(spec.shape[:2] + tensor.shape[2:], spec.dtype)

    def has_dynamic_length(iterator: Any) -> bool:
        if not isinstance(iterator, tf.data.Iterator):
            return False
        specs = tf.nest.flatten(iterator.element_spec)
        has_known_ranks = all(isinstance(spec, tf.TensorSpec) and spec.shape.rank is not None for spec in specs)
        return has_known_ranks and specs[0].shape.as_list()[1:] == [None]

    def run_step(iterator: Any) -> Any:
        is_default_mode = model.steps_per_execution == 1 and not (model.run_eagerly or model.jit_compile)
        if not (model.loss is None and is_default_mode and has_dynamic_length(iterator)):
            return keras_function(iterator)
        batch = next(iterator)
        signature = tf.nest.map_structure(relax_shape, iterator.element_spec, batch)
        return traced_step.get_concrete_function(signature)(batch)

    return run_step
