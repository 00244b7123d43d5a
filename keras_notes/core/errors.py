"""Exceptions and warnings for invalid input. Each message is one line that names the cause."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

_FULL_INSTALL_HINT = "`pip uninstall keras-notes-runtime` and `pip install .`, which brings TensorFlow and Keras"
_EXTRA_HINTS = {
    "ai_edge_litert": '`pip install "./runtime[litert]"`',
    "huggingface_hub": '`pip install "./runtime[hub]"`',
    "mirdata": '`pip install ".[data]"`',
}


class KerasNotesError(Exception):
    """The base class of this package's exceptions.

    Example:
        >>> try:
        ...     kn.transcribe("nowhere.wav")
        ... except kn.KerasNotesError as error:
        ...     print(error)
        nowhere.wav...
    """


class AudioError(KerasNotesError, ValueError):
    """A recording or an array of samples can't be read."""


class TruncatedError(AudioError):
    """A recording is truncated or partly corrupt. From `transcribe`, `notes` holds the readable part's notes."""

    notes: Any = None


class LabelError(KerasNotesError, ValueError):
    """Notes or a note file can't be read, written or used as training labels."""


class ForeignFileError(LabelError):
    """A file has a note format's suffix but other content, such as lyrics in a .txt file."""


class ModelError(KerasNotesError, ValueError):
    """A model can't be found, loaded, trained or exported."""


class OutputError(KerasNotesError, OSError):
    """Writing to the output path would overwrite existing data."""


class OptionError(KerasNotesError, ValueError):
    """An option is out of its range, or contradicts another."""


class DeviceError(KerasNotesError, OSError):
    """A microphone or a MIDI port can't be found or used."""


class LabelWarning(UserWarning):
    """Some recordings are excluded, or their labels are probably incorrect."""


class SkippedWarning(UserWarning):
    """A directory contains files that were skipped as unsupported."""


class DeviceWarning(UserWarning):
    """A microphone's samples are all zero."""


class InstallError(KerasNotesError, ModuleNotFoundError):
    """A dependency is missing from keras-notes-runtime, or an extra is not installed."""


def format_list(items: Sequence[object], max_count: int) -> str:
    """Join the first `max_count` items and count the rest, as in "a, b and 3 more"."""
    omitted_count = len(items) - max_count
    return ", ".join(map(str, items[:max_count])) + (f" and {omitted_count} more" if omitted_count > 0 else "")


@contextmanager
def translate_import_errors() -> Iterator[None]:
    try:
        yield
    except InstallError:
        raise
    except ModuleNotFoundError as error:
        raise create_install_error(error.name or "") from error


def create_install_error(module_name: str) -> InstallError:
    hint = _EXTRA_HINTS.get(module_name.partition(".")[0], _FULL_INSTALL_HINT)
    message = f"this needs {module_name}, which is not installed; in the source directory of keras-notes, run {hint}"
    return InstallError(message, name=module_name)
