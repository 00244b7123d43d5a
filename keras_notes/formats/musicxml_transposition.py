"""In-place transposition of the pitches, key signatures and chord symbols of a MusicXML tree."""

from collections.abc import Mapping
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from keras_notes.core.key import compute_key_shift, spell_pitch, spelling_to_fifths
from keras_notes.formats.musicxml_tree import Interval, StaffTranspositions, iterate_measures, parse_pitch

ACCIDENTALS = {-2: "flat-flat", -1: "flat", 0: "natural", 1: "sharp", 2: "double-sharp"}
_ALTERATIONS = {name: alteration for alteration, name in ACCIDENTALS.items()}
_ALTERATIONS |= {"sharp-sharp": 2, "natural-sharp": 1, "natural-flat": -1}
_QUARTER_TONES = {-1.5: "three-quarters-flat", -0.5: "quarter-flat", 0.5: "quarter-sharp", 1.5: "three-quarters-sharp"}
_LETTERS = "CDEFGAB"


def transpose_part(
    part: Element, interval: Interval, to_concert_pitch: bool = False, octave_shifts: Mapping[int, int] | None = None
) -> None:
    """Transpose the notes, keys and chord symbols of `part`. A key beyond seven accidentals is respelled.

    Args:
        to_concert_pitch: Whether to add the part's own <transpose> to `interval`.
        octave_shifts: Further semitones for each pitch, keyed by its MIDI number after the transposition.
    """
    if next(part.iter("pitch"), None) is None and next(part.iter("harmony"), None) is None:
        return
    _add_initial_key(part)
    transpositions = StaffTranspositions()
    sharps_by_staff: dict[str | None, int] = {None: 0}  # the written sharp count by staff number

    def get_interval(staff_number: str | None) -> Interval:
        semitones, fifths = transpositions.get_interval(staff_number) if to_concert_pitch else Interval()
        sharps = sharps_by_staff.get(staff_number or "1", sharps_by_staff[None])
        return Interval(interval.semitones + semitones, compute_key_shift(sharps, interval.fifths + fifths))

    for _, children in iterate_measures(part):
        for element, *_ in sorted(children, key=lambda child: (round(child.start, 6), child[0].tag != "attributes")):
            if element.tag == "note":
                _transpose_note(element, get_interval(element.findtext("staff")), octave_shifts or {})
            elif element.tag == "harmony":
                _transpose_harmony(element, get_interval(element.findtext("staff")))
            elif element.tag == "attributes":
                transpositions.update(element)
                for key in element.findall("key"):
                    key_staff_number = key.get("number")
                    previous_fifths = get_interval(key_staff_number).fifths
                    if key_staff_number is None:
                        sharps_by_staff.clear()
                    sharps_by_staff[key_staff_number] = int(key.findtext("fifths") or 0)
                    _transpose_key(key, get_interval(key_staff_number).fifths, previous_fifths)


def _add_initial_key(part: Element) -> None:
    """Insert a C major <key> into the first measure of `part` if that measure has no <key>."""
    measure = part.findall("measure")[0]
    if measure.find("attributes/key") is None:
        attributes = get_initial_attributes(measure)
        index = sum(child.tag in ("footnote", "level", "divisions") for child in attributes)
        attributes.insert(index, ElementTree.fromstring("<key><fifths>0</fifths></key>"))


def get_initial_attributes(measure: Element) -> Element:
    """Return the <attributes> before the first note of `measure`, inserting the element if there is none."""
    first = next((child for child in measure if child.tag in ("attributes", "note", "forward")), None)
    if first is None or first.tag != "attributes":
        measure.insert(0, first := Element("attributes"))
    return first


def _transpose_key(key: Element, fifths: int, previous_fifths: int) -> None:
    for element in key.findall("fifths"):
        element.text = str(int(element.text or 0) + fifths)
    for element in key.findall("cancel"):
        element.text = str(int(element.text or 0) + previous_fifths)
    for step, alter in zip(key.findall("key-step"), key.findall("key-alter"), strict=False):
        step.text, alteration = _shift_spelling(step.text or "", float(alter.text or 0), fifths)
        alter.text = f"{alteration:g}"


def _shift_spelling(letter: str, alteration: float, fifths: int) -> tuple[str, float]:
    """Return `letter` and `alteration` shifted by `fifths`, keeping the microtonal part of `alteration`."""
    new_letter, new_alteration, _ = spell_pitch(0, spelling_to_fifths(letter.strip(), round(alteration)) + fifths)
    return new_letter, new_alteration + alteration - round(alteration)


def _transpose_spelling(parent: Element, prefix: str, fifths: int) -> tuple[str, float]:
    """Transpose the children `prefix` + "step" and `prefix` + "alter", and return their new values."""
    step, alter = parent.findall(f"{prefix}step")[0], parent.find(f"{prefix}alter")
    step.text, alteration = _shift_spelling(step.text or "", float(parent.findtext(f"{prefix}alter") or 0), fifths)
    if step.get("text"):  # the printed name of the old root; an empty one hides the root
        del step.attrib["text"]
    if alter is not None and not alteration:
        parent.remove(alter)
    elif alteration:
        if alter is None:
            parent.insert(list(parent).index(step) + 1, alter := Element(f"{prefix}alter"))
        alter.text = f"{alteration:g}"
    return step.text, alteration


def _transpose_harmony(harmony: Element, interval: Interval) -> None:
    for tag in ("root", "bass"):
        for element in harmony.findall(tag):
            _transpose_spelling(element, f"{tag}-", interval.fifths)
    for frame in harmony.findall("frame") if interval.semitones % 12 else ():  # its fingering is of the old chord
        harmony.remove(frame)


def _transpose_note(note: Element, interval: Interval, octave_shifts: Mapping[int, int]) -> None:
    if (pitch := note.find("pitch")) is None:
        return
    old_letter, midi_pitch = (pitch.findtext("step") or "").strip(), parse_pitch(pitch)[0] + interval.semitones
    letter, alteration = _transpose_spelling(pitch, "", interval.fifths)
    octave = pitch.findall("octave")[0]
    octave.text = str(
        int(octave.text or "") + (midi_pitch + octave_shifts.get(midi_pitch, 0) - parse_pitch(pitch)[0]) // 12
    )
    for accidental in note.findall("accidental") if interval.fifths else ():
        accidental.text = _QUARTER_TONES.get(alteration) or ACCIDENTALS[min(max(round(alteration), -2), 2)]
    for ornaments in note.iter("ornaments"):
        for mark in (mark for mark in ornaments.findall("accidental-mark") if mark.text in _ALTERATIONS):
            is_lower = mark.get("placement") == "below" or ornaments.find("mordent") is not None
            neighbour_letter = _LETTERS[(_LETTERS.index(old_letter) + (-1 if is_lower else 1)) % 7]
            mark.text = ACCIDENTALS[
                round(_shift_spelling(neighbour_letter, _ALTERATIONS[mark.text or ""], interval.fifths)[1])
            ]
    for technical in note.iter("technical"):  # tablature: the note stays on its string if it can
        for fret in technical.findall("fret"):
            fret.text = str(int(fret.text or 0) + interval.semitones)
            for element in [fret, *technical.findall("string")] if int(fret.text) < 0 else ():
                technical.remove(element)
