"""`sample_weight` for every metric and entry point, against scikit-learn and against repeated rows."""

import math
from functools import cache

import pytest
import torch
import torchmetrics
from sklearn import metrics as sk

import trackmetrics as tm
from tests.helpers import (
    CLASSIFICATION_TASKS,
    TASKS,
    Oracle,
    RecordingSink,
    assert_close,
    compute_expected_defaults,
    compute_expected_table,
    generate_batch,
    generate_weights,
    get_size_option,
    list_metric_specs,
    make_metric_table,
    make_metrics,
    save_and_load,
    update_in_batches,
)
from trackmetrics import functional as F

pytestmark = pytest.mark.filterwarnings("error")
parametrize_tasks = pytest.mark.parametrize("task", TASKS)
SAMPLE_COUNT = 240
WEIGHTS = generate_weights(SAMPLE_COUNT)


@cache
def compute_weighted_table(task, variant="logits", defaults_only=True):
    oracle = Oracle(task, *generate_batch(task, variant=variant), WEIGHTS)
    return oracle.compute_table(list_metric_specs(task, defaults_only=defaults_only))


def make_table_container(task, **options):
    return make_metrics(task, make_metric_table(task, defaults_only=True), **options)


@pytest.mark.parametrize("variant", ["logits", "tied probabilities", "missing"])
@parametrize_tasks
def test_every_metric_and_option_matches_weighted_oracle(task, variant, mode, backend):
    metrics = make_metrics(task, make_metric_table(task), mode=mode)
    update_in_batches(metrics, *generate_batch(task, variant=variant), 70, sample_weight=WEIGHTS)
    assert_close(metrics.avg, compute_weighted_table(task, variant, defaults_only=False))


@parametrize_tasks
def test_integer_weights_equal_repeated_rows(task, mode, backend):
    scores, targets = generate_batch(task, variant="ties")
    counts = (4 * WEIGHTS).long()
    weighted, repeated = (make_metrics(task, make_metric_table(task), mode=mode) for _ in range(2))
    weighted.update(scores, targets, sample_weight=counts)
    repeated.update(scores.repeat_interleave(counts, 0), targets.repeat_interleave(counts, 0))
    assert_close([weighted.val, weighted.bat, weighted.avg], [repeated.avg] * 3)
    assert weighted.count == (counts > 0).sum()
    if task != "regression":
        assert weighted.confmat.tolist() == repeated.confmat.tolist()


@parametrize_tasks
def test_zero_weight_equals_mask_even_for_invalid_rows(task, mode, backend):
    scores, targets = generate_batch(task, variant="probabilities")
    scores, targets = (
        torch.cat([scores, 50 + scores[:5], math.nan * scores[:5]]),
        torch.cat([targets, targets[:10] + 9]),
    )
    metrics = make_table_container(task, mode=mode)
    metrics.update(scores, targets, sample_weight=(torch.arange(len(targets)) < SAMPLE_COUNT).float())
    assert_close(metrics.avg, compute_expected_table(task, "probabilities", defaults_only=True))
    assert metrics.count == SAMPLE_COUNT
    metrics.reset().update(scores, targets, sample_weight=torch.zeros(len(targets)))
    assert all(math.isnan(value) for value in metrics.avg.values())


@pytest.mark.parametrize("factor", [2.0**-40, 2.0**40])
@parametrize_tasks
def test_scale_of_weights_does_not_change_values(task, factor, mode):
    metrics = make_table_container(task, mode=mode)
    metrics.update(*generate_batch(task), sample_weight=WEIGHTS * factor)
    assert_close(metrics.avg, compute_weighted_table(task))


@pytest.mark.parametrize(
    "convert", [torch.Tensor.tolist, torch.Tensor.numpy, torch.Tensor.bfloat16, torch.nn.Parameter]
)
def test_weights_of_any_type(convert, backend):
    metrics = make_table_container("binary")
    metrics.update(*generate_batch("binary"), sample_weight=convert(WEIGHTS))
    assert_close(metrics.avg, compute_weighted_table("binary"))


@pytest.mark.parametrize("task", ["multilabel", "regression"])
def test_weight_per_target_cell(task, mode, backend):
    scores, targets = generate_batch(task)
    weights = generate_weights(targets.numel()).view(targets.shape)
    specs = {name: spec for name, spec in list_metric_specs(task).items() if spec.key != "exact_match"}
    metrics = make_metrics(task, {name: spec.build() for name, spec in specs.items()}, mode=mode)
    update_in_batches(metrics, scores, targets, 70, sample_weight=weights)
    assert_close(metrics.avg, Oracle(task, scores, targets, weights).compute_table(specs))


@pytest.mark.parametrize("position_count", [30, 2048])
@parametrize_tasks
def test_weight_per_sequence_with_mask_and_channels_first(task, position_count, mode, backend):
    scores, targets = generate_batch(task, 3 * position_count)
    weights, mask = torch.tensor([0.1, 2.7, 1.3]), torch.arange(len(targets)) % 5 > 0
    planes = [x.unflatten(0, (3, -1)).movedim(-1, 1 if x.ndim == 2 else -1) for x in (scores, targets)]
    metrics = make_metrics(task, mode=mode)
    metrics.update(*planes, mask=mask.view(3, -1), sample_weight=weights)
    expected = compute_expected_defaults(task, scores, targets, weights.repeat_interleave(position_count) * mask)
    assert_close(metrics.avg, expected, 1e-6)


@parametrize_tasks
def test_weighted_and_unweighted_batches_mix_through_merge_and_checkpoint(task, mode, backend):
    scores, targets = generate_batch(task)
    first, second = (make_table_container(task, mode=mode) for _ in range(2))
    first.update(scores[:40], targets[:40])
    first.update(scores[40:90], targets[40:90], sample_weight=WEIGHTS[40:90])
    first = save_and_load(first, make_table_container(task, mode=mode))
    first.update(scores[90:150], targets[90:150])
    second.update(scores[150:200], targets[150:200])
    second.merge(first).update(scores[200:], targets[200:], sample_weight=WEIGHTS[200:])
    weights = torch.cat([torch.ones(40), WEIGHTS[40:90], torch.ones(110), WEIGHTS[200:]])
    specs = list_metric_specs(task, defaults_only=True)
    assert_close(second.avg, Oracle(task, scores, targets, weights).compute_table(specs))


@parametrize_tasks
def test_stream_sketch_is_weighted(task, backend):
    scores, targets = generate_batch(task, 60_000)
    weights = (scores.view(len(scores), -1)[:, 0] + targets.view(len(scores), -1)[:, 0]).sin().float() + 1.01
    weights[:40_000] = 1  # The sketch exists before the first weight arrives.
    metrics = update_in_batches(make_metrics(task, mode="stream"), scores[:40_000], targets[:40_000], 10_000)
    assert metrics.avg
    update_in_batches(metrics, scores[40_000:], targets[40_000:], 7000, sample_weight=weights[40_000:])
    metrics = save_and_load(metrics, make_metrics(task, mode="stream"))
    expected = compute_expected_defaults(task, scores, targets, weights)
    assert_close(metrics.avg, expected, 1e-3 if task == "regression" else 1e-4)
    if task != "regression":
        assert all(low <= expected[key] <= high for key, (low, high) in metrics.bounds.items())


@pytest.mark.parametrize("task", CLASSIFICATION_TASKS)
def test_one_shot_functions_take_weights(task, backend):
    batch = generate_batch(task)
    oracle = Oracle(task, *batch, WEIGHTS)
    for function, key in [
        (F.accuracy, "acc"),
        (F.auroc, "auroc"),
        (F.auprc, "auprc"),
        (F.f1_score, "f1"),
        (F.iou, "iou"),
    ]:
        assert_close(function(*batch, sample_weight=WEIGHTS, **get_size_option(task)), oracle.compute_metric(key))


def test_multitask_container_and_metric_meter_take_weights(mode):
    scores, targets = generate_batch("binary")
    tasks, meter = tm.MultiTaskMetrics(click=tm.binary_metrics(mode=mode)), tm.MetricMeter(F.binary_f1_score())
    tasks.update(click={"input": scores, "target": targets, "sample_weight": WEIGHTS})
    meter.update(scores, targets, sample_weight=WEIGHTS)
    expected = compute_expected_defaults("binary", scores, targets, WEIGHTS)
    assert_close([tasks.avg.click, meter.avg], [expected, expected["f1"]])


@parametrize_tasks
def test_terms_and_ledger_are_weighted(task, mode, tmp_path):
    scores, targets = generate_batch(task)
    key, descriptor = ("mse", F.mse(multioutput="raw_values")) if task == "regression" else ("acc", F.Accuracy())
    metrics, sink = make_metrics(task, mode=mode, ratio=descriptor), RecordingSink()
    weights = torch.cat([torch.ones(60), WEIGHTS[60:] / 3])
    for step, rows in enumerate(torch.arange(SAMPLE_COUNT).split(60)):
        metrics.update(scores[rows], targets[rows], sample_weight=weights[rows] if step else None)
        metrics.log_to(sink, tmp_path, epoch_end=step == 3, figures=False)
    tm.flush()
    expected = compute_expected_defaults(task, scores, targets, weights)
    ratio_keys = [f"ratio/{index}" for index in range(4)] if task == "regression" else ["ratio"]
    assert_close(sum(map(sink.compute_ratio, ratio_keys)) / len(ratio_keys), expected[key])
    assert_close({name: tm.replay(tmp_path)[name] for name in expected}, expected)


@pytest.mark.parametrize("task", ["binary", "multiclass"])
def test_figures_are_weighted(task, mode):
    scores, targets = generate_batch(task)
    metrics, sink = make_metrics(task, mode=mode), RecordingSink()
    metrics.update(scores, targets, sample_weight=WEIGHTS)
    metrics.log_to(sink, epoch_end=True)
    tm.flush()
    figures, predicted = sink.get_figures(), scores > 0 if task == "binary" else scores.argmax(1)
    expected = sk.confusion_matrix(targets, predicted, sample_weight=WEIGHTS)
    assert_close([figures["confusion_matrix"].counts, metrics.confmat], [expected, expected])
    areas = [line.area for line in figures["roc_curve"].lines]
    assert_close(sum(areas) / len(areas), compute_expected_defaults(task, scores, targets, WEIGHTS)["auroc"])


def update_rank(rank, world_size, task, mode):
    scores, targets = generate_batch(task)
    metrics = make_metrics(task, mode=mode)
    metrics.update(scores[rank::2], targets[rank::2], sample_weight=WEIGHTS[rank::2] if rank else None)
    return metrics.avg


@parametrize_tasks
def test_weights_on_one_of_two_ranks(task, mode, jobs):
    weights = torch.where(torch.arange(SAMPLE_COUNT) % 2 == 1, WEIGHTS, 1)
    expected = compute_expected_defaults(task, *generate_batch(task), weights)
    assert_close(jobs(2).run(update_rank, task, mode), [expected, expected])


@parametrize_tasks
def test_weighted_update_accepts_meta_tensors(task, mode):
    metrics = make_table_container(task, mode=mode)
    update_in_batches(metrics, *(x.to("meta") for x in generate_batch(task)), 100, sample_weight=WEIGHTS.to("meta"))
    with pytest.raises(NotImplementedError, match="meta"):
        metrics.value()


def test_callable_with_sample_weight_parameter_receives_weights(mode):
    scores, targets = generate_batch("binary")
    metrics = tm.binary_metrics(
        mode=mode,
        brier=lambda preds, targets, sample_weight=None: sk.brier_score_loss(
            targets, preds, sample_weight=sample_weight
        ),
    )
    update_in_batches(metrics, scores, targets, 70, sample_weight=WEIGHTS)
    assert_close(metrics.avg.brier, Oracle("binary", scores, targets, WEIGHTS).compute_metric("brier"), 1e-6)


@pytest.mark.parametrize(
    "make_metric", [lambda: lambda preds, targets: preds.mean(), torchmetrics.classification.BinaryAUROC]
)
def test_metric_that_cannot_take_weights_raises(make_metric, mode):
    metrics = tm.binary_metrics(mode=mode, custom=make_metric())
    with pytest.raises((TypeError, ValueError), match="sample_weight"):
        metrics.update(*generate_batch("binary"), sample_weight=WEIGHTS)
    assert metrics.count == 0


@pytest.mark.parametrize("weight", [-1.0, math.nan, math.inf])
@parametrize_tasks
def test_invalid_weight_raises_and_drops_its_batch(task, weight, mode, backend):
    batch, metrics = generate_batch(task), make_table_container(task, mode=mode)
    metrics.update(*batch, sample_weight=WEIGHTS)
    with pytest.raises(ValueError, match="weight"):  # An accelerator reports it at the next read.
        metrics.update(*batch, sample_weight=WEIGHTS.index_fill(0, torch.tensor(7), weight))
        metrics.average()
    assert_close(metrics.avg, compute_weighted_table(task))


@pytest.mark.parametrize("weights", [torch.ones(239), torch.ones(4), torch.ones(240, 3), ["heavy"] * 240])
@parametrize_tasks
def test_weights_of_wrong_shape_or_type_raise(task, weights):
    metrics = make_metrics(task)
    with pytest.raises(ValueError, match="sample_weight"):
        metrics.update(*generate_batch(task), sample_weight=weights)
    assert metrics.count == 0
