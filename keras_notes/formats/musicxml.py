"""MusicXML writer for a `ScoreLayout`."""

import math
from bisect import bisect_left
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from xml.sax.saxutils import escape

import numpy as np

from keras_notes import __version__
from keras_notes.core.chords import QUALITIES
from keras_notes.core.instrumentation import NO_PART
from keras_notes.core.metre import BEAT_STEPS, Metre
from keras_notes.core.notes import Notes
from keras_notes.core.options import WriteOptions, sanitise_text
from keras_notes.formats import smf
from keras_notes.formats.musicxml_directions import Direction, OctaveSigns, format_direction, list_directions
from keras_notes.formats.musicxml_source import edit_source, format_clef, format_transposition, get_unchanged_source
from keras_notes.formats.musicxml_transposition import ACCIDENTALS
from keras_notes.formats.musicxml_tree import serialise_tree
from keras_notes.notation.arrangement import merge_parts
from keras_notes.notation.drums import get_drum_notation
from keras_notes.notation.layout import PartLayout, ScoreLayout, lay_out_score
from keras_notes.notation.symbols import Bar, Notehead, Symbol

DIVISIONS = 480  # per quarter note
LYRIC_TOLERANCE_SECONDS = 0.15
_TYPES = ("long", "breve", "whole", "half", "quarter", "eighth", "16th", "32nd", *(f"{2**n}th" for n in range(6, 11)))
_PROLOGUE = """<?xml version="1.0" encoding="UTF-8"?>
<!DOCTYPE score-partwise PUBLIC "-//Recordare//DTD MusicXML 4.0 Partwise//EN" "http://www.musicxml.org/dtds/partwise.dtd">
"""


@dataclass(frozen=True)
class NoteMarks:
    """The `colours` and `lyrics` of notes, each keyed by the note's index into `Notes.full_array`."""

    colours: Mapping[int, str]
    lyrics: Mapping[int, str]


def write_notes(notes: Notes, path: Path, options: WriteOptions) -> None:
    if not (content := get_unchanged_source(notes, options)):
        if (root := edit_source(notes, options)) is not None:
            content = serialise_tree(root)
        else:
            score, marks = build_layout(notes, options)
            content = build_document(score, range(len(score.bar_lines)), options.resolved_title, marks).encode()
    path.write_bytes(content)


def build_layout(
    notes: Notes, options: WriteOptions, colours: Mapping[int, str] | None = None
) -> tuple[ScoreLayout, NoteMarks]:
    """Return a new layout of `notes`, and its `colours` and lyrics. Repeats are unfolded, as layouts have none."""
    notes = notes.unfold()
    if options.instrument:
        notes = merge_parts(notes, options.instrument)
    return lay_out_score(notes, options), NoteMarks(colours or {}, _match_lyrics(notes))


def _match_lyrics(notes: Notes) -> dict[int, str]:
    """Map note indices to the MIDI lyrics of `notes`, by the nearest onset within `LYRIC_TOLERANCE_SECONDS`.

    Only the onsets of the lyric's part are matched; a lyric with `NO_PART` uses the first pitched part.
    """
    array = notes.full_array
    lyrics: dict[int, str] = {}
    for time, kind, content, part_index in notes.instrumentation.messages if notes else ():
        if kind == "lyric" and (text := sanitise_text(smf.decode_text(content))):
            is_in_part = array.part_indices == (notes.array.part_indices.min() if part_index == NO_PART else part_index)
            distances = np.where(is_in_part, abs(array.onset - time), np.inf)
            if distances[index := int(distances.argmin())] < LYRIC_TOLERANCE_SECONDS:
                lyrics[index] = f"{lyrics[index]} {text}" if index in lyrics else text
    return lyrics


def build_document(score: ScoreLayout, bars: range, title: str, marks: NoteMarks, show_tempo: bool = True) -> str:
    """Return a standalone MusicXML document for the range `bars`. `show_tempo` applies to the first tempo mark."""
    declarations, parts = [], []
    for part_number, part in enumerate(score.parts, 1):
        declarations.append(_format_declaration(part, f"P{part_number}", len(score.parts) > 1))
        measures, directions, octave_signs = [], list_directions(score, part, bars), OctaveSigns(part, bars)
        for bar_index in bars:
            line, is_first = score.bar_lines[bar_index], bar_index == bars.start
            elements = [_wrap_tag("attributes", "".join(_format_attributes(score, part, bar_index, is_first)))]
            if part_number == 1:
                elements += [*_format_tempo_marks(score, bar_index, show_tempo), *_format_chords(score, bar_index)]
            for staff, staff_bars in enumerate(part.staves):
                bar, bar_directions = staff_bars[bar_index], directions.get((staff, bar_index), [])
                elements += _format_bar(bar, line.metre, staff, f"P{part_number}", marks, bar_directions, octave_signs)
            if bar_index == len(score.bar_lines) - 1:
                elements.append('<barline location="right"><bar-style>light-heavy</bar-style></barline>')
            start_tag = f'<measure number="{line.number}"'
            start_tag += ' implicit="yes">' if score.pickup_start and not bar_index else ">"
            measures.append("\n".join([start_tag, *filter(None, elements), "</measure>\n"]))
        parts.append(f'<part id="P{part_number}">\n{"".join(measures)}</part>\n')
    return (
        f'{_PROLOGUE}<score-partwise version="4.0">\n<work><work-title>{escape(title)}</work-title></work>\n'
        f"<identification><encoding><software>keras-notes {__version__}</software></encoding></identification>\n"
        f"<part-list>{''.join(declarations)}</part-list>\n{''.join(parts)}</score-partwise>\n"
    )


def _format_declaration(part: PartLayout, part_id: str, show_name: bool) -> str:
    name, program = escape(sanitise_text(part.instrument.name)), part.instrument.program + 1
    midi_xml_by_id = {f"{part_id}-I": f"<midi-program>{program}</midi-program>"}
    if part.drum_keys:
        channel_xml = f"<midi-channel>{smf.DRUM_CHANNEL + 1}</midi-channel><midi-program>{program}</midi-program>"
        midi_xml_by_id = {
            f"{part_id}-I{k}": f"{channel_xml}<midi-unpitched>{k + 1}</midi-unpitched>" for k in part.drum_keys
        }
    elements = [
        f'<score-instrument id="{instrument_id}"><instrument-name>{name}</instrument-name></score-instrument>'
        for instrument_id in midi_xml_by_id
    ]
    elements += [
        f'<midi-instrument id="{instrument_id}">{content}</midi-instrument>'
        for instrument_id, content in midi_xml_by_id.items()
    ]
    name_xml = f"<part-name{' print-object="no"' * (not show_name)}>{name}</part-name>"
    return f'<score-part id="{part_id}">{name_xml}{"".join(elements)}</score-part>'


def _format_tempo_marks(score: ScoreLayout, index: int, show_first: bool) -> Iterator[str]:
    """Yield the tempo changes of bar `index`. The printed ones are directions, and the rest only affect playback."""
    bar_line, tempo_changes = score.bar_lines[index], score.tempo_changes
    beat_quarters, start_step = bar_line.metre.quarters_per_beat, bar_line.start + score.pickup_start * (not index)
    end_step = score.bar_lines[index + 1].start if index + 1 < len(score.bar_lines) else math.inf

    def format_metronome(beats_per_minute: float, content: str) -> str:
        unit, dots = _get_note_type(Fraction(beat_quarters))
        return (
            f'<direction placement="above"><direction-type><metronome><beat-unit>{unit}</beat-unit>'
            f"{'<beat-unit-dot/>' * dots}<per-minute>{round(beats_per_minute)}</per-minute></metronome>"
            f"</direction-type>{content}</direction>"
        )

    if not index and show_first:
        tempo = tempo_changes[0].quarters_per_minute if tempo_changes else round(score.tempo) * beat_quarters
        yield format_metronome(score.tempo, f'<sound tempo="{tempo:.5g}"/>')
    if not index and score.swing:
        fraction, swing_type = (
            Fraction(score.swing[1]).limit_denominator(12),
            Fraction(score.swing[0] * beat_quarters / 2),
        )
        words, unit = ("Swing", "eighth") if swing_type >= 0.5 else ("Swing sixteenths", "16th")
        yield (
            f'<direction placement="above"><direction-type><words>{words}</words></direction-type><sound><swing>'
            f"<first>{fraction.numerator}</first><second>{fraction.denominator - fraction.numerator}</second>"
            f"<swing-type>{unit}</swing-type></swing></sound></direction>"
        )
    for step, tempo, is_printed in tempo_changes[
        max(bisect_left(tempo_changes, (bar_line.start,)), 1) : bisect_left(tempo_changes, (end_step,))
    ]:
        divisions = _count_divisions(max(step - start_step, 0), bar_line.metre)
        offset = f'<offset sound="yes">{divisions}</offset>' * bool(divisions)
        if is_printed:
            yield format_metronome(tempo / beat_quarters, f'{offset}<sound tempo="{tempo:.5g}"/>')
        else:
            yield f'<sound tempo="{tempo:.5g}">{offset}</sound>'


def _format_chords(score: ScoreLayout, index: int) -> Iterator[str]:
    """Yield the chord symbols of bar `index`, each with its offset from the start of the bar."""
    bar_line = score.bar_lines[index]
    start_step = bar_line.start + score.pickup_start * (not index)
    end_step = (
        score.bar_lines[index + 1].start
        if index + 1 < len(score.bar_lines)
        else bar_line.start + bar_line.metre.bar_steps
    )
    for step in range(start_step, end_step) if score.chords else ():
        if chord := score.chords.get(step):
            letter, alteration = chord.root or ("C", 0)
            root_xml = f"<root-step{' text=""' * (not chord.root)}>{letter}</root-step>"
            root_xml += _wrap_tag("root-alter", str(alteration or ""))
            text = QUALITIES[chord.quality].suffix if chord.quality else chord.text
            offset = _wrap_tag("offset", str(_count_divisions(step - start_step, bar_line.metre) or ""))
            yield f'<harmony><root>{root_xml}</root><kind text="{text}">{chord.musicxml_kind}</kind>{offset}</harmony>'


def _format_bar(
    bar: Bar,
    metre: Metre,
    staff: int,
    part_id: str,
    marks: NoteMarks,
    directions: list[Direction],
    octave_signs: OctaveSigns,
) -> Iterator[str]:
    """Yield the voices of `bar`. Each of `directions` precedes the first voice's symbol that it coincides with."""
    for order, (voice_index, voice) in enumerate(octave_signs.list_voices(bar)):
        if staff or order:
            duration = _count_divisions(sum(symbol.length for symbol in voice), metre)
            yield f"<backup><duration>{duration}</duration></backup>"
        for symbol in voice:
            if clef := bar.clef_changes.get(symbol.start):
                yield _wrap_tag("attributes", format_clef(clef, staff + 1))
            while directions and directions[0].step < symbol.start + symbol.length:
                (step, content), *directions = directions
                yield format_direction(content, staff, _count_divisions(step - symbol.start, metre))
            yield octave_signs.format_start(symbol)
            yield from _format_symbol(symbol, metre, bar, staff, voice_index, part_id, marks)
            yield octave_signs.format_stop(symbol)
        yield from (format_direction(content, staff) for _, content in directions)  # at the end of the bar
        directions = []


def _format_attributes(score: ScoreLayout, part: PartLayout, index: int, is_first: bool) -> Iterator[str]:
    bar, previous_bar = score.bar_lines[index], score.bar_lines[index - 1]
    if is_first:
        yield f"<divisions>{DIVISIONS}</divisions>"
    if (is_first or bar.key != previous_bar.key) and not part.drum_keys:
        yield f"<key><fifths>{bar.key.sharps}</fifths><mode>{'minor' if bar.key.is_minor else 'major'}</mode></key>"
    if is_first or bar.metre != previous_bar.metre:
        yield f"<time><beats>{bar.metre.numerator}</beats><beat-type>{bar.metre.denominator}</beat-type></time>"
    if is_first:
        yield f"<staves>{len(part.staves)}</staves>"
    for staff_number, bars in enumerate(part.staves, 1):
        if is_first or bars[index].clef != bars[index - 1].final_clef:
            yield format_clef(bars[index].clef, staff_number)
    if is_first and part.instrument.semitones:
        yield format_transposition(part.instrument)


def _format_symbol(
    symbol: Symbol, metre: Metre, bar: Bar, staff: int, voice: int, part_id: str, marks: NoteMarks
) -> Iterator[str]:
    note_type, dot_count = _get_note_type(symbol.notated_quarters)
    normal_count = {0: 1, 3: 2, 5: 4}[symbol.tuplet]
    duration_xml = (
        f"<duration>{round(symbol.notated_quarters * DIVISIONS * normal_count / (symbol.tuplet or 1))}</duration>"
    )
    voice_xml, staff_xml = f"<voice>{4 * staff + voice + 1}</voice>", f"<staff>{staff + 1}</staff>"
    value_xml, ratio, bracket = f"<type>{note_type}</type>{'<dot/>' * dot_count}", "", ""
    if symbol.tuplet:
        normal_type = _get_note_type(Fraction(metre.quarters_per_beat) / normal_count)[0]
        ratio = f"<actual-notes>{symbol.tuplet}</actual-notes><normal-notes>{normal_count}</normal-notes>"
        ratio = _wrap_tag("time-modification", f"{ratio}<normal-type>{normal_type}</normal-type>")
        if symbol.start % BEAT_STEPS == 0 or (symbol.start + symbol.length) % BEAT_STEPS == 0:
            bracket = f'<tuplet type="{"stop" if symbol.start % BEAT_STEPS else "start"}"/>'
    if not symbol.heads:
        is_whole_bar, end = symbol.length == metre.bar_steps, symbol.start + symbol.length
        other_voice = bar.voices[1 - voice] if len(bar.voices) > 1 else []
        overlapping_symbols = [s for s in other_voice if s.start < end and symbol.start < s.start + s.length]
        is_hidden = (
            not symbol.tuplet and bool(overlapping_symbols) and (voice or all(s.heads for s in overlapping_symbols))
        )
        rest = f'<rest measure="yes"/>{duration_xml}{voice_xml}'
        rest = rest if is_whole_bar else f"<rest/>{duration_xml}{voice_xml}{value_xml}{ratio}"
        yield f"<note{' print-object="no"' * bool(is_hidden)}>{rest}{staff_xml}{_wrap_tag('notations', bracket)}</note>"
        return
    yield from _format_graces(symbol.graces, voice_xml, staff_xml, marks)
    tie_types = ["stop"] * symbol.ends_tie + ["start"] * symbol.starts_tie
    stem_xml = f"<stem>{'down' if voice else 'up'}</stem>" if len(bar.voices) > 1 else ""
    beams_xml = "".join(f'<beam number="{level}">{beam_type}</beam>' for level, beam_type in enumerate(symbol.beams, 1))
    syllables = [marks.lyrics[h.note_index] for h in (*symbol.graces, *symbol.heads) if h.note_index in marks.lyrics]
    lyric_xml = (
        _wrap_tag("lyric", _wrap_tag("text", escape(" ".join(syllables)))) if syllables and not symbol.ends_tie else ""
    )
    tied_xml = "".join(f'<tied type="{tie}"/>' for tie in tie_types)
    chord_notations = bracket + "<articulations><staccato/></articulations>" * symbol.is_staccato
    for index, head in enumerate(symbol.heads):
        notations = _wrap_tag("notations", tied_xml + chord_notations * (not index))
        instrument_xml = notehead_xml = ""
        if head.drum_key is not None:
            instrument_xml = f'<instrument id="{part_id}-I{head.drum_key}"/>'
            notehead_xml = _wrap_tag("notehead", get_drum_notation(head.drum_key)[1])
        yield (
            f"{_format_note_tag(head, marks)}{'<chord/>' * bool(index)}{_format_pitch(head)}{duration_xml}"
            f"{''.join(f'<tie type="{tie}"/>' for tie in tie_types)}{instrument_xml}{voice_xml}{value_xml}"
            f"{_format_accidental(head)}{ratio}{stem_xml}{notehead_xml}{staff_xml}{beams_xml * (not index)}{notations}"
            f"{lyric_xml * (not index)}</note>"
        )


def _format_graces(heads: list[Notehead], voice_xml: str, staff_xml: str, marks: NoteMarks) -> Iterator[str]:
    """Yield one grace note as a slashed eighth, or several as beamed sixteenths."""
    for index, head in enumerate(heads):
        grace_xml, note_type, beams_xml = '<grace slash="yes"/>', "eighth", ""
        if len(heads) > 1:
            beam_type = "begin" if not index else "continue" if index < len(heads) - 1 else "end"
            grace_xml, note_type = "<grace/>", "16th"
            beams_xml = "".join(f'<beam number="{level}">{beam_type}</beam>' for level in (1, 2))
        yield (
            f"{_format_note_tag(head, marks)}{grace_xml}{_format_pitch(head)}{voice_xml}<type>{note_type}</type>"
            f"{_format_accidental(head)}{staff_xml}{beams_xml}</note>"
        )


def _format_note_tag(head: Notehead, marks: NoteMarks) -> str:
    return f'<note color="{marks.colours[head.note_index]}">' if head.note_index in marks.colours else "<note>"


def _format_pitch(head: Notehead) -> str:
    letter, alteration, octave = head.spelling
    if head.drum_key is not None:
        return f"<unpitched><display-step>{letter}</display-step><display-octave>{octave}</display-octave></unpitched>"
    return f"<pitch><step>{letter}</step>{_wrap_tag('alter', str(alteration or ''))}<octave>{octave}</octave></pitch>"


def _format_accidental(head: Notehead) -> str:
    return f"<accidental>{ACCIDENTALS[head.spelling[1]]}</accidental>" if head.has_accidental else ""


def _get_note_type(quarters: Fraction) -> tuple[str, int]:
    """Return the MusicXML note type and the dot count for a duration of `quarters`."""
    exponent = math.floor(math.log2(quarters))
    return _TYPES[max(4 - exponent, 0)], int(quarters != 2.0**exponent)


def _count_divisions(steps: int, metre: Metre) -> int:
    return round(steps * metre.quarters_per_beat * DIVISIONS / BEAT_STEPS)


def _wrap_tag(tag: str, content: str) -> str:
    return f"<{tag}>{content}</{tag}>" if content else ""
