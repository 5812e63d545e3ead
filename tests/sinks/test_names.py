import itertools
import subprocess
import sys
from pathlib import PurePosixPath

import pytest
from tensorboard.plugin_util import markdown_to_safe_html

from tests.sinks.test_every_tracker import HARD_NAMES
from trackmetrics.records import Table
from trackmetrics.sinks import mlflow, names, tables, tensorboard, wandb

KEYS = {*HARD_NAMES, *map("".join, itertools.product("aA/._@ -", repeat=4))}
SANITIZERS = [
    mlflow.sanitize_key,
    wandb.sanitize_key,
    tensorboard.sanitize_key,
    lambda key: names.get_figure_path(key, 0, 0).lower(),
]


@pytest.mark.parametrize("sanitize", SANITIZERS)
def test_sanitized_keys_collide_with_no_other_key(sanitize):
    keys = KEYS | set(map(sanitize, KEYS))
    assert len(set(map(sanitize, keys))) == len(keys)


@pytest.mark.parametrize("sanitize", SANITIZERS[:3])
def test_ordinary_keys_are_unchanged(sanitize):
    for key in ("train/cls/f1/avg", "val/recall/Golden retriever/epoch", "val/f0.5/avg", "val/猫/best_epoch"):
        assert sanitize(key) == key
    assert sanitize("terms/" + "x" * 2000 + "/num").endswith("/num")


def test_keys_are_sanitized_identically_in_another_process():
    code = "from trackmetrics.sinks.mlflow import sanitize_key; print(sanitize_key('val/fpr@95/avg'))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == mlflow.sanitize_key(
        "val/fpr@95/avg"
    )


def test_paths_stay_inside_their_directory():
    for key in KEYS:
        path = PurePosixPath(names.get_figure_path(key, 0, 0))
        assert not path.is_absolute() and ".." not in path.parts and len(str(path).encode()) < 160


def test_formula_cells_are_escaped():
    cells = ["=1+1", "'=1+1", " @x", "+1", "-1", "\t=1", "plain", -1]
    table = tables.tabulate(Table("t", ["=A1"], [[cell] for cell in cells]))
    expected = ["'=A1", "'=1+1", "''=1+1", "' @x", "'+1", "'-1", "'\\t=1", "plain", "-1"]
    assert tables.to_csv(table).splitlines() == expected


def test_tensorboard_shows_cells_as_text():
    cells = ["<b>x</b>", "*x*", "_x_", "`x`", "[x](y)", "![x](y)", "a|b", "&lt;", "best_epoch"]
    page = markdown_to_safe_html(tables.to_markdown(["name"], [[cell] for cell in cells]))
    assert page.count("<td>") == len(cells) and "best_epoch" in page
    assert not any(tag in page for tag in ("<b>", "<em>", "<code>", "<a", "<img"))
