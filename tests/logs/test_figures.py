"""The figures of an epoch, against scikit-learn."""

import math

import numpy as np
import pytest
import torch
from scipy import special
from sklearn import metrics as sk
from sklearn.calibration import calibration_curve

import trackmetrics as tm
from tests.helpers import COLUMN_COUNT, MODES, TASKS, RecordingSink, generate_batch, make_metrics
from trackmetrics import functional as F


def figures_of(metrics, *batch, **options):
    sink = RecordingSink()
    metrics.update(*batch)
    metrics.log_to(sink, epoch_end=True, **options)
    return sink.get_figures()


def column(table, name):
    return [row[list(table.columns).index(name)] for row in table.rows]


@pytest.mark.parametrize("mode", MODES)
def test_which_figures_each_task_gets(mode):
    curves = {"pr_curve", "roc_curve", "scores", "per_class"}
    assert {task: set(figures_of(make_metrics(task, mode=mode), *generate_batch(task, 50))) for task in TASKS} == {
        "binary": curves | {"confusion_matrix"},
        "multiclass": curves | {"confusion_matrix"},
        "multilabel": curves,
        "regression": {"residuals", "predicted_vs_true", "per_class"},
    }
    assert set(figures_of(make_metrics("binary", F.F1(), mode=mode), *generate_batch("binary", 50))) == {
        "confusion_matrix",
        "per_class",
    }
    assert not figures_of(make_metrics("binary", mode=mode), *generate_batch("binary", 50), figures=False)
    assert not figures_of(make_metrics("binary", mode=mode), [], [])


@pytest.mark.parametrize("size", [60, 100_000])
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("task", TASKS[:3])
def test_curves_keep_their_shape_in_a_few_hundred_points(task, mode, size):
    input, target = generate_batch(task, size)
    figures = figures_of(make_metrics(task, mode=mode), input, target)
    x, y = input.double().numpy().reshape(size, -1), target.numpy()
    scores, truth = (special.softmax(x, 1), np.eye(COLUMN_COUNT)[y]) if task == "multiclass" else (special.expit(x), y)
    summarised = mode == "stream" and size > 60
    for index, (roc, pr) in enumerate(zip(figures["roc_curve"].lines, figures["pr_curve"].lines, strict=True)):
        labels, score = truth.reshape(size, -1)[:, index], scores[:, index]
        assert roc.area == pytest.approx(sk.roc_auc_score(labels, score), abs=1e-4 if summarised else 1e-6)
        assert pr.area == pytest.approx(sk.average_precision_score(labels, score), abs=1e-4 if summarised else 1e-6)
        assert max(len(roc.x), len(pr.x)) <= 400
        assert np.trapezoid(roc.y, roc.x) == pytest.approx(roc.area, abs=2e-4 if size > 60 else 1e-9)
        if size == 60:
            precision, recall, _ = sk.precision_recall_curve(labels, score)
            assert set(zip(pr.x, pr.y)) <= set(zip(recall, precision))
        assert np.trapezoid(pr.y, pr.x) == pytest.approx(pr.area, abs=3e-3 if size > 60 else 0.05)
        tp = [((score >= threshold) & (labels == 1)).sum() for threshold in np.linspace(0, 1, 101)]
        assert np.abs(pr.counts[0] - tp).max() <= size * 5e-4
        assert set(pr.counts.sum(0)) == {size}
    assert sum(map(np.sum, figures["scores"].series.values())) == target.numel()


def test_the_heatmap_and_the_table_carry_the_class_names():
    input, target = generate_batch("multiclass", 200)
    figures = figures_of(make_metrics("multiclass", class_names=dict(zip((3, 2, 1, 0), "dcba"))), input, target)
    assert figures["confusion_matrix"].counts.tolist() == sk.confusion_matrix(target, input.argmax(1)).tolist()
    assert list(figures["confusion_matrix"].labels) == column(figures["per_class"], "class") == list("abcd")
    for name, values in zip(
        ("precision", "recall", "f1", "support"), sk.precision_recall_fscore_support(target, input.argmax(1))
    ):
        assert column(figures["per_class"], name) == pytest.approx(values.tolist())


def test_a_thousand_classes_give_the_worst_confusions_and_ten_curves():
    target = torch.arange(3000) % 1000
    input = torch.randn(3000, 1000, generator=torch.Generator().manual_seed(0)) + 3 * torch.eye(1000)[target]
    input[target == 7, 9] = 99
    figures = figures_of(tm.multiclass_metrics(1000), input, target)
    assert "confusion_matrix" not in figures
    assert figures["confusions"].rows[0] == ("7", "9", 3, 1.0)
    areas = column(figures["per_class"], "auprc")
    shown = [line.area for line in figures["pr_curve"].lines]
    assert (len(areas), len(shown), min(shown), max(shown)) == (1000, 10, min(areas), max(areas))


def test_a_vocabulary_gives_a_table_of_its_most_frequent_classes():
    figures = figures_of(tm.multiclass_metrics(50_000, F.F1()), [49_999], [49_999])
    assert (set(figures), len(figures["per_class"].rows)) == ({"per_class"}, 10_000)
    assert figures["per_class"].rows[-1][:2] == ("49999", 1)


def test_binned_counts_give_curves_and_calibration_gives_a_diagram():
    input, target = generate_batch("binary", 500)
    metrics = tm.binary_metrics(F.binned_auprc(21), F.expected_calibration_error(bins=5))
    figures = figures_of(metrics, input, target)
    assert figures["pr_curve"].lines[0].area == pytest.approx(metrics.avg.binned_auprc)
    assert figures["roc_curve"].lines[0].area == pytest.approx(sk.roc_auc_score(target, (input.sigmoid() * 20).floor()))
    hits, confidence = calibration_curve(target, input.double().sigmoid(), n_bins=5)
    (line,) = figures["reliability"].lines
    assert (line.x, line.y) == (pytest.approx(confidence), pytest.approx(hits))


@pytest.mark.parametrize("size", [100, 100_000])
@pytest.mark.parametrize("mode", MODES)
def test_residuals(mode, size):
    input, target = (tensor[:, 0].clone() for tensor in generate_batch("regression", size))
    target[0] = math.nan
    figures = figures_of(tm.regression_metrics(mode=mode), input + 1, target)
    edges, (counts,) = figures["residuals"].edges, figures["residuals"].series.values()
    assert counts.sum() == size - 1
    assert np.average((edges[1:] + edges[:-1]) / 2, weights=counts) == pytest.approx(
        1 + (input - target).nanmean().item(), abs=0.02
    )
    (points,) = figures["predicted_vs_true"].lines
    assert min(size - 1, 300) <= len(points.x) <= 600
    assert np.mean(points.y - points.x) == pytest.approx(0.5, abs=0.25)


@pytest.mark.filterwarnings("ignore:.*are NaN")
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("score", [math.nan, math.inf, 0.5, 1e30])
def test_degenerate_epochs_are_drawn_without_a_warning(task, mode, score, tmp_path, recwarn):
    input, target = generate_batch(task, 5)
    metrics = make_metrics(task, mode=mode)
    metrics.update(torch.full_like(input, score), torch.zeros_like(target))
    sink = RecordingSink()
    metrics.log_to(sink, *[tmp_path] * (mode == "global" and score == 0.5), epoch_end=True)
    assert all("are NaN" in str(warning.message) for warning in recwarn)
    assert set(sink.get_figures()) <= {"per_class"} if math.isnan(score) else "per_class" in sink.get_figures()


@pytest.mark.parametrize(("predicted", "shown"), [([1e308, -1e308, 1.0], 1), ([5e-324, 1e-323, 0.0], 3)])
def test_residuals_at_the_ends_of_float64(predicted, shown):
    metrics, sink = tm.regression_metrics(), RecordingSink()
    metrics.update(predicted, [0.0] * 3)
    metrics.log_to(sink, epoch_end=True)
    (histogram,) = [record for report in sink.reports for record in report.records if hasattr(record, "edges")]
    assert histogram.series[""].sum() == shown


@pytest.mark.parametrize("task", TASKS)
def test_captions_name_the_phase_epoch_and_sample_count(task):
    sink, metrics = RecordingSink(), make_metrics(task)
    metrics.update(*generate_batch(task, 1200))
    metrics.log_to(sink, phase="val", epoch=3, epoch_end=True)
    assert {plot.caption for plot in sink.get_records(tm.records.Plot)} == {"val, epoch 3, 1,200 samples"}


@pytest.mark.parametrize("task", TASKS[:3])
def test_operating_points_and_baselines_equal_scikit_learn(task):
    scores, targets = generate_batch(task, variant="probabilities")
    sink, metrics = RecordingSink(), make_metrics(task, **({} if task == "multiclass" else {"threshold": 0.3}))
    metrics.update(scores, targets)
    metrics.log_to(sink, epoch_end=True)
    pr, roc = (sink.get_figures()[key] for key in ("pr_curve", "roc_curve"))
    assert pr.decision_rule == roc.decision_rule == ("top class" if task == "multiclass" else "threshold 0.3")
    one_hot = torch.eye(COLUMN_COUNT)
    predictions, targets = (
        (one_hot[scores.argmax(1)], one_hot[targets]) if task == "multiclass" else (scores > 0.3, targets)
    )
    for line, predicted, true in zip(pr.lines, *(one.reshape(240, -1).T.long() for one in (predictions, targets))):
        recall, false_positive_rate = sk.recall_score(true, predicted), 1 - sk.recall_score(1 - true, 1 - predicted)
        assert pr.operating_points[line.name] == pytest.approx((recall, sk.precision_score(true, predicted)))
        assert roc.operating_points[line.name] == pytest.approx((false_positive_rate, recall))
        assert pr.baselines[line.name] == pytest.approx(sk.average_precision_score(true, np.zeros(240)))
