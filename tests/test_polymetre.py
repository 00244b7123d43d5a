"""Scores whose parts have different time signatures."""

import keras_notes as kn


def format_part(part_id, beat_count, beat_type, duration):
    note = f"<note><pitch><step>C</step><octave>4</octave></pitch><duration>{duration}</duration></note>"
    time = f"<time><beats>{beat_count}</beats><beat-type>{beat_type}</beat-type></time>"
    attributes = f"<attributes><divisions>2</divisions>{time}</attributes>"
    return f'<part id="{part_id}"><measure number="1">{attributes}{note * 4}</measure></part>'


def test_beats_of_simple_and_compound_metre_coincide(tmp_path):
    parts = format_part("A", 4, 4, duration=2) + format_part("B", 12, 8, duration=3)
    (tmp_path / "a.musicxml").write_text(f"<score-partwise>{parts}</score-partwise>")
    onsets = [[note.onset for note in part] for part in kn.Notes.load(tmp_path / "a.musicxml").parts.values()]
    assert onsets == [[0, 0.75, 1.5, 2.25]] * 2
