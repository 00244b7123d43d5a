"""A beam search for the performer's position among a score's onsets, with one step for each performed note.

Each hypothesis has a tempo and a bit mask of its chord's played notes. Costs are negative log probabilities.
"""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from keras_notes.core.score import Score

EXTRA_COST, ORNAMENT_COST = 5.5, 4.0  # a note outside the current chord; one within two semitones of it
WRONG_NOTE_COST, LATE_NOTE_COST = 5.0, 2.5  # a substitution in the next chord; a late note of the previous chord
MISS_COST = 2.6  # multiplies log1p(missed note count), as a whole hand may be omitted
CHORD_SPREAD_SECONDS = 0.05  # also groups the notes of a score that is not on a grid
MAX_LATE_COST, MAX_EARLY_COST = 3.0, 4.5  # the caps on the timing cost
JUMP_COST, BAR_JUMP_COST, INITIAL_JUMP_COST, REPEAT_COST = 19.0, 17.5, 7.0, 2.0
JUMP_THRESHOLD = 2.5  # jumps are considered if every hypothesis exceeds this cost
BEAM_THRESHOLD, MAX_JUMPS = 24.0, 2000
TEMPO_GAIN = 0.3
SMOOTHING_SECONDS = 0.1  # added to both terms of a ratio of durations, as short durations are noisy
TIMING_SCALE = 0.42  # the scale of the timing cost, in units of that ratio's log

HYPOTHESIS_DTYPE = np.dtype(
    [
        ("onset_index", np.int32),  # the index of an onset; -1 before the first
        ("cost", float),
        ("onset_time", float),  # the time of the chord's first performed note
        ("log_slowdown", float),  # log(performance seconds / score seconds)
        ("step_count", np.int32),  # the number of steps that the tempo estimate is based on
        ("played_mask", np.int64),  # a bit for each note of the chord
        ("parent", np.int32),
        ("is_match", bool),  # whether the latest note belongs to the chord
        ("is_jump", bool),
    ]
)


@dataclass(frozen=True)
class ScoreOnsets:
    """A score's distinct onsets (chords or single notes). Arrays indexed with -1 give the state before the start."""

    score: Score  # with its repeats unfolded
    onset_indices: np.ndarray  # for each note of `score`
    quarters: np.ndarray
    written_quarters: np.ndarray  # the same positions in the score as it is written
    seconds: np.ndarray
    note_bits: np.ndarray  # (onsets, pitches): the note's bit in its chord's mask, or 0
    note_offsets: np.ndarray  # the number of notes before each onset
    jump_costs: np.ndarray
    alternatives: dict[int, list[int]]  # the onsets that follow this one if a repeat is omitted or played once more
    indices_by_pitch: list[np.ndarray]

    @classmethod
    def from_score(cls, score: Score) -> ScoreOnsets:
        notes, structure = score
        quarters, onset_indices = np.unique(notes.quarter.round(4), return_inverse=True)
        if not structure.is_on_grid:
            is_chord_start = _find_chord_starts(structure.quarters_to_seconds(quarters))
            quarters, onset_indices = quarters[is_chord_start], (np.cumsum(is_chord_start) - 1)[onset_indices]
        has_pitch = np.zeros((len(quarters) + 1, 132), bool)  # padded for the neighbours of pitches 0 and 127
        has_pitch[onset_indices, notes.rounded_pitch] = True
        bit_indices = (np.cumsum(has_pitch, axis=1, dtype=np.int8) - has_pitch).clip(max=14).astype(np.int16)
        note_bits = (has_pitch << bit_indices).astype(np.int16)
        chord_sizes, bar_indices = has_pitch.sum(axis=1), structure.find_bar_indices(quarters + 1e-3)
        is_bar_start = np.diff(bar_indices, prepend=-1) > 0
        written_quarters = score.find_written_quarters(quarters)
        seconds = structure.quarters_to_seconds(quarters)
        note_offsets = np.r_[np.cumsum(chord_sizes[:-1]) - chord_sizes[:-1], 0]
        jump_costs = np.where(is_bar_start, BAR_JUMP_COST, JUMP_COST)
        indices_by_pitch = [np.flatnonzero(column) for column in has_pitch.T]
        seconds, alternatives = np.r_[seconds, seconds[0] - 1], _find_alternatives(written_quarters.tolist())
        return cls(
            score,
            onset_indices,
            quarters,
            written_quarters,
            seconds,
            note_bits,
            note_offsets,
            jump_costs,
            alternatives,
            indices_by_pitch,
        )


def _find_chord_starts(times: np.ndarray) -> np.ndarray:
    """Return a mask of the ascending `times` that are at least `CHORD_SPREAD_SECONDS` after the last selected one."""
    is_chord_start, start_time = np.zeros(len(times), bool), -np.inf
    for index, time in enumerate(times.tolist()):
        if time - start_time >= CHORD_SPREAD_SECONDS:
            is_chord_start[index], start_time = True, time
    return is_chord_start


def _find_alternatives(written_quarters: list[float]) -> dict[int, list[int]]:
    """Map each onset index to the different successors of its other occurrences in `written_quarters`."""
    successors: dict[float, dict[float, int]] = {}
    for index, (quarter, next_quarter) in enumerate(pairwise(written_quarters)):
        successors.setdefault(quarter, {})[next_quarter] = index + 1
    alternatives = {
        index: [
            target
            for successor_quarter, target in successors.get(quarter, {}).items()
            if successor_quarter != next_quarter
        ]
        for index, (quarter, next_quarter) in enumerate(pairwise([*written_quarters, -1]))
    }
    return {index: targets for index, targets in alternatives.items() if targets}


class BeamSearch:
    """The state of the search. `hypotheses` is sorted by increasing cost."""

    def __init__(self, onsets: ScoreOnsets) -> None:
        self.onsets = onsets
        self.hypotheses = np.zeros(1, HYPOTHESIS_DTYPE)
        self.hypotheses["onset_index"] = -1
        self.total_cost = 0.0

    def advance(self, time: float, pitch: int) -> None:
        parents, onsets = self.hypotheses.copy(), self.onsets
        parents["parent"], parents["is_jump"] = np.arange(len(parents)), False
        pitch_onsets = onsets.indices_by_pitch[pitch]
        next_indices = np.searchsorted(pitch_onsets, parents["onset_index"], "right")
        parent_index_groups, target_index_groups = [np.arange(len(parents))], [parents["onset_index"] + 1]
        for skip in (0, 1):
            parent_indices = np.flatnonzero(next_indices + skip < len(pitch_onsets))
            parent_index_groups.append(parent_indices)
            target_index_groups.append(pitch_onsets[next_indices[parent_indices] + skip])
        origin_indices, target_indices = np.concatenate(parent_index_groups), np.concatenate(target_index_groups)
        is_valid = target_indices < len(onsets.quarters)
        successors = self._expand_forward(parents[origin_indices[is_valid]], target_indices[is_valid], time, pitch)
        candidates = np.concatenate([self._expand_same_onset(parents, time, pitch), successors])
        best_index = parents[0]["onset_index"]
        if candidates["cost"].min() > JUMP_THRESHOLD or best_index < 0 or best_index in onsets.alternatives:
            candidates = np.concatenate([candidates, self._expand_jumps(parents[0], pitch_onsets, time, pitch)])
        candidates = candidates[np.argsort(candidates["cost"], kind="stable")]
        self.total_cost += candidates["cost"][0]
        candidates["cost"] -= candidates["cost"][0]
        candidates = candidates[candidates["cost"] < BEAM_THRESHOLD]
        self.hypotheses = candidates[np.sort(np.unique(candidates["onset_index"], return_index=True)[1])]

    def _expand_same_onset(self, parents: np.ndarray, time: float, pitch: int) -> np.ndarray:
        children, note_bits, onset_indices = parents.copy(), self.onsets.note_bits, parents["onset_index"]
        note_bit, elapsed_time = note_bits[onset_indices, pitch], abs(time - parents["onset_time"])
        children["is_match"] = (note_bit > 0) & (parents["played_mask"] & note_bit == 0)
        neighbour_pitches = np.array([pitch - 2, pitch - 1, pitch, pitch + 1, pitch + 2])
        extra_note_cost = np.where(
            note_bits[onset_indices[:, None], neighbour_pitches].any(axis=1) & (onset_indices >= 0),
            ORNAMENT_COST,
            EXTRA_COST,
        )
        is_late = (
            (onset_indices > 0)
            & (note_bits[onset_indices - 1, pitch] > 0)
            & (time - parents["onset_time"] < 2 * CHORD_SPREAD_SECONDS)
        )
        spread_cost = 0.8 * np.log1p((elapsed_time / CHORD_SPREAD_SECONDS) ** 2)
        mismatch_cost = np.where(is_late, LATE_NOTE_COST, extra_note_cost)
        children["cost"] += np.where(children["is_match"], np.minimum(spread_cost, ORNAMENT_COST - 0.3), mismatch_cost)
        children["played_mask"] |= note_bit
        return children

    def _expand_forward(self, beam: np.ndarray, target: np.ndarray, time: float, pitch: int) -> np.ndarray:
        onsets, onset_indices = self.onsets, beam["onset_index"].copy()
        note_bit = onsets.note_bits[target, pitch]
        miss_count = (
            onsets.note_offsets[target] - onsets.note_offsets[onset_indices] - np.bitwise_count(beam["played_mask"])
        )
        expected_interval = (onsets.seconds[target] - onsets.seconds[onset_indices]) * np.exp(beam["log_slowdown"])
        interval = np.maximum(time - beam["onset_time"], 0)
        log_ratio = np.log((interval + SMOOTHING_SECONDS) / (expected_interval + SMOOTHING_SECONDS))
        timing_cost = 1.5 * np.log1p((log_ratio / (TIMING_SCALE + 0.8 / (1 + beam["step_count"]))) ** 2)
        timing_cost = np.minimum(timing_cost, np.where(log_ratio > 0, MAX_LATE_COST, MAX_EARLY_COST)) * (
            onset_indices >= 0
        )
        miss_cost = MISS_COST * np.log1p(miss_count.clip(0))
        beam["cost"] += timing_cost + miss_cost + 0.05 * miss_count + WRONG_NOTE_COST * (note_bit == 0)
        tempo_gain = np.maximum(TEMPO_GAIN * np.minimum(interval / 0.4, 1), 1 / (2 + beam["step_count"])) * (
            onset_indices >= 0
        )
        max_update = 0.4 + 2 / (1 + beam["step_count"])
        beam["log_slowdown"] += tempo_gain * log_ratio.clip(-max_update, max_update)
        beam["step_count"] += onset_indices >= 0
        beam["onset_index"], beam["onset_time"], beam["played_mask"], beam["is_match"] = (
            target,
            time,
            note_bit,
            note_bit > 0,
        )
        return beam

    def _expand_jumps(self, parent: np.void, pitch_onsets: np.ndarray, time: float, pitch: int) -> np.ndarray:
        """Return hypotheses that jump from `parent` to each onset with `pitch`. Nearer onsets cost less."""
        onsets, onset_index = self.onsets, int(parent["onset_index"])
        start = max(
            min(int(np.searchsorted(pitch_onsets, onset_index)) - MAX_JUMPS // 2, len(pitch_onsets) - MAX_JUMPS), 0
        )
        target_indices = pitch_onsets[start : start + MAX_JUMPS]
        jumps = np.full(len(target_indices), parent, HYPOTHESIS_DTYPE)
        costs = onsets.jump_costs[target_indices] + 0.4 * np.log1p(abs(target_indices - onset_index) / 20)
        has_paused = time - parent["onset_time"] > 1.2  # performers pause before a jump
        costs -= (JUMP_COST - INITIAL_JUMP_COST) if onset_index < 0 else 2.0 * has_paused
        jumps["cost"] = np.where(np.isin(target_indices, onsets.alternatives.get(onset_index, [])), REPEAT_COST, costs)
        jumps["onset_index"], jumps["onset_time"] = target_indices, time
        jumps["played_mask"] = onsets.note_bits[target_indices, pitch]
        jumps["is_match"], jumps["is_jump"], jumps["step_count"] = True, True, min(parent["step_count"], 3)
        return jumps
