"""Chord symbols: their labels in Harte's syntax, their spelling in a key, and their text."""

import math
import re
from dataclasses import dataclass, replace
from typing import NamedTuple

from keras_notes.core.errors import LabelError
from keras_notes.core.key import Key, spell_pitch, spelling_to_fifths


class ChordQuality(NamedTuple):
    intervals: tuple[int, ...]  # semitones above the root; the first three are the triad
    musicxml_kind: str
    suffix: str  # printed after the root


NO_CHORD = "N"
QUALITIES = {
    "maj": ChordQuality((0, 4, 7), "major", ""),
    "7": ChordQuality((0, 4, 7, 10), "dominant", "7"),
    "maj7": ChordQuality((0, 4, 7, 11), "major-seventh", "maj7"),
    "min": ChordQuality((0, 3, 7), "minor", "m"),
    "min7": ChordQuality((0, 3, 7, 10), "minor-seventh", "m7"),
    "sus2": ChordQuality((0, 2, 7), "suspended-second", "sus2"),
    "sus4": ChordQuality((0, 5, 7), "suspended-fourth", "sus4"),
    "dim": ChordQuality((0, 3, 6), "diminished", "dim"),
    "hdim7": ChordQuality((0, 3, 6, 10), "half-diminished", "m7b5"),
    "dim7": ChordQuality((0, 3, 6, 9), "diminished-seventh", "dim7"),
    "aug": ChordQuality((0, 4, 8), "augmented", "aug"),
}

_LABEL_PATTERN = re.compile(rf"{NO_CHORD}|[A-G](#{{0,2}}|b{{1,2}}):({'|'.join(QUALITIES)})")
# By triad, the flattest root on the line of fifths, relative to the key signature. In C major: Db, Ebm and Fdim.
_FLATTEST_ROOTS: dict[tuple[int, ...], int] = {(0, 3, 7): -3, (0, 3, 6): -1}
_DEFAULT_FLATTEST_ROOT = -5
_COMMON_ROOTS = range(-6, 11)  # Gb to A#


@dataclass(frozen=True, slots=True)
class ChordSymbol:
    """A chord and its time span.

    Args:
        onset, offset: In seconds.
        label: A root and a quality in Harte's syntax, such as "Bb:min7", or "N" for no chord. The qualities are
            maj, 7, maj7, min, min7, sus2, sus4, dim, hdim7, dim7 and aug.

    Example:
        >>> chord = kn.ChordSymbol(0.0, 2.0, "Bb:min7")
        >>> chord.text, chord.transpose(2).label
        ('Bbm7', 'C:min7')
    """

    onset: float
    offset: float
    label: str

    def __post_init__(self) -> None:
        if not 0 <= self.onset <= self.offset < math.inf:
            raise LabelError(f"expected 0 <= onset <= offset, but onset is {self.onset} and offset is {self.offset}")
        if not isinstance(self.label, str) or not _LABEL_PATTERN.fullmatch(self.label):
            raise LabelError(
                f"expected a chord label such as 'Bb:min7' or 'N', but got {self.label!r}; "
                f"the qualities are {', '.join(QUALITIES)}"
            )

    @property
    def root(self) -> tuple[str, int] | None:
        """The root's letter and its alteration in semitones; None for no chord."""
        name = self.label.partition(":")[0]
        return None if name == NO_CHORD else (name[0], name.count("#") - name.count("b"))

    @property
    def quality(self) -> str | None:
        """The label's part after the colon; None for no chord."""
        return self.label.partition(":")[2] or None

    @property
    def musicxml_kind(self) -> str:
        return QUALITIES[self.quality].musicxml_kind if self.quality else "none"

    @property
    def text(self) -> str:
        """The symbol as a lead sheet prints it, in ASCII: "Bbm7", or "N.C." for no chord."""
        return self.label.partition(":")[0] + QUALITIES[self.quality].suffix if self.quality else "N.C."

    def transpose(self, semitones: int, key: Key | None = None) -> ChordSymbol:
        """Return the chord `semitones` higher, spelled in `key`, the key after the transposition (default: C major)."""
        if not self.root or not self.quality:
            return self
        pitch_class = 7 * spelling_to_fifths(*self.root) + semitones
        return replace(self, label=format_label(pitch_class, self.quality, key or Key(0)))


def format_label(root_pitch: int, quality: str, key: Key) -> str:
    """Return the label of the chord on `root_pitch`, a MIDI number or a pitch class, with its root spelled in `key`."""
    min_fifths = key.sharps + _FLATTEST_ROOTS.get(QUALITIES[quality].intervals[:3], _DEFAULT_FLATTEST_ROOT)
    fifths = min_fifths + (7 * root_pitch - min_fifths) % 12
    is_diatonic = -1 <= fifths - key.sharps <= 5
    if not is_diatonic and fifths not in _COMMON_ROOTS:
        fifths += 12 if fifths < 0 else -12
    letter, alteration, _ = spell_pitch(root_pitch, fifths)
    return f"{letter}{'#' * alteration}{'b' * -alteration}:{quality}"
