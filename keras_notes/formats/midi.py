"""Writer of Standard MIDI Files, with one track for the tempo map and one for each part."""

import io
import struct
from collections import defaultdict
from collections.abc import Container, Iterator
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from keras_notes.analysis.analyzer import Analysis, analyse_notes, list_chords
from keras_notes.core.errors import OptionError
from keras_notes.core.instrumentation import ALL_CHANNELS, NO_PART, Message, Part
from keras_notes.core.notes import Notes
from keras_notes.core.options import WriteOptions
from keras_notes.core.pedals import controls_to_pedals, limit_releases
from keras_notes.formats import smf
from keras_notes.formats.midi_bends import BEND_CENTRE, assign_note_channels, build_bend_controls, has_deviations
from keras_notes.formats.tempo_map import TempoMap
from keras_notes.notation.assignment import assign_notes
from keras_notes.notation.spans import quantise_drum_spans, quantise_spans

if TYPE_CHECKING:
    import pretty_midi

CHANNELS = [channel for channel in range(16) if channel != smf.DRUM_CHANNEL]


@dataclass(frozen=True)
class Track:
    """The contents of one part's track, with times in ticks. A channel is 16 * port + the channel in that port."""

    part: Part
    notes: np.ndarray  # rows of start, end, pitch, velocity and channel
    is_sustained: np.ndarray  # for each note, whether a pedal holds it after its end
    controls: np.ndarray  # rows of time, status, two data bytes and channel
    messages: list[tuple[int, bytes]]


def write_notes(notes: Notes, path: Path, options: WriteOptions) -> None:
    tempo_map, tempo_track, tracks = _build_tracks(notes, options)
    path.write_bytes(smf.encode_file(tempo_map.ticks_per_quarter, [tempo_track, *map(_encode_track, tracks)]))


def _encode_track(track: Track) -> bytes:
    start_ticks, end_ticks, pitch, velocity, channel = track.notes.T
    note_offs = np.c_[end_ticks, smf.NOTE_OFF | channel % 16, pitch, np.zeros_like(pitch)]
    controls = np.c_[track.controls[:, 0], track.controls[:, 1] | track.controls[:, 4] % 16, track.controls[:, 2:4]]
    is_sostenuto = (track.controls[:, 1] == smf.CONTROL) & (track.controls[:, 2] == smf.SOSTENUTO_PEDAL)
    events = np.r_[  # simultaneous events keep this order, which determines the notes that a pedal holds
        note_offs[~track.is_sustained],
        controls[~is_sostenuto],
        note_offs[track.is_sustained],
        np.c_[start_ticks, smf.NOTE_ON | channel % 16, pitch, velocity],
        controls[is_sostenuto],
    ]
    header_messages = [smf.encode_message(smf.TRACK_NAME, smf.encode_text(track.part.name))] * bool(track.part.name)
    header_messages += [smf.encode_message(smf.PORT, bytes([port])) for port in (channel[:1] // 16).tolist() if port]
    return smf.encode_track([*((0, message) for message in header_messages), *track.messages], events)


def to_pretty_midi(notes: Notes, options: WriteOptions) -> pretty_midi.PrettyMIDI:
    import pretty_midi

    tempo_map, tempo_track, tracks = _build_tracks(notes, options)
    if tempo_map.ticks[-1] < pretty_midi.pretty_midi.MAX_TICK:
        midi = pretty_midi.PrettyMIDI(io.BytesIO(smf.encode_file(tempo_map.ticks_per_quarter, [tempo_track])))
    else:  # pretty_midi rejects a tempo map beyond MAX_TICK
        tempo = 6e7 / np.median(tempo_map.tempi)
        midi = pretty_midi.PrettyMIDI(resolution=tempo_map.ticks_per_quarter, initial_tempo=tempo)
    for track in chain.from_iterable(map(_split_bent_channels, tracks)):
        instrument = pretty_midi.Instrument(track.part.program, track.part.is_drum, track.part.name)
        times = tempo_map.ticks_to_seconds(track.notes[:, :2]).tolist()
        for span, (pitch, velocity) in zip(times, track.notes[:, 2:4].tolist(), strict=True):
            instrument.notes.append(pretty_midi.Note(velocity, pitch, *span))
        times = tempo_map.ticks_to_seconds(track.controls[:, 0]).tolist()
        for time, (status, data1, data2) in zip(times, track.controls[:, 1:4].tolist(), strict=True):
            if status == smf.BEND:
                instrument.pitch_bends.append(pretty_midi.PitchBend((data2 << 7 | data1) - BEND_CENTRE, time))
            elif status == smf.CONTROL:
                instrument.control_changes.append(pretty_midi.ControlChange(data1, data2, time))
        midi.instruments.append(instrument)
    lyrics = (message for message in notes.instrumentation.messages if message.kind == "lyric")
    midi.lyrics = [pretty_midi.Lyric(smf.decode_text(lyric.content), lyric.time) for lyric in lyrics]
    return midi


def _split_bent_channels(track: Track) -> Iterator[Track]:
    """Yield `track`, or a track for each channel if it has bends, as a pretty_midi instrument has only one channel."""
    if smf.BEND not in track.controls[:, 1]:
        yield track
        return
    for channel in np.unique(track.notes[:, 4]):
        mask, controls = track.notes[:, 4] == channel, track.controls[track.controls[:, 4] == channel]
        yield replace(track, notes=track.notes[mask], is_sustained=track.is_sustained[mask], controls=controls)


def _build_tracks(notes: Notes, options: WriteOptions) -> tuple[TempoMap, bytes, list[Track]]:
    """Return the tempo map, the encoded first track and the track of each part."""
    notes = notes.unfold()
    array, analysis, instrumentation = notes.full_array, analyse_notes(notes, options), notes.instrumentation
    if options.fixed_tempo:
        tempo_map = TempoMap(np.zeros(1), np.array([6e7 / options.fixed_tempo]), [(0, analysis.rhythm.metre)], 0)
    elif analysis.structure:
        tempo_map = TempoMap.from_structure(analysis.structure)
    else:
        tempo_map = TempoMap.from_rhythm(analysis.rhythm)
    release_seconds = _compute_note_off_times(notes)
    if options.quantize and array:
        start_ticks, end_ticks = (
            tempo_map.quarters_to_ticks(analysis.steps_to_quarters(s)) for s in _quantise(analysis, options)
        )
    else:
        start_ticks, end_ticks = tempo_map.seconds_to_ticks(array.onset), tempo_map.seconds_to_ticks(release_seconds)
    end_ticks = np.maximum(end_ticks, start_ticks + 1)  # a zero-length note would be dropped by readers
    note_rows = np.c_[
        start_ticks, end_ticks, array.rounded_pitch, array.playback_velocity.astype(int), np.zeros(len(array), int)
    ]
    part_indices = array.part_indices
    part_masks = {index: part_indices == index for index in np.flatnonzero(np.bincount(part_indices)).tolist()}
    note_rows[:, 4] = (
        _assign_channels(note_rows, part_masks, instrumentation.parts) if array.channel is None else array.channel
    )
    if options.pitch_bends and notes and notes.contour is None:
        if array.deviations is None and not array.has_fractional_pitches:
            raise OptionError(
                "pitch_bends=True needs a pitch contour; transcribe with a melody model, or the default without parts"
            )
        if has_deviations(array):
            note_rows[:, 4] = assign_note_channels(note_rows, CHANNELS)
    messages_by_part = _encode_messages(notes, options, tempo_map, part_masks)
    is_sustained = release_seconds < array.offset
    tracks: list[Track] = []
    for part_index, mask in (part_masks or {0: np.zeros(0, bool)}).items():
        part = instrumentation.parts[part_index]
        controls = notes.controls[notes.controls["part"] == part_index]
        if options.instrument and not part.is_drum:
            part = part._replace(program=options.instrument.program)
            is_bank = np.isin(controls["data1"], (smf.BANK_SELECT, smf.BANK_SELECT_LSB))
            controls = controls[(controls["status"] != smf.PROGRAM) & ~(is_bank & (controls["status"] == smf.CONTROL))]
        channels = np.flatnonzero(np.bincount(note_rows[mask, 4])).tolist() or [0]
        control_rows = _build_controls(controls, part, channels, tempo_map)
        if options.pitch_bends and mask.any() and not part.is_drum:
            contour = notes.contour if len(tracks) == 0 else None  # the melody is the first part
            control_rows = np.r_[control_rows, build_bend_controls(array[mask], contour, note_rows[mask])]
        tracks.append(Track(part, note_rows[mask], is_sustained[mask], control_rows, messages_by_part[part_index]))
    stored_titles = [message.content for message in instrumentation.messages if message.kind == "title"]
    title = stored_titles[0] if stored_titles and options.title is None else smf.encode_text(options.resolved_title)
    title_messages = [(0, smf.encode_message(smf.TRACK_NAME, title))] * bool(title)
    tempo_track = smf.encode_track(
        [*title_messages, *_list_map_messages(tempo_map, analysis, options), *messages_by_part[NO_PART]]
    )
    return tempo_map, tempo_track, tracks


def _compute_note_off_times(notes: Notes) -> np.ndarray:
    """Return each note's release, or its offset if no pedal sustains it until then."""
    array = notes.full_array
    if array.release is None:
        return array.offset
    times = np.minimum(array.release, array.offset)
    if array.channel is None:  # a MIDI file's own controls produced its offsets
        for index in np.unique(array.part_indices).tolist():
            pedals = controls_to_pedals(notes.controls[notes.controls["part"] == index], array.offset.max())
            times[array.part_indices == index] = limit_releases(array[array.part_indices == index], pedals)
    return np.where(times > array.release, array.offset, times)


def _encode_messages(
    notes: Notes, options: WriteOptions, tempo_map: TempoMap, part_indices: Container[int]
) -> defaultdict[int, list[tuple[int, bytes]]]:
    """Return (tick, encoded message) pairs by part index. Parts outside `part_indices` map to `NO_PART`."""
    messages_by_part = defaultdict(list)
    chords = list_chords(notes, options) if notes.instrumentation.chords else []
    timed_messages = [
        *notes.instrumentation.messages,
        *(Message(chord.onset, "marker", chord.text.encode()) for chord in chords),
    ]
    message_ticks = tempo_map.seconds_to_ticks(np.array([message.time for message in timed_messages]))
    for tick, (_, kind, content, part_index) in zip(message_ticks.tolist(), timed_messages, strict=True):
        if kind != "title":
            message = smf.encode_message(smf.MESSAGE_TYPES[kind], content)
            messages_by_part[part_index if part_index in part_indices else NO_PART].append((tick, message))
    return messages_by_part


def _build_controls(controls: np.ndarray, part: Part, channels: list[int], tempo_map: TempoMap) -> np.ndarray:
    """Convert `controls` to the rows of a `Track`, after a program change for each of `channels` that lacks one."""
    columns = (controls[name] for name in ("status", "data1", "data2", "channel"))
    rows = np.stack([tempo_map.seconds_to_ticks(controls["time"]), *columns], axis=1)
    shared_rows = rows[rows[:, 4] == ALL_CHANNELS]
    copies = [np.c_[shared_rows[:, :4], np.full(len(shared_rows), channel)] for channel in channels]
    rows = np.concatenate([rows[rows[:, 4] != ALL_CHANNELS], *copies])
    unset_channels = sorted(set(channels) - set(rows[rows[:, 1] == smf.PROGRAM, 4].tolist()))
    return np.r_[np.array([(0, smf.PROGRAM, part.program, 0, c) for c in unset_channels], int).reshape(-1, 5), rows]


def _quantise(analysis: Analysis, options: WriteOptions) -> np.ndarray:
    """Return the notes' notated start steps and end steps, truncated at the part's next onset of the same pitch."""
    spans = np.zeros((2, len(analysis.notes)), int)
    for part in analysis.split_parts:
        pitch = part.notes.rounded_pitch
        if part.parts[0].is_drum:
            start_steps, end_steps = quantise_drum_spans(part, [np.arange(len(pitch))], options)
        else:
            assignment = assign_notes(part)
            staves, is_melody = assignment.staves, assignment.is_single_line
            staff_note_indices = [np.flatnonzero(staves == staff) for staff in range(staves.max() + 1)]
            start_steps, end_steps = quantise_spans(
                part, [np.arange(len(pitch))] if is_melody else staff_note_indices, options
            )
        end_steps, pitch_order = np.maximum(end_steps, start_steps + 2), np.lexsort((start_steps, pitch))
        current_indices, next_indices = pitch_order[:-1], pitch_order[1:]
        is_repeat = (pitch[current_indices] == pitch[next_indices]) & (
            start_steps[current_indices] < start_steps[next_indices]
        )
        end_steps[current_indices[is_repeat]] = np.minimum(
            end_steps[current_indices[is_repeat]], start_steps[next_indices[is_repeat]]
        )
        spans[:, part.note_indices] = start_steps, end_steps
    return spans


def _assign_channels(rows: np.ndarray, masks: dict[int, np.ndarray], parts: tuple[Part, ...]) -> np.ndarray:
    """Return a channel for each of `rows`: one per part, plus spare channels for overlapping notes of equal pitch."""
    channels = np.full(len(rows), smf.DRUM_CHANNEL)
    pitched_indices = [index for index in masks if not parts[index].is_drum]
    # If there are too many parts, those with one program share a channel, and further ports hold the rest.
    channel_keys = {i: parts[i].program if len(pitched_indices) > len(CHANNELS) else i for i in pitched_indices}
    rank_by_key = {channel_key: rank for rank, channel_key in enumerate(dict.fromkeys(channel_keys.values()))}
    spare_channels = CHANNELS[len(rank_by_key) :]
    for index, channel_key in channel_keys.items():
        port, rank = divmod(rank_by_key[channel_key], len(CHANNELS))
        layers = _assign_layers(rows[masks[index]], 1 + len(spare_channels))
        channels[masks[index]] = np.array([16 * port + CHANNELS[rank], *spare_channels])[layers]
        spare_channels = spare_channels[max(layers) :]
    return channels


def _assign_layers(rows: np.ndarray, layer_count: int) -> list[int]:
    """Return a layer index below `layer_count` for each of `rows`.

    It is the first layer in which the note's pitch is inactive, or else the one in which that pitch ends first.
    """
    ends_by_pitch: dict[int, list[int]] = defaultdict(lambda: [0] * layer_count)
    layers = []
    for onset, offset, pitch in rows[:, :3].tolist():
        ends = ends_by_pitch[pitch]
        layers.append(0 if ends[0] <= onset else ends.index(next((tick for tick in ends if tick <= onset), min(ends))))
        ends[layers[-1]] = offset
    return layers


def _list_map_messages(tempo_map: TempoMap, analysis: Analysis, options: WriteOptions) -> Iterator[tuple[int, bytes]]:
    """Yield (tick, encoded message) for each key signature of `analysis` and each metre and tempo of `tempo_map`."""
    for previous_bar, bar in zip([None, *analysis.bars], analysis.bars, strict=False):
        if not previous_bar or bar.key != previous_bar.key:
            if options.fixed_tempo:
                tick = int(tempo_map.seconds_to_ticks(analysis.rhythm.steps_to_seconds(np.array(bar.start))))
            else:
                tick = int(tempo_map.quarters_to_ticks(analysis.steps_to_quarters(np.array(bar.start))))
            content = struct.pack("bB", bar.key.sharps, bar.key.is_minor)
            yield tick if previous_bar else 0, smf.encode_message(smf.KEY_SIGNATURE, content)
    for quarter, metre in tempo_map.time_signatures:
        fields = [metre.numerator, metre.denominator.bit_length() - 1, round(24 * metre.quarters_per_beat), 8]
        content = bytes(min(value, 255) for value in fields)
        yield round(quarter * tempo_map.ticks_per_quarter), smf.encode_message(smf.TIME_SIGNATURE, content)
    is_change = np.diff(tempo_map.tempi, prepend=0) != 0
    for tick, tempo in zip(tempo_map.ticks[is_change].tolist(), tempo_map.tempi[is_change].tolist(), strict=True):
        yield tick, smf.encode_message(smf.TEMPO, tempo.to_bytes(3))
