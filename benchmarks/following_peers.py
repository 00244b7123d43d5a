"""Measure the live and offline accuracy of docs/results.md for pymatchmaker and parangonar, from performed MIDI.

usage: PEERS_PYTHON benchmarks/following_peers.py DIRECTORY

DIRECTORY has NAME.mid, NAME.score.mid and NAME.written.csv (first columns: onset, pitch, position in quarter notes).
"""

import sys
import time
import warnings
from collections import defaultdict
from pathlib import Path

import matchmaker
import numpy as np
import parangonar
import partitura

warnings.simplefilter("ignore")


def get_quarter_positions(notes):
    return notes["onset_div"] / notes["divs_pq"]


def measure_live_accuracy(score_path, performance_path, reference, method):
    follower = matchmaker.Matchmaker(score_path, performance_path, "midi", method, unfold_score=False)
    list(follower.run(verbose=False))
    notes = follower.score_part.note_array(include_divs_per_quarter=True)
    beats, times = follower.score_follower.alignment_path
    order = np.argsort(notes["onset_beat"])
    positions = np.interp(beats, notes["onset_beat"][order], get_quarter_positions(notes)[order])
    onset_by_position = {position: onset for onset, _, position in reference[::-1]}
    errors = [abs(positions[abs(times - onset) <= 0.1] - position) for position, onset in onset_by_position.items()]
    return np.mean([(error < 0.01).any() for error in errors])


def measure_alignment_accuracy(score_path, performance_path, reference):
    score_notes = partitura.load_score(score_path).note_array(include_grace_notes=True, include_divs_per_quarter=True)
    performed_notes = partitura.load_performance_midi(performance_path).note_array()
    ticks = np.rint(96 * get_quarter_positions(score_notes))
    tick_and_pitch_by_id = dict(zip(score_notes["id"], zip(ticks, score_notes["pitch"], strict=True), strict=True))
    onset_by_id = dict(zip(performed_notes["id"], performed_notes["onset_sec"], strict=True))
    matched_onsets = defaultdict(list)
    for pair in parangonar.DualDTWNoteMatcher()(score_notes, performed_notes):
        if pair["label"] == "match":
            matched_onsets[tick_and_pitch_by_id[pair["score_id"]]].append(onset_by_id[pair["performance_id"]])
    return np.mean(
        [
            any(abs(t - onset) <= 0.1 for t in matched_onsets[round(96 * position), pitch])
            for onset, pitch, position in reference
        ]
    )


benchmarks = {
    **{f"pymatchmaker's {method}, live": (measure_live_accuracy, method) for method in ("pthmm", "outerhmm")},
    "parangonar's DualDTWNoteMatcher, placed": (measure_alignment_accuracy,),
}
for name, (measure, *options) in benchmarks.items():
    accuracies, start = [], time.process_time()
    for label_path in sorted(Path(sys.argv[1]).glob("*.written.csv")):
        stem = str(label_path).removesuffix(".written.csv")
        reference = np.loadtxt(label_path, delimiter=",", skiprows=1, usecols=(0, 1, 2))
        accuracies.append(measure(f"{stem}.score.mid", f"{stem}.mid", reference, *options))
    seconds = time.process_time() - start
    print(f"{name}: {np.mean(accuracies):.3f} on {len(accuracies)} pieces, in {seconds:.0f} s", flush=True)
