"""Beats, bars and keys of notes, estimated by the notation model or copied from their source score."""

from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from keras_notes.analysis.bar_grid import apply_rhythm_options
from keras_notes.analysis.chords import estimate_chords
from keras_notes.analysis.inference import PassagePredictor, Predictions
from keras_notes.analysis.key import estimate_bar_keys
from keras_notes.analysis.note_beats import interpolate_linearly, track_note_beats
from keras_notes.analysis.quantisation import estimate_latency
from keras_notes.analysis.rhythm import Rhythm, apply_tempo_prior, choose_metre, choose_periods, snap_to_grid
from keras_notes.analysis.score_grid import ScoreGrid, TempoChange
from keras_notes.analysis.search import decode_steps
from keras_notes.core.chords import ChordSymbol
from keras_notes.core.errors import LabelError, OptionError
from keras_notes.core.instrumentation import Part
from keras_notes.core.key import Key, normalise_sharps
from keras_notes.core.metre import BEAT_STEPS, METRE_CLASSES, Metre
from keras_notes.core.note_array import NoteArray
from keras_notes.core.notes import MAX_HOURS, Notes
from keras_notes.core.options import WriteOptions
from keras_notes.core.score import DEFAULT_TEMPO, ScoreStructure

MIN_ONSET_COUNT = 4  # needed to estimate a tempo


@dataclass(frozen=True)
class BarLine:
    start: int  # in grid steps; a pickup bar starts where it would if it were complete
    metre: Metre
    key: Key
    number: int = 1  # as printed


@dataclass(frozen=True, eq=False)
class Analysis:
    notes: NoteArray  # including drum hits, with the tuning offset subtracted
    rhythm: Rhythm
    bars: list[BarLine]  # through the bar of the last onset, or the last bar of a source score
    parts: tuple[Part, ...] = (Part(),)
    grid: ScoreGrid | None = None  # None if the rhythm is estimated
    structure: ScoreStructure | None = None  # the source of `grid`
    tempo_changes: list[TempoChange] = field(default_factory=list)  # only with `grid`
    swing: tuple[float, float] | None = None  # a swung pair's length in beats, and its first note's fraction
    lengths: np.ndarray | None = None  # notated durations in steps; only for notes from MusicXML
    predictions: Predictions | None = None  # the notation model's outputs; `split_parts` adds them where needed
    tonal_centres: np.ndarray | None = None  # per note; the predicted spellings are relative to these
    note_indices: np.ndarray | None = None  # after `select_notes`, the indices into `Notes.full_array`

    @cached_property
    def split_parts(self) -> list[Analysis]:
        """One `Analysis` per nonempty part, with the same `bars`, and with the `predictions` or `lengths` to notate."""
        analyses = []
        for part_index in np.flatnonzero(np.bincount(self.notes.part_indices)).tolist():
            part_analysis = replace(
                self.select_notes(self.notes.part_indices == part_index), parts=(self.parts[part_index],)
            )
            if (
                part_analysis.lengths is None
                and part_analysis.predictions is None
                and not self.parts[part_index].is_drum
            ):
                part_analysis = part_analysis._predict_notation()
            analyses.append(part_analysis)
        return analyses

    def _predict_notation(self, options: WriteOptions | None = None) -> Analysis:
        """Return a copy with `predictions` and `tonal_centres`, inferred from `notes` warped to a constant tempo.

        The notation model expects a constant tempo within a passage. With `options`, it also quantises the onsets.
        """
        rhythm = self.rhythm
        beat_seconds = np.diff(rhythm.beat_times).take(rhythm.steps // BEAT_STEPS, mode="clip")
        period = float(np.median(beat_seconds))
        predictor = PassagePredictor(self.notes.map_times(lambda t: rhythm.seconds_to_steps(t) / BEAT_STEPS * period))
        predictions = predictor.predict_notes(rhythm.metre, np.full(len(predictor.tonal_centres), period))
        step, position = predictions.pop("step"), predictions.pop("position")
        if options and self.grid:
            beats = self.grid.quarters_to_beats(self.notes.quarter)
            beats -= estimate_latency(beats, beat_seconds) / beat_seconds
            steps = decode_steps(step, position, beats, beat_seconds, rhythm.metre.grid_steps)
            rhythm = replace(rhythm, steps=snap_to_grid(steps, options.get_grid_steps(rhythm.metre)))
        tonal_centres = predictor.tonal_centres[predictor.passage_indices]
        return replace(self, rhythm=rhythm, predictions=predictions, tonal_centres=tonal_centres)

    def select_notes(self, mask: np.ndarray) -> Analysis:
        return replace(
            self,
            notes=self.notes[mask],
            rhythm=replace(self.rhythm, steps=self.rhythm.steps[mask]),
            lengths=None if self.lengths is None else self.lengths[mask],
            predictions=self.predictions and {name: rows[mask] for name, rows in self.predictions.items()},
            tonal_centres=None if self.tonal_centres is None else self.tonal_centres[mask],
            note_indices=np.flatnonzero(mask) if self.note_indices is None else self.note_indices[mask],
        )

    def steps_to_quarters(self, steps: np.ndarray) -> np.ndarray:
        """Convert `steps` to quarter notes from the first bar line, or to positions in `structure` if `grid` is set."""
        if self.grid:
            return self.grid.steps_to_quarters(steps)
        return steps / BEAT_STEPS * self.rhythm.metre.quarters_per_beat

    @property
    def downbeats(self) -> np.ndarray:
        return self.rhythm.steps_to_seconds(np.array([bar.start for bar in self.bars]))

    def __str__(self) -> str:
        return f"{self.rhythm.tempo:.0f} beats a minute, {self.rhythm.metre}, {self.bars[0].key}"


def analyse_notes(notes: Notes, options: WriteOptions | None = None) -> Analysis:
    """Return the analysis of `notes` for `options`. The latest result is cached on `notes` for other writers."""
    options = options or WriteOptions()
    rhythm_options = options.tempo, options.time_signature, options.first_downbeat, options.beats
    cache_key = *rhythm_options, options.shortest, options.triplets, options.key
    if notes.cached_analysis is None or notes.cached_analysis[0] != cache_key:
        notes.cached_analysis = cache_key, _compute_analysis(notes, options)
    return notes.cached_analysis[1]


def list_chords(notes: Notes, options: WriteOptions | None = None) -> list[ChordSymbol]:
    """Return the chords stored in `notes`, spelled in each bar's key, or else estimate them from the pitched notes."""
    analysis = analyse_notes(notes, options)
    keys, downbeats = [bar.key for bar in analysis.bars], analysis.downbeats
    if chords := notes.instrumentation.chords:
        bar_indices = (np.searchsorted(downbeats, [chord.onset + 0.001 for chord in chords]) - 1).clip(0)
        return [chord.transpose(0, keys[index]) for chord, index in zip(chords, bar_indices.tolist(), strict=True)]
    is_pitched = notes.instrumentation.is_pitched(analysis.notes.part_indices)
    return estimate_chords(analysis.notes[is_pitched], analysis.rhythm.beat_times, downbeats, keys)


def _compute_analysis(piece: Notes, options: WriteOptions) -> Analysis:
    notes, structure, parts = piece.full_array, piece.structure, piece.instrumentation.parts
    if not notes:
        metre, tempo = options.time_signature or METRE_CLASSES[0], options.tempo or DEFAULT_TEMPO
        rhythm = Rhythm(metre, tempo, np.zeros(0, int), np.array([0, 60 / tempo]))
        return Analysis(notes, rhythm, [BarLine(0, metre, options.key or Key(0))])
    if (end_time := notes.offset.max()) > MAX_HOURS * 3600:
        raise LabelError(f"expected notes within {MAX_HOURS} hours, but one ends at {end_time:g} s")
    is_pitched = piece.instrumentation.is_pitched(notes.part_indices)
    phasor = np.exp(2j * np.pi * notes.pitch) @ ((notes.offset - notes.onset) * is_pitched)
    pitches = (notes.pitch - np.angle(phasor) / (2 * np.pi) * is_pitched).clip(0, 127)
    notes, key_log_probs = notes.replace(pitch=pitches, velocity=notes.playback_velocity), None
    if structure and structure.is_on_grid and not options.overrides_rhythm:
        analysis = _copy_score_rhythm(notes, structure, options)
    elif score := apply_rhythm_options(notes, structure, options):
        analysis = _copy_score_rhythm(*score, options)
        analysis = replace(analysis, rhythm=replace(analysis.rhythm, tempo=options.tempo or analysis.rhythm.tempo))
        if options.beats is not None and not analysis.swing and is_pitched.all() and not np.ptp(notes.part_indices):
            analysis = analysis._predict_notation(options)
    else:
        predictor = PassagePredictor(notes)
        metre_log_probs, key_log_probs = predictor.predict_metre_and_key()
        rhythm, predictions = _estimate_rhythm(notes, predictor, metre_log_probs, options)
        del predictions["step"], predictions["position"]  # the largest arrays, unused from here on
        bar_starts = range(0, int(rhythm.steps[-1]) + 1, rhythm.metre.bar_steps)
        first_bar_number = int(len(bar_starts) == 1 or not find_pickup_start(rhythm.steps, rhythm.metre))
        bars = [
            BarLine(start, rhythm.metre, Key(0), number) for number, start in enumerate(bar_starts, first_bar_number)
        ]
        analysis = Analysis(notes, rhythm, bars)
        if not np.ptp(notes.part_indices):
            tonal_centres = predictor.tonal_centres[predictor.passage_indices]
            analysis = replace(analysis, predictions=predictions, tonal_centres=tonal_centres)
    if options.key or not is_pitched.any():
        keys = [options.key or Key(0)] * len(analysis.bars)
    elif structure and structure.has_key:
        keys = _copy_score_keys(analysis, structure)
    else:
        if key_log_probs is None or not is_pitched.all():
            key_log_probs = PassagePredictor(notes[is_pitched]).predict_metre_and_key()[1]
        bar_indices = np.maximum.accumulate(find_bar_indices(analysis.bars, analysis.rhythm.steps[is_pitched]))
        keys = estimate_bar_keys(key_log_probs, notes[is_pitched], bar_indices, len(analysis.bars))
    return replace(
        analysis, bars=[replace(b, key=key) for b, key in zip(analysis.bars, keys, strict=True)], parts=parts
    )


def _copy_score_rhythm(notes: NoteArray, structure: ScoreStructure, options: WriteOptions) -> Analysis:
    if notes.quarter is None:
        notes = notes.replace(quarter=structure.seconds_to_quarters(notes.onset))
    end_quarters = notes.quarter + notes.value if structure.musicxml else structure.seconds_to_quarters(notes.offset)
    grid = ScoreGrid.from_structure(structure, max(end_quarters.max(), notes.quarter.max()))
    rhythm, swing, tempo_changes = grid.quantise_notes(notes, structure, options)
    bar_fields = zip(grid.first_beats.tolist(), grid.metres, grid.bars["number"].tolist(), strict=True)
    bars = [BarLine(BEAT_STEPS * first_beat, metre, Key(0), number) for first_beat, metre, number in bar_fields]
    lengths = None
    if structure.musicxml:
        end_steps = np.rint(BEAT_STEPS * grid.quarters_to_beats(end_quarters)).astype(int)
        lengths = np.where(notes.value > 0, np.maximum(end_steps - rhythm.steps, 1), 0)
    return Analysis(
        notes, rhythm, bars, grid=grid, structure=structure, tempo_changes=tempo_changes, swing=swing, lengths=lengths
    )


def _copy_score_keys(analysis: Analysis, structure: ScoreStructure) -> list[Key]:
    """Return the key in `structure` for each bar of `analysis`. An estimated bar gets the key at its second beat."""
    if analysis.grid and analysis.structure is structure:
        bars = analysis.grid.bars
    else:
        times = analysis.rhythm.steps_to_seconds(np.array([bar.start + BEAT_STEPS for bar in analysis.bars]))
        bars = structure.find_bars(structure.seconds_to_quarters(times))
    return [Key(normalise_sharps(sharps), bool(is_minor)) for sharps, is_minor in bars[["sharps", "is_minor"]].tolist()]


def find_pickup_start(steps: np.ndarray, metre: Metre) -> int:
    """Return the start step of the pickup bar, given the onset `steps` and `metre`.

    Return 0 if the first bar is notated in full, with any leading rest.
    """
    first_step = int(steps.min())
    has_tuplets = not metre.is_compound and np.any(steps[steps // BEAT_STEPS == first_step // BEAT_STEPS] % 3)
    unit_steps = BEAT_STEPS if has_tuplets else metre.division_steps // 2
    return (
        first_step // unit_steps * unit_steps
        if min(BEAT_STEPS, metre.bar_steps // 2) <= first_step < metre.bar_steps
        else 0
    )


def find_bar_indices(bars: list[BarLine], steps: np.ndarray) -> np.ndarray:
    return np.searchsorted([bar.start for bar in bars], steps, "right") - 1


def _estimate_rhythm(
    notes: NoteArray, predictor: PassagePredictor, metre_log_probs: np.ndarray, options: WriteOptions
) -> tuple[Rhythm, Predictions]:
    has_few_onsets = np.count_nonzero(np.diff(notes.onset) > 0.05) + 1 < MIN_ONSET_COUNT
    metre_log_probs = apply_tempo_prior(metre_log_probs, notes)
    tempo = options.tempo or (DEFAULT_TEMPO if has_few_onsets else None)
    metre = options.time_signature or (METRE_CLASSES[0] if has_few_onsets else choose_metre(metre_log_probs, tempo))
    periods = np.full(len(metre_log_probs), 60 / tempo) if tempo else choose_periods(metre_log_probs, metre)
    predictions = predictor.predict_notes(metre, periods)
    note_periods = periods[predictor.passage_indices]
    period, end_time, downbeat = float(np.sort(periods)[len(periods) // 2]), notes.offset.max(), None
    beats = np.cumsum(np.diff(notes.onset, prepend=notes.onset[0]) / note_periods)
    if (downbeat_time := options.first_downbeat) is not None:
        if not notes.onset[0] - metre.beat_count * period <= downbeat_time <= end_time:
            time_range = f"the notes span {notes.onset[0]:.2f} to {end_time:.2f} s"
            raise OptionError(f"first_downbeat={downbeat_time:g} s is out of range: {time_range}")
        downbeat = interpolate_linearly(downbeat_time, notes.onset, beats, 1 / period)
    if has_few_onsets:
        sixteenth_steps = list(range(0, BEAT_STEPS, metre.division_steps // 2))
        steps = snap_to_grid((beats - (downbeat or 0)) * BEAT_STEPS, sixteenth_steps)
    else:
        beats, position = track_note_beats(predictions["step"], predictions["position"], beats, metre, downbeat)
        steps = decode_steps(predictions["step"], position, beats, note_periods, metre.grid_steps)
    steps = snap_to_grid(steps, options.get_grid_steps(metre))
    steps -= steps[0] // metre.bar_steps * metre.bar_steps
    return Rhythm.from_onsets(metre, steps, notes.onset, end_time, period, tempo), predictions
