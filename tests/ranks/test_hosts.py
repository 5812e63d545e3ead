"""Two hosts of two ranks each, as network namespaces that one virtual link joins."""

import os
import shutil
import subprocess
import time
import warnings
from datetime import timedelta

import pytest
import torch.distributed as dist

from tests.helpers import TASKS, assert_close, compute_expected_defaults, generate_batch, make_metrics
from tests.ranks.job import Job

LINK, TIMEOUT = "veth0", 4
DIAGNOSIS_SECONDS = 4  # A rank that cannot reach the store waits 2 s for it, and the test machine may be busy.

pytestmark = pytest.mark.skipif(
    not shutil.which("ip") or os.geteuid() != 0, reason="network namespaces need root and the ip command"
)


def run_ip(arguments):
    subprocess.run(["ip", *arguments.split()], check=True)


def create_namespace(rank, size):
    """The namespaces are anonymous, so they and their link disappear with the processes."""
    try:
        os.unshare(os.CLONE_NEWNET)
    except PermissionError:
        return None
    return os.getpid()


def create_link(rank, size, process_ids):
    if rank == 0:
        run_ip(f"link add {LINK} type veth peer name {LINK} netns {process_ids[2]}")


def join_host(rank, size, process_ids):
    if rank % 2:
        with open(f"/proc/{process_ids[rank - 1]}/ns/net") as namespace:
            os.setns(namespace, os.CLONE_NEWNET)
    else:
        for arguments in (f"address add 10.0.0.{1 + rank // 2}/30 dev {LINK}", f"link set {LINK} up", "link set lo up"):
            run_ip(arguments)


def start_process_group(rank, size):
    os.environ["GLOO_SOCKET_IFNAME"] = LINK
    dist.init_process_group("gloo", "tcp://10.0.0.1:29500", timedelta(seconds=60), size, rank)


@pytest.fixture
def hosts():
    with Job(4, backend=None) as job:
        process_ids = job.run(create_namespace)
        if None in process_ids:
            pytest.skip("this process may not create a network namespace")
        job.run(create_link, process_ids)
        job.run(join_host, process_ids)
        job.run(start_process_group)
        yield job


def compute_average(rank, size, task):
    metrics = make_metrics(task)
    metrics.update(*(tensor[rank::size] for tensor in generate_batch(task, 4001)))
    return metrics.avg


def cut_link(rank, size):
    if rank == 2:
        run_ip(f"link set {LINK} down")


def time_failed_read(rank, size):
    start_time = time.monotonic()
    with warnings.catch_warnings(action="ignore"), pytest.raises(RuntimeError) as caught:
        make_metrics("binary", timeout=TIMEOUT).sync()
    return str(caught.value), time.monotonic() - start_time


def test_hosts_equal_one_process_and_a_cut_link_is_named_at_the_timeout(hosts):
    for task in TASKS:
        averages = hosts.run(compute_average, task)
        assert averages == [averages[0]] * 4
        assert_close(averages[0], compute_expected_defaults(task, *generate_batch(task, 4001)))
    hosts.run(cut_link)
    # The store is on the first host, which can therefore name all absent ranks. The second names its direct peer.
    for (message, seconds), absent_ranks in zip(hosts.run(time_failed_read), ([2, 3], [2, 3], [0], [1])):
        assert f"ranks {absent_ranks}" in message
        assert seconds < TIMEOUT + DIAGNOSIS_SECONDS
