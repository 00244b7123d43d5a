"""Recordings labelled with beats or drum hits, as clips for the rhythm model."""

import warnings
from pathlib import Path

from keras_notes import audio
from keras_notes.core.annotations import Clip
from keras_notes.core.constants import SAMPLE_RATE
from keras_notes.core.errors import LabelError, LabelWarning
from keras_notes.core.files import StrPath
from keras_notes.data.corpus import AudioCache
from keras_notes.formats.rhythm_tables import RHYTHM_FILE_NAMES, read_rhythm_annotations

RHYTHM_CLIP_SECONDS = 16.0  # the model needs several bars of context
MAX_OVERRUN_SECONDS = 5  # of the labels past the audio's end; a beat grid often completes its last bar


def load_rhythm_directory(directory: StrPath) -> list[Clip]:
    """Load each recording under `directory` that has a beats file or a drums file, and warn about the others."""
    if not Path(directory).is_dir():
        raise LabelError(f"{directory}: no such directory")
    annotations = {path: read_rhythm_annotations(path) for path in audio.find_recordings(Path(directory))}
    unlabelled_paths = [str(path) for path, labels in annotations.items() if labels.is_empty]
    if len(unlabelled_paths) == len(annotations):
        raise LabelError(f"{directory} contains no recording with a label file ({RHYTHM_FILE_NAMES})")
    if unlabelled_paths:
        message = f"skipped, no {RHYTHM_FILE_NAMES} found: {', '.join(unlabelled_paths)}"
        warnings.warn(message, LabelWarning, stacklevel=3)
    cache = AudioCache()
    clips = {
        path: Clip(cache.add_recording(path), labels) for path, labels in annotations.items() if not labels.is_empty
    }
    for path, clip in clips.items():
        beats, hits, duration = clip.annotations.beats, clip.annotations.drum_hits, len(clip.audio) / SAMPLE_RATE
        last_time = max(beats.times[-1] if beats else 0, hits.onset[-1] if hits else 0)
        if last_time > duration + MAX_OVERRUN_SECONDS or not duration:
            raise LabelError(
                f"{path} lasts {duration:.2f} s, but its labels end at {last_time:.2f} s; "
                "are they shifted, or not in seconds?"
            )
    return list(clips.values())
