"""The columnar representation of notes: one array for each attribute."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

DEFAULT_VELOCITY = 80
ROW_COLUMNS = ("onset", "offset", "pitch", "velocity")  # those that batches and packs store, as rows
TIME_COLUMNS = ("onset", "offset", "release")
DEVIATION_STEPS = 40  # per semitone

type OptionalColumn = Any  # an array, or None if the notes don't have that column


@dataclass(frozen=True, eq=False)
class NoteArray:
    """Columns of equal length. Indexing with a slice, a mask or indices selects notes. No method modifies a column."""

    onset: np.ndarray  # seconds; negative for a note that began before its clip
    offset: np.ndarray
    pitch: np.ndarray  # MIDI numbers as floats, at sounding pitch
    velocity: np.ndarray  # 0 if unknown
    confidence: OptionalColumn = None
    frequency: OptionalColumn = None  # Hz; 0 if unknown
    quarter: OptionalColumn = None  # the position in a score, as in `ScoreStructure`
    value: OptionalColumn = None  # the notated duration in quarter notes; 0 for a grace note
    fifths: OptionalColumn = None  # the spelling on the line of fifths: C is 0, G is 1, F is -1 and F# is 6
    part: OptionalColumn = None
    staff: OptionalColumn = None  # 0 is the top staff of the score
    voice: OptionalColumn = None
    release: OptionalColumn = None  # seconds; the key's release, which a pedal makes earlier than `offset`
    channel: OptionalColumn = None  # of a MIDI file: 16 * port + channel
    # `bytes` objects with an int8 for each frame from the onset: the measured pitch minus `pitch`, in DEVIATION_STEPS
    deviations: OptionalColumn = None

    @staticmethod
    def from_rows(rows: ArrayLike = ()) -> NoteArray:
        """Build a `NoteArray` from `rows` with the columns `ROW_COLUMNS`."""
        table = np.array(rows, float) if np.size(rows) else np.zeros((0, len(ROW_COLUMNS)))
        return NoteArray(**dict(zip(ROW_COLUMNS, table.T, strict=False)))

    def to_rows(self) -> np.ndarray:
        return np.stack([self.columns.get(name, np.zeros(len(self))) for name in ROW_COLUMNS], axis=1)

    @staticmethod
    def concatenate(arrays: Iterable[NoteArray]) -> NoteArray:
        """Concatenate the columns that all of `arrays` have."""
        tables = [array.columns for array in arrays]
        names = set(tables[0]).intersection(*tables)
        return NoteArray(**{name: np.concatenate([table[name] for table in tables]) for name in names})

    @property
    def columns(self) -> dict[str, np.ndarray]:
        return {name: column for name, column in vars(self).items() if column is not None}

    def __len__(self) -> int:
        return len(self.onset)

    def __getitem__(self, index: Any) -> NoteArray:
        return NoteArray(**{name: column[index] for name, column in vars(self).items() if column is not None})

    def replace(self, **columns: Any) -> NoteArray:
        return NoteArray(**(vars(self) | columns))

    @property
    def rounded_pitch(self) -> np.ndarray:
        return self.pitch.round().astype(int)

    @property
    def playback_velocity(self) -> np.ndarray:
        """The `velocity` column, with `DEFAULT_VELOCITY` where it is unknown."""
        return np.where(self.velocity > 0, self.velocity, DEFAULT_VELOCITY)

    @property
    def part_indices(self) -> np.ndarray:
        """`part`, or zeros if there is no such column."""
        return np.zeros(len(self), int) if self.part is None else self.part

    @property
    def has_fractional_pitches(self) -> bool:
        return bool(np.any(self.pitch % 1))

    def sort_by_onset(self) -> NoteArray:
        """Return the notes stably sorted by onset, then pitch."""
        return self[np.lexsort((self.pitch, self.onset))]

    def select_pitch_range(self, min_pitch: float, max_pitch: float) -> NoteArray:
        return self[(self.pitch >= min_pitch) & (self.pitch <= max_pitch)]

    def map_times(self, convert: Callable[[np.ndarray], np.ndarray]) -> NoteArray:
        """Return the notes with `convert` applied to each of `TIME_COLUMNS` that is present."""
        return self.replace(**{name: convert(self.columns[name]) for name in TIME_COLUMNS if name in self.columns})

    def shift_times(self, seconds: float) -> NoteArray:
        return self.map_times(lambda times: times + seconds)

    def limit_durations(self, max_seconds: np.ndarray | float) -> NoteArray:
        return self.replace(offset=np.minimum(self.offset, self.onset + max_seconds))

    def crop(self, start: float, seconds: float) -> NoteArray:
        """Select the notes that sound within `seconds` after `start`, with times relative to `start`."""
        notes = self[(self.onset < start + seconds) & ((self.offset > start) | (self.onset >= start))]
        return notes.map_times(lambda times: np.minimum(times - start, seconds))

    def change_speed(self, semitones: float) -> NoteArray:
        """Return the notes of the recording when it is resampled to sound `semitones` higher."""
        speed_factor = 2 ** (semitones / 12)
        return self.map_times(lambda times: times / speed_factor).replace(pitch=self.pitch + semitones)
