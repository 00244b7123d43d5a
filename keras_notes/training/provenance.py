"""Records the code, command and data that produced a model's weights, so that the run can be reproduced."""

import shlex
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

import keras

from keras_notes import __version__
from keras_notes.core import checksums, registry
from keras_notes.core.files import StrPath, write_json
from keras_notes.synthesis.pack import Pack

REPOSITORY_ROOT = Path(__file__).parents[2]


def write_provenance(path: Path, pack: Pack, start_from: Sequence[StrPath], teacher: str | None) -> None:
    """Write the git commit, command line, checksums of `start_from` and `teacher`, and `pack`'s summary to `path`."""
    provenance = {
        "version": __version__,
        "commit": _get_git_commit(),
        "command": shlex.join(["keras-notes", *sys.argv[1:]]) if sys.argv[1:2] == ["train"] else None,
        "keras": {"version": keras.__version__, "backend": keras.backend.backend()},
        "start_from_sha256": {str(model): _hash_weights(registry.locate_model(model)) for model in start_from},
        "teacher_sha256": teacher and _hash_weights(registry.locate_model(teacher)),
        "material": pack.summarise(),
    }
    write_json(path, provenance)


def _get_git_commit() -> str | None:
    """Return the git commit, suffixed "-dirty" if tracked files were changed, or None in an installed package."""
    if not (REPOSITORY_ROOT / ".git").exists() or not shutil.which("git"):
        return None
    command = ["git", "describe", "--always", "--dirty", "--abbrev=12", "--exclude=*"]
    return subprocess.run(command, cwd=REPOSITORY_ROOT, capture_output=True, text=True).stdout.strip() or None


def _hash_weights(path: Path) -> str:
    return checksums.compute_sha256(registry.find_file(path, registry.WEIGHTS_FILE) if path.is_dir() else path)
