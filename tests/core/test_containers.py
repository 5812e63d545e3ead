"""The kinds of metric that containers accept, and the results that they return."""

import json
import math

import pytest
import torch
import torchmetrics
from sklearn import metrics as sk

import trackmetrics as tm
from tests.helpers import assert_close, generate_batch, update_in_batches
from trackmetrics import functional as F

pytestmark = pytest.mark.filterwarnings("error")
CONTAINERS = {"global": tm.GlobalMetrics, "stream": tm.StreamMetrics}


class MeanBias(F.MetricFunc):
    def __init__(self, name="mean_bias"):
        super().__init__(name=name, preds_targets=True)

    def __call__(self, state):
        return (state.preds - state.targets).mean()


class Misses(F.MetricFunc):
    def __call__(self, state):
        return state.confmat[1, 0]


def test_default_metrics_can_be_extended_or_replaced(mode):
    assert list(tm.binary_metrics(mode=mode).avg) == ["auroc", "auprc", "acc", "f1", "mcc"]
    assert list(tm.regression_metrics(num_outputs=4, mode=mode).avg) == ["pearson", "spearman", "r2", "mse", "rmse"]
    assert list(tm.binary_metrics(mode=mode, recall=F.binary_recall()).avg)[-2:] == ["mcc", "recall"]
    assert list(tm.binary_metrics(F.binary_precision(), F.binary_recall(), mode=mode).avg) == ["precision", "recall"]
    assert list(tm.multiclass_metrics(10, F.multiclass_accuracy(10, k=5), mode=mode).avg) == ["acc"]
    assert type(tm.binary_metrics(mode=mode.upper())) is CONTAINERS[mode]


def test_results_serialize_and_format(mode):
    metrics = tm.multiclass_metrics(2, F.Accuracy(), F.Recall(average=None), mode=mode)
    metrics.update([0, 0], [0, 1]), metrics.update([0, 1], [0, 1])
    assert json.dumps(metrics.avg.acc) == "0.75"
    assert metrics.avg["recall"].tolist() == [1, 0.5]
    assert f"{metrics:.2f}" == "acc: 1.00 (0.75)\trecall: [1.00, 1.00] ([1.00, 0.50])"
    assert repr(metrics) == f"{CONTAINERS[mode].__name__}('acc', 'recall')"


def test_every_metric_sets_higher_is_better():
    metric_classes = [member for name, member in vars(F).items() if isinstance(member, type) and name.islower()]
    lower = {member.name for member in metric_classes if member.higher_is_better is False}
    assert lower == {"hamming_loss", "fpr_at_recall", "brier", "ece", "mse", "rmse", "mae"} | {
        "log_loss",
        "perplexity",
        "normalized_entropy",
    }
    without_direction = {member for member in metric_classes if member.higher_is_better is None}
    assert without_direction == {F.best_threshold, F.per_group, F.per_sample}
    assert (F.per_group(F.AUROC()).higher_is_better, F.per_sample(F.mae()).higher_is_better) == (True, False)


def test_custom_descriptors(mode, backend):
    bias, misses = CONTAINERS[mode](MeanBias(), distributed=False), CONTAINERS[mode](Misses("misses", confmat=True))
    for metrics in (bias, misses):
        metrics.update(torch.tensor([0.25, 0.25, 0.25]), torch.tensor([1, 1, 0]))
        metrics.update(torch.tensor([0.25]), torch.tensor([1]))
    assert_close(bias.avg, {"mean_bias": -0.5}, 1e-7)
    assert (bias.val.mean_bias, misses.val.misses, misses.avg.misses) == (-0.75, 1, 3)


def test_callable_receives_all_data_in_global_mode_and_batches_in_stream_mode(mode):
    metrics = CONTAINERS[mode](largest=lambda input, target: (input - target).amax(0))
    metrics.update([[1.0, 2.0]] * 3, [[0.0, 0.0]] * 3), metrics.update([[5.0, -2.0]], [[0.0, 0.0]])
    assert metrics.avg.largest.tolist() == {"global": [5, 2], "stream": [2, 1]}[mode]


def test_callable_receives_probabilities_without_ignored_samples(mode):
    def kappa(preds, targets):
        assert torch.allclose(preds.sum(1), torch.tensor(1.0).double())
        return sk.cohen_kappa_score(targets, preds.argmax(1))

    scores, targets = generate_batch("multiclass", variant="missing")
    metrics = tm.multiclass_metrics(4, kappa, mode=mode)
    metrics.update(scores, targets)
    assert metrics.avg.kappa == sk.cohen_kappa_score(targets[targets >= 0], scores[targets >= 0].argmax(1))


def test_raising_callable_leaves_state_unchanged():
    metrics = tm.regression_metrics(mode="stream", inverse=lambda input, target: 1 / input[0].item())
    metrics.update([2.0], [1.0])
    with pytest.raises(ZeroDivisionError):
        metrics.update([0.0], [5.0])
    assert (metrics.avg.mse, metrics.avg.inverse) == (1, 0.5)


def test_preprocess_runs_once_per_update(mode):
    calls = []
    metrics = tm.binary_metrics(mode=mode, preprocess=lambda out, y: calls.append(1) or (out["logits"], y))
    metrics.update({"logits": [-1.0, 2.0]}, [0, 1])
    assert (metrics.val.acc, metrics.avg.auroc, calls) == (1, 1, [1])


def test_wrapped_torchmetric_tracks_val_and_avg(mode):
    scores, targets = generate_batch("multiclass")
    metrics = tm.multiclass_metrics(4, mode=mode, kappa=torchmetrics.CohenKappa("multiclass", num_classes=4))
    update_in_batches(metrics.reset(), *generate_batch("multiclass", seed=1), 200)
    update_in_batches(metrics.reset(), scores, targets, 200)
    assert_close(metrics.val.kappa, sk.cohen_kappa_score(targets[200:], scores[200:].argmax(1)), 1e-6)
    assert_close(metrics.avg.kappa, sk.cohen_kappa_score(targets, scores.argmax(1)), 1e-6)


def test_as_torchmetric_state_is_unaffected_by_dtype_casts():
    scores, targets = generate_batch("regression")
    model = torch.nn.ModuleDict({"r2": tm.as_torchmetric(F.r2_score(num_outputs=4))})
    model.r2.update(scores[:100], targets[:100])
    model.bfloat16().r2.update(scores[100:], targets[100:])
    assert_close(model.r2.compute(), sk.r2_score(targets, scores.double()))


def test_torchmetrics_keyword_delegates_to_torchmetrics():
    scores, targets = generate_batch("binary", variant="missing")
    expected = sk.roc_auc_score(targets[targets >= 0], scores[targets >= 0], max_fpr=0.3)
    assert_close(F.auroc(scores, targets, max_fpr=0.3), expected, 1e-6)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"aggregate": "macro"}, 0.625),
        ({"aggregate": "micro"}, 0.4),
        ({"aggregate": "weighted", "aggregate_weights": {"a": 3, "b": 1, "idle": 9, "reg": 1}}, 0.8125),
    ],
)
def test_aggregates_over_tasks_of_both_modes(options, expected):
    metrics = tm.MultiTaskMetrics(idle=tm.binary_metrics(), **options)
    metrics.a, metrics["b"] = tm.binary_metrics(mode="stream"), tm.multiclass_metrics(2, F.Accuracy())
    metrics.reg, metrics.loss = tm.regression_metrics(), tm.AverageMeter()
    metrics.update({"a": ([0.9], [1]), "b": {"input": [0, 0, 0, 0], "target": [0, 1, 1, 1]}, "loss": (2.0, 5)})
    metrics.update({"reg": ([1.0], [3.0])})
    assert (metrics.avg.aggregate.acc, metrics.avg.aggregate.mse, metrics.val.loss) == (expected, 4, 2)


def test_aggregates_match_whole_paths():
    nested = tm.StreamMetrics(inner=lambda input, target: {"mse": 100.0})
    metrics = tm.MultiTaskMetrics(cls=nested, reg=F.mse(), aggregate="macro")
    metrics.update(cls=([1.0], [3.0]), reg=([1.0], [3.0]))
    assert metrics.avg.aggregate == {"inner": {"mse": 100}, "mse": 4}


@pytest.mark.parametrize("invalid", [{"b": ([0.9], [2])}, {"c": ([0.9], [1])}])
def test_invalid_batch_in_one_task_updates_no_task(invalid):
    metrics = tm.MultiTaskMetrics(a=tm.binary_metrics(), b=tm.binary_metrics())
    with pytest.raises(ValueError, match=f"task '{next(iter(invalid))}'"):
        metrics.update({"a": ([0.9], [1])} | invalid)
    assert metrics.a.count == 0


@pytest.mark.parametrize("value_type", [float, torch.tensor])
@pytest.mark.parametrize("steps", [2, 3, 5000])
def test_meter_averages_many_updates(steps, value_type, backend):
    meter, values, weights = tm.AverageMeter(), [step / 4 for step in range(steps)], [1, 3] * steps
    for value, n in zip(values, weights):
        meter.update(value_type(value), n)
    assert meter.val == values[-1]
    assert meter.avg == sum(value * n for value, n in zip(values, weights)) / sum(weights[:steps])


def test_average_meters(backend):
    meter, meters = tm.AverageMeter(), tm.AverageMeters()
    assert math.isnan(meter.avg)
    meter.update(torch.tensor(1.0), n=3), meter.update(math.nan, n=0), meter.update_total(9, 2), meter.update(2.0)
    assert (meter.val, meter.avg, meter.sum, meter.count, f"{meter:.1f}") == (2, 14 / 6, 14, 6, "2.0 (2.3)")
    meters.update(vector=torch.tensor([1.0, 2.0]), loss=1, n=3), meters.update({"vector": [5.0, 6.0]})
    with pytest.raises(ValueError, match="one shape"):
        meters.update(loss=9.0, vector=1.0)
    assert_close(meters.avg, {"vector": [2, 3], "loss": 1})


def test_registry_builds_and_registers_factories():
    assert type(tm.METRICS.build(type="multiclass", mode="stream", num_classes=10)) is tm.StreamMetrics
    assert tm.METRICS.build({"type": "Multiclass", "num_labels": 3}).confmat.shape == (3, 3)
    registry = type(tm.METRICS)(**tm.METRICS)

    @registry.register("ranking")
    def make_container(**options):
        return tm.binary_metrics(F.AUROC(), **options)

    assert repr(registry.build("ranking", mode="stream")) == "StreamMetrics('auroc',)"
    for options in [{"type": "ranking"}, {"type": "multiclass"}, {"type": "multilabel", "num_labels": 0}]:
        with pytest.raises(ValueError, match=r"type must be|num_"):
            tm.METRICS.build(**options)


@pytest.mark.parametrize("optimization", ["vectorized", "memory"])
def test_binned_auprc_matches_worked_example(optimization):
    input = torch.tensor([[0.75, 0.05, 0.35], [0.45, 0.75, 0.05], [0.05, 0.55, 0.75], [0.05, 0.65, 0.05]])
    target = torch.tensor([[1, 0, 1], [0, 0, 0], [0, 1, 1], [1, 1, 1]])
    custom, per_label = torch.tensor([0.0, 0.1, 0.4, 0.7, 0.8, 1.0]), [3 / 4, 2 / 3, 11 / 12]
    for threshold, average, expected in [(5, "macro", 7 / 9), (custom, None, per_label), (custom, "macro", 7 / 9)]:
        options = {"threshold": threshold, "average": average, "optimization": optimization}
        value, thresholds = F.multilabel_binned_auprc(input, target, num_labels=3, **options)
        assert_close(value, expected)
        assert torch.equal(thresholds, custom if threshold is custom else torch.linspace(0, 1, 5))
        assert_close(tm.MultilabelBinnedAUPRC(num_labels=3, **options)(input, target), expected)
    assert_close(F.multilabel_binned_auprc(input.logit(), target, threshold=custom.tolist())[0], 7 / 9)


def test_fpr_at_recall_matches_worked_example():
    scores, labels = torch.tensor([0.9, 0.8, 0.7, 0.6, 0.4, 0.2, 0.1]), torch.tensor([1, 0, 1, 0, 0, 1, 0])
    assert tm.FPRx(recall_level=0.95, pos_label=1)(scores, labels) == tm.FPR95(5)(scores, labels + 4) == 0.75
    assert tm.FPR95(pos_label=0)(scores, labels) == tm.FPRx(0.1)(0 * scores, labels) == 1
    assert tm.FPRx(0)(scores, labels) == 0
    assert tm.FPR95()(scores, 0 * labels).isnan()


@pytest.mark.parametrize(
    ("task", "option"),
    [
        ("regression", {"ignore_index": -100}),
        ("regression", {"average": None}),
        ("regression", {"from_logits": True}),
        ("multiclass", {"ignore_nan": False}),
        ("multiclass", {"threshold": 0.3}),
    ],
)
def test_inapplicable_option_is_rejected(task, option):
    with pytest.raises(ValueError, match=f"{min(option)}=.* does not apply"):
        tm.METRICS.build(task, 3, **option)


def test_result_equality_compares_tensors():
    metrics = tm.multiclass_metrics(2, F.Recall(average=None))
    metrics.update([0, 0], [0, 1])
    first = metrics.avg
    assert first == metrics.val == {"recall": [1, 0]}
    metrics.update([1], [1])
    assert first != metrics.avg


def test_custom_count_metric_has_default_name_and_nan_for_zero_division():
    class Hits(F.CountMetric):
        def value(self, c):
            return c.tp / (c.tp + c.fn)

    metrics = tm.binary_metrics(Hits())
    metrics.update([0.1, 0.9], [0, 0])
    assert math.isnan(metrics.avg.Hits)
