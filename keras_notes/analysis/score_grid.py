"""The rhythm of notes whose bars and tempo map are known: from a score, a MIDI file or a beat tracker."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from keras_notes.analysis import quantisation
from keras_notes.analysis.rhythm import Rhythm
from keras_notes.core.metre import BEAT_STEPS, QUINTUPLET_STEPS, Metre
from keras_notes.core.note_array import NoteArray
from keras_notes.core.options import WriteOptions
from keras_notes.core.score import ScoreStructure

MIN_TEMPO_MARK_BEATS = 3  # a tempo held for fewer beats is rubato, and has no printed tempo mark
MIN_TEMPO_MARK_CHANGE = 0.03


class TempoChange(NamedTuple):
    step: int
    quarters_per_minute: float
    is_printed: bool


@dataclass(frozen=True, eq=False)
class ScoreGrid:
    bars: np.ndarray  # of BAR_DTYPE, without the lead-in, and with split bars joined
    metres: list[Metre]
    first_beats: np.ndarray  # the index of each bar's first beat
    beat_quarters: np.ndarray  # each beat's position in the structure

    @staticmethod
    def from_structure(structure: ScoreStructure, end_quarter: float) -> ScoreGrid:
        """Build the beat grid of `structure`, extending the beats of its last bar to `end_quarter`."""
        bars, bar_lengths = join_split_bars(structure.bars[structure.lead_in_bar_count :])
        metres = [Metre(*time_signature) for time_signature in bars[["numerator", "denominator"]].tolist()]
        metres = [
            metre if abs((length / metre.quarters_per_beat + 0.5) % 1 - 0.5) < 1e-3 else metre.resize(length)
            for metre, length in zip(metres, bar_lengths.tolist(), strict=True)
        ]
        bar_lengths[-1] = max(bar_lengths[-1], end_quarter - bars["quarter"][-1])
        beat_lengths = np.array([metre.quarters_per_beat for metre in metres])
        beat_counts = np.ceil(bar_lengths / beat_lengths - 1e-3).astype(int).clip(1)
        first_beats = np.cumsum(beat_counts) - beat_counts
        beat_counts[-1] += 1  # the end of the last beat
        origin_quarters = np.repeat(bars["quarter"] - first_beats * beat_lengths, beat_counts)
        beat_quarters = origin_quarters + np.repeat(beat_lengths, beat_counts) * np.arange(len(origin_quarters))
        return ScoreGrid(bars, metres, first_beats, beat_quarters)

    def quarters_to_beats(self, quarters: np.ndarray) -> np.ndarray:
        return np.interp(quarters, self.beat_quarters, np.arange(len(self.beat_quarters)))

    def steps_to_quarters(self, steps: np.ndarray) -> np.ndarray:
        return np.interp(steps / BEAT_STEPS, np.arange(len(self.beat_quarters)), self.beat_quarters)

    def quantise_notes(
        self, notes: NoteArray, structure: ScoreStructure, options: WriteOptions
    ) -> tuple[Rhythm, tuple[float, float] | None, list[TempoChange]]:
        """Return the rhythm of `notes`, which have the column `quarter`, its removed swing, and the tempo changes."""
        beats, beat_times = self.quarters_to_beats(notes.quarter), structure.quarters_to_seconds(self.beat_quarters)
        beat_seconds = np.diff(beat_times)[beats.astype(int).clip(max=len(beat_times) - 2)]
        metre_ids = {metre: index for index, metre in enumerate(dict.fromkeys(self.metres))}
        bar_indices = np.searchsorted(self.first_beats, beats, "right") - 1
        note_metre_ids = np.array([metre_ids[metre] for metre in self.metres])[bar_indices]
        is_simple = np.array([not metre.is_compound for metre in metre_ids])[note_metre_ids]
        swing = structure.swing
        if not structure.musicxml:
            beats = beats - quantisation.estimate_latency(beats, beat_seconds) / beat_seconds
            if swing := swing or quantisation.estimate_swing(beats[is_simple]):
                beats = np.where(is_simple, quantisation.convert_swing(beats, *swing), beats)
        steps = np.zeros(len(notes), int)
        for metre, metre_id in metre_ids.items():
            grid_steps = options.get_grid_steps(metre)
            if options.triplets and not options.shortest and not metre.is_compound:
                grid_steps = sorted({*grid_steps, *QUINTUPLET_STEPS})
            for part_index in set(notes.part_indices[note_metre_ids == metre_id].tolist()):
                mask = (note_metre_ids == metre_id) & (notes.part_indices == part_index)
                steps[mask] = quantisation.quantise_beats(
                    beats[mask], beat_seconds[mask], grid_steps, metre.is_compound
                )
        first_change, *other_changes = tempo_changes = self.list_tempo_changes(structure, int(steps.min()))
        tempo = first_change.quarters_per_minute / self.metres[0].quarters_per_beat
        if other_changes and not first_change.is_printed and not structure.musicxml:
            tempo = 60 / float(np.median(beat_seconds))
        return Rhythm(self.metres[0], tempo, steps, beat_times), swing, tempo_changes

    def list_tempo_changes(self, structure: ScoreStructure, first_step: int) -> list[TempoChange]:
        """Return the tempo of `structure` at the first onset, `first_step`, and each later tempo change.

        If that onset is in the first bar, its tempo also applies to the preceding rest.
        """
        first_bar_step = BEAT_STEPS * int(self.first_beats[self.first_beats * BEAT_STEPS <= first_step][-1])
        steps = np.rint(BEAT_STEPS * self.quarters_to_beats(structure.tempi[:, 0])).astype(int)
        steps[steps <= first_step * (not first_bar_step)] = 0
        tempo_by_step = dict(zip(steps.tolist(), structure.tempi[:, 1].tolist(), strict=True))
        tempo_by_step = {0: structure.tempi[0, 1]} | tempo_by_step
        changes, printed_tempo, previous_step = [], 0.0, 0
        for (step, tempo), next_step in zip(tempo_by_step.items(), [*list(tempo_by_step)[1:], np.inf], strict=True):
            has_min_duration = next_step - step >= MIN_TEMPO_MARK_BEATS * BEAT_STEPS
            # The last tempo of a rubato passage has no next change, so its duration doesn't justify a tempo mark.
            is_final_rubato = (
                next_step == np.inf and step - previous_step < MIN_TEMPO_MARK_BEATS * BEAT_STEPS and step > 0
            )
            is_printed = (
                has_min_duration and not is_final_rubato and abs(printed_tempo / tempo - 1) > MIN_TEMPO_MARK_CHANGE
            )
            changes.append(TempoChange(step, tempo, is_printed))
            previous_step = step
            printed_tempo = tempo if is_printed else printed_tempo
        return changes


def join_split_bars(bars: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Merge each pair of `bars` that is one bar split by a repeat sign. Return bars and lengths in quarter notes."""
    full_lengths = 4 * bars["numerator"] / bars["denominator"]
    lengths = np.r_[np.diff(bars["quarter"]), full_lengths[-1]]
    is_kept = np.ones(len(bars), bool)
    for index in np.flatnonzero(abs(lengths[:-1] + lengths[1:] - full_lengths[:-1]) < 1e-3).tolist():
        is_kept[index + 1] = not (is_kept[index] and full_lengths[index] == full_lengths[index + 1])
    return bars[is_kept], np.r_[np.diff(bars["quarter"][is_kept]), full_lengths[-1]]
