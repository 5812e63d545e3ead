"""The Python blocks of each documentation page run, and its relative links resolve."""

import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = [*ROOT.glob("*.md"), *sorted(ROOT.glob("docs/*.md"))]


def extract_python_blocks(page):
    return "\n".join(re.findall(r"^```python\n(.*?)^```$", page.read_text(), re.DOTALL | re.MULTILINE))


@pytest.mark.parametrize("page", [page for page in PAGES if extract_python_blocks(page)], ids=lambda page: page.name)
def test_python_blocks_run(page, tmp_path):
    (tmp_path / "page.py").write_text(extract_python_blocks(page))
    process = subprocess.run([sys.executable, "page.py"], cwd=tmp_path, capture_output=True, text=True, timeout=200)
    assert process.returncode == 0, process.stderr


def test_relative_links_resolve():
    links = [(page, link) for page in PAGES for link in re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text())]
    assert links
    assert [(page.name, link) for page, link in links if not (page.parent / link).exists()] == []


def test_api_reference_is_current():
    is_current = runpy.run_path(ROOT / "docs/generate_api.py")["generate_page"]() == (ROOT / "docs/api.md").read_text()
    assert is_current, "docs/api.md differs from the docstrings; run `make docs`"
