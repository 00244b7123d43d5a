"""Beat tracking on the notation model's predictions, with the same `BeatSearch` as on the rhythm model's.

The search's frames are nominal grid steps: elapsed time at the estimated tempo, partly freed from rubato.
"""

from typing import NamedTuple

import numpy as np

from keras_notes.analysis.beat_search import IRREGULAR_BAR_COST, BeatSearch
from keras_notes.analysis.beats import LAG_FRAMES
from keras_notes.analysis.features import MAX_STEP
from keras_notes.core.metre import BEAT_STEPS, Metre

PERIODS = np.arange(16, 37)  # in frames; the estimated tempo has `BEAT_STEPS`
TEMPO_CHANGE_COST = 11.0
BEAT_BIAS = 0.5  # added to a beat's log odds; a higher value inserts beats into a ritardando
BEAT_NUMBER_WEIGHT = 0.85  # of a beat's predicted number in its bar, against a uniform distribution
MIN_BEAT_PROBABILITY, MAX_BEAT_PROBABILITY = 0.02, 0.97
PREDICTED_STEP_WEIGHT = 0.45  # in the geometric mean of a predicted step and the elapsed time
DOWNBEAT_BONUS = 100.0  # forces a downbeat
DOWNBEAT_TOLERANCE_FRAMES = 3
ROTATION_COST = 10.0  # if a given downbeat lowers the best score by more, the predictions are rotated to fit it
MAX_STEADY_CHANGE_FRAMES = 4.5  # between two consecutive beat periods
MARGIN_FRAMES = 2


class TrackedBeats(NamedTuple):
    beats: np.ndarray  # each note's onset in beats from a bar line
    position: np.ndarray  # the predicted log probabilities of positions in the bar, rotated to fit a given downbeat


def track_note_beats(
    step: np.ndarray, position: np.ndarray, nominal_beats: np.ndarray, metre: Metre, downbeat: float | None = None
) -> TrackedBeats:
    """Find the beats of a performance in `metre`, which need not be one of `METRE_CLASSES`.

    Args:
        step, position: The notation model's log probabilities.
        nominal_beats: The onsets, as elapsed time in units of the estimated beat period.
        downbeat: The time of a known bar line, in the same units. With it, no bar ends early.
    """
    position = _adapt_positions(position, metre)[:, : metre.bar_steps]
    frames, skipped_beats = _compute_frames(step, nominal_beats, metre)
    if downbeat is None:
        beats, _ = _search_beats(position, frames, metre, irregular_bar_cost=IRREGULAR_BAR_COST)
        return TrackedBeats(beats + skipped_beats, position)
    downbeat_frame = interpolate_linearly(downbeat, nominal_beats, frames, BEAT_STEPS)

    def find_shift_steps(beats: np.ndarray, unit_steps: int) -> int:
        """Return the multiple of `unit_steps` that moves the downbeat nearest to a bar line of `beats`."""
        downbeat_step = BEAT_STEPS * interpolate_linearly(downbeat_frame, frames, beats, 1 / BEAT_STEPS)
        return -round(downbeat_step / unit_steps) * unit_steps % metre.bar_steps

    beat_position = np.logaddexp.reduce(position.reshape(len(position), -1, BEAT_STEPS), axis=1)
    beats, _ = _search_beats(beat_position, frames, Metre(1, 4))
    periods = np.diff(np.interp(np.arange(np.ceil(beats[0]), beats[-1]), beats, frames))
    if np.all(abs(np.diff(periods)) < MAX_STEADY_CHANGE_FRAMES):  # no beat is miscounted, so counting gives the bars
        shift_steps = find_shift_steps(beats, metre.division_steps)
        return TrackedBeats(beats + skipped_beats + shift_steps / BEAT_STEPS, np.roll(position, shift_steps, axis=1))
    free_beats, free_score = _search_beats(position, frames, metre)
    beats, score = _search_beats(position, frames, metre, downbeat_frame)
    if free_score - score > ROTATION_COST:  # the disagreement is not local
        position = np.roll(position, find_shift_steps(free_beats, BEAT_STEPS), axis=1)
        beats, _ = _search_beats(position, frames, metre, downbeat_frame)
    return TrackedBeats(beats + skipped_beats, position)


def _compute_frames(step: np.ndarray, nominal_beats: np.ndarray, metre: Metre) -> tuple[np.ndarray, np.ndarray]:
    """Return each note's fractional frame, and the beats before it that are omitted, as whole bars of long rests."""
    gaps = BEAT_STEPS * np.diff(nominal_beats, prepend=nominal_beats[0])
    skipped_steps = ((gaps - MAX_STEP) // metre.bar_steps).clip(0) * metre.bar_steps
    # The offset of 3 steps keeps the logarithms of the shortest gaps finite.
    log_steps = np.exp(step) @ np.log(np.arange(MAX_STEP + 1, dtype=np.float32) + 3)
    mean_gaps = np.exp(PREDICTED_STEP_WEIGHT * log_steps + (1 - PREDICTED_STEP_WEIGHT) * np.log(gaps + 3)) - 3
    gaps = np.where(gaps > MAX_STEP, gaps - skipped_steps, mean_gaps.clip(0) * (step[:, 0] < np.log(0.5)))
    return np.cumsum(gaps) - gaps[0], np.cumsum(skipped_steps) / BEAT_STEPS


def _search_beats(
    position: np.ndarray,
    frames: np.ndarray,
    metre: Metre,
    downbeat_frame: float | None = None,
    irregular_bar_cost: float = np.inf,
) -> tuple[np.ndarray, float]:
    """Return the `frames` in beats from a bar line, and the path's score, with a bar line at any `downbeat_frame`."""
    beat_count, origin = metre.beat_count, min(downbeat_frame or 0, 0) - MARGIN_FRAMES
    frame_count = round(max(frames[-1], downbeat_frame or 0) - origin) + MARGIN_FRAMES + 1
    probs = np.zeros((frame_count, beat_count), np.float32)
    np.maximum.at(probs, np.rint(frames - origin).astype(int), np.exp(position[:, ::BEAT_STEPS]))
    beat_probs = probs.sum(axis=1, keepdims=True).clip(max=MAX_BEAT_PROBABILITY)
    probs = BEAT_NUMBER_WEIGHT * beat_count * probs + (1 - BEAT_NUMBER_WEIGHT) * beat_probs + MIN_BEAT_PROBABILITY
    scores = np.log(probs / (1 - beat_probs)) + BEAT_BIAS
    if downbeat_frame is not None:
        distances = abs(np.arange(frame_count) + origin - downbeat_frame)
        scores[:, 0] += (distances <= DOWNBEAT_TOLERANCE_FRAMES) * (DOWNBEAT_BONUS - distances)
    search = BeatSearch(PERIODS, (beat_count,), TEMPO_CHANGE_COST, min(LAG_FRAMES, frame_count), irregular_bar_cost)
    search.advance(scores)
    last_beat, score = search.find_last_beat()
    beat_frames, periods, numbers, _ = np.array(search.decode_beats() or [last_beat]).T
    # After a bar that ends early, the count skips to the next bar line. The skipped beats are added to the last gap.
    counts = np.cumsum(np.r_[numbers[0] - 1 + 2 * beat_count, (np.diff(numbers) - 1) % beat_count + 1])
    knot_frames = np.r_[beat_frames[0] - 2 * periods[0], beat_frames, beat_frames[-1] + 2 * periods[-1]] + origin
    indices = np.interp(frames, knot_frames, np.arange(-1, len(counts) + 1) + np.r_[-1, 0 * counts, 1])
    skipped_counts = (counts - np.arange(len(counts))).take(np.floor(indices + 0.06).astype(int), mode="clip")
    return indices + skipped_counts, score - DOWNBEAT_BONUS * (downbeat_frame is not None)


def interpolate_linearly(x: float, xs: np.ndarray, ys: np.ndarray, slope: float) -> float:
    """Interpolate `ys` over `xs` at `x`, and extrapolate with `slope`."""
    return float(np.interp(x, xs, ys) + slope * (x - np.clip(x, xs[0], xs[-1])))


def _adapt_positions(position: np.ndarray, metre: Metre) -> np.ndarray:
    """Adapt the `position` log probabilities to the beat count of `metre`, if no model class has that count.

    Only the downbeat probability and the offset within the beat are preserved.
    """
    if metre.beat_count == metre.find_nearest_class().beat_count:
        return position
    probs = np.exp(position).reshape(len(position), -1, BEAT_STEPS)
    other_beat_count = metre.beat_count - 1
    other_beat_probs = [probs[:, 1:].sum(axis=1) / other_beat_count] * other_beat_count if other_beat_count else []
    return np.log(
        np.concatenate([probs[:, 0] if other_beat_probs else probs.sum(axis=1), *other_beat_probs], axis=1) + 1e-9
    )
