"""The commands that write note files: `transcribe` and `convert`."""

import sys
from argparse import Namespace
from contextlib import closing
from pathlib import Path

from keras_notes import formats
from keras_notes.cli import console, outputs
from keras_notes.cli.arguments import (
    MODEL_OPTION,
    CommandFactory,
    add_excerpt_options,
    add_inference_options,
    add_output_options,
    add_write_options,
    check_targets,
    get_inference_options,
    list_model_files,
    parse_write_options,
)
from keras_notes.core.errors import OptionError, TruncatedError
from keras_notes.core.files import check_not_inputs
from keras_notes.core.notes import Notes
from keras_notes.core.options import WriteOptions
from keras_notes.core.registry import RHYTHM_MODEL
from keras_notes.inference.stream import Stream
from keras_notes.inference.transcription import transcribe_all
from keras_notes.runtime.loading import load_graph


def add_commands(add_command: CommandFactory) -> None:
    parser = add_command(run_transcribe)
    parser.add_argument("inputs", nargs="+", type=Path, metavar="IN", help="a recording, or a directory of them")
    parser.add_argument("--model", **MODEL_OPTION)
    add_output_options(parser, "mid, or pdf with --lead-sheet")
    parser.add_argument("--parts", action="store_true", help="separate melody, accompaniment, bass and drums")
    parser.add_argument("--start", type=float, default=0, metavar="S", help="exclude notes before this time")
    parser.add_argument("--end", type=float, metavar="S", help="exclude notes after this time")
    add_inference_options(parser)
    add_write_options(parser)

    parser = add_command(run_convert)
    parser.add_argument("inputs", nargs="+", type=Path, metavar="NOTES", help="a note file or score, or a directory")
    add_output_options(parser, "pdf")
    parser.add_argument("--transpose", type=int, metavar="N", help="semitones up, or down if negative")
    add_excerpt_options(parser)
    add_write_options(parser)


def run_transcribe(arguments: Namespace) -> int:
    """Transcribe recordings to note files."""
    output_paths_by_source = outputs.plan_outputs(arguments)
    graph, transcribe_options = load_graph(arguments.model, arguments.provider), get_inference_options(arguments)
    Stream(graph, graph.spec.sample_rate, **transcribe_options)  # validates the options once, rather than for each file
    has_parts = arguments.parts or arguments.lead_sheet
    has_bends = graph.spec.has_contour or ("frequency" in graph.spec.outputs and not has_parts)
    write_options = parse_write_options(arguments, has_bends)
    _validate_output_paths(
        output_paths_by_source, [*list_model_files(arguments.model), *filter(None, [arguments.beats])]
    )
    with console.track_progress(output_paths_by_source) as progress:
        valid_sources = []
        for source, output_paths in output_paths_by_source.items():
            with progress.report_errors():
                check_targets(arguments, output_paths, graph.spec.has_contour)
                valid_sources.append(source)
        transcribe_options |= {
            "start": arguments.start,
            "end": arguments.end,
            "parts": has_parts,
        }
        has_metre = any(
            formats.find_format(output_path).has_metre for output_path in next(iter(output_paths_by_source.values()))
        )
        transcribe_options["rhythm_model"] = (
            RHYTHM_MODEL if arguments.parts or (has_metre and not arguments.beats) else None
        )
        with closing(
            transcribe_all(valid_sources, graph, progress.advance, arguments.threads, **transcribe_options)
        ) as results:
            for path, future in results:
                with progress.report_errors():
                    error = future.exception()
                    notes = error.notes if isinstance(error, TruncatedError) else future.result()
                    progress.print_line(
                        f"{path}: {outputs.save_notes(notes, output_paths_by_source[path], write_options)}", sys.stdout
                    )
                    future.result()  # re-raises a TruncatedError
    return int(progress.has_failures)


def run_convert(arguments: Namespace) -> int:
    """Convert MIDI files, note tables or scores to another format, such as sheet music."""
    output_paths_by_source = outputs.plan_outputs(arguments, from_notes=True)
    write_options, progress = parse_write_options(arguments, has_bends=True), console.Progress()
    _validate_output_paths(output_paths_by_source, [*filter(None, [arguments.beats])])
    for source, output_paths in output_paths_by_source.items():
        with progress.report_errors():
            notes = Notes.load(source)
            check_targets(arguments, output_paths, notes.contour is not None)
            notes = notes.transpose(arguments.transpose) if arguments.transpose else notes
            notes, excerpt_options = _select_excerpt(source, notes, write_options)
            # Unfold the repeats first, so that the printed note count matches the output files.
            if all(formats.find_format(output_path).unfolds_repeats for output_path in output_paths):
                notes = notes.unfold()
            progress.print_line(f"{source}: {outputs.save_notes(notes, output_paths, excerpt_options)}", sys.stdout)
    return int(progress.has_failures)


def _select_excerpt(source: Path, notes: Notes, options: WriteOptions) -> tuple[Notes, WriteOptions]:
    try:
        return formats.apply_selection(notes, options)
    except OptionError as error:
        raise OptionError(f"{source}: {error}") from error


def _validate_output_paths(plan: dict[Path, list[Path]], other_inputs: list[Path]) -> None:
    for output_path in next(iter(plan.values())):
        formats.load_writer(output_path)  # raises for an unknown suffix or a missing library
    check_not_inputs(
        (output_path for output_paths in plan.values() for output_path in output_paths), [*plan, *other_inputs]
    )
