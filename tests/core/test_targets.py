"""One-hot and soft targets, two-column binary scores, class names and tables give the values of the plain input."""

import math

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import sparse
from torch.nn.functional import cross_entropy, one_hot

import trackmetrics as tm
from tests.helpers import (
    Oracle,
    RecordingSink,
    assert_close,
    compute_expected_defaults,
    compute_expected_table,
    generate_batch,
    list_metric_specs,
    make_metric_table,
    make_metrics,
    update_in_batches,
)
from trackmetrics import functional as F

pytestmark = pytest.mark.filterwarnings("error")
NAMES = ["oak", "ash", "yew", "elm"]  # Not sorted, so that a lookup by sort order fails.


@pytest.mark.parametrize("dtype", [torch.int64, torch.uint8, torch.bool, torch.float32])
@pytest.mark.parametrize("class_dim", [1, -1])
@pytest.mark.parametrize("side", [8, 64])
def test_one_hot_masks_are_not_read_as_indices(side, class_dim, dtype, mode, backend):
    classes = torch.arange(side * side).view(1, side, side) % 3
    predicted, target = (one_hot(x, 3).movedim(-1, class_dim).to(dtype) for x in ((classes + 1) % 3, classes))
    metrics = tm.multiclass_metrics(3, F.Accuracy(), F.IoU(), mode=mode)
    metrics.update(predicted, target)
    assert (metrics.avg, metrics.count) == ({"acc": 0, "iou": 0}, side * side)
    assert F.accuracy(predicted, target, num_classes=3) == F.iou(predicted, target, num_classes=3) == 0
    assert tm.as_torchmetric(F.multiclass_accuracy(3))(predicted, target) == 0


def test_index_masks_with_an_axis_of_class_count_are_read_as_indices(mode, backend):
    predicted, target = torch.randint(3, (2, 5, 3, 8), generator=torch.Generator().manual_seed(0))
    metrics = tm.multiclass_metrics(3, F.Accuracy(), mode=mode)
    metrics.update(predicted, target)
    assert_close(metrics.avg.acc, (predicted == target).double().mean())


@pytest.mark.parametrize("dtype", [torch.int64, torch.bool, torch.float32])
@pytest.mark.parametrize("channels_first", [False, True])
def test_one_hot_targets_equal_class_indices(channels_first, dtype, mode, backend):
    scores, targets = generate_batch("multiclass")
    batch = scores, one_hot(targets).to(dtype)
    metrics = make_metrics("multiclass", make_metric_table("multiclass"), mode=mode)
    metrics.update(*(x.view(8, 30, 4).transpose(1, 2) if channels_first else x for x in batch))
    assert_close(metrics.avg, compute_expected_table("multiclass"))


def test_mixup_targets_count_as_argmax_and_losses_use_the_distribution(mode, backend):
    scores, targets = generate_batch("multiclass")
    distribution = 0.75 * one_hot(targets).float() + 0.25 * one_hot(targets.roll(1))
    distribution[200:] = one_hot(targets[200:])
    metrics = make_metrics("multiclass", mode=mode, log_loss=F.log_loss(), brier=F.brier_score())
    update_in_batches(metrics, scores[:200], distribution[:200], 70).update(scores[200:], targets[200:])
    expected = compute_expected_defaults("multiclass", scores, targets)
    expected["log_loss"] = cross_entropy(scores.double(), distribution.double())
    expected["brier"] = (scores.double().softmax(1) - distribution).square().sum(1).mean()
    assert_close(metrics.avg, expected, 1e-6)
    assert_close(F.f1_score(scores, distribution, num_classes=4), expected["f1"])


@pytest.mark.parametrize("as_probabilities", [False, True])
@pytest.mark.parametrize("shape", [(240, 2), (8, 30, 2)])
def test_binary_task_takes_scores_of_both_classes(shape, as_probabilities, mode, backend):
    logits, targets = generate_batch("multiclass", column_count=2, variant="float64")
    pairs = logits.softmax(1) if as_probabilities else logits
    oracle = Oracle("binary", logits[:, 1] - logits[:, 0], targets)
    metrics = make_metrics("binary", make_metric_table("binary"), mode=mode)
    update_in_batches(metrics, pairs.view(shape), targets.view(shape[:-1]), len(pairs.view(shape)) // 3)
    assert_close(metrics.avg, oracle.compute_table(list_metric_specs("binary")))
    assert_close(F.f1_score(pairs, targets, task="binary"), oracle.compute_metric("f1"))


def test_logit_pairs_whose_difference_looks_like_a_probability(mode, backend):
    metrics = tm.binary_metrics(F.Accuracy(), mode=mode)
    metrics.update(torch.tensor([[2.0, 2.25], [-1.0, -0.875]]), torch.tensor([1, 1]))
    assert metrics.avg.acc == 1


@pytest.mark.parametrize("convert", [list, tuple, np.array, pd.Series, pd.Categorical, lambda x: np.array(x, object)])
@pytest.mark.parametrize("task", ["binary", "multiclass"])
def test_targets_may_be_class_names(task, convert, mode, backend):
    scores, targets = generate_batch(task)
    metrics = make_metrics(task, mode=mode, class_names=NAMES[: 2 if task == "binary" else 4])
    metrics.update(scores, convert([NAMES[index] for index in targets]))
    assert_close(metrics.avg, compute_expected_defaults(task, scores, targets))


def test_predictions_and_ragged_sequences_may_be_class_names(mode):
    metrics = make_metrics("multiclass", F.Accuracy(), mode=mode, class_names=dict(enumerate(NAMES)))
    metrics.update(["oak", "ash"], ["oak", "elm"])
    metrics.update([["yew"], ["elm", "oak"]], [["yew"], ["elm", "ash"]])
    metrics.update("ash", "ash")
    assert metrics.avg.acc == 4 / 6


@pytest.mark.parametrize("task", ["multiclass", "multilabel"])
def test_classes_option_and_per_class_lookup_take_class_names(task, mode):
    batch = generate_batch(task)
    descriptors = F.F1(classes=["elm", "oak"]), F.AUROC(classes=["yew"]), F.Recall(average=None)
    metrics, oracle = make_metrics(task, *descriptors, mode=mode, class_names=NAMES), Oracle(task, *batch)
    metrics.update(*batch)
    expected = [oracle.compute_metric("f1", classes=[3, 0]), oracle.compute_metric("auroc", classes=[2])]
    assert_close([metrics.avg.f1, metrics.avg.auroc], expected)
    assert_close([metrics.avg.recall[name] for name in NAMES], oracle.compute_metric("recall", average=None))


def test_unknown_class_name_raises():
    metrics = make_metrics("multiclass", class_names=NAMES)
    with pytest.raises(ValueError, match="'fir'"):
        metrics.update(torch.zeros(2, 4), ["oak", "fir"])
    assert metrics.count == 0
    with pytest.raises(ValueError, match="'fir'"):
        make_metrics("multiclass", F.F1(classes=["fir"]), class_names=NAMES)
    with pytest.raises(ValueError, match="class_names"):
        make_metrics("multiclass").update(torch.zeros(1, 4), ["oak"])


TABLE_DTYPES = {
    "mixed": ["bool", "int8", "float32", "uint64"],
    "nullable": ["boolean", "Int64", "Float64", "UInt8"],
    "arrow": ["int64[pyarrow]"] * 4,
    "object": [object] * 4,
    "category": ["category"] * 4,
}


@pytest.mark.parametrize("dtypes", TABLE_DTYPES)
def test_numeric_tables_of_any_dtypes(dtypes, mode):
    scores, targets = generate_batch("multilabel")
    score_table = pd.DataFrame(scores.numpy()).astype(dict(enumerate(["float32", "Float64", object, "float64"])))
    target_table = pd.DataFrame(targets.numpy()).astype(dict(enumerate(TABLE_DTYPES[dtypes])))
    multilabel, binary = make_metrics("multilabel", mode=mode), make_metrics("binary", mode=mode)
    multilabel.update(score_table, target_table)
    assert_close(multilabel.avg, compute_expected_defaults("multilabel", scores, targets))
    binary.update(score_table[1], target_table[0])
    assert_close(binary.avg, compute_expected_defaults("binary", scores[:, 1], targets[:, 0]))


def test_sparse_label_matrix():
    scores, targets = generate_batch("multilabel")
    actual = F.f1_score(scores, sparse.csr_array(targets.numpy()), num_labels=4)
    assert_close(actual, compute_expected_defaults("multilabel", scores, targets)["f1"])


@pytest.mark.parametrize("convert", [torch.Tensor.clone, lambda targets: pd.DataFrame(targets.numpy(), dtype="Int64")])
def test_nan_is_a_missing_multilabel_target(convert, mode, backend):
    scores, targets = generate_batch("multilabel", variant="missing")
    metrics = make_metrics("multilabel", make_metric_table("multilabel"), mode=mode)
    metrics.update(scores, convert(torch.where(targets < 0, math.nan, targets)))
    assert_close(metrics.avg, compute_expected_table("multilabel", "missing"))


@pytest.mark.parametrize("convert", [float, np.float32, lambda step: torch.tensor(float(step))])
def test_whole_float_step_and_epoch_are_integers(convert):
    metrics, sink = tm.binary_metrics(), RecordingSink()
    metrics.update([0.9], [1])
    with pytest.raises((TypeError, ValueError), match="step"):
        metrics.log_to(sink, step=convert(4096) + 0.5)
    metrics.log_to(sink, step=convert(4096), epoch=convert(2))
    tm.flush()
    assert {repr((report.step, report.epoch)) for report in sink.reports} == {"(4096, 2)"}
