"""Fine-tune `lstmp_80_20` on five minutes of another instrument, labelled with untimed note names. Needs fluidsynth.

usage: python benchmarks/untimed_tuning.py [GENERAL_MIDI_PROGRAM]      default: 48, a string ensemble
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pretty_midi
import soundfile

import keras_notes as kn

SOUNDFONT = Path(pretty_midi.__file__).with_name("TimGM6mb.sf2")  # not in any model's training data
SAMPLE_RATE, CLIP_SECONDS = 16000, 6
TRAINING_CLIP_COUNT, TEST_CLIP_COUNT = 50, 20

rng = np.random.default_rng(0)
melodies = []
for start in range(0, (TRAINING_CLIP_COUNT + TEST_CLIP_COUNT) * CLIP_SECONDS, CLIP_SECONDS):
    intervals = rng.choice([0.25, 0.4, 0.4, 0.7], 25)
    onsets = 0.2 + np.cumsum(intervals) - intervals
    pitches = np.clip(rng.integers(62, 82) + np.cumsum(rng.integers(-4, 5, 25)), 57, 88)
    rows = zip(
        start + onsets,
        start + onsets + 0.9 * intervals,
        pitches.tolist(),
        rng.integers(60, 110, 25).tolist(),
        strict=True,
    )
    melodies.append([kn.Note(*row) for row in rows if row[1] < start + CLIP_SECONDS - 0.5])

with tempfile.TemporaryDirectory() as directory_name:
    temp_dir = Path(directory_name)
    midi = kn.Notes(note for melody in melodies for note in melody).to_pretty_midi()
    midi.instruments[0].program = int(sys.argv[1]) if len(sys.argv) > 1 else 48
    midi.write(temp_dir / "all.mid")
    subprocess.run(
        ["fluidsynth", "-niq", f"-r{SAMPLE_RATE}", "-F", temp_dir / "all.wav", SOUNDFONT, temp_dir / "all.mid"],
        check=True,
    )
    samples = soundfile.read(temp_dir / "all.wav")[0]
    for index, melody in enumerate(melodies):
        split_directory = temp_dir / ("training" if index < TRAINING_CLIP_COUNT else "test")
        split_directory.mkdir(exist_ok=True)
        soundfile.write(
            split_directory / f"{index}.wav",
            samples[index * CLIP_SECONDS * SAMPLE_RATE :][: CLIP_SECONDS * SAMPLE_RATE],
            SAMPLE_RATE,
        )
        (split_directory / f"{index}.txt").write_text(" ".join(note.name for note in melody))
    command = ["finetune", temp_dir / "training", "--model", "lstmp_80_20", "--out", temp_dir / "tuned"]
    subprocess.run([sys.executable, "-m", "keras_notes", *command], check=True)
    for title, model in {"before": "lstmp_80_20", "after": temp_dir / "tuned"}.items():
        print(f"On new lines, {title}: {kn.evaluate(temp_dir / 'test', model)}")
