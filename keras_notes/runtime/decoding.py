"""Decoding of a graph's frames to note events, a contour and notes."""

import math
from array import array
from collections import defaultdict, deque
from collections.abc import Iterable
from dataclasses import dataclass
from statistics import median
from typing import Literal

import numpy as np

from keras_notes.core.contour import Contour, UniformContour
from keras_notes.core.note_array import NoteArray
from keras_notes.core.notes import Notes
from keras_notes.runtime.bends import track_deviations
from keras_notes.runtime.graph import Frames, GraphSpec

MIN_NOTE_SECONDS = 0.01
FREQUENCY_WINDOW_FRAMES = 150  # a note's frequency is the median over at most this many of its last frames
BEND_WINDOW_FRAMES = 250  # likewise for its pitch bend
MAX_GLIDE_OCTAVES = 2 / 12  # between two frames, for the contour to be interpolated

type ContourRow = tuple[float, float, float]  # time, frequency and voicing probability
type Deviations = dict[int, deque[bytes]]  # by pitch, for its note_off events in order; as in `NoteArray`


@dataclass(frozen=True, slots=True)
class Event:
    """The start or the end of a note, as a `Stream` reports it.

    Args:
        kind: "note_on" or "note_off".
        time: The time of the event in the audio, in seconds since the stream began.
        pitch: A MIDI number.
        velocity, confidence: Those of the note_on, from 1 to 127 and from 0 to 1.
        frequency: For a note_off, the note's median frequency in Hz, if the model measures it.

    Example:
        >>> kn.Event("note_on", 0.5, 60, 80, 0.9).pitch
        60
    """

    kind: Literal["note_on", "note_off"]
    time: float
    pitch: int
    velocity: int
    confidence: float
    frequency: float | None = None


class FrameDecoder:
    """Decodes consecutive chunks of frames. A note ends when its key stops sounding or has another onset."""

    def __init__(self, spec: GraphSpec) -> None:
        self._spec = spec
        self._frame_count = 0
        self._active_notes: dict[int, Event] = {}  # by key
        self._is_active = np.zeros((1, 128), bool)
        self._last_offsets: dict[int, float] = {}  # by key
        self._frequencies: np.ndarray | None = None  # by frame and key, up to the latest frame
        self._contour_rows: list[ContourRow] | None = [] if spec.has_contour else None
        self._previous_contour_frame = 440.0, 0.0
        self._deviations: Deviations = defaultdict(deque)

    def decode(self, frames: Frames, duration: float = math.inf) -> list[Event]:
        """Return the events in the next `frames`. No time exceeds `duration`, the length of the recording."""
        onset, sounding = frames["onset"] > 0.5, frames["sounding"] > 0.5
        first_frame, self._frame_count = self._frame_count, self._frame_count + len(onset)
        if "frequency" in frames:  # a column for each key, or one for all
            history = [] if self._frequencies is None else [self._frequencies[-2 * FREQUENCY_WINDOW_FRAMES :]]
            self._frequencies = np.concatenate([*history, frames["frequency"]])
        if self._contour_rows is not None:
            self._contour_rows += self._decode_contour(frames, first_frame, duration)
        has_stopped = np.concatenate([self._is_active[:, : sounding.shape[1]], sounding[:-1]]) > sounding
        seconds_per_frame = self._spec.hop / self._spec.sample_rate
        events = []
        for frame_index, key in zip(*(axis.tolist() for axis in (onset | has_stopped).nonzero()), strict=True):
            shift_frames = float(frames["onset_shift"][frame_index, key]) if onset[frame_index, key] else 0.0
            time = (first_frame + frame_index + shift_frames) * seconds_per_frame - self._spec.latency
            if key in self._active_notes:
                events.append(self._end_note(key, min(time, duration)))
            time = max(time, self._last_offsets.get(key, 0.0))
            if onset[frame_index, key] and time < duration:
                velocity, confidence = (float(frames[name][frame_index, key]) for name in ("velocity", "confidence"))
                pitch = self._spec.lowest_pitch + key
                self._active_notes[key] = Event("note_on", round(time, 4), pitch, round(velocity), round(confidence, 3))
                self._is_active[0, key] = True
                events.append(self._active_notes[key])
        return events

    def end_active_notes(self, duration: float) -> list[Event]:
        return [self._end_note(key, duration) for key in list(self._active_notes)]

    def pop_contour_rows(self) -> list[ContourRow] | None:
        """Return the rows decoded since the previous call, or None if the graph has no contour."""
        rows, self._contour_rows = self._contour_rows, None if self._contour_rows is None else []
        return rows

    def pop_deviations(self) -> Deviations:
        """Return the deviations of the notes that ended since the previous call, if each key has a frequency."""
        deviations, self._deviations = self._deviations, defaultdict(deque)
        return deviations

    def _end_note(self, key: int, time: float) -> Event:
        note_on, self._is_active[0, key] = self._active_notes.pop(key), False
        offset = self._last_offsets[key] = round(max(time, note_on.time + MIN_NOTE_SECONDS), 4)
        frequency = None
        if self._frequencies is not None:
            frames, frame_count = self._select_frames(self._frequencies, note_on.time, offset)
            frequency = round(median(frames[-FREQUENCY_WINDOW_FRAMES:, min(key, frames.shape[1] - 1)].tolist()), 2)
            if frames.shape[1] > 1:
                deviations = track_deviations(frames, key, note_on.pitch)
                self._deviations[note_on.pitch].append(deviations.rjust(frame_count, deviations[:1]))
        return Event("note_off", offset, note_on.pitch, note_on.velocity, note_on.confidence, frequency)

    def _select_frames(self, frequencies: np.ndarray, onset: float, offset: float) -> tuple[np.ndarray, int]:
        """Return a note's last `BEND_WINDOW_FRAMES` rows of `frequencies`, and its total frame count."""
        frame_rate = self._spec.sample_rate / self._spec.hop
        start_frame, end_frame = (int((time + self._spec.latency) * frame_rate + 0.5) for time in (onset, offset))
        end_frame = min(max(end_frame, start_frame + 1), self._frame_count)
        frame_count, end_index = max(end_frame - start_frame, 1), end_frame - self._frame_count + len(frequencies)
        return frequencies[end_index - min(frame_count, BEND_WINDOW_FRAMES) : end_index], frame_count

    def _decode_contour(self, frames: Frames, first_frame: int, duration: float) -> Iterable[ContourRow]:
        """Yield contour rows: two per frame if there are several bins per key, for more precise note boundaries.

        Readers such as mir_eval hold a row until the next, so those rows take the voicing at that interval's centre.
        """
        spec = self._spec
        values = zip(frames["frequency"][:, 0].tolist(), frames["voicing"][:, 0].tolist(), strict=True)
        for frame_index, (frequency_hz, voicing) in enumerate(values, first_frame):
            previous_hz, previous_voicing = self._previous_contour_frame
            self._previous_contour_frame = frequency_hz, voicing
            rows: list[ContourRow] = [(frame_index, frequency_hz, voicing)]
            if spec.bins_per_key != 1:
                is_glide = abs(math.log2(frequency_hz / previous_hz)) < MAX_GLIDE_OCTAVES
                dominant_hz = frequency_hz if voicing > previous_voicing else previous_hz
                middle_hz = math.sqrt(previous_hz * frequency_hz) if is_glide else dominant_hz
                rows = [(frame_index - 1, previous_hz, 0.75 * previous_voicing + 0.25 * voicing)]
                rows.append((frame_index - 0.5, middle_hz, 0.25 * previous_voicing + 0.75 * voicing))
            for position, row_hz, row_voicing in rows:
                if 0 <= (time := round(position * spec.hop / spec.sample_rate - spec.latency, 4)) < duration:
                    yield time, row_hz if row_voicing > 0.5 else 0.0, row_voicing


class NoteAccumulator:
    """Collects a stream's events and contour. It stores notes, as events would take twice the memory."""

    def __init__(self) -> None:
        self._note_ons: dict[int, Event] = {}  # of the active notes, by pitch
        self._note_rows = array("d")  # this and `_contour` grow in place; concatenating would double the memory
        self._deviations: list[bytes] = []  # for each row
        self._contour: bytearray | None = None
        self._first_time = self._last_time = 0.0  # of the contour's rows

    def add(
        self, events: Iterable[Event], contour: Contour | None = None, deviations: Deviations | None = None
    ) -> None:
        for event in events:
            if event.kind == "note_on":
                self._note_ons[event.pitch] = event
                continue
            note_deviations = deviations[event.pitch].popleft() if deviations else b""
            if event.pitch in self._note_ons:
                self._end_note(event.pitch, event.time, event.frequency, note_deviations)
        if contour is not None:
            self._contour = self._contour or bytearray()
            if len(contour):
                self._first_time = self._first_time if self._contour else float(contour.time[0])
                self._last_time = float(contour.time[-1])
                self._contour += contour[:, 1:].astype(np.float32).tobytes()

    def begin_segment(self, time: float, active_pitches: set[int]) -> None:
        """Switch to another stream's events at `time`, ending each active note that is not in `active_pitches`."""
        for pitch in self._note_ons.keys() - active_pitches:
            self._end_note(pitch, time, None)

    def _end_note(self, pitch: int, time: float, frequency: float | None, deviations: bytes = b"") -> None:
        note_on = self._note_ons.pop(pitch)
        offset = max(time, round(note_on.time + MIN_NOTE_SECONDS, 4))
        self._note_rows.extend((note_on.time, offset, pitch, note_on.velocity, note_on.confidence, frequency or 0))
        self._deviations.append(deviations)

    def to_notes(self) -> Notes:
        notes = NoteArray(*np.frombuffer(self._note_rows).reshape(-1, 6).T)
        if any(self._deviations):
            notes = notes.replace(deviations=np.array(self._deviations, object))
        if self._contour is None:
            return Notes(notes)
        values = np.frombuffer(self._contour, np.float32).reshape(-1, 2)
        return Notes(notes, UniformContour(values, self._first_time, self._last_time))


def events_to_notes(events: Iterable[Event], contour: Contour | None = None) -> Notes:
    accumulator = NoteAccumulator()
    accumulator.add(events, contour)
    return accumulator.to_notes()


def frames_to_notes(spec: GraphSpec, chunks: Iterable[Frames], duration: float) -> Notes:
    """Decode all `chunks` of a recording of `duration` seconds."""
    decoder = FrameDecoder(spec)
    events = [event for frames in chunks for event in decoder.decode(frames, duration)]
    rows = decoder.pop_contour_rows()
    return events_to_notes(events + decoder.end_active_notes(duration), None if rows is None else Contour(rows))
