"""The time and memory to replay one epoch of a long directory log: ``python -m benchmarks.replay [STEP_COUNT]``.

One epoch of 1,000 steps is logged, and then copied with new ids, steps and epoch numbers. A million steps take 1.3 GB.
"""

import json
import sys
import tempfile
import time
import tracemalloc
from pathlib import Path

import torch

import trackmetrics as tm

EPOCH_LENGTH = 1000


def write_log(directory, epoch_count):
    metrics = tm.multiclass_metrics(10, mode="stream")
    for step in range(EPOCH_LENGTH):
        metrics.update(torch.randn(32, 10), torch.randint(10, (32,)))
        metrics.log_to(directory, step=step, phase="train", epoch_end=step == EPOCH_LENGTH - 1, figures=False)
    (file,) = directory.glob("*/records.jsonl")
    header, *lines = file.read_text().splitlines()
    reports = [json.loads(line) for line in lines]
    entries = [json.loads(report["ledger"][0]) for report in reports]
    encode = json.JSONEncoder(separators=(",", ":")).encode
    with file.open("w") as stream:
        print(header, file=stream)
        for step in range(epoch_count * EPOCH_LENGTH):
            epoch, index = divmod(step, EPOCH_LENGTH)
            position = {"epoch": epoch, "step": step}
            entry = entries[index] | position | {"id": step + 1, "previous": step or None, "span": epoch}
            print(encode(reports[index] | position | {"time": step, "ledger": [encode(entry)]}), file=stream)
    return metrics.avg


def main(step_count=1_000_000):
    epoch_count = step_count // EPOCH_LENGTH
    with tempfile.TemporaryDirectory() as directory:
        expected = write_log(Path(directory), epoch_count)
        start, cpu_start = time.perf_counter(), time.process_time()
        assert tm.replay(directory, epoch=epoch_count // 2) == expected
        seconds, cpu_seconds = time.perf_counter() - start, time.process_time() - cpu_start
        tracemalloc.start()
        tm.replay(directory, epoch=epoch_count // 2)
        peak_mib = tracemalloc.get_traced_memory()[1] / 2**20
    print(
        f"One epoch of {step_count:,} steps: {seconds:.2f} s ({cpu_seconds:.2f} s of CPU), {peak_mib:.1f} MiB at peak"
    )


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
