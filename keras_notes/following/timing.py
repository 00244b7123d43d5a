"""Timing errors of aligned notes, relative to the performer's local tempo."""

from collections import defaultdict
from dataclasses import replace
from statistics import median

import numpy as np

from keras_notes.analysis.quantisation import convert_swing
from keras_notes.core.notes import Notes
from keras_notes.following.beam_search import ScoreOnsets
from keras_notes.following.results import MIN_PAUSE_BEATS, MIN_PAUSE_SECONDS, NoteResult

SPAN_BEATS = 2  # tempo is measured over spans this long, in which an uneven pair of notes cancels
TEMPO_RADIUS_BEATS, MIN_SPAN_COUNT = 4, 7  # the window of spans whose median is the local tempo
MIN_HOLD_BEATS = 0.6  # an interval that is this much too long doesn't count towards the tempo
# A note is early or late beyond both tolerances. The ratio is of the preceding interval, or its square root in beats.
TOLERANCE_RATIO, TOLERANCE_SECONDS = 0.3, 0.04
# A smaller error may be the model's, so it counts only if enough onsets in a window have one in the same direction.
ISOLATED_SECONDS, RECURRENCE_WINDOW_ONSETS, MIN_RECURRENCE_COUNT = 0.12, 9, 3


def find_fermatas(score: Notes) -> np.ndarray:
    """Return the written positions of the notes of `score` that have a fermata."""
    if not (score.structure and score.structure.musicxml):
        return np.zeros(0)
    from keras_notes.formats.musicxml_reader import ScoreReader
    from keras_notes.formats.musicxml_source import load_source

    root = load_source(score)
    noteheads = ScoreReader(root).iterate_noteheads() if root.find(".//fermata") is not None else ()
    return np.unique([quarter for element, quarter, _ in noteheads if element.find("notations/fermata") is not None])


def add_timing_errors(results: list[NoteResult], onsets: ScoreOnsets, fermatas: np.ndarray) -> list[NoteResult]:
    """Return the `results` of one aligned segment, with the timing fields of each right or wrong note set."""
    score, times_by_onset = onsets.score, defaultdict(list)
    # The chords of a score that is not on a grid are spread, which is no error of the performer's.
    spread_seconds = score.structure.quarters_to_seconds(score.notes.quarter) - onsets.seconds[onsets.onset_indices]
    measurements = []  # excludes the notes whose time is unknown or, for a grace note, free
    for index, result in enumerate(results):
        is_measured = result.onset is not None and not result.is_inferred
        if is_measured and result.score_index is not None and score.notes.value[result.score_index] > 0:
            onset_index = int(onsets.onset_indices[result.score_index])
            time = (result.onset or 0) - float(spread_seconds[result.score_index])
            measurements.append((index, onset_index, time))
            times_by_onset[onset_index].append(time)
    results = [replace(r, timing_error=0.0) if r.status in ("right", "wrong") else r for r in results]
    if len(times_by_onset) < 3:
        return results
    onset_indices = sorted(times_by_onset)
    times = np.array([median(times_by_onset[index]) for index in onset_indices])
    beats = _convert_to_beats(onsets, onset_indices)
    is_on_beat, score_seconds = abs(beats - beats.round()) < 1e-3, onsets.seconds[onset_indices]
    has_fermata = np.diff(np.searchsorted(fermatas, onsets.written_quarters[onset_indices] - 1e-3)) != 0
    errors, beat_seconds = _measure_errors(times, beats, is_on_beat, has_fermata)
    alternative_beats = []  # the performer may follow the score's tempo changes and its swing mark, or ignore them
    if len(score.structure.tempi) > 1:
        alternative_beats.append(score_seconds / np.median(np.diff(score_seconds) / np.diff(beats)))
    if swing := score.structure.swing:
        alternative_beats.append(convert_swing(beats, pair_beats=swing[0], target_fraction=swing[1]))
    for other_beats in alternative_beats:
        other_errors = _measure_errors(times, other_beats, is_on_beat, has_fermata)[0]
        errors = np.where(abs(other_errors) < abs(errors), other_errors, errors)
    intervals = np.diff(beats, prepend=2 * beats[0] - beats[1])
    tolerances = np.maximum(TOLERANCE_RATIO * np.minimum(intervals, intervals**0.5) * beat_seconds, TOLERANCE_SECONDS)
    tolerances = np.where(_find_recurring_errors(errors, tolerances), tolerances, tolerances.clip(ISOLATED_SECONDS))
    rows = dict(zip(onset_indices, np.c_[times, errors, beat_seconds, tolerances].tolist(), strict=True))
    for index, onset_index, time in measurements:
        chord_time, *chord_timing = rows[onset_index]
        results[index] = _set_timing(results[index], time - chord_time, *chord_timing)
    return results


def _find_recurring_errors(errors: np.ndarray, tolerances: np.ndarray) -> np.ndarray:
    """Return a mask of the `errors` that exceed their `tolerances` as part of a pattern, such as uneven pairs."""
    is_recurring = np.zeros(len(errors), bool)
    for is_error in (errors > tolerances, errors < -tolerances):
        counts = np.convolve(
            np.pad(is_error, RECURRENCE_WINDOW_ONSETS // 2), np.ones(RECURRENCE_WINDOW_ONSETS), "valid"
        )
        is_recurring |= is_error & (counts >= MIN_RECURRENCE_COUNT)
    return is_recurring


def _set_timing(
    result: NoteResult, lag_seconds: float, chord_error_seconds: float, beat_seconds: float, tolerance_seconds: float
) -> NoteResult:
    """Return `result` with the timing of a note that is `lag_seconds` after the median of its chord."""
    seconds = chord_error_seconds + lag_seconds
    result = replace(result, timing_error=round(seconds / beat_seconds, 3) + 0.0, timing_error_seconds=seconds)
    if abs(seconds) <= tolerance_seconds:
        return result
    is_pause = chord_error_seconds >= max(MIN_PAUSE_SECONDS, MIN_PAUSE_BEATS * beat_seconds)
    return replace(result, timing="pause" if is_pause else "late" if seconds > 0 else "early")


def _convert_to_beats(onsets: ScoreOnsets, indices: list[int]) -> np.ndarray:
    """Return the positions of the onsets at `indices`, in beats from the first bar line."""
    structure, quarters = onsets.score.structure, onsets.quarters[indices]
    beat_quarters = np.array([metre.quarters_per_beat for metre in structure.metres])
    bar_beats = np.r_[0, np.cumsum(np.diff(structure.bars["quarter"]) / beat_quarters[:-1])]
    bar_indices = structure.find_bar_indices(quarters)
    return bar_beats[bar_indices] + (quarters - structure.bars["quarter"][bar_indices]) / beat_quarters[bar_indices]


def _measure_errors(
    times: np.ndarray, beats: np.ndarray, is_on_beat: np.ndarray, has_fermata: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the error of each onset in seconds, and the local seconds per beat. `has_fermata` is by interval.

    An onset is predicted from the previous one, from where that should have been, or if it is on a beat from the
    previous beat. The nearest prediction counts, so that neither a displaced note nor a pause affects later notes.
    """
    beat_seconds, intervals = _estimate_beat_seconds(times, beats), np.diff(beats)
    is_in_tempo = ~has_fermata & (np.diff(times) / beat_seconds[1:] - intervals < MIN_HOLD_BEATS)
    if is_in_tempo.sum() >= 2:  # estimates it again without the holds
        joined_times, joined_beats = (np.r_[0, np.cumsum(np.diff(x)[is_in_tempo])] for x in (times, beats))
        beat_seconds = _estimate_beat_seconds(joined_times, joined_beats)[np.r_[0, np.cumsum(is_in_tempo)]]
    errors, previous_beat_index = np.zeros(len(times)), 0
    for index in range(1, len(times)):
        origins = [index - 1, previous_beat_index if is_on_beat[index] else index - 1]
        from_previous, from_beat = times[index] - times[origins] - (beats[index] - beats[origins]) * beat_seconds[index]
        from_expected = from_previous + errors[index - 1]
        error = min(from_previous, from_expected, from_beat, key=abs)
        starts_after_hold = error > MIN_HOLD_BEATS * beat_seconds[index] > abs(errors[index - 1])
        errors[index] = 0 if has_fermata[index - 1] else from_expected if starts_after_hold else error
        previous_beat_index = index if is_on_beat[index] else previous_beat_index
    return errors, beat_seconds


def _estimate_beat_seconds(times: np.ndarray, beats: np.ndarray) -> np.ndarray:
    """Return the median seconds per beat of the spans around each onset."""
    end_indices = np.searchsorted(beats, beats + min(SPAN_BEATS, np.ptp(beats) / 4) - 1e-6)
    end_indices = np.maximum(end_indices, np.arange(len(beats)) + 1)
    end_indices = end_indices[end_indices < len(beats)]
    start_times, start_beats = times[: len(end_indices)], beats[: len(end_indices)]
    span_beat_seconds = ((times[end_indices] - start_times) / (beats[end_indices] - start_beats)).tolist()
    span_centres = (start_beats + beats[end_indices]) / 2
    centres = np.minimum(np.maximum(beats, beats[0] + TEMPO_RADIUS_BEATS), beats[-1] - TEMPO_RADIUS_BEATS)
    starts, ends = (np.searchsorted(span_centres, centres + sign * TEMPO_RADIUS_BEATS) for sign in (-1, 1))
    counts = np.maximum(ends - starts, MIN_SPAN_COUNT)
    starts = np.minimum((starts + ends - counts) // 2, len(span_centres) - counts).clip(0)
    windows = zip(starts.tolist(), (starts + counts).tolist(), strict=True)
    return np.array([median(span_beat_seconds[start:end]) for start, end in windows]).clip(0.01)
