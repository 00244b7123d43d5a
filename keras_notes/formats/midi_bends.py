"""MIDI pitch bends, from a melody's contour or from each note's deviations.

`rows` are those of a track's notes: start tick, end tick, pitch, velocity and channel.
"""

import numpy as np

from keras_notes.core.constants import FRAME_RATE
from keras_notes.core.contour import Contour, hz_to_midi
from keras_notes.core.note_array import DEVIATION_STEPS, NoteArray
from keras_notes.formats import smf

BEND_SEMITONES, BEND_CENTRE = 2, 8192
BEND_RANGE_CONTROLS = ((101, 0), (100, 0), (6, BEND_SEMITONES), (38, 0))


def has_deviations(notes: NoteArray) -> bool:
    return notes.deviations is not None and any(notes.deviations)


def assign_note_channels(rows: np.ndarray, channels: list[int]) -> list[int]:
    """Return for each of `rows` the one of `channels` that has been free the longest, or else is free the soonest."""
    end_by_channel, note_channels = dict.fromkeys(channels, -1), []
    for end_tick in rows[:, 1].tolist():
        note_channels.append(channel := min(end_by_channel, key=end_by_channel.__getitem__))
        end_by_channel[channel] = max(end_by_channel[channel], end_tick)
    return note_channels


def build_bend_controls(notes: NoteArray, contour: Contour | None, rows: np.ndarray) -> np.ndarray:
    """Return rows of tick, status, two data bytes and channel: each channel's bend range, then the bends."""
    is_per_note = contour is None and has_deviations(notes)
    tick, value, channel = (
        _compute_note_bends(notes, rows) if is_per_note else _compute_contour_bends(notes, contour, rows)
    ).T
    range_rows = [(0, smf.CONTROL, *pair, c) for c in np.unique(rows[:, 4]).tolist() for pair in BEND_RANGE_CONTROLS]
    return np.r_[range_rows, np.c_[tick, np.full_like(tick, smf.BEND), value & 0x7F, value >> 7, channel]]


def _semitones_to_bend(semitones: np.ndarray) -> np.ndarray:
    return np.rint(BEND_CENTRE * (1 + semitones / BEND_SEMITONES)).clip(0, 2 * BEND_CENTRE - 1)


def _compute_note_bends(notes: NoteArray, rows: np.ndarray) -> np.ndarray:
    """Return pitch bends (tick, value, channel) at each onset and each change of its `deviations`, and final resets."""
    bends, next_start_by_channel = [], dict[int, int]()
    columns = rows.tolist(), (notes.offset - notes.onset).tolist(), notes.deviations
    for (start, end, _, _, channel), seconds, deviations in reversed(list(zip(*columns, strict=True))):
        steps = np.pad(np.frombuffer(deviations or b"\0", np.int8), 1, "edge")
        steps = np.sort([steps[:-2], steps[1:-1], steps[2:]], axis=0)[1].astype(int)  # a median filter
        frames = np.flatnonzero(np.diff(steps, prepend=steps[0] + 1))
        ticks = start + (end - start) * frames / max(seconds * FRAME_RATE, 1)
        note_bends = np.c_[ticks, _semitones_to_bend(steps[frames] / DEVIATION_STEPS), np.full(len(frames), channel)]
        bends.append(note_bends[ticks < min(end, next_start_by_channel.get(channel, end))])
        next_start_by_channel[channel] = start
    resets = [(rows[:, 1].max(), BEND_CENTRE, channel) for channel in next_start_by_channel]
    return np.concatenate([*reversed(bends), resets]).astype(int)


def _compute_contour_bends(notes: NoteArray, contour: Contour | None, rows: np.ndarray) -> np.ndarray:
    """Return pitch bends (tick, value, channel) at each onset and each `contour` frame, and a final reset."""
    start_ticks, end_ticks, midi_pitches, _, channel = rows.T
    note_indices, times, pitches = np.arange(len(rows)), notes.onset, notes.pitch
    if contour is not None:
        frame_note_indices = np.searchsorted(notes.onset, contour.time, "right") - 1
        is_in_note = (
            (frame_note_indices >= 0) & (contour.time < notes.offset[frame_note_indices]) & (contour.frequency > 0)
        )
        onset_pitches = contour.pitches_at(times)
        note_indices, times = (
            np.r_[note_indices, frame_note_indices[is_in_note]],
            np.r_[times, contour.time[is_in_note]],
        )
        pitches = np.r_[np.where(onset_pitches > 0, onset_pitches, pitches), hz_to_midi(contour.frequency[is_in_note])]
    duration_fractions = (times - notes.onset[note_indices]) / np.maximum(notes.offset - notes.onset, 1e-9)[
        note_indices
    ]
    bend_values = _semitones_to_bend(pitches - midi_pitches[note_indices])
    bends = np.c_[
        start_ticks[note_indices] + duration_fractions * (end_ticks - start_ticks)[note_indices],
        bend_values,
        channel[note_indices],
    ].astype(int)
    return np.r_[bends[np.argsort(times, kind="stable")], [[end_ticks.max(), BEND_CENTRE, channel[-1]]]]
