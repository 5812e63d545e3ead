"""What `log_to` says, and when."""

import copy
import json
import math
import warnings

import pytest
import torch

import trackmetrics as tm
from tests.helpers import (
    MODES,
    TASKS,
    RecordingSink,
    assert_close,
    compute_expected_defaults,
    generate_batch,
    make_metrics,
)
from tests.trackers import NAMES, open_tracker
from trackmetrics import functional as F
from trackmetrics.records import Ledger, Scalars


def make_counted_batch(tp, tn, fp, fn):
    return [0.9] * tp + [0.1] * tn + [0.9] * fp + [0.1] * fn, [1] * tp + [0] * (tn + fp) + [1] * fn


@pytest.mark.parametrize("name", NAMES)
def test_each_tracker_matches_scikit_learn(name, tmp_path):
    with open_tracker(name, tmp_path) as tracker:
        for mode in MODES:
            recall = tm.binary_metrics(F.binary_recall(), mode=mode)
            for batch in (make_counted_batch(40, 50, 10, 50), make_counted_batch(20, 90, 30, 10)):
                recall.update(*batch)
                recall.log_to(tracker.target, phase=mode)
            assert recall.avg.recall == 0.5
        metrics = tm.MultiTaskMetrics({task: make_metrics(task) for task in TASKS})
        for step, part in enumerate((slice(70), slice(70, 200))):
            metrics.update({task: [tensor[part] for tensor in generate_batch(task, 200)] for task in TASKS})
            metrics.log_to(tracker.target, step=step, phase="val", extra={"loss": torch.tensor(0.25)})
        metrics.log_to(tracker.target, step=1, phase="val", epoch_end=True)
    for mode in MODES:
        assert [tracker.sum_terms(f"terms/{mode}/recall/{term}") for term in ("num", "den")] == [60, 120]
    for task in TASKS:
        input, target = generate_batch(task, 200)
        for suffix, start in [("val", 70), ("bat", 70), ("avg", 0), ("epoch", 0)]:
            expected = compute_expected_defaults(task, input[start:], target[start:])
            found = {metric: tracker.read_last_value(f"val/{task}/{metric}/{suffix}") for metric in expected}
            assert_close(found, expected, max(1e-9, tracker.precision))
        assert_close({metric: tracker.read_summary(f"val/{task}/{metric}/best") for metric in expected}, expected, 1e-6)
    assert tracker.read_scalars("val/loss") == [(0, 0.25), (1, 0.25)]
    assert [step for step, _ in tracker.read_scalars("val/binary/acc/avg")] == [0, 1]
    assert {
        "val/multiclass/confusion_matrix",
        "val/multilabel/roc_curve",
        "val/binary/per_class",
    } <= tracker.list_artifacts()


def test_keys_follow_the_documented_pattern():
    sink = RecordingSink()
    metrics = tm.multiclass_metrics(
        3, F.multiclass_accuracy(3), F.multiclass_recall(3, None, classes=[2, 0]), F.mcc(), class_names=["a", "b", "a"]
    )
    metrics.update([0, 1, 2], [0, 1, 1])
    metrics.log_to(sink, phase="train", extra={"lr": 0, "skipped": None, "norms": {"head": [1.0, 2.0]}})
    scalars = {
        f"train/{key}/{view}" for key in ("acc", "mcc", "recall/a", "recall/a (2)") for view in ("val", "bat", "avg")
    }
    terms = {f"terms/train/{key}/{term}" for key in ("acc", "recall/a", "recall/a (2)") for term in ("num", "den")}
    assert sink.get_keys() == scalars | terms | {"train/lr", "train/norms/head/0", "train/norms/head/1"}
    assert sink.get_points("train/recall/a/avg") == [(1, 1.0)]


def test_meters_are_logged():
    sink, meters = RecordingSink(), tm.AverageMeters()
    bare, named, recall = tm.AverageMeter(), tm.AverageMeter("val_loss"), tm.MetricMeter(F.binary_recall())
    for value, n in [(1.0, 3), (5.0, 1)]:
        bare.update(value, n), named.update(value, n), meters.update(kl=torch.tensor([value, 0]), n=n)
        recall.update([value / 6] * n, [1] * n)
        for phase, meter in zip("abcd", (bare, named, meters, recall)):
            meter.log_to(sink, phase=phase, epoch_end=n == 1)
    assert [sink.compute_ratio(key) for key in ("a", "b/val_loss", "c/kl/0", "d/recall")] == [2, 2, 2, 0.25]
    assert sink.get_points("a/avg") == [(1, 1), (2, 2)]
    assert {key for key in sink.get_summary() if key.endswith("best")} == {"b/val_loss/best", "d/recall/best"}


def test_names_that_produce_one_key_stay_distinct():
    sink, metrics = RecordingSink(), tm.MultiTaskMetrics({"a": tm.AverageMeter("b/c"), "a/b": tm.AverageMeter("c")})
    metrics.update({"a": 1.0, "a/b": 2.0})
    metrics.log_to(sink, epoch_end=True)
    assert (sink.compute_ratio("a/b/c"), sink.compute_ratio("a/b/c~"), sink.get_summary()["a/b/c~/epoch"]) == (1, 2, 2)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("task", TASKS)
def test_terms_add_up_to_avg_for_every_ratio_at_any_interval(task, mode):
    ratios = [F.mse(multioutput="raw_values"), F.mae(multioutput="raw_values")]
    if task != "regression":
        ratios = [F.Accuracy(), F.F1(average="micro"), F.FBeta(2, average=None), F.log_loss(), F.brier_score()]
    metrics, sinks = make_metrics(task, ratios, mode=mode), {1: RecordingSink(), 4: RecordingSink()}
    for step in range(1, 13):
        input, target = generate_batch(task, step, step)
        metrics.update(input.sigmoid() if step < 6 else input * 3, target)  # They turn out to be logits.
        metrics.log_to([sink for interval, sink in sinks.items() if step % interval == 0])
    for sink in sinks.values():
        keys = {key.removesuffix("/avg") for key in sink.get_keys() if key.endswith("/avg")}
        assert len(keys) >= len(ratios)
        assert_close(
            {key: sink.compute_ratio(key) for key in keys},
            {key: sink.get_points(f"{key}/avg")[-1][1] for key in keys},
            1e-12,
        )


def test_terms_are_not_rounded():
    sink, meter = RecordingSink(), tm.AverageMeter("x")
    for total, n in [(1e17, 2**40 + 1), (1e-3, 1)]:
        meter.update_total(total, n)
        meter.log_to(sink)
    assert sink.get_points("terms/x/num") == [(1, 1e17), (2, 1e-3)]
    assert sink.get_points("terms/x/den") == [(1, 2**40 + 1), (2, 1)]


def test_a_second_call_at_one_step_repeats_nothing():
    sink, metrics = RecordingSink(), make_metrics("binary")
    metrics.update(*generate_batch("binary", 20))
    metrics.log_to(sink, sink, step=7)
    metrics.log_to(sink, step=7, epoch_end=True)
    assert [len(sink.get_points(key)) for key in ("acc/avg", "terms/acc/den", "acc/epoch")] == [1, 1, 1]
    metrics.update(*generate_batch("binary", 5))
    metrics.log_to(sink, step=7)
    assert sink.get_points("terms/acc/den") == [(7, 20), (7, 5)]
    assert len(sink.get_points("acc/avg")) == 2


def test_reset_keeps_the_tail_of_a_logged_epoch_and_drops_unlogged_epochs():
    sink, metrics = RecordingSink(), make_metrics("binary").reset()
    for step in range(1, 11):
        metrics.update(*generate_batch("binary", 10, step))
        if step in (2, 10):
            metrics.log_to(sink, step=100 + step, phase="train")
        if step % 3 == 0:
            metrics.reset()
    assert sink.get_points("terms/train/acc/den") == [(102, 20), (103, 10), (110, 10)]
    assert [report.epoch for report in sink.reports] == [0, 0, 3]


def test_a_sink_that_joins_late_gets_the_terms_of_its_own_epoch():
    first, late, metrics = RecordingSink(), RecordingSink(), make_metrics("binary")
    for size in (10, 20):
        metrics.reset().update(*generate_batch("binary", size))
        metrics.log_to(first)
    metrics.log_to(late)
    assert (first.sum_values("terms/acc/den"), late.sum_values("terms/acc/den")) == (30, 20)


def test_terms_that_a_sink_failed_to_store_are_retried():
    class Flaky(RecordingSink):
        down = False

        def write(self, report):
            if self.down:
                raise OSError("down")
            super().write(report)

    flaky, steady, metrics = Flaky(), RecordingSink(), make_metrics("binary")
    with pytest.warns(tm.sinks.SinkWarning):
        for step in range(8):
            flaky.down = 2 <= step < 6
            metrics.update(*generate_batch("binary", 10, step))
            metrics.log_to(flaky, steady)
            if step == 3:
                metrics.reset()
    assert flaky.sum_values("terms/acc/num") == steady.sum_values("terms/acc/num")
    assert (flaky.sum_values("terms/acc/den"), len(flaky.get_points("acc/val"))) == (80, 8)


def test_the_default_step_counts_updates_and_never_goes_back():
    sink, metrics = RecordingSink(), make_metrics("binary")
    for step in (None, None, 50, None):
        metrics.reset().update(*generate_batch("binary", 10))
        metrics.log_to(sink, step=step)
    fresh = make_metrics("binary")
    fresh.update(*generate_batch("binary", 10))
    fresh.log_to(sink, epoch=4)
    assert [step for step, _ in sink.get_points("acc/val")] == [1, 2, 50, 51, 52]


@pytest.mark.parametrize("fresh", [False, True])
def test_the_best_value_follows_each_metric_s_direction(fresh):
    sink, metrics = RecordingSink(), None
    for epoch, scores in enumerate([[0.9, 0.9], [0.9, 0.1], [0.1, 0.9], [math.nan, 0.1]], 1):
        metrics = tm.binary_metrics(F.Accuracy(), F.HammingLoss()) if fresh or not metrics else metrics.reset()
        metrics.update(scores, [1, 0])
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*are NaN")
            metrics.log_to(sink, phase="val", epoch=epoch if fresh or epoch == 1 else None, epoch_end=True)
    best = {key: value for key, value in sink.get_summary().items() if "best" in key}
    assert best == {
        "val/acc/best": 1,
        "val/acc/best_epoch": 2,
        "val/hamming_loss/best": 0,
        "val/hamming_loss/best_epoch": 2,
    }


@pytest.mark.parametrize("mode", MODES)
def test_a_logged_avg_is_current_or_omitted(mode):
    sink, reference = RecordingSink(), make_metrics("binary", mode=mode)
    metrics = tm.MultiTaskMetrics(
        big=make_metrics("binary", mode=mode), small=make_metrics("binary"), aggregate="macro"
    )
    exact = {}
    for step in range(1, 101):
        metrics.update(big=generate_batch("binary", 4096, step), small=generate_batch("binary", 10, step))
        metrics.log_to(sink, epoch_end=step == 100, figures=False)
        reference.update(*generate_batch("binary", 4096, step))
        if sink.get_points("big/auroc/avg")[-1][0] == step:
            exact[step] = reference.avg.auroc
    assert dict(sink.get_points("big/auroc/avg")) == exact
    assert {*range(1, 9), 100} <= exact.keys() and len(exact) < 25
    assert dict(sink.get_points("aggregate/auroc/avg")).keys() == exact.keys()
    assert len(sink.get_points("big/auroc/val")) == len(sink.get_points("aggregate/f1/avg")) == 100


def test_two_containers_on_the_same_keys_get_one_warning():
    sink, first, loss = RecordingSink(), make_metrics("binary"), tm.AverageMeter("loss")
    second = copy.deepcopy(first)
    with pytest.warns(RuntimeWarning, match="phase=") as caught:
        for container in (first, loss, first, second, first, second, first):
            container.log_to(sink)
    assert len(caught) == 1


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"step": 1.5}, "step"),
        ({"epoch": -1}, "epoch"),
        ({"phase": 3}, "phase"),
        ({"extra": {"note": "text"}}, "note"),
        ({"extra": 3.0}, "extra"),
    ],
)
def test_a_bad_call_writes_and_loses_nothing(options, error):
    sink, metrics = RecordingSink(), make_metrics("binary")
    metrics.update(*generate_batch("binary", 10))
    with pytest.raises((TypeError, ValueError), match=error):
        metrics.log_to(sink, **options)
    with pytest.raises(TypeError, match="int"):
        metrics.log_to(sink, 5)
    assert not sink.reports
    metrics.log_to(sink, step=torch.tensor(3))
    assert sink.get_points("terms/acc/den") == [(3, 10)]


def test_the_ledger_is_strict_json_whose_size_follows_the_batch():
    sink, metrics = RecordingSink(), tm.multiclass_metrics(50_000, F.Accuracy(), F.F1(), F.mcc())
    for _ in range(2):
        metrics.update(torch.randint(50_000, (32,)), torch.randint(50_000, (32,)))
        metrics.log_to(sink)
    meter = tm.AverageMeter()
    meter.update(torch.tensor([math.nan, math.inf]))
    meter.log_to(sink, epoch_end=True)
    entries = [record.text for record in sink.get_records(Ledger)]
    assert len(entries[1]) < 1000
    assert all(json.loads(text, parse_constant=pytest.fail)["version"] == 2 for text in entries)
    assert all(type(value) is float for record in sink.get_records(Scalars) for value in record.values.values())


def test_a_new_sink_at_every_call_gets_a_warning():
    metrics = tm.binary_metrics()
    with pytest.warns(tm.sinks.SinkWarning, match="Keep one instance") as caught:
        for _ in range(9):
            metrics.update([0.9], [1])
            metrics.log_to(RecordingSink())
    assert len(caught) == 1


@pytest.mark.parametrize("target", ["wandb:project/run", "tensorboard:logs"])
def test_a_target_of_the_push_command_is_not_a_directory(target):
    with pytest.raises(TypeError, match="push command"):
        tm.binary_metrics().log_to(target)
