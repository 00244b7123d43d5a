"""Clips with a labelled melody: real singing or a synthetic instrument, solo or with an accompaniment."""

from functools import partial

import numpy as np
from numpy.random import Generator

from keras_notes.core.annotations import Annotations, Clip
from keras_notes.core.constants import HIGHEST_PITCH
from keras_notes.core.contour import FrameContour, count_frames
from keras_notes.core.note_array import NoteArray
from keras_notes.synthesis import accompaniment, effects, microphone
from keras_notes.synthesis.clips import ClipGenerator, Excerpt, create_pool
from keras_notes.synthesis.composition import monophonic, polyphonic
from keras_notes.synthesis.effects import PRE_ROLL, PRE_ROLL_START
from keras_notes.synthesis.instruments.line_instrument import LineInstrument
from keras_notes.synthesis.signals import compute_rms, db_to_amplitude, sample_gain, sample_item, sample_log_uniform

NO_MELODY_PROBABILITY = 0.06
REAL_SINGER_PROBABILITY = 0.55
INSTRUMENT_POOL_SIZE, CLIPS_PER_INSTRUMENT = 80, 40
BACKING_POOL_SIZE, CLIPS_PER_BACKING = 30, 25  # rendering a backing takes as long as five clips
MIN_ACCOMPANIED_PITCH = 45  # in a mix, a lower line would be the bass
INSTRUMENT_MODELS = ("voice", "voice", "voice", "hum", "wind", "wind", "organ", "plain", "plain", "plain")


class MelodyClipGenerator(ClipGenerator):
    """Generates clips with melody labels. The private methods return audio that includes the pre-roll."""

    def __post_init__(self) -> None:
        self._sample_instrument = create_pool(self._create_instrument, INSTRUMENT_POOL_SIZE, CLIPS_PER_INSTRUMENT)
        self._sample_backing = create_pool(self._create_backing, BACKING_POOL_SIZE, CLIPS_PER_BACKING)

    def generate_clip(self, index: int) -> Clip:
        rng = np.random.default_rng((self.seed, 0, index))
        backing = self._sample_backing(rng, index)
        has_melody = rng.random() >= NO_MELODY_PROBABILITY
        if has_melody and (excerpt := self.sample_excerpt(rng, self.recording_fractions)):
            clip = self._mix_excerpt(rng, excerpt, backing)
        elif not has_melody:
            annotations = Annotations(NoteArray.from_rows(), FrameContour(self._create_empty_contour()))
            clip = Clip(np.zeros(PRE_ROLL + self.length, np.float32), annotations)
        elif self.instrument:
            clip = self._render_melody(rng, LineInstrument((self.seed, 4, index // 10), self.instrument), backing)
        elif self.pack.songs and rng.random() < REAL_SINGER_PROBABILITY:
            clip = self._mix_song(rng, backing)
        else:
            clip = self._render_melody(rng, self._sample_instrument(rng, index), backing)
        audio = clip.audio[PRE_ROLL:]
        if rng.random() < (0.3 if has_melody else 0.95):
            audio = microphone.add_noise(rng, audio, self.pack, loud_probability=0.1)
        else:
            audio = microphone.apply_random_gain(rng, audio)
        return Clip(audio, clip.annotations)

    def _mix_excerpt(self, rng: Generator, excerpt: Excerpt, backing: accompaniment.Accompaniment) -> Clip:
        notes, audio = excerpt.get_notes(), excerpt.read_track()
        audio = self._add_reverb(rng, audio) if rng.random() < 0.35 else audio
        if notes is not None and rng.random() < 0.25:  # `pack.songs` has no onset labels, so mix these too
            backing_audio = self._sample_real_backing(rng) if self.pack.songs and rng.random() < 0.6 else backing.audio
            audio += backing_audio * float(db_to_amplitude(rng.normal(-3, 3.5)))
        return Clip(audio, Annotations(notes, excerpt.get_contour()))

    def _mix_song(self, rng: Generator, backing: accompaniment.Accompaniment) -> Clip:
        song = sample_item(rng, self.pack.songs)
        semitones = rng.choice([rng.uniform(-0.5, 0.5), rng.uniform(-4, 6), rng.uniform(5, 11)], p=[0.35, 0.58, 0.07])
        excerpt = Excerpt(rng, song, self.length, float(semitones))
        vocal_audio = excerpt.read_track(1)
        if rng.random() < 0.06:  # double the voice in unison
            vocal_audio += excerpt.read_track(1, rng.uniform(-0.03, 0.03), 1.004) * rng.uniform(0.2, 0.7)
        vocal_audio = self._add_reverb(rng, vocal_audio) if rng.random() < 0.3 else vocal_audio
        backing_weights = {
            lambda: 0 * vocal_audio: 0.17,
            lambda: excerpt.read_track(0): 0.43,
            lambda: self._sample_real_backing(rng): 0.2,
            lambda: backing.audio: 0.12,
            lambda: excerpt.read_track(0) + backing.audio * 0.7: 0.08,
        }
        backing_audio = list(backing_weights)[rng.choice(len(backing_weights), p=list(backing_weights.values()))]()
        mix = vocal_audio + backing_audio * float(db_to_amplitude(rng.normal(0, 3.5)))
        return Clip(mix, Annotations(excerpt.get_notes(), excerpt.get_contour()))

    def _render_melody(self, rng: Generator, instrument: LineInstrument, backing: accompaniment.Accompaniment) -> Clip:
        duration = self.seconds
        is_solo = rng.random() < 0.5 or instrument.pitch_range[1] < MIN_ACCOMPANIED_PITCH + 12
        beat_grid = backing.beats, backing.harmonies
        beat_grid = polyphonic.compose_beats(rng, duration, sample_log_uniform(rng, 0.1, 1.2)) if is_solo else beat_grid
        min_pitch = instrument.pitch_range[0] if is_solo else max(instrument.pitch_range[0], MIN_ACCOMPANIED_PITCH)
        notes = polyphonic.compose_part(rng, *beat_grid, (min_pitch, instrument.pitch_range[1]), 80)
        if is_solo and rng.random() < 0.05:
            notes = monophonic.compose_repeats(rng, duration, instrument.pitch_range)
        if rng.random() < (0.2 if is_solo else 0.5):  # a rest between phrases
            notes = notes[abs(notes.onset - rng.uniform(0.5, duration)) > rng.uniform(0.2, 0.8)]
        notes = monophonic.fit_to_clip(rng, notes, duration) if is_solo else notes[notes.onset < duration]
        notes = notes.limit_durations(instrument.max_duration)
        notes = notes[(notes.offset > PRE_ROLL_START) & (notes.pitch <= HIGHEST_PITCH)]
        notes, contour = instrument.detune_notes(rng, notes), self._create_empty_contour()
        bend_depth = rng.uniform(0.4, 1.5) if instrument.is_voice else float(rng.choice([0, 0, 0.1, 0.1, 0.25, 0.4, 1]))
        audio = instrument.render(rng, notes, PRE_ROLL_START, PRE_ROLL + self.length, bend_depth, contour)
        if rng.random() < 0.75:
            audio = effects.apply_reverb_and_eq(rng, audio, 4, self.pack.rooms)
        if not is_solo and contour.any():
            backing_audio = self._sample_real_backing(rng) if self.pack.songs and rng.random() < 0.2 else backing.audio
            gain = float(np.mean(contour > 0) ** 0.5 * sample_gain(rng, -1, 9) / compute_rms(audio))
            audio = audio * gain + backing_audio
        return Clip(audio, Annotations(notes.crop(0, duration), FrameContour(contour)))

    def _add_reverb(self, rng: Generator, audio: np.ndarray) -> np.ndarray:
        """Apply random reverb and equalisation to `audio`, preserving its RMS."""
        reverberant = effects.apply_reverb_and_eq(rng, audio, 0, self.pack.rooms)
        return reverberant * (compute_rms(audio) / compute_rms(reverberant))

    def _create_empty_contour(self) -> np.ndarray:
        return np.zeros(count_frames(self.length), np.float32)

    def _sample_real_backing(self, rng: Generator) -> np.ndarray:
        return Excerpt(rng, sample_item(rng, self.pack.songs), self.length, rng.uniform(-3.6, 3.6)).read_track(0)

    def _create_instrument(self, index: int) -> LineInstrument:
        rng = np.random.default_rng((self.seed, 1, index))
        banks = [*self.pack.instruments.values(), *self.pack.pianos.values()]
        use_bank = banks and rng.random() < 0.58
        source = sample_item(rng, banks) if use_bank else str(rng.choice(INSTRUMENT_MODELS))
        return LineInstrument((self.seed, 2, index), source)

    def _create_backing(self, index: int) -> accompaniment.Accompaniment:
        rng = np.random.default_rng((self.seed, 3, index))
        first_clip_index = max(index - BACKING_POOL_SIZE, 0) * CLIPS_PER_BACKING
        sample_instrument = partial(self._sample_instrument, rng, first_clip_index)
        return accompaniment.synthesise_accompaniment(rng, self.length, sample_instrument, self.pack.noises)
