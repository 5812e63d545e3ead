import csv
import json
import subprocess
import sys
from pathlib import Path

import pytest

import trackmetrics as tm
from tests.logs.test_log_to import make_counted_batch
from tests.logs.test_replay import delete_steps, log_epochs
from tests.trackers import get_mlflow_uri, open_tracker
from trackmetrics.cli import main


@pytest.fixture
def directory(tmp_path):
    metrics = tm.binary_metrics(tm.functional.binary_recall(), **{"=1+1\x1b[2J": tm.functional.binary_auroc()})
    for batch in (make_counted_batch(40, 50, 10, 50), make_counted_batch(20, 90, 30, 10)):
        metrics.update(*batch)
        metrics.log_to(tmp_path / "log", phase="train")
    metrics.log_to(tmp_path / "log", phase="train", epoch_end=True, figures=False)
    metrics.reset().update([0.9], [1])
    metrics.log_to(tmp_path / "log", phase="train")
    return str(tmp_path / "log")


def test_the_installed_command_prints_a_table(directory):
    command = [str(Path(sys.executable).with_name("trackmetrics")), "replay", directory, "--batch-mean"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True)
    assert [line.split()[:3] for line in done.stdout.splitlines()[2:4]] == [
        ["0", "0.5", "(0.555556)"],
        ["1", "(partial)", "1"],
    ]
    assert "\x1b" not in done.stdout and "reaches step 3" in done.stderr


def test_json_and_csv(directory, capsys):
    assert main(["replay", directory, "--json", "--epoch", "0", "--batch-mean"]) == 0
    row = {"phase": "train", "epoch": 0, "metric": "recall", "value": 0.5, "batch_mean": pytest.approx(5 / 9)}
    assert json.loads(capsys.readouterr().out)[0] == row | {"partial": False}
    assert main(["replay", directory, "--csv"]) == 0
    rows = list(csv.DictReader(capsys.readouterr().out.splitlines()))
    assert [(row["epoch"], row["metric"][:2]) for row in rows] == [("0", "re"), ("0", "'="), ("1", "re")]
    assert main(["replay", directory, directory, "--json", "--steps", "2", "3"]) == 0
    assert json.loads(capsys.readouterr().out)[0]["value"] == 21 / 31


def test_a_gap_fails_its_epoch_and_shows_the_others(tmp_path, capsys):
    log_epochs(tmp_path)
    delete_steps(tmp_path, {2})
    assert main(["replay", str(tmp_path), "--json"]) == 1
    printed = capsys.readouterr()
    assert {row["epoch"] for row in json.loads(printed.out)} == {1}
    assert "missing between steps 1 and 3" in printed.err


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["replay", "{}/nowhere"], "does not exist"),
        (["replay", "{}", "--phase", "test"], "its phases are ['train']"),
        (["push", "{}", "elsewhere"], "mlflow:RUN_ID"),
    ],
)
def test_a_mistake_is_a_message(directory, arguments, words, capsys):
    assert main([argument.format(directory) for argument in arguments]) == 1
    assert words in capsys.readouterr().err


@pytest.mark.parametrize("name", ["tensorboard", "mlflow"])
def test_pushing_twice_duplicates_nothing(directory, name, tmp_path, capsys):
    tracker = open_tracker(name, tmp_path)
    target = (
        [f"tensorboard:{tracker.source}"]
        if name == "tensorboard"
        else [f"mlflow:{tracker.run_id}", "--tracking-uri", get_mlflow_uri()]
    )
    assert main(["push", directory, *target]) == main(["push", directory, *target]) == 0
    printed = capsys.readouterr()
    assert "#] 4/4" in printed.err and printed.out.endswith("Nothing new to deliver.\n")
    assert tracker.sum_terms("terms/train/recall/den") == 121
    assert tm.replay(tracker.source, epoch=0).recall == 0.5


def test_push_to_wandb(directory, tmp_path, monkeypatch):
    program = [sys.executable, "-m", "trackmetrics", "push", directory, "wandb:digits/abc123"]
    monkeypatch.setenv("WANDB_DIR", str(tmp_path))
    subprocess.run(program, timeout=120, check=True)
    (run,) = (tmp_path / "wandb").glob("offline-run-*abc123")
    assert tm.replay(run, epoch=0).recall == 0.5


def test_an_mlflow_run_needs_a_tracking_uri(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("mlflow.is_tracking_uri_set", lambda: False)
    assert main(["replay", "mlflow:abc"]) == 1
    assert "--tracking-uri" in capsys.readouterr().err
    assert not list(tmp_path.iterdir())
