"""The adaptation of notes to the instrument that the option `instrument` names, or to a lead sheet."""

import re

import numpy as np

from keras_notes.analysis.analyzer import Analysis
from keras_notes.core.errors import OptionError
from keras_notes.core.instrumentation import Instrumentation
from keras_notes.core.instruments import Instrument
from keras_notes.core.notes import Notes
from keras_notes.notation import staves
from keras_notes.notation.assignment import assign_notes

MELODY_NAME_PATTERN = re.compile(r"melod|vocal|voice|vox|sing|soprano|\blead\b", re.IGNORECASE)
BACKING_NAME_PATTERN = re.compile(r"back|harmon|choir|bass|counter|guit", re.IGNORECASE)
MIN_MELODY_PITCH = 50  # a part with a lower median pitch is a bass


def find_melody_name(notes: Notes) -> str | None:
    """Return the name of the melody part of `notes`, or None if no part is pitched.

    Parts are ranked by having lyrics, matching `MELODY_NAME_PATTERN`, having a median pitch of at least
    `MIN_MELODY_PITCH`, and then by a product of monophony, duration and pitch.
    """

    def rank_part(name: str) -> tuple[bool, bool, bool, float]:
        part = notes.parts[name]
        array, messages = part.array, part.instrumentation.messages
        has_lyrics = any(message.kind == "lyric" and message.part == part.part_index for message in messages)
        has_melody_name = bool(MELODY_NAME_PATTERN.search(name)) and not BACKING_NAME_PATTERN.search(name)
        distinct_onset_fraction = np.mean(np.diff(array.onset, prepend=-1) > 0.05)
        median_pitch, window_count = float(np.median(array.pitch)), len(np.unique(array.onset // 2))
        return (
            has_lyrics,
            has_melody_name,
            median_pitch >= MIN_MELODY_PITCH,
            distinct_onset_fraction**2 * window_count * 2 ** (min(median_pitch, 76) / 12),
        )

    return max((name for name, part in notes.parts.items() if not part.is_drum), key=rank_part, default=None)


def merge_parts(notes: Notes, instrument: Instrument) -> Notes:
    """Return the pitched notes as one part. Raise `OptionError` if `instrument` can't play several parts at once."""
    pitched_parts = {name: part for name, part in notes.parts.items() if not part.is_drum}
    if notes.parts and not pitched_parts:
        raise OptionError(f"expected pitched notes for the {instrument.name}, but got only drums")
    if len(pitched_parts) <= 1:
        return notes if len(notes.parts) <= 1 else next(iter(pitched_parts.values()))
    if instrument.texture != "chords":
        raise OptionError(
            f"the {instrument.name} plays one line, but the score has {len(pitched_parts)} parts; "
            f"choose one of {notes.format_part_names()} with --part"
        )
    array = notes.array.replace(part=None)
    if array.staff is not None:
        array = array.replace(staff=(array.pitch < staves.MIDDLE_C).astype(int), voice=0 * array.voice)
    return Notes(array, structure=notes.structure, instrumentation=Instrumentation(chords=notes.instrumentation.chords))


def select_playable_notes(analysis: Analysis, instrument: Instrument) -> Analysis:
    """Return `analysis` if `instrument.texture` allows its chords, and otherwise only its highest monophonic line."""
    assignments, steps = assign_notes(analysis), analysis.rhythm.steps
    if analysis.lengths is None:
        is_upper = assignments.staves == assignments.staves.min()
        is_upper |= assignments.is_single_line or staves.is_single_line(steps, assignments.pitches)
        is_upper |= len(set(steps.tolist())) == len(steps) and not np.any(
            analysis.notes.offset[:-1] > analysis.notes.onset[1:] + 0.1
        )
    else:
        is_upper = assignments.staves == 0
    has_few_chords = is_upper.all() and staves.has_few_chords(steps)
    if instrument.texture == "chords" or (instrument.texture == "double stops" and has_few_chords):
        return analysis
    lengths = np.ones(len(steps), int) if analysis.lengths is None else analysis.lengths
    is_selected, last_step, last_end, last_pitch = is_upper & (lengths == 0), -1, 0, 0
    for index in np.lexsort((-assignments.pitches, steps)).tolist():
        step, pitch = steps[index], assignments.pitches[index]
        if is_upper[index] and lengths[index] and step > last_step and (step >= last_end or pitch > last_pitch):
            is_selected[index], last_step, last_end, last_pitch = True, step, step + lengths[index], pitch
    return analysis.select_notes(is_selected)
