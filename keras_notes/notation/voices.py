"""Grouping of one staff's notes into chords, in at most two voices."""

from dataclasses import dataclass, field

import numpy as np

from keras_notes.core.metre import BEAT_STEPS

MAX_LOOK_AHEAD_ONSETS = 8  # for the mean pitch of the chords that overlap a held one
MIN_LOWER_LOGIT = 1.0  # for the lower voice to continue while the upper one rests


@dataclass
class Chord:
    start: int  # steps
    end: int
    notes: list[int]  # note indices, in ascending pitch
    graces: list[int] = field(default_factory=list)


def split_voices(
    indices: np.ndarray,
    steps: np.ndarray,
    ends: np.ndarray,
    pitches: np.ndarray,
    lower_logits: np.ndarray,
    allows_crossing: bool,
) -> tuple[list[Chord], list[Chord]]:
    """Return the upper and lower voices of the notes at `indices`. A grace note has equal start and end steps.

    A held chord is shortened if a third voice would be needed or, without `allows_crossing`, if the voices would cross.
    """
    pitch_list = pitches.tolist()
    chords_by_onset = _group_chords(indices.tolist(), steps.tolist(), ends.tolist(), pitch_list)
    voices: tuple[list[Chord], list[Chord]] = [], []
    pending_chords: list[Chord] = []  # in the current beat, with no other chord sounding; they take the next voice

    def get_top_pitch(chord: Chord) -> int:
        return pitch_list[chord.notes[-1]]

    previous_beat = previous_voice_id = -1
    for index, chords in enumerate(chords_by_onset):
        chord, is_active = chords[0], [bool(voice) and voice[-1].end > chords[0].start for voice in voices]
        if (beat := chord.start // BEAT_STEPS) != previous_beat:
            voices[0].extend(pending_chords)
            pending_chords, previous_beat, previous_voice_id = [], beat, -1
        later_chords = chords_by_onset[index + 1 : index + 1 + MAX_LOOK_AHEAD_ONSETS]
        if len(chords) > 1:
            voice_ids = [0, 1]
        elif all(is_active):
            distances = [abs(get_top_pitch(voice[-1]) - get_top_pitch(chord)) for voice in voices]
            voice_ids = [int(distances[1] < distances[0])]
        elif any(is_active):
            held_id = int(is_active[1])
            is_crossing = (get_top_pitch(chord) > get_top_pitch(voices[held_id][-1])) != held_id
            voice_ids = [held_id if is_crossing and not allows_crossing else 1 - held_id]
        elif later_chords and chord.end > later_chords[0][0].start:
            other_pitches = [get_top_pitch(later[0]) for later in later_chords if later[0].start < chord.end]
            voice_ids = [int(get_top_pitch(chord) * len(other_pitches) < sum(other_pitches))]
        elif previous_voice_id >= 0:  # a change of voice would break the beam
            voice_ids = [previous_voice_id]
        elif voices[1] and voices[1][-1].end == chord.start and lower_logits[chord.notes].mean() > MIN_LOWER_LOGIT:
            voice_ids = [1]
        else:
            pending_chords.append(chord)
            continue
        previous_voice_id = voice_ids[chords[-1].end < chord.end]  # of the shorter chord
        voices[previous_voice_id].extend(pending_chords)
        pending_chords = []
        for voice_id, new_chord in zip(voice_ids, chords, strict=True):
            if is_active[voice_id]:
                voices[voice_id][-1].end = new_chord.start
            voices[voice_id].append(new_chord)
    voices[0].extend(pending_chords)
    return voices


def group_hits(indices: np.ndarray, steps: np.ndarray, ends: np.ndarray, keys: np.ndarray) -> list[Chord]:
    """Return the drum hits at `indices` as one voice. Simultaneous hits have equal `ends`."""
    return [chords[0] for chords in _group_chords(indices.tolist(), steps.tolist(), ends.tolist(), keys.tolist())]


def _group_chords(indices: list[int], steps: list[int], ends: list[int], pitches: list[int]) -> list[list[Chord]]:
    """Group the notes at `indices` by onset into one chord, or two (the higher first) if their `ends` differ.

    Duplicate pitches are dropped.
    """
    notes_by_step: dict[int, dict[int, int]] = {}
    grace_indices_by_step: dict[int, list[int]] = {}
    for index in indices:
        if ends[index] > steps[index]:
            notes_by_step.setdefault(steps[index], {}).setdefault(pitches[index], index)
        else:
            grace_indices_by_step.setdefault(steps[index], []).append(index)
    chords_by_onset = []
    for start in sorted(notes_by_step):
        note_indices = [notes_by_step[start][pitch] for pitch in sorted(notes_by_step[start])]
        upper_indices = [note_index for note_index in note_indices if ends[note_index] == ends[note_indices[-1]]]
        lower_indices = [note_index for note_index in note_indices if ends[note_index] != ends[note_indices[-1]]]
        chords_by_onset.append(
            [Chord(start, ends[note_indices[-1]], upper_indices, grace_indices_by_step.get(start, []))]
        )
        if lower_indices:
            chords_by_onset[-1].append(Chord(start, ends[lower_indices[0]], lower_indices))
    return chords_by_onset
