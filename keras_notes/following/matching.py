"""Selection of the part, the octave and the model that fit a performance."""

from dataclasses import dataclass
from functools import cache

import numpy as np

from keras_notes import audio
from keras_notes.core.constants import SAMPLE_RATE
from keras_notes.core.errors import LabelError
from keras_notes.core.files import StrPath
from keras_notes.core.note_array import NoteArray
from keras_notes.core.notes import Notes
from keras_notes.core.registry import DEFAULT_MODEL, ZooName
from keras_notes.following.alignment import AlignedSegment, align_performance
from keras_notes.following.beam_search import ORNAMENT_COST
from keras_notes.following.selections import Selection
from keras_notes.inference.probabilities import Probabilities, transcribe_with_probabilities
from keras_notes.runtime.graph import Graph
from keras_notes.runtime.loading import load_graph

PIANO_MODEL = ZooName("piano_large")
PIANO_MODEL_BIAS = 1.06  # multiplies its fit, as on a piano it reveals more mistakes at an equal fit
EXCERPT_SECONDS, EXCERPT_NOTE_COUNT = 20, 100  # the excerpts that select a model, and a part and transposition
OCTAVE_SHIFTS = (0, -12, 12, -24, 24)
MAX_MEAN_COST = 3.2  # the mean search cost above which the performance is a different piece
MAX_SELECTION_MEAN_COST = 2.75  # lower for a detected part or octave, as the best of many may fit by chance
MIN_WHOLE_SCORE_RECALL = 0.9  # from this fraction of matched score notes, no other selection is tried
MAX_SILENT_PART_RECALL, MIN_SILENT_PART_NOTE_COUNT = 0.15, 8  # a part counts as not played within both limits
TRANSPOSITION_CANDIDATE_COUNT = 8


@dataclass(frozen=True)
class ScoreMatch:
    """The alignment with `selection` of a performance that is `transposition` semitones above it."""

    selection: Selection
    transposition: int
    notes: NoteArray  # the performance at the score's pitch
    segments: list[AlignedSegment]
    mean_cost: float

    @property
    def total_cost(self) -> float:
        return self.mean_cost + self.selection.get_prior_cost(self.transposition)

    @property
    def is_matched(self) -> np.ndarray:
        """A mask with an entry for each score note of `segments`."""
        return np.concatenate([np.zeros(0, bool), *(segment.match_indices >= 0 for segment in self.segments)])


def match_score(notes: NoteArray, selections: list[Selection]) -> ScoreMatch:
    """Align `notes` with the best fitting of `selections`, in the best fitting octave."""
    excerpt = _select_excerpt(notes)
    match = _match_excerpt(excerpt, selections)
    if len(excerpt) < len(notes):  # other parts may have rests in the excerpt
        supersets = [other for other in selections if other.mask[match.selection.mask].all()]
        match = _find_best_match(notes, [(other, match.transposition) for other in supersets])
    if match.selection is selections[0] and (played_parts := _select_played_parts(match, selections)):
        return _find_best_match(notes, [(played_parts, match.transposition)])
    return match


def check_same_piece(notes: NoteArray, match: ScoreMatch, selections: list[Selection], name: str) -> None:
    """Raise `LabelError` if `notes`, with their best `match`, are in another key or of another piece."""
    if match.mean_cost < MAX_MEAN_COST / 2:
        return
    excerpt = _select_excerpt(notes)

    def compute_histogram(array: NoteArray) -> np.ndarray:
        return (np.bincount(array.rounded_pitch, minlength=128) / len(array)) ** 0.5

    histogram = compute_histogram(excerpt)
    similarities = {
        (selection, shift): np.roll(score_histogram, shift) @ histogram
        for selection in selections
        for score_histogram in [compute_histogram(selection.onsets.score.notes)]
        for shift in range(-24, 25)
        if shift % 12
    }
    candidates = sorted(similarities, key=similarities.__getitem__, reverse=True)[:TRANSPOSITION_CANDIDATE_COUNT]
    transposed_match = _find_best_match(excerpt, candidates)
    untransposed_cost = _find_best_match(excerpt, [(match.selection, match.transposition)]).mean_cost
    if transposed_match.mean_cost < min(0.6 * untransposed_cost, MAX_MEAN_COST):
        shift = transposed_match.transposition
        interval_text = f"{abs(shift)} semitone{'s' * (abs(shift) > 1)} {'up' if shift > 0 else 'down'}"
        raise LabelError(f"{name} matches the score, but is transposed {interval_text}")
    is_whole_score = match.selection is selections[0] and not match.transposition
    if match.mean_cost > (MAX_MEAN_COST if is_whole_score else MAX_SELECTION_MEAN_COST) or not match.is_matched.any():
        raise LabelError(f"{name} doesn't follow the score; is it another piece?")


def transcribe_performance(
    samples: np.ndarray, model: StrPath | Graph | None, selections: list[Selection]
) -> tuple[Notes, Probabilities]:
    """Transcribe `samples` with `model`, or by default with the model that fits one of `selections` best."""
    if model or not selections[0].has_chords:
        return _run_model(model or DEFAULT_MODEL, samples)
    excerpt = _select_loudest_excerpt(samples)
    transcribe_excerpt = cache(lambda name: _run_model(name, excerpt))
    fits = {}
    for name, bias in ((DEFAULT_MODEL, 1.0), (PIANO_MODEL, PIANO_MODEL_BIAS)):
        if notes := _select_excerpt(transcribe_excerpt(name)[0].array, 3 * EXCERPT_NOTE_COUNT):
            match = _match_excerpt(notes, selections)
            precision = match.is_matched.sum() / len(notes)
            fits[name] = bias * len(transcribe_excerpt(name)[0]) * (precision - (1 - precision) / 2)
            if not match.selection.has_chords and match.mean_cost < MAX_MEAN_COST / 2:
                break  # for a single line the default model is accurate, and it measures frequency
    name = max(fits, key=fits.__getitem__, default=DEFAULT_MODEL)
    return transcribe_excerpt(name) if excerpt is samples else _run_model(name, samples)


def _run_model(model: StrPath | Graph, samples: np.ndarray) -> tuple[Notes, Probabilities]:
    graph = load_graph(model)
    return transcribe_with_probabilities(graph, audio.read_samples(samples, graph.spec.sample_rate, SAMPLE_RATE))


def _select_loudest_excerpt(samples: np.ndarray) -> np.ndarray:
    """Return the loudest `EXCERPT_SECONDS` of `samples`, or all of them if they are not much longer."""
    if len(samples) <= 1.5 * EXCERPT_SECONDS * SAMPLE_RATE:
        return samples
    levels = [np.std(samples[start : start + SAMPLE_RATE]) for start in range(0, len(samples), SAMPLE_RATE)]
    start_second = int(np.convolve(np.sqrt(levels), np.ones(EXCERPT_SECONDS), "valid").argmax())
    return samples[start_second * SAMPLE_RATE : (start_second + EXCERPT_SECONDS) * SAMPLE_RATE]


def _select_excerpt(notes: NoteArray, note_count: int = EXCERPT_NOTE_COUNT) -> NoteArray:
    """Return the middle `note_count` of `notes`, as a recording may begin and end with speech or tuning."""
    start = max(len(notes) - note_count, 0) // 2
    return notes[start : start + note_count]


def _match_excerpt(notes: NoteArray, selections: list[Selection]) -> ScoreMatch:
    match = _find_best_match(notes, [(selections[0], 0)])
    if match.mean_cost < MAX_MEAN_COST / 4 and match.segments and match.is_matched.mean() >= MIN_WHOLE_SCORE_RECALL:
        return match
    candidates = [(selection, shift) for shift in OCTAVE_SHIFTS for selection in selections]
    return _find_best_match(notes, candidates[1:], match)


def _find_best_match(
    notes: NoteArray, candidates: list[tuple[Selection, int]], best_match: ScoreMatch | None = None
) -> ScoreMatch:
    """Return the match of least cost among `best_match` and `candidates`, pairs of a selection and a transposition."""
    for selection, shift in candidates:
        shifted_notes = notes.replace(pitch=(notes.pitch - shift).clip(0, 127))
        max_cost = min(best_match.total_cost - selection.get_prior_cost(shift), MAX_MEAN_COST) if best_match else np.inf
        is_absent = np.isin(shifted_notes.rounded_pitch, selection.score.notes.pitch[selection.mask], invert=True)
        if ORNAMENT_COST * is_absent.mean() < max_cost:  # a lower bound on the mean cost
            segments, mean_cost = align_performance(shifted_notes, selection.onsets, max_cost)
            if mean_cost < max_cost:
                best_match = ScoreMatch(selection, shift, shifted_notes, segments, mean_cost)
    assert best_match
    return best_match


def _select_played_parts(match: ScoreMatch, selections: list[Selection]) -> Selection | None:
    """Return the union of the parts that `match` of the whole score contains, or None if it contains all or none."""
    parts = [selection for selection in selections if selection.depth == 1 and selection.part_index is not None]
    if len(parts) < 2 or not match.segments:
        return None
    score = match.selection.score
    note_keys = match.selection.onsets.onset_indices * 128 + score.notes.rounded_pitch
    covered_keys = note_keys[np.concatenate([segment.score_indices for segment in match.segments])]
    played_parts = []
    for part in parts:
        is_matched = match.is_matched[~np.isin(covered_keys, note_keys[~part.mask])]  # excludes unisons
        if len(is_matched) < MIN_SILENT_PART_NOTE_COUNT or is_matched.mean() > MAX_SILENT_PART_RECALL:
            played_parts.append(part)
    if len(played_parts) in (0, len(parts)):
        return None
    if len(played_parts) == 1:
        return played_parts[0]
    mask = np.any([part.mask for part in played_parts], axis=0)
    return Selection(score, mask, " and ".join(part.name or "" for part in played_parts), 1)
