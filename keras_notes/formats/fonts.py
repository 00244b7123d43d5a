"""The fonts of a PDF: Verovio's music font, and a check that every other character has a glyph."""

import re
import unicodedata
import warnings
from collections.abc import Iterable
from importlib.resources import files
from pathlib import Path
from xml.etree import ElementTree

import typst

from keras_notes.core.errors import SkippedWarning, format_list

MUSIC_FONT = "Leipzig"
MUSIC_CHARACTERS = re.compile("[\ue000-\uf8ff]")  # SMuFL, for tempo marks, chord symbols and dynamics in text
_EMBEDDED_CHARACTERS = re.compile("[\0-\u017f\u2013-\u2022\u2026\u2669-\u266f]")  # in the fonts that Typst contains
_TEXT_TEMPLATE = b"#set document(date: datetime(year: 2000, month: 1, day: 1))\n#sys.inputs.text"


def write_music_font(characters: Iterable[str], path: Path) -> None:
    """Write Verovio's outlines of the SMuFL `characters` as an OpenType font, as Typst can't read its web font."""
    from fontTools.fontBuilder import FontBuilder
    from fontTools.pens.t2CharStringPen import T2CharStringPen
    from fontTools.svgLib.path import parse_path

    data_directory, widths, outlines = files("verovio") / "data", {".notdef": 0}, {}
    remaining_codes = {f"{ord(character):04X}" for character in characters}
    outlines[".notdef"] = T2CharStringPen(0, None).getCharString()
    for font_name in (MUSIC_FONT, "Bravura"):  # Bravura has the glyphs that Leipzig lacks
        if not remaining_codes:
            break
        for glyph in ElementTree.fromstring((data_directory / f"{font_name}.xml").read_bytes()).iter("g"):
            if (code := glyph.attrib["c"]) in remaining_codes:
                remaining_codes.remove(code)
                widths[code] = round(float(glyph.get("h-a-x") or glyph.attrib["w"]))
                pen = T2CharStringPen(widths[code], None)
                glyph_root = ElementTree.fromstring((data_directory / font_name / f"{code}.xml").read_bytes())
                for element in glyph_root.iter("path"):
                    parse_path(element.get("d", ""), pen)
                outlines[code] = pen.getCharString()
    builder = FontBuilder(1000, isTTF=False)
    builder.setupGlyphOrder(list(widths))
    builder.setupCharacterMap({int(code, 16): code for code in list(widths)[1:]})
    builder.setupCFF(MUSIC_FONT, {}, outlines, {})
    builder.setupHorizontalMetrics({code: (width, 0) for code, width in widths.items()})
    builder.setupHorizontalHeader(ascent=800, descent=-200)
    builder.setupNameTable({"familyName": MUSIC_FONT, "styleName": "Regular", "psName": MUSIC_FONT})
    builder.setupOS2(usWeightClass=400)
    builder.setupPost()
    builder.save(path)


def find_missing_characters(text: str, fonts: typst.Fonts, root: str) -> list[str]:
    """Return the characters of `text` that none of `fonts` has, and warn about them."""

    def find_missing(characters: list[str]) -> list[str]:
        try:  # PDF/A forbids the box that stands for a missing glyph
            inputs = {"text": " ".join(characters)}
            typst.compile(_TEXT_TEMPLATE, root=root, font_paths=fonts, sys_inputs=inputs, pdf_standards="a-2b")  # type: ignore
        except typst.TypstError:
            middle = len(characters) // 2
            return find_missing(characters[:middle]) + find_missing(characters[middle:]) if middle else characters
        return []

    candidates = {c for c in set(text) if not _EMBEDDED_CHARACTERS.match(c)}
    candidates = {c for c in candidates if unicodedata.category(c)[0] not in "CZ" or MUSIC_CHARACTERS.match(c)}
    missing_characters = find_missing(sorted(candidates)) if candidates else []
    if missing_characters:
        scripts = sorted({unicodedata.name(c, "unknown").split()[0] for c in missing_characters})
        warnings.warn(
            f"the PDF omits {format_list(missing_characters, 8)}: no font is installed for {format_list(scripts, 5)}; "
            "install one, such as Noto Sans or Noto Sans CJK, or write .svg for a browser",
            SkippedWarning,
            stacklevel=2,
        )
    return missing_characters
