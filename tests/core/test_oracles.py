"""The table of all metrics against the oracle, on both sides of every size threshold in the code."""

import inspect

import pytest
import torch
from sklearn.metrics import confusion_matrix

from tests.helpers import (
    CLASSIFICATION_TASKS,
    TASKS,
    Oracle,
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
from trackmetrics.backends import NUMPY_BACKEND
from trackmetrics.statistics import exact_ranking

pytestmark = pytest.mark.filterwarnings("error")


def test_metric_table_covers_every_descriptor():
    tested = {type(descriptor) for task in TASKS for descriptor in make_metric_table(task).values()}
    exported = {
        member
        for name, member in inspect.getmembers(F, inspect.isclass)
        if issubclass(member, F.MetricFunc) and name.islower()
    }
    exported -= {F.best_threshold, F.per_group, F.per_sample}  # See test_thresholds.py and test_aggregates.py.
    assert len(exported) > 50
    assert [member for member in exported if not any(issubclass(descriptor, member) for descriptor in tested)] == []


@pytest.mark.parametrize("variant", ["logits", "tied probabilities", "missing"])
@pytest.mark.parametrize("task", TASKS)
def test_every_metric_and_option(task, variant, mode, backend):
    metrics = update_in_batches(
        make_metrics(task, make_metric_table(task), mode=mode), *generate_batch(task, variant=variant), batch_size=70
    )
    assert_close(metrics.avg, compute_expected_table(task, variant))


@pytest.mark.parametrize("variant", ["probabilities", "ties", "infinities", "float16", "bfloat16", "float64"])
@pytest.mark.parametrize("task", TASKS)
def test_every_metric_on_other_dtypes_and_values(task, variant, mode, backend):
    metrics = update_in_batches(
        make_metrics(task, make_metric_table(task, defaults_only=True), mode=mode),
        *generate_batch(task, variant=variant),
        batch_size=70,
    )
    assert_close(metrics.avg, compute_expected_table(task, variant, defaults_only=True))


@pytest.mark.parametrize(("task", "column_count"), [("multiclass", 2), ("multilabel", 1), ("regression", 1)])
def test_minimum_column_count(task, column_count, mode, backend):
    metrics = make_metrics(
        task, make_metric_table(task, column_count, defaults_only=True), column_count=column_count, mode=mode
    )
    update_in_batches(metrics, *generate_batch(task, column_count=column_count), batch_size=70)
    assert_close(metrics.avg, compute_expected_table(task, column_count=column_count, defaults_only=True))


@pytest.mark.parametrize(("task", "column_count"), [("multiclass", 130), ("multilabel", 50), ("regression", 50)])
def test_many_columns(task, column_count, backend):
    specs = list_metric_specs(task, column_count, defaults_only=True)
    specs = {name: specs[name] for name in specs if any(part in name for part in ("acc", "auroc", "mcc", "ear"))}
    scores, targets = generate_batch(task, variant="missing", size=100, column_count=column_count)
    table = {name: spec.build() for name, spec in specs.items()}
    metrics = update_in_batches(make_metrics(task, table, column_count=column_count), scores, targets, batch_size=33)
    assert_close(metrics.avg, Oracle(task, scores, targets).compute_table(specs))


def test_ignore_index_inside_class_range(mode, backend):
    scores, targets = generate_batch("multiclass")
    oracle = Oracle("multiclass", scores, targets, ignore_index=0)
    table = {
        name: descriptor
        for name, descriptor in make_metric_table("multiclass").items()
        if "classes" not in name and "'k'" not in name
    }
    metrics = update_in_batches(
        make_metrics("multiclass", table, mode=mode, ignore_index=0), scores, targets, batch_size=100
    )
    prefixes = ("multiclass_accuracy", "multiclass_precision", "multiclass_auroc", "mcc", "binned")
    expected = oracle.compute_table(
        {
            name: spec
            for name, spec in list_metric_specs("multiclass").items()
            if name in table and name.startswith(prefixes)
        }
    )
    assert_close({name: value for name, value in metrics.avg.items() if name in expected}, expected)


@pytest.mark.parametrize("variant", ["logits", "tied probabilities", "missing"])
@pytest.mark.parametrize("task", TASKS)
def test_small_block_sizes_and_two_threads(task, variant, monkeypatch):
    monkeypatch.setattr(NUMPY_BACKEND, "block_size", 64)
    monkeypatch.setattr(NUMPY_BACKEND, "segment_size", 16)
    monkeypatch.setattr(exact_ranking, "MAX_FLOAT64_LOGITS", 0)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    metrics = make_metrics(task, make_metric_table(task))
    metrics.update(*generate_batch(task, variant=variant))
    assert_close(metrics.avg, compute_expected_table(task, variant))


@pytest.mark.parametrize("variant", ["logits", "ties", "missing"])
@pytest.mark.parametrize("task", TASKS)
def test_large_batches_and_long_rankings(task, variant):
    scores, targets = generate_batch(
        task, variant=variant, size=140_000 if task == "binary" else 50_000, column_count=3
    )
    small = make_metrics(task, column_count=3)
    expected = compute_expected_defaults(task, scores, targets)
    assert_close(
        update_in_batches(small, scores, targets, batch_size=1_000).avg,
        expected,
        1e-6 if task == "multiclass" else 1e-9,
    )
    # Repeating the data changes no metric, and makes a batch larger than one block.
    large = make_metrics(task, column_count=3)
    large.update(torch.cat([scores] * 8), torch.cat([targets] * 8))
    assert_close(large.avg, expected, 1e-6 if task == "multiclass" else 1e-9)


@pytest.mark.parametrize("position_count", [60, 2048])
@pytest.mark.parametrize("variant", ["logits", "missing", "bfloat16"])
@pytest.mark.parametrize("task", TASKS[1:])
def test_channels_first_layout_equals_flat_layout(task, variant, position_count, mode, backend):
    scores, targets = generate_batch(task, variant=variant, size=2 * position_count)
    flat, planar = (make_metrics(task, make_metric_table(task, defaults_only=True), mode=mode) for _ in range(2))
    flat.update(scores, targets)
    planar.update(*(x.unflatten(0, (2, 2, -1)).movedim(-1, 1 if x.ndim == 2 else -1) for x in (scores, targets)))
    assert_close(planar.avg, flat.avg)
    assert torch.equal(planar.targets.nan_to_num(), flat.targets.nan_to_num())


@pytest.mark.parametrize("size", [10, 5_000])
@pytest.mark.parametrize("task", CLASSIFICATION_TASKS)
def test_confusion_matrices(task, size, mode, backend):
    scores, targets = generate_batch(task, variant="missing", size=size)
    metrics = update_in_batches(make_metrics(task, mode=mode), scores, targets, batch_size=900)
    if task == "multiclass":
        expected = confusion_matrix(targets, scores.argmax(1), labels=range(4)).tolist()
    else:
        pairs = zip(targets.view(size, -1).T, scores.view(size, -1).T > 0)
        expected = [[[int(((t == i) & (p == j)).sum()) for j in (0, 1)] for i in (0, 1)] for t, p in pairs]
    assert metrics.confmat.dtype == torch.int64
    assert metrics.confmat.tolist() == (expected[0] if task == "binary" else expected)


@pytest.mark.parametrize("task", CLASSIFICATION_TASKS)
def test_descriptor_inherits_unset_options(task):
    scores, targets = generate_batch(task)
    settings = {"threshold": 0.3} if task != "multiclass" else {}
    metrics = make_metrics(task, F.Recall(), F.Accuracy(), own=F.Recall(average="micro"), average=None, **settings)
    metrics.update(scores, targets)
    oracle = Oracle(task, scores, targets)
    expected = {
        "recall": oracle.compute_metric("recall", average=None, **settings),
        "acc": oracle.compute_metric("acc", **settings),
        "own": oracle.compute_metric("recall", average="micro", **settings),
    }
    assert_close(metrics.avg, expected)
