"""Beat tracking on the rhythm model's activations: for a complete recording, and predictively for a stream."""

import math
from collections import deque

import numpy as np

from keras_notes.analysis.beat_search import BeatSearch
from keras_notes.core.beats import LIVE_DELAY_FRAMES, BeatEvent, BeatGrid
from keras_notes.core.constants import FRAME_RATE

PERIODS = np.arange(12, 71)  # in frames: 250 down to 43 beats per minute
BAR_LENGTHS = (4, 3)
TEMPO_CHANGE_COST, LIVE_TEMPO_CHANGE_COST = 100.0, 60.0
TRIPLE_METRE_COST = 0.15  # per beat
BEAT_BIAS, LIVE_BEAT_BIAS = 2.5, 2.0  # added to a beat's log odds, to remove the training clips' prior
LAG_FRAMES = 1500
SMOOTHING_SIGMA_BEATS = 2.0
MIN_BEAT_COUNT = 8
MIN_STRENGTH_WITH_DRUMS, MIN_STRENGTH_WITHOUT_DRUMS = 0.15, 0.42  # the mean activation at the beats
MAX_DEVIATION_WITHOUT_DRUMS = 0.009  # the median absolute deviation of the log beat periods

LEAD_FRAMES = 6  # the lead time of a `BeatEvent` before its beat
MAX_LATE_FRAMES = 1  # the maximum reduction of `LEAD_FRAMES` when the best path changes
MIN_INTERVAL_PERIODS = 0.6  # between two live beats
PULSE_WINDOW_FRAMES = 200
PULSE_START_GAIN, PULSE_STOP_GAIN = 12.0, -4.0  # hysteresis on the best path's score gain over that window


def track_beats(beat: np.ndarray, downbeat: np.ndarray, has_drums: bool) -> BeatGrid | None:
    """Decode the most probable beats from the per-frame activations `beat` and `downbeat`.

    Return None if there are fewer than `MIN_BEAT_COUNT`, or no steady pulse; `has_drums` selects the thresholds.
    The bars are decoded after the beats, which is as accurate on songs as one joint search, in half the time.
    """
    beat_search = BeatSearch(PERIODS, (1,), TEMPO_CHANGE_COST, min(LAG_FRAMES, len(beat)))
    beat_search.advance(_compute_log_odds(beat) + BEAT_BIAS)
    beat_frames = np.array([decoded_beat.frame for decoded_beat in beat_search.decode_beats()], int)
    if len(beat_frames) < MIN_BEAT_COUNT:
        return None
    window_frames = beat_frames[:, None] + np.arange(-2, 3)
    weights = beat.take(window_frames, mode="clip").astype(float) ** 2 + 1e-6
    beat_positions = _smooth_positions(
        (weights * window_frames).sum(axis=1) / weights.sum(axis=1), beat[beat_frames] + 0.02
    )
    if not _is_steady_pulse(beat_positions, beat, has_drums):
        return None
    bar_search = BeatSearch(np.array([1]), BAR_LENGTHS, 0, len(beat_frames))  # its frames are the beats
    bar_search.advance(_compute_bar_scores(bar_search, downbeat[beat_frames]))
    is_downbeat = np.array([decoded_beat.number == 1 for decoded_beat in bar_search.decode_beats()])
    return BeatGrid((beat_positions / FRAME_RATE).clip(0).round(4), is_downbeat)


class BeatPredictor:
    """Predicts each beat `LEAD_FRAMES` ahead from the `live_` activations, while there is a steady pulse."""

    def __init__(self) -> None:
        self._search = BeatSearch(PERIODS, BAR_LENGTHS, LIVE_TEMPO_CHANGE_COST, lag_frames=0)
        self._path_scores = deque([0.0], PULSE_WINDOW_FRAMES)
        self._has_pulse = False
        self._frame_count = 0
        self._previous_beat_frame = -math.inf

    def predict_beats(self, beat: np.ndarray, downbeat: np.ndarray) -> list[BeatEvent]:
        """Return the events for the next frames' `beat` and `downbeat` activations, regardless of the chunk size."""
        events = []
        for frame_scores in _compute_log_odds(beat) + LIVE_BEAT_BIAS + _compute_bar_scores(self._search, downbeat):
            self._search.advance(frame_scores[None])
            self._frame_count += 1
            last_beat, path_score = self._search.find_last_beat()
            self._path_scores.append(path_score)
            last_frame, period = last_beat.frame - LIVE_DELAY_FRAMES, last_beat.period
            max_frame = self._frame_count + LEAD_FRAMES
            min_frame = max(self._previous_beat_frame + MIN_INTERVAL_PERIODS * period, max_frame - MAX_LATE_FRAMES)
            period_count = math.ceil((min_frame - last_frame) / period)
            if (predicted_frame := last_frame + period_count * period) <= max_frame:
                self._previous_beat_frame = predicted_frame
                min_gain = PULSE_STOP_GAIN if self._has_pulse else PULSE_START_GAIN
                self._has_pulse = path_score - self._path_scores[0] > min_gain
                if self._has_pulse:
                    beat_number = (last_beat.number - 1 + period_count) % last_beat.bar_length + 1
                    events.append(
                        BeatEvent("beat", predicted_frame / FRAME_RATE, beat_number, round(60 * FRAME_RATE / period, 1))
                    )
        return events


def _compute_log_odds(beat: np.ndarray) -> np.ndarray:
    """Return the clipped log odds of the `beat` activations, of shape `(frames, 1)`."""
    beat = beat.clip(0.0025, 0.9975)[:, None]
    return np.log(beat / (1 - beat))


def _compute_bar_scores(search: BeatSearch, downbeat: np.ndarray) -> np.ndarray:
    """Return log likelihood ratios by frame and bar state of `search`. `downbeat` is conditional on a beat."""
    downbeat = downbeat.clip(0.007, 0.993)[:, None]
    scores = np.log(np.where(search.numbers == 1, downbeat / 0.25, (1 - downbeat) / 0.75))
    return (scores - TRIPLE_METRE_COST * (search.bar_lengths == 3)).astype(np.float32)


def _is_steady_pulse(positions: np.ndarray, beat: np.ndarray, has_drums: bool) -> bool:
    """Return whether the beats at `positions`, in frames, form a steady pulse.

    Their mean `beat` activation must reach `MIN_STRENGTH_WITH_DRUMS` if `has_drums`. Otherwise it must reach
    `MIN_STRENGTH_WITHOUT_DRUMS`, with a period deviation of at most `MAX_DEVIATION_WITHOUT_DRUMS`.
    """
    mean_activation = beat.take(positions.round().astype(int), mode="clip").mean()
    if has_drums:
        return bool(mean_activation >= MIN_STRENGTH_WITH_DRUMS)
    log_periods = np.log(np.diff(positions))
    period_deviation = np.median(abs(log_periods - np.median(log_periods)))
    return bool(mean_activation >= MIN_STRENGTH_WITHOUT_DRUMS and period_deviation <= MAX_DEVIATION_WITHOUT_DRUMS)


def _smooth_positions(positions: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Smooth `positions` by local linear regression with `weights`, so that jitter doesn't become tempo changes."""
    radius = math.ceil(3 * SMOOTHING_SIGMA_BEATS)
    offsets = np.arange(-radius, radius + 1)
    indices = np.arange(len(positions))[:, None] + offsets
    weights = np.pad(weights, radius)[indices + radius] * np.exp(-0.5 * (offsets / SMOOTHING_SIGMA_BEATS) ** 2)
    weights /= weights.sum(axis=1, keepdims=True)
    window_positions, mean_offsets = positions.take(indices, mode="clip"), weights @ offsets
    deviations = offsets - mean_offsets[:, None]
    slopes = (weights * deviations * window_positions).sum(axis=1) / (weights * deviations**2).sum(axis=1)
    return (weights * window_positions).sum(axis=1) - slopes * mean_offsets
