"""The separation of a mix's notes into melody, accompaniment and bass."""

import numpy as np
import pytest
import soundfile
from conftest import CHORDS_PATH, ODE_PATH

import keras_notes as kn
from keras_notes.analysis import bass, part_features
from keras_notes.analysis.parts import separate_parts
from keras_notes.core.contour import midi_to_hz
from keras_notes.inference.probabilities import transcribe_with_probabilities
from keras_notes.runtime.loading import load_graph

SAMPLE_RATE = 16000
BASS_PITCHES = [36, 36, 43, 36, 33, 33, 40, 33, 29, 29, 36, 29, 31, 31, 38, 31]
MELODY_PITCHES = [76, 74, 72, 74, 76, 77, 74, 71]
CHORD_PITCHES = [(55, 60, 64), (57, 60, 64), (57, 60, 65), (55, 59, 62)]


def render_line(pitches, seconds, decay_rate, vibrato_semitones=0):
    times = np.arange(int(seconds * SAMPLE_RATE)) / SAMPLE_RATE
    envelope = np.exp(-decay_rate * times) * np.interp(times / seconds, [0, 0.02, 0.8, 0.9], [0, 1, 1, 0])
    pitch_curves = np.array(pitches)[:, None] + vibrato_semitones * np.sin(2 * np.pi * 5.5 * times)
    phases = 2 * np.pi * np.cumsum(midi_to_hz(pitch_curves), axis=1) / SAMPLE_RATE
    return (envelope * sum(np.sin(number * phases) / number**1.3 for number in range(1, 9))).ravel()


@pytest.fixture(scope="module")
def stems():
    voices = np.repeat(CHORD_PITCHES, 2, axis=0).T
    return {
        "melody": 0.2 * render_line(MELODY_PITCHES, 0.8, 0.2, vibrato_semitones=0.4),
        "accompaniment": 0.07 * sum(render_line(pitches, 0.8, 2) for pitches in voices),
        "bass": 0.2 * render_line(BASS_PITCHES, 0.4, 3),
    }


def separate_samples(samples):
    notes, output = transcribe_with_probabilities(load_graph("polyphonic", threads=1), samples.astype(np.float32))
    melody = kn.transcribe(samples, "melody", sample_rate=SAMPLE_RATE, threads=1)
    detector = bass.BassDetector(output.times[0])
    detector.push(output.onset, output.sounding)
    return separate_parts(notes.array, detector.finish(), melody.array, melody.contour)


def test_band_is_separated_into_its_parts(stems):
    parts = separate_samples(sum(stems.values()))
    assert [(name, part.program) for name, part in parts.items()] == [
        ("melody", 53),
        ("accompaniment", 0),
        ("bass", 33),
    ]
    melody, accompaniment, bass_line = (part.notes for part in parts.values())
    assert melody.pitch.tolist() == MELODY_PITCHES
    assert bass_line.pitch.tolist() == BASS_PITCHES
    assert bass_line.onset == pytest.approx(0.4 * np.arange(16), abs=0.05)
    mix_pitches = kn.transcribe(sum(stems.values()), sample_rate=SAMPLE_RATE, threads=1).array.pitch
    assert accompaniment.pitch.tolist() == mix_pitches[np.isin(mix_pitches, CHORD_PITCHES)].tolist()
    for line in (melody, bass_line):
        assert (line.offset[:-1] <= line.onset[1:]).all()
        assert (part_features.find_same_notes(accompaniment, line) < 0).all()
    assert all(note.velocity and note.offset > note.onset for part in parts.values() for note in kn.Notes(part.notes))


@pytest.mark.parametrize("name", ["melody", "accompaniment", "bass"])
def test_single_stem_has_only_its_own_part(stems, name):
    assert list(separate_samples(stems[name])) == [name]


@pytest.mark.parametrize("path", [ODE_PATH, CHORDS_PATH])
def test_solo_piano_has_no_bass_part(path):
    samples, rate = soundfile.read(path)
    assert rate == SAMPLE_RATE
    parts = separate_samples(samples)
    assert "bass" not in parts
    assert sum(len(part.notes) for part in parts.values()) == pytest.approx(len(kn.transcribe(path, threads=1)), abs=1)


def test_silence_has_no_parts():
    assert separate_samples(np.zeros(SAMPLE_RATE)) == {}
    assert len(bass.BassDetector().finish()) == 0


def test_bass_candidates_depend_on_neither_chunks_nor_blocks(stems, monkeypatch):
    output = kn.probabilities(stems["bass"], sample_rate=SAMPLE_RATE, threads=1)

    def detect_candidates(chunk_count):
        detector = bass.BassDetector()
        for rows in np.array_split(np.arange(len(output.times)), chunk_count):
            detector.push(output.onset[rows], output.sounding[rows])
        return detector.finish().to_rows()

    expected = detect_candidates(1)
    monkeypatch.setattr(bass, "BLOCK_FRAMES", 37)
    assert len(expected) >= len(BASS_PITCHES)
    np.testing.assert_allclose(detect_candidates(50), expected)
    np.testing.assert_allclose(detect_candidates(1), expected)


def test_find_pairs_equals_a_brute_force_search():
    times, starts, ends = np.random.default_rng(0).integers(20, size=(3, 30))
    expected = np.nonzero((times[:, None] >= starts) & (times[:, None] < ends))
    assert set(zip(*part_features.find_pairs(times, starts, ends), strict=True)) == set(zip(*expected, strict=True))
