"""The pack of training material: audio in Ogg files, and scores and labels in .npz files."""

import json
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from itertools import batched, chain
from pathlib import Path
from typing import Any

import numpy as np
import soundfile

from keras_notes.core.annotations import Annotations
from keras_notes.core.beats import BeatGrid
from keras_notes.core.constants import SAMPLE_RATE
from keras_notes.core.contour import FrameContour, count_frames
from keras_notes.core.errors import ModelError
from keras_notes.core.files import StrPath
from keras_notes.core.note_array import NoteArray
from keras_notes.core.score import Score, ScoreStructure
from keras_notes.synthesis.bands.material import BandMaterial, Groove, Song

NOTE_SAMPLES = 3 * SAMPLE_RATE
INDEX_FILE = "index.json"
SUNG_MUSIC = ("songs", "voices")
PIANO_MUSIC = ("lines", "piano", "recitals")
BAND_MUSIC, ARRANGED_MUSIC = "bands", "arrangements"

NoteBank = dict[int, dict[int, np.ndarray]]  # velocity -> pitch -> waveform, for one instrument


@dataclass(frozen=True)
class Recording:
    """A real recording with its annotations."""

    performer: str
    tracks: np.ndarray  # int16, (samples, channels): the accompaniment, if any, then the labelled track
    annotations: Annotations


@dataclass(frozen=True)
class Pack:
    pianos: dict[str, NoteBank] = field(default_factory=dict)
    instruments: dict[str, NoteBank] = field(default_factory=dict)  # all except pianos
    noises: list[np.ndarray] = field(default_factory=list)  # short noises, also used as drum hits
    ambiences: list[np.ndarray] = field(default_factory=list)  # longer noises
    rooms: list[np.ndarray] = field(default_factory=list)  # impulse responses, stored losslessly
    note_sequences: list[NoteArray] = field(default_factory=list)  # the notes of MIDI files
    musical_scores: list[Score] = field(default_factory=list)  # notation only, without performance timing
    songs: list[Recording] = field(default_factory=list)  # voice and accompaniment in separate channels
    recordings: dict[str, list[Recording]] = field(default_factory=dict)  # by set name
    bands: BandMaterial = field(default_factory=BandMaterial)

    def save(self, directory: Path) -> None:
        directory.mkdir(parents=True, exist_ok=True)
        for name, arrays in (("scores", [notes.to_rows() for notes in self.note_sequences]), ("rooms", self.rooms)):
            np.savez_compressed(directory / f"{name}.npz", *(array.astype(np.float32) for array in arrays))
        _write_scores(directory / "sheets.npz", self.musical_scores)
        index = {
            "pianos": _write_banks(directory / "pianos.ogg", self.pianos),
            "instruments": _write_banks(directory / "instruments.ogg", self.instruments),
            "noise_lengths": _write_waveforms(directory / "noises.ogg", self.noises),
            "ambience_lengths": _write_waveforms(directory / "ambiences.ogg", self.ambiences),
            "songs": _write_recordings(directory / "songs.ogg", self.songs),
            "recordings": {
                name: _write_recordings(directory / f"recordings-{name}.ogg", recordings)
                for name, recordings in self.recordings.items()
            },
            "bands": _write_band_material(directory / "bands", self.bands),
        }
        (directory / INDEX_FILE).write_text(json.dumps(index), encoding="utf-8")

    @classmethod
    def load(
        cls, directory: StrPath, music: str | Collection[str] = "ensembles", recordings: Collection[str] = ()
    ) -> Pack:
        """Load the pack that `keras-notes prepare` wrote to `directory`.

        Recordings are large and separately licensed: only the sets named in `recordings` are loaded, and `songs`
        only if a name in `music` is in SUNG_MUSIC. `instruments` is skipped if all are in PIANO_MUSIC. BAND_MUSIC
        needs `bands` instead of `note_sequences` and `musical_scores`, and ARRANGED_MUSIC its drum samples, if any.
        """
        directory, music_names = Path(directory), {music} if isinstance(music, str) else set(music)
        index = json.loads((directory / INDEX_FILE).read_bytes()) if (directory / INDEX_FILE).is_file() else {}
        if not index:
            raise ModelError(f"{directory} has no {INDEX_FILE}; create it with: keras-notes prepare --out {directory}")
        set_entries = index.get("recordings", {})
        if missing_names := [name for name in recordings if name not in set_entries]:
            raise ModelError(
                f"{directory} has no recordings named {missing_names[0]}; add them with prepare --recordings"
            )
        instrument_entries = [] if music_names.issubset(PIANO_MUSIC) else index["instruments"]
        song_entries = [] if music_names.isdisjoint(SUNG_MUSIC) else index.get("songs", [])
        band_directory, band_entry = directory / "bands", index.get("bands", {})
        if BAND_MUSIC in music_names and not band_entry.get("grooves"):
            raise ModelError(f"{directory} has no material for bands; add it with prepare --bands")
        pack = cls(
            pianos=_read_banks(directory / "pianos.ogg", index["pianos"]),
            instruments=_read_banks(directory / "instruments.ogg", instrument_entries),
            noises=_read_waveforms(directory / "noises.ogg", index["noise_lengths"]),
            ambiences=_read_waveforms(directory / "ambiences.ogg", index.get("ambience_lengths", [])),
            rooms=_read_arrays(directory / "rooms.npz"),
            songs=_read_recordings(directory / "songs.ogg", song_entries),
            recordings={n: _read_recordings(directory / f"recordings-{n}.ogg", set_entries[n]) for n in recordings},
        )
        if BAND_MUSIC in music_names:
            pack = replace(pack, bands=_read_band_material(band_directory, band_entry))
        elif ARRANGED_MUSIC in music_names:
            pack = replace(pack, bands=BandMaterial(drum_samples=_read_drum_samples(band_directory, band_entry)))
        if music_names == {BAND_MUSIC}:
            return pack
        note_sequences = [NoteArray.from_rows(rows) for rows in _read_arrays(directory / "scores.npz")]
        return replace(pack, note_sequences=note_sequences, musical_scores=_read_scores(directory / "sheets.npz"))

    def ignore_offsets(self, set_names: Collection[str]) -> Pack:
        """Return a copy with `has_ends=False` for the recording sets in `set_names`, so only onsets are learned."""
        recording_sets = {
            name: [replace(r, annotations=replace(r.annotations, has_ends=name not in set_names)) for r in recordings]
            for name, recordings in self.recordings.items()
        }
        return replace(self, recordings=recording_sets)

    def summarise(self) -> dict[str, Any]:
        """Return the pack's instrument names, item counts and recording durations in minutes."""

        def sum_minutes(recordings: list[Recording]) -> float:
            return round(sum(len(recording.tracks) for recording in recordings) / SAMPLE_RATE / 60, 1)

        return {
            "pianos": list(self.pianos),
            "instruments": list(self.instruments),
            **{kind: len(getattr(self, kind)) for kind in ("noises", "ambiences", "rooms")},
            "scores": len(self.note_sequences),
            "sheets": len(self.musical_scores),
            "song_minutes": sum_minutes(self.songs),
            "recording_minutes": {name: sum_minutes(recordings) for name, recordings in self.recordings.items()},
            **({"bands": self.bands.summarise()} if self.bands.grooves or self.bands.drum_samples else {}),
        }


def _write_band_material(directory: Path, material: BandMaterial) -> dict[str, Any]:
    """Write the arrays and audio of `material` to `directory`, and return its index entry."""
    directory.mkdir(exist_ok=True)
    _write_scores(directory / "sheets.npz", material.musical_scores)
    np.savez_compressed(directory / "grooves.npz", *(groove.hits for groove in material.grooves))
    np.savez_compressed(directory / "songs.npz", *chain.from_iterable((s.notes, s.beats) for s in material.songs))
    return {
        "grooves": [(groove.style, groove.tempo, groove.beats_per_bar) for groove in material.grooves],
        "song_tempi": [song.tempo for song in material.songs],
        "drum_lengths": {
            role: _write_waveforms(directory / f"drums-{role}.ogg", samples)
            for role, samples in material.drum_samples.items()
        },
        "instruments": _write_banks(directory / "instruments.ogg", material.instruments),
    }


def _read_band_material(directory: Path, entry: dict[str, Any]) -> BandMaterial:
    grooves = zip(_read_arrays(directory / "grooves.npz"), entry["grooves"], strict=True)
    songs = zip(batched(_read_arrays(directory / "songs.npz"), 2, strict=True), entry["song_tempi"], strict=True)
    return BandMaterial(
        [Groove(hits, *fields) for hits, fields in grooves],
        [Song(notes, beats, tempo) for (notes, beats), tempo in songs],
        _read_drum_samples(directory, entry),
        _read_banks(directory / "instruments.ogg", entry["instruments"]),
        _read_scores(directory / "sheets.npz"),
    )


def _read_drum_samples(directory: Path, entry: dict[str, Any]) -> dict[str, list[np.ndarray]]:
    lengths_by_role = entry.get("drum_lengths", {})
    return {role: _read_waveforms(directory / f"drums-{role}.ogg", n) for role, n in lengths_by_role.items()}


def _write_scores(path: Path, scores: list[Score]) -> None:
    arrays = ((score.to_records(), score.structure.bars, score.structure.tempi) for score in scores)
    np.savez_compressed(path, *chain.from_iterable(arrays))


def _read_scores(path: Path) -> list[Score]:
    arrays = batched(_read_arrays(path), 3, strict=True)
    return [Score.from_records(records, ScoreStructure(bars, tempi)) for records, bars, tempi in arrays]


def _write_recordings(path: Path, recordings: list[Recording]) -> list[tuple[str, int]]:
    """Write `recordings` to `path`, and their labels to an .npz file. Return each (performer, sample count)."""
    channel_count = recordings[0].tracks.shape[1] if recordings else 1
    with soundfile.SoundFile(path, "w", SAMPLE_RATE, channel_count, compression_level=0.5) as file:
        for recording in recordings:
            for start in range(0, len(recording.tracks), NOTE_SAMPLES):  # libsndfile's encoder crashes on long blocks
                file.write(recording.tracks[start : start + NOTE_SAMPLES])
    arrays: dict[str, Any] = {}
    for index, recording in enumerate(recordings):
        if (contour := recording.annotations.contour) is not None:
            arrays[f"arr_{2 * index}"] = contour.to_frames(count_frames(len(recording.tracks)))
        if (notes := recording.annotations.notes) is not None:
            arrays[f"arr_{2 * index + 1}"] = notes.to_rows()
        if (beats := recording.annotations.beats) is not None:
            arrays[f"beats_{index}"] = beats.to_rows()
    np.savez_compressed(path.with_suffix(".npz"), **arrays)
    return [(recording.performer, len(recording.tracks)) for recording in recordings]


def _read_recordings(path: Path, entries: list[tuple[str, int]]) -> list[Recording]:
    if not entries:
        return []
    recordings = []
    with soundfile.SoundFile(path) as file, np.load(path.with_suffix(".npz")) as archive:
        for index, (performer, length) in enumerate(entries):
            pitches, note_rows = archive.get(f"arr_{2 * index}"), archive.get(f"arr_{2 * index + 1}")
            notes = None if note_rows is None else NoteArray.from_rows(note_rows)
            beats = BeatGrid.from_rows(archive[name]) if (name := f"beats_{index}") in archive else None
            annotations = Annotations(notes, None if pitches is None else FrameContour(pitches), beats=beats)
            recordings.append(Recording(performer, file.read(length, "int16", always_2d=True), annotations))
    return recordings


def _read_arrays(path: Path) -> list[np.ndarray]:
    if not path.exists():
        return []
    with np.load(path) as archive:
        return list(archive.values())


def _write_banks(path: Path, banks: dict[str, NoteBank]) -> list[tuple[str, int, int]]:
    """Write the waveforms of `banks` to `path`, and return the (name, velocity, pitch) of each."""
    entries = [(name, velocity, pitch) for name, bank in banks.items() for velocity in bank for pitch in bank[velocity]]
    _write_waveforms(path, [banks[name][velocity][pitch] for name, velocity, pitch in entries])
    return entries


def _read_banks(path: Path, entries: list[tuple[str, int, int]]) -> dict[str, NoteBank]:
    banks: dict[str, NoteBank] = {}
    waveforms = _read_waveforms(path, [NOTE_SAMPLES] * len(entries))
    for (name, velocity, pitch), waveform in zip(entries, waveforms, strict=True):
        banks.setdefault(name, {}).setdefault(velocity, {})[pitch] = waveform
    return banks


def _write_waveforms(path: Path, waveforms: list[np.ndarray]) -> list[int]:
    """Write the peak-normalised `waveforms` consecutively to `path`, and return their lengths."""
    with soundfile.SoundFile(path, "w", SAMPLE_RATE, 1, compression_level=0.4) as file:
        for audio in waveforms:
            file.write(0.8 * audio / abs(audio).max())
    return [len(audio) for audio in waveforms]


def _read_waveforms(path: Path, lengths: list[int]) -> list[np.ndarray]:
    return np.split(soundfile.read(path, dtype="float32")[0], np.cumsum(lengths))[:-1] if lengths else []
