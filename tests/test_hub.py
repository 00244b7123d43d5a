"""`hf://user/name`, against a mock Hugging Face Hub server."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import huggingface_hub
import pytest
from conftest import MODEL_NAME, ODE_PATH, assert_same_notes
from huggingface_hub import constants

import keras_notes as kn
from keras_notes.cli import main
from keras_notes.core import hub, registry
from keras_notes.errors import ModelError

URL = "hf://someone/my_piano"
COMMIT_HASH = "1" * 40


@pytest.fixture
def mock_hub(tmp_path, monkeypatch):
    """Serve a zoo model plus a Python file as `URL`, and point this process's client and cache at the mock."""
    files = {path.name: path.read_bytes() for path in registry.locate_model(MODEL_NAME).iterdir()}
    files["evil.py"] = b"1 / 0"
    state = SimpleNamespace(downloaded_names=[], requests=[], is_stalled=False, error=None)
    shutdown_event = threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            state.requests.append((self.path, self.headers["User-Agent"]))
            if state.is_stalled:
                shutdown_event.wait(30)
                return
            name = self.path.partition("?")[0].rpartition("/")[2]
            if "/tree/" in self.path:
                entries = [
                    {"type": "file", "path": file_name, "size": len(content), "oid": hashlib.sha1(content).hexdigest()}
                    for file_name, content in files.items()
                ]
                body = json.dumps(entries).encode()
            elif self.path.startswith("/api/"):
                body = json.dumps(
                    {
                        "id": "someone/my_piano",
                        "sha": COMMIT_HASH,
                        "siblings": [{"rfilename": file_name} for file_name in files],
                    }
                ).encode()
            else:
                body = files.get(name, b"")
                state.downloaded_names.extend([name] * (self.command == "GET"))
            status, headers = state.error or (200, {})
            self.send_response(status)
            for header in headers.items():
                self.send_header(*header)
            self.send_header("X-Repo-Commit", COMMIT_HASH)
            self.send_header("ETag", f'"{hashlib.sha1(body).hexdigest()}"')
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body * (self.command == "GET"))

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        for name in [name for name in os.environ if name.startswith("HF_") or name.lower().endswith("_proxy")]:
            monkeypatch.delenv(name)
        endpoint = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setenv("HF_ENDPOINT", endpoint)
        monkeypatch.setenv("HF_HOME", str(tmp_path / "cache"))
        monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "0")
        settings = {
            "ENDPOINT": endpoint,
            "HUGGINGFACE_CO_URL_TEMPLATE": endpoint + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "cache/hub"),
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_TOKEN_PATH": str(tmp_path / "cache/token"),
            "HF_HUB_DISABLE_TELEMETRY": False,
            "HF_HUB_OFFLINE": False,
            "HF_HUB_ETAG_TIMEOUT": constants.DEFAULT_ETAG_TIMEOUT,
        }
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        huggingface_hub.close_session()
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield state
        hub.download_files.cache_clear()
        huggingface_hub.close_session()
        shutdown_event.set()
        server.shutdown()


def test_hub_model_is_cached_and_python_files_are_not_downloaded(mock_hub, tmp_path, ode_transcription):
    assert_same_notes(kn.transcribe(ODE_PATH, URL), ode_transcription)
    command = [sys.executable, "-m", "keras_notes", "transcribe", ODE_PATH, "--model", URL, "--out-dir", tmp_path]
    subprocess.run(command, env=os.environ | {"HF_HUB_OFFLINE": "1"}, check=True)
    assert_same_notes(kn.Notes.load(tmp_path / "ode_to_joy.mid"), ode_transcription)
    expected_names = [path.name for path in registry.locate_model(MODEL_NAME).iterdir()]
    assert sorted(mock_hub.downloaded_names) == sorted(expected_names)


def test_command_reports_a_missing_repository(mock_hub, tmp_path, capsys):
    mock_hub.error = 404, {"X-Error-Code": "RepoNotFound"}
    assert main(["transcribe", str(ODE_PATH), "--model", "hf://someone/else", "--out-dir", str(tmp_path)]) == 1
    assert "hf://someone/else can't be downloaded" in capsys.readouterr().err.splitlines()[-1]


def test_requests_carry_no_telemetry(mock_hub):
    registry.locate_model(URL)
    assert all("someone/my_piano" in path for path, _ in mock_hub.requests)
    products = {field.strip().split("/")[0] for _, user_agent in mock_hub.requests for field in user_agent.split(";")}
    assert products == {"unknown", "hf_hub", "python"}
    assert os.environ["HF_HUB_DISABLE_TELEMETRY"] == "1"  # hf_xet reads the variable


def test_stalled_hub_times_out_and_falls_back_to_the_cache(mock_hub, monkeypatch):
    directory = registry.locate_model(URL)
    hub.download_files.cache_clear()
    mock_hub.is_stalled = True
    monkeypatch.setattr(constants, "HF_HUB_DOWNLOAD_TIMEOUT", 0.2)
    assert registry.locate_model(URL) == directory
    with pytest.raises(ModelError, match="hf://someone/else can't be downloaded.*timed out"):
        registry.locate_model("hf://someone/else")


@pytest.mark.parametrize(
    ("status", "headers", "expected_reason"),
    [
        (401, {}, "401"),
        (401, {"X-Error-Code": "RepoNotFound"}, "401.*Repository Not Found.*make sure you are authenticated"),
        (401, {"X-Error-Message": "Invalid credentials in Authorization header"}, "401.*Invalid credentials"),
        (403, {"X-Error-Code": "GatedRepo"}, "403.*Cannot access gated repo"),
        (403, {"X-Error-Message": "The token lacks the read scope"}, "403 Forbidden: The token lacks the read scope"),
        (404, {"X-Error-Code": "RepoNotFound"}, "404.*Repository Not Found"),
        (404, {"X-Error-Code": "RevisionNotFound"}, "404.*Revision Not Found"),
    ],
)
def test_http_error_keeps_its_reason_on_one_line(mock_hub, status, headers, expected_reason):
    mock_hub.error = status, headers
    with pytest.raises(ModelError, match=f"^{URL} can't be downloaded.*{expected_reason}.*$") as error:
        registry.locate_model(URL)
    assert "internet connection" not in str(error.value)
