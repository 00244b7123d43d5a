"""The options of `Notes.save`, which every writer takes."""

import math
import os
import re
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from numbers import Real
from typing import Any

import numpy as np

from keras_notes.core.beats import MIN_BEAT_INTERVAL_SECONDS, BeatGrid
from keras_notes.core.errors import OptionError
from keras_notes.core.instruments import Instrument
from keras_notes.core.key import Key
from keras_notes.core.metre import BEAT_STEPS, Metre

TEMPO_RANGE_BPM = (20, 400)
MIN_NOTE_VALUES = (4, 8, 16, 32)
STAFF_COUNTS = (1, 2)
PAPER_SIZES = ("a4", "letter")

AudioReference = tuple[Any, float | None]  # a path or a file object with None, or an array with its sample rate


def sanitise_text(text: str) -> str:
    """Return `text` as one XML-safe line, with spaces in place of control characters and undecodable bytes."""
    invalid_ranges = ((0, 0x1F), (0x7F, 0x9F), (0xD800, 0xDFFF), (0xFFFE, 0xFFFF))
    return "".join(" " if any(low <= ord(c) <= high for low, high in invalid_ranges) else c for c in text).strip()


def _parse_tempo(tempo: float | str) -> float:
    try:
        bpm = float(tempo)
    except TypeError, ValueError:
        bpm = math.nan
    min_bpm, max_bpm = TEMPO_RANGE_BPM
    if not min_bpm <= bpm <= max_bpm:
        raise OptionError(f"expected a tempo of {min_bpm} to {max_bpm} beats a minute, but got {tempo!r}")
    return bpm


def _parse_first_downbeat(seconds: float) -> float:
    if not (isinstance(seconds, Real) and 0 <= float(seconds) < math.inf):
        raise OptionError(f"expected the first downbeat in seconds, but got {seconds!r}")
    return seconds


def _parse_beats(beats: Any) -> BeatGrid:
    """Validate a `BeatGrid` or a sequence of seconds. `formats.parse_options` has already read a path."""
    try:
        times = np.array(beats.times if isinstance(beats, BeatGrid) else beats, float)
    except (TypeError, ValueError) as error:
        raise OptionError(
            f"expected beats to be a file, a BeatGrid or times, but got {type(beats).__name__}"
        ) from error
    if times.ndim != 1 or len(times) < 2:
        raise OptionError(f"expected beats to be a sequence of at least 2 times, but its shape is {times.shape}")
    if not (np.isfinite(times).all() and np.diff(times).min() >= MIN_BEAT_INTERVAL_SECONDS):
        raise OptionError(f"expected beats to be finite and ascending, at least {MIN_BEAT_INTERVAL_SECONDS} s apart")
    return BeatGrid(times, np.array(beats.is_downbeat if isinstance(beats, BeatGrid) else 0 * times, bool))


def _parse_shortest(shortest: int) -> int:
    if shortest not in MIN_NOTE_VALUES:
        raise OptionError(f"expected the shortest note to be 4, 8, 16 (a sixteenth) or 32, but got {shortest!r}")
    return shortest


def _parse_staves(staves: int) -> int:
    if isinstance(staves, bool) or staves not in STAFF_COUNTS:
        raise OptionError(f"expected staves to be 1 or 2, but got {staves!r}")
    return int(staves)


def _parse_paper(paper: object) -> str:
    if str(paper).lower() not in PAPER_SIZES:
        raise OptionError(f"expected the paper size {' or '.join(PAPER_SIZES)}, but got {paper!r}")
    return str(paper).lower()


def _parse_audio(audio: Any) -> AudioReference:
    if isinstance(audio, str | os.PathLike) or hasattr(audio, "read"):
        return audio, None
    if isinstance(audio, tuple) and len(audio) == 2:
        return audio
    raise OptionError(f"expected audio to be a file or a pair (samples, sample_rate), but got {type(audio).__name__}")


def parse_bar_range(bars: object) -> tuple[int, int]:
    """Parse "1-16", (1, 16) or one bar number into the first and the last bar number."""
    text = "-".join(map(str, bars)) if isinstance(bars, tuple | list) else str(bars)
    match = re.fullmatch(r"\s*([0-9]{1,9})(?:\s*[-–]\s*([0-9]{1,9}))?\s*", text)
    if not match or int(match[1]) > int(match[2] or match[1]):
        raise OptionError(f"expected bars to be a first and a last bar number, such as 1-16, but got {bars!r}")
    return int(match[1]), int(match[2] or match[1])


def _declare_option(parse: Callable[[Any], Any], default: Any = None) -> Any:
    return field(default=default, metadata={"parse": parse})


@dataclass(frozen=True)
class WriteOptions:
    """The validated options of `Notes.save`, which documents them."""

    tempo: float | None = _declare_option(_parse_tempo)
    time_signature: Metre | None = _declare_option(Metre.parse)
    key: Key | None = _declare_option(Key.parse)
    first_downbeat: float | None = _declare_option(_parse_first_downbeat)
    beats: BeatGrid | None = _declare_option(_parse_beats)
    fixed_tempo: float | None = _declare_option(_parse_tempo)
    lead_sheet: bool = _declare_option(bool, False)
    shortest: int | None = _declare_option(_parse_shortest)
    triplets: bool = _declare_option(bool, True)
    instrument: Instrument | None = _declare_option(Instrument.parse)
    staves: int | None = _declare_option(_parse_staves)
    part: str | None = _declare_option(str)
    bars: tuple[int, int] | None = _declare_option(parse_bar_range)
    quantize: bool = _declare_option(bool, False)
    pitch_bends: bool = _declare_option(bool, False)
    title: str | None = _declare_option(lambda title: sanitise_text(str(title)))
    paper: str = _declare_option(_parse_paper, PAPER_SIZES[0])
    audio: AudioReference | None = _declare_option(_parse_audio)
    default_title: str = ""  # not a user option: `formats` derives it from the notes

    @staticmethod
    def parse(**options: Any) -> WriteOptions:
        """Return `WriteOptions` from the keyword `options`, validated by `OPTION_PARSERS`. None selects the default."""
        if unknown_names := sorted(options.keys() - OPTION_PARSERS):
            raise TypeError(f"unexpected keyword argument {unknown_names[0]!r}; expected {', '.join(OPTION_PARSERS)}")
        values = {name: OPTION_PARSERS[name](value) for name, value in options.items() if value is not None}
        if "beats" in values and "tempo" in values:
            raise OptionError("beats determines the tempo, so it can't be combined with tempo; omit one of them")
        if "fixed_tempo" in values and values.get("quantize"):
            raise OptionError("fixed_tempo keeps each note's true time, so it can't be combined with quantize")
        if values.get("lead_sheet") and values.get("staves", 1) > 1:
            raise OptionError(f"lead_sheet writes one staff, so it can't be combined with staves={values['staves']}")
        return WriteOptions(**values)

    @property
    def resolved_title(self) -> str:
        return self.default_title if self.title is None else self.title

    @property
    def overrides_rhythm(self) -> bool:
        return (self.tempo, self.time_signature, self.first_downbeat, self.beats) != (None, None, None, None)

    @property
    def changes_notation(self) -> bool:
        return self.overrides_rhythm or bool(self.key or self.shortest) or not self.triplets or self.lead_sheet

    def get_grid_steps(self, metre: Metre) -> list[int]:
        """Return the grid steps in a beat that allow an onset, given `shortest` and `triplets`."""
        min_steps = BEAT_STEPS * 4 / (self.shortest or 256) / metre.quarters_per_beat
        simple_intervals = [max(min_steps, 3), max(min_steps * 2 / 3, 4)][: 1 + self.triplets]
        step_intervals = [max(min_steps, 2)] if metre.is_compound else simple_intervals
        step_intervals = [step_interval for step_interval in step_intervals if BEAT_STEPS % step_interval == 0]
        return [
            step
            for step in range(BEAT_STEPS)
            if not step or any(step % step_interval == 0 for step_interval in step_intervals)
        ]


OPTION_PARSERS = {option.name: option.metadata["parse"] for option in fields(WriteOptions) if option.metadata}
