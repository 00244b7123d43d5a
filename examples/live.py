"""Transcribe a recording in 20 ms chunks, to simulate microphone input."""

from pathlib import Path

import soundfile

import keras_notes as kn

samples, sample_rate = soundfile.read(Path(__file__).parent / "clips/fur_elise.flac", dtype="int16")
stream = kn.Stream("lstmp_80_20", sample_rate=sample_rate)
chunk_size = sample_rate // 50
for start in range(0, len(samples), chunk_size):
    for event in stream.push(samples[start : start + chunk_size]):
        print(f"at {(start + chunk_size) / sample_rate:.2f} s: {event.kind} {event.pitch}, from {event.time:.2f} s")
print(stream.flush())
