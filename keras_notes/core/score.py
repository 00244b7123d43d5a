"""The bars and tempo map of a score or MIDI file."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from keras_notes.core.metre import Metre
from keras_notes.core.note_array import NoteArray

BAR_DTYPE = np.dtype(
    [("quarter", float), *((name, "i4") for name in ("number", "numerator", "denominator", "sharps", "is_minor"))]
)
# The score columns of a `NoteArray` as records, which is how a pack stores them.
SCORE_NOTE_DTYPE = np.dtype(
    [("quarter", float), ("value", float), *((name, "i2") for name in ("pitch", "fifths", "part", "staff", "voice"))]
)
# `shift` is the written position minus the unfolded one. A performer who omits the repeats omits `is_optional` bars.
WRITTEN_BAR_DTYPE = np.dtype([("shift", float), ("is_optional", bool)])
DEFAULT_TEMPO = 120
MIN_LEAD_IN_BARS = 0.75  # a shorter lead-in is an incomplete bar, as a whole one would need a very high tempo
START_TOLERANCE_SECONDS = 0.03  # an earlier first onset or bar line is treated as time 0


@dataclass(frozen=True, eq=False)
class ScoreStructure:
    """The `bars` (with their metres and keys) and `tempi` of a score.

    Positions are in quarter notes from the start of the first bar, with a pickup bar padded to its full length.
    """

    bars: np.ndarray  # of BAR_DTYPE
    tempi: np.ndarray  # rows of a position and the quarter notes per minute from there; the first is at 0 seconds
    title: str = ""
    musicxml: bytes = b""  # the source file; empty for MIDI, whose notes have no staff, voice or spelling
    transposition: tuple[int, int] = (0, 0)  # of the notes relative to `musicxml`, in semitones and in fifths
    has_repeats: bool = False  # whether `musicxml` is played in another order than it is written
    written_bars: np.ndarray | None = None  # if the repeats are unfolded: a record of WRITTEN_BAR_DTYPE for each bar
    is_on_grid: bool = True  # False for a free MIDI performance, whose beats and bars are meaningless
    has_key: bool = True  # False if the keys in `bars` are placeholders, so that the analysis estimates them
    is_detected: bool = False  # whether the beats are the rhythm model's
    lead_in_bar_count: int = 0  # the empty bars that only fill the time before the music
    swing: tuple[float, float] | None = None  # as in `Analysis`: the marked swing, or that of an excerpt's whole piece

    @staticmethod
    def from_beats(beat_times: np.ndarray, metres: Sequence[Metre]) -> ScoreStructure:
        """Build a structure without keys, with one bar for each of `metres`.

        `beat_times` are seconds, from the first bar line to at least the last; the first may be negative.
        """
        beat_quarters = np.repeat([m.quarters_per_beat for m in metres], [m.beat_count for m in metres])
        quarters, seconds = np.r_[0, np.cumsum(beat_quarters)], beat_times[: len(beat_quarters) + 1]
        bar_seconds = seconds[metres[0].beat_count] - seconds[0]
        lead_in_bars = seconds[0] / bar_seconds
        has_lead_in = lead_in_bars * metres[0].bar_quarters > 1 / 8
        lead_in_count = max(int(lead_in_bars + 1 - MIN_LEAD_IN_BARS), 1) if has_lead_in else 0
        metres = [metres[0]] * lead_in_count + list(metres)
        quarters += lead_in_count * metres[0].bar_quarters
        if lead_in_count > 1:  # only the opening bar is stretched; the others have the first bar's tempo
            quarters = np.r_[metres[0].bar_quarters, quarters]
            seconds = np.r_[seconds[0] - (lead_in_count - 1) * bar_seconds, seconds]
        # Time 0 is on a sixteenth note, so that a MIDI time signature can express the length of a pickup bar.
        zero_time_quarter = np.interp(0, seconds, quarters) - max(lead_in_bars, 0) * metres[0].bar_quarters
        origin_quarter = np.clip(np.rint(4 * zero_time_quarter) / 4, 0, metres[0].bar_quarters - 0.25)
        origin_quarter = origin_quarter if lead_in_bars < MIN_LEAD_IN_BARS else 0
        # A beat within half a quarter note of `origin_quarter` would turn the rounding into a tempo jump.
        is_after_origin = (quarters >= origin_quarter + 0.5) & (seconds > 0)
        is_after_origin[-1] = True
        quarters, seconds = np.r_[origin_quarter, quarters[is_after_origin]], np.r_[0, seconds[is_after_origin]]
        bar_starts = np.cumsum([0, *(metre.bar_quarters for metre in metres)])
        bar_numbers = range(int(lead_in_count > 0 or not origin_quarter) - lead_in_count, len(metres) + 1)
        bars = [
            (q, n, m.numerator, m.denominator, 0, 0) for q, n, m in zip(bar_starts, bar_numbers, metres, strict=False)
        ]
        tempi = np.c_[quarters[:-1], 60 * np.diff(quarters) / np.diff(seconds)]
        return ScoreStructure(np.array(bars, BAR_DTYPE), tempi, has_key=False, lead_in_bar_count=lead_in_count)

    @property
    def metres(self) -> list[Metre]:
        return [Metre(*pair) for pair in self.bars[["numerator", "denominator"]].tolist()]

    def find_tempi(self, quarters: np.ndarray | float) -> np.ndarray:
        """Return the quarter notes per minute at each of the positions `quarters`."""
        return self.tempi[(np.searchsorted(self.tempi[:, 0], quarters + 1e-6) - 1).clip(0), 1]

    def seconds_to_quarters(self, seconds: np.ndarray) -> np.ndarray:
        start_seconds = self.quarters_to_seconds(self.tempi[:, 0])
        indices = (np.searchsorted(start_seconds, seconds, "right") - 1).clip(0)
        return self.tempi[indices, 0] + (seconds - start_seconds[indices]) * self.tempi[indices, 1] / 60

    def quarters_to_seconds(self, quarters: np.ndarray) -> np.ndarray:
        """Convert the positions `quarters` to seconds at `tempi`, ignoring repeats."""
        start_quarters, quarter_seconds = self.tempi[:, 0], 60 / self.tempi[:, 1]
        start_seconds = np.r_[0, np.cumsum(np.diff(start_quarters) * quarter_seconds[:-1])]
        indices = (np.searchsorted(start_quarters, quarters, "right") - 1).clip(0)
        return start_seconds[indices] + (quarters - start_quarters[indices]) * quarter_seconds[indices]

    def find_bar_indices(self, quarters: np.ndarray | float) -> np.ndarray:
        return (np.searchsorted(self.bars["quarter"], quarters + 1e-6) - 1).clip(0)

    def find_bars(self, quarters: np.ndarray | float) -> np.ndarray:
        return self.bars[self.find_bar_indices(quarters)]


class Score(NamedTuple):
    """A musical score: `notes`, a `NoteArray` with the columns of `SCORE_NOTE_DTYPE`, and `structure`.

    `structure` is the `ScoreStructure` with its bars and tempi.
    """

    notes: NoteArray
    structure: ScoreStructure

    @staticmethod
    def from_records(records: np.ndarray, structure: ScoreStructure) -> Score:
        """Build a `Score` from `records` of `SCORE_NOTE_DTYPE`, with onsets and offsets from `structure.tempi`."""
        columns = {name: records[name] for name in SCORE_NOTE_DTYPE.names or ()}
        onset = structure.quarters_to_seconds(records["quarter"])
        offset = structure.quarters_to_seconds(records["quarter"] + records["value"])
        return Score(NoteArray(onset, offset, columns.pop("pitch").astype(float), 0 * onset, **columns), structure)

    def find_written_quarters(self, quarters: np.ndarray) -> np.ndarray:
        """Convert `quarters` from positions in this possibly unfolded score to written ones, rounded to 4 decimals."""
        written_bars = self.structure.written_bars
        shift_quarters = (
            0 if written_bars is None else written_bars["shift"][self.structure.find_bar_indices(quarters + 1e-3)]
        )
        return (quarters + shift_quarters).round(4)

    def to_records(self) -> np.ndarray:
        return np.rec.fromarrays([getattr(self.notes, name) for name in SCORE_NOTE_DTYPE.names or ()], SCORE_NOTE_DTYPE)
