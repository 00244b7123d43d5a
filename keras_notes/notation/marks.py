"""The pedal marks, dynamics and staccato dots that a piano performance implies."""

from collections.abc import Sequence
from itertools import repeat

import numpy as np

from keras_notes.analysis.analyzer import Analysis
from keras_notes.analysis.search import decode_viterbi
from keras_notes.core.metre import BEAT_STEPS
from keras_notes.core.pedals import Pedal
from keras_notes.notation.symbols import Bar

PEDAL_LEAD_SECONDS = 0.08  # a pedal that is pressed this early belongs to the next onset
MAX_PEDAL_DELAY_SECONDS = 0.6  # from an onset to the pedal that sustains it
MAX_BEAT_DELAY_SECONDS = 0.3  # a pedal that follows a beat's first onset within this time is printed there
MAX_CHANGE_SECONDS = 0.35  # a shorter gap between two pedals is closed
MAX_RELEASE_ERROR_SECONDS = 0.25  # from a pedal's release to the onset at which it is printed
MIN_PEDAL_SECONDS = 0.5  # a shorter pedal only joins two notes, and isn't printed

DYNAMIC_VELOCITIES = {"pp": 34, "p": 48, "mf": 64, "f": 80, "ff": 96}
VELOCITY_SCALE = 16  # an error of this size costs 1 per second
DYNAMIC_CHANGE_COST, MID_BAR_DYNAMIC_COST = 3.0, 0.7

MAX_STACCATO_RATIO = 0.55  # of the sounding duration to the notated one
MAX_STACCATO_SECONDS = 0.25  # of sound
MIN_STACCATO_VALUE_SECONDS = 0.17  # faster notes are detached without a mark
ARTICULATION_CHANGE_COST = 0.15  # in the unit of the ratio


def quantise_pedals(analysis: Analysis, steps: np.ndarray, pedals: Sequence[Pedal]) -> list[tuple[int, int]]:
    """Return the disjoint start and end steps of `pedals`. `steps` are the notes' notated onsets.

    A pedal starts at the onset that it sustains, and ends at a nearby onset or else on a beat.
    """
    order = np.lexsort((analysis.notes.onset, steps))
    onset_steps, chord_starts = np.unique(steps[order], return_index=True)
    onset_times = np.maximum.accumulate(analysis.notes.onset[order][chord_starts])
    spans: list[tuple[int, int]] = []
    previous_release_time = 0.0
    for pedal in pedals:
        press_time, release_time = pedal.onset, pedal.offset
        index = int(np.searchsorted(onset_times, press_time + PEDAL_LEAD_SECONDS)) - 1
        index += index < 0 or press_time - onset_times[index] > MAX_PEDAL_DELAY_SECONDS
        if index == len(onset_times) or release_time - onset_times[index] < MIN_PEDAL_SECONDS:
            continue
        beat_index = int(np.searchsorted(onset_steps, onset_steps[index] // BEAT_STEPS * BEAT_STEPS))
        index = beat_index if press_time - onset_times[beat_index] < MAX_BEAT_DELAY_SECONDS else index
        next_index = min(int(np.searchsorted(onset_times, release_time)), len(onset_times) - 1)
        end_index = min(next_index, max(next_index - 1, 0), key=lambda i: abs(onset_times[i] - release_time))
        start, end = int(onset_steps[index]), int(onset_steps[end_index])
        if abs(onset_times[end_index] - release_time) > MAX_RELEASE_ERROR_SECONDS:
            end = BEAT_STEPS * round(float(analysis.rhythm.seconds_to_steps(np.array(release_time))) / BEAT_STEPS)
        if end <= start:
            continue
        if spans and start <= spans[-1][0]:  # two pedals on one chord are printed as one
            start = spans.pop()[0]
        elif spans and (start < spans[-1][1] or press_time - previous_release_time < MAX_CHANGE_SECONDS):
            spans[-1] = spans[-1][0], start
        spans.append((start, end))
        previous_release_time = release_time
    return spans


def estimate_dynamics(analysis: Analysis, steps: np.ndarray) -> dict[int, str]:
    """Return dynamics by step, for the lasting changes of velocity. A lone mark requires a MIDI file."""
    if not np.ptp(analysis.notes.velocity):
        return {}
    order = np.argsort(steps, kind="stable")
    onset_steps, chord_starts = np.unique(steps[order], return_index=True)
    velocities = np.maximum.reduceat(analysis.notes.velocity[order], chord_starts)
    durations = np.diff(analysis.rhythm.steps_to_seconds(np.r_[onset_steps, onset_steps[-1] + BEAT_STEPS])).clip(max=1)
    errors = (velocities[:, None] - list(DYNAMIC_VELOCITIES.values())) / VELOCITY_SCALE
    _, beat_starts = np.unique(onset_steps // BEAT_STEPS, return_index=True)
    costs = np.add.reduceat(durations[:, None] * np.minimum(errors**2, 2 * abs(errors)), beat_starts)
    mark_steps, is_change = onset_steps[beat_starts], 1 - np.eye(len(DYNAMIC_VELOCITIES))
    is_mid_bar = ~np.isin(mark_steps[1:], [bar.start for bar in analysis.bars])
    path = decode_viterbi(-costs, (-c * is_change for c in DYNAMIC_CHANGE_COST + MID_BAR_DYNAMIC_COST * is_mid_bar))
    if analysis.notes.channel is None and not np.ptp(path):  # transcribed velocities are only relative
        return {}
    names = list(DYNAMIC_VELOCITIES)
    return {int(mark_steps[index]): names[path[index]] for index in np.flatnonzero(np.diff(path, prepend=-1))}


def mark_staccato(analysis: Analysis, bars: list[Bar], bar_starts: Sequence[int]) -> None:
    """Set `is_staccato` on the untied symbols of `bars`, of up to a beat, that sound much shorter than notated.

    Consecutive symbols tend to get the same articulation.
    """
    assert analysis.note_indices is not None
    notes = analysis.notes
    seconds_by_note = dict(zip(analysis.note_indices.tolist(), (notes.offset - notes.onset).tolist(), strict=True))
    candidates = [
        (bar_start + symbol.start, symbol)
        for bar_start, bar in zip(bar_starts, bars, strict=True)
        for voice in bar.voices
        for symbol in voice
        if symbol.heads and symbol.length <= BEAT_STEPS and not (symbol.ends_tie or symbol.starts_tie)
    ]
    spans = np.array([(start, start + symbol.length) for start, symbol in candidates]).reshape(-1, 2)
    notated_seconds = np.diff(analysis.rhythm.steps_to_seconds(spans))[:, 0]
    indices = np.flatnonzero(notated_seconds >= MIN_STACCATO_VALUE_SECONDS)
    if not len(indices):
        return
    symbols = [candidates[index][1] for index in indices.tolist()]
    sounding_seconds = np.array([min(seconds_by_note[head.note_index] for head in s.heads) for s in symbols])
    max_seconds = np.minimum(notated_seconds[indices], MAX_STACCATO_SECONDS / MAX_STACCATO_RATIO)
    margins = MAX_STACCATO_RATIO - sounding_seconds / max_seconds
    path = decode_viterbi(np.c_[0 * margins, margins], repeat(-ARTICULATION_CHANGE_COST * (1 - np.eye(2))))
    for symbol, is_staccato in zip(symbols, path.tolist(), strict=True):
        symbol.is_staccato = bool(is_staccato)
