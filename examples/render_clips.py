"""Render the labelled recordings in examples/. Needs ./sounds, from scripts/prepare_sounds.sh."""

from pathlib import Path

import numpy as np
import soundfile

import keras_notes as kn
from keras_notes.core.constants import SAMPLE_RATE
from keras_notes.core.notes import note_to_midi
from keras_notes.synthesis.effects import apply_reverb_and_eq
from keras_notes.synthesis.instruments.piano import Piano
from keras_notes.synthesis.pack import Pack

# Output path -> (seconds per beat, notes). A+B is a chord, and NAME*N lasts N beats.
TUNES = {
    "clips/ode_to_joy": (0.36, "E4 E4 F4 G4 G4 F4 E4 D4 C4 C4 D4 E4 E4*1.5 D4*0.5 D4*2"),
    "clips/fur_elise": (0.19, "E5 D#5 E5 D#5 E5 B4 D5 C5 A4 E3 A3 C4 E4 A4 B4 E3 G#3 E4 G#4 B4 C5*4"),
    "clips/arpeggio": (0.22, "A0*2 E1 A1 C#2 E2 A2 C#3 E3 A3 C#4 E4 A4 C#5 E5 A5 C#6 E6 A6 C#7 E7 A7 C8*2"),
    "chords/cadence": (0.6, "C3+G3+E4 F3+A3+D4 G2+B3+F4 A2+C4+E4 F2+A3+D4 G2+G3+B3+D4 C3+E3+G3+C4*2"),
}
PIANO_SEED = (13,)  # gives a piano tuned to concert pitch


def generate_performance(rng, beat_seconds, tune):
    notes, onset = [], 0.3
    for token in tune.split():
        chord, _, beat_count = token.partition("*")
        duration = beat_seconds * float(beat_count or 1) * rng.uniform(0.95, 1.05)
        for name in chord.split("+"):
            notes.append(kn.Note(onset, onset + 0.8 * duration, note_to_midi(name), int(rng.integers(60, 95))))
        onset += duration
    return kn.Notes(notes)


if __name__ == "__main__":
    sample_bank = Pack.load("sounds").pianos["salamander"]
    for seed, (name, (beat_seconds, tune)) in enumerate(TUNES.items()):
        rng = np.random.default_rng(seed)
        notes = generate_performance(rng, beat_seconds, tune)
        sample_count = int((notes[-1].offset + 0.5) * SAMPLE_RATE)
        dry_audio = Piano(PIANO_SEED, sample_bank).render(rng, notes.array, 0, sample_count)
        audio = dry_audio + 0.15 * apply_reverb_and_eq(rng, dry_audio)
        path = Path(__file__).parent / f"{name}.flac"
        notes.save(path.with_suffix(".notes.csv"))
        soundfile.write(path, 0.5 * audio / abs(audio).max(), SAMPLE_RATE)
