"""Refresh the figures of `keras-notes models` in zoo/catalog.json. Run this after changing a graph or its weights.

usage: python scripts/measure_zoo.py [--sets DIRECTORY] [NAME...]

Speed is the duration of the example clips, looped to 20 s, over the least CPU time of two runs on one thread.
Latency is the median from an onset in those clips to its live event. DIRECTORY holds the data sets of docs/results.md;
with it, a featured model is also evaluated on each comparison set that its own metrics lack.
"""

import argparse
import platform
import re
import time
from functools import partial
from pathlib import Path

import numpy as np

import keras_notes as kn
from keras_notes import audio
from keras_notes.core import catalog, checksums, registry
from keras_notes.core.constants import SAMPLE_RATE
from keras_notes.core.files import write_json
from keras_notes.inference.rhythm import detect_rhythm
from keras_notes.runtime.loading import load_graph

CLIPS_DIRECTORY = Path(__file__).parents[1] / "examples/clips"
SPEED_SECONDS, LATENCY_SECONDS, RUN_COUNT = 20, 6, 2


def get_processor_name():
    cpuinfo_path = Path("/proc/cpuinfo")
    match = cpuinfo_path.exists() and re.search(r"model name\s*: (.*)", cpuinfo_path.read_text())
    return match[1] if match else platform.processor()


def measure_speed(name, samples):
    run_model = detect_rhythm if name == registry.RHYTHM_MODEL else partial(kn.transcribe, rhythm_model=None)
    cpu_seconds = []
    for _ in range(RUN_COUNT):
        start = time.process_time()
        run_model(samples, model=name, sample_rate=SAMPLE_RATE, threads=1)
        cpu_seconds.append(time.process_time() - start)
    return round(len(samples) / SAMPLE_RATE / min(cpu_seconds))


def measure_latency_ms(name, samples):
    stream, hop, latencies = kn.Stream(name, SAMPLE_RATE), load_graph(name).spec.hop, []
    for end in range(hop, len(samples), hop):
        events = stream.push(samples[end - hop : end])
        latencies += [end / SAMPLE_RATE - event.time for event in events if event.kind == "note_on"]
    return round(1000 * np.median(latencies)) if latencies else None


def evaluate_missing_sets(name, sets_directory):
    description, metrics_by_set = catalog.describe(name), {}
    for set_name, metric in catalog.COMPARISON_METRICS.items():
        if set_name not in description["scores"] and (metric != "overall" or description["abilities"]["contour"]):
            metrics = kn.evaluate(sets_directory / set_name, name, check_labels=False)
            metrics_by_set[set_name] = {metric: round(metrics[metric], 3)}
    return metrics_by_set


parser = argparse.ArgumentParser(usage=__doc__)
parser.add_argument("names", nargs="*", default=registry.list_models_featured_first())
parser.add_argument("--sets", type=Path)
arguments = parser.parse_args()
clips = [audio.read_samples(path, SAMPLE_RATE) for path in audio.find_recordings(CLIPS_DIRECTORY)]
samples = np.resize(np.concatenate(clips[::-1]), SPEED_SECONDS * SAMPLE_RATE)
entries = catalog.read_catalog()
for name in map(registry.ZooName, arguments.names):
    entry = entries.setdefault(name, {"terms": None})
    entry |= {"speed": measure_speed(name, samples), "processor": get_processor_name()}
    if name != registry.RHYTHM_MODEL:
        entry["latency_ms"] = measure_latency_ms(name, samples[: LATENCY_SECONDS * SAMPLE_RATE])
    weights_sha256 = checksums.compute_sha256(registry.locate_model(name) / registry.WEIGHTS_FILE)
    if entry.get("weights_sha256") != weights_sha256:  # the stored metrics are for other weights
        entry.pop("scores", None)
    entry["weights_sha256"] = weights_sha256
    write_json(catalog.CATALOG_PATH, entries)
    if arguments.sets and name in registry.FEATURED_MODELS:
        entry["scores"] = entry.get("scores", {}) | evaluate_missing_sets(name, arguments.sets)
        write_json(catalog.CATALOG_PATH, entries)
    print(name, entry, flush=True)
