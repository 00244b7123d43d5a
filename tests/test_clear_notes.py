"""Synthetic signals that transcribers often get wrong. Each must give its notes with the default options."""

import numpy as np
import pytest
from conftest import assert_same_notes
from scipy.signal import fftconvolve

import keras_notes as kn
from keras_notes.core.contour import hz_to_midi, midi_to_hz
from keras_notes.core.note_array import NoteArray
from keras_notes.core.registry import DEFAULT_MODEL
from keras_notes.evaluation.metrics import compute_metrics, match_notes
from keras_notes.layers import KeyFrequency, LogSpectrum, ThresholdDecision
from keras_notes.runtime.decoding import events_to_notes
from keras_notes.synthesis.instruments.piano import Piano

SAMPLE_RATE = 16000
ORGAN_PARTIALS = (1, 0.6, 0.4, 0.3, 0, 0.15, 0, 0.1)
VOWEL_PARTIALS = (1, 0.7, 0.9, 0.35, 0.15, 0.2, 0.1, 0.04, 0.03, 0.05, 0.03)
REED_PARTIALS = tuple(1 / harmonic for harmonic in range(1, 16))
PITCHES = (57, 60, 64, 62, 65, 59)


def build_line(pitches, interval_seconds, duration_ratio=0.85):
    return [
        (0.4 + index * interval_seconds, 0.4 + (index + duration_ratio) * interval_seconds, pitch)
        for index, pitch in enumerate(pitches)
    ]


def build_chords(voicings, interval_seconds, duration_ratio=0.85):
    return [
        (onset, offset, pitch)
        for onset, offset, voicing in build_line(voicings, interval_seconds, duration_ratio)
        for pitch in voicing
    ]


def render_sustained(notes, partials, bend=lambda seconds: 0 * seconds, attack=0.02):
    """`bend` maps the seconds since a note's onset to its pitch deviation in semitones."""
    audio = np.zeros(int((max(offset for _, offset, _ in notes) + 0.5) * SAMPLE_RATE))
    for onset, offset, pitch in notes:
        seconds = np.arange(int((offset - onset) * SAMPLE_RATE)) / SAMPLE_RATE
        phase_cycles = np.cumsum(midi_to_hz(pitch + bend(seconds))) / SAMPLE_RATE
        tone = sum(level * np.sin(2 * np.pi * k * phase_cycles + k * k) for k, level in enumerate(partials, 1))
        envelope = np.minimum(np.minimum(seconds / attack, seconds[::-1] / 0.03), 1)
        audio[int(onset * SAMPLE_RATE) :][: len(tone)] += 0.1 * tone * envelope
    return audio


def render_piano(notes):
    length = int((max(offset for _, offset, _ in notes) + 0.5) * SAMPLE_RATE)
    table = np.array([(*note, 80) for note in notes])
    audio = Piano((3,), None, is_in_tune=True).render(np.random.default_rng(0), NoteArray.from_rows(table), 0, length)
    return 0.3 * audio / abs(audio).max()


def add_reverb(audio):
    seconds = np.arange(2 * SAMPLE_RATE) / SAMPLE_RATE
    impulse_response = np.random.default_rng(0).normal(size=len(seconds)) * np.exp(-3.3 * seconds) * (seconds > 0.025)
    return audio + 0.6 * fftconvolve(audio, impulse_response / np.linalg.norm(impulse_response))[: len(audio)]


def add_metronome(audio):
    seconds_since_click = (np.arange(len(audio)) / SAMPLE_RATE + 0.1) % 0.43
    return audio + 0.3 * np.sin(2 * np.pi * 1700 * seconds_since_click) * np.exp(-seconds_since_click / 0.006)


def add_noise_burst(audio):
    burst = np.random.default_rng(0).normal(size=len(audio)) * np.exp(-np.arange(len(audio)) / 500)
    return audio / 20 + burst / 4


def create_vibrato(semitones):
    return lambda seconds: semitones * np.sin(2 * np.pi * 5.8 * seconds)


TRIADS = build_chords([(53, 57, 60), (55, 59, 62), (52, 55, 60)], 0.9)
FIFTHS = build_chords([(50, 57), (48, 55), (53, 60), (46, 53)], 0.8)
PIANO_CASES = {
    "a chord after digital silence": (TRIADS, render_piano),
    "a chord from the first sample": ([(on - 0.4, off - 0.4, pitch) for on, off, pitch in TRIADS], render_piano),
    "silence between the notes": (build_line(PITCHES, 1.3, duration_ratio=0.2), render_piano),
    "ten repeats a second": (build_line([67] * 14, 0.1, duration_ratio=0.7), render_piano),
    "a metronome": (build_line(PITCHES, 0.8), lambda notes: add_metronome(render_piano(notes))),
    "a hall": (build_line(PITCHES, 0.5), lambda notes: add_reverb(render_piano(notes))),
    "a bang": (build_line(PITCHES, 0.5), lambda notes: add_noise_burst(render_piano(notes))),
    "a DC offset": (build_line(PITCHES, 0.5), lambda notes: render_piano(notes) + 0.4),
}
LINE_CASES = {
    "a held organ note": ([(0.4, 12, 55)], lambda notes: render_sustained(notes, ORGAN_PARTIALS)),
    "a held voice": (
        [(0.4, 9, 62)],
        lambda notes: render_sustained(notes, VOWEL_PARTIALS, create_vibrato(0.25), attack=0.08),
    ),
    "scoops": (
        build_line(PITCHES, 0.8),
        lambda notes: render_sustained(notes, VOWEL_PARTIALS, lambda s: -1.6 * np.exp(-s / 0.05)),
    ),
    "wide vibrato": (
        build_line(PITCHES, 1.1),
        lambda notes: render_sustained(notes, VOWEL_PARTIALS, create_vibrato(0.8)),
    ),
    "low sines": (build_line((38, 41, 45, 40), 0.9), lambda notes: render_sustained(notes, (1,))),
    "a wind in a hall": (
        build_line(np.add(PITCHES, 12), 0.6),
        lambda notes: add_reverb(render_sustained(notes, REED_PARTIALS[:6], create_vibrato(0.1))),
    ),
}
CHORD_CASES = {
    "a held organ chord": (build_chords([(53, 57, 62)], 9), lambda notes: render_sustained(notes, ORGAN_PARTIALS)),
    "lightly distorted fifths": (
        FIFTHS,
        lambda notes: np.tanh(4 * render_sustained(notes, REED_PARTIALS, attack=0.003)) / 3,
    ),
    "distorted fifths": (FIFTHS, lambda notes: np.tanh(25 * render_sustained(notes, REED_PARTIALS, attack=0.003)) / 3),
}
CASES = PIANO_CASES | LINE_CASES | CHORD_CASES
KNOWN_FAILURES = {  # docs/limits.md lists them
    (DEFAULT_MODEL, "a hall"): "a strong partial is detected as a note",
    (DEFAULT_MODEL, "distorted fifths"): "the difference tone is detected instead of the two notes",
    ("piano", "a bang"): "the first note after the burst is missed",
}


def list_cases(model, cases):
    for case in cases:
        reason = KNOWN_FAILURES.get((model, case))
        yield pytest.param(model, case, marks=[pytest.mark.xfail(strict=True, reason=reason)] if reason else [])


@pytest.mark.parametrize(
    ("model", "case"),
    [*list_cases(DEFAULT_MODEL, CASES), *list_cases("piano", PIANO_CASES), *list_cases("melody", LINE_CASES)],
)
def test_each_clear_note_is_detected(model, case):
    notes, render = CASES[case]
    estimated = kn.transcribe(render(notes), model, sample_rate=SAMPLE_RATE)
    reference = kn.Notes(kn.Note(*note) for note in notes)
    assert compute_metrics([(reference, estimated)])["note_f1"] >= 0.9, list(estimated)
    assert len(match_notes(reference.array, estimated.array)) >= 0.9 * len(notes), list(estimated)
    assert len(estimated) <= len(notes) + len(notes) // 6, list(estimated)


@pytest.mark.parametrize(
    ("model", "case", "min_match_count", "max_note_count"),
    [(DEFAULT_MODEL, "a hall", 6, 10), ("piano", "a bang", 5, 7)],
)
def test_known_failures_stay_within_their_error_bounds(model, case, min_match_count, max_note_count):
    notes, render = CASES[case]
    estimated = kn.transcribe(render(notes), model, sample_rate=SAMPLE_RATE)
    reference = kn.Notes(kn.Note(*note) for note in notes)
    assert len(match_notes(reference.array, estimated.array)) >= min_match_count, list(estimated)
    assert len(estimated) <= max_note_count, list(estimated)


@pytest.mark.parametrize("model", [DEFAULT_MODEL, "melody"])
@pytest.mark.parametrize("case", ["a held organ note", "a held voice"])
def test_a_sustained_note_has_the_reference_offset(model, case):
    notes, render = CASES[case]
    (note,) = kn.transcribe(render(notes), model, sample_rate=SAMPLE_RATE)
    assert note.offset == pytest.approx(notes[0][1], abs=0.1)


@pytest.mark.parametrize("semitones", [1, 2])
def test_a_bent_note_keeps_its_length(semitones):
    audio = render_sustained(
        [(0.4, 1.8, 55)], REED_PARTIALS[:9], lambda s: semitones * np.clip((s - 0.3) / 0.25, 0, 1), attack=0.004
    )
    (note,) = kn.transcribe(audio, sample_rate=SAMPLE_RATE)
    assert (note.pitch, note.offset) == (55, pytest.approx(1.8, abs=0.15))


@pytest.mark.parametrize("model", [DEFAULT_MODEL, "melody"])
def test_note_frequency_is_measured_and_saved(tmp_path, model):
    pitches = [57.3, 59.75, 64, 61.6]
    notes = kn.transcribe(
        render_sustained(build_line(pitches, 0.8), VOWEL_PARTIALS, create_vibrato(0.2)), model, sample_rate=SAMPLE_RATE
    )
    assert [float(hz_to_midi(note.frequency)) for note in notes] == pytest.approx(pitches, abs=0.1)
    for name in ("take.csv", "take.json"):
        notes.save(tmp_path / name)
        assert kn.Notes.load(tmp_path / name) == notes
    assert (tmp_path / "take.csv").read_text().startswith("onset,offset,pitch,velocity,confidence,frequency\n")


def test_a_model_that_measures_no_frequency_writes_none(tmp_path, ode_transcription):
    assert {note.frequency for note in ode_transcription} == {None}
    for name in ("take.csv", "take.json"):
        ode_transcription.save(tmp_path / name)
        assert "frequency" not in (tmp_path / name).read_text()


def test_late_notes_and_their_frequencies_are_the_same_live():
    audio = np.concatenate([render(notes) for notes, render in map(CASES.get, ("scoops", "a held voice", "a hall"))])
    stream, offline = kn.Stream(sample_rate=16000), kn.transcribe(audio, sample_rate=SAMPLE_RATE)
    live = events_to_notes(
        [event for chunk in np.array_split(audio, 1500) for event in stream.push(chunk)] + stream.flush()
    )
    assert_same_notes(live, offline)
    assert [note.frequency for note in live] == pytest.approx([note.frequency for note in offline], rel=1e-3)


def test_onset_latency_is_under_100_ms(ode_samples):
    stream, ends = kn.Stream(sample_rate=16000), range(80, len(ode_samples), 80)
    latencies = [
        end / SAMPLE_RATE - e.time
        for end in ends
        for e in stream.push(ode_samples[end - 80 : end])
        if e.kind == "note_on"
    ]
    assert np.percentile(latencies, 75) < 0.1


@pytest.mark.parametrize("pitch", [36.2, 52.6, 69.45, 100])
def test_key_frequency(pitch):
    audio = render_sustained([(0, 1, pitch)], REED_PARTIALS[: int(min(7000 / midi_to_hz(pitch), 6))]).astype("float32")
    frequency_hz = KeyFrequency()(LogSpectrum(periods=68)(audio[None]))[0, 30, round(pitch) - 21]
    assert hz_to_midi(float(frequency_hz)) == pytest.approx(pitch, abs=0.05)


def decide_onsets(decision, **logits):
    """Return the `(frame, key)` of each onset, for logits given as `{(first, end, key): logit}`."""
    inputs = {name: np.zeros((1, 150, 88), "float32") for name in ("onset_shift", "late_onset_shift", "velocity")}
    for name in ("onset", "late_onset", "sounding"):
        inputs[name] = np.full((1, 150, 88), -9, "float32")
        for (first, end, key), logit in logits.get(name, {}).items():
            inputs[name][0, first:end, key] = logit
    outputs = {name: np.asarray(output)[0] for name, output in decision(inputs).items()}
    return [(round(frame + outputs["onset_shift"][frame, key]), key) for frame, key in np.argwhere(outputs["onset"])]


def test_an_active_key_without_an_onset_gets_one_backdated_note():
    assert decide_onsets(ThresholdDecision(), sounding={(10, 20, 40): 0.5, (20, 140, 40): 5}) == [(10, 40)]
    assert decide_onsets(ThresholdDecision(), sounding={(10, 140, 40): 0.5}) == []
    assert decide_onsets(ThresholdDecision(), sounding={(10, 140, 40): 5, (50, 52, 40): 0.5}) == [(10, 40)]
    assert decide_onsets(ThresholdDecision(), sounding={(10, 140, 40): 5}, onset={(12, 15, 40): 5}) == [(12, 40)]


def test_a_weak_onset_counts_only_if_its_key_stays_active():
    decision, weak_onset = ThresholdDecision(sure_threshold=0.8), {(10, 13, 40): 0.5}
    assert decide_onsets(decision, onset=weak_onset, sounding={(10, 12, 40): 1}) == []
    assert decide_onsets(decision, onset=weak_onset, sounding={(10, 30, 40): 1}) == [(11, 40)]
    assert decide_onsets(decision, onset={(10, 13, 40): 5}, sounding={(10, 30, 40): 1}) == [(10, 40)]
    assert decide_onsets(decision, onset=weak_onset | {(2, 5, 40): 5}, sounding={(2, 30, 40): 5}) == [(2, 40)]


def test_a_late_onset_split_between_two_keys_is_one_note_unless_already_detected():
    decision, split_onset = ThresholdDecision(wait_frames=10), {(30, 33, 40): -0.5, (30, 33, 41): -0.8}
    ((frame, key),) = decide_onsets(decision, late_onset=split_onset)
    assert (frame, key) == (pytest.approx(21, abs=1), 40)
    assert decide_onsets(decision, late_onset=split_onset, onset={(20, 23, 41): 5}) == [(20, 41)]
