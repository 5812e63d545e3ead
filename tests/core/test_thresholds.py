"""Best thresholds, thresholds per label and curves, against scikit-learn and by applying each threshold."""

import math

import numpy as np
import pytest
import torch
from sklearn import metrics as sk

import trackmetrics as tm
from tests.helpers import (
    Oracle,
    RecordingSink,
    assert_close,
    generate_batch,
    generate_weights,
    make_metrics,
    save_and_load,
    update_in_batches,
)
from trackmetrics import functional as F
from trackmetrics.records import Curves
from trackmetrics.sinks.tables import tabulate

pytestmark = pytest.mark.filterwarnings("error")
WEIGHTS = generate_weights(240)


def compute_best_f1(truth, scores, weights=None):
    weights = None if weights is None else weights.numpy()
    _, fp, fn, tp, _ = sk.confusion_matrix_at_thresholds(truth.numpy(), scores.double().numpy(), sample_weight=weights)
    return (2 * tp / (2 * tp + fp + fn)).max()


def apply_best_threshold(task, metric, scores, targets, mode="global", **update_options):
    search = make_metrics(task, cut=F.best_threshold(metric), mode=mode)
    search.update(scores, targets, **update_options)
    applied = make_metrics(task, {"value": metric}, threshold=search.avg.cut, mode=mode)
    applied.update(scores, targets, **update_options)
    return applied.avg.value


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("variant", ["logits", "probabilities", "ties", "infinities"])
@pytest.mark.parametrize("weights", [None, WEIGHTS], ids=["unweighted", "weighted"])
def test_best_threshold_reproduces_best_value(variant, dtype, weights, mode, backend):
    scores, targets = generate_batch("binary", variant=variant)
    scores = scores.to(dtype)
    expected = compute_best_f1(targets, scores.double().clamp(-1e300, 1e300), weights)
    assert_close(apply_best_threshold("binary", F.F1(), scores, targets, mode, sample_weight=weights), expected)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64], ids=str)
def test_best_threshold_separates_adjacent_scores(dtype, backend):
    logits = (-30.0, -3.3, 1.5, 17.0) if dtype != torch.float64 else ()
    for center in (0.0, 1e-3, 0.3, 0.5, 0.99, *logits):
        low = torch.tensor(center, dtype=dtype)
        for _ in range(2):  # Ties round to even, so both parities matter.
            scores = torch.stack([low, low := torch.nextafter(low, low + 1)])
            assert apply_best_threshold("binary", F.Accuracy(), scores, torch.tensor([0, 1])) == 1, scores


@pytest.mark.parametrize("scores", [[-2.0, 3.0], [0.2, 0.7], [0.5, 1.0], [-500.0, 30.0]])
@pytest.mark.parametrize("label", [0, 1])
def test_best_threshold_of_one_class(scores, label):
    assert apply_best_threshold("binary", F.HammingLoss(), scores, [label, label]) == 0


def test_best_threshold_warns_if_no_probability_expresses_the_cut():
    with pytest.warns(RuntimeWarning, match="equal in float64"):
        assert apply_best_threshold("binary", F.Accuracy(), [-1.0, 50.0, 60.0], [0, 0, 1]) == 2 / 3


def test_best_threshold_for_each_label_or_for_all(mode, backend):
    scores, targets = generate_batch("multilabel")
    expected = [compute_best_f1(*column) for column in zip(targets.T, scores.T)]
    assert_close(apply_best_threshold("multilabel", F.F1(average=None), scores, targets, mode), expected)
    pooled = apply_best_threshold("multilabel", F.F1(average="micro"), scores, targets, mode)
    assert_close(pooled, compute_best_f1(targets.ravel(), scores.ravel()))


def test_sketch_gives_near_best_threshold_and_bounds():
    scores, targets = generate_batch("binary", 100_000)
    assert_close(
        apply_best_threshold("binary", F.F1(), scores, targets, "stream"), compute_best_f1(targets, scores), 1e-4
    )
    metrics = tm.binary_metrics(F.recall_at_precision(0.8), F.precision_at_recall(0.8), mode="stream")
    metrics.update(scores, targets)
    for name, (low, high) in metrics.bounds.items():
        assert low <= Oracle("binary", scores, targets).compute_metric(name, level=0.8) <= high < low + 1e-3


def test_thresholds_per_label_survive_checkpoint_and_replay(tmp_path):
    first, second = (make_metrics("multilabel", F.F1(), threshold=[0.1, 0.4, 0.6, 0.8]) for _ in range(2))
    first.update(*generate_batch("multilabel"))
    first.log_to(tmp_path, epoch_end=True, figures=False)
    assert save_and_load(first, second).avg == tm.replay(tmp_path) == first.avg
    with pytest.raises(ValueError, match="threshold"):
        save_and_load(first, make_metrics("multilabel", F.F1(), threshold=[0.1, 0.4, 0.6, 0.9]))


@pytest.mark.parametrize(
    ("create", "message"),
    [
        (lambda: tm.multilabel_metrics(3, threshold=[0.1, 0.2]), "threshold has 2 values"),
        (lambda: tm.multilabel_metrics(2, threshold=[0.1, math.nan]), "threshold must be"),
        (lambda: tm.multiclass_metrics(3, F.best_threshold(F.F1())), "binary or multilabel"),
        (lambda: F.best_threshold(F.AUROC()), "count metric"),
        (lambda: F.recall_at_precision(95), "level must be"),
        (lambda: tm.binary_metrics().compute_curve("det"), "kind must be"),
        (lambda: tm.binary_metrics(F.F1()).compute_curve("pr"), "store_scores=True"),
        (lambda: tm.binary_metrics(mode="stream", store_scores=True), 'mode="global"'),
    ],
)
def test_invalid_arguments(create, message):
    with pytest.raises((TypeError, ValueError), match=message):
        create()


@pytest.mark.parametrize("variant", ["logits", "tied probabilities", "missing"])
@pytest.mark.parametrize("task", ["binary", "multiclass", "multilabel"])
@pytest.mark.parametrize("weights", [None, WEIGHTS], ids=["unweighted", "weighted"])
def test_curves_match_scikit_learn(task, variant, weights, mode, backend):
    scores, targets = generate_batch(task, variant=variant)
    options = {} if weights is None else {"sample_weight": weights}
    metrics = update_in_batches(make_metrics(task, mode=mode), scores, targets, 70, **options)
    pr, roc = (
        metrics.compute_curve(kind) if task == "binary" else metrics.compute_curve(kind)[0] for kind in ("pr", "roc")
    )
    oracle = Oracle(task, scores, targets, weights)
    arrays = oracle.truth, oracle.ranking_keys, oracle.weights, oracle.probabilities
    truth, keys, weights, probabilities = (array[oracle.valid[:, 0], 0] for array in arrays)
    precision, recall, thresholds = sk.precision_recall_curve(truth, keys, sample_weight=weights)
    fpr, tpr, _ = sk.roc_curve(truth, keys, sample_weight=weights, drop_intermediate=False)
    assert_close([pr.precision, pr.recall, roc.fpr, roc.tpr], [precision[-2::-1], recall[-2::-1], fpr, tpr])
    assert_close(pr.threshold, [probabilities[keys == key][0] for key in thresholds[::-1]], 1e-6)


def test_curves_of_tasks_by_class_name_and_without_data():
    tasks = tm.MultiTaskMetrics(
        tags=tm.multilabel_metrics(2, F.F1(), class_names=["a", "b"], store_scores=True),
        empty=tm.binary_metrics(),
        loss=tm.AverageMeter(),
    )
    tasks.update(tags=([[0.9, 0.1], [0.2, 0.3]], [[1, -100], [0, -100]]))
    curves = tasks.compute_curve("pr")
    assert list(curves) == ["tags", "empty"]
    assert curves.tags.a.precision.tolist() == [1, 0.5]
    assert len(curves.tags.b.threshold) == len(curves.empty.recall) == 0


@pytest.mark.parametrize("variant", ["logits", "tied probabilities"])
@pytest.mark.parametrize("weights", [None, WEIGHTS / 7], ids=["unweighted", "weighted"])
def test_thresholds_of_computed_and_logged_curves_reproduce_their_points(variant, weights):
    scores, targets = generate_batch("binary", variant=variant)
    metrics, sink = tm.binary_metrics(), RecordingSink()
    metrics.update(scores, targets, sample_weight=weights)
    metrics.log_to(sink, epoch_end=True)
    tm.flush()
    records = [record for report in sink.reports for record in report.records]
    table = tabulate(next(one for one in records if isinstance(one, Curves) and one.kind == "roc"))
    assert table.columns[-1] == "threshold"
    curve = metrics.compute_curve("roc")
    points = [*(row[1:] for row in table.rows), *np.transpose([curve.fpr, curve.tpr, curve.threshold])]
    for fpr, tpr, threshold in points:
        options = {"threshold": threshold, "sample_weight": weights}
        assert_close([1 - F.specificity(scores, targets, **options), F.recall(scores, targets, **options)], [fpr, tpr])
