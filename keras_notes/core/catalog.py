"""Descriptions of the zoo's models, from their directories and from `catalog.json`."""

import json
from dataclasses import asdict
from typing import Any

from keras_notes.core import registry
from keras_notes.core.config import ModelConfig
from keras_notes.core.files import StrPath

# Each model's licence terms, and the measurements that scripts/measure_zoo.py writes.
CATALOG_PATH = registry.ZOO_DIRECTORY / "catalog.json"
# The data sets on which the featured models are compared, each with its metric.
COMPARISON_METRICS = {
    "piano": "note_f1",
    "piano_lines": "note_f1",
    "quartets": "note_f1",
    "solfege": "note_f1",
    "karaoke": "overall",
}


def read_catalog() -> dict[str, Any]:
    return json.loads(CATALOG_PATH.read_bytes())


def describe(model: StrPath) -> dict[str, Any]:
    """Return the `keras-notes models --json` entry for `model`, without importing TensorFlow.

    The keys are `name`, `purpose`, `abilities`, `weights` (their count), `graph_bytes`, `scores` (the metrics by data
    set), `latency_ms` (the median from a piano note's onset to its live event), `speed` (times real time, on one core),
    `processor` (that core's), `terms` (of the training material) and `card` (a path). An unknown value is None.

    Args:
        model: A zoo name, a model directory or "hf://user/name". Only the zoo's have latency, speed and terms.

    Example:
        >>> description = kn.zoo.describe("lstmp_80_20")
        >>> description["terms"], description["abilities"]["polyphonic"], description["speed"] > 1
        ('permissive', False, True)
    """
    directory = registry.locate_model(model)
    config = ModelConfig.load(registry.find_file(directory, registry.CONFIG_FILE))
    metrics, graph_path = registry.read_metrics(directory), directory / registry.GRAPH_FILE
    is_in_zoo = directory.resolve().parent == registry.ZOO_DIRECTORY.resolve()
    entry = read_catalog().get(directory.resolve().name, {}) if is_in_zoo else {}
    return {
        "name": directory.resolve().name if is_in_zoo else str(model),
        "purpose": config.purpose,
        "abilities": asdict(config.family_spec.abilities),
        "weights": metrics["weights"],
        "graph_bytes": graph_path.stat().st_size if graph_path.is_file() else None,
        "scores": entry.get("scores", {}) | metrics["scores"],
        **{key: entry.get(key) for key in ("latency_ms", "speed", "processor", "terms")},
        "card": str(directory / registry.CARD_FILE),
    }
