"""The number of staves of a part, and the assignment of notes to hands."""

from itertools import repeat

import numpy as np

from keras_notes.analysis.features import get_releases
from keras_notes.analysis.search import decode_viterbi
from keras_notes.core.metre import BEAT_STEPS
from keras_notes.core.note_array import NoteArray

MIDDLE_C = 60
CLEF_RANGES = {"treble": (52, np.inf), "bass": (0, 67), "treble_8vb": (40, 79)}  # the last is a guitar's
MAX_STAFF_SEMITONES = 32
KEYBOARD_PROGRAMS = {*range(9), *range(16, 22), 46}  # General MIDI's pianos, celesta, organs and harp
MIN_CHORDAL_DENSITY = 1.4  # notes per onset
HAND_SPAN_SEMITONES = 12
LEGATO_OVERLAP_SECONDS = 0.06  # a key that is released within this time after an onset isn't held during it
MIN_BASS_INTERVAL = 7  # semitones from a left-hand note to the line above it
PARTIAL_INTERVALS = (12, 19, 24)  # a transcriber may report these above any note
MIN_BASS_NOTE_COUNT, MIN_BASS_NOTES_PER_BEAT = 4, 0.2
MIN_WIDE_BASS_NOTES_PER_BEAT = 0.1  # for a range that fits neither piano clef, which is itself evidence of two hands

SPLIT_PITCHES = np.arange(40, 86)  # candidates for the lowest pitch of the right hand
# Costs in log probability, chosen on the even-numbered half of the development performances.
PROXIMITY_COST = 2.0  # for a note next to the split pitch
REGISTER_COST = 0.2  # per semitone that a note is on the other hand's side of middle C
# The next two apply to the keys of each onset, and again to all keys that are then held.
STRETCH_COST = 1.0  # per semitone beyond `HAND_SPAN_SEMITONES`
IDLE_HAND_COST = 0.5  # for one hand with several keys while the other has none
SPLIT_SHIFT_COST = 0.6  # per semitone that the split pitch changes
MIN_GAP_LOG_PROB = -2.5  # of a staff, for a note to move into a gap in that staff's run


def has_few_chords(steps: np.ndarray) -> bool:
    """Return whether `steps` has fewer than `MIN_CHORDAL_DENSITY` notes per onset."""
    return len(steps) < MIN_CHORDAL_DENSITY * len(set(steps.tolist()))


def is_single_line(steps: np.ndarray, pitches: np.ndarray) -> bool:
    """Return whether `steps` has few chords and `pitches` fit a piano clef."""
    return not len(steps) or (has_few_chords(steps) and find_fitting_clef(pitches) in ("treble", "bass"))


def find_fitting_clef(pitches: np.ndarray) -> str | None:
    """Return the first clef whose `CLEF_RANGES` entry covers the nonempty `pitches`, except outliers, or None."""
    min_pitch, max_pitch = np.sort(pitches)[[len(pitches) // 25, -1 - len(pitches) // 25]]
    return next((clef for clef, (low, high) in CLEF_RANGES.items() if low <= min_pitch and max_pitch <= high), None)


def has_two_hands(notes: NoteArray, steps: np.ndarray) -> bool:
    """Return whether the nonempty `notes`, with onsets at `steps`, regularly have a bass note under another line.

    A bass note is at least `MIN_BASS_INTERVAL` below a simultaneous note, or is held under the next two onsets.
    It counts twice if one hand can't span the interval.
    """
    order = np.lexsort((notes.pitch, steps))
    notes, (_, chord_starts) = notes[order], np.unique(steps[order], return_index=True)
    bass_notes, top_pitches = notes[chord_starts], np.maximum.reduceat(notes.rounded_pitch, chord_starts)
    bass_pitches = bass_notes.rounded_pitch
    intervals = top_pitches - bass_pitches
    is_held = get_releases(bass_notes)[:-2] > bass_notes.onset[2:] + LEGATO_OVERLAP_SECONDS
    is_held &= np.minimum(bass_pitches[1:-1], bass_pitches[2:]) > bass_pitches[:-2]
    is_partial = np.isin(intervals, PARTIAL_INTERVALS)
    intervals[is_partial] = 0
    held_intervals = is_held * (np.maximum(top_pitches[1:-1], top_pitches[2:]) - bass_pitches[:-2])
    intervals[:-2] = np.maximum(intervals[:-2], held_intervals)
    bass_note_count = np.sum(intervals >= MIN_BASS_INTERVAL) + np.sum(intervals > HAND_SPAN_SEMITONES)
    is_wide = find_fitting_clef(notes.rounded_pitch) not in ("treble", "bass")
    min_notes_per_beat = MIN_WIDE_BASS_NOTES_PER_BEAT if is_wide else MIN_BASS_NOTES_PER_BEAT
    return bool(bass_note_count >= max(MIN_BASS_NOTE_COUNT, min_notes_per_beat * np.ptp(steps) / BEAT_STEPS))


def has_one_staff(program: int, pitches: np.ndarray) -> bool:
    """Return whether General MIDI's `program` is written on one staff, and `pitches` fit on it."""
    max_range = 60 if 24 <= program < 40 else MAX_STAFF_SEMITONES  # guitars and basses never have two
    return program not in KEYBOARD_PROGRAMS and bool(np.ptp(np.percentile(pitches, [4, 96])) <= max_range)


def get_requested_staff_count(staff_count: int | None, program: int, programs: list[int]) -> int | None:
    """Return the option `staff_count` if it applies to a part with `program`, among pitched parts with `programs`.

    In an ensemble, 2 applies only to a keyboard that isn't already split into a part for each hand.
    """
    is_whole_keyboard = program in KEYBOARD_PROGRAMS and programs.count(program) == 1
    return staff_count if staff_count == 1 or len(programs) <= 1 or is_whole_keyboard else None


def assign_staves(notes: NoteArray, steps: np.ndarray, log_probs: np.ndarray) -> np.ndarray:
    """Return the staff (0 is the upper) of each of `notes`, by Viterbi decoding of a split pitch per onset.

    `steps` are their onsets, and `log_probs` has a column for each staff.
    """
    order = np.argsort(steps, kind="stable")
    notes, log_probs = notes[order], log_probs[order].astype(np.float32).clip(-5)
    _, chord_starts, chord_ids = np.unique(steps[order], return_index=True, return_inverse=True)
    pitches, keys = notes.rounded_pitch, np.arange(128)[:, None]
    register_semitones = np.where(keys >= SPLIT_PITCHES, MIDDLE_C - keys, keys - MIDDLE_C).clip(0, 18)
    key_costs = PROXIMITY_COST * np.exp(-abs(keys + 0.5 - SPLIT_PITCHES) / 2) + REGISTER_COST * register_semitones
    model_log_probs = np.where(pitches[:, None] >= SPLIT_PITCHES, log_probs[:, :1], log_probs[:, 1:])
    costs = np.add.reduceat(key_costs.astype(np.float32)[pitches] - model_log_probs, chord_starts)

    held_spans = new_spans = _compute_hand_spans(pitches, chord_ids, chord_ids + 1)
    if notes.release is not None:
        end_ids = np.searchsorted(notes.onset[chord_starts], notes.release - LEGATO_OVERLAP_SECONDS)
        held_spans = _compute_hand_spans(pitches, chord_ids, np.maximum(end_ids, chord_ids + 1))
    for spans in (new_spans, held_spans):
        costs += STRETCH_COST * (spans - HAND_SPAN_SEMITONES).clip(0, 8).sum(axis=0, dtype=np.int16)
        costs += IDLE_HAND_COST * ((spans.min(axis=0) < 0) & (spans.max(axis=0) > 0))

    split_indices = decode_viterbi(-costs, repeat(-SPLIT_SHIFT_COST * abs(SPLIT_PITCHES[:, None] - SPLIT_PITCHES)))
    is_left_hand = pitches < SPLIT_PITCHES[split_indices][chord_ids]
    for staff, is_own in enumerate((~is_left_hand, is_left_hand)):
        is_plausible = log_probs[:, staff] > MIN_GAP_LOG_PROB
        is_left_hand[_find_gap_notes(steps[order], pitches * (2 * staff - 1), is_own) & is_plausible] = staff
    staff_indices = np.empty(len(order), int)
    staff_indices[order] = is_left_hand
    return staff_indices


def _find_gap_notes(steps: np.ndarray, heights: np.ndarray, is_own: np.ndarray) -> np.ndarray:
    """Return a mask of the other hand's chord notes that fill a one-note gap in a run of the `is_own` notes.

    `steps` are sorted. `heights` are the pitches, negated if the run is the right hand's.
    """
    own_steps, own_heights = steps[is_own], heights[is_own]
    if not len(own_steps):
        return is_own
    _, chord_starts, chord_ids, chord_sizes = np.unique(steps, True, True, True)
    is_gap = ~np.isin(steps, own_steps) & (chord_sizes[chord_ids] > 1)
    is_gap &= heights == np.minimum.reduceat(heights, chord_starts)[chord_ids]
    next_indices = np.searchsorted(own_steps, steps).clip(max=len(own_steps) - 1)
    intervals = own_steps[next_indices] - steps
    is_gap &= (intervals > 0) & (intervals <= BEAT_STEPS // 2) & (steps - own_steps[next_indices - 1] == intervals)
    distances = np.maximum(abs(heights - own_heights[next_indices]), abs(heights - own_heights[next_indices - 1]))
    return is_gap & (distances <= HAND_SPAN_SEMITONES)


def _compute_hand_spans(pitches: np.ndarray, start_ids: np.ndarray, end_ids: np.ndarray) -> np.ndarray:
    """Return the semitones spanned by each (hand, chord, split pitch); negative if that hand holds no key.

    Each of `pitches` is held from the chord at `start_ids` until before the one at `end_ids`. The left hand is first.
    """
    changes = np.zeros((start_ids[-1] + 2, 128), np.int16)
    np.add.at(changes, (start_ids, pitches), 1)
    np.add.at(changes, (end_ids, pitches), -1)
    is_held, keys = changes.cumsum(axis=0, dtype=np.int16)[:-1] > 0, np.arange(128, dtype=np.int16)
    highest_below = np.maximum.accumulate(np.where(is_held, keys, -1), axis=1)
    lowest_above = np.minimum.accumulate(np.where(is_held, keys, 128)[:, ::-1], axis=1)[:, ::-1]
    left_spans = highest_below[:, SPLIT_PITCHES - 1] - lowest_above[:, :1]
    return np.stack([left_spans, highest_below[:, -1:] - lowest_above[:, SPLIT_PITCHES]])
