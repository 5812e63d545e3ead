"""Process groups that are destroyed and created again, ranks that exit or are late, and device meshes."""

import os
import signal
import socket
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

import trackmetrics as tm
from tests.helpers import RecordingSink, assert_close, compute_expected_defaults, generate_batch, make_metrics
from tests.ranks.job import Job

GROUP_TIMEOUT = timedelta(seconds=30)


def count_samples(**options):
    metrics = tm.binary_metrics(**options)
    metrics.update([0.9], [1])
    return metrics.sync().count


def read_in_each_fold(rank, size, url):
    counts, containers = [], []
    for fold in range(3):
        time.sleep(0.3 + 0.3 * ((rank + fold) % 2))  # The ranks alternate in arriving first.
        dist.init_process_group("gloo", url, GROUP_TIMEOUT, size, rank)
        containers.append(tm.binary_metrics(process_group=dist.group.WORLD))
        containers[-1].update([0.9], [1])
        counts.append(containers[-1].sync().count)
        dist.barrier()
        dist.destroy_process_group()
    return counts


@pytest.mark.parametrize("scheme", ["tcp", "file"])
def test_a_read_does_not_block_the_next_init_process_group(scheme, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server:
        url = f"tcp://127.0.0.1:{server.getsockname()[1]}" if scheme == "tcp" else f"file://{tmp_path}/store"
    with Job(2, backend=None) as job:
        assert job.run(read_in_each_fold, url) == [[2, 2, 2]] * 2


def run_attempt(rank, size, port, attempt, crash_point, late_rank=None):
    """One attempt of an elastic job. As under torchrun's agent, the store keeps the keys of earlier attempts."""
    store = dist.TCPStore("127.0.0.1", port, timeout=GROUP_TIMEOUT)
    # Only torch's own address keys are separated by attempt, because reading stale ones is a race in torch itself.
    for key in store.list_keys() if rank == 0 else ():
        if "trackmetrics" not in key:
            store.delete_key(key)
    store.set(f"trackmetrics-test/{attempt}/{rank}", "")
    store.wait([f"trackmetrics-test/{attempt}/{other}" for other in range(size)])
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=GROUP_TIMEOUT)
    if crash_point == "after_read":
        count_samples()
    if crash_point:
        signal.signal(signal.SIGALRM, lambda *_: os._exit(0))
        signal.setitimer(signal.ITIMER_REAL, 0.5)
        return count_samples() if rank != 1 and crash_point == "before_read" else time.sleep(30)
    time.sleep(0.5 * (rank == late_rank))
    return count_samples(timeout=20)


@pytest.mark.parametrize("crash_point", ["before_read", "after_read"])
def test_reads_work_after_an_elastic_restart_on_the_same_store(crash_point):
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    with Job(3, backend=None) as job:
        assert job.run(run_attempt, store.port, 0, crash_point) == [None] * 3
    for attempt, size, late_rank in [(1, 3, 0), (2, 2, 1)]:
        with Job(size, backend=None) as job:
            assert job.run(run_attempt, store.port, attempt, None, late_rank) == [size] * size


def read_after_one_rank_exits(rank, size):
    count_samples()
    dist.barrier()
    if rank == 3:
        os._exit(0)
    with pytest.raises(RuntimeError, match=r"lost the connection to ranks \[3\]"):
        count_samples()


def test_a_rank_that_exits_is_named_on_all_others_without_waiting_for_the_timeout():
    with Job(5) as job:
        job.run(read_after_one_rank_exits)


def read_without_some_ranks(rank, size, absent_ranks):
    if rank not in absent_ranks:
        pattern = rf"waited \d+ s for ranks \[{', '.join(map(str, absent_ranks))}\]"
        with pytest.raises(RuntimeError, match=pattern), pytest.warns(RuntimeWarning, match=pattern):
            count_samples(timeout=2)
    dist.barrier()
    return count_samples()


def test_absent_ranks_are_named_wherever_they_are_in_the_tree_and_the_next_read_works():
    with Job(5) as job:
        for absent_ranks in ([0, 3], [4], [1, 2]):  # The first call also has to connect.
            assert job.run(read_without_some_ranks, absent_ranks) == [5] * 5


def log_on_mesh(rank, size, names, selection):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=names)
    group = mesh[selection] if selection else mesh
    shard_index, shard_count = (group.get_local_rank(), 2) if selection else (rank, 4)
    metrics, sink = make_metrics("binary", process_group=group), RecordingSink()
    metrics.update(*(tensor[shard_index::shard_count] for tensor in generate_batch("binary", 60)))
    metrics.log_to(sink)
    tm.sinks.flush()
    return metrics.avg, metrics.count, sink.sum_values("terms/acc/den")


@pytest.mark.parametrize(
    ("names", "selection", "writer_rank"),
    [(("dp", "tp"), "dp", 0), (("tp", "dp"), "dp", 0), (("pp", "dp"), "dp", 2), (("replicate", "shard"), None, 0)],
)
def test_copies_along_other_mesh_dimensions_are_counted_and_logged_once(jobs, names, selection, writer_rank):
    for rank, (average, count, logged_count) in enumerate(jobs(4).run(log_on_mesh, names, selection)):
        assert_close(average, compute_expected_defaults("binary", *generate_batch("binary", 60)))
        assert (count, logged_count) == (60, 60 * (rank == writer_rank))


def test_a_process_group_of_another_type_is_rejected():
    with pytest.raises(ValueError, match="ProcessGroup or a DeviceMesh"):
        tm.binary_metrics(process_group=torch.arange(2))
