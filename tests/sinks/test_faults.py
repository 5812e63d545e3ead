"""Delivery through failed writes, kills, forks and the exit."""

import gc
import math
import os
import resource
import shutil
import signal
import subprocess
import sys
import threading
import warnings
import weakref

import numpy as np
import pytest
import wandb
from mlflow import MlflowClient
from torch.utils.tensorboard import SummaryWriter

from tests import trackers
from tests.helpers import RecordingSink
from tests.processes import fork_and_wait, run_in_fork
from tests.sinks import samples
from tests.sinks.samples import log_steps, make_entry
from tests.trackers import NAMES, open_tracker
from trackmetrics import sinks
from trackmetrics.delivery import wal
from trackmetrics.records import Heatmap, Ratios, Report, Scalars, Summary


@pytest.fixture(autouse=True)
def log_root(tmp_path, monkeypatch):
    monkeypatch.setenv("TRACKMETRICS_SPILL_DIR", str(tmp_path / "wal"))
    return tmp_path / "wal"


class FlakySink(RecordingSink):
    error = None

    def write(self, report):
        if self.error:
            raise self.error
        super().write(report)


@pytest.mark.parametrize("name", NAMES)
def test_an_invalid_figure_affects_no_other_record(name, tmp_path):
    records = [Heatmap("bad", ["a"], np.ones((2, 3))), samples.make_image(), *samples.make_step_report(0).records]
    with pytest.warns(sinks.SinkWarning, match="'bad'") as caught, open_tracker(name, tmp_path) as tracker:
        for step in (0, 1):
            sinks.deliver(sinks.resolve(tracker.target), Report(step, "train", 0, records))
    assert [warning.category for warning in caught].count(sinks.SinkWarning) == 1
    assert tracker.sum_terms("terms/train/acc/num") == 6 and tracker.list_artifacts() == {"val/sample"}


def log_from_forked_worker(name, directory):
    with open_tracker(name, directory) as tracker:
        log_steps(tracker.target, [0])
        result = fork_and_wait(log_steps, tracker.target, range(1, 30))
    return result, tracker.read_ledger()


@pytest.mark.parametrize("name", ["folder", "tensorboard", "wandb"])
def test_a_forked_worker_warns_once_and_keeps_its_reports_for_push(name, tmp_path, log_root):
    worker, ledger = run_in_fork(log_from_forked_worker, name, tmp_path).value
    assert all(worker.value) and ["fork" in message for message in worker.warnings] == [True]
    assert ledger == [make_entry(0)]
    (log_directory,) = log_root.glob("ForkSink-*")
    assert str(log_directory) in worker.warnings[0] and sinks.push(log_directory, tmp_path / "recovered") == 29


def log_first_from_fork(name, directory):
    with open_tracker(name, directory) as tracker:
        fork_and_wait(log_steps, tracker.target, range(30))
    return tracker.sum_terms("terms/train/acc/num")


@pytest.mark.parametrize("name", ["tensorboard", "tensorboardX"])
def test_a_writer_can_first_be_used_in_a_fork(name, tmp_path):
    assert run_in_fork(log_first_from_fork, name, tmp_path).value == 90


def log_through_full_disk(name, directory):
    with open_tracker(name, directory) as tracker:
        resource.setrlimit(resource.RLIMIT_FSIZE, (5000, resource.RLIM_INFINITY))
        log_steps(tracker.target, range(200))
        sinks.deliver(
            sinks.resolve(tracker.target), Report(199, "train", 0, [Summary({"best": 1}), samples.make_image()])
        )
        sinks.flush()
        resource.setrlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY, resource.RLIM_INFINITY))
        log_steps(tracker.target, [200])
    return tracker.read_terms("terms/train/acc/num"), tracker.read_summary("best"), tracker.list_artifacts()


@pytest.mark.parametrize("name", ["folder", "tensorboard", "tensorboardX"])
def test_everything_arrives_after_a_full_disk(name, tmp_path, log_root):
    result = run_in_fork(log_through_full_disk, name, tmp_path)
    assert result.value == ([(step, 3) for step in range(201)], 1, {"val/sample"})
    assert len(result.warnings) == 2 and not list(log_root.iterdir())  # One for the sink, and one for its log.


@pytest.mark.parametrize("name", ["folder", "tensorboard", "wandb"])
def test_a_truncated_file_is_readable_up_to_the_damage(name, tmp_path):
    with open_tracker(name, tmp_path) as tracker:
        log_steps(tracker.target, range(20))
    files = [file for pattern in ("records.jsonl", "*tfevents*", "*.wandb") for file in tracker.source.rglob(pattern)]
    content = (file := max(files)).read_bytes()
    for size in range(content.rindex(b"train-19") - 150, content.rindex(b"train-19"), 7):
        for padding in (b"", bytes(5000)):
            file.write_bytes(content[:size] + padding)
            assert list(sinks.read_ledger(tracker.source))[:18] == list(map(make_entry, range(18)))


def open_target(name, directory, mlflow_run):
    if name == "wandb":
        return wandb.init(dir=directory, id=directory.name[-20:], settings=wandb.Settings(console="off"))
    return sinks.MLflowSink(MlflowClient(mlflow_run[0]), mlflow_run[1])


def log_and_kill(steps, *target):
    log_steps(open_target(*target), steps)
    os.killpg(0, signal.SIGKILL)


def log_and_finish(steps, *target):
    log_steps(open_target(*target), steps)
    wandb.finish()


def push_pending(log_root, *target):
    (log_directory,) = log_root.iterdir()
    sinks.push(log_directory, open_target(*target))
    wandb.finish()


@pytest.mark.parametrize("recovery", ["log", "push"])
@pytest.mark.parametrize("name", ["wandb", "mlflow"])
def test_reports_of_killed_processes_are_delivered_once(name, recovery, tmp_path, log_root):
    tracker = open_tracker("mlflow", tmp_path)
    target = name, tmp_path, (trackers.get_mlflow_uri(), tracker.run_id)
    run_in_fork(log_and_kill, range(200), *target)
    run_in_fork(log_and_kill, range(200, 210), *target)
    source = tmp_path / "wandb" if name == "wandb" else tracker.source
    assert set(sinks.read_ledger(source)) == set(map(make_entry, range(210)))
    step_count = 211 if recovery == "log" else 210
    run_in_fork(*((log_and_finish, [210]) if recovery == "log" else (push_pending, log_root)), *target)
    assert not list(log_root.iterdir())
    assert sorted(sinks.read_ledger(source)) == sorted(map(make_entry, range(step_count)))
    assert name == "wandb" or tracker.sum_terms("terms/train/acc/num") == 3 * step_count


def log_and_exit(uri, run_id, directory, error):
    for target in sinks.MLflowSink(MlflowClient(uri), run_id), SummaryWriter(directory):
        log_steps(target, range(50))
        sinks.deliver(sinks.resolve(target), Report(49, "val", 0, [Summary({"new": 2}), samples.make_table()]))
    if error:
        raise error


@pytest.mark.parametrize("error", [None, SystemExit(3), KeyboardInterrupt()])
def test_the_exit_delivers_pending_reports(error, tmp_path, log_root):
    with open_tracker("mlflow", tmp_path) as tracker:
        sinks.deliver(sinks.resolve(tracker.target), Report(0, "val", 0, [Summary({"old": 1})]))
    result = run_in_fork(log_and_exit, trackers.get_mlflow_uri(), tracker.run_id, tmp_path / "events", error)
    assert bool(result.exit_code) == bool(error) and not list(log_root.iterdir())
    assert tracker.sum_terms("terms/train/acc/num") == 150 and tracker.list_artifacts() == {"val/per_class"}
    assert (tracker.read_summary("old"), tracker.read_summary("new")) == (1, 2)
    assert len(tracker.read_ledger()) == len(list(sinks.read_ledger(tmp_path / "events"))) == 50


def test_an_unfinished_wandb_run_leaves_no_log_after_the_exit(tmp_path, log_root):
    program = "from tests.sinks import samples; import wandb; samples.log_steps(wandb.init(), range(5))"
    environment = os.environ | {"WANDB_DIR": str(tmp_path), "WANDB_SERVICE": ""}
    subprocess.run([sys.executable, "-c", program], env=environment, check=True, timeout=200)
    assert not list(log_root.iterdir()) and len(list(sinks.read_ledger(tmp_path / "wandb"))) == 5


def test_a_failing_sink_raises_only_keyboard_interrupt(caplog):
    sink = FlakySink()
    with warnings.catch_warnings(action="error"):
        for sink.error in (ValueError(1), ValueError(2), KeyError(3)):
            log_steps(sink, [0])
    assert len(caplog.messages) == 2 and "ValueError" in caplog.messages[0] and "KeyError" in caplog.messages[1]
    sink.error = KeyboardInterrupt()
    with pytest.raises(KeyboardInterrupt):
        log_steps(sink, [3])


@pytest.mark.parametrize("error", [OSError("down"), RuntimeError("down")])
@pytest.mark.parametrize("writable", [True, False])
def test_a_custom_sink_gets_its_backlog_in_order_on_the_callers_thread(error, writable, log_root, monkeypatch):
    monkeypatch.setattr(wal, "SEGMENT_BYTES", 1000)
    if not writable:
        log_root.write_text("a file in place of the directory")
    sink, thread_count = FlakySink(), threading.active_count()
    with pytest.warns(sinks.SinkWarning) as caught:
        for step in range(40):
            sink.error = error if 5 <= step < 35 else None
            log_steps(sink, [step])
            assert threading.active_count() <= thread_count
    assert len(caught) == (1 if writable else 2)
    assert sink.get_points("train/acc/avg") == [(step, step / 8) for step in range(40)]
    assert sink.sum_values("terms/train/acc/den") == 160


def test_a_value_that_a_sink_always_rejects_does_not_block_later_reports():
    class FiniteSink(RecordingSink):
        def write(self, report):
            if any(isinstance(record, Scalars) and math.isnan(record.values["x"]) for record in report.records):
                raise ValueError("NaN")
            super().write(report)

    sink = FiniteSink()
    with pytest.warns(sinks.SinkWarning):
        for step, value in enumerate([0.0, math.nan, 2.0, 3.0, 4.0]):
            sinks.deliver(sink, Report(step, None, 0, [Scalars({"x": value}), Ratios({"terms/x/den": 1})]))
    assert [step for step, _ in sink.get_points("x")] == [0, 2, 3, 4] and sink.sum_values("terms/x/den") == 5


@pytest.mark.parametrize("is_disk_full", [False, True])
def test_a_large_log_refuses_new_reports_only_on_a_full_disk(is_disk_full, monkeypatch):
    monkeypatch.setattr(wal, "MAX_LOG_BYTES", 2000)
    monkeypatch.setattr(wal, "MIN_FREE_BYTES", 1 << 62 if is_disk_full else 0)
    sink = FlakySink()
    sink.error = OSError("down")
    with pytest.warns(sinks.SinkWarning):
        accepted = log_steps(sink, range(30))
    sink.error = None
    sinks.flush()
    assert 0 < sum(accepted) == len(sink.reports) and all(accepted) != is_disk_full


def test_a_deleted_log_directory_does_not_stop_delivery(log_root):
    sink = FlakySink()
    sink.error = OSError("down")
    with pytest.warns(sinks.SinkWarning):
        log_steps(sink, range(3))
        shutil.rmtree(log_root)
        log_steps(sink, [3])
        sink.error = None
        log_steps(sink, [4, 5])
    assert [report.step for report in sink.reports][-2:] == [4, 5]


@pytest.mark.parametrize("has_cycle", [False, True])
def test_a_buffering_sink_is_flushed_when_it_is_freed(has_cycle, log_root):
    stored = []

    class BufferingSink(RecordingSink):
        def flush(self):
            stored.extend(self.reports)

    sink = BufferingSink()
    sink.cycle = sink if has_cycle else None
    log_steps(sink, range(3))
    reference = weakref.ref(sink)
    del sink
    if has_cycle:
        gc.collect()
    assert reference() is None and len(stored) == 3 and not list(log_root.iterdir())
