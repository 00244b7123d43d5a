"""The public `Note` and `Notes` types, and conversions between note names and MIDI numbers."""

import math
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import repeat
from pathlib import Path
from typing import TYPE_CHECKING, Any, overload

import numpy as np

from keras_notes.core.chords import ChordSymbol
from keras_notes.core.contour import Contour
from keras_notes.core.errors import LabelError, OptionError, format_list
from keras_notes.core.files import StrPath
from keras_notes.core.instrumentation import Instrumentation, Part
from keras_notes.core.key import compute_key_shift
from keras_notes.core.note_array import NoteArray
from keras_notes.core.options import AudioReference, WriteOptions
from keras_notes.core.pedals import Pedal, controls_to_pedals, estimate_pedals, is_sustain_control, pedals_to_controls
from keras_notes.core.score import ScoreStructure

if TYPE_CHECKING:
    import pretty_midi

    from keras_notes.analysis.analyzer import Analysis

MAX_HOURS = 48  # the maximum duration of a MIDI file or score
MAX_LISTED_PARTS = 30

_PITCH_CLASS_NAMES = ("C", "C#", "D", "D#", "E", "F", "F#", "G", "G#", "A", "A#", "B")
_ACCIDENTALS = {"": 0, "#": 1, "♯": 1, "s": 1, "b": -1, "♭": -1}


def midi_to_note(pitch: float) -> str:
    """Convert a MIDI number to a note name: 60 is "C4"."""
    octave, pitch_class = divmod(round(pitch), 12)
    return f"{_PITCH_CLASS_NAMES[pitch_class]}{octave - 1}"


def note_to_midi(name: str) -> int | None:
    """Convert a note name such as "C4", "F#3" or "Bb2" to a MIDI number. Return None if `name` is invalid."""
    match = re.fullmatch(r"([A-Ga-g])([#♯sb♭]?)(-?\d)", name)
    if not match:
        return None
    letter, accidental, octave = match.groups()
    return _PITCH_CLASS_NAMES.index(letter.upper()) + _ACCIDENTALS[accidental] + 12 * (int(octave) + 1)


def _check_pitch(pitch: float) -> None:
    if not 0 <= pitch <= 127:
        raise LabelError(f"expected a pitch from 0 to 127 (a MIDI number), but got {pitch:g}")


@dataclass(frozen=True, slots=True)
class Note:
    """One note. `pitch` is its nominal pitch, and `frequency` its measured fundamental frequency.

    Args:
        onset, offset: The start and the end of the sound, in seconds.
        pitch: A MIDI number; an int, except in labels with fractional pitches.
        velocity: From 1 to 127; None if unknown.
        confidence: From 0 to 1.
        frequency: In hertz; None unless the model measures it.
        part: The name of its part; None if there is only one part.
        release: When the key came up, in seconds: before `offset` if a pedal sustains the note. None if unknown.
            `Notes` replaces a release outside the note by `offset`. Equality ignores it, as a `Stream` has none.

    Example:
        >>> kn.Note(0.5, 1.0, 61).name
        'C#4'
    """

    onset: float
    offset: float
    pitch: float
    velocity: int | None = None
    confidence: float = 1.0
    frequency: float | None = None
    part: str | None = None
    release: float | None = field(default=None, compare=False)

    def __post_init__(self) -> None:
        if not 0 <= self.onset <= self.offset < math.inf:
            raise LabelError(f"expected 0 <= onset <= offset, but onset is {self.onset} and offset is {self.offset}")
        _check_pitch(self.pitch)
        if self.velocity is not None and not 1 <= self.velocity <= 127:
            raise LabelError(f"expected a velocity from 1 to 127, but got {self.velocity}")
        if not 0 <= self.confidence <= 1:
            raise LabelError(f"expected a confidence from 0 to 1, but got {self.confidence}")
        if self.frequency is not None and not 0 < self.frequency < math.inf:
            raise LabelError(f"expected a positive frequency, but got {self.frequency}")
        if self.release is not None and not 0 <= self.release < math.inf:
            raise LabelError(f"expected a release of at least 0 seconds, but got {self.release}")

    @property
    def name(self) -> str:
        return midi_to_note(self.pitch)


def _build_array(notes: list[Note], instrumentation: Instrumentation | None) -> tuple[NoteArray, Instrumentation]:
    """Convert `notes` to columns, and append the parts that `instrumentation` lacks."""
    rows = ((n.onset, n.offset, n.pitch, n.velocity or 0, n.confidence, n.frequency or 0) for n in notes)
    array = NoteArray(*np.fromiter(rows, np.dtype((float, 6)), len(notes)).T)
    if any(note.release is not None for note in notes):
        releases = np.array([note.release or 0.0 for note in notes])
        array = array.replace(release=np.where(releases > array.onset, releases.clip(max=array.offset), array.offset))
    if not any(note.part for note in notes) and (not instrumentation or len(instrumentation.parts) == 1):
        return array, instrumentation or Instrumentation()
    instrumentation = instrumentation or Instrumentation(())
    part_index_by_name = {part.name: index for index, part in enumerate(instrumentation.parts)}
    array = array.replace(
        part=np.array([part_index_by_name.setdefault(note.part or "", len(part_index_by_name)) for note in notes], int)
    )
    new_parts = [Part(name) for name in list(part_index_by_name)[len(instrumentation.parts) :]]
    return array, replace(instrumentation, parts=(*instrumentation.parts, *new_parts))


class Notes(Sequence[Note]):
    """An immutable sequence of notes, sorted by onset. Editing methods return a new instance.

    The sequence has the pitched notes of all parts. Only a drum part itself, from `parts`, yields its hits.

    Args:
        notes: In any order. As a `NoteArray`, `array` holds the sequence, and `full_array` also the drum hits.
        contour: The pitch contour; None unless the model outputs one.
        source: A reference to the recording, if it can be read again.
        structure: The bars and tempi of the score or MIDI file that they were read from, or of the recording's beats.
        instrumentation: The parts and their MIDI events. By default each distinct `Note.part` is a part.
        part_index: The index into `instrumentation.parts`, if the notes are one part of a piece.

    Example:
        >>> notes = kn.Notes.load("examples/clips/ode_to_joy.notes.csv").transpose(2)
        >>> notes[0].name, notes.key
        ('F#4', 'D major')
        >>> [path.name for path in notes.save("ode.musicxml", instrument="clarinet")]
        ['ode.musicxml']
    """

    def __init__(
        self,
        notes: Iterable[Note] | NoteArray = (),
        contour: Contour | None = None,
        source: AudioReference | None = None,
        structure: ScoreStructure | None = None,
        instrumentation: Instrumentation | None = None,
        part_index: int | None = None,
    ) -> None:
        if not isinstance(notes, NoteArray):
            notes, instrumentation = _build_array(list(notes), instrumentation)
        self.instrumentation = instrumentation or Instrumentation()
        self.part_index = part_index
        self.array = self.full_array = notes.sort_by_onset()
        if part_index is None and self.instrumentation.drum_indices:
            self.array = self.array[self.instrumentation.is_pitched(self.array.part_indices)]
        self.contour = contour
        self.source = source
        self.structure = structure
        self.cached_analysis: tuple[Any, Analysis] | None = None  # the options that it depends on, and the result

    @cached_property
    def _notes(self) -> list[Note]:
        """The rows of `array`, created on first use."""
        array = self.array
        pitches = [int(pitch) if pitch.is_integer() else pitch for pitch in array.pitch.tolist()]
        velocities = [int(velocity) or None for velocity in array.velocity.tolist()]
        confidences = repeat(1.0) if array.confidence is None else array.confidence.tolist()
        frequencies = repeat(None) if array.frequency is None else [hz or None for hz in array.frequency.tolist()]
        times = array.onset.tolist(), array.offset.tolist()
        parts = self.instrumentation.parts
        names = [parts[index].name or None for index in array.part_indices.tolist()] if len(parts) > 1 else repeat(None)
        # In a MIDI file whose pedal sustains no note, a note-off is only an offset.
        has_releases = array.release is not None and (array.channel is None or (array.release < array.offset).any())
        releases = np.minimum(array.release, array.offset).tolist() if has_releases else repeat(None)
        return list(map(Note, *times, pitches, velocities, confidences, frequencies, names, releases, strict=False))

    def __iter__(self) -> Iterator[Note]:
        return iter(self._notes)

    @overload
    def __getitem__(self, index: int) -> Note: ...
    @overload
    def __getitem__(self, index: slice) -> Notes: ...
    def __getitem__(self, index: int | slice) -> Note | Notes:
        if not isinstance(index, slice):
            return self._notes[index]
        instrumentation = Instrumentation(self.instrumentation.parts)
        return Notes(self._notes[index], None, self.source, None, instrumentation, self.part_index)

    def __len__(self) -> int:
        return len(self.array)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Notes) and self._notes == other._notes

    def __repr__(self) -> str:
        names = " ".join(note.name for note in self._notes[:12]) + (" ..." if len(self) > 12 else "")
        return f"<{len(self)} notes: {names}>" if self else "<0 notes>"

    @staticmethod
    def load(path: StrPath) -> Notes:
        """Read `Notes` from `path`, a .mid, .musicxml, .mxl, .csv or .json file."""
        from keras_notes import formats

        return formats.read_notes(path)

    @cached_property
    def parts(self) -> dict[str, Notes]:
        """The parts that have notes, by the name of their track or staff."""
        parts = {}
        for index in np.flatnonzero(np.bincount(self.full_array.part_indices)).tolist():
            array = self.full_array[self.full_array.part_indices == index]
            instrumentation = self.instrumentation.select_part(index, array.channel)
            contour = self.contour if len(array) == len(self.full_array) else None
            part = Notes(array, contour, self.source, self.structure, instrumentation, index)
            parts[instrumentation.parts[index].name] = part
        return parts

    @property
    def program(self) -> int | None:
        """The General MIDI program, from 0; None if there are several parts."""
        parts = self.instrumentation.parts
        return parts[self.part_index or 0].program if self.part_index is not None or len(parts) == 1 else None

    @property
    def is_drum(self) -> bool:
        """Whether this is a drum part, whose pitches are General MIDI percussion keys."""
        return self.part_index in self.instrumentation.drum_indices

    @property
    def pedals(self) -> list[Pedal]:
        """The intervals in which any part's sustain pedal is down, in order."""
        return controls_to_pedals(self.controls, float(self.full_array.offset.max(initial=0)))

    @cached_property
    def controls(self) -> np.ndarray:
        """The controls of `instrumentation`. If it has no sustain pedal, one is estimated from the releases."""
        array, controls = self.full_array, self.instrumentation.controls
        if array.release is None or array.channel is not None or is_sustain_control(controls).any():
            return controls
        part_indices = np.unique(array.part_indices[array.release < array.offset]).tolist()
        pedals_by_part = ((index, estimate_pedals(array[array.part_indices == index])) for index in part_indices)
        return np.r_[controls, pedals_to_controls(pedals_by_part)]

    def format_part_names(self) -> str:
        """Format up to `MAX_LISTED_PARTS` names of `parts` for an error message."""
        return format_list([repr(name) for name in self.parts], MAX_LISTED_PARTS)

    def replace_structure(self, **fields: Any) -> Notes:
        """Return the same notes with other `fields` in their `ScoreStructure`."""
        assert self.structure
        structure = replace(self.structure, **fields)
        return Notes(self.full_array, self.contour, self.source, structure, self.instrumentation, self.part_index)

    def unfold(self) -> Notes:
        """Return the notes of a score in playback order, with its repeats, endings, D.C. and D.S. written out."""
        if not (self.structure and self.structure.has_repeats):
            return self
        from keras_notes.formats import selection

        return selection.unfold_repeats(self)

    @property
    def tempo(self) -> float:
        """The tempo in beats per minute. `save` defaults to this and to `time_signature`, `key` and `beats`."""
        return round(self._get_analysis().rhythm.tempo, 1)

    @property
    def time_signature(self) -> str:
        return str(self._get_analysis().rhythm.metre)

    @property
    def key(self) -> str:
        return str(self._get_analysis().bars[0].key)

    @property
    def beats(self) -> np.ndarray:
        """The beat times in seconds, from the first onset to the last offset."""
        return self._crop_to_notes(self._get_analysis().rhythm.beat_times)

    @property
    def downbeats(self) -> np.ndarray:
        return self._crop_to_notes(self._get_analysis().downbeats)

    @property
    def chords(self) -> list[ChordSymbol]:
        """Contiguous chord symbols, which change on beats and are spelled in the key."""
        from keras_notes.analysis.analyzer import list_chords

        return list_chords(self)

    def _get_analysis(self) -> Analysis:
        from keras_notes.analysis.analyzer import analyse_notes

        return analyse_notes(self)

    def _crop_to_notes(self, times: np.ndarray) -> np.ndarray:
        array = self.full_array
        start, end = (array.onset[0] - 0.1, array.offset.max() - 0.1) if array else (0, 0)
        return times[(times >= start) & (times < end)].clip(0)

    def transpose(self, semitones: int) -> Notes:
        """Return the notes transposed up by `semitones`, with their contour and keys. Drum hits are unchanged."""
        if semitones % 1:
            raise OptionError(f"expected a whole number of semitones, but got {semitones}")
        frequency_ratio, structure = 2 ** (semitones / 12), self.structure
        is_pitched = self.instrumentation.is_pitched(self.full_array.part_indices)
        array = self.full_array.replace(pitch=self.full_array.pitch + semitones * is_pitched)
        for pitch in array.pitch[(array.pitch < 0) | (array.pitch > 127)].tolist():
            _check_pitch(pitch)
        if array.frequency is not None:
            array = array.replace(
                frequency=np.array([round(hz * frequency_ratio, 2) for hz in array.frequency.tolist()])
            )
        if structure:  # choose the enharmonic key with fewer sharps or flats
            bars, sharps = structure.bars.copy(), int(structure.bars["sharps"][0])
            shift_fifths = (sharps + 7 * int(semitones) + 6) % 12 - 6 - sharps if semitones % 12 else 0
            bar_shift_fifths = np.array(
                [compute_key_shift(bar_sharps, shift_fifths) for bar_sharps in bars["sharps"].tolist()]
            )
            bars["sharps"] += bar_shift_fifths
            transposition = structure.transposition[0] + int(semitones), structure.transposition[1] + shift_fifths
            structure = replace(structure, bars=bars, transposition=transposition)
            if array.fifths is not None:
                array = array.replace(fifths=array.fifths + bar_shift_fifths[structure.find_bar_indices(array.quarter)])
        contour = None if self.contour is None else Contour(self.contour[:] * [1, frequency_ratio, 1])
        return Notes(array, contour, None, structure, self.instrumentation.transpose(int(semitones)), self.part_index)

    def save(self, path: StrPath, **options: Any) -> list[Path]:
        """Write a .mid, .csv, .json, .musicxml, .pdf, .svg, .png or .wav file, overwriting any existing one.

        Args:
            path: Its suffix selects the format. For .csv, a contour is written to `NAME.f0.csv`.
            tempo: Beats per minute; in 6/8, dotted quarters. This and the next three are estimated by default.
            time_signature: Such as "6/8".
            key: Such as "Bb major" or "F#m", at sounding pitch.
            first_downbeat: The start of the first full bar, in seconds.
            beats: A beats file, a `BeatGrid` or a sequence of seconds, in place of the estimated beats.
            fixed_tempo: Quarter notes per minute, as a MIDI file's only tempo. The notes keep their times in seconds.
            lead_sheet: Write only the melody, with chord symbols.
            shortest: The shortest note value: 4, 8, 16 (a sixteenth) or 32.
            triplets: Whether triplets are allowed.
            instrument: Such as "clarinet": one staff, with its clef, transposition and MIDI program.
            staves: The number of staves of a score, 1 or 2. By default, music for two hands has 2.
            part: The name of the only part to write, or its number from 1.
            bars: The first and the last bar number to write, such as (1, 16).
            quantize: Move the notes of a MIDI file onto the grid.
            pitch_bends: Write the contour, or each note's measured pitch on a channel of its own, as MIDI pitch bends.
            title: Defaults to the score's title, the recording's name, or else the name of `path`.
            paper: The page size of a PDF: "a4" or "letter".
            audio: For a PNG's spectrogram, in place of `source`: a file, or a pair `(samples, sample_rate)`.

        Returns:
            The paths of the written files.
        """
        from keras_notes import formats

        return formats.write_notes(self, path, formats.parse_options(**options))

    def to_pretty_midi(self, **options: Any) -> pretty_midi.PrettyMIDI:
        """Convert to the MIDI data that `save` writes. It takes the same options, except `paper` and `audio`."""
        from keras_notes.formats import add_default_title, apply_selection, midi, parse_options

        if unsupported_names := sorted(options.keys() & {"paper", "audio"}):
            raise TypeError(f"to_pretty_midi() got an unexpected keyword argument {unsupported_names[0]!r}")
        return midi.to_pretty_midi(*apply_selection(self, add_default_title(parse_options(**options), self)))

    def to_audio(self, sample_rate: int = 22050) -> np.ndarray:
        """Synthesise a simple preview of the notes, as mono float32 samples at `sample_rate`."""
        from keras_notes.formats import wav

        return wav.render_audio(self, sample_rate)

    def _repr_png_(self) -> bytes:
        """Render a piano roll for notebooks."""
        from keras_notes.formats import add_default_title, png

        return png.render_piano_roll(self, add_default_title(WriteOptions(), self))
