"""Tasks with equal metrics are evaluated in one call, with the results of separate evaluation."""

import math

import pytest

import trackmetrics as tm
from tests.helpers.assertions import assert_close
from tests.helpers.containers import MODES, make_metrics
from tests.helpers.data import TASKS, generate_batch, generate_weights
from tests.helpers.metric_table import make_metric_table
from tests.helpers.sinks import RecordingSink
from trackmetrics import functional as F
from trackmetrics.functional import stacking
from trackmetrics.functional.formula import Formula
from trackmetrics.records import Ratios, Scalars

# Several of them read as logits, so that they share a stack although their dtypes and sizes differ.
VARIANTS = ("logits", "ties", "infinities", "missing", "float64", "bfloat16", "logits", "probabilities")
SIZES = (40, 1, 17, 2, 64, 9, 3)


def read_all_views(task, mode, is_weighted):
    names = [f"task{index}" for index in range(len(VARIANTS) + 2)]
    metrics = tm.MultiTaskMetrics({name: make_metrics(task, mode=mode, **make_metric_table(task)) for name in names})
    sink = RecordingSink()
    for step in range(2):
        for index, (name, variant) in enumerate(zip(names, (*VARIANTS, "logits"))):  # The last task has no data.
            size = SIZES[(index + step) % len(SIZES)]
            scores, targets = generate_batch(task, size, 10 * index + step, variant=variant)
            if index == len(VARIANTS):
                scores[0] = math.nan
            weights = generate_weights(size, index) if is_weighted else None
            metrics[name].update(scores, targets, sample_weight=weights)
    results = {"val": metrics.val, "avg": metrics.avg}
    metrics.update({name: generate_batch(task, 30, index) for index, name in enumerate(names[:-1])})
    metrics.log_to(sink)
    return results | dict(enumerate(record.values for record in sink.get_records(Scalars | Ratios)))


@pytest.mark.filterwarnings("ignore:.*predictions are NaN")
@pytest.mark.parametrize(("mode", "is_weighted"), [("global", False), ("stream", True)])
@pytest.mark.parametrize("task", TASKS)
def test_stacked_results_equal_separate_results(task, mode, is_weighted, monkeypatch):
    monkeypatch.setattr(stacking, "MIN_STACKED_VIEWS", 1)
    stacked = read_all_views(task, mode, is_weighted)
    monkeypatch.setattr(stacking, "MIN_STACKED_VIEWS", math.inf)
    assert_close(stacked, read_all_views(task, mode, is_weighted), 1e-12)


@pytest.mark.parametrize("mode", MODES)
def test_the_number_of_formula_calls_is_independent_of_the_task_count(mode, monkeypatch):
    calls, evaluate, call_counts = [], Formula.evaluate, []
    monkeypatch.setattr(Formula, "evaluate", lambda formula, view: calls.append(view) or evaluate(formula, view))
    for task_count in 8, 40:
        metrics = tm.MultiTaskMetrics({str(index): tm.binary_metrics(mode=mode) for index in range(task_count)})
        calls.clear()
        batches = {name: generate_batch("binary", 20, int(name)) for name in metrics}
        metrics.update(batches)
        assert metrics.val == metrics.avg
        metrics.update(batches)
        metrics.log_to(RecordingSink())
        call_counts.append(len(calls))
    assert 0 < call_counts[0] == call_counts[1]


def test_tasks_that_differ_in_an_option_keep_their_own_results():
    def create_tasks():
        options = [{"threshold": 0.5}, {"threshold": 0.9}, {"from_logits": True}, {"f1": F.FBeta(3)}] * 5
        return [tm.binary_metrics(F.Accuracy(), **{"f1": F.F1()} | one) for one in options]

    metrics = tm.MultiTaskMetrics({str(index): task for index, task in enumerate(create_tasks())})
    expected = {}
    for index, separate in enumerate(create_tasks()):
        for task in metrics[str(index)], separate:
            task.update(*generate_batch("binary", 50, index, variant="probabilities"))
        expected[str(index)] = separate.avg
    assert_close(metrics.avg, expected, 1e-12)
