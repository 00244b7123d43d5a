"""Measure how often `compare` reports mistakes in correct performances, and how often it finds real ones.

usage: python benchmarks/false_alarms.py DIRECTORY [--model M] [--every N] [--first I]

DIRECTORY has recordings and their NAME.notes.csv labels. The labels are the score, so each note that is not "right" is
a false alarm. Then one score note in twenty is changed, added or removed, which makes the same recording wrong there.
Each recording is transcribed once. Prints a row for each recording, and the totals as JSON.
"""

import argparse
import json
import tempfile
from collections import Counter
from pathlib import Path
from unittest import mock

import numpy as np
import pretty_midi

import keras_notes as kn
from keras_notes import audio
from keras_notes.following import comparison, matching

EDIT_FRACTION, TOLERANCE_SECONDS = 0.05, 0.1
QUARTERS_PER_SECOND = 2  # pretty_midi's default tempo


def create_score(rows):
    """Return the score whose notes are `rows` of an onset, an offset and a pitch."""
    midi = pretty_midi.PrettyMIDI(resolution=960)
    midi.instruments.append(pretty_midi.Instrument(0))
    midi.instruments[0].notes = [pretty_midi.Note(80, round(pitch), onset, offset) for onset, offset, pitch in rows]
    with tempfile.TemporaryDirectory() as directory:
        midi.write(path := f"{directory}/score.mid")
        return kn.Notes.load(path)


def edit_rows(rows, rng):
    """Return `rows` with some edited, and the time and pitch of each note that `compare` should then report."""
    edited_rows, expected_mistakes = [], []
    for onset, offset, pitch in rows:
        other_pitch, kind = pitch + rng.choice([-2, -1, 1, 2]), rng.choice(["changed", "added", "removed"])
        is_key_free = not any(abs(row[0] - onset) < 0.3 and row[2] == other_pitch for row in rows)
        if rng.random() >= EDIT_FRACTION or not is_key_free:
            edited_rows.append((onset, offset, pitch))
            continue
        pitches = {"changed": [other_pitch], "added": [pitch, other_pitch], "removed": []}[kind]
        edited_rows += [(onset, offset, new_pitch) for new_pitch in pitches]
        expected_mistakes.append((onset, pitch if kind == "removed" else other_pitch))
    return edited_rows, expected_mistakes


def count_found(result, expected_mistakes):
    reported_mistakes = [
        (note.onset if note.status == "extra" else note.quarter / QUARTERS_PER_SECOND, note.pitch)
        for note in result.notes
        if note.status != "right"
    ]
    return sum(
        any(
            other_pitch == pitch and abs(other_time - time) <= TOLERANCE_SECONDS
            for other_time, other_pitch in reported_mistakes
        )
        for time, pitch in expected_mistakes
    )


def measure_recording(path, model):
    rows = [(note.onset, note.offset, round(note.pitch)) for note in kn.Notes.load(path.with_suffix(".notes.csv"))]
    score, samples = create_score(rows), audio.read_samples(path, 16000)
    transcription = matching.transcribe_performance(samples, model, comparison.list_selections(score))
    edited_rows, expected_mistakes = edit_rows(rows, np.random.default_rng(0))
    with mock.patch.object(comparison, "transcribe_performance", return_value=transcription):
        counts = kn.compare(samples, score, sample_rate=16000).counts()
        found_count = count_found(kn.compare(samples, create_score(edited_rows), sample_rate=16000), expected_mistakes)
    return {"notes": len(rows), **counts, "mistakes": len(expected_mistakes), "found": found_count}


parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
parser.add_argument("directory", type=Path)
parser.add_argument("--model", help="default: the one that `compare` selects")
parser.add_argument("--every", type=int, default=1, metavar="N", help="measure only every Nth recording")
parser.add_argument("--first", type=int, default=0, metavar="I", help="the index of the first recording")
arguments, totals = parser.parse_args(), Counter()
for recording_path in audio.find_recordings(arguments.directory)[arguments.first :: arguments.every]:
    totals.update(recording_counts := measure_recording(recording_path, arguments.model))
    print(recording_path.stem, recording_counts, flush=True)
false_alarm_count = totals["wrong"] + totals["missed"] + totals["extra"]
rates = {
    "false_alarms": false_alarm_count / totals["notes"],
    "mistakes_found": totals["found"] / max(totals["mistakes"], 1),
}
print(json.dumps({**totals, "false_alarm_count": false_alarm_count} | {k: round(v, 4) for k, v in rates.items()}))
