"""Pitch bends from the default model's `frequency` output, with a MIDI channel for each note."""

import io
import sys

import numpy as np
import pretty_midi
import pytest

import keras_notes as kn
from keras_notes.cli import main
from keras_notes.core.constants import SAMPLE_RATE
from keras_notes.core.contour import midi_to_hz
from keras_notes.core.note_array import DEVIATION_STEPS
from keras_notes.runtime.bends import track_deviations


def get_pitch_at(midi, pitch, time):
    """Return the bent pitch of the note at `pitch` that sounds at `time`."""
    (track,) = (t for t in midi.instruments for n in t.notes if n.pitch == pitch and n.start < time < n.end)
    return pitch + [bend.pitch for bend in track.pitch_bends if bend.time <= time][-1] / 4096


@pytest.mark.parametrize("semitones", [1.95, -1.05])
def test_deviations_follow_a_bend_across_keys(semitones):
    expected, key_pitches = np.interp(np.arange(40), (10, 20), (0, semitones)), np.arange(21, 109)
    pitches = 60 + expected[:, None]
    frequencies = midi_to_hz(np.where(abs(pitches - key_pitches) < 0.8, pitches, key_pitches)).astype(np.float32)
    deviations = np.frombuffer(track_deviations(frequencies, 39, 60), np.int8) / DEVIATION_STEPS
    assert deviations == pytest.approx(expected, abs=0.02)


def test_simultaneous_notes_get_independent_bends(tmp_path):
    seconds = np.arange(2 * SAMPLE_RATE) / SAMPLE_RATE
    pitch_curves = 57 + 0 * seconds, 67 + np.interp(seconds, (0.8, 1.1), (0, 0.35))
    phases = [2 * np.pi * np.cumsum(midi_to_hz(curve)) / SAMPLE_RATE for curve in pitch_curves]
    audio = sum(0.1 / k * np.sin(k * phase) for phase in phases for k in range(1, 6)) * (seconds > 0.2)
    notes = kn.transcribe(audio, sample_rate=SAMPLE_RATE, rhythm_model=None).transpose(2)
    (path,) = notes.save(tmp_path / "a.mid", pitch_bends=True)
    for midi in (pretty_midi.PrettyMIDI(path), notes.to_pretty_midi(pitch_bends=True)):
        pitches = [get_pitch_at(midi, pitch, time) for pitch in (59, 69) for time in (0.6, 1.5)]
        assert pitches == pytest.approx([59, 59, 69, 69.35], abs=0.08)
    assert not notes.to_pretty_midi().instruments[0].pitch_bends


def test_listen_saves_the_default_models_bends(tmp_path, monkeypatch):
    seconds = np.arange(2 * SAMPLE_RATE) / SAMPLE_RATE
    phase = 2 * np.pi * np.cumsum(midi_to_hz(67 + np.interp(seconds, (0.8, 1.1), (0, 0.35)))) / SAMPLE_RATE
    samples = sum(3000 / k * np.sin(k * phase) for k in range(1, 6)) * (seconds > 0.2)
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(samples.astype("<i2").tobytes())))
    path = str(tmp_path / "a.mid")
    assert main(["listen", "--stdin", "--sample-rate", str(SAMPLE_RATE), "--pitch-bends", "--save", path]) == 0
    assert get_pitch_at(pretty_midi.PrettyMIDI(path), 67, 1.5) == pytest.approx(67.35, abs=0.08)
