"""The event loop of `keras-notes listen`: reads audio, transcribes it and dispatches the events."""

import json
import signal
import sys
from argparse import Namespace
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict
from typing import Any

import numpy as np

from keras_notes.audio.samples import to_mono
from keras_notes.cli.outputs import save_notes
from keras_notes.core.beats import BeatEvent
from keras_notes.core.options import WriteOptions
from keras_notes.following.follower import Follower
from keras_notes.inference import devices
from keras_notes.inference.stream import Stream
from keras_notes.runtime.decoding import Event, NoteAccumulator

STOP_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]


def run_listen_loop(arguments: Namespace, stream: Stream, options: WriteOptions) -> None:
    display = devices.TerminalDisplay(sys.stdout) if sys.stdout.isatty() else None
    accumulator = NoteAccumulator()
    follower = Follower(arguments.follow, part=arguments.part, bars=arguments.bars) if arguments.follow else None

    def report_drop(seconds: float) -> None:
        if display:
            display.clear()
        print(f"keras-notes: dropped {seconds:.2f} s of audio, as processing fell behind", file=sys.stderr)

    if arguments.stdin:
        chunks = devices.read_pipe(sys.stdin.buffer, arguments.channels)  # type: ignore[arg-type]
    else:
        chunks = devices.read_microphone(arguments.device, arguments.sample_rate, arguments.channels, report_drop)

    with ExitStack() as stack:
        sinks = [stack.enter_context(devices.open_midi_port(arguments.midi_port))] if arguments.midi_port else []
        sinks.append(display or devices.create_json_sink(sys.stdout))

        def print_status(fields: dict[str, Any], text: str) -> None:
            if display:
                display.position_text = text
            else:
                print(json.dumps(fields), flush=True)

        def dispatch_events(all_events: Sequence[Event | BeatEvent]) -> None:
            events = [event for event in all_events if isinstance(event, Event)]
            for beat in (event for event in all_events if isinstance(event, BeatEvent)):
                if not (display and follower):  # the status line then shows the position in the score
                    print_status(asdict(beat), f"beat {beat.beat}, {beat.tempo:.0f} bpm")
            if arguments.save:
                accumulator.add(events, stream.contour, stream.deviations)
            for event in events:
                for sink in sinks:
                    sink(event)
            previous_position = follower and follower.position
            if follower and (position := follower.push(events)) and position != previous_position:
                text = f"bar {position.bar}, beat {int(position.beat)}, {position.tempo:.0f} bpm"
                detected_fields = {"part": follower.part, "transposition": follower.transposition}
                fields = asdict(position) | {name: value for name, value in detected_fields.items() if value}
                print_status({"kind": "position", **fields}, f"{text}, {follower.part}" if follower.part else text)

        has_audio = False
        try:
            for chunk in stack.enter_context(_iterate_until_signal(chunks)):
                has_audio = True
                mono_samples = to_mono(chunk, arguments.channels)
                dispatch_events(stream.push(mono_samples))
                if display:
                    display.update_meter(mono_samples)
        finally:
            try:
                dispatch_events(stream.flush())
                if display:
                    display.clear()
            finally:  # save the notes even if the pipe or terminal was closed
                if arguments.save and has_audio:
                    print(save_notes(accumulator.to_notes(), [arguments.save], options), file=sys.stderr)


@contextmanager
def _iterate_until_signal(chunks: Iterator[np.ndarray]) -> Iterator[Iterator[np.ndarray]]:
    """Yield an iterator over `chunks` that ends on any of `STOP_SIGNALS`.

    A signal interrupts only the blocking read of `chunks`, never inference or saving.
    """
    is_waiting = is_stopped = False

    def handle_signal(*signal_and_frame: object) -> None:
        nonlocal is_stopped, is_waiting
        is_stopped = True
        if is_waiting:
            is_waiting = False
            raise KeyboardInterrupt

    def iterate_chunks() -> Iterator[np.ndarray]:
        nonlocal is_waiting
        with suppress(KeyboardInterrupt):
            while not is_stopped:
                try:
                    is_waiting = True
                    chunk = next(chunks, None)
                finally:
                    is_waiting = False
                if chunk is None:
                    return
                yield chunk

    previous_handlers = {signal_number: signal.signal(signal_number, handle_signal) for signal_number in STOP_SIGNALS}
    try:
        yield iterate_chunks()
    finally:
        for signal_number, handler in previous_handlers.items():
            signal.signal(signal_number, handler)
