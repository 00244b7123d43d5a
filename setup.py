"""Puts the top-level zoo/ into the wheel. Everything else is in pyproject.toml."""

from setuptools import find_packages, setup

setup(
    packages=[*find_packages(include=["keras_notes*"]), "keras_notes._zoo"],
    package_dir={"keras_notes._zoo": "zoo"},
    package_data={"keras_notes": ["py.typed"], "keras_notes._zoo": ["*.json", "*/*"]},
    include_package_data=False,
)
