"""Thresholds, curves, intervals and rates on several ranks."""

import pytest

import trackmetrics as tm
from tests.helpers import MODES, assert_close, generate_batch
from trackmetrics import functional as F

ROWS = [slice(0, 250), slice(250, 400), slice(0, 0)]  # The third rank has no data.


def evaluate_rows(rows, mode, distributed):
    scores, targets = generate_batch("binary", 400)
    models = [tm.binary_metrics(cut=F.best_threshold(F.F1()), mode=mode, distributed=distributed) for _ in range(2)]
    for model, values in zip(models, (scores, scores.round())):
        if len(targets[rows]):
            model.update(values[rows], targets[rows])
    comparison = tm.compare_metrics(*models, resample_count=50) if mode == "global" else {}
    return models[0].avg, models[0].compute_curve("pr"), models[0].compute_intervals(resample_count=50), comparison


def evaluate_share(rank, size, mode):
    return evaluate_rows(ROWS[rank], mode, distributed=True)


@pytest.mark.parametrize("mode", MODES)
def test_every_rank_gets_the_results_of_one_process(job, mode):
    for results in job.run(evaluate_share, mode):
        assert_close(results, evaluate_rows(slice(None), mode, distributed=False))


def read_meters(rank, size):
    meters = tm.MultiTaskMetrics(tokens=tm.SumMeter(), rate=tm.ThroughputMeter())
    for _ in range(2 - rank):
        meters.update(tokens=60, rate=(60, 2.0 + rank))
    return meters.avg


def test_throughput_is_all_items_over_the_longest_time(job):
    for result in job.run(read_meters):
        assert result == {"tokens": 180, "rate": 180 / 4}
