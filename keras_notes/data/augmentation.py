"""Data augmentation for the user's clips, which reduces overfitting to a few minutes of audio."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.random import Generator

from keras_notes.core.annotations import Clip
from keras_notes.core.constants import HOP, SAMPLE_RATE
from keras_notes.core.contour import FrameContour, count_frames
from keras_notes.core.note_array import NoteArray
from keras_notes.synthesis import effects
from keras_notes.synthesis.signals import compute_rms, db_to_amplitude, interpolate_cubic, mix_into, sample_gain

MAX_SHIFT_SEMITONES = 4
SHIFT_PROBABILITY = 0.7
REVERB_PROBABILITY = 0.5


def augment_clip(rng: Generator, clip: Clip, max_samples: int, pitches: Sequence[int]) -> Clip:
    """Randomly resample `clip`, keeping its notes within `pitches`, add gain and reverb, and crop to `max_samples`."""
    min_shift_semitones = -MAX_SHIFT_SEMITONES if clip.annotations.has_times else 0  # untimed clips can't be cropped
    shift_semitones = (
        int(rng.integers(min_shift_semitones, MAX_SHIFT_SEMITONES + 1)) if rng.random() < SHIFT_PROBABILITY else 0
    )
    if clip.annotations.notes and not np.isin(clip.annotations.notes.rounded_pitch + shift_semitones, pitches).all():
        shift_semitones = 0
    speed = 2 ** (shift_semitones / 12)
    excess_samples = len(clip.audio) - int(max_samples * speed)
    if excess_samples > 0:
        clip = clip.crop(int(rng.integers(excess_samples)) // HOP * HOP, len(clip.audio))
    length = min(max(int(len(clip.audio) / speed), 1), max_samples)
    audio = interpolate_cubic(np.pad(clip.audio, (0, 2)), np.arange(length) * speed)
    if rng.random() < REVERB_PROBABILITY:
        audio = effects.apply_reverb_and_eq(rng, audio, max_wet_db=-10)
    notes, contour = clip.annotations.notes, clip.annotations.contour
    if notes is not None:
        notes = notes.change_speed(shift_semitones).crop(0, length / SAMPLE_RATE)
    if contour is not None:
        frame_indices = np.round(np.arange(count_frames(length)) * speed).astype(int)
        frame_pitches = contour.to_frames(count_frames(len(clip.audio))).take(frame_indices, mode="clip")
        contour = FrameContour(np.where(frame_pitches > 0, frame_pitches + shift_semitones, 0))
    annotations = replace(clip.annotations.scale_rhythm_times(1 / speed), notes=notes, contour=contour)
    return Clip(audio * sample_gain(rng, -12, 6), annotations)


def mix_clips(rng: Generator, primary: Clip, other: Clip) -> Clip:
    """Mix `other` into `primary`, 0 to 9 dB quieter. The velocities of `other` are set to 0 (unknown)."""
    other = other.crop(0, len(primary.audio))
    rms_ratio = np.clip(compute_rms(primary.audio) / compute_rms(other.audio), 0.1, 10)  # either may be silent
    audio = primary.audio.copy()
    mix_into(audio, other.audio * float(rms_ratio * db_to_amplitude(rng.uniform(-9, 0))), 0)
    primary_notes, other_notes = (clip.annotations.notes or NoteArray.from_rows() for clip in (primary, other))
    notes = NoteArray.concatenate([primary_notes, other_notes.replace(velocity=0 * other_notes.velocity)])
    has_ends = primary.annotations.has_ends and other.annotations.has_ends
    return Clip(audio, replace(primary.annotations, notes=notes, has_ends=has_ends))
