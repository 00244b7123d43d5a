"""examples/web in Chromium and Firefox: its notes match `kn.transcribe`, and it sends no cross-origin requests."""

import io
import json
import os
import re
import shutil
import socket
import subprocess
import threading
from contextlib import contextmanager
from dataclasses import asdict, replace
from difflib import SequenceMatcher
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import av
import numpy as np
import pytest
import soundfile
import soxr
from conftest import CHORDS_PATH, MODEL_NAME, ODE_PATH, ROOT, assert_same_notes, get_pitches
from test_pedal import PEDAL_TIMES, PEDALLED_NOTES, get_pedal_times, get_releases
from test_robot import PIANO_GRAPH_PATH, copy_piano_graph, write_48_khz_graph

import keras_notes as kn
from keras_notes.analysis.piano_detection import PianoDetector
from keras_notes.core.contour import midi_to_hz
from keras_notes.inference.piano import add_releases
from keras_notes.synthesis.composition.polyphonic import compose_piano
from keras_notes.synthesis.instruments.piano import Piano

pytestmark = pytest.mark.full

WEB_DIRECTORY = ROOT / "examples" / "web"
TIMEOUT_MILLISECONDS = 120_000
DESKTOP_VIEWPORT = {"width": 1280, "height": 720}
ENCODINGS = {  # file name -> FFmpeg's codec and muxer options
    "a.wav": ("pcm_s16le", {}),
    "rf64.wav": ("pcm_s16le", {"rf64": "always"}),
    "a.flac": ("flac", {}),
    "a.mp3": ("libmp3lame", {}),
    "a.opus": ("libopus", {}),
    "a.webm": ("libopus", {}),
    "a.m4a": ("aac", {"movflags": "faststart"}),
    "index_at_end.m4a": ("aac", {}),
}


@contextmanager
def serve_directory(directory):
    """Serve `directory` over HTTP. Yield the base URL and a list to which each request line is appended."""
    requests = []

    class Handler(SimpleHTTPRequestHandler):
        def end_headers(self):
            self.send_header("Cache-Control", "no-store")
            super().end_headers()

        def log_message(self, *_):
            requests.append(self.requestline)

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=directory)) as server:
        threading.Thread(target=server.serve_forever).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", requests
        finally:
            server.shutdown()


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    """Launch Chromium with a fake microphone that plays ODE_PATH once."""
    from playwright.sync_api import sync_playwright  # here, so that other tests run without it

    chromium = shutil.which("chromium")
    assert chromium, "chromium is not on the PATH; see .ci/install_programs"
    capture_path = tmp_path_factory.mktemp("microphone") / "ode.wav"
    soundfile.write(capture_path, np.pad(soxr.resample(*soundfile.read(ODE_PATH), 48000), 48000), 48000)
    flags = ["--use-fake-device-for-media-stream", f"--use-file-for-fake-audio-capture={capture_path}%noloop"]
    # Optimize only the hottest WebAssembly: for such short recordings, the rest costs more time than it saves.
    flags += ["--js-flags=--wasm-tiering-budget=500000000", "--disable-gpu", "--disable-quic"]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=flags)


@pytest.fixture(scope="module")
def site_directory(tmp_path_factory):
    """Build the site into a subdirectory of the document root, and return that subdirectory."""
    tmp_path = tmp_path_factory.mktemp("site")
    modules_directory = WEB_DIRECTORY / os.environ.get("WEB_NODE_MODULES", "node_modules")
    assert modules_directory.is_dir(), "run npm install in examples/web, or see .ci/install_programs"
    root = tmp_path / "repository"
    shutil.copytree(ROOT / "examples", root / "examples", ignore=shutil.ignore_patterns("node_modules", "dist"))
    (root / "examples" / "web" / "node_modules").symlink_to(modules_directory)
    (root / "zoo").symlink_to(ROOT / "zoo")
    shutil.copy(ROOT / "LICENSE", root)
    subprocess.run(["node", root / "examples/web/build.js", tmp_path / "host/notes"], check=True)
    return tmp_path / "host/notes"


@pytest.fixture(scope="module")
def shared_page(browser, site_directory):
    """Yield the page in a new context. On exit, assert that it sent only GET requests, and only to its own server."""
    with serve_directory(site_directory.parent) as (base_url, request_lines), browser.new_context() as context:
        request_urls = []
        context.set_default_timeout(TIMEOUT_MILLISECONDS)
        context.on("request", lambda request: request_urls.append(request.url))
        page = context.new_page()
        page.goto(f"{base_url}/notes/")
        yield page
    assert request_urls and all(url.removeprefix("blob:").startswith(f"{base_url}/") for url in request_urls)
    assert all(re.fullmatch(r"GET /[\w./-]* HTTP/1.1", line) for line in request_lines)


@pytest.fixture
def page(shared_page, request):
    """The shared page, whose worker keeps ONNX Runtime and its sessions. It may show an earlier test's notes."""
    failure_count, page_errors = request.session.testsfailed, []

    def record_error(web_error):
        page_errors.append(web_error.error)

    shared_page.context.on("weberror", record_error)
    shared_page.evaluate(
        """() => {
            model.length = window.zooModelCount ??= model.length;
            model.selectedIndex = 0;
            sensitivity.value = 0.5;
            sensitivity.dispatchEvent(new Event("input"));
        }"""
    )
    yield shared_page
    shared_page.context.remove_listener("weberror", record_error)
    shared_page.unroute_all()
    shared_page.context.clear_permissions()
    shared_page.set_viewport_size(DESKTOP_VIEWPORT)
    if request.session.testsfailed > failure_count:
        shared_page.reload()
    assert not page_errors


@pytest.fixture
def ode_page(page):
    """The shared page with the notes of ODE_PATH."""
    open_recording(page, ODE_PATH, MODEL_NAME)
    expect_text(page, "#status", "Found 15")
    return page


@pytest.fixture(scope="module")
def pedalled_samples():
    """PEDALLED_NOTES on a synthetic piano, at 16 kHz."""
    samples = Piano((0,), None).render(np.random.default_rng(0), PEDALLED_NOTES.array, 0, 7 * 16000)
    return (samples / abs(samples).max()).astype(np.float32)


def expect_text(page, selector, text):
    """Wait until the element contains `text`, a string or a pattern. Playwright's `expect` polls only once a second."""
    from playwright.sync_api import TimeoutError

    pattern = text.pattern if isinstance(text, re.Pattern) else re.escape(text)
    expression = "([selector, pattern]) => RegExp(pattern).test(document.querySelector(selector).textContent)"
    try:
        page.wait_for_function(expression, arg=[selector, pattern], polling=20)
    except TimeoutError:
        pytest.fail(f"expected {text!r} in {selector}, but the page shows {page.inner_text('body')!r}")


def select_model_silently(page, model_name):
    """Select a model without a change event, and clear the texts that describe the previous recording."""
    page.evaluate(
        """(name) => {
            document.querySelector("#model").value = name;
            for (const element of document.querySelectorAll("#title, #status, #error")) element.textContent = "";
        }""",
        model_name,
    )


def add_unfetched_model(page, handle_route):
    """Add the option `unfetched` to the selector, and answer the request for its file with `handle_route`."""
    page.evaluate("model.add(new Option('unfetched'))")
    page.route("**/unfetched.onnx", handle_route)


def open_recording(page, path, model_name="polyphonic"):
    select_model_silently(page, model_name)
    page.set_input_files("#recording-file", path)


def encode_recording(path, samples, codec, options):
    with av.open(path, "w", options=options) as container:
        stream = container.add_stream(codec, 16000, layout="mono")
        frame = av.AudioFrame.from_ndarray(samples[None], format="flt", layout="mono")
        frame.sample_rate, frame.pts = 16000, 0
        container.mux([*stream.encode(frame), *stream.encode(None)])
    return path


def write_video_without_audio(path):
    with av.open(path, "w") as container:
        stream = container.add_stream("libvpx-vp9", 5, width=64, height=64)
        frame = av.VideoFrame.from_ndarray(np.zeros((64, 64, 3), np.uint8))
        container.mux([*stream.encode(frame), *stream.encode(None)])
    return path


def get_roll_property(page, name):
    return page.evaluate(f"document.querySelector('#roll').{name}")


def read_result(page):
    """Return all that the page shows and offers of its current notes."""
    with page.expect_download() as download_info:
        page.click("#download-csv")
    return {
        "csv": download_info.value.path().read_text(),
        "texts": [page.text_content(f"#{name}") for name in ("title", "status", "clock", "sensitivity-value")],
        "settings": [page.input_value("#model"), page.input_value("#sensitivity")],
        "view": [get_roll_property(page, name) for name in ("scrollLeft", "scrollWidth")],
        "can_play": page.is_enabled("#play"),
    }


def download_file(page, directory, button_selector="#download"):
    expect_text(page, "#status", re.compile("^Found|^Stopped"))
    assert page.text_content("#error") == ""
    with page.expect_download() as download_info:
        page.click(button_selector)
    path = directory / download_info.value.suggested_filename
    download_info.value.save_as(path)
    return path


def end_at_releases(notes):
    """Return `notes` with their MIDI note-off times as offsets."""
    return [replace(note, offset=note.release or note.offset) for note in notes]


def assert_downloads_match_transcribe(page, directory, recording, model, **options):
    expect_text(page, "#title", recording.name)
    path, expected = download_file(page, directory), kn.transcribe(recording, model, **options)
    estimated = kn.Notes.load(path)
    assert path.name == f"{recording.stem}.mid"
    assert f"Found {len(expected)} notes" in page.text_content("#status")
    assert get_pedal_times(estimated) == pytest.approx(get_pedal_times(expected), abs=0.001)
    # Rounding to ticks can change the order within a chord.
    estimated, expected = (sorted(notes, key=lambda note: (note.pitch, note.onset)) for notes in (estimated, expected))
    assert_same_notes(end_at_releases(estimated), end_at_releases(expected))
    csv_notes = sorted(
        kn.Notes.load(download_file(page, directory, "#download-csv")), key=lambda note: (note.pitch, note.onset)
    )
    assert_same_notes(csv_notes, expected)
    assert get_releases(csv_notes) == pytest.approx(get_releases(expected), abs=0.001)
    assert [n.frequency or 0 for n in csv_notes] == pytest.approx([n.frequency or 0 for n in expected], rel=1e-3)
    assert [note.velocity for note in estimated] == pytest.approx([note.velocity for note in expected], abs=1)


def measure_pixel_fraction(page, predicate="data[i + 2] - data[i] > 60"):
    return page.evaluate(
        """async () => {
        await new Promise(requestAnimationFrame);
        const canvas = document.querySelector("canvas");
        const { data } = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
        let matchCount = 0;
        for (let i = 0; i < data.length; i += 4) matchCount += PREDICATE;
        return matchCount / (data.length / 4);
    }""".replace("PREDICATE", predicate)
    )


def test_missing_server_files_show_build_instruction_until_they_return(page, site_directory, tmp_path):
    page.reload()  # discards the worker, so this test comes first
    for name, expected_message in [
        ("cadence.flac", "cadence.flac couldn't be fetched (HTTP 404)"),
        ("models", "polyphonic.onnx couldn't be fetched (HTTP 404)"),
        ("runtime", "ONNX Runtime didn't load"),
        ("runtime/ort-wasm-simd-threaded.wasm", "ONNX Runtime didn't load"),
    ]:
        (site_directory / name).rename(tmp_path / "removed")
        try:
            select_model_silently(page, "polyphonic")
            page.click("#example")
            expect_text(page, "#error", expected_message)
        finally:
            (tmp_path / "removed").rename(site_directory / name)
        assert "npm run build" in page.text_content("#error")
        assert page.is_disabled("#download")
    assert measure_pixel_fraction(page) < 0.001
    page.click("#example")
    assert_downloads_match_transcribe(page, tmp_path, CHORDS_PATH, "polyphonic")
    assert measure_pixel_fraction(page) > 0.01


def test_every_other_model_matches_transcribe(page, tmp_path):
    names = [option.get_attribute("value") for option in page.locator("#model option").all()]
    assert names == ["polyphonic", "piano", "piano_large", "melody", "lstmp_80_20"]
    open_recording(page, CHORDS_PATH, names[1])
    expect_text(page, "#title", CHORDS_PATH.name)
    for name in names[1:]:
        page.select_option("#model", name)
        assert_downloads_match_transcribe(page, tmp_path, CHORDS_PATH, name)
        assert (measure_pixel_fraction(page, "data[i] > 190 && data[i + 1] < 40") > 0) == (name == "melody")
    page.select_option("#model", "piano")
    page.fill("#sensitivity", "0.05")
    assert page.inner_text("#sensitivity-value") == "0.05"
    assert_downloads_match_transcribe(page, tmp_path, CHORDS_PATH, "piano", sensitivity=0.05)


def test_default_model_adds_pedal_to_piano_recording_even_after_stop(page, tmp_path, pedalled_samples):
    soundfile.write(tmp_path / "piano.wav", pedalled_samples, 16000)
    open_recording(page, tmp_path / "piano.wav")
    assert_downloads_match_transcribe(page, tmp_path, tmp_path / "piano.wav", "polyphonic")
    assert get_pedal_times(kn.Notes.load(tmp_path / "piano.mid")) == pytest.approx(PEDAL_TIMES, abs=0.2)

    soundfile.write(tmp_path / "long.wav", np.tile(pedalled_samples, 80), 16000)
    open_recording(page, tmp_path / "long.wav")
    expect_text(page, "#status", re.compile(r"Transcribing: \d+ notes in ([7-9]|\d\d+)\."))
    page.click("#stop")
    assert get_pedal_times(kn.Notes.load(download_file(page, tmp_path)))[:4] == pytest.approx(PEDAL_TIMES, abs=0.2)
    assert page.text_content("#status").startswith("Stopped")


def compose_performance():
    """Return ten seeded piano passages of 8 s, with and without pedal, at a transcription's time resolution."""
    rng = np.random.default_rng(0)
    return kn.Notes(
        kn.Note(
            round(8 * index + onset, 4), round(8 * index + min(offset, 8), 4), round(pitch), 40 + int(velocity) % 60
        )
        for index in range(10)
        for onset, offset, pitch, velocity in compose_piano(rng, 7.5).to_rows()[:, :4].tolist()
        if onset >= 0
    )


@pytest.mark.parametrize("note_count", [0, 1, None])
def test_releases_and_pedals_equal_the_packages(page, note_count):
    notes = kn.Notes(list(compose_performance())[:note_count])
    expected = add_releases(notes)
    estimated = page.evaluate(
        "async (json) => (await import('./releases.js')).estimateReleases(JSON.parse(json))",
        json.dumps([asdict(note) for note in notes]),
    )
    assert [note["release"] for note in estimated["notes"]] == pytest.approx(get_releases(expected), abs=0.00011)
    assert estimated["pedals"] == [asdict(pedal) for pedal in expected.pedals]
    assert note_count is not None or len(expected.pedals) > 10


def test_piano_probability_equals_the_packages(page, pedalled_samples):
    samples = np.r_[pedalled_samples[8000:24000], np.sin(np.arange(13000) / 5, dtype=np.float32)]
    notes = kn.Notes(kn.Note(index * 0.37, index * 0.37 + 1, 21 + index * 7 % 88) for index in range(400))
    detector = PianoDetector()
    detector.push(np.tile(samples, 80))  # 145 s, so that the stride doubles twice
    probability = page.evaluate(
        """async (json) => {
            const [samples, notes] = JSON.parse(json);
            const detector = new (await import("./piano_detection.js")).PianoDetector();
            for (let i = 0; i < 80; i++) detector.push(Float32Array.from(samples));
            return detector.computeProbability(notes);
        }""",
        json.dumps([samples.tolist(), [asdict(note) for note in notes]]),
    )
    assert 0.01 < probability < 0.99
    assert probability == pytest.approx(detector.compute_probability(notes.array), abs=1e-5)


def test_piano_roll_supports_playback_seek_zoom_and_note_captions(ode_page, ode_labels):
    page = ode_page
    box, width_expression = page.locator("#roll").bounding_box(), "document.querySelector('#roll').scrollWidth"
    page.mouse.click(box["x"] + 44 + (box["width"] - 44) / 4, box["y"] + 20)  # the viewport spans 8 s
    expect_text(page, "#clock", "2.0 s")
    page.evaluate(
        "() => { const start = OscillatorNode.prototype.start; window.tones = [];"
        "OscillatorNode.prototype.start = function (at) { tones.push(this.frequency.value); start.call(this, at) } }"
    )
    page.keyboard.press("Space")
    expect_text(page, "#clock", re.compile(r"^[3-6]\."))
    assert midi_to_hz(ode_labels[6].pitch) in map(pytest.approx, page.evaluate("tones"))
    page.keyboard.press("Space")
    page.keyboard.press("ArrowRight")
    page.keyboard.press("ArrowRight")
    expect_text(page, "#caption", re.compile(r"^E4, 0\.6\d to"))

    initial_width = page.evaluate(width_expression)
    for _ in range(3):
        page.keyboard.press("+")
    assert page.evaluate(width_expression) > 2 * initial_width
    page.keyboard.down("Control")
    page.mouse.wheel(0, 2000)
    page.keyboard.up("Control")
    page.wait_for_function(f"(width) => {width_expression} == width", arg=initial_width)
    hovered_names = set()
    for y in range(0, int(box["height"]), 6):
        page.mouse.move(box["x"] + 44 + (box["width"] - 44) * 0.4 / 8, box["y"] + y)
        hovered_names.add(page.text_content("#caption")[:2])
    assert hovered_names == {"", "E4"}
    cdp_session = page.context.new_cdp_session(page)
    for event_type, offset_pixels in (("touchStart", 20), ("touchMove", 50), ("touchMove", 90)):
        points = [{"x": box["x"] + 400 + sign * offset_pixels, "y": box["y"] + 90, "id": sign + 1} for sign in (-1, 1)]
        cdp_session.send("Input.dispatchTouchEvent", {"type": event_type, "touchPoints": points})
    cdp_session.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})
    page.wait_for_function(f"(width) => {width_expression} > 2 * width", arg=initial_width)


def test_view_is_kept_for_new_settings_and_reset_for_new_recording(ode_page):
    page, initial_width = ode_page, get_roll_property(ode_page, "scrollWidth")
    page.click("#roll")
    for key in ["+", "+", "+", "+", "PageDown"]:
        page.keyboard.press(key)
    expected = read_result(page)
    assert expected["view"][0] > 500
    for change_setting in [partial(page.fill, "#sensitivity", "0.6"), partial(page.select_option, "#model", "melody")]:
        change_setting()
        expect_text(page, "#status", "Found")
        assert read_result(page)["view"] == expected["view"]
        assert page.text_content("#clock") == expected["texts"][2] != "0.0 s"
    open_recording(page, ODE_PATH, MODEL_NAME)
    expect_text(page, "#status", "Found")
    assert read_result(page)["view"] == [0, initial_width]
    expect_text(page, "#clock", "0.0 s")


def test_playback_scrolls_the_view_until_the_user_scrolls(ode_page):
    page = ode_page
    page.focus("#roll")
    for key in [*"++++++", "End", "Space"]:  # the viewport spans 1 s
        page.keyboard.press(key)
    expect_text(page, "#clock", re.compile(r"^[1-6]\.[5-9]"))
    assert 0 < get_roll_property(page, "scrollLeft") < get_roll_property(page, "scrollWidth - 1300")
    for key in ["End", "Home"]:
        page.keyboard.press(key)
        scroll_left = get_roll_property(page, "scrollLeft")
        page.wait_for_timeout(600)
        assert get_roll_property(page, "scrollLeft") == scroll_left
    assert (scroll_left, page.text_content("#play")) == (0, "Pause")
    page.keyboard.press("Space")


@pytest.mark.parametrize("width", [320, 390, 641])
def test_caption_fits_on_one_line_and_overlaps_no_control(page, width):
    if page.text_content("#title") != ODE_PATH.name:
        open_recording(page, ODE_PATH, MODEL_NAME)
    expect_text(page, "#status", "Found")
    page.mouse.move(0, 0)  # a pointer that leaves the roll on a resize clears the caption
    page.set_viewport_size({"width": width, "height": 700})
    page.locator("#roll").blur()
    roll_box = page.locator("#roll").bounding_box()
    page.press("#roll", "ArrowRight")
    expect_text(page, "#caption", " to ")
    (text_box,), *control_boxes = page.evaluate(
        """() => {
            const range = new Range();
            range.selectNodeContents(document.querySelector("#caption"));
            const controls = document.querySelectorAll(".transport > :not(#caption), #roll");
            return [[...range.getClientRects()], ...[...controls].map((element) => element.getBoundingClientRect())];
        }"""
    )
    for box in control_boxes:
        overlap_width = min(box["right"], text_box["right"]) - max(box["left"], text_box["left"])
        assert min(overlap_width, min(box["bottom"], text_box["bottom"]) - max(box["top"], text_box["top"])) <= 0
    assert page.locator("#play").bounding_box()["y"] == page.locator("#zoom-in").bounding_box()["y"]
    assert page.locator("#roll").bounding_box()["height"] == roll_box["height"]
    assert page.evaluate("document.documentElement.scrollWidth") == width


def test_custom_model_uses_timing_from_metadata(page, tmp_path):
    model = write_48_khz_graph(tmp_path / "mine.onnx")
    recording = tmp_path / "cut_while_sounding.wav"
    soundfile.write(recording, soundfile.read(CHORDS_PATH)[0][:40_123].repeat(3), 48000)
    page.set_input_files("#model-file", model)
    page.set_input_files("#recording-file", recording)
    assert_downloads_match_transcribe(page, tmp_path, recording, model)


def test_sensitivity_applies_to_graph_of_earlier_release(ode_page, tmp_path):
    page, model = ode_page, ROOT / "tests/format_2/late_onset/model.onnx"
    page.set_input_files("#model-file", model)
    expect_text(page, "#model", "model.onnx")
    assert_downloads_match_transcribe(page, tmp_path, ODE_PATH, model)
    page.fill("#sensitivity", "0.1")
    assert_downloads_match_transcribe(page, tmp_path, ODE_PATH, model, sensitivity=0.1)


def test_channels_in_opposite_phase_do_not_cancel(page, tmp_path):
    samples, sample_rate = soundfile.read(CHORDS_PATH)
    soundfile.write(tmp_path / "miswired.wav", np.c_[samples, -samples], sample_rate)
    page.set_input_files("#recording-file", tmp_path / "miswired.wav")
    assert_downloads_match_transcribe(page, tmp_path, tmp_path / "miswired.wav", "polyphonic")


def test_dropped_stereo_file_is_downmixed_and_resampled_and_its_name_is_escaped(
    page, tmp_path, ode_samples, ode_transcription
):
    right_channel = soxr.resample(ode_samples, 16000, 44100)
    soundfile.write(tmp_path / "stereo.flac", np.stack([0 * right_channel, right_channel], axis=1), 44100)
    name = "<img src=x> <b>ode.flac"
    select_model_silently(page, MODEL_NAME)
    page.evaluate(
        """([name, hex]) => {
            const dataTransfer = new DataTransfer();
            dataTransfer.items.add(new File([Uint8Array.from(hex.match(/../g), (pair) => parseInt(pair, 16))], name));
            document.body.dispatchEvent(new DragEvent("drop", { dataTransfer, bubbles: true }));
        }""",
        [name, (tmp_path / "stereo.flac").read_bytes().hex()],
    )
    expect_text(page, "#title", name)
    estimated = kn.Notes.load(download_file(page, tmp_path))
    assert get_pitches(estimated) == get_pitches(ode_transcription)
    assert [note.onset for note in estimated] == pytest.approx([note.onset for note in ode_transcription], abs=0.005)
    assert page.text_content("#title") == name


def test_microphone_recording_continues_through_setting_changes_and_failures(page, tmp_path, ode_transcription):
    page.context.grant_permissions(["microphone"])
    select_model_silently(page, MODEL_NAME)
    page.click("#microphone")
    expect_text(page, "#status", re.compile(r"Listening: \d+ notes"))
    add_unfetched_model(page, lambda route: route.abort())
    page.select_option("#model", "unfetched")
    expect_text(page, "#error", "unfetched.onnx couldn't be fetched")
    assert page.input_value("#model") == MODEL_NAME
    page.fill("#sensitivity", "0.55")
    expect_text(page, "#status", re.compile(r"Listening: \d+ notes in ([4-9]|\d\d+)\."))
    page.select_option("#model", "piano")
    expect_text(page, "#status", re.compile(r"Listening: \d+ notes in ([89]|\d\d+)\."))
    page.click("#stop")
    expect_text(page, "#status", "Found")
    with page.expect_event("dialog") as dialog_info:
        page.set_input_files("#recording-file", CHORDS_PATH)
    dialog_info.value.dismiss()
    assert page.text_content("#title") == "microphone"
    audio_path = download_file(page, tmp_path, "#download-audio")
    assert len(kn.transcribe(audio_path)) > 10
    estimated = get_pitches(kn.Notes.load(download_file(page, tmp_path)))
    assert estimated == get_pitches(kn.transcribe(audio_path, "piano", sensitivity=0.55))
    assert None not in get_releases(kn.Notes.load(download_file(page, tmp_path, "#download-csv")))
    # Under CPU load, the fake device may drop samples, which can insert or delete a note.
    assert SequenceMatcher(None, estimated, get_pitches(ode_transcription)).ratio() > 0.8


def test_refused_or_muted_microphone_is_reported_and_keeps_notes(ode_page):
    page, expected = ode_page, read_result(ode_page)
    page.click("#microphone")
    expect_text(page, "#error", "The microphone wasn't allowed")
    assert read_result(page) == expected

    page.context.grant_permissions(["microphone"])
    page.evaluate(
        """() => {
            navigator.mediaDevices.getUserMedia = async (constraints) => {
                delete navigator.mediaDevices.getUserMedia;
                const stream = await navigator.mediaDevices.getUserMedia(constraints);
                (window.mutedTrack = stream.getTracks()[0]).enabled = false;
                return stream;
            };
        }"""
    )
    page.click("#microphone")
    expect_text(page, "#warning", "The microphone is silent. Unmute it")
    page.click("#stop")
    expect_text(page, "#error", "The microphone was silent")
    assert read_result(page) == expected
    assert page.evaluate("mutedTrack.readyState") == "ended"


def test_running_transcription_can_be_stopped_or_replaced(page, tmp_path, ode_samples):
    soundfile.write(tmp_path / "long.wav", np.tile(ode_samples, 96), 16000)
    progress_pattern = re.compile(r"Transcribing: \d\d+ notes")
    open_recording(page, tmp_path / "long.wav")
    expect_text(page, "#status", progress_pattern)
    page.click("#stop")
    notes = kn.Notes.load(download_file(page, tmp_path))
    match = re.fullmatch(rf"Stopped at (\d+) of 612 s, with {len(notes)} notes", page.text_content("#status"))
    assert 0 < notes[-1].offset < int(match[1]) + 0.02 < 600

    page.fill("#sensitivity", "0.55")
    expect_text(page, "#status", progress_pattern)
    page.select_option("#model", "piano")  # restarts the running transcription
    expect_text(page, "#status", progress_pattern)
    page.set_input_files("#recording-file", CHORDS_PATH)
    assert_downloads_match_transcribe(page, tmp_path, CHORDS_PATH, "piano", sensitivity=0.55)


def test_cancelled_or_failed_model_load_keeps_notes_and_settings(ode_page):
    page, expected = ode_page, read_result(ode_page)
    add_unfetched_model(page, lambda route: None)  # never responds
    for start_job in [
        partial(page.fill, "#sensitivity", "0.8"),
        partial(page.set_input_files, "#recording-file", CHORDS_PATH),
        partial(page.click, "#microphone"),
    ]:
        select_model_silently(page, "unfetched")
        start_job()
        expect_text(page, "#status", "Loading the model")
        page.click("#stop")
        assert page.inner_text("#warning") == "Cancelled. The previous notes are kept."
        assert read_result(page) == expected
        assert page.is_hidden("#error")
    page.route("**/unfetched.onnx", lambda route: route.abort())
    page.select_option("#model", "unfetched")
    expect_text(page, "#error", "unfetched.onnx couldn't be fetched")
    assert read_result(page) == expected


@pytest.mark.parametrize("name", ENCODINGS)
def test_truncated_file_is_reported_and_complete_file_is_not(page, tmp_path, ode_samples, name):
    path = encode_recording(tmp_path / name, ode_samples[:48000], *ENCODINGS[name])
    open_recording(page, path, MODEL_NAME)
    expect_text(page, "#status", re.compile(r"Found \d notes in 3\."))
    assert page.is_hidden("#warning") and page.is_hidden("#error")
    content = path.read_bytes()
    (tmp_path / f"cut_{name}").write_bytes(content[: len(content) * 3 // 4])
    open_recording(page, tmp_path / f"cut_{name}", MODEL_NAME)
    expect_text(page, "#status", "Found")
    if name == "index_at_end.m4a":
        assert page.inner_text("#error") == f"cut_{name} is truncated or damaged, and can't be decoded."
    else:
        assert f"cut_{name} is truncated or damaged: only its first 2." in page.inner_text("#warning")
        assert re.fullmatch(r"Found \d notes in 2\.\d s", page.text_content("#status"))


def test_stream_without_declared_length_is_not_reported_as_truncated(page, tmp_path, ode_samples):
    class Pipe(io.BytesIO):
        def seekable(self):
            return False

    for name in ["a.wav", "a.flac", "a.mp3", "a.webm"]:
        pipe = Pipe()
        pipe.name = name
        (tmp_path / name).write_bytes(encode_recording(pipe, ode_samples[:16000], *ENCODINGS[name]).getvalue())
        open_recording(page, tmp_path / name, MODEL_NAME)
        expect_text(page, "#status", "Found")
        assert page.is_hidden("#warning") and page.is_hidden("#error"), name


def test_quiet_recording_is_not_reported_as_silent(page, tmp_path, ode_samples):
    samples = np.r_[np.zeros(16000), 0.001 * ode_samples[:16000] / abs(ode_samples).max()]
    soundfile.write(tmp_path / "quiet.wav", samples, 16000, "FLOAT")
    open_recording(page, tmp_path / "quiet.wav", MODEL_NAME)
    assert_downloads_match_transcribe(page, tmp_path, tmp_path / "quiet.wav", MODEL_NAME)


def test_invalid_input_shows_error_message_and_keeps_notes(ode_page, tmp_path):
    page, expected = ode_page, read_result(ode_page)
    option_count = page.locator("#model option").count()
    soundfile.write(tmp_path / "zeros.wav", np.zeros(16000), 16000)
    soundfile.write(tmp_path / "dither.wav", np.random.default_rng(0).integers(-1, 2, 44100, np.int16), 44100)
    soundfile.write(tmp_path / "long.flac", np.zeros(3000 * 61 * 60, np.int16), 3000)
    for content, expected_message in [
        (b"words", "is text, not audio"),
        (b"", "is empty"),
        (bytes(range(256)), "has no audio track that this browser can decode"),
        ((tmp_path / "zeros.wav").read_bytes(), "is silent"),
        (write_video_without_audio(tmp_path / "video.webm").read_bytes(), "has no audio track"),
        ((tmp_path / "dither.wav").read_bytes(), "is silent"),
        ((tmp_path / "long.flac").read_bytes(), "lasts 61 minutes"),
    ]:
        page.set_input_files("#recording-file", {"name": "<b>a.wav", "mimeType": "audio/wav", "buffer": content})
        expect_text(page, "#error", f"<b>a.wav {expected_message}")
    (tmp_path / "cut.onnx").write_bytes(PIANO_GRAPH_PATH.read_bytes()[:50_000])
    (tmp_path / "empty.onnx").touch()
    for model, expected_message in [
        (copy_piano_graph(tmp_path / "lead.onnx", bins_per_key=3), "a melody graph of format 1"),
        (copy_piano_graph(tmp_path / "future.onnx", format_version=3), "its format_version is newer"),
        (tmp_path / "cut.onnx", "it is damaged"),
        (tmp_path / "empty.onnx", "it was not exported by keras-notes"),
    ]:
        page.set_input_files("#model-file", model)
        expect_text(page, "#error", f"{model.name} can't be used: {expected_message}")
    assert read_result(page) == expected
    assert page.locator("#model option").count() == option_count

    page.set_input_files("#recording-file", CHORDS_PATH)
    assert_downloads_match_transcribe(page, tmp_path, CHORDS_PATH, MODEL_NAME)


def test_firefox_transcribes_file_and_microphone_input(site_directory, audio_server, tmp_path):
    from marionette_driver import By, Wait
    from marionette_driver.marionette import Marionette

    with socket.create_server(("127.0.0.1", 0)) as probe_socket:
        port = probe_socket.getsockname()[1]
    preferences = {
        "marionette.port": port,
        "media.navigator.streams.fake": True,
        "media.navigator.permission.disabled": True,
        "javascript.options.wasm_optimizingjit": False,  # costs more time than it saves on a short recording
    }
    preferences |= {"network.proxy.type": 1, "network.proxy.http": "127.0.0.1", "network.proxy.ssl": "127.0.0.1"}
    with serve_directory(site_directory.parent) as (base_url, _):
        # Use the local server as the proxy, so that Firefox's background requests never reach the network.
        preferences |= {f"network.proxy.{scheme}_port": int(base_url.rpartition(":")[2]) for scheme in ("http", "ssl")}
        (tmp_path / "user.js").write_text(
            "".join(f"user_pref({json.dumps(k)}, {json.dumps(v)});\n" for k, v in preferences.items())
        )
        command = ["firefox-esr", "--headless", "--marionette", "--no-remote", "--profile", tmp_path]
        with subprocess.Popen(command, env=audio_server.environment) as firefox:
            try:
                driver = Marionette("127.0.0.1", port)
                driver.start_session(timeout=TIMEOUT_MILLISECONDS / 1000)
                driver.navigate(f"{base_url}/notes/")

                def click_and_wait_for_status(button_id, pattern):
                    driver.find_element(By.ID, button_id).click()
                    status, error = (driver.find_element(By.ID, name) for name in ("status", "error"))
                    Wait(driver, TIMEOUT_MILLISECONDS / 1000).until(
                        lambda _: error.text or re.search(pattern, status.text)
                    )
                    assert not error.text
                    return status.text

                note_count = len(kn.transcribe(CHORDS_PATH, "polyphonic"))
                assert f"Found {note_count} notes" in click_and_wait_for_status("example", "^Found")
                click_and_wait_for_status("microphone", r"^Listening: .* in ([2-9]|\d\d+)\.")
                # The fake microphone outputs a tone.
                assert "no notes" not in click_and_wait_for_status("stop", "^Found")
            finally:
                firefox.terminate()


def test_cross_origin_fetch_is_blocked_in_page_and_worker(ode_page, tmp_path):
    page, (worker,) = ode_page, ode_page.workers
    fetch_script = "(url) => fetch(url, { mode: 'no-cors' }).then(() => 'sent', () => 'blocked')"
    with serve_directory(tmp_path) as (other_url, request_lines):
        for scope in (page, worker):
            assert [scope.evaluate(fetch_script, url) for url in (page.url, other_url)] == ["sent", "blocked"]
    assert request_lines == []
