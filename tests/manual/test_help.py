"""`help()` on a public name gives its arguments, its result and an example that runs."""

import doctest
import inspect
import re
from importlib import import_module
from importlib.util import find_spec

import numpy as np
import pytest
import torch

import tritonops
from tritonops.integrations import metric_learning, transformers

# The adapter is left out where its library is missing.
ADAPTERS = [import_module("tritonops.integrations.sb3")] if find_spec("stable_baselines3") else []
PUBLIC = {
    f"{module.__name__}.{name}": value
    for module in (
        tritonops,
        tritonops.nn,
        tritonops.data,
        tritonops.losses,
        metric_learning,
        transformers,
        *ADAPTERS,
    )
    for name in module.__all__
    if not inspect.ismodule(value := getattr(module, name))
}
METHODS = {
    f"{name}.{attribute}": getattr(owner, attribute)
    for name, owner in PUBLIC.items()
    if inspect.isclass(owner) and not issubclass(owner, tuple)
    for base in owner.__mro__
    if base is owner or base.__name__ in ("KeyCalls", "StateCalls")  # parts of the replay buffer
    for attribute in vars(base)
    if not attribute.startswith("_") and attribute != "extra_repr"
    if callable(getattr(owner, attribute))
}


@pytest.mark.parametrize("name", PUBLIC | METHODS)
def test_help(name, tmp_path, monkeypatch):
    value = (PUBLIC | METHODS)[name]
    text, signature = inspect.getdoc(value), inspect.signature(value)
    arguments = [each for each in signature.parameters if each not in ("self", "cls")]
    assert not [each for each in arguments if not re.search(rf"\b{each}\b", text)]
    if not inspect.isclass(value) and signature.return_annotation not in (None, "None"):
        assert "Returns:" in text
    monkeypatch.chdir(tmp_path)
    names = {"torch": torch, "np": np, "tritonops": tritonops}
    examples = doctest.DocTestParser().get_doctest(text, names, name, None, 0)
    assert examples.examples or name in METHODS
    with tritonops.backend("torch"):
        assert not doctest.DocTestRunner().run(examples).failed
