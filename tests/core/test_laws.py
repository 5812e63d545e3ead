"""Invariants: values do not depend on batch size, order, merging or the entry point."""

import copy
import pickle

import pytest
import torch

import trackmetrics as tm
from tests.helpers import (
    CLASSIFICATION_TASKS,
    TASKS,
    assert_close,
    compute_expected_table,
    generate_batch,
    list_metric_specs,
    make_metric_table,
    make_metrics,
    update_in_batches,
)
from trackmetrics import functional as F

pytestmark = pytest.mark.filterwarnings("error")
ONE_SHOT_FUNCTIONS = {
    *("accuracy", "balanced_accuracy", "hamming_loss", "auroc", "auprc", "jaccard_index", "iou"),
    *("precision", "recall", "specificity", "f1_score", "fbeta_score"),
}
parametrize_tasks = pytest.mark.parametrize("task", TASKS)


@parametrize_tasks
@pytest.mark.parametrize("batch", [1, 239])
def test_values_are_invariant_to_batch_size_and_order(task, batch, mode):
    scores, targets = generate_batch(task, variant="missing")
    order = torch.randperm(len(targets), generator=torch.Generator().manual_seed(1))
    metrics = update_in_batches(
        make_metrics(task, make_metric_table(task), mode=mode), scores[order], targets[order], batch
    )
    assert_close(metrics.avg, compute_expected_table(task, "missing"))


@parametrize_tasks
def test_reads_and_empty_batches_between_updates(task, mode, backend):
    scores, targets = generate_batch(task, variant="missing")
    metrics = make_metrics(task, make_metric_table(task, defaults_only=True), mode=mode)
    for part, labels in zip(scores.split(81), targets.split(81)):
        metrics.update(part[:0], labels[:0])
        metrics.update(part, labels)
        assert metrics.count >= metrics.n > 0
        metrics.update(scores[::7], targets[::7])
        metrics.update([], [])
        assert all(value != value for value in metrics.val.values())
    assert_close(metrics.avg, compute_expected_table(task, "missing", defaults_only=True))


@parametrize_tasks
def test_merge_equals_concatenation(task, mode, backend):
    scores, targets = generate_batch(task, variant="missing")
    first, second, empty = (make_metrics(task, make_metric_table(task), mode=mode) for _ in range(3))
    first.update(scores[:50], targets[:50])
    second.update(scores[50:], targets[50:])
    before_merge = second.avg
    assert_close(empty.merge(first).merge(second).avg, compute_expected_table(task, "missing"))
    assert_close(second.avg, before_merge)


@parametrize_tasks
def test_val_and_bat_are_the_last_batch(task, mode, backend):
    metrics = make_metrics(task, make_metric_table(task), mode=mode)
    metrics.update(*generate_batch(task, seed=1))
    metrics.update(*generate_batch(task))
    assert_close(metrics.val, compute_expected_table(task))
    assert_close(metrics.bat, compute_expected_table(task))


@parametrize_tasks
def test_reset_clears_data_and_score_type(task, mode):
    metrics = make_metrics(task, make_metric_table(task), mode=mode)
    metrics.update(*generate_batch(task))
    metrics.reset().update(*generate_batch(task, variant="tied probabilities"))
    assert_close(metrics.avg, compute_expected_table(task, "tied probabilities"))


@parametrize_tasks
@pytest.mark.parametrize("copy_metrics", [copy.deepcopy, lambda metrics: pickle.loads(pickle.dumps(metrics))])
def test_copy_is_independent(task, copy_metrics, mode):
    scores, targets = generate_batch(task)
    metrics = update_in_batches(make_metrics(task, make_metric_table(task), mode=mode), scores[:100], targets[:100], 30)
    other = copy_metrics(metrics)
    other.update(scores[100:], targets[100:])
    assert_close(other.avg, compute_expected_table(task))
    assert metrics.count == 100


@parametrize_tasks
def test_torchmetrics_adapters_match_oracle(task, backend):
    scores, targets = generate_batch(task, variant="missing")
    adapters = {name: tm.as_torchmetric(descriptor) for name, descriptor in make_metric_table(task).items()}
    for adapter in adapters.values():
        adapter(scores[:100], targets[:100])
        adapter.update(scores[100:], targets[100:])
    assert_close(
        {name: adapter.compute() for name, adapter in adapters.items()}, compute_expected_table(task, "missing")
    )


@parametrize_tasks
def test_metric_meters_match_oracle(task):
    scores, targets = generate_batch(task, variant="missing")
    actual = {
        name: update_in_batches(tm.MetricMeter(descriptor), scores, targets, 100).avg
        for name, descriptor in make_metric_table(task, defaults_only=True).items()
    }
    assert_close(actual, compute_expected_table(task, "missing", defaults_only=True))


@parametrize_tasks
def test_descriptors_called_on_metric_state_match_oracle(task):
    metrics = make_metrics(task, lambda preds, targets: 0.0)
    metrics.update(*generate_batch(task))
    state = tm.MetricState(metrics.preds, metrics.targets, scores=generate_batch(task)[0])
    assert_close(
        {name: descriptor(state) for name, descriptor in make_metric_table(task).items()}, compute_expected_table(task)
    )


@pytest.mark.parametrize("task", CLASSIFICATION_TASKS)
def test_one_shot_functions_match_oracle(task, backend):
    actual, batch = {}, generate_batch(task, variant="missing")
    for name, spec in list_metric_specs(task).items():
        if (function_name := spec.factory_name.removeprefix(f"{task}_")) in ONE_SHOT_FUNCTIONS:
            actual[name] = getattr(F, function_name)(*batch, task=task, **spec.options)
    assert len({name.split("{")[0] for name in actual}) == len(ONE_SHOT_FUNCTIONS)
    assert {value.dtype for value in actual.values()} == {torch.float64}
    assert_close(actual, {name: compute_expected_table(task, "missing")[name] for name in actual})


@pytest.mark.parametrize("classes", [10, 100])
def test_equal_samples_tie_in_batches_of_any_size(classes, mode, backend):
    for seed in range(5):
        logits = torch.randn(classes, generator=torch.Generator().manual_seed(seed)).expand(4 * classes + 1, -1)
        metrics = tm.multiclass_metrics(classes, F.AUROC(average=None), mode=mode, from_logits=True)
        for part in torch.arange(len(logits)).split(4 * classes):
            metrics.update(logits[part], part % classes)
            assert metrics.count
        assert metrics.avg.auroc.tolist() == [0.5] * classes
