"""The tracks of a mirdata data set as labelled recordings. Nothing is downloaded."""

import sys
import warnings
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from keras_notes.core.annotations import Annotations
from keras_notes.core.contour import Contour, hz_to_midi
from keras_notes.core.errors import LabelError, OptionError, SkippedWarning, format_list, translate_import_errors
from keras_notes.core.files import StrPath
from keras_notes.core.note_array import NoteArray
from keras_notes.formats.labels import read_label_file
from keras_notes.formats.splits import LabelledRecording, normalize_split, split_recordings

VALIDATION_FRACTION = 0.2  # of the groups of a data set that has no official split


class TrackAttributes(NamedTuple):
    """The names of the attributes of a data set's tracks."""

    audio: str = "audio_path"
    midi: str | None = None  # a path, as mirdata's own reader ignores the sustain pedal
    notes: str | None = None
    contour: str | None = None
    group: str = "track_id"  # tracks with an equal value are correlated, as those of one performer are
    has_keys: bool = False  # whether to round the pitches, as a fractional one denotes a sung note
    is_multitrack: bool = False


DATASETS = {
    "cante100": TrackAttributes(notes="notes", contour="melody"),
    "compmusic_iamms": TrackAttributes(contour="pitch"),
    "compmusic_raga": TrackAttributes(contour="pitch"),
    "dagstuhl_choirset": TrackAttributes("audio_lrx_path", contour="f0_manual_lrx"),
    "dali": TrackAttributes(notes="notes"),
    "egfxset": TrackAttributes(notes="midinote", has_keys=True),
    "guitarset": TrackAttributes("audio_mic_path", notes="notes_all", group="player_id", has_keys=True),
    "ikala": TrackAttributes(contour="f0", group="song_id"),
    "jtd": TrackAttributes(midi="midi_path"),
    "maestro": TrackAttributes(midi="midi_path"),
    "mdb_stem_synth": TrackAttributes(contour="f0"),
    "medleydb_melody": TrackAttributes(contour="melody2", group="artist"),
    "medleydb_pitch": TrackAttributes(contour="pitch", group="artist"),
    "orchset": TrackAttributes("audio_path_mono", contour="melody", group="work"),
    "saraga_carnatic": TrackAttributes(contour="pitch"),
    "saraga_hindustani": TrackAttributes(contour="pitch"),
    "scms": TrackAttributes(contour="pitch", group="artist"),
    "slakh": TrackAttributes("mix_path", midi="midi_path", group="mtrack_id", is_multitrack=True),
    "tonas": TrackAttributes(notes="notes", contour="f0_corrected"),
    "vocadito": TrackAttributes(notes="notes_a1", contour="f0", group="singer_id"),
}


def is_dataset(source: Any) -> bool:
    return "mirdata.core" in sys.modules and isinstance(source, sys.modules["mirdata.core"].Dataset)


def initialize_dataset(name: str, data_home: StrPath | None) -> Any:
    _get_attributes(name)
    with translate_import_errors():
        import mirdata
    return mirdata.initialize(name, None if data_home is None else str(data_home))


def list_recordings(dataset: Any, should_split: bool = False) -> list[LabelledRecording]:
    """List all tracks in the index of `dataset`, so that a split doesn't depend on which files are present.

    If `should_split`, a data set without an official split gets a fixed one, into training and validation.
    """
    attributes, recordings = _get_attributes(dataset.name), []
    initialize_call = f"mirdata.initialize({dataset.name!r}, {str(dataset.data_home)!r})"
    if not Path(dataset.index_path).is_file():
        raise LabelError(
            f"mirdata has no index of {dataset.name}, and keras-notes downloads nothing; run {initialize_call}"
            '.download(["index"]) for the index alone, or .download() for the data too'
        )
    try:
        tracks = dataset.load_multitracks() if attributes.is_multitrack else dataset.load_tracks()
        for track in (tracks[track_id] for track_id in sorted(tracks)):
            if (path := getattr(track, attributes.audio)) and (split := _get_split(track)) != "omitted":
                name, group = Path(path).relative_to(dataset.data_home), getattr(track, attributes.group)
                read_labels = partial(_read_labels, track, attributes, path)
                recordings.append(LabelledRecording(Path(path), name, group, split, read_labels))
    except FileNotFoundError as error:
        raise LabelError(
            f"{dataset.data_home} lacks the data set's metadata; run {initialize_call}.download()"
        ) from error
    if should_split and not any(recording.split for recording in recordings):
        subsets = split_recordings(recordings, VALIDATION_FRACTION, 0, [recording.group for recording in recordings])
        subset_names = ("training", "validation")
        return [
            replace(subset_recording, split=name)
            for name, subset in zip(subset_names, subsets, strict=True)
            for subset_recording in subset
        ]
    return recordings


def load_available(recordings: Sequence[LabelledRecording]) -> list[LabelledRecording]:
    """Read the labels of `recordings`, and omit with a warning those that have no audio file or no labels."""
    available_recordings, missing_paths = [], []
    for recording in recordings:
        if recording.path.is_file() and not (labels := recording.read_labels()).is_empty:
            available_recordings.append(replace(recording, read_labels=partial(replace, labels)))
        else:
            missing_paths.append(recording.path)
    message = f"{len(missing_paths)} tracks lack their audio file or labels: {format_list(missing_paths, 3)}"
    if not available_recordings:
        raise LabelError(f"all {message}; is data_home the directory that mirdata downloaded to?")
    if missing_paths:
        warnings.warn(f"skipped, as {message}", SkippedWarning, stacklevel=2)
    return available_recordings


def _get_attributes(name: str) -> TrackAttributes:
    if name not in DATASETS:
        raise OptionError(f"expected a data set with notes or contours ({', '.join(DATASETS)}), but got {name!r}")
    return DATASETS[name]


def _get_split(track: Any) -> str | None:
    if hasattr(type(track), "train"):  # SCMS
        return "training" if track.train else "test"
    split = getattr(track, "split", None)
    return split and normalize_split(split)


def _read_labels(track: Any, attributes: TrackAttributes, source: str) -> Annotations:
    if attributes.midi:
        path = getattr(track, attributes.midi)
        return read_label_file(Path(path)) if path else Annotations()
    notes = contour = None
    try:
        if attributes.notes and (note_data := getattr(track, attributes.notes)):
            from mirdata.annotations import convert_pitch_units, convert_time_units

            intervals = convert_time_units(note_data.intervals, note_data.interval_unit, "s")
            pitch = hz_to_midi(convert_pitch_units(note_data.pitches, note_data.pitch_unit, "hz"))
            rows = np.c_[intervals, pitch.round(0 if attributes.has_keys else 2), np.zeros(len(pitch))]
            notes = NoteArray.from_rows(rows[pitch > 0]).sort_by_onset()
        if attributes.contour and (f0_data := getattr(track, attributes.contour)):
            times, frequency_hz, voicing = f0_data.to_mir_eval()
            contour = Contour(np.c_[times, np.where(voicing > 0, frequency_hz, 0)])
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise LabelError(f"{source}: mirdata can't read its labels: {error}") from error
    return Annotations(notes, contour)
