"""The parts of a piece, and the MIDI events that accompany their notes."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from keras_notes.core.chords import ChordSymbol

# A MIDI channel message other than a note. `status` has no channel bits: 0xB0 is a controller and 0xE0 a pitch bend.
CONTROL_DTYPE = np.dtype([("time", float), *((name, "i2") for name in ("part", "channel", "status", "data1", "data2"))])
ALL_CHANNELS = -1  # as a control's `channel`: every channel of its part
NO_PART = -1  # as a message's `part`: the whole piece
KEY_PRESSURE = 0xA0  # the `status` whose `data1` is a pitch


class Part(NamedTuple):
    name: str = ""
    program: int = 0  # General MIDI, from 0
    is_drum: bool = False


class Message(NamedTuple):
    """A MIDI text or system-exclusive event."""

    time: float  # seconds
    kind: str  # a key of `formats.smf.MESSAGE_TYPES`, such as "lyric" or "marker"
    content: bytes  # MIDI specifies no text encoding, so the bytes are kept
    part: int = NO_PART


@dataclass(frozen=True, eq=False)
class Instrumentation:
    """The `parts` of a piece, with its MIDI `controls` and `messages` and its `chords`.

    The `part` of a note, a control or a message is an index into `parts`.
    """

    parts: tuple[Part, ...] = (Part(),)
    controls: np.ndarray = field(default_factory=lambda: np.zeros(0, CONTROL_DTYPE))  # in playback order
    messages: tuple[Message, ...] = ()
    chords: tuple[ChordSymbol, ...] = ()  # of the whole piece; the writers print only these

    @property
    def drum_indices(self) -> list[int]:
        return [index for index, part in enumerate(self.parts) if part.is_drum]

    def is_pitched(self, part_indices: np.ndarray) -> np.ndarray:
        """Return a mask of the `part_indices` that are not those of drum parts."""
        return ~np.isin(part_indices, self.drum_indices)

    def select_part(self, index: int, channels: np.ndarray | None) -> Instrumentation:
        """Keep the events of part `index`, and the controls that other parts send on its `channels`."""
        is_selected = self.controls["part"] == index
        controls = self.controls[is_selected | np.isin(self.controls["channel"], [] if channels is None else channels)]
        controls["part"] = index
        return replace(self, controls=controls, messages=tuple(m for m in self.messages if m.part in (index, NO_PART)))

    def transpose(self, semitones: int) -> Instrumentation:
        controls = self.controls.copy()
        has_pitch = (controls["status"] == KEY_PRESSURE) & self.is_pitched(controls["part"])
        controls["data1"][has_pitch] = (controls["data1"][has_pitch] + semitones).clip(0, 127)
        return replace(self, controls=controls, chords=tuple(chord.transpose(semitones) for chord in self.chords))

    def crop(self, start: float, end: float) -> Instrumentation:
        """Return the events from `start` to `end` seconds, with times relative to `start`.

        Earlier controls, system-exclusive messages and titles move to time 0; other earlier messages are dropped.
        """
        controls = self.controls[self.controls["time"] < end]
        controls["time"] = (controls["time"] - start).clip(0)
        messages = (m for m in self.messages if m.time < end and (m.time >= start or m.kind in ("sysex", "title")))
        shifted_messages = tuple(m._replace(time=max(m.time - start, 0)) for m in messages)
        chords = (c for c in self.chords if min(c.offset, end) - max(c.onset, start) > 0.001)
        shifted_chords = (ChordSymbol(max(c.onset - start, 0), min(c.offset, end) - start, c.label) for c in chords)
        return Instrumentation(self.parts, controls, shifted_messages, tuple(shifted_chords))


def deduplicate_names(parts: Iterable[Part]) -> tuple[Part, ...]:
    """Append a number to each repeated name: "Violin", "Violin 2"."""
    parts_by_name: dict[str, Part] = {}
    for part in parts:
        name, number = part.name, 1
        while name in parts_by_name:
            number += 1
            name = f"{part.name} {number}"
        parts_by_name[name] = part._replace(name=name)
    return tuple(parts_by_name.values())
