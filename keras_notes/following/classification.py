"""Classification of aligned notes as right, wrong, missed or extra, and measurement of their intonation.

A model's errors must not count as the performer's. The thresholds adapt to how well the model detects the score's
notes in the same recording, so they depend little on its calibration.
"""

from collections import Counter
from collections.abc import Container, Iterator
from dataclasses import replace
from functools import cached_property

import numpy as np

from keras_notes.core.contour import hz_to_midi
from keras_notes.core.score import Score
from keras_notes.following.alignment import AlignedSegment
from keras_notes.following.matching import ScoreMatch
from keras_notes.following.results import NoteResult
from keras_notes.inference.probabilities import Probabilities

TIME_TOLERANCE_SECONDS = 0.12  # between a wrong note and the expected onset
MAX_ERROR_SEMITONES = 2  # for a wrong note in a chord; a single note may be up to an octave off
ONSET_WINDOW_SECONDS = (-0.07, 0.09)  # around the expected time
UNISON_SECONDS = 0.02  # a second note of the same pitch within this time doubles the first, as in a file of two parts
HARMONIC_INTERVALS = (12, 19, 24, 28, 31, 36)  # in semitones; such notes share partials
MAX_REPETITION_SECONDS = 0.3  # the onset of a faster repetition of a key may be undetectable

# An undetected note counts as played if its onset probability exceeds a threshold. That starts at MAX_ONSET_THRESHOLD,
# and falls tenfold for each WEAK_FRACTION_PER_DECADE of the surrounding score notes that the model only nearly detects.
MIN_ONSET_THRESHOLD, MAX_ONSET_THRESHOLD = 0.001, 0.03
WEAK_FRACTION_PER_DECADE, WEAK_WINDOW_NOTE_COUNT = 0.05, 101
MASKED_THRESHOLD_SCALE = 0.5  # for a note that another one masks
# A detection that is not in the score needs this fraction of the matched notes' median confidence.
MIN_EXTRA_CONFIDENCE_RATIO = 0.4
MASKED_CONFIDENCE_QUANTILE = 0.25  # the quantile that it needs instead if another note could have caused it

MAX_RIGHT_CENTS, INTONATION_TOLERANCE_CENTS = 65, 25  # from the performance's median
MIN_INTONATION_SECONDS = 0.15  # a shorter note is mostly its attack


class NoteClassifier:
    """Classifies the notes of `match`. `frames` is None if they were not transcribed, so that each one is certain."""

    def __init__(self, match: ScoreMatch, frames: Probabilities | None) -> None:
        self._match, self._notes, self._score = match, match.notes, match.selection.onsets.score
        self._frames = frames and replace(frames, pitches=frames.pitches - match.transposition)
        indices = np.concatenate([segment.match_indices for segment in match.segments])
        self._matched_indices = indices[indices >= 0]
        # Fractional MIDI numbers at the score's octave; NaN where the frequency is unknown.
        self._measured_pitches = np.where(self._notes.has_fractional_pitches, self._notes.pitch, np.nan)
        if self._notes.frequency is not None:
            is_measured = self._notes.frequency > 0
            self._measured_pitches[is_measured] = hz_to_midi(self._notes.frequency[is_measured]) - match.transposition
        cents = 100 * (self._measured_pitches - self._notes.rounded_pitch)[self._matched_indices]
        self.tuning_cents = None if np.isnan(cents).all() else round(float(np.nanmedian(cents)), 1)

    def classify_segment(self, segment: AlignedSegment) -> Iterator[NoteResult]:
        notes, score, transposition = self._notes, self._score, self._match.transposition
        unmatched_indices = np.setdiff1d(segment.performed_indices, segment.match_indices)
        if self._frames:
            min_confidence = MIN_EXTRA_CONFIDENCE_RATIO * self._confidence_quantiles[0]
            unmatched_indices = unmatched_indices[notes.confidence[unmatched_indices] >= min_confidence]
        unmatched_onsets, used_indices = notes.onset[unmatched_indices], set[int]()
        chord_sizes = Counter(segment.expected_times.tolist())
        chord_times = np.r_[-np.inf, np.unique(segment.expected_times), np.inf]
        columns = segment.score_indices, segment.expected_times, segment.match_indices
        rows = zip(*(column.tolist() for column in (*columns, self._compute_onset_thresholds(segment))), strict=True)
        for score_index, time, match_index, threshold in rows:
            result = replace(create_missed_result(score, score_index), expected_time=round(time, 4))
            if match_index >= 0:
                yield self._create_right_result(result, match_index)
                continue
            is_single_note = chord_sizes[time] == 1
            tolerance = TIME_TOLERANCE_SECONDS * (2 if is_single_note else 1)
            previous_time, _, next_time = chord_times[np.searchsorted(chord_times, time) - 1 :][:3]
            window = max(time - tolerance, (previous_time + time) / 2), min(time + tolerance, (time + next_time) / 2)
            candidates = set(unmatched_indices[slice(*np.searchsorted(unmatched_onsets, window))].tolist())
            distances = ((abs(round(notes.pitch[i]) - result.pitch), i) for i in candidates - used_indices)
            distance, index = min(distances, default=(128, 0))
            is_same_pitch = abs(self._get_cents(index, result.pitch) - (self.tuning_cents or 0)) < MAX_RIGHT_CENTS
            if distance <= 1 and is_same_pitch:
                used_indices.add(index)
                yield self._create_right_result(result, index)
            elif self._may_be_played(result.pitch, time, threshold, is_substituted=distance <= MAX_ERROR_SEMITONES):
                onset = round(max(time, 0), 4)
                yield replace(result, status="right", onset=onset, offset=round(onset + 0.1, 4), is_inferred=True)
            elif (
                0 < distance <= (12 if is_single_note and not self._has_adjacent_onset(index) else MAX_ERROR_SEMITONES)
            ):
                used_indices.add(index)
                played_pitch = round(notes.pitch[index])
                result = self._add_measurements(result, index, played_pitch)
                yield replace(result, status="wrong", played=played_pitch + transposition)
            else:
                yield result
        quarters = score.notes.quarter[segment.score_indices]
        for index in unmatched_indices.tolist():
            time, pitch = float(notes.onset[index]), round(notes.pitch[index])
            is_unison = self._list_pitches(time - UNISON_SECONDS, time + UNISON_SECONDS).count(pitch) > 1
            if index not in used_indices and not is_unison and not self._may_be_artefact(index):
                quarter = round(float(np.interp(time, segment.expected_times, quarters)), 3)
                bar = _get_bar_number(score, quarter)
                result = NoteResult("extra", pitch + transposition, quarter, bar, expected_time=time)
                yield self._add_measurements(result, index, pitch)

    def _get_cents(self, index: int, pitch: int) -> float:
        return 100 * float(self._measured_pitches[index] - pitch)

    def _add_measurements(self, result: NoteResult, index: int, pitch: int) -> NoteResult:
        """Return `result` with the times of the performed note at `index`, and its distance from `pitch` in cents."""
        cents, onset, offset = self._get_cents(index, pitch), self._notes.onset[index], self._notes.offset[index]
        rounded_cents = None if np.isnan(cents) else round(cents, 1)
        return replace(result, onset=float(onset), offset=float(offset), cents=rounded_cents)

    def _create_right_result(self, result: NoteResult, index: int) -> NoteResult:
        result = replace(self._add_measurements(result, index, result.pitch), status="right")
        deviation_cents = self._get_cents(index, result.pitch) - (self.tuning_cents or 0)
        duration = self._notes.offset[index] - self._notes.onset[index]
        if abs(deviation_cents) > INTONATION_TOLERANCE_CENTS and duration >= MIN_INTONATION_SECONDS:
            return replace(result, intonation="sharp" if deviation_cents > 0 else "flat")
        return result

    def _may_be_played(self, pitch: int, time: float, threshold: float, is_substituted: bool) -> bool:
        """Return whether the model may have missed a note with `pitch` at `time`."""
        is_repetition = pitch in self._list_pitches(time - MAX_REPETITION_SECONDS, time)
        if is_substituted:
            threshold = MAX_ONSET_THRESHOLD
        elif is_repetition or self._has_simultaneous_note(pitch, time, HARMONIC_INTERVALS):
            threshold *= MASKED_THRESHOLD_SCALE
        return self._get_onset_peak(pitch, time) > threshold

    def _may_be_artefact(self, index: int) -> bool:
        """Return whether the detection at `index` may be a partial of another note, or a key that still sounds."""
        if (
            not self._frames
            or self._notes.confidence[index] >= self._confidence_quantiles[1]
            or self._has_adjacent_onset(index)
        ):
            return False
        pitch, time = round(self._notes.pitch[index]), self._notes.onset[index]
        previous_offset = self._notes.offset[:index][self._notes.pitch[:index] == pitch].max(initial=-np.inf)
        return previous_offset > time - 0.1 or self._has_simultaneous_note(pitch, time, HARMONIC_INTERVALS)

    def _has_adjacent_onset(self, index: int) -> bool:
        """Return whether the note at `index` starts together with one on a neighbouring key."""
        intervals = range(1, MAX_ERROR_SEMITONES + 1)
        return self._has_simultaneous_note(round(self._notes.pitch[index]), self._notes.onset[index], intervals)

    def _has_simultaneous_note(self, pitch: int, time: float, intervals: Container[int]) -> bool:
        other_pitches = self._list_pitches(time + ONSET_WINDOW_SECONDS[0], time + ONSET_WINDOW_SECONDS[1])
        return any(abs(other_pitch - pitch) in intervals for other_pitch in other_pitches)

    def _list_pitches(self, start: float, end: float) -> list[int]:
        """Return the pitches of the performed notes with onsets from `start` to `end` seconds."""
        return self._notes[slice(*np.searchsorted(self._notes.onset, [start, end]))].rounded_pitch.tolist()

    def _get_onset_peak(self, pitch: int, time: float) -> float:
        """Return the maximum onset probability of `pitch` near `time`, or 1 if it is outside the model's range."""
        if not self._frames:
            return 0
        if not 0 <= (key_index := pitch - int(self._frames.pitches[0])) < len(self._frames.pitches):
            return 1
        probabilities = self._frames.sounding if self._frames.onset is None else self._frames.onset
        frame_range = np.searchsorted(self._frames.times, np.add(time, ONSET_WINDOW_SECONDS))
        return float(probabilities[slice(*frame_range), key_index].max(initial=0))

    def _compute_onset_thresholds(self, segment: AlignedSegment) -> np.ndarray:
        """Return the onset probability above which each score note of `segment` counts as played."""
        pitches, is_weak = self._score.notes.rounded_pitch[segment.score_indices], np.zeros(len(segment.score_indices))
        for index in np.flatnonzero(segment.match_indices < 0).tolist():
            is_weak[index] = self._get_onset_peak(pitches[index], segment.expected_times[index]) > MAX_ONSET_THRESHOLD
        padded_mask = np.pad(is_weak, WEAK_WINDOW_NOTE_COUNT // 2, mode="symmetric")
        weak_fractions = np.convolve(padded_mask, np.ones(WEAK_WINDOW_NOTE_COUNT), "valid") / WEAK_WINDOW_NOTE_COUNT
        return np.maximum(MAX_ONSET_THRESHOLD * 0.1 ** (weak_fractions / WEAK_FRACTION_PER_DECADE), MIN_ONSET_THRESHOLD)

    @cached_property
    def _confidence_quantiles(self) -> np.ndarray:
        """The median and the `MASKED_CONFIDENCE_QUANTILE` of the matched notes' confidence."""
        return np.quantile(self._notes.confidence[self._matched_indices], [0.5, MASKED_CONFIDENCE_QUANTILE])


def create_missed_result(score: Score, index: int) -> NoteResult:
    pitch, quarter = int(score.notes.pitch[index]), round(float(score.notes.quarter[index]), 4)
    return NoteResult("missed", pitch, quarter, _get_bar_number(score, quarter), score_index=index)


def _get_bar_number(score: Score, quarter: float) -> int:
    return int(score.structure.find_bars(quarter + 1e-3)["number"])
