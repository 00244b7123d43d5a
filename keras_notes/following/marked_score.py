"""The engraved score of a report, with a shape for each mistake and a playback time for each bar."""

import re
from bisect import bisect_right
from collections import defaultdict
from dataclasses import dataclass, replace
from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement

from keras_notes.core.notes import Notes
from keras_notes.core.options import WriteOptions
from keras_notes.following.comparison import Comparison
from keras_notes.following.descriptions import format_played_pitch
from keras_notes.following.results import Mistake, NoteResult, list_mistakes
from keras_notes.formats.engraving import engrave_pages

PAGE_HEIGHT, LEFT_CROP, RIGHT_CROP = 2400, 18, 34  # pixels; a page's margins are mostly cropped
FIRST_ID_COLOUR = 0x5A0000  # each note is engraved in this colour plus its index, which identifies it in the SVG
STATUS_COLOURS = {"right": "#007A5E", "wrong": "#D11A00", "missed": "#2159D1", "not played": "#8C8C8C"}
MARK_COLOURS = (
    STATUS_COLOURS | {"extra": "#8A2BB8"} | dict.fromkeys(("early", "late", "pause", "flat", "sharp"), "#A65300")
)
# Lengths are in Verovio's units, in which a staff space is 180. A path starts at the centre of its notehead.
NOTEHEAD_WIDTH, STAFF_SPACE, LABEL_SIZE = 226, 180, 300
MARK_PATHS = {
    "wrong": "m-210-190h420v380h-420z",
    "missed": "m-220 0a220 220 0 1 0 440 0a220 220 0 1 0-440 0",
    "extra": "m-130 0h260m-130-130v260",
    "early": "m90 -110-180 110 180 110",
    "late": "m-90 -110 180 110-180 110",
    "pause": "m-60-140v280m120 0v-280",
    "flat": "m0-150v300m-100-120 100 120 100-120",
    "sharp": "m0 150v-300m-100 120 100-120 100 120",
}


@dataclass(frozen=True)
class _Notehead:
    quarter: float
    pitch: int
    x: float
    y: float
    measure: Element


def render_marked_score(comparison: Comparison, bar_times: dict[int, float], width: int) -> str:
    """Return SVG pages of `width` pixels. `bar_times` maps the index of each played bar to its start in seconds."""
    score, structure = comparison.score, comparison.score.structure
    assert structure
    array = score.array
    score = Notes(array, None, None, replace(structure, is_on_grid=True), score.instrumentation, score.part_index)
    id_colours = {index: f"#{FIRST_ID_COLOUR + index:06X}" for index in range(len(array))}
    keys = list(zip(array.quarter.tolist(), array.rounded_pitch.tolist(), strict=True))
    keys_by_colour = {colour: keys[index] for index, colour in id_colours.items()}
    # A note that was played twice shows its last result.
    results = {_get_key(note.quarter, note.pitch): note for note in comparison.notes if note.status != "extra"}
    pages = [
        _parse_page(page, f"w{width}")
        for page in engrave_pages(score, WriteOptions(), LEFT_CROP + width + RIGHT_CROP, PAGE_HEIGHT, id_colours).pages
    ]
    noteheads = []
    for measure in (measure for page in pages for measure in _find_groups(page, "measure")):
        measure_noteheads = []
        for element in _find_groups(measure, "note"):
            glyph = element.find("g[@class='notehead']/use")
            if (key := keys_by_colour.get(element.get("color", "").upper())) and glyph is not None:
                result = results.get(_get_key(*key))
                colour = STATUS_COLOURS[result.status if result else "not played"]
                element.attrib |= {"color": colour, "fill": colour}
                x, y = _parse_numbers(glyph.get("transform", ""))[:2]
                measure_noteheads.append(_Notehead(*key, x + NOTEHEAD_WIDTH / 2, y, measure))
        if measure_noteheads:  # the others are tied from earlier bars
            bar_index = int(structure.find_bar_indices(max(head.quarter for head in measure_noteheads) + 1e-3))
            _add_bar_button(measure, bar_index, int(structure.bars["number"][bar_index]), bar_times.get(bar_index))
        noteheads += measure_noteheads
    mistakes = [m for m in list_mistakes(comparison.notes) if m.kind == "extra" or _is_shown(m.note, results)]
    _add_marks(mistakes, noteheads, comparison)
    return "".join(ElementTree.tostring(page, "unicode") for page in pages)


def render_mark_icon(kind: str) -> str:
    """Return an inline SVG of the mark for `kind`, a key of `MARK_COLOURS`."""
    colour = MARK_COLOURS[kind]
    notehead = f'<ellipse rx="125" ry="88" transform="rotate(-20)" fill="{colour}"/>' * (kind in STATUS_COLOURS)
    path = f'<path class="mark" d="M0 0{MARK_PATHS.get(kind, "")}" color="{colour}"/>'
    return f'<svg class="icon" viewBox="-260 -260 520 520" aria-hidden="true">{notehead}{path}</svg>'


def _get_key(quarter: float, pitch: int) -> tuple[float, int]:
    return round(round(quarter, 4), 3), pitch


def _is_shown(note: NoteResult, results: dict[tuple[float, int], NoteResult]) -> bool:
    return results[_get_key(note.quarter, note.pitch)] is note


def _parse_page(page: str, id_prefix: str) -> Element:
    """Parse the SVG `page` without namespaces, make it scalable, and keep only the ids in use, with `id_prefix`."""
    root = ElementTree.fromstring(page)
    used_ids = {root.get("id"), *(element.get("id") for element in root.iterfind("{*}defs/*"))}
    for element in root.iter():
        element.tag = element.tag.rpartition("}")[2]
        if (element_id := element.attrib.pop("id", "")) in used_ids:
            element.set("id", f"{id_prefix}-{element_id}")
        if element.tag == "style":
            element.text = re.sub(r"#(?=p\d+-)", f"#{id_prefix}-", element.text or "")
        if reference := element.attrib.pop("{http://www.w3.org/1999/xlink}href", "").partition("#")[2]:
            element.set("href", f"#{id_prefix}-{reference}")
    width, height = (root.attrib.pop(name).removesuffix("px") for name in ("width", "height"))
    root.set("viewBox", f"{LEFT_CROP} 0 {float(width) - LEFT_CROP - RIGHT_CROP:g} {height}")
    for content in root.iterfind("svg"):
        content.attrib |= {"width": width, "height": height}
    return root


def _find_groups(parent: Element, class_name: str) -> list[Element]:
    return [group for group in parent.iter("g") if group.get("class", "").partition(" ")[0] == class_name]


def _parse_numbers(text: str) -> list[float]:
    return [float(number) for number in re.findall(r"-?[\d.]+", text)]


def _get_bounds(measure: Element) -> tuple[float, float, float, float]:
    """Return the left, top, right and bottom of the staff lines of `measure`."""
    numbers = [n for line in measure.iterfind("g[@class='staff']/path") for n in _parse_numbers(line.get("d", ""))]
    x_values, y_values = numbers[::2] or [0], numbers[1::2] or [0]
    return min(x_values), min(y_values), max(x_values), max(y_values)


def _add_bar_button(measure: Element, bar_index: int, bar_number: int, time: float | None) -> None:
    if time is not None:
        left, top, right, bottom = _get_bounds(measure)
        bounds = {
            "x": left,
            "y": top - 2 * STAFF_SPACE,
            "width": right - left,
            "height": bottom - top + 4 * STAFF_SPACE,
        }
        attributes = {"class": "bar", "role": "button", "tabindex": "0", "aria-label": f"Play from bar {bar_number}"}
        attributes |= {"data-bar": str(bar_index), "data-time": f"{time:.2f}"}
        measure.insert(0, Element("rect", attributes | {name: f"{value:.0f}" for name, value in bounds.items()}))


def _add_marks(mistakes: list[Mistake], noteheads: list[_Notehead], comparison: Comparison) -> None:
    """Draw each of `mistakes` at its notehead, or above or below the staves. `noteheads` are in the order of bars."""
    noteheads_by_key = {_get_key(head.quarter, head.pitch): head for head in reversed(noteheads)}
    onset_heads = sorted(noteheads_by_key.values(), key=lambda head: head.quarter)  # without tied continuations
    quarters = [head.quarter for head in onset_heads]
    occupied_spans: dict[tuple[Element, int, int], list[tuple[float, float]]] = defaultdict(list)
    pitch_limits: dict[Element, tuple[float, float]] = {}  # the least and the greatest y of each measure's noteheads
    for head in noteheads:
        min_y, max_y = pitch_limits.get(head.measure, (head.y, head.y))
        pitch_limits[head.measure] = min(min_y, head.y), max(max_y, head.y)

    def allocate_row(measure: Element, x: float, width: float, direction: int) -> float:
        """Return the y of the nearest row above (-1) or below (1) `measure` that is free for `width` from `x`."""
        row = 0
        while any(start < x + width and x < end for start, end in occupied_spans[measure, direction, row]):
            row += 1
        occupied_spans[measure, direction, row].append((x, x + width))
        _, top, _, bottom = _get_bounds(measure)
        edge = min(top, pitch_limits[measure][0]) if direction < 0 else max(bottom, pitch_limits[measure][1])
        return edge + direction * (2.2 * STAFF_SPACE + row * LABEL_SIZE)

    for mistake in mistakes if noteheads else ():
        note, kind = mistake.note, mistake.kind
        if kind == "extra":
            measure, x = _locate_position(onset_heads, quarters, note.quarter)
            y = allocate_row(measure, x - STAFF_SPACE, 3.6 * LABEL_SIZE, -1)
            _draw_mark(measure, kind, x, y)
            _draw_label(measure, kind, x + STAFF_SPACE, y, format_played_pitch(note, comparison))
        elif notehead := noteheads_by_key.get(_get_key(note.quarter, note.pitch)):
            measure, x = notehead.measure, notehead.x
            y = notehead.y if kind in STATUS_COLOURS else allocate_row(measure, x, NOTEHEAD_WIDTH, 1)
            _draw_mark(measure, kind, x, y)
            if kind == "wrong":
                y = allocate_row(measure, x - STAFF_SPACE, 2.5 * LABEL_SIZE, -1)
                _draw_label(measure, kind, x - STAFF_SPACE, y, format_played_pitch(note, comparison))


def _locate_position(noteheads: list[_Notehead], quarters: list[float], quarter: float) -> tuple[Element, float]:
    """Return the measure and the x coordinate of `quarter`, between the `noteheads` at `quarters`."""
    index = max(bisect_right(quarters, quarter + 1e-3) - 1, 0)
    previous_head, next_head = noteheads[index], noteheads[min(index + 1, len(noteheads) - 1)]
    next_x = next_head.x if next_head.measure is previous_head.measure else _get_bounds(previous_head.measure)[2]
    fraction = max(quarter - previous_head.quarter, 0) / max(next_head.quarter - previous_head.quarter, 1e-2)
    return previous_head.measure, previous_head.x + min(fraction, 1) * (next_x - previous_head.x)


def _draw_mark(measure: Element, kind: str, x: float, y: float) -> None:
    path = f"M{x:.0f} {y:.0f}{MARK_PATHS[kind]}"
    SubElement(measure, "path", {"class": f"mark {kind}", "d": path, "color": MARK_COLOURS[kind]})


def _draw_label(measure: Element, kind: str, x: float, y: float, text: str) -> None:
    attributes = {"class": "pitch", "x": f"{x:.0f}", "y": f"{y + LABEL_SIZE / 3:.0f}", "fill": MARK_COLOURS[kind]}
    SubElement(measure, "text", attributes | {"font-size": str(LABEL_SIZE)}).text = text
