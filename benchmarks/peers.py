"""Compare the speed and memory use of the zoo's models and other transcribers, on one core of a Linux machine.

usage: python benchmarks/peers.py PEERS_PYTHON AUDIO_DIRECTORY

PEERS_PYTHON is the Python of an environment with basic-pitch 0.4.0 (without TensorFlow), transkun 2.0.1,
swift-f0 0.3.0, torch, moduleconf, librosa and onnxruntime.
"""

import os
import subprocess
import sys
import tempfile
import time
from functools import cache
from pathlib import Path

import numpy as np
import soundfile

from keras_notes import audio
from keras_notes.audio.decoding import read_duration

SAMPLE_RATE = 44100
MODEL_PEER_PAIRS = [
    ("lstmp_80_20", "swift_f0"),
    ("piano", "basic_pitch"),
    ("polyphonic", "basic_pitch"),
    ("piano_large", "transkun"),
    ("melody", "swift_f0"),
]
DRIVER_SCRIPT = Path(__file__).with_name("peer.py")

peers_python, directory = sys.argv[1:]
recordings = audio.find_recordings(Path(directory))
os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")


@cache
def measure_cpu_ms_per_second(python, name):
    paths = recordings[:1] if name == "transkun" else recordings  # transkun is slow
    seconds = float(subprocess.run([python, DRIVER_SCRIPT, name, *paths], check=True, capture_output=True).stdout)
    return 1000 * seconds / sum(map(read_duration, paths))


def measure_process(*command):
    """Run `command`, and return its wall time in seconds and its peak memory in MB."""
    start = time.perf_counter()
    result = subprocess.run(["/usr/bin/time", "-f", "%M", *command], check=True, capture_output=True, text=True)
    return time.perf_counter() - start, int(result.stderr.split()[-1]) / 1000


def print_row(label, peer, our_value, peer_value):
    ratio = peer_value / our_value
    print(f"| {label} | {our_value:.3g} | {peer.replace('_', '-')} | {peer_value:.4g} | {ratio:.1f} |", flush=True)


print("| what | ours | against | theirs | ratio |\n" + "| --- " * 5 + "|")
for model, peer in MODEL_PEER_PAIRS:
    times = measure_cpu_ms_per_second(sys.executable, model), measure_cpu_ms_per_second(peers_python, peer)
    print_row(f"`{model}`, ms of CPU per second of audio", peer, *times)

samples = np.concatenate([audio.read_samples(path, SAMPLE_RATE) for path in recordings])
with tempfile.TemporaryDirectory() as temporary_directory:
    path = Path(temporary_directory, "take.wav")
    commands = [
        [sys.executable, "-m", "keras_notes", "transcribe", path, "--out-dir", temporary_directory, "--force"],
        [peers_python, DRIVER_SCRIPT, "basic_pitch", "--once", path],
    ]
    soundfile.write(path, np.resize(samples, 8 * SAMPLE_RATE), SAMPLE_RATE)
    seconds = [np.median([measure_process(*command)[0] for _ in range(3)]) for command in commands]
    print_row("the whole command on 8 s, cold, in seconds", "basic_pitch", *seconds)
    soundfile.write(path, np.resize(samples, 600 * SAMPLE_RATE), SAMPLE_RATE)
    print_row("peak MB on 10 minutes", "basic_pitch", *(measure_process(*command)[1] for command in commands))
