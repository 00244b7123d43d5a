"""JSON: `{"format_version": 1, "notes": [{"onset": ..., "offset": ..., "pitch": ..., ...}]}`.

A pitch contour goes under "contour", as the lists "time", "frequency" and "confidence". Named parts go under
"parts", with "name", "program" and "is_drum", and the hits of drum parts under "drum_hits". The sustain pedal goes
under "pedals", with "onset", "offset" and, if there are several parts, "part".
"""

import json
from dataclasses import asdict, replace
from pathlib import Path

from keras_notes.core.contour import Contour
from keras_notes.core.errors import ForeignFileError, LabelError
from keras_notes.core.instrumentation import Instrumentation, Part, deduplicate_names
from keras_notes.core.notes import Note, Notes
from keras_notes.core.options import WriteOptions
from keras_notes.core.pedals import Pedal, pedals_to_controls
from keras_notes.formats.delimited_text import parse_number
from keras_notes.formats.tables import CONTOUR_LAYOUT, parse_contour_row, parse_note

FORMAT_VERSION = 1


def write_notes(notes: Notes, path: Path, options: WriteOptions) -> None:
    document: dict[str, object] = {"format_version": FORMAT_VERSION, "notes": list(map(_format_note, notes))}
    if len(notes.instrumentation.parts) > 1 or notes.instrumentation.drum_indices or notes.program:
        document["parts"] = [
            {"name": name, "program": p.program, "is_drum": p.is_drum} for name, p in notes.parts.items()
        ]
    if notes.part_index is None and (hits := [hit for part in notes.parts.values() if part.is_drum for hit in part]):
        document["drum_hits"] = list(map(_format_note, hits))
    has_parts = len(notes.instrumentation.parts) > 1
    pedals = [
        asdict(pedal) | {"part": name} if has_parts else asdict(pedal)
        for name, part in notes.parts.items()
        for pedal in part.pedals
    ]
    if pedals:
        document["pedals"] = pedals
    if notes.contour is not None:
        document["contour"] = dict(zip(CONTOUR_LAYOUT.headings, notes.contour[:].T.round(6).tolist(), strict=True))
    path.write_bytes(json.dumps(document, indent=1, default=float).encode() + b"\n")


def _format_note(note: Note) -> dict[str, object]:
    record = {**asdict(note), "name": note.name}
    return {key: value for key, value in record.items() if value is not None or key == "velocity"}


def _parse_fields(record: dict[str, object]) -> dict[str, str]:
    return {key.lower(): str(value).strip() for key, value in record.items() if value is not None}


def parse_notes(content: bytes, source: str) -> Notes:
    try:
        document = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise LabelError(f"{source} is not JSON: {error}") from error
    records = document.get("notes") if isinstance(document, dict) else None
    if not isinstance(records, list) or not all(isinstance(record, dict) for record in records):
        raise ForeignFileError(f'{source} must contain an object with a list of objects under "notes"')
    if (version := document.get("format_version", FORMAT_VERSION)) not in (FORMAT_VERSION, str(FORMAT_VERSION)):
        raise LabelError(f"{source} has format_version {version!r}; expected {FORMAT_VERSION}")
    drum_hits = document.get("drum_hits") or []
    if not isinstance(drum_hits, list) or not all(isinstance(hit, dict) for hit in drum_hits):
        raise LabelError(f'{source}: expected a list of objects under "drum_hits"')
    notes = []
    for kind, kind_records in (("note", records), ("drum hit", drum_hits)):
        for number, record in enumerate(kind_records, 1):
            try:
                notes.append(parse_note(_parse_fields(record)))
            except LabelError as error:
                raise LabelError(f"{source}, {kind} {number}: {error}") from error
    contour = None if document.get("contour") is None else _parse_contour(document["contour"], source)
    parts = _parse_parts(document["parts"], source) if document.get("parts") else None
    result = Notes(notes, contour, instrumentation=Instrumentation(parts) if parts else None)
    if document.get("pedals"):
        controls = pedals_to_controls(_parse_pedals(document["pedals"], result.instrumentation.parts, source).items())
        result.instrumentation = replace(result.instrumentation, controls=controls)
    return result


def _parse_pedals(records: object, parts: tuple[Part, ...], source: str) -> dict[int, list[Pedal]]:
    """Return the pedals by their index into `parts`."""
    if not isinstance(records, list) or not all(isinstance(record, dict) for record in records):
        raise LabelError(f'{source}: expected a list of objects under "pedals"')
    names = [part.name for part in parts]
    pedals_by_part: dict[int, list[Pedal]] = {}
    for number, fields in enumerate(map(_parse_fields, records), 1):
        try:
            if (name := fields.get("part", names[0])) not in names:
                raise LabelError(f"expected the name of one of the parts, but got {name!r}")
            pedal = Pedal(parse_number(fields, "onset"), parse_number(fields, "offset"))
        except LabelError as error:
            raise LabelError(f"{source}, pedal {number}: {error}") from error
        pedals_by_part.setdefault(names.index(name), []).append(pedal)
    return pedals_by_part


def _parse_parts(records: object, source: str) -> tuple[Part, ...]:
    parts = []
    for record in records if isinstance(records, list) else [records]:
        match record:
            case {"name": str(name), "program": int(program), "is_drum": bool(is_drum)} if 0 <= program <= 127:
                parts.append(Part(name, program, is_drum))
            case _:
                raise LabelError(f'{source}, parts: expected a "name", a "program" from 0 to 127 and "is_drum" in each')
    return deduplicate_names(parts)


def _parse_contour(columns: object, source: str) -> Contour:
    try:
        if not isinstance(columns, dict) or not all(isinstance(column, list) for column in columns.values()):
            raise LabelError('expected an object whose values are lists, such as "time" and "frequency"')
        if len({len(column) for column in columns.values()}) > 1:
            raise LabelError(f"expected lists of equal length, got lengths {list(map(len, columns.values()))}")
        rows = (dict(zip(columns, map(str, row), strict=True)) for row in zip(*columns.values(), strict=True))
        return Contour([parse_contour_row(row) for row in rows])
    except LabelError as error:
        raise LabelError(f"{source}, contour: {error}") from error
