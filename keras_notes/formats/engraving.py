"""Engraving of a score as SVG pages, with Verovio."""

import re
from collections.abc import Iterator, Mapping
from copy import deepcopy
from dataclasses import dataclass
from importlib.resources import files
from xml.etree.ElementTree import Element

import verovio

from keras_notes.core.errors import LabelError
from keras_notes.core.notes import Notes
from keras_notes.core.options import WriteOptions, sanitise_text
from keras_notes.formats import musicxml
from keras_notes.formats.musicxml_reader import ScoreReader
from keras_notes.formats.musicxml_source import edit_source, reset_stems
from keras_notes.formats.musicxml_tree import parse_tree, serialise_tree
from keras_notes.notation.layout import ScoreLayout

ZOOM_PERCENT = 40  # pixels per 100 Verovio units, which are tenths of a millimetre
BEAT_SYMBOLS = {0.5: "♪", 0.75: "♪.", 1: "♩", 1.5: "♩."}
BARS_PER_CHUNK = 200  # Verovio's run time is superlinear in the bar count


@dataclass(frozen=True)
class Engraving:
    pages: list[str]  # SVG documents, cropped to their content's height, with unique element ids
    tempo_mark: str  # plain text, because Verovio's tempo mark needs a web font that only browsers load
    subtitle: str = ""
    composer: str = ""
    lyricist: str = ""


def engrave_pages(
    notes: Notes, options: WriteOptions, width: int, height: int, colours: Mapping[int, str] | None = None
) -> Engraving:
    """Engrave `notes` on pages of at most `width` by `height` pixels. `colours` is keyed by note index."""
    credits = {}
    if (root := edit_source(notes, options)) is not None:
        credits = _read_credits(root, options)
        documents, tempo_mark = [_prepare_source(root, notes, colours or {})], ""
    else:
        layout, marks = musicxml.build_layout(notes, options, colours)
        documents = [musicxml.build_document(layout, bars, "", marks, False) for bars in _split_chunks(layout)]
        if notes.structure and notes.structure.musicxml:
            credits = _read_credits(parse_tree(notes.structure.musicxml), options)
        beat_symbol, tempo = BEAT_SYMBOLS.get(layout.bar_lines[0].metre.quarters_per_beat), round(layout.tempo)
        tempo_mark = f"{beat_symbol} = {tempo}" if beat_symbol else f"{tempo} beats a minute"
    verovio.enableLog(verovio.LOG_OFF)
    toolkit = verovio.toolkit(False)
    toolkit.setResourcePath(str(files("verovio") / "data"))  # the default path is set only in the importing thread
    page = {"pageWidth": width * 100 // ZOOM_PERCENT, "pageHeight": height * 100 // ZOOM_PERCENT, "scale": ZOOM_PERCENT}
    margins = {"pageMarginLeft": 100, "pageMarginRight": 100, "pageMarginTop": 20, "pageMarginBottom": 20}
    spacing = {
        "spacingLinear": 0.3,
        "spacingSystem": 8,
        "lyricWordSpace": 2.2,
        "defaultBottomMargin": 1.2,
        "adjustPageHeight": True,
    }
    ledger_lines = {"ledgerLineExtension": 0.8, "ledgerLineThickness": 0.28}  # the defaults barely pass the noteheads
    output = {"header": "none", "footer": "none", "xmlIdSeed": 1, "svgFormatRaw": True}
    toolkit.setOptions(page | margins | spacing | ledger_lines | output)
    pages = []
    for document in documents:
        if not toolkit.loadData(document):
            raise LabelError("Verovio failed to parse the score's MusicXML")
        pages += [toolkit.renderToSVG(index + 1) for index in range(toolkit.getPageCount())]
    return Engraving([_prefix_ids(page, index) for index, page in enumerate(pages, 1)], tempo_mark, **credits)


def _read_credits(root: Element, options: WriteOptions) -> dict[str, str]:
    """Return the subtitle, composer and lyricist, from the metadata or else from the printed credits."""

    def find_text(kind: str, *paths: str) -> str:
        paths += (f"credit[credit-type='{kind}']/credit-words",)
        texts = ([element.text or "" for element in root.iterfind(path)] for path in paths)
        return sanitise_text(next(filter(None, (", ".join(filter(None, items)) for items in texts)), ""))

    format_creator_path = "identification/creator[@type='{}']".format
    subtitle = find_text("subtitle", "work/work-title") if root.findtext("movement-title") else find_text("subtitle")
    return {
        "subtitle": subtitle if options.title is None and subtitle != options.resolved_title else "",
        "composer": find_text("composer", format_creator_path("composer")),
        "lyricist": find_text("lyricist", format_creator_path("lyricist"), format_creator_path("poet")),
    }


def _prepare_source(root: Element, notes: Notes, colours: Mapping[int, str]) -> str:
    """Serialise `root` for Verovio, with `colours` applied by note index and stems reset if `notes` are transposed."""
    array = notes.full_array
    colours_by_note = {
        (round(float(array.quarter[i]), 4), int(array.pitch[i])): colour for i, colour in colours.items()
    }
    for element, quarter, pitch in ScoreReader(root).iterate_noteheads() if colours else ():
        if colour := colours_by_note.get((round(quarter, 4), pitch)):
            element.set("color", colour)
    if notes.structure and notes.structure.transposition[0]:
        for part in root.findall("part"):
            reset_stems(part)
    _split_pedal_changes(root)
    return serialise_tree(root).decode()


def _split_pedal_changes(root: Element) -> None:
    """Replace each pedal change in `root` with a stop and a start, as Verovio draws no pedal line after a change."""
    for measure in root.iterfind("part/measure"):
        for direction in measure.findall("direction/direction-type/pedal[@type='change']/../.."):
            start_direction = deepcopy(direction)
            start_direction[:] = [
                e for e in start_direction if e.tag != "direction-type" or e.find("pedal") is not None
            ]
            for element, pedal_type in ((direction, "stop"), (start_direction, "start")):
                for pedal in element.iter("pedal"):
                    pedal.set("type", pedal_type)
            measure.insert(list(measure).index(direction) + 1, start_direction)


def _split_chunks(score: ScoreLayout) -> Iterator[range]:
    """Split `score` into ranges of about `BARS_PER_CHUNK` bars, or up to twice that to keep a tie intact."""
    start, bar_count = 0, len(score.bar_lines)
    for index in range(BARS_PER_CHUNK, bar_count - BARS_PER_CHUNK // 4):
        is_tied = any(voice[0].ends_tie for staff in score.staves for voice in staff[index].voices)
        if index - start >= BARS_PER_CHUNK * (1 + is_tied):
            yield range(start, index)
            start = index
    yield range(start, bar_count)


def _prefix_ids(page: str, page_number: int) -> str:
    """Prefix the ids in `page` with `page_number`, as Verovio reuses glyph and style ids on every page."""
    for root_id in re.findall(r'<svg[^>]* id="([^"]+)"', page[:600]):
        page = page.replace(f"#{root_id} ", f"#p{page_number}-{root_id} ")
    return re.sub(r'( id="|href="#)', rf"\1p{page_number}-", page)
