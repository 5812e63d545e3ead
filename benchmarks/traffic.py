"""The bytes that the busiest rank receives, as the Linux kernel counts them on its TCP sockets.

python -m benchmarks.traffic [WORLD_SIZE ...]
"""

import contextlib
import math
import os
import socket
import struct
import sys
from typing import NamedTuple

import torch

import trackmetrics as tm
from benchmarks.launch import run_on_ranks
from trackmetrics import functional as F
from trackmetrics.distributed.serialization import encode_message

BYTES_RECEIVED_OFFSET = 128  # Of tcpi_bytes_received in struct tcp_info.
PROJECTED_WORLD_SIZE = 1024


class Scenario(NamedTuple):
    """Each rank makes `read_count` reads, with `sample_count` new samples before each. A step's read is `log_to`."""

    name: str
    task: str
    column_count: int
    has_only_counts: bool
    sample_count: int
    read_count: int


SCENARIOS = [
    Scenario("Logged step: 10 classes, acc, f1, mcc", "multiclass", 10, True, 256, 20),
    Scenario("Logged step: 1,000 classes, 65,536 samples a rank", "multiclass", 1000, True, 65_536, 3),
    Scenario("The same, with 256 samples a rank", "multiclass", 1000, True, 256, 20),
    Scenario("Stream epoch: binary defaults", "binary", 1, False, 200_000, 1),
    Scenario("Stream epoch: regression defaults", "regression", 1, False, 200_000, 1),
    Scenario("Stream epoch: 10 classes, defaults", "multiclass", 10, False, 200_000, 1),
    Scenario("Stream epoch: 1,000 classes, acc, f1, mcc", "multiclass", 1000, True, 200_000, 1),
    Scenario("The same, with 20,000 samples a rank", "multiclass", 1000, True, 20_000, 1),
]


def count_received_bytes():
    total = 0
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):
            connection = socket.socket(fileno=descriptor)
            try:
                info = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, BYTES_RECEIVED_OFFSET + 8)
            finally:
                connection.detach()
            total += struct.unpack_from("Q", info, BYTES_RECEIVED_OFFSET)[0]
    return total


def make_metrics(scenario):
    sizes = (scenario.column_count,) * (scenario.task == "multiclass")
    descriptors = (F.Accuracy(), F.F1(), F.mcc()) * scenario.has_only_counts
    return tm.METRICS.build(scenario.task, *sizes, *descriptors, mode="stream")


def update_with_random_batch(metrics, scenario):
    shape = (scenario.sample_count, scenario.column_count)
    if scenario.task == "multiclass" and scenario.has_only_counts:
        metrics.update(*torch.randint(scenario.column_count, (2, scenario.sample_count)))
    elif scenario.task == "multiclass":
        metrics.update(torch.randn(shape), torch.randint(scenario.column_count, shape[:1]))
    else:
        targets = torch.randint(2, shape[:1]) if scenario.task == "binary" else torch.randn(shape[0])
        metrics.update(torch.randn(shape[0]), targets)


def measure_scenario(scenario, rank, wait_for_ranks):
    """Collective: return the bytes that this rank receives per read, after as many reads to warm up."""
    torch.manual_seed(rank)
    metrics = make_metrics(scenario)
    for _ in range(2):
        wait_for_ranks()
        start_bytes = count_received_bytes()
        wait_for_ranks()
        for _ in range(scenario.read_count):
            update_with_random_batch(metrics, scenario)
            metrics.log_to(None) if scenario.read_count > 1 else metrics.average()
        metrics.reset()
    wait_for_ranks()
    return (count_received_bytes() - start_bytes) / scenario.read_count


def measure_world_size(world_size):
    def measure_rank(rank, barrier, directory):
        return [measure_scenario(scenario, rank, barrier.wait) for scenario in SCENARIOS]

    return [max(byte_counts) for byte_counts in zip(*run_on_ranks(measure_rank, world_size))]


def simulate_tree(scenario):
    """Sum the messages of the levels of the projected tree, as if all ranks had the same data."""
    update_with_random_batch(metrics := make_metrics(scenario), scenario)
    state = metrics._node.state
    state.accumulator.merge(state.detach(False))
    values = state.accumulator.create_payload(0, False).values
    schema, byte_count = state.plan.schema, 0
    values = schema.compact(values, for_reading=True)
    for _ in range(int(math.log2(PROJECTED_WORLD_SIZE))):
        byte_count += len(encode_message(values))
        values = schema.compact(schema.merge(values, values))
    return byte_count


def main():
    world_sizes = sorted(map(int, sys.argv[1:])) or [2, 4, 8, 16]
    columns = [measure_world_size(world_size) for world_size in world_sizes]
    print(
        f"| kB received | {' | '.join(f'{size} ranks' for size in world_sizes)} | {PROJECTED_WORLD_SIZE:,}, projected |"
    )
    print("|---|" + "--:|" * (len(world_sizes) + 1))
    for scenario, byte_counts in zip(SCENARIOS, zip(*columns)):
        # The growth per doubling continues, unless the simulation shows more, as when a sparse matrix becomes dense.
        growth = (byte_counts[-1] - byte_counts[-2]) / math.log2(world_sizes[-1] / world_sizes[-2])
        projection = byte_counts[-1] + max(0, growth) * math.log2(PROJECTED_WORLD_SIZE / world_sizes[-1])
        projection = max(projection, simulate_tree(scenario))
        print(f"| {scenario.name} | {' | '.join(f'{count / 1e3:,.1f}' for count in (*byte_counts, projection))} |")


if __name__ == "__main__":
    main()
