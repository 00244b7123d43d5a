"""Key estimation for each bar."""

from itertools import pairwise, repeat

import numpy as np

from keras_notes.analysis.search import decode_viterbi
from keras_notes.core.key import Key
from keras_notes.core.note_array import NoteArray

# Relative frequency of each semitone above the tonic, in major and in minor.
_LOG_KEY_PROFILES = np.log(
    [
        [0.19, 0.003, 0.14, 0.003, 0.17, 0.10, 0.010, 0.19, 0.004, 0.11, 0.007, 0.073],
        [0.20, 0.004, 0.13, 0.14, 0.006, 0.12, 0.005, 0.20, 0.07, 0.012, 0.075, 0.038],
    ]
)
_MAX_EFFECTIVE_NOTES = 60  # cap on the number of notes treated as independent observations
_LAST_BASS_BONUS, _FIRST_BASS_BONUS = 3.0, 0.7  # log odds added if that bass note is the tonic
_MINOR_MODE_COST = 1.0  # in log odds
_CHORD_SECONDS = 0.08  # onset tolerance of the first and last chords
KEY_CHANGE_COST = 600.0  # in log probability summed over notes; a change needs a few hundred notes in the new key


def estimate_bar_keys(log_probs: np.ndarray, notes: NoteArray, bar_indices: np.ndarray, bar_count: int) -> list[Key]:
    """Return the key of each of `bar_count` bars. `bar_indices` gives the bar of each of `notes`.

    `log_probs` is the notation model's output, of shape (note, sharp count modulo 12).
    """
    bar_log_probs = np.zeros((bar_count, 12))
    np.add.at(bar_log_probs, bar_indices, log_probs.clip(-6))
    sharp_counts = decode_viterbi(bar_log_probs, repeat(-KEY_CHANGE_COST * (1 - np.eye(12))))
    keys = []
    for start_bar, end_bar in pairwise([0, *np.flatnonzero(np.diff(sharp_counts)) + 1, bar_count]):
        is_minor = _is_minor(
            notes[slice(*np.searchsorted(bar_indices, [start_bar, end_bar]))], int(sharp_counts[start_bar])
        )
        # The enharmonic choice is F# major but Eb minor.
        keys += [Key((int(sharp_counts[start_bar]) + 5 + is_minor) % 12 - 5 - is_minor, is_minor)] * (
            end_bar - start_bar
        )
    return keys


def _is_minor(notes: NoteArray, sharps: int) -> bool:
    """Return whether `notes`, with a key signature of `sharps`, are in the minor mode.

    The evidence is the pitch-class histogram and the first and last bass notes.
    """
    if not len(notes):
        return False
    pitches = notes.rounded_pitch
    first_bass, last_bass = (pitches[abs(notes.onset - notes.onset[i]) < _CHORD_SECONDS].min() for i in (0, -1))
    histogram = np.bincount(pitches % 12, np.sqrt((notes.offset - notes.onset).clip(0.05, 2)), 12)
    histogram *= min(_MAX_EFFECTIVE_NOTES, len(pitches)) / histogram.sum()

    def compute_log_likelihood(is_minor: int) -> float:
        tonic = 7 * (sharps + 3 * is_minor) % 12
        bass_bonus = _FIRST_BASS_BONUS * (first_bass % 12 == tonic) + _LAST_BASS_BONUS * (last_bass % 12 == tonic)
        return histogram @ _LOG_KEY_PROFILES[is_minor, (np.arange(12) - tonic) % 12] + bass_bonus

    return bool(compute_log_likelihood(1) - _MINOR_MODE_COST > compute_log_likelihood(0))
