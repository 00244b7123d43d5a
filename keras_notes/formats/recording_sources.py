"""The selection of labelled recordings from any source: a directory, a list of files or a mirdata data set."""

from typing import Any

from keras_notes.formats import mirdata_tracks
from keras_notes.formats.labels import find_labelled_recordings
from keras_notes.formats.splits import LabelledRecording, select_for_training, select_subset


def find_training_subsets(
    source: Any, subset: str | None = None, fraction: float | None = None, seed: int = 0
) -> list[list[LabelledRecording]]:
    """Return the result of `select_for_training` for `source`. A recording may have a score in place of labels."""
    if not mirdata_tracks.is_dataset(source):
        return select_for_training(find_labelled_recordings(source, with_scores=True), subset, fraction, seed)
    should_split = subset in ("training", "validation", "both") and not fraction
    subsets = select_for_training(mirdata_tracks.list_recordings(source, should_split), subset, fraction, seed)
    return list(map(mirdata_tracks.load_available, subsets))


def find_evaluation_subset(source: Any, subset: str | None = None) -> list[LabelledRecording]:
    """Return the recordings of `subset`. By default that is the official test subset if any, and otherwise all."""
    if is_mirdata := mirdata_tracks.is_dataset(source):
        recordings = mirdata_tracks.list_recordings(source, should_split=subset in ("training", "validation"))
    else:
        recordings = find_labelled_recordings(source)
    if subset is not None or any(recording.split == "test" for recording in recordings):
        recordings = select_subset(recordings, subset)
    return mirdata_tracks.load_available(recordings) if is_mirdata else recordings
