"""Fit zoo/_songs/releases.npz, which estimates a piano's key releases from transcribed notes.

usage: python scripts/fit_releases.py SCORES_DIRECTORY MIDI_DIRECTORY

SCORES_DIRECTORY is the output of `collect_scores.py`. MIDI_DIRECTORY has the MIDI files of Vienna 4x22 in vienna4x22/
and those of POP909 in pop909/.
"""

import sys
from pathlib import Path

import numpy as np
from mlp_training import fit_layers, save_layers

from keras_notes.analysis.mlp import sigmoid
from keras_notes.analysis.releases import extract_features
from keras_notes.core.note_array import NoteArray
from keras_notes.core.notes import Notes
from keras_notes.core.pedals import TOLERANCE_RATIO, TOLERANCE_SECONDS
from keras_notes.synthesis.composition.expression import limit_tempo, perform_score
from keras_notes.synthesis.notation_performance import apply_harmonic_pedal, simulate_note_errors
from keras_notes.synthesis.pack import Pack
from keras_notes.synthesis.signals import sample_item, sample_log_uniform

SEED, PASSAGE_NOTES = 0, 250
PASSAGE_COUNTS = {"scores": 1500, "vienna4x22": 130, "pop909": 50}
EXCLUDED_PREFIX = "Chopin_op10_no3"  # the results are measured on this piece
POP_SONG_COUNT, MIN_PEDAL_COUNT = 30, 10
PEDAL_PROBABILITY, EXACT_DURATION_PROBABILITY = 0.7, 0.6
HIDDEN_SIZES, STEP_COUNT, BATCH_SIZE, WEIGHT_DECAY = (128, 96), 9000, 384, 0.03


def sample_passage(rng, notes):
    start = rng.integers(max(len(notes) - PASSAGE_NOTES, 0) + 1)
    return notes[start : start + PASSAGE_NOTES]


def select_keyboard_notes(scores):
    """Yield the notes and the structure of the last part of each of `scores`, if it has two staves."""
    for notes, structure in scores:
        notes = notes[notes.part == notes.part.max(initial=0)]
        if len(notes) >= PASSAGE_NOTES and len(np.unique(notes.staff)) == 2:
            yield notes[np.lexsort((notes.pitch, notes.quarter))], structure


def perform_passage(rng, notes, structure):
    """Return a random passage of a score with synthetic timing, articulation and pedal."""
    notes, bars = simulate_note_errors(rng, sample_passage(rng, notes)), structure.bars["quarter"]
    bar_lines = bars[(bars >= notes.quarter[0]) & (bars <= notes.quarter[-1])]
    bar_lines = np.unique(np.r_[notes.quarter[0], bar_lines, notes.quarter[-1] + 1])
    beat_quarters = np.union1d(bar_lines, (bar_lines[1:] + bar_lines[:-1]) / 2)
    quarter_seconds = limit_tempo(rng, notes, sample_log_uniform(rng, 0.25, 1.1))
    notes = perform_score(rng, notes, bar_lines, quarter_seconds, pedal_probability=0)
    is_exact, releases = rng.random() < EXACT_DURATION_PROBABILITY, notes.offset
    if is_exact:  # a legato note lasts for its value, as in a sequencer, and only the staccato notes stay short
        quarters = np.r_[notes.quarter, notes.quarter[-1] + 16]
        times = np.r_[np.sort(notes.onset), notes.onset.max() + 16 * quarter_seconds]
        durations = (np.interp(notes.quarter + notes.value, quarters, times) - notes.onset).clip(0.06)
        is_legato = (notes.offset - notes.onset > rng.uniform(0.3, 0.7) * durations) | (durations > 0.8)
        releases = np.where(is_legato, notes.onset + durations, releases)
    notes = notes.replace(offset=releases, release=releases)
    if rng.random() < PEDAL_PROBABILITY:
        notes = apply_harmonic_pedal(rng, notes, beat_quarters, bar_lines)
    return notes.replace(release=np.minimum(releases, notes.offset)) if is_exact else notes


def vary_performance(rng, notes):
    """Return a random passage of a real performance, transposed and at another tempo."""
    notes, stretch = sample_passage(rng, notes), sample_log_uniform(rng, 0.65, 1.25)
    return notes.map_times(lambda times: stretch * times).replace(pitch=notes.pitch + rng.integers(-5, 6))


def simulate_transcription(rng, notes):
    """Return `notes` with a transcriber's missing notes and errors in time and velocity. `release` stays exact."""
    notes = notes[rng.random(len(notes)) > rng.uniform(0, 0.08)]
    count = len(notes)
    onset = notes.onset + rng.normal(0, 0.005, count)
    errors = rng.normal(rng.uniform(-0.01, 0.03), rng.uniform(0.01, 0.03), count)
    errors += np.interp(notes.offset - onset, (0.07, 0.15, 0.35), (0.025, 0, -0.02))  # short notes end late
    errors -= (notes.offset - onset > 0.2) * (rng.random(count) < 0.3) * rng.exponential(0.07, count)
    errors += (rng.random(count) < rng.uniform(0, 0.2)) * rng.exponential(0.15, count)  # reverberation
    decay_seconds = rng.lognormal(rng.uniform(1, 2.2) - (notes.pitch - 60) / 40, 0.8)
    offset = onset + np.minimum(notes.offset - onset + errors, decay_seconds).clip(0.04)
    order = np.lexsort((onset, notes.pitch))  # a note ends at the next onset on its key
    next_onsets = np.where(np.diff(notes.pitch[order]), np.inf, onset[order[1:]])
    offset[order[:-1]] = np.minimum(offset[order[:-1]], next_onsets)
    velocity = notes.velocity + rng.normal(0, 7, count)
    return NoteArray(onset, offset, notes.pitch, velocity, release=notes.release).sort_by_onset()


def read_performances(paths):
    """Return the notes of each MIDI file's part with the most pedals, if it has `MIN_PEDAL_COUNT` of them."""
    parts = (max(Notes.load(path).parts.values(), key=lambda part: (len(part.pedals), len(part))) for path in paths)
    return [part.array for part in parts if len(part.pedals) >= MIN_PEDAL_COUNT]


def generate_passages(rng, scores_directory, midi_directory):
    scores = list(select_keyboard_notes(Pack.load(scores_directory).musical_scores))
    for _ in range(PASSAGE_COUNTS["scores"]):
        yield perform_passage(rng, *sample_item(rng, scores))
    for name, max_count in (("vienna4x22", None), ("pop909", POP_SONG_COUNT)):
        paths = [path for path in sorted((midi_directory / name).glob("*.mid")) if EXCLUDED_PREFIX not in path.name]
        performances = read_performances(paths[:max_count])
        for _ in range(PASSAGE_COUNTS[name]):
            yield vary_performance(rng, sample_item(rng, performances))


def build_examples(rng, passages):
    """Return the features of the notes of `passages`, and for each candidate whether it is within the tolerance."""
    features, targets = [], []
    for passage in passages:
        notes = simulate_transcription(rng, passage)
        passage_features, candidates = extract_features(notes)
        durations = (notes.release - notes.onset)[:, None]
        relative_errors = abs(candidates - durations) / np.maximum(TOLERANCE_RATIO * durations, TOLERANCE_SECONDS)
        features.append(passage_features)
        targets.append(sigmoid(6 * (1 - relative_errors)).astype(np.float32))
    return np.concatenate(features), np.concatenate(targets)


def fit_scorer(rng, features, targets):
    def sample_batch():
        indices = rng.integers(len(features), size=BATCH_SIZE)
        return features[indices], lambda logits: (sigmoid(logits) - targets[indices]) / BATCH_SIZE

    return fit_layers(rng, (features.shape[1], *HIDDEN_SIZES, targets.shape[1]), STEP_COUNT, sample_batch, WEIGHT_DECAY)


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    passages = generate_passages(np.random.default_rng(SEED), Path(sys.argv[1]), Path(sys.argv[2]))
    examples = build_examples(np.random.default_rng(SEED + 1), passages)
    save_layers("releases", fit_scorer(np.random.default_rng(SEED), *examples))
