"""`keras-notes models` and `kn.zoo.describe`."""

import json
import re
import shutil

import pytest

import keras_notes as kn
from keras_notes.cli import main
from keras_notes.core import catalog, checksums, registry


def read_table(capsys, *options):
    """Run `models`, and return its rows by model name. Two or more spaces separate the columns."""
    assert main(["models", *options]) == 0
    header, *rows = (re.split("  +", line) for line in capsys.readouterr().out.split("\n\n")[0].splitlines())
    return {row[0]: dict(zip(header, row, strict=True)) for row in rows}


def test_default_table_compares_the_featured_models_on_the_same_sets(capsys):
    rows = read_table(capsys)
    assert [name for name in rows if name != registry.RHYTHM_MODEL] == list(registry.FEATURED_MODELS)
    for name in registry.FEATURED_MODELS:
        missing_columns = [column for column, cell in rows[name].items() if cell == "-"]
        assert missing_columns == ([] if name == "melody" else ["karaoke"]), name  # karaoke's labels are contours
    directory = registry.locate_model("piano")
    assert float(rows["piano"]["piano"]) == registry.read_metrics(directory)["scores"]["piano"]["note_f1"]
    megabytes = (directory / registry.GRAPH_FILE).stat().st_size / 1e6
    assert float(rows["piano"]["size"].removesuffix(" MB")) == pytest.approx(megabytes, abs=0.005)


def test_only_the_default_model_is_marked_as_default(capsys):
    assert main(["models"]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert [line.split()[0] for line in lines if line.endswith(" (default)")] == ["polyphonic"]


def test_all_and_json_list_every_model(capsys):
    names = list(read_table(capsys, "--all"))
    assert set(names) - {registry.RHYTHM_MODEL} == set(kn.zoo.names())
    assert main(["models", "--json"]) == 0
    assert json.loads(capsys.readouterr().out) == [kn.zoo.describe(name) for name in names]


def test_catalog_matches_the_weights_and_the_cards():
    entries = catalog.read_catalog()
    for name in registry.list_models_featured_first():
        directory, entry = registry.locate_model(name), entries.get(name, {})
        weights_sha256 = checksums.compute_sha256(directory / registry.WEIGHTS_FILE)
        assert entry.get("weights_sha256") == weights_sha256, f"run scripts/measure_zoo.py --sets DIRECTORY {name}"
        card = (directory / registry.CARD_FILE).read_text(encoding="utf-8")
        is_restricted = re.search(r"states no|research|BY-NC", card)
        assert entry["terms"] == ("restricted" if is_restricted else "permissive"), name


def test_copy_of_a_zoo_model_does_not_inherit_its_catalog_entry(tmp_path):
    description = kn.zoo.describe(shutil.copytree(registry.locate_model("piano"), tmp_path / "piano"))
    assert (description["terms"], description["speed"]) == (None, None)
    assert description["weights"] == kn.zoo.describe("piano")["weights"]
