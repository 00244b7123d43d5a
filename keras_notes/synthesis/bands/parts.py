"""The notes of a band's pitched parts. Their onsets and offsets are in beats, before any swing."""

from dataclasses import dataclass

import numpy as np
from numpy.random import Generator

from keras_notes.core.note_array import NoteArray
from keras_notes.synthesis.bands.harmony import SongExcerpt
from keras_notes.synthesis.bands.styles import PartPattern
from keras_notes.synthesis.bands.timeline import SLOTS_PER_BEAT, Timeline, sample_pattern
from keras_notes.synthesis.signals import sample_item, sample_log_uniform

RIFF_INTERVALS = (0, 0, 0, 0, 3, 5, 7, 7, 10, 12, -2, -5)
BOOGIE_INTERVALS = np.array([0, 4, 7, 9, 10, 9, 7, 4])
SOLO_PATTERNS = ("7070", "8080 8070", "6363", "7565", "5040 4050", "6560")
RAP_PATTERNS = ("8787", "8585", "7676 8563")


@dataclass(frozen=True)
class Arrangement:
    """The timeline and harmony that all parts of a clip share."""

    timeline: Timeline
    chords: np.ndarray  # for each beat, a root's pitch class and the third in semitones
    song: SongExcerpt
    kick_positions: np.ndarray
    anticipated_beats: np.ndarray  # the beats whose onsets are advanced by an eighth note

    def compose_bass(self, rng: Generator, pattern: PartPattern) -> NoteArray:
        """Compose a bass line. `pattern.voicing` is "root", "fifth", "octave", "walk", "boogie" or "riff"."""
        positions = self._sample_positions(rng, pattern.onsets)
        roots, thirds = self.chords[positions.astype(int)].T
        lowest_pitch = int(rng.integers(27, 36))
        pitches = lowest_pitch + (roots - lowest_pitch) % 12
        if pattern.voicing == "fifth":
            pitches += rng.choice([-5, 7]) * (positions % self.timeline.beats_per_bar >= 2)
        elif pattern.voicing == "octave":
            pitches += 12 * (positions % 1 >= 0.5)
        elif pattern.voicing == "walk":
            is_root = np.isin(positions, self._find_chord_changes()) & (rng.random(len(positions)) < 0.8)
            pitches += np.where(is_root, 0, rng.choice([-1, 0, 2, 3, 4, 5, 7, 7, 9, 10, 12], len(positions)))
        elif pattern.voicing == "boogie":
            intervals = BOOGIE_INTERVALS[positions.astype(int) % rng.choice([4, 8])]
            pitches += np.where(intervals == 4, thirds, intervals)
        elif pattern.voicing == "riff":
            pitches += self._sample_riff_intervals(rng, positions)
        return self._build_notes(rng, positions, pitches[:, None], pattern.legato)

    def compose_chords(self, rng: Generator, pattern: PartPattern) -> NoteArray:
        """Compose chords. `pattern.voicing` is "block", "strum", "arpeggio", "power", "boogie", "riff" or "song"."""
        if pattern.voicing == "song":
            return self.song.notes[self.song.notes.part > 0]
        positions = self._sample_positions(rng, pattern.onsets)
        roots, thirds = self.chords[positions.astype(int)].T[:, :, None]
        if pattern.voicing in ("power", "boogie", "riff"):
            lowest_pitch = int(rng.integers(42, 60) if pattern.voicing == "riff" else rng.integers(36, 44))
            pitches = lowest_pitch + (roots - lowest_pitch) % 12
            if pattern.voicing == "boogie":
                pitches = np.c_[pitches, pitches + 7 + 2 * (positions[:, None] // 1 % 2)]
            elif pattern.voicing == "riff" or rng.random() < 0.6:
                pitches = pitches + self._sample_riff_intervals(rng, positions)[:, None]
            pitches = pitches + np.array([0, 7]) if pattern.voicing == "power" else pitches
            return self._build_notes(rng, positions, pitches, pattern.legato)
        lowest_pitch = int(rng.integers(46, 64))
        chord_tones = roots + np.c_[0 * thirds, thirds, 0 * thirds + 7, 0 * thirds + rng.choice([0, 0, 2, 10])]
        pitches = np.sort(lowest_pitch + (chord_tones - lowest_pitch) % 12 + np.array([0, 0, 0, 12]), axis=1)
        if pattern.voicing != "block" or rng.random() < 0.4:
            pitches = np.c_[lowest_pitch - 12 + (roots - lowest_pitch) % 12, pitches]
        if pattern.voicing == "arpeggio":
            arpeggio_order = np.r_[0, rng.integers(1, 5, 15)][: rng.choice([2, 4]) * SLOTS_PER_BEAT]
            arpeggio_order = (
                arpeggio_order[: SLOTS_PER_BEAT * self.timeline.beats_per_bar]
                if len(arpeggio_order) > 8
                else arpeggio_order
            )
            column_indices = arpeggio_order.take(
                (positions % self.timeline.beats_per_bar * SLOTS_PER_BEAT).astype(int), mode="wrap"
            )
            legato = pattern.legato[0], 3 * pattern.legato[1]
            return self._build_notes(rng, positions, np.take_along_axis(pitches, column_indices[:, None], 1), legato)
        spread_beats = rng.uniform(0.004, 0.02) * (pattern.voicing == "strum")
        return self._build_notes(rng, positions, pitches, pattern.legato, spread_beats)

    def compose_lead(self, rng: Generator, kind: str, center_pitch: float) -> NoteArray:
        """Compose the top part. `kind` is "melody" for the song's melody, or "solo" or "rap" for an improvised line."""
        melody = self.song.notes[self.song.notes.part == 0]
        if kind == "melody":
            octave_shift = round((center_pitch - np.median(melody.pitch)) / 12) if len(melody) else 0
            return melody.replace(pitch=melody.pitch + 12 * octave_shift)
        pattern = sample_item(rng, RAP_PATTERNS if kind == "rap" else SOLO_PATTERNS)
        if self.timeline.tempo > 135 or (self.timeline.swing_ratio > 0.55 and self.timeline.swing_beats == 1):
            pattern = sample_item(rng, ("7070", "8080 8070", "5040 4050")) if rng.random() < 0.8 else pattern
        positions, _ = sample_pattern(rng, pattern, self.timeline, 1)
        phrase_beats = rng.choice([4, 8, 8, 7, 11])
        positions = positions[(positions + rng.uniform(-1, 2)) % phrase_beats < rng.uniform(0.65, 1) * phrase_beats]
        step_semitones = rng.normal(0, 1.2 if kind == "rap" else 2.8, len(positions))
        pitches = (
            center_pitch
            + abs(np.cumsum(step_semitones) % (12 if kind == "rap" else 36) - (6 if kind == "rap" else 18))
            - 6
        )
        notes = self._build_notes(rng, positions, pitches.round()[:, None], (0.6, 1.1))
        return notes.limit_durations(0.45 if kind == "rap" else 2)

    def _find_chord_changes(self) -> np.ndarray:
        is_change = np.r_[True, np.diff(self.chords, axis=0).any(axis=1)]
        return np.flatnonzero(is_change | (np.arange(len(is_change)) % (2 * self.timeline.beats_per_bar) == 0))

    def _sample_positions(self, rng: Generator, pattern: str) -> np.ndarray:
        if pattern == "changes" or (pattern == "kick" and not len(self.kick_positions)):
            return self._find_chord_changes().astype(float)
        if pattern == "kick":
            return self.kick_positions
        return sample_pattern(rng, pattern, self.timeline, sample_log_uniform(rng, 0.03, 0.8))[0]

    def _sample_riff_intervals(self, rng: Generator, positions: np.ndarray) -> np.ndarray:
        slot_count = SLOTS_PER_BEAT * self.timeline.beats_per_bar * rng.choice([1, 2])
        intervals = np.repeat(rng.choice(RIFF_INTERVALS, slot_count), rng.choice([1, 2, 2, 4]))[:slot_count]
        intervals[: rng.choice([0, 1, 1, 4, 8])] = 0
        return intervals[(positions * SLOTS_PER_BEAT).astype(int) % slot_count]

    def _build_notes(
        self,
        rng: Generator,
        positions: np.ndarray,
        pitches: np.ndarray,
        legato: tuple[float, float],
        spread_beats: float = 0,
    ) -> NoteArray:
        """Build notes from one row of `pitches` per position. The notes of a row start `spread_beats` apart."""
        is_anticipated = np.isin(positions, self.anticipated_beats)
        is_kept = is_anticipated | ~np.isin(np.ceil(positions), positions[is_anticipated]) | (positions % 1 < 0.5)
        onsets, pitches = (positions - 0.5 * is_anticipated)[is_kept], pitches[is_kept]
        interval_beats = np.diff(onsets, append=self.timeline.beat_count)
        interval_beats = np.minimum(interval_beats, 1) if legato[1] <= 0.5 else interval_beats
        duration_beats = interval_beats * rng.uniform(*legato) * rng.lognormal(0, 0.08, len(onsets))
        velocity_accents = np.resize(rng.normal(0, rng.uniform(0, 12), 8), 16)[
            (onsets * SLOTS_PER_BEAT).astype(int) % 16
        ]
        velocities = (
            80
            + velocity_accents
            + rng.uniform(-3, 14) * (onsets % 1 == 0)
            + rng.normal(0, rng.uniform(1, 9), len(interval_beats))
        )
        strum_ranks = np.arange(pitches.shape[1]) - 0.6 * (pitches.shape[1] - 1)
        # Off the beat, a strum goes upwards.
        delay_beats = spread_beats * strum_ranks * np.where(onsets % 1, -1, 1)[:, None]
        columns = np.broadcast_arrays(
            onsets[:, None] + delay_beats, (onsets + duration_beats)[:, None], pitches, velocities[:, None]
        )
        return NoteArray.from_rows(np.stack(columns, axis=-1))
