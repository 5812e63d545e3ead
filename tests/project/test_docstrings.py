"""The examples in docstrings run. They may use `tensor`, and the names in `trackmetrics` and `functional`."""

import doctest
import importlib
import inspect
import pkgutil

import pytest
import torch

import trackmetrics as tm

MODULES = [module.name for module in pkgutil.walk_packages(tm.__path__, "trackmetrics.") if "__" not in module.name]


def test_doctests_pass(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = vars(tm.functional) | {name: getattr(tm, name) for name in tm.__all__} | {"tensor": torch.tensor}
    results = [doctest.testmod(importlib.import_module(module), globs=names) for module in MODULES]
    assert sum(result.attempted for result in results) > 80
    assert sum(result.failed for result in results) == 0


@pytest.mark.parametrize("name", tm.__all__)
def test_public_names_have_docstrings(name):
    assert inspect.getdoc(getattr(tm, name))
