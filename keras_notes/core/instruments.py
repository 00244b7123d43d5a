"""Instruments by name, with their MIDI program, clef, transposition and range."""

import difflib
import re
import warnings
from dataclasses import dataclass
from typing import Literal

import numpy as np

from keras_notes.core.errors import OptionError, SkippedWarning


@dataclass(frozen=True)
class Instrument:
    name: str = "Piano"
    program: int = 0
    clef: str | None = None  # None lets the notes determine the staves and clefs
    pitch_range: tuple[int, int] = (0, 127)  # at sounding pitch
    texture: Literal["line", "double stops", "chords"] = "chords"
    semitones: int = 0  # from written to sounding pitch

    @staticmethod
    def parse(text: object) -> Instrument:
        """Return the instrument that `text` names in full or abbreviated, such as "alto sax" or "trumpet in C"."""
        name = _normalise_name(str(text))
        if name not in _INSTRUMENTS_BY_NAME:
            suggestions = [
                known_name for known_name in _INSTRUMENTS_BY_NAME if set(name.split()) & set(known_name.split())
            ]
            suggestions = difflib.get_close_matches(name, suggestions or _INSTRUMENTS_BY_NAME, cutoff=0)
            raise OptionError(
                f"expected an instrument such as clarinet, but got {text!r}; nearest: {', '.join(suggestions)}"
            )
        return _INSTRUMENTS_BY_NAME[name]

    @property
    def fifths(self) -> int:
        """The transposition from written to sounding pitch, on the line of fifths."""
        return (7 * self.semitones + 6) % 12 - 6

    def fit_to_range(self, pitches: np.ndarray) -> np.ndarray:
        """Transpose `pitches` into `pitch_range` by octaves, globally and then per note. Warn if any pitch changes."""
        min_pitch, max_pitch = self.pitch_range

        def fold_octaves(line: np.ndarray) -> np.ndarray:
            return line - 12 * ((line - min_pitch) // 12).clip(max=0) + 12 * ((max_pitch - line) // 12).clip(max=0)

        def compute_cost(shift: int) -> float:
            outlier_count = np.count_nonzero(fold_octaves(pitches + shift) != pitches + shift)
            return outlier_count + 0.02 * len(pitches) * abs(shift) / 12

        fitted_pitches = fold_octaves(pitches + min(range(-48, 49, 12), key=compute_cost))
        if moved_count := np.count_nonzero(fitted_pitches != pitches):
            message = f"moved {moved_count} of {len(pitches)} notes by octaves into the range of the {self.name}"
            warnings.warn(message, SkippedWarning, stacklevel=2)
        return fitted_pitches


def _normalise_name(name: str) -> str:
    """Return `name` in lower case, with "saxophone" for "sax", and "bb clarinet" for "Clarinet in B-flat"."""
    name = " ".join(re.sub(r"[_-]", " ", name.lower()).replace("♭", "b").split())
    name = re.sub(r"\b([a-g]) ?flat\b", r"\1b", re.sub(r"\bsax\b", "saxophone", name))
    return re.sub(r"(.*) in ([a-g]b?)$", r"\2 \1", name)


# The names, of which the first is printed, and the other fields. The first row of a program names that program.
_TABLE: dict[str, tuple] = {
    "Piano, pianoforte, grand piano, keyboard": (0,),
    "Electric Piano": (4,),
    "Harpsichord": (6,),
    "Clavichord": (7,),
    "Celesta": (8,),
    "Organ, church organ, pipe organ": (19,),
    "Electric Organ": (16,),
    "Harmonium, reed organ": (20,),
    "Accordion": (21,),
    "Harp": (46,),
    "Marimba": (12,),
    "Glockenspiel": (9, "treble", (77, 108), "chords", 24),
    "Vibraphone, vibes": (11, "treble", (53, 89)),
    "Xylophone": (13, "treble", (65, 108), "chords", 12),
    "Timpani": (47, "bass", (36, 60), "double stops"),
    "Guitar, classical guitar, acoustic guitar": (24, "treble_8vb", (38, 84)),
    "Electric Guitar": (27, "treble_8vb", (38, 88)),
    "Bass Guitar, electric bass, bass, e bass": (33, "bass", (23, 67), "double stops", -12),
    "Acoustic Bass, acoustic bass guitar": (32, "bass", (28, 67), "double stops", -12),
    "Fretless Bass": (35, "bass", (23, 67), "double stops", -12),
    "Ukulele, uke, ukelele": (24, "treble", (55, 84)),
    "Mandolin": (25, "treble", (55, 88)),
    "Banjo": (105, "treble_8vb", (48, 84)),
    "Lute": (24, "treble_8vb", (36, 79)),
    "Sitar": (104, "treble", (48, 84)),
    "Shamisen": (106, "treble", (47, 84)),
    "Koto": (107, "treble", (43, 88)),
    "Kalimba": (108, "treble", (48, 88)),
    "Dulcimer": (15, "treble", (50, 91)),
    "Steel Drum, steel pan": (114, "treble", (48, 89)),
    "Bagpipes": (109, "treble", (67, 81), "line"),
    "Shakuhachi": (77, "treble", (60, 91), "line"),
    "Violin, fiddle": (40, "treble", (55, 103), "double stops"),
    "Viola": (41, "alto", (48, 93), "double stops"),
    "Cello, violoncello": (42, "bass", (36, 84), "double stops"),
    "Double Bass, contrabass, string bass, upright bass": (43, "bass", (24, 67), "double stops", -12),
    "Flute, c flute": (73, "treble", (59, 98), "line"),
    "Piccolo": (72, "treble", (74, 108), "line", 12),
    "Alto Flute, g alto flute": (73, "treble", (55, 91), "line", -5),
    "Bass Flute": (73, "treble", (48, 84), "line", -12),
    "Recorder, soprano recorder, descant recorder": (74, "treble", (72, 98), "line", 12),
    "Alto Recorder, treble recorder": (74, "treble", (65, 91), "line"),
    "Tenor Recorder": (74, "treble", (60, 86), "line"),
    "Tin Whistle, whistle, penny whistle": (78, "treble", (74, 98), "line", 12),
    "Pan Flute": (75, "treble", (55, 96), "line"),
    "Ocarina": (79, "treble", (69, 89), "line"),
    "Harmonica": (22, "treble", (60, 96), "double stops"),
    "Oboe": (68, "treble", (58, 93), "line"),
    "English Horn, cor anglais": (69, "treble", (52, 84), "line", -7),
    "Bassoon": (70, "bass", (34, 76), "line"),
    "Contrabassoon": (70, "bass", (22, 58), "line", -12),
    "Clarinet, bb clarinet": (71, "treble", (50, 94), "line", -2),
    "Clarinet in A": (71, "treble", (49, 93), "line", -3),
    "Clarinet in C": (71, "treble", (52, 96), "line"),
    "Clarinet in Eb": (71, "treble", (55, 96), "line", 3),
    "Alto Clarinet": (71, "treble", (42, 82), "line", -9),
    "Bass Clarinet, bb bass clarinet": (71, "treble", (34, 79), "line", -14),
    "Soprano Saxophone, bb soprano saxophone": (64, "treble", (56, 88), "line", -2),
    "Alto Saxophone, saxophone, eb alto saxophone, eb saxophone": (65, "treble", (49, 81), "line", -9),
    "Tenor Saxophone, bb tenor saxophone": (66, "treble", (44, 76), "line", -14),
    "Baritone Saxophone, bari saxophone, eb baritone saxophone": (67, "treble", (36, 69), "line", -21),
    "Trumpet, bb trumpet": (56, "treble", (52, 84), "line", -2),
    "Trumpet in C": (56, "treble", (54, 86), "line"),
    "Cornet, bb cornet": (56, "treble", (52, 82), "line", -2),
    "Flugelhorn": (56, "treble", (52, 82), "line", -2),
    "Horn, french horn, f horn": (60, "treble", (35, 77), "line", -7),
    "Tenor Horn, alto horn, eb horn": (60, "treble", (45, 75), "line", -9),
    "Trombone, tenor trombone": (57, "bass", (40, 74), "line"),
    "Bass Trombone": (57, "bass", (31, 70), "line"),
    "Tuba": (58, "bass", (26, 65), "line"),
    "Euphonium, baritone horn": (58, "bass", (34, 74), "line"),
    "Voice, vocals": (53, "treble", (0, 127), "line"),
    "Soprano": (53, "treble", (57, 86), "line"),
    "Mezzo-soprano, mezzo": (53, "treble", (55, 82), "line"),
    "Alto, contralto": (53, "treble", (52, 79), "line"),
    "Tenor": (53, "treble_8vb", (45, 74), "line"),
    "Baritone": (53, "bass", (41, 69), "line"),
    "Bass Voice": (53, "bass", (36, 65), "line"),
}
_INSTRUMENTS_BY_NAME = {
    _normalise_name(name): Instrument(names.split(", ")[0], *fields)
    for names, fields in _TABLE.items()
    for name in names.split(", ")
}
_INSTRUMENTS_BY_PROGRAM = {instrument.program: instrument for instrument in reversed(_INSTRUMENTS_BY_NAME.values())}
_PROGRAM_FAMILIES = (  # of General MIDI, with eight programs each
    *("Piano", "Mallets", "Organ", "Guitar", "Bass", "Strings", "Ensemble", "Brass"),
    *("Reed", "Pipe", "Synth Lead", "Synth Pad", "Synth Effects", "Plucked Strings", "Percussion", "Sound Effects"),
)
_FAMILY_CLEFS = {"Guitar": "treble_8vb", "Bass": "bass_8vb"}


def get_program_name(program: int) -> str:
    family = _PROGRAM_FAMILIES[program // 8]
    is_listed = program in _INSTRUMENTS_BY_PROGRAM and family not in _FAMILY_CLEFS
    return _INSTRUMENTS_BY_PROGRAM[program].name if is_listed else family


def get_program_clef(program: int) -> str | None:
    """Return the clef of `program` at concert pitch, or None if the notes should determine it."""
    name = get_program_name(program)
    return {"Viola": "alto", "Double Bass": "bass_8vb", **_FAMILY_CLEFS}.get(name)
