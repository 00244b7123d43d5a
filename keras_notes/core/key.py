"""Keys, and the spelling of pitches on the line of fifths."""

import re
from dataclasses import dataclass

from keras_notes.core.errors import OptionError

type Spelling = tuple[str, int, int]  # a letter, its alteration and its octave

_LETTERS_BY_FIFTHS = "FCGDAEB"
_KEY_PATTERN = r"([a-g])[ -]?(#|♯|sharp|b|♭|flat|)[ -]*(major|maj|minor|min|m|)"
_ALTERATIONS = {"#": 1, "♯": 1, "sharp": 1, "b": -1, "♭": -1, "flat": -1, "": 0}


@dataclass(frozen=True)
class Key:
    sharps: int  # negative for flats
    is_minor: bool = False

    @staticmethod
    def parse(text: object) -> Key:
        """Parse `text`, a key name such as "Bb major", "f# minor", "Am" or "Eb". The default mode is major."""
        match = re.fullmatch(_KEY_PATTERN, str(text).strip().lower())
        if not match:
            raise OptionError(f"expected a key such as G, Bb major, F# minor or Am, but got {text!r}")
        is_minor = match[3].startswith("min") or str(text).strip().endswith("m")  # AM is major
        sharps = spelling_to_fifths(match[1].upper(), _ALTERATIONS[match[2]]) - 3 * is_minor
        if abs(sharps) > 7:
            enharmonic_key = Key(sharps - (12 if sharps > 0 else -12), is_minor)
            raise OptionError(f"the key {text!r} has no signature; write it as {enharmonic_key}")
        return Key(sharps, is_minor)

    def __str__(self) -> str:
        letter, alteration = _fifths_to_spelling(self.sharps + 3 * self.is_minor)
        return f"{letter}{'#' * alteration}{'b' * -alteration} {'minor' if self.is_minor else 'major'}"

    def get_alteration(self, letter: str) -> int:
        """Return the key signature's alteration of `letter`, in semitones."""
        return (self.sharps + 6 - _LETTERS_BY_FIFTHS.index(letter)) // 7


def normalise_sharps(sharps: int) -> int:
    """Return `sharps`, or its enharmonic equivalent if it exceeds seven sharps or flats."""
    return sharps if abs(sharps) <= 7 else (sharps + 6) % 12 - 6


def compute_key_shift(sharps: int, fifths: int) -> int:
    """Return `fifths`, or its enharmonic equivalent if it would move the key `sharps` beyond seven accidentals."""
    return normalise_sharps(sharps + fifths) - sharps


def spell_pitch(pitch: int, fifths: int) -> Spelling:
    """Spell `pitch` at `fifths` on the line of fifths, respelling it if it needs a triple sharp or flat."""
    letter, alteration = _fifths_to_spelling(fifths if -15 <= fifths <= 19 else (fifths + 3) % 12 - 3)
    return letter, alteration, (pitch - alteration) // 12 - 1


def spelling_to_fifths(letter: str, alteration: int) -> int:
    """Convert `letter` and `alteration` to an index on the line of fifths, where C is 0, G is 1 and F is -1."""
    return _LETTERS_BY_FIFTHS.index(letter) - 1 + 7 * alteration


def _fifths_to_spelling(fifths: int) -> tuple[str, int]:
    alteration, letter_index = divmod(fifths + 1, 7)
    return _LETTERS_BY_FIFTHS[letter_index], alteration
