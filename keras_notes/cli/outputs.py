"""The output paths of `transcribe` and `convert`."""

import itertools
import os
import unicodedata
import warnings
from argparse import Namespace
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from keras_notes import audio, formats
from keras_notes.analysis.analyzer import analyse_notes
from keras_notes.core.errors import AudioError, LabelError, OutputError, SkippedWarning
from keras_notes.core.file_formats import FORMATS, has_generic_suffix, is_note_file
from keras_notes.core.notes import Notes
from keras_notes.core.options import WriteOptions


def plan_outputs(arguments: Namespace, from_notes: bool = False) -> dict[Path, list[Path]]:
    """Map each file in `arguments.inputs` to its output paths. The inputs are note files if `from_notes`.

    Subdirectories are preserved, and no two inputs have the same output path.
    """
    relative_names: dict[Path, Path] = {}
    input_kind, format_names = "note files" if from_notes else "recordings", arguments.format or []
    for source in arguments.inputs:
        if not source.is_dir():
            relative_names[source] = _remove_infix(Path(source.name)) if from_notes else Path(source.name)
        elif from_notes and (note_files := _find_note_files(source)):
            relative_names |= note_files
        elif not from_notes and (recordings := audio.find_recordings(source, report_skipped=True)):
            relative_names |= {path: path.relative_to(source) for path in recordings}
        else:
            raise (LabelError if from_notes else AudioError)(f"{source}: the directory contains no {input_kind}")
    relative_names = _remove_duplicate_sources(relative_names)
    if arguments.out:
        if len(relative_names) > 1:
            raise OutputError(f"-o expects one input, but got {len(relative_names)} {input_kind}; use --out-dir")
        if any(FORMATS[name] is not formats.find_format(arguments.out) for name in format_names):
            raise OutputError(f"the suffix of {arguments.out} doesn't agree with --format {', '.join(format_names)}")
        return {source: [arguments.out] for source in relative_names}
    default_format = "pdf" if from_notes or arguments.lead_sheet else "mid"
    suffixes = [FORMATS[name].output_suffix for name in dict.fromkeys(format_names or [default_format])]
    stems = assign_unique_stems(relative_names)
    return {path: [arguments.out_dir / f"{stem}{suffix}" for suffix in suffixes] for path, stem in stems.items()}


def save_notes(notes: Notes, targets: Sequence[Path], options: WriteOptions) -> str:
    """Write `notes` to `targets` with `options`, and return a summary of the paths, tempo, metre and key."""
    notes, options = formats.apply_selection(notes, options)
    written_paths = [path for target in targets for path in formats.write_notes(notes, target, options)]
    summary = f"{len(notes)} notes -> {', '.join(map(str, written_paths))}"
    if notes and any(formats.find_format(target).has_metre for target in targets):
        summary += f"\n  {analyse_notes(notes, options)}"
    return summary


def _remove_duplicate_sources(names: dict[Path, Path]) -> dict[Path, Path]:
    """Return `names` without the sources that have the same real path and relative name as an earlier source."""
    unique_sources: dict[tuple[str, Path], Path] = {}
    for source, name in names.items():
        unique_sources.setdefault((os.path.realpath(source), name), source)
    return {source: names[source] for source in unique_sources.values()}


def assign_unique_stems(names: dict[Path, Path]) -> dict[Path, Path]:
    """Map each source in `names` to a unique output stem: by default, its relative name without the suffix.

    Collisions are resolved by adding the differing parent directories, then the source's suffix, then a number.
    """
    names = dict(names)
    for sources in _find_stem_collisions(names):
        directories = [source.absolute().parent.resolve().parts[1:] for source in sources]
        common_depth = len(os.path.commonprefix(directories))
        if len(set(directories)) > 1:
            for source, parts in zip(sources, directories, strict=True):
                names[source] = Path(*parts[common_depth:], names[source].name)
    stems = {source: name.with_suffix("") for source, name in names.items()}
    colliding_sources = [source for sources in _find_stem_collisions(names) for source in sources]
    used_keys = {_normalise_path(stems[source]) for source in stems.keys() - colliding_sources}
    for source in colliding_sources:
        numbered_names = (Path(f"{names[source]}-{number}") for number in itertools.count(2))
        candidates = itertools.chain([names[source]], numbered_names)
        stems[source] = next(name for name in candidates if _normalise_path(name) not in used_keys)
        used_keys.add(_normalise_path(stems[source]))
    return stems


def _find_stem_collisions(names: dict[Path, Path]) -> list[list[Path]]:
    """Return each group of two or more sources in `names` whose relative names have the same normalised stem."""
    sources_by_stem = defaultdict(list)
    for source, name in names.items():
        sources_by_stem[_get_stem_key(name)].append(source)
    return [sources for sources in sources_by_stem.values() if len(sources) > 1]


def _find_note_files(directory: Path) -> dict[Path, Path]:
    """Map each note file under `directory` to its relative name.

    Skip, with a `SkippedWarning`, any file with a generic suffix that has no notes or has another file's stem.
    """
    paths = [path for path in directory.rglob("*") if is_note_file(path) and not path.name.startswith(".")]
    relative_names, stem_keys = {}, set()
    for path in sorted(paths, key=lambda path: (has_generic_suffix(path), path)):
        name = _remove_infix(path.relative_to(directory))
        if has_generic_suffix(path) and (_get_stem_key(name) in stem_keys or formats.is_foreign_file(path)):
            warnings.warn(f"skipped {path}: it has no notes, or another input has the same stem", SkippedWarning, 2)
        else:
            relative_names[path] = name
            stem_keys.add(_get_stem_key(name))
    return relative_names


def _remove_infix(name: Path) -> Path:
    """Remove ".notes" from the stem of `name`, so that song.notes.csv converts to song.pdf."""
    return name.with_stem(name.stem.removesuffix(FORMATS["csv"].infix) or name.stem)


def _get_stem_key(name: Path) -> str:
    return _normalise_path(name.with_suffix(""))


def _normalise_path(path: Path) -> str:
    """Return `path` NFC-normalised and case-folded, as a key for detecting collisions on any file system."""
    return unicodedata.normalize("NFC", str(path)).casefold()
