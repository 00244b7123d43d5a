"""Score layout: parts with staves of complete bars, each with one or two voices."""

import math
from bisect import bisect_right
from collections.abc import Iterator
from copy import copy
from dataclasses import dataclass, field, replace
from fractions import Fraction

import numpy as np

from keras_notes.analysis.analyzer import Analysis, BarLine, analyse_notes, find_pickup_start
from keras_notes.analysis.score_grid import TempoChange
from keras_notes.core.chords import ChordSymbol
from keras_notes.core.instruments import Instrument, get_program_clef, get_program_name
from keras_notes.core.key import Key, compute_key_shift, spell_pitch
from keras_notes.core.metre import BEAT_STEPS, QUINTUPLET_STEPS
from keras_notes.core.notes import Notes
from keras_notes.core.options import WriteOptions
from keras_notes.notation import arrangement, clefs, drums, marks, staves, values, voices
from keras_notes.notation.assignment import Assignments, assign_notes
from keras_notes.notation.lengths import find_next_onsets
from keras_notes.notation.spans import quantise_drum_spans, quantise_spans
from keras_notes.notation.symbols import Bar, Notehead, Symbol

LEAD_SHEET_CLEFS = {60: "treble", 47: "treble_8vb", 0: "bass"}  # by the minimum median pitch
MAX_MELODY_DEVIATION = 24  # semitones from the median; a lead sheet omits transcribed notes beyond it
SONG_SHORTEST_VALUE = 16  # shorter values in a transcribed mix are mostly timing errors
MIN_WRITTEN_PITCH = 13  # MusicXML has no octave below C0


@dataclass(frozen=True)
class PartLayout:
    instrument: Instrument
    staves: list[list[Bar]]
    drum_keys: list[int]  # empty for a pitched part
    pedals: list[tuple[int, int]] = field(default_factory=list)  # start and end steps
    dynamics: dict[int, str] = field(default_factory=dict)  # by step


@dataclass(frozen=True)
class ScoreLayout:
    bar_lines: list[BarLine]  # with written (transposed) keys
    tempo: float
    pickup_start: int  # steps missing from the start of a pickup bar
    parts: list[PartLayout]
    tempo_changes: list[TempoChange]  # empty if there is only `tempo`
    swing: tuple[float, float] | None  # as in `Analysis`
    chords: dict[int, ChordSymbol]  # by step, at written pitch

    @property
    def staves(self) -> list[list[Bar]]:
        return [staff for part in self.parts for staff in part.staves]


@dataclass(frozen=True)
class _QuantisedPart:
    analysis: Analysis
    instrument: Instrument
    groups: list[np.ndarray]  # the note indices of each staff; for drums, of each voice
    pitches: np.ndarray  # as written
    steps: np.ndarray
    ends: np.ndarray
    assignments: Assignments | None = None  # None for drums
    has_marks: bool = False  # whether it gets pedal marks, dynamics, staccato dots and octave signs


def lay_out_score(notes: Notes, options: WriteOptions) -> ScoreLayout:
    """Lay out each part of `notes`. With `options.instrument` there must be only one."""
    is_song = bool(notes.structure and notes.structure.is_detected and len(notes.instrumentation.parts) > 1)
    if is_song:
        options = replace(options, shortest=options.shortest or SONG_SHORTEST_VALUE)
    analysis = analyse_notes(notes, options)
    programs = [part.parts[0].program for part in analysis.split_parts if not part.parts[0].is_drum]
    part_analyses = analysis.split_parts or [analysis.select_notes(np.zeros(0, bool))]
    parts = [_quantise_part(part, programs, options) for part in part_analyses]
    parts = [replace(part, has_marks=False) for part in parts] if is_song else parts  # a mix masks the evidence
    start_steps, end_steps = np.concatenate([(part.steps, part.ends) for part in parts], axis=1)
    bar_lines = _extend_bar_lines(analysis.bars, int(start_steps.max(initial=0)), int(end_steps.max(initial=0)))
    pickup_start = (
        find_pickup_start(start_steps, bar_lines[0].metre) if len(bar_lines) > 1 and bar_lines[0].number <= 1 else 0
    )
    if (
        options.lead_sheet
        and analysis.grid
        and bar_lines[0].number == 0
        and start_steps.min(initial=bar_lines[-1].start) >= bar_lines[0].metre.bar_steps
    ):
        pickup_start = bar_lines[0].metre.bar_steps - BEAT_STEPS  # only other parts play in the pickup bar
    if not analysis.grid:
        bar_lines = [replace(line, number=number) for number, line in enumerate(bar_lines, not pickup_start)]
    key_shifts = np.array([compute_key_shift(line.key.sharps, -parts[0].instrument.fifths) for line in bar_lines])
    bar_lines = [
        replace(line, key=Key(line.key.sharps + shift_fifths, line.key.is_minor))
        for line, shift_fifths in zip(bar_lines, key_shifts.tolist(), strict=True)
    ]
    part_layouts = []
    for part in parts:
        part_layout = _lay_out_part(part, bar_lines, key_shifts, pickup_start)
        part_layouts.append(_add_marks(part_layout, part, bar_lines, notes) if part.has_marks else part_layout)
    chords = {}
    for chord in notes.instrumentation.chords:
        beat = round(float(analysis.rhythm.seconds_to_steps(np.array(chord.onset))) / BEAT_STEPS)
        step = max(BEAT_STEPS * beat, pickup_start)
        key = bar_lines[bisect_right(bar_lines, step, key=lambda line: line.start) - 1].key
        chords[step] = chord.transpose(-parts[0].instrument.semitones, key)
    tempo = analysis.rhythm.tempo
    return ScoreLayout(bar_lines, tempo, pickup_start, part_layouts, analysis.tempo_changes, analysis.swing, chords)


def _quantise_part(analysis: Analysis, programs: list[int], options: WriteOptions) -> _QuantisedPart:
    """Assign the notes of one part to staves, and quantise them. `programs` are those of all pitched parts."""
    name, program, is_drum = analysis.parts[0]
    if is_drum:
        keys = analysis.notes.rounded_pitch
        note_groups = [np.flatnonzero(np.isin(keys, drums.FOOT_KEYS) == is_foot) for is_foot in (False, True)]
        instrument = Instrument(name or "Drums", program, "percussion")
        return _QuantisedPart(
            analysis, instrument, note_groups, keys, *quantise_drum_spans(analysis, note_groups, options)
        )
    instrument = options.instrument or Instrument(name or get_program_name(program), program)
    if options.lead_sheet:
        instrument, pitches = replace(instrument, texture="line"), analysis.notes.pitch
        if analysis.structure and analysis.structure.is_detected and len(pitches):
            analysis = analysis.select_notes(
                abs(pitches - np.quantile(pitches, 0.5, method="higher")) <= MAX_MELODY_DEVIATION
            )
    if (options.instrument or options.lead_sheet) and analysis.notes:
        analysis = arrangement.select_playable_notes(analysis, instrument)
    if options.lead_sheet and not instrument.clef:
        median_pitch = np.median(analysis.notes.pitch) if analysis.notes else staves.MIDDLE_C
        instrument = replace(instrument, clef=next(c for pitch, c in LEAD_SHEET_CLEFS.items() if median_pitch >= pitch))
    assignments = assign_notes(analysis)
    pitches = instrument.fit_to_range(assignments.pitches) - instrument.semitones
    pitches += 12 * np.ceil((MIN_WRITTEN_PITCH - pitches) / 12).astype(int).clip(0)
    staff_count = _count_staves(analysis, instrument, programs, options)
    if staff_count > 1:
        instrument = replace(instrument, clef=None)
    elif not (options.instrument or instrument.clef):
        instrument = replace(instrument, clef=get_program_clef(program))
        is_unknown_instrument = assignments.is_single_line and programs == [0]
        if is_unknown_instrument and len(pitches) and staves.find_fitting_clef(pitches) == "treble_8vb":
            instrument = replace(instrument, clef="treble_8vb")
    staff_indices = assignments.staves
    if staff_count > 1 and analysis.lengths is not None and len(pitches) and not staff_indices.any():
        staff_indices = staves.assign_staves(analysis.notes, analysis.rhythm.steps, np.zeros((len(pitches), 2)))
    note_groups = [np.flatnonzero(staff_indices.clip(max=staff_count - 1) == staff) for staff in range(staff_count)]
    start_steps, end_steps = quantise_spans(analysis, note_groups, options)
    if instrument.texture == "line":
        end_steps = np.minimum(end_steps, find_next_onsets(start_steps)).astype(int)
    is_performance = len(pitches) > 0 and analysis.notes.staff is None  # only a score's notes have that column
    has_marks = is_performance and instrument.program in staves.KEYBOARD_PROGRAMS and not options.lead_sheet
    has_marks &= staff_count > 1 or (options.staves == 1 and not assignments.is_single_line)
    return _QuantisedPart(analysis, instrument, note_groups, pitches, start_steps, end_steps, assignments, has_marks)


def _count_staves(analysis: Analysis, instrument: Instrument, programs: list[int], options: WriteOptions) -> int:
    """Return the staff count of the part in `analysis`. `programs` are those of all pitched parts."""
    assignments = assign_notes(analysis)
    if requested_count := staves.get_requested_staff_count(options.staves, instrument.program, programs):
        return requested_count
    if instrument.clef:
        return 1
    if analysis.lengths is not None:
        return int(assignments.staves.max(initial=0)) + 1
    if assignments.is_single_line or programs.count(analysis.parts[0].program) > 1:  # such as a track for each hand
        return 1
    return 1 if staves.has_one_staff(instrument.program, assignments.pitches) else 2


def _add_marks(layout: PartLayout, part: _QuantisedPart, lines: list[BarLine], notes: Notes) -> PartLayout:
    """Return the `layout` of `part`, which is one part of `notes`, with staccato dots, pedal marks and dynamics."""
    for bars in layout.staves:
        marks.mark_staccato(part.analysis, bars, [line.start for line in lines])
    pedals = notes.parts[part.analysis.parts[0].name].pedals
    pedal_spans = marks.quantise_pedals(part.analysis, part.steps, pedals)
    return replace(layout, pedals=pedal_spans, dynamics=marks.estimate_dynamics(part.analysis, part.steps))


def _lay_out_part(part: _QuantisedPart, lines: list[BarLine], key_shifts: np.ndarray, pickup_start: int) -> PartLayout:
    bar_boundaries = np.array([*(line.start for line in lines), lines[-1].start + lines[-1].metre.bar_steps])
    bar_indices, pitches = np.searchsorted(bar_boundaries, part.steps, "right") - 1, part.pitches
    assert part.analysis.note_indices is not None
    note_indices, is_drum = part.analysis.note_indices.tolist(), part.analysis.parts[0].is_drum
    if is_drum:
        keys = pitches.tolist()
        noteheads = [
            Notehead(i, drums.get_drum_notation(k)[0], drum_key=k) for i, k in zip(note_indices, keys, strict=True)
        ]
        staff_voices = [[voices.group_hits(group, part.steps, part.ends, pitches) for group in part.groups]]
    else:
        assignments = part.assignments
        assert assignments is not None
        spellings = map(
            spell_pitch, pitches.tolist(), (assignments.fifths + key_shifts[bar_indices]).tolist(), strict=True
        )
        noteheads = list(map(Notehead, note_indices, spellings, strict=True))
        logits, is_score = assignments.lower_voice_logits, part.analysis.lengths is not None
        staff_voices = [
            list(voices.split_voices(group, part.steps, part.ends, pitches, logits, allows_crossing=is_score))
            for group in part.groups
        ]
    staff_bars = []
    for staff_index, voice_pair in enumerate(staff_voices):
        bars = []
        chords_by_bar = [_group_by_bar(voice, bar_boundaries) for voice in voice_pair]
        for bar_index, (line, *chords) in enumerate(zip(lines, *chords_by_bar, strict=True)):
            span = pickup_start if not bar_index else 0, int(bar_boundaries[bar_index + 1]) - line.start
            bar_voices = [list(_build_symbols(v, span, line, noteheads)) for v in list(filter(None, chords)) or [[]]]
            bars.append(Bar(bar_voices, part.instrument.clef or "treble"))
            _add_accidentals_and_beams(bars[-1], line)
        if not part.instrument.clef:
            default_clef = "bass" if staff_index == len(staff_voices) - 1 else "treble"
            clefs.assign_clefs(bars, default_clef if len(staff_voices) > 1 else None, part.has_marks)
        staff_bars.append(bars)
    return PartLayout(part.instrument, staff_bars, sorted(set(pitches.tolist())) if is_drum else [])


def _extend_bar_lines(lines: list[BarLine], last_start: int, last_end: int) -> list[BarLine]:
    """Append bars to `lines` to cover the steps `last_start` and `last_end`.

    A final bar that would contain only part of a tied note is omitted.
    """
    start, bar_steps = lines[-1].start, lines[-1].metre.bar_steps
    bar_count = max((last_start - start) // bar_steps + 1, (last_end - start) // bar_steps)
    return [
        *lines,
        *(replace(lines[-1], start=start + n * bar_steps, number=lines[-1].number + n) for n in range(1, bar_count)),
    ]


def _group_by_bar(voice: list[voices.Chord], edges: np.ndarray) -> list[list[voices.Chord]]:
    """Return the chords of `voice` that overlap each bar. `edges` are the bar boundaries in steps."""
    bars: list[list[voices.Chord]] = [[] for _ in edges[1:]]
    start_bars = np.searchsorted(edges, [chord.start for chord in voice], "right") - 1
    end_bars = np.searchsorted(edges, [chord.end for chord in voice])
    for chord, start_bar, end_bar in zip(voice, start_bars.tolist(), end_bars.tolist(), strict=True):
        chord.end = min(chord.end, int(edges[-1]))
        for bar in bars[start_bar:end_bar]:
            bar.append(chord)
    return bars


def _build_symbols(
    chords: list[voices.Chord], span: tuple[int, int], line: BarLine, heads: list[Notehead]
) -> Iterator[Symbol]:
    """Yield the symbols of one voice in one bar. `span` is the start and end in steps from the bar line."""
    (previous_end, bar_end), metre = span, line.metre
    positions = [step - line.start for chord in chords for step in (chord.start, chord.end)]
    tuplet_steps = [] if metre.is_compound else [step for step in positions if step % 3]
    tuplets = {step // BEAT_STEPS: 5 if step % BEAT_STEPS in QUINTUPLET_STEPS else 3 for step in tuplet_steps}
    segments: list[tuple[int, int, voices.Chord | None]] = []
    for chord, start, end in zip(chords, positions[::2], positions[1::2], strict=True):
        segments += [(previous_end, start, None), (max(start, 0), min(end, bar_end), chord)]
        previous_end = end
    step_quarters = Fraction(metre.quarters_per_beat) / BEAT_STEPS
    for start, end, source_chord in [*segments, (previous_end, bar_end, None)]:
        for onset, length in values.split_duration(start, end, metre, tuplets, is_rest=not source_chord):
            tuplet = tuplets.get(onset // BEAT_STEPS, 0)
            notated_steps = {0: length, 3: length * 3 // 2, 5: round(length * 5 / BEAT_STEPS) * BEAT_STEPS // 4}[tuplet]
            symbol = Symbol(onset, length, step_quarters * notated_steps, [], tuplet)
            if source_chord:
                symbol.heads = [copy(heads[i]) for i in source_chord.notes]
                symbol.ends_tie = line.start + onset > source_chord.start
                symbol.starts_tie = line.start + onset + length < source_chord.end
                symbol.graces = [] if symbol.ends_tie else [copy(heads[i]) for i in source_chord.graces]
            yield symbol


def _add_accidentals_and_beams(bar: Bar, line: BarLine) -> None:
    alterations: dict[tuple[str, int], int] = {}
    for symbol in sorted((s for voice in bar.voices for s in voice if not s.ends_tie), key=lambda s: s.start):
        for head in (*symbol.graces, *symbol.heads):
            letter, alteration, octave = head.spelling
            expected_alteration = alterations.get((letter, octave), line.key.get_alteration(letter))
            head.has_accidental = head.drum_key is None and alteration != expected_alteration
            alterations[letter, octave] = alteration
    for voice in bar.voices:
        # A beam spans rests shorter than an eighth, unless they may be hidden behind another voice.
        symbols = [s for s in voice if s.heads or len(bar.voices) > 1 or s.notated_quarters >= 0.5]
        flag_counts = [max(-math.floor(math.log2(s.notated_quarters)), 0) if s.heads else 0 for s in symbols]
        beam_lists = values.assign_beams([s.start for s in symbols], flag_counts, line.metre)
        for symbol, beams in zip(symbols, beam_lists, strict=True):
            symbol.beams = beams
