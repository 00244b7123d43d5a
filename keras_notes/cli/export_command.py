"""The `export` command."""

from argparse import Namespace
from functools import partial
from pathlib import Path

from keras_notes import zoo
from keras_notes.cli import console
from keras_notes.cli.arguments import KERAS_MODEL_HELP, CommandFactory, check_overwrite, list_model_files
from keras_notes.core.errors import OptionError
from keras_notes.core.files import check_not_inputs
from keras_notes.export.dispatch import export_graph, get_graph_format


def add_commands(add_command: CommandFactory) -> None:
    parser = add_command(run_export)
    parser.add_argument("model", metavar="M", help=KERAS_MODEL_HELP)
    parser.add_argument("--out", type=Path, required=True, metavar="FILE", help="its name ends in .onnx or .tflite")
    parser.add_argument("--portable", action="store_true", help="one frame per run, basic ops; for OpenVINO and GPUs")
    parser.add_argument("--precision", choices=("float32", "int8"), default="float32", help="default: %(default)s")
    parser.add_argument("--sample-rate", type=int, metavar="HZ", help="input rate, such as 48000; the graph resamples")


def run_export(arguments: Namespace) -> None:
    """Export a model as a streaming graph, for ONNX runtimes or LiteRT."""
    check_not_inputs([arguments.out], list_model_files(arguments.model))
    if not get_graph_format(arguments.out):
        raise OptionError(f"{arguments.out}: the --out file name must end in .onnx or .tflite")
    check_overwrite(arguments, arguments.out)
    with console.suppress_stderr():
        export_options = {name: getattr(arguments, name) for name in ("sample_rate", "portable", "precision")}
        model = zoo.load(arguments.model)
        # A model outside the zoo's families has Keras's own `export`, which doesn't stream.
        export_model = model.export if hasattr(model, "config") else partial(export_graph, model)
        agreement = export_model(arguments.out, **export_options)
    agreement_text = "" if agreement is None else f"; on a test tune its outputs agree {agreement:.1%} with Keras's"
    print(f"{arguments.model} -> {arguments.out}{agreement_text}")
