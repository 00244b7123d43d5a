"""Live input from a microphone or a pipe, and output to JSON lines, a terminal or a MIDI port."""

import io
import json
import queue
import shutil
import time
import warnings
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict
from typing import Any, TextIO

import numpy as np

from keras_notes.core.errors import DeviceError, DeviceWarning
from keras_notes.core.notes import midi_to_note
from keras_notes.runtime.decoding import Event

CAPTURE_PERIOD_MS = 10
MAX_BACKLOG_SECONDS = 2.0  # audio beyond this backlog is dropped, to bound the latency
MAX_LAG_SECONDS = 0.25  # the lag behind the clock above which samples count as dropped
QUEUE_TIMEOUT_SECONDS = 5.0
SILENCE_WARNING_SECONDS = 3.0
Sink = Callable[[Event], None]

METER_WIDTH = 20
METER_RANGE_DB = 60
CLEAR_LINE = "\r\x1b[K"
STATUS_BYTES = {"note_on": 0x90, "note_off": 0x80}  # on the first channel
ALL_NOTES_OFF = 0xB0, 123, 0


def select_device(query: str, names: Sequence[str], kind: str) -> int:
    """Return the index in `names` that `query` selects: a full name, an index or a unique substring."""
    exact_matches = [index for index, name in enumerate(names) if query in (name, str(index))]
    substring_matches = [
        i for i, name in enumerate(names) if not query.isdigit() and query.casefold() in name.casefold()
    ]
    if exact_matches or len(substring_matches) == 1:
        return (exact_matches or substring_matches)[0]
    device_list = ", ".join(f"{index}: {name!r}" for index, name in enumerate(names))
    message = f"{query!r} matches more than one {kind}" if substring_matches else f"no {kind} is named {query!r}"
    raise DeviceError(f"{message}; " + (f"available: {device_list}" if names else "none is available"))


def read_pipe(file: io.BufferedIOBase, channels: int) -> Iterator[np.ndarray]:
    """Yield interleaved 16-bit little-endian samples from `file` as they become available.

    The length of each chunk is a multiple of `channels`.
    """
    buffer = b""
    while data := file.read1(1 << 16):
        buffer += data
        byte_count = len(buffer) - len(buffer) % (2 * channels)
        yield np.frombuffer(buffer[:byte_count], "<i2")
        buffer = buffer[byte_count:]


def read_microphone(
    device: str | None, sample_rate: int, channels: int, on_drop: Callable[[float], None]
) -> Iterator[np.ndarray]:
    """Yield interleaved float32 samples from `device` at `sample_rate`, with `channels` channels, indefinitely.

    Dropped audio is replaced with zeros, and `on_drop` is called with its duration in seconds.
    """
    import miniaudio

    backends = [backend for backend in miniaudio.Backend if backend.name not in ("NULL", "CUSTOM")]
    devices = list_inputs(backends)
    if not devices:
        raise DeviceError("there is no audio input; connect a microphone, or pipe samples in with --stdin")
    device_names = [info["name"] for info in devices]
    device_id = None if device is None else devices[select_device(device, device_names, "audio input")]["id"]
    capture_queue = CaptureQueue(sample_rate, channels)
    receiver = capture_queue.receive_chunks()
    next(receiver)
    try:
        with miniaudio.CaptureDevice(
            miniaudio.SampleFormat.FLOAT32, channels, sample_rate, CAPTURE_PERIOD_MS, device_id, backends=backends
        ) as capture:
            capture.start(receiver)
            yield from warn_if_silent(capture_queue.iterate_chunks(on_drop), sample_rate * channels)
    except miniaudio.MiniaudioError as error:
        device_list = ", ".join(map(repr, device_names))
        raise DeviceError(f"the audio input can't be opened ({error.args[0]}); available: {device_list}") from error


def list_inputs(backends: list[Any]) -> list[dict[str, Any]]:
    """Return the name and id of each capture device of the miniaudio `backends`, without opening any device."""
    import miniaudio

    class UnprobedDevices(miniaudio.Devices):
        def _get_info(self, *device: Any) -> dict[str, Any]:
            return {}  # the base class opens each device to list its formats, and raises if any one is busy

    try:
        return UnprobedDevices(backends).get_captures()
    except miniaudio.MiniaudioError:  # no backend is available
        return []


def warn_if_silent(chunks: Iterator[np.ndarray], samples_per_second: int) -> Iterator[np.ndarray]:
    """Yield `chunks`, and warn once if their first `SILENCE_WARNING_SECONDS` are all zeros."""
    zero_count = 0
    for chunk in chunks:
        yield chunk
        if chunk.any():
            break
        zero_count += len(chunk)
        if zero_count >= SILENCE_WARNING_SECONDS * samples_per_second:
            message = (
                f"the audio input has delivered only zeros for {SILENCE_WARNING_SECONDS:g} s; unmute it, choose "
                "another with --device, or allow this terminal to use the microphone (on macOS: System Settings > "
                "Privacy & Security > Microphone)"
            )
            warnings.warn(message, DeviceWarning, stacklevel=2)
            break
    yield from chunks


class CaptureQueue:
    """A bounded queue of chunks from the capture thread. Uses `clock` to detect overflows and device dropouts."""

    def __init__(self, sample_rate: int, channels: int, clock: Callable[[], float] = time.monotonic) -> None:
        self._sample_rate = sample_rate
        self._channels = channels
        self._clock = clock
        self._queue: queue.Queue[tuple[float, Any]] = queue.Queue(round(MAX_BACKLOG_SECONDS * 1000 / CAPTURE_PERIOD_MS))

    def receive_chunks(self) -> Generator[None, Any]:
        while True:
            samples = yield
            if not self._queue.full():
                self._queue.put((self._clock(), samples))

    def iterate_chunks(self, on_drop: Callable[[float], None]) -> Iterator[np.ndarray]:
        # Arrival time minus the audio received estimates the capture's start time. After a delay, a burst of chunks
        # restores that estimate; dropped audio shifts it permanently.
        received_seconds, start_time, lag_start_time = 0.0, None, None
        while True:
            try:
                arrival_time, samples = self._queue.get(timeout=QUEUE_TIMEOUT_SECONDS)
            except queue.Empty:
                raise DeviceError(f"the audio input timed out: no samples for {QUEUE_TIMEOUT_SECONDS:g} s") from None
            received_seconds += len(samples) / self._channels / self._sample_rate
            lag_seconds = 0.0 if start_time is None else arrival_time - received_seconds - start_time
            if lag_seconds < MAX_LAG_SECONDS:
                # Adapt slowly, as the device's clock drifts from the system's.
                start_time, lag_start_time = arrival_time - received_seconds - max(0.999 * lag_seconds, 0), None
            elif lag_start_time is None:
                lag_start_time = arrival_time
            elif arrival_time - lag_start_time > MAX_LAG_SECONDS:
                on_drop(lag_seconds)
                received_seconds, lag_start_time = received_seconds + lag_seconds, None
                for seconds in np.diff(np.r_[np.arange(0, lag_seconds), lag_seconds]):
                    yield np.zeros(round(seconds * self._sample_rate) * self._channels, np.float32)
            yield np.asarray(samples, np.float32)


def create_json_sink(file: TextIO) -> Sink:
    def write_event(event: Event) -> None:
        fields = {name: value for name, value in asdict(event).items() if value is not None}
        print(json.dumps(fields), file=file, flush=True)

    return write_event


class TerminalDisplay:
    """Prints a line for each note to `terminal`, above a status line with the input level and the active notes."""

    def __init__(self, terminal: TextIO) -> None:
        self._terminal = terminal
        self._active_pitches: set[int] = set()
        self._peak_level = 0.0
        self._status_line = ""
        self.position_text = ""  # the position in the score, with --follow

    def __call__(self, event: Event) -> None:
        if event.kind == "note_off":
            self._active_pitches.discard(event.pitch)
            return
        self._active_pitches.add(event.pitch)
        self.clear()
        meter = "#" * round(event.velocity / 127 * METER_WIDTH)
        print(f"{event.time:9.2f} s  {midi_to_note(event.pitch):4} {event.velocity:3} {meter}", file=self._terminal)

    def update_meter(self, samples: np.ndarray) -> None:
        """Update the level with the mono `samples`, and redraw the status line if it changed."""
        self._peak_level = max(float(abs(samples).max(initial=1e-9)), 0.9 * self._peak_level)
        bar_length = int(np.clip(1 + 20 * np.log10(self._peak_level) / METER_RANGE_DB, 0, 1) * METER_WIDTH)
        note_names = " ".join(map(midi_to_note, sorted(self._active_pitches)))
        status_line = (
            f"input [{'=' * bar_length:{METER_WIDTH}}]  {self.position_text and f'{self.position_text}  '}{note_names}"
        )
        if status_line != self._status_line:
            self._status_line = status_line
            max_length = shutil.get_terminal_size().columns - 1
            print(CLEAR_LINE + status_line[:max_length], end="", file=self._terminal, flush=True)

    def clear(self) -> None:
        self._status_line = ""
        print(CLEAR_LINE, end="", file=self._terminal, flush=True)


@contextmanager
def open_midi_port(query: str) -> Iterator[Sink]:
    """Yield a sink that sends events to the MIDI output matching `query`. On exit, send All Notes Off."""
    try:
        import supriya_midi
    except ImportError as error:
        hint = 'pip install ".[midi]", or "./runtime[midi]"; on Linux it also needs libasound2'
        raise DeviceError(f"a MIDI port needs supriya-midi ({error}); {hint}") from error

    @contextmanager
    def translate_errors(message: str) -> Iterator[None]:
        try:
            yield
        except (supriya_midi.RtMidiError, RuntimeError) as error:
            raise DeviceError(f"{message}: {error}") from error

    with translate_errors("no MIDI output service is available"):
        port = supriya_midi.MidiOut(client_name="keras-notes")
        port_names = port.get_ports()
    port_index = select_device(query, port_names, "MIDI port")
    with translate_errors(f"the MIDI port {port_names[port_index]!r} can't be opened; another program may be using it"):
        port.open_port(port_index)

    def send_message(*message: int) -> None:
        with translate_errors(f"the MIDI port {port_names[port_index]!r} can't be written"):
            port.send_message(message)

    try:
        yield lambda event: send_message(STATUS_BYTES[event.kind], event.pitch, event.velocity)
    finally:
        with suppress(DeviceError):  # the port may have been disconnected
            send_message(*ALL_NOTES_OFF)
        port.close_port()
