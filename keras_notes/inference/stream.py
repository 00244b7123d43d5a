"""Live transcription."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from keras_notes.audio.samples import MAX_CHANNELS, Resampler, to_mono
from keras_notes.core.constants import DEFAULT_SENSITIVITY
from keras_notes.core.contour import Contour, hz_to_midi
from keras_notes.core.errors import OptionError
from keras_notes.core.files import StrPath
from keras_notes.core.notes import note_to_midi
from keras_notes.core.registry import DEFAULT_MODEL, RHYTHM_MODEL
from keras_notes.inference.rhythm import BeatStream, load_rhythm_graph
from keras_notes.runtime.buffering import BufferedGraph
from keras_notes.runtime.decoding import Event, FrameDecoder
from keras_notes.runtime.graph import Frames, Graph
from keras_notes.runtime.loading import load_graph

MAX_INFERRED_CHANNELS = 8  # unless `channels` is given, a longer axis is the time axis


class Stream:
    """Transcribes audio incrementally into note events.

    Args:
        model: A zoo name, a model directory, an ONNX or LiteRT file, or "hf://user/name".
        sample_rate: The input's sample rate in Hz. It is required.
        channels: The channel count. Needed only for interleaved samples, or for more than eight channels.
        beats: Whether to also report a `BeatEvent` shortly before each beat; or a fine-tuned rhythm model to do so.
        min_pitch, max_pitch: Notes outside this range are excluded. MIDI numbers, or names such as "C2".
        sensitivity: From 0 to 1. Above 0.5 more notes are detected, with more false positives.
        providers: ONNX Runtime's execution providers to try before the CPU, such as "CUDAExecutionProvider".
        threads: The thread count for each run of the graph; by default 1, which suits the zoo's small models.

    Example:
        >>> samples, rate = soundfile.read("examples/clips/ode_to_joy.flac")
        >>> stream = kn.Stream("piano", rate)
        >>> [(event.kind, event.pitch) for event in stream.push(samples[: rate // 2])]
        [('note_on', 64)]
    """

    def __init__(
        self,
        model: StrPath | Graph = DEFAULT_MODEL,
        sample_rate: float | None = None,
        channels: int | None = None,
        *,
        beats: bool | StrPath | Graph = False,
        min_pitch: float | str = 0,
        max_pitch: float | str = 127,
        sensitivity: float = DEFAULT_SENSITIVITY,
        providers: Sequence[str] | None = None,
        threads: int | None = None,
    ) -> None:
        if sample_rate is None:
            raise OptionError("Stream needs sample_rate, the input's rate in Hz, such as sample_rate=48000")
        self.pitch_range = _parse_pitch(min_pitch), _parse_pitch(max_pitch)
        if self.pitch_range[0] > self.pitch_range[1]:
            raise OptionError(f"expected min_pitch <= max_pitch, but got {min_pitch} and {max_pitch}")
        if not 0 <= sensitivity <= 1:
            raise OptionError(f"expected a sensitivity from 0 to 1, but got {sensitivity}")
        if channels is not None and not 1 <= channels <= MAX_CHANNELS:
            raise OptionError(f"expected 1 to {MAX_CHANNELS} channels, but got {channels}")
        self._sensitivity = sensitivity
        self._graph = load_graph(model, providers, threads)
        self._spec = self._graph.spec
        rhythm_model: Any = RHYTHM_MODEL if beats is True else beats
        self._rhythm_graph = load_rhythm_graph(rhythm_model, providers, threads) if rhythm_model else None
        self.sample_rate = sample_rate
        self.channels = channels
        self.reset()

    @property
    def latency(self) -> float:
        """The typical delay in seconds from an onset to its note_on event, including buffering and resampling."""
        buffering_delay = 0.5 * self._spec.hop / self._spec.sample_rate
        return self._spec.latency + buffering_delay + self._resampler.delay

    @property
    def contour(self) -> Contour | None:
        """The contour frames completed by the latest `push` or `flush`. None unless the model is a melody model."""
        if self._contour_rows is None:
            return None
        rows = np.reshape(self._contour_rows, (-1, 3))
        pitches = hz_to_midi(rows[:, 1]).round()
        rows[(pitches < self.pitch_range[0]) | (pitches > self.pitch_range[1]), 1] = 0
        return Contour(rows)

    def reset(self) -> None:
        """Clear the state and all buffered samples, and restart the time at zero."""
        self._resampler = Resampler(self.sample_rate, self._spec.sample_rate)
        self._decoder = FrameDecoder(self._spec)
        self._contour_rows, self.deviations = self._decoder.pop_contour_rows(), self._decoder.pop_deviations()
        self._buffered_graph = BufferedGraph(self._graph, self._spec.frames_per_run, self._sensitivity)
        self._beat_stream = BeatStream(self._rhythm_graph, self.sample_rate) if self._rhythm_graph else None
        self._is_channels_first = False

    def push(self, samples: ArrayLike) -> list[Any]:
        """Process float or integer `samples` of any length, and return each new `Event` and `BeatEvent`.

        `samples` is mono, `(samples, channels)` or `(channels, samples)`. A chunk with an ambiguous shape has the
        previous chunk's layout, or else `(samples, channels)`.
        """
        chunk, channels = np.asarray(samples), self.channels
        if chunk.ndim == 2:
            row_count, column_count = chunk.shape
            if (
                row_count != column_count
                and (channels or max(row_count, column_count) > MAX_INFERRED_CHANNELS)
                and chunk.size
            ):
                self._is_channels_first = row_count == channels if channels else row_count < column_count
            chunk = chunk.T if self._is_channels_first else chunk
            channels = channels or chunk.shape[1]
        mono_samples = to_mono(chunk, channels)
        events = self._decode_frames(self._buffered_graph.run_samples(self._resampler.push(mono_samples)))
        self._contour_rows, self.deviations = self._decoder.pop_contour_rows(), self._decoder.pop_deviations()
        return [*events, *self._beat_stream.push(mono_samples)] if self._beat_stream else events

    def flush(self) -> list[Event]:
        """Return the remaining events, with a note_off for each active note, and reset the stream."""
        events = self._decode_frames(self._buffered_graph.run_samples(self._resampler.flush()))
        duration = self._buffered_graph.sample_count / self._spec.sample_rate
        events += self._decode_frames(self._buffered_graph.run_tail(), duration)
        events += self._filter_by_pitch(self._decoder.end_active_notes(duration))
        final_outputs = self._decoder.pop_contour_rows(), self._decoder.pop_deviations()
        self.reset()
        self._contour_rows, self.deviations = final_outputs
        return events

    def _decode_frames(self, chunks: Iterable[Frames], duration: float = math.inf) -> list[Event]:
        return self._filter_by_pitch([event for frames in chunks for event in self._decoder.decode(frames, duration)])

    def _filter_by_pitch(self, events: list[Event]) -> list[Event]:
        return [event for event in events if self.pitch_range[0] <= event.pitch <= self.pitch_range[1]]


def _parse_pitch(pitch: float | str) -> float:
    midi_number = (float(pitch) if pitch.isdecimal() else note_to_midi(pitch)) if isinstance(pitch, str) else pitch
    if midi_number is None or not 0 <= midi_number <= 127:
        raise OptionError(f"expected a pitch as a MIDI number from 0 to 127 or a name such as C4, but got {pitch!r}")
    return midi_number
