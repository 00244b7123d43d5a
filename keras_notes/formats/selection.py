"""Selection of one part, a range of bars or a lead sheet, and the unfolding of repeats."""

from dataclasses import replace

import numpy as np

from keras_notes.analysis.analyzer import analyse_notes, list_chords
from keras_notes.core.contour import Contour
from keras_notes.core.errors import OptionError
from keras_notes.core.key import Key
from keras_notes.core.notes import Notes
from keras_notes.core.options import WriteOptions
from keras_notes.core.score import ScoreStructure
from keras_notes.formats.musicxml_reader import ScoreReader
from keras_notes.formats.musicxml_source import keep_measures, load_source
from keras_notes.formats.musicxml_tree import serialise_tree
from keras_notes.notation.arrangement import find_melody_name

LEAD_SHEET_SHORTEST_VALUE = 16


def apply_options(notes: Notes, options: WriteOptions) -> tuple[Notes, WriteOptions]:
    """Return the `part` and `bars` of `notes` that `options` select, and the options that remain to be applied."""
    part = options.part
    if options.lead_sheet:
        notes = notes.unfold()
        part = find_melody_name(notes) if part is None else part
        if not (notes.structure and notes.structure.musicxml):
            options = replace(options, shortest=options.shortest or LEAD_SHEET_SHORTEST_VALUE)
    if notes.instrumentation.chords:
        notes = _attach_chords(notes, options) if options.overrides_rhythm and notes.part_index is None else notes
    elif options.lead_sheet:
        notes = _attach_chords(notes, options)
    if _needs_analysed_grid(notes, options):
        notes = _attach_analysed_grid(notes, options)
        options = replace(options, tempo=None, time_signature=None, first_downbeat=None, beats=None)
    elif notes.structure and notes.structure.is_on_grid and not (notes.structure.musicxml or options.overrides_rhythm):
        # An excerpt may have too few swung notes for an estimate of its own. Passing `key` skips key estimation.
        notes = notes.replace_structure(swing=analyse_notes(notes, WriteOptions(key=Key(0))).swing)
    return select_excerpt(notes, part, options.bars), replace(options, part=None, bars=None)


def _needs_analysed_grid(notes: Notes, options: WriteOptions) -> bool:
    """Return whether `notes` must be analysed before `options` select an excerpt, to preserve its bars and keys."""
    structure = notes.structure
    if options.bars is None and (not notes.full_array or (options.part is None and not options.lead_sheet)):
        return False
    if structure and structure.is_on_grid and not options.overrides_rhythm:
        return not structure.has_key and (options.lead_sheet or structure.is_detected)
    return bool(options.bars or len(notes.parts) > 1)


def _attach_chords(notes: Notes, options: WriteOptions) -> Notes:
    """Return `notes` with chords that are estimated on the beats that `options` select."""
    notes_with_chords = Notes(notes.full_array, notes.contour, notes.source, notes.structure, None, notes.part_index)
    notes_with_chords.array, notes_with_chords.cached_analysis = notes.array, notes.cached_analysis
    notes_with_chords.instrumentation = replace(notes.instrumentation, chords=())
    notes_with_chords.instrumentation = replace(
        notes.instrumentation, chords=tuple(list_chords(notes_with_chords, options))
    )
    return notes_with_chords


def select_excerpt(notes: Notes, part: str | None, bars: tuple[int, int] | None) -> Notes:
    """Return the notes of `part` in `bars`, which needs `notes.structure`. None selects all."""
    notes = notes if part is None else _find_part(notes, str(part))
    return notes if bars is None else _select_bars(notes, *bars)


def unfold_repeats(notes: Notes) -> Notes:
    assert notes.structure
    unfolded = ScoreReader(load_source(notes)).build_notes(notes.structure.musicxml, unfold=True)
    return _restore_part(unfolded, notes)


def _restore_part(excerpt: Notes, notes: Notes) -> Notes:
    """Return `excerpt`, which was read from the source of `notes`, with their `part_index` and `instrumentation`."""
    if notes.part_index is None:
        return excerpt
    array = excerpt.full_array.replace(part=np.full(len(excerpt.full_array), notes.part_index))
    return Notes(array, None, None, excerpt.structure, notes.instrumentation, notes.part_index)


def _find_part(notes: Notes, name: str) -> Notes:
    """Return the part of `notes` that `name` matches: exactly, ignoring case, as a 1-based number or as a word."""
    parts, folded_name = notes.parts, " ".join(name.casefold().split())
    for matches in (
        [part_name for part_name in parts if part_name == name],
        [part_name for part_name in parts if part_name.casefold() == folded_name],
        [part_name for number, part_name in enumerate(parts, 1) if str(number) == folded_name],
        [part_name for part_name in parts if f" {folded_name} " in f" {part_name.casefold()} "],
    ):
        if len(matches) == 1:
            return parts[matches[0]]
    raise OptionError(f"expected part to be one of {notes.format_part_names()} or its number from 1, but got {name!r}")


def _attach_analysed_grid(notes: Notes, options: WriteOptions) -> Notes:
    """Return `notes` with the estimated beats, bars and keys as their structure, and their positions in it."""
    if not notes.full_array:
        raise OptionError(f"expected notes to select bars {options.bars} from, but there are none")
    analysis = analyse_notes(notes, options)
    rhythm, first_bar = analysis.rhythm, analysis.bars[0]
    if analysis.structure and analysis.grid:
        structure, quarters = replace(analysis.structure, bars=analysis.structure.bars.copy()), analysis.notes.quarter
        bar_indices = (np.searchsorted(analysis.grid.bars["quarter"], structure.bars["quarter"], "right") - 1).clip(0)
    else:
        beat_seconds, beat_count = rhythm.beat_times[-1] - rhythm.beat_times[-2], first_bar.metre.beat_count
        beat_times = np.r_[rhythm.beat_times, rhythm.beat_times[-1] + beat_seconds * np.arange(1, beat_count + 1)]
        structure = ScoreStructure.from_beats(beat_times, [bar.metre for bar in analysis.bars])
        bar_indices = np.arange(len(structure.bars)) - structure.lead_in_bar_count
        structure.bars["number"] = bar_indices + first_bar.number
        quarters = (
            rhythm.steps / first_bar.metre.bar_steps + structure.lead_in_bar_count
        ) * first_bar.metre.bar_quarters
    keys = [analysis.bars[index].key for index in bar_indices.clip(0).tolist()]
    structure.bars["sharps"], structure.bars["is_minor"] = [k.sharps for k in keys], [k.is_minor for k in keys]
    array = notes.full_array.replace(quarter=quarters, fifths=notes.full_array.fifths if structure.musicxml else None)
    structure = replace(
        structure, has_key=True, swing=analysis.swing, title=notes.structure.title if notes.structure else ""
    )
    return Notes(array, notes.contour, notes.source, structure, notes.instrumentation, notes.part_index)


def _select_bars(notes: Notes, first_number: int, last_number: int) -> Notes:
    """Return the bars with the printed numbers from `first_number` to `last_number`, starting at 0 seconds."""
    structure = notes.structure
    assert structure
    bar_numbers = structure.bars["number"]
    is_selected = (bar_numbers >= first_number) & (bar_numbers <= last_number)
    is_selected[: structure.lead_in_bar_count] = False
    if not is_selected.any():
        bar_range = f"{bar_numbers[structure.lead_in_bar_count]} to {bar_numbers.max()}"
        raise OptionError(f"expected bars within {bar_range}, but got {first_number}-{last_number}")
    first_index = int(is_selected.argmax())  # numbers may restart in a later movement
    bar_indices = range(first_index, first_index + int(np.r_[is_selected[first_index:], False].argmin()))
    start_quarter = max(structure.bars["quarter"][first_index], structure.tempi[0, 0])
    if structure.musicxml and structure.written_bars is None and not notes.instrumentation.chords:
        keep_measures(root := load_source(notes), bar_indices, float(structure.find_tempi(start_quarter)))
        excerpt = ScoreReader(root).build_notes(serialise_tree(root))
        return next(iter(excerpt.parts.values()), excerpt) if notes.is_drum else excerpt
    return _crop_bars(notes, structure, bar_indices, start_quarter)


def _crop_bars(notes: Notes, structure: ScoreStructure, indices: range, start: float) -> Notes:
    """Return the notes that start in the bars at `indices`, of which the first sounds from the position `start`."""
    bars, array = structure.bars[indices.start : indices.stop].copy(), notes.full_array
    origin_quarter, end_quarter = bars["quarter"][0], np.r_[structure.bars["quarter"], 1e9][indices.stop]
    start_time, end_time = structure.quarters_to_seconds(np.array([start, end_quarter]))
    bars["quarter"] -= origin_quarter
    tempo_changes = structure.tempi[(structure.tempi[:, 0] > start) & (structure.tempi[:, 0] < end_quarter)]
    tempi = np.r_[[[start, structure.find_tempi(start)]], tempo_changes] - [origin_quarter, 0]
    analysis = analyse_notes(notes, WriteOptions(key=Key(0)))  # passing `key` skips key estimation
    assert analysis.grid
    # A note that is played slightly before a bar line belongs to the bar after it.
    quarters = analysis.grid.steps_to_quarters(analysis.rhythm.steps) + 1e-6
    array = array[(quarters >= origin_quarter) & (quarters < end_quarter)].map_times(
        lambda t: t.clip(start_time, end_time) - start_time
    )
    if array.quarter is not None:
        array = array.replace(quarter=(array.quarter - origin_quarter).clip(0))
    contour = notes.contour
    if contour is not None:
        contour = Contour(contour[:][(contour.time >= start_time) & (contour.time < end_time)] - [start_time, 0, 0])
    structure = replace(structure, bars=bars, tempi=tempi, lead_in_bar_count=0)
    return Notes(array, contour, None, structure, notes.instrumentation.crop(start_time, end_time), notes.part_index)
