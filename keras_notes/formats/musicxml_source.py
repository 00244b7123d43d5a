"""Edits of the MusicXML file that notes were read from, which keep its lyrics, marks and layout."""

import re
from collections.abc import Collection
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

import numpy as np

from keras_notes.core.instruments import Instrument
from keras_notes.core.notes import Notes
from keras_notes.core.options import WriteOptions
from keras_notes.formats.musicxml_reader import parse_swing, parse_tempo
from keras_notes.formats.musicxml_transposition import get_initial_attributes, transpose_part
from keras_notes.formats.musicxml_tree import Interval, extract_document, iterate_measures, parse_tree
from keras_notes.formats.repeats import JUMP_ATTRIBUTES
from keras_notes.notation.staves import MIN_CHORDAL_DENSITY, get_requested_staff_count

CLEFS = {"treble": ("G", 2, 0), "treble_8vb": ("G", 2, -1), "alto": ("C", 3, 0), "bass": ("F", 4, 0)}
CLEFS |= {"bass_8vb": ("F", 4, -1), "percussion": ("percussion", 2, 0)}
_ATTRIBUTE_ORDER = [
    *("divisions", "key", "time", "staves", "part-symbol"),
    *("instruments", "clef", "staff-details", "transpose"),
]


def load_source(notes: Notes) -> Element:
    """Return the tree of `notes.structure.musicxml`, with the part and the transposition of `notes`."""
    assert notes.structure
    root = parse_tree(notes.structure.musicxml)
    if notes.part_index is not None:
        _keep_part(root, notes.part_index)
    for part in root.findall("part") if any(notes.structure.transposition) else ():
        transpose_part(part, Interval(*notes.structure.transposition))
    return root


def get_unchanged_source(notes: Notes, options: WriteOptions) -> bytes | None:
    """Return the source document of `notes` if it is partwise UTF-8 that needs no edit, and otherwise None."""
    structure = notes.structure
    if not structure or structure.written_bars is not None or any(structure.transposition):
        return None
    if notes.part_index is not None or options.changes_notation or options.instrument or options.title is not None:
        return None
    if options.staves:  # `edit_source` checks whether the count differs
        return None
    document = extract_document(structure.musicxml)
    return document if re.match(rb"(?is)<\?xml[^>]*utf-8.{0,500}<score-partwise", document) else None


def edit_source(notes: Notes, options: WriteOptions) -> Element | None:
    """Return the source tree of `notes` with `options` applied, or None if a new layout is required."""
    structure, instrument = notes.structure, options.instrument
    if not structure or not structure.musicxml or structure.written_bars is not None or options.changes_notation:
        return None
    root = load_source(notes)
    if options.staves and not _has_staff_count(root, notes, options):
        return None
    if instrument:
        if not _is_playable(root, notes, instrument):
            return None
        _set_instrument(root, notes, instrument)
    if options.title is not None:
        credits = [credit for credit in root.findall("credit") if credit.findtext("credit-type") == "title"]
        _remove_children(root, [*root.findall("work"), *root.findall("movement-title"), *credits])
        root.insert(0, work := Element("work"))
        ElementTree.SubElement(work, "work-title").text = options.title
    return root


def _remove_children(parent: Element, children: Collection[Element]) -> None:
    parent[:] = [child for child in parent if child not in children]


def _has_staff_count(root: Element, notes: Notes, options: WriteOptions) -> bool:
    """Return whether each part of `root`, the source of `notes`, has the staves that `options.staves` requires."""
    parts = notes.instrumentation.parts
    parts = parts if notes.part_index is None else parts[notes.part_index : notes.part_index + 1]
    programs = [part.program for part in parts if not part.is_drum]
    return all(
        get_requested_staff_count(options.staves, part.program, programs)
        in (None, max((int(staves.text or 1) for staves in element.iter("staves")), default=1))
        for part, element in zip(parts, root.findall("part"), strict=False)
        if not part.is_drum
    )


def _is_playable(root: Element, notes: Notes, instrument: Instrument) -> bool:
    """Return whether `root` has one pitched part whose staff count and chord density are valid for `instrument`."""
    if len(root.findall("part")) > 1 or any(part.is_drum for part in notes.parts.values()):
        return False
    if instrument.clef and any(int(staves.text or 1) > 1 for staves in root.iter("staves")):
        return False
    quarters = notes.array.quarter[notes.array.value > 0]
    max_density = {"line": 1, "double stops": MIN_CHORDAL_DENSITY, "chords": np.inf}[instrument.texture]
    return len(quarters) <= max_density * len(set(quarters.tolist())) or not len(quarters)


def format_clef(clef: str, staff_number: int) -> str:
    sign, line, octave = CLEFS[clef]
    octave_xml = f"<clef-octave-change>{octave}</clef-octave-change>" * bool(octave)
    return f'<clef number="{staff_number}"><sign>{sign}</sign><line>{line}</line>{octave_xml}</clef>'


def format_transposition(instrument: Instrument) -> str:
    octaves = int(instrument.semitones / 12)
    semitones = instrument.semitones - 12 * octaves
    interval = f"<diatonic>{(7 * semitones - instrument.fifths) // 12}</diatonic><chromatic>{semitones}</chromatic>"
    return f"<transpose>{interval}{f'<octave-change>{octaves}</octave-change>' * bool(octaves)}</transpose>"


def _set_instrument(root: Element, notes: Notes, instrument: Instrument) -> None:
    (part,), pitches = root.findall("part"), notes.array.rounded_pitch
    shift_semitones = instrument.fit_to_range(pitches) - pitches
    octave_shifts = dict(zip((pitches - instrument.semitones).tolist(), shift_semitones.tolist(), strict=True))
    transpose_part(part, Interval(-instrument.semitones, -instrument.fifths), True, octave_shifts)
    for attributes in part.iter("attributes"):
        _remove_children(
            attributes, attributes.findall("transpose") + attributes.findall("clef") * bool(instrument.clef)
        )
    for note in part.iter("note"):
        _remove_children(note, note.findall("instrument"))
    reset_stems(part)
    attribute_xmls = [format_clef(instrument.clef, 1)] if instrument.clef else []
    attribute_xmls += [format_transposition(instrument)] if instrument.semitones else []
    _merge_attributes(part.findall("measure")[0], list(map(ElementTree.fromstring, attribute_xmls)))
    for declaration in root.iterfind("part-list/score-part"):
        declaration[:] = ElementTree.fromstring(
            f'<a><part-name>{instrument.name}</part-name><score-instrument id="I1"><instrument-name>{instrument.name}'
            f'</instrument-name></score-instrument><midi-instrument id="I1"><midi-program>{instrument.program + 1}'
            "</midi-program></midi-instrument></a>"
        )


def reset_stems(part: Element) -> None:
    """Remove the <stem> elements of `part` where a staff has one voice, as their direction depends on the pitch."""
    for measure in part.findall("measure"):
        notes = measure.findall("note")
        voices = {(note.findtext("staff"), note.findtext("voice")) for note in notes}
        for note in notes:
            is_only_voice = (
                sum(staff == note.findtext("staff") or voice == note.findtext("voice") for staff, voice in voices) == 1
            )
            if is_only_voice and note.findtext("stem") in ("up", "down") and note.find("grace") is None:
                _remove_children(note, note.findall("stem"))


def _merge_attributes(measure: Element, earlier_elements: list[Element]) -> None:
    """Add `earlier_elements` to the initial <attributes> of `measure`. Later ones override those for the same staff."""
    attributes = get_initial_attributes(measure)
    latest_elements: dict[tuple[str, str], Element] = {}
    for element in [*earlier_elements, *attributes]:
        staff_number = element.get("number", "1" if element.tag == "clef" else "")
        if not staff_number:
            latest_elements = {key: other for key, other in latest_elements.items() if other.tag != element.tag}
        latest_elements[element.tag, staff_number] = element
    rank_by_tag = {tag: rank for rank, tag in enumerate(_ATTRIBUTE_ORDER)}
    attributes[:] = [
        latest_elements[key]
        for key in sorted(latest_elements, key=lambda key: (rank_by_tag.get(key[0], len(rank_by_tag)), key[1]))
    ]


def _keep_part(root: Element, index: int) -> None:
    """Remove all parts of `root` except part `index`, after copying their tempo and navigation marks to it."""
    parts = root.findall("part")
    part, other_parts = parts[index], parts[:index] + parts[index + 1 :]
    measures = list(iterate_measures(part))
    for other_part in other_parts:
        for (measure, children), (_, other_children) in zip(measures, iterate_measures(other_part), strict=False):
            existing_kinds = {_get_system_mark_kind(element) for element in measure} | {None}
            for element, start, _, divisions in other_children:
                if _get_system_mark_kind(element) in existing_kinds:
                    continue
                if element.tag == "barline":
                    _remove_children(measure, [c.element for c in children if _is_same_barline(c.element, element)])
                    measure.insert(0 if element.get("location") == "left" else len(measure), element)
                    continue
                # Insert the mark before the last note or rest that starts at or before it.
                anchors = [child for child in children if child.element.tag == "note" and child.start <= start + 1e-6]
                anchor = max(anchors, key=lambda child: round(child.start, 6), default=None)
                offset_quarters = (
                    start + float(element.findtext("offset") or 0) / divisions - (anchor.start if anchor else 0)
                )
                _remove_children(element, [child for child in element if child.tag in ("offset", "voice", "staff")])
                if anchor and abs(offset_quarters) > 1e-6:
                    offset_element = ElementTree.fromstring(
                        f'<offset sound="yes">{offset_quarters * anchor.divisions:g}</offset>'
                    )
                    element.insert(len(element.findall("direction-type")), offset_element)
                measure.insert(list(measure).index(anchor.element) if anchor else len(measure), element)
    _remove_children(root, other_parts)
    for part_list in root.findall("part-list"):
        part_list[:] = [element for element in part_list.findall("score-part") if element.get("id") == part.get("id")]
    for measure, _ in measures if other_parts else ():  # the full score's line breaks don't suit one part
        _remove_children(measure, measure.findall("print"))
        measure.attrib.pop("width", None)


def _is_same_barline(first: Element, second: Element) -> bool:
    return first.tag == second.tag and first.get("location", "right") == second.get("location", "right")


def _get_system_mark_kind(element: Element) -> str | None:
    """Return the kind of `element` if it is a repeat, tempo, swing or navigation mark for all parts, or None."""
    if element.tag == "barline":
        marks = [child.tag for child in element if child.tag in ("ending", "repeat")]
        return f"{element.get('location', 'right')} {marks}" if marks else None
    if element.tag not in ("direction", "sound"):
        return None
    if parse_tempo(element):
        return "tempo"
    if parse_swing(element):
        return "swing"
    names = [name for sound in element.iter("sound") for name in JUMP_ATTRIBUTES if name in sound.attrib]
    names += [child.tag for child in element.iter() if child.tag in ("rehearsal", "segno", "coda")]
    return names[0] if names else None


def keep_measures(root: Element, indices: range, tempo: float) -> None:
    """Remove the measures outside `indices`, keeping the attributes, `tempo` and swing in effect at their start."""
    for part_index, part in enumerate(root.findall("part")):
        measures = part.findall("measure")
        part[:] = kept_measures = measures[indices.start : indices.stop]
        if not kept_measures:
            continue
        earlier_elements = [e for measure in measures[: indices.start] for e in measure.iterfind("attributes/*")]
        _merge_attributes(kept_measures[0], [e for e in earlier_elements if e.tag in _ATTRIBUTE_ORDER])
        index = list(kept_measures[0]).index(get_initial_attributes(kept_measures[0]))
        earlier_marks = [e for m in measures[: indices.start] for e in m if e.tag in ("direction", "sound")]
        swing_marks = [e for e in earlier_marks if parse_swing(e) or e.find(".//swing") is not None]
        if swing_marks and parse_swing(swing_marks[-1]):
            kept_measures[0].insert(index + 1, _remove_tempo(swing_marks[-1]))
        if indices.start and not part_index:
            kept_measures[0].insert(index + 1, Element("sound", tempo=f"{tempo:g}"))


def _remove_tempo(mark: Element) -> Element:
    """Remove the tempo and the offset of the <direction> or <sound> `mark`, and return it."""
    _remove_children(mark, mark.findall("direction-type[metronome]") + mark.findall("offset"))
    for sound in mark.iter("sound"):
        sound.attrib.pop("tempo", None)
    return mark
