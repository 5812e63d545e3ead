"""Logs that several processes take part in: the ranks of a job, and jobs that run at the same time."""

import os
import shutil
import signal
import time
import warnings
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
import torch.distributed.checkpoint as dcp
from mlflow import MlflowClient
from torch.utils.tensorboard import SummaryWriter

import trackmetrics as tm
from tests.logs.test_runs import get_terms, load_copy, log_steps, make_accuracy, update
from tests.processes import run_in_fork, wait_until
from tests.ranks.job import Job
from tests.trackers import Folder, open_tracker
from trackmetrics import functional as F
from trackmetrics.delivery import lifecycle
from trackmetrics.reporting import destinations


def log_and_save(rank, world_size, directory):
    with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings(action="ignore"):
        patch.setenv("TRACKMETRICS_SPILL_DIR", str(directory / "lost disk"))
        log_steps(metrics := make_accuracy(), directory / "blocked/log", range(5), 5)
    # The planner gives each replicated item to the rank that has the least to write, which then is not the first.
    dcp.save({"backbone": torch.zeros(1000), "metrics": metrics.sync()}, checkpoint_id=directory / "checkpoint")


def load_and_log(rank, world_size, directory):
    dcp.load({"metrics": (metrics := make_accuracy())}, checkpoint_id=directory / "checkpoint")
    log_steps(metrics, directory / "blocked/log", [5], 5)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("world_size", [1, 3])
def test_a_distributed_checkpoint_carries_the_writers_pending_reports(tmp_path, jobs, world_size):
    (tmp_path / "blocked").write_text("a file in place of the directory")
    with Job(2) as job:
        job.run(log_and_save, tmp_path)
    (tmp_path / "blocked").unlink()
    shutil.rmtree(tmp_path / "lost disk")
    if world_size == 1:
        load_and_log(0, 1, tmp_path)
    else:
        jobs(world_size).run(load_and_log, tmp_path)
    log = Folder(tmp_path / "blocked/log")
    assert log.read_scalars("val/acc/val") == [(step, 0.5) for step in range(6)]
    assert get_terms(log) == (50 + 5 * world_size, 100 + 10 * world_size)
    assert tm.replay(log.source, steps=(0, 5)).acc == 0.5


def log_in_lockstep(rank, world_size, directory, name, phases, metric_names):
    """The second process starts two steps after the first. Return the warnings."""
    target = SummaryWriter(directory) if name == "tensorboard" else directory
    metrics = tm.binary_metrics(getattr(F, metric_names[rank])())
    with warnings.catch_warnings(record=True, action="always") as caught:
        for turn in range(22):
            if 0 <= (step := turn - 2 * rank) < 20:
                update(metrics if step % 10 else metrics.reset(), (2, 8)[rank])
                metrics.log_to(target, step=step, phase=phases[rank], epoch_end=step % 10 == 9, figures=step == 9)
            (directory.parent / f"turn-{turn}-{rank}").touch()
            wait_until((directory.parent / f"turn-{turn}-{1 - rank}").exists, timeout=100)
        tm.flush()
    return [str(item.message) for item in caught if issubclass(item.category, RuntimeWarning)]


@pytest.fixture(scope="module")
def processes():
    with Job(2, backend=None) as job:
        yield job


@pytest.fixture(params=["folder", "tensorboard"])
def log(request, tmp_path):
    with open_tracker(request.param, tmp_path) as tracker:
        yield tracker


@pytest.mark.parametrize(
    ("phases", "metric_names", "keys"),
    [
        (["train", "val"], ["Accuracy", "Accuracy"], ["train/acc", "val/acc"]),
        (["val", "val"], ["Accuracy", "Precision"], ["val/acc", "val/precision"]),
    ],
)
def test_processes_with_other_keys_share_a_directory(processes, log, phases, metric_names, keys):
    assert processes.run(log_in_lockstep, log.source, log.source.name, phases, metric_names) == [[], []]
    for key, correct_count in zip(keys, (2, 8)):
        phase, name = key.split("/")
        assert (
            get_terms(log, key) == (20 * correct_count, 200) and log.read_summary(f"{key}/best") == correct_count / 10
        )
        with warnings.catch_warnings(action="error"):
            assert [tm.replay(log.source, phase=phase, epoch=epoch)[name] for epoch in (0, 1)] == [
                correct_count / 10
            ] * 2


def test_processes_with_the_same_keys_are_attempts_that_both_count(processes, log):
    first, (message,) = processes.run(log_in_lockstep, log.source, log.source.name, ["val"] * 2, ["Accuracy"] * 2)
    assert first == [] and "another process" in message
    assert sorted(log.read_terms("terms/val/acc/num")) == [(step, count) for step in range(20) for count in (2, 8)]
    assert [tm.replay(log.source, attempt=attempt, steps=(0, 19)).acc for attempt in (0, 1)] == [0.2, 0.8]
    with pytest.warns(RuntimeWarning, match="2 attempts"):
        assert tm.replay(log.source).acc == 0.8


def log_trial(rank, world_size, directory, logging_rank):
    if rank == logging_rank:
        log_steps(make_accuracy(), directory, range(3), 2 + rank)


def test_a_process_that_has_freed_its_container_is_superseded(processes, tmp_path):
    for rank in range(2):
        processes.run(log_trial, tmp_path, rank)
    assert get_terms(Folder(tmp_path)) == (9, 30)


def log_to_stalled_server_and_save(uri, run_id, file):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(destinations, "READ_TIMEOUT_SECONDS", 0.1)
        patch.setattr(lifecycle, "BRIEF_TIMEOUT_SECONDS", 0.1)
        log_steps(metrics := make_accuracy(), tm.sinks.MLflowSink(MlflowClient(uri), run_id), range(5), 5)
        torch.save(metrics.state_dict(), file)
    os.kill(os.getpid(), signal.SIGTERM)


def test_a_checkpoint_is_ahead_of_a_stalled_server_and_the_disk_is_lost(tmp_path, monkeypatch, mlflow_server):
    tracker, file = mlflow_server.create_tracker(tmp_path), tmp_path / "checkpoint.pt"
    monkeypatch.setenv("TRACKMETRICS_SPILL_DIR", str(tmp_path / "lost disk"))
    mlflow_server.signal(signal.SIGSTOP)
    try:
        result = run_in_fork(log_to_stalled_server_and_save, mlflow_server.uri, tracker.run_id, file)
    finally:
        mlflow_server.signal(signal.SIGCONT)
    assert result.exit_code == -signal.SIGTERM
    shutil.rmtree(tmp_path / "lost disk")
    log_steps(load_copy(torch.load(file)), tracker.target, [5], 5)
    assert tracker.read_scalars("val/acc/val") == [(step, 0.5) for step in range(6)] and get_terms(tracker) == (30, 60)


def resume_restarting_steps_from_second_rank(rank, world_size, directory, clock_skew):
    metrics = make_accuracy()
    for _ in range(3):
        time.sleep(0.3)  # An epoch takes longer than the clocks differ.
        log_steps(metrics.reset(), directory, range(2), 5)
        states, skewed_time = [None] * world_size, time.time_ns() + int(clock_skew * 1e9)
        with mock.patch("time.time_ns", return_value=skewed_time) if rank else nullcontext():
            state = metrics.sync().state_dict()
        torch.distributed.all_gather_object(states, state)
        log_steps(metrics, directory, [2], 10)
        log_steps(metrics.reset(), directory, [0], 10)
        log_steps(metrics := load_copy(states[1]), directory, [2], 5)
    log_steps(metrics.reset(), directory, range(3), 5)


@pytest.mark.parametrize("clock_skew", [-0.1, 0, 0.1])
def test_restarting_steps_resume_from_the_state_of_a_rank_that_does_not_write(tmp_path, jobs, clock_skew):
    jobs(2).run(resume_restarting_steps_from_second_rank, tmp_path, clock_skew)
    assert get_terms(Folder(tmp_path)) == (120, 240) and tm.replay(tmp_path, steps=(0, 2)).acc == 0.5
