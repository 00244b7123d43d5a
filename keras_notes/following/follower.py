"""Live score following."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import product

from keras_notes.core.errors import LabelError
from keras_notes.core.files import StrPath
from keras_notes.core.metre import Metre
from keras_notes.core.notes import Notes
from keras_notes.core.score import ScoreStructure
from keras_notes.following.beam_search import BeamSearch
from keras_notes.following.selections import Selection, list_selections, load_score
from keras_notes.runtime.decoding import Event

MAX_SELECTION_COUNT = 40  # limits the time of a note while the part is unknown
COST_DECAY = 0.9  # per note
INITIAL_COST = 2.5  # for each level of `Selection.depth`, and twice that for a transposition
MAX_COST_DIFFERENCE = 16  # from the best candidate; a candidate beyond it is dropped
RESTART_COST, MIN_RESTART_NOTE_COUNT = 22, 16  # dropped candidates restart if the best one exceeds this cost


@dataclass(frozen=True)
class Position:
    """The score position of the most recently played onset.

    Args:
        time: The onset's time in the stream, in seconds.
        quarter: Quarter notes from the start of the first bar, as if that were full.
        bar: The bar number; 0 for a pickup bar.
        beat: The beat within that bar, counted from 1.
        tempo: The performed tempo in beats per minute; in 6/8, a beat is a dotted quarter.

    Example:
        >>> follower = kn.Follower(kn.Notes.load("examples/scores/ode_to_joy.musicxml"))
        >>> follower.push([kn.Event("note_on", 0.5, 64, 80, 1.0)])
        Position(time=0.5, quarter=0.0, bar=1, beat=1.0, tempo=120.0)
    """

    time: float
    quarter: float
    bar: int
    beat: float
    tempo: float


@dataclass
class _Candidate:
    """The search for a performer who plays `selection` and is `transposition` semitones above it."""

    selection: Selection
    transposition: int
    search: BeamSearch
    recent_cost: float  # the sum of the notes' costs, with COST_DECAY

    def advance(self, time: float, pitch: int) -> None:
        previous_cost = self.search.total_cost
        self.search.advance(time, min(max(pitch - self.transposition, 0), 127))
        note_cost = self.search.total_cost - previous_cost + self.selection.get_prior_cost(self.transposition)
        self.recent_cost = COST_DECAY * self.recent_cost + note_cost


class Follower:
    """Tracks a performer's position in a score, tolerating mistakes, ornaments, pauses, repeats and jumps.

    The attribute `part` is the name of the part that was detected, or None for the whole score. `transposition` is 12
    or -12 while the performer is an octave above or below it, and otherwise 0.

    Args:
        score: A MIDI or MusicXML file, or the `Notes` that were loaded from one.
        part: The name of the only part to follow, or its number from 1. By default it is detected.
        bars: The first and the last bar number to follow, such as (1, 8).

    Example:
        >>> samples, rate = soundfile.read("examples/clips/ode_to_joy.flac")
        >>> stream, follower = kn.Stream("piano", rate), kn.Follower("examples/scores/ode_to_joy.musicxml")
        >>> follower.push(stream.push(samples)).bar
        4
    """

    def __init__(self, score: StrPath | Notes, *, part: str | None = None, bars: tuple[int, int] | None = None) -> None:
        notes = load_score(score, part, bars)
        assert notes.structure
        self._structure, self._selections = notes.structure, list_selections(notes)[:MAX_SELECTION_COUNT]
        self.reset()

    def reset(self) -> None:
        """Reset the search to before the start of the score."""
        self._candidates: list[_Candidate] = []  # the first is the whole score, at its written pitch
        self._start_candidates(0)
        self.position: Position | None = None
        self.part: str | None = None
        self.transposition = 0

    def push(self, events: Iterable[Event]) -> Position | None:
        """Process a stream's `events`, and return the latest position, or None if playing has not started."""
        note_onsets = sorted((event.time, round(event.pitch)) for event in events if event.kind == "note_on")
        for time, pitch in note_onsets:
            if not (0 <= pitch <= 127 and math.isfinite(time)):
                raise LabelError(f"expected a finite time and a pitch from 0 to 127, but got {time} and {pitch}")
            self._advance_candidates(time, pitch)
        candidate = min(self._candidates, key=lambda candidate: candidate.recent_cost)
        hypothesis = candidate.search.hypotheses[0]
        if note_onsets and hypothesis["onset_index"] >= 0 and (self.position or hypothesis["is_match"]):
            quarter = float(candidate.selection.onsets.written_quarters[hypothesis["onset_index"]])
            bar, beat, quarters_per_beat = quarter_to_bar_and_beat(self._structure, quarter)
            score_tempo = self._structure.find_tempi(quarter + 1e-3)
            tempo = float(score_tempo / quarters_per_beat / math.exp(hypothesis["log_slowdown"]))
            self.position = Position(float(hypothesis["onset_time"]), quarter, bar, beat, round(tempo, 1))
            self.part, self.transposition = candidate.selection.name, candidate.transposition
        return self.position

    def _start_candidates(self, cost: float) -> None:
        """Start a search for each selection and octave that has none. `cost` is the lowest current one."""
        active_keys = {(candidate.selection, candidate.transposition) for candidate in self._candidates}
        for selection, shift in product(self._selections, (0, -12, 12)):
            if (selection, shift) not in active_keys:
                initial_cost = cost + INITIAL_COST * (selection.depth + 2 * bool(shift))
                self._candidates.append(_Candidate(selection, shift, BeamSearch(selection.onsets), initial_cost))
        self._notes_since_start = 0

    def _advance_candidates(self, time: float, pitch: int) -> None:
        for candidate in self._candidates:
            candidate.advance(time, pitch)
        min_cost = min(candidate.recent_cost for candidate in self._candidates)
        self._candidates[1:] = [c for c in self._candidates[1:] if c.recent_cost < min_cost + MAX_COST_DIFFERENCE]
        self._notes_since_start += 1
        if min_cost > RESTART_COST and self._notes_since_start >= MIN_RESTART_NOTE_COUNT:
            self._start_candidates(min_cost)


def quarter_to_bar_and_beat(structure: ScoreStructure, quarter: float) -> tuple[int, float, float]:
    """Return the bar number, the beat (from 1) and the quarter notes per beat at position `quarter`."""
    bar = structure.find_bars(quarter + 1e-3)
    beat_quarters = Metre(int(bar["numerator"]), int(bar["denominator"])).quarters_per_beat
    return int(bar["number"]), round(1 + max(quarter - float(bar["quarter"]), 0) / beat_quarters, 3), beat_quarters
