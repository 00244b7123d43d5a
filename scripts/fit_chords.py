"""Fit zoo/_songs/chords.npz on GuitarSet as the default model transcribes it, POP909 and random progressions.

usage: python scripts/fit_chords.py GUITAR_DIRECTORY POP909_DIRECTORY

GUITAR_DIRECTORY has NAME_comp.flac, NAME_comp.beats.csv (time,beat) and NAME_comp.chords.csv (start,end,chord).
"""

import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
from mlp_training import fit_layers, save_layers

import keras_notes as kn
from keras_notes.analysis import chords, mlp
from keras_notes.core.chords import QUALITIES
from keras_notes.core.note_array import NoteArray
from keras_notes.core.notes import note_to_midi
from keras_notes.formats.pop909 import read_pop909_song

SEED, HIDDEN_SIZES, STEP_COUNT, WEIGHT_DECAY = 0, (64, 32), 3000, 0.1
SONG_COUNT, PROGRESSION_COUNT = 240, 500
GUITAR_VARIANT_COUNT = 5
BATCH_SIZES = 32, 34, 30  # beats of guitar, of songs and of progressions
QUALITY_ALIASES = {"maj6": "maj", "min6": "min", "minmaj7": "min", "sus4(b7)": "sus4"}
QUALITY_WEIGHTS = np.array([5, 3, 2, 4, 2, 1, 1.5, 1, 1, 1, 0.7])  # in random progressions
DIATONIC_CHORDS = [(0, "maj"), (5, "maj"), (7, "maj"), (7, "7"), (2, "min"), (9, "min")] * 2
DIATONIC_CHORDS += [(4, "min"), (4, "maj"), (2, "min7"), (9, "min7"), (0, "maj7"), (5, "maj7"), (11, "dim")]
CHORALE_PROBABILITY = 0.25  # per progression; a chorale's chord changes on most beats


class Piece(NamedTuple):
    notes: NoteArray
    beat_times: np.ndarray
    is_downbeat: np.ndarray
    chord_onsets: np.ndarray
    states: np.ndarray  # of each chord: root * len(QUALITIES) + quality index, or -1 for no chord


def parse_chords(labels):
    """Convert chord `labels` to states. Inversions are ignored."""
    states = []
    for label in labels:
        root, _, quality = label.partition("/")[0].partition(":")
        quality_index = list(QUALITIES).index(QUALITY_ALIASES.get(quality, quality)) if quality else None
        states.append(note_to_midi(f"{root}4") % 12 * len(QUALITIES) + quality_index if quality else -1)
    return np.array(states)


def read_guitar(path, notes):
    beat_times, beat_numbers = np.loadtxt(path.with_suffix(".beats.csv"), delimiter=",", skiprows=1).T
    chord_rows = np.loadtxt(path.with_suffix(".chords.csv"), str, delimiter=",", skiprows=1, comments=None)
    return Piece(notes, beat_times, beat_numbers == 1, chord_rows[:, 0].astype(float), parse_chords(chord_rows[:, 2]))


def read_song(directory):
    song = read_pop909_song(directory)
    notes = NoteArray(*song.note_rows.T[:4], voice=song.note_rows[:, 4])
    return Piece(notes, song.beat_times, song.is_downbeat, song.chord_onsets, parse_chords(song.chord_labels))


def sample_voicing(rng, root, quality, register, is_open):
    """Return the ascending pitches of the chord with `root` and `quality`, near the pitch `register`.

    If `is_open`, the bass is an octave lower, and a seventh chord may omit its fifth.
    """
    chord_tones = root + np.array(QUALITIES[quality].intervals)
    # An inversion of these qualities is another chord in root position.
    is_inverted = quality not in ("sus2", "sus4", "dim7", "aug") and rng.random() < 0.3
    lowest_pitch = register + ((rng.choice(chord_tones) if is_inverted else root) - register) % 12
    if is_open and quality in ("7", "maj7", "min7") and rng.random() < 0.4:
        chord_tones = np.delete(chord_tones, 2)
    if is_open:
        upper_pitches = register + 6 + (chord_tones - register - 6) % 12
        return np.unique(
            np.r_[lowest_pitch - 12, upper_pitches[((chord_tones - lowest_pitch) % 12 > 0) | (rng.random() < 0.5)]]
        )
    return np.sort(lowest_pitch + (chord_tones - lowest_pitch) % 12)


def sample_progression(rng):
    """Return random chords in one texture: a chorale, block chords or arpeggios, with an optional bass and melody."""
    beats_per_bar, beat_seconds = rng.choice([3, 4, 4]), rng.uniform(0.3, 0.9)
    is_chorale = rng.random() < CHORALE_PROBABILITY
    is_arpeggio, has_bass, has_melody = (rng.random(3) < [0.35, 0.6, 0.35]) & (not is_chorale)
    step_beats = 8 if is_chorale else rng.choice([0.25, 0.5, 1] if is_arpeggio else [0.5, 1, 2, 8])
    duration_choices = [beats_per_bar, beats_per_bar, 2 * beats_per_bar] + [2, 2] * int(
        step_beats < 1 or not is_arpeggio
    )
    durations = rng.choice(
        [1, 1, 1, 1, 1, 2] if is_chorale else duration_choices, rng.integers(1, 60 if is_chorale else 24)
    )
    start_beats, register, note_rows, states = np.r_[0, durations.cumsum()], rng.integers(45, 62), [], []
    tonic, legato_ratio, is_diatonic = (
        rng.integers(12),
        rng.choice([1, 1, 0.8, 0.5]),
        rng.random() < 0.3 + 0.5 * is_chorale,
    )
    is_open = not is_arpeggio and rng.random() < 0.3 + 0.5 * is_chorale
    for start_beat, duration in zip(start_beats, durations, strict=False):
        degree, quality = DIATONIC_CHORDS[rng.integers(len(DIATONIC_CHORDS))]
        if not is_diatonic or rng.random() < 0.15:
            degree = rng.choice([degree, rng.integers(12)])
            quality = rng.choice(list(QUALITIES), p=QUALITY_WEIGHTS / QUALITY_WEIGHTS.sum())
        root = (tonic + degree) % 12
        states.append(root * len(QUALITIES) + list(QUALITIES).index(quality))
        pitches = sample_voicing(rng, root, quality, register, is_open)
        for index, onset in enumerate(np.arange(start_beat, start_beat + duration, step_beats)):
            offset = onset + legato_ratio * min(step_beats, start_beat + duration - onset)
            note_rows += [
                (onset, offset, pitch) for pitch in (pitches[[index % len(pitches)]] if is_arpeggio else pitches)
            ]
        if has_bass:
            note_rows.append(
                (start_beat, start_beat + legato_ratio * duration, 36 + rng.choice([pitches[0], root]) % 12)
            )
        for onset in np.arange(start_beat, start_beat + duration, 0.5) if has_melody else ():
            passing_step = rng.choice([-2, -1, 1, 2]) * (onset % 1 > 0 and rng.random() < 0.6)
            note_rows.append((onset, onset + 0.5, 72 + rng.choice(pitches) % 12 + passing_step))
    beats = np.arange(start_beats[-1] + 1)
    notes = NoteArray.from_rows(np.c_[np.array(note_rows) * [beat_seconds, beat_seconds, 1], np.zeros(len(note_rows))])
    return Piece(
        notes, beat_seconds * beats, beats % beats_per_bar == 0, beat_seconds * start_beats[:-1], np.array(states)
    )


def perturb_song(rng, piece):
    """Randomly reduce `piece` to its melody or accompaniment, sustain its notes, and add transcription errors."""
    notes, selection_draw = piece.notes, rng.random()
    notes = (
        notes[notes.voice == 0] if selection_draw < 0.04 else notes[notes.voice > 0] if selection_draw < 0.3 else notes
    )
    if rng.random() < 0.4:
        chord_ends = np.r_[piece.chord_onsets, np.inf][np.searchsorted(piece.chord_onsets, notes.onset + 0.1)]
        notes = notes.replace(offset=np.maximum(notes.offset, np.minimum(chord_ends, notes.onset + 2)))
    if rng.random() < 0.6:
        false_notes = notes[rng.random(len(notes)) < rng.uniform(0, 0.15)]
        false_notes = false_notes.replace(
            pitch=false_notes.pitch + rng.choice([12, 19, -12, 1, -1, 2, -2], len(false_notes))
        )
        notes = NoteArray.concatenate(
            [notes[rng.random(len(notes)) > rng.uniform(0, 0.6)], false_notes.limit_durations(0.3)]
        )
    return piece._replace(notes=notes)


def perturb_beats(rng, piece):
    """Randomly add beat tracking errors to `piece`: a doubled or halved tempo, off-beats, and shifted downbeats."""
    step_beats = rng.choice([1, 1, 1, 1, 0.5, 2])
    positions = np.arange(np.argmax(piece.is_downbeat) % step_beats, len(piece.beat_times) - 1, step_beats)
    is_downbeat = np.isin(positions, np.flatnonzero(piece.is_downbeat))
    if step_beats != 1:
        is_downbeat = (np.arange(len(positions)) - is_downbeat.argmax()) % 4 == 0
    times = np.interp(positions + 0.5 * (rng.random() < 0.08), np.arange(len(piece.beat_times)), piece.beat_times)
    return piece._replace(beat_times=times, is_downbeat=np.roll(is_downbeat, rng.choice([0] * 7 + [1, 2, 2, 3])))


def build_examples(pieces):
    """Return the features, state and change flag of each beat of `pieces` that has a chord."""
    examples = []
    for piece in pieces:
        beat_edges = chords.compute_beat_edges(piece.notes, piece.beat_times)
        features, _ = chords.extract_beat_features(piece.notes, beat_edges, piece.beat_times[piece.is_downbeat])
        states = piece.states[
            (np.searchsorted(piece.chord_onsets, beat_edges[:-1] + 0.4 * np.diff(beat_edges)) - 1).clip(0)
        ]
        examples.append([column[states >= 0] for column in (features, states, np.diff(states, prepend=-1) != 0)])
    return [np.concatenate(columns) for columns in zip(*examples, strict=True)]


def fit_chords(guitar_pieces, songs):
    rng = np.random.default_rng(SEED)
    example_sets = [
        build_examples(perturb_beats(rng, piece) for piece in guitar_pieces * GUITAR_VARIANT_COUNT),
        build_examples(perturb_beats(rng, perturb_song(rng, song)) for song in songs),
        build_examples(sample_progression(rng) for _ in range(PROGRESSION_COUNT)),
    ]
    is_guitar = np.repeat([True, False, False], BATCH_SIZES)[:, None]
    is_same_state, has_same_triad = np.eye(12 * len(QUALITIES)), np.kron(np.eye(12), chords.HAS_SAME_TRIAD)

    def sample_batch():
        row_indices = [
            rng.integers(len(example_set[0]), size=size)
            for example_set, size in zip(example_sets, BATCH_SIZES, strict=True)
        ]
        features, states, is_change = (
            np.concatenate([column[indices] for column, indices in zip(columns, row_indices, strict=True)])
            for columns in zip(*example_sets, strict=True)
        )

        def compute_gradient(logits):
            log_probs, change_logits = chords.split_logits(logits)
            # The guitarists add sevenths to their lead sheets, so any quality with the labelled triad is correct.
            targets = np.exp(log_probs.clip(-60)) * np.where(is_guitar, has_same_triad[states], is_same_state[states])
            chord_gradient = np.exp(log_probs.clip(-30)) - targets / targets.sum(axis=1, keepdims=True)
            change_gradient = np.repeat(mlp.sigmoid(change_logits) - is_change, 12) / 12
            return np.c_[chord_gradient.reshape(len(logits), -1), change_gradient]

        return chords.rotate_to_roots(features), compute_gradient

    layer_sizes = example_sets[0][0].shape[1], *HIDDEN_SIZES, len(QUALITIES) + 1
    return fit_layers(rng, layer_sizes, STEP_COUNT, sample_batch, WEIGHT_DECAY)


if __name__ == "__main__":
    guitar_paths = sorted(Path(sys.argv[1]).glob("*_comp.flac"))
    song_directories = sorted(Path(sys.argv[2]).glob("[0-9][0-9][0-9]"))[:SONG_COUNT]
    guitar_pieces = [read_guitar(path, kn.transcribe(path).array) for path in guitar_paths]
    save_layers("chords", fit_chords(guitar_pieces, [read_song(directory) for directory in song_directories]))
