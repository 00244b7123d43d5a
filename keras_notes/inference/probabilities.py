"""A model's probabilities for each frame and key, before the note decision."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from keras_notes.audio import AudioSource, read_samples
from keras_notes.core.constants import DEFAULT_SENSITIVITY
from keras_notes.core.errors import ModelError
from keras_notes.core.files import StrPath
from keras_notes.core.notes import Notes
from keras_notes.core.registry import DEFAULT_MODEL
from keras_notes.runtime.decoding import frames_to_notes
from keras_notes.runtime.graph import Frames, Graph
from keras_notes.runtime.loading import load_graph


@dataclass(frozen=True)
class Probabilities:
    """Frame-level probabilities, as returned by `probabilities`.

    Args:
        times: The time of each frame, in seconds.
        pitches: The MIDI number of each key.
        onset: Onset probabilities, `(frames, keys)`. None for a melody model, whose onsets have no key.
        sounding: Frame activations, `(frames, keys)`: the probability that a note is active.

    Example:
        >>> result = kn.probabilities("examples/clips/arpeggio.flac", model="piano")
        >>> result.sounding.shape == (len(result.times), len(result.pitches))
        True
    """

    times: np.ndarray
    pitches: np.ndarray
    onset: np.ndarray | None
    sounding: np.ndarray


def probabilities(
    audio: AudioSource | ArrayLike,
    model: StrPath | Graph = DEFAULT_MODEL,
    *,
    sample_rate: float | None = None,
    providers: Sequence[str] | None = None,
    threads: int | None = None,
) -> Probabilities:
    """Compute the probabilities of `model` for each frame and key of `audio`. They use 130 MB per hour of audio.

    Args:
        audio, model, sample_rate, providers, threads: As for `transcribe`.

    Example:
        >>> result = kn.probabilities("examples/clips/ode_to_joy.flac", model="piano")
        >>> int(result.pitches[result.sounding[result.times < 0.6].sum(axis=0).argmax()])
        64
    """
    graph = load_graph(model, providers, threads)
    if "activation" not in graph.spec.outputs and not graph.spec.has_contour:
        raise ModelError(f"{model} has no 'activation' output, as it was exported before 0.3.0; export it again")
    return transcribe_with_probabilities(graph, read_samples(audio, graph.spec.sample_rate, sample_rate))[1]


def transcribe_with_probabilities(graph: Graph, samples: np.ndarray) -> tuple[Notes, Probabilities]:
    spec, duration = graph.spec, len(samples) / graph.spec.sample_rate
    padded_samples = np.pad(samples, (0, -len(samples) % spec.hop + spec.tail_samples + spec.hop))
    activation_chunks = []

    def run_chunks() -> Iterator[Frames]:
        state, chunk_size = None, spec.frames_per_run * spec.hop
        for start in range(0, len(padded_samples), chunk_size):
            frames, state = graph.run(padded_samples[start : start + chunk_size], state, DEFAULT_SENSITIVITY)
            activation = frames.get("activation", frames["sounding"])
            if spec.has_contour:
                activation = frames["voicing"] * frames["salience"].reshape(*activation.shape, -1).sum(axis=-1)
            activation_chunks.append((frames["confidence"], activation))
            yield frames

    notes = frames_to_notes(spec, run_chunks(), duration)
    onset, activation = map(np.concatenate, zip(*activation_chunks, strict=True))
    times = (np.arange(len(onset)) * spec.hop / spec.sample_rate - spec.latency).round(4)
    frame_slice = slice(*np.searchsorted(times, [0, duration]))
    pitches = spec.lowest_pitch + np.arange(onset.shape[1])
    return notes, Probabilities(
        times[frame_slice], pitches, None if spec.has_contour else onset[frame_slice], activation[frame_slice]
    )
