"""Reader of Standard MIDI Files, which returns notes with their sounding durations."""

import struct
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import pairwise
from operator import itemgetter

import numpy as np

from keras_notes.analysis.quantisation import is_played_to_grid
from keras_notes.core.errors import LabelError
from keras_notes.core.instrumentation import CONTROL_DTYPE, NO_PART, Instrumentation, Message, Part, deduplicate_names
from keras_notes.core.instruments import get_program_name
from keras_notes.core.note_array import NoteArray
from keras_notes.core.notes import MAX_HOURS, Notes
from keras_notes.core.options import sanitise_text
from keras_notes.core.pedals import RESET_CONTROLLERS
from keras_notes.core.score import BAR_DTYPE, ScoreStructure
from keras_notes.formats import smf

MAX_BAR_COUNT = 200_000
ALL_SOUND_OFF = 120
ALL_NOTES_OFF = 123  # the mode messages above 123 also imply it
IS_DRUM_BY_BANK = {120: True, 121: False}  # General MIDI 2
DEFAULT_QUARTER_MICROSECONDS = 500_000
# C major is a sequencer's default, and is ignored if another key fits this fraction more of the notes.
MIN_KEY_GAIN = 0.1

# Times are indices into the list of all events, so that events at one tick count in their order.
type KeyEvent = tuple[int, int]  # time and velocity, which is 0 for a note-off


def parse_notes(content: bytes, source: str) -> Notes:
    """Parse a MIDI file's `content`. The sustain and sostenuto pedals extend the notes."""
    try:
        file_format, ticks_per_quarter, tracks = smf.split_tracks(content)
        if ticks_per_quarter <= 0:
            raise ValueError(f"expected ticks per quarter note, got the SMPTE or zero division {ticks_per_quarter}")
        events = _MidiEvents(tracks, is_sequential=file_format == 2)
        to_seconds = partial(_ticks_to_seconds, tempi=events.tempi, ticks_per_quarter=ticks_per_quarter)
        if not all(events.tempi.values()) or to_seconds(events.ticks[-1]) > MAX_HOURS * 3600:
            raise ValueError(f"it has a tempo of 0 or lasts over {MAX_HOURS} h")
    except (IndexError, struct.error) as error:
        raise LabelError(f"{source} is not a readable MIDI file: unexpected end of data") from error
    except ValueError as error:
        raise LabelError(f"{source} is not a readable MIDI file: {error}") from error
    rows = np.array(list(events.iterate_notes()), int).reshape(-1, 7)
    onsets, releases, offsets = np.array(events.ticks)[rows[:, :3]].T
    pitches, velocities, source_ids, channels = rows[:, 3:].T
    instrumentation, part_indices = events.build_instrumentation(set(source_ids.tolist()), to_seconds)
    notes = NoteArray(
        to_seconds(onsets),
        to_seconds(offsets),
        1.0 * pitches,
        1.0 * velocities,
        quarter=onsets / ticks_per_quarter,
        value=np.maximum(offsets - onsets, 1) / ticks_per_quarter,
        part=part_indices[source_ids],
        release=to_seconds(releases),
        channel=channels,
    ).sort_by_onset()
    if structure := _build_structure(notes, events, ticks_per_quarter):
        notes = notes.replace(quarter=notes.quarter + structure.tempi[0, 0])
        pitched_notes = notes[instrumentation.is_pitched(notes.part)]
        has_key = bool(events.keys) and not _is_placeholder_key(events.keys, pitched_notes)
        structure = replace(structure, is_on_grid=is_played_to_grid(notes.onset, structure), has_key=has_key)
    return Notes(notes, structure=structure, instrumentation=instrumentation)


def _build_structure(notes: NoteArray, events: _MidiEvents, ticks_per_quarter: int) -> ScoreStructure | None:
    """Return the tempi and bars of `events`, or None above `MAX_BAR_COUNT` bars. A short first bar is a pickup."""
    metre_changes = sorted((tick / ticks_per_quarter, *metre) for tick, metre in ({0: (4, 4)} | events.metres).items())
    end_quarter = notes.quarter.max(initial=0) + 1e-6
    bars: list[tuple[float, ...]] = []
    for (start, *metre), (next_start, *_) in pairwise([*metre_changes, (end_quarter,)]):
        if len(bars) + (min(next_start, end_quarter) - start) * metre[1] / metre[0] / 4 > MAX_BAR_COUNT:
            return None
        bar_starts = np.arange(start, min(next_start - 1e-9, end_quarter), 4 * metre[0] / metre[1])
        bars += [(quarter, 0, *metre, 0, 0) for quarter in bar_starts]
    bar_table, padding_quarters = np.array(bars, BAR_DTYPE), 0.0
    if len(bars) > 1 and len(metre_changes) > 1 and metre_changes[1][0] == bars[1][0] < 4 * bars[1][2] / bars[1][3]:
        is_alternating = (
            len(bars) > 2
            and len(metre_changes) > 2
            and metre_changes[2][0] == bars[2][0]
            and metre_changes[2][1:] == bars[0][2:4]
        )
        if not is_alternating:  # alternating metres, such as 3/4 and 4/4, don't start with a pickup
            bar_table[0], padding_quarters = (0, *bars[1][1:]), 4 * bars[1][2] / bars[1][3] - bars[1][0]
    key_ticks, keys = zip(*sorted(events.keys.items()), strict=True) if events.keys else ((0,), ((0, 0),))
    key_indices = np.searchsorted(np.array(key_ticks) / ticks_per_quarter, bar_table["quarter"] + 0.1, "right") - 1
    bar_table["sharps"], bar_table["is_minor"] = np.array(keys)[key_indices.clip(0)].T
    bar_table["quarter"][1:] += padding_quarters
    tempi = [
        (tick / ticks_per_quarter + padding_quarters, 6e7 / quarter_microseconds)
        for tick, quarter_microseconds in sorted(events.tempi.items())
    ]
    structure = ScoreStructure(bar_table, np.array(tempi))
    # The time before a recording's first note is stretched over whole bars, with a tempo of its own.
    first_quarter = notes.quarter[0] + padding_quarters if notes else 0
    has_lead_in = len(tempi) > 1 and abs(tempi[1][0] - first_quarter) < 0.15
    lead_in_bar_count = int(structure.find_bar_indices(first_quarter + 0.15)) * has_lead_in
    bar_table["number"] = (
        np.arange(len(bar_table)) + (bool(lead_in_bar_count) or not padding_quarters) - lead_in_bar_count
    )
    return replace(structure, lead_in_bar_count=lead_in_bar_count)


def _is_placeholder_key(keys: dict[int, tuple[int, int]], notes: NoteArray) -> bool:
    if set(keys.values()) != {(0, 0)} or not notes:
        return False
    fifths_counts = np.bincount((7 * notes.rounded_pitch + 1) % 12, minlength=12)
    diatonic_counts = [np.roll(fifths_counts, -sharps)[:7].sum() for sharps in range(12)]
    return bool(max(diatonic_counts) - diatonic_counts[0] > MIN_KEY_GAIN * len(notes))


@dataclass
class _Channel:
    is_drum: bool
    programs: dict[int, int] = field(default_factory=dict)  # by the track that set it, with the latest last
    key_events: dict[tuple[int, int], list[KeyEvent]] = field(default_factory=lambda: defaultdict(list))
    pedal_events: dict[int, list[tuple[int, bool]]] = field(default_factory=lambda: defaultdict(list))
    notes_off_times: list[int] = field(default_factory=list)  # release all keys
    sound_off_times: list[int] = field(default_factory=list)  # also stop sustained notes

    def apply_controller(self, time: int, controller: int, value: int) -> None:
        for pedal in (smf.SUSTAIN_PEDAL, smf.SOSTENUTO_PEDAL):
            if controller in (pedal, RESET_CONTROLLERS):
                self.pedal_events[pedal].append((time, controller == pedal and value >= 64))
        if controller >= ALL_NOTES_OFF:
            self.notes_off_times.append(time)
        elif controller == ALL_SOUND_OFF:
            self.sound_off_times.append(time)
        elif controller == smf.BANK_SELECT:
            self.is_drum = IS_DRUM_BY_BANK.get(value, self.is_drum)


class _MidiEvents:
    """The events of all tracks in playback order. A source is one channel of one track, as drums or as pitches."""

    def __init__(self, tracks: list[bytes], is_sequential: bool) -> None:
        self.tempi = {0: DEFAULT_QUARTER_MICROSECONDS}
        self.metres: dict[int, tuple[int, int]] = {}
        self.keys: dict[int, tuple[int, int]] = {}
        self._has_part_tracks = len(tracks) > 1 and not is_sequential
        self._names: dict[int, bytes] = {}
        self._channels: dict[int, _Channel] = {}
        self._source_ids: dict[tuple[int, int, bool], int] = {}  # by track, channel and whether it plays drums
        self._source_programs: dict[int, int] = {}  # at the first note
        self._controls: list[tuple[int, ...]] = []  # tick, track, channel, status and two data bytes
        self._messages: list[tuple[int, int, str, bytes]] = []  # tick, track, kind and content
        events: list[tuple[int, int, int, int, int, int]] = []
        start_tick = end_tick = 0
        for track_index, track in enumerate(tracks):
            last_tick, track_end_tick = self._read_track(track_index, track, start_tick, events)
            end_tick, start_tick = max(end_tick, last_tick), track_end_tick * is_sequential
        events.sort(key=itemgetter(0))
        self.ticks = [event[0] for event in events] + [end_tick]  # by time
        for time, event in enumerate(events):
            self._apply_event(time, *event)

    def _read_track(self, track_index: int, track: bytes, start_tick: int, events: list) -> tuple[int, int]:
        """Append the channel messages to `events`. Return the ticks of the last event and of the track's end."""
        tick = last_tick = start_tick
        port, was_note_on = 0, False
        for tick, status, data1, data2 in smf.read_events(track, start_tick):
            if isinstance(data2, int):
                events.append((tick, track_index, 16 * port + (status & 0x0F), status & 0xF0, data1, data2))
            elif data1 == smf.TEMPO and len(data2) == 3:
                self.tempi[tick] = int.from_bytes(data2)
            elif data1 == smf.TIME_SIGNATURE and len(data2) >= 2 and data2[0] and data2[1] <= 6:
                self.metres[tick] = data2[0], 2 ** data2[1]
            elif data1 == smf.KEY_SIGNATURE and len(data2) >= 2 and abs(int.from_bytes(data2[:1], signed=True)) <= 7:
                self.keys.setdefault(tick, (int.from_bytes(data2[:1], signed=True), int(data2[1] == 1)))
            elif data1 == smf.TRACK_NAME:
                self._names.setdefault(track_index, data2)
            elif data1 == smf.PORT and data2:
                port = data2[0]
            elif data1 in smf.MESSAGE_KINDS and data2:
                self._messages.append((tick, track_index, smf.MESSAGE_KINDS[data1], data2))
            if was_note_on or (status, data1) != (smf.META, smf.END_OF_TRACK):  # it may be far past the last note
                last_tick, was_note_on = tick, status & 0xF0 == smf.NOTE_ON and data2 != 0
        return last_tick, tick

    def _apply_event(self, time: int, tick: int, track: int, number: int, status: int, data1: int, data2: int) -> None:
        if not (channel := self._channels.get(number)):
            channel = self._channels[number] = _Channel(number % 16 == smf.DRUM_CHANNEL)
        if status in (smf.NOTE_ON, smf.NOTE_OFF):
            source_id = self._source_ids.setdefault((track, number, channel.is_drum), len(self._source_ids))
            if source_id not in self._source_programs and status == smf.NOTE_ON and data2:
                latest_program = next(reversed(channel.programs.values()), 0)
                self._source_programs[source_id] = channel.programs.get(track, latest_program)
            channel.key_events[source_id, data1].append((time, data2 if status == smf.NOTE_ON else 0))
            return
        self._controls.append((tick, track, number, status, data1, data2))
        if status == smf.PROGRAM:
            channel.programs.pop(track, None)
            channel.programs[track] = data1
        elif status == smf.CONTROL:
            channel.apply_controller(time, data1, data2)

    def iterate_notes(self) -> Iterator[tuple[int, ...]]:
        """Yield the times of the onset, key release and offset, then the pitch, velocity, source id and channel."""
        is_drum_source, end_time = [is_drum for *_, is_drum in self._source_ids], len(self.ticks) - 1
        for channel_number, channel in self._channels.items():
            notes = [
                (onset, _find_first_time(channel.notes_off_times, onset, release), pitch, velocity, source_id)
                for (source_id, pitch), events in channel.key_events.items()
                for onset, release, velocity in _pair_events(events, self.ticks, is_drum_source[source_id])
            ]
            sustain_times, sostenuto_times = (
                _find_pedal_spans(channel.pedal_events[pedal], end_time) for pedal in smf.PEDALS
            )
            next_onsets: dict[int, int] = {}
            for onset, release, pitch, *other_fields in sorted(notes, reverse=True):
                offset = release
                if (index := bisect_right(sostenuto_times, offset)) % 2 and onset < sostenuto_times[index - 1]:
                    offset = sostenuto_times[index]
                if (index := bisect_right(sustain_times, offset)) % 2:
                    offset = sustain_times[index]
                offset = max(release, min(offset, next_onsets.get(pitch, end_time)))
                next_onsets[pitch], offset = onset, _find_first_time(channel.sound_off_times, onset, offset)
                yield onset, min(release, offset), offset, pitch, *other_fields, channel_number

    def build_instrumentation(self, source_ids: set[int], to_seconds: partial) -> tuple[Instrumentation, np.ndarray]:
        """Return the parts of the sources that have notes, with their events, and each source's part index.

        A part is a track, or its channels that share a program. In a file of one track, a part is a channel.
        """
        parts: dict[tuple, Part] = {}
        part_indices = np.zeros(len(self._source_ids), int)
        part_index_by_source: dict[tuple[int | None, int | None], int] = {}  # by track, by channel and by both
        for (track, channel, is_drum), source_id in sorted(self._source_ids.items()):
            if source_id in source_ids:
                program = self._source_programs[source_id]
                part_key = (track, program, is_drum) if self._has_part_tracks else (channel, is_drum)
                name = sanitise_text(smf.decode_text(self._names.get(track, b""))) * self._has_part_tracks
                parts.setdefault(part_key, Part(name, program, is_drum))
                part_indices[source_id] = list(parts).index(part_key)
                for source_key in ((track, channel), (None, channel), (track, None)):
                    part_index_by_source.setdefault(source_key, int(part_indices[source_id]))
        controls = np.zeros(len(self._controls), CONTROL_DTYPE)
        ticks, _, *columns = np.array(self._controls, int).reshape(-1, 6).T
        controls["time"] = to_seconds(ticks)
        controls["channel"], controls["status"], controls["data1"], controls["data2"] = columns
        sources = ((track, channel) for _, track, channel, *_ in self._controls)
        controls["part"] = [
            part_index_by_source.get(source, part_index_by_source.get((None, source[1]), NO_PART)) for source in sources
        ]
        if 0 in self._names and not (self._has_part_tracks and (0, None) in part_index_by_source):
            self._messages.insert(0, (0, -1, "title", self._names[0]))
        times = to_seconds(np.array([tick for tick, *_ in self._messages])).tolist()
        messages = tuple(
            Message(
                time,
                kind,
                content,
                part_index_by_source.get((track, None), NO_PART) if kind in smf.PART_KINDS else NO_PART,
            )
            for time, (_, track, kind, content) in zip(times, self._messages, strict=True)
        )
        if len(parts) > 1 or any(part.is_drum for part in parts.values()):
            for part_key, part in parts.items():
                parts[part_key] = part._replace(
                    name=part.name or ("Drums" if part.is_drum else get_program_name(part.program))
                )
        return Instrumentation(deduplicate_names(parts.values()) or (Part(),), controls, messages), part_indices


def _pair_events(key_events: list[KeyEvent], ticks: list[int], is_drum: bool) -> Iterator[tuple[int, int, int]]:
    """Yield the onset, release and velocity of one key's notes, which end at its next note-off or note-on.

    If every note-on has a note-off, a note-off after a second note-on is matched to the first.
    """
    is_balanced = 2 * sum(not velocity for _, velocity in key_events) >= len(key_events)
    active_notes: list[KeyEvent] = []  # all with the same onset tick
    unmatched_note_on_count = 0
    for time, velocity in key_events:
        unmatched_note_on_count = unmatched_note_on_count + 1 if velocity else max(unmatched_note_on_count - 1, 0)
        is_later = bool(active_notes) and ticks[active_notes[0][0]] < ticks[time]
        if (is_later and (velocity or not is_balanced)) or not unmatched_note_on_count:
            if is_later or is_drum:  # a pitched note of zero length is discarded
                yield from ((onset, time, onset_velocity) for onset, onset_velocity in active_notes)
            active_notes = []
        if velocity:
            active_notes.append((time, velocity))
    yield from ((onset, len(ticks) - 1, onset_velocity) for onset, onset_velocity in active_notes)


def _find_first_time(times: list[int], start: int, end: int) -> int:
    """Return the first of the sorted `times` after `start`, or `end` if that is earlier."""
    index = bisect_right(times, start)
    return min(times[index], end) if index < len(times) else end


def _find_pedal_spans(pedal_events: list[tuple[int, bool]], end_time: int) -> list[int]:
    """Return the alternating press and release times of `pedal_events`. A pressed pedal is released at `end_time`."""
    times: list[int] = []
    for time, is_pressed in [*pedal_events, (end_time, False)]:
        if is_pressed != len(times) % 2:
            times.append(time)
    return times


def _ticks_to_seconds(ticks: np.ndarray | int, tempi: dict[int, int], ticks_per_quarter: int) -> np.ndarray:
    """Convert `ticks` exactly, by integer sums. `tempi` maps start ticks to microseconds per quarter note."""
    start_ticks, microseconds = np.array(sorted(tempi.items()), float).T
    start_times = np.r_[0, np.cumsum(np.diff(start_ticks) * microseconds[:-1])]
    indices = np.searchsorted(start_ticks, ticks, "right") - 1
    return (start_times[indices] + (ticks - start_ticks[indices]) * microseconds[indices]) / (1e6 * ticks_per_quarter)
