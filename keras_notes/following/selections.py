"""Loading of a score, and the subsets of its notes that one performer may play."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from keras_notes.core.errors import LabelError
from keras_notes.core.files import StrPath
from keras_notes.core.note_array import NoteArray
from keras_notes.core.notes import Notes
from keras_notes.core.options import parse_bar_range, sanitise_text
from keras_notes.core.score import Score
from keras_notes.following.beam_search import ScoreOnsets

MIN_VOICE_FRACTION = 0.3  # of its staff's notes; a sparser voice is not played alone
MIN_CHORDAL_DENSITY = 1.1  # notes per onset
SELECTION_COST = 0.15  # per performed note, for each level of `Selection.depth` and for a transposition


@dataclass(frozen=True, eq=False)
class Selection:
    """The notes of the unfolded `score` where `mask` is true."""

    score: Score
    mask: np.ndarray
    name: str | None = None  # None for the whole score
    depth: int = 0  # 0 for the whole score, and one more for each subdivision into parts, staves or voices
    part_index: int | None = None  # set if all the notes are in one of several parts

    @cached_property
    def onsets(self) -> ScoreOnsets:
        return ScoreOnsets.from_score(Score(self.score.notes[self.mask], self.score.structure))

    @property
    def has_chords(self) -> bool:
        return self.mask.sum() > MIN_CHORDAL_DENSITY * len(self.onsets.quarters)

    def get_prior_cost(self, transposition: int) -> float:
        """Return the cost per performed note that prefers the whole score at its written pitch."""
        return SELECTION_COST * (self.depth + bool(transposition))


def load_score(score: StrPath | Notes, part: str | None, bars: tuple[int, int] | None) -> Notes:
    """Return the pitched notes of `part` in `bars`, as written."""
    notes, name = (score, "the score") if isinstance(score, Notes) else (Notes.load(score), score)
    if not (structure := notes.structure):
        raise LabelError(f"{name} has no bars; expected a MIDI or MusicXML file, which `keras-notes convert` writes")
    if structure.written_bars is not None:  # the caller's unfolded score is the written one
        notes = notes.replace_structure(written_bars=np.zeros_like(structure.written_bars))
    if part is not None or bars is not None:
        from keras_notes.formats.selection import select_excerpt

        bar_range = None if bars is None else parse_bar_range(bars)
        notes = select_excerpt(notes.replace_structure(is_on_grid=True), part, bar_range)
        notes = notes.replace_structure(is_on_grid=structure.is_on_grid)
    if not notes or notes.is_drum:
        raise LabelError(f"{name} has no notes with pitches{' in the selected part and bars' * bool(part or bars)}")
    return notes


def list_selections(written_notes: Notes) -> list[Selection]:
    """Return the whole score, followed by its parts, staves, voices and top line, without duplicates."""
    notes = written_notes.unfold()
    assert notes.structure
    array, score = notes.array, Score(notes.array, notes.structure)
    selections = [Selection(score, np.ones(len(array), bool))]
    parts = [
        Selection(score, mask, sanitise_text(notes.instrumentation.parts[index].name) or f"part {number}", 1, index)
        for number, index, mask in _split_mask(selections[0].mask, array.part_indices)
    ]
    staves = [staff for part in parts or selections for staff in _split_selection(part, "staff") or [part]]
    voices = [voice for staff in staves for voice in _split_selection(staff, "voice", MIN_VOICE_FRACTION)]
    selections += [*parts, *staves, *voices]
    if selections[0].has_chords:
        selections.append(Selection(score, _find_top_line(array), "top line", 2))
    selections_by_mask: dict[bytes, Selection] = {}
    for selection in selections:
        selections_by_mask.setdefault(selection.mask.tobytes(), selection)
    return list(selections_by_mask.values())


def _split_mask(mask: np.ndarray, column: np.ndarray | None) -> Iterator[tuple[int, int, np.ndarray]]:
    """Yield a number from 1, the value and its mask for each value of `column[mask]`, if there are several."""
    if column is not None and len(values := np.unique(column[mask])) > 1:
        yield from ((number, value, mask & (column == value)) for number, value in enumerate(values.tolist(), 1))


def _split_selection(parent: Selection, column_name: str, min_fraction: float = 0) -> list[Selection]:
    prefix = f"{parent.name}, " if parent.name else ""
    return [
        Selection(parent.score, mask, f"{prefix}{column_name} {number}", parent.depth + 1, parent.part_index)
        for number, _, mask in _split_mask(parent.mask, getattr(parent.score.notes, column_name))
        if mask.sum() >= min_fraction * parent.mask.sum()
    ]


def _find_top_line(notes: NoteArray) -> np.ndarray:
    """Return a mask of the `notes` that start while no higher note is held."""
    mask, end_quarters = np.zeros(len(notes), bool), np.full(129, -np.inf)  # by pitch
    for index in np.lexsort((-notes.pitch, notes.quarter)).tolist():
        pitch, quarter = round(notes.pitch[index]), notes.quarter[index]
        mask[index] = end_quarters[pitch + 1 :].max() <= quarter
        end_quarters[pitch] = quarter + 0.9 * notes.value[index]  # a MIDI file's legato notes overlap
    return mask
