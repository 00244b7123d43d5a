import keras
import numpy as np
import pytest

from keras_notes.layers import (
    GreedyDecision,
    HarmonicTrunk,
    KeyLSTMP,
    LogSpectrum,
    RelativeLevel,
    Retune,
    ThresholdDecision,
)
from keras_notes.layers.harmonic import stack_harmonics
from keras_notes.layers.streaming import StreamingState

NOISE = np.random.default_rng(0).normal(0, 0.1, (1, 9600)).astype("float32")


@pytest.fixture(scope="module")
def front_end():
    audio = keras.Input((None,))
    log_spectrogram = RelativeLevel(memory_frames=8)(
        [LogSpectrum(fall=0.25)(audio), LogSpectrum(max_window=640)(audio)]
    )
    return keras.Model(audio, KeyLSTMP(5, 3)(HarmonicTrunk(3, channels=4, lags=[[1, 5]])(log_spectrogram)))


@pytest.mark.parametrize("pitch", [45, 69, 84, 85, 100, 108, 117])
def test_sine_has_unit_power_in_its_bin(pitch):
    sine = np.sin(2 * np.pi * 440 * 2 ** ((pitch - 69) / 12) * np.arange(4800) / 16000).astype("float32")
    power = LogSpectrum()(sine[None]).numpy()[0, -1]
    assert power.argmax() == 3 * (pitch - 21) + 1
    assert power.max() == pytest.approx(1, abs=0.03)


def test_spectrum_suppresses_dc_offset():
    assert LogSpectrum(fall=0.25)(np.full((1, 4800), 0.2, "float32")).numpy()[0, -1].max() < 1e-10


def test_front_end_is_gain_invariant(front_end):
    assert front_end(NOISE / 30).numpy() == pytest.approx(front_end(NOISE).numpy(), abs=1e-3)


@pytest.mark.parametrize("shift", [-1, 0, 1])
def test_retune_compensates_for_bin_shift(shift):
    log_spectrogram = np.zeros((1, 3, 295, 3), "float32")
    log_spectrogram[:, :, [145, 181]] = 1
    assert Retune()(np.roll(log_spectrogram, shift, axis=2)).numpy() == pytest.approx(log_spectrogram, abs=1e-3)


def test_relative_level_is_zero_for_silence():
    assert not RelativeLevel()([np.zeros((1, 5, 9), "float32")]).numpy().any()


def test_batch_items_are_independent(front_end):
    batch = front_end(np.r_[NOISE[:, ::-1], NOISE]).numpy()
    assert batch.shape == (2, 30, 88, 3)
    assert batch[1] == pytest.approx(front_end(NOISE).numpy()[0], abs=1e-4)


def test_chunked_output_matches_single_call(front_end):
    states, chunks = None, []
    for chunk in np.split(NOISE, [320, 1280, 6400], axis=1):
        with StreamingState(states) as streaming_state:
            chunks.append(front_end(chunk))
        states = streaming_state.new_states
    assert np.concatenate(chunks, axis=1) == pytest.approx(front_end(NOISE).numpy(), abs=1e-4)


def test_front_end_output_is_unchanged_after_reload(front_end, tmp_path):
    front_end.save(tmp_path / "m.keras")
    assert np.array_equal(keras.saving.load_model(tmp_path / "m.keras")(NOISE), front_end(NOISE))


def test_stack_harmonics_gathers_bins_around_each_harmonic():
    bin_indices = np.arange(295, dtype="float32").reshape(1, 1, -1, 1)
    stacked_bins = stack_harmonics(keras.ops.convert_to_tensor(bin_indices), [1 / 2, 1, 5, 7]).numpy()[:, 0, 0, 30]
    assert sorted(stacked_bins) == [
        91 + shift + neighbour_offset for shift in (-36, 0, 84, 101) for neighbour_offset in (-1, 0, 1)
    ]


def test_greedy_decoding_collapses_runs_and_keeps_repeats():
    logits = 9 * np.eye(4, dtype="float32")[[[2, 2, 0, 2, 3, 3, 0]]]
    zeros = np.zeros((1, 7, 3), "float32")
    frames = GreedyDecision()({"logits": logits, "sounding": zeros - 9, "onset_shift": zeros, "velocity": zeros})
    assert np.argwhere(frames["onset"][0]).tolist() == [[0, 1], [3, 1], [4, 2]]


@pytest.mark.parametrize(
    ("logits", "expected_frames"),
    [([3, 3, 3, -5], [0]), ([-5, -0.5, 2, 2], [2]), ([1, -0.3, 1, -5], [0]), ([3, 3, 3, -4, 3], [0, 4])],
    ids=["first frame", "delayed", "within hysteresis", "repeated"],
)
def test_note_starts_at_rising_edge_of_onset_output(logits, expected_frames):
    onset = np.array(logits, "float32").reshape(1, -1, 1)
    frames = ThresholdDecision()({"onset": onset, "sounding": onset - 9, "onset_shift": onset, "velocity": onset})
    assert np.flatnonzero(frames["onset"]).tolist() == expected_frames
    assert np.array_equal(frames["sounding"], onset > 0)
