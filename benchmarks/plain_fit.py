"""Evaluate a model on other recordings before and after `fit` with default arguments.

usage: python benchmarks/plain_fit.py MODEL EPOCHS TRAINING_DIRECTORY [TEST_DIRECTORY...] [--half]

With --half, train on every second recording of TRAINING_DIRECTORY, and also evaluate on the remaining ones.
"""

import argparse
import shutil
import tempfile
import time
from pathlib import Path

import keras

import keras_notes as kn
from keras_notes import audio

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("model")
parser.add_argument("epochs", type=int)
parser.add_argument("training_directory", type=Path)
parser.add_argument("test_directories", type=Path, nargs="*")
parser.add_argument("--half", action="store_true")
arguments = parser.parse_args()

with tempfile.TemporaryDirectory() as temporary_directory:
    if arguments.half:
        split_directories = [Path(temporary_directory, "tuned_half"), Path(temporary_directory, "other_half")]
        for index, recording in enumerate(audio.find_recordings(arguments.training_directory)):
            split_directories[index % 2].mkdir(exist_ok=True)
            for path in recording.parent.glob(f"{recording.stem}.*"):
                shutil.copy(path, split_directories[index % 2])
        arguments.training_directory = split_directories[0]
        arguments.test_directories = [split_directories[1], *arguments.test_directories]
    keras.utils.set_random_seed(0)
    model, start = kn.zoo.load(arguments.model), time.perf_counter()
    model.fit(kn.data.from_folder(arguments.training_directory), epochs=arguments.epochs, verbose=2)
    print(f"{time.perf_counter() - start:.0f} s")
    model.export(tuned_path := Path(temporary_directory, "tuned.onnx"))
    for directory in arguments.test_directories:
        old_metrics, new_metrics = (kn.evaluate(directory, candidate) for candidate in (arguments.model, tuned_path))
        print(
            directory.name,
            *(f"{name} {old_metrics[name]:.3f} -> {new_metrics[name]:.3f}" for name in old_metrics),
            sep="; ",
        )
