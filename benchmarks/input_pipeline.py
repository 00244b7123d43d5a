"""Measure the fraction of training time that is spent waiting for data.

usage: python benchmarks/input_pipeline.py LABELLED_DIRECTORY [MODEL]
"""

import sys
import time

import tensorflow as tf

import keras_notes as kn

STEP_COUNT = 20

directory, model_name = (*sys.argv[1:], "piano")[:2]
model = kn.zoo.load(model_name)
model.optimizer.build(model.trainable_variables)
datasets = {
    "from_folder": kn.data.from_folder(directory, check_labels=False),
    "from_folder, with augment and noise": kn.data.from_folder(
        directory, check_labels=False, augment=True, noise=directory
    ),
    "synthetic": kn.data.synthetic(music=model.config.training.music),
}
train_step = tf.function(model.train_step, input_signature=[datasets["synthetic"].element_spec])
for title, dataset in datasets.items():
    batches, wait_seconds = iter(dataset.repeat()), 0.0
    train_step(next(batches))
    start = time.perf_counter()
    for _ in range(STEP_COUNT):
        request_time = time.perf_counter()
        batch = next(batches)
        wait_seconds += time.perf_counter() - request_time
        train_step(batch)["loss"].numpy()
    print(f"{title}: {wait_seconds / (time.perf_counter() - start):.1%}")
