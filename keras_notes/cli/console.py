"""Error messages and progress bars."""

import os
import shutil
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from keras_notes.audio.decoding import read_duration
from keras_notes.core.errors import KerasNotesError
from keras_notes.inference.devices import CLEAR_LINE

USER_ERRORS = (KerasNotesError, OSError)
PROGRESS_DELAY_SECONDS = 1.0


def format_error(error: Exception | str) -> str:
    if isinstance(error, OSError) and error.filename:
        return f"keras-notes: {error.filename}: {error.strerror}"
    return f"keras-notes: {error}"


def print_error(error: Exception | str) -> None:
    print(format_error(error), file=sys.stderr)


def print_warning(message: Warning | str, *details: Any, **options: Any) -> None:
    """Print `message` to stderr, as a replacement for `warnings.showwarning`. On a terminal, clear the line first."""
    print(CLEAR_LINE * sys.stderr.isatty() + format_error(message), file=sys.stderr)


class Progress:
    """A progress bar in seconds of audio, shown only if stderr is a terminal."""

    def __init__(self, bar: Any = None) -> None:
        self._bar = bar
        self.has_failures = False

    @contextmanager
    def report_errors(self) -> Iterator[None]:
        """Catch and print any of `USER_ERRORS` and set `has_failures`, so that the remaining files are processed."""
        try:
            yield
        except BrokenPipeError:
            raise
        except USER_ERRORS as error:
            self.has_failures = True
            self.print_line(format_error(error), sys.stderr)

    def advance(self, seconds: float) -> None:
        if self._bar is not None:
            with self._bar.get_lock():
                self._bar.update(min(seconds, self._bar.total - self._bar.n))

    def print_line(self, line: str, file: TextIO) -> None:
        if self._bar is None:
            print(line, file=file, flush=True)
        else:
            with self._bar.get_lock():
                self._bar.clear()
                print(line, file=file, flush=True)


@contextmanager
def track_progress(recordings: Iterable[Path]) -> Iterator[Progress]:
    if not sys.stderr.isatty():
        yield Progress()
        return
    from tqdm import tqdm

    bar_format = "{percentage:3.0f}% |{bar}| {n:.0f} of {total:.0f} s of audio, {remaining} left"
    total_seconds, (width, height) = sum(map(read_duration, recordings)) + 1e-3, shutil.get_terminal_size()
    tqdm_options: dict[str, Any] = {"bar_format": bar_format, "ncols": width - 1, "nrows": height}
    with tqdm(total=total_seconds, delay=PROGRESS_DELAY_SECONDS, leave=False, **tqdm_options) as bar:
        yield Progress(bar)


@contextmanager
def suppress_stderr() -> Iterator[None]:
    """Redirect stderr to the null device, as TensorFlow's native code logs at import regardless of its log level."""
    sys.stderr.flush()
    saved_stderr_fd, null_fd = os.dup(2), os.open(os.devnull, os.O_WRONLY)
    os.dup2(null_fd, 2)
    try:
        yield
    finally:
        sys.stderr.flush()
        os.dup2(saved_stderr_fd, 2)
        os.close(saved_stderr_fd)
        os.close(null_fd)
