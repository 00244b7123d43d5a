"""Clips of bands, chamber music, real recordings and audio with no pulse, labelled with beats and drum hits."""

from functools import lru_cache

import numpy as np
from numpy.random import Generator

from keras_notes.core.annotations import Annotations, Clip
from keras_notes.core.beats import BeatGrid, build_drum_hits
from keras_notes.core.constants import SAMPLE_RATE
from keras_notes.core.note_array import NoteArray
from keras_notes.synthesis import microphone, noise
from keras_notes.synthesis.bands.band import BandRenderer
from keras_notes.synthesis.bands.classical import render_classical
from keras_notes.synthesis.bands.mixing import Performance, Stem, mix_stems
from keras_notes.synthesis.bands.sampler import Sampler, resample_linear
from keras_notes.synthesis.bands.timeline import sample_name
from keras_notes.synthesis.clips import ClipGenerator
from keras_notes.synthesis.signals import (
    compute_rms,
    sample_gain,
    sample_log_uniform,
)

CLASSICAL_PROBABILITY, NO_PULSE_PROBABILITY, MICROPHONE_PROBABILITY = 0.14, 0.05, 0.1
CLIPS_PER_MIX, CACHED_MIX_COUNT = 3, 120
MAX_SPEED = 1.07
MIN_MIX_SAMPLES = 4 * SAMPLE_RATE  # a shorter mix could end before its first bar


class BandClipGenerator(ClipGenerator):
    """Generates the rhythm model's clips. A mix yields `CLIPS_PER_MIX` clips at different speeds, to save time."""

    def __post_init__(self) -> None:
        self._material = self.pack.bands
        self._sample_count = max(int(MAX_SPEED * self.length) + 2, MIN_MIX_SAMPLES)  # of a mix
        self._seconds = self._sample_count / SAMPLE_RATE
        self._sampler = Sampler(
            self.pack.pianos, self.pack.instruments | self._material.instruments, self._sample_count
        )
        self._band = BandRenderer(self._material, self._sampler, self._sample_count)
        self._get_mix = lru_cache(CACHED_MIX_COUNT)(self._render_mix)

    def generate_clip(self, index: int) -> Clip:
        rng = np.random.default_rng((self.seed, index, 1))
        mix, beats, hit_rows = self._get_mix(index // (CLIPS_PER_MIX * CACHED_MIX_COUNT), index % CACHED_MIX_COUNT)
        speed = float(sample_log_uniform(rng, 1 / MAX_SPEED, MAX_SPEED))
        audio = resample_linear(mix, np.arange(self.length, dtype=np.float32) * speed)
        if rng.random() < MICROPHONE_PROBABILITY:
            audio = microphone.add_noise(rng, audio, self.pack, loud_probability=0.1)
        else:
            audio += (rng.random(len(audio), np.float32) - 0.5) * (compute_rms(audio) * sample_gain(rng, -70, -20))
            audio = microphone.apply_random_gain(rng, audio)
        beats = beats[beats.times >= 0].scale_times(1 / speed).crop(0, self.seconds)
        drum_hits = build_drum_hits(hit_rows[hit_rows[:, 0] >= 0] / [speed, 1, 1]).crop(0, self.seconds)
        return Clip(audio.astype(np.float32), Annotations(beats=beats, drum_hits=drum_hits))

    def _render_mix(self, group_index: int, index: int) -> tuple[np.ndarray, BeatGrid, np.ndarray]:
        """Return the audio, beat grid and drum hit rows of the mix at `index` in the group `group_index`."""
        rng = np.random.default_rng((self.seed, group_index * CACHED_MIX_COUNT + index))
        category_draw = rng.random()
        if excerpt := self.sample_excerpt(rng, self.recording_fractions, self._sample_count):
            performance = self._band.accompany_recording(rng, excerpt)
        elif category_draw < NO_PULSE_PROBABILITY:
            performance = self._render_without_pulse(rng)
        elif category_draw < NO_PULSE_PROBABILITY + CLASSICAL_PROBABILITY and self._material.musical_scores:
            performance = render_classical(rng, self._material.musical_scores, self._sampler, self._seconds)
        else:
            performance = self._band.render_band(rng)
        audio = mix_stems(rng, performance.stems, self._sample_count, rng.uniform(*performance.reverb_db))
        return audio, performance.beats, performance.drum_hits

    def _render_without_pulse(self, rng: Generator) -> Performance:
        """Render speech, noise, or notes at random times."""
        if rng.random() < 0.2:
            return Performance([Stem(noise.generate_speech(rng, self._sample_count), 0)])
        if rng.random() < 0.25 and self.pack.ambiences:
            return Performance([Stem(noise.sample_ambience(rng, self._sample_count, self.pack.ambiences), 0)])
        onsets = np.sort(rng.uniform(-1, self._seconds, int(self._seconds * sample_log_uniform(rng, 0.3, 5)) + 1))
        durations, pitches = sample_log_uniform(rng, 0.2, 4, len(onsets)), rng.integers(45, 80, len(onsets))
        notes = NoteArray(onsets, onsets + durations, pitches.astype(float), rng.normal(75, 12, len(onsets)))
        group = sample_name(rng, "piano pad guitar voice rap wind")
        return Performance([Stem(self._sampler.render_part(rng, group, notes), 0)])
