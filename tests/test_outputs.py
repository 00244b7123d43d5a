"""Output names in a batch, concurrent runs to one output, and the staging directory."""

import errno
import os
import shutil
from pathlib import Path

import pytest
import soundfile
from conftest import MODEL_NAME, ODE_PATH, get_pitches

import keras_notes as kn
from keras_notes.cli import main, outputs
from keras_notes.cli.parser import build_parser
from keras_notes.core import files, registry
from keras_notes.errors import OutputError


@pytest.fixture(autouse=True)
def _change_to_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_recordings_with_the_same_stem_are_all_transcribed(ode_samples, ode_labels):
    Path("takes").mkdir()
    note_counts = {"take.mp3": 2, "take.ogg": 3, "other.wav": 1}
    for name, count in note_counts.items():
        soundfile.write(f"takes/{name}", ode_samples[: int(16000 * (ode_labels[count].onset - 0.05))], 16000)
    assert main(["transcribe", "takes", "--model", MODEL_NAME, "--format", "csv", "--out-dir", "out"]) == 0
    assert {path.name: get_pitches(kn.Notes.load(path)) for path in Path("out").iterdir()} == {
        "take.mp3.notes.csv": get_pitches(ode_labels[:2]),
        "take.ogg.notes.csv": get_pitches(ode_labels[:3]),
        "other.notes.csv": get_pitches(ode_labels[:1]),
    }


@pytest.mark.parametrize(
    ("command", "inputs", "expected_stems"),
    [
        ("transcribe", ["a/x/take.wav", "a/y/take.wav", "a/y/b.wav"], ["x/take", "y/take", "b"]),
        ("transcribe", ["a/take.wav", "a/take.ogg", "take.wav"], ["a/take.wav", "a/take.ogg", "take"]),
        ("transcribe", ["take.mp3", "take.ogg", "take.mp3.wav"], ["take.mp3-2", "take.ogg", "take.mp3"]),
        ("transcribe", ["\xe9.wav", "E\u0301.WAV"], ["\xe9.wav", "E\u0301.WAV-2"]),
        ("transcribe", ["take.wav", "a/../take.wav"], ["take"]),
        ("convert", ["song.mxl", "song.notes.csv"], ["song.mxl", "song.csv"]),
    ],
)
def test_colliding_inputs_get_distinct_output_names(command, inputs, expected_stems):
    arguments = build_parser().parse_args([command, *inputs, "--format", "mid"])
    plan = outputs.plan_outputs(arguments, from_notes=command == "convert")
    assert list(plan.values()) == [[Path(f"{stem}.mid")] for stem in expected_stems]


@pytest.mark.parametrize(("options", "exit_code"), [([], 1), (["--force"], 0)])
def test_output_that_appears_during_a_run_is_replaced_only_with_force(monkeypatch, capsys, options, exit_code):
    save_notes = outputs.save_notes

    def save_after_other_run(*arguments):
        Path("take.csv").write_text("other run")
        return save_notes(*arguments)

    monkeypatch.setattr(outputs, "save_notes", save_after_other_run)
    assert main(["transcribe", str(ODE_PATH), "--model", MODEL_NAME, "-o", "take.csv", *options]) == exit_code
    assert (Path("take.csv").read_text() == "other run") == ("--force" in capsys.readouterr().err) == bool(exit_code)
    assert os.listdir() == ["take.csv"]


@pytest.mark.parametrize("kind", ["file", "file without hard links", "directory", "existing empty directory"])
def test_only_the_first_writer_of_a_reserved_path_succeeds(monkeypatch, kind):
    def raise_unsupported(*_):
        raise OSError(errno.EPERM, "Operation not permitted")

    def write_content(path, text):
        file = path / "index.html" if "directory" in kind else path
        file.parent.mkdir(exist_ok=True)
        file.write_text(text)

    if kind == "existing empty directory":
        Path("out").mkdir()
    if kind == "file without hard links":
        monkeypatch.setattr(Path, "hardlink_to", raise_unsupported)
    monkeypatch.setattr(files, "check_path_unused", lambda *_: None)  # both runs pass every non-atomic check
    with files.track_reservations():
        files.reserve_path("out", "use --force")
        with pytest.raises(OutputError, match="out already exists; use --force"), files.write_atomically("out") as late:
            write_content(late, "second")
            with files.write_atomically("out") as early:
                write_content(early, "first")
    assert [path.read_text() for path in Path().rglob("*") if path.is_file()] == ["first"]


@pytest.mark.parametrize(
    "command", [["listen", "--save"], ["finetune", "clips", "--out"], ["train", MODEL_NAME, "--out"]]
)
def test_long_command_fails_at_its_start_if_another_run_holds_its_output(command, capsys):
    with files.lock_output(Path("take.mid").absolute()):
        assert main([*command, "take.mid"]) == 1
    assert "take.mid is the output of another running command" in capsys.readouterr().err
    with files.lock_output("take.mid"):
        assert os.listdir() == []


def test_staging_directory_is_created_with_the_default_mode(monkeypatch):
    """On Windows, mode 0o700 gives a directory an owner-only ACL, which its files keep when they are moved."""
    modes, mkdir = [], os.mkdir
    monkeypatch.setattr(os, "mkdir", lambda path, mode: (modes.append(mode), mkdir(path, mode)))
    files.write_json("out.json", {})
    assert modes == [0o777]


def test_name_of_both_a_zoo_model_and_a_model_directory_is_rejected(capsys):
    zoo_directory = registry.ZOO_DIRECTORY
    for name in ("polyphonic", "notation"):
        shutil.copytree(zoo_directory / MODEL_NAME, name)
    assert main(["transcribe", str(ODE_PATH), "--model", "polyphonic"]) == 1
    assert "write ./polyphonic for the directory, or zoo://polyphonic for" in capsys.readouterr().err
    with pytest.raises(kn.errors.ModelError, match="both a zoo name and a model directory"):
        kn.zoo.load("notation")

    def has_frequency(**options):
        return kn.transcribe(ODE_PATH, end=1, **options)[0].frequency is not None

    assert has_frequency() and has_frequency(model="zoo://polyphonic")
    assert not has_frequency(model="./polyphonic") and not has_frequency(model=Path("notation"))
    os.chdir(zoo_directory)
    assert has_frequency(model="polyphonic")
