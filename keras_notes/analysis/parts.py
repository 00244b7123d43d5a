"""The melody, accompaniment and bass of a mix, from the outputs of the default model and the melody model."""

from typing import NamedTuple

import numpy as np

from keras_notes.analysis import part_features
from keras_notes.analysis.mlp import compute_probabilities
from keras_notes.analysis.part_features import find_concurrent_notes, find_same_notes, take_or_fill
from keras_notes.core.contour import Contour
from keras_notes.core.note_array import DEFAULT_VELOCITY, NoteArray

PART_NAMES = ("melody", "accompaniment", "bass")
MIN_BASS_PROBABILITY, MIN_MELODY_PROBABILITY, MIN_ACCOMPANIMENT_PROBABILITY = 0.15, 0.15, 0.2
MIN_BASS_GAP_SECONDS = 0.07  # between two onsets
PRESENCE_QUANTILE, MIN_PRESENCE_PROBABILITY = 0.75, 0.5  # over the windows, as a part may rest in most of them
MIN_SUNG_PITCH_MOTION = 0.12  # in semitones
PIANO_PROGRAM, BASS_PROGRAM, VOICE_PROGRAM = 0, 33, 53  # General MIDI, counted from 0


class SeparatedPart(NamedTuple):
    notes: NoteArray
    program: int


def separate_parts(
    notes: NoteArray, bass_candidates: NoteArray, melody_notes: NoteArray, contour: Contour
) -> dict[str, SeparatedPart]:
    """Return the parts that are present, by name, in the order of `PART_NAMES`. No note is in two parts.

    `notes` are the default model's, `bass_candidates` a `BassDetector`'s, and `melody_notes` and `contour` the melody
    model's. The melody and the bass are monophonic, and may have notes that `notes` lacks.
    """
    notes, melody_notes = notes.sort_by_onset(), melody_notes.sort_by_onset()
    bass = select_bass_line(bass_candidates.sort_by_onset(), notes)
    melody_notes = score_melody(melody_notes, contour, notes, bass)
    has_melody, has_accompaniment, has_bass = _detect_present_parts(notes, melody_notes, bass)
    melody, bass = select_melody(melody_notes if has_melody else melody_notes[:0]), bass if has_bass else bass[:0]
    bass = bass[find_same_notes(bass, melody) < 0]
    accompaniment = select_accompaniment(notes, melody, bass)
    if not has_accompaniment and (melody or bass):  # the remaining notes belong to the only part, or duplicate it
        if len(melody) >= len(bass):
            melody = _fill_rests(melody, accompaniment)
        else:
            bass = _fill_rests(bass, accompaniment)
        accompaniment = accompaniment[:0]
    is_sung = melody and np.median(part_features.measure_pitch_motion(melody, contour)) > MIN_SUNG_PITCH_MOTION
    programs = VOICE_PROGRAM if is_sung else PIANO_PROGRAM, PIANO_PROGRAM, BASS_PROGRAM
    parts = zip(PART_NAMES, (melody, accompaniment, bass), programs, strict=True)
    return {name: SeparatedPart(part_notes, program) for name, part_notes, program in parts if part_notes}


def select_bass_line(candidates: NoteArray, notes: NoteArray) -> NoteArray:
    """Select the most probable monophonic line from `candidates`, above `MIN_BASS_PROBABILITY`.

    A candidate with a match in `notes` takes the onset and velocity of that match.
    """
    features = part_features.extract_bass_features(candidates, notes)
    bass_line = candidates.replace(confidence=compute_probabilities("bass", features)[:, 0])
    bass_line = bass_line[bass_line.confidence > MIN_BASS_PROBABILITY]
    match_indices = find_same_notes(bass_line, notes)
    median_velocity = (
        np.median(notes.velocity[match_indices[match_indices >= 0]]) if (match_indices >= 0).any() else DEFAULT_VELOCITY
    )
    onsets = np.where(match_indices >= 0, take_or_fill(notes.onset, match_indices), bass_line.onset)
    bass_line = bass_line.replace(
        onset=onsets,
        offset=np.maximum(bass_line.offset, take_or_fill(notes.offset, match_indices)),
        velocity=take_or_fill(notes.velocity, match_indices, round(median_velocity)),
        frequency=None if notes.frequency is None else take_or_fill(notes.frequency, match_indices),
    ).sort_by_onset()
    indices, other_indices = part_features.find_onset_pairs(bass_line, bass_line, MIN_BASS_GAP_SECONDS)
    confidence_ranks = bass_line.confidence.argsort(kind="stable").argsort()
    bass_line = bass_line[
        ~np.isin(np.arange(len(bass_line)), indices[confidence_ranks[indices] < confidence_ranks[other_indices]])
    ]
    return _truncate_at_next_onset(bass_line.replace(confidence=bass_line.confidence.round(3)))


def score_melody(melody_notes: NoteArray, contour: Contour, notes: NoteArray, bass: NoteArray) -> NoteArray:
    """Return `melody_notes` with `confidence` set to the probability that each is in the melody part."""
    if not melody_notes:
        return melody_notes
    features = part_features.extract_melody_features(melody_notes, contour, notes, bass)
    return melody_notes.replace(confidence=compute_probabilities("melody", features)[:, 0].round(3))


def select_melody(scored_notes: NoteArray) -> NoteArray:
    return scored_notes[scored_notes.confidence > MIN_MELODY_PROBABILITY]


def select_accompaniment(notes: NoteArray, melody: NoteArray, bass: NoteArray) -> NoteArray:
    """Return `notes` without the duplicates, probable glides and probable partials of `melody` and `bass` notes."""
    is_below_threshold = _score_accompaniment(notes, melody, bass) < MIN_ACCOMPANIMENT_PROBABILITY
    is_dropped = np.zeros(len(notes), bool)
    for line in (melody, bass):
        intervals = notes.pitch - take_or_fill(line.pitch, find_concurrent_notes(notes, line), np.inf)
        is_dropped |= (find_same_notes(notes, line) >= 0) | is_below_threshold & np.isin(
            intervals, part_features.DUPLICATE_INTERVALS
        )
    return notes[~is_dropped]


def extract_presence_features(notes: NoteArray, scored_melody: NoteArray, bass: NoteArray) -> np.ndarray:
    accompaniment = notes.replace(confidence=_score_accompaniment(notes, select_melody(scored_melody), bass))
    parts = [scored_melody, accompaniment, bass]
    return part_features.extract_window_features(parts, notes, max(part.offset.max(initial=1) for part in parts))


def _detect_present_parts(notes: NoteArray, scored_melody: NoteArray, bass: NoteArray) -> np.ndarray:
    """Return whether each of `PART_NAMES` is present, with a probability of at least `MIN_PRESENCE_PROBABILITY`.

    If there are any notes, the most probable part is always present.
    """
    probabilities = compute_probabilities("presence", extract_presence_features(notes, scored_melody, bass))
    if not len(probabilities):
        return np.zeros(len(PART_NAMES), bool)
    probabilities = np.quantile(probabilities, PRESENCE_QUANTILE, axis=0)
    return probabilities >= min(MIN_PRESENCE_PROBABILITY, probabilities.max())


def _score_accompaniment(notes: NoteArray, melody: NoteArray, bass: NoteArray) -> np.ndarray:
    features = part_features.extract_accompaniment_features(notes, melody, bass)
    return compute_probabilities("accompaniment", features)[:, 0]


def _fill_rests(line: NoteArray, notes: NoteArray) -> NoteArray:
    """Return `line` plus the `notes` that start in its rests, keeping only the first of simultaneous `notes`."""
    notes = notes[find_concurrent_notes(notes, line) < 0]
    notes = notes[np.diff(notes.onset, prepend=-np.inf) > part_features.CHORD_SECONDS]
    return _truncate_at_next_onset(NoteArray.concatenate([line, notes]).sort_by_onset())


def _truncate_at_next_onset(line: NoteArray) -> NoteArray:
    return line.replace(offset=np.minimum(line.offset, np.r_[line.onset[1:], np.inf][: len(line)]))
