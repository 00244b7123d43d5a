"""The commands that describe models: `models` and `evaluate`."""

import json
import sys
from argparse import Namespace
from pathlib import Path
from typing import Any

from keras_notes.cli import console
from keras_notes.cli.arguments import (
    MODEL_OPTION,
    CommandFactory,
    add_provider_option,
    check_overwrite,
)
from keras_notes.core import catalog, registry
from keras_notes.core.files import check_not_inputs
from keras_notes.runtime.loading import load_graph

MODELS_LEGEND = """\
Accuracy is `note_f1` on real recordings, but `overall` on karaoke; "-" is not measured.
Latency is from a piano note's onset to its live event; a sung note takes longer.
Speed is times real time, on one core of: {processors}.
Terms are those of the training material: "restricted" includes some that states no licence. See the model's card."""


def add_commands(add_command: CommandFactory) -> None:
    parser = add_command(run_models, has_force=False)
    parser.add_argument("--all", action="store_true", help="add the other models, such as the papers' systems")
    parser.add_argument("--json", action="store_true", help="print every figure of every model as JSON")

    parser = add_command(run_evaluate)
    parser.add_argument("folder", type=Path, metavar="DIR", help="recordings beside their labels")
    estimate_source = parser.add_mutually_exclusive_group()
    estimate_source.add_argument("--model", **MODEL_OPTION)
    estimate_source.add_argument("--estimates", type=Path, metavar="DIR", help="note files, named after the recordings")
    parser.add_argument("--json", action="store_true", help="print JSON on a terminal too")
    subsets = "training", "validation", "test", "all"
    parser.add_argument("--subset", choices=subsets, help="of MAESTRO or MusicNet (default: test)")
    parser.add_argument("--trust-labels", action="store_true", help="don't check them against the audio")
    add_provider_option(parser)
    parser.add_argument("--report", type=Path, metavar="DIR", help="plot the errors there, with an index.html")


def run_models(arguments: Namespace) -> None:
    """List the pretrained models."""
    model_names = registry.list_models_featured_first(only_featured=not (arguments.all or arguments.json))
    descriptions = [catalog.describe(name) for name in model_names]
    if arguments.json:
        print(json.dumps(descriptions, indent=2))
        return
    rows = [_format_table_row(description) for description in descriptions]
    column_widths = {column: max(len(column), *(len(row[column]) for row in rows)) for column in rows[0]}
    for row in [{column: column for column in column_widths}, *rows]:
        cells = (f"{cell:{'<' if key in ('model', 'terms') else '>'}{column_widths[key]}}" for key, cell in row.items())
        print("  ".join(cells).rstrip())
    print()
    for description in descriptions:
        default_suffix = " (default)" * (description["name"] == registry.DEFAULT_MODEL)
        print(f"{description['name']:{column_widths['model']}}  {description['purpose']}{default_suffix}")
    processors = sorted({description["processor"] for description in descriptions} - {None})
    print("\n" + MODELS_LEGEND.format(processors=", ".join(processors)))


def _format_table_row(description: dict[str, Any]) -> dict[str, str]:
    """Format the model `description` as one table row: a mapping from column name to cell text."""
    metrics_by_dataset, comparison_metrics = description["scores"], catalog.COMPARISON_METRICS.items()
    templates_and_values = {
        "model": ("{}", description["name"]),
        **{
            dataset: ("{:.3f}", metrics_by_dataset.get(dataset, {}).get(metric))
            for dataset, metric in comparison_metrics
        },
        "weights": ("{:,}", description["weights"]),
        "size": ("{:.2f} MB", description["graph_bytes"] and description["graph_bytes"] / 1e6),
        "latency": ("{} ms", description["latency_ms"]),
        "speed": ("{}x", description["speed"]),
        "terms": ("{}", description["terms"]),
    }
    return {
        column: "-" if value is None else template.format(value)
        for column, (template, value) in templates_and_values.items()
    }


def run_evaluate(arguments: Namespace) -> None:
    """Compute the metrics of a model, or of another system's notes, on labelled recordings."""
    from keras_notes.evaluation import evaluator
    from keras_notes.evaluation.metrics import compute_metrics
    from keras_notes.formats.recording_sources import find_evaluation_subset

    if arguments.report:
        check_not_inputs([arguments.report], [arguments.folder, arguments.estimates or arguments.folder])
        check_overwrite(arguments, arguments.report)
    check_labels = not arguments.trust_labels
    graph = None if arguments.estimates else load_graph(arguments.model, arguments.provider)
    recordings = find_evaluation_subset(arguments.folder, arguments.subset)
    if graph is None:
        results = evaluator.read_estimates(recordings, arguments.estimates, check_labels)
    else:
        with console.track_progress(recording.path for recording in recordings) as progress:
            results = evaluator.transcribe_labelled(recordings, graph, progress.advance, check_labels)
    metrics = compute_metrics(list(results.values()))
    if arguments.json or not sys.stdout.isatty():
        print(json.dumps(metrics))
    else:
        print(f"{'recordings':22}{len(results):6}")
        print(*(f"{name:22}{value:6.3f}" for name, value in metrics.items()), sep="\n")
    if arguments.report:
        from keras_notes.evaluation import report

        report.write_report(results, arguments.report)
