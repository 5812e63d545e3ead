"""Numerical edge cases that cause silently wrong values, through every entry point."""

import gc
import math
import tracemalloc
import warnings
import weakref
from contextlib import contextmanager

import numpy as np
import pytest
import torch
from scipy import stats
from sklearn import metrics as sk

import trackmetrics as tm
from tests.helpers import (
    CLASSIFICATION_TASKS,
    ORDER_BASED_METRICS,
    TASKS,
    assert_close,
    compute_expected_table,
    generate_batch,
    make_metric_table,
    make_metrics,
    update_in_batches,
)
from trackmetrics import functional as F

pytestmark = pytest.mark.filterwarnings("error")
NAN = math.nan


def make_container_entry_point(metric_class):
    def compute_metric(descriptor, *batches):
        metrics = metric_class(value=descriptor)
        for batch in batches:
            metrics.update(*batch)
            metrics.avg  # noqa: B018
        return metrics.avg.value

    return compute_metric


def compute_in_multitask(descriptor, *batches):
    metrics = tm.MultiTaskMetrics(task=descriptor)
    for batch in batches:
        metrics.update(task=batch)
    return metrics.avg.task[descriptor.name]


def compute_in_torchmetric(descriptor, *batches):
    metric = tm.as_torchmetric(descriptor)
    for batch in batches:
        metric(*batch)
    return metric.compute().tolist()


ENTRY_POINTS = {
    "global": make_container_entry_point(tm.GlobalMetrics),
    "stream": make_container_entry_point(tm.StreamMetrics),
    "task": compute_in_multitask,
    "torchmetric": compute_in_torchmetric,
}


@pytest.fixture(params=ENTRY_POINTS)
def compute_metric(request, backend):
    def compute_through_entry_point(descriptor, *batches):
        return ENTRY_POINTS[request.param](descriptor, *[tuple(map(torch.as_tensor, batch)) for batch in batches])

    return compute_through_entry_point


def test_batches_are_pooled_and_not_averaged(compute_metric):
    first = [0.9] * 40 + [0.1] * 110, [1] * 90 + [0] * 60
    second = [0.9] * 20 + [0.1] * 130, [1] * 30 + [0] * 120
    assert compute_metric(F.binary_recall(), first, second) == 0.5
    assert compute_metric(F.rmse(), ([1.0] * 4, [0.0] * 4), ([9.0] * 4, [0.0] * 4)) == math.sqrt(41)


def test_final_batch_of_one_sample(compute_metric):
    batches, x, y = [([1.0, 2.5, 2.0], [1.0, 2.0, 3.0]), ([5.0], [4.0])], [1, 2.5, 2, 5], [1, 2, 3, 4]
    assert_close(compute_metric(F.r2_score(), *batches), sk.r2_score(y, x))
    assert_close(compute_metric(F.pearson(), *batches), stats.pearsonr(x, y)[0])
    assert_close(compute_metric(F.spearman(), *batches), stats.spearmanr(x, y)[0])


def test_score_type_is_inferred_once_per_epoch(compute_metric):
    in_range, out_of_range = ([0.2, 0.4], [1, 1]), ([-3.0, 2.0], [0, 1])
    assert (
        compute_metric(F.binary_accuracy(), in_range, out_of_range)
        == compute_metric(F.binary_accuracy(), out_of_range, in_range)
        == 1
    )


@pytest.mark.parametrize("task", CLASSIFICATION_TASKS)
def test_late_logits_apply_to_whole_epoch(task, mode, backend):
    batches = [generate_batch(task, variant="probabilities"), generate_batch(task)]
    actual, declared = (
        make_metrics(task, make_metric_table(task), mode=mode, from_logits=flag) for flag in (None, True)
    )
    for batch in batches:
        actual.update(*batch), declared.update(*batch), actual.avg
    assert_close(actual.avg, declared.avg)


def test_rounding_errors_and_ignored_cells_do_not_imply_logits(compute_metric):
    assert compute_metric(F.binary_accuracy(), ([1 + 2**-23, 0.2, -1e-9], [1, 0, 0])) == 1
    assert compute_metric(F.binary_accuracy(), ([0.9, 0.2, -1e4], [1, 0, -100])) == 1
    assert compute_metric(F.multilabel_accuracy(2), ([[0.9, -1e4], [0.2, 0.1]], [[1, -100], [0, 0]])) == 1
    assert compute_metric(F.multiclass_brier_score(2), ([[1.0, 0.0], [-1e4, 0.0]], [0, -100])) == 0


@pytest.mark.parametrize("base", [20.0, 200.0, 20_000.0])
def test_large_logits_keep_their_order(compute_metric, base):
    logits, targets = base + torch.arange(4.0), [0, 0, 1, 1]
    for metric_class in (F.AUROC, F.AUPRC):
        assert compute_metric(metric_class(), (logits, targets)) == 1
        assert compute_metric(metric_class(num_classes=2), (torch.stack([0 * logits, logits], 1), targets)) == 1


def test_half_precision(compute_metric):
    assert compute_metric(F.binary_accuracy(), (torch.tensor([0.004, 0.002, -2, 3]).bfloat16(), [1, 1, 0, 1])) == 1
    assert compute_metric(F.mse(), (torch.full((4096,), 20.0).half(), torch.zeros(4096).half())) == 400


@pytest.mark.parametrize("metric_class", [F.AUROC, F.AUPRC, F.F1, F.binned_auprc, F.IoU, F.BalancedAccuracy])
def test_absent_class_is_excluded_from_average(compute_metric, metric_class):
    assert compute_metric(metric_class(num_classes=4), (torch.eye(4)[:3], [0, 1, 2])) == 1


def test_ignored_class_is_excluded_from_average(compute_metric):
    batch = [0, 0, 1, 1, 0, 2, 2, 2], [0, 0, 1, 1, 1, 2, 2, 2]
    assert_close(compute_metric(F.multiclass_f1_score(3, ignore_index=0), batch), 0.9)


def test_classes_option_keeps_false_positives_of_other_classes(compute_metric):
    predicted, true = [1, 1, 1, 2, 0], [0, 0, 1, 2, 2]
    expected = sk.f1_score(true, predicted, labels=[1, 2], average="micro")
    assert_close(compute_metric(F.multiclass_f1_score(3, "micro", classes=[1, 2]), (predicted, true)), expected)


@pytest.mark.parametrize("task", TASKS)
def test_no_valid_samples_give_nan(task, mode, backend):
    scores, targets = generate_batch(task)
    metrics = make_metrics(task, make_metric_table(task), mode=mode)
    for batch in [None, (scores[:0], targets[:0]), (scores, 0 * targets + (NAN if task == "regression" else -100))]:
        batch and metrics.update(*batch)
        assert all(np.isnan(np.asarray(value)).all() for view in (metrics.val, metrics.avg) for value in view.values())
    assert metrics.count == 0


def test_fully_ignored_label_is_excluded_from_average(compute_metric):
    batch = [[0.9, 0.9], [0.1, 0.9]], [[1, -100], [0, -100]]
    assert {
        compute_metric(metric_class(num_labels=2), batch)
        for metric_class in (F.AUROC, F.AUPRC, F.F1, F.Accuracy, F.mcc)
    } == {1}


def test_constant_predictions_score_at_chance(compute_metric):
    assert compute_metric(F.mcc(), ([0.0] * 100, [1] + [0] * 99)) == 0
    assert compute_metric(F.mcc(num_classes=3), ([0] * 100, [1] + [0] * 99)) == 0
    assert compute_metric(F.multiclass_accuracy(10, k=3), (torch.zeros(10, 10), torch.arange(10))) == 0.3
    assert math.isnan(compute_metric(F.pearson(), ([0.1] * 7, [1.0, 2, 3, 4, 5, 6, 7])))


@pytest.mark.parametrize("nan_rows", [slice(None), slice(3, 4)])
@pytest.mark.parametrize("task", TASKS)
def test_nan_scores_give_nan_and_one_warning(task, nan_rows, mode, backend):
    scores, targets = generate_batch(task)
    scores[nan_rows] = NAN
    metrics = update_in_batches(make_metrics(task, make_metric_table(task), mode=mode), scores, targets, 100)
    count = len(scores[nan_rows]) * (1 if task in ("binary", "multiclass") else 4)
    with pytest.warns(RuntimeWarning, match=f"^{count} of the predictions are NaN") as caught:
        values, _ = metrics.avg, metrics.val
    assert len(caught) == 1
    assert [name for name, value in values.items() if not np.isnan(np.asarray(value)).all()] == []


def test_nan_scores_affect_only_their_column(mode):
    metrics = tm.multilabel_metrics(2, F.AUROC(average=None), F.F1(average=None), F.AUPRC(), mode=mode)
    metrics.update([[0.9, NAN], [0.1, 0.2]], [[1, 1], [0, 0]])
    with pytest.warns(RuntimeWarning, match="1 of"):
        assert_close(metrics.avg, {"auroc": [1, NAN], "f1": [1, NAN], "auprc": NAN})


@pytest.mark.parametrize(("mean", "deviation"), [(1e4, 1), (0, 1e-4), (1e9, 1)])
def test_large_offset_and_small_variance_keep_precision(compute_metric, mean, deviation):
    y, noise = np.random.default_rng(0).normal(size=(2, 600)) * deviation
    x, y = mean + y + 2 * noise, mean + y
    batches = list(zip(np.split(x, 6), np.split(y, 6)))
    assert_close(compute_metric(F.r2_score(), *batches), sk.r2_score(y, x))
    assert_close(compute_metric(F.pearson(), *batches), stats.pearsonr(x - mean, y - mean)[0])


@pytest.mark.parametrize("task", TASKS)
def test_counts_past_32_bits(task):
    table = {
        name: descriptor
        for name, descriptor in make_metric_table(task, defaults_only=True).items()
        if descriptor.name not in ORDER_BASED_METRICS
    }
    metrics = make_metrics(task, table, mode="stream")
    metrics.update(*generate_batch(task))
    for _ in range(36):
        metrics.merge(metrics)
    assert metrics.count == 240 << 36
    assert_close(metrics.avg, {name: compute_expected_table(task, defaults_only=True)[name] for name in table})


def test_sums_of_ranks_past_32_bits():
    values = torch.arange(3_000_000.0)
    assert F.auroc(values, values >= 1_000_000) == 1
    assert_close(F.spearman()(tm.MetricState(values, -values)), -1)


@pytest.mark.parametrize("dtype", ["bool", "uint8", "int8", "int16", "int32", "float16", "bfloat16", "float32"])
def test_targets_of_any_dtype(compute_metric, dtype):
    scores, targets = generate_batch("binary")
    assert_close(
        compute_metric(F.mcc(), (scores, targets.to(getattr(torch, dtype)))), sk.matthews_corrcoef(targets, scores > 0)
    )
    if dtype != "bool":
        classes = torch.tensor([120, 100, 3]).to(getattr(torch, dtype))
        assert compute_metric(F.multiclass_f1_score(121), (classes, classes)) == 1


def test_uint8_label_does_not_alias_ignore_index(compute_metric):
    labels = torch.tensor([156, 0], dtype=torch.uint8)  # -100 overflows to 156.
    assert compute_metric(F.multiclass_accuracy(200), ([1, 0], labels)) == 0.5


def test_missing_targets_are_masked_per_output(compute_metric):
    batch = [[1, 5], [2, 1], [9, 2]], [[1, NAN], [2, 1], [3, NAN]]
    assert_close(compute_metric(F.mse(2, multioutput="raw_values"), batch), [12, 0])


@pytest.mark.parametrize("batch", [8, 120])
@pytest.mark.parametrize("task", TASKS)
def test_reused_input_buffer_does_not_change_state(task, batch, mode, backend, monkeypatch):
    monkeypatch.setattr("trackmetrics.state.buffers.HOST_BUFFER_BYTES", 128 if batch > 8 else 1 << 20)
    scores, targets = generate_batch(task)
    metrics, buffers = (
        make_metrics(task, make_metric_table(task, defaults_only=True), mode=mode),
        (scores[:batch] * 0, targets[:batch] * 0),
    )
    for pair in zip(scores.split(batch), targets.split(batch)):
        metrics.update(*(buffer.copy_(part) for buffer, part in zip(buffers, pair)))
    buffers[0].zero_(), buffers[1].zero_(), metrics.preds.zero_(), metrics.targets.zero_()
    assert_close(metrics.avg, compute_expected_table(task, defaults_only=True))


@pytest.mark.parametrize("task", TASKS)
def test_autograd_graph_is_not_retained(task, mode, backend):
    scores, targets = generate_batch(task)
    leaf = scores.requires_grad_()
    metrics, meter = make_metrics(task, mode=mode, own=lambda preds, targets: preds.mean()), tm.AverageMeter()
    metrics.update(leaf * leaf, targets)
    meter.update((leaf * leaf).mean())
    reference = weakref.ref(leaf)
    del leaf, scores
    assert reference() is None or (gc.collect() and reference() is None)
    assert (metrics.count, meter.count) == (240, 1)


@contextmanager
def override_setting(set_value, value, default):
    set_value(value)
    try:
        yield
    finally:
        set_value(default)


@pytest.mark.parametrize(
    "context",
    [
        torch.inference_mode,
        lambda: torch.autocast("cpu", torch.bfloat16),
        lambda: torch.device("meta"),
        lambda: np.errstate(all="raise"),
        lambda: override_setting(torch.use_deterministic_algorithms, True, False),
        lambda: override_setting(torch.set_default_dtype, torch.float64, torch.float32),
        lambda: override_setting(torch.set_default_dtype, torch.bfloat16, torch.float32),
    ],
)
@pytest.mark.parametrize("task", TASKS)
def test_global_torch_and_numpy_settings_do_not_change_values(task, context, mode, backend):
    scores, targets = generate_batch(task)
    metrics = make_metrics(task, make_metric_table(task, defaults_only=True), mode=mode)
    with context():
        assert update_in_batches(metrics, scores[:100], targets[:100], 60).avg
    metrics.update(scores[100:], targets[100:])
    assert_close(metrics.avg, compute_expected_table(task, defaults_only=True))


def test_different_thresholds_have_separate_counts(mode):
    metrics = tm.binary_metrics({"low": F.binary_recall(0.5), "high": F.binary_recall(0.9)}, mode=mode)
    metrics.update([0.95, 0.05], [1, 0])
    metrics.update([0.6, 0.6, 0.7, 0.7], [1, 1, 1, 1])
    assert metrics.avg == {"low": 1, "high": 0.2}


def test_different_thresholds_have_separate_counts_in_metric_collection():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        import torchmetrics
    recalls = {"low": F.binary_recall(0.5), "high": F.binary_recall(0.9)}
    collection = torchmetrics.MetricCollection(
        {name: tm.as_torchmetric(descriptor) for name, descriptor in recalls.items()}
    )
    collection.update(torch.tensor([0.95, 0.05]), torch.tensor([1, 0]))
    collection.update(torch.tensor([0.6, 0.6, 0.7, 0.7]), torch.ones(4))
    assert collection.compute() == {"low": 1, "high": 0.2}


@contextmanager
def trace_memory():
    """Yield a function that returns the current and peak bytes allocated by NumPy and Python."""
    tracemalloc.start()
    try:
        yield tracemalloc.get_traced_memory
    finally:
        tracemalloc.stop()


def test_memory_is_linear_in_class_count(mode):
    scores, targets = torch.randn(32, 50_000), torch.arange(32)
    scores[:16, :16] += 100 * torch.eye(16)
    with trace_memory() as get_traced_bytes:
        metrics = update_in_batches(
            tm.multiclass_metrics(50_000, F.Accuracy(), F.F1(), F.mcc(), mode=mode), scores, targets, 8
        )
        assert metrics.avg.acc == sk.accuracy_score(targets, scores.argmax(1))
        assert get_traced_bytes()[1] < 400 * 50_000


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_stored_scores_have_small_memory_overhead(dtype):
    scores, targets = torch.randn(200_000, 10).to(dtype), torch.randint(10, (200_000,))
    with trace_memory() as get_traced_bytes:
        metrics = update_in_batches(tm.multiclass_metrics(10), scores, targets, 256)
        assert metrics.count == len(targets)
        assert get_traced_bytes()[0] < 1.15 * scores.nbytes


@pytest.mark.parametrize("batch", [10, 5000])
def test_explicit_max_stored_bytes_raises(batch):
    scores, targets = generate_batch("binary", size=40_000)
    metrics = tm.binary_metrics(max_stored_bytes=100_000)
    with pytest.raises(RuntimeError, match='mode="stream"'):
        update_in_batches(metrics, scores, targets, batch)
    assert metrics.count == 20_000
    assert_close(metrics.avg.auroc, sk.roc_auc_score(targets[:20_000], scores[:20_000]))


@pytest.mark.parametrize(
    ("logits", "loss"),
    [
        ([torch.finfo(torch.float32).min] * 3, math.log(3)),
        ([-math.inf] * 3, math.log(3)),
        ([math.inf, 0, 0], math.inf),
        ([2.0**127, 2.0**126, 0], 2.0**126),
    ],
)
def test_log_loss_of_extreme_logits(logits, loss, backend):
    state = tm.MetricState(torch.tensor([logits]), torch.tensor([1]))
    assert F.multiclass_log_loss(3)(state).item() == pytest.approx(loss)


@pytest.mark.parametrize("fill", [torch.finfo(torch.float32).min, -math.inf])
def test_fully_masked_logits_rank_as_uniform(fill, mode):
    logits, targets = generate_batch("multiclass", size=15_000, column_count=10)
    actual = []
    for value in (fill, 0.0):
        metrics = tm.multiclass_metrics(10, F.AUROC(), mode=mode)
        metrics.update(logits.index_fill(0, torch.arange(0, 15_000, 9), value), targets)
        actual.append(metrics.avg.auroc)
    assert actual[0] == pytest.approx(actual[1], abs=1e-6)


def test_per_class_auroc_of_bfloat16_logits_matches_float64():
    rng = np.random.default_rng(0)
    targets = rng.integers(1000, size=1000)
    logits = torch.tensor(rng.normal(size=(1000, 1000)) + 2 * np.eye(1000)[targets]).bfloat16()
    narrow, wide = (F.auroc(x, targets, num_classes=1000, average=None) for x in (logits, logits.double()))
    assert narrow.tolist() == pytest.approx(wide.tolist(), abs=1e-9, nan_ok=True)


@pytest.mark.parametrize("task", CLASSIFICATION_TASKS)
def test_nan_scores_give_nan_in_confusion_matrix(task):
    metrics = make_metrics(task, column_count=2)
    metrics.update([[NAN, 0.2], [0.9, 0.1]], [0, 0] if task == "multiclass" else [[0, 0], [1, 0]])
    with pytest.warns(RuntimeWarning, match="NaN"):
        assert metrics.confmat.isnan().sum() == 4
