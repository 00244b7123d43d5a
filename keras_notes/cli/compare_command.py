"""The `compare` command."""

import os
import sys
from argparse import Namespace
from pathlib import Path

from keras_notes import audio
from keras_notes.cli import console, outputs
from keras_notes.cli.arguments import CommandFactory, add_excerpt_options, check_overwrite
from keras_notes.core.errors import AudioError, OutputError, format_list
from keras_notes.core.file_formats import FORMATS
from keras_notes.core.files import check_not_inputs

OUTPUT_SUFFIXES = {"html": ".html", "json": ".json", "csv": FORMATS["csv"].output_suffix}
MAX_LISTED_BARS = 10


def add_commands(add_command: CommandFactory) -> None:
    parser = add_command(run_compare)
    help_text = "a recording or a file of the notes as played, or a directory of recordings or MIDI files"
    parser.add_argument("inputs", nargs="+", type=Path, metavar="PERFORMANCE", help=help_text)
    parser.add_argument("score", type=Path, metavar="SCORE", help="MIDI or MusicXML")
    parser.add_argument("--model", metavar="M", help="default: polyphonic or piano_large, whichever fits better")
    add_excerpt_options(parser)
    parser.add_argument("--format", choices=OUTPUT_SUFFIXES, help="write a file for each performance (default: html)")
    destination = parser.add_mutually_exclusive_group()
    destination.add_argument("--out-dir", type=Path, metavar="DIR", help="write a file for each performance there")
    help_text = "for one performance: .html, .json, or .notes.csv (training labels)"
    destination.add_argument("-o", "--out", type=Path, metavar="FILE", help=help_text)


def run_compare(arguments: Namespace) -> int:
    """Report the wrong, missed and extra notes, the rhythm and the intonation of performances of a score."""
    from keras_notes.following import comparison, descriptions, report, selections

    selections.load_score(arguments.score, arguments.part, arguments.bars)  # fails once, not for each performance
    output_paths, progress = _plan_outputs(arguments), console.Progress()
    if arguments.out:
        report.check_suffix(arguments.out)
    check_not_inputs(filter(None, output_paths.values()), [*output_paths, arguments.score])
    for source, output_path in output_paths.items():
        with progress.report_errors():
            check_overwrite(arguments, *filter(None, [output_path]))
            result = comparison.compare(
                source, arguments.score, arguments.model, part=arguments.part, bars=arguments.bars
            )
            if not output_path and not sys.stdout.isatty():
                print(report.format_json(result), end="", flush=True)
                continue
            findings = descriptions.list_findings(result)
            if hardest_bars := [bar for bar, _ in result.hardest_bars(None)]:
                findings.append(("bars that need work", format_list(hardest_bars, MAX_LISTED_BARS)))
            heading = f"{source}: {result.format_counts()}" + (
                f" -> {result.save(output_path)[0]}" if output_path else ""
            )
            print(heading, *(f"  {topic}: {text}" for topic, text in findings), sep="\n", flush=True)
    return int(progress.has_failures)


def _plan_outputs(arguments: Namespace) -> dict[Path, Path | None]:
    """Map each performance in `arguments.inputs` to its output path, or to None if no option asks for files."""
    relative_names: dict[Path, Path] = {}
    for source in arguments.inputs:
        if source.is_dir():
            relative_names |= {path: path.relative_to(source) for path in _find_performances(source, arguments.score)}
        else:
            relative_names[source] = Path(source.name)
    if arguments.out:
        if len(relative_names) > 1:
            raise OutputError(f"-o expects one performance, but got {len(relative_names)}; use --out-dir")
        if arguments.format and arguments.out.suffix.lower() != f".{arguments.format}":
            raise OutputError(f"the suffix of {arguments.out} doesn't agree with --format {arguments.format}")
    if arguments.out or not (arguments.out_dir or arguments.format):
        return dict.fromkeys(relative_names, arguments.out)
    directory, suffix = arguments.out_dir or Path(), OUTPUT_SUFFIXES[arguments.format or "html"]
    return {path: directory / f"{stem}{suffix}" for path, stem in outputs.assign_unique_stems(relative_names).items()}


def _find_performances(directory: Path, score_path: Path) -> list[Path]:
    """Return the recordings under `directory`, and its MIDI files except the score and recordings' transcriptions."""
    recordings = audio.find_recordings(directory, report_skipped=True)
    recording_stems = {path.with_suffix("") for path in recordings}
    midi_paths = [
        path
        for path in directory.rglob("*")
        if path.suffix.lower() in FORMATS["mid"].suffixes
        and not any(part.startswith(".") for part in path.relative_to(directory).parts)
        and path.with_suffix("") not in recording_stems
        and os.path.realpath(path) != os.path.realpath(score_path)
    ]
    if not recordings and not midi_paths:
        raise AudioError(f"{directory}: the directory contains no recordings or MIDI performances")
    return sorted(recordings + midi_paths)
