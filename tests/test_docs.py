"""The examples in the README and the manual, and the example programs, run as written."""

import re
import runpy
import shlex
import shutil
import sys
from pathlib import Path

import pytest
from conftest import CHORDS_PATH, ODE_PATH, ROOT, get_pitches, set_graph_optimizer_enabled

import keras_notes as kn
from keras_notes.cli import main

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
HIGH_F1 = r"(1\.0|0\.9\d*)"
# For each page, a regular expression for what its code prints. The values are those of the example clips' labels.
COMMAND_OUTPUTS = {
    "README.md": rf'ode_to_joy.mid(?s:.*)polyphonic(?s:.*)arpeggio.svg(?s:.*)"note_f1": {HIGH_F1}',
    "fine-tuning.md": rf"note_f1.*{HIGH_F1}(?s:.*)cadence.mid",
    "first-robot.md": rf'"note_f1": {HIGH_F1}(?s:.*)robot.tflite(?s:.*)"note_f1": {HIGH_F1}',
    "first-score.md": r"166 beats a minute, 4/4, C major(?s:.*)15 right",
    "following.md": r"15 right",
    "notation.md": rf'4/4, C major(?s:.*)"note_f1": {HIGH_F1}',
    "robots.md": r"robot.onnx",
}
PYTHON_OUTPUTS = {
    "README.md": r"^E5 0\.(29|30)(?s:.*)<2[0-2] notes: .*A1 C#2 E2 A2 C#3 E3 A3",
    "api.md": rf"^[A-G]#?[0-2] \d{{4}}\.\d+\n{HIGH_F1}\n$",
    "data.md": rf"^{HIGH_F1}\n$",
    "onnx.md": r"^320\n320\n$",
    "fine-tuning.md": rf"Epoch 2/2(?s:.*)val_onset_f1: {HIGH_F1}",
    "following.md": r"^4 [2-4]\.\d+ 1[5-7]\d\.",
    "live.md": r"note_on 1\.6\d* 45\n(?s:.*)note_off [12]\.\d* 45\n(?s:.*)note_on 2\.[23]\d* 57\n",
    "notation.md": r"^(83\.\d 2/4|16[67]\.\d 4/4) C major \[0\.[23]",
}


def read_code_blocks(page, language):
    return "".join(re.findall(rf"```{language}\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL))


def list_pages(language):
    """Return the pages with code in `language`. Those that need TensorFlow are marked `full`."""
    return [
        pytest.param(page, id=page.name, marks=[pytest.mark.full] * bool(re.search("zoo.load|finetune|export", code)))
        for page in PAGES
        if (code := read_code_blocks(page, language))
    ]


@pytest.fixture(scope="module", autouse=True)
def _enable_graph_optimizer():
    set_graph_optimizer_enabled(True)
    yield
    set_graph_optimizer_enabled(False)


@pytest.fixture(autouse=True)
def _copy_examples(tmp_path, monkeypatch):
    for directory in ("clips", "chords", "scores"):
        shutil.copytree(ROOT / "examples" / directory, tmp_path / "examples" / directory)
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def finetune_results():
    """The output directory and the stdout of each `finetune` command that has run, by its arguments."""
    return {}


@pytest.fixture
def run_command(finetune_results, capsys):
    """Return a function that runs a command and returns its stdout. It replays a `finetune` that another page ran."""

    def run_with_cache(*arguments):
        if arguments in finetune_results:
            output_directory, stdout = finetune_results[arguments]
            shutil.copytree(output_directory, arguments[arguments.index("--out") + 1])
            return stdout
        assert main(list(arguments)) == 0
        stdout = capsys.readouterr().out
        if arguments[0] == "finetune":
            finetune_results[arguments] = Path(arguments[arguments.index("--out") + 1]).resolve(), stdout
        return stdout

    return run_with_cache


@pytest.mark.parametrize("page", list_pages("sh"))
def test_commands(page, tmp_path, run_command):
    commands = re.findall(r"(?:^|&& uv run )keras-notes (.*)", read_code_blocks(page, "sh"), re.MULTILINE)
    stdout = "".join(run_command(*shlex.split(command, comments=True)) for command in commands)
    assert re.search(COMMAND_OUTPUTS[page.name], stdout)
    for clip_path in (ODE_PATH, CHORDS_PATH):
        expected = sorted(get_pitches(kn.Notes.load(clip_path.with_suffix(".notes.csv"))))
        for path in tmp_path.glob(f"{clip_path.stem}.mid"):
            assert sorted(get_pitches(kn.Notes.load(path))) == expected


@pytest.mark.parametrize("page", list_pages("python"))
def test_python(page, capsys):
    exec(read_code_blocks(page, "python"), {})
    assert re.search(PYTHON_OUTPUTS[page.name], capsys.readouterr().out)


def test_relative_links_resolve():
    for page in [*PAGES, *ROOT.glob("zoo/*/README.md"), ROOT / "examples/README.md"]:
        for link in re.findall(r"\]\(([^)#:]+)[#)]", page.read_text(encoding="utf-8")):
            assert (page.parent / link).exists(), (page, link)


def test_the_live_example(capsys):
    runpy.run_path(str(ROOT / "examples/live.py"))
    assert "note_on 76" in capsys.readouterr().out


@pytest.mark.full
def test_the_custom_model_example(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["own_model.py", "3"])
    runpy.run_path(str(ROOT / "examples/own_model.py"))
    assert " notes" in capsys.readouterr().out.splitlines()[-1]
    assert (tmp_path / "own_model.onnx").exists()
