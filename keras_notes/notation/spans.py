"""The notated start and end of each note, in grid steps."""

from collections.abc import Callable

import numpy as np

from keras_notes.analysis.analyzer import Analysis
from keras_notes.analysis.features import NOTE_VALUES
from keras_notes.analysis.rhythm import snap_to_grid
from keras_notes.core.metre import BEAT_STEPS, QUINTUPLET_STEPS
from keras_notes.core.options import WriteOptions
from keras_notes.notation import staves
from keras_notes.notation.lengths import choose_lengths, find_next_onsets


def _create_snap_function(
    analysis: Analysis, onsets: np.ndarray, options: WriteOptions
) -> Callable[[np.ndarray], np.ndarray]:
    """Return a function that rounds steps to the division that the staff's `onsets` give each beat."""
    bar_starts = np.array([bar.start for bar in analysis.bars])
    is_compound = np.array([bar.metre.is_compound for bar in analysis.bars])
    first_metres = {bar.metre.is_compound: bar.metre for bar in reversed(analysis.bars)}
    grid_steps = [
        options.get_grid_steps(first_metres.get(is_compound_metre, analysis.rhythm.metre))
        for is_compound_metre in (False, True)
    ]
    triplet_beats = np.flatnonzero(np.bincount(onsets // BEAT_STEPS, 1.0 * (onsets % 3 > 0) - (onsets % 4 > 0)) > 0)
    quintuplet_beats = onsets[np.isin(onsets % BEAT_STEPS, QUINTUPLET_STEPS[1:])] // BEAT_STEPS

    def snap_steps(positions: np.ndarray) -> np.ndarray:
        duplet_steps, triplet_steps = (
            snap_to_grid(positions, [s for s in grid_steps[0] if s % unit == 0]) for unit in (3, 4)
        )
        steps = np.where(np.isin(positions // BEAT_STEPS, triplet_beats), triplet_steps, duplet_steps)
        quintuplet_steps = snap_to_grid(positions, list(QUINTUPLET_STEPS))
        steps = np.where(np.isin(positions // BEAT_STEPS, quintuplet_beats), quintuplet_steps, steps)
        is_in_compound_bar = is_compound[np.searchsorted(bar_starts, positions, "right") - 1]
        return np.where(is_in_compound_bar, snap_to_grid(positions, grid_steps[1]), steps)

    return snap_steps


def quantise_spans(
    analysis: Analysis, staff_notes: list[np.ndarray], options: WriteOptions
) -> tuple[np.ndarray, np.ndarray]:
    """Return the notated start and end steps of the notes. `staff_notes` has the note indices of each staff.

    Within a beat, a staff has at most one kind of tuplet.
    """
    start_steps, end_steps = analysis.rhythm.steps.copy(), analysis.rhythm.steps.copy()
    for indices in (group[np.argsort(start_steps[group], kind="stable")] for group in staff_notes if len(group)):
        snap_steps = _create_snap_function(analysis, start_steps[indices], options)
        start_steps[indices] = onsets = snap_steps(start_steps[indices])
        if analysis.lengths is None:
            is_melody = len(staff_notes) == 1 and staves.has_few_chords(onsets)
            lengths = choose_lengths(analysis, indices, onsets, is_melody)
            if analysis.grid and analysis.notes.release is not None:  # a key may be held beyond the longest value
                pressed_steps = np.rint(analysis.rhythm.seconds_to_steps(analysis.notes.release[indices]) / BEAT_STEPS)
                pressed_steps = BEAT_STEPS * pressed_steps.astype(int) - onsets
                lengths = np.where(pressed_steps > NOTE_VALUES[-1], pressed_steps, lengths)
        else:
            lengths = analysis.lengths[indices]
        offsets = snap_steps(onsets + lengths)
        for padding_steps in (1, 2, 4, 8, 12):  # lengthen notes that are shorter than the grid spacing
            offsets = np.where(
                (offsets > onsets) | (lengths == 0), offsets, snap_steps(onsets + lengths + padding_steps)
            )
        end_steps[indices] = offsets
    return start_steps, end_steps


def quantise_drum_spans(
    analysis: Analysis, voice_notes: list[np.ndarray], options: WriteOptions
) -> tuple[np.ndarray, np.ndarray]:
    """Return the start and end steps of the drum hits. `voice_notes` has the hit indices of each voice.

    A hit ends at the next hit of its voice or at the end of its beat, whichever is earlier.
    """
    start_steps, end_steps = analysis.rhythm.steps.copy(), analysis.rhythm.steps.copy()
    for indices in filter(len, voice_notes):
        start_steps[indices] = onsets = _create_snap_function(analysis, start_steps[indices], options)(
            start_steps[indices]
        )
        end_steps[indices] = np.minimum(find_next_onsets(onsets), (onsets // BEAT_STEPS + 1) * BEAT_STEPS)
    return start_steps, end_steps
