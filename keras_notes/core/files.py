"""Atomic file writing, and validation of output paths."""

import hashlib
import json
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

from keras_notes.core.errors import OutputError

StrPath = str | os.PathLike[str]

_reserved_paths: ContextVar[dict[Path, str]] = ContextVar("reserved_paths")  # each with the hint for its error


@contextmanager
def write_atomically(path: StrPath) -> Iterator[Path]:
    """Yield a temporary path for a file or directory, which is moved to `path` if the block succeeds.

    An existing `path` is replaced, unless it was passed to `reserve_path`.
    """
    target_path = Path(path).resolve()
    # Not `tempfile.mkdtemp`: on Windows, the output would inherit that directory's owner-only ACL.
    staging_directory = target_path.parent / f".partial-{os.urandom(6).hex()}"
    staging_directory.mkdir(parents=True)
    temporary_path, hint = staging_directory / target_path.name, _reserved_paths.get({}).get(target_path)
    try:
        yield temporary_path
        moves = {temporary_path: target_path}
        if temporary_path.is_dir() and target_path.is_dir():  # keeps the target directory's other files
            moves = {file: target_path / file.name for file in sorted(temporary_path.iterdir())}
        if hint is not None:
            check_path_unused(path, hint)
        for source, destination in moves.items():
            if hint is None:
                source.replace(destination)
            elif not _move_exclusively(source, destination):
                raise OutputError(f"{path} already exists; {hint}")
    except OSError as error:
        if error.errno and not error.filename:  # as when the disk is full
            error.filename = str(path)
        raise
    finally:
        shutil.rmtree(staging_directory, ignore_errors=True)


def _move_exclusively(source: Path, destination: Path) -> bool:
    """Create `destination` from `source` and return True; or return False if it exists. The check is atomic."""
    try:
        if source.is_dir():
            source.rename(destination)  # never replaces a file or a non-empty directory
        else:
            try:
                destination.hardlink_to(source)
            except OSError:  # FAT and some network file systems have no hard links
                destination.touch(exist_ok=False)
                source.replace(destination)
    except OSError:
        if destination.exists():
            return False
        raise
    return True


@contextmanager
def track_reservations() -> Iterator[None]:
    """Open the context in which `reserve_path` records paths. Each CLI command runs in one."""
    with _reserved_paths.set({}):
        yield


def reserve_path(path: StrPath, hint: str) -> None:
    """Call `check_path_unused` now, and again atomically when `write_atomically` moves a file to `path`."""
    check_path_unused(path, hint)
    _reserved_paths.get({})[Path(path).resolve()] = hint


@contextmanager
def lock_output(path: StrPath) -> Iterator[None]:
    """Raise `OutputError` if another process on this machine holds the lock for `path`. A crash releases it."""
    import filelock

    digest = hashlib.sha256(os.fsencode(os.path.normcase(Path(path).resolve()))).hexdigest()
    try:
        lock = filelock.FileLock(Path(tempfile.gettempdir(), f"keras-notes-{digest[:32]}.lock")).acquire(blocking=False)
    except filelock.Timeout:
        raise OutputError(f"{path} is the output of another running command; choose another output path") from None
    with lock:
        yield


def write_json(path: StrPath, content: object) -> None:
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")


def check_path_unused(path: StrPath, hint: str) -> None:
    """Raise `OutputError`, with `hint` in its message, if `path` is a file or a non-empty directory."""
    path = Path(path)
    if any(path.iterdir()) if path.is_dir() else path.exists():
        raise OutputError(f"{path} already exists; {hint}")


def check_not_inputs(outputs: Iterable[StrPath], inputs: Iterable[StrPath]) -> None:
    """Raise `OutputError` if one of `outputs` is the same file as one of `inputs`, including through a link."""

    def get_file_id(path: StrPath) -> tuple[int, int]:
        file_stat = Path(path).stat()
        return file_stat.st_dev, file_stat.st_ino

    input_ids = {get_file_id(path) for path in inputs if Path(path).exists()}
    for path in outputs:
        if Path(path).exists() and get_file_id(path) in input_ids:
            raise OutputError(f"{path} is also an input, and would be overwritten; choose another output path")


def check_writable(path: StrPath) -> None:
    """Raise `OSError` if `path` is a directory or its nearest existing parent is not writable."""
    if Path(path).is_dir():
        raise OutputError(f"{path} is a directory; expected a file path")
    tempfile.TemporaryFile(dir=next(parent for parent in Path(path).resolve().parents if parent.exists())).close()
