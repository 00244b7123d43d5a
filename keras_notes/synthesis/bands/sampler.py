"""A fast sample player, for clips with hundreds of notes."""

import re

import numpy as np
from numpy.random import Generator

from keras_notes.core.constants import SAMPLE_RATE
from keras_notes.core.contour import midi_to_hz
from keras_notes.core.note_array import NoteArray
from keras_notes.synthesis.bands.mixing import apply_overdrive
from keras_notes.synthesis.bands.vocals import render_vocals
from keras_notes.synthesis.instruments.line_instrument import loop_positions
from keras_notes.synthesis.pack import NOTE_SAMPLES, NoteBank
from keras_notes.synthesis.signals import compute_rms, mix_into, sample_item, sample_log_uniform, sum_damped_sinusoids

# A regular expression for the names of the banks in each group.
INSTRUMENT_GROUPS = {
    "bass": r"(?<!contra)bass\b|bass-",
    "guitar": r"^(?!.*(overdriven|distortion)).*(guitar|banjo)",
    "distorted": r"electric.guitar|guitar-electric|overdriven|distortion",
    "keys": r"piano|cp80|pianet|wurlitzer|clavinet|vibraphone|marimba|harp",
    "organ": r"organ|accordion|harmonium",
    "strings": r"violin|viola|cello|contrabass|string",
    "wind": r"sax|trumpet|trombone|horn|brass|clarinet|flute|oboe|bassoon|harmonica|tuba",
    "synth": r"lead|synth brass|polysynth",
    "pad": r"pad|ensemble|synth strings|choir|oohs",
    "timpani": r"timpani|pizzicato|plucked",
}
SUSTAINED_GROUPS = ("organ", "strings", "wind", "synth", "pad")
MAX_NOTE_SECONDS = 6
MAX_DECAY_SECONDS = 2.6  # of a note that isn't looped


class Sampler:
    """Renders parts of `sample_count` samples. A group without a bank uses the pianos, or else a synthetic tone."""

    def __init__(self, pianos: dict[str, NoteBank], instruments: dict[str, NoteBank], sample_count: int) -> None:
        self._sample_count = sample_count
        self._groups = {"piano": list(pianos.values()) or [_build_synthetic_bank()]}
        for group, pattern in INSTRUMENT_GROUPS.items():
            banks = [bank for name, bank in instruments.items() if re.search(pattern, name.lower())]
            self._groups[group] = banks or self._groups["piano"]

    def render_part(self, rng: Generator, group: str, notes: NoteArray) -> np.ndarray:
        """Render `notes`, in seconds. `group` is "voice", "rap", "piano" or a key of `INSTRUMENT_GROUPS`."""
        if group in ("voice", "rap") and notes:
            notes = notes.replace(pitch=notes.pitch.clip(40, 84)).sort_by_onset()
            return render_vocals(rng, notes, self._sample_count, is_spoken=group == "rap")
        audio = self._render_notes(rng, group, notes)
        return apply_overdrive(rng, audio) if group == "distorted" and audio.any() else audio

    def _render_notes(self, rng: Generator, group: str, notes: NoteArray) -> np.ndarray:
        """Render `notes` on the one of four random velocity layers of `group` that best covers their pitch range."""
        audio = np.zeros(self._sample_count, np.float32)
        is_sustained = group in SUSTAINED_GROUPS
        notes = notes[(notes.offset > 0) & (notes.onset < self._sample_count / SAMPLE_RATE)]
        notes = notes.limit_durations(MAX_NOTE_SECONDS if is_sustained else MAX_DECAY_SECONDS)
        if not notes:
            return audio
        velocity_layers = [sample_item(rng, list(sample_item(rng, self._groups[group]).values())) for _ in range(4)]
        low_pitch, high_pitch = np.quantile(notes.pitch, [0.1, 0.9])
        velocity_layer = min(
            velocity_layers, key=lambda samples: max(min(samples) - low_pitch, high_pitch - max(samples), 3)
        )
        has_slow_attack = group in ("strings", "pad", "wind") and rng.random() < 0.6
        attack_samples = int(SAMPLE_RATE * sample_log_uniform(rng, 0.015, 0.15)) if has_slow_attack else 1
        skipped_samples = int(rng.integers(3000)) if has_slow_attack else 0
        release_samples = int(SAMPLE_RATE * sample_log_uniform(rng, 0.03, 0.35 if is_sustained else 0.2))
        attack_ramp = np.linspace(1 / attack_samples, 1, attack_samples, dtype=np.float32)
        release_ramp = np.linspace(1, 0, release_samples, dtype=np.float32) ** 2
        start_samples = (notes.onset * SAMPLE_RATE).astype(int) - attack_samples // 3
        lengths = ((notes.offset - notes.onset).clip(0.03) * SAMPLE_RATE).astype(int) + attack_samples // 3
        gains = (notes.velocity.clip(10) / 80) ** rng.uniform(1, 2)

        sample_positions = np.arange(lengths.max() + release_samples + attack_samples, dtype=np.float32)
        envelope = np.exp(
            sample_positions * float(-sample_log_uniform(rng, 0.02, 0.5 if is_sustained else 4) / SAMPLE_RATE)
        )
        envelope[:attack_samples] *= attack_ramp
        transient = (
            _sample_transient(rng) if group in ("bass", "guitar") and rng.random() < 0.45 else np.zeros(0, np.float32)
        )
        if len(transient):
            envelope *= 1 + float(rng.uniform(0, 3)) * np.exp(sample_positions * float(-1 / rng.uniform(300, 2000)))
        if group in ("strings", "wind") and rng.random() < 0.6:  # a vibrato of up to a quarter tone
            vibrato_rate = 2 * np.pi * float(rng.uniform(4.5, 6.5)) / SAMPLE_RATE
            sample_positions += float(rng.uniform(0, 0.02) / vibrato_rate) * (
                1 - np.cos(vibrato_rate * sample_positions)
            )
        tuning_semitones = rng.normal(0, 0.12)
        for pitch in np.unique(notes.pitch):
            has_pitch = notes.pitch == pitch
            source_pitch = min(velocity_layer, key=lambda bank_pitch: abs(bank_pitch - pitch))
            tone_length = lengths[has_pitch].max() + release_samples
            positions = skipped_samples + sample_positions[:tone_length] * float(
                2 ** ((pitch + tuning_semitones - source_pitch) / 12)
            )
            positions = loop_positions(positions) if is_sustained else positions
            tone = resample_linear(velocity_layer[source_pitch], positions) * envelope[:tone_length]
            tone /= compute_rms(velocity_layer[source_pitch][:8000])
            mix_into(tone, transient, 0)
            for start_sample, length, note_gain in zip(
                start_samples[has_pitch], lengths[has_pitch], gains[has_pitch].tolist(), strict=True
            ):
                note_audio = tone[: length + release_samples] * note_gain
                note_audio[length:] *= release_ramp
                mix_into(audio, note_audio, start_sample)
        return audio


def _build_synthetic_bank() -> NoteBank:
    """Build a bank of plucked tones with decaying harmonics, for rehearsal during fine-tuning, which has no pack."""
    orders = np.arange(1, 25)
    frequencies = {pitch: midi_to_hz(pitch) * orders for pitch in range(28, 100, 6)}
    return {80: {p: sum_damped_sinusoids(hz, 1 + hz / 500, 1 / orders, NOTE_SAMPLES) for p, hz in frequencies.items()}}


def _sample_transient(rng: Generator) -> np.ndarray:
    """Sample the unpitched attack of a pluck: the resonances of a body, and the click of a finger or a pick."""
    frequencies_hz = np.r_[sample_log_uniform(rng, 55, 250, 4), sample_log_uniform(rng, 500, 7000, 20)]
    decay_rates = np.r_[sample_log_uniform(rng, 20, 70, 4), sample_log_uniform(rng, 80, 500, 20)]
    amplitudes = np.r_[np.full(4, sample_log_uniform(rng, 0.2, 1.5)), np.full(20, sample_log_uniform(rng, 0.02, 0.4))]
    return sum_damped_sinusoids(frequencies_hz, decay_rates, amplitudes * rng.normal(0, 1, 24) + 0j, 3000)


def resample_linear(audio: np.ndarray, positions: np.ndarray) -> np.ndarray:
    floored_positions = np.floor(positions)
    indices = floored_positions.astype(np.intp)
    left_samples = audio.take(indices, mode="clip")
    return left_samples + (audio[1:].take(indices, mode="clip") - left_samples) * (positions - floored_positions)
