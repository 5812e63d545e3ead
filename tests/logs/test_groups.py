"""What the log holds of groups, and their replay."""

import json
import math

import numpy as np
import pytest
import torch

import trackmetrics as tm
from tests.helpers import (
    MODES,
    TASKS,
    RecordingSink,
    assert_close,
    generate_batch,
    generate_weights,
    make_metric_table,
    make_metrics,
    save_and_load,
    treat_cpu_as_accelerator,
)
from trackmetrics import functional as F
from trackmetrics.records import Ledger
from trackmetrics.reporting import groups as group_reports


def log_epoch(metrics, sink, scores, targets, batch_size=60, **per_sample_options):
    for rows in torch.arange(len(targets)).split(batch_size):
        metrics.update(scores[rows], targets[rows], **{name: x[rows] for name, x in per_sample_options.items()})
        metrics.log_to(sink, phase="val")
    metrics.log_to(sink, phase="val", epoch_end=True, figures=isinstance(sink, RecordingSink))


def test_epoch_end_logs_table_worst_group_and_scalars():
    sink = RecordingSink()
    head = tm.GlobalMetrics(F.binary_accuracy(), F.binary_auroc())
    metrics = tm.MultiTaskMetrics(head=head, loss=tm.AverageMeter())
    groups = ["eu", "eu", "eu", "us", "us", "other"]
    head.update([0.9, 0.2, 0.3, 0.6, 0.7, 0.9], [1, 0, 1, 1, 0, 1], groups=groups)
    metrics.loss.update([1.0, 2.0, 6.0, 1.0, 1.0, 2.0], groups=groups)
    metrics.log_to(sink, phase="val", step=5, epoch_end=True)
    figures = sink.get_figures()
    assert figures["val/head/per_group"].columns == ("group", "count", "acc", "auroc")
    assert_close(
        {row[0]: row[1:] for row in figures["val/head/per_group"].rows},
        {"eu": (3, 2 / 3, 1), "other": (1, 1, math.nan), "us": (2, 0.5, 0)},
    )
    assert figures["val/head/worst_groups"].rows == [("acc", "us", 0.5, 2), ("auroc", "us", 0, 2)]
    assert figures["val/loss/worst_groups"].rows == [("value", "eu", 3, 3)]
    assert (
        sink.get_points("val/head/acc/group/us/epoch")
        == sink.get_points("val/head/acc/worst_group/epoch")
        == [(5, 0.5)]
    )
    assert sink.get_points("val/loss/group/eu/epoch") == [(5, 3)]
    assert sink.get_summary()["val/loss/worst_group/best"] == 3


@pytest.mark.parametrize(("group_count", "expected_key_count"), [(20, 20), (21, 0)])
def test_only_few_groups_get_scalars(group_count, expected_key_count):
    sink, metrics = RecordingSink(), tm.GlobalMetrics(F.binary_accuracy())
    log_epoch(metrics, sink, *generate_batch("binary"), groups=torch.arange(240) % group_count)
    assert sum("/group/" in key for key in sink.get_keys()) == expected_key_count
    assert len(sink.get_figures()["val/per_group"].rows) == group_count


def test_table_has_largest_groups_and_worst_is_found_among_all(monkeypatch):
    monkeypatch.setattr(group_reports, "MAX_ROWS", 2)
    sink = RecordingSink()
    metrics = tm.multiclass_metrics(2, F.Accuracy(), F.Recall(average=None), class_names=["cat", "dog"])
    metrics.update([0, 1, 0, 1, 1], [0, 1, 0, 0, 0], groups=[3, 3, 2, 2, 1])
    metrics.log_to(sink, epoch_end=True)
    table = sink.get_figures()["per_group"]
    assert table.columns == ("group", "count", "acc", "recall/cat", "recall/dog")
    assert table.rows == [(2, 2, 0.5, 0.5, 0), (3, 2, 1, 1, 1)]
    assert sink.get_figures()["worst_groups"].rows == [("acc", 1, 0, 1)]


def test_group_with_nan_loss_is_the_worst():
    sink, meter = RecordingSink(), tm.AverageMeter("loss")
    meter.update([9.0, math.nan], groups=["high", "broken"])
    meter.log_to(sink, epoch_end=True)
    assert sink.get_figures()["worst_groups"].rows[0][:2] == ("loss", "broken")


def test_metric_that_fails_for_a_group_does_not_cost_the_epoch():
    sink, metrics = RecordingSink(), tm.binary_metrics(second=lambda preds, targets: preds[1])
    metrics.update([0.9, 0.25, 0.4], [1, 0, 1], groups=[0, 0, 1])
    with pytest.warns(RuntimeWarning, match="second is left out of the logged groups"):
        metrics.log_to(sink, epoch_end=True)
    assert (sink.get_summary()["second/epoch"], sink.get_summary()["acc/worst_group/epoch"]) == (0.25, 0)


@pytest.mark.parametrize(("mode", "is_on_accelerator"), list(zip(MODES, (False, True))))
@pytest.mark.parametrize("task", TASKS)
def test_groups_replay(task, mode, is_on_accelerator, tmp_path):
    ids = np.array(["a", "b/c", "é\n"])[np.arange(240) // 90]
    with treat_cpu_as_accelerator(is_on_accelerator):
        metrics = make_metrics(task, make_metric_table(task, defaults_only=True), mode=mode)
        log_epoch(metrics, tmp_path, *generate_batch(task), groups=ids, sample_weight=generate_weights(240))
    replayed = tm.replay(tmp_path, by_group=True)
    assert_close(replayed, metrics.by_group)
    assert replayed.counts == metrics.by_group.counts
    assert_close(tm.replay(tmp_path), metrics.avg)


@pytest.mark.parametrize("task", TASKS)
def test_aggregates_replay_for_a_window(task, tmp_path):
    def create():
        table = make_metric_table(task)
        by_group = {f"{name} by group": F.per_group(one) for name, one in table.items() if not one.requires_full_pass}
        return make_metrics(task, by_group, {name: F.per_sample(one) for name, one in table.items()})

    scores, targets = (array.reshape(24, 10, *array.shape[1:]) for array in generate_batch(task))
    ids, window = torch.arange(24) % 5, create()
    log_epoch(create(), tmp_path, scores, targets, 8, groups=ids)
    window.update(scores[8:], targets[8:], groups=ids[8:])
    assert_close(tm.replay(tmp_path, steps=(2, 3)), window.avg)
    assert_close(tm.replay(tmp_path, steps=(2, 3), by_group=True), window.by_group)


def test_terms_of_per_sample_add_up():
    sink, metrics = RecordingSink(), tm.GlobalMetrics(dice=F.per_sample(F.Dice()))
    log_epoch(metrics, sink, *(array.reshape(60, 4) for array in generate_batch("binary")), 7)
    assert sink.compute_ratio("val/dice") == pytest.approx(metrics.avg.dice)


def test_groups_of_meters_replay_across_a_resume(tmp_path):
    meters = tm.AverageMeters()
    meters.update(loss=[1.0, 3.0], groups=["code", "web"])
    meters.log_to(tmp_path)
    meters.update(loss=[5.0], n=[3], groups=["web"])
    resumed = save_and_load(meters, tm.AverageMeters())
    resumed.log_to(tmp_path, epoch_end=True, figures=False)
    assert tm.replay(tmp_path, by_group=True) == {"code": {"loss": 1}, "web": {"loss": 4.5}}


def test_pooled_logs_keep_their_own_score_types(tmp_path):
    for name, scores in (("probabilities", [0.2, 0.9]), ("logits", [0.2, -3.0])):
        metrics = tm.MetricMeter(F.binary_accuracy())
        metrics.update(scores, [1, 1], groups=["a", "b"])
        metrics.log_to(tmp_path / name, epoch_end=True, figures=False)
    assert tm.replay([tmp_path / "probabilities", tmp_path / "logits"], by_group=True) == {"a": 0.5, "b": 0.5}


@pytest.mark.parametrize("group_count", [1000, 1001])
def test_ledger_takes_up_to_1000_groups(group_count, tmp_path):
    sink, metrics = RecordingSink(), tm.GlobalMetrics(F.per_group(F.binary_accuracy()))
    scores, targets = generate_batch("binary", 2400)
    for rows in torch.arange(2400).split(600):
        metrics.update(scores[rows], targets[rows], groups=rows % group_count)
        metrics.log_to(sink, tmp_path, epoch_end=bool(rows[-1] == 2399), figures=False)
    assert_close(tm.replay(tmp_path), metrics.avg)
    if group_count == 1000:
        assert_close(tm.replay(tmp_path, by_group=True), metrics.by_group)
    else:
        assert [json.loads(entry.text)["data"]["groups"] for entry in sink.get_records(Ledger)][1:] == [None] * 3
        with pytest.raises(ValueError, match="more than 1,000 groups"):
            tm.replay(tmp_path, by_group=True)


@pytest.mark.parametrize("damaged_ids", ["[2,1]", "[1]", '[1,"2"]', "[1,2.5]", "7", f"[1,{2**70}]"])
def test_damaged_groups_in_ledger_are_refused(damaged_ids, tmp_path):
    metrics = tm.binary_metrics()
    metrics.update([0.9, 0.2], [1, 0], groups=[1, 2])
    metrics.log_to(tmp_path, epoch_end=True, figures=False)
    tm.flush()
    (file,) = tmp_path.rglob("records.jsonl")
    text = file.read_text()
    file.write_text(
        text.replace(":[1,2]", ":" + (damaged_ids.replace('"', '\\"') if '\\"ids' in text else damaged_ids))
    )
    with pytest.raises(ValueError, match=r"damaged ledger entry: .*groups"):
        tm.replay(tmp_path, by_group=True)
