"""Iteration over each kind of input that `fit` accepts: arrays, datasets, iterators and `PyDataset`s."""

from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

import keras
import numpy as np
from keras.src.trainers.data_adapters.array_data_adapter import ArrayDataAdapter
from keras.src.trainers.data_adapters.array_slicing import train_validation_split
from keras.src.trainers.data_adapters.py_dataset_adapter import PyDatasetAdapter

from keras_notes.core.constants import SAMPLE_RATE
from keras_notes.core.errors import OptionError
from keras_notes.data.batches import Batch

BATCH_SIZE = 4  # for arrays
INFINITE_CARDINALITY = -1  # as in tf.data, which other backends don't import
MAX_ITERATOR_HOURS = 5  # of audio from an iterator of unknown length, which is kept in memory


class _ArrayBatches(ArrayDataAdapter):
    """Keras's batching and shuffling of arrays, with the interface of a sized iterable."""

    def __len__(self) -> int:
        return self.num_batches

    def __iter__(self) -> Iterator[Any]:
        return self.get_numpy_iterator()


def batch_arrays(arguments: dict[str, Any]) -> tuple[_ArrayBatches, dict[str, Any]]:
    """Return the training batches, and the remaining `arguments` with any validation split as `validation_data`."""
    sample_weights, batch_size = arguments["sample_weight"], arguments["batch_size"] or BATCH_SIZE
    labels = {name: np.asarray(values) for name, values in dict(arguments["y"]).items()}
    arrays = np.asarray(arguments["x"]), labels, None if sample_weights is None else np.asarray(sample_weights)
    fit_arguments = arguments | {"y": None, "sample_weight": None, "batch_size": None, "validation_split": 0.0}
    fit_arguments["validation_batch_size"] = arguments["validation_batch_size"] or batch_size
    if arguments["validation_split"] and arguments["validation_data"] is None:
        arrays, fit_arguments["validation_data"] = train_validation_split(arrays, arguments["validation_split"])
    return _ArrayBatches(*arrays, batch_size, shuffle=arguments["shuffle"]), fit_arguments


def is_infinite(batches: Any) -> bool:
    """Return whether `batches` is a `tf.data.Dataset` or a `PyDataset` that declares itself infinite."""
    if isinstance(batches, keras.utils.PyDataset):
        return batches.num_batches is None
    return hasattr(batches, "cardinality") and bool(batches.cardinality() == INFINITE_CARDINALITY)


def collect_batches(iterator: Iterator[Any]) -> list[Any]:
    """Return the batches of a finite `iterator`, so that they can be counted and repeated."""
    batches, sample_count = [], 0
    for batch in iterator:
        batches.append(batch)
        sample_count += np.prod(np.shape(batch[0]))
        if sample_count > MAX_ITERATOR_HOURS * 3600 * SAMPLE_RATE:
            raise OptionError(
                f"the iterator x yields over {MAX_ITERATOR_HOURS} hours of audio, but steps_per_epoch=None; "
                "pass steps_per_epoch to fit"
            )
    return batches


def count_batches(batches: Any) -> int:
    if is_infinite(batches):
        raise OptionError("the dataset x is infinite, but steps_per_epoch=None; pass steps_per_epoch to fit")
    try:
        batch_count = batches.num_batches if isinstance(batches, keras.utils.PyDataset) else len(batches)
    except TypeError:  # its length is unknown
        batch_count = sum(1 for _ in batches)
    if not batch_count:
        raise OptionError("the dataset x is empty; expected at least one batch")
    return batch_count


def repeat_batches(batches: Any) -> Iterator[Any]:
    while True:
        is_empty = True
        for batch in batches:
            is_empty = False
            yield batch
        if is_empty:
            return
        getattr(batches, "on_epoch_end", lambda: None)()


def iterate_py_dataset(
    dataset: keras.utils.PyDataset, transform: Callable[[Any], Batch], epoch_count: int, epoch_steps: int, shuffle: bool
) -> Iterator[Batch]:
    """Yield `transform(batch)` for `epoch_count` epochs of `epoch_steps` steps, with `dataset`'s workers and hooks."""
    adapter = PyDatasetAdapter(dataset, shuffle=shuffle)
    batches = map(transform, _repeat_adapter_batches(adapter))
    for _ in range(epoch_count):
        adapter.on_epoch_begin()
        yield from islice(batches, epoch_steps - 1)
        last_batch = list(islice(batches, 1))
        adapter.on_epoch_end()  # before the last `yield`, after which `fit` may not resume this generator
        yield from last_batch


def _repeat_adapter_batches(adapter: PyDatasetAdapter) -> Iterator[Any]:
    while (batch_count := adapter.num_batches) != 0:
        batches = adapter.get_numpy_iterator()
        yield from islice(batches, batch_count and batch_count - 1)
        yield from list(batches)  # exhausts the iterator, which stops its workers, before the next epoch starts them


def to_backend_dataset(batches: Iterator[Batch]) -> Any:
    """Wrap `batches` for the backend. TensorFlow would infer fixed shapes from a plain generator's first batches."""
    first_batch = next(batches, None)  # also raises label errors here, before TensorFlow can wrap them
    if first_batch is None:
        raise OptionError("the dataset x is empty; expected at least one batch")

    def iterate_batches() -> Iterator[Batch]:
        yield first_batch
        yield from batches

    if keras.backend.backend() != "tensorflow":
        return iterate_batches()
    import tensorflow as tf

    signature = keras.tree.map_structure(
        lambda array: tf.TensorSpec((None,) * min(array.ndim, 2) + array.shape[2:], array.dtype), first_batch
    )
    return tf.data.Dataset.from_generator(iterate_batches, output_signature=signature).prefetch(1)
