"""Weights and construction of meters."""

import pytest
import torch

import trackmetrics as tm
from tests.helpers import RecordingSink, save_and_load

pytestmark = pytest.mark.filterwarnings("error")


@pytest.mark.parametrize("convert", [float, torch.tensor])
def test_tuple_is_a_value_and_its_weight(convert, backend):
    by_keyword, by_mapping = tm.AverageMeters(), tm.AverageMeters()
    tasks = tm.MultiTaskMetrics(web=tm.AverageMeter(), parts=tm.AverageMeters())
    for pair in [(convert(2.0), 10), (convert(1.0), 30)]:
        by_keyword.update(web=pair)
        by_mapping.update({"web": pair})
        tasks.update(web=pair, parts={"web": pair})
    assert [by_keyword.avg.web, by_mapping.avg.web, tasks.avg.web, tasks.avg.parts.web] == [1.25] * 4


@pytest.mark.parametrize("convert", [float, torch.tensor])
@pytest.mark.parametrize("between_updates", ["nothing", "log", "checkpoint", "merge"])
def test_total_with_zero_weight_is_kept(between_updates, convert, backend):
    meter, sink = tm.AverageMeter("loss"), RecordingSink()
    meter.update_total(convert(1.0), n=convert(0.0))
    if between_updates == "log":
        meter.log_to(sink)
    elif between_updates == "checkpoint":
        meter = save_and_load(meter, tm.AverageMeter("loss"))
    elif between_updates == "merge":
        meter = tm.AverageMeter("loss").merge(meter)
    meter.update_total(convert(1.0), n=convert(0.5))
    meter.log_to(sink)
    tm.flush()
    assert meter.avg == sink.compute_ratio("loss") == 4


def test_average_meters_take_existing_meters():
    meter = tm.AverageMeter()
    meter.update(1.0)
    meters = tm.AverageMeters(loss=meter)
    meters.update(loss=2.0, other=5.0)
    assert (meters.avg, meter.avg) == ({"loss": 1.5, "other": 5}, 1.5)
