"""Figures are drawn after `log_to` has returned, and none is lost."""

import os
import shutil
import signal
import threading

import matplotlib
import PIL.Image
import pytest
import torch

import trackmetrics as tm
from tests import trackers
from tests.helpers.data import generate_batch
from tests.processes import run_in_fork, wait_until
from tests.sinks import samples
from trackmetrics.delivery import dispatcher
from trackmetrics.records import Report
from trackmetrics.sinks import drawing, rendering
from trackmetrics.sinks.drawing_process import DrawingProcess

FIGURE_KEYS = {"val/confusion_matrix", "val/pr_curve", "val/roc_curve", "val/scores"}


@pytest.fixture
def drawing_threads(monkeypatch):
    """The threads that drew in this process. The picture is a small substitute."""
    threads, png = [], samples.make_image().png
    tm.flush()
    monkeypatch.setattr(rendering, "_cache", {})
    monkeypatch.setattr(rendering, "draw_figure", lambda figure: threads.append(threading.current_thread()) or png)
    monkeypatch.setattr(dispatcher, "SEND_INTERVAL_SECONDS", 600)
    return threads


def log_epoch(target):
    metrics = tm.binary_metrics()
    for step in range(2):
        metrics.update(*generate_batch("binary", 30, step))
        metrics.log_to(target, step=step, phase="val", epoch_end=step == 1)
    return metrics


def count_pictures(directory):
    assert not list(directory.rglob("*.part"))
    return sum(PIL.Image.open(file).format == "PNG" for file in directory.rglob("*.png"))


@pytest.mark.parametrize("name", ["folder", "tensorboard", "tensorboardX", "wandb"])
def test_log_to_and_state_dict_draw_nothing_and_a_finished_run_has_every_figure(name, tmp_path, drawing_threads):
    with trackers.open_tracker(name, tmp_path) as tracker:
        log_epoch(tracker.target).state_dict()
        assert not drawing_threads
    assert drawing_threads and threading.current_thread() not in drawing_threads
    assert tracker.list_artifacts() >= FIGURE_KEYS
    assert not list(tm.sinks.resolve(tracker.target).figure_queue.get_log_directory().glob("*"))


def test_a_directory_has_the_data_at_once_and_the_pictures_after_a_flush(tmp_path, drawing_threads):
    tracker = trackers.open_tracker("folder", tmp_path)
    log_epoch(tracker.target)
    assert tracker.list_artifacts() >= FIGURE_KEYS and not list(tmp_path.rglob("*.png"))
    tm.flush()
    assert count_pictures(tmp_path) == 4


@pytest.mark.filterwarnings("error")
def test_a_deleted_directory_is_not_created_again(tmp_path, drawing_threads):
    log_epoch(tmp_path / "run")
    shutil.rmtree(tmp_path / "run")
    tm.flush()
    assert not list(tmp_path.iterdir())


def test_a_figure_joins_the_row_of_a_wandb_user_who_passes_step(tmp_path, drawing_threads):
    with trackers.open_tracker("wandb", tmp_path) as tracker:
        for step in range(3):
            tm.sinks.deliver(sink := tm.sinks.resolve(tracker.target), samples.make_step_report(step))
            tracker.target.log({"own": step}, step=step)
            tm.sinks.deliver(sink, Report(step, "train", 0, [samples.make_heatmap(2)]))
    assert [row["_step"] for row in tracker.rows if "val/confusion_matrix._type" in row] == [0, 1, 2]


def log_and_kill(name, directory):
    dispatcher.SEND_INTERVAL_SECONDS = 600
    metrics = log_epoch(trackers.open_tracker(name, directory).target)
    torch.save(metrics.state_dict(), directory / "checkpoint")
    os.kill(os.getpid(), signal.SIGKILL)


@pytest.mark.parametrize("sources", [["log"], ["checkpoint"], ["log", "checkpoint"]], ids="+".join)
@pytest.mark.parametrize("name", ["folder", "tensorboard"])
def test_the_next_process_draws_each_pending_figure_once(name, sources, tmp_path, monkeypatch, drawing_threads):
    monkeypatch.setenv("TRACKMETRICS_SPILL_DIR", str(tmp_path / "spill"))
    assert run_in_fork(log_and_kill, name, tmp_path).exit_code == -signal.SIGKILL
    metrics = tm.binary_metrics()
    if "log" not in sources:
        shutil.rmtree(tmp_path / "spill")
    if "checkpoint" in sources:
        metrics.load_state_dict(torch.load(tmp_path / "checkpoint"))
    with trackers.open_tracker(name, tmp_path) as tracker:
        metrics.update(*generate_batch("binary", 30))
        metrics.log_to(tracker.target, step=2, phase="val")
    if name == "folder":
        assert count_pictures(tmp_path) == 4
    else:
        images = [value.tag for _, value in tracker.values if value.HasField("image")]
        assert sorted(images) == sorted(FIGURE_KEYS - {"val/scores"})
    assert not list((tmp_path / "spill").rglob("*.wal"))


def test_without_a_flush_a_child_process_draws_with_the_users_settings(tmp_path, monkeypatch, drawing_threads):
    monkeypatch.setattr(dispatcher, "SEND_INTERVAL_SECONDS", 0.01)
    figure = samples.make_heatmap(2)
    with matplotlib.rc_context({"font.family": "serif", "figure.facecolor": "yellow"}):
        tm.sinks.deliver(tm.sinks.resolve(tmp_path), Report(0, "val", 0, [figure]))
        wait_until(lambda: list(tmp_path.rglob("*.png")), timeout=120)
        expected = drawing.draw_figure(figure)
    assert [file.read_bytes() for file in tmp_path.rglob("*.png")] == [expected] != [drawing.draw_figure(figure)]
    assert not drawing_threads


def test_a_process_that_cannot_start_leaves_the_drawing_to_the_worker(tmp_path, monkeypatch, drawing_threads):
    monkeypatch.setattr(dispatcher, "SEND_INTERVAL_SECONDS", 0.01)
    monkeypatch.setattr("sys.executable", str(tmp_path / "missing"))
    monkeypatch.setattr(rendering, "_get_process", lambda parent_id: DrawingProcess())
    log_epoch(tmp_path)
    wait_until(lambda: len(list(tmp_path.rglob("*.png"))) == 4, timeout=60)
    assert len(drawing_threads) == 4
