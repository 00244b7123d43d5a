"""Compare the CPU time of beat detection with that of `polyphonic` and of Beat This! small, on one thread.

usage: python benchmarks/rhythm.py BEAT_THIS_MODELS_DIRECTORY AUDIO_FILE...

The directory holds `mel_spectrogram.onnx` and `beat_this_small.onnx`, from danigb/beat-this-rs on GitHub.
The peer's time covers its two graphs on 30 s windows, without resampling or peak picking.
"""

import sys
import time
from collections import Counter
from pathlib import Path

import onnxruntime

import keras_notes as kn
from keras_notes import audio
from keras_notes.inference.rhythm import BeatStream, detect_rhythm, load_rhythm_graph

PEER_SAMPLE_RATE, PEER_WINDOW_FRAMES = 22050, 1500
SAMPLE_RATE = 16000

options = onnxruntime.SessionOptions()
options.intra_op_num_threads = 1
peer_paths = (Path(sys.argv[1], f"{name}.onnx") for name in ("mel_spectrogram", "beat_this_small"))
front_end, peer_network = (onnxruntime.InferenceSession(path, options) for path in peer_paths)


def run_peer(samples):
    spectrogram = front_end.run(None, {front_end.get_inputs()[0].name: samples[None]})[0]
    for start in range(0, spectrogram.shape[1], PEER_WINDOW_FRAMES):
        peer_network.run(None, {peer_network.get_inputs()[0].name: spectrogram[:, start : start + PEER_WINDOW_FRAMES]})


def stream_beats(samples):
    stream = BeatStream(load_rhythm_graph(), SAMPLE_RATE)
    for start in range(0, len(samples), SAMPLE_RATE // 50):
        stream.push(samples[start : start + SAMPLE_RATE // 50])


SYSTEMS = {
    "rhythm": (SAMPLE_RATE, lambda samples: detect_rhythm(samples, sample_rate=SAMPLE_RATE)),
    "live beats": (SAMPLE_RATE, stream_beats),
    "polyphonic": (SAMPLE_RATE, lambda samples: kn.Stream("polyphonic", SAMPLE_RATE).push(samples)),
    "Beat This! small": (PEER_SAMPLE_RATE, run_peer),
}
cpu_seconds, audio_seconds = Counter(), 0.0
for index, path in enumerate(sys.argv[2:]):
    for name, (sample_rate, run_system) in SYSTEMS.items():
        samples = audio.read_samples(path, sample_rate)
        if not index:
            run_system(samples[:sample_rate])  # loads the model
        start_time = time.process_time()
        run_system(samples)
        cpu_seconds[name] += time.process_time() - start_time
    audio_seconds += len(samples) / sample_rate
for name, seconds in cpu_seconds.items():
    print(f"{name:18}{1000 * seconds / audio_seconds:7.1f} ms per second of audio")
