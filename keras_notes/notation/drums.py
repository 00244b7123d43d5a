"""The staff position and notehead of each General MIDI percussion key."""

from keras_notes.core.key import Spelling

FOOT_KEYS = (35, 36, 44)  # the kick drums and the hi-hat pedal, which are the lower voice
_POSITIONS = {
    (35, 36): ("F", 4, "normal"),  # kick
    (37,): ("C", 5, "x"),  # side stick
    (38, 40): ("C", 5, "normal"),  # snare
    (41, 43): ("A", 4, "normal"),  # floor toms
    (45,): ("B", 4, "normal"),  # low tom
    (47, 48): ("D", 5, "normal"),  # middle toms
    (50,): ("E", 5, "normal"),  # high tom
    (42,): ("G", 5, "x"),  # closed hi-hat
    (46,): ("G", 5, "circle-x"),  # open hi-hat
    (44,): ("D", 4, "x"),  # hi-hat pedal
    (51, 59): ("F", 5, "x"),  # ride
    (53,): ("F", 5, "diamond"),  # ride bell
    (49, 57): ("A", 5, "x"),  # crash
    (52, 55): ("B", 5, "x"),  # China and splash
}
_POSITIONS_BY_KEY = {key: position for keys, position in _POSITIONS.items() for key in keys}


def get_drum_notation(key: int) -> tuple[Spelling, str]:
    """Return the treble-staff position and MusicXML notehead of General MIDI `key`; E5 and a triangle if unlisted."""
    letter, octave, notehead = _POSITIONS_BY_KEY.get(key, ("E", 5, "triangle"))
    return (letter, 0, octave), notehead
