"""Decoding of any file or array to blocks of mono float32 samples."""

import os
from collections.abc import Iterator

import numpy as np
from numpy.typing import ArrayLike

from keras_notes.audio.decoding import AudioSource, CorruptInterval, create_corruption_error, decode_blocks
from keras_notes.audio.discovery import find_recordings as find_recordings
from keras_notes.audio.samples import BLOCK_SAMPLES, Resampler, concatenate_blocks, to_mono
from keras_notes.core.errors import AudioError


def read_blocks(
    audio: AudioSource | ArrayLike,
    to_rate: int,
    sample_rate: float | None = None,
    corrupt_intervals: list[CorruptInterval] | None = None,
) -> Iterator[np.ndarray]:
    """Yield mono blocks at `to_rate` from a path, a file object, or an array at `sample_rate`.

    Corrupt intervals are appended to `corrupt_intervals`. If that is None, they raise after the last block.
    """
    intervals = [] if corrupt_intervals is None else corrupt_intervals
    if isinstance(audio, str | os.PathLike) or hasattr(audio, "read"):
        blocks = decode_blocks(audio, intervals)  # type: ignore[arg-type]
    elif sample_rate is None:
        raise AudioError("an array of samples needs sample_rate=")
    else:
        mono_samples = to_mono(audio)
        blocks = (
            (mono_samples[start : start + BLOCK_SAMPLES], sample_rate)
            for start in range(0, len(mono_samples), BLOCK_SAMPLES)
        )
    resampler, from_rate = None, None
    for block, block_sample_rate in blocks:
        if resampler and block_sample_rate != from_rate:
            yield resampler.flush()
        if not resampler or block_sample_rate != from_rate:
            resampler, from_rate = Resampler(block_sample_rate, to_rate), block_sample_rate
        yield resampler.push(block)
    if resampler:
        yield resampler.flush()
    if intervals and corrupt_intervals is None:
        raise create_corruption_error(audio, intervals)


def read_samples(audio: AudioSource | ArrayLike, to_rate: int, sample_rate: float | None = None) -> np.ndarray:
    return concatenate_blocks(read_blocks(audio, to_rate, sample_rate))
