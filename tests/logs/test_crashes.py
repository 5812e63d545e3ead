"""Kills a training process at seeded random moments, and resumes it from its last checkpoint.

``KILL_COUNT=200 pytest tests/logs/test_crashes.py`` runs the long version.
"""

import os
import random
import shutil
import signal
import threading
from collections import Counter
from pathlib import Path

import pytest
import torch
import wandb
from mlflow import MlflowClient
from torch.utils.tensorboard import SummaryWriter

import trackmetrics as tm
from tests import trackers
from tests.helpers import assert_close, compute_expected_defaults, generate_batch, make_metrics
from tests.processes import run_in_fork
from trackmetrics.functional.results import nest_results
from trackmetrics.history.evaluation import decode_segments, evaluate_sources
from trackmetrics.history.index import LedgerIndex
from trackmetrics.history.selection import Selector
from trackmetrics.sinks import wandb_files
from trackmetrics.sinks.sources import open_ledger

KILL_COUNT = int(os.environ.get("KILL_COUNT", "6"))
EPOCH_LENGTH, CHECKPOINT_INTERVAL, BATCH_SIZE, MAX_STEPS_BEFORE_KILL = 10, 7, 8, 16


def generate_step_batch(attempt, step):
    """Each attempt has other data, so a repeated step that is counted shows in the values."""
    return generate_batch("multiclass", BATCH_SIZE, seed=100_000 * attempt + step)


def kill_self(signal_number, includes_children):
    """W&B's service is a child in another process group. It either dies too, as on pre-emption, or survives."""
    for file in Path("/proc/self/task").glob("*/children") if includes_children else ():
        for process_id in file.read_text().split():
            os.kill(int(process_id), signal.SIGKILL)
    os.kill(os.getpid(), signal_number)


def append_event(directory, text):
    with (directory / "events.txt").open("a") as file:
        file.write(f"{text}\n")


def train(directory, mlflow_uri, run_id, attempt, is_last):
    """Return the attempt that each step of the surviving history comes from."""
    rng, checkpoint_file = random.Random(attempt), directory / "checkpoint.pt"
    run = wandb.init(dir=directory, id=run_id, settings=wandb.Settings(console="off"))
    writer = SummaryWriter(directory / "tensorboard")
    sinks = [directory / "folder", writer, run, tm.sinks.MLflowSink(MlflowClient(mlflow_uri), run_id)]
    metrics, history = make_metrics("multiclass"), []
    if checkpoint_file.exists():
        checkpoint = torch.load(checkpoint_file, weights_only=True)
        metrics.load_state_dict(checkpoint["metrics"])
        history = checkpoint["history"]
    kill_step = len(history) + rng.randrange(MAX_STEPS_BEFORE_KILL)
    end_step = (len(history) // EPOCH_LENGTH + 5) * EPOCH_LENGTH
    for step in range(len(history), end_step):
        if step == kill_step and not is_last:
            arguments = rng.choice([signal.SIGKILL, signal.SIGTERM]), rng.random() < 0.7
            threading.Timer(rng.uniform(0, 0.03), kill_self, arguments).start()
        if step > kill_step + 10 and not is_last:
            signal.pause()
        if step % EPOCH_LENGTH == 0:
            metrics.reset()
        metrics.update(*generate_step_batch(attempt, step))
        history.append(attempt)
        is_epoch_end = (step + 1) % EPOCH_LENGTH == 0
        metrics.log_to(
            sinks, step=step, phase="train", epoch_end=is_epoch_end, figures=False, extra={"attempt": attempt}
        )
        append_event(directory, f"logged {attempt} {step}")
        if (step + 1) % CHECKPOINT_INTERVAL == 0:
            torch.save({"metrics": metrics.state_dict(), "history": history}, directory / "next.pt")
            os.replace(directory / "next.pt", checkpoint_file)
            append_event(directory, "saved")
    run.finish()
    writer.close()
    return history


def list_required_calls(directory):
    """Return the ``(step, attempt)`` of every finished call, unless only a deleted write-ahead log held it."""
    required, unsaved = [], []
    for event, *numbers in map(str.split, (directory / "events.txt").read_text().splitlines()):
        if event == "logged":
            unsaved.append((int(numbers[1]), int(numbers[0])))
        else:
            required, unsaved = required + unsaved * (event == "saved"), []
    return required + unsaved


class ResumedWandb(trackers.Wandb):
    """All offline files of one run."""

    def __init__(self, directory):
        self.source = directory
        files = sorted(directory.glob("offline-run-*/*.wandb"))
        self.records = [record for file in files for record in wandb_files.read_records(file)]


@pytest.mark.timeout(240 + 30 * KILL_COUNT)
@pytest.mark.filterwarnings("ignore:.*attempts")  # A kill before the first checkpoint starts a new attempt.
def test_every_sink_is_exact_after_kills(tmp_path, monkeypatch, mlflow_server):
    monkeypatch.setenv("TRACKMETRICS_SPILL_DIR", str(log_root := tmp_path / "wal"))
    mlflow_tracker, rng = mlflow_server.create_tracker(tmp_path), random.Random(1)
    arguments = tmp_path, mlflow_server.uri, mlflow_tracker.run_id
    for attempt in range(KILL_COUNT):
        assert run_in_fork(train, *arguments, attempt, False).exit_code in (-signal.SIGKILL, -signal.SIGTERM)
        if rng.random() < 0.3:
            shutil.rmtree(log_root, ignore_errors=True)
            append_event(tmp_path, "deleted")
    result = run_in_fork(train, *arguments, KILL_COUNT, True)
    assert result.warnings == [] and not list(log_root.iterdir())
    assert_sinks_exact(tmp_path, mlflow_tracker, result.value)


def assert_sinks_exact(directory, mlflow_tracker, history):
    batches = [generate_step_batch(attempt, step) for step, attempt in enumerate(history)]
    correct_counts = [int((scores.argmax(1) == targets).sum()) for scores, targets in batches]
    epochs = [
        compute_expected_defaults("multiclass", *map(torch.cat, zip(*batches[start : start + EPOCH_LENGTH])))
        for start in range(0, len(batches), EPOCH_LENGTH)
    ]
    for tracker in (
        trackers.Folder(directory / "folder"),
        trackers.TensorBoard(directory / "tensorboard"),
        ResumedWandb(directory / "wandb"),
        mlflow_tracker,
    ):
        name = type(tracker).__name__
        selector = Selector(LedgerIndex(open_ledger(tracker.source)), "train")  # `replay` would download it each time.
        for epoch, expected in enumerate(epochs):
            values, _ = evaluate_sources([decode_segments(selector.select(epoch, None))])
            assert_close(nest_results(values), expected, 1e-6)
        window = tm.replay(tracker.source, steps=(0, len(batches)))
        assert window.acc == sum(correct_counts) / (BATCH_SIZE * len(batches)), name
        for term, expected_values in [("num", correct_counts), ("den", [BATCH_SIZE] * len(batches))]:
            sums = Counter()
            for step, value in tracker.read_terms(f"terms/train/acc/{term}"):
                sums[step] += value
            assert sums == Counter(dict(enumerate(expected_values))), name
        calls = Counter((step, int(attempt)) for step, attempt in tracker.read_scalars("train/attempt"))
        assert set(calls.values()) == {1} and calls.keys() >= set(list_required_calls(directory)), name
        assert tracker.read_summary("train/acc/best") == pytest.approx(max(epoch["acc"] for epoch in epochs)), name
