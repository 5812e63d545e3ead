"""`F.per_group` and `F.per_sample`."""

import math

import numpy as np
import pytest
import torch
from sklearn import metrics as sk
from torchmetrics.functional.segmentation import dice_score

import trackmetrics as tm
from tests.helpers import (
    MODES,
    TASKS,
    assert_close,
    generate_batch,
    generate_weights,
    make_metric_table,
    make_metrics,
    save_and_load,
    treat_cpu_as_accelerator,
    update_in_batches,
)
from trackmetrics import functional as F
from trackmetrics.state import group_buffer


@pytest.mark.parametrize("mode", MODES)
def test_per_group_auroc_leaves_out_users_with_one_class(mode):
    (scores, targets), weights = generate_batch("binary", variant="ties"), generate_weights(240) + 1
    ids = torch.from_numpy(np.random.default_rng(0).integers(60, size=240))

    def compute_expected(rows):
        users = [rows & (ids == user) for user in range(60)]
        mixed = [user for user in users if len(targets[user].unique()) == 2]
        assert 0 < len(mixed) < len(ids[rows].unique())
        return np.mean([sk.roc_auc_score(targets[user], scores[user], sample_weight=weights[user]) for user in mixed])

    metrics = tm.binary_metrics(gauc=F.per_group(F.AUROC()), mode=mode)
    update_in_batches(metrics, scores, targets, 80, groups=ids, sample_weight=weights)
    assert metrics.avg.gauc == pytest.approx(compute_expected(ids >= 0))
    assert metrics.val.gauc == metrics.bat.gauc == pytest.approx(compute_expected(torch.arange(240) >= 160))
    assert_close([one.gauc for one in metrics.by_group.values()], [one.auroc for one in metrics.by_group.values()])


def test_per_group_alone_detects_logits():
    scores, targets = generate_batch("multiclass")
    metrics = tm.GlobalMetrics(F.per_group(F.multiclass_auroc(4)))
    metrics.update(scores, targets, groups=0)
    assert metrics.avg.auroc_per_group == pytest.approx(F.auroc(scores, targets, num_classes=4).item())


@pytest.mark.parametrize("is_on_accelerator", [False, True])
@pytest.mark.parametrize("task", TASKS)
def test_per_sample_equals_per_group_of_sample_indices(task, is_on_accelerator):
    scores, targets = (array.reshape(24, 10, *array.shape[1:]) for array in generate_batch(task, variant="missing"))
    with treat_cpu_as_accelerator(is_on_accelerator):
        by_sample, by_group = (
            make_metrics(task, {name: aggregate(one) for name, one in make_metric_table(task).items()})
            for aggregate in (F.per_sample, F.per_group)
        )
        update_in_batches(by_sample, scores, targets, 7)
        update_in_batches(by_group, scores, targets, 7, groups=torch.arange(24))
        assert_close(by_sample.avg, by_group.avg)
        assert_close(by_sample.val, by_group.val)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("is_on_accelerator", [False, True])
def test_per_image_dice_matches_torchmetrics(is_on_accelerator, mode, monkeypatch):
    monkeypatch.setattr(group_buffer, "_get_capacity", lambda device: 1000)
    generator = torch.Generator().manual_seed(0)
    logits, masks = torch.randn(6, 3, 48, 48, generator=generator), torch.randint(3, (6, 48, 48), generator=generator)
    masks[:3].clamp_(max=1)
    logits[:2, 2] = -10  # Class 2 is absent from two images, and a false positive in a third.
    expected = dice_score(logits.argmax(1), masks, 3, average="none", input_format="index").double()
    with treat_cpu_as_accelerator(is_on_accelerator):
        metrics = tm.multiclass_metrics(
            3, {"classes": F.per_sample(F.Dice(average=None)), "dice": F.per_sample(F.Dice())}, mode=mode
        )
        update_in_batches(metrics, logits, masks, 4, groups=torch.tensor([0, 1, 0, 1, 0, 1]))
        assert_close(metrics.avg, {"classes": expected.nanmean(0), "dice": expected.nanmean(1).mean()}, 1e-6)
        assert_close(metrics.by_group[1].classes, expected[1::2].nanmean(0), 1e-6)


@pytest.mark.parametrize(
    ("options", "expected"), [({}, 1 / 3), ({"zero_division": 1}, 5 / 9), ({"zero_division": 0}, 2 / 9)]
)
def test_empty_image_is_left_out_unless_zero_division_is_given(options, expected):
    def create():
        return tm.MetricMeter(F.per_sample(F.Dice(**options)))

    meter = create()
    meter.update([[0.9, 0.9], [0.1, 0.1], [0.9, 0.1]], [[1, 0], [0, 0], [0, 0]])
    assert save_and_load(meter, create()).avg == pytest.approx(expected)


def test_per_sample_f1_matches_samples_average_with_weights():
    (scores, targets), weights = generate_batch("multilabel"), generate_weights(240)
    meter = tm.MetricMeter(F.per_sample(F.multilabel_f1_score(4, average="micro", zero_division=0)))
    update_in_batches(meter, scores, targets, 100, sample_weight=weights)
    expected = sk.f1_score(targets, scores > 0, average="samples", sample_weight=weights, zero_division=0)
    assert meter.avg == pytest.approx(expected)


def test_per_sample_follows_late_evidence_of_logits():
    meter = tm.MetricMeter(F.per_sample(F.Accuracy()))
    meter.update([[0.2, 0.3]], [[1, 1]])
    assert meter.avg == 0
    meter.update([[-2.0, 0.3]], [[0, 0]])
    assert meter.avg == 0.75


@pytest.mark.parametrize("aggregate", [F.per_group, F.per_sample])
def test_nan_score_is_not_left_out(aggregate):
    meter = tm.MetricMeter(aggregate(F.Dice()))
    meter.update([[0.9, 0.1], [math.nan, 0.1]], [[1, 0], [1, 0]], groups=[0, 1])
    with pytest.warns(RuntimeWarning, match="NaN"):
        assert math.isnan(meter.avg)


def test_misuse_raises():
    with pytest.raises(TypeError, match="takes a descriptor"):
        F.per_group(F.auroc)
    metrics = tm.binary_metrics(gauc=F.per_group(F.AUROC()), dice=F.per_sample(F.Dice()))
    with pytest.raises(ValueError, match="'gauc' is a mean over groups, so pass groups="):
        metrics.update([0.9], [1])
    with pytest.raises(ValueError, match="groups has an id for each position"):
        metrics.update([[0.9, 0.1, 0.3]] * 2, [[1, 0, 1]] * 2, groups=[[0, 1, 2]] * 2)
    assert metrics.count == 0


def test_interfaces_without_groups_or_samples_refuse():
    with pytest.raises(TypeError, match="pass it to a container"):
        tm.as_torchmetric(F.per_sample(F.Dice()))
    metrics = tm.binary_metrics(dice=F.per_sample(F.Dice()))
    metrics.update([0.9, 0.2], [1, 1])
    with pytest.raises(ValueError, match="use per_group"):
        metrics.compute_intervals()
