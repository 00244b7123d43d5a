"""The result for one note of a performance, and the mistakes among such results."""

from dataclasses import dataclass
from typing import Literal

MIN_PAUSE_SECONDS, MIN_PAUSE_BEATS = 0.8, 1.0  # a timing error of at least both is a pause
# The rank of a bar is the sum of these. A missed or extra note may be the model's error, and timing may be rubato.
MISTAKE_WEIGHTS = {"pause": 3, "wrong": 2, "missed": 1, "extra": 1, "flat": 1, "sharp": 1, "early": 0.5, "late": 0.5}


@dataclass(frozen=True)
class NoteResult:
    """The result for one note. A passage that was played twice has two results for each note."""

    status: Literal["right", "wrong", "missed", "extra"]
    pitch: int  # the score's pitch; for an extra note, the performed pitch
    quarter: float
    bar: int
    onset: float | None = None  # seconds; None if it was missed
    played: int | None = None  # the pitch of a wrong note
    offset: float | None = None
    score_index: int | None = None  # into the notes of `ScoreOnsets.score`
    expected_time: float | None = None  # seconds; None in a passage that the performance skips
    is_inferred: bool = False  # whether the model detected no note, so that `onset` is `expected_time`
    timing_error: float | None = None  # in beats; positive if late
    timing_error_seconds: float | None = None
    timing: Literal["early", "late", "pause"] | None = None  # set if `timing_error` exceeds its tolerance
    cents: float | None = None  # from the played key, in equal temperament at A4 = 440 Hz
    intonation: Literal["flat", "sharp"] | None = None  # set if `cents` is far from the performance's median


@dataclass(frozen=True)
class Mistake:
    kind: str  # a key of MISTAKE_WEIGHTS
    note: NoteResult


def list_mistakes(notes: list[NoteResult]) -> list[Mistake]:
    """Return the mistakes in the played passages of `notes`, in order of time. A chord has one timing mistake."""
    mistakes, chord_times = [], set()
    for note in sorted((n for n in notes if n.expected_time is not None), key=lambda n: (n.expected_time, -n.pitch)):
        if note.timing and note.expected_time not in chord_times:
            chord_times.add(note.expected_time)
            mistakes.append(Mistake(note.timing, note))
        mistakes += [Mistake(kind, note) for kind in (note.status, note.intonation) if kind and kind != "right"]
    return mistakes
