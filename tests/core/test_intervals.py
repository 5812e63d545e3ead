"""Bootstrap intervals and comparisons, against SciPy, against the replicates as weights, and by simulation."""

import math

import numpy as np
import pytest
import torch
import torchmetrics
from scipy import stats
from sklearn import metrics as sk

import trackmetrics as tm
from benchmarks.coverage import simulate
from tests.helpers import (
    TASKS,
    Oracle,
    RecordingSink,
    assert_close,
    generate_batch,
    generate_weights,
    list_metric_specs,
    make_metric_table,
    make_metrics,
    save_and_load,
    update_in_batches,
)
from trackmetrics import functional as F
from trackmetrics.inference import samples
from trackmetrics.inference.cells import can_resample_cells
from trackmetrics.inference.poisson import draw_cell_counts, draw_sample_counts

pytestmark = pytest.mark.filterwarnings("error")
WEIGHTS = generate_weights(240) + 0.25


def create_filled(task, *metrics, variant="logits", size=240, weights=None, **options):
    container = make_metrics(task, *metrics, **options)
    container.update(*generate_batch(task, size, variant=variant), sample_weight=weights)
    return container


def get_view(container):
    return container.sync()._node.state.accumulator.get_synced_view("rank")


@pytest.mark.parametrize("mean", [0, 1, 3, 16, 17, 10**10])
def test_draws_follow_poisson_distribution(mean):
    draws = draw_cell_counts(np.random.default_rng(0), 500, np.full(200, mean)).ravel()
    for point in stats.poisson.ppf([0.01, 0.3, 0.5, 0.9], mean):
        assert (draws <= point).mean() == pytest.approx(stats.poisson.cdf(point, mean), abs=0.005)


@pytest.mark.parametrize(
    ("variant", "weights"), [("logits", None), ("tied probabilities", WEIGHTS), ("missing", WEIGHTS)]
)
@pytest.mark.parametrize("task", TASKS)
def test_every_replicate_equals_its_counts_as_weights(task, variant, weights, monkeypatch):
    monkeypatch.setattr(samples, "_BLOCK_SIZE", 20_000)
    scores, targets = generate_batch(task, variant=variant)
    cuts = {"cut": F.best_threshold(F.F1())} if task in ("binary", "multilabel") else {}
    metrics = create_filled(task, make_metric_table(task) | cuts, variant=variant, weights=weights)
    with np.errstate(all="ignore"):
        replicates = samples.resample_samples(metrics.metrics, get_view(metrics), 12, seed=5)
    rows = ((targets != -100) & (targets == targets)).reshape(240, -1).any(1)
    counts = torch.from_numpy(draw_sample_counts(np.random.default_rng(5), 12, int(rows.sum())))
    replicates.pop("cut", None)
    for index in (0, 11):
        replicate_weights = counts[:, index] * (1 if weights is None else weights[rows])
        expected = make_metrics(task, make_metric_table(task))
        expected.update(scores[rows], targets[rows], sample_weight=replicate_weights)
        assert_close({name: values[index] for name, values in replicates.items()}, expected.avg, 1e-7)
    specs = list_metric_specs(task, defaults_only=True)
    oracle = Oracle(task, scores[rows], targets[rows], replicate_weights)
    assert_close({name: replicates[name][-1] for name in specs}, oracle.compute_table(specs), 1e-7)


@pytest.mark.parametrize("variant", ["ties", "missing"])
@pytest.mark.parametrize("task", TASKS[:3])
def test_cells_give_the_intervals_of_samples(task, variant):
    stream = create_filled(task, make_metric_table(task), variant=variant, size=600, mode="stream")
    names = [name for name, formula in stream.metrics.items() if can_resample_cells(formula, get_view(stream))]
    assert len(names) > 30
    weighted = create_filled(task, make_metric_table(task), variant=variant, size=600, weights=torch.ones(600))
    actual, expected = (metrics.compute_intervals(0.8, 1500, names=names) for metrics in (stream, weighted))
    for name in names:
        if "_at_" not in name:  # Operating points are steps, whose quantiles jump.
            ends, expected_ends = np.array(actual[name]), np.array(expected[name])
            tolerance = 0.12 * (expected_ends[1] - expected_ends[0]) + 0.004
            assert ((abs(ends - expected_ends) <= tolerance) | np.isnan(ends) & np.isnan(expected_ends)).all(), name


def test_interval_and_comparison_match_scipy():
    (scores, targets), noise = generate_batch("binary", 400), generate_batch("binary", 400, seed=1)[0]
    baseline, candidate = tm.binary_metrics(), tm.binary_metrics()
    baseline.update(scores + noise / 2, targets)
    update_in_batches(candidate, scores, targets, 70)

    def compute_auroc(truth, values, axis):
        positives = truth.sum(axis)
        rank_sums = (stats.rankdata(values, axis=axis) * truth).sum(axis) - positives * (positives + 1) / 2
        return rank_sums / (positives * (truth.shape[axis] - positives))

    def compute_both(truth, new, old, axis):
        return np.array([value := compute_auroc(truth, new, axis), value - compute_auroc(truth, old, axis)])

    data = targets.numpy(), scores.numpy(), (scores + noise / 2).numpy()
    low, high = stats.bootstrap(
        data, compute_both, paired=True, method="percentile", n_resamples=4000, rng=0
    ).confidence_interval
    comparison = tm.compare_metrics(baseline, candidate, resample_count=4000).auroc
    assert_close(candidate.compute_intervals(resample_count=4000).auroc, [low[0], high[0]], 0.004)
    assert_close(comparison[1:3], [low[1], high[1]], 0.004)
    assert comparison.difference == pytest.approx(sk.roc_auc_score(*data[:2]) - sk.roc_auc_score(*data[::2]))
    assert (comparison.p_value < 0.05) == (comparison.low > 0)
    assert tm.compare_metrics(candidate, candidate).f1 == (0, 0, 0, 1)


def test_intervals_cover_the_truth_and_equal_models_are_rarely_rejected():
    rates = np.array(list(simulate(100, resample_count=200).values()))
    assert rates[:, 0].min() >= 0.88 and 0.92 <= rates[:, 0].mean() <= 0.98
    assert rates[:, 1].max() <= 0.12 and 0.02 <= rates[:, 1].mean() <= 0.08


@pytest.mark.parametrize("task", TASKS)
def test_seed_fixes_intervals_across_devices_batches_and_checkpoints(task, backend):
    data, state = generate_batch(task), torch.get_rng_state()
    metrics = update_in_batches(make_metrics(task), *data, 70, sample_weight=WEIGHTS)
    intervals = metrics.compute_intervals(resample_count=50)
    assert_close(intervals, create_filled(task, weights=WEIGHTS).compute_intervals(resample_count=50))
    assert_close(intervals, save_and_load(metrics, make_metrics(task)).compute_intervals(resample_count=50))
    assert intervals != metrics.compute_intervals(resample_count=50, seed=1)
    assert all(low < metrics.avg[name] < high for name, (low, high) in intervals.items())
    assert torch.equal(state, torch.get_rng_state())


def test_sketch_gives_the_intervals_of_stored_scores():
    metrics = []
    for mode in ("stream", "global"):
        metrics.append(tm.binary_metrics(cut=F.best_threshold(F.F1()), mode=mode))
        metrics[-1].update(*generate_batch("binary", 40_000))
    actual, expected = (container.compute_intervals(0.8, 200) for container in metrics)
    assert_close(actual.pop("cut"), cut := expected.pop("cut"), 0.03)
    assert_close(actual, expected, 0.002)
    assert cut.low < metrics[1].avg.cut < cut.high


def test_callables_and_tasks_get_intervals_and_meters_do_not():
    def compute_errors(preds, targets):
        return {"mae": (preds - targets).abs().mean()}

    tasks = tm.MultiTaskMetrics(a=tm.regression_metrics(F.mae(), errors=compute_errors), loss=tm.AverageMeter())
    assert math.isnan(tasks.compute_intervals().a.mae.low)
    scores, targets = generate_batch("regression", column_count=1)
    tasks.update(a=(scores, targets), loss=1.0)
    intervals = tasks.compute_intervals(resample_count=40)
    assert list(intervals) == ["a"]
    assert_close(intervals.a.errors.mae, intervals.a.mae, 1e-6)


@pytest.mark.parametrize("weights", [None, WEIGHTS])
def test_custom_count_metric_with_scalar_arithmetic(weights):
    class ScalarRecall(F.CountMetric):
        def value(self, c):
            return c.tp / max(c.tp + c.fn, 1)

    metrics = create_filled("binary", F.Recall(), ScalarRecall(), weights=weights, store_scores=True)
    assert_close(*metrics.compute_intervals(resample_count=30).values())


@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize("task", TASKS)
def test_replicates_without_samples_are_left_out(task, size):
    metrics = create_filled(task, make_metric_table(task, defaults_only=True), size=size)
    for name, (low, high) in metrics.compute_intervals(resample_count=30).items():
        assert math.isnan(low) if math.isnan(metrics.avg[name]) else low <= high, name


def test_mean_over_groups_resamples_whole_groups(mode):
    (scores, targets), groups = generate_batch("binary", 3000), torch.arange(3000) % 100
    models = [tm.binary_metrics(gauc=F.per_group(F.AUROC()), mode=mode) for _ in range(2)]
    values = []
    for model, model_scores in zip(models, (scores.round(), scores)):
        model.update(model_scores, targets, groups=groups)
        values.append([sk.roc_auc_score(targets[index::100], model_scores[index::100]) for index in range(100)])
    data = np.array([values[1], np.subtract(values[1], values[0])])
    expected = np.transpose(stats.bootstrap([data], np.mean, axis=1, method="percentile", rng=0).confidence_interval)
    assert_close(models[1].compute_intervals().gauc, expected[0], 0.002)
    if mode == "global":
        assert_close(tm.compare_metrics(*models, names="gauc").gauc[1:3], expected[1], 0.001)


def test_log_to_adds_intervals_to_the_summary_and_warns_of_the_others():
    tasks = tm.MultiTaskMetrics(
        a=create_filled("multiclass", F.Recall(average=None), F.Accuracy(), class_names=list("wxyz")),
        b=create_filled("regression", F.mae()),
        loss=tm.AverageMeter(),
    )
    tasks.update(loss=1.0)
    with pytest.warns(RuntimeWarning, match="leaves out 'b/mae'.*store_scores=True"):
        tasks.log_to(sink := RecordingSink(), phase="val", epoch_end=True, figures=False, intervals=True)
    tm.flush()
    summary, expected = sink.get_summary(), tasks.a.compute_intervals()
    assert (summary["val/a/acc/low"], summary["val/a/acc/high"]) == expected.acc
    assert summary["val/a/recall/y/high"] == expected.recall.high[2]
    assert "val/b/mae/epoch" in summary and sum(key.endswith("/low") for key in summary) == 5


def test_nan_scores_and_undefined_metrics_have_no_interval():
    metrics = tm.multilabel_metrics(3, average=None)
    metrics.update([[0.9, math.nan, 0.2], [0.1, 0.4, 0.7]] * 5, [[1, 0, 0], [0, 1, 0]] * 5)
    with pytest.warns(RuntimeWarning, match="NaN"):
        intervals = metrics.compute_intervals(resample_count=30)
    assert_close([intervals.auroc.low, intervals.acc], [[1, math.nan, math.nan], [math.nan] * 2])


@pytest.mark.parametrize(
    ("task", "metric", "options"),
    [
        ("regression", F.rmse(), {}),
        ("binary", F.log_loss(), {}),
        ("binary", F.F1(), {"weights": WEIGHTS}),
        ("multilabel", F.F1(), {}),
        ("multiclass", F.Precision(k=2), {}),
    ],
)
def test_missing_state_names_the_remedy(task, metric, options, mode):
    with pytest.raises(ValueError, match='mode="global" and store_scores=True'):
        create_filled(task, metric, mode=mode, **options).compute_intervals()
    (interval,) = (
        create_filled(task, metric, store_scores=True, **options).compute_intervals(resample_count=20).values()
    )
    assert interval.low < interval.high


def test_metrics_that_cannot_be_resampled_raise():
    with pytest.raises(ValueError, match="own state"):
        create_filled("binary", torchmetrics.Accuracy("binary")).compute_intervals()
    with pytest.raises(ValueError, match="use per_group"):
        create_filled("binary", F.per_sample(F.Dice())).compute_intervals()
    metrics = tm.multiclass_metrics(4, loss=F.log_loss())
    metrics.update(scores := generate_batch("multiclass")[0], scores.roll(1, 0).softmax(1))
    with pytest.raises(ValueError, match="target distributions"):
        metrics.compute_intervals()


@pytest.mark.parametrize(
    "options", [{"level": 95}, {"level": 1}, {"resample_count": 10**9}, {"seed": None}, {"names": ["x"]}]
)
def test_invalid_options(options):
    with pytest.raises(ValueError, match=f"{min(options)} must be"):
        create_filled("binary").compute_intervals(**options)


def test_comparison_requires_the_same_stored_targets():
    (scores, targets), shuffled = generate_batch("binary"), tm.binary_metrics()
    shuffled.update(scores.flip(0), targets.flip(0))
    for candidate, message in (
        (shuffled, "target differs at sample"),
        (create_filled("binary", size=100), "240 and 100 samples"),
        (create_filled("binary", weights=WEIGHTS), "sample_weight differs"),
        (create_filled("multiclass"), "tasks and column counts"),
        (create_filled("binary", mode="stream"), 'mode="global"'),
        (create_filled("binary", F.Recall()), "equal names"),
    ):
        with pytest.raises(ValueError, match=message):
            tm.compare_metrics(create_filled("binary"), candidate)
