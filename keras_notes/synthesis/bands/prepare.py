"""Reading of the sources of `BandMaterial`."""

import csv
from collections.abc import Iterator, Sequence
from pathlib import Path

import librosa
import numpy as np
import pretty_midi

from keras_notes import audio
from keras_notes.core.constants import SAMPLE_RATE
from keras_notes.core.errors import LabelError
from keras_notes.core.score import Score
from keras_notes.formats.pop909 import read_pop909_song
from keras_notes.synthesis.bands.material import DRUM_ROLES, BandMaterial, Groove, Song
from keras_notes.synthesis.instruments.note_banks import DRUM_BANK, render_notes, trim_to_attack
from keras_notes.synthesis.pack import NoteBank

MAX_HIT_SAMPLES = 24000
MIN_GROOVE_BEATS = 14
KIT_PROGRAMS = (0, 8, 16, 24, 25, 32, 40)
# The General MIDI instruments that bands need besides those of `prepare.PITCH_RANGES`, with their ranges.
BAND_PROGRAMS = {
    **dict.fromkeys(("Electric Bass (pick)", "Fretless Bass", "Slap Bass 1", "Synth Bass 1", "Synth Bass 2"), (26, 58)),
    **dict.fromkeys(("Electric Guitar (jazz)", "Electric Guitar (muted)", "Distortion Guitar"), (36, 86)),
    **dict.fromkeys(("Honky-tonk Piano", "Electric Piano 2", "Clavinet", "Percussive Organ", "Rock Organ"), (38, 90)),
    **dict.fromkeys(("Tremolo Strings", "Pizzicato Strings", "String Ensemble 2", "Synth Strings 1"), (34, 94)),
    **dict.fromkeys(("Voice Oohs", "Muted Trumpet", "Brass Section", "Synth Brass 1"), (46, 84)),
    **dict.fromkeys(("Lead 1 (square)", "Lead 2 (sawtooth)", "Pad 2 (warm)", "Pad 3 (polysynth)"), (38, 90)),
    "Timpani": (38, 56),
}


def read_band_material(
    directories: Sequence[Path], soundfonts: Sequence[Path], musical_scores: list[Score]
) -> BandMaterial:
    """Read `drums/ROLE/*`, `grooves` (Groove MIDI's layout) and `songs` (POP909's) in each of `directories`."""
    drum_directories, groove_directories, song_directories = (
        [directory / name for directory in directories] for name in ("drums", "grooves", "songs")
    )
    samples_by_role: dict[str, list[np.ndarray]] = {role_name: [] for role_name in DRUM_ROLES}
    if missing_paths := [
        path for path in (*drum_directories, *groove_directories, *song_directories) if not path.is_dir()
    ]:
        raise LabelError(f"{missing_paths[0]}: no such directory; scripts/collect_band_material.sh creates it")
    for role_name in DRUM_ROLES:
        paths = [path for directory in drum_directories for path in sorted((directory / role_name).glob("*"))]
        samples_by_role[role_name] += [
            trim_to_attack(hit) for path in paths if (hit := audio.read_samples(path, SAMPLE_RATE)).any()
        ]
    instruments: dict[str, NoteBank] = {}
    for soundfont in soundfonts:
        instruments |= _render_instruments(soundfont)
        for role_name, hit in _render_drums(soundfont):
            samples_by_role[role_name].append(hit)
    return BandMaterial(
        [groove for directory in groove_directories for groove in _read_grooves(directory)],
        [
            _read_song(path.parent)
            for directory in song_directories
            for path in sorted(directory.glob("*/beat_midi.txt"))
        ],
        {role_name: [_trim_hit(hit) for hit in hits] for role_name, hits in samples_by_role.items()},
        instruments,
        musical_scores,
    )


def _trim_hit(hit: np.ndarray) -> np.ndarray:
    hit = hit[:MAX_HIT_SAMPLES] * np.minimum(np.linspace(3, 0, MAX_HIT_SAMPLES, dtype=np.float32), 1)
    return hit[: librosa.effects.trim(hit, top_db=55, frame_length=512, hop_length=128)[1][1]]


def _render_instruments(soundfont: Path) -> dict[str, NoteBank]:
    preset_names = {(0, pretty_midi.instrument_name_to_program(name)): name for name in BAND_PROGRAMS}
    note_specs = [
        (preset, 100, pitch) for preset, name in preset_names.items() for pitch in range(*BAND_PROGRAMS[name], 5)
    ]
    return {
        f"{soundfont.stem}: {preset_names[preset]}": bank
        for preset, bank in render_notes(soundfont, note_specs).items()
    }


def _render_drums(soundfont: Path) -> Iterator[tuple[str, np.ndarray]]:
    role_by_key = {
        key: role_name for role_name, role in DRUM_ROLES.items() for key in role.keys if key >= 35 and key != 58
    }
    note_specs = [
        ((DRUM_BANK, program), 100, key)
        for program in KIT_PROGRAMS
        for key, role_name in role_by_key.items()
        if role_name not in ("percussion", "crash", "ride") or program in (0, 25)  # the kits share those samples
    ]
    for bank in render_notes(soundfont, note_specs).values():
        yield from ((role_by_key[key], hit) for key, hit in bank[100].items())


def _read_grooves(directory: Path) -> Iterator[Groove]:
    """Read the grooves in `directory` that are in 3/4 or 4/4 and have at least MIN_GROOVE_BEATS beats, except fills."""
    role_index_by_key = {key: index for index, role in enumerate(DRUM_ROLES.values()) for key in role.keys}
    for row in csv.DictReader((directory / "info.csv").read_text(encoding="utf-8").splitlines()):
        tempo = float(row["bpm"])
        is_long_groove = row["beat_type"] == "beat" and float(row["duration"]) * tempo / 60 >= MIN_GROOVE_BEATS
        if is_long_groove and row["time_signature"] in ("3-4", "4-4"):
            notes = pretty_midi.PrettyMIDI(str(directory / row["midi_filename"])).instruments[0].notes
            hits = sorted(
                (n.start * tempo / 60, role_index_by_key[n.pitch], n.velocity, n.pitch)
                for n in notes
                if n.pitch in role_index_by_key
            )
            yield Groove(np.array(hits, np.float32), row["style"], tempo, int(row["time_signature"][0]))


def _read_song(directory: Path) -> Song:
    note_rows, beat_times, is_downbeat, chord_start_times, chord_labels = read_pop909_song(directory)
    note_rows = note_rows[(note_rows[:, 0] > beat_times[0] - 0.05) & (note_rows[:, 0] < beat_times[-1])]
    note_rows[:, :2] = np.interp(note_rows[:, :2], beat_times, np.arange(len(beat_times)))
    chords = []
    for label in chord_labels:
        root, _, quality = label.partition(":")
        chords.append(
            (-1 if root == "N" else librosa.note_to_midi(root) % 12, 3 if "min" in quality or "dim" in quality else 4)
        )
    beat_rows = np.c_[
        is_downbeat, np.array(chords)[(np.searchsorted(chord_start_times, beat_times + 0.05) - 1).clip(0)]
    ]
    return Song(
        note_rows[np.argsort(note_rows[:, 0])].astype(np.float32),
        beat_rows.astype(int),
        60 / np.median(np.diff(beat_times)),
    )
