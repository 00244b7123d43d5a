"""Edge cases in audio decoding. Each file must decode to the original audio with correct timestamps."""

import io
import os
import struct

import av
import numpy as np
import pytest
import soundfile
import soxr
from conftest import MODEL_NAME, ODE_PATH, get_pitches

import keras_notes as kn
from keras_notes import audio
from keras_notes.cli import main
from keras_notes.errors import TruncatedError

ODE_DURATION_SECONDS = soundfile.info(ODE_PATH).duration
HEADERLESS_MP3_OPTIONS = {"write_xing": "0", "id3v2_version": "0"}


def add_track(container, codec, sample_rate, layout="mono"):
    track = container.add_stream(codec, sample_rate, layout=layout)
    track.codec_context.options = {"strict": "experimental"}
    return track


def mux_samples(container, track, samples, get_delay=lambda seconds: 0):
    """Encode `samples` into `track`, adding `get_delay(seconds)` seconds to each frame's timestamp."""
    samples, sample_rate = soxr.resample(samples, 16000, track.rate), track.rate
    for start in range(0, len(samples), 960):
        frame = av.AudioFrame.from_ndarray(samples[None, start : start + 960], "flt", "mono")
        frame.sample_rate, frame.pts = sample_rate, start + round(get_delay(start / sample_rate) * sample_rate)
        container.mux(track.encode(frame))
    container.mux(track.encode())


def encode_with_ffmpeg(samples, container_format, codec, sample_rate=44100, layout="mono", options=None, **mux_options):
    file = io.BytesIO()
    with av.open(file, "w", container_format, options=options) as container:
        mux_samples(container, add_track(container, codec, sample_rate, layout), samples, **mux_options)
    return file.getvalue()


def encode_with_libsndfile(samples, container_format, sample_rate=44100, subtype=None):
    file = io.BytesIO()
    soundfile.write(file, soxr.resample(samples, 16000, sample_rate), sample_rate, subtype, format=container_format)
    return file.getvalue()


def transcribe_bytes(content, **options):
    return kn.transcribe(io.BytesIO(content), MODEL_NAME, **options)


def assert_onsets(notes, expected_onsets, expected_notes, tolerance_seconds=0.1):
    assert get_pitches(notes) == get_pitches(expected_notes)
    assert [note.onset for note in notes] == pytest.approx(expected_onsets, abs=tolerance_seconds)


def build_id3_tag(size):
    """Return an ID3 tag of `size` random bytes, which simulate cover art and contain false MP3 sync words."""
    return b"ID3\3\0\0" + bytes(size >> shift & 127 for shift in (21, 14, 7, 0)) + np.random.default_rng(0).bytes(size)


@pytest.mark.parametrize(
    "encode_parts",
    [
        lambda x: [encode_with_ffmpeg(x, "mp3", "mp3")] * 2,
        lambda x: [
            encode_with_libsndfile(x, "MP3"),
            b"TAG" + bytes(125),
            build_id3_tag(60000),
            encode_with_libsndfile(x, "MP3"),
        ],
        lambda x: [
            encode_with_ffmpeg(x, "mp3", "mp3", sample_rate, options=HEADERLESS_MP3_OPTIONS)
            for sample_rate in (44100, 48000)
        ],
        lambda x: [encode_with_ffmpeg(x, "adts", "aac", 48000, layout) for layout in ("stereo", "mono")],
        lambda x: [build_id3_tag(300), encode_with_ffmpeg(x, "adts", "aac")] * 2,
        lambda x: [encode_with_libsndfile(x, "OGG", sample_rate) for sample_rate in (44100, 48000)],
        lambda x: [encode_with_libsndfile(x, "OGG") for _ in range(2)],
        lambda x: [encode_with_libsndfile(x, "OGG", 48000, "OPUS") for _ in range(2)],
        lambda x: [encode_with_libsndfile(x, "OGG", 48000, codec) for codec in ("VORBIS", "OPUS")],
    ],
    ids=["MP3", "tagged MP3", "rate", "channels", "tagged AAC", "Ogg of two rates", "Ogg", "Opus", "Ogg of two codecs"],
)
def test_concatenated_files_are_fully_decoded(ode_samples, ode_transcription, encode_parts):
    onsets = np.array([note.onset for note in ode_transcription])
    assert_onsets(
        transcribe_bytes(b"".join(encode_parts(ode_samples))),
        [*onsets, *(onsets + ODE_DURATION_SECONDS + 0.05)],
        [*ode_transcription] * 2,
    )


def test_mp3_trailing_padding_is_not_reported_as_corruption(ode_samples, ode_transcription):
    for options in (HEADERLESS_MP3_OPTIONS, None):
        assert get_pitches(
            transcribe_bytes(encode_with_ffmpeg(ode_samples, "mp3", "mp3", options=options) + bytes(30000))
        ) == get_pitches(ode_transcription)


def test_audio_start_offset_in_video_is_preserved(ode_samples, ode_transcription):
    file = io.BytesIO()
    with av.open(file, "w", "mp4") as container:
        video, track = container.add_stream("mpeg4", 5, width=32, height=32), add_track(container, "aac", 48000)
        container.mux([*video.encode(av.VideoFrame(32, 32, "yuv420p")), *video.encode()])
        mux_samples(container, track, ode_samples, get_delay=lambda seconds: 2)
    assert_onsets(
        transcribe_bytes(file.getvalue()), [note.onset + 2 for note in ode_transcription], ode_transcription, 0.015
    )


def test_timestamp_gap_is_preserved_and_not_reported_as_corruption(ode_samples, ode_transcription):
    content = encode_with_ffmpeg(
        np.tile(ode_samples, 2), "matroska", "libopus", 48000, get_delay=lambda seconds: seconds > ODE_DURATION_SECONDS
    )
    onsets = np.array([note.onset for note in ode_transcription])
    assert_onsets(
        transcribe_bytes(content), [*onsets, *(onsets + ODE_DURATION_SECONDS + 1)], [*ode_transcription] * 2, 0.015
    )


def test_timestamp_jitter_inserts_no_silence(ode_samples):
    rng = np.random.default_rng(0)
    file = io.BytesIO()
    with av.open(file, "w", "matroska") as container:
        track = add_track(container, "pcm_f32le", 16000)
        mux_samples(container, track, ode_samples, get_delay=lambda seconds: rng.uniform(0, 0.055) * bool(seconds))
    assert np.array_equal(audio.read_samples(io.BytesIO(file.getvalue()), 16000), ode_samples)


def test_default_audio_track_is_selected(ode_samples, ode_transcription):
    file = io.BytesIO()
    with av.open(file, "w", "mp4") as container:
        silent_track, default_track = (add_track(container, "aac", 48000) for _ in range(2))
        default_track.disposition = av.stream.Disposition.default
        mux_samples(container, silent_track, 0 * ode_samples)
        mux_samples(container, default_track, ode_samples)
    assert get_pitches(transcribe_bytes(file.getvalue())) == get_pitches(ode_transcription)


@pytest.mark.parametrize("filler", ["zeros", "noise"])
@pytest.mark.parametrize(
    "encode_samples",
    [
        lambda x: encode_with_ffmpeg(x, "mp3", "mp3"),
        lambda x: encode_with_ffmpeg(x, "adts", "aac"),
        lambda x: encode_with_ffmpeg(x, "ogg", "libopus", 48000, options={"page_duration": "200000"}),
        lambda x: encode_with_libsndfile(x, "FLAC"),
    ],
    ids=["MP3", "AAC", "Ogg", "FLAC"],
)
def test_corrupt_interval_is_reported_and_later_onsets_are_preserved(
    ode_samples, ode_transcription, encode_samples, filler
):
    content = encode_samples(ode_samples)
    start, size = len(content) // 4, len(content) // 20
    corrupt_bytes = bytes(size) if filler == "zeros" else np.random.default_rng(1).bytes(size)
    corrupt_content = content[:start] + corrupt_bytes + content[start + size :]
    with pytest.raises(TruncatedError, match=r"damaged at 1\.\d\d to [12]\.\d\d s") as exception_info:
        transcribe_bytes(corrupt_content)
    later_notes, expected = (
        [note for note in notes if note.onset > 2.9] for notes in (exception_info.value.notes, ode_transcription)
    )
    assert_onsets(later_notes, [note.onset for note in expected], expected)
    assert get_pitches(transcribe_bytes(corrupt_content, start=2.9)) == get_pitches(expected)
    with pytest.raises(TruncatedError, match="damaged at"):
        transcribe_bytes(corrupt_content, end=2.9)


@pytest.mark.parametrize("value", [1e30, -1e6, float("nan"), float("inf")])
def test_single_outlier_sample_is_reported_and_drops_no_notes(ode_samples, ode_transcription, value):
    content = bytearray(encode_with_libsndfile(ode_samples, "WAV", 16000, "FLOAT"))
    struct.pack_into("<f", content, content.index(b"data") + 8 + 4 * 16000, value)
    with pytest.raises(TruncatedError, match="damaged at 1.00") as exception_info:
        transcribe_bytes(content)
    assert get_pitches(exception_info.value.notes) == get_pitches(ode_transcription)


def test_float_samples_at_int16_scale_are_accepted(ode_samples, ode_transcription):
    assert get_pitches(
        transcribe_bytes(encode_with_libsndfile(ode_samples * 32768, "WAV", 16000, "FLOAT"))
    ) == get_pitches(ode_transcription)


def test_wav_samples_resembling_chunk_header_are_decoded(ode_samples, ode_transcription):
    content = bytearray(encode_with_libsndfile(ode_samples, "WAV", 16000, "FLOAT"))
    start = content.index(b"data") + 8
    content[start - 4 : start] = struct.pack("<I", 64000)
    content[start + 64000 : start + 64004] = b"LIS0"
    assert get_pitches(transcribe_bytes(content)) == get_pitches(ode_transcription)


def test_directory_input_accepts_common_containers_and_lists_skipped_files(tmp_path, ode_samples, capsys):
    encodings = {
        "a.m4v": ("mp4", "aac"),
        "b.avi": ("avi", "mp3"),
        "c.mka": ("matroska", "flac"),
        "d.m4b": ("mp4", "aac"),
    }
    for name, encoding in encodings.items():
        (tmp_path / name).write_bytes(encode_with_ffmpeg(ode_samples, *encoding))
    (tmp_path / "e.logicx").touch()
    os.mkfifo(tmp_path / "f.wav")
    command = ["transcribe", str(tmp_path), "--out-dir", str(tmp_path), "--format", "wav", "--force"]
    for _ in range(2):  # the second run must not treat the first run's rendered WAV files as inputs
        assert main(command) == 0
        (skip_message,) = capsys.readouterr().err.splitlines()
        assert skip_message.endswith(f"{tmp_path / 'e.logicx'}, {tmp_path / 'f.wav'}")
    assert sorted(path.name for path in tmp_path.glob("*.notes.*")) == [f"{name}.notes.wav" for name in "abcd"]
