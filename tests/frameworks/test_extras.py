"""An adapter whose framework is not installed says what to install."""

import importlib
import re
import sys
import tomllib
from pathlib import Path

import pytest

EXTRAS = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]["optional-dependencies"]


@pytest.mark.parametrize(
    ("extra", "package"), [("lightning", "lightning"), ("huggingface", "transformers"), ("accelerate", "accelerate")]
)
def test_the_import_error_names_the_extra(extra, package, monkeypatch):
    adapter = f"trackmetrics.frameworks.{extra}"
    for name in [name for name in sys.modules if name.startswith((f"{package}.", adapter))]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(ImportError, match=re.escape(f"pip install 'trackmetrics[{extra}]'")):
        importlib.import_module(adapter)
    assert extra in EXTRAS
