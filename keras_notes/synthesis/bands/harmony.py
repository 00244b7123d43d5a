"""Samples a band clip's chord progression, and the song excerpt that is used as the clip's melody."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from keras_notes.core.note_array import NoteArray
from keras_notes.synthesis.bands.material import Song
from keras_notes.synthesis.bands.timeline import Timeline
from keras_notes.synthesis.signals import sample_item

MAX_ATTEMPTS = 50
DIATONIC_CHORDS = np.array([(0, 4), (5, 4), (7, 4), (9, 3), (2, 3), (4, 3), (10, 4)])  # roots and thirds
DIATONIC_PROBABILITIES = (0.24, 0.2, 0.2, 0.16, 0.08, 0.06, 0.06)
BLUES_ROOTS = (0, 0, 0, 0, 5, 5, 0, 0, 7, 5, 0, 0)


class SongExcerpt(NamedTuple):
    notes: NoteArray  # in beats of the timeline; `part` 0 is the melody
    chords: np.ndarray  # for each beat, a root's pitch class and the third in semitones


def sample_song_excerpt(rng: Generator, songs: Sequence[Song], timeline: Timeline) -> SongExcerpt:
    """Fit regular bars from one of `songs` to `timeline`.

    Note values are doubled above 1.45 times the song's tempo. In 3/4, one beat per bar is dropped.
    """
    if not songs:
        notes = NoteArray.from_rows()
        return SongExcerpt(notes.replace(part=notes.pitch), sample_harmony(rng, "loop", timeline))
    kept_beat_indices = np.arange(2 * timeline.beat_count)
    if timeline.beats_per_bar == 3:
        kept_beat_indices = kept_beat_indices[kept_beat_indices % 4 != rng.integers(1, 3)]
    kept_beat_indices = kept_beat_indices[: timeline.beat_count]
    for _ in range(MAX_ATTEMPTS):
        song = sample_item(rng, songs)
        time_scale = 2 if timeline.tempo > 1.45 * song.tempo else 1
        start_beat = int(rng.choice(np.flatnonzero(song.beats[:, 0])))
        beat_rows = song.beats[start_beat : start_beat + kept_beat_indices[-1] // time_scale + 1]
        is_regular = np.array_equal(beat_rows[:, 0], np.arange(kept_beat_indices[-1] // time_scale + 1) % 4 == 0)
        if is_regular and 0.7 < timeline.tempo / song.tempo < 2.9 and (beat_rows[:, 1] >= 0).mean() > 0.9:
            break
    onsets, offsets = time_scale * (song.notes[:, :2].T.astype(float) - start_beat)
    source_beats = np.floor(onsets + 0.1)
    shift_beats = np.searchsorted(kept_beat_indices, source_beats) - source_beats
    pitches, velocities, track_indices = song.notes[:, 2:].T.astype(float)
    shift_semitones = int(rng.integers(-5, 7))
    notes = NoteArray(
        onsets + shift_beats, offsets + shift_beats, pitches + shift_semitones, velocities, part=track_indices
    )
    chords = beat_rows[:, 1:].take(kept_beat_indices // time_scale, axis=0, mode="wrap")
    return SongExcerpt(notes[np.isin(source_beats, kept_beat_indices)], (chords + np.array([shift_semitones, 0])) % 12)


def sample_harmony(rng: Generator, kind: str, timeline: Timeline) -> np.ndarray:
    """Return a root and a third per beat of `timeline`. `kind` is "loop", "slow", "vamp", "blues" or "jazz"."""
    beats_per_bar = timeline.beats_per_bar
    half_bar_beats = 2 if beats_per_bar == 4 else beats_per_bar
    if kind == "blues":
        chords = np.c_[np.roll(BLUES_ROOTS, 4 * rng.integers(3)), np.full(12, rng.choice([3, 4, 4]))]
        durations = np.full(12, beats_per_bar)
    elif kind == "jazz":
        chords = np.c_[np.cumsum(rng.choice([5, 5, 5, 5, 11, 2, 9, 6], 32)), rng.choice([3, 4], 32)]
        is_split = rng.random(16) < rng.uniform(0, 0.7) * (90 / timeline.tempo)
        durations = np.where(is_split[:, None], [half_bar_beats] * 2, [beats_per_bar, 0]).ravel()
        durations[::2] += beats_per_bar * (~is_split & (rng.random(16) < 0.2))
    else:
        chord_count = {"loop": 4, "slow": 8, "vamp": int(rng.integers(1, 3))}[kind]
        chords = DIATONIC_CHORDS[rng.choice(len(DIATONIC_CHORDS), chord_count, p=DIATONIC_PROBABILITIES)]
        duration_choices = [beats_per_bar, beats_per_bar, half_bar_beats if timeline.tempo < 115 else 2 * beats_per_bar]
        durations = np.full(chord_count, rng.choice(duration_choices))
        if kind == "slow":
            durations = beats_per_bar * rng.choice([1, 1, 2, 2, 4], chord_count)
        elif kind == "loop" and rng.random() < 0.3:
            durations = np.array([beats_per_bar, half_bar_beats, half_bar_beats, 2 * beats_per_bar])
            durations = np.roll(durations, rng.choice([0, 1, 3]))
    beat_chords = np.repeat(chords, durations, axis=0).take(np.arange(timeline.beat_count), axis=0, mode="wrap")
    return (beat_chords + np.array([rng.integers(12), 0])) % 12
