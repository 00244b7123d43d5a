"""Measure a model's CPU load and note latency when streaming.

usage: python benchmarks/live.py AUDIO_DIRECTORY [MODEL]
"""

import sys
import time
from pathlib import Path

import numpy as np

import keras_notes as kn
from keras_notes import audio
from keras_notes.core import registry

SAMPLE_RATE = 48000

paths = audio.find_recordings(Path(sys.argv[1]))
model = sys.argv[2] if len(sys.argv) > 2 else registry.DEFAULT_MODEL
all_samples = np.concatenate([audio.read_samples(path, SAMPLE_RATE) for path in paths])

samples = all_samples[: 60 * SAMPLE_RATE]
stream, push_seconds = kn.Stream(model, SAMPLE_RATE), []
for chunk in np.split(samples, range(SAMPLE_RATE // 50, len(samples), SAMPLE_RATE // 50)):
    start = time.perf_counter()
    stream.push(chunk)
    push_seconds.append(time.perf_counter() - start)
p99_ms = np.percentile(push_seconds, 99) * 1000
print(f"20 ms chunks: {np.mean(push_seconds) / 0.02:.1%} of a core; 99th percentile {p99_ms:.2f} ms")

stream.reset()
chunk_size, latencies = SAMPLE_RATE // 1000, []
for end in range(chunk_size, len(samples), chunk_size):
    latencies += [
        end / SAMPLE_RATE - e.time for e in stream.push(samples[end - chunk_size : end]) if e.kind == "note_on"
    ]
print(f"from onset to note_on, in audio time: median {np.median(latencies) * 1000:.0f} ms")
