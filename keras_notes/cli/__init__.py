"""The `keras-notes` command: arguments and printing only."""

import io
import os
import signal
import sys
import threading
import warnings
from collections.abc import Sequence
from contextlib import ExitStack

from keras_notes.cli.console import USER_ERRORS, print_error, print_warning
from keras_notes.cli.parser import build_parser
from keras_notes.core.errors import translate_import_errors
from keras_notes.core.files import lock_output, track_reservations

# These commands lock their output option's path: a concurrent run fails before it records or checkpoints.
LOCKED_OPTIONS = {"run_listen": "save", "run_finetune": "out", "run_train": "out"}


def main(argv: Sequence[str] | None = None) -> int:
    arguments = build_parser().parse_args(argv)
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    if isinstance(sys.stdout, io.TextIOWrapper):  # a file name may contain undecodable bytes
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with ExitStack() as stack, warnings.catch_warnings(), translate_import_errors(), track_reservations():
            if threading.current_thread() is threading.main_thread():  # SIGTERM cleans up as SIGINT does
                stack.callback(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, signal.default_int_handler))
            warnings.showwarning = print_warning
            if output_path := vars(arguments).get(LOCKED_OPTIONS.get(arguments.run.__name__, "")):
                stack.enter_context(lock_output(output_path))
            exit_code = arguments.run(arguments) or 0
            sys.stdout.flush()  # at interpreter exit, a write error would bypass the handlers below
            return exit_code
    except BrokenPipeError:  # the consumer of stdout, such as `head`, closed the pipe
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except USER_ERRORS as error:
        print_error(error)
        return 1
    except KeyboardInterrupt:
        return 130
