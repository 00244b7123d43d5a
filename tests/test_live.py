"""`keras-notes listen`."""

import io
import json
import os
import signal
import subprocess
import sys
import time
from unittest.mock import create_autospec

import mido
import numpy as np
import pytest
import soundfile
import soxr
import supriya_midi
from conftest import MODEL_NAME, assert_same_notes, get_pitches

import keras_notes as kn
from keras_notes.cli import main
from keras_notes.errors import DeviceError
from keras_notes.inference import devices
from keras_notes.runtime.decoding import events_to_notes

LISTEN_COMMAND = [sys.executable, "-m", "keras_notes", "listen", "--model", MODEL_NAME]
STDIN_OPTIONS = ["--stdin", "--sample-rate", "16000"]


def encode_pcm(samples):
    return (samples * 32768).astype("<i2").tobytes()


def parse_event_lines(lines):
    return events_to_notes(kn.Event(**json.loads(line)) for line in lines)


def run_listen(stdin_bytes, monkeypatch, *options):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BufferedReader(io.BytesIO(stdin_bytes))))
    return main(["listen", "--model", MODEL_NAME, *map(str, options)])


def test_stdin_input_matches_file_transcription(ode_samples, ode_transcription, monkeypatch, capsys, tmp_path):
    options = [*STDIN_OPTIONS, "--channels", 3, "--save", tmp_path / "take.mid"]
    assert run_listen(encode_pcm(np.c_[ode_samples, ode_samples, ode_samples]) + b"\0", monkeypatch, *options) == 0
    assert_same_notes(parse_event_lines(capsys.readouterr().out.splitlines()), ode_transcription)
    assert_same_notes(kn.Notes.load(tmp_path / "take.mid"), ode_transcription)


@pytest.mark.skipif(os.name == "nt", reason="needs POSIX signals")
@pytest.mark.parametrize(("termination", "exit_code"), [("SIGINT", 0), ("SIGTERM", 0), ("broken pipe", 141)])
def test_notes_are_saved_on_signal_or_broken_pipe(ode_samples, ode_transcription, tmp_path, termination, exit_code):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "bufsize": 0}
    with subprocess.Popen([*LISTEN_COMMAND, *STDIN_OPTIONS, "--save", tmp_path / "take.csv"], **pipes) as process:
        process.stdin.write(encode_pcm(ode_samples[:8000]))
        assert json.loads(process.stdout.readline())["kind"] == "note_on"  # while the pipe is still open
        if termination.startswith("SIG"):
            process.send_signal(getattr(signal, termination))
        else:
            process.stdout.close()
            process.stdin.write(encode_pcm(ode_samples[8000:10000]))
            process.stdin.close()
        assert process.wait(60) == exit_code
        assert process.stderr.read().decode() == f"1 notes -> {tmp_path / 'take.csv'}\n"
    assert get_pitches(kn.Notes.load(tmp_path / "take.csv")) == get_pitches(ode_transcription[:1])


@pytest.mark.skipif(os.name == "nt", reason="needs POSIX pipes")
def test_broken_pipe_exits_with_141_and_empty_stderr():
    read_fd, write_fd = os.pipe()
    os.close(read_fd)
    with open(write_fd, "wb") as pipe:
        result = subprocess.run([sys.executable, "-m", "keras_notes", "models"], stdout=pipe, stderr=subprocess.PIPE)
    assert (result.returncode, result.stderr) == (141, b"")


def test_invalid_options_are_rejected_before_capture(monkeypatch, capsys, tmp_path):
    (tmp_path / "old.mid").write_text("mine")
    for options, expected_message in [
        (["--stdin"], "needs --sample-rate"),
        ([*STDIN_OPTIONS, "--save", tmp_path / "old.mid"], "--force"),
        ([*STDIN_OPTIONS, "--save", tmp_path / "take.wav"], "must end in"),
        ([*STDIN_OPTIONS, "--save", tmp_path / "old.mid/take.mid"], "Not a directory"),
        ([*STDIN_OPTIONS, "--save", tmp_path / "old.mid", "--force", "--midi-port", "no such port"], "MIDI"),
    ]:
        assert run_listen(bytes(6400), monkeypatch, *options) == 1
        assert expected_message in capsys.readouterr().err
    assert (tmp_path / "old.mid").read_text() == "mine"


def test_midi_port_receives_every_event(ode_samples, ode_transcription, monkeypatch):
    port = create_autospec(supriya_midi.MidiOut, instance=True)
    port.get_ports.return_value = ["Through", "Synth 1"]
    monkeypatch.setattr(supriya_midi, "MidiOut", lambda **_: port)
    assert run_listen(encode_pcm(ode_samples), monkeypatch, *STDIN_OPTIONS, "--midi-port", "synth") == 0
    port.open_port.assert_called_once_with(1)
    messages = [mido.Message.from_bytes(call.args[0]) for call in port.send_message.call_args_list]
    assert [(m.note, m.velocity) for m in messages if m.type == "note_on"] == [
        (n.pitch, n.velocity) for n in ode_transcription
    ]
    assert sum(message.type == "note_off" for message in messages) == len(ode_transcription)
    assert messages[-1].is_cc(123)


def test_select_device_matches_name_index_or_unique_substring():
    names = ["USB Mic 2", "USB Mic", "Line in"]
    assert [devices.select_device(query, names, "input") for query in ("USB Mic", "2", "line")] == [1, 2, 2]
    for query, expected_message in [("usb", "matches more than one"), ("7", "no input is named")]:
        with pytest.raises(DeviceError, match=f"{expected_message}.*0: 'USB Mic 2', 1: 'USB Mic', 2: 'Line in'"):
            devices.select_device(query, names, "input")


def test_display_prints_note_history_above_active_notes():
    terminal = io.StringIO()
    display = devices.TerminalDisplay(terminal)
    for kind, pitch in [("note_on", 64), ("note_on", 60), ("note_on", 67), ("note_off", 64)]:
        display(kn.Event(kind, 1.5, pitch, 64, 0.9))
    display.update_meter(np.ones(9))
    *notes, status_line = (line.split(devices.CLEAR_LINE)[-1] for line in terminal.getvalue().split("\n"))
    assert [line.split()[2] for line in notes] == ["E4", "C4", "G4"]
    assert status_line == f"input [{'=' * 20}]  C4 G4"


@pytest.mark.parametrize(
    ("arrival_times", "expected_gaps"),
    [
        (np.arange(300) * 0.01001, []),
        (np.r_[0:100, [180] * 80, 180:300] / 100, []),
        (np.r_[0:100, 250:450] / 100, [1.5]),
    ],
    ids=["clock drift", "delayed burst", "dropout"],
)
def test_capture_queue_reports_and_zero_fills_only_dropouts(arrival_times, expected_gaps):
    capture_queue, reported_gaps, padding_samples = devices.CaptureQueue(1000, 2, iter(arrival_times).__next__), [], 0
    receiver, chunks = capture_queue.receive_chunks(), capture_queue.iterate_chunks(reported_gaps.append)
    next(receiver)
    for _ in arrival_times:
        receiver.send(np.ones(20))
        while not (chunk := next(chunks)).any():
            padding_samples += len(chunk)
    assert reported_gaps == pytest.approx(expected_gaps, abs=0.02)
    assert padding_samples / 2000 == pytest.approx(sum(expected_gaps), abs=0.02)


@pytest.mark.full
def test_listen_captures_from_audio_server(audio_server, ode_samples, ode_transcription, tmp_path):
    options = {"env": audio_server.environment, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    result = subprocess.run([*LISTEN_COMMAND, "--device", "kitchen"], **options)
    assert (result.returncode, result.stderr.strip().split("; ")[-1]) == (
        1,
        "available: 0: 'Monitor of Room'",
    )

    soundfile.write(tmp_path / "ode.wav", soxr.resample(ode_samples, 16000, 48000), 48000)
    with subprocess.Popen(
        [*LISTEN_COMMAND, "--device", "room", "--save", tmp_path / "take.json"], **options
    ) as process:
        try:
            audio_server.wait_for("source-outputs")
            subprocess.run(["paplay", tmp_path / "ode.wav"], env=audio_server.environment, check=True)
            time.sleep(1)
        finally:
            process.send_signal(signal.SIGINT)
        stdout, _ = process.communicate(timeout=60)
    assert process.returncode == 0
    saved_notes = kn.Notes.load(tmp_path / "take.json")
    assert get_pitches(saved_notes) == get_pitches(ode_transcription)
    assert saved_notes == parse_event_lines(stdout.splitlines())
