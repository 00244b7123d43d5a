"""Tracking of a note's pitch across adjacent keys, in a polyphonic graph's `frequency` output."""

import numpy as np

from keras_notes.core.contour import hz_to_midi
from keras_notes.core.note_array import DEVIATION_STEPS

MAX_BEND_KEYS = 2
MAX_JUMP_SEMITONES = 0.6  # between two frames; a peak that is further away belongs to another sound
NOMINAL_TOLERANCE_SEMITONES = 1e-4  # a key without a spectral peak outputs its nominal frequency


def track_deviations(frequencies: np.ndarray, key: int, pitch: int) -> bytes:
    """Return the `deviations` of the note at `pitch`, given its (frame, key) `frequencies` and its column `key`.

    Each frame reads the key that is nearest to the previous frame's pitch.
    """
    first_key = max(key - MAX_BEND_KEYS, 0)
    rows = (hz_to_midi(frequencies[:, first_key : key + MAX_BEND_KEYS + 1]) - pitch).tolist()
    deviation, deviations = 0.0, []
    for row in rows:
        column = min(max(key - first_key + round(deviation), 0), len(row) - 1)
        has_peak = abs(row[column] - (first_key + column - key)) > NOMINAL_TOLERANCE_SEMITONES
        if has_peak and abs(row[column] - deviation) < MAX_JUMP_SEMITONES:
            deviation = row[column]
        deviations.append(deviation)
    return np.rint(DEVIATION_STEPS * np.array(deviations)).astype(np.int8).tobytes()
