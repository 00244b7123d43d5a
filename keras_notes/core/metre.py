"""Time signatures and their quantisation grid."""

import re
from dataclasses import dataclass

from keras_notes.core.errors import OptionError

BEAT_STEPS = 24  # grid steps per beat, which is a quarter note in 4/4 and a dotted quarter in 6/8
QUINTUPLET_STEPS = (0, 5, 10, 14, 19)  # the nearest steps; in simple time no other note is on the last four
_SYMBOLS = {"c": "4/4", "common": "4/4", "c|": "2/2", "cut": "2/2"}


@dataclass(frozen=True)
class Metre:
    numerator: int
    denominator: int

    @staticmethod
    def parse(text: object) -> Metre:
        """Parse `text`, a time signature such as "6/8", "C" or (6, 8)."""
        name = "/".join(map(str, text)) if isinstance(text, tuple | list) else str(text).strip().lower()
        match = re.fullmatch(r"([0-9]{1,2}) */ *(2|4|8|16)", _SYMBOLS.get(name, name))
        if not match or not 1 <= int(match[1]) <= 24:
            raise OptionError(
                f"expected a time signature such as 3/4 or 6/8 (1 to 24, over 2, 4, 8 or 16), but got {text!r}"
            )
        return Metre(int(match[1]), int(match[2]))

    def __str__(self) -> str:
        return f"{self.numerator}/{self.denominator}"

    @property
    def is_compound(self) -> bool:
        """True if the beat is a dotted note."""
        return self.numerator % 3 == 0 and (self.numerator > 3 or self.denominator >= 8)

    @property
    def beat_count(self) -> int:
        return self.numerator // 3 if self.is_compound else self.numerator

    @property
    def bar_steps(self) -> int:
        return self.beat_count * BEAT_STEPS

    @property
    def bar_quarters(self) -> float:
        return 4 * self.numerator / self.denominator

    @property
    def division_steps(self) -> int:
        """The number of grid steps in a beat's first subdivision: an eighth note in 4/4 or 6/8."""
        return BEAT_STEPS // (3 if self.is_compound else 2)

    @property
    def quarters_per_beat(self) -> float:
        return (12 if self.is_compound else 4) / self.denominator

    @property
    def grid_steps(self) -> list[int]:
        """The grid steps in a beat that allow an onset: 32nd notes, and in simple metre also sextuplets."""
        step_sizes = (2,) if self.is_compound else (3, 4)
        return [step for step in range(BEAT_STEPS) if any(step % step_size == 0 for step_size in step_sizes)]

    def resize(self, quarters: float) -> Metre:
        """Return the metre of an irregular bar of `quarters`, with the smallest denominator from this one's to 32."""
        denominator = self.denominator
        while denominator < 32 and abs((quarters * denominator / 4 + 0.5) % 1 - 0.5) > 1e-3:
            denominator *= 2
        return Metre(max(round(quarters * denominator / 4), 1), denominator)

    def find_nearest_class(self) -> Metre:
        """Return the member of `METRE_CLASSES` with the same subdivision and the nearest beat count."""
        candidates = (metre for metre in METRE_CLASSES if metre.is_compound == self.is_compound)
        return min(candidates, key=lambda m: (abs(m.beat_count - self.beat_count), m.denominator != self.denominator))


METRE_CLASSES = tuple(map(Metre.parse, ("4/4", "3/4", "2/4", "6/8", "2/2", "3/8", "9/8", "12/8")))
