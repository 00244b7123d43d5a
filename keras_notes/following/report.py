"""Writers of a `Comparison`: JSON, timed labels, or an HTML page."""

import json
from pathlib import Path

from keras_notes.core.config import FORMAT_VERSION
from keras_notes.core.errors import LabelError, translate_import_errors
from keras_notes.core.files import check_not_inputs, write_atomically
from keras_notes.following.comparison import Comparison

SUFFIXES = (".json", ".html", ".csv")
JSON_FIELDS = ("status", "pitch", "quarter", "bar", "onset", "played", "timing_error", "timing", "cents", "intonation")


def check_suffix(path: Path) -> None:
    if path.suffix.lower() not in SUFFIXES:
        raise LabelError(f"{path}: a comparison's file name must end in one of {', '.join(SUFFIXES)}")


def write_comparison(comparison: Comparison, path: Path) -> list[Path]:
    check_suffix(path)
    check_not_inputs([path], comparison.inputs)
    if path.suffix.lower() == ".csv":
        return comparison.labels().save(path)
    if path.suffix.lower() == ".json":
        text = format_json(comparison)
    else:
        with translate_import_errors():
            from keras_notes.following.page import render_page

        text = render_page(comparison, path.stem)
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8")
    return [path]


def format_json(comparison: Comparison) -> str:
    """Return one line of JSON. Fields without a value are omitted."""
    notes = [{key: value for key in JSON_FIELDS if (value := getattr(n, key)) is not None} for n in comparison.notes]
    fields = {
        "format_version": FORMAT_VERSION,
        "performance": comparison.performance_name,
        "bars": comparison.bars,
        "part": comparison.part,
        "transposition": comparison.transposition,
        "tuning_cents": comparison.tuning_cents,
        "notes": notes,
    }
    return json.dumps({key: value for key, value in fields.items() if value is not None}) + "\n"
