"""Parsing of delimited tables, with the units that their headings specify, as in "Start (ms)"."""

import csv
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import permutations

from keras_notes.core.contour import hz_to_midi
from keras_notes.core.errors import ForeignFileError, LabelError

type Conversion = Callable[[float], float] | None  # None if the value is already in the canonical unit
type Units = Mapping[str, Conversion]
DELIMITERS = "\t;,| "
NUMBER_PATTERN = r"[-+.,]?\d[-+\d.,eE]*"
MAX_HEADER_LINE = 100  # the last line number searched for a header


def milliseconds_to_seconds(time: float) -> float:
    return time / 1000


def _hz_to_pitch(frequency_hz: float) -> float:
    if not frequency_hz > 0:
        raise LabelError(f"expected a pitch above 0 Hz, got {frequency_hz}")
    return round(float(hz_to_midi(frequency_hz)), 2)


TIME_UNITS: Units = {
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds")),
    **dict.fromkeys(("ms", "msec", "millis", "millisecond", "milliseconds"), milliseconds_to_seconds),
}
PITCH_UNITS: Units = {
    **dict.fromkeys(("midi", "key", "name", "note", "number", "nr", "no", "spn", "0-127")),
    **dict.fromkeys(("hz", "hertz"), _hz_to_pitch),
}
FREQUENCY_UNITS: Units = {"hz": None, "hertz": None, "khz": lambda frequency: frequency * 1000}
VELOCITY_UNITS: Units = dict.fromkeys(("midi", "0-127", "1-127"))
UNIT_STOP_WORDS = ("in", "from", "start", "decimal", "time", "pitch", "velocity")  # as in "(in decimal seconds)"
# Listed so that a heading such as "start_ticks" raises a unit error instead of being ignored.
UNSUPPORTED_UNITS = ("samples", "frames", "ticks", "beats", "min", "minutes", "us", "cents")


def find_ambiguous_number(cells: Iterable[str]) -> str | None:
    """Return a cell such as "1,250" whose separator may be decimal or thousands, unless another cell resolves it."""
    numbers = [cell for cell in cells if re.fullmatch(r"[\d.,]+", cell)]
    candidates = [cell for cell in numbers if not cell.isdigit() or len(cell) > 3]
    is_grouped = all(re.fullmatch(r"[1-9]\d{0,2}([.,]\d{3})+", cell) for cell in candidates)
    return candidates[0] if candidates and is_grouped else None


def split_unit(heading: str) -> tuple[str, str]:
    """Split `heading` into a lower-case name and unit. The unit is in brackets or is a recognised last word."""
    heading = heading.lower().strip()
    if bracket_match := re.fullmatch(r"(.*?)[(\[](.*)[)\]](.*)", heading):
        return bracket_match[1] + bracket_match[3], bracket_match[2].strip()
    unit_pattern = "|".join(("midi", "hz", "hertz", "khz", *TIME_UNITS, *UNSUPPORTED_UNITS))
    if suffix_match := re.fullmatch(rf"(.+?)(?:[ _/]+in)?[ _/]+({unit_pattern})", heading):
        return suffix_match[1], suffix_match[2]
    return heading, ""


def find_conversion(heading: str, units: Units) -> Conversion:
    """Return the conversion from the unit in `heading` to the canonical unit. Raise if it is not in `units`.

    Every word must denote the same unit, so that neither "10 ms" nor "min.sec" is parsed as one of its words.
    """
    unit = split_unit(heading)[1]
    words = (word.rstrip(".") for word in re.findall(r"[^\s,_]+", re.sub(r"(?<=\d) ?(-|–|\.\.+|to) ?", "-", unit)))
    unit_words = [word for word in words if word not in UNIT_STOP_WORDS]
    conversions = {units.get(word) for word in unit_words}
    if not set(unit_words) <= set(units) or len(conversions) > 1:
        raise LabelError(f"the column {heading!r} is in {unit!r}; convert it to {next(iter(units))}")
    return next(iter(conversions), None)


@dataclass(frozen=True)
class TableLayout:
    headings: Mapping[str, Sequence[str]]  # maps each column name to its aliases
    required_count: int  # number of leading columns that are required; a headerless table has them in order
    units: Mapping[str, Units]  # accepted units by column name
    substitutes: Mapping[str, str] = field(default_factory=dict)  # maps a required column to one that can replace it

    @property
    def required_columns(self) -> list[str]:
        return list(self.headings)[: self.required_count]

    def find_missing_columns(self, header: Sequence[str]) -> list[str]:
        return [name for name in self.required_columns if not {name, self.substitutes.get(name)} & set(header)]

    def resolve_column(self, heading: str) -> str:
        """Return the column name for a `heading` such as "Start time (s)", or `heading` in lower case if unknown."""
        stem = re.sub(r"[\W_]", "", split_unit(heading)[0])
        return next((name for name, aliases in self.headings.items() if stem in (name, *aliases)), heading.lower())


def decode_lines(content: bytes, source: str) -> list[str]:
    if b"\0" in content:
        raise ForeignFileError(f"{source} is not text in UTF-8; save it again in that encoding")
    return content.decode("utf-8-sig", errors="replace").splitlines()


def parse_number(fields: Mapping[str, str], column: str, default: float | None = None) -> float:
    """Parse `fields[column]`, allowing a decimal comma. An empty cell raises unless `default` is given."""
    if not (text := fields.get(column, "")):
        if default is None:
            raise LabelError(f"the {column} is missing")
        return default
    try:
        return float(text.replace(",", "."))
    except ValueError:
        raise LabelError(f"the {column} {text!r} is not a number") from None


def read_rows[Row](
    content: bytes, source: str, layout: TableLayout, parse_row: Callable[[dict[str, str]], Row]
) -> list[Row]:
    """Apply `parse_row` to each row's cells, keyed by column name. Errors name `source` and the line number."""
    lines = decode_lines(content, source)
    try:
        header_line, delimiter, header = _find_header(lines, source, layout) or _infer_header(lines, source, layout)
        data_lines = (line.strip(" ") for line in lines[header_line:])
        reader = csv.reader(data_lines, delimiter=delimiter, skipinitialspace=True)
        rows = [(header_line + reader.line_num, [cell.strip() for cell in row]) for row in reader]
    except csv.Error as error:
        raise LabelError(f"{source} is not a table: {error}; is a quotation mark left open?") from error
    records, previous_line = [], header_line
    headings = _split_cells(lines[header_line - 1], delimiter) if header_line else []
    conversions = _find_conversions(headings, layout, f"{source}, line {header_line}")
    millisecond_columns = [i for i, name in enumerate(header) if conversions.get(name) is milliseconds_to_seconds]
    time_cells = (cells[i] for i in millisecond_columns for _, cells in rows if i < len(cells))
    if ambiguous_number := find_ambiguous_number(time_cells):
        raise LabelError(
            f"{source}: {ambiguous_number!r} ms may have a decimal mark or a thousands separator; use integers"
        )
    for line_number, cells in rows:
        if line_number > previous_line + 1 and any(
            _is_data_row(text, delimiter) for text in lines[previous_line + 1 : line_number]
        ):
            raise LabelError(f"{source}, line {previous_line + 1}: a quotation mark is left open; close it")
        previous_line = line_number
        # Skip comments ("# ", unlike a spreadsheet's #REF!) and Audacity's frequency ranges, which start with \.
        if not any(cells) or cells[0].startswith("# ") or cells[0] == "\\":
            continue
        try:
            if any(cells[len(header) :]):
                raise LabelError(f"the row has {len(cells)} cells, and the table has {len(header)} columns")
            fields = dict(zip(header, cells, strict=False))
            for column, convert_unit in conversions.items():
                if fields.get(column):
                    fields[column] = str(convert_unit(parse_number(fields, column)))
            records.append(parse_row(fields))
        except LabelError as error:
            if _resolve_columns(cells, layout) != header:
                raise LabelError(f"{source}, line {line_number}: {error}") from error
            conversions = _find_conversions(cells, layout, f"{source}, line {line_number}")  # repeated header
    return records


def _find_conversions(headings: list[str], layout: TableLayout, location: str) -> dict[str, Callable[[float], float]]:
    columns = dict(zip(_resolve_columns(headings, layout), headings, strict=True))
    columns = {name: heading for name, heading in columns.items() if name in layout.units}
    try:
        conversions = {name: find_conversion(heading, layout.units[name]) for name, heading in columns.items()}
    except LabelError as error:
        raise LabelError(f"{location}: {error}") from error
    for unit_column, other_column in permutations(columns, 2):
        if (
            conversions[unit_column]
            and layout.units[unit_column] is layout.units[other_column]
            and not split_unit(columns[other_column])[1]
        ):
            raise LabelError(
                f"{location}: {columns[unit_column]!r} has a unit, but {columns[other_column]!r} has none; add it"
            )
    return {name: conversion for name, conversion in conversions.items() if conversion}


def _is_data_row(line: str, delimiter: str) -> bool:
    """Return whether `line` has two or more numeric cells, unlike the continuation of a quoted comment."""
    return sum(bool(re.fullmatch(NUMBER_PATTERN, cell.strip(' "'))) for cell in line.split(delimiter)) >= 2


def _resolve_columns(headings: list[str], layout: TableLayout) -> list[str]:
    exact_names = {heading.lower() for heading in headings} & set(layout.headings)  # these take priority over aliases
    names = [h.lower() if (name := layout.resolve_column(h)) in exact_names else name for h in headings]
    redundant_names = [substitute for name, substitute in layout.substitutes.items() if name in names]
    return ["" if name in redundant_names else name for name in names]


def _split_cells(line: str, delimiter: str) -> list[str]:
    cells = next(csv.reader([line.strip(" ")], delimiter=delimiter, skipinitialspace=True), [])
    return [cell.strip() for cell in cells]


def _find_header(lines: list[str], source: str, layout: TableLayout) -> tuple[int, str, list[str]] | None:
    """Return the header's line number, delimiter and column names, or None if there is no header."""
    for line_number, text in enumerate(lines[:MAX_HEADER_LINE], 1):
        for delimiter in DELIMITERS:
            header = _resolve_columns(_split_cells(text, delimiter), layout)
            if not layout.find_missing_columns(header):
                if duplicates := [name for name in layout.headings if header.count(name) > 1]:
                    raise LabelError(f"{source}, line {line_number}: duplicate column {duplicates[0]!r}")
                return line_number, delimiter, header
    return None


def _infer_header(lines: list[str], source: str, layout: TableLayout) -> tuple[int, str, list[str]]:
    """Return line 0, the delimiter and the required columns if any row matches them; otherwise raise."""
    columns = layout.required_columns
    for index, text in enumerate(lines[:MAX_HEADER_LINE]):
        for delimiter in DELIMITERS:
            cells = _split_cells(text.rstrip(delimiter), delimiter)
            if len(cells) >= min(len(columns), 2) and all(re.fullmatch(NUMBER_PATTERN, cell) for cell in cells[:2]):
                _reject_incomplete_header(lines[:index], delimiter, len(cells), source, layout)
                if len(cells) == len(columns):
                    return 0, delimiter, columns
    raise ForeignFileError(f"{source} has no header line with {', '.join(columns)}, nor exactly those columns")


def _reject_incomplete_header(
    lines: list[str], delimiter: str, cell_count: int, source: str, layout: TableLayout
) -> None:
    """Raise if one of the `lines` above a data row is a header for `cell_count` cells, and name what it lacks."""
    for line_number, text in enumerate(lines, 1):
        cells = _split_cells(text.rstrip(delimiter), delimiter)
        is_header = len(cells) == cell_count and not any(re.fullmatch(NUMBER_PATTERN, cell) for cell in cells)
        if is_header and not text.startswith("# "):
            missing_columns = layout.find_missing_columns(_resolve_columns(cells, layout))
            names = (" or ".join(filter(None, (name, layout.substitutes.get(name)))) for name in missing_columns)
            error_type = LabelError if layout.required_count - len(missing_columns) > 1 else ForeignFileError
            raise error_type(f"{source}, line {line_number}: the header {cells} has no column for {', '.join(names)}")
