"""Every public docstring documents its parameters and has a passing doctest."""

import doctest
import inspect
import re
import shutil
from annotationlib import Format

import keras
import numpy as np
import pytest
import soundfile
from conftest import ROOT

import keras_notes as kn

PUBLIC_MEMBERS = {name: getattr(kn, name) for name in kn.__all__ if not inspect.ismodule(getattr(kn, name))}
for module in (kn.zoo, kn.data, kn.layers, kn.losses, kn.metrics):
    PUBLIC_MEMBERS |= {f"{module.__name__}.{name}": getattr(module, name) for name in module.__all__}


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(
            name, marks=[pytest.mark.full] * bool(re.search(r"\.fit\(|kn.finetune\(|zoo.save\(", member.__doc__))
        )
        for name, member in PUBLIC_MEMBERS.items()
    ],
)
def test_docstring_documents_parameters_and_has_passing_doctest(name, tmp_path, monkeypatch):
    member = PUBLIC_MEMBERS[name]
    if not (inspect.isclass(member) and issubclass(member, Exception)):
        for parameter in inspect.signature(member, annotation_format=Format.STRING).parameters.values():
            if parameter.kind is not parameter.VAR_KEYWORD and parameter.name != "name":
                assert re.search(rf"^\s+(\w+, )*{parameter.name}(, \w+)*: ", member.__doc__, re.MULTILINE), (
                    parameter.name
                )
    for directory in ("clips", "scores"):
        shutil.copytree(ROOT / "examples" / directory, tmp_path / "examples" / directory)
    monkeypatch.chdir(tmp_path)
    doctest_globals = {"kn": kn, "keras": keras, "np": np, "soundfile": soundfile}
    parsed_doctest = doctest.DocTestParser().get_doctest(member.__doc__, doctest_globals, name, None, 0)
    assert parsed_doctest.examples
    assert not doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(parsed_doctest).failed
