"""Pitch contours, and conversions between frequencies and MIDI numbers."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from keras_notes.core.constants import FRAME_RATE, HOP
from keras_notes.core.errors import LabelError
from keras_notes.core.files import StrPath

DEFAULT_STEP_SECONDS = 0.01  # for a contour with fewer than two distinct times
MIN_STEP_SECONDS = 0.001  # limits the number of rows that fill a gap


def count_frames(sample_count: int) -> int:
    """Return the number of frames of `HOP` samples that cover `sample_count` samples."""
    return -(-sample_count // HOP)


def compute_bin_pitches(bin_count: int, lowest_pitch: int, bins_per_key: int) -> np.ndarray:
    """Return the MIDI pitch of each bin of a spectrum or salience. A key's bins are centred on its pitch."""
    return lowest_pitch + (np.arange(bin_count) - bins_per_key // 2) / bins_per_key


def midi_to_hz(pitch: Any) -> Any:
    return 440 * 2 ** ((pitch - 69) / 12)


def hz_to_midi(frequency_hz: Any) -> Any:
    """Convert frequencies to fractional MIDI numbers. 0 Hz maps to 0."""
    return np.where(frequency_hz > 0, 69 + 12 * np.log2(np.maximum(frequency_hz, 1e-9) / 440), 0)


class Contour:
    """Rows of `time` (seconds), `frequency` (Hz; 0 if unvoiced) and `confidence`. It is also array-like.

    Args:
        rows: An array of shape (n, 3), or (n, 2) without the confidence, in any order.

    Example:
        >>> kn.Contour([(0, 440), (0.01, 0)]).pitches_at(np.array([0, 0.01])).tolist()
        [69.0, 0.0]
    """

    def __init__(self, rows: ArrayLike = ()) -> None:
        table = np.asarray(rows, float)
        table = table if table.size else np.zeros((0, 3))
        if table.ndim != 2 or table.shape[1] not in (2, 3) or not np.isfinite(table).all():
            raise LabelError(f"expected finite rows of time and frequency, but got an array of shape {table.shape}")
        if table.shape[1] == 2:
            table = np.c_[table, np.ones(len(table))]
        self._table = table if np.all(table[1:, 0] >= table[:-1, 0]) else table[np.argsort(table[:, 0], kind="stable")]

    @property
    def time(self) -> np.ndarray:
        return self._table[:, 0]

    @property
    def frequency(self) -> np.ndarray:
        return self._table[:, 1]

    @property
    def confidence(self) -> np.ndarray:
        return self._table[:, 2]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self._table, dtype, copy=copy)

    def __len__(self) -> int:
        return len(self._table)

    def __getitem__(self, index: Any) -> Any:
        return self._table[index]

    def __iter__(self) -> Iterator[np.ndarray]:
        return iter(self._table)

    def __repr__(self) -> str:
        return f"<contour of {len(self)} frames, {np.count_nonzero(self.frequency)} voiced>"

    @staticmethod
    def load(path: StrPath) -> Contour:
        """Read a contour file, such as `NAME.f0.csv`."""
        from keras_notes import formats

        return formats.read_contour(path)

    def save(self, path: StrPath) -> None:
        from keras_notes import formats

        formats.write_contour(self, path)

    def pitches_at(self, times: np.ndarray) -> np.ndarray:
        """Return the MIDI pitch at `times`: 0 if unvoiced, or if no row is within the median time step."""
        if not len(self):
            return np.zeros(len(times), np.float32)
        pitches = hz_to_midi(self.frequency)
        nearest_indices = np.searchsorted((self.time[1:] + self.time[:-1]) / 2, times)
        max_distance = 1.01 * np.median(np.diff(self.time)) if len(self) > 1 else 0
        nearest_pitches = np.where(abs(self.time[nearest_indices] - times) <= max_distance, pitches[nearest_indices], 0)
        interpolated_pitches = np.interp(times, self.time, pitches)
        is_continuous = (nearest_pitches > 0) & (abs(interpolated_pitches - nearest_pitches) < 0.5)
        return np.where(is_continuous, interpolated_pitches, nearest_pitches).astype(np.float32)

    def fill_gaps(self, duration: float = 0) -> Contour:
        """Return a contour with unvoiced rows wherever this one omits rows, between 0 and `duration` seconds."""
        if not len(self):
            return Contour([(0, 0)]).fill_gaps(duration)
        time_steps = np.diff(np.unique(self.time))
        step_seconds = max(float(np.median(time_steps)), MIN_STEP_SECONDS) if len(time_steps) else DEFAULT_STEP_SECONDS
        # Rounded times also give uneven steps, so use the lower limit only if the contour has no unvoiced row.
        max_step = step_seconds * (1.5 if self.frequency.all() else 3)
        gap_indices = np.flatnonzero(np.diff(self.time) > max_step)
        gap_times = (
            np.arange(self.time[i] + step_seconds, self.time[i + 1] - step_seconds / 2, step_seconds)
            for i in gap_indices
        )
        leading_times = (
            np.arange(self.time[0] - step_seconds, -1e-9, -step_seconds) if self.time[0] > max_step else np.zeros(0)
        )
        end = duration - step_seconds / 2 if duration - self.time[-1] > max_step else 0
        times = np.concatenate([leading_times, *gap_times, np.arange(self.time[-1] + step_seconds, end, step_seconds)])
        return Contour(np.r_[self._table, np.c_[abs(times.round(6)), np.zeros(len(times)), np.ones(len(times))]])

    def to_frames(self, frame_count: int) -> np.ndarray:
        """Return the MIDI pitch at each of the first `frame_count` frames of 20 ms."""
        return self.pitches_at(np.arange(frame_count) / FRAME_RATE)


class FrameContour(Contour):
    """A contour that is stored as the result of `to_frames`, so that training can slice it without resampling."""

    def __init__(self, pitches: np.ndarray) -> None:
        self._pitches = pitches

    @cached_property
    def _table(self) -> np.ndarray:  # type: ignore[override]
        times = np.arange(len(self._pitches)) / FRAME_RATE
        return np.c_[times, midi_to_hz(self._pitches) * (self._pitches > 0), np.ones(len(times))]

    def to_frames(self, frame_count: int) -> np.ndarray:
        return self._pitches[:frame_count]


class UniformContour(Contour):
    """An evenly spaced contour that omits the time column in memory until it is accessed other than by a slice.

    Args:
        values: Rows of frequency and confidence.
        first_time, last_time: The times of the first and last row, in seconds.
    """

    def __init__(self, values: np.ndarray, first_time: float, last_time: float) -> None:
        self._values = values
        self._first_time = first_time
        self._step_seconds = (last_time - first_time) / max(len(values) - 1, 1)

    def __len__(self) -> int:
        return len(self._values)

    def __getitem__(self, index: Any) -> Any:
        is_lazy_slice = isinstance(index, slice) and "_table" not in vars(self)
        return self._build_rows(index) if is_lazy_slice else self._table[index]

    @cached_property
    def _table(self) -> np.ndarray:  # type: ignore[override]
        return self._build_rows(slice(None))

    def _build_rows(self, span: slice) -> np.ndarray:
        times = self._first_time + self._step_seconds * np.arange(*span.indices(len(self)))
        return np.c_[times.round(4), self._values[span]]
