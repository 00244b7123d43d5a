"""A band's drums: hits from a recorded groove or a pattern, and their rendering on a random kit."""

import re
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.random import Generator

from keras_notes.core.constants import SAMPLE_RATE
from keras_notes.synthesis.bands.material import DRUM_ROLES, ROLE_INDICES, Groove
from keras_notes.synthesis.bands.styles import PERCUSSION_PATTERNS, Style
from keras_notes.synthesis.bands.timeline import Timeline, sample_pattern
from keras_notes.synthesis.signals import (
    compute_rms,
    db_to_amplitude,
    mix_into,
    sample_item,
    sample_log_uniform,
    sample_weighted_item,
)

# The columns of a table of hits. Each variant of a role has its own sample.
POSITION, ROLE, VELOCITY, VARIANT = range(4)
HAT_ROLES = [ROLE_INDICES[name] for name in ("closed_hat", "pedal_hat", "open_hat")]
ROLE_CHANGES = (  # roles, the role that replaces them (or none), and the probability
    ("closed_hat open_hat pedal_hat", "none", 0.12),
    ("closed_hat open_hat", "ride", 0.07),
    ("closed_hat open_hat", "percussion", 0.05),
    ("pedal_hat", "none", 0.3),
    ("ride", "closed_hat", 0.1),
    ("kick", "none", 0.08),
    ("snare side_stick clap", "none", 0.04),
)
MAX_GROOVE_TEMPO_RATIO = 1.2
ATTACK_SAMPLES = 800  # over which a hit's level is measured


def sample_groove(rng: Generator, grooves: Sequence[Groove], style: Style, timeline: Timeline) -> Groove | None:
    candidates = [
        groove
        for groove in grooves
        if style.grooves
        and groove.beats_per_bar == timeline.beats_per_bar
        and 1 / MAX_GROOVE_TEMPO_RATIO < groove.tempo / timeline.tempo < MAX_GROOVE_TEMPO_RATIO
        and re.search(style.grooves, groove.style)
    ]
    if len(candidates) < 2:
        return None
    weights = np.sqrt([groove.hits[-1, POSITION] for groove in candidates])
    return sample_weighted_item(rng, candidates, weights)


def crop_groove(rng: Generator, groove: Groove, beat_count: int) -> np.ndarray:
    """Return `beat_count` beats of `groove` from a bar line, looped if needed, minus its median timing offset."""
    hits, beats_per_bar = groove.hits.astype(float), groove.beats_per_bar
    timing_errors = (hits[:, POSITION] + 0.5) % 1 - 0.5
    hits[:, POSITION] -= np.median(np.r_[timing_errors[abs(timing_errors) < 0.125], 0])
    loop_beats = beats_per_bar * max(round(hits[-1, POSITION] / beats_per_bar - 0.2), 1)
    hits = hits[hits[:, POSITION] < loop_beats - 0.1]
    hits = np.concatenate([hits + [loop_beats * index, 0, 0, 0] for index in range(beat_count // loop_beats + 2)])
    hits[:, POSITION] -= beats_per_bar * rng.integers(max(loop_beats - beat_count, 0) // beats_per_bar + 1)
    return hits[(hits[:, POSITION] > -0.1) & (hits[:, POSITION] < beat_count)]


def measure_swing(hits: np.ndarray) -> tuple[float, float]:
    """Estimate the `swing_beats` and `swing_ratio` of a `Timeline` from the positions of `hits`."""
    beat_fractions = hits[:, POSITION] % 1

    def count_hits_near(center: float) -> int:
        return int(np.count_nonzero(abs(beat_fractions - center) < 0.045))

    if count_hits_near(0.66) > count_hits_near(0.5) + 0.5 * count_hits_near(0.75):
        return 1.0, float(np.median(beat_fractions[abs(beat_fractions - 0.66) < 0.09]))
    return (0.5, 0.63) if count_hits_near(0.83) > count_hits_near(0.74) + 2 else (1.0, 0.5)


def compose_hits(rng: Generator, style: Style, timeline: Timeline, is_machine: bool) -> np.ndarray:
    """Sample hits on `timeline` from one of `style.drums`, with fills and crashes at phrase ends, without swing."""
    variation, hit_tables = sample_log_uniform(rng, 0.02, 0.2 if is_machine else 0.8), []
    for role_name, pattern in sample_item(rng, style.drums).items():
        positions, probabilities = sample_pattern(rng, pattern, timeline, variation)
        velocities = 100 + rng.normal(0, 2 if is_machine else 8, len(positions))
        if role_name == "snare":  # the improbable hits are ghost notes
            velocities *= np.where(
                probabilities < 0.5, rng.uniform(0.3, 0.9) * rng.lognormal(0, 0.2, len(positions)), 1
            )
        elif role_name != "kick":
            velocities *= (
                1 - rng.uniform(-0.15, 0.4) * (positions % 1 > 0) - rng.uniform(0, 0.25) * (positions % 0.5 > 0)
            )
        hit_tables.append(_build_hits(positions, role_name, velocities))
    hits = np.concatenate(hit_tables)
    phrase_beats = timeline.beats_per_bar * rng.choice([2, 4, 4, 8])
    for end_beat in range(phrase_beats, timeline.beat_count, phrase_beats):
        if rng.random() < (0.15 if is_machine else 0.5):
            positions = np.arange(
                end_beat - rng.choice([1, 1, 2, 2, 4]), end_beat, 0.5 if timeline.tempo > 165 else 0.25
            )
            positions = positions[rng.random(len(positions)) < rng.uniform(0.6, 1)]
            is_replaced = np.isin(hits[:, POSITION], positions) & (hits[:, ROLE] != ROLE_INDICES["kick"])
            fill_hits = _build_hits(positions, "tom", rng.normal(90, 12, len(positions)))
            fill_hits[:, VARIANT] = np.sort(rng.integers(3, size=len(fill_hits)))
            fill_hits[: rng.integers(len(fill_hits) + 1), [ROLE, VARIANT]] = ROLE_INDICES["snare"], 0
            hits = np.r_[hits[~is_replaced], fill_hits]
        if rng.random() < (0.25 if is_machine else 0.6):
            hits = np.r_[hits, [(end_beat, ROLE_INDICES["crash"], 110, 1)]]
    return hits


def vary_roles(rng: Generator, hits: np.ndarray) -> np.ndarray:
    """Drop or replace roles in `hits` by ROLE_CHANGES, so that the model can't infer a drum from its pattern."""
    role_indices = hits[:, ROLE].astype(int)
    role_mapping = np.arange(len(DRUM_ROLES))
    for role_names, replacement, probability in ROLE_CHANGES:
        if rng.random() < probability:
            role_mapping[[ROLE_INDICES[name] for name in role_names.split()]] = ROLE_INDICES.get(replacement, -1)
    new_hits = np.c_[hits[:, POSITION], role_mapping[role_indices], hits[:, VELOCITY:]]
    is_masked = (role_indices == ROLE_INDICES["kick"]) & (hits[:, VELOCITY] < 35)  # inaudible under a bass
    return new_hits[(role_mapping[role_indices] >= 0) & ~is_masked]


def compose_percussion(rng: Generator, timeline: Timeline) -> np.ndarray:
    positions, _ = sample_pattern(rng, sample_item(rng, PERCUSSION_PATTERNS), timeline, 0.2)
    slot_indices = (4 * positions).astype(int)
    hits = _build_hits(
        positions, "percussion", rng.uniform(55, 110, 4)[slot_indices % 4] + rng.normal(0, 6, len(slot_indices))
    )
    hits[:, VARIANT] = 1 + rng.integers(rng.choice([1, 1, 3]), size=16)[slot_indices % 16]
    return hits


def _build_hits(positions: np.ndarray, role: str, velocities: np.ndarray) -> np.ndarray:
    return np.c_[positions, np.full(len(positions), ROLE_INDICES[role]), velocities, 0 * positions]


def render_hits(
    rng: Generator, hits: np.ndarray, samples: Mapping[str, list[np.ndarray]], sample_count: int, is_machine: bool
) -> np.ndarray:
    """Render `hits`, whose positions are in seconds, to `sample_count` samples on a random kit from `samples`."""
    audio, velocity_exponent = np.zeros(sample_count, np.float32), rng.uniform(0.8, 1.9)
    start_samples = (hits[:, POSITION] * SAMPLE_RATE).astype(int)
    hat_starts = np.r_[
        np.sort(start_samples[np.isin(hits[:, ROLE], HAT_ROLES)]), start_samples.max(initial=0) + sample_count
    ]
    for role_index, (role_name, role) in enumerate(DRUM_ROLES.items()):
        has_role, level_db = hits[:, ROLE] == role_index, rng.uniform(*role.level_db)
        variants = hits[:, VARIANT] * (role_name in ("tom", "crash", "ride", "percussion"))
        for variant in np.unique(variants[has_role]):
            has_variant = has_role & (variants == variant)
            hit_audio = _sample_hit(rng, role_name, samples.get(role_name, []), is_machine)
            timbres = [hit_audio, hit_audio, hit_audio]  # two that alternate at random, and that of a soft hit
            if not is_machine and role_name in ("snare", "closed_hat", "ride"):
                other_hit_audio = np.resize(
                    np.r_[_sample_hit(rng, role_name, samples.get(role_name, []), False), 0 * hit_audio], len(hit_audio)
                )
                timbres = [
                    hit_audio,
                    0.85 * hit_audio + 0.5 * other_hit_audio,
                    0.5 * hit_audio + 0.85 * other_hit_audio,
                ]
            gains = db_to_amplitude(level_db) * (hits[has_variant, VELOCITY].clip(1) / 100) ** velocity_exponent
            for start_sample, velocity, hit_gain in zip(
                start_samples[has_variant], hits[has_variant, VELOCITY], gains.tolist(), strict=True
            ):
                end_sample = (
                    hat_starts[np.searchsorted(hat_starts, start_sample + 400)] + 200
                    if role_name == "open_hat"
                    else sample_count
                )
                timbre = timbres[2 if velocity < 55 else start_sample % 2]
                mix_into(audio, timbre[: max(end_sample - start_sample, 0)] * hit_gain, start_sample)
    return audio


def _sample_hit(rng: Generator, role: str, samples: list[np.ndarray], is_machine: bool) -> np.ndarray:
    """Mix one or two of `samples` or synthetic hits for `role`, with random pitch, decay and treble boost.

    The result has an RMS of 1 over its first ATTACK_SAMPLES samples.
    """
    hit = np.zeros(2 * SAMPLE_RATE, np.float32)
    for _ in range(rng.choice([1, 1, 2])):
        is_modelled = not samples or (
            role in ("kick", "snare", "clap", "closed_hat") and rng.random() < 0.08 + 0.3 * is_machine
        )
        layer = _synthesize_hit(rng, role) if is_modelled else sample_item(rng, samples)
        speed = 2 ** rng.normal(0, 0.17)
        layer = layer if is_modelled else np.interp(np.arange(0, len(layer), speed), np.arange(len(layer)), layer)
        mix_into(hit, layer * (rng.uniform(0.4, 1) / compute_rms(layer[:ATTACK_SAMPLES])), 0)
    decay_samples = SAMPLE_RATE * sample_log_uniform(rng, 0.3 if role in ("crash", "ride", "open_hat") else 0.05, 4)
    hit = hit[: min(int(6 * decay_samples), np.flatnonzero(hit)[-1] + 2)]
    hit *= np.exp(np.arange(len(hit), dtype=np.float32) * float(-1 / decay_samples))
    if role in ("snare", "clap") and rng.random() < 0.25:  # a gated reverberation, or the sweep of a brush
        envelope = np.linspace(1, 0, int(rng.integers(1500, 7000))) ** rng.uniform(0.3, 3)
        reverb_tail = np.convolve(rng.standard_normal(len(envelope)), hit[:160], "same") * envelope
        hit = np.pad(hit, (0, max(len(reverb_tail) - len(hit), 0)))
        mix_into(
            hit,
            reverb_tail
            * (
                sample_log_uniform(rng, 0.2, 2)
                * compute_rms(hit[:ATTACK_SAMPLES])
                / compute_rms(reverb_tail[:ATTACK_SAMPLES])
            ),
            0,
        )
    if rng.random() < 0.5:  # a treble boost, which adds a click to a kick
        hit[1:] += np.diff(hit) * float(sample_log_uniform(rng, 0.5, 20 if role in ("kick", "tom") else 3))
    if rng.random() < 0.3:
        hit = np.tanh(hit * float(rng.uniform(1, 5) / abs(hit).max()))
    return hit / compute_rms(hit[:ATTACK_SAMPLES])


def _synthesize_hit(rng: Generator, role: str) -> np.ndarray:
    """Synthesise an analogue drum machine's hit for `role`: a downward sine sweep and a noise burst."""
    times = np.arange(SAMPLE_RATE // 2) / SAMPLE_RATE
    noise = rng.standard_normal(len(times) + 1)
    if role not in ("kick", "snare", "clap", "tom"):
        return np.diff(noise, 2, prepend=0) * np.exp(-times / sample_log_uniform(rng, 0.008, 0.05))
    is_low_pitched = role in ("kick", "tom")
    frequency_hz = rng.uniform(40, 70) if role == "kick" else rng.uniform(140, 260)
    frequency_ratios = 1 + rng.uniform(0.3, 4 if is_low_pitched else 1) * np.exp(
        -times / sample_log_uniform(rng, 0.005, 0.03)
    )
    tone = np.sin(2 * np.pi * np.cumsum(frequency_hz * frequency_ratios) / SAMPLE_RATE)
    tone *= np.exp(-times / sample_log_uniform(rng, 0.02, 0.25 if is_low_pitched else 0.06)) * (role != "clap")
    noise = noise[1:] + rng.uniform(-0.5, 1) * noise[:-1]
    noise *= np.exp(
        -times / (sample_log_uniform(rng, 0.001, 0.01) if is_low_pitched else sample_log_uniform(rng, 0.025, 0.12))
    )
    return (tone + noise * sample_log_uniform(rng, 0.02 if is_low_pitched else 0.2, 0.6)) * np.linspace(
        1, 0, len(times)
    )
