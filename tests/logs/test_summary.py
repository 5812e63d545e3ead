"""A summary describes the last epoch: a key that it does not write again becomes NaN."""

import gc
import math

import pytest

import trackmetrics as tm
from tests.helpers import RecordingSink
from tests.logs.test_runs import load_copy, log_epoch, make_accuracy, update
from tests.processes import run_in_fork
from tests.trackers import NAMES, open_tracker
from trackmetrics import functional as F


def get_defined_keys(sink):
    return {key for key, value in sink.get_summary().items() if not math.isnan(value)}


@pytest.mark.parametrize("name", NAMES)
def test_an_epoch_without_intervals_clears_the_earlier_ones(name, tmp_path):
    with open_tracker(name, tmp_path) as tracker:
        log_epoch(metrics := make_accuracy(), tracker.target, 9, intervals=True)
        log_epoch(metrics, tracker.target, 2)
    assert all(math.isnan(tracker.read_summary(f"val/acc/{end}")) for end in ("low", "high"))
    assert (tracker.read_summary("val/acc/epoch"), tracker.read_summary("val/acc/best")) == (0.2, 0.9)


def test_groups_that_an_epoch_lacks_are_cleared_once_and_keep_their_best_value():
    metrics, sink = make_accuracy(), RecordingSink()
    for groups in (["a", "b"], ["a", "a"], None, None):
        metrics.reset().update([0.9, 0.9], [1, 1], groups=groups)
        metrics.log_to(sink, epoch_end=True, figures=False)
        if groups == ["a", "a"]:
            assert math.isnan(sink.get_summary()["acc/group/b/epoch"]) and "acc/group/a/epoch" not in sink.get_summary()
    best_keys = {f"{key}/{suffix}" for key in ("acc", "acc/worst_group") for suffix in ("best", "best_epoch")}
    assert get_defined_keys(sink) == {"acc/epoch", *best_keys}
    assert sink.reports[-1].records[2].values.keys() == {"acc/epoch", *best_keys}


def test_a_best_value_is_cleared_when_its_only_epoch_is_repeated_as_undefined(tmp_path):
    metrics, log = tm.binary_metrics(F.AUROC()), open_tracker("folder", tmp_path)
    for labels, is_saved in [([1, 1], True), ([1, 0], False), ([1, 1], True), ([1, 1], True)]:
        metrics.reset().update([0.9, 0.1], labels)
        metrics.log_to(log.target, epoch_end=True, figures=False)
        state = metrics.state_dict() if is_saved else state  # noqa: F821
        metrics.load_state_dict(state)
    assert all(math.isnan(log.read_summary(f"auroc/{suffix}")) for suffix in ("best", "best_epoch"))


def log_attempt(directory, names, epoch, intervals):
    for group in (names, ["Precision"]):
        log_epoch(
            tm.binary_metrics(*(getattr(F, name)() for name in group)), directory, 5, epoch=epoch, intervals=intervals
        )


@pytest.mark.parametrize("run", [run_in_fork, lambda function, *arguments: function(*arguments)])
def test_a_new_attempt_clears_the_metrics_that_it_lacks_but_not_those_of_other_containers(run, tmp_path):
    log = open_tracker("folder", tmp_path)
    run(log_attempt, log.target, ["Accuracy", "F1"], 0, True)
    run(log_attempt, log.target, ["Accuracy"], 0, False)
    summary = {key: value for line in log.read_lines() for key, value in line["summary"].items()}
    expected = {f"val/{name}/{suffix}" for name in ("acc", "precision") for suffix in ("epoch", "best", "best_epoch")}
    assert {key for key, value in summary.items() if value != "NaN"} == expected


def test_a_checkpoint_remembers_the_keys_for_a_sink_that_cannot_be_read():
    log_epoch(metrics := make_accuracy(), RecordingSink(), 9, intervals=True)
    update(metrics := load_copy(metrics.state_dict()).reset(), 5)
    metrics.log_to(sink := RecordingSink(), phase="val", epoch_end=True, figures=False)
    assert math.isnan(sink.get_summary()["val/acc/low"])


@pytest.mark.parametrize("is_new_sink", [False, True])
def test_mlflow_shows_the_summary_of_an_attempt_that_ends_at_a_lower_step(is_new_sink, tmp_path):
    tracker = open_tracker("mlflow", tmp_path)
    log_epoch(make_accuracy(), tracker.target, 9, step=100, intervals=True)
    tm.flush()
    if is_new_sink:
        tracker.target = tracker.source = None
        gc.collect()
        tracker.target = tm.sinks.MLflowSink(tracker.client, tracker.run_id)
    log_epoch(make_accuracy(), tracker.target, 2, step=10)
    assert tracker.read_scalars("val/acc/epoch") == [(100, 0.9), (10, 0.2)]
    shown = tracker.client.get_run(tracker.run_id).data.metrics
    assert shown["val/acc/best"] == 0.2 and math.isnan(shown["val/acc/low"])
