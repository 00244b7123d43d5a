"""The options that several commands share, and their validation."""

import argparse
from argparse import Namespace
from collections.abc import Callable
from pathlib import Path
from typing import Any

from keras_notes import formats
from keras_notes.core import registry
from keras_notes.core.constants import DEFAULT_SENSITIVITY
from keras_notes.core.errors import OptionError
from keras_notes.core.file_formats import FORMATS
from keras_notes.core.files import reserve_path
from keras_notes.core.options import MIN_NOTE_VALUES, OPTION_PARSERS, PAPER_SIZES, STAFF_COUNTS, WriteOptions
from keras_notes.core.registry import DEFAULT_MODEL

type CommandFactory = Callable[..., argparse.ArgumentParser]  # registers a handler and returns its parser

KERAS_MODEL_HELP = "a zoo name, a model directory or a .keras file"
MODEL_OPTION: dict[str, Any] = {
    "default": DEFAULT_MODEL,
    "metavar": "M",
    "help": "a zoo name, a model directory, an .onnx or .tflite file, or hf://user/name (default: %(default)s)",
}


def _parse_positive_int(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"expected a positive integer, but got {text!r}")
    return int(text)


def add_output_options(parser: argparse.ArgumentParser, default: str) -> None:
    parser.add_argument("--format", action="append", choices=FORMATS, help=f"may be repeated (default: {default})")
    destination = parser.add_mutually_exclusive_group()
    destination.add_argument("--out-dir", type=Path, default=Path(), metavar="DIR", help="default: working directory")
    destination.add_argument("-o", "--out", type=Path, metavar="FILE", help="for one input; the suffix is the format")


def add_provider_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--provider", action="append", metavar="P", help="ONNX Runtime's, e.g. CUDAExecutionProvider")


def add_inference_options(parser: argparse.ArgumentParser) -> None:
    add_provider_option(parser)
    parser.add_argument("--threads", type=_parse_positive_int, metavar="N", help="default: all cores; 1 for listen")
    parser.add_argument("--min-pitch", default=0, metavar="P", help="exclude lower notes; a MIDI number, or e.g. C2")
    parser.add_argument("--max-pitch", default=127, metavar="P", help="exclude higher notes")
    help_text = "from 0 to 1; higher finds more notes, and more false ones (default: %(default)s)"
    parser.add_argument("--sensitivity", type=float, default=DEFAULT_SENSITIVITY, metavar="X", help=help_text)


def add_write_options(parser: argparse.ArgumentParser, has_beats_file: bool = True) -> None:
    group = parser.add_argument_group("MIDI and scores", "Omitted values are estimated.")
    group.add_argument("--tempo", metavar="BPM", help="in 6/8, dotted quarters a minute")
    group.add_argument("--time-signature", metavar="N/D", help="such as 3/4")
    group.add_argument("--key", metavar="K", help="such as Bb, or F#m")
    group.add_argument("--first-downbeat", type=float, metavar="S", help="the start of the first full bar, in seconds")
    if has_beats_file:
        group.add_argument("--beats", type=Path, metavar="FILE", help="rows of a time and, optionally, 1 on a downbeat")
    group.add_argument("--fixed-tempo", metavar="BPM", help="the MIDI file's only tempo; the notes keep their times")
    group.add_argument("--lead-sheet", action="store_true", help="write only the melody, with chord symbols")
    group.add_argument("--shortest", type=int, choices=MIN_NOTE_VALUES, help="the shortest note; 16 is a sixteenth")
    group.add_argument("--no-triplets", dest="triplets", action="store_false", help="write none")
    group.add_argument("--instrument", metavar="NAME", help="such as clarinet: its clef, transposition and program")
    group.add_argument("--staves", type=int, choices=STAFF_COUNTS, help="of a score (default: 2 for two hands)")
    group.add_argument("--paper", choices=PAPER_SIZES, default=PAPER_SIZES[0], help="of a PDF (default: %(default)s)")
    group.add_argument("--title", metavar="TEXT", help="default: the recording's name")
    group.add_argument("--quantize", action="store_true", help="snap the MIDI to the grid")
    group.add_argument("--pitch-bends", action="store_true", help="write each note's changes of pitch into the MIDI")


def add_excerpt_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--part", metavar="NAME", help="only this part: a track's or staff's name, or its number from 1"
    )
    parser.add_argument("--bars", metavar="N-M", help="only these bars, such as 1-16")


def check_overwrite(arguments: Namespace, *paths: Path) -> None:
    if not arguments.force:
        for path in paths:
            reserve_path(path, "use --force to overwrite it")


def check_targets(arguments: Namespace, targets: list[Path], has_contour: bool) -> None:
    for target in targets:
        check_overwrite(arguments, *formats.list_output_paths(target, has_contour))


def list_model_files(model: str) -> list[Path]:
    path = registry.locate_model(model)
    return [path / name for name in (registry.CONFIG_FILE, registry.METRICS_FILE)] if path.is_dir() else [path]


def get_inference_options(arguments: Namespace) -> dict[str, Any]:
    return {name: getattr(arguments, name) for name in ("min_pitch", "max_pitch", "sensitivity")}


def parse_write_options(arguments: Namespace, has_bends: bool) -> WriteOptions:
    write_options = formats.parse_options(
        **{name: value for name, value in vars(arguments).items() if name in OPTION_PARSERS}
    )
    if arguments.pitch_bends and not has_bends:
        raise OptionError(
            "--pitch-bends needs a model that measures frequency; use --model melody, or the default without --parts"
        )
    return write_options
