"""`SumMeter` and `ThroughputMeter`."""

import copy
import math
from types import SimpleNamespace

import pytest
import torch

import trackmetrics as tm
from tests.helpers import save_and_load
from trackmetrics.containers import counters


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(time=100.0)
    monkeypatch.setattr(counters, "time", SimpleNamespace(perf_counter=lambda: clock.time))
    return clock


def test_sum_meter_adds_values_and_resumes(backend):
    meter = tm.SumMeter()
    assert meter.avg == 0
    for value in (3, 2.5, torch.tensor(4)):
        meter.update(value)
    assert (meter.val, meter.avg) == (4, 9.5)
    assert save_and_load(meter, tm.SumMeter()).merge(meter).avg == 19
    with pytest.raises(ValueError, match="the metrics differ"):
        save_and_load(meter, tm.AverageMeter())


def test_sample_count_of_a_group_does_not_scale_totals_or_rates():
    meters = tm.AverageMeters(tokens=tm.SumMeter(), rate=tm.ThroughputMeter())
    for _ in range(2):
        meters.update(loss=1.0, tokens=100, rate=(100, 4.0), n=32)
    assert meters.avg == {"loss": 1, "tokens": 200, "rate": 25}


def test_throughput_leaves_out_the_time_between_epochs(clock, backend):
    tasks = tm.MultiTaskMetrics(rate=tm.ThroughputMeter())
    for _ in range(2):
        clock.time += 1000
        tasks.update(rate=torch.tensor(7))
        assert math.isnan(tasks.avg.rate)
        for seconds, item_count in ((1, 30), (3, 10)):
            clock.time += seconds
            tasks.update(rate=torch.tensor(item_count))
        assert (tasks.val.rate, tasks.avg.rate, tasks.rate.sum) == (10 / 3, 10, 40)
        tasks.reset()


def test_throughput_leaves_out_a_pause_and_a_restart(clock):
    meter = tm.ThroughputMeter()
    for _ in range(2):
        clock.time += 1000
        meter.start()
        clock.time += 2
        meter.update(10)
    for resumed in (save_and_load(meter, tm.ThroughputMeter()), copy.deepcopy(meter)):
        for seconds in (1000, 1):
            clock.time += seconds
            resumed.update(30)
        assert resumed.avg == 50 / 5


def test_throughput_divides_by_the_longest_time_of_any_rank(monkeypatch):
    meters = [tm.ThroughputMeter() for _ in range(2)]
    for rank, meter in enumerate(meters):
        with monkeypatch.context() as patch:
            patch.setattr(meter._node, "ranks", SimpleNamespace(get_rank=lambda r=rank: r, get_world_size=lambda: 2))
            meter.update(100, seconds=1 + 3 * rank)
    assert meters[0].merge(meters[1]).avg == 200 / 4
    meters[0].update(50, seconds=4)  # A resume on one rank.
    assert meters[0].avg == 250 / 5


@pytest.mark.parametrize("arguments", [(-1,), (math.nan,), ([1, 2],), (1, -1), (1, math.nan)])
def test_throughput_rejects_invalid_arguments(arguments):
    with pytest.raises(ValueError, match="value must" if len(arguments) == 1 else "seconds must"):
        tm.ThroughputMeter().update(*arguments)


def test_totals_and_rates_replay(tmp_path):
    tasks = tm.MultiTaskMetrics(tokens=tm.SumMeter(), rate=tm.ThroughputMeter())
    for step in range(4):
        tasks.update(tokens=10 * step, rate=(10 * step, 2.0))
        tasks.log_to(tmp_path, step=step, phase="train", epoch_end=step == 3)
    assert tm.replay(tmp_path) == {"tokens": 60, "rate": 7.5}
    assert tm.replay(tmp_path, steps=(1, 2)) == {"tokens": 30, "rate": 7.5}
