"""Measure accuracy on degraded audio, and false notes on non-musical audio. Needs ffmpeg and fluidsynth.

usage: python benchmarks/robustness.py MODEL LABELLED_PIANO_DIRECTORY SPEECH_DIRECTORY
"""

import subprocess
import sys
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pretty_midi
from mir_eval.transcription import match_notes

import keras_notes as kn
from keras_notes import audio
from keras_notes.evaluation.metrics import compute_metrics
from keras_notes.formats.labels import read_labelled_directory

SAMPLE_RATE = 16000
MINUTE_SAMPLES = 60 * SAMPLE_RATE
# ffmpeg options: high-pass, automatic gain, clipping, low bit rate. Opus uses Ogg, as MP4 would delay it by 4 ms.
PHONE_OPTIONS = {
    "a voice memo": "-af highpass=200,dynaudnorm=f=150:g=7,volume=1.3,asoftclip=hard -c:a aac -b:a 32k -f mp4",
    "a call": "-af highpass=300,highpass=300,dynaudnorm=f=50:g=5:m=30,volume=1.5,asoftclip=hard -b:a 16k -f opus",
}
HELD_OUT_SOUNDFONT = Path(pretty_midi.__file__).with_name("TimGM6mb.sf2")  # not in any model's training data

model, piano_directory, speech_directory = sys.argv[1:]
references = read_labelled_directory(piano_directory)
rng = np.random.default_rng(0)
transcribe_notes = partial(kn.transcribe, model=model, rhythm_model=None)  # no metric here uses beats


def transcribe_detuned(path, cents):
    """Transcribe `path` resampled by `cents`, and scale the note times back to the original speed."""
    speed = 2 ** (cents / 1200)
    notes = transcribe_notes(audio.read_samples(path, SAMPLE_RATE), sample_rate=SAMPLE_RATE * speed)
    return kn.Notes(replace(note, onset=note.onset * speed, offset=note.offset * speed) for note in notes)


def transcribe_attenuated(path):
    samples = np.round(audio.read_samples(path, SAMPLE_RATE) * 2**15 / 10**1.5).astype("int16")
    return transcribe_notes(samples, sample_rate=SAMPLE_RATE)


def transcribe_phone_audio(path, options):
    with tempfile.TemporaryDirectory() as temp_dir:
        subprocess.run(["ffmpeg", "-v", "error", "-i", path, *options.split(), f"{temp_dir}/phone"], check=True)
        return transcribe_notes(f"{temp_dir}/phone")


def generate_harmonic_tone(frequency_hz, harmonic_count):
    phase = np.cumsum(frequency_hz) / SAMPLE_RATE
    return sum(np.sin(2 * np.pi * (k * phase + rng.random())) / k for k in range(1, harmonic_count + 1)) / 10


def generate_clapping():
    """Generate a minute of resonant noise bursts, two per second."""
    samples = rng.normal(0, 1e-4, MINUTE_SAMPLES)
    times = np.arange(4000) / SAMPLE_RATE
    for start in range(4000, MINUTE_SAMPLES - 8000, 8000):
        resonance = np.sin(2 * np.pi * rng.uniform(700, 2000) * times[:200]) * np.exp(-times[:200] * 900)
        burst = rng.normal(0, 0.1, 4000) * (np.exp(-times * 150) + 0.1 * np.exp(-times * 20))
        samples[start : start + 4000] += burst + 0.5 * np.convolve(burst, resonance)[:4000]
    return samples


def measure_velocity_correlation():
    """Return the correlation of reference and estimated velocities over 400 isolated random notes."""
    reference = kn.Notes(
        kn.Note(i / 2, i / 2 + 0.4, *rng.integers([33, 25], [97, 121]).tolist()) for i in range(1, 401)
    )
    with tempfile.TemporaryDirectory() as temp_dir:
        reference.save(f"{temp_dir}/a.mid")
        command = ["fluidsynth", "-niq", "-F", f"{temp_dir}/a.wav", HELD_OUT_SOUNDFONT, f"{temp_dir}/a.mid"]
        subprocess.run(command, check=True, capture_output=True)
        estimated = transcribe_notes(f"{temp_dir}/a.wav")
    note_tables = [
        np.array([(note.onset, note.offset, 2 ** (note.pitch / 12)) for note in notes])
        for notes in (reference, estimated)
    ]
    matched_indices = match_notes(
        *(part for table in note_tables for part in (table[:, :2], table[:, 2])), offset_ratio=None
    )
    return np.corrcoef([(reference[i].velocity, estimated[j].velocity) for i, j in matched_indices], rowvar=False)[0, 1]


conditions = {
    "as recorded": transcribe_notes,
    "30 cents sharp": lambda path: transcribe_detuned(path, 30),
    "30 cents flat": lambda path: transcribe_detuned(path, -30),
    "30 dB quieter, in 16 bits": transcribe_attenuated,
    **{f"as {name}": partial(transcribe_phone_audio, options=options) for name, options in PHONE_OPTIONS.items()},
}
for name, transcribe in conditions.items():
    metrics = compute_metrics([(reference, transcribe(path)) for path, reference in references.items()])
    print(f"note_f1, {name}: {metrics['note_f1']}")

motor_hz = np.interp(np.arange(MINUTE_SAMPLES), np.linspace(0, MINUTE_SAMPLES, 40), rng.uniform(120, 260, 40))
speech_samples = np.concatenate(
    [audio.read_samples(path, SAMPLE_RATE) for path in audio.find_recordings(Path(speech_directory))[:60]]
)
noises = {
    "silence": np.zeros(MINUTE_SAMPLES),
    "hiss": rng.normal(0, 0.05, MINUTE_SAMPLES),
    "50 Hz hum": generate_harmonic_tone(np.full(MINUTE_SAMPLES, 50), 20) + rng.normal(0, 1e-3, MINUTE_SAMPLES),
    "60 Hz hum": generate_harmonic_tone(np.full(MINUTE_SAMPLES, 60), 20) + rng.normal(0, 1e-3, MINUTE_SAMPLES),
    "a motor": generate_harmonic_tone(motor_hz, 16) + rng.normal(0, 0.02, MINUTE_SAMPLES),
    "clapping": generate_clapping(),
    "speech": speech_samples[:MINUTE_SAMPLES],
}
for name, samples in noises.items():
    print(f"notes in a minute of {name}: {len(transcribe_notes(samples, sample_rate=SAMPLE_RATE))}")
print(f"velocity's correlation: {measure_velocity_correlation():.2f}")
