"""A Viterbi search over the beat period and the beat's number in its bar, for recordings, streams and notes."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

IRREGULAR_BAR_COST = 15.0


class Beat(NamedTuple):
    frame: int
    period: int  # in frames, to the next beat
    number: int  # in its bar, from 1
    bar_length: int  # in beats


class BeatSearch:
    """A Viterbi search whose states are (beat frame, period, bar state); a bar state is (beat number, bar length).

    Only frames with a beat add to a path's score, so frame scores are log likelihood ratios against no beat.

    Args:
        periods: The possible periods in frames, in ascending order.
        bar_lengths: The possible numbers of beats per bar.
        tempo_change_cost: Multiplies the absolute natural logarithm of the ratio of two consecutive periods.
        lag_frames: The age in frames at which beats are finalised, to bound the memory. With 0 no path is stored, and
            only `find_last_beat` is valid.
        irregular_bar_cost: The cost of a bar that ends early, or of a change of metre.
    """

    def __init__(
        self,
        periods: np.ndarray,
        bar_lengths: Sequence[int],
        tempo_change_cost: float,
        lag_frames: int,
        irregular_bar_cost: float = IRREGULAR_BAR_COST,
    ) -> None:
        self.numbers = np.concatenate([np.arange(1, length + 1) for length in bar_lengths])  # by bar state
        self.bar_lengths = np.repeat(bar_lengths, bar_lengths)
        self._periods, self._min_period, self._max_period = periods.tolist(), int(periods[0]), int(periods[-1])
        self._log_periods = (tempo_change_cost * np.log(periods / periods[0])).astype(np.float32)[:, None]
        self._tempo_costs = abs(self._log_periods[:, None] - self._log_periods)  # by period and previous period
        states = np.arange(len(self.numbers))
        previous_states = states - 1 + np.where(self.numbers == 1, self.bar_lengths, 0)
        irregular_costs = np.where(self.numbers == 1, irregular_bar_cost, np.inf)[:, None]
        self._bar_costs = np.where(previous_states[:, None] == states, 0, irregular_costs).astype(np.float32)
        # Relative to a block's first row: the flat index of the beat whose period ends at each frame.
        self._gather_indices = (np.arange(self._min_period)[:, None] - periods) * len(periods) + np.arange(len(periods))
        # By recent frame and period: a beat can't be a path's last once its period has elapsed.
        is_elapsed = np.arange(self._max_period)[::-1, None, None] >= periods[:, None]
        self._end_costs = np.where(is_elapsed, np.inf, 0 * self.numbers).astype(np.float32)
        self._lag_frames = lag_frames
        # By frame, period and bar state. The beat before the first frame may have any state.
        self._scores = np.zeros((4 * (self._max_period + lag_frames), len(periods), len(self.numbers)), np.float32)
        self._row_count, self._first_frame = self._max_period, -self._max_period
        self._score_offset = 0.0  # subtracted from `_scores`, which would lose precision as they grow
        self._final_beats: list[Beat] = []

    def advance(self, frame_scores: np.ndarray) -> None:
        """Extend the paths by `frame_scores`, of shape `(frames, bar states)`."""
        for start in range(0, len(frame_scores), self._min_period):  # the frames of such a block are independent
            block = frame_scores[start : start + self._min_period]
            if self._row_count + len(block) > len(self._scores):
                self._discard_old_rows()
            scores = self._gather_previous_scores(self._row_count, len(block))
            if len(self.numbers) > 1:
                scores = (scores[:, :, None] - self._bar_costs).max(axis=3)
            if len(self._periods) > 1:  # the cost is linear in the log period, so cumulative maxima find the best one
                from_shorter_period = np.maximum.accumulate(scores + self._log_periods, axis=1) - self._log_periods
                from_longer_period = np.maximum.accumulate((scores - self._log_periods)[:, ::-1], axis=1)[:, ::-1]
                scores = np.maximum(from_shorter_period, from_longer_period + self._log_periods)
            np.add(scores, block[:, None], out=self._scores[self._row_count : self._row_count + len(block)])
            self._row_count += len(block)

    def find_last_beat(self) -> tuple[Beat, float]:
        """Return the last beat of the best path so far, and that path's score."""
        end_index = self._find_best_end()
        return self._to_beat(*end_index), self._score_offset + float(self._scores[end_index])

    def decode_beats(self) -> list[Beat]:
        return self._final_beats + self._trace_back()

    def _gather_previous_scores(self, first_row: int, row_count: int) -> np.ndarray:
        """Return the scores of the beats whose period ends in the `row_count` rows from `first_row`.

        The shape is (row, period, bar state).
        """
        indices = self._gather_indices[:row_count] + first_row * len(self._periods)
        return self._scores.reshape(-1, len(self.numbers)).take(indices, axis=0)

    def _find_best_end(self) -> tuple[int, int, int]:
        first_row = self._row_count - self._max_period
        scores = self._scores[first_row : self._row_count] - self._end_costs
        row, period_index, state = map(int, np.unravel_index(scores.argmax(), scores.shape))
        return first_row + row, period_index, state

    def _trace_back(self) -> list[Beat]:
        """Backtrack along the best path, and return its beats after `_final_beats` in time order."""
        last_final_beat = self._final_beats[-1] if self._final_beats else Beat(0, 0, 1, 1)
        first_row = max(last_final_beat.frame + last_final_beat.period // 2 - self._first_frame, self._max_period)
        beats, (row, period_index, state) = [], self._find_best_end()
        while row >= first_row:
            beats.append(self._to_beat(row, period_index, state))
            scores = self._gather_previous_scores(row, 1) - self._tempo_costs[period_index] - self._bar_costs[state]
            period_index, state = divmod(int(scores.argmax()), len(self.numbers))
            row -= self._periods[period_index]
        return beats[::-1]

    def _discard_old_rows(self) -> None:
        retained_row_count = self._max_period + self._lag_frames
        if self._lag_frames:
            end_frame = self._first_frame + self._row_count - self._lag_frames
            self._final_beats += [beat for beat in self._trace_back() if beat.frame < end_frame]
        best_score = self._scores[self._row_count - 1].max()
        self._scores[:retained_row_count] = (
            self._scores[self._row_count - retained_row_count : self._row_count] - best_score
        )
        self._score_offset += float(best_score)
        self._first_frame += self._row_count - retained_row_count
        self._row_count = retained_row_count

    def _to_beat(self, row: int, period_index: int, state: int) -> Beat:
        period, number, bar_length = self._periods[period_index], self.numbers[state], self.bar_lengths[state]
        return Beat(self._first_frame + row, period, int(number), int(bar_length))
