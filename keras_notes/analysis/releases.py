"""Estimation of a piano's key releases and sustain pedal from its transcribed notes."""

import numpy as np

from keras_notes.analysis.features import CHORD_GAP_SECONDS, group_chords
from keras_notes.analysis.mlp import average_ranges, compute_probabilities
from keras_notes.core.note_array import NoteArray
from keras_notes.core.pedals import TOLERANCE_RATIO, Pedal, estimate_pedals, limit_releases

PREVIOUS_CHORD_COUNT, NEXT_CHORD_COUNT = 3, 8
NEIGHBOUR_COUNT = 24  # on each side; the notes whose offsets are compared with a note's
CONTEXT_RADII = (6, 48)  # in notes
FIXED_DURATIONS = (0.07, 0.11, 0.16, 0.23, 0.33, 0.47, 0.67, 0.95, 1.35)
FIRST_INTERVAL_RATIOS = (0.5, 0.75, 1.25)
TEMPERATURE = 0.2  # of the softmax over the probabilities that weights the candidates
MIN_RADIUS_SECONDS = 0.08  # around the most probable candidate
DELAY_SECONDS = 0.01  # added to each estimate, so that a release just before the offset becomes the offset
CHUNK_NOTES, MARGIN_NOTES = 4096, 128


def estimate_releases(notes: NoteArray) -> tuple[np.ndarray, list[Pedal]]:
    """Return the release times of `notes`, which are sorted by onset, and the pedal that sustains them."""
    releases = notes.offset.copy()
    for start in range(0, len(notes), CHUNK_NOTES):
        margin = min(start, MARGIN_NOTES)
        features, durations = extract_features(notes[start - margin : start + CHUNK_NOTES + MARGIN_NOTES])
        shortenings = durations[:, 0] - _select_durations(durations, compute_probabilities("releases", features))
        releases[start : start + CHUNK_NOTES] -= shortenings[margin : margin + CHUNK_NOTES]
    notes = notes.replace(release=np.minimum((releases + DELAY_SECONDS).round(4), notes.offset))
    pedals = estimate_pedals(notes)
    return limit_releases(notes, pedals), pedals


def _select_durations(candidates: np.ndarray, probabilities: np.ndarray) -> np.ndarray:
    """Return for each note the weighted mean of the `candidates` near the most probable one."""
    is_distinct = candidates < candidates[:, :1]  # the others equal the first
    is_distinct[:, 0] = True
    probabilities = probabilities * is_distinct
    best = np.take_along_axis(candidates, probabilities.argmax(axis=1)[:, None], axis=1)
    is_near = abs(candidates - best) <= np.maximum(TOLERANCE_RATIO * best, MIN_RADIUS_SECONDS)
    return np.average(candidates, axis=1, weights=np.exp(probabilities / TEMPERATURE) * is_near * is_distinct)


def extract_features(notes: NoteArray) -> tuple[np.ndarray, np.ndarray]:
    """Return the (note, feature) inputs of the MLP, and the (note, candidate) key durations that it scores.

    The first candidate ends at the note's offset, and none is longer.
    """
    indices, durations = np.arange(len(notes)), notes.offset - notes.onset
    chord_starts, chord_sizes, chord_onsets, chord_ids = group_chords(notes.onset)
    other_ids = chord_ids[:, None] + np.arange(-PREVIOUS_CHORD_COUNT, NEXT_CHORD_COUNT + 1)
    exists = (other_ids >= 0) & (other_ids < len(chord_starts))
    other_ids = other_ids.clip(0, len(chord_starts) - 1)
    intervals = np.where(exists, abs(chord_onsets[other_ids] - notes.onset[:, None]), 10)
    next_intervals = intervals[:, PREVIOUS_CHORD_COUNT + 1 :]

    # For each chord and pitch: the distance to the chord's nearest note above, and below.
    is_pressed = np.zeros((len(chord_starts), 130), bool)
    pitches, keys = notes.rounded_pitch + 1, np.arange(130, dtype=np.int16)
    is_pressed[chord_ids, pitches] = True
    keys_above = np.minimum.accumulate(np.where(is_pressed, keys, 999)[:, ::-1], axis=1)[:, ::-1]
    keys_below = np.maximum.accumulate(np.where(is_pressed, keys, -999), axis=1)
    pitches = pitches[:, None]
    distances = keys_above[other_ids, pitches + 1] - pitches, pitches - keys_below[other_ids, pitches - 1]
    chord_features = [
        *(np.maximum(1 - distance / span, 0) for distance in distances for span in (6, 20)),
        is_pressed[other_ids, pitches],
        np.log(chord_sizes)[other_ids],
        np.log(intervals / 0.4 + 0.05) / 2,
        np.tanh(2 * np.log((intervals + 0.02) / (durations[:, None] + 0.02))),
        (np.add.reduceat(notes.velocity, chord_starts) / chord_sizes)[other_ids] / 20 - notes.velocity[:, None] / 20,
    ]
    sustain_features = _compare_offsets(notes)
    note_features = np.c_[
        (notes.pitch - 64) / 16,
        np.log(durations / 0.4 + 0.05),
        np.log(next_intervals[:, 0] / 0.2 + 0.05),
        np.log(chord_sizes[chord_ids]),
        sustain_features,
    ]
    context = [average_ranges(note_features, indices - radius, indices + radius + 1) for radius in CONTEXT_RADII]
    features = np.concatenate([*(x * exists for x in chord_features), note_features, *context], 1, dtype=np.float32)
    candidates = np.c_[
        durations,
        next_intervals,
        next_intervals[:, :1] * FIRST_INTERVAL_RATIOS,
        np.tile(FIXED_DURATIONS, (len(notes), 1)),
    ]
    return features, np.minimum(candidates, durations[:, None])


def _compare_offsets(notes: NoteArray) -> np.ndarray:
    """Return the evidence of a pedal for each note: counts of the neighbours that overlap it or end with it."""
    neighbours = np.arange(len(notes))[:, None] + np.r_[-NEIGHBOUR_COUNT:0, 1 : NEIGHBOUR_COUNT + 1]
    exists = (neighbours >= 0) & (neighbours < len(notes))
    onsets, offsets, pitches = (x.take(neighbours, mode="clip") for x in (notes.onset, notes.offset, notes.pitch))
    onset, offset, distances = notes.onset[:, None], notes.offset[:, None], abs(pitches - notes.pitch[:, None])
    is_earlier, is_later = onsets < onset - CHORD_GAP_SECONDS, onsets > onset + CHORD_GAP_SECONDS
    ends_together, starts_within = abs(offsets - offset) < 0.07, is_later & (onsets < offset - 0.07)
    masks = (
        ends_together & is_earlier,
        ends_together & is_later,
        ends_together & is_later & (distances < 10),
        ends_together & ~is_earlier & ~is_later,
        is_earlier & (offsets > onset + 0.07),
        is_earlier & (offsets > offset + 0.07),
        starts_within,
        starts_within & (distances < 10),
        starts_within & (offsets < offset - 0.07),
        starts_within & (offsets < offset - 0.07) & (distances < 10),
        abs(onsets - offset) < 0.06,
        (abs(onsets - offset) < 0.06) & (distances == 0),
    )
    return np.log1p(np.stack([np.count_nonzero(mask & exists, axis=1) for mask in masks], axis=1))
