"""Time every output format, through Python and the command, on a short clip, a long file and a large directory.

usage: python benchmarks/width.py AUDIO_DIRECTORY [MODEL]

Times are in seconds. The Python times exclude imports and model loading.
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import soundfile

import keras_notes as kn
from keras_notes import audio
from keras_notes.core import registry
from keras_notes.core.file_formats import FORMATS

SAMPLE_RATE = 44100

directory, model = (*sys.argv[1:], registry.DEFAULT_MODEL)[:2]
samples = np.concatenate([audio.read_samples(path, SAMPLE_RATE) for path in audio.find_recordings(Path(directory))])


def time_call(function, *arguments, **options):
    start = time.perf_counter()
    function(*arguments, **options)
    return time.perf_counter() - start


def time_command(source, *options):
    command = [sys.executable, "-m", "keras_notes", "transcribe", source, "--model", model, *options]
    return time_call(
        subprocess.run, [*command, "--out-dir", temp_dir / "out", "--force"], check=True, capture_output=True
    )


with tempfile.TemporaryDirectory() as directory_name:
    temp_dir = Path(directory_name)
    short_path, long_path, clip_directory = temp_dir / "short.wav", temp_dir / "long.wav", temp_dir / "many"
    soundfile.write(short_path, samples[SAMPLE_RATE : 3 * SAMPLE_RATE], SAMPLE_RATE)
    soundfile.write(long_path, np.resize(samples, 600 * SAMPLE_RATE), SAMPLE_RATE)
    clip_directory.mkdir()
    for index, clip in enumerate(np.resize(samples, (500, 2 * SAMPLE_RATE))):
        soundfile.write(clip_directory / f"{index}.wav", clip, SAMPLE_RATE)

    transcriptions = [kn.transcribe(path, model, rhythm_model=None) for path in (short_path, long_path)]
    print("| | Python, 2 s | Python, 10 minutes | command, 2 s | command, 10 minutes |\n" + "| --- " * 5 + "|")
    print(
        "| inference",
        *(f"{time_call(kn.transcribe, path, model, rhythm_model=None):.2f}" for path in (short_path, long_path)),
        "| |",
        sep=" | ",
    )
    for format_name, file_format in FORMATS.items():
        suffix = file_format.output_suffix
        transcriptions[0].save(temp_dir / f"warm{suffix}")
        times = [time_call(notes.save, temp_dir / f"take{suffix}") for notes in transcriptions]
        times += [time_command(path, "--format", format_name) for path in (short_path, long_path)]
        print(f"| `{format_name}`", *(f"{seconds:.2f}" for seconds in times), sep=" | ", end=" |\n", flush=True)
    print(f"\nThe command on 500 clips of 2 s, to MIDI: {time_command(clip_directory):.1f} s")
