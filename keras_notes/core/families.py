"""The specification of each model family. Code reads it here, and never tests a model's class or shape."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from keras_notes.core.constants import BINS_PER_KEY, EIGHT_NOTES, HOP, KEY_COUNT, LOWEST_PITCH
from keras_notes.core.errors import ModelError

NOTE_OUTPUTS = ("onset", "sounding", "onset_shift", "velocity", "confidence")  # of every transcriber's graph
CONTOUR_OUTPUTS = ("salience", "voicing")
RHYTHM_OUTPUTS = ("beat", "downbeat", "live_beat", "live_downbeat", "drums", "drum_velocity")

type Switches = dict[str, dict[str, Any]]  # the enabled heads or rules by name, each with its constants

# The optional heads of the family "chords", with the default of each constant. Durations are in frames.
HEADS: Switches = {
    "late_onset": {"chances": 3},  # the length of its onset target window, in frames
    "frequency": {"spectrum_lag_frames": 3},  # the part of the model's delay that is due to the spectrum
}
HEAD_OUTPUTS = ("frequency",)  # the heads that the decision passes on to the graph, as outputs of the same names
# The decision rules of that family, which docs/architecture.md describes.
RULES: Switches = {
    "peak_picking": {},  # selects `PeakDecision` in place of `ThresholdDecision`
    "weak_onsets": {"confirm_frames": 4, "confirm_threshold": 0.65, "new_sound_threshold": 0.8},
    "late_onsets": {"tolerance_frames": 6},
    "sung_notes": {},
    "held_notes": {"clear_frames": 6, "max_wait_frames": 45},  # a key that is slower to activate gets no note
    # Pitch 35 is 60 Hz. `opening_frames` covers the model's delay and the silence that an encoder inserts.
    "mains_hum": {"max_pitch": 35, "opening_frames": 9, "max_wait_frames": 45},
}


@dataclass(frozen=True)
class Abilities:
    polyphonic: bool = False  # it reports several notes at once
    contour: bool = False  # it outputs a pitch contour, and can learn from one
    untimed_labels: bool = False  # it can train on pitch sequences without times
    live: bool = True  # it streams audio; otherwise its input is notes
    rhythm: bool = False  # outputs beats and drum hits, not notes


@dataclass(frozen=True)
class Family:
    class_name: str  # as registered with Keras
    abilities: Abilities
    rehearsal_music: tuple[str, ...] = ()  # the synthetic music on which fine-tuning distils the original model
    outputs: tuple[str, ...] = (*NOTE_OUTPUTS, "activation")  # graph output names, without optional heads
    bins_per_key: int = 0  # of the output `salience`
    graph_format_version: int = 1
    hop: int = HOP
    pitches: Sequence[int] = range(LOWEST_PITCH, LOWEST_PITCH + KEY_COUNT)  # the trainable MIDI pitches
    lowest_pitch: int = LOWEST_PITCH  # the MIDI pitch of the graph's first key


_CTC_ABILITIES = Abilities(untimed_labels=True)
_MELODY_OUTPUTS = (*NOTE_OUTPUTS, "frequency", *CONTOUR_OUTPUTS)
_MELODY = Family("MelodyTranscriber", Abilities(contour=True), ("songs",), _MELODY_OUTPUTS, BINS_PER_KEY, 2)
FAMILIES = {
    "line": Family("LineTranscriber", _CTC_ABILITIES, ("lines",)),
    "chords": Family("ChordTranscriber", Abilities(polyphonic=True), ("lines", "piano")),
    "melody": _MELODY,
    "eight_notes": Family("EightNoteTranscriber", _CTC_ABILITIES, ("eight_notes",), hop=640, pitches=EIGHT_NOTES),
    "classifier": replace(_MELODY, class_name="FrameClassifier", hop=736, lowest_pitch=12, bins_per_key=1),
    "rhythm": Family("RhythmModel", Abilities(rhythm=True), ("bands",), RHYTHM_OUTPUTS),
    "notation": Family("NotationModel", Abilities(live=False), outputs=()),
}


def get_default_rules(wait_frames: int) -> Switches:
    """Return the default rules of a `ThresholdDecision`, with three more if `wait_frames` is nonzero."""
    names = ["weak_onsets", "held_notes", *(["late_onsets", "sung_notes", "mains_hum"] if wait_frames else [])]
    return {name: {} for name in names}


def add_default_constants(switches: Switches, defaults: Switches, kind: str) -> Switches:
    """Fill in the constants that `switches` omits. Raise `ModelError` for a name that is not in `defaults`."""
    for name, constants in switches.items():
        if name not in defaults or constants.keys() - defaults[name].keys():
            expected = {known_name: list(known_constants) for known_name, known_constants in defaults.items()}
            raise ModelError(f"expected {kind} and constants from {expected}, but got {name!r}: {dict(constants)}")
    return {name: {**defaults[name], **constants} for name, constants in switches.items()}
