"""Renders a band in a random style, or adds drums and a bass to a real recording."""

from dataclasses import replace

import numpy as np
from numpy.random import Generator

from keras_notes.core.constants import SAMPLE_RATE
from keras_notes.core.errors import ModelError
from keras_notes.core.note_array import NoteArray
from keras_notes.synthesis.bands import drums
from keras_notes.synthesis.bands.drums import POSITION, ROLE, VELOCITY
from keras_notes.synthesis.bands.harmony import sample_harmony, sample_song_excerpt
from keras_notes.synthesis.bands.material import DRUM_ROLES, ROLE_INDICES, BandMaterial
from keras_notes.synthesis.bands.mixing import Performance, Stem, apply_echo
from keras_notes.synthesis.bands.parts import Arrangement
from keras_notes.synthesis.bands.sampler import Sampler
from keras_notes.synthesis.bands.styles import STYLES, Style
from keras_notes.synthesis.bands.timeline import SWINGS, Timeline, sample_beat_times, sample_name
from keras_notes.synthesis.clips import Excerpt
from keras_notes.synthesis.effects import PRE_ROLL
from keras_notes.synthesis.signals import (
    compute_rms,
    db_to_amplitude,
    interpolate_linear,
    sample_item,
    sample_log_uniform,
    sample_weighted_item,
)

MIN_LABELLED_VELOCITY = 22
LABEL_KEYS = np.array([role.label_key for role in DRUM_ROLES.values()])
STYLE_WEIGHTS = np.array([style.weight for style in STYLES.values()])


class BandRenderer:
    """Renders performances of `sample_count` samples. `is_machine` selects a drum machine with exact timing."""

    def __init__(self, material: BandMaterial, sampler: Sampler, sample_count: int) -> None:
        self._material = material
        self._sampler = sampler
        self._sample_count = sample_count
        self._seconds = sample_count / SAMPLE_RATE

    def render_band(self, rng: Generator) -> Performance:
        style = sample_weighted_item(rng, list(STYLES.values()), STYLE_WEIGHTS)
        is_machine, beats_per_bar = rng.random() < style.machine_probability, sample_item(rng, style.beats_per_bar)
        tempo = np.exp(np.interp(rng.beta(1.6, 1.6), [0, 1], np.log(style.tempo)))
        beat_times = sample_beat_times(rng, tempo, beats_per_bar, self._seconds, is_machine or rng.random() < 0.2)
        swing_beats, min_ratio, max_ratio = SWINGS[sample_name(rng, style.swings)]
        timeline = Timeline(beat_times, beats_per_bar, swing_beats, rng.uniform(min_ratio, max_ratio))
        has_drums = rng.random() < 0.92 * style.drum_probability
        timeline, hits = self._compose_drums(rng, style, timeline, is_machine)
        stems = []
        if not has_drums or rng.random() > 0.04:
            arrangement = self._sample_arrangement(rng, style, timeline, hits)
            stems = self._render_pitched_parts(rng, style, arrangement, is_machine, has_drums)
        performance = Performance(stems, timeline.to_beat_grid()[:-1])
        return self._add_drums(rng, performance, style, timeline, hits, is_machine) if has_drums else performance

    def accompany_recording(self, rng: Generator, excerpt: Excerpt) -> Performance:
        """Return `excerpt` as a performance. If its bars have four beats, add drums with probability 0.5.

        Half of the performances with drums also get a bass.
        """
        if (beats := excerpt.get_beats()) is None:
            raise ModelError('music="bands" needs recordings with beat labels, but one has no NAME.beats.csv')
        performance = Performance([Stem(excerpt.read_track()[PRE_ROLL:], 0)], beats, reverb_db=(-30, -5))
        downbeat_indices = np.flatnonzero(beats.is_downbeat)
        if rng.random() < 0.5 or len(downbeat_indices) < 2 or np.any(np.diff(downbeat_indices) != 4):
            return performance
        timeline = Timeline(beats.times[downbeat_indices[0] : downbeat_indices[-1] + 1], 4)
        style = STYLES["ballad" if timeline.tempo < 85 else sample_name(rng, "pop rock funk country")]
        timeline, hits = self._compose_drums(rng, style, timeline, is_machine=False)
        if rng.random() < 0.5:
            notes = self._sample_arrangement(rng, style, timeline, hits).compose_bass(
                rng, sample_item(rng, style.basses)
            )
            audio = self._sampler.render_part(rng, "bass", _perform_notes(rng, notes, timeline, 0.008))
            performance.stems.append(Stem(audio, rng.uniform(-8, 0), -12))
        return self._add_drums(rng, performance, style, timeline, hits, is_machine=False)

    def _compose_drums(
        self, rng: Generator, style: Style, timeline: Timeline, is_machine: bool
    ) -> tuple[Timeline, np.ndarray]:
        """Return `timeline` with the drummer's swing, and drum hits in `style` with that swing applied."""
        is_recorded = rng.random() < (0.15 if is_machine else 0.55)
        if is_recorded and (groove := drums.sample_groove(rng, self._material.grooves, style, timeline)):
            hits = drums.crop_groove(rng, groove, timeline.beat_count)
            swing_beats, swing_ratio = drums.measure_swing(hits)
            timeline = replace(timeline, swing_beats=swing_beats, swing_ratio=swing_ratio)
        else:
            hits = drums.compose_hits(rng, style, timeline, is_machine)
            jitter_beats = rng.normal(0, 0 if is_machine else rng.uniform(0.003, 0.02), len(hits))
            hits[:, POSITION] = timeline.apply_swing(hits[:, POSITION]) + jitter_beats
        hits = drums.vary_roles(rng, hits)
        if rng.random() < 0.3:
            percussion_hits = drums.compose_percussion(rng, timeline)
            percussion_hits[:, POSITION] = timeline.apply_swing(percussion_hits[:, POSITION])
            hits = np.r_[hits, percussion_hits]
        return timeline, hits

    def _add_drums(
        self,
        rng: Generator,
        performance: Performance,
        style: Style,
        timeline: Timeline,
        hits: np.ndarray,
        is_machine: bool,
    ) -> Performance:
        if performance.stems:
            hits = hits[_sample_activity_mask(rng, timeline, hits[:, POSITION], 0.15)]
        hits = np.c_[timeline.positions_to_seconds(hits[:, POSITION]), hits[:, 1:]]
        audio = drums.render_hits(rng, hits, self._material.drum_samples, self._sample_count, is_machine)
        if rng.random() < 0.3:
            audio = np.tanh(audio * float(1 / (compute_rms(audio) * rng.uniform(1.5, 6))))
        pitched_db = 10 * np.log10(sum(db_to_amplitude(2 * stem.level_db) for stem in performance.stems) + 1e-3)
        stem = Stem(audio, pitched_db + rng.uniform(*style.drum_level_db), rng.uniform(-10, 2))
        label_rows = np.c_[hits[:, POSITION], LABEL_KEYS[hits[:, ROLE].astype(int)], hits[:, VELOCITY].clip(max=127)]
        label_rows = label_rows[(label_rows[:, 1] > 0) & (hits[:, VELOCITY] >= MIN_LABELLED_VELOCITY)]
        return performance._replace(stems=[*performance.stems, stem], drum_hits=label_rows)

    def _sample_arrangement(self, rng: Generator, style: Style, timeline: Timeline, hits: np.ndarray) -> Arrangement:
        song, harmony_kind = sample_song_excerpt(rng, self._material.songs, timeline), sample_name(rng, style.harmonies)
        chords = song.chords if harmony_kind == "song" else sample_harmony(rng, harmony_kind, timeline)
        slot_positions = np.arange(0, timeline.beat_count, 0.25)
        kick_positions = hits[hits[:, ROLE] == ROLE_INDICES["kick"], POSITION]
        kick_slot_indices = np.unique(
            abs(timeline.apply_swing(slot_positions) - kick_positions[:, None]).argmin(axis=1)
        )
        even_beats = np.arange(0, timeline.beat_count, 2 if timeline.beats_per_bar == 4 else timeline.beats_per_bar)
        is_anticipated = np.resize(np.r_[False, rng.random(3) < 0.5], len(even_beats)) & (rng.random() < 0.25)
        return Arrangement(timeline, chords, song, slot_positions[kick_slot_indices], even_beats[is_anticipated])

    def _render_pitched_parts(
        self, rng: Generator, style: Style, arrangement: Arrangement, is_machine: bool, has_drums: bool
    ) -> list[Stem]:
        timeline, stems = arrangement.timeline, []
        jitter_seconds = 0.001 if is_machine else rng.uniform(0.003, 0.016)

        def add_part(group: str, notes: NoteArray, level_db: float, jitter: float, rest_probability: float) -> None:
            notes = notes[_sample_activity_mask(rng, timeline, notes.onset, rest_probability)]
            audio = self._sampler.render_part(rng, group, _perform_notes(rng, notes, timeline, jitter))
            if group != "bass" and rng.random() < 0.1:
                audio = apply_echo(rng, audio, rng.choice([0.25, 0.5, 0.75, rng.uniform(0.2, 1)]) * 60 / timeline.tempo)
            stems.append(Stem(audio, level_db, -12 if group == "bass" else rng.uniform(-4, 4), group == "distorted"))

        is_unaccompanied = not has_drums and rng.random() < 0.1
        for index in range(0 if is_unaccompanied else rng.choice([1, 1, 2, 2, 3])):
            pattern = sample_item(rng, style.chords)
            group, notes = sample_name(rng, pattern.instruments), arrangement.compose_chords(rng, pattern)
            level_db = rng.uniform(-9, 0) + 4 * (group == "distorted")
            add_part(group, notes, level_db, jitter_seconds, 0.3 if index else 0.1 * has_drums)
        if not is_unaccompanied and rng.random() < (0.92 if has_drums else 0.55):
            notes = arrangement.compose_bass(rng, sample_item(rng, style.basses))
            add_part("bass", notes, rng.uniform(-9, 3), jitter_seconds, 0.12)
        for index in range(rng.choice([1, 1, 1, 2])):
            if (lead_name := sample_name(rng, "voice wind piano" if is_unaccompanied else style.leads)) == "none":
                continue
            lead_kind = lead_name if lead_name in ("rap", "solo") else sample_name(rng, "melody melody melody solo")
            lead_kind = "solo" if lead_name == "distorted" else lead_kind
            group = sample_name(rng, "wind wind piano guitar") if lead_name == "solo" else lead_name
            notes = arrangement.compose_lead(
                rng, lead_kind, rng.uniform(48, 58) if lead_kind == "rap" else rng.uniform(54, 72)
            )
            level_db, lead_jitter_seconds = rng.uniform(-4, 7) - 5 * index, sample_log_uniform(rng, 0.008, 0.04)
            add_part(group, notes, level_db, lead_jitter_seconds, 0.3 * (not is_unaccompanied))
        if rng.random() < 0.3:  # modulated noise, which masks quiet onsets as a dense mix does
            shaped_noise = (rng.random(self._sample_count, np.float32) - 0.5).cumsum()
            shaped_noise -= np.pad(shaped_noise, (int(rng.integers(1, 6)), 0))[: len(shaped_noise)]
            noise_gains = db_to_amplitude(rng.normal(0, 3, int(self._seconds * rng.uniform(1, 8)) + 2))
            stems.append(Stem(shaped_noise * interpolate_linear(noise_gains, len(shaped_noise)), rng.uniform(-28, -9)))
        return stems


def _sample_activity_mask(
    rng: Generator, timeline: Timeline, positions: np.ndarray, rest_probability: float
) -> np.ndarray:
    """Return a mask of the `positions` at which a part plays. With `rest_probability`, it rests for some bars."""
    section_beats = timeline.beats_per_bar * rng.choice([1, 2, 4, 4])
    is_playing = rng.random(timeline.beat_count // section_beats + 2) < (0.65 if rng.random() < rest_probability else 1)
    return is_playing[((positions + 0.1) // section_beats).astype(int).clip(0, len(is_playing) - 1)]


def _perform_notes(rng: Generator, notes: NoteArray, timeline: Timeline, jitter_seconds: float) -> NoteArray:
    """Convert `notes` from beats to seconds on `timeline`, with swing and per-chord jitter of `jitter_seconds`."""
    slot_indices = (notes.onset * 8).round().astype(int)
    timing_errors = rng.normal(rng.normal(0, 0.5 * jitter_seconds), jitter_seconds, 8 * timeline.beat_count + 1)
    timing_errors = timing_errors.take(slot_indices, mode="wrap")
    onsets, offsets = (timeline.positions_to_seconds(timeline.apply_swing(x)) for x in (notes.onset, notes.offset))
    return notes.replace(onset=onsets + timing_errors, offset=offsets + timing_errors)
