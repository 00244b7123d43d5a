"""MusicXML as an element tree: decoding of any variant, and the elements that both reading and editing need."""

import io
import math
import re
import zipfile
from collections.abc import Iterator
from typing import NamedTuple
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from keras_notes.core.key import spelling_to_fifths

MAX_XML_BYTES = 100_000_000  # after decompression
PITCH_CLASSES = dict(zip("CDEFGAB", (0, 2, 4, 5, 7, 9, 11), strict=True))


class Interval(NamedTuple):
    semitones: int = 0
    fifths: int = 0


class TimedElement(NamedTuple):
    element: Element  # a child of <measure>
    start: float  # quarter notes from the start of the measure
    length: float
    divisions: float  # per quarter note


def parse_tree(content: bytes) -> Element:
    """Return the <score-partwise> root of plain or compressed MusicXML `content`, converting <score-timewise>."""
    content = extract_document(content)
    declaration = re.match(rb"""<\?xml[^>]*encoding=["'](?!utf-)([\w.-]+)""", content, re.IGNORECASE)
    # Expat can't decode multi-byte encodings such as Shift_JIS.
    root = ElementTree.fromstring(content.decode(declaration[1].decode()) if declaration else content)
    if root.tag == "score-timewise":
        root.tag, parts = "score-partwise", {}
        for measure in root.findall("measure"):
            root.remove(measure)
            for part in measure.findall("part"):
                if (part_id := part.get("id", "")) not in parts:
                    parts[part_id] = ElementTree.SubElement(root, "part", id=part_id)
                ElementTree.SubElement(parts[part_id], "measure", measure.attrib).extend(part)
    if root.tag != "score-partwise":
        raise ValueError(f"expected the root element <score-partwise> or <score-timewise>, got <{root.tag}>")
    return root


def extract_document(content: bytes) -> bytes:
    """Return the XML document in `content`, extracting it if `content` is a ZIP archive (.mxl)."""
    if not content.startswith(b"PK"):
        return content.lstrip()
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        if any(member.file_size > MAX_XML_BYTES for member in archive.infolist()):
            raise ValueError(f"it is larger than the limit of {MAX_XML_BYTES // 10**6} MB")
        container = ElementTree.fromstring(archive.read("META-INF/container.xml"))
        return archive.read(container.findall(".//{*}rootfile")[0].attrib["full-path"])


def serialise_tree(root: Element) -> bytes:
    return b'<?xml version="1.0" encoding="UTF-8"?>\n' + ElementTree.tostring(root, "unicode").encode()


def iterate_measures(part: Element) -> Iterator[tuple[Element, list[TimedElement]]]:
    """Yield each <measure> of `part` with its children, except <backup>, and their positions."""
    divisions = 1.0
    for measure in part.findall("measure"):
        position, chord_start, children = 0.0, 0.0, []
        for element in measure:
            start, length = position, float(element.findtext("duration") or 0) / divisions
            if not 0 <= length < math.inf:
                raise ValueError(f"bar {measure.get('number')} has duration {length}; expected a finite value >= 0")
            if element.tag == "note":
                if element.find("chord") is None:
                    chord_start, position = position, position + length
                start = chord_start
            elif element.tag == "backup":
                position = max(position - length, 0)
                continue
            elif element.tag == "forward":
                position += length
            elif element.tag == "attributes":
                divisions = float(element.findtext("divisions") or divisions)
            children.append(TimedElement(element, start, length, divisions))
        yield measure, children


def parse_pitch(pitch: Element) -> tuple[int, int]:
    """Return the written MIDI number of a <pitch>, and its position on the line of fifths."""
    letter, alteration = (pitch.findtext("step") or "").strip(), round(float(pitch.findtext("alter") or 0))
    midi_pitch = PITCH_CLASSES[letter] + alteration + 12 * int(pitch.findtext("octave") or "") + 12
    return midi_pitch, spelling_to_fifths(letter, alteration)


class StaffTranspositions:
    """The current interval from written to sounding pitch, on each staff of a part."""

    def __init__(self) -> None:
        self._intervals: dict[str | None, Interval] = {None: Interval()}

    def update(self, attributes: Element) -> None:
        for transpose in attributes.findall("transpose"):
            semitones = round(float(transpose.findtext("chromatic") or 0))
            diatonic_steps = int(transpose.findtext("diatonic") or round(semitones * 7 / 12))
            if transpose.get("number") is None:
                self._intervals.clear()
            octaves = int(transpose.findtext("octave-change") or 0)
            self._intervals[transpose.get("number")] = Interval(
                semitones + 12 * octaves, 7 * semitones - 12 * diatonic_steps
            )

    def get_interval(self, staff_number: str | None) -> Interval:
        return self._intervals.get(staff_number or "1", self._intervals[None])
