"""Splitting of durations into note values that show the beat structure, and beaming."""

from collections.abc import Iterator, Mapping

from keras_notes.core.metre import BEAT_STEPS, QUINTUPLET_STEPS, Metre


def split_duration(
    start: int, end: int, metre: Metre, tuplets: Mapping[int, int], is_rest: bool
) -> Iterator[tuple[int, int]]:
    """Yield the start and length in steps of each symbol from `start` to `end`. No symbol crosses a bar line.

    `tuplets` maps the index of a beat to 3 or 5 if it is a triplet or a quintuplet.
    """
    while start < end:
        bar_position = start % metre.bar_steps
        max_length = min(end - start, metre.bar_steps - bar_position)
        if tuplets.get(start // BEAT_STEPS) == 5:
            lengths = [step - start % BEAT_STEPS for step in (BEAT_STEPS, *reversed(QUINTUPLET_STEPS))]
        elif start // BEAT_STEPS in tuplets:
            lengths = [n for n in ((8, 4) if is_rest else (16, 12, 8, 4)) if start % BEAT_STEPS + n <= BEAT_STEPS]
        else:
            lengths = (
                _list_rest_lengths(bar_position, metre)
                if is_rest
                else _list_note_lengths(bar_position, max_length, metre)
            )
            end_positions = [(n, *divmod(start + n, BEAT_STEPS)) for n in lengths]
            lengths = [n for n, beat, beat_offset in end_positions if not beat_offset or beat not in tuplets]
        length = next(n for n in lengths if n <= max_length)
        yield start, length
        start += length


def _list_rest_lengths(position: int, metre: Metre) -> list[int]:
    if position == 0:
        return [metre.bar_steps, *_list_rest_lengths(4 * BEAT_STEPS, metre)]
    two_beat_lengths = [2 * BEAT_STEPS] if metre.beat_count % 2 == 0 else []
    return [
        n
        for n in (*two_beat_lengths, BEAT_STEPS, *((8, 4, 2) if metre.is_compound else (12, 6, 3)))
        if position % n == 0
    ]


def _list_note_lengths(position: int, limit: int, metre: Metre) -> list[int]:
    beat_offset = position % BEAT_STEPS
    if metre.is_compound:
        if beat_offset % metre.division_steps:
            return [n for n in (6, 4, 2) if beat_offset % metre.division_steps + n <= metre.division_steps]
        return [n for n in (96, 48, 24, 16, 12, 8, 6, 4, 2) if not beat_offset or beat_offset + n <= BEAT_STEPS]
    # A dotted or syncopated note may cross a beat, but not the middle of the bar.
    can_cross_beat = metre.beat_count % 2 or position // BEAT_STEPS % 2 == 0
    crossing_lengths = {0: (36,), 12: (36, 24)}.get(beat_offset, ()) if can_cross_beat else ()
    multi_beat_lengths = () if beat_offset else (96, 72, 48)
    sub_beat_lengths = [n for n in (24, 18, 12, 9, 6, 3) if beat_offset + n <= BEAT_STEPS]
    return [*multi_beat_lengths, *(n for n in crossing_lengths if n == limit), *sub_beat_lengths]


def assign_beams(positions: list[int], flags: list[int], metre: Metre) -> list[list[str]]:
    """Return the MusicXML beam types of each symbol in a bar. `flags` counts each symbol's flags, 0 for a rest."""
    beam_group_ids = [position // BEAT_STEPS for position in positions]
    is_short_beat = metre.quarters_per_beat < 1 and not metre.is_compound
    if is_short_beat or metre == Metre(4, 4):
        beat_pair_ids = [min(group // 2, metre.beat_count // 2 - 1) for group in beam_group_ids]
        eighth_pairs = {
            pair_id
            for pair_id in beat_pair_ids
            if [count for count, other_pair_id in zip(flags, beat_pair_ids, strict=True) if other_pair_id == pair_id]
            == [1] * 4
        }
        beam_group_ids = [
            -1 - pair_id if is_short_beat or pair_id in eighth_pairs else beat
            for beat, pair_id in zip(beam_group_ids, beat_pair_ids, strict=True)
        ]
    beams = []
    for index, flag_count in enumerate(flags):
        neighbour_indices = index - 1, index + 1
        left_flag_count, right_flag_count = (
            flags[i] if 0 <= i < len(flags) and beam_group_ids[i] == beam_group_ids[index] else 0
            for i in neighbour_indices
        )
        hook = "backward hook" if left_flag_count else "forward hook"
        beam_types = {(False, True): "begin", (True, True): "continue", (True, False): "end", (False, False): hook}
        beams.append(
            [
                beam_types[left_flag_count > level, right_flag_count > level]
                for level in range(flag_count if left_flag_count or right_flag_count else 0)
            ]
        )
    return beams
