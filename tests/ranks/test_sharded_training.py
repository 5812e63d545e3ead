"""``DTensor`` values and ``torch.distributed.checkpoint``, as FSDP2 and tensor parallelism use them."""

import math

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

import trackmetrics as tm
from tests.helpers import MODES, RecordingSink, assert_close, compute_expected_defaults, generate_batch, make_metrics


def log_gradient_norm(rank, size):
    layer = fully_shard(torch.nn.Linear(1, 4), mesh=init_device_mesh("cpu", (size,)))
    layer(torch.zeros(3, 1)).sum().backward()  # Each of the four biases has the gradient 3.
    norm = torch.nn.utils.clip_grad_norm_(layer.parameters(), 1.0)
    assert isinstance(norm, DTensor)
    meters, sink = tm.AverageMeters(), RecordingSink()
    meters.update(norm=norm)
    meters.log_to(sink, step=1, extra={"extra_norm": norm})
    tm.sinks.flush()
    return meters.avg.norm, sink.get_points("extra_norm")


def test_the_gradient_norm_of_fsdp2_is_logged_whole(jobs):
    norm = pytest.approx(6)
    assert jobs(2).run(log_gradient_norm) == [(norm, [(1, norm)]), (norm, [])]


def update_with_dtensors(rank, size):
    mesh, (scores, targets) = init_device_mesh("cpu", (size,)), generate_batch("multiclass", 40)
    metrics, meter = make_metrics("multiclass", distributed=False), tm.AverageMeter()
    for placement in (Shard(0), Shard(1)):
        with pytest.raises(ValueError, match=r"input\.full_tensor\(\)"):
            metrics.update(distribute_tensor(scores, mesh, [placement]), targets)
    partial_sum = DTensor.from_local(torch.tensor(1.0), mesh, [Partial()])
    for call in (lambda: meter.update(partial_sum), lambda: meter.log_to(None, extra={"loss": partial_sum})):
        with pytest.raises(ValueError, match=r"full_tensor\(\)"):
            call()
    meter.update(partial_sum.full_tensor())
    metrics.update(*(distribute_tensor(tensor, mesh, [Replicate()]) for tensor in (scores, targets)))
    return metrics.avg, meter.avg


def test_replicated_dtensors_work_and_others_name_the_call_to_make(jobs):
    for average, total in jobs(2).run(update_with_dtensors):
        assert_close(average, compute_expected_defaults("multiclass", *generate_batch("multiclass", 40)))
        assert total == 2


def make_tasks(mode):
    return tm.MultiTaskMetrics(digit=make_metrics("multiclass", mode=mode), parts=tm.AverageMeters())


def save_first_half(rank, size, mode, path, is_async):
    metrics = make_tasks(mode)
    batch = [tensor[rank:100:size] for tensor in generate_batch("multiclass", 200)]
    metrics.update(digit=batch, parts={f"rank{rank}": 2.0})
    if is_async:
        future = dcp.async_save({"metrics": metrics.sync()}, checkpoint_id=path)
        metrics.update(digit=batch)
        future.result()
    else:
        dcp.save({"metrics": metrics.sync()}, checkpoint_id=path)


def resume_second_half(rank, size, mode, path):
    metrics = make_tasks(mode)
    dcp.load({"metrics": metrics}, checkpoint_id=path)
    metrics.update(digit=[tensor[100 + rank :: size] for tensor in generate_batch("multiclass", 200)])
    return metrics.avg, metrics.digit.count


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize(("mode", "is_async"), list(zip(MODES, (False, True))))
def test_a_fresh_container_is_restored_on_any_number_of_ranks(jobs, mode, is_async, tmp_path):
    jobs(2).run(save_first_half, mode, tmp_path, is_async)
    results = [result for size in (2, 3) for result in jobs(size).run(resume_second_half, mode, tmp_path)]
    for average, count in [*results, resume_second_half(0, 1, mode, tmp_path)]:
        assert_close(average.digit, compute_expected_defaults("multiclass", *generate_batch("multiclass", 200)))
        assert (average.parts, count) == ({"rank0": 2, "rank1": 2}, 200)


def save_without_sync(rank, size, path):
    metrics, resumed = tm.binary_metrics(), tm.binary_metrics()
    metrics.update([0.9], [1])
    with pytest.warns(RuntimeWarning, match=r"Call sync\(\)"):
        dcp.save({"metrics": metrics}, checkpoint_id=path)
    try:
        dcp.load({"metrics": resumed}, checkpoint_id=path)
    except ValueError as error:
        assert math.isnan(resumed.val.acc)
        return str(error)
    return ""


def test_a_checkpoint_of_unsynced_ranks_warns_and_does_not_load_as_the_whole(jobs, tmp_path):
    assert any("call sync() before state_dict()" in error for error in jobs(2).run(save_without_sync, tmp_path))
