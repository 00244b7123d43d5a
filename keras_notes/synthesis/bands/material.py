"""The part of a pack that only band clips use: drummers' performances, songs on a beat grid, and drum samples."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from keras_notes.core.score import Score


class DrumRole(NamedTuple):
    label_key: int  # its General MIDI key in the labels; 0 for an unlabelled sound
    keys: tuple[int, ...]  # General MIDI keys, and the extra hi-hat and rim keys of Roland's kits
    level_db: tuple[float, float]  # the range of its level relative to the kick


DRUM_ROLES = {
    "kick": DrumRole(36, (35, 36), (-4, 3)),
    "snare": DrumRole(38, (38, 40), (-9, 2)),
    "side_stick": DrumRole(38, (37,), (-14, -3)),
    "clap": DrumRole(38, (39,), (-10, 0)),
    "closed_hat": DrumRole(42, (42, 22), (-27, -9)),
    "pedal_hat": DrumRole(42, (44,), (-27, -11)),
    "open_hat": DrumRole(42, (46, 26), (-24, -9)),
    "tom": DrumRole(47, (41, 43, 45, 47, 48, 50, 58), (-7, 1)),
    "crash": DrumRole(49, (49, 52, 55, 57), (-19, -6)),
    "ride": DrumRole(49, (51, 53, 59), (-26, -10)),
    "percussion": DrumRole(0, (54, 56, 60, 62, 63, 64, 65, 67, 69, 70, 75, 76, 81), (-24, -6)),
}
ROLE_INDICES = {name: index for index, name in enumerate(DRUM_ROLES)}


class Groove(NamedTuple):
    """A drummer's performance, which starts on a downbeat."""

    hits: np.ndarray  # rows of a position in beats, an index into `DRUM_ROLES`, a velocity and a key
    style: str
    tempo: float
    beats_per_bar: int


class Song(NamedTuple):
    notes: np.ndarray  # rows of an onset and an offset in beats, a pitch, a velocity and a track; track 0 is the melody
    beats: np.ndarray  # for each beat: 1 on a downbeat, the chord's root (-1 for none), and its third in semitones
    tempo: float


@dataclass(frozen=True)
class BandMaterial:
    grooves: list[Groove] = field(default_factory=list)
    songs: list[Song] = field(default_factory=list)
    drum_samples: dict[str, list[np.ndarray]] = field(default_factory=dict)  # by the name of a role
    instruments: dict[str, dict[int, dict[int, np.ndarray]]] = field(default_factory=dict)  # further note banks
    musical_scores: list[Score] = field(default_factory=list)  # chamber music, which has no drums

    def summarise(self) -> dict[str, Any]:
        """Return the item counts and the instrument names."""
        return {
            **{name: len(getattr(self, name)) for name in ("grooves", "songs", "musical_scores")},
            "drum_samples": sum(map(len, self.drum_samples.values())),
            "instruments": list(self.instruments),
        }
