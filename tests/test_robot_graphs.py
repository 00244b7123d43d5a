"""Graph export for robots."""

import subprocess
import sys

import pytest
import soxr
from conftest import MODEL_NAME, ODE_PATH, get_pitches

import keras_notes as kn
from keras_notes.core import registry
from keras_notes.errors import OptionError
from keras_notes.runtime.loading import load_graph


@pytest.mark.parametrize(
    ("name", "sample_rate"), [(MODEL_NAME, 48000), pytest.param("melody", 44100, marks=pytest.mark.full)]
)
def test_export_with_sample_rate_resamples_in_graph(tmp_path, ode_samples, name, sample_rate):
    command = [
        sys.executable,
        "-m",
        "keras_notes",
        "export",
        name,
        "--out",
        tmp_path / "a.onnx",
        f"--sample-rate={sample_rate}",
    ]
    assert subprocess.run(command, capture_output=True, check=True).stderr == b""
    spec = load_graph(tmp_path / "a.onnx").spec
    assert (spec.sample_rate, spec.hop) == (sample_rate, sample_rate // 50)
    estimated = kn.transcribe(
        soxr.resample(ode_samples, 16000, sample_rate), tmp_path / "a.onnx", sample_rate=sample_rate
    )
    expected = kn.transcribe(ODE_PATH, name)
    assert get_pitches(estimated) == get_pitches(expected)
    assert [note.onset for note in estimated] == pytest.approx([note.onset for note in expected], abs=0.012)


def test_export_rejects_sample_rate_with_fractional_hop(model, tmp_path):
    with pytest.raises(OptionError, match="whole number of samples"):
        model.export(tmp_path / "a.onnx", sample_rate=44101)


@pytest.mark.parametrize("name", registry.FEATURED_MODELS)
def test_featured_graphs_are_under_one_megabyte(name):
    assert (registry.locate_model(name) / registry.GRAPH_FILE).stat().st_size < 1e6
