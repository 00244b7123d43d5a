"""Bowed, wind, plucked and vocal instruments: a recorded or modelled tone with pitch and amplitude modulation."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.random import Generator

from keras_notes.core.constants import FRAME_RATE, SAMPLE_RATE
from keras_notes.core.contour import midi_to_hz
from keras_notes.core.note_array import NoteArray
from keras_notes.synthesis import signals
from keras_notes.synthesis.noise import generate_consonant
from keras_notes.synthesis.pack import NOTE_SAMPLES, NoteBank
from keras_notes.synthesis.signals import compute_rms, db_to_amplitude, interpolate_linear, sample_log_uniform

CONTROL_HOP = 80  # samples between the points of a pitch or amplitude envelope
VOICE_RANGES = ((38, 62), (43, 69), (52, 76), (57, 84))
PLAIN_RANGES = ((19, 42), (21, 52), (45, 85), (72, 104), (86, 110))
MAX_ADVANCE_SECONDS = 0.06  # by which a note's audio may precede its labelled onset
MAX_BRIDGED_SECONDS = 0.1  # the contour of a non-vocal instrument stays voiced across shorter rests
MIN_BENT_SECONDS = 0.4
ORGAN_RANGES = ((29, 72), (36, 84), (48, 96))
ORGAN_HARMONICS = (1, 2, 3, 4, 5, 6, 8)
MAX_DECAY_SECONDS = 2.4  # leaves time for the release within a recorded note
LOOP_START, LOOP_END = 12000, NOTE_SAMPLES - 4000
VOWEL_COUNT = 3  # tone variants per pitch of a modelled voice


class LineInstrument:
    """An instrument whose timbre is determined by `seed` and `source`.

    `source` is a note bank or a model name: "voice", "hum", "wind", "organ", "plain" (whistle, synthesiser) or "sine".
    """

    def __init__(self, seed: tuple[int, ...], source: NoteBank | str) -> None:
        rng = np.random.default_rng(seed)
        self._seed = seed
        self._samples = {} if isinstance(source, str) else list(source.values())[rng.integers(len(source))]
        self.is_voice = source in ("voice", "hum")
        min_pitch = int(rng.integers(21, 72))
        if self._samples:
            self.pitch_range = min(self._samples) - 2, max(self._samples) + 2
        elif self.is_voice:
            self.pitch_range = signals.sample_item(rng, VOICE_RANGES)
        elif source in ("plain", "sine"):
            self.pitch_range = signals.sample_item(rng, PLAIN_RANGES)
        elif source == "organ":
            self.pitch_range = signals.sample_item(rng, ORGAN_RANGES)
        else:
            self.pitch_range = min_pitch, min_pitch + 36
        self._spectrum_db = rng.normal(0, rng.uniform(2, 8), 12)  # body resonance of a model, per half octave
        self._slope, self._even_gain_db = rng.uniform(0.6, 2.2), min(rng.uniform(-30, 40), 0)
        if source == "plain":
            self._spectrum_db, self._slope = 0 * self._spectrum_db, sample_log_uniform(rng, 0.8, 12)
        self._cutoff_hz = sample_log_uniform(rng, 200, 800) if source == "hum" else np.inf
        self._fixed_gains = None
        if source == "organ":
            self._fixed_gains = np.full(60, rng.choice([0, 0.03]))
            self._fixed_gains[np.array(ORGAN_HARMONICS) - 1] = np.r_[1, rng.random(6) * np.linspace(1.1, 0.4, 6)] ** 1.5
        elif source == "sine":
            self._fixed_gains = np.r_[1, np.zeros(59)]
        steady_probability = 0.6 if source == "plain" else 0.25
        self._is_steady = self._fixed_gains is not None or (not self._samples and rng.random() < steady_probability)
        decay_ratios = [compute_rms(note[36000:44000]) / compute_rms(note[:8000]) for note in self._samples.values()]
        self.has_decay = bool(decay_ratios) and bool(np.median(decay_ratios) < 0.3)  # plucked or struck
        self.max_duration = MAX_DECAY_SECONDS if self.has_decay else math.inf
        self._tones: dict[tuple[int, int], np.ndarray] = {}

    def detune_notes(self, rng: Generator, notes: NoteArray) -> NoteArray:
        """Add random intonation errors to the pitches of `notes` if the instrument is a voice."""
        if not self.is_voice:
            return notes
        deviations = rng.normal(rng.uniform(-0.2, 0.2), rng.uniform(0.03, 0.25), len(notes))
        return notes.replace(pitch=notes.pitch + np.copysign(np.clip(abs(deviations), 0.01, 0.48), deviations))

    def render(
        self,
        rng: Generator,
        notes: NoteArray,
        start_time: float,
        length: int,
        bend_depth: float | None = None,  # scales the pitch modulation; about 1 for singing
        contour: np.ndarray | None = None,
        string_bend_probability: float = 0,  # for each note that is longer than MIN_BENT_SECONDS
    ) -> np.ndarray:
        """Render `length` samples of `notes` from `start_time`, and write each frame's pitch into `contour`."""
        audio = np.zeros(length, np.float32)
        if bend_depth is None:
            bend_depth = rng.uniform(0.2, 1.3) if self.is_voice else float(rng.choice([0, 0.1, 0.25, 0.4]))
            bend_depth *= self._fixed_gains is None and not (self.has_decay and rng.random() < 0.6)
        ornaments = _Ornaments.sample(rng, 0.2 if self.is_voice else 0.08 * (bend_depth > 0))
        level_std_db = rng.uniform(0, 0.5) if self._is_steady else 1 + 2 * bend_depth
        tuning_semitones = rng.uniform(-0.3, 0.3) if rng.random() < 0.3 else 0.0
        is_legato = rng.random() < (0.8 if self.is_voice else 0.5)
        is_joined = np.r_[False, abs(notes.onset[1:] - notes.offset[:-1]) < 0.01, False] & is_legato
        step_semitones = np.r_[0, np.diff(notes.pitch), 0] * is_joined  # semitones into each note, and out of the last
        for index, (onset, offset, pitch, velocity, *_) in enumerate(notes.to_rows().tolist()):
            is_slurred = is_joined[index] and rng.random() < 0.7
            needs_attack = is_slurred or not self._samples  # otherwise the recorded attack is used
            attack_seconds = sample_log_uniform(rng, 0.008, 0.07) if needs_attack else 0.001
            tone_pitch, tone = self._get_tone(round(pitch), int(rng.integers(VOWEL_COUNT)))
            # The perceived onset is at half the peak amplitude, so the audio starts before the labelled onset.
            magnitude = abs(tone[:4000])
            rise_time = (
                0.7 * attack_seconds if needs_attack else np.argmax(magnitude > 0.5 * magnitude.max()) / SAMPLE_RATE
            )
            advance_seconds = min(rise_time + (rng.uniform(0, 0.02) if is_slurred else 0), MAX_ADVANCE_SECONDS)
            onset, duration = onset - advance_seconds, offset - onset + advance_seconds * (not is_joined[index + 1])
            release_seconds = sample_log_uniform(rng, 0.01, 0.04 if is_joined[index + 1] or self.is_voice else 0.07)
            times = np.arange(0, duration + 5 * release_seconds + 0.01, CONTROL_HOP / SAMPLE_RATE)
            bend_semitones = _sample_pitch_bend(
                rng, times, duration, bend_depth, step_semitones[index], step_semitones[index + 1]
            )
            bend_semitones += ornaments.sample_bend(rng, times, duration)
            if string_bend_probability and duration > MIN_BENT_SECONDS and rng.random() < string_bend_probability:
                bend_semitones += _sample_string_bend(rng, times, duration)
            if not self.is_voice:
                bend_semitones += np.clip(tuning_semitones + rng.normal(0, 0.04 + 0.25 * bend_depth), -0.48, 0.48)
            if contour is not None:
                gap_seconds = notes.onset[index + 1] - offset if index + 1 < len(notes) else np.inf
                end_time = offset + (
                    gap_seconds if gap_seconds < MAX_BRIDGED_SECONDS and not self.is_voice else release_seconds
                )
                frame_indices = np.arange(
                    math.ceil(max(onset + advance_seconds, 0) * FRAME_RATE), math.ceil(end_time * FRAME_RATE)
                )
                frame_indices = frame_indices[frame_indices < len(contour)]
                contour[frame_indices] = pitch + np.interp(frame_indices / FRAME_RATE - onset, times, bend_semitones)
            speeds = 2 ** ((pitch + bend_semitones - tone_pitch) / 12)
            start_sample = rng.uniform(500, 3000) if self._samples and is_slurred else 0  # skip the recorded attack
            positions = start_sample + CONTROL_HOP * (np.cumsum(speeds) - speeds[0])
            amplitude = (1 - np.exp(-times / attack_seconds)) * np.exp(
                -np.maximum(times - duration, 0) / release_seconds
            )
            levels_db = rng.normal(0, level_std_db, 2 + int(4 * duration))
            amplitude *= db_to_amplitude(interpolate_linear(levels_db, len(times)))
            if self.is_voice and rng.random() < 0.6:  # a quieter voiced consonant (m, n, l) precedes the vowel
                vowel_time = advance_seconds + min(rng.uniform(0.02, 0.1), duration / 2)
                amplitude *= db_to_amplitude(rng.uniform(-15, -4) * np.clip((vowel_time - times) / 0.03 + 0.5, 0, 1))
            n_samples = (len(times) - 1) * CONTROL_HOP
            envelope = interpolate_linear(amplitude * (velocity / 80) ** 1.7, n_samples)
            note_audio = (
                signals.interpolate_cubic(tone, loop_positions(interpolate_linear(positions, n_samples))) * envelope
            )
            start_index = round((onset - start_time) * SAMPLE_RATE)
            signals.mix_into(audio, note_audio, start_index)
            if self.is_voice and not is_slurred and rng.random() < 0.5:
                consonant_audio = generate_consonant(rng)
                signals.mix_into(audio, consonant_audio, start_index - len(consonant_audio))
        return audio

    def _get_tone(self, pitch: int, variant: int) -> tuple[int, np.ndarray]:
        """Return the nearest available pitch to `pitch`, and its cached waveform. `variant` selects a voice's vowel."""
        tone_pitch = min(self._samples, key=lambda p: abs(p - pitch)) if self._samples else pitch // 2 * 2
        cache_key = tone_pitch, variant if self.is_voice else 0
        if cache_key not in self._tones:
            rng = np.random.default_rng((*self._seed, *cache_key))
            tone = self._filter_sample(rng, tone_pitch) if self._samples else self._synthesise_tone(rng, tone_pitch)
            self._tones[cache_key] = (tone / compute_rms(tone[:6400])).astype(np.float32)
        return tone_pitch, self._tones[cache_key]

    def _filter_sample(self, rng: Generator, pitch: int) -> np.ndarray:
        """Return the sample at `pitch` with random partial gains, low-passed to prevent aliasing when bent upwards."""
        spectrum = np.fft.rfft(self._samples[pitch])
        partial_count = int(SAMPLE_RATE / 2 / midi_to_hz(pitch)) + 2
        spectrum *= interpolate_linear(db_to_amplitude(rng.normal(0, 3, partial_count)), len(spectrum))
        return np.fft.irfft(spectrum[: int(0.85 * len(spectrum))], NOTE_SAMPLES)

    def _synthesise_tone(self, rng: Generator, pitch: int) -> np.ndarray:
        """Synthesise a tone at `pitch` that crossfades between two harmonic spectra, plus breath noise."""
        f0_hz = midi_to_hz(pitch)
        harmonic_numbers = np.arange(1, min(int(6800 / f0_hz), 60) + 1)
        harmonic_hz = harmonic_numbers * f0_hz
        body_db = np.interp(2 * np.log2(harmonic_hz / 120), np.arange(12), self._spectrum_db)
        gains = (
            db_to_amplitude(body_db + self._even_gain_db * ((harmonic_numbers % 2 == 0) & (harmonic_numbers < 7)))
            / harmonic_numbers**self._slope
        )
        gains = gains if self._fixed_gains is None else self._fixed_gains[: len(harmonic_numbers)]
        phases = signals.sample_phases(rng, len(harmonic_numbers))
        attenuation = 1 + (harmonic_hz / self._cutoff_hz) ** 3
        envelopes = (signals.sample_vowel(rng, harmonic_hz) / attenuation if self.is_voice else gains for _ in range(2))
        spectra = [envelope * rng.lognormal(0, 0.3, len(harmonic_numbers)) for envelope in envelopes]
        amplitudes = (phases * spectrum / np.linalg.norm(spectrum) for spectrum in spectra)
        tone_a, tone_b = (
            signals.sum_damped_sinusoids(harmonic_hz, 0 * harmonic_hz, a, NOTE_SAMPLES) for a in amplitudes
        )
        noise_sum = np.cumsum(rng.standard_normal(NOTE_SAMPLES + 3, np.float32))
        tone = tone_a + (tone_b - tone_a) * interpolate_linear(rng.random(int(rng.integers(3, 14))), NOTE_SAMPLES)
        breath_db = rng.uniform(-100, -40) if self._is_steady else rng.uniform(-55, -28)
        return (tone_a if self._is_steady else tone) + (noise_sum[3:] - noise_sum[:-3]) * db_to_amplitude(breath_db)


@dataclass(frozen=True)
class _Ornaments:
    """The scoop and vibrato depths of a phrase, in semitones."""

    scoop: float
    vibrato: float

    @classmethod
    def sample(cls, rng: Generator, probability: float) -> _Ornaments:
        scoop = rng.uniform(0.8, 3.5) * (rng.random() < probability)
        return cls(scoop, rng.uniform(0.4, 1.3) * (rng.random() < probability))

    def sample_bend(self, rng: Generator, times: np.ndarray, duration: float) -> np.ndarray:
        scoop_progress = np.minimum(times / min(rng.uniform(0.06, 0.25), 0.4 * duration + 1e-3), 1)
        scoop = -self.scoop * rng.uniform(0.4, 1) * (1 - scoop_progress) ** rng.uniform(1, 2)
        vibrato_depth = (
            self.vibrato * min(duration / 0.4, 1) * np.minimum(times / sample_log_uniform(rng, 0.01, 0.4), 1)
        )
        return scoop + vibrato_depth * np.sin(2 * np.pi * (rng.uniform(4.5, 7.5) * times + rng.random()))


def loop_positions(positions: np.ndarray) -> np.ndarray:
    """Map the `positions` beyond LOOP_END into a ping-pong loop over the tone's sustain."""
    span = LOOP_END - LOOP_START
    if positions[-1] <= LOOP_END:
        return positions
    return np.where(positions > LOOP_END, LOOP_START + abs((positions - LOOP_END) % (2 * span) - span), positions)


def _sample_string_bend(rng: Generator, times: np.ndarray, duration: float) -> np.ndarray:
    """Sample the deviation at `times` of a note that is bent up by 1 or 2 semitones, and sometimes released."""
    start_time, ramp_seconds = rng.uniform(0.1, min(0.5 * duration, 0.6)), sample_log_uniform(rng, 0.1, 0.45)
    end_time = rng.uniform(0, 2.5 * duration) + start_time + 2 * ramp_seconds
    progress = np.clip(np.minimum(times - start_time, end_time - times) / ramp_seconds, 0, 1)
    return rng.choice([1, 2, 2]) * (progress if rng.random() < 0.3 else np.sin(np.pi / 2 * progress) ** 2)


def _sample_pitch_bend(
    rng: Generator, times: np.ndarray, duration: float, bend_depth: float, step_in: float, step_out: float
) -> np.ndarray:
    """Sample a note's pitch deviation in semitones at `times`: initial glide, vibrato, drift and final glide."""
    glide_time = sample_log_uniform(rng, 0.015, 0.08)
    start_bend = np.clip(-step_in / 2, -2, 2) if step_in else rng.normal(-0.7, 1)
    end_bend = np.clip(step_out / 2, -2, 2) if step_out else rng.normal(-0.4, 1)
    bend = start_bend * np.exp(-times / glide_time) + end_bend * np.exp(np.minimum(times - duration, 0) / glide_time)
    bend += interpolate_linear(rng.normal(0, rng.uniform(0.1, 0.3), 2 + int(10 * duration)), len(times))
    vibrato_depth = rng.uniform(0, 0.7) * (rng.random() < 0.6) * np.minimum(times / rng.uniform(0.05, 0.5), 1)
    return bend_depth * (bend + vibrato_depth * np.sin(2 * np.pi * (rng.uniform(4.5, 7) * times + rng.random())))
