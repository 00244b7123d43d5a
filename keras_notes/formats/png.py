"""PNG writer: a piano roll over a log-frequency spectrogram, drawn without pyplot's global state."""

import io
import warnings
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.figure import Figure

from keras_notes.audio import read_blocks
from keras_notes.core.contour import Contour, hz_to_midi, midi_to_hz
from keras_notes.core.errors import AudioError
from keras_notes.core.note_array import NoteArray
from keras_notes.core.notes import Notes, midi_to_note
from keras_notes.core.options import AudioReference, WriteOptions
from keras_notes.core.pedals import Pedal

BLUE, ORANGE, RED = "#0072b2", "#e69f00", "#d55e00"
MARGIN_SECONDS, MARGIN_SEMITONES = 0.5, 5
DEFAULT_SECONDS, DEFAULT_PITCHES = (0, 10), (48, 84)
SAMPLE_RATE, WINDOW_LENGTH, N_FFT = 16000, 2048, 8192
MAX_COLUMNS, MIN_HOP_SECONDS = 1400, 0.01
ROWS_PER_KEY = 4
RANGE_DB = 50


def write_notes(notes: Notes, path: Path, options: WriteOptions) -> None:
    path.write_bytes(render_piano_roll(notes, options))


def render_piano_roll(notes: Notes, options: WriteOptions) -> bytes:
    axes = create_axes(options.resolved_title)
    set_axis_limits(axes, [notes.array], [notes.contour])
    if options.audio:
        draw_spectrogram(axes, options.audio)
    elif notes.source:
        with suppress(AudioError):  # the source file may no longer exist
            draw_spectrogram(axes, notes.source)
    pressed_notes = notes.array
    if pressed_notes.release is not None:  # the sound that a pedal sustains is paler
        sustained_notes = pressed_notes[pressed_notes.release < pressed_notes.offset]
        draw_notes(axes, sustained_notes.replace(onset=sustained_notes.release), facecolor=(ORANGE, 0.3))
        pressed_notes = pressed_notes.replace(offset=np.minimum(pressed_notes.release, pressed_notes.offset))
    draw_notes(axes, pressed_notes, facecolor=(ORANGE, 0.55 if notes.contour else 0.85), edgecolor=RED)
    if pedals := notes.pedals:
        draw_pedals(axes, pedals)
    if notes.contour:
        draw_contour(axes, notes.contour, color=BLUE)
    return encode_png(axes)


def create_axes(title: str, size: tuple[float, float] = (12, 4.5)) -> Axes:
    axes = Figure(figsize=size, dpi=100, layout="constrained").subplots()
    axes.set_title(title, parse_math=False, usetex=False)
    return axes


def encode_png(axes: Axes) -> bytes:
    file, figure = io.BytesIO(), axes.figure
    assert isinstance(figure, Figure)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the title is also stored in the PNG metadata
        figure.savefig(file, format="png", dpi=100, facecolor="white", metadata={"Title": axes.get_title()})
    return file.getvalue()


def set_axis_limits(axes: Axes, notes: list[NoteArray | None], contours: Sequence[Contour | None]) -> None:
    """Set the limits and pitch ticks of `axes` to cover all `notes` and `contours`."""
    points = [np.zeros((0, 2))]
    for array in filter(None, notes):
        points += [np.c_[array.onset, array.pitch], np.c_[array.offset, array.pitch]]
    points += [
        np.c_[contour.time, hz_to_midi(contour.frequency)][contour.frequency > 0] for contour in contours if contour
    ]
    times, pitches = np.concatenate(points).T if sum(map(len, points)) else (DEFAULT_SECONDS, DEFAULT_PITCHES)
    min_pitch, max_pitch = round(np.min(pitches)) - MARGIN_SEMITONES, round(np.max(pitches)) + MARGIN_SEMITONES
    tick_classes = (0,) if max_pitch - min_pitch > 36 else (0, 2, 4, 5, 7, 9, 11)
    ticks = [key for key in range(min_pitch, max_pitch + 1) if key % 12 in tick_classes]
    axes.set_yticks(ticks, [f"{midi_to_note(key)} ({key})" for key in ticks])
    time_range = max(np.min(times) - MARGIN_SECONDS, 0), np.max(times) + MARGIN_SECONDS
    axes.set(xlim=time_range, ylim=(min_pitch - 0.5, max_pitch + 0.5), xlabel="seconds", axisbelow=True)
    axes.grid(axis="y", color="0.5", alpha=0.2)


def draw_spectrogram(axes: Axes, recording: AudioReference) -> None:
    time_range, pitch_range = axes.get_xlim(), axes.get_ylim()
    image = compute_spectrogram(recording, time_range, pitch_range)
    axes.imshow(image, "Greys", origin="lower", aspect="auto", extent=(*time_range, *pitch_range), vmin=0, vmax=1.3)


def draw_notes(axes: Axes, notes: NoteArray, **style: Any) -> None:
    times = np.c_[notes.onset, notes.offset, notes.offset, notes.onset]
    corners: Any = np.stack([times, notes.pitch[:, None] + [-0.4, -0.4, 0.4, 0.4]], axis=2)
    axes.add_collection(PolyCollection(corners, linewidth=0.8, **style), autolim=False)


def draw_pedals(axes: Axes, pedals: Sequence[Pedal]) -> None:
    """Draw `pedals` as bars in the margin below the lowest note."""
    spans = [(pedal.onset, pedal.offset - pedal.onset) for pedal in pedals]
    axes.broken_barh(spans, (axes.get_ylim()[0] + 1, 1.5), facecolor=BLUE, label="pedal")
    axes.legend(loc="upper right")


def draw_contour(axes: Axes, contour: Contour, **style: Any) -> None:
    times = np.linspace(*axes.get_xlim(), 6000)
    pitches = contour.pitches_at(times)
    axes.plot(times, np.where(pitches > 0, pitches, np.nan), linewidth=1.2, **style)


def compute_spectrogram(
    recording: AudioReference, seconds: tuple[float, float], pitches: tuple[float, float]
) -> np.ndarray:
    """Return a (pitch, time) log spectrogram in [0, 1] over the ranges `pitches` and `seconds`, in constant memory."""
    column_count = int(np.clip((seconds[1] - seconds[0]) / MIN_HOP_SECONDS, 1, MAX_COLUMNS))
    # Indices into the samples after half a window of zero padding.
    window_starts = np.rint(_compute_centres(*seconds, column_count) * SAMPLE_RATE).astype(int)
    fft_bin_positions = (
        midi_to_hz(_compute_centres(*pitches, round((pitches[1] - pitches[0]) * ROWS_PER_KEY))) * N_FFT / SAMPLE_RATE
    )
    window, magnitudes = np.hanning(WINDOW_LENGTH), np.zeros((len(fft_bin_positions), column_count))
    source, sample_rate = recording
    if hasattr(source, "seekable") and not source.closed and source.seekable():
        source.seek(0)
    buffer, buffer_start, column_index = np.zeros(WINDOW_LENGTH // 2, np.float32), 0, 0
    for block in read_blocks(source, SAMPLE_RATE, sample_rate):
        buffer = np.r_[buffer, block]
        while column_index < column_count and window_starts[column_index] + WINDOW_LENGTH <= buffer_start + len(buffer):
            spectrum = abs(
                np.fft.rfft(buffer[window_starts[column_index] - buffer_start :][:WINDOW_LENGTH] * window, N_FFT)
            )
            magnitudes[:, column_index] = np.interp(fft_bin_positions, np.arange(len(spectrum)), spectrum, right=0)
            column_index += 1
        if column_index == column_count:
            break
        buffer_start, buffer = buffer_start + max(len(buffer) - WINDOW_LENGTH, 0), buffer[-WINDOW_LENGTH:]
    return (1 + 20 * np.log10(magnitudes / max(magnitudes.max(), 1e-6) + 1e-9) / RANGE_DB).clip(0, 1)


def _compute_centres(lower: float, upper: float, bin_count: int) -> np.ndarray:
    return lower + (np.arange(bin_count) + 0.5) * (upper - lower) / bin_count
