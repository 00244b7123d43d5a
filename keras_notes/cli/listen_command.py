"""The `listen` command."""

from argparse import Namespace
from dataclasses import replace
from pathlib import Path

from keras_notes import formats
from keras_notes.audio.samples import MAX_CHANNELS
from keras_notes.cli.arguments import (
    MODEL_OPTION,
    CommandFactory,
    add_excerpt_options,
    add_inference_options,
    add_write_options,
    check_targets,
    get_inference_options,
    list_model_files,
    parse_write_options,
)
from keras_notes.core.errors import OptionError
from keras_notes.core.file_formats import FORMATS, is_contour_file
from keras_notes.core.files import check_not_inputs, check_writable
from keras_notes.inference.stream import Stream
from keras_notes.runtime.loading import load_graph

MICROPHONE_SAMPLE_RATE = 48000
CHANNEL_COUNTS = range(1, MAX_CHANNELS + 1)


def add_commands(add_command: CommandFactory) -> None:
    parser = add_command(run_listen)
    parser.add_argument("--follow", type=Path, metavar="SCORE", help="print the position in this MIDI or MusicXML file")
    parser.add_argument(
        "--beats", dest="live_beats", action="store_true", help="also print each beat, just ahead of it"
    )
    parser.add_argument("--model", **MODEL_OPTION)
    source_group = parser.add_mutually_exclusive_group()
    source_group.add_argument(
        "--device", metavar="D", help="an input's number, or part of its name (default: the system's)"
    )
    source_group.add_argument("--stdin", action="store_true", help="read what `arecord -t raw -f S16_LE` writes")
    parser.add_argument("--sample-rate", type=int, metavar="HZ", help="needed with --stdin")
    parser.add_argument("--channels", type=int, default=1, choices=CHANNEL_COUNTS, metavar="N", help="default: 1")
    parser.add_argument("--midi-port", metavar="P", help="also play the notes there; a number, or part of a name")
    parser.add_argument("--save", type=Path, metavar="FILE", help="save the notes; the suffix is the format")
    add_excerpt_options(parser)
    add_inference_options(parser)
    add_write_options(parser, has_beats_file=False)


def run_listen(arguments: Namespace) -> None:
    """Print the notes from a microphone as they are played, until Ctrl-C."""
    from keras_notes.cli import listening

    if not arguments.follow and (arguments.part is not None or arguments.bars is not None):
        raise OptionError("--part and --bars select from the score to follow, so they need --follow SCORE")
    if arguments.stdin and arguments.sample_rate is None:
        raise OptionError("--stdin needs --sample-rate, as raw samples have no header; pass it in Hz, such as 48000")
    if arguments.sample_rate is None:
        arguments.sample_rate = MICROPHONE_SAMPLE_RATE
    graph = load_graph(arguments.model, arguments.provider, arguments.threads)
    write_options = replace(parse_write_options(arguments, "frequency" in graph.spec.outputs), part=None, bars=None)
    if arguments.save:
        if is_contour_file(arguments.save) and not graph.spec.has_contour:
            raise OptionError(f"--save {arguments.save}: only a melody model outputs a contour; use --model melody")
        is_wav = formats.find_format(arguments.save) is FORMATS["wav"]
        if is_wav and not arguments.save.name.lower().endswith(FORMATS["wav"].output_suffix):
            raise OptionError(f"--save {arguments.save}: saves notes, not audio; a rendering must end in .notes.wav")
        formats.load_writer(arguments.save)
        check_targets(arguments, [arguments.save], graph.spec.has_contour)
        check_not_inputs([arguments.save], [*list_model_files(arguments.model), *filter(None, [arguments.follow])])
        check_writable(arguments.save)
    stream = Stream(graph, arguments.sample_rate, beats=arguments.live_beats, **get_inference_options(arguments))
    listening.run_listen_loop(arguments, stream, write_options)
