"""Build a pack of training material from SoundFonts, note samples, noises, impulse responses, scores and recordings."""

import re
import tarfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import replace
from pathlib import Path

import librosa
import numpy as np
import pretty_midi

from keras_notes import audio
from keras_notes.core.constants import KEY_COUNT, LOWEST_PITCH, SAMPLE_RATE
from keras_notes.core.errors import AudioError, ForeignFileError, LabelError
from keras_notes.core.file_formats import FORMATS, has_generic_suffix
from keras_notes.core.files import write_atomically
from keras_notes.core.notes import note_to_midi
from keras_notes.core.score import Score
from keras_notes.formats import midi_reader, musicxml_reader, read_bytes
from keras_notes.synthesis.bands.material import BandMaterial
from keras_notes.synthesis.bands.prepare import read_band_material
from keras_notes.synthesis.effects import HALL_SAMPLES
from keras_notes.synthesis.instruments.note_banks import remove_mistuned_notes, render_notes, trim_to_attack
from keras_notes.synthesis.pack import NOTE_SAMPLES, NoteBank, Pack
from keras_notes.synthesis.recordings import read_karaoke, read_recordings

PIANO_PROGRAM = "Acoustic Grand Piano"
PIANO_VELOCITIES = (30, 60, 90, 120)
MAX_AMBIENCE_SAMPLES = 30 * SAMPLE_RATE

# The General MIDI programs rendered from each SoundFont besides the piano, with their MIDI pitch ranges.
PITCH_RANGES = {
    "Electric Piano 1": (33, 96),
    "Harpsichord": (29, 89),
    "Vibraphone": (53, 89),
    "Marimba": (45, 96),
    "Drawbar Organ": (36, 96),
    "Church Organ": (36, 96),
    "Reed Organ": (36, 90),
    "Accordion": (41, 89),
    "Harmonica": (60, 90),
    "Acoustic Guitar (nylon)": (40, 83),
    "Acoustic Guitar (steel)": (40, 83),
    "Electric Guitar (clean)": (40, 86),
    "Overdriven Guitar": (40, 86),
    "Acoustic Bass": (28, 60),
    "Electric Bass (finger)": (24, 60),
    "Violin": (55, 100),
    "Viola": (48, 88),
    "Cello": (36, 78),
    "Contrabass": (28, 58),
    "Orchestral Harp": (28, 102),
    "String Ensemble 1": (36, 96),
    "Choir Aahs": (43, 80),
    "Trumpet": (54, 85),
    "Trombone": (40, 73),
    "Tuba": (29, 59),
    "French Horn": (41, 77),
    "Soprano Sax": (56, 87),
    "Alto Sax": (49, 81),
    "Tenor Sax": (44, 76),
    "Baritone Sax": (36, 69),
    "Oboe": (58, 91),
    "English Horn": (52, 82),
    "Bassoon": (34, 73),
    "Clarinet": (50, 92),
    "Piccolo": (74, 106),
    "Flute": (60, 99),
    "Recorder": (60, 96),
    "Banjo": (48, 84),
}


def prepare_pack(output_directory: Path, inputs: Mapping[str, Sequence[Path]]) -> Pack:
    """Build a pack in `output_directory`. `inputs` maps each option name of `keras-notes prepare` to its paths."""
    pianos, instruments = _read_banks(inputs["piano"]), _read_banks(inputs["instrument"])
    for path in inputs["soundfont"]:
        rendered_banks = _render_banks(path)
        pianos[path.stem] = rendered_banks.pop(PIANO_PROGRAM)
        instruments |= {f"{path.stem}: {name}": bank for name, bank in rendered_banks.items()}
    band_material = BandMaterial()
    if band_directories := inputs["bands"]:
        band_material = read_band_material(
            band_directories, inputs["soundfont"], _read_scores([d / "scores" for d in band_directories])
        )
    midi_notes = _parse_files(inputs["midi"], "mid", midi_reader.parse_notes)
    pack = Pack(
        pianos=pianos,
        instruments={name: notes for name, bank in instruments.items() if (notes := remove_mistuned_notes(bank))},
        noises=[librosa.effects.trim(noise)[0] for noise in _read_waveforms(inputs["noise"], NOTE_SAMPLES)],
        ambiences=_read_waveforms(inputs["ambience"], MAX_AMBIENCE_SAMPLES),
        rooms=[_trim_propagation_delay(response) for response in _read_waveforms(inputs["rooms"], HALL_SAMPLES)],
        note_sequences=[notes.array for notes in midi_notes if notes],
        musical_scores=_read_scores(inputs["musicxml"]),
        songs=[read_karaoke(path) for directory in inputs["karaoke"] for path in _find_recordings(directory)],
        recordings={path.resolve().name: list(read_recordings(path)) for path in inputs["recordings"]},
        bands=band_material,
    )
    with write_atomically(output_directory) as temporary_directory:
        pack.save(temporary_directory)
    return pack


def _read_scores(sources: Sequence[Path]) -> list[Score]:
    scores = _parse_files(sources, "musicxml", musicxml_reader.parse_score)
    return [Score(notes, replace(structure, musicxml=b"")) for notes, structure in scores if notes]


def _find_recordings(directory: Path) -> list[Path]:
    if not (recording_paths := audio.find_recordings(directory)):
        raise AudioError(f"{directory}: expected a directory that contains audio files")
    return recording_paths


def _read_waveforms(directories: Sequence[Path], max_samples: int) -> list[np.ndarray]:
    paths = (path for directory in directories for path in _find_recordings(directory))
    waveforms = (audio.read_samples(path, SAMPLE_RATE)[:max_samples] for path in paths)
    return [waveform for waveform in waveforms if waveform.any()]


def _trim_propagation_delay(response: np.ndarray) -> np.ndarray:
    """Remove the samples before the direct sound of the impulse `response`, which would delay every note."""
    return response[max(int(np.argmax(abs(response) > 0.3 * abs(response).max())) - 16, 0) :]


def _render_banks(soundfont: Path) -> dict[str, NoteBank]:
    """Render every piano key of `soundfont` at PIANO_VELOCITIES, and every third key of each of PITCH_RANGES."""
    preset_names = {(0, pretty_midi.instrument_name_to_program(name)): name for name in (PIANO_PROGRAM, *PITCH_RANGES)}
    piano_preset, *other_presets = preset_names
    note_specs = [(piano_preset, velocity, LOWEST_PITCH + i) for velocity in PIANO_VELOCITIES for i in range(KEY_COUNT)]
    for preset, (min_pitch, max_pitch) in zip(other_presets, PITCH_RANGES.values(), strict=True):
        note_specs += [(preset, 90, pitch) for pitch in range(min_pitch + 1, max_pitch, 3)]
    banks = render_notes(soundfont, note_specs)
    return {PIANO_PROGRAM: {}} | {preset_names[preset]: bank for preset, bank in banks.items()}


def _read_banks(directories: Sequence[Path]) -> dict[str, NoteBank]:
    """Read a note bank from each of `directories`, keyed by directory name. Duplicate names get a numeric suffix."""
    names = [directory.name for directory in directories]
    bank_names = (f"{name} {names[:i].count(name) + 1}" if name in names[:i] else name for i, name in enumerate(names))
    return dict(zip(bank_names, map(_read_bank, directories), strict=True))


def _read_bank(directory: Path) -> NoteBank:
    """Read the samples in `directory`, named like `C4.wav` or `F#2v8.ogg`, where v1 to v16 is the velocity layer."""
    bank: NoteBank = {}
    for path in _find_recordings(directory):
        note_name, velocity_layer = re.fullmatch(r"(.*?)(?: ?v(\d+))?", path.stem).groups()  # type: ignore[union-attr]
        if (pitch := note_to_midi(note_name)) is None:
            raise LabelError(f"{path}: expected a name like C4.wav or F#2v8.ogg")
        velocity = 8 * int(velocity_layer or 10) - 1
        bank.setdefault(velocity, {})[pitch] = trim_to_attack(audio.read_samples(path, SAMPLE_RATE))
    return bank


def _parse_files[T](sources: Sequence[Path], format_name: str, parse: Callable[[bytes, str], T]) -> Iterator[T]:
    """Parse the files of `format_name` in `sources`, skipping other formats that share a generic suffix."""
    for source in sources:
        for path, content in _read_files(source, FORMATS[format_name].readable_suffixes):
            with suppress(ForeignFileError) if has_generic_suffix(path) else nullcontext():
                yield parse(content, str(path))


def _read_files(source: Path, suffixes: tuple[str, ...]) -> Iterator[tuple[Path, bytes]]:
    """Yield the path and content of each file with one of `suffixes` in `source`, a directory or a tar archive."""

    def matches_suffix(name: str) -> bool:
        return name.lower().endswith(suffixes) and not Path(name).name.startswith(".")

    if source.is_dir():
        yield from ((path, read_bytes(path)) for path in sorted(source.rglob("*")) if matches_suffix(path.name))
        return
    if source.exists() and not source.is_file():
        raise LabelError(f"{source} is neither a directory nor a tar archive")
    try:
        with tarfile.open(source) as archive:
            for member in archive:
                if matches_suffix(member.name) and (file := archive.extractfile(member)):
                    yield source / member.name, file.read()
    except tarfile.TarError as error:
        raise LabelError(f"{source} is neither a directory nor a tar archive") from error
