"""Bars and a tempo map from known beats: the rhythm model's, or those of the option `beats`."""

import math
from dataclasses import replace

import numpy as np

from keras_notes.analysis.inference import PassagePredictor
from keras_notes.analysis.quantisation import estimate_swing
from keras_notes.analysis.rhythm import compute_metre_log_probs
from keras_notes.analysis.score_grid import ScoreGrid
from keras_notes.core.beats import BeatGrid
from keras_notes.core.metre import METRE_CLASSES, Metre
from keras_notes.core.note_array import NoteArray
from keras_notes.core.options import WriteOptions
from keras_notes.core.score import Score, ScoreStructure

DEFAULT_BEAT_COUNT = 4
EARLY_ONSET_BEATS = 0.15  # an onset within this distance before a beat belongs to that beat
MAX_CONSTANT_TEMPO_ERROR_SECONDS = 0.02
TEMPO_TOLERANCE = 0.08  # relative, between the option `tempo` and a multiple of the detected one
MAX_DOWNBEAT_ERROR_BEATS = 0.25  # between the option `first_downbeat` and a detected beat
MIN_COMPOUND_FRACTION = 0.2  # the fraction of beats with an onset at phase 1/3


def build_detected_score(notes: NoteArray, beats: BeatGrid) -> Score:
    """Build a `Score` from the nonempty `notes`, with bars and a tempo map from the rhythm model's `beats`."""
    beats = BeatGrid(_fit_constant_tempo(beats.times), beats.is_downbeat)
    score = _build_score(
        notes, beats, _build_metre(_find_most_common_beat_count(beats), _is_compound(notes, beats.times))
    )
    return Score(score.notes, replace(score.structure, is_detected=True))


def apply_rhythm_options(notes: NoteArray, structure: ScoreStructure | None, options: WriteOptions) -> Score | None:
    """Build a `Score` from `notes` and `options.beats`, or else the detected beats in `structure`.

    Return None if there are no such beats, or if `options` conflicts with the detected ones.
    """
    beats, metre = options.beats, options.time_signature
    if beats is not None:
        beats, metre = _adapt_given_beats(notes, beats, metre)
    elif structure and structure.is_detected:
        beats, metre = _adapt_detected_beats(structure, options), metre or _find_most_common_metre(structure)
    if beats is None or metre is None:
        return None
    if options.first_downbeat is not None:
        beats = BeatGrid(beats.times, np.arange(len(beats)) == abs(beats.times - options.first_downbeat).argmin())
    elif options.beats is None or metre.beat_count != _find_most_common_beat_count(beats):
        phase = np.bincount(np.flatnonzero(beats.is_downbeat) % metre.beat_count, minlength=1).argmax()
        beats = BeatGrid(beats.times, np.arange(len(beats)) == phase)
    return _build_score(notes, beats, metre)


def _adapt_given_beats(notes: NoteArray, beats: BeatGrid, metre: Metre | None) -> tuple[BeatGrid, Metre]:
    """Return the user's `beats` and `metre`, which is estimated from `notes` if it is None.

    If `beats` are the eighth notes of a compound `metre`, every third is returned.
    """
    beat_count = _find_most_common_beat_count(beats)
    if metre is None:
        if estimate_swing(np.interp(notes.onset, beats.times, np.arange(len(beats)))):  # the model's scores have none
            return beats, _build_metre(beat_count, is_compound=False)
        tempo = 60 / float(np.median(np.diff(beats.times)))
        log_probs = compute_metre_log_probs(PassagePredictor(notes).predict_metre_and_key()[0], tempo)
        # All classes count, as the model judges a beat's subdivision better than the length of a bar.
        is_compound = np.array([metre_class.is_compound for metre_class in METRE_CLASSES])
        log_odds = np.logaddexp.reduce(log_probs[is_compound]) - np.logaddexp.reduce(log_probs[~is_compound])
        return beats, _build_metre(beat_count, is_compound=log_odds > 0)
    if metre.is_compound and beat_count == metre.numerator:
        indices = np.arange(len(beats))
        first_downbeat_index = beats.is_downbeat.argmax()
        bar_start_indices = np.maximum.accumulate(np.where(beats.is_downbeat, indices, first_downbeat_index))
        beats = beats[(indices - bar_start_indices) % 3 == 0]
    return beats, metre


def _find_most_common_metre(structure: ScoreStructure) -> Metre:
    metres = structure.metres
    return max(dict.fromkeys(metres), key=metres.count)


def _adapt_detected_beats(structure: ScoreStructure, options: WriteOptions) -> BeatGrid | None:
    """Return the beats of `structure`, doubled or halved to match `options.tempo`, or None if `options` conflicts."""
    grid, metre = ScoreGrid.from_structure(structure, 0), options.time_signature
    if metre and metre.quarters_per_beat not in (1, grid.metres[0].quarters_per_beat):
        return None
    times = structure.quarters_to_seconds(grid.beat_quarters)
    tempo_ratio = options.tempo * float(np.median(np.diff(times))) / 60 if options.tempo else 1
    tempo_factor = 2.0 ** round(math.log2(tempo_ratio))
    if not 0.5 <= tempo_factor <= 2 or abs(tempo_ratio / tempo_factor - 1) > TEMPO_TOLERANCE:
        return None
    beat_positions = np.arange(0, len(times) - 0.75, 1 / tempo_factor)
    beats = BeatGrid(np.interp(beat_positions, np.arange(len(times)), times), np.isin(beat_positions, grid.first_beats))
    if options.first_downbeat is not None:
        error_beats = abs(beats.times - options.first_downbeat).min() / np.median(np.diff(beats.times))
        return beats if error_beats <= MAX_DOWNBEAT_ERROR_BEATS else None
    return beats


def _build_score(notes: NoteArray, beats: BeatGrid, metre: Metre) -> Score:
    """Build a `Score` with the bars of `beats` that `notes` span. Bars outside the marked downbeats have `metre`."""
    beat_count = metre.beat_count
    downbeat_indices = np.flatnonzero(beats.is_downbeat) if beats.is_downbeat.any() else np.zeros(1, int)
    beat_indices, beat_times = _extrapolate_beats(
        beats.times, notes.onset.min(), notes.offset.max(), margin=3 * beat_count
    )
    first_onset_beat, last_onset_beat = (
        np.interp([notes.onset.min(), notes.onset.max()], beat_times, beat_indices) + EARLY_ONSET_BEATS
    )
    end_beat = np.interp(notes.offset.max(), beat_times, beat_indices) - 1  # a note's decay doesn't start another bar
    leading_bar_lines = np.arange(downbeat_indices[0] - beat_count, beat_indices[0] - 1, -beat_count)[::-1]
    bar_lines = np.r_[
        leading_bar_lines,
        downbeat_indices,
        np.arange(downbeat_indices[-1] + beat_count, beat_indices[-1] + 1, beat_count),
    ]
    first_line_index, last_line_index = np.searchsorted(
        bar_lines, [first_onset_beat, max(last_onset_beat, end_beat)], "right"
    )
    bar_lines = bar_lines[first_line_index - 1 : last_line_index + 1]
    metres = [Metre(metre.numerator // beat_count * count, metre.denominator) for count in np.diff(bar_lines).tolist()]
    structure = ScoreStructure.from_beats(beat_times[bar_lines[0] - beat_indices[0] :], metres)
    has_pickup = len(metres) > 1 and first_onset_beat - bar_lines[0] >= 1
    structure.bars["number"] = np.arange(len(structure.bars)) - structure.lead_in_bar_count + (not has_pickup)
    is_tempo_change = abs(np.diff(structure.tempi[:, 1], prepend=0)) > 1e-6
    # These positions are exact, whereas the tempo map's first beat is rounded to a sixteenth note.
    quarters = (np.interp(notes.onset, beat_times, beat_indices) - bar_lines[0]).clip(0) * metres[0].quarters_per_beat
    quarters += structure.bars["quarter"][structure.lead_in_bar_count]
    return Score(notes.replace(quarter=quarters), replace(structure, tempi=structure.tempi[is_tempo_change]))


def _build_metre(beat_count: int, is_compound: bool) -> Metre:
    return Metre(3 * beat_count, 8) if is_compound else Metre(beat_count, 4)


def _find_most_common_beat_count(beats: BeatGrid) -> int:
    beats_per_bar = np.diff(np.flatnonzero(beats.is_downbeat))
    return int(np.bincount(beats_per_bar).argmax()) if len(beats_per_bar) else DEFAULT_BEAT_COUNT


def _extrapolate_beats(times: np.ndarray, start: float, end: float, margin: int) -> tuple[np.ndarray, np.ndarray]:
    """Return beat indices relative to `times`, and their times, covering `start` to `end` plus `margin` beats."""
    periods = np.diff(times)
    first_period, last_period = np.median(periods[:4]), np.median(periods[-4:])
    leading_offsets = np.arange(-math.ceil(max(times[0] - start, 0) / first_period) - margin, 0)
    trailing_offsets = np.arange(1, math.ceil(max(end - times[-1], 0) / last_period) + margin + 1)
    times = np.r_[times[0] + first_period * leading_offsets, times, times[-1] + last_period * trailing_offsets]
    return np.arange(len(times)) - len(leading_offsets), times


def _fit_constant_tempo(times: np.ndarray) -> np.ndarray:
    """Return evenly spaced beat times, preferably at an integer tempo, fitted to `times`.

    Return `times` unchanged if the maximum error reaches `MAX_CONSTANT_TEMPO_ERROR_SECONDS`.
    """
    indices = np.arange(len(times))
    fitted_period = np.polyfit(indices, times, 1)[0]
    for period in (60 / round(60 / fitted_period), fitted_period):
        even_times = period * indices + np.median(times - period * indices)
        if abs(even_times - times).max() < MAX_CONSTANT_TEMPO_ERROR_SECONDS:
            return even_times
    return times


def _is_compound(notes: NoteArray, beat_times: np.ndarray) -> bool:
    """Return whether the onsets of `notes` divide the beats at `beat_times` into three.

    Only onsets at phase 1/3 are evidence, because swing also has onsets at phase 2/3.
    """
    quarter_fraction, third_fraction, half_fraction = (
        _measure_subdivided_fraction(notes, beat_times, phase) for phase in (1 / 4, 1 / 3, 1 / 2)
    )
    return third_fraction > max(MIN_COMPOUND_FRACTION, 2 * (quarter_fraction + half_fraction))


def _measure_subdivided_fraction(notes: NoteArray, beat_times: np.ndarray, phase: float) -> float:
    """Return the fraction of the beats with onsets of `notes` that have one at `phase`."""
    beat_indices, phases = np.divmod(np.interp(notes.onset, beat_times, np.arange(len(beat_times))), 1)
    return len(set(beat_indices[abs(phases - phase) < 0.042].tolist())) / len(set(beat_indices.tolist()))
