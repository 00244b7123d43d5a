"""Selection of the clefs and octave signs that minimise a staff's ledger lines."""

from typing import NamedTuple

import numpy as np

from keras_notes.analysis.search import decode_viterbi
from keras_notes.core.metre import BEAT_STEPS
from keras_notes.notation.symbols import Bar, Notehead, Symbol


class _State(NamedTuple):
    clef: str
    octave_shift: int
    middle_line: int  # the diatonic number of the pitch on it, with C0 as 0
    chord_cost: float  # for each chord under its octave sign


_STATES = (
    _State("treble", 0, 34, 0),
    _State("bass", 0, 22, 0),
    _State("treble", 1, 41, 1.5),
    _State("bass", -1, 15, 6),  # pianists read low ledger lines more easily than high ones
)
# Costs are in the unit of `_compute_ledger_costs`, in which a note on the third ledger line costs about 3.
CLEF_CHANGE_COST, SINGLE_STAFF_CLEF_CHANGE_COST = 14.0, 42.0
MAX_SINGLE_STAFF_CHORD_COST = 20.0  # limits the effect of a false note in a melody
MID_BAR_COST = 8.0  # added for a clef change within a bar
OCTAVE_SIGN_COST = 8.0  # for its start, and again for its end
TIE_COST = 25.0  # added for any change within a tie
OTHER_CLEF_COST = 0.3  # per beat in another clef than the staff's default
OCTAVE_BEAT_COST = 1.0  # per beat under an octave sign


class _Segment(NamedTuple):
    """Symbols that have the same clef and octave sign."""

    bar: Bar
    symbols: list[Symbol]
    is_bar_start: bool


def assign_clefs(bars: list[Bar], default_clef: str | None, allows_octave_signs: bool) -> None:
    """Set the clefs of `bars`, and each symbol's `octave_shift`.

    `default_clef` is preferred. If it is None, as for a single staff, clefs change rarely and only at bar lines.
    """
    states = _STATES if allows_octave_signs else _STATES[:2]
    segments = [segment for bar in bars for segment in _split_bar(bar, default_clef is not None)]
    clefs, shifts = np.array([s.clef for s in states]), np.array([s.octave_shift for s in states])
    segment_beats = [(s.symbols[-1].start + s.symbols[-1].length - s.symbols[0].start) / BEAT_STEPS for s in segments]
    costs = _compute_ledger_costs(segments, states, np.inf if default_clef else MAX_SINGLE_STAFF_CHORD_COST)
    clef_costs = (clefs != (default_clef or "treble")) * (OTHER_CLEF_COST if default_clef else 0.01)
    costs += np.outer(segment_beats, clef_costs + OCTAVE_BEAT_COST * abs(shifts))
    costs[0] += OCTAVE_SIGN_COST * abs(shifts)

    is_clef_change, is_change = clefs[:, None] != clefs, 1 - np.eye(len(states))
    change_costs = (CLEF_CHANGE_COST if default_clef else SINGLE_STAFF_CLEF_CHANGE_COST) * is_clef_change
    change_costs += OCTAVE_SIGN_COST * abs(shifts[:, None] - shifts)
    transitions = {
        (is_bar_start, is_tied): -change_costs
        - MID_BAR_COST * (not is_bar_start) * is_clef_change
        - TIE_COST * is_tied * is_change
        for is_bar_start in (False, True)
        for is_tied in (False, True)
    }
    path = decode_viterbi(
        -costs, (transitions[s.is_bar_start, any(symbol.ends_tie for symbol in s.symbols)] for s in segments[1:])
    )
    for (bar, symbols, is_bar_start), state_index in zip(segments, path.tolist(), strict=True):
        state = states[state_index]
        if is_bar_start:
            bar.clef = state.clef
        elif state.clef != bar.final_clef:
            bar.clef_changes[symbols[0].start] = state.clef
        for symbol in symbols:
            symbol.octave_shift = state.octave_shift


def _split_bar(bar: Bar, allows_changes: bool) -> list[_Segment]:
    """Split `bar` before each untied note that starts a beat and a beam, if `allows_changes` and it has one voice."""
    if len(bar.voices) > 1 or not allows_changes:
        return [_Segment(bar, [symbol for voice in bar.voices for symbol in voice], True)]
    segments = [_Segment(bar, bar.voices[0][:1], True)]
    for symbol in bar.voices[0][1:]:
        if symbol.heads and not (symbol.start % BEAT_STEPS or symbol.ends_tie) and symbol.beams[:1] in ([], ["begin"]):
            segments.append(_Segment(bar, [], False))
        segments[-1].symbols.append(symbol)
    return segments


def _get_diatonic_number(head: Notehead) -> int:
    return "CDEFGAB".index(head.spelling[0]) + 7 * head.spelling[2]


def _compute_ledger_costs(segments: list[_Segment], states: tuple[_State, ...], max_chord_cost: float) -> np.ndarray:
    """Return a (segment, state) matrix of costs for the lowest and the highest note of each chord."""
    rows = [
        (index, _get_diatonic_number(symbol.heads[0]), _get_diatonic_number(symbol.heads[-1]))
        for index, segment in enumerate(segments)
        for symbol in segment.symbols
        if symbol.heads
    ]
    segment_indices, lowest, highest = np.array(rows, int).reshape(-1, 3).T
    middle_lines = np.array([state.middle_line for state in states])
    # In lines and spaces beyond the outer lines. Up to two ledger lines are nearly free.
    distances = (np.stack([highest[:, None] - middle_lines, middle_lines - lowest[:, None]]) - 4).clip(0)
    chord_costs = (0.05 * distances + (distances - 4).clip(0) ** 1.5).sum(axis=0)
    chord_costs = (chord_costs + [state.chord_cost for state in states]).clip(max=max_chord_cost)
    costs = np.zeros((len(segments), len(states)))
    np.add.at(costs, segment_indices, chord_costs)
    return costs
