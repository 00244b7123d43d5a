"""Renders passages of musical scores with rubato, and labels their beats."""

from collections.abc import Sequence

import numpy as np
from numpy.random import Generator

from keras_notes.core.beats import BeatGrid
from keras_notes.core.errors import ModelError
from keras_notes.core.metre import Metre
from keras_notes.core.note_array import NoteArray
from keras_notes.core.score import DEFAULT_TEMPO, Score
from keras_notes.synthesis.bands.mixing import Performance, Stem
from keras_notes.synthesis.bands.sampler import Sampler
from keras_notes.synthesis.bands.timeline import sample_name
from keras_notes.synthesis.composition.expression import limit_tempo, perform_score
from keras_notes.synthesis.signals import sample_log_uniform, sample_weighted_item

MAX_ATTEMPTS = 200
PERIOD_RANGE = (0.3, 1.3)  # seconds
ENSEMBLES = "piano piano piano keys guitar strings strings strings orchestra orchestra orchestra"


def render_classical(rng: Generator, scores: Sequence[Score], sampler: Sampler, seconds: float) -> Performance:
    """Render about `seconds` of one of `scores` with `sampler`, on a random entry of ENSEMBLES."""
    ensemble = sample_name(rng, ENSEMBLES)
    notes, beats = _sample_passage(rng, scores, seconds + 3, ensemble == "piano")
    shift_seconds = rng.uniform(0, 1) if rng.random() < 0.2 else -rng.uniform(0, 3)
    notes, stems = notes.shift_times(shift_seconds), []
    is_keyboard = ensemble in ("piano", "keys", "guitar")
    if is_keyboard and rng.random() < 0.6:
        parts = [(ensemble, notes)]
    elif is_keyboard:
        parts = [
            (sample_name(rng, "voice strings wind"), notes[notes.staff == 0]),
            (ensemble, notes[notes.staff > 0]),
        ]
    else:
        group_names = "strings" if ensemble == "strings" else "strings strings pad wind"
        parts = [(sample_name(rng, group_names), notes[notes.staff.clip(max=3) == staff]) for staff in range(4)]
    if ensemble == "orchestra":
        top_staff_notes, bottom_staff_notes = notes[notes.staff == 0], notes[notes.staff == notes.staff.max()]
        parts.append(("wind", top_staff_notes.replace(pitch=top_staff_notes.pitch + rng.choice([-12, 0, 12]))))
        bottom_staff_notes = bottom_staff_notes.replace(
            pitch=np.where(bottom_staff_notes.pitch > 42, bottom_staff_notes.pitch - 12, bottom_staff_notes.pitch)
        )
        parts.append((sample_name(rng, "strings timpani"), bottom_staff_notes))
    for group, part_notes in parts:
        if part_notes:
            part_notes = part_notes.shift_times(rng.normal(0, 0.008))
            stems.append(Stem(sampler.render_part(rng, group, part_notes), rng.uniform(-5, 0)))
    return Performance(stems, beats.shift_times(shift_seconds), reverb_db=(-14, 5))


def _sample_passage(
    rng: Generator, scores: Sequence[Score], seconds: float, has_pedal: bool
) -> tuple[NoteArray, BeatGrid]:
    """Return a performed passage of one of `scores` that starts near 0 s and lasts about `seconds`, and its beats."""
    weights = np.sqrt([len(score.notes) for score in scores])
    for _ in range(MAX_ATTEMPTS):
        notes, structure = sample_weighted_item(rng, scores, weights)
        bars = structure.bars[rng.integers(len(structure.bars)) :]
        metre, start_quarter = Metre(int(bars[0]["numerator"]), int(bars[0]["denominator"])), bars[0]["quarter"]
        quarters_per_beat, tempi = metre.quarters_per_beat, structure.tempi
        marked_tempo = tempi[max(np.searchsorted(tempi[:, 0], start_quarter, "right") - 1, 0), 1]
        beat_seconds = (
            60 / marked_tempo * quarters_per_beat if marked_tempo != DEFAULT_TEMPO else sample_log_uniform(rng, 0.36, 1)
        )
        beat_seconds *= rng.lognormal(0, 0.12)
        notes = notes[
            (notes.quarter >= start_quarter)
            & (notes.quarter <= start_quarter + 1.1 * seconds / beat_seconds * quarters_per_beat)
        ]
        if metre.beat_count not in (2, 3, 4) or len(notes) < seconds:
            continue
        quarter_seconds = limit_tempo(rng, notes, beat_seconds / quarters_per_beat)
        bar_lines = bars["quarter"][bars["quarter"] <= notes.quarter.max()]
        is_regular = np.allclose(np.diff(bar_lines), metre.beat_count * quarters_per_beat)
        if not (is_regular and PERIOD_RANGE[0] < quarter_seconds * quarters_per_beat < PERIOD_RANGE[1]):
            continue
        notes = perform_score(rng, notes, bar_lines, quarter_seconds, 0.6 * has_pedal, rng.uniform(0.15, 0.9))
        onset_quarters, chord_indices = np.unique(notes.quarter[notes.value > 0], return_inverse=True)
        onset_times = np.bincount(chord_indices, notes.onset[notes.value > 0]) / np.bincount(chord_indices)
        beat_indices = np.arange(
            np.ceil((onset_quarters[0] - start_quarter) / quarters_per_beat),
            (onset_quarters[-1] - start_quarter) / quarters_per_beat + 1e-6,
        )
        return notes, BeatGrid(
            np.interp(start_quarter + beat_indices * quarters_per_beat, onset_quarters, onset_times),
            beat_indices % metre.beat_count == 0,
        )
    raise ModelError(f"the scores contain no passage of {seconds:g} s in one metre of 2, 3 or 4 beats")
