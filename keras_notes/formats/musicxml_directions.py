"""The MusicXML directions of a `PartLayout`: dynamics, pedal marks and octave signs."""

from bisect import bisect_right
from collections import defaultdict
from itertools import groupby
from typing import NamedTuple

from keras_notes.notation.layout import PartLayout, ScoreLayout
from keras_notes.notation.symbols import Bar, Symbol


class Direction(NamedTuple):
    step: int  # from its bar line; it may be the end of the bar
    content: str  # of <direction-type>


def format_direction(content: str, staff: int, offset_divisions: int = 0, placement: str = "below") -> str:
    offset_xml = f'<offset sound="yes">{offset_divisions}</offset>' * bool(offset_divisions)
    return (
        f'<direction placement="{placement}"><direction-type>{content}</direction-type>'
        f"{offset_xml}<staff>{staff + 1}</staff></direction>"
    )


def list_directions(score: ScoreLayout, part: PartLayout, bars: range) -> dict[tuple[int, int], list[Direction]]:
    """Return the sorted dynamics and pedal marks of `part` by (staff, bar index). Pedals are clipped to `bars`."""
    last_line = score.bar_lines[-1]
    boundaries = [*(line.start for line in score.bar_lines), last_line.start + last_line.metre.bar_steps]
    first_step, end_step = boundaries[bars.start], boundaries[bars.stop]
    directions = defaultdict(list)

    def add_direction(staff: int, step: int, content: str, is_stop: bool = False) -> None:
        bar_index = bisect_right(boundaries, step - is_stop) - 1  # a stop on a bar line is in the bar before it
        directions[staff, bar_index].append(Direction(step - boundaries[bar_index], content))

    for step, name in part.dynamics.items():
        add_direction(0, step, f"<dynamics><{name}/></dynamics>")
    for start, end in part.pedals:  # Verovio drops the rest of a line after the type "change", so that isn't used
        if start < end_step and end > first_step:
            for step, pedal_type in ((max(start, first_step), "start"), (min(end, end_step), "stop")):
                content = f'<pedal type="{pedal_type}" line="yes" sign="no"/>'
                add_direction(len(part.staves) - 1, step, content, pedal_type == "stop")
    return {key: sorted(items, key=lambda direction: direction.step) for key, items in directions.items()}


class OctaveSigns:
    """The octave signs of a part within a range of bars.

    Readers apply a sign to the notes between its start and its stop in document order, so a sign starts before the
    first voice of a bar and stops after the voice with the last onset.
    """

    def __init__(self, part: PartLayout, bars: range) -> None:
        # Each is keyed by the `id` of a symbol or a bar.
        self._starts: dict[int, str] = {}
        self._stops: dict[int, str] = {}
        self._reversed_bars: set[int] = set()
        for staff, staff_bars in enumerate(part.staves):
            chords = [(b, s) for b in staff_bars[bars.start : bars.stop] for v in b.voices for s in v if s.heads]
            for octave_shift, group in groupby(chords, lambda chord: chord[1].octave_shift):
                if octave_shift:
                    self._add_sign(staff, octave_shift, list(group))

    def _add_sign(self, staff: int, octave_shift: int, chords: list[tuple[Bar, Symbol]]) -> None:
        (first_bar, first_symbol), (last_bar, last_symbol) = chords[0], chords[-1]
        if len(last_bar.voices) > 1:
            upper_symbol = [symbol for symbol in last_bar.voices[0] if symbol.heads][-1]
            if upper_symbol.start > last_symbol.start:
                last_symbol = upper_symbol
                self._reversed_bars.add(id(last_bar))
        if len(first_bar.voices) > 1:
            first_symbol = self.list_voices(first_bar)[0][1][0]
        # The type is the direction in which the noteheads move.
        start_type, placement = ("down", "above") if octave_shift > 0 else ("up", "below")
        for signs, symbol, sign_type in ((self._starts, first_symbol, start_type), (self._stops, last_symbol, "stop")):
            content = f'<octave-shift type="{sign_type}" size="8" number="{staff + 1}"/>'
            signs[id(symbol)] = format_direction(content, staff, placement=placement)

    def list_voices(self, bar: Bar) -> list[tuple[int, list[Symbol]]]:
        """Return the voices of `bar` with their indices, in the order in which to write them."""
        return list(enumerate(bar.voices))[:: -1 if id(bar) in self._reversed_bars else 1]

    def format_start(self, symbol: Symbol) -> str:
        return self._starts.get(id(symbol), "")

    def format_stop(self, symbol: Symbol) -> str:
        return self._stops.get(id(symbol), "")
