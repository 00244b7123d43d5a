"""Each analysed note's pitch, spelling and staff, and the logit of its voice."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from keras_notes.analysis.analyzer import Analysis, find_bar_indices
from keras_notes.analysis.features import MAX_FIFTHS
from keras_notes.core.note_array import NoteArray
from keras_notes.notation import staves

_SCALE_BIAS = 0.25  # semitones
_DIATONIC_BONUS = 1.5  # log odds added to the key signature's spelling


@dataclass(frozen=True)
class Assignments:
    """Notation attributes, as arrays with one row per note."""

    pitches: np.ndarray
    fifths: np.ndarray  # positions on the line of fifths, as in `NoteArray`
    staves: np.ndarray
    lower_voice_logits: np.ndarray
    is_single_line: bool  # whether performed notes are one line that fits one clef


@lru_cache(maxsize=1)  # several formats may be written from one analysis
def assign_notes(analysis: Analysis) -> Assignments:
    notes, steps, predictions = analysis.notes, analysis.rhythm.steps, analysis.predictions
    if not notes:
        return Assignments(steps, steps, steps, steps, is_single_line=True)
    if analysis.lengths is not None:
        return _copy_from_score(notes)
    assert predictions is not None and analysis.tonal_centres is not None
    sharps = np.array([bar.key.sharps for bar in analysis.bars])[find_bar_indices(analysis.bars, steps)]
    pitches = _round_to_scale(notes.pitch, sharps)
    fifths = _spell_pitches(pitches, predictions["spelling"], analysis.tonal_centres, sharps)
    staff_indices = staves.assign_staves(notes, steps, predictions["staff"])
    is_single_line = staves.has_few_chords(steps) and staves.find_fitting_clef(pitches) is not None
    is_single_line = is_single_line and not staves.has_two_hands(notes, steps)
    return Assignments(pitches, fifths, staff_indices, predictions["voice"] @ [-1, 1], is_single_line)


def _copy_from_score(notes: NoteArray) -> Assignments:
    staff_indices = (notes.staff - notes.staff.min()).astype(int)
    first_voices = np.full(staff_indices.max() + 1, notes.voice.max())
    np.minimum.at(first_voices, staff_indices, notes.voice)
    lower_voice_logits = np.where(notes.voice > first_voices[staff_indices], 5, -5)
    return Assignments(notes.rounded_pitch, notes.fifths.astype(int), staff_indices, lower_voice_logits, False)


def _round_to_scale(pitches: np.ndarray, sharps: np.ndarray) -> np.ndarray:
    """Round `pitches` to integers, with a bias towards the scale of the key signature `sharps`."""
    floors = np.floor(pitches).astype(int)
    is_lower_diatonic, is_upper_diatonic = ((7 * pitch - sharps + 1) % 12 < 7 for pitch in (floors, floors + 1))
    return floors + (pitches - floors + _SCALE_BIAS * is_upper_diatonic - _SCALE_BIAS * is_lower_diatonic > 0.5)


def _spell_pitches(pitches: np.ndarray, log_probs: np.ndarray, centres: np.ndarray, sharps: np.ndarray) -> np.ndarray:
    """Return each note's position on the line of fifths, given `log_probs` relative to the tonal `centres`."""
    centres = centres + 12 * np.rint((sharps + 2 - centres) / 12).astype(int)
    fifths = centres[:, None] + np.arange(-MAX_FIFTHS, MAX_FIFTHS + 1)
    is_diatonic = np.isin(fifths - sharps[:, None], [*range(-1, 7), 8])  # includes minor's raised degrees
    matches_pitch = (fifths - 7 * pitches[:, None]) % 12 == 0
    log_probs = np.where(matches_pitch, log_probs.clip(-12) + _DIATONIC_BONUS * is_diatonic, -np.inf)
    return fifths[np.arange(len(fifths)), (log_probs - 0.1 * abs(fifths - sharps[:, None] - 2)).argmax(axis=1)]
