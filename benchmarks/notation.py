"""Measure the accuracy of estimated tempo, metre, key and note values on tunes from music21's corpus.

usage: python benchmarks/notation.py measure CACHE_DIR   render the held-out tunes and transcribe them with `piano`
       python benchmarks/notation.py develop CACHE_DIR   the same for the development split
       python benchmarks/notation.py speed CACHE_DIR     time the saving of long performances

`measure` and `develop` need fluidsynth. If MuseScore is installed, `measure` also opens each score in it.
"""

import json
import os
import random
import re
import shutil
import subprocess
import sys
import time
import zlib
from collections import defaultdict
from dataclasses import asdict, dataclass
from fractions import Fraction
from pathlib import Path

import music21
import numpy as np
import pretty_midi

import keras_notes as kn
from keras_notes.core.key import Key
from keras_notes.core.metre import BEAT_STEPS, Metre
from keras_notes.core.options import WriteOptions
from keras_notes.evaluation import metrics as evaluation
from keras_notes.notation.layout import lay_out_score

HELD_OUT_SOUNDFONT = Path(pretty_midi.__file__).with_name("TimGM6mb.sf2")  # not in any model's training data
MIN_NOTE_SECONDS = 0.09  # caps the tempo so that at most a tenth of the inter-onset intervals are shorter
METRES = ("2/4", "3/4", "4/4", "6/8")
# The song collection has double weight, because the others are all dances.
FOLK_COLLECTIONS = ("essenFolksong", "essenFolksong", "ryansMammoth", "oneills1850", "airdsAirs")
ENSEMBLE_COMPOSERS = ("haydn", "mozart", "corelli", "handel", "joplin", "schubert", "schumann_robert", "schumann_clara")
MAX_FILE_BYTES = 45_000  # for ensemble scores
BAR_COUNT = 16
TUNES_PER_METRE = 20


@dataclass
class Tune:
    name: str
    metre: str
    sharps: int
    notes: list  # (start, length, pitch), in beats from a bar line

    @property
    def beat_count(self):
        return 2 if self.metre == "6/8" else int(self.metre[0])


def get_split(name):
    return "held_out" if zlib.crc32(name.encode()) % 4 == 0 else "development"


def extract_opening(name, score):
    """Return the first regular bars of `score`, up to BAR_COUNT, or None if they have fewer than 24 onsets."""
    flat_score = score.stripTies().flatten()
    metre = flat_score.getElementsByClass("TimeSignature").first()
    key_signature = flat_score.getElementsByClass("KeySignature").first()
    if not metre or not key_signature or metre.ratioString not in METRES:
        return None
    bar_length, beat_length = metre.barDuration.quarterLength, metre.beatDuration.quarterLength
    measures = score.parts[0].getElementsByClass("Measure")
    full_bar_starts = [measure.offset for measure in measures if measure.duration.quarterLength == bar_length]
    if not full_bar_starts or full_bar_starts[0] > bar_length:
        return None
    end_quarter = min(
        [full_bar_starts[0] + BAR_COUNT * bar_length]
        + [start - bar_length for start in full_bar_starts if (start - full_bar_starts[0]) % bar_length]
    )
    pickup_shift_quarters = -full_bar_starts[0] % bar_length
    length_by_note = {
        (float((note.offset + pickup_shift_quarters) / beat_length), pitch.midi): float(
            note.quarterLength / beat_length
        )
        for note in flat_score.notes
        if note.offset < end_quarter and note.quarterLength
        for pitch in note.pitches
    }
    rows = [(start, length, pitch) for (start, pitch), length in sorted(length_by_note.items())]
    return Tune(name, metre.ratioString, key_signature.sharps, rows) if len({row[0] for row in rows}) >= 24 else None


def load_folk_tunes(split):
    abc_texts_by_group = defaultdict(list)
    for collection in dict.fromkeys(FOLK_COLLECTIONS):
        for path in sorted(music21.corpus.getComposer(collection)):
            for number, text in enumerate(re.split(r"(?m)^(?=X:)", path.read_text(errors="replace"))[1:], 1):
                name, metre = f"{collection}-{path.stem}-{number}", re.search(r"(?m)^M: *(\S+)", text)
                if metre and get_split(name) == split and not path.stem.startswith("test"):
                    abc_texts_by_group[collection, "4/4" if metre[1] == "C" else metre[1]].append((name, text))
    for texts in abc_texts_by_group.values():
        random.Random(0).shuffle(texts)
    for metre in METRES:
        tune_count = attempt_index = 0
        while tune_count < TUNES_PER_METRE:
            texts = abc_texts_by_group[FOLK_COLLECTIONS[attempt_index % len(FOLK_COLLECTIONS)], metre]
            attempt_index += 1
            if not texts:
                continue
            name, text = texts.pop()
            try:
                tune = extract_opening(name, music21.converter.parseData(text, format="abc"))
            except music21.Music21Exception:
                continue
            if tune and tune.metre == metre:
                tune_count += 1
                yield tune


def load_ensemble_tunes(split):
    for composer in ENSEMBLE_COMPOSERS:
        for path in sorted(music21.corpus.getComposer(composer)):
            name = f"{composer}-{path.parent.name}-{path.stem}"
            if get_split(name) != split or path.suffix != ".mxl" or path.stat().st_size >= MAX_FILE_BYTES:
                continue
            if tune := extract_opening(name, music21.converter.parse(path).measures(0, BAR_COUNT + 1)):
                yield tune


def load_tunes(split, cache_dir):
    path = cache_dir / f"{split}.json"
    if not path.exists():
        path.write_text(json.dumps([asdict(tune) for tune in (*load_folk_tunes(split), *load_ensemble_tunes(split))]))
    return [Tune(**fields) for fields in json.loads(path.read_text())]


def perform_tune(tune, rng, tempo_range=(60, 160), accent_range=(0, 10)):
    """Simulate a human performance of `tune`. Return its notes, in the order of `tune.notes`, and the tempo."""
    start_beats, length_beats, pitches = np.array(tune.notes).T
    max_tempo = np.quantile(np.diff(np.unique(start_beats)), 0.1) * 60 / MIN_NOTE_SECONDS
    tempo = rng.uniform(tempo_range[0], np.clip(max_tempo, tempo_range[0] + 1, tempo_range[1]))
    beats = np.arange((start_beats + length_beats).max() + 2)
    modulation = rng.uniform(0.01, 0.06) * np.sin(2 * np.pi * (beats / rng.uniform(16, 48) + rng.random()))
    tempo_drift = rng.normal(0, 0.005, len(beats)).cumsum()
    periods = np.exp(modulation + tempo_drift + rng.normal(0, 0.01, len(beats)))
    beat_times = rng.uniform(0.2, 1) + np.r_[0, periods[:-1].cumsum()] / periods.mean() * 60 / tempo
    unique_starts, start_indices = np.unique(start_beats, return_inverse=True)
    jitter = rng.normal(0, rng.uniform(0.008, 0.02), len(unique_starts))[start_indices]
    jitter += rng.normal(0, 0.005, len(start_beats))
    onsets = np.interp(start_beats, beats, beat_times) + jitter
    articulation = (rng.uniform(0.75, 0.98) + rng.normal(0, 0.05, len(start_beats))).clip(0.5, 1)
    offsets = onsets + articulation * (
        np.interp(start_beats + length_beats, beats, beat_times) - np.interp(start_beats, beats, beat_times)
    )
    accents = rng.uniform(*accent_range) * ((start_beats % tune.beat_count == 0) / 2 + (start_beats % 1 == 0) / 2)
    velocities = (70 + accents + rng.normal(0, 6, len(start_beats))).clip(30, 120)
    columns = (onsets.tolist(), offsets.tolist(), pitches.astype(int).tolist(), velocities.astype(int).tolist())
    return [kn.Note(*fields) for fields in zip(*columns, strict=True)], tempo


def add_accompaniment(tune, rng):
    """Return `tune` with a left-hand part in one of three patterns, using the best-fitting triad in each bar."""
    start_beats, length_beats, pitches = np.array(tune.notes).T
    scale = 7 * tune.sharps % 12 + np.array([0, 2, 4, 5, 7, 9, 11, 12, 14, 16])
    triads = [scale[degree : degree + 5 : 2] - scale[degree] // 12 * 12 + 48 for degree in range(6)]
    triads = [triad - 12 * (triad[0] > 52) for triad in triads]
    subdivisions, pattern_index = 3 if tune.metre == "6/8" else 2, rng.integers(3)
    notes = list(tune.notes)
    first_bar_start = int(np.ceil(start_beats[0] / tune.beat_count)) * tune.beat_count
    for bar_start in range(first_bar_start, int(start_beats[-1]), tune.beat_count):
        in_bar = (start_beats >= bar_start) & (start_beats < bar_start + tune.beat_count)
        root, third, fifth = max(triads, key=lambda t: length_beats[in_bar] @ np.isin(pitches[in_bar] % 12, t % 12))
        if pattern_index == 0:
            notes += [(bar_start, tune.beat_count, pitch) for pitch in (root, third, fifth)]
        elif pattern_index == 1:
            notes += [(bar_start, 1, root - 12)]
            notes += [(bar_start + n, 1, p) for n in range(1, tune.beat_count) for p in (third, fifth)]
        else:
            figure = (root, fifth, third, fifth, third, fifth)[: 4 if tune.beat_count == 4 else 6]
            notes += [
                (bar_start + n / subdivisions, 1 / subdivisions, figure[n % len(figure)])
                for n in range(subdivisions * tune.beat_count)
            ]
    return Tune(tune.name, tune.metre, tune.sharps, sorted(map(tuple, notes)))


def render_and_transcribe(tune, cache_dir):
    """Return the performed notes of `tune`, their tempo, and the `piano` transcription, cached in `cache_dir`."""
    performed_notes, tempo = perform_tune(tune, np.random.default_rng(zlib.crc32(tune.name.encode())))
    midi_path, wav_path, notes_path = (
        cache_dir / f"{tune.name}{suffix}" for suffix in (".played.mid", ".wav", ".heard.json")
    )
    if not notes_path.exists():
        kn.Notes(performed_notes).save(midi_path)
        subprocess.run(["fluidsynth", "-niq", "-r", "16000", "-F", wav_path, HELD_OUT_SOUNDFONT, midi_path], check=True)
        kn.transcribe(wav_path, "piano", rhythm_model=None).save(notes_path)  # JSON stores no beats
        wav_path.unlink()
    return performed_notes, tempo, kn.Notes.load(notes_path)


def count_correct_values(tune, performed, estimated, tempo):
    """Count the `performed` notes that `estimated` matches and notates with `tune`'s value, given only `tempo`."""
    options = WriteOptions.parse(tempo=tempo)
    score, notated_values = lay_out_score(estimated, options), defaultdict(float)
    for symbol in (symbol for staff in score.staves for bar in staff for voice in bar.voices for symbol in voice):
        for head in symbol.heads:
            notated_values[head.note_index] += symbol.length / BEAT_STEPS * score.bar_lines[0].metre.quarters_per_beat
    lengths = {note: length for note, (_, length, _) in zip(performed, tune.notes, strict=True)}
    reference, quarters_per_beat = kn.Notes(performed), Metre.parse(tune.metre).quarters_per_beat
    return sum(
        abs(notated_values[j] - lengths[reference[i]] * quarters_per_beat) < 1e-3
        for i, j in evaluation.match_notes(reference.array, estimated.array)
    )


def compute_tune_metrics(tune, cache_dir):
    performed_notes, tempo, estimated_notes = render_and_transcribe(tune, cache_dir)
    return {
        "tempo within 4%": abs(estimated_notes.tempo / tempo - 1) < 0.04,
        "or half or double": any(abs(estimated_notes.tempo / tempo / ratio - 1) < 0.04 for ratio in (0.5, 1, 2)),
        "time signature": estimated_notes.time_signature == tune.metre,
        "key signature": Key.parse(estimated_notes.key).sharps == tune.sharps,
        "note values": count_correct_values(tune, performed_notes, estimated_notes, tempo) / len(performed_notes),
    }


def print_metrics(tunes, cache_dir):
    metrics = [compute_tune_metrics(tune, cache_dir) for tune in tunes]
    is_folk = np.array([tune.name.startswith(FOLK_COLLECTIONS) for tune in tunes])
    group_masks = {
        "folk tunes": is_folk,
        **{metre: is_folk & [tune.metre == metre for tune in tunes] for metre in METRES},
    }
    metric_table = np.array([list(row.values()) for row in metrics], float)
    print("| tunes | count |", " | ".join(metrics[0]), "|")
    for name, mask in {**group_masks, "ensembles": ~is_folk, "all": is_folk | ~is_folk}.items():
        print(f"| {name} | {mask.sum()} |", " | ".join(f"{mean:.1%}" for mean in metric_table[mask].mean(axis=0)), "|")


def evaluate_development(cache_dir):
    print_metrics(load_tunes("development", cache_dir), cache_dir)


def evaluate_held_out(cache_dir):
    tunes = load_tunes("held_out", cache_dir)
    print_metrics(tunes, cache_dir)
    score_paths = [
        render_and_transcribe(tune, cache_dir)[2].save(cache_dir / f"{tune.name}.musicxml")[0] for tune in tunes
    ]
    print(f"full bars, as music21 reads them: {sum(map(has_full_bars, score_paths))} of {len(score_paths)}")
    if program := shutil.which("mscore3") or shutil.which("mscore"):
        jobs = [{"in": str(path), "out": str(path.with_suffix(".mscx"))} for path in score_paths]
        for job in jobs:
            Path(job["out"]).unlink(missing_ok=True)
        (cache_dir / "jobs.json").write_text(json.dumps(jobs))
        environment = os.environ | {"QT_QPA_PLATFORM": "offscreen"}
        subprocess.run([program, "-j", cache_dir / "jobs.json"], env=environment, capture_output=True)
        print(f"opened by MuseScore: {sum(Path(job['out']).exists() for job in jobs)} of {len(jobs)}")


def has_full_bars(path):
    """Return whether every voice in the MusicXML file `path` fills its bar, ignoring the pickup (bar 0)."""
    bars = music21.converter.parse(path, forceSource=True)[music21.stream.Measure]
    return all(
        sum(Fraction(element.quarterLength) for element in voice.notesAndRests) == bar.barDuration.quarterLength
        for bar in bars
        for voice in bar.voices or [bar]
        if bar.number
    )


def time_saving(cache_dir):
    """Print the time to save an accompanied tune repeated to several durations."""
    rng = np.random.default_rng(0)
    tune = add_accompaniment(next(tune for tune in load_tunes("development", cache_dir) if "ryans" in tune.name), rng)
    performed_notes, _ = perform_tune(tune, rng, tempo_range=(100, 101))
    tune_seconds = performed_notes[-1].offset - performed_notes[0].onset
    for minutes, suffixes in (
        (0.25, ["mid"]),
        (6, ["musicxml", "svg"]),
        (60, ["mid", "musicxml", "svg"]),
        (600, ["mid"]),
    ):
        repeat_start_times = np.arange(0, 60 * minutes, tune_seconds).tolist()
        repeated_notes = (
            kn.Note(n.onset + shift_seconds, n.offset + shift_seconds, n.pitch, n.velocity)
            for shift_seconds in repeat_start_times
            for n in performed_notes
        )
        notes = kn.Notes(note for note in repeated_notes if note.onset < 60 * minutes)
        for suffix in suffixes:
            notes[:20].save(cache_dir / f"long.{suffix}")  # warm-up
            start, notes = time.process_time(), kn.Notes(notes)
            notes.save(cache_dir / f"long.{suffix}")
            print(f"{minutes} minutes, {len(notes)} notes, {suffix}: {time.process_time() - start:.3f} s", flush=True)


if __name__ == "__main__":
    commands = {"measure": evaluate_held_out, "develop": evaluate_development, "speed": time_saving}
    if len(sys.argv) != 3 or sys.argv[1] not in commands:
        sys.exit(__doc__)
    cache_dir = Path(sys.argv[2]).resolve()
    cache_dir.mkdir(parents=True, exist_ok=True)
    commands[sys.argv[1]](cache_dir)
