"""Comparison of a performance with its score."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import groupby
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from keras_notes import audio
from keras_notes.core.constants import SAMPLE_RATE
from keras_notes.core.errors import LabelError
from keras_notes.core.file_formats import is_note_file
from keras_notes.core.files import StrPath
from keras_notes.core.note_array import NoteArray
from keras_notes.core.notes import Note, Notes
from keras_notes.core.score import Score
from keras_notes.following.alignment import AlignedSegment
from keras_notes.following.classification import NoteClassifier, create_missed_result
from keras_notes.following.matching import check_same_piece, match_score, transcribe_performance
from keras_notes.following.results import MISTAKE_WEIGHTS, Mistake, NoteResult, list_mistakes
from keras_notes.following.selections import list_selections, load_score
from keras_notes.following.timing import add_timing_errors, find_fermatas
from keras_notes.runtime.graph import Graph

WINDOW_NOTE_COUNT, MIN_MATCH_FRACTION = 12, 0.6  # labels are reliable where this fraction of a window's notes match
MAX_SKIPPED_BAR_COUNT = 2  # a longer gap between played passages is not counted as missed


@dataclass(frozen=True)
class Comparison:
    """The note-by-note result of `compare`.

    Args:
        notes: The result for each note, with `status`, `pitch`, `quarter`, `bar`, `onset`, `played`, `timing_error`,
            `timing`, `cents` and `intonation`.
        score: The notes of the reference score, or of its only part that was played.
        unsure: The intervals of the performance, in seconds, where under MIN_MATCH_FRACTION of the notes match.
        inputs: The paths of the input files.
        bars: The first and the last bar number of each passage that was played.
        part: The name of the part, staff or voice that was detected; None if all the selected notes were compared.
        transposition: The semitones by which the performance is above the score; a multiple of 12.
        tuning_cents: The median `cents` of the matched notes; None if their frequencies were not measured.
        recording: The performance's audio, as samples at 16 kHz; or its `Notes` if it has no audio.
        performance_name: The path of the performance; None if it was not a file.

    Example:
        >>> result = kn.compare("examples/clips/ode_to_joy.flac", "examples/scores/ode_to_joy.musicxml")
        >>> result.bars, [path.name for path in result.save("lesson.html")]
        ([(1, 4)], ['lesson.html'])
    """

    notes: list[NoteResult]
    score: Notes
    unsure: list[tuple[float, float]]
    inputs: tuple[Path, ...] = ()
    bars: list[tuple[int, int]] = field(default_factory=list)
    part: str | None = None
    transposition: int = 0
    tuning_cents: float | None = None
    recording: np.ndarray | Notes = field(default_factory=Notes, compare=False)
    performance_name: str | None = None

    def __repr__(self) -> str:
        return f"<{self.format_counts()}>"

    def counts(self) -> dict[str, int]:
        status_counts = Counter(note.status for note in self.notes)
        return {status: status_counts[status] for status in ("right", "wrong", "missed", "extra")}

    def format_counts(self) -> str:
        return ", ".join(f"{count} {status}" for status, count in self.counts().items())

    def group_mistakes(self) -> dict[int, list[Mistake]]:
        """Return the mistakes of pitch, timing and intonation by bar number, with the worst bar first."""
        mistakes_by_bar = defaultdict(list)
        for mistake in list_mistakes(self.notes):
            mistakes_by_bar[mistake.note.bar].append(mistake)
        return dict(sorted(mistakes_by_bar.items(), key=lambda item: -sum(MISTAKE_WEIGHTS[m.kind] for m in item[1])))

    def hardest_bars(self, most: int | None = 5) -> list[tuple[int, int]]:
        """Return `(bar, mistake count)` for the `most` worst bars, or with None for all that have mistakes."""
        return [(bar, len(mistakes)) for bar, mistakes in self.group_mistakes().items()][:most]

    def labels(self) -> Notes:
        """Return the performed notes with their times, for use as labels."""
        return Notes(
            Note(n.onset, n.offset or n.onset, n.played or n.pitch + self.transposition * (n.status == "right"))
            for n in self.notes
            if n.onset is not None
        )

    def save(self, path: StrPath) -> list[Path]:
        """Write .json; .html, with the marked score and the recording; or .csv, of timed labels to train on."""
        from keras_notes.following import report

        return report.write_comparison(self, Path(path))


def compare(
    take: audio.AudioSource | ArrayLike | Notes,
    score: StrPath | Notes,
    model: StrPath | Graph | None = None,
    *,
    sample_rate: float | None = None,
    part: str | None = None,
    bars: tuple[int, int] | None = None,
) -> Comparison:
    """Classify each note of a performance as right, wrong, missed or extra, and measure its timing and intonation.

    Args:
        take: A recording, as for `transcribe`; or `Notes`, or a file of them.
        score: A MIDI or MusicXML file, or the `Notes` that were loaded from one.
        model: As for `transcribe`. By default it is the default or `piano_large`, whichever fits the score better.
        sample_rate: The sample rate in Hz, if `take` is an array.
        part: The name of the only part that was played, or its number from 1. By default it is detected.
        bars: The first and the last bar number that should have been played, such as (1, 8). By default only the bars
            that were played are compared.

    Raises:
        LabelError: If the performance is of another piece, or transposed by other than octaves.

    Example:
        >>> kn.compare("examples/clips/ode_to_joy.flac", "examples/scores/ode_to_joy.musicxml")
        <15 right, 0 wrong, 0 missed, 0 extra>
    """
    inputs = tuple(Path(source) for source in (take, score) if isinstance(source, str | os.PathLike))
    path = Path(take) if isinstance(take, str | os.PathLike) else None
    name, written_score = str(path or "the performance"), load_score(score, part, bars)
    selections, probabilities = list_selections(written_score), None
    recording: np.ndarray | Notes
    if path and is_note_file(path):
        take = Notes.load(path)
    if isinstance(take, Notes):
        recording = notes = take
    else:
        recording = audio.read_samples(take, SAMPLE_RATE, sample_rate)
        notes, probabilities = transcribe_performance(recording, model, selections)
    if not notes:
        raise LabelError(f"{name} has no notes to compare")
    match = match_score(notes.array, selections)
    check_same_piece(notes.array, match, selections, name)
    selection, onsets = match.selection, match.selection.onsets
    classifier, fermatas = NoteClassifier(match, probabilities), find_fermatas(written_score)
    results = [
        result
        for segment in match.segments
        for result in add_timing_errors(list(classifier.classify_segment(segment)), onsets, fermatas)
    ]
    results, played_bars = _map_to_written_score(results, onsets.score, has_required_bars=bars is not None)
    if selection.part_index is not None:
        written_score = next(p for p in written_score.parts.values() if p.part_index == selection.part_index)
    unreliable_intervals = list(_find_unreliable_intervals(match.segments, notes.array))
    return Comparison(
        results,
        written_score,
        unreliable_intervals,
        inputs,
        bars=played_bars,
        part=selection.name,
        transposition=match.transposition,
        tuning_cents=classifier.tuning_cents,
        recording=recording,
        performance_name=str(path) if path else None,
    )


def _map_to_written_score(
    results: list[NoteResult], score: Score, has_required_bars: bool
) -> tuple[list[NoteResult], list[tuple[int, int]]]:
    """Convert the positions of `results` from the unfolded `score` to written ones, and append the skipped notes.

    Also return the ranges of bars that were played. A first ending is not skipped if the repeat is omitted.
    """
    quarters = score.find_written_quarters(np.array([result.quarter for result in results])).tolist()
    results = [replace(result, quarter=quarter) for result, quarter in zip(results, quarters, strict=True)]
    written_quarters = score.find_written_quarters(score.notes.quarter)
    note_keys = np.rint(1000 * written_quarters).astype(int) * 128 + score.notes.rounded_pitch
    is_played = np.isin(note_keys, note_keys[[r.score_index for r in results if r.score_index is not None]])
    bar_indices = score.structure.find_bar_indices(score.notes.quarter + 1e-3)
    is_required = np.ones(len(note_keys), bool)
    if (written_bars := score.structure.written_bars) is not None:
        is_required = np.isin(note_keys, note_keys[~written_bars["is_optional"][bar_indices]])
    indices = np.unique(note_keys, return_index=True)[1]
    indices = indices[(is_played | is_required | (written_quarters > max(quarters)))[indices]].tolist()
    # A bar is identified by its written position, as numbers may restart in a later movement.
    bar_quarters = score.find_written_quarters(score.structure.bars["quarter"])[bar_indices]
    played_bar_quarters, bar_numbers = set(bar_quarters[is_played]), score.structure.bars["number"][bar_indices]
    for is_run_played, run_iterator in groupby(indices, is_played.__getitem__):
        run = list(run_iterator)
        max_bar_count = 0 if run[0] == indices[0] or run[-1] == indices[-1] else MAX_SKIPPED_BAR_COUNT
        is_short = len(set(bar_quarters[run]) - played_bar_quarters) <= max_bar_count
        if not is_run_played and (has_required_bars or is_short):
            results += [replace(create_missed_result(score, i), quarter=float(written_quarters[i])) for i in run]
    bar_runs = groupby(indices, lambda index: bar_quarters[index] in played_bar_quarters)
    number_runs = (bar_numbers[list(run)].tolist() for is_run_played, run in bar_runs if is_run_played)
    return results, [(numbers[0], numbers[-1]) for numbers in number_runs]


def _find_unreliable_intervals(segments: list[AlignedSegment], performance: NoteArray) -> Iterator[tuple[float, float]]:
    """Yield the `(start, end)` seconds where `segments` match under MIN_MATCH_FRACTION of the `performance` notes."""
    is_matched = np.zeros(len(performance.onset))
    for segment in segments:
        is_long_enough = len(segment.performed_indices) >= min(WINDOW_NOTE_COUNT, len(is_matched))
        is_matched[segment.match_indices[segment.match_indices >= 0]] = is_long_enough
    kernel = np.ones(WINDOW_NOTE_COUNT + 1)
    match_counts = np.convolve(np.pad(is_matched, WINDOW_NOTE_COUNT // 2, mode="symmetric"), kernel, "valid")
    boundary_indices = np.flatnonzero(
        np.diff(match_counts < MIN_MATCH_FRACTION * len(kernel), prepend=False, append=False)
    )
    times = np.r_[performance.onset, performance.offset.max() + 1]
    yield from (
        (max(float(times[start]) - 0.05, 0), float(times[end]) - 0.05) for start, end in boundary_indices.reshape(-1, 2)
    )
