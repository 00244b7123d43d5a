"""A model directory's `SHA256SUMS`, in `sha256sum` format. A corrupt file may still load and give wrong notes."""

import hashlib
from pathlib import Path

from keras_notes.core.errors import ModelError
from keras_notes.core.files import write_atomically

FILE_NAME = "SHA256SUMS"


def compute_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def record_checksum(path: Path) -> None:
    """Write the checksum of `path` to its directory's `SHA256SUMS`, keeping the other entries."""
    checksums = _read_checksums(path.parent) | {path.name: compute_sha256(path)}
    text = "".join(f"{digest}  {name}\n" for name, digest in sorted(checksums.items()))
    with write_atomically(path.parent / FILE_NAME) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8")


def verify_checksum(path: Path) -> None:
    """Raise `ModelError` if `path` doesn't match its recorded checksum."""
    if (expected_digest := _read_checksums(path.parent).get(path.name)) and expected_digest != compute_sha256(path):
        raise ModelError(
            f"{path} is damaged: it has changed since it was saved. Copy it again; or, if you changed it yourself, "
            f"delete {path.with_name(FILE_NAME)}"
        )


def have_checksums(*paths: Path) -> bool:
    return all(path.name in _read_checksums(path.parent) for path in paths)


def _read_checksums(directory: Path) -> dict[str, str]:
    if not (directory / FILE_NAME).is_file():
        return {}
    lines = map(str.split, (directory / FILE_NAME).read_text(encoding="utf-8-sig", errors="replace").splitlines())
    return {fields[1].removeprefix("*"): fields[0].lower() for fields in lines if len(fields) == 2}
