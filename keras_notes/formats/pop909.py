"""Reading of one song of the POP909 data set."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import pretty_midi


class Pop909Song(NamedTuple):
    note_rows: np.ndarray  # an onset and an offset in seconds, a pitch, a velocity and a track; track 0 is the melody
    beat_times: np.ndarray
    is_downbeat: np.ndarray
    chord_onsets: np.ndarray
    chord_labels: list[str]  # such as "Bb:maj7/5", or "N" for no chord


def read_pop909_song(directory: Path) -> Pop909Song:
    """Read the MIDI file in `directory`, and the beats and chords that are aligned with it."""
    tracks = pretty_midi.PrettyMIDI(str(directory / f"{directory.name}.mid")).instruments
    note_rows = [
        (n.start, n.end, n.pitch, n.velocity, index) for index, track in enumerate(tracks) for n in track.notes
    ]
    beat_times, _, is_downbeat = np.loadtxt(directory / "beat_midi.txt", ndmin=2).T
    chord_onsets, _, chord_labels = np.loadtxt(directory / "chord_midi.txt", str, comments=None, ndmin=2).T
    return Pop909Song(
        np.array(note_rows), beat_times, is_downbeat == 1, chord_onsets.astype(float), chord_labels.tolist()
    )
