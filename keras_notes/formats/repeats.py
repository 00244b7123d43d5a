"""The playback order of a MusicXML score's bars: repeats, endings, D.C., D.S. and codas."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from xml.etree.ElementTree import Element

MAX_PLAYED_BAR_COUNT = 200_000
JUMP_ATTRIBUTES = ("segno", "coda", "dacapo", "dalsegno", "tocoda", "fine")  # of <sound>
# Some programs export a jump only as printed words.
_JUMP_PATTERNS = {
    "dacapo": r"(d\. ?c\b\.?|da capo)( al (fine|coda))?",
    "dalsegno": r"(d\. ?s\b\.?|dal segno)( al (fine|coda))?",
    "tocoda": r"(to|al) coda",
    "fine": r"fine",
}


@dataclass
class BarMarks:
    """The navigation marks of one bar, from all parts."""

    starts_repeat: bool = False
    ends_repeat: bool = False
    play_count: int = 0  # from <repeat times>; 0 if unspecified
    repeats_after_jump: bool = False
    ending_numbers: set[int] = field(default_factory=set)  # of the ending that starts in this bar
    stops_ending: bool = False
    jumps: dict[str, str] = field(default_factory=dict)  # the label of each of JUMP_ATTRIBUTES


@dataclass
class _Ending:
    bars: range
    numbers: set[int]
    group: list[_Ending]  # the adjacent endings, including this one


def read_marks(parts: Sequence[Sequence[Element]]) -> list[BarMarks]:
    """Return the marks of each bar, given the <measure> elements of each part."""
    marks = [BarMarks() for _ in range(max(map(len, parts)) + 1)]  # the extra one absorbs marks beyond either end
    printed_jumps: list[tuple[int, str]] = []
    for measures in parts:
        for index, measure in enumerate(measures):
            for barline in measure.findall("barline"):
                _read_barline(barline, marks, index)
            for sound in measure.iter("sound"):
                marks[index].jumps |= {n: sound.attrib[n] for n in JUMP_ATTRIBUTES if sound.get(n, "no") != "no"}
            printed_jumps += [(index, name) for name in ("segno", "coda") if next(measure.iter(name), None) is not None]
            for words in measure.iter("words"):
                text = (words.text or "").strip().lower().rstrip(".")
                printed_jumps += [(index, name) for name, rule in _JUMP_PATTERNS.items() if re.fullmatch(rule, text)]
    encoded_names = {name for bar in marks for name in bar.jumps}
    if encoded_names:  # a program that encodes navigation marks would have encoded any jump that is to be played
        encoded_names |= {"dacapo", "dalsegno"}
    for index, name in printed_jumps:
        if name not in encoded_names:
            marks[index].jumps[name] = ""
    return marks[:-1]


def _read_barline(barline: Element, marks: list[BarMarks], index: int) -> None:
    for repeat in barline.findall("repeat"):
        if repeat.get("direction") == "forward":
            marks[index + (barline.get("location") == "right")].starts_repeat = True
        else:
            bar = marks[index - (barline.get("location") == "left")]
            bar.ends_repeat, bar.play_count = True, int(repeat.get("times") or bar.play_count)
            bar.repeats_after_jump |= repeat.get("after-jump") == "yes"
    for ending in barline.findall("ending"):
        if ending.get("type") == "start":
            numbers = re.findall(r"\d+", ending.get("number", "")) or re.findall(r"\d+", ending.text or "")
            marks[index].ending_numbers |= set(map(int, numbers))
        else:
            marks[index].stops_ending = True


def _find_endings(marks: list[BarMarks]) -> list[_Ending]:
    """Return the endings in `marks` that a repeat or a jump selects. An ending may extend past its printed bracket."""
    start_indices = [index for index, bar in enumerate(marks) if bar.ending_numbers]
    endings: list[_Ending] = []
    for start, next_start in zip(start_indices, [*start_indices[1:], len(marks)], strict=False):
        numbers, bar_indices = marks[start].ending_numbers, range(start, next_start)
        end = next((i + 1 for i in bar_indices if marks[i].stops_ending or marks[i].ends_repeat), start + 1)
        repeat_end = next((i + 1 for i in bar_indices if marks[i].ends_repeat), None)
        if repeat_end == next_start < len(marks) and min(marks[next_start].ending_numbers) > min(numbers):
            end = next_start
        is_adjacent = endings and endings[-1].bars.stop == start and 1 not in numbers
        endings.append(_Ending(range(start, end), numbers, endings[-1].group if is_adjacent else []))
        endings[-1].group.append(endings[-1])
    has_jump = any({"dacapo", "dalsegno"} & bar.jumps.keys() for bar in marks)
    return [e for e in endings if has_jump or any(marks[other.bars[-1]].ends_repeat for other in e.group)]


def compute_playback_order(marks: list[BarMarks]) -> tuple[list[int], set[int]]:
    """Return the bar indices of `marks` in playback order, and those of the endings that end with a repeat sign.

    After a D.C. or D.S. and until the coda, repeats are omitted and the last ending is played.
    """
    endings = _find_endings(marks)
    endings_by_bar = {index: ending for ending in endings for index in ending.bars}
    order: list[int] = []
    used_jump_indices: set[int] = set()
    index, repeat_start, pass_number, has_jumped = 0, 0, 1, False
    while index < len(marks):
        bar, ending = marks[index], endings_by_bar.get(index)
        play_count = bar.play_count or 2
        omits_repeats = has_jumped and not any(other.repeats_after_jump for other in marks[repeat_start:])
        if ending:
            last_ending_number = max(max(other.numbers) for other in ending.group)
            has_final_ending = len(ending.group) > 1 or not marks[ending.bars[-1]].ends_repeat
            play_count = max(last_ending_number + (not has_final_ending), 2)
            if index == ending.bars.start and (play_count if omits_repeats else pass_number) not in ending.numbers:
                index = ending.bars.stop
                if ending is ending.group[-1]:
                    repeat_start, pass_number = index, 1
                continue
        if bar.starts_repeat and index != repeat_start:
            repeat_start, pass_number = index, 1
        order.append(index)
        if len(order) > MAX_PLAYED_BAR_COUNT:
            raise ValueError(f"its repeats exceed the limit of {MAX_PLAYED_BAR_COUNT} bars")
        if bar.ends_repeat and pass_number < play_count and not omits_repeats:
            index, pass_number = repeat_start, pass_number + 1
        elif has_jumped and "fine" in bar.jumps:
            break
        elif (
            index not in used_jump_indices and (target_index := _find_jump_target(marks, index, has_jumped)) is not None
        ):
            used_jump_indices.add(index)
            index, repeat_start, pass_number, has_jumped = target_index, target_index, 1, target_index <= index
        else:
            index += 1
            if bar.ends_repeat or (ending and index == ending.bars.stop and repeat_start <= ending.group[0].bars.start):
                is_group_continued = ending and index in endings_by_bar and ending is not ending.group[-1]
                repeat_start, pass_number = (repeat_start, pass_number) if is_group_continued else (index, 1)
    return order, {index for index, ending in endings_by_bar.items() if marks[ending.bars[-1]].ends_repeat}


def _find_jump_target(marks: list[BarMarks], index: int, has_jumped: bool) -> int | None:
    """Return the index of the bar that a D.C., a D.S. or a coda sign at the end of bar `index` leads to."""

    def find_label(name: str, label: str, indices: range) -> int | None:
        matches = [i for i in indices if name in marks[i].jumps]
        return next((i for i in matches if marks[i].jumps[name] == label), matches[0] if matches else None)

    jumps = marks[index].jumps
    if "dalsegno" in jumps:
        return find_label("segno", jumps["dalsegno"], range(index, -1, -1))
    if "dacapo" in jumps:
        return 0
    if has_jumped and ("tocoda" in jumps or jumps.get("coda") == ""):  # the first of two coda signs means "to coda"
        return find_label("coda", jumps.get("tocoda", ""), range(index + 1, len(marks)))
    return None
