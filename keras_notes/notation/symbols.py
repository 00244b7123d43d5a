"""The contents of one bar of a staff."""

from dataclasses import dataclass, field
from fractions import Fraction

from keras_notes.core.key import Spelling


@dataclass
class Notehead:
    note_index: int
    spelling: Spelling
    has_accidental: bool = False
    drum_key: int | None = None


@dataclass
class Symbol:
    """A note, a chord or, if `heads` is empty, a rest."""

    start: int  # steps from its bar line
    length: int
    notated_quarters: Fraction  # duration in quarter notes, before the tuplet ratio is applied
    heads: list[Notehead]
    tuplet: int  # 3 or 5 if its beat is divided into a triplet or a quintuplet, and otherwise 0
    ends_tie: bool = False
    starts_tie: bool = False
    graces: list[Notehead] = field(default_factory=list)
    beams: list[str] = field(default_factory=list)
    is_staccato: bool = False
    octave_shift: int = 0  # 1 under 8va and -1 under 8vb; `heads` keep their octaves


@dataclass
class Bar:
    voices: list[list[Symbol]]
    clef: str = "treble"  # at its start
    clef_changes: dict[int, str] = field(default_factory=dict)  # by `Symbol.start`; only in a bar with one voice

    @property
    def final_clef(self) -> str:
        return next(reversed(self.clef_changes.values()), self.clef)
