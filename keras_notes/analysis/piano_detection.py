"""Classification of a recording as solo piano or not, from the spectra around a sample of its notes."""

import numpy as np

from keras_notes.analysis.mlp import compute_probabilities
from keras_notes.core.constants import SAMPLE_RATE
from keras_notes.core.contour import midi_to_hz
from keras_notes.core.note_array import NoteArray

EXCERPT_SAMPLES, MAX_EXCERPT_COUNT = 4 * SAMPLE_RATE, 16
MAX_NOTE_COUNT = 64
MIN_PIANO_PROBABILITY = 0.6  # of the mean over the notes
PRE_SAMPLES, POST_SAMPLES = 2176, 6400  # around an onset; they contain all the frames below
FRAME_SAMPLES, FRAME_STARTS = 2048, np.array([-2176, 0, 1920, 4352])  # relative to the onset
ATTACK_FRAME_SAMPLES, ATTACK_FRAME_STARTS = 256, np.array([-640, -256, 0, 256, 640])
HARMONICS = np.arange(1, 11)
DETUNINGS = 2 ** (np.linspace(-0.6, 0.6, 9) / 12)  # the frequency ratios at which a partial's peak is searched
BAND_EDGES = np.geomspace(4, 1024, 17).round().astype(int)[:-1]  # in bins
ATTACK_BAND_EDGES = np.array([1, 3, 6, 12, 24, 48, 80])
FLOOR_RATIO = 1e-3  # relative to a note's largest magnitude


class PianoDetector:
    """Stores up to `MAX_EXCERPT_COUNT` evenly spaced excerpts of the blocks that it is given, at `SAMPLE_RATE`."""

    def __init__(self) -> None:
        self._excerpts: dict[int, np.ndarray] = {}  # by their start, in multiples of `EXCERPT_SAMPLES`
        self._stride, self._sample_count = 1, 0

    def push(self, block: np.ndarray) -> None:
        while len(block):
            index, position = divmod(self._sample_count, EXCERPT_SAMPLES)
            if index == MAX_EXCERPT_COUNT * self._stride:
                self._stride *= 2
                self._excerpts = {i: excerpt for i, excerpt in self._excerpts.items() if i % self._stride == 0}
            samples, block = block[: EXCERPT_SAMPLES - position], block[EXCERPT_SAMPLES - position :]
            if index % self._stride == 0:
                if not position:
                    self._excerpts[index] = np.zeros(EXCERPT_SAMPLES, np.float32)
                self._excerpts[index][position : position + len(samples)] = samples
            self._sample_count += len(samples)

    def compute_probability(self, notes: NoteArray) -> float:
        """Return the mean probability that one of `notes` is from a solo piano; 0 if none lies in an excerpt."""
        indices, positions = np.divmod((notes.onset * SAMPLE_RATE).astype(int), EXCERPT_SAMPLES)
        is_stored = np.isin(indices, list(self._excerpts)) & (positions <= EXCERPT_SAMPLES - POST_SAMPLES)
        selected = np.flatnonzero(is_stored & ((positions >= PRE_SAMPLES) | (indices == 0)))
        if not len(selected):
            return 0.0
        selected = selected[np.linspace(0, len(selected) - 1, min(len(selected), MAX_NOTE_COUNT)).astype(int)]
        segments = [slice_segment(self._excerpts[indices[i]], positions[i]) for i in selected]
        return float(compute_probabilities("piano", extract_features(np.stack(segments), notes.pitch[selected])).mean())


def slice_segment(audio: np.ndarray, onset_sample: int) -> np.ndarray:
    """Return the `PRE_SAMPLES` before `onset_sample`, with zeros before the start, and the `POST_SAMPLES` from it."""
    segment = audio[max(onset_sample - PRE_SAMPLES, 0) : onset_sample + POST_SAMPLES]
    return np.concatenate([np.zeros(PRE_SAMPLES + POST_SAMPLES - len(segment), np.float32), segment])


def extract_features(segments: np.ndarray, pitches: np.ndarray) -> np.ndarray:
    """Return a row for each of `segments`: the levels and tuning of its note's partials over time, and band levels."""
    magnitudes = _compute_magnitudes(segments, FRAME_STARTS, FRAME_SAMPLES)
    log_magnitudes = np.log(magnitudes + FLOOR_RATIO)
    f0_bins = midi_to_hz(pitches)[:, None] * FRAME_SAMPLES / SAMPLE_RATE

    def interpolate_spectrum(ratios: np.ndarray) -> np.ndarray:
        bins = (f0_bins * ratios).clip(max=FRAME_SAMPLES // 2 - 1)[:, None]
        lower, upper = (np.take_along_axis(log_magnitudes, bins.astype(int) + step, axis=2) for step in (0, 1))
        return lower + (upper - lower) * (bins % 1)

    partials = interpolate_spectrum(np.outer(HARMONICS, DETUNINGS).ravel())
    partials = partials.reshape(len(segments), len(FRAME_STARTS), len(HARMONICS), -1)  # note, frame, harmonic, detuning
    levels, weights = partials.max(axis=3), np.exp(4 * partials[:, 1:])
    tunings = weights @ np.linspace(-2, 2, len(DETUNINGS)) / weights.sum(axis=3)
    band_levels = np.log(np.maximum.reduceat(magnitudes, BAND_EDGES, axis=2) + FLOOR_RATIO)
    attack_magnitudes = _compute_magnitudes(segments, ATTACK_FRAME_STARTS, ATTACK_FRAME_SAMPLES)
    attack_levels = np.log(np.maximum.reduceat(attack_magnitudes, ATTACK_BAND_EDGES, axis=2) + FLOOR_RATIO)
    groups = [
        (pitches - 60) / 12,
        levels[:, 1] / 2 + 2,
        np.diff(levels, axis=1),
        (levels - interpolate_spectrum(HARMONICS - 0.5))[:, 1:] / 2,
        tunings[:, 1] - tunings[:, 1, 1:3].mean(axis=1, keepdims=True),
        2 * abs(np.diff(tunings, axis=1)),
        band_levels[:, 1] / 2 + 2,
        np.diff(band_levels, axis=1),
        np.diff(attack_levels, axis=1),
    ]
    return np.concatenate([group.reshape(len(segments), -1) for group in groups], axis=1, dtype=np.float32)


def _compute_magnitudes(segments: np.ndarray, starts: np.ndarray, size: int) -> np.ndarray:
    """Return the (segment, frame, bin) spectra of the frames at `starts`, with a maximum of 1 in each segment."""
    frames = np.stack([segments[:, start : start + size] for start in PRE_SAMPLES + starts], axis=1)
    magnitudes = abs(np.fft.rfft(frames * np.hanning(size).astype(np.float32)))
    return magnitudes / (magnitudes.max(axis=(1, 2), keepdims=True) + 1e-9)
