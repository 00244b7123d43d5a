"""Reader of plain and compressed MusicXML files."""

import math
import re
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import NamedTuple
from xml.etree.ElementTree import Element

import numpy as np

from keras_notes.core.errors import ForeignFileError, LabelError
from keras_notes.core.instrumentation import Instrumentation, Part, deduplicate_names
from keras_notes.core.instruments import get_program_name
from keras_notes.core.metre import Metre
from keras_notes.core.notes import MAX_HOURS, Notes
from keras_notes.core.score import BAR_DTYPE, DEFAULT_TEMPO, SCORE_NOTE_DTYPE, WRITTEN_BAR_DTYPE, Score, ScoreStructure
from keras_notes.formats import repeats
from keras_notes.formats.musicxml_tree import (
    StaffTranspositions,
    TimedElement,
    iterate_measures,
    parse_pitch,
    parse_tree,
)

GRACE_SECONDS = 0.07
MAX_PLAYED_NOTE_COUNT = 2_000_000
MAX_STAFF_COUNT = 64  # of a part with a metre for each staff
TOLERANCE_QUARTERS = 0.02  # durations are rounded to a file's divisions
SNARE_KEY = 38  # for a drum hit that names no instrument
_BEAT_UNIT_QUARTERS = {"breve": 8, "whole": 4, "half": 2, "quarter": 1, "eighth": 0.5, "16th": 0.25, "32nd": 0.125}


def parse_notes(content: bytes, source: str) -> Notes:
    """Parse MusicXML `content` into `Notes` in written order, at the marked tempi. Errors name `source`."""
    with _translate_errors(content, source):
        return ScoreReader(parse_tree(content)).build_notes(content)


def parse_score(content: bytes, source: str) -> Score:
    """Parse MusicXML `content` into a `Score` of its pitched notes, with ties merged and unisons kept."""
    with _translate_errors(content, source):
        reader = ScoreReader(parse_tree(content))
        notes, structure = reader.build_score()
    return Score(notes[reader.instrumentation.is_pitched(notes.part)], structure)


@contextmanager
def _translate_errors(content: bytes, source: str) -> Iterator[None]:
    try:
        yield
    except (SyntaxError, ValueError, LookupError, ArithmeticError, zipfile.BadZipFile, zlib.error) as error:
        is_score = content.startswith(b"PK") or b"<score-" in content.replace(b"\0", b"")  # also in UTF-16
        raise (LabelError if is_score else ForeignFileError)(f"{source} is not readable MusicXML: {error}") from error


class _Notehead(NamedTuple):
    element: Element
    start: float  # quarter notes from the start of its measure
    length: float
    pitch: int  # at sounding pitch
    fifths: int
    staff: int
    voice: int
    ties: set[str | None]


@dataclass
class _Measure:
    number: str
    staff_metres: dict[int, tuple[int, int]] = field(default_factory=lambda: {0: (4, 4)})  # by staff index
    key: tuple[int, bool] = (0, False)  # the sharp count at sounding pitch, and whether it is minor
    staff_lengths: dict[int, float] = field(default_factory=dict)  # of each staff's content, in quarter notes
    tempi: list[tuple[float, float]] = field(default_factory=list)
    noteheads: list[_Notehead] = field(default_factory=list)

    @property
    def metre(self) -> tuple[int, int]:
        """The longest of `staff_metres`."""
        return max(self.staff_metres.values(), key=_compute_bar_quarters)

    @property
    def nominal_length(self) -> float:
        """The length of a full bar of `metre`, in quarter notes."""
        return _compute_bar_quarters(self.metre)

    def stretch_staves(self, bar_length: float) -> None:
        """Stretch the notes of each staff with a shorter metre to `bar_length` quarter notes, unless they exceed it."""
        for staff, staff_length in self.staff_lengths.items():
            nominal_length = _compute_bar_quarters(self.staff_metres.get(staff, self.metre))
            if staff_length < nominal_length + TOLERANCE_QUARTERS < bar_length:
                factor = bar_length / nominal_length
                self.noteheads = [
                    head._replace(start=head.start * factor, length=head.length * factor)
                    if head.staff == staff
                    else head
                    for head in self.noteheads
                ]
                self.noteheads.sort(key=lambda head: round(head.start, 6))


def _compute_bar_quarters(metre: tuple[int, int]) -> float:
    return 4 * metre[0] / metre[1]


class _PartReader:
    def __init__(self, element: Element, declaration: Element) -> None:
        instruments = declaration.findall("midi-instrument")
        self._drum_keys = {i.get("id"): int(key) - 1 for i in instruments if (key := i.findtext("midi-unpitched"))}
        self.is_drum = next(element.iter("pitch"), None) is None and (
            bool(self._drum_keys) or any(sign.text == "percussion" for sign in element.iter("sign"))
        )
        program = min(max(int(declaration.findtext("midi-instrument/midi-program") or 1) - 1, 0), 127)
        name = declaration.findtext("part-name") or declaration.findtext("score-instrument/instrument-name") or ""
        name = " ".join(name.split()) or ("Drums" if self.is_drum else get_program_name(program))
        self.part = Part(name, program, self.is_drum)
        self.measures: list[_Measure] = []
        self.staff_count = 1
        self._transpositions = StaffTranspositions()
        self._voice_indices: dict[str, int] = {}
        measure = _Measure("")
        for measure_element, children in iterate_measures(element):
            measure = _Measure(measure_element.get("number", ""), measure.staff_metres, measure.key)
            self._read_measure(children, measure)
            self.measures.append(measure)

    def _read_measure(self, children: list[TimedElement], measure: _Measure) -> None:
        for element, start, length, divisions in children:
            if element.tag == "note":
                self._add_notehead(element, start, length, measure)
            elif element.tag == "attributes":
                self._set_attributes(element, measure)
            elif 0 < (tempo := parse_tempo(element)) < math.inf:
                measure.tempi.append((max(start + _parse_offset(element) / divisions, 0), tempo))
            if element.tag == "forward" or (element.tag == "note" and element.find("chord") is None):
                staff = int(element.findtext("staff") or 1) - 1
                measure.staff_lengths[staff] = max(measure.staff_lengths.get(staff, 0), start + length)
        measure.noteheads.sort(key=lambda head: round(head.start, 6))

    def _set_attributes(self, attributes: Element, measure: _Measure) -> None:
        self.staff_count = max(self.staff_count, int(attributes.findtext("staves") or 1))
        self._transpositions.update(attributes)
        if (key := attributes.find("key[fifths]")) is not None:
            sharps = int(key.findtext("fifths") or 0) + self._transpositions.get_interval(key.get("number")).fifths
            measure.key = sharps, key.findtext("mode") == "minor"
        for time in attributes.iterfind("time[beats]"):  # a composite metre has several fractions
            numerators = [sum(map(int, (beats.text or "").split("+"))) for beats in time.findall("beats")]
            denominators = [int(beat_type.text or 4) for beat_type in time.findall("beat-type")] or [4]
            denominator = math.lcm(*denominators)
            numerator = sum(n * denominator // d for n, d in zip(numerators, denominators, strict=True))
            if not (1 <= numerator <= 99 and 1 <= denominator <= 64):
                raise ValueError(f"bar {measure.number} has the time signature {numerator}/{denominator}")
            metre, number = (numerator, denominator), time.get("number")
            if number:  # the other staves keep their metres
                other_metres = dict.fromkeys(range(min(self.staff_count, MAX_STAFF_COUNT)), measure.metre)
                measure.staff_metres = other_metres | measure.staff_metres | {int(number) - 1: metre}
            else:
                measure.staff_metres = {0: metre}

    def _add_notehead(self, note: Element, start: float, length: float, measure: _Measure) -> None:
        if (element := note.find("unpitched" if self.is_drum else "pitch")) is None or note.find("cue") is not None:
            return
        staff_number = note.findtext("staff") or "1"
        if self.is_drum:
            default_key = next(iter(self._drum_keys.values())) if len(self._drum_keys) == 1 else SNARE_KEY
            instrument = note.find("instrument")
            pitch, fifths = self._drum_keys.get(None if instrument is None else instrument.get("id"), default_key), 0
        else:
            (pitch, fifths), interval = parse_pitch(element), self._transpositions.get_interval(staff_number)
            pitch, fifths = pitch + interval.semitones, fifths + interval.fifths
        if not 0 <= pitch <= 127:
            raise ValueError(f"bar {measure.number} has the pitch {pitch}, outside MIDI's 0 to 127")
        ties = {tie.get("type") for tie in note.findall("tie") or note.iter("tied")}
        voice = self._voice_indices.setdefault(note.findtext("voice") or "1", len(self._voice_indices))
        measure.noteheads.append(_Notehead(note, start, length, pitch, fifths, int(staff_number) - 1, voice, ties))

    def merge_ties(self, order: Sequence[int], starts: Sequence[float]) -> list[_TiedNote]:
        """Return the notes of the measures in `order`, which begin at the positions `starts`."""
        notes: list[_TiedNote] = []
        open_notes: list[_TiedNote] = []
        for index, bar_start in zip(order, starts, strict=True):
            for head in self.measures[index].noteheads if index < len(self.measures) else ():
                start, note = bar_start + head.start, None
                if "stop" in head.ties or "continue" in head.ties:
                    note = _find_tied_note(open_notes, head, start)
                if note:
                    open_notes.remove(note)
                    note.heads.append(head)
                    note.end = start + head.length
                else:
                    notes.append(note := _TiedNote(start, start + head.length, [head]))
                if "start" in head.ties or "continue" in head.ties:
                    open_notes.append(note)
            open_notes = [note for note in open_notes if note.end > bar_start + TOLERANCE_QUARTERS]
        return notes


@dataclass(eq=False, slots=True)
class _TiedNote:
    start: float
    end: float
    heads: list[_Notehead]


def _find_tied_note(open_notes: list[_TiedNote], head: _Notehead, start: float) -> _TiedNote | None:
    """Return the note in `open_notes` that is tied to `head`: the last to end by `start`, preferably in its voice.

    A tie may span a gap, as in a written-out arpeggio, but `open_notes` covers only the current and previous bars.
    """

    def compute_rank(note: _TiedNote) -> tuple[bool, bool, bool, float]:
        last_head = note.heads[-1]
        has_gap = start - note.end > TOLERANCE_QUARTERS
        return has_gap, last_head.voice != head.voice, last_head.staff != head.staff, -note.end

    candidates = (n for n in open_notes if n.heads[0].pitch == head.pitch and n.end < start + TOLERANCE_QUARTERS)
    return min(candidates, key=compute_rank, default=None)


def parse_tempo(element: Element) -> float:
    """Return the tempo that `element` specifies in quarter notes per minute, or 0 if it has none."""
    for sound in element.iter("sound"):
        if tempo := sound.get("tempo"):
            return float(tempo)
    for metronome in element.iter("metronome"):
        if match := re.search(r"\d+(\.\d+)?", metronome.findtext("per-minute") or ""):
            dot_factor = 2 - 0.5 ** len(metronome.findall("beat-unit-dot"))
            return float(match[0]) * _BEAT_UNIT_QUARTERS.get(metronome.findtext("beat-unit") or "", 1) * dot_factor
    return 0


def parse_swing(element: Element) -> tuple[float, float] | None:
    """Return the swing that a <direction> or <sound> specifies, or None.

    The result is the length of a swung pair of notes in quarter notes, and the first note's fraction of that length.
    """
    for swing in element.iter("swing"):
        first, second = (float(swing.findtext(tag) or 0) for tag in ("first", "second"))
        is_swung = 0 < second < first < math.inf
        return (0.5 if swing.findtext("swing-type") == "16th" else 1.0, first / (first + second)) if is_swung else None
    text = " ".join(words.text or "" for words in element.iter("words")).lower()
    if re.search(r"(?<!no )\bswing\b", text):
        return 0.5 if re.search(r"\b16(?!\d)|sixteenth", text) else 1.0, 2 / 3
    return None


def _parse_offset(element: Element) -> float:
    """Return the playback offset of a <direction> or <sound>, in divisions."""
    offsets = [*element.findall("sound/offset"), *element.findall("offset")]
    return next((float(offset.text or 0) for offset in offsets if offset.get("sound") != "no"), 0)


class ScoreReader:
    """Converts a <score-partwise> to notes, in written or in playback order."""

    def __init__(self, root: Element) -> None:
        declarations = {element.get("id"): element for element in root.iterfind("part-list/score-part")}
        elements = root.findall("part")
        self._parts = [_PartReader(part, declarations.get(part.get("id"), Element("score-part"))) for part in elements]
        if not any(part.measures for part in self._parts):
            raise ValueError("it has no bars")
        self.instrumentation = Instrumentation(deduplicate_names(part.part for part in self._parts))
        self._title = (root.findtext("movement-title") or root.findtext("work/work-title") or "").strip()
        first_measure_elements = (element for part in elements for element in part.iterfind("measure[1]/*"))
        self._swing = next(filter(None, map(parse_swing, first_measure_elements)), None)
        marks = repeats.read_marks([part.findall("measure") for part in elements])
        self._playback_order, self._optional_indices = repeats.compute_playback_order(marks)
        self._measures = max(self._parts, key=lambda part: (len(part.measures), not part.is_drum)).measures
        self._lengths = np.zeros(len(self._measures))
        self._tempi: list[dict[float, float]] = [{} for _ in self._measures]
        note_counts = np.zeros(len(self._measures))
        for part in self._parts:
            for index, measure in enumerate(part.measures):
                self._lengths[index] = max(self._lengths[index], *measure.staff_lengths.values(), 0)
                self._tempi[index].update(measure.tempi)
                note_counts[index] += len(measure.noteheads)
        if note_counts[self._playback_order].sum() > MAX_PLAYED_NOTE_COUNT:
            raise ValueError(f"with its repeats it exceeds the limit of {MAX_PLAYED_NOTE_COUNT} notes")
        self._nominal_lengths = np.array([measure.nominal_length for measure in self._measures])
        self._lengths = np.where(self._lengths > 0, self._lengths, self._nominal_lengths)
        self._stretch_local_metres()

    def _stretch_local_metres(self) -> None:
        """Stretch a staff's notes over the whole bar where its metre is shorter, as with 4/4 against 12/8."""
        for index, bar_length in enumerate(self._lengths.tolist()):
            measures = [part.measures[index] for part in self._parts if index < len(part.measures)]
            max_length = max(measure.nominal_length for measure in measures)
            if abs(max_length - bar_length) <= TOLERANCE_QUARTERS:
                for measure in measures:
                    measure.stretch_staves(bar_length)

    def _compute_starts(self, order: Sequence[int]) -> np.ndarray:
        padding_quarters = max(self._nominal_lengths[order[0]] - self._lengths[order[0]], 0)
        return np.r_[0, np.cumsum(self._lengths[order][:-1])] + padding_quarters

    def _build_structure(self, order: Sequence[int], starts: np.ndarray) -> ScoreStructure:
        bars = np.zeros(len(self._measures), BAR_DTYPE)
        initial_tempi = [float(DEFAULT_TEMPO)]  # a jump restores the tempo that its target has as written
        for index, (measure, tempo_changes) in enumerate(zip(self._measures, self._tempi, strict=True)):
            bar_number = (
                int(measure.number) if measure.number.isdecimal() else bars[index - 1]["number"] if index else 1
            )
            bars[index] = 0, bar_number, *measure.metre, *measure.key
            initial_tempi.append(tempo_changes[max(tempo_changes)] if tempo_changes else initial_tempi[-1])
        tempi = {}
        for index, start in zip(order, starts.tolist(), strict=True):
            for position, tempo in ({0: initial_tempi[index]} | self._tempi[index]).items():
                tempi[round(start + min(position, self._lengths[index]), 9)] = tempo
        tempo_rows = np.array(sorted(tempi.items()))
        bars = bars[order]
        bars["quarter"][1:] = starts[1:].round(6)
        swing = self._swing and (self._swing[0] / Metre(*self._measures[0].metre).quarters_per_beat, self._swing[1])
        return ScoreStructure(bars, tempo_rows[np.diff(tempo_rows[:, 1], prepend=0) != 0], self._title, swing=swing)

    def build_score(self, unfold: bool = False) -> Score:
        written_order = list(range(len(self._measures)))
        order = self._playback_order if unfold else written_order
        bar_starts, rows, first_staff = self._compute_starts(order), [], 0
        for part_index, part in enumerate(self._parts):
            for note in part.merge_ties(order, bar_starts.tolist()):
                head, span = note.heads[0], (round(note.start, 6), round(note.end - note.start, 6))
                rows.append((*span, head.pitch, head.fifths, part_index, first_staff + head.staff, head.voice))
            first_staff += part.staff_count
        records = np.array(rows, SCORE_NOTE_DTYPE)
        records = records[np.lexsort((records["pitch"] * (records["value"] > 0), records["quarter"]))]
        structure = self._build_structure(order, bar_starts)
        if unfold:
            written_bars = np.zeros(len(order), WRITTEN_BAR_DTYPE)
            written_bars["shift"] = self._compute_starts(written_order)[order] - bar_starts
            written_bars["is_optional"] = [index in self._optional_indices for index in order]
            return Score.from_records(records, replace(structure, written_bars=written_bars))
        return Score.from_records(records, replace(structure, has_repeats=self._playback_order != written_order))

    def build_notes(self, content: bytes, unfold: bool = False) -> Notes:
        """Return `Notes` whose source is `content`. A note that two voices of one part share is returned once."""
        notes, structure = self.build_score(unfold)
        notes = notes[np.lexsort((-notes.value, (notes.value > 0) * notes.pitch, notes.quarter, notes.part))]
        is_grace, positions = notes.value == 0, np.c_[notes.part, notes.quarter]
        is_distinct = np.diff(np.c_[positions, notes.pitch], axis=0, prepend=-1).any(axis=1)
        is_selected = is_distinct | is_grace | np.roll(is_grace, 1)
        notes, is_grace = notes[is_selected], is_grace[is_selected]
        chord_ids = np.cumsum(np.diff(positions[is_selected], axis=0, prepend=-1).any(axis=1))
        grace_counts = np.cumsum(is_grace)
        grace_ranks = grace_counts[np.searchsorted(chord_ids, chord_ids, "right") - 1] - grace_counts + 1
        onsets = (notes.onset - GRACE_SECONDS * is_grace * grace_ranks).clip(0).round(6)
        offsets = np.where(is_grace, onsets + GRACE_SECONDS, notes.offset.round(6))
        if offsets.max(initial=0) > MAX_HOURS * 3600:
            raise LabelError(f"the score lasts {offsets.max():g} s, over the limit of {MAX_HOURS} h")
        notes, structure = notes.replace(onset=onsets, offset=offsets), replace(structure, musicxml=content)
        return Notes(notes, structure=structure, instrumentation=self.instrumentation)

    def iterate_noteheads(self) -> Iterator[tuple[Element, float, int]]:
        """Yield each <note> with the written position of its onset and its sounding pitch."""
        order = list(range(len(self._measures)))
        for part in self._parts:
            for note in part.merge_ties(order, self._compute_starts(order).tolist()):
                yield from ((head.element, note.start, head.pitch) for head in note.heads)
