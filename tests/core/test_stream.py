"""The stream sketches, against the exact values."""

from functools import cache

import numpy as np
import pytest
import torch
from scipy import stats

import trackmetrics as tm
from tests.helpers import (
    CLASSIFICATION_TASKS,
    ORDER_BASED_METRICS,
    assert_close,
    generate_batch,
    make_metric_table,
    make_metrics,
    update_in_batches,
)
from trackmetrics import functional as F
from trackmetrics.backends import count_bytes
from trackmetrics.statistics import sketches

pytestmark = pytest.mark.filterwarnings("error")
SAMPLE_COUNT = 150_000
DISTRIBUTIONS = ["ordinary", "confident", "rare", "nearly constant", "sorted", "outliers"]


@cache
def generate_logits(task, distribution):
    generator = torch.Generator().manual_seed(0)
    if task == "binary":
        signal = targets = (
            torch.rand(SAMPLE_COUNT, generator=generator) < (0.005 if distribution == "rare" else 0.4)
        ).long()
    else:
        targets = torch.multinomial(
            torch.tensor([0.01 if distribution == "rare" else 1.0, 1, 1]), SAMPLE_COUNT, True, generator=generator
        )
        signal = torch.eye(3)[targets]
    logits = torch.randn(signal.shape, generator=generator) + 1.5 * signal
    if distribution == "rare":
        logits.view(SAMPLE_COUNT, -1)[:, 0] -= 7
    if distribution == "outliers":
        logits.view(-1)[::20_001], logits.view(-1)[5::30_001] = -1e4, 1e30
    logits = {"confident": 25 * (logits - 0.7), "nearly constant": 2 + logits / 1e4}.get(distribution, logits)
    order = logits.view(SAMPLE_COUNT, -1)[:, 0].argsort() if distribution == "sorted" else slice(None)
    return logits[order], targets[order]


@pytest.mark.parametrize("as_probabilities", [False, True])
@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
@pytest.mark.parametrize("task", CLASSIFICATION_TASKS[:2])
def test_accuracy_and_width_of_bounds(task, distribution, as_probabilities):
    scores, targets = generate_logits(task, distribution)
    if as_probabilities:
        scores = scores.sigmoid() if task == "binary" else scores.softmax(1)
    order_based = F.AUROC(), F.AUPRC(), F.fpr_at_recall()
    exact, stream = (
        update_in_batches(make_metrics(task, order_based, column_count=3, mode=mode), scores, targets, 5000)
        for mode in ("global", "stream")
    )
    for name, (low, high) in stream.bounds.items():
        assert low <= exact.avg[name] <= high
        assert abs(stream.avg[name] - exact.avg[name]) < (2e-3 if name == "fpr_at_recall" else 1e-4)
    assert stream.bounds.auroc[1] - stream.bounds.auroc[0] < 2e-3


@cache
def generate_pairs(shape):
    rng = np.random.default_rng(0)
    true, noise = rng.normal(size=(2, SAMPLE_COUNT))
    true = np.sort(true) if shape == "sorted" else true
    transform = {
        "skewed": lambda v: np.exp(4 * v),
        "mostly zero": lambda v: v.clip(1),
        "whole numbers": lambda v: (40 * v).round(),
        "offset": lambda v: 1e6 + v,
        "saturated": lambda v: 1 / (1 + np.exp(-5 * v)),
        "scattered outliers": lambda v: np.where(
            rng.random(SAMPLE_COUNT) < 0.01, rng.lognormal(0, 3, SAMPLE_COUNT), 1000 + v
        ),
        "narrowing": lambda v: v * np.geomspace(100, 1e-4, SAMPLE_COUNT),
        "drifting": lambda v: v + np.linspace(0, 20, SAMPLE_COUNT),
    }.get(shape, np.asarray)
    return transform(true + noise), transform(true)


SHAPES = "normal,skewed,mostly zero,whole numbers,sorted,offset,saturated,scattered outliers,narrowing,drifting"


@pytest.mark.parametrize("shape", SHAPES.split(","))
def test_spearman_of_one_batch_and_of_per_step_reads(shape):
    x, y = generate_pairs(shape)
    single_batch, stepwise = tm.regression_metrics(mode="stream"), tm.regression_metrics(mode="stream")
    single_batch.update(x, y)
    for part in np.array_split(np.arange(SAMPLE_COUNT), 70):
        stepwise.update(x[part], y[part])
        assert stepwise.avg
    exact = stats.spearmanr(x, y)[0]
    assert abs(single_batch.avg.spearman - exact) < 1e-4
    assert abs(stepwise.avg.spearman - exact) < 1e-3


def test_spearman_of_merged_outputs_with_missing_targets(backend):
    x, y = (
        torch.tensor(np.stack(parts, 1))
        for parts in zip(generate_pairs("sorted"), generate_pairs("mostly zero"), generate_pairs("skewed"))
    )
    y[::3, 0], y[:, 2] = np.nan, np.nan
    first, second = (tm.regression_metrics(3, F.spearman("raw_values"), mode="stream") for _ in range(2))
    update_in_batches(first, x[:70_000], y[:70_000], 9000).merge(
        update_in_batches(second, x[70_000:], y[70_000:], 9000)
    )
    first.update(x[:900], y[:900])
    x, y = torch.cat([x, x[:900]]), torch.cat([y, y[:900]])
    exact = [stats.spearmanr(x[:, index], y[:, index], nan_policy="omit")[0] for index in range(2)]
    assert first.avg.spearman.tolist() == pytest.approx([*exact, np.nan], abs=1e-3, nan_ok=True)


@pytest.fixture
def coarse_sketch(monkeypatch):
    """Sketches of a few bins, used from the first sample."""
    monkeypatch.setattr(sketches, "MAX_EXACT_SCORES", 0)
    monkeypatch.setattr(sketches, "MAX_CELLS", 64)


def make_order_based_table(task):
    return {
        name: descriptor
        for name, descriptor in make_metric_table(task).items()
        if descriptor.name in ORDER_BASED_METRICS
    }


@pytest.mark.parametrize("variant", ["logits", "probabilities", "ties", "missing", "infinities"])
@pytest.mark.parametrize("task", CLASSIFICATION_TASKS)
def test_bounds_hold_with_coarse_bins(task, variant, coarse_sketch, backend):
    exact, stream = (
        update_in_batches(
            make_metrics(task, make_order_based_table(task), mode=mode), *generate_batch(task, variant=variant), 50
        )
        for mode in ("global", "stream")
    )
    for name, bounds in stream.bounds.items():
        low, value, estimate, high = np.array([bounds[0], exact.avg[name], stream.avg[name], bounds[1]])
        inside = (low <= value) & (value <= high) & (low <= estimate) & (estimate <= high)
        assert (inside | (np.isnan(value) & np.isnan(estimate))).all(), name


@pytest.mark.parametrize("variant", ["logits", "missing"])
@pytest.mark.parametrize("task", CLASSIFICATION_TASKS)
def test_ranking_sketch_is_independent_of_batch_order(task, variant, coarse_sketch, backend):
    scores, targets = generate_batch(task, variant=variant)
    single_batch, first, second = (make_metrics(task, make_order_based_table(task), mode="stream") for _ in range(3))
    single_batch.update(scores, targets)
    for index, part in enumerate(torch.randperm(240, generator=torch.Generator().manual_seed(0)).split(37)):
        metrics = (first, second)[index % 2]
        metrics.update(scores[part], targets[part])
        assert metrics.avg
    assert_close(first.merge(second).avg, single_batch.avg)


@pytest.mark.parametrize("is_weighted", [False, True])
@pytest.mark.parametrize(
    ("task", "column_count", "size"), [("binary", 1, 120_000), ("multiclass", 5, 30_000), ("multilabel", 70, 9000)]
)
def test_sketch_that_is_read_at_every_step_equals_one_that_is_read_once(task, column_count, size, is_weighted, backend):
    """Small batches enter a table score by score, and large ones sorted, in blocks of columns."""
    scores, targets = generate_batch(task, size, column_count=column_count)
    weights = torch.arange(size) % 3 + 0.5 if is_weighted else None
    once, stepped = (
        make_metrics(task, F.AUROC(), F.AUPRC(), column_count=column_count, mode="stream") for _ in range(2)
    )
    once.update(scores, targets, sample_weight=weights)
    for rows in torch.arange(size).split([size - 1200, *[100] * 12]):
        stepped.update(scores[rows], targets[rows], sample_weight=weights[rows] if is_weighted else None)
        assert stepped.avg
    assert_close(stepped.avg, once.avg)
    assert_close(dict(stepped.bounds), dict(once.bounds))


@pytest.mark.parametrize(("task", "column_count", "batch"), [("binary", 1, 100_000), ("multiclass", 2000, 400)])
def test_sketch_size_is_bounded(task, column_count, batch):
    metrics, sizes = make_metrics(task, F.AUROC(), column_count=column_count, mode="stream"), []
    for seed in range(4):
        metrics.update(*generate_batch(task, size=batch, column_count=column_count, seed=seed))
        assert metrics.avg.auroc > 0.7
        sizes.append(count_bytes(metrics._state.accumulator.state.synced))
    assert max(sizes) < 41 * min(sketches.MAX_CELLS, column_count << 15)


@pytest.mark.parametrize("offset", [-1e4, -1e2, 1e4])
@pytest.mark.parametrize("task", CLASSIFICATION_TASKS)
def test_sketch_resolves_distant_clusters(task, offset, backend):
    """Masked multiclass logits are set to `offset`. In the other tasks, half of the scores are shifted by it."""
    column_count = 10 if task == "multiclass" else 2
    scores, targets = generate_batch(task, SAMPLE_COUNT, column_count=column_count)
    uniform = torch.rand(scores.shape, generator=torch.Generator().manual_seed(1))
    scores = scores.masked_fill(uniform < 0.6, offset) if task == "multiclass" else scores + offset * (uniform < 0.5)
    exact, stream = (
        update_in_batches(make_metrics(task, column_count=column_count, mode=mode), scores, targets, 5000)
        for mode in ("global", "stream")
    )
    assert_close(stream.avg, exact.avg, 1e-3)
    assert all(low <= exact.avg[key] <= high for key, (low, high) in stream.bounds.items())


def test_spearman_sketch_resolves_distant_clusters(backend):
    x, y = (torch.tensor(values) for values in generate_pairs("normal"))
    x[::2] -= 1e4
    y[::4] -= 1e4
    metrics = update_in_batches(tm.regression_metrics(mode="stream"), x, y, 5000)
    assert_close(metrics.avg.spearman, stats.spearmanr(x, y)[0], 1e-3)
