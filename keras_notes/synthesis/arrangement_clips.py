"""Training clips of bands with note labels and unlabelled drums, of string bends and of mains hum."""

import numpy as np
from numpy.random import Generator

from keras_notes.core.annotations import Clip
from keras_notes.core.note_array import NoteArray
from keras_notes.synthesis import effects, noise
from keras_notes.synthesis.bands import drums
from keras_notes.synthesis.bands.material import ROLE_INDICES
from keras_notes.synthesis.chord_clips import ChordClipGenerator, Performance
from keras_notes.synthesis.clips import Excerpt
from keras_notes.synthesis.composition import monophonic, polyphonic
from keras_notes.synthesis.effects import PRE_ROLL, PRE_ROLL_START
from keras_notes.synthesis.instruments.line_instrument import LineInstrument
from keras_notes.synthesis.signals import compute_rms, sample_gain, sample_item, sample_log_uniform

CATEGORY_PROBABILITIES = {"ensemble": 0.67, "band": 0.2, "bends": 0.08, "drums": 0.02, "hum": 0.03}
NARROWBAND_PROBABILITY = 0.08  # of a clip that was sampled at 8 kHz
BASS_RANGE = (26, 55)
# The roles to choose from, the fraction of the beats with a hit, and the probability that a pattern has this part.
DRUM_PARTS = (
    ("kick", 0.35, 0.9),
    ("snare snare snare side_stick clap", 0.25, 0.9),
    ("closed_hat closed_hat pedal_hat open_hat ride", 0.8, 0.85),
    ("tom", 0.15, 0.4),
    ("tom", 0.15, 0.3),
    ("crash", 0.06, 0.4),
    ("percussion", 0.3, 0.25),
)


class ArrangementClipGenerator(ChordClipGenerator):
    """Generates the clips of "ensembles", and the other categories of CATEGORY_PROBABILITIES.

    With `music="bends"`, it generates only that category.
    An excerpt of a recording may get drums or a band. A recording without notes, such as speech, is a negative example.
    """

    def generate_clip(self, index: int) -> Clip:
        clip, rng = super().generate_clip(index), np.random.default_rng((self.seed, 5, index))
        if rng.random() < NARROWBAND_PROBABILITY:
            return Clip(effects.apply_narrowband_filter(rng, clip.audio), clip.annotations)
        return clip

    def _synthesise_performance(self, rng: Generator, index: int) -> Performance:
        category = rng.choice(list(CATEGORY_PROBABILITIES), p=list(CATEGORY_PROBABILITIES.values()))
        match "bends" if self.music == "bends" else category:
            case "band":
                return self._render_band(rng, index, has_lead=rng.random() < 0.7)
            case "bends":
                return self._render_bends(rng, index)
            case "drums":
                return NoteArray.from_rows(), self._render_drums(rng, self._compose_beats(rng)[0])
            case "hum":
                return NoteArray.from_rows(), noise.generate_mains_hum(rng, PRE_ROLL + self.length)
        notes, audio = super()._synthesise_performance(rng, index)
        if rng.random() < 0.04:
            hum_gain = compute_rms(audio) * sample_gain(rng, -30, -5)
            audio = audio + noise.generate_mains_hum(rng, len(audio)) * hum_gain
        return notes, self._add_drums(rng, audio, -14, 0) if len(notes) and rng.random() < 0.06 else audio

    def _read_excerpt(self, rng: Generator, index: int, excerpt: Excerpt) -> Performance:
        notes, audio = super()._read_excerpt(rng, index, excerpt)
        is_vocal = notes.has_fractional_pitches or not len(notes)
        if is_vocal and rng.random() < 0.1:
            band_notes, band_audio = self._render_band(rng, index, has_lead=False)
            band_gain = sample_gain(rng, -10, 2) / compute_rms(band_audio)
            return NoteArray.concatenate([notes, band_notes]), audio + band_audio * band_gain
        return notes, self._add_drums(rng, audio, -10, 3) if rng.random() < (0.06 if is_vocal else 0.4) else audio

    def _compose_beats(self, rng: Generator) -> tuple[np.ndarray, np.ndarray]:
        return polyphonic.compose_beats(rng, self.seconds, sample_log_uniform(rng, 0.12, 0.5))

    def _select_instrument(
        self, rng: Generator, index: int, pitch: float, prefer_decay: bool = False
    ) -> LineInstrument:
        """Return the non-vocal one of 12 pooled instruments for clip `index` whose range best covers `pitch`."""

        def compute_cost(instrument: LineInstrument) -> float:
            min_pitch, max_pitch = instrument.pitch_range
            distance_semitones = max(min_pitch + 4 - pitch, pitch + 8 - max_pitch, 0)
            return distance_semitones + 99 * instrument.is_voice + 12 * (prefer_decay and not instrument.has_decay)

        return min((self._sample_instrument(rng, index) for _ in range(12)), key=compute_cost)

    def _render_bends(self, rng: Generator, index: int) -> Performance:
        """Render a slow line with string bends. A bent note is labelled with its initial pitch for its whole length."""
        centre_pitch = rng.uniform(50, 76)
        instrument = self._select_instrument(rng, index, centre_pitch, prefer_decay=rng.random() < 0.6)
        beats, harmonies = polyphonic.compose_beats(rng, self.seconds, sample_log_uniform(rng, 0.35, 1.2))
        notes = polyphonic.compose_part(rng, beats, harmonies, instrument.pitch_range, 80)
        notes = monophonic.fit_to_clip(rng, notes, self.seconds)
        notes = notes[notes.onset >= 0]  # the initial pitch of an earlier note would be inaudible
        notes, audio = self._render_part(rng, instrument, notes, string_bend_probability=0.75)
        return notes, effects.apply_distortion(rng, audio) if len(notes) and rng.random() < 0.2 else audio

    def _render_band(self, rng: Generator, index: int, has_lead: bool) -> Performance:
        """Render one or two parts of chords, and usually a bass and drums, with a melody if `has_lead`."""
        beats, harmonies = self._compose_beats(rng)
        parts: list[tuple[LineInstrument | None, NoteArray, float]] = []  # None is a piano; the last item is a gain
        for centre_pitch in rng.normal(57, 8, rng.choice([1, 1, 2])):
            stride = rng.choice([1, 1, 2, 4])
            notes = polyphonic.compose_hand(rng, beats[::stride], harmonies[::stride], centre_pitch, 0.75)
            instrument = None if rng.random() < 0.35 else self._select_instrument(rng, index, centre_pitch)
            parts.append((instrument, notes.replace(velocity=80 * notes.velocity), sample_gain(rng, -6, 0)))
        if rng.random() < 0.85:
            notes = polyphonic.compose_part(rng, beats, harmonies, BASS_RANGE, 80)
            parts.append((self._select_instrument(rng, index, 34), notes, sample_gain(rng, -6, 4)))
        if has_lead:
            lead = self._sample_instrument(rng, index)
            notes = polyphonic.compose_part(rng, beats, harmonies, lead.pitch_range, 80)
            parts.append((lead, notes, sample_gain(rng, -4, 4)))
        labels, mix = [NoteArray.from_rows()], np.zeros(PRE_ROLL + self.length, np.float32)
        fitted_lines = self._fit_parts(rng, [notes for _, notes, _ in parts])
        for (instrument, _, gain), line in zip(parts, fitted_lines, strict=True):
            if instrument is None:
                notes, audio = self._render_piano_part(rng, self._sample_piano(rng, index), line)
            else:
                notes, audio = self._render_part(rng, instrument, line.select_pitch_range(*instrument.pitch_range))
                if len(notes) and instrument.has_decay and rng.random() < 0.08:
                    audio = effects.apply_distortion(rng, audio)
            if len(notes):
                labels.append(notes.replace(velocity=0 * notes.velocity))  # unknown after the change of gain
                mix += audio * (gain / compute_rms(audio))
        if rng.random() < 0.75:
            mix += self._render_drums(rng, beats) * sample_gain(rng, -10, 3)
        return NoteArray.concatenate(labels), mix

    def _add_drums(self, rng: Generator, audio: np.ndarray, min_db: float, max_db: float) -> np.ndarray:
        """Add drums to `audio`, at `min_db` to `max_db` relative to its RMS."""
        drum_audio = self._render_drums(rng, self._compose_beats(rng)[0])
        return audio + drum_audio * (compute_rms(audio) * sample_gain(rng, min_db, max_db))

    def _render_drums(self, rng: Generator, beats: np.ndarray) -> np.ndarray:
        """Render a random pattern on the times `beats`, with the pre-roll and an RMS of 1."""
        hit_rows = []
        for variant, (role_names, density, probability) in enumerate(DRUM_PARTS):
            role_index, is_played = ROLE_INDICES[sample_item(rng, role_names.split())], rng.random() < probability
            is_hit = np.resize(rng.random(rng.choice([8, 16])) < density * is_played, len(beats))
            for time in beats[is_hit] - PRE_ROLL_START:
                hit_rows.append((time + rng.normal(0, 0.005), role_index, rng.uniform(50, 110), variant))
        hits, sample_count = np.reshape(hit_rows, (-1, 4)), PRE_ROLL + self.length
        audio = drums.render_hits(rng, hits, self.pack.bands.drum_samples, sample_count, is_machine=rng.random() < 0.2)
        return audio / compute_rms(audio)
