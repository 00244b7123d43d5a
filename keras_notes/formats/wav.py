"""WAV writer: simple additive synthesis of notes, for checking a transcription by listening."""

import math
import wave
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from keras_notes.audio.samples import BLOCK_SAMPLES, check_sample_rate
from keras_notes.core.contour import midi_to_hz
from keras_notes.core.errors import LabelError
from keras_notes.core.note_array import DEFAULT_VELOCITY
from keras_notes.core.notes import Note, Notes
from keras_notes.core.options import WriteOptions

SAMPLE_RATE = 22050
MAX_SAMPLE_COUNT = 2**31 - 64  # the WAV header stores the byte count in 32 bits
ATTACK_SECONDS, RELEASE_SECONDS = 0.004, 0.04
PARTIAL_AMPLITUDES = (1, 0.5, 0.3, 0.15, 0.08)


def write_notes(notes: Notes, path: Path, options: WriteOptions) -> None:
    """Synthesise `notes` to `path` as 16-bit mono audio at `SAMPLE_RATE`, in blocks of `BLOCK_SAMPLES`."""
    notes = notes.unfold()
    sample_count = _count_samples(notes, SAMPLE_RATE)
    with wave.open(str(path), "wb") as file:
        file.setparams((1, 2, SAMPLE_RATE, sample_count, "NONE", ""))
        for block in _render_blocks(notes, SAMPLE_RATE, sample_count):
            file.writeframesraw((block * 32767).astype(np.int16).tobytes())


def render_audio(notes: Notes, sample_rate: int) -> np.ndarray:
    check_sample_rate(sample_rate)
    notes = notes.unfold()
    return np.concatenate(list(_render_blocks(notes, sample_rate, _count_samples(notes, sample_rate))))


def _count_samples(notes: Notes, sample_rate: int) -> int:
    seconds = notes.array.offset.max(initial=0) + RELEASE_SECONDS
    if seconds * sample_rate > MAX_SAMPLE_COUNT:
        raise LabelError(f"the notes last {seconds:g} s; the WAV limit is {MAX_SAMPLE_COUNT // sample_rate} s")
    return math.ceil(seconds * sample_rate)


def _render_blocks(notes: Notes, sample_rate: int, sample_count: int) -> Iterator[np.ndarray]:
    active_notes: list[Note] = []
    next_index = 0
    for block_start in range(0, sample_count, BLOCK_SAMPLES):
        block = np.zeros(min(BLOCK_SAMPLES, sample_count - block_start), np.float32)
        while next_index < len(notes) and notes[next_index].onset * sample_rate < block_start + len(block):
            active_notes.append(notes[next_index])
            next_index += 1
        active_notes = [note for note in active_notes if (note.offset + RELEASE_SECONDS) * sample_rate > block_start]
        for note in active_notes:
            note_start = max(math.ceil(note.onset * sample_rate), block_start)
            note_end = min(math.ceil((note.offset + RELEASE_SECONDS) * sample_rate), block_start + len(block))
            note_seconds = np.arange(note_start, note_end) / sample_rate - note.onset
            block[note_start - block_start : note_end - block_start] += _synthesise_tone(
                note, note_seconds, sample_rate
            )
        yield np.tanh(block)  # soft limiting, so that chords do not clip


def _synthesise_tone(note: Note, time: np.ndarray, sample_rate: int) -> np.ndarray:
    f0_hz = midi_to_hz(note.pitch)
    phase = (2 * np.pi * (f0_hz * time % 1)).astype(np.float32)
    tone = sum(gain * np.sin(n * phase) for n, gain in enumerate(PARTIAL_AMPLITUDES, 1) if n * f0_hz < sample_rate / 2)
    duration = note.offset - note.onset + RELEASE_SECONDS
    envelope = np.minimum(time / ATTACK_SECONDS, (duration - time) / RELEASE_SECONDS).clip(0, 1)
    return 0.2 * (note.velocity or DEFAULT_VELOCITY) / 127 * envelope * (0.25 + 0.75 * np.exp(-3 * time)) * tone
