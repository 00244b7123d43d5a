"""`pip install ./runtime`: the distribution keras-notes-runtime."""

import os
import shutil
import subprocess
import sys
import tomllib

import pytest
from conftest import ODE_PATH, ROOT, assert_same_notes

import keras_notes as kn


def read_requirements(directory):
    project = tomllib.loads((directory / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    extras = project["optional-dependencies"].values()
    requirements = [*project["dependencies"], *(requirement for extra in extras for requirement in extra)]
    return {requirement.partition(",<")[0] for requirement in requirements}  # without the upper bounds


def test_runtime_requirements_are_among_those_of_the_full_package():
    assert read_requirements(ROOT / "runtime") < read_requirements(ROOT)


@pytest.mark.full
def test_runtime_installs_from_a_git_url_and_runs_inference_within_300_mb(tmp_path):
    repository, venv = tmp_path / "source", tmp_path / "venv"
    for name in ("keras_notes", "runtime", "zoo"):
        shutil.copytree(ROOT / name, repository / name, ignore=shutil.ignore_patterns("build", "*.egg-info", "__py*"))
    git = ["git", "-C", repository, "-c", "user.name=test", "-c", "user.email=", "-c", "core.compression=0"]
    for arguments in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "test"]):
        subprocess.run([*git, *arguments], check=True, capture_output=True)
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", venv], check=True)
    scripts_directory = venv / ("Scripts" if sys.platform == "win32" else "bin")
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}

    def run_command(*command, exit_code=0, **options):
        result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, **options)
        assert result.returncode == exit_code, result.stdout + result.stderr
        return result

    pip = [sys.executable, "-m", "pip", "--python", venv]
    run_command(*pip, "install", f"keras-notes-runtime @ git+{repository.as_uri()}#subdirectory=runtime")
    run_command(*pip, "check")
    byte_count = sum(path.lstat().st_size for path in venv.rglob("*") if path.is_file())
    assert byte_count < 300e6

    command = scripts_directory / "keras-notes"
    for name in ("polyphonic", "melody"):
        run_command(command, "transcribe", ODE_PATH, "--model", name, "-o", f"{name}.mid")
        assert_same_notes(kn.Notes.load(tmp_path / f"{name}.mid"), kn.transcribe(ODE_PATH, name))
    run_command(command, "convert", "melody.mid", "-o", "score.musicxml")
    assert b'"right"' in run_command(command, "compare", ODE_PATH, "score.musicxml").stdout
    assert b"permissive" in run_command(command, "models", "--all").stdout
    listen_options = ["--stdin", "--sample-rate=48000", "--follow=melody.mid", "--save=take.mid"]
    run_command(command, "listen", *listen_options, input=bytes(9600))
    (tmp_path / "robot.tflite").touch()
    for arguments, expected_hint in [
        ([command, "transcribe", ODE_PATH, "--model", "robot.tflite"], b"./runtime[litert]"),
        ([command, "transcribe", ODE_PATH, "--model", "lstm_20"], b"the path of zoo/lstm_20"),
        ([command, "export", "piano", "--out", "a.onnx"], b"`pip install .`"),
        ([command, "finetune", ODE_PATH.parent, "--out", "tuned"], b"`pip install .`"),
        ([scripts_directory / "python", "-c", "import keras_notes as kn; kn.layers"], b"`pip install .`"),
        ([scripts_directory / "python", "-c", "import keras_notes as kn; kn.zoo.load('piano')"], b"`pip install .`"),
    ]:
        assert expected_hint in run_command(*arguments, exit_code=1).stderr


@pytest.mark.full
def test_wheel_of_the_full_package_is_under_55_mb(tmp_path):
    ignored = shutil.ignore_patterns(".*", "build", "sounds", "node_*", "__pycache__")
    source = shutil.copytree(ROOT, tmp_path / "source", ignore=ignored)
    subprocess.run([sys.executable, "-m", "pip", "wheel", "--no-deps", source], cwd=tmp_path, check=True)
    (wheel,) = tmp_path.glob("*.whl")
    assert wheel.stat().st_size < 55e6
