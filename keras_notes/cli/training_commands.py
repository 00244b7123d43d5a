"""The commands that train models: `finetune`, `prepare` and `train`."""

import ctypes
import platform
from argparse import Namespace
from dataclasses import replace
from pathlib import Path
from typing import Any

from keras_notes.cli.arguments import (
    KERAS_MODEL_HELP,
    MODEL_OPTION,
    CommandFactory,
    check_overwrite,
)
from keras_notes.core import registry
from keras_notes.core.config import ModelConfig
from keras_notes.core.errors import OptionError
from keras_notes.core.files import check_not_inputs

M_TRIM_THRESHOLD, M_MMAP_MAX, M_ARENA_MAX = -1, -4, -8  # glibc's mallopt parameters


def add_commands(add_command: CommandFactory) -> None:
    parser = add_command(run_finetune)
    parser.add_argument("folder", type=Path, metavar="DIR", help="recordings beside their labels")
    model_option: dict[str, Any] = MODEL_OPTION | {"help": f"{KERAS_MODEL_HELP} (default: %(default)s)"}
    parser.add_argument("--model", **model_option)
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="reuse it to resume an interrupted run")
    parser.add_argument("--epochs", type=int, metavar="N", help="the maximum (default: 15)")
    parser.add_argument("--learning-rate", type=float, metavar="X", help="the peak value (default: 0.002)")
    parser.add_argument("--validation-split", type=float, metavar="X", help="the fraction to hold out (default: 0.2)")
    parser.add_argument("--noise", type=Path, metavar="DIR", help="recordings of your own noise, to mix in")
    parser.add_argument("--seed", type=int, metavar="N", help="default: 0")
    parser.add_argument("--trust-labels", action="store_true", help="don't check them against the audio")

    parser = add_command(run_prepare)
    parser.add_argument("--out", type=Path, required=True, metavar="DIR")
    path_list_option: dict[str, Any] = {"type": Path, "action": "append", "default": []}
    parser.add_argument(
        "--soundfont", metavar="FILE", help="a General MIDI bank, rendered by fluidsynth", **path_list_option
    )
    parser.add_argument(
        "--piano", metavar="DIR", help="one piano's notes, named like C4.wav or F#2v8.ogg", **path_list_option
    )
    parser.add_argument("--instrument", metavar="DIR", help="the same for any other instrument", **path_list_option)
    parser.add_argument("--noise", metavar="DIR", help="short sounds that are not notes", **path_list_option)
    parser.add_argument("--ambience", metavar="DIR", help="longer noises, such as rain or a clock", **path_list_option)
    parser.add_argument("--rooms", metavar="DIR", help="measured impulse responses", **path_list_option)
    parser.add_argument(
        "--midi", metavar="PATH", help="a directory or tar archive of MIDI files to play", **path_list_option
    )
    parser.add_argument("--musicxml", metavar="PATH", help="the same, of printed scores", **path_list_option)
    parser.add_argument(
        "--karaoke", metavar="DIR", help="accompaniment left, voice right, beside .f0.csv", **path_list_option
    )
    parser.add_argument(
        "--recordings", metavar="DIR", help="labelled recordings, as a set of that name", **path_list_option
    )
    parser.add_argument(
        "--bands", metavar="DIR", help="drums, grooves, songs and scores, for `rhythm`", **path_list_option
    )

    parser = add_command(run_train, has_force=False)
    parser.add_argument("config", metavar="NAME_OR_CONFIG", help="a zoo name, a model directory or a config.json")
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="reuse it to resume an interrupted run")
    parser.add_argument("--sounds", metavar="DIR", help="from `prepare` (default: the directory in the config)")
    parser.add_argument("--more", type=int, metavar="EPOCHS", help="continue from the model's weights for this long")


def run_finetune(arguments: Namespace) -> None:
    """Fine-tune a model on your own labelled recordings."""
    registry.locate_model(arguments.model)
    disable_malloc_trim()

    from keras_notes.training import finetune

    finetune_options = {name: value for name, value in vars(arguments).items() if name != "run" and value is not None}
    outcome = finetune.finetune(**finetune_options)
    print(f"{'Validation metrics':24}before   after")
    for name, initial_value in outcome.before.items():
        print(f"{name:24}{initial_value:6.3f}  {outcome.after[name]:6.3f}")
    if not outcome.best_epoch:
        effect = "made the model worse" if outcome.latest < outcome.before[outcome.measure] else "didn't help"
        print(f"Tuning {effect} ({outcome.measure} {outcome.latest:.3f}), so the original weights were kept.")
    print(f"{arguments.model} -> {arguments.out}")


def run_prepare(arguments: Namespace) -> None:
    """Pack audio and musical scores for `train`."""
    from keras_notes.synthesis import prepare

    paths_by_option = {name: value for name, value in vars(arguments).items() if isinstance(value, list)}
    check_not_inputs([arguments.out], (path for paths in paths_by_option.values() for path in paths))
    check_overwrite(arguments, arguments.out)
    pack = prepare.prepare_pack(arguments.out, paths_by_option)
    pack_contents = {**vars(pack.bands), **vars(pack)} if arguments.bands else vars(pack)
    print(
        ", ".join(f"{len(items)} {kind}" for kind, items in pack_contents.items() if kind != "bands"),
        "->",
        arguments.out,
    )


def run_train(arguments: Namespace) -> None:
    """Train a model from its config, from scratch or for more epochs."""
    model_path = registry.locate_model(arguments.config)
    config = ModelConfig.load(
        registry.find_file(model_path, registry.CONFIG_FILE) if model_path.is_dir() else model_path
    )
    if arguments.sounds:
        config = replace(config, training=replace(config.training, sounds=arguments.sounds))
    if arguments.more is not None:
        if not model_path.is_dir() or arguments.more < 1:
            raise OptionError(
                f"expected --more >= 1 and a zoo name or model directory: got {arguments.more}, {model_path}"
            )
        more_epochs = [*config.training.more_epochs, arguments.more]
        config = replace(config, training=replace(config.training, more_epochs=more_epochs))
    disable_malloc_trim()

    from keras_notes.training import train

    train.train_model(config, arguments.out, base_model=model_path if arguments.more else None)
    print(f"{config.name} -> {arguments.out}")


def disable_malloc_trim() -> None:
    """Stop glibc's malloc from returning memory to the OS: page faults cost nearly half of a training step's time."""
    if platform.libc_ver()[0] == "glibc":
        for option, value in {M_TRIM_THRESHOLD: 2**31 - 1, M_MMAP_MAX: 0, M_ARENA_MAX: 1}.items():
            ctypes.CDLL(None).mallopt(option, value)
