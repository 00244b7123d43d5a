"""SVG writer: the engraved score as one image, with its pages stacked vertically."""

import re
from pathlib import Path
from xml.sax.saxutils import escape

from keras_notes.core.notes import Notes
from keras_notes.core.options import WriteOptions
from keras_notes.formats.engraving import engrave_pages

WIDTH, HEIGHT, TITLE_HEIGHT = 840, 1188, 76  # pixels; A4 aspect ratio
CREDIT_HEIGHT, CREDIT_FONT = 20, 'font-family="serif" font-size="14"'


def write_notes(notes: Notes, path: Path, options: WriteOptions) -> None:
    path.write_bytes(f'<?xml version="1.0" encoding="UTF-8"?>\n{render_svg(notes, options)}'.encode())


def render_svg(notes: Notes, options: WriteOptions) -> str:
    engraving, title = engrave_pages(notes, options, WIDTH, HEIGHT), escape(options.resolved_title)
    credits, y, pages = [], TITLE_HEIGHT, []
    for row in (
        [("50%", "middle", engraving.subtitle)],
        [("40", "start", engraving.lyricist), ("95%", "end", engraving.composer)],
    ):
        credits += [
            f'<text x="{x}" y="{y - 4}" text-anchor="{anchor}" {CREDIT_FONT}>{escape(text)}</text>\n'
            for x, anchor, text in row
            if text
        ]
        y += CREDIT_HEIGHT * any(text for *_, text in row)
    tempo_y = y + 4
    for page in engraving.pages:
        pages.append(f'<g class="page" transform="translate(0 {y:g})">\n{page}</g>\n')
        y += round(float(re.findall(r'height="([\d.]+)px"', page[:400])[0]))
    font_size = min(24, 1.5 * WIDTH / max(len(options.resolved_title), 1))
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{y}" viewBox="0 0 {WIDTH} {y}">\n'
        f'<title>{title}</title>\n<rect width="100%" height="100%" fill="white"/>\n'
        f'<text x="50%" y="48" text-anchor="middle" font-family="serif" font-size="{font_size:.1f}">{title}</text>\n'
        f'<text x="80" y="{tempo_y}" font-family="serif" font-size="15">{engraving.tempo_mark}</text>\n'
        f"{''.join(credits + pages)}</svg>\n"
    )
