"""Fit zoo/_songs/piano.npz, which tells the notes of a solo piano from those of other instruments and of bands.

usage: python scripts/fit_piano_detection.py SOUNDS_DIRECTORY CLIPS_DIRECTORY

SOUNDS_DIRECTORY is the pack of `polyphonic`, with the recordings "goldberg" and "guitar". CLIPS_DIRECTORY is the
output of `render_part_clips.py`.
"""

import sys
from pathlib import Path

import numpy as np
import soundfile
from mlp_training import fit_layers, save_layers

from keras_notes.analysis.mlp import sigmoid
from keras_notes.analysis.piano_detection import POST_SAMPLES, extract_features, slice_segment
from keras_notes.core.constants import SAMPLE_RATE
from keras_notes.core.contour import midi_to_hz
from keras_notes.synthesis.arrangement_clips import ArrangementClipGenerator
from keras_notes.synthesis.chord_clips import ChordClipGenerator
from keras_notes.synthesis.pack import Pack

SEED, CLIP_SAMPLES = 0, 3 * SAMPLE_RATE
CLIP_COUNTS = 1500, 700  # of other instruments, and of pianos
STEADY_CLIP_COUNT = 150
INDEX_STEP = 3  # between clip indices; the generators replace their instruments as the index grows
NOTES_PER_CLIP, NOTES_PER_PART_CLIP = 10, 16
HIDDEN_SIZES, STEP_COUNT, BATCH_SIZE, WEIGHT_DECAY, INPUT_NOISE = (96, 48), 4000, 256, 0.15, 0.25


class NonPianoClipGenerator(ArrangementClipGenerator):
    """Has a piano only within a band or under a singer."""

    def _render_piano(self, rng, index):
        return self._render_ensemble(rng, index)


def sample_features(rng, audio, onsets, pitches, max_count):
    """Return the features of up to `max_count` notes, whose onsets get a transcriber's timing errors."""
    positions = ((onsets + rng.normal(0, 0.008, len(onsets))) * SAMPLE_RATE).astype(int)
    indices = rng.permutation(np.flatnonzero((positions > 0) & (positions <= len(audio) - POST_SAMPLES)))[:max_count]
    segments = [slice_segment(audio, position) for position in positions[indices]]
    return [extract_features(np.stack(segments), pitches[indices].round())] if segments else []


def collect_features(rng, sounds_directory, clips_directory):
    """Return the features of other instruments' notes, and those of a solo piano's."""
    pack = Pack.load(sounds_directory, "arrangements", ("goldberg", "guitar"))
    generators = (
        NonPianoClipGenerator(pack, CLIP_SAMPLES, SEED, "arrangements", recording_fractions={"guitar": 0.3}),
        ChordClipGenerator(pack, CLIP_SAMPLES, SEED, "recitals", recording_fractions={"goldberg": 0.15}),
    )
    features = [], []
    for generator, clip_count, class_features in zip(generators, CLIP_COUNTS, features, strict=True):
        for clip in map(generator.generate_clip, range(0, INDEX_STEP * clip_count, INDEX_STEP)):
            notes = clip.annotations.notes
            class_features += sample_features(rng, clip.audio, notes.onset, notes.pitch, NOTES_PER_CLIP)
    for path in sorted(clips_directory.glob("*.flac")):
        lineup, rows = path.stem.partition("_")[2], np.load(path.with_suffix(".npy"))
        if lineup in ("band", "backing", "piano"):  # any other lineup may be a piano
            audio = soundfile.read(path, dtype="float32")[0]
            features[lineup == "piano"].extend(sample_features(rng, audio, rows[:, 0], rows[:, 2], NOTES_PER_PART_CLIP))
    return [np.concatenate(class_features) for class_features in features]


def collect_steady_features(rng):
    """Return the features of overlapping electronic tones with abrupt onsets and no decay."""
    seconds, features = np.arange(3 * SAMPLE_RATE // 2, dtype=np.float32) / SAMPLE_RATE, []
    for _ in range(STEADY_CLIP_COUNT):
        onsets, pitches = rng.choice(rng.uniform(0.05, 1, 4), 4), rng.integers(36, 72) + rng.choice(24, 4, False)
        levels = np.arange(1, rng.integers(2, 10)) ** -rng.uniform(0.5, 2)
        audio, attack_seconds = np.zeros_like(seconds), 0.03 * rng.random() ** 2 + 1e-4
        for onset, f0_hz in zip(onsets.tolist(), midi_to_hz(pitches).tolist(), strict=True):
            tone = sum(level * np.sin(2 * np.pi * k * f0_hz * seconds) for k, level in enumerate(levels.tolist(), 1))
            audio += tone * ((seconds - onset) / attack_seconds).clip(0, 1)
        features += sample_features(rng, audio, onsets, pitches, NOTES_PER_CLIP)
    return np.concatenate(features)


def fit_classifier(rng, features):
    labels = np.repeat([0, 1], BATCH_SIZE // 2)[:, None]

    def sample_batch():
        batch = np.concatenate([rows[rng.integers(len(rows), size=BATCH_SIZE // 2)] for rows in features])
        batch += INPUT_NOISE * rng.standard_normal(batch.shape, np.float32)
        return batch, lambda logits: (sigmoid(logits) - labels) / BATCH_SIZE

    return fit_layers(rng, (features[0].shape[1], *HIDDEN_SIZES, 1), STEP_COUNT, sample_batch, WEIGHT_DECAY)


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    features = collect_features(np.random.default_rng(SEED), Path(sys.argv[1]), Path(sys.argv[2]))
    features[0] = np.r_[features[0], collect_steady_features(np.random.default_rng(SEED))]
    save_layers("piano", fit_classifier(np.random.default_rng(SEED), features))
