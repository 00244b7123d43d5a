"""Training clips for the note transcribers: synthetic performances, and excerpts of real recordings."""

from collections.abc import Sequence

import numpy as np
from numpy.random import Generator

from keras_notes.core.annotations import Annotations, Clip
from keras_notes.core.constants import SAMPLE_RATE
from keras_notes.core.errors import ModelError
from keras_notes.core.note_array import NoteArray
from keras_notes.synthesis import effects, microphone
from keras_notes.synthesis.clips import ClipGenerator, Excerpt, create_pool
from keras_notes.synthesis.composition import monophonic, polyphonic
from keras_notes.synthesis.effects import PRE_ROLL, PRE_ROLL_START, apply_distortion
from keras_notes.synthesis.instruments.line_instrument import LineInstrument
from keras_notes.synthesis.instruments.piano import Piano, get_max_duration
from keras_notes.synthesis.pack import PIANO_MUSIC
from keras_notes.synthesis.signals import compute_rms, sample_gain, sample_item

PIANO_POOL_SIZE, CLIPS_PER_PIANO = 12, 200  # rendering a piano's tones takes as long as 60 clips
INSTRUMENT_POOL_SIZE, CLIPS_PER_INSTRUMENT = 60, 40
MODELLED_PIANO_PROBABILITY = 0.25
MODELLED_INSTRUMENT_PROBABILITY = 0.36
PIANO_PROBABILITY = 0.3  # among "ensembles" clips
STRUMMING_PROBABILITY = 0.22  # among the polyphonic clips without piano
NO_NOTES_PROBABILITY = 0.05
DRY_PROBABILITY = 0.09  # no reverb and no noise, like a digital piano's line output
LOW_NOISE_PROBABILITY = 0.55  # among "recitals" clips with reverb
NOISE_GATE_PROBABILITY = 0.06
SPEECH_PROBABILITY = 0.12  # only in PIANO_MUSIC: elsewhere, synthetic speech would resemble synthetic singing
MIN_REMAINING_SECONDS = 0.12  # a note from before the clip that ends sooner than this is not labelled
MODEL_PROBABILITIES = {"voice": 0.33, "hum": 0.04, "wind": 0.26, "organ": 0.12, "plain": 0.13, "sine": 0.12}

Performance = tuple[NoteArray, np.ndarray]  # the notes, and their audio including the pre-roll


class ChordClipGenerator(ClipGenerator):
    """Generates clips with note labels. `music` is "lines", "piano" or "recitals" (pianos), or "ensembles".

    "recitals" has denser notes than "piano", and mostly low noise. "ensembles" uses all instruments.
    """

    def __post_init__(self) -> None:
        self._sample_piano = create_pool(self._create_piano, PIANO_POOL_SIZE, CLIPS_PER_PIANO)
        self._sample_instrument = create_pool(self._create_instrument, INSTRUMENT_POOL_SIZE, CLIPS_PER_INSTRUMENT)

    def generate_clip(self, index: int) -> Clip:
        rng = np.random.default_rng((self.seed, 0, index))
        excerpt = self.sample_excerpt(rng, self.recording_fractions)
        notes, audio = self._read_excerpt(rng, index, excerpt) if excerpt else self._synthesise_performance(rng, index)
        if rng.random() < (0.4 if excerpt else DRY_PROBABILITY):
            audio = microphone.apply_random_gain(rng, audio[PRE_ROLL:])
        else:
            audio = effects.apply_reverb_and_eq(rng, audio, -3 if excerpt else 6, self.pack.rooms)[PRE_ROLL:]
            loud_probability = 0.08 if excerpt else 0.35 if self.music == "lines" else 0.2
            speech_probability = SPEECH_PROBABILITY if self.music in PIANO_MUSIC else 0
            if self.music == "recitals" and len(notes) and rng.random() < LOW_NOISE_PROBABILITY:
                audio = microphone.add_faint_noise(rng, audio)
            else:
                audio = microphone.add_noise(rng, audio, self.pack, loud_probability, speech_probability)
        notes = notes.crop(0, self.seconds)
        if len(notes) and rng.random() < NOISE_GATE_PROBABILITY:
            audio = microphone.apply_noise_gate(rng, audio, notes)
        return _apply_fade_and_padding(rng, audio, notes).replace_annotations(has_ends=not excerpt or excerpt.has_ends)

    def _synthesise_performance(self, rng: Generator, index: int) -> Performance:
        if rng.random() < NO_NOTES_PROBABILITY:
            return NoteArray.from_rows(), np.zeros(PRE_ROLL + self.length, np.float32)
        if not self.instrument and (self.music in PIANO_MUSIC or rng.random() < PIANO_PROBABILITY):
            return self._render_piano(rng, index)
        if self.music != "lines" and rng.random() < STRUMMING_PROBABILITY:
            return self._render_chords(rng, index)
        return self._render_ensemble(rng, index)

    def _read_excerpt(self, rng: Generator, index: int, excerpt: Excerpt) -> Performance:
        """Return the notes and audio of `excerpt`. Singing gets a synthetic accompaniment with probability 0.12."""
        notes, audio = excerpt.get_notes(), excerpt.read_track()
        if notes is None:
            raise ModelError(f"music={self.music!r} requires recordings with notes, but one has only a contour")
        if not notes.has_fractional_pitches:
            return self._mix_second_excerpt(rng, notes, audio) if self.music == "recitals" else (notes, audio)
        notes = _clamp_onsets(notes)
        if rng.random() < 0.12:
            backing_notes, backing_audio = (self._render_piano if rng.random() < 0.5 else self._render_chords)(
                rng, index
            )
            # Velocity 0 means unknown: the gain changes below.
            backing_notes = backing_notes.replace(velocity=0 * backing_notes.velocity)
            notes = NoteArray.concatenate([notes, backing_notes])
            audio = audio + backing_audio * (sample_gain(rng, -12, 0) / compute_rms(backing_audio))
        return notes, audio

    def _mix_second_excerpt(self, rng: Generator, notes: NoteArray, audio: np.ndarray) -> Performance:
        """With probability 0.5, add a second excerpt to `notes` and `audio`, to increase the note density."""
        set_names = self.recording_fractions.keys()
        other_excerpt = self.sample_excerpt(rng, {name: 0.5 / len(set_names) for name in set_names})
        if other_excerpt is None or (other_notes := other_excerpt.get_notes()) is None:
            return notes, audio
        return NoteArray.concatenate([notes, other_notes]), audio + other_excerpt.read_track() * sample_gain(rng, -8, 0)

    def _render_piano(self, rng: Generator, index: int) -> Performance:
        piano = self._sample_piano(rng, index)
        is_monophonic = self.music == "lines" or rng.random() < 0.14
        if self.music == "recitals" and not is_monophonic:
            notes = polyphonic.compose_recital(rng, self.seconds, self.pack.note_sequences, self.pack.musical_scores)
        else:
            compose = monophonic.compose_line if is_monophonic else polyphonic.compose_piano
            notes = compose(rng, self.seconds, self.pack.note_sequences)
        return self._render_piano_part(rng, piano, notes)

    def _render_piano_part(self, rng: Generator, piano: Piano, notes: NoteArray) -> Performance:
        notes = self._trim_notes(notes, get_max_duration(notes.pitch))
        return notes, piano.render(rng, notes, PRE_ROLL_START, PRE_ROLL + self.length)

    def _render_chords(self, rng: Generator, index: int) -> Performance:
        """Render strummed chords on a pooled instrument for clip `index`, distorted with probability 0.26."""
        prefer_decay, is_distorted = rng.random() < 0.65, rng.random() < 0.26
        instruments = (self._sample_instrument(rng, index) for _ in range(12))
        instrument = min(instruments, key=lambda candidate: (candidate.is_voice, candidate.has_decay != prefer_decay))
        use_power_chords = is_distorted and rng.random() < 0.8
        notes = polyphonic.compose_strumming(rng, self.seconds, instrument.pitch_range, use_power_chords)
        notes, audio = self._render_part(rng, instrument, monophonic.fit_to_clip(rng, notes, self.seconds))
        return notes, apply_distortion(rng, audio) if is_distorted else audio

    def _render_ensemble(self, rng: Generator, index: int) -> Performance:
        part_count = 1 if self.music == "lines" else rng.choice([1, 2, 3, 4], p=[0.45, 0.12, 0.11, 0.32])
        instruments = [self._sample_instrument(rng, index) for _ in range(part_count)]
        lines = polyphonic.compose_parts(rng, self.seconds, [instrument.pitch_range for instrument in instruments])
        stems = [self._render_part(rng, *part) for part in zip(instruments, self._fit_parts(rng, lines), strict=True)]
        notes, audio = NoteArray.concatenate(notes for notes, _ in stems), np.sum([s for _, s in stems], axis=0)
        is_distorted = part_count == 1 and not instruments[0].is_voice and rng.random() < 0.04
        return notes, apply_distortion(rng, audio) if is_distorted else audio

    def _fit_parts(self, rng: Generator, parts: Sequence[NoteArray]) -> list[NoteArray]:
        """Fit `parts` to the clip together, so that they stay synchronised and no two overlap on a pitch."""
        notes = NoteArray.concatenate(part.replace(part=np.full(len(part), i)) for i, part in enumerate(parts))
        notes = monophonic.fit_to_clip(rng, notes, self.seconds)
        return [notes[notes.part == part_index] for part_index in range(len(parts))]

    def _render_part(
        self, rng: Generator, instrument: LineInstrument, notes: NoteArray, string_bend_probability: float = 0
    ) -> Performance:
        notes = instrument.detune_notes(rng, self._trim_notes(notes, instrument.max_duration))
        audio = instrument.render(
            rng, notes, PRE_ROLL_START, PRE_ROLL + self.length, string_bend_probability=string_bend_probability
        )
        return notes if instrument.has_decay else _clamp_onsets(notes), audio

    def _trim_notes(self, notes: NoteArray, max_duration: np.ndarray | float) -> NoteArray:
        """Limit `notes` to `max_duration` seconds, and drop those with an offset at or before 2 * PRE_ROLL_START."""
        notes = notes.replace(offset=np.minimum(notes.offset, self.seconds + 0.2)).limit_durations(max_duration)
        return notes[notes.offset > 2 * PRE_ROLL_START]

    def _create_piano(self, index: int) -> Piano:
        rng = np.random.default_rng((self.seed, 1, index))
        banks = list(self.pack.pianos.values())
        use_bank = banks and rng.random() >= MODELLED_PIANO_PROBABILITY
        return Piano((self.seed, 2, index), sample_item(rng, banks) if use_bank else None)

    def _create_instrument(self, index: int) -> LineInstrument:
        rng, seed = np.random.default_rng((self.seed, 3, index)), (self.seed, 4, index)
        if self.instrument:
            return LineInstrument(seed, self.instrument)
        banks = list(self.pack.instruments.values())
        if banks and rng.random() >= MODELLED_INSTRUMENT_PROBABILITY:
            return LineInstrument(seed, sample_item(rng, banks))
        return LineInstrument(seed, str(rng.choice(list(MODEL_PROBABILITIES), p=list(MODEL_PROBABILITIES.values()))))


def _clamp_onsets(notes: NoteArray) -> NoteArray:
    """Set the negative onsets in `notes` to 0 where the offset exceeds MIN_REMAINING_SECONDS."""
    return notes.replace(onset=np.where((notes.onset < 0) & (notes.offset > MIN_REMAINING_SECONDS), 0, notes.onset))


def _apply_fade_and_padding(rng: Generator, audio: np.ndarray, notes: NoteArray) -> Clip:
    """Randomly fade in `audio` and prepend digital silence to it, and shift `notes` to match."""
    # Notes from before the clip always fade in: otherwise the model would learn that an abrupt start is not an onset.
    if np.any(notes.onset < 0) or rng.random() < 0.3:
        first_onset = notes.onset[notes.onset > 0].min(initial=1.0)
        fade_region = audio[: int(min(rng.uniform(0.03, 0.1), first_onset + 0.01) * SAMPLE_RATE)]
        fade_region *= np.linspace(0, 1, len(fade_region))
    padding_samples = int(0.2 * rng.random() ** 2 * len(audio)) if rng.random() < 0.35 else 0
    delay_seconds = padding_samples / SAMPLE_RATE
    notes = notes.replace(onset=notes.onset + delay_seconds * (notes.onset >= 0), offset=notes.offset + delay_seconds)
    notes = notes[np.argsort(notes.onset, kind="stable")].crop(0, len(audio) / SAMPLE_RATE)
    return Clip(np.pad(audio, (padding_samples, 0))[: len(audio)], Annotations(notes))
