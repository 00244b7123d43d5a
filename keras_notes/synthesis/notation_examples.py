"""Training batches for the notation model: simulated performances of score passages, labelled from the score."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from keras_notes.analysis import features
from keras_notes.analysis.features import BEAT_PERIODS, MAX_FIFTHS, MAX_STEP, NOTE_VALUES, OUTPUT_SIZES
from keras_notes.analysis.periodicity import PERIODICITY_SHAPE, measure_periodicity
from keras_notes.analysis.score_grid import join_split_bars
from keras_notes.core.errors import ModelError
from keras_notes.core.metre import BEAT_STEPS, METRE_CLASSES, Metre
from keras_notes.core.note_array import NoteArray
from keras_notes.core.score import DEFAULT_TEMPO, Score, ScoreStructure
from keras_notes.synthesis.composition.expression import limit_tempo
from keras_notes.synthesis.notation_performance import extract_beat_durations, perform_passage, simulate_note_errors
from keras_notes.synthesis.signals import sample_log_uniform

# Notes per passage -> (probability, batch size multiplier, probability of each kind of passage).
# "piano" is solo music; "accompaniment" is a piano part with or without its soloist, whose line alone is a "song".
# A "tune" is the top line of piano or ensemble music. A "hymn" is a score reduced to chords on the beat.
BATCH_SPECS = {
    320: (0.66, 1, {"piano": 0.5, "accompaniment": 0.17, "ensemble": 0.31, "hymn": 0.02}),
    96: (0.27, 2, {"tune": 0.33, "song": 0.3, "piano": 0.17, "ensemble": 0.12, "hymn": 0.08}),
    28: (0.07, 2, {"tune": 0.3, "song": 0.5, "piano": 0.2}),
}
# The relative frequency of each of `METRE_CLASSES`, by kind of passage. The default resembles the piano repertoire.
DEFAULT_METRE_WEIGHTS = (0.29, 0.22, 0.19, 0.11, 0.08, 0.045, 0.03, 0.035)
MELODY_METRE_WEIGHTS = (0.33, 0.24, 0.19, 0.2, 0.01, 0.01, 0.01, 0.01)
METRE_WEIGHTS = {"tune": MELODY_METRE_WEIGHTS, "song": MELODY_METRE_WEIGHTS, "hymn": (0.85, 0.15, 0, 0, 0, 0, 0, 0)}
OPENING_PROBABILITY = 0.35
CONDITIONED_PROBABILITY = 0.5  # of an example whose inputs include the metre and the tempo
MIN_SECTION_BARS = 4
MIN_BEAT_PERIOD = 0.15  # in seconds; shorter periods than `BEAT_PERIODS` get its first class
MAX_ATTEMPTS = 500
DOUBLED_METRES = {Metre(n, d): Metre(4, 4) if d == 4 else Metre(3, 4) for n, d in ((2, 4), (4, 4), (3, 8), (6, 8))}

type Example = tuple[dict[str, np.ndarray], dict[str, np.ndarray]]  # the inputs and the labels


class Section(NamedTuple):
    """The notes of consecutive full bars in one metre, and of any pickup."""

    notes: NoteArray
    structure: ScoreStructure
    metre: Metre
    origin_quarter: float  # a bar line before the first note
    staff_count: int  # of the whole score
    part_count: int


class NotationBatchGenerator:
    """Generates batches that depend only on `step` and the constructor's arguments.

    A score without notes in `musical_scores` holds a real performance's timing in its tempo map.
    """

    def __init__(self, musical_scores: Sequence[Score], batch_size: int, seed: int) -> None:
        self._sections: dict[tuple[str, Metre], list[Section]] = {}
        for section in (section for score in musical_scores if score.notes for section in _split_sections(score)):
            for kind in _list_kinds(section):
                self._sections.setdefault((kind, section.metre.find_nearest_class()), []).append(section)
        if not self._sections:
            raise ModelError("the pack has no scores, which the notation model needs; add them with prepare --musicxml")
        weights = {key: np.array([len(s.notes) for s in sections]) ** 0.6 for key, sections in self._sections.items()}
        self._cdfs = {key: np.cumsum(weight) / weight.sum() for key, weight in weights.items()}
        self._timings = [extract_beat_durations(score.structure) for score in musical_scores if not score.notes]
        self._batch_size = batch_size
        self._seed = seed

    def generate_batch(self, step: int) -> Example:
        rng = np.random.default_rng((self._seed, step))
        note_count = int(rng.choice(list(BATCH_SPECS), p=[probability for probability, _, _ in BATCH_SPECS.values()]))
        _, size_factor, kind_weights = BATCH_SPECS[note_count]
        keys = list(self._sections)
        weights = np.array(
            [
                kind_weights.get(kind, 1e-9)
                * METRE_WEIGHTS.get(kind, DEFAULT_METRE_WEIGHTS)[METRE_CLASSES.index(metre)]
                for kind, metre in keys
            ]
        )
        key_indices = rng.choice(len(keys), size_factor * self._batch_size, p=weights / weights.sum())
        inputs, labels = zip(*(self._sample_example(rng, note_count, *keys[i]) for i in key_indices), strict=True)
        return (
            {name: np.stack([example[name] for example in inputs]) for name in inputs[0]},
            {name: np.stack([example[name] for example in labels], dtype=np.int32) for name in OUTPUT_SIZES},
        )

    def _sample_example(self, rng: Generator, note_count: int, kind: str, metre: Metre) -> Example:
        for attempt_index in range(MAX_ATTEMPTS):
            if attempt_index > MAX_ATTEMPTS // 10:  # the sections of this kind and metre are too short
                kind, metre = list(self._sections)[rng.integers(len(self._sections))]
            section = self._sections[kind, metre][int(np.searchsorted(self._cdfs[kind, metre], rng.random()))]
            if example := _sample_passage(rng, section, kind, note_count, self._timings):
                return example
        raise ModelError(f"too few passages of {note_count} notes in one metre: none found in {MAX_ATTEMPTS} attempts")


def _split_sections(score: Score) -> Iterator[Section]:
    notes, (bars, bar_lengths) = score.notes, join_split_bars(score.structure.bars)
    notes = notes[np.lexsort((-notes.value, notes.pitch, notes.quarter))]
    bar_starts = np.r_[bars["quarter"], np.inf]
    is_full = abs(bar_lengths - 4 * bars["numerator"] / bars["denominator"]) < 1e-3
    end_index = 0
    for (signature, has_full_bars), group in groupby(
        zip(bars[["numerator", "denominator"]].tolist(), is_full, strict=True)
    ):
        first_index, end_index = end_index, end_index + len(list(group))
        metre = Metre(*signature)
        is_supported = metre.beat_count == metre.find_nearest_class().beat_count
        if has_full_bars and is_supported and end_index - first_index >= MIN_SECTION_BARS:
            has_pickup = bool(first_index and bar_lengths[first_index - 1] < metre.bar_quarters - 1e-3)
            note_range = np.searchsorted(notes.quarter, bar_starts[[first_index - has_pickup, end_index]] - 1e-3)
            if np.ptp(note_range):
                counts = int(notes.staff.max()) + 1, int(notes.part.max()) + 1
                origin_quarter = bar_starts[first_index] - metre.bar_quarters
                yield Section(notes[slice(*note_range)], score.structure, metre, origin_quarter, *counts)


def _list_kinds(section: Section) -> list[str]:
    hymn_kinds = ["hymn"] if section.metre.quarters_per_beat == 1 else []
    if section.staff_count == section.part_count:
        return ["tune", "ensemble"] if section.part_count > 1 else ["tune"]
    return ["piano", "tune"] if section.part_count == 1 else ["accompaniment", "song", *hymn_kinds]


def _sample_passage(
    rng: Generator, section: Section, kind: str, note_count: int, timings: Sequence[np.ndarray]
) -> Example | None:
    is_opening, is_melody = rng.random() < OPENING_PROBABILITY, kind in ("tune", "song")
    window_size = note_count * (8 if is_melody else 4)
    start_index = 0 if is_opening else rng.integers(max(len(section.notes) - window_size // 3, 1))
    notes = _select_parts(rng, section.notes[start_index : start_index + window_size], section, kind)
    if len(notes) < note_count:
        return None
    notes = simulate_note_errors(rng, notes[: 2 * note_count])[:note_count]
    if len(notes) < note_count or np.diff(notes.quarter).max() > 12:
        return None
    metre, bar_length = section.metre.find_nearest_class(), section.metre.bar_quarters
    origin_quarter = notes.quarter[0] + 1e-3 - (notes.quarter[0] + 1e-3 - section.origin_quarter) % bar_length
    quarters_per_beat = section.metre.quarters_per_beat
    quarter_seconds = _sample_quarter_seconds(rng, section, notes, kind)
    if kind == "song" and section.metre in DOUBLED_METRES and quarter_seconds > rng.uniform(0.6, 1.1):
        # Double the note values: a slow song in eighth notes matches a folk or beginner's tune in quarter notes.
        metre, quarters_per_beat = DOUBLED_METRES[section.metre], 0.5
    beat_quarters = np.arange(origin_quarter, notes.quarter[-1] + 2 * bar_length, section.metre.quarters_per_beat)
    notes = perform_passage(rng, notes, beat_quarters, section.metre.beat_count, quarter_seconds, kind, timings)
    beat_positions = (notes.quarter - origin_quarter) / quarters_per_beat
    beat_period = np.ptp(notes.onset) / max(np.ptp(beat_positions), 1e-3)
    if not MIN_BEAT_PERIOD < beat_period < BEAT_PERIODS[-1]:
        return None

    tonal_centre = features.estimate_tonal_centre(notes)
    note_features, log_seconds = features.extract_features(notes, tonal_centre, is_opening)
    labels = _compute_rhythm_labels(beat_positions, notes.value / quarters_per_beat, metre)
    labels |= _compute_layout_labels(notes, (beat_positions + 1e-3) // metre.beat_count, kind)
    labels |= _compute_tonal_labels(notes, section.structure.find_bars(notes.quarter)["sharps"], tonal_centre)
    if rng.random() < CONDITIONED_PROBABILITY:
        features.add_metre_features(note_features, log_seconds, metre, beat_period * rng.lognormal(0, 0.06))
        periodicity, labels["reading"] = np.zeros(PERIODICITY_SHAPE, np.float32), np.full(note_count, -1)
    else:  # label smoothing over the neighbouring tempo classes
        period_index = np.log(beat_period / BEAT_PERIODS[0]) / np.log(BEAT_PERIODS[1] / BEAT_PERIODS[0])
        noisy_indices = (period_index + rng.normal(0, 0.5, note_count)).round().clip(0, len(BEAT_PERIODS) - 1)
        labels["reading"] = METRE_CLASSES.index(metre) * len(BEAT_PERIODS) + noisy_indices.astype(int)
        periodicity = measure_periodicity(notes)
    context = features.extract_context_features(notes)
    return {"features": note_features, "context": context, "periodicity": periodicity}, labels


def _select_parts(rng: Generator, notes: NoteArray, section: Section, kind: str) -> NoteArray:
    """Select the parts that one performer plays in a passage of `kind`, and assign them to staves 0 and 1."""
    last_part, last_staff = section.part_count - 1, section.staff_count - 1
    if kind in ("piano", "accompaniment"):
        arrangement = rng.choice(["piano", "with the singer", "singer and left hand"], p=[0.55, 0.25, 0.2])
        is_selected = notes.staff >= last_staff - (arrangement != "singer and left hand")
        notes = notes[is_selected | ((notes.staff == 0) & (arrangement != "piano"))]
        return notes.replace(staff=(notes.staff == last_staff).astype(int))
    if kind == "hymn":
        beats = notes.quarter - section.origin_quarter
        is_passing = (beats % 1 == 0.5) & (rng.random(len(notes)) < rng.uniform(0, 0.4))
        notes = notes.replace(value=np.minimum(np.ceil(notes.value), rng.choice([1, 2, 4])) - beats % 1)
        return notes.replace(staff=(notes.pitch < 60).astype(int))[(notes.value > 0) & ((beats % 1 == 0) | is_passing)]
    if kind == "ensemble":
        inner_parts = np.flatnonzero(rng.random(last_part) < 0.55)
        notes = notes[np.isin(notes.part, [0, last_part, *inner_parts])]
        return notes.replace(staff=((notes.part == last_part) | ((notes.part > 0) & (notes.pitch < 58))).astype(int))
    notes = notes[(notes.staff == 0) & ((notes.value > 0) | (kind == "song"))]
    if kind == "tune":
        notes = notes[np.diff(notes.quarter, append=np.inf) > 0]  # the top note of each chord
        notes = notes.replace(value=np.minimum(notes.value, np.diff(notes.quarter, append=np.inf)))
    return notes.replace(pitch=notes.pitch - 12 * (rng.random() < 0.3))


def _sample_quarter_seconds(rng: Generator, section: Section, notes: NoteArray, kind: str) -> float:
    """Sample a quarter note's duration in seconds, from the marked tempo or from a range that depends on `kind`."""
    quarters_per_beat = section.metre.quarters_per_beat
    if kind == "hymn":
        quarter_seconds = 60 / rng.uniform(55, 115)
    elif kind == "tune" or (kind == "song" and rng.random() < 0.5):
        quarter_seconds = 60 / rng.uniform(56, 165) / quarters_per_beat
    elif np.all(section.structure.tempi[:, 1] == DEFAULT_TEMPO):  # no tempo marking
        quarter_seconds = sample_log_uniform(rng, 0.3, 1.4) / quarters_per_beat
    else:
        marked_tempo = section.structure.find_tempi(notes.quarter[len(notes) // 2])
        slowdown = rng.uniform(1, 1.5) if rng.random() < 0.25 else 1
        quarter_seconds = 60 / float(marked_tempo) * rng.lognormal(0, 0.15) * slowdown
    # Unaccompanied melodies are not sung as slowly as some accompanied ones.
    return limit_tempo(rng, notes, min(quarter_seconds, 1.3) if kind == "song" else quarter_seconds)


def _compute_rhythm_labels(beats: np.ndarray, values: np.ndarray, metre: Metre) -> dict[str, np.ndarray]:
    grid_steps = np.r_[metre.grid_steps, BEAT_STEPS]
    beat_indices, remainders = np.divmod(beats * BEAT_STEPS + 1e-3, BEAT_STEPS)
    onset_steps = (beat_indices * BEAT_STEPS + grid_steps[abs(remainders[:, None] - grid_steps).argmin(axis=1)]).astype(
        int
    )
    step_labels = np.r_[-1, onset_steps[1:] - np.maximum.accumulate(onset_steps)[:-1]].clip(-1, MAX_STEP)
    log_ratios = np.log((values[:, None] + 1e-6) * BEAT_STEPS / NOTE_VALUES[1:])
    value_labels = np.where(values > 0, 1 + abs(log_ratios).argmin(axis=1), 0)
    return {"step": step_labels, "position": onset_steps % metre.bar_steps, "value": value_labels}


def _compute_layout_labels(notes: NoteArray, bar_indices: np.ndarray, kind: str) -> dict[str, np.ndarray]:
    """Return the staff and voice labels of `notes`. Per bar and staff, the highest voice is 0 and the others 1."""
    if kind in ("tune", "song"):
        return {"staff": np.full(len(notes), -1), "voice": np.zeros(len(notes), int)}
    group_ids = 2 * bar_indices.astype(int) + notes.staff
    _, voice_ids = np.unique(group_ids * 1000 + notes.part * 20 + notes.voice, return_inverse=True)
    mean_pitches = (np.bincount(voice_ids, notes.pitch) / np.bincount(voice_ids))[voice_ids]
    max_pitches = np.zeros(group_ids.max() + 1)
    np.maximum.at(max_pitches, group_ids, mean_pitches)
    is_outer_part = (notes.part == 0) | (notes.part == notes.part.max())
    has_staff_label = (kind in ("piano", "accompaniment")) | (
        (kind == "ensemble") & is_outer_part & (np.ptp(notes.part) > 0)
    )
    return {"staff": np.where(has_staff_label, notes.staff, -1), "voice": mean_pitches < max_pitches[group_ids]}


def _compute_tonal_labels(notes: NoteArray, sharps: np.ndarray, centre: int) -> dict[str, np.ndarray]:
    """Return key and spelling labels relative to `centre`, respelled near the mean of `notes.fifths`."""
    spelled_centre = centre + 12 * round((notes.fifths.mean() - centre) / 12)
    spelling = notes.fifths - spelled_centre + MAX_FIFTHS
    return {"key": (sharps - centre) % 12, "spelling": np.where(spelling < OUTPUT_SIZES["spelling"], spelling, -1)}
