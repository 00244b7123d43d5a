"""Random pianos from a note bank or a physical model of strings, hammer and soundboard, with per-key detuning."""

import numpy as np
from numpy.random import Generator

from keras_notes.core.constants import SAMPLE_RATE
from keras_notes.core.contour import midi_to_hz
from keras_notes.core.note_array import NoteArray
from keras_notes.synthesis import signals
from keras_notes.synthesis.pack import NOTE_SAMPLES, NoteBank
from keras_notes.synthesis.signals import compute_rms, db_to_amplitude, interpolate_linear, sample_log_uniform

TONE_SAMPLES = 44000
FADE_SAMPLES = 4000
LOOP_SAMPLES = 16000
MIN_UNDAMPED_PITCH = 90
_TIMES = np.arange(TONE_SAMPLES, dtype=np.float32) / SAMPLE_RATE

# Fast FFT lengths. The ratio of some pair is within about 2 cents of any resampling ratio.
_SMOOTH_NUMBERS = np.array([2 * 2**a * 3**b * 5**c * 7**d for a, b, c, d in np.ndindex(16, 8, 6, 4)])
_FFT_LENGTHS = np.sort(_SMOOTH_NUMBERS[(_SMOOTH_NUMBERS >= NOTE_SAMPLES) & (_SMOOTH_NUMBERS < 1.6 * NOTE_SAMPLES)])
_RATIOS = _FFT_LENGTHS[:, None] / _FFT_LENGTHS
MAX_PARTIALS = 90


def get_max_duration(pitch: np.ndarray) -> np.ndarray:
    """Return the time in seconds for which a held key at `pitch` stays audible."""
    return np.interp(pitch, [60, 84], [6, 2.4])


class Piano:
    """A piano whose timbre is determined by `seed`. Each key has a soft and a loud tone, rendered on first use."""

    def __init__(self, seed: tuple[int, ...], bank: NoteBank | None, is_in_tune: bool = False) -> None:
        rng = np.random.default_rng(seed)
        self._seed = seed
        self._bank = bank
        self._model = ModelledPiano(rng)
        self._tuning = rng.uniform(-0.43, 0.4) if rng.random() < 0.6 else rng.normal(0, 0.06)  # semitones
        self._tuning *= not is_in_tune
        # Stretch tuning at the top key, in semitones. The samples of a bank are already stretched.
        self._stretch = rng.uniform(-0.25, 0.03) if bank else rng.uniform(0.05, 0.4)
        self._max_source_shift = rng.choice([0, 1, 2, 3])
        self._partial_std_db = rng.uniform(0, 5)
        self._layer_velocities = np.sort(rng.uniform(20, 120, 2))
        self._treble_db = rng.uniform(-14, 2)
        self._impact_db = rng.uniform(-26, -8) - (8 if bank else 0)
        self._damping = sample_log_uniform(rng, 0.01, 0.09)  # release time constant, in seconds
        self._has_undamped_treble = rng.random() < 0.3
        self._tones: dict[tuple[int, bool], np.ndarray] = {}

    def render(self, rng: Generator, notes: NoteArray, start_time: float, length: int) -> np.ndarray:
        """Render `length` samples of `notes` from `start_time` in seconds."""
        audio = np.zeros(length, np.float32)
        db_per_decade = rng.uniform(25, 45)  # gain for a tenfold velocity
        for onset, offset, pitch, velocity, *_ in notes.to_rows().tolist():
            tone = self._get_tone(int(pitch), velocity + rng.normal(0, 15) > 65)
            damping_seconds = self._damping * rng.lognormal(0, 0.25) * 2 ** ((60 - pitch) / 48)
            if self._has_undamped_treble and pitch >= MIN_UNDAMPED_PITCH:
                damping_seconds = 0.25
            sustain_samples = round((offset - onset) * SAMPLE_RATE)
            release_indices = np.arange(round(8 * damping_seconds * SAMPLE_RATE), dtype=np.float32)
            gain = float(db_to_amplitude(db_per_decade * np.log10(velocity / 80)))
            note_audio = _extend_tone(tone, sustain_samples + len(release_indices)) * gain
            note_audio[sustain_samples:] *= np.exp(release_indices * float(-1 / (damping_seconds * SAMPLE_RATE)))
            signals.mix_into(audio, note_audio, round((onset - start_time) * SAMPLE_RATE))
        return audio

    def _get_tone(self, pitch: int, is_loud: bool) -> np.ndarray:
        if (pitch, is_loud) not in self._tones:
            rng = np.random.default_rng((*self._seed, pitch))
            tuned_pitch = pitch + self._tuning + self._stretch * ((pitch - 60) / 48) ** 3 + rng.normal(0, 0.03)
            gain = db_to_amplitude(self._treble_db * max(pitch - 60, 0) / 48 + rng.normal(0, 1.5))
            velocity = self._layer_velocities[int(is_loud)]
            if self._bank:
                tone = self._resample_note(rng, self._bank, tuned_pitch, velocity)
            else:
                tone = self._model.synthesise_note(rng, tuned_pitch, velocity, TONE_SAMPLES)
            tone = _add_impact_noise(rng, tone, self._impact_db + 14 * max(pitch - 70, 0) / 38 + rng.normal(0, 3))
            tone = _add_longitudinal_modes(rng, tone, tuned_pitch)
            self._tones[pitch, is_loud] = (tone * (gain / compute_rms(tone[:2400]))).astype(np.float32)
        return self._tones[pitch, is_loud]

    def _resample_note(self, rng: Generator, bank: NoteBank, pitch: float, velocity: float) -> np.ndarray:
        """Resample a nearby key's waveform in `bank` to `pitch`, randomising each partial's gain and decay."""
        velocity_layer = bank[min(bank, key=lambda candidate: abs(candidate - velocity))]
        requested_pitch = pitch + rng.uniform(-self._max_source_shift, self._max_source_shift)
        source_pitch = min(velocity_layer, key=lambda candidate: abs(candidate - requested_pitch))
        if abs(source_pitch - pitch) > 4.5:  # outside the bank's pitch range
            return self._model.synthesise_note(rng, pitch, velocity, TONE_SAMPLES)
        ratio_index = abs(_RATIOS - 2 ** ((pitch - source_pitch) / 12)).argmin()
        input_length, output_length = _FFT_LENGTHS[list(np.unravel_index(ratio_index, _RATIOS.shape))]
        spectrum = np.fft.rfft(velocity_layer[source_pitch], input_length)
        partial_count = int(SAMPLE_RATE / 2 / midi_to_hz(source_pitch)) + 2
        early_db = rng.normal(0, self._partial_std_db, partial_count)
        late_db = early_db + rng.normal(0, self._partial_std_db, partial_count) + rng.uniform(-6, 3)
        gains = (interpolate_linear(db_to_amplitude(gains_db), len(spectrum)) for gains_db in (early_db, late_db))
        early_tone, late_tone = (np.fft.irfft(spectrum * gain, output_length)[:TONE_SAMPLES] for gain in gains)
        return late_tone + (early_tone - late_tone) * np.exp(_TIMES * -float(sample_log_uniform(rng, 1.5, 8)))


def _extend_tone(tone: np.ndarray, length: int) -> np.ndarray:
    """Truncate `tone` to `length` samples, or extend it by looping its last second with continued decay."""
    if length <= len(tone):
        return tone[:length]
    fade_in = np.sqrt(np.linspace(0, 1, FADE_SAMPLES, dtype=np.float32))
    extended_tone, loop_segment = np.pad(tone, (0, length - len(tone))), tone[-LOOP_SAMPLES - FADE_SAMPLES :].copy()
    decay_per_loop = min(compute_rms(loop_segment[-FADE_SAMPLES:]) / compute_rms(loop_segment[:FADE_SAMPLES]), 0.8)
    extended_tone[len(tone) - FADE_SAMPLES : len(tone)] *= fade_in[::-1]
    loop_segment[:FADE_SAMPLES] *= fade_in
    loop_segment[-FADE_SAMPLES:] *= fade_in[::-1]
    for start in range(len(tone) - FADE_SAMPLES, length, LOOP_SAMPLES):
        loop_segment *= decay_per_loop
        signals.mix_into(extended_tone, loop_segment, start)
    return extended_tone


class ModelledPiano:
    def __init__(self, rng: Generator) -> None:
        self.bass_stiffness = sample_log_uniform(rng, 5e-5, 6e-4)  # a concert grand to a small upright
        self.treble_stiffness = sample_log_uniform(rng, 2e-4, 4.5e-4)  # at middle C
        self.strike_point = rng.uniform(0.1, 0.14)
        self.brightness = sample_log_uniform(rng, 0.6, 1.7)
        self.roll_off = rng.uniform(1.8, 3.5)
        self.highpass_hz = rng.uniform(60, 220)
        self.sustain = sample_log_uniform(rng, 0.6, 1.6)
        self.unison_cents = sample_log_uniform(rng, 0.3, 4)
        self.partial_std_db = rng.uniform(3, 7)

    def synthesise_note(self, rng: Generator, pitch: float, velocity: float, length: int) -> np.ndarray:
        f0_hz = midi_to_hz(pitch)
        stiffness = self.bass_stiffness * np.exp((21 - pitch) / 16) + self.treble_stiffness * np.exp((pitch - 60) / 12)
        stiffness *= rng.lognormal(0, 0.15)
        partial_numbers = np.arange(1, min(int(7800 / f0_hz), MAX_PARTIALS) + 1)
        partial_hz = partial_numbers * f0_hz * np.sqrt((1 + stiffness * partial_numbers**2) / (1 + stiffness))

        cutoff_hz = self.brightness * 900 * (f0_hz / 260) ** 0.35 * (velocity / 70) ** 0.8
        gains = (abs(np.sin(np.pi * partial_numbers * self.strike_point)) + 0.08) / partial_numbers**0.8
        gains /= np.sqrt(1 + (partial_hz / cutoff_hz) ** (2 * self.roll_off))
        gains /= np.sqrt(1 + (self.highpass_hz / partial_hz) ** 5)
        gains *= db_to_amplitude(rng.normal(0, self.partial_std_db, len(partial_numbers)))
        decay_rates = (0.7 + (partial_hz / 450) ** 0.9 * min(1, 0.3 + f0_hz / 400)) / self.sustain

        # A key's three detuned strings cause beating, and one mode decays more slowly than the others.
        shape = (3, len(partial_numbers))
        mode_hz = partial_hz * 2 ** (rng.normal(0, self.unison_cents, (3, 1)) / 1200) + rng.normal(0, 0.15, shape)
        mode_rates = decay_rates * np.array([[2.2], [1.2], [0.35]]) * rng.lognormal(0, 0.35, shape)
        amplitudes = gains * np.array([[1], [0.5], [0.2]]) * rng.lognormal(0, 0.3, shape)
        amplitudes = amplitudes * signals.sample_phases(rng, shape[1])
        tone = signals.sum_damped_sinusoids(mode_hz.ravel(), mode_rates.ravel(), amplitudes.ravel(), length)
        attack_samples = int(rng.uniform(0.7, 1.5) * np.interp(pitch, [21, 60, 108], [250, 100, 25]))
        tone[:attack_samples] *= np.linspace(0, 1, attack_samples)
        return tone


def _add_impact_noise(rng: Generator, tone: np.ndarray, level_db: float) -> np.ndarray:
    """Add hammer and key impact noise to `tone` in place, at `level_db` relative to the RMS of its attack."""
    mode_count, length = 60, 6000
    mode_hz = sample_log_uniform(rng, 50, 5000, mode_count)
    gains = rng.lognormal(0, 0.7, mode_count) / np.sqrt(1 + (mode_hz / sample_log_uniform(rng, 300, 1500)) ** 3)
    decay_rates = sample_log_uniform(rng, 12, 40) * (1 + mode_hz / 1500) * rng.lognormal(0, 0.4, mode_count)
    noise = signals.sum_damped_sinusoids(mode_hz, decay_rates, gains * rng.choice([-1, 1], mode_count), length)
    tone[:length] += noise * (db_to_amplitude(level_db) * compute_rms(tone[:1600]) / compute_rms(noise[:1600]))
    return tone


def _add_longitudinal_modes(rng: Generator, tone: np.ndarray, pitch: float) -> np.ndarray:
    """Add a random number of high partials to `tone` if `pitch` is below 58, to simulate longitudinal modes."""
    mode_count = rng.poisson(np.clip((58 - pitch) / 12, 0, 2))
    if not mode_count:
        return tone
    orders = np.round(sample_log_uniform(rng, 6, 32, mode_count)) * rng.uniform(1, 1.04, mode_count)
    gains = 1.4 * compute_rms(tone[:2400]) * db_to_amplitude(rng.uniform(-20, -3, mode_count))
    gains = gains * signals.sample_phases(rng, mode_count)
    decay_rates = sample_log_uniform(rng, 1.5, 10, mode_count)
    return tone + signals.sum_damped_sinusoids(orders * midi_to_hz(pitch), decay_rates, gains, len(tone))
