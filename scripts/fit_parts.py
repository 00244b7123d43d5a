"""Fit the MLPs of `analysis/bass.py` and `analysis/parts.py` in zoo/_songs. Each uses the outputs of those before it.

usage: python scripts/fit_parts.py CLIP_DIRECTORY GUITAR_DIRECTORY

CLIP_DIRECTORY is the output of `render_part_clips.py`. GUITAR_DIRECTORY has NAME_comp.flac and NAME_solo.flac.
"""

import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
import soundfile
from mlp_training import fit_layers, save_layers

from keras_notes.analysis import bass, mlp, part_features, parts
from keras_notes.core.constants import FRAME_RATE, SAMPLE_RATE
from keras_notes.core.contour import Contour
from keras_notes.core.note_array import NoteArray
from keras_notes.inference.probabilities import transcribe_with_probabilities
from keras_notes.runtime.loading import load_graph

SEED, BATCH_SIZE, MAX_CLIP_SECONDS = 0, 256, 10
MELODY, ACCOMPANIMENT, BASS = range(3)
MIN_PART_NOTE_COUNT = 3


class Clip(NamedTuple):
    lineup: str  # a key of `render_part_clips.LINEUPS`, or "comp" or "solo" for a real guitar
    reference: NoteArray  # `voice` is the part; empty for a real guitar
    notes: NoteArray
    frames: np.ndarray  # as `bass.extract_candidates` takes them, without the context
    start_time: float
    melody_notes: NoteArray
    contour: Contour

    def get_part(self, part):
        return self.reference[self.reference.voice == part]


def read_reference(path):
    rows = np.load(path.with_suffix(".npy")) if path.with_suffix(".npy").exists() else np.zeros((0, 4))
    rows = rows[(rows[:, 1] > 0) & (rows[:, 0] < MAX_CLIP_SECONDS)]
    return NoteArray(*rows.T[:3], velocity=np.zeros(len(rows)), voice=rows[:, 3])


def transcribe_clip(path):
    samples = soundfile.read(path, MAX_CLIP_SECONDS * SAMPLE_RATE, dtype="float32")[0]
    notes, frame_output = transcribe_with_probabilities(load_graph("polyphonic"), samples)
    melody_notes, _ = transcribe_with_probabilities(load_graph("melody"), samples)
    activations, lineup = np.stack([frame_output.onset, frame_output.sounding], axis=1), path.stem.rpartition("_")[2]
    return Clip(
        lineup,
        read_reference(path),
        notes.array,
        activations,
        frame_output.times[0],
        melody_notes.array,
        melody_notes.contour,
    )


def fit_classifier(name, examples, hidden_sizes, step_count, weight_decay):
    """Train and save the MLP `name` on `examples`, pairs of features and binary targets. NaN targets are masked."""
    rng = np.random.default_rng(SEED)
    features, targets = (np.concatenate(column, dtype=np.float32) for column in zip(*examples, strict=True))
    targets = targets.reshape(len(targets), -1)

    def sample_batch():
        row_indices = rng.integers(len(features), size=BATCH_SIZE)
        return features[row_indices], lambda logits: np.nan_to_num(mlp.sigmoid(logits) - targets[row_indices])

    layer_sizes = features.shape[1], *hidden_sizes, targets.shape[1]
    save_layers(name, fit_layers(rng, layer_sizes, step_count, sample_batch, weight_decay))
    mlp.load_layers.cache_clear()


def label_bass(candidates, clip):
    """Return a mask of the `candidates` that are nearest to a reference bass note of `clip`."""
    return np.isin(np.arange(len(candidates)), part_features.find_same_notes(clip.get_part(BASS), candidates))


def is_sounding(notes, reference, tolerance_semitones):
    """Return a mask of the `notes` within `tolerance_semitones` of an active `reference` note.

    Each note is tested at its midpoint or 0.1 s after its onset, whichever is earlier.
    """
    times = notes.onset + np.minimum((notes.offset - notes.onset) / 2, 0.1)
    indices, other_indices = part_features.find_pairs(times, reference.onset - 0.05, reference.offset + 0.1)
    is_near = abs(notes.pitch[indices] - reference.pitch[other_indices]) <= tolerance_semitones
    return np.isin(np.arange(len(notes)), indices[is_near])


def label_melody(clip):
    return is_sounding(clip.melody_notes, clip.get_part(MELODY), 2) | (clip.lineup == "solo")


def label_accompaniment(clip):
    return is_sounding(clip.notes, clip.get_part(ACCOMPANIMENT), 0) | (clip.lineup == "comp")


def label_presence(clip):
    note_counts = np.bincount(clip.reference.voice.astype(int), minlength=3)
    targets = np.where(note_counts >= MIN_PART_NOTE_COUNT, 1, np.where(note_counts, np.nan, 0))
    return targets + [clip.lineup == "solo", clip.lineup == "comp", 0]


def extract_candidates(clip):
    padded_activations = np.pad(clip.frames.astype(np.float32), [(bass.CONTEXT_FRAMES,) * 2, (0, 0), (0, 0)])
    return bass.extract_candidates(padded_activations, clip.start_time - bass.CONTEXT_FRAMES / FRAME_RATE)


def detect_candidates(clip):
    detector = bass.BassDetector(clip.start_time)
    detector.push(clip.frames[:, 0], clip.frames[:, 1])
    return detector.finish().sort_by_onset()


def fit_bass(clips):
    """Train both bass MLPs on `clips`, excluding solo piano, whose left-hand activations resemble a bass's."""
    clips = [clip for clip in clips if clip.lineup != "piano"]
    pairs = zip(clips, map(extract_candidates, clips), strict=True)
    examples = [(features, label_bass(candidates, clip)) for clip, (candidates, features) in pairs]
    fit_classifier("bass_candidates", examples, (64, 32), 4000, 0.5)
    pairs = zip(clips, map(detect_candidates, clips), strict=True)
    examples = [
        (part_features.extract_bass_features(notes, clip.notes), label_bass(notes, clip)) for clip, notes in pairs
    ]
    fit_classifier("bass", examples, (24,), 1500, 0.5)


def fit_other_parts(clips):
    bass_lines = [parts.select_bass_line(detect_candidates(clip), clip.notes) for clip in clips]
    examples = [
        (
            part_features.extract_melody_features(clip.melody_notes, clip.contour, clip.notes, bass_line),
            label_melody(clip),
        )
        for clip, bass_line in zip(clips, bass_lines, strict=True)
        if clip.melody_notes
    ]
    fit_classifier("melody", examples, (24,), 1000, 1.0)
    clip_lines = [
        (clip, parts.score_melody(clip.melody_notes, clip.contour, clip.notes, bass_line), bass_line)
        for clip, bass_line in zip(clips, bass_lines, strict=True)
    ]
    examples = [
        (
            part_features.extract_accompaniment_features(clip.notes, parts.select_melody(melody), bass_line),
            label_accompaniment(clip),
        )
        for clip, melody, bass_line in clip_lines
    ]
    fit_classifier("accompaniment", examples, (24,), 1500, 0.5)
    presence_features = [(clip, parts.extract_presence_features(clip.notes, *pair)) for clip, *pair in clip_lines]
    examples = [(features, np.tile(label_presence(clip), (len(features), 1))) for clip, features in presence_features]
    fit_classifier("presence", examples, (16,), 600, 1.0)


if __name__ == "__main__":
    comping, solos = (sorted(Path(sys.argv[2]).glob(f"*_{kind}.flac")) for kind in ("comp", "solo"))
    all_clips = list(map(transcribe_clip, comping[::4] + solos[::9] + sorted(Path(sys.argv[1]).glob("*.flac"))))
    fit_bass(all_clips)
    fit_other_parts(all_clips)
