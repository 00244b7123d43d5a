"""Dance to the music from the microphone: sway on each beat, and bow on each downbeat.

usage: arecord -q -t raw -f S16_LE -c 1 -r 16000 --period-time 20000 | python dance.py
"""

import sys

import numpy as np

import keras_notes as kn

SAMPLE_RATE = 16000
CHUNK_SAMPLES = 320


def move_robot(pose: str, seconds: float) -> None:
    """Start a movement that reaches `pose` after `seconds`, without blocking. Replace this with a servo command."""
    print(f"{pose} in {seconds:.2f} s", flush=True)


stream, sample_count = kn.Stream("lstmp_80_20", SAMPLE_RATE, beats=True), 0  # a small note model; its notes are unused
while chunk := sys.stdin.buffer.read(2 * CHUNK_SAMPLES):
    samples = np.frombuffer(chunk, "<i2", len(chunk) // 2)
    sample_count += len(samples)
    for event in stream.push(samples):
        if event.kind == "beat":
            pose = "bow" if event.beat == 1 else "right" if event.beat % 2 else "left"
            move_robot(pose, event.time - sample_count / SAMPLE_RATE)
