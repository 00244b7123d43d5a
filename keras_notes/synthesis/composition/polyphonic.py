"""Random polyphonic note sequences."""

from collections.abc import Sequence

import numpy as np
from numpy.random import Generator

from keras_notes.core.note_array import NoteArray
from keras_notes.core.score import Score
from keras_notes.synthesis.composition import monophonic
from keras_notes.synthesis.composition.expression import limit_tempo, perform_score
from keras_notes.synthesis.composition.monophonic import LEAD_IN_SECONDS, compose_repeats, fit_to_clip
from keras_notes.synthesis.signals import sample_item, sample_log_uniform

MAX_NOTES = 190  # per "recitals" clip
DOUBLINGS = ((), (), (), (), (12,), (12,), (3,), (4,), (8,), (9,), (7, 12), (12, 24), (19,))


def compose_piano(rng: Generator, duration: float, note_sequences: Sequence[NoteArray] = ()) -> NoteArray:
    """Sample a passage from `note_sequences`, or compose up to four voices of single notes, doublings and chords."""
    if len(note_sequences) and rng.random() < 0.4:
        notes = monophonic.sample_passage(rng, sample_item(rng, note_sequences), duration)
    elif rng.random() < 0.11:
        notes = NoteArray.concatenate([compose_repeats(rng, duration) for _ in range(rng.choice([1, 1, 1, 2]))])
    else:
        beat_seconds = sample_log_uniform(rng, 0.085, 0.45) if rng.random() < 0.87 else sample_log_uniform(rng, 0.45, 2)
        beats, harmonies = compose_beats(rng, duration, beat_seconds)
        voice_count = rng.choice([1, 2, 3, 4], p=[0.15, 0.45, 0.3, 0.1])
        centre_pitches = rng.uniform(18, 110, voice_count)
        if voice_count > 1 and rng.random() >= 0.2:
            centre_pitches = np.linspace(42, 76, voice_count) + rng.normal(0, 7, voice_count)
        notes = NoteArray.concatenate(
            [compose_hand(rng, beats, harmonies, centre_pitch) for centre_pitch in centre_pitches]
        )
        notes = notes.replace(velocity=notes.velocity * rng.uniform(35, 100))
        notes = monophonic.apply_pedal(rng, notes) if rng.random() < 0.55 else notes
    notes = notes.replace(onset=notes.onset + rng.normal(0, rng.uniform(0, 0.012), len(notes)))
    return fit_to_clip(rng, notes, duration)


def compose_recital(
    rng: Generator, duration: float, note_sequences: Sequence[NoteArray], musical_scores: Sequence[Score]
) -> NoteArray:
    """Compose up to MAX_NOTES piano notes over `duration` seconds, from `musical_scores` or `compose_piano`."""
    if not len(musical_scores) or rng.random() < 0.45:
        return max((compose_piano(rng, duration, note_sequences) for _ in range(2)), key=len)[:MAX_NOTES]
    notes = max((_perform_passage(rng, sample_item(rng, musical_scores), duration) for _ in range(2)), key=len)
    for shift_semitones, split_pitch in ((-12, rng.uniform(42, 58)), (12, rng.uniform(62, 76))):
        if rng.random() < 0.2:
            doubled_notes = notes[(notes.pitch - split_pitch) * shift_semitones > 0]
            onset = doubled_notes.onset + rng.normal(0, 0.006, len(doubled_notes))
            velocity = doubled_notes.velocity * rng.lognormal(-0.05, 0.12, len(doubled_notes))
            notes = NoteArray.concatenate(
                [notes, NoteArray(onset, doubled_notes.offset, doubled_notes.pitch + shift_semitones, velocity)]
            )
    return fit_to_clip(rng, notes, duration)[:MAX_NOTES]


def _perform_passage(rng: Generator, score: Score, duration: float) -> NoteArray:
    start_index = int(rng.integers(len(score.notes)))
    notes = score.notes[start_index : start_index + 2 * MAX_NOTES]
    quarter_seconds = limit_tempo(rng, notes, sample_log_uniform(rng, 0.2, 0.9))
    notes = notes[notes.quarter < notes.quarter[0] + 1.3 * (LEAD_IN_SECONDS + duration) / quarter_seconds]
    bar_lines = score.structure.bars["quarter"]
    first_bar_index = max(np.searchsorted(bar_lines, notes.quarter[0]) - 1, 0)
    performance = perform_score(rng, notes, bar_lines[first_bar_index:][:24], quarter_seconds)
    return performance.shift_times(-LEAD_IN_SECONDS).replace(pitch=performance.pitch + round(rng.normal(0, 5)))


def compose_parts(rng: Generator, duration: float, pitch_ranges: Sequence[tuple[int, int]]) -> list[NoteArray]:
    """Compose one line for each of `pitch_ranges`, with common beats and harmonies."""
    if len(pitch_ranges) == 1 and rng.random() < 0.05:
        return [compose_repeats(rng, duration, pitch_ranges[0])]
    beats, harmonies = compose_beats(rng, duration, _sample_beat_seconds(rng))
    base_velocity = rng.uniform(50, 100)
    return [compose_part(rng, beats, harmonies, pitch_range, base_velocity) for pitch_range in pitch_ranges]


def compose_strumming(
    rng: Generator, duration: float, pitch_range: tuple[int, int], use_power_chords: bool = False
) -> NoteArray:
    """Compose `duration` seconds of simultaneous or strummed chords of up to six notes within `pitch_range`."""
    min_pitch, max_pitch = pitch_range
    beats, harmonies = compose_beats(rng, duration, 1.2 * _sample_beat_seconds(rng))
    strum_delay, articulation = rng.choice([0, 0.006, 0.025]) * rng.random(), min(rng.uniform(0.4, 1.5), 1)
    max_chord_size, base_velocity, note_rows = rng.integers(2, 7), rng.uniform(50, 100), []
    voice = _compose_voice(rng, beats, harmonies, min_pitch + 3 + rng.beta(1.2, 3) * (max_pitch - min_pitch) * 0.7)
    for onset, interval, bass_pitch, chord_mask in zip(*voice, strict=True):
        semitone_offsets = [
            0,
            *(
                semitone_offset
                for semitone_offset in range(3, 29)
                if chord_mask[(bass_pitch + semitone_offset) % 12] and rng.random() < 0.85
            ),
        ]
        semitone_offsets = ([0, 7, 12] if use_power_chords else semitone_offsets)[
            : max_chord_size - (rng.random() < 0.25)
        ]
        for strum_index, semitone_offset in enumerate(semitone_offsets[:: rng.choice([1, 1, -1])]):
            velocity = base_velocity * rng.lognormal(0, 0.12)
            note_rows.append(
                (
                    onset + strum_index * strum_delay,
                    onset + interval * articulation,
                    bass_pitch + semitone_offset,
                    velocity,
                )
            )
    return NoteArray.from_rows(note_rows).select_pitch_range(min_pitch, max_pitch)


def _sample_beat_seconds(rng: Generator) -> float:
    """Sample a beat duration in seconds. One in six is above 0.8 s, to produce long sustained notes."""
    return sample_log_uniform(rng, 0.13, 0.8) if rng.random() < 5 / 6 else sample_log_uniform(rng, 0.8, 3)


def compose_part(
    rng: Generator, beats: np.ndarray, harmonies: np.ndarray, pitch_range: tuple[int, int], base_velocity: float
) -> NoteArray:
    """Compose a monophonic line within the inclusive `pitch_range`. Repeated pitches are separated by a rest."""
    min_pitch, max_pitch = pitch_range
    centre_pitch = min_pitch + rng.beta(2, 2.5) * (max_pitch - min_pitch)
    onsets, intervals, pitches, _ = _compose_voice(rng, beats, harmonies, centre_pitch)
    onsets = onsets + rng.normal(0, rng.uniform(0, 0.02), len(onsets))
    is_staccato = rng.random(len(onsets)) < rng.choice([0.05, 0.3, 0.9])
    durations = intervals * np.where(is_staccato, rng.uniform(0.4, 0.9, len(onsets)), 1)
    durations = np.where(np.r_[pitches[1:] == pitches[:-1], False], np.minimum(durations, intervals - 0.05), durations)
    velocities = base_velocity * rng.lognormal(0, 0.12) * rng.lognormal(0, 0.08, len(onsets))
    line = NoteArray(onsets, onsets + np.maximum(durations, 0.06), pitches.astype(float), velocities)
    return line.select_pitch_range(min_pitch, max_pitch)


def compose_beats(rng: Generator, duration: float, beat_seconds: float) -> tuple[np.ndarray, np.ndarray]:
    """Return beat times about `beat_seconds` apart, and chord and scale pitch class masks of shape (beats, 2, 12)."""
    beat_count = int((LEAD_IN_SECONDS + duration) / beat_seconds) + 3
    intervals = beat_seconds * rng.lognormal(0, rng.uniform(0.02, 0.15), beat_count)
    beats = np.cumsum(intervals) - LEAD_IN_SECONDS - beat_seconds * rng.uniform(1, 2)
    scale = (np.array(monophonic.MAJOR_SCALE) + rng.integers(12)) % 12
    harmonies = np.zeros((beat_count, 2, 12), bool)
    harmonies[:, 1, scale] = True
    beats_per_chord = int(rng.integers(1, 9))
    for start_beat in range(0, beat_count, beats_per_chord):
        diatonic_chord = scale[(rng.integers(7) + np.array([0, 2, 4])) % 7]
        random_chord = (np.array(sample_item(rng, monophonic.CHORD_INTERVALS)) + rng.integers(12)) % 12
        harmonies[
            start_beat : start_beat + beats_per_chord, 0, diatonic_chord if rng.random() < 0.6 else random_chord
        ] = True
    return beats, harmonies


def _compose_voice(rng: Generator, beats: np.ndarray, harmonies: np.ndarray, centre: float) -> tuple[np.ndarray, ...]:
    """Return the onsets, inter-onset intervals, pitches and chord masks of a random walk around the pitch `centre`."""
    beat_stride = rng.choice([1, 1, 1, 2, 2, 3, 4])
    has_onset = ((np.arange(len(beats)) + rng.choice([0, 0, 0, 1])) % beat_stride == 0) & (rng.random(len(beats)) < 0.9)
    has_onset[0] = True
    onsets, harmonies = beats[has_onset], harmonies[has_onset]
    step_std, passing_probability = rng.choice([0.5, 2, 2, 4, 7]), rng.choice([0, 0.3, 0.8])
    pitch, pitches = centre, []
    for chord_mask, scale_mask in harmonies:
        pitch += 0.2 * (centre - pitch) + rng.normal(0, step_std)
        candidate_pitches = np.arange(int(pitch) - 6, int(pitch) + 7)
        if rng.random() < 0.93:
            candidate_pitches = candidate_pitches[
                (scale_mask if rng.random() < passing_probability else chord_mask)[candidate_pitches % 12]
            ]
        pitches.append(candidate_pitches[abs(candidate_pitches - pitch).argmin()])
    return onsets, np.diff(onsets, append=onsets[-1] + 0.5), np.array(pitches), harmonies[:, 0]


def compose_hand(
    rng: Generator, beats: np.ndarray, harmonies: np.ndarray, centre: float, chord_probability: float = 0.3
) -> NoteArray:
    """Compose one voice on `beats` around the pitch `centre`, with doublings or chords. Velocities average about 1."""
    doubling = sample_item(rng, DOUBLINGS)
    chord_size = rng.integers(1, 4) if centre > 42 and rng.random() < chord_probability else 0
    articulation, base_velocity, velocity_std = rng.uniform(0.25, 1.2), rng.lognormal(0, 0.17), rng.uniform(0.04, 0.18)
    note_rows = []
    for onset, interval, pitch, chord_mask in zip(*_compose_voice(rng, beats, harmonies, centre), strict=True):
        upper_steps = [i for i in range(2, 17) if chord_mask[(pitch + i) % 12]][:chord_size] if chord_size else doubling
        offset = onset + max(interval * articulation * rng.lognormal(0, 0.2), 0.05)
        steps = (0, *upper_steps) if rng.random() < 0.85 else (0,)
        note_rows += [(onset, offset, pitch + step, base_velocity * rng.lognormal(0, velocity_std)) for step in steps]
    return NoteArray.from_rows(note_rows)
