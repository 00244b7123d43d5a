"""Truncated or irregular audio files, and preservation of outputs on failure."""

import errno
import io
import os
import signal
import subprocess
import sys
from contextlib import suppress
from functools import partial
from pathlib import Path

import av
import numpy as np
import pytest
import soundfile
from conftest import MODEL_NAME, ODE_PATH, assert_same_notes, get_pitches

import keras_notes as kn
from keras_notes.cli import main
from keras_notes.errors import AudioError, TruncatedError

TRANSCRIBE_COMMAND = [sys.executable, "-m", "keras_notes", "transcribe", "--model", MODEL_NAME]


def encode_audio(samples, audio_format):
    file = io.BytesIO()
    soundfile.write(file, samples, 16000, format=audio_format)
    return file.getvalue()


@pytest.mark.parametrize("audio_format", ["WAV", "RF64", "AIFF", "CAF", "FLAC", "OGG", "MP3"])
def test_truncated_file_error_reports_decoded_duration(ode_samples, ode_transcription, audio_format):
    content = encode_audio(ode_samples, audio_format)
    assert get_pitches(kn.transcribe(io.BytesIO(content), MODEL_NAME)) == get_pitches(ode_transcription)
    truncated_content = content[: len(content) * 3 // 4]
    with pytest.raises(TruncatedError, match=r"only its first [345]\.\d\d s") as exception_info:
        kn.transcribe(io.BytesIO(truncated_content), MODEL_NAME)
    assert get_pitches(exception_info.value.notes)[:6] == get_pitches(ode_transcription)[:6]
    assert len(kn.transcribe(io.BytesIO(truncated_content), MODEL_NAME, end=2.9)) > 4


def test_transcribe_writes_partial_notes_and_fails_on_truncated_file(tmp_path, ode_samples, capsys):
    (tmp_path / "cut.wav").write_bytes(encode_audio(ode_samples, "WAV")[:96044])
    assert main(["transcribe", str(tmp_path / "cut.wav"), "--out-dir", str(tmp_path)]) == 1
    assert "cut.wav: truncated or damaged; only its first 3.00 s" in capsys.readouterr().err
    assert len(kn.Notes.load(tmp_path / "cut.mid")) > 4


@pytest.mark.parametrize("declared_size", [0, 32000, 0x7FFFFFFF, 0xFFFFFFFF])
def test_wav_with_incorrect_data_size_is_fully_decoded(ode_samples, ode_transcription, declared_size):
    content = encode_audio(ode_samples, "WAV")
    patched_content = content[:40] + declared_size.to_bytes(4, "little") + content[44:]
    assert_same_notes(kn.transcribe(io.BytesIO(patched_content), MODEL_NAME), ode_transcription)


def test_trailing_tags_are_not_decoded_as_audio(ode_samples, ode_transcription):
    tagged_content = (
        encode_audio(ode_samples, "WAV")
        + b"id3 "
        + (50000).to_bytes(4, "little")
        + np.random.default_rng(0).bytes(50000)
    )
    assert_same_notes(kn.transcribe(io.BytesIO(tagged_content), MODEL_NAME), ode_transcription)


def test_latin_1_tags_are_accepted(ode_samples, ode_transcription):
    content, info_chunk = encode_audio(ode_samples, "WAV"), b"INFOINAM\6\0\0\0\xc9tude\0"
    tagged_content = content[:36] + b"LIST" + len(info_chunk).to_bytes(4, "little") + info_chunk + content[36:]
    assert_same_notes(kn.transcribe(io.BytesIO(tagged_content), MODEL_NAME), ode_transcription)


def test_opposite_phase_channels_do_not_cancel(ode_samples, ode_transcription):
    assert_same_notes(kn.transcribe(np.c_[ode_samples, -ode_samples], MODEL_NAME, sample_rate=16000), ode_transcription)


def test_video_without_audio_track_is_rejected(tmp_path):
    with av.open(tmp_path / "a.mp4", "w") as container:
        stream = container.add_stream("mpeg4", 5, width=32, height=32)
        container.mux([*stream.encode(av.VideoFrame(32, 32, "yuv420p")), *stream.encode()])
    with pytest.raises(AudioError, match="no audio track"):
        kn.transcribe(tmp_path / "a.mp4")


def test_full_disk_preserves_existing_output(tmp_path, monkeypatch, capsys):
    def write_partial_file(path, content):
        with path.open("wb") as file:
            file.write(content[: len(content) // 2])
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    (tmp_path / "ode_to_joy.mid").write_text("mine")
    monkeypatch.setattr(Path, "write_bytes", write_partial_file)
    assert main(["transcribe", str(ODE_PATH), "--out-dir", str(tmp_path), "--force"]) == 1
    assert "ode_to_joy.mid: No space left" in capsys.readouterr().err
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_terminal_shows_progress_bar_and_signal_leaves_no_output(tmp_path, ode_samples, signal_number):
    soundfile.write(tmp_path / "long.wav", np.resize(ode_samples[::4], 7200 * 4000), 4000)
    master_fd, slave_fd = pytest.importorskip("pty").openpty()
    restore_sigint_handler = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # background jobs inherit SIG_IGN
    with subprocess.Popen(
        [*TRANSCRIBE_COMMAND, "long.wav"], cwd=tmp_path, stderr=slave_fd, preexec_fn=restore_sigint_handler
    ) as process:
        os.close(slave_fd)
        terminal_output = b""
        while b"s of audio" not in terminal_output:
            terminal_output += os.read(master_fd, 999)
        process.send_signal(signal_number)
        with suppress(OSError):  # raised when the child closes the pseudo-terminal
            while os.read(master_fd, 999):
                pass
    assert process.returncode == 130
    os.close(master_fd)
    assert b"of 7200 s" in terminal_output
    assert [path.name for path in tmp_path.iterdir()] == ["long.wav"]
