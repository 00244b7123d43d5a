"""PDF writer: the engraved score on numbered pages, typeset with Typst."""

import json
import re
import tempfile
from pathlib import Path

import typst

from keras_notes.core.notes import Notes
from keras_notes.core.options import WriteOptions
from keras_notes.formats import fonts
from keras_notes.formats.engraving import engrave_pages

PAPER_SIZES = {"a4": ("a4", 210, 297), "letter": ("us-letter", 216, 279)}  # Typst name, width and height in mm
PIXELS_PER_MM = 4
RESERVED_HEIGHT_MM = 37  # for the margins, the title and the tempo mark
CREDITS_HEIGHT_MM = 9  # only a MusicXML source has credits
_WEB_FONT_PATTERN = re.compile(r"@font-face \{[^}]*\}")
# User text is passed as JSON data, so it is never parsed as markup.
_TEMPLATE = b"""
#let score = json(bytes(sys.inputs.score))
#set document(title: score.title, date: none)
#set page(paper: score.paper, margin: (x: 0mm, top: 10mm, bottom: 12mm), numbering: if score.pages.len() > 1 { "1" })
#set block(spacing: 0mm)
#block(height: 10mm, width: 100%, inset: (x: 10mm), clip: true, align(center, text(17pt, score.title)))
#let credit(body, width: 100%) = block(height: 5mm, width: width, inset: (top: 1mm), clip: true, text(10pt, body))
#if score.subtitle != "" { credit(align(center, score.subtitle)) }
#if score.composer + score.lyricist != "" {
  pad(x: 10mm, grid(columns: (1fr, 1fr), credit(score.lyricist), credit(align(right, score.composer))))
}
#if score.tempo_mark != "" { block(height: 4mm, inset: (x: 20mm), text(11pt, score.tempo_mark)) }
#for page in score.pages { block(image(bytes(page), format: "svg", width: 100%)) }
"""


def write_notes(notes: Notes, path: Path, options: WriteOptions) -> None:
    paper, width_mm, height_mm = PAPER_SIZES[options.paper]
    height_mm -= RESERVED_HEIGHT_MM + CREDITS_HEIGHT_MM * bool(notes.structure and notes.structure.musicxml)
    engraving = engrave_pages(notes, options, width_mm * PIXELS_PER_MM, height_mm * PIXELS_PER_MM)
    pages = [_WEB_FONT_PATTERN.sub("", page) for page in engraving.pages]
    score_json = json.dumps(
        {**vars(engraving), "title": options.resolved_title, "paper": paper, "pages": pages}, ensure_ascii=False
    )
    # Typst's file access is restricted to this directory, which contains only the font.
    with tempfile.TemporaryDirectory() as temporary_directory:
        if music_characters := set(fonts.MUSIC_CHARACTERS.findall(score_json)):
            fonts.write_music_font(music_characters, Path(temporary_directory, "music.otf"))
        font_book = typst.Fonts(font_paths=[temporary_directory])
        if missing_characters := fonts.find_missing_characters(score_json, font_book, temporary_directory):
            score_json = score_json.translate(dict.fromkeys(map(ord, missing_characters)))
        content = typst.compile(
            _TEMPLATE, root=temporary_directory, font_paths=font_book, sys_inputs={"score": score_json}
        )  # type: ignore[type-var]
    path.write_bytes(content)
