"""Reproduce the experiment of Jia, Wu, Xu, Ke and Su (2017): print its Table 1, and plot its Figures 3 and 4.

usage: python examples/papers/lstmp.py OUT_DIR [--sounds DIR] [--rows NAME...] [--epochs N] [--sequences N]

Results are cached in OUT_DIR, so rerunning the command resumes after the last completed run.
"""

import argparse
import json
import time
from dataclasses import replace
from functools import cache
from pathlib import Path

import keras
import numpy as np
from matplotlib.figure import Figure

from keras_notes.core import registry
from keras_notes.core.config import ModelConfig
from keras_notes.data import sources
from keras_notes.data.batches import collate_clips
from keras_notes.synthesis.pack import Pack
from keras_notes.training import train

PAPER_RESULTS = {  # model name -> (iteration count, recognition rate in percent)
    "lstm_20": (300, 77.2),
    "lstm_40": (300, 87.1),
    "lstm_80": (300, 90.7),
    "lstm_160": (400, 82.5),
    "dlstm_2": (61, 85.7),
    "dlstm_3": (71, 99.5),
    "dlstm_4": (109, 100.0),
    "dlstm_5": (76, 97.5),
    "dlstm_6": (103, 100.0),
    "lstmp_10_20": (43, 56.0),
    "lstmp_30_20": (35, 94.2),
    "lstmp_40_20": (45, 96.0),
    "lstmp_40_30": (30, 94.0),
    "lstmp_60_30": (22, 98.0),
    "lstmp_80_20": (58, 99.8),
    "lstmp_80_30": (27, 97.3),
    "lstmp_80_40": (29, 97.3),
    "lstmp_160_40": (39, 99.0),
    "lstmp_160_80": (50, 95.0),
    "lstmp_320_160": (93, 93.4),
}
CONVERGENCE_TOLERANCE = 0.005  # maximum difference from a run's best recognition rate
CONVERGENCE_EPOCHS = 4  # stop early after this many epochs within the tolerance of both the best rate and 0.95
GATE_SEED_COUNT = 3


class RecognitionRateCallback(keras.callbacks.Callback):
    """Record the test recognition rate after each epoch; with `early_stopping`, stop once it has converged."""

    def __init__(self, batches, early_stopping):
        super().__init__()
        self.batches = batches
        self.early_stopping = early_stopping
        self.rates = []

    def on_epoch_end(self, epoch, logs=None):
        self.model.reset_metrics()
        for batch in self.batches:
            metrics = self.model.test_on_batch(*batch, return_dict=True)
        self.rates.append(float(metrics["recognition_rate"]))
        recent_rates = self.rates[-CONVERGENCE_EPOCHS:]
        has_converged = (
            len(recent_rates) == CONVERGENCE_EPOCHS
            and min(recent_rates) >= max(*self.rates, 0.95) - CONVERGENCE_TOLERANCE
        )
        self.model.stop_training = self.early_stopping and has_converged


def run_experiment(name, seed=0, coupled=True):
    result_path = arguments.out / f"{name}-{seed}{'' if coupled else '-free'}.json"
    if not result_path.exists():
        model_type, *layer_sizes = name.split("_")
        layer_sizes = [int(size) for size in layer_sizes]
        units, projection_units, depth = (
            (80, None, layer_sizes[0]) if model_type == "dlstm" else (*(*layer_sizes, None)[:2], 1)
        )
        architecture = {"units": units, "projection_units": projection_units, "depth": depth, "coupled": coupled}
        is_zoo_model = name == "lstmp_80_20"  # reproduces the training run of the zoo model
        epochs = (
            min(base_training_config.epochs, zoo_config.training.epochs)
            if is_zoo_model
            else base_training_config.epochs
        )
        training_config = replace(base_training_config, seed=seed, epochs=epochs)
        model = train.build_untrained_model(replace(zoo_config, architecture=architecture, training=training_config))
        rate_callback = RecognitionRateCallback(
            [collate_clips([get_clip(clip_index) for clip_index in test_indices], row_multiple=32)],
            early_stopping=not is_zoo_model,
        )
        start_time = time.process_time()
        train.fit_round(model, pack, callbacks=[rate_callback], verbose=0)
        result_path.write_text(
            json.dumps(
                {
                    "rates": rate_callback.rates,
                    "weights": model.count_params(),
                    "seconds": time.process_time() - start_time,
                }
            )
        )
    return json.loads(result_path.read_text())


def find_convergence_epoch(rates):
    """Return the first epoch from which `rates` stays within CONVERGENCE_TOLERANCE of its maximum."""
    epoch = int(max(np.flatnonzero(np.array(rates) < max(rates) - CONVERGENCE_TOLERANCE), default=-1)) + 2
    return epoch if epoch < len(rates) else f"over {len(rates)}"


def plot_learning_curves(file_name, panels):
    figure = Figure((5.5 * len(panels), 4), layout="constrained")
    for axes, names in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels, strict=True):
        for index, model_name in enumerate(model_name for model_name in names if model_name in results):
            rates = results[model_name]["rates"]
            axes.plot(
                range(1, len(rates) + 1), 100 * np.maximum(rates, 0), "-" if index < 10 else "--", label=model_name
            )
        axes.set(xlabel="epoch", ylabel="recognition rate (%)")
        if axes.lines:
            axes.legend(fontsize="small")
    figure.savefig(arguments.out / file_name, dpi=80)


parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("out", type=Path)
parser.add_argument("--sounds", help="from `keras-notes prepare`; without it the piano is modelled")
parser.add_argument("--rows", nargs="+", choices=PAPER_RESULTS, default=list(PAPER_RESULTS), metavar="NAME")
parser.add_argument("--epochs", type=int, default=60, help="at most, for each run")
parser.add_argument("--sequences", type=int, default=445)
parser.add_argument("--gate-seeds", type=int, default=GATE_SEED_COUNT)
arguments = parser.parse_args()
arguments.out.mkdir(parents=True, exist_ok=True)

zoo_config = ModelConfig.load(registry.locate_model("lstmp_80_20_paper") / registry.CONFIG_FILE)
steps_per_epoch = round(0.8 * arguments.sequences) // zoo_config.training.batch_size
base_training_config = replace(zoo_config.training, epochs=arguments.epochs, steps_per_epoch=steps_per_epoch)
pack = Pack.load(arguments.sounds) if arguments.sounds else Pack()
get_clip = cache(
    sources.create_clip_source(
        base_training_config.music, pack, base_training_config.clip_seconds, base_training_config.seed
    )
)
test_indices = range(steps_per_epoch * base_training_config.batch_size, arguments.sequences)

print("| model | epochs until stable | paper | recognition rate | paper | weights | CPU seconds |")
print("| --- " * 7 + "|")
results = {}
for name in arguments.rows:
    result = results[name] = run_experiment(name)
    rates, (paper_iterations, paper_rate_percent) = result["rates"], PAPER_RESULTS[name]
    cells = find_convergence_epoch(rates), paper_iterations, f"{rates[-1]:.1%}", f"{paper_rate_percent}%"
    print(f"| `{name}`", *cells, f"{result['weights']:,}", f"{result['seconds']:.0f} |", sep=" | ", flush=True)

plot_learning_curves(
    "figure_3.png",
    [[n for n in PAPER_RESULTS if n.startswith("lstmp")], ["lstm_80", *(n for n in PAPER_RESULTS if n[0] == "d")]],
)
plot_learning_curves("figure_4.png", [["lstm_80", "lstmp_80_20", "dlstm_4"]])

for gate_type, coupled in {"coupled": True, "free": False}.items():
    rates_by_seed = [run_experiment("lstmp_80_20", seed, coupled)["rates"] for seed in range(arguments.gate_seeds)]
    summary = "; ".join(f"{rates[-1]:.1%}, stable after {find_convergence_epoch(rates)}" for rates in rates_by_seed)
    print(f"lstmp_80_20 with a {gate_type} forget gate, for each seed: {summary}")
