import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import soundfile
from conftest import CLIPS_DIRECTORY, MODEL_NAME, ODE_PATH, assert_same_notes

import keras_notes as kn
from keras_notes.cli import main


@pytest.fixture(autouse=True)
def _change_to_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def run_failing_command(capsys):
    """Return a function that runs a command, asserts exit code 1 and no file changes, and returns the error line."""

    def run_command(*arguments):
        original_contents = {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}
        assert main([str(argument) for argument in arguments]) == 1
        assert {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")} == original_contents
        (line,) = capsys.readouterr().err.splitlines()
        return line

    return run_command


def test_transcribe_writes_each_requested_format():
    ode_transcription = kn.transcribe(ODE_PATH)
    assert main(["transcribe", str(ODE_PATH), "--format", "mid", "--format", "csv", "--format", "json"]) == 0
    assert main(["transcribe", str(ODE_PATH), "-o", "new/take.csv"]) == 0
    for name in ("ode_to_joy.mid", "ode_to_joy.notes.csv", "ode_to_joy.json", "new/take.csv"):
        assert_same_notes(kn.Notes.load(name), ode_transcription)
    assert Path("new/take.csv").read_text().startswith("onset,offset,pitch,velocity,confidence,frequency\n")


def test_transcribe_passes_options_to_model(run_failing_command):
    options = {"start": 1.2, "end": 4, "min_pitch": "D4", "max_pitch": 65, "sensitivity": 0.7}
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    assert main(["transcribe", str(ODE_PATH), "-o", "part.json", *flags]) == 0
    assert kn.Notes.load("part.json") == kn.transcribe(ODE_PATH, **options)
    assert {note.name for note in kn.Notes.load("part.json")} == {"D4", "E4", "F4"}
    assert "from 0 to 1" in run_failing_command("transcribe", CLIPS_DIRECTORY, "--sensitivity", 50)


def test_silence_writes_empty_midi_file():
    soundfile.write("quiet take 1.2.wav", np.zeros(8000), 8000)
    assert main(["transcribe", "quiet take 1.2.wav"]) == 0
    assert len(kn.Notes.load("quiet take 1.2.mid")) == 0


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.wav", None, "No such file"),
        ("a.wav", b"", "empty"),
        ("a.flac", b"", "empty"),
        ("a.wav", b"Dear diary,\n" * 99, "audio"),
        ("a.flac", b"Dear diary,\n" * 99, "audio"),
        ("a.mp3", b"Dear diary,\n" * 99, "audio"),
        ("a.txt", b"Dear diary,\n" * 99, "audio"),
    ],
)
def test_invalid_audio_error_names_file_and_cause(run_failing_command, name, content, cause, monkeypatch):
    monkeypatch.setattr("os.process_cpu_count", lambda: 2)  # with more than one CPU, the header is read first
    if content is not None:
        Path(name).write_bytes(content)
    line = run_failing_command("transcribe", name, "--out-dir", "out")
    assert name in line
    assert cause in line


@pytest.mark.parametrize(
    "command", [["transcribe", ODE_PATH, "--model"], ["export", "--out", "a.onnx"], ["train", "--out", "run"]]
)
def test_unknown_model_error_suggests_nearest_names(run_failing_command, command):
    assert run_failing_command(*command, "lstm80").count("named 'lstm80'; nearest names: lstm_80") == 1


def test_overwriting_output_requires_force(run_failing_command):
    Path("ode_to_joy.mid").write_text("mine")
    assert "--force" in run_failing_command("transcribe", ODE_PATH, "--format", "csv", "--format", "mid")
    Path("robot.onnx").write_text("mine")
    assert "--force" in run_failing_command("export", MODEL_NAME, "--out", "robot.onnx")
    assert "already exists" in run_failing_command("train", MODEL_NAME, "--out", ".")
    assert main(["transcribe", str(ODE_PATH), "--force"]) == 0
    assert_same_notes(kn.Notes.load("ode_to_joy.mid"), kn.transcribe(ODE_PATH))


def test_directory_input_preserves_structure_and_continues_after_invalid_file(capsys):
    for directory in ("takes/monday", "takes/tuesday"):
        Path(directory).mkdir(parents=True)
        shutil.copy(ODE_PATH, f"{directory}/one.FLAC")
    Path("takes/bad.wav").touch()
    Path("takes/._one.wav").touch()
    assert main(["transcribe", "takes", "--out-dir", "out"]) == 1
    assert sorted(Path("out").rglob("*.*")) == [Path("out/monday/one.mid"), Path("out/tuesday/one.mid")]
    assert capsys.readouterr().err == f"keras-notes: {Path('takes/bad.wav')}: the file is empty\n"


def test_conflicting_output_paths_are_rejected(run_failing_command):
    shutil.copy(ODE_PATH, "ode_to_joy.wav")
    assert "use --out-dir" in run_failing_command("transcribe", CLIPS_DIRECTORY, "-o", "a.mid")
    assert "doesn't agree" in run_failing_command("transcribe", ODE_PATH, "-o", "a.mid", "--format", "csv")
    assert "must end in" in run_failing_command("transcribe", ODE_PATH, "-o", "ode_to_joy.mp3")
    assert "also an input" in run_failing_command("transcribe", "ode_to_joy.wav", "-o", "ode_to_joy.wav", "--force")


def test_notation_options_are_applied_and_validated(run_failing_command):
    assert (
        main(
            ["transcribe", str(ODE_PATH), "-o", "a.musicxml", "--key", "Bb", "--time-signature", "3/4", "--title", "<"]
        )
        == 0
    )
    assert all(fragment in Path("a.musicxml").read_text() for fragment in ("<fifths>-2<", "<beats>3<", ">&lt;<"))
    assert "tempo of 20 to 400" in run_failing_command("transcribe", CLIPS_DIRECTORY, "--tempo", "fast")
    assert "--model melody" in run_failing_command("transcribe", CLIPS_DIRECTORY, "--model", "piano", "--pitch-bends")


def test_zoo_name_takes_precedence_over_directory(run_failing_command):
    Path(MODEL_NAME).mkdir()
    assert "is not a model directory" in run_failing_command("transcribe", ODE_PATH, "--model", f"./{MODEL_NAME}")
    assert main(["transcribe", str(ODE_PATH), "--model", MODEL_NAME]) == 0


def test_evaluate_command_prints_metrics(capsys):
    assert main(["evaluate", str(CLIPS_DIRECTORY)]) == 0
    metrics = json.loads(capsys.readouterr().out)
    assert metrics["note_f1"] > 0.95
    assert metrics["recognition_rate"] > 0.9


def test_the_default_model_recognizes_95_percent_of_the_example_notes():
    assert kn.evaluate(CLIPS_DIRECTORY)["recognition_rate"] > 0.95


def test_evaluate_computes_metrics_for_external_estimates(tmp_path, capsys, monkeypatch):
    for name in ("ode_to_joy", "arpeggio"):
        kn.Notes.load(CLIPS_DIRECTORY / f"{name}.notes.csv").save(tmp_path / f"{name}.mid")
    assert main(["evaluate", str(CLIPS_DIRECTORY), "--estimates", str(tmp_path)]) == 0
    captured_output = capsys.readouterr()
    assert json.loads(captured_output.out)["note_f1"] == 0.667 and "fur_elise" in captured_output.err
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    assert main(["evaluate", str(CLIPS_DIRECTORY), "--estimates", str(tmp_path)]) == 0
    assert capsys.readouterr().out.splitlines()[1].split() == ["note_f1", "0.667"]
