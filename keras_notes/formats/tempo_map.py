"""Conversion between MIDI ticks and seconds, with bar lines aligned to the analysed rhythm."""

import math

import numpy as np

from keras_notes.analysis.rhythm import Rhythm
from keras_notes.analysis.score_grid import join_split_bars
from keras_notes.core.metre import BEAT_STEPS, Metre
from keras_notes.core.score import START_TOLERANCE_SECONDS, ScoreStructure

BASE_PPQ = 480  # ticks per quarter note; multiplied so that a tick lasts at most 1 ms
MAX_PPQ = 68 * BASE_PPQ  # the header field has 15 bits
TEMPO_RANGE_US = (62_500, 0xFFFFFF)  # per quarter note: 960 bpm, near the limit of DAWs, and the 3-byte maximum


class TempoMap:
    """The tempo changes and time signatures of a MIDI file.

    Args:
        quarters: The start of each tempo, in quarter notes from the start of the file.
        tempi: In microseconds per quarter note.
        time_signatures: Pairs of a start in quarter notes and a metre.
        origin: The quarter notes from the start of the file to the score's first bar line.
    """

    def __init__(
        self, quarters: np.ndarray, tempi: np.ndarray, time_signatures: list[tuple[float, Metre]], origin: float
    ) -> None:
        self.tempi, self.time_signatures, self._origin = np.rint(tempi).astype(int), time_signatures, origin
        self.ticks_per_quarter = min(BASE_PPQ * math.ceil(self.tempi.max() / 1000 / BASE_PPQ), MAX_PPQ)
        self.ticks = np.rint(quarters * self.ticks_per_quarter).astype(int)
        # Computed from the rounded tempi, to match what a MIDI reader computes.
        self._seconds = np.r_[0, np.cumsum(np.diff(self.ticks) * self.tempi[:-1])] / (1e6 * self.ticks_per_quarter)

    @staticmethod
    def from_structure(structure: ScoreStructure) -> TempoMap:
        """Build a map from the tempi and metres of `structure`. A pickup or irregular bar gets a resized metre."""
        start_quarter, (bars, bar_lengths) = structure.tempi[0, 0], join_split_bars(structure.bars)
        bar_lengths[0] -= start_quarter * (len(bars) > 1)
        time_signatures: list[tuple[float, Metre]] = []
        for (quarter, *metre_fields), length in zip(
            bars[["quarter", "numerator", "denominator"]].tolist(), bar_lengths, strict=True
        ):
            metre = Metre(*metre_fields).resize(length)
            if not time_signatures or metre != time_signatures[-1][1]:
                time_signatures.append((max(quarter - start_quarter, 0), metre))
        tempi = (6e7 / structure.tempi[:, 1]).clip(1, TEMPO_RANGE_US[1])
        return TempoMap(structure.tempi[:, 0] - start_quarter, tempi, time_signatures, -start_quarter)

    @staticmethod
    def from_rhythm(rhythm: Rhythm) -> TempoMap:
        """Build a map with one tempo per beat of `rhythm`.

        The lead-in is whole bars, or one short bar if whole bars would need a tempo outside `TEMPO_RANGE_US`.
        """
        metre = rhythm.metre
        first_step = int(rhythm.steps[0]) if len(rhythm.steps) else 0
        start_time = float(rhythm.steps_to_seconds(np.array(first_step)))
        beat_indices = np.arange(first_step // BEAT_STEPS + 1, len(rhythm.beat_times))
        step_quarters = metre.quarters_per_beat / BEAT_STEPS
        quarter_seconds = 60 / rhythm.tempo / metre.quarters_per_beat
        pickup_quarters, bar_quarters = first_step * step_quarters, metre.bar_steps * step_quarters  # in quarter notes
        time_signatures = [(0.0, metre)]
        if start_time < START_TOLERANCE_SECONDS and not first_step:
            lead_in_quarters = 0.0
        else:
            lead_in_quarters = pickup_quarters + bar_quarters * max(
                round((start_time / quarter_seconds - pickup_quarters) / bar_quarters), not first_step
            )
            if start_time / lead_in_quarters * 1e6 < TEMPO_RANGE_US[0]:
                remaining_quarters = -first_step % metre.bar_steps * step_quarters
                sixteenth_count = max(
                    math.ceil(4 * remaining_quarters + (start_time >= START_TOLERANCE_SECONDS) * 1e-6), 1
                )
                lead_in_quarters = sixteenth_count / 4 - remaining_quarters
                time_signatures = [(0.0, Metre(sixteenth_count, 16)), (sixteenth_count / 4, metre)]
        origin_quarters = lead_in_quarters - pickup_quarters
        quarters, seconds = origin_quarters + beat_indices * BEAT_STEPS * step_quarters, rhythm.beat_times[beat_indices]
        if lead_in_quarters:
            quarters, seconds = np.r_[lead_in_quarters, quarters], np.r_[start_time, seconds]
        tempi = (np.diff(seconds, prepend=0) / np.diff(quarters, prepend=0) * 1e6).clip(*TEMPO_RANGE_US)
        return TempoMap(np.r_[0, quarters[:-1]], tempi, time_signatures, origin_quarters)

    def seconds_to_ticks(self, seconds: np.ndarray) -> np.ndarray:
        extrapolated_ticks = (seconds - self._seconds[-1]).clip(0) * 1e6 * self.ticks_per_quarter / self.tempi[-1]
        return np.rint(np.interp(seconds, self._seconds, self.ticks) + extrapolated_ticks).astype(int)

    def quarters_to_ticks(self, quarters: np.ndarray) -> np.ndarray:
        """Convert `quarters`, measured from the score's first bar line, to ticks from the start of the file."""
        return np.rint((self._origin + quarters).clip(0) * self.ticks_per_quarter).astype(int)

    def ticks_to_seconds(self, ticks: np.ndarray) -> np.ndarray:
        extrapolated_seconds = (ticks - self.ticks[-1]).clip(0) * self.tempi[-1] / (1e6 * self.ticks_per_quarter)
        return np.interp(ticks, self.ticks, self._seconds) + extrapolated_seconds
