"""Build note banks from recorded notes, and from SoundFonts with the program fluidsynth."""

import mmap
import shutil
import struct
import subprocess
import tempfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import librosa
import mido
import numpy as np

from keras_notes import audio
from keras_notes.core.constants import KEY_COUNT, LOWEST_PITCH, SAMPLE_RATE
from keras_notes.core.errors import AudioError
from keras_notes.synthesis.pack import NOTE_SAMPLES, NoteBank

NOTE_SPACING_SECONDS = 4
ALL_SOUND_OFF, BANK_SELECT = 120, 0  # MIDI controllers
PRESET_RECORD = struct.Struct("<20sHH14x")
DRUM_BANK, DRUM_CHANNEL = 128, 9

Preset = tuple[int, int]  # (bank, program)


def remove_mistuned_notes(bank: NoteBank) -> NoteBank:
    """Drop the notes of `bank` whose estimated pitch differs from their label by 0.3 semitones or more."""

    def is_in_tune(pitch: int, note: np.ndarray) -> bool:
        fmin, fmax = np.minimum(librosa.midi_to_hz([pitch - 14, pitch + 14]), SAMPLE_RATE / 2)
        f0_hz = librosa.yin(note[:8000], fmin=fmin, fmax=fmax, sr=SAMPLE_RATE, frame_length=4096)
        return bool(abs(librosa.hz_to_midi(np.median(f0_hz)) - pitch) < 0.3)

    layers = {velocity: dict(item for item in layer.items() if is_in_tune(*item)) for velocity, layer in bank.items()}
    return {velocity: layer for velocity, layer in layers.items() if layer}


def trim_to_attack(note: np.ndarray) -> np.ndarray:
    """Trim `note` to start 2 ms before it reaches 10% of its early peak, fade it out, and fit it to NOTE_SAMPLES."""
    magnitude = abs(note)
    early_peak = magnitude[: np.argmax(magnitude > 0.02 * magnitude.max()) + 4000].max()
    start_index = max(int(np.argmax(magnitude > 0.1 * early_peak)) - 32, 0)
    note = note[start_index : start_index + NOTE_SAMPLES]
    fade_out = np.minimum(np.arange(len(note), 0, -1, dtype=np.float32) / 3200, 1)
    return librosa.util.fix_length(note * fade_out, size=NOTE_SAMPLES)


def read_presets(soundfont: Path) -> dict[Preset, str]:
    """Return the names of the non-drum presets in `soundfont`, sorted by bank and program."""
    if soundfont.exists() and not soundfont.is_file():
        raise AudioError(f"{soundfont} is not a SoundFont; expected an .sf2 or .sf3 file")
    with soundfont.open("rb") as file:
        if file.read(12)[8:] != b"sfbk":  # fluidsynth would play its default bank instead
            raise AudioError(f"{soundfont} is not a SoundFont; expected an .sf2 or .sf3 file")
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            table_offset = content.rfind(b"pdtaphdr") + 12
            # The preset table ends with a sentinel record.
            preset_count = int.from_bytes(content[table_offset - 4 : table_offset], "little") // PRESET_RECORD.size - 1
            if table_offset < 12 or preset_count < 1 or table_offset + preset_count * PRESET_RECORD.size > len(content):
                raise AudioError(f"{soundfont} is a corrupt SoundFont: its preset table is missing")
            preset_table = content[table_offset : table_offset + preset_count * PRESET_RECORD.size]
    records = sorted((bank, program, name) for name, program, bank in PRESET_RECORD.iter_unpack(preset_table))
    names = {(bank, program): name.split(b"\0")[0] for bank, program, name in records if bank < DRUM_BANK}
    return {preset: name.decode("latin-1").strip() for preset, name in names.items()}


def render_instrument(soundfont: Path, program: int | str | None) -> NoteBank:
    """Render every second key of `program`: a zero-based program number, a name, or None for the first preset."""
    preset_names = read_presets(soundfont)
    query = str(program).casefold()
    matching_presets = [p for p, name in preset_names.items() if program in (None, p[1]) or query == name.casefold()]
    if not matching_presets:
        preset_listing = ", ".join(f"{preset[1]}: {name}" for preset, name in preset_names.items())
        raise AudioError(f"{soundfont} has no instrument {program!r}; it has {preset_listing}")
    note_specs = [
        (matching_presets[0], velocity, LOWEST_PITCH + i) for velocity in (60, 110) for i in range(0, KEY_COUNT, 2)
    ]
    if not (bank := render_notes(soundfont, note_specs).get(matching_presets[0])):
        raise AudioError(f"the preset {preset_names[matching_presets[0]]} in {soundfont} renders only silence")
    return remove_mistuned_notes(bank) or bank  # inharmonic instruments, such as bells, fail the pitch check


def render_notes(soundfont: Path, note_specs: Sequence[tuple[Preset, int, int]]) -> dict[Preset, NoteBank]:
    """Render each (preset, velocity, pitch) of `note_specs`, omitting silent notes."""
    read_presets(soundfont)
    if not shutil.which("fluidsynth"):
        raise AudioError("rendering a SoundFont needs the program fluidsynth, which is not installed")
    # A program change precedes each note. One beat lasts one second.
    track = mido.MidiTrack([mido.MetaMessage("set_tempo", tempo=1_000_000)])
    duration_ticks = round(100 * NOTE_SAMPLES / SAMPLE_RATE) + 10
    for (bank, program), velocity, pitch in note_specs:
        create_message = partial(mido.Message, channel=DRUM_CHANNEL if bank == DRUM_BANK else 0)
        track.append(create_message("control_change", control=BANK_SELECT, value=bank % DRUM_BANK))
        track.append(create_message("program_change", program=program))
        track.append(create_message("note_on", note=pitch, velocity=velocity))
        track.append(create_message("control_change", control=ALL_SOUND_OFF, time=duration_ticks))
        track.append(create_message("note_off", note=pitch, time=100 * NOTE_SPACING_SECONDS - duration_ticks))
    with tempfile.TemporaryDirectory() as temporary_directory:
        midi_path, wav_path = Path(temporary_directory, "keys.mid"), Path(temporary_directory, "keys.wav")
        mido.MidiFile(ticks_per_beat=100, tracks=[track]).save(midi_path)
        options = ["-niq", "-R0", "-C0", "-r", "32000", "-O", "float", "-F"]
        command: list[str | Path] = ["fluidsynth", *options, wav_path, soundfont.resolve(), midi_path]
        subprocess.run(command, check=True, capture_output=True)
        samples = audio.read_samples(wav_path, SAMPLE_RATE)
    banks: dict[Preset, NoteBank] = {}
    spacing_samples = NOTE_SPACING_SECONDS * SAMPLE_RATE
    for index, (preset, velocity, pitch) in enumerate(note_specs):
        waveform = samples[index * spacing_samples :][:spacing_samples]
        if np.abs(waveform).max(initial=0) > 1e-5:
            banks.setdefault(preset, {}).setdefault(velocity, {})[pitch] = trim_to_attack(waveform)
    return banks
