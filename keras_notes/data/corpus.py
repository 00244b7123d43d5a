"""Labelled recordings as clips whose audio stays on disk, so that a corpus may be larger than memory."""

import tempfile
from collections.abc import Sequence
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import soundfile

from keras_notes import audio
from keras_notes.core import registry
from keras_notes.core.annotations import Annotations, Clip
from keras_notes.core.constants import SAMPLE_RATE
from keras_notes.core.contour import FrameContour, count_frames
from keras_notes.core.errors import AudioError, LabelError
from keras_notes.core.files import StrPath
from keras_notes.evaluation.label_checks import check_alignment, check_label_times
from keras_notes.evaluation.self_labels import remove_self_labels
from keras_notes.following.comparison import compare
from keras_notes.formats.splits import LabelledRecording
from keras_notes.runtime.loading import load_graph

MAX_UNTIMED_SECONDS = 60  # an untimed recording can't be split, so it must fit in one training step
FADE_SECONDS = 0.03


class AudioCache:
    """Decodes recordings into a temporary directory, which is deleted once no `StoredAudio` refers to it."""

    def __init__(self) -> None:
        self._directory: tempfile.TemporaryDirectory[str] | None = None
        self._file_indices = count()

    def add_recording(self, recording: Path, muted_spans: Sequence[tuple[float, float]] = ()) -> StoredAudio:
        """Decode `recording` to a WAV file, fading to silence in each `(start, end)` of `muted_spans`, in seconds."""
        self._directory = self._directory or tempfile.TemporaryDirectory(prefix="keras-notes-")
        path = Path(self._directory.name, f"{next(self._file_indices)}.wav")
        with soundfile.SoundFile(path, "w", SAMPLE_RATE, 1, "FLOAT") as file:
            for block in audio.read_blocks(recording, SAMPLE_RATE):
                times = (file.frames + np.arange(len(block))) / SAMPLE_RATE if muted_spans else ()
                for start, end in muted_spans:
                    if end - FADE_SECONDS > start:
                        fade_times = [start - FADE_SECONDS, start, end - FADE_SECONDS, end]
                        block = block * np.interp(times, fade_times, [1, 0, 0, 1])
                file.write(block)
            return StoredAudio(path, file.frames, self)


class StoredAudio:
    """Audio samples in a file, read lazily by slicing."""

    def __init__(self, path: Path, length: int, cache: AudioCache) -> None:
        self.path = path
        self._length = length
        self._cache = cache

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, span: slice) -> np.ndarray:
        return soundfile.read(self.path, start=span.start or 0, stop=span.stop, dtype="float32")[0]


def load_recordings(
    recordings: Sequence[LabelledRecording],
    check_labels: bool = True,
    reject_misaligned: bool = False,
    model: Path | None = None,
) -> dict[Path, Clip]:
    """Load each of `recordings` as one clip, keyed by its path.

    `check_labels` reports misaligned labels, and rejects unedited transcriptions by `model` or the default model.
    """
    cache, clips = AudioCache(), {}
    annotations = {recording.path: recording.read_labels() for recording in recordings if not recording.score}
    if check_labels:
        graph = load_graph(model) if model and (model / registry.GRAPH_FILE).is_file() else None
        annotations = remove_self_labels(annotations, graph)
    for path, score_path in ((recording.path, recording.score) for recording in recordings):
        labels, muted_spans = _align_score(path, score_path) if score_path else (annotations[path], [])
        clips[path] = create_clip(cache.add_recording(path, muted_spans), labels, str(path))
    if check_labels:
        check_alignment(annotations, reject_misaligned)
    return clips


def _align_score(recording: Path, score: Path) -> tuple[Annotations, list[tuple[float, float]]]:
    """Return notes labelled by aligning `score` to `recording`, and the spans omitted for unreliable alignment."""
    comparison = compare(recording, score)
    notes = comparison.labels().array
    for start, end in comparison.unsure:
        notes = notes[(notes.onset < start) | (notes.onset >= end)]
    return Annotations(notes, has_ends=False), comparison.unsure


def load_noises(directory: StrPath) -> list[StoredAudio]:
    if not (paths := [Path(directory)] if Path(directory).is_file() else audio.find_recordings(Path(directory))):
        raise AudioError(f"expected noise to be an audio file or a directory of recordings, but got {directory}")
    return list(map(AudioCache().add_recording, paths))


def create_clip(samples: Any, labels: Annotations, name: str) -> Clip:
    if not len(samples):
        raise AudioError(f"{name} has no samples")
    duration = len(samples) / SAMPLE_RATE
    if not labels.has_times and labels.contour is None:
        if duration > MAX_UNTIMED_SECONDS:
            raise LabelError(
                f"{name} lasts {duration:.0f} s, but labels without times can cover at most {MAX_UNTIMED_SECONDS} s; "
                "split it, or give the notes' times"
            )
        return Clip(samples, labels)
    check_label_times(labels, duration, name)
    contour = None if labels.contour is None else FrameContour(labels.contour.to_frames(count_frames(len(samples))))
    return Clip(samples, replace(labels, notes=labels.timed_notes, contour=contour, has_times=True))
