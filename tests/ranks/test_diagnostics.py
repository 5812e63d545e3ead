"""Ranks whose calls or metrics differ get an error that names the cause, and never a wrong value or a deadlock."""

import time

import pytest
import torch
import torch.distributed as dist

import trackmetrics as tm
from tests.helpers import (
    assert_close,
    compute_expected_defaults,
    generate_batch,
    make_metrics,
    treat_cpu_as_accelerator,
)
from tests.ranks.job import Job
from trackmetrics.functional import binary_recall


def read_on_one_rank(rank, size, is_connected):
    torch.manual_seed(0)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1, bias=False))
    metrics = make_metrics("binary", timeout=1.5)
    metrics.update(*(tensor[rank::size] for tensor in generate_batch("binary", 60)))
    if is_connected:
        make_metrics("binary").sync()
    if rank == 0:
        missing = rf"ranks \[{', '.join(map(str, range(1, size)))}\].*if rank == 0"
        with pytest.raises(RuntimeError, match=missing), pytest.warns(RuntimeWarning, match=missing):
            print(metrics.avg)
    model(torch.full((1, 1), float(rank))).backward()
    return model.module.weight.grad.item(), metrics.avg


def test_a_read_on_one_rank_warns_then_raises_and_does_not_affect_gradients():
    job = Job(3)
    try:
        for is_connected in (False, True):
            for gradient, avg in job.run(read_on_one_rank, is_connected):
                assert gradient == pytest.approx(1)
                assert_close(avg, compute_expected_defaults("binary", *generate_batch("binary", 60)))
    finally:
        job.close()


def read_with_late_rank(rank, size):
    metrics = make_metrics("binary", timeout=8)
    metrics.update([0.9], [1])
    if rank == size - 1:
        time.sleep(6)
        return metrics.sync().count
    with pytest.warns(RuntimeWarning, match=rf"ranks \[{size - 1}\]"):
        return metrics.sync().count


def test_a_late_rank_is_named_and_waited_for(jobs):
    assert jobs(3).run(read_with_late_rank) == [3, 3, 3]


def call_local_methods(rank, size):
    if rank == 0:
        metrics = make_metrics("binary")
        metrics.update([0.9, 0.2], [1, 1])
        metrics.state_dict(local=True)
        local_metrics = make_metrics("binary", distributed=False)
        return f"{metrics:.1f}", repr(metrics), metrics.val.acc, metrics.count, local_metrics.merge(metrics).avg.acc
    return None


def test_other_methods_are_not_collective(job):
    text, _, *numbers = job.run(call_local_methods)[0]
    assert "acc: 0.5 (0.5)" in text
    assert numbers == [0.5, 2, 0.5]


def read_with_mismatch(rank, size, case):
    is_last_rank = rank == size - 1
    metrics, call = make_metrics("binary"), "average"
    if case == "threshold":
        metrics = tm.binary_metrics(binary_recall(0.9 if is_last_rank else 0.5))
    elif case == "classes":
        metrics = tm.multiclass_metrics(3 + is_last_rank)
    elif case == "mode":
        metrics = make_metrics("binary", mode="stream" if is_last_rank else "global")
    elif case == "task":
        metrics = tm.MultiTaskMetrics({name: make_metrics("binary") for name in ["a", "b"][: 1 + is_last_rank]})
    elif case == "call":
        call = "batch" if is_last_rank else "average"
    elif case == "reset" and is_last_rank:
        metrics.reset()
    elif case == "container":
        metrics = [make_metrics("binary").sync(), make_metrics("binary").sync()][is_last_rank]
    with pytest.raises(RuntimeError) as caught:
        getattr(metrics, call)()
    return str(caught.value)


@pytest.mark.parametrize(
    ("case", "expected_text"),
    [
        ("threshold", "recall.options.threshold is 0.5 on rank 0 and 0.9 on rank"),
        ("classes", "columns is 3 on rank 0 and 4 on rank"),
        ("mode", "mode is 'global' on rank 0 and 'stream' on rank"),
        ("task", "b is only on rank"),
        ("call", "called bat"),
        ("reset", "call reset()"),
        ("container", "different containers"),
    ],
)
def test_a_difference_is_named_on_every_rank(job, case, expected_text):
    assert all(expected_text in message for message in job.run(read_with_mismatch, case))


def sync_with_invalid_label(rank, size):
    metrics = make_metrics("binary")
    with treat_cpu_as_accelerator():
        metrics.update(torch.tensor([0.9, 0.2]), torch.tensor([1, 2 * (rank == 1)]))
    with pytest.raises(ValueError, match="label out of range"):
        metrics.sync()
    return metrics.avg.acc, metrics.count


def test_a_batch_rejected_on_one_device_raises_on_every_rank(job):
    assert job.run(sync_with_invalid_label) == [(1, 2 * job.size - 2)] * job.size


def sync_above_limit(rank, size):
    metrics = make_metrics("binary", max_stored_bytes=7000)
    metrics.update(*generate_batch("binary", 1000))
    with pytest.raises(RuntimeError, match='mode="stream"'):
        metrics.sync()
    dist.barrier()
    return metrics.count


def test_the_limit_on_stored_scores_covers_all_ranks(job):
    assert job.run(sync_above_limit) == [1000] * job.size
