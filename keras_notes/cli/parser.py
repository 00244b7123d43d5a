"""The parser of all commands. A handler's docstring is its help text, and it imports slow dependencies lazily."""

import argparse
from collections.abc import Callable
from typing import Any

from keras_notes import __version__
from keras_notes.cli import (
    compare_command,
    export_command,
    listen_command,
    model_commands,
    note_commands,
    training_commands,
)


def build_parser() -> argparse.ArgumentParser:
    root_parser = argparse.ArgumentParser(prog="keras-notes", description="Turn sound into notes.")
    root_parser.add_argument("--version", action="version", version=__version__)
    subparsers = root_parser.add_subparsers(required=True, metavar="COMMAND")

    def add_command(handler: Callable[[argparse.Namespace], Any], has_force: bool = True) -> argparse.ArgumentParser:
        name, summary = handler.__name__.removeprefix("run_"), handler.__doc__
        parser = subparsers.add_parser(name, help=summary, description=summary)
        parser.set_defaults(run=handler)
        if has_force:
            parser.add_argument("--force", action="store_true", help="overwrite existing output")
        return parser

    for module in (note_commands, compare_command, listen_command, model_commands, export_command, training_commands):
        module.add_commands(add_command)
    return root_parser
