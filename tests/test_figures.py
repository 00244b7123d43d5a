"""The accuracy figures in the README and on the model cards equal those in each model's `metrics.json`."""

import json
import re

import pytest
from conftest import ROOT

MODEL_NAMES = sorted(path.parent.name for path in ROOT.glob("zoo/*/metrics.json"))


def read_metrics_file(model_name):
    return json.loads((ROOT / "zoo" / model_name / "metrics.json").read_text(encoding="utf-8"))


def read_table_rows(path, first_headings):
    """Return the rows of the Markdown tables whose header starts with `first_headings`, as dicts by heading."""
    rows = []
    for table in re.findall(r"(?:^\|.*\n)+", path.read_text(encoding="utf-8").replace("`", ""), re.MULTILINE):
        header, _, *body = ([cell.strip() for cell in line.split("|")[1:-1]] for line in table.splitlines())
        if header[: len(first_headings)] == first_headings:
            rows += [dict(zip(header, cells, strict=True)) for cells in body]
    return rows


def test_readme_table_matches_the_metrics_files():
    rows = read_table_rows(ROOT / "README.md", ["model", "test set"])
    assert rows
    for row in rows:
        expected = read_metrics_file(row["model"].split()[0])["scores"][row["test set"]][row["metric"]]
        assert float(row["ours"]) == expected, row
        peer_value = float(row["best peer"].split(",")[0])
        assert row["result"] == ("leads" if expected > peer_value else "trails" if expected < peer_value else "ties"), (
            row
        )


@pytest.mark.parametrize("model_name", MODEL_NAMES)
def test_card_matches_the_metrics_file(model_name):
    card_path, expected = ROOT / "zoo" / model_name / "README.md", read_metrics_file(model_name)
    card_metrics = {}
    for row in read_table_rows(card_path, ["set"]):
        set_name = row.pop("set")
        card_metrics.setdefault(set_name, {}).update({name: float(cell) for name, cell in row.items() if cell})
    assert card_metrics == expected["scores"]
    assert re.search(rf"\b{expected['weights']:,}\s+weights", card_path.read_text(encoding="utf-8"))
