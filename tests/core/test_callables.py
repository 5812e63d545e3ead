"""The scores and targets that callables and custom descriptors receive."""

import math

import pytest
import torch
from sklearn import metrics as sk

import trackmetrics as tm
from tests.helpers import CLASSIFICATION_TASKS, assert_close, generate_batch, make_metrics, update_in_batches

pytestmark = pytest.mark.filterwarnings("error")
LABELS = torch.tensor([0, 0, 1, 1])


def compute_last_column_auroc(preds, targets):
    return sk.roc_auc_score(targets.view(len(targets), -1)[:, -1], preds.view(len(preds), -1)[:, -1])


class DescriptorAUROC(tm.MetricFunc):
    """Ranks the attribute `source` of the state."""

    def __init__(self, source):
        super().__init__(name=source, preds_targets=True)
        self.source = source

    def __call__(self, state):
        return compute_last_column_auroc(getattr(state, self.source), state.targets)


def make_separable_batch(task, offset, dtype=torch.float32):
    """Return logits whose last column is ``offset + [0, 1, 2, 3]`` and separates `LABELS`."""
    logits = (offset + torch.arange(4)).to(dtype)
    if task == "binary":
        return logits, LABELS
    return torch.stack([0 * logits, logits], 1), LABELS if task == "multiclass" else torch.stack([LABELS] * 2, 1)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("offset", [20, 30, -120])
@pytest.mark.parametrize("task", CLASSIFICATION_TASKS)
def test_preds_keep_large_logits_distinct(task, offset, dtype, mode, backend):
    metrics = make_metrics(task, compute_last_column_auroc, DescriptorAUROC("preds"), column_count=2, mode=mode)
    metrics.update(*make_separable_batch(task, offset, dtype))
    assert [*metrics.val.values(), *metrics.avg.values()] == [1] * 4
    if mode == "global":
        assert compute_last_column_auroc(metrics.preds, metrics.targets) == 1


@pytest.mark.parametrize("task", CLASSIFICATION_TASKS)
def test_state_scores_order_logits_that_saturate_float64(task, mode, backend):
    metrics = make_metrics(task, DescriptorAUROC("scores"), column_count=2, mode=mode)
    metrics.update(*make_separable_batch(task, 2000))
    assert metrics.val.scores == metrics.avg.scores == 1


@pytest.mark.parametrize("task", [*CLASSIFICATION_TASKS, "regression"])
def test_state_scores_equal_the_input(task, backend):
    class MaxDeviation(tm.MetricFunc):
        def __call__(self, state):
            return (state.scores - scores).abs().max()

    scores, targets = generate_batch(task)
    metrics = make_metrics(task, deviation=MaxDeviation(preds_targets=True))
    assert update_in_batches(metrics, scores, targets, 70).avg.deviation == 0


@pytest.mark.parametrize(
    ("task", "targets", "mask"),
    [
        ("multilabel", [[1, 0]], [[True, False]]),
        ("multilabel", [[1, -100]], None),
        ("multilabel", [[1, math.nan]], None),
        ("regression", [[1.0, 0.0]], [[True, False]]),
    ],
)
def test_callable_never_sees_placeholders_of_ignored_cells(task, targets, mask, mode, backend):
    """A row cannot lose one cell, so the outcome is the right value or an error that names the mask."""
    metrics = make_metrics(task, column_count=2, mode=mode, mean=lambda preds, targets: targets.float().mean())
    try:
        metrics.update([[0.9, 0.2]], targets, mask=mask)
        value = metrics.avg.mean
    except ValueError as error:
        assert "mask" in str(error)
    else:
        assert value == 1


@pytest.mark.parametrize("task", ["multilabel", "regression"])
def test_callable_does_not_see_masked_rows(task, mode, backend):
    scores, targets = generate_batch(task)
    mask = torch.arange(len(targets)) % 3 > 0
    metrics = make_metrics(task, mode=mode, mean=lambda preds, targets: targets.double().mean())
    metrics.update(scores, targets, mask=mask)
    assert_close(metrics.avg.mean, targets[mask].double().mean())
