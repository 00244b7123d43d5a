"""The sustain pedal: its spans, their MIDI controls, and their estimation from key releases and offsets."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from keras_notes.core.errors import LabelError
from keras_notes.core.instrumentation import ALL_CHANNELS, CONTROL_DTYPE
from keras_notes.core.note_array import NoteArray

CONTROL_CHANGE, SUSTAIN_CONTROLLER, RESET_CONTROLLERS = 0xB0, 64, 121
TOLERANCE_SECONDS, TOLERANCE_RATIO = 0.05, 0.2  # between a note's offset and its end under the pedal; as in mir_eval
MAX_DAMPING_SECONDS = 0.08  # how long a sound may outlast the release without a pedal
SPAN_COST = 0.9  # relative to a gain of 1 for each note that a span sustains until its offset
DECAY_SECONDS = 3.0  # extending a note costs exp(-duration / DECAY_SECONDS), as a long note may have decayed
MIN_GAP_SECONDS, MIN_SPAN_SECONDS = 0.05, 0.15
PRESS_DELAY_SECONDS = 0.1  # after the first onset that a span sustains
MAX_SPAN_EVENTS = 256  # releases and offsets


@dataclass(frozen=True, slots=True)
class Pedal:
    """An interval in which the sustain pedal is down.

    Args:
        onset, offset: The times at which it is pressed and lifted, in seconds.

    Example:
        >>> kn.Notes([kn.Note(0, 2, 48, release=0.5), kn.Note(0.5, 2, 55, release=1)]).pedals
        [Pedal(onset=0.1, offset=2.0)]
    """

    onset: float
    offset: float

    def __post_init__(self) -> None:
        if not 0 <= self.onset <= self.offset < math.inf:
            raise LabelError(f"expected 0 <= onset <= offset, but onset is {self.onset} and offset is {self.offset}")


def is_sustain_control(controls: np.ndarray) -> np.ndarray:
    return (controls["status"] == CONTROL_CHANGE) & (controls["data1"] == SUSTAIN_CONTROLLER)


def pedals_to_controls(pedals_by_part: Iterable[tuple[int, Iterable[Pedal]]]) -> np.ndarray:
    """Convert pairs of a part index and its pedals to rows of `CONTROL_DTYPE`, in playback order."""
    rows = [
        (time, part_index, ALL_CHANNELS, CONTROL_CHANGE, SUSTAIN_CONTROLLER, value)
        for part_index, pedals in pedals_by_part
        for pedal in sorted(pedals, key=lambda pedal: pedal.onset)
        for time, value in ((pedal.onset, 127), (pedal.offset, 0))
    ]
    return np.array(sorted(rows, key=lambda row: row[0]), CONTROL_DTYPE)


def controls_to_pedals(controls: np.ndarray, end_time: float) -> list[Pedal]:
    """Return the spans in which any channel's pedal is down. A pedal that is never lifted lasts until `end_time`."""
    is_reset = (controls["status"] == CONTROL_CHANGE) & (controls["data1"] == RESET_CONTROLLERS)
    pedals, pressed_channels, onset = [], set[tuple[int, int]](), 0.0
    for time, part_index, channel, _, controller, value in controls[is_sustain_control(controls) | is_reset].tolist():
        if controller == SUSTAIN_CONTROLLER and value >= 64:
            onset = onset if pressed_channels else time
            pressed_channels.add((part_index, channel))
        elif (part_index, channel) in pressed_channels:
            pressed_channels.remove((part_index, channel))
            if not pressed_channels and onset < time:
                pedals.append(Pedal(onset, time))
    return [*pedals, Pedal(onset, end_time)] if pressed_channels and onset < end_time else pedals


def limit_releases(notes: NoteArray, pedals: list[Pedal]) -> np.ndarray:
    """Return the releases of `notes`, each delayed if necessary so that under `pedals` it ends near its offset."""
    onsets, offsets = np.array([(-1, -1), *((pedal.onset, pedal.offset) for pedal in pedals)]).T
    lift_times = offsets[np.searchsorted(onsets, notes.release, "right") - 1]
    releases, earliest_ends = np.minimum(notes.release, notes.offset), _compute_earliest_ends(notes)
    is_sustained = (releases < lift_times) & (notes.offset <= lift_times + _compute_tolerances(notes))
    return np.where(is_sustained, releases, np.maximum(releases, earliest_ends))


def estimate_pedals(notes: NoteArray) -> list[Pedal]:
    """Return the spans that best sustain `notes` from their releases to their offsets, by dynamic programming.

    A span gains for each note that it sustains until its offset, and loses for each that it extends beyond it.
    """
    is_early = notes.release < _compute_earliest_ends(notes)
    lift_times = np.unique(notes.offset[is_early])
    tolerances, order = _compute_tolerances(notes), np.lexsort((notes.onset, notes.pitch))
    next_onsets = np.empty(len(notes))  # of the same key; they end a note under any pedal
    next_onsets[order] = np.where(np.diff(notes.pitch[order], append=-1), np.inf, np.roll(notes.onset[order], -1))
    extension_costs = np.exp((notes.onset - notes.offset) / DECAY_SECONDS) * (next_onsets > notes.offset + tolerances)

    # Each early release and each offset is an event, which scores for the spans that contain it.
    event_times = np.r_[notes.release[is_early], notes.offset]
    order = np.argsort(event_times, kind="stable")
    note_indices, event_times = np.r_[np.flatnonzero(is_early), np.arange(len(notes))][order], event_times[order]
    is_release = order < is_early.sum()
    offsets, tolerances = notes.offset[note_indices], tolerances[note_indices]
    costs = extension_costs[note_indices] * ~is_release
    previous_counts = np.searchsorted(lift_times, event_times - MIN_GAP_SECONDS)  # of the lifts that can precede it
    earliest_press_times = np.minimum(event_times, notes.onset[note_indices] + PRESS_DELAY_SECONDS)
    totals, first_events = np.zeros(len(lift_times) + 1), np.full(len(lift_times) + 1, -1)
    for count, (lift, end) in enumerate(zip(lift_times, np.searchsorted(event_times, lift_times), strict=True), 1):
        window = slice(end - 1, end - 1 - MAX_SPAN_EVENTS if end > MAX_SPAN_EVENTS else None, -1)
        errors = (lift - offsets[window]) / tolerances[window]
        gains = is_release[window] * (errors >= -1) * (1 - 0.1 * np.minimum(abs(errors), 1))
        scores = np.cumsum(gains - costs[window] * (errors > 1)) + totals[previous_counts[window]] - SPAN_COST
        scores[(gains == 0) | (earliest_press_times[window] > lift - MIN_SPAN_SECONDS)] = 0
        best_index = int(scores.argmax())
        totals[count] = max(totals[count - 1], scores[best_index])
        if totals[count] > totals[count - 1]:
            first_events[count] = end - 1 - best_index

    # Press early, as pianists do: soon after the onset, but after the preceding offset and the preceding lift.
    last_offsets = np.maximum.accumulate(np.where(costs > 0, event_times, -1))
    press_times = np.maximum(earliest_press_times, last_offsets + 0.01)
    spans, count = [], len(lift_times)
    while count:
        if (event := first_events[count]) >= 0:
            spans.append((press_times[event], event_times[event] - 0.005, lift_times[count - 1]))
        count = previous_counts[event] if event >= 0 else count - 1
    pedals: list[Pedal] = []
    for press_time, latest_press_time, lift in reversed(spans):
        press_time = min(max(press_time, pedals[-1].offset + PRESS_DELAY_SECONDS if pedals else 0), latest_press_time)
        pedals.append(Pedal(round(max(float(press_time), 0), 4), float(lift)))
    return pedals


def _compute_earliest_ends(notes: NoteArray) -> np.ndarray:
    """Return the earliest time at which each note may be damped, given that its sound lasts until its offset."""
    durations = notes.offset - notes.onset
    return (notes.offset - np.minimum(MAX_DAMPING_SECONDS, durations / 2)).round(4)


def _compute_tolerances(notes: NoteArray) -> np.ndarray:
    return np.maximum(TOLERANCE_RATIO * (notes.offset - notes.onset), TOLERANCE_SECONDS)
