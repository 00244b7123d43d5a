"""Builds the wheel from the parent directory's package and zoo. Everything else is in pyproject.toml."""

import re
from pathlib import Path

from setuptools import find_packages, setup

# The graphs of the papers' systems would take the installation over 300 MB.
PAPER_SYSTEM_PATTERN = r"cnn_.*|d?lstm_.*|lstmp_(?!80_20).*"
paper_systems = [path.name for path in Path("../zoo").iterdir() if re.fullmatch(PAPER_SYSTEM_PATTERN, path.name)]

setup(
    packages=[*find_packages("..", include=["keras_notes*"]), "keras_notes._zoo"],
    package_dir={"keras_notes": "../keras_notes", "keras_notes._zoo": "../zoo"},
    package_data={"keras_notes": ["py.typed"], "keras_notes._zoo": ["*.json", "*/*"]},
    exclude_package_data={"keras_notes._zoo": ["*/*.h5", *(f"{name}/*.onnx" for name in paper_systems)]},
    include_package_data=False,
)
