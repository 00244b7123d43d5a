"""Fine-tune one model on several machines. Run this on each, with the same --workers and that machine's --index.

usage: python examples/multi_worker.py DATA_DIR OUT_DIR --workers HOST:PORT HOST:PORT... --index N
"""

import argparse
import json
import os
from pathlib import Path

import tensorflow as tf

import keras_notes as kn

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("data_directory")
parser.add_argument("out", help="the first worker saves the model there")
parser.add_argument("--workers", nargs="+", required=True)
parser.add_argument("--index", type=int, required=True)
parser.add_argument("--model", default="piano")
parser.add_argument("--steps", type=int, default=500)
arguments = parser.parse_args()
if arguments.index == 0:
    kn.zoo.check_output_directory(Path(arguments.out))  # fail before training starts

task = {"type": "worker", "index": arguments.index}
os.environ["TF_CONFIG"] = json.dumps({"cluster": {"worker": arguments.workers}, "task": task})
strategy = tf.distribute.MultiWorkerMirroredStrategy()
with strategy.scope():
    model = kn.zoo.load(arguments.model)
    model.optimizer.build(model.trainable_variables)

# Each worker samples different batches. Keras 3's `fit` fails under this strategy, so this uses a custom training loop.
dataset = kn.data.from_folder(arguments.data_directory, seed=arguments.index).repeat()
batches = iter(strategy.distribute_datasets_from_function(lambda context: dataset))


@tf.function
def run_train_step(batches):
    strategy.run(model.train_step, (next(batches),))


for _ in range(arguments.steps):
    run_train_step(batches)
print("sum of the weights:", sum(float(weight.sum()) for weight in model.get_weights()))
if arguments.index == 0:
    kn.zoo.save(model, arguments.out)
