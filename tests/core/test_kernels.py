"""The Triton kernels against the oracles: on a GPU if there is one, and otherwise in Triton's interpreter."""

import math
from collections import Counter

import pytest
import torch

import trackmetrics as tm
from tests.helpers import (
    CLASSIFICATION_TASKS,
    Oracle,
    assert_close,
    compute_expected_table,
    generate_batch,
    make_metric_table,
    make_metrics,
    treat_cpu_as_accelerator,
    update_in_batches,
)
from trackmetrics import functional as F
from trackmetrics.backends import fused

pytest.importorskip("triton")
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning:triton")
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@pytest.fixture(autouse=True)
def launches(monkeypatch):
    """Enables the kernels for small inputs, and counts their launches by name."""
    counts, launch = Counter(), fused._launch
    monkeypatch.setattr(fused, "KERNEL_DEVICE_TYPES", {DEVICE})
    monkeypatch.setattr(
        fused, "_launch", lambda kernel, *args, **kw: counts.update([kernel.__name__]) or launch(kernel, *args, **kw)
    )
    monkeypatch.setattr("trackmetrics.functional.condensers._MIN_PAIR_SAMPLES", 0)
    monkeypatch.setattr("trackmetrics.statistics.scores.MIN_DEVICE_SCORES", 0)
    with treat_cpu_as_accelerator(DEVICE == "cpu"):
        yield counts


def compute_expected(oracle, descriptor):
    options = {"k": descriptor.k} if "k" in descriptor.explicit_options else {}
    return oracle.compute_metric(type(descriptor).name, **options)


def assert_matches_oracle(task, descriptors, scores, targets, batches, tolerance=1e-9):
    column_count = scores.shape[1] if scores.ndim == 2 else 1
    metrics = make_metrics(task, descriptors, column_count=column_count)
    for batch in batches:
        metrics.update(*(tensor.to(DEVICE) for tensor in batch))
    oracle = Oracle(task, scores, targets)
    assert_close(metrics.avg, {one.name: compute_expected(oracle, one) for one in descriptors}, tolerance)
    return metrics


LAYOUTS = {
    "rows": lambda x, y: zip(x.split(1000), y.split(1000)),
    "planes": lambda x, y: [(x.unflatten(0, (2, -1)).mT.contiguous(), y.view(2, -1))],
    "channels last": lambda x, y: [(x.unflatten(0, (2, -1)).mT, y.view(2, -1))],
    "every other column": lambda x, y: [(x.repeat_interleave(2, 1)[:, ::2], y.short())],
}


@pytest.mark.parametrize("variant", ["ties", "missing", "bfloat16", "infinities"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_class_pairs(layout, variant, launches):
    scores, targets = generate_batch("multiclass", 4200, variant=variant, column_count=5)
    metrics = assert_matches_oracle("multiclass", [F.IoU(), F.mcc()], scores, targets, LAYOUTS[layout](scores, targets))
    assert metrics.count == metrics.confmat.sum() == (targets >= 0).sum()
    assert launches["count_class_pairs"]


@pytest.mark.parametrize("variant", ["ties", "missing", "bfloat16", "probabilities", "infinities"])
@pytest.mark.parametrize(
    ("layout", "size", "class_count"), [("rows", 1100, 5), ("planes", 4200, 3), ("rows", 12, 2100)]
)
def test_class_summaries(layout, size, class_count, variant, launches):
    scores, targets = generate_batch("multiclass", size, variant=variant, column_count=class_count)
    descriptors = [F.Accuracy(), F.Accuracy(k=2, name="top2"), F.log_loss()]
    for selection in (descriptors, descriptors[:2]):
        assert_matches_oracle("multiclass", selection, scores, targets, LAYOUTS[layout](scores, targets), 1e-6)
    assert launches["summarize_classes"]


def test_shifted_logits_are_read_in_place(launches, monkeypatch):
    monkeypatch.setattr("trackmetrics.inputs.layout._MIN_SEQUENCE_SCORES", 0)
    scores, targets = generate_batch("multiclass", 24, column_count=40)
    logits, labels = scores.view(3, 8, 40).to(DEVICE)[:, :-1], targets.view(3, 8).to(DEVICE)[:, 1:]
    flat = logits.flatten(0, 1).cpu(), labels.flatten().cpu()
    assert_matches_oracle("multiclass", [F.log_loss(), F.F1()], *flat, [(logits, labels)], 1e-6)
    assert launches["summarize_classes"] == 1


@pytest.mark.parametrize(
    ("logits", "expected"),
    [([-math.inf] * 3, math.log(3)), ([math.inf, 0, 0], math.inf), ([math.inf, math.inf, 0], math.log(2))],
)
def test_log_loss_of_infinite_logits(logits, expected):
    metrics = tm.multiclass_metrics(3, F.log_loss())
    metrics.update(torch.tensor([logits], device=DEVICE), torch.tensor([1], device=DEVICE))
    assert metrics.avg.log_loss == pytest.approx(expected)


@pytest.mark.parametrize("descriptor", [F.IoU, F.log_loss, F.AUROC, lambda: F.Accuracy(k=2)])
def test_nan_scores_and_invalid_labels(descriptor):
    scores, targets = (tensor.to(DEVICE) for tensor in generate_batch("multiclass", 60))
    metrics = make_metrics("multiclass", descriptor())
    for batch in (scores[:20], targets[:20]), (scores[20:], targets[20:] + 1), (scores[20:], targets[20:]):
        metrics.update(*batch)
    with pytest.raises(ValueError, match=r"^1 batch"):
        metrics.average()
    assert_close(
        [*metrics.avg.values()],
        [compute_expected(Oracle("multiclass", scores.cpu(), targets.cpu()), descriptor())],
        1e-6,
    )
    scores[:3, 1], scores[1, 2], targets[2] = math.nan, math.nan, -100
    metrics.update(scores, targets)
    with pytest.warns(RuntimeWarning, match="^2 of the predictions"):
        assert math.isnan(*metrics.avg.values())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("offset", [0, 1e4])
def test_moments(dtype, offset, launches):
    scores, targets = ((tensor[:, 0] + offset).to(dtype) for tensor in generate_batch("regression", 9000))
    targets[:2500], targets[::7] = math.nan, math.nan
    descriptors = [F.rmse(), F.mae(), F.r2_score(), F.pearson()]
    metrics = assert_matches_oracle(
        "regression", descriptors, scores, targets, zip(scores.split(5000), targets.split(5000))
    )
    assert (metrics.count, launches["sum_moments"]) == (targets.isfinite().sum(), 2)


def test_moments_of_a_constant_and_of_nan():
    metrics, values = tm.regression_metrics(F.pearson(), F.mse()), torch.full((5000,), 0.1, device=DEVICE)
    metrics.update(values, values.cumsum(0))
    assert math.isnan(metrics.avg.pearson) and metrics.avg.mse > 0
    metrics.update(values * math.nan, values)
    with pytest.warns(RuntimeWarning, match="^5000 of the predictions"):
        assert math.isnan(metrics.avg.mse)


@pytest.mark.parametrize("variant", ["logits", "tied probabilities", "missing", "bfloat16"])
@pytest.mark.parametrize("task", CLASSIFICATION_TASKS)
def test_every_metric_and_option(task, variant, launches):
    scores, targets = (tensor.to(DEVICE) for tensor in generate_batch(task, variant=variant))
    metrics = update_in_batches(make_metrics(task, make_metric_table(task)), scores, targets, 130)
    assert_close(metrics.avg, compute_expected_table(task, variant), 1e-6)
    assert launches["encode_labels"]
    # Multiclass logits are ranked in float64, by a sort.
    assert launches["count_between_edges"] or (task == "multiclass" and "probabilities" not in variant)


@pytest.mark.parametrize("shape", [(1, 70_001), (3, 40_000), (130, 50)])
@pytest.mark.parametrize("is_transposed", [False, True])
def test_count_true(shape, is_transposed):
    mask = (torch.rand(shape, generator=torch.Generator().manual_seed(0)) < 0.3).to(DEVICE)
    mask = mask.T.contiguous().T if is_transposed else mask
    assert fused.count_true(mask).tolist() == mask.sum(1).tolist()
