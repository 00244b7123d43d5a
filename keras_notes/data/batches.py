"""Conversion between clips and training batches, whose labels follow `BATCH_SCHEMA`."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from keras_notes.core.annotations import FIELDS, Annotations, Clip
from keras_notes.core.contour import count_frames

ROW_MULTIPLE = 64  # rows are padded to a multiple of this, so that a compiled step sees few shapes

Batch = tuple[np.ndarray, dict[str, Any]]


def collate_clips(clips: Sequence[Clip], min_samples: int = 0, row_multiple: int = ROW_MULTIPLE) -> Batch:
    """Batch `clips`, zero-padded to at least `min_samples` samples and a multiple of `row_multiple` rows."""
    lengths = np.array([len(clip.audio) for clip in clips], np.int32)
    audio = _stack_padded([clip.audio for clip in clips], (max(min_samples, int(lengths.max())),))
    labels, frame_count = {"length": lengths}, count_frames(audio.shape[1])
    for name, field in FIELDS.items():
        values = [getattr(clip.annotations, name) for clip in clips]
        if not field.shape:
            labels[name] = np.array(values)
            continue
        arrays = [() if value is None else field.encode(value, frame_count) for value in values]
        row_count = row_multiple * -(-max(1, *map(len, arrays)) // row_multiple)
        labels[name] = _stack_padded(arrays, (row_count if field.shape[0] == "rows" else frame_count, *field.shape[1:]))
        labels[f"has_{name}"] = np.array([value is not None for value in values])
    return audio, labels


def uncollate_batch(batch: Batch) -> list[Clip]:
    audio, labels = batch
    clips = []
    for index, length in enumerate(labels["length"]):
        fields = {}
        for name, field in FIELDS.items():
            if not field.shape or labels[f"has_{name}"][index]:
                value = labels[name][index]
                fields[name] = field.decode(value[: count_frames(length)] if "frames" in field.shape else value)
        clips.append(Clip(audio[index, :length], Annotations(**fields)))
    return clips


def _stack_padded(arrays: Sequence[Any], shape: tuple[int, ...]) -> np.ndarray:
    stacked_array = np.zeros((len(arrays), *shape), np.float32)
    for index, array in enumerate(arrays):
        if len(array):
            stacked_array[index, : len(array)] = array
    return stacked_array
