"""Failures of microphones, MIDI ports and execution providers."""

import io
import shutil
import sys
import warnings
from unittest.mock import MagicMock, create_autospec

import miniaudio
import numpy as np
import onnxruntime
import pytest
import supriya_midi
from conftest import MODEL_NAME

from keras_notes.cli import main
from keras_notes.core import registry
from keras_notes.errors import DeviceWarning
from keras_notes.inference import devices


@pytest.fixture
def run_listen(monkeypatch, ode_samples):
    pcm = (ode_samples[:16000] * 32768).astype("<i2").tobytes()
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BufferedReader(io.BytesIO(pcm))))
    return lambda *options: main(["listen", "--stdin", "--sample-rate=16000", "--model", MODEL_NAME, *options])


def test_input_that_cannot_be_opened_does_not_empty_the_device_list(monkeypatch):
    class BusyLibrary:
        def __getattr__(self, name, library=miniaudio.lib):
            return (lambda *_: library.MA_BUSY) if name == "ma_context_get_device_info" else getattr(library, name)

    monkeypatch.setattr(miniaudio, "lib", BusyLibrary())
    with pytest.raises(miniaudio.MiniaudioError):
        miniaudio.Devices([miniaudio.Backend.NULL]).get_captures()
    assert [device["name"] for device in devices.list_inputs([miniaudio.Backend.NULL])] == ["NULL Capture Device"]


@pytest.mark.parametrize(("levels", "warning_count"), [([0] * 8, 1), ([0, 0, 1e-5, 0, 0, 0, 0], 0), ([0, 0], 0)])
def test_microphone_that_delivers_only_zeros_gets_one_hint(monkeypatch, levels, warning_count):
    chunks = [np.full(200, level, np.float32) for level in levels]  # 1 s each
    monkeypatch.setattr(devices, "list_inputs", lambda _: [{"name": "Microphone"}])
    monkeypatch.setattr(miniaudio, "CaptureDevice", MagicMock())
    monkeypatch.setattr(devices.CaptureQueue, "iterate_chunks", lambda *_: iter(chunks))
    with warnings.catch_warnings(record=True, action="always") as records:
        assert np.array_equal(list(devices.read_microphone(None, 100, 2, print)), chunks)
    assert [(record.category, "macOS" in str(record.message)) for record in records] == [
        (DeviceWarning, True)
    ] * warning_count


@pytest.mark.parametrize(
    ("method", "expected_message"),
    [("open_port", "'Synth' can't be opened; another program"), ("send_message", "'Synth' can't be written")],
)
def test_midi_port_error_is_one_line(run_listen, monkeypatch, capsys, method, expected_message):
    port = create_autospec(supriya_midi.MidiOut, instance=True)
    port.get_ports.return_value = ["Synth"]
    getattr(port, method).side_effect = supriya_midi.RtMidiError("driver error")
    monkeypatch.setattr(supriya_midi, "MidiOut", lambda **_: port)
    assert run_listen("--midi-port", "0") == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert expected_message in line and line.endswith("driver error")


@pytest.mark.parametrize(
    ("provider", "expected_message"),
    [
        ("CUDAExecutionProvider", "couldn't start CUDAExecutionProvider"),  # ONNX Runtime drops it without an error
        ("FailingExecutionProvider", "Unknown Provider Type: FailingExecutionProvider"),  # it raises
    ],
)
@pytest.mark.filterwarnings("ignore:Specified provider")
def test_provider_that_cannot_start_is_an_error(run_listen, monkeypatch, capfd, tmp_path, provider, expected_message):
    if provider in onnxruntime.get_available_providers():
        pytest.skip(f"this build of ONNX Runtime has {provider}")
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [provider, "CPUExecutionProvider"])
    path = shutil.copy(registry.locate_model(MODEL_NAME) / registry.GRAPH_FILE, tmp_path)
    assert run_listen("--model", str(path), "--provider", provider) == 1
    stdout, stderr = capfd.readouterr()
    assert stdout == "" and expected_message in stderr.splitlines()[-1]
