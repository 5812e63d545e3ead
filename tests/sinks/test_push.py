import dataclasses
import os
import signal
from contextlib import suppress

import numpy as np
import pytest
import wandb

from tests.helpers import RecordingSink
from tests.processes import run_in_fork
from tests.sinks import samples
from tests.trackers import NAMES, open_tracker
from trackmetrics import sinks
from trackmetrics.delivery.dispatcher import Dispatcher
from trackmetrics.records import Report, Scalars, Summary


@pytest.mark.parametrize("name", NAMES)
def test_interrupted_repeated_and_grown_pushes_deliver_each_report_once(name, tmp_path):
    source = sinks.resolve(tmp_path / "source")
    for step in range(250):
        source.write(samples.make_step_report(step // 2))

    def interrupt(done, total):
        if done >= 100:
            raise KeyboardInterrupt

    calls = []
    with open_tracker(name, tmp_path) as tracker:
        with pytest.raises(KeyboardInterrupt):
            sinks.push(source.path, tracker.target, interrupt)
        remaining_count = sinks.push(source.path, tracker.target, lambda *call: calls.append(call))
        assert 0 < remaining_count <= 150 and (calls[0], calls[-1]) == (
            (0, remaining_count),
            (remaining_count, remaining_count),
        )
        assert sinks.push(source.path, tracker.target) == 0
        source.write(samples.make_step_report(125))
        sinks.FolderSink(source.path).write(Report(125, "val", 0, [Summary({"best": 0.5}), *samples.make_figures()]))
        assert sinks.push(source.path, tracker.target) == 2
    assert tracker.sum_terms("terms/train/acc/num") == 251 * 3
    assert set(tracker.read_ledger()) == set(map(samples.make_entry, range(126)))
    assert tracker.read_summary("best") == 0.5
    assert tracker.list_artifacts() >= {figure.key for figure in samples.make_figures()}


def test_records_round_trip_through_a_directory(tmp_path):
    gaps = samples.make_curves("roc", key="gaps")
    gaps.lines[0].y[:3] = np.nan, np.inf, -np.inf
    records = [
        Scalars({"nan": np.nan, "猫": 0.1}),
        *samples.make_step_report(0).records[1:],
        *samples.make_figures(),
        gaps,
    ]
    report, target = Report(3, "val", 2, records), RecordingSink()
    sinks.resolve(tmp_path).write(report)
    assert [sinks.push(tmp_path, target), sinks.push(tmp_path, target), sinks.push(tmp_path, tmp_path)] == [1, 0, 0]
    expected = dataclasses.replace(report, time=target.reports[0].time)
    np.testing.assert_equal(dataclasses.asdict(target.reports[0]), dataclasses.asdict(expected))


def test_an_image_outside_the_directory_is_not_sent(tmp_path):
    sinks.resolve(tmp_path / "logs").write(Report(0, None, None, [samples.make_image()]))
    (file,) = tmp_path.rglob("records.jsonl")
    file.write_text(file.read_text().replace('"figures/', '"../../'))
    with pytest.warns(sinks.SinkWarning, match="line 2: .*outside"):
        assert sinks.push(tmp_path / "logs", RecordingSink()) == 0


def test_an_empty_directory_is_an_error(tmp_path):
    with pytest.raises(FileNotFoundError, match="no records"):
        sinks.push(tmp_path, RecordingSink())


def push_to_wandb(directory, interruption):
    """The push is interrupted after the sink has accepted the third report, and before its receipt."""
    submit = Dispatcher.submit

    def submit_and_interrupt(dispatcher, report):
        submit(dispatcher, report)
        if report.step == 2 and interruption == "kill":
            os.killpg(0, signal.SIGKILL)
        if report.step == 2 and interruption == "keyboard":
            raise KeyboardInterrupt

    with pytest.MonkeyPatch.context() as patch, wandb.init(dir=directory, id="run") as run:
        patch.setattr(Dispatcher, "submit", submit_and_interrupt)
        with suppress(KeyboardInterrupt):
            sinks.push(directory / "source", run)


@pytest.mark.parametrize("interruption", ["kill", "keyboard"])
def test_a_push_that_is_interrupted_before_a_receipt_repeats_no_report(interruption, tmp_path):
    samples.log_steps(tmp_path / "source", range(5))
    run_in_fork(push_to_wandb, tmp_path, interruption)
    run_in_fork(push_to_wandb, tmp_path, None)
    assert sorted(sinks.read_ledger(tmp_path / "wandb")) == sorted(map(samples.make_entry, range(5)))
