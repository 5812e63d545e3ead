"""Random sequences of update, read, reset, merge, save and load, against scikit-learn on the data that they imply."""

import copy
import io
import math
import random
from dataclasses import dataclass, field

import pytest
import torch

from tests.helpers import (
    TASKS,
    Oracle,
    assert_close,
    generate_batch,
    generate_weights,
    list_metric_specs,
    make_metrics,
    treat_cpu_as_accelerator,
)

OPERATION_COUNT = 40
OPERATION_WEIGHTS = {"update": 8, "read": 3, "reset": 1, "merge": 2, "save": 2, "load": 2, "copy": 1}


@dataclass
class TrackedContainer:
    """A container, and the ``(scores, targets, weights)`` batches that it should hold."""

    metrics: object
    batches: list = field(default_factory=list)


def update_randomly(tracked, task, rng):
    """Update with a batch of random size, score type, dtype, mask and weights, on either backend."""
    size, variant = rng.choice([0, 12, 31, 100]), rng.choice(["logits", "probabilities", "ties", "bfloat16", "float64"])
    scores, targets = generate_batch(task, size, rng.randrange(1 << 30), variant=variant)
    options, weights = {}, torch.ones(size)
    if rng.random() < 0.3:
        weights = options["sample_weight"] = generate_weights(size, rng.randrange(1 << 30))
    if rng.random() < 0.3:
        options["mask"] = torch.arange(size) % rng.randint(4, 6) > 0
        weights = weights * options["mask"]
    with treat_cpu_as_accelerator(rng.random() < 0.3):
        tracked.metrics.update(scores, targets, **options)
    tracked.batches.append((scores.double(), targets, weights))


def assert_matches_oracle(tracked, task, specs):
    sample_count = sum(int((weights > 0).sum()) for _, _, weights in tracked.batches)
    expected = dict.fromkeys(specs, math.nan)
    if sample_count:
        expected = Oracle(task, *map(torch.cat, zip(*tracked.batches))).compute_table(specs)
    assert_close(tracked.metrics.avg, expected, 1e-6)
    assert tracked.metrics.count == sample_count


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("task", TASKS)
def test_random_operations_match_oracle(task, seed, mode):
    rng = random.Random(f"{task} {mode} {seed}")
    specs = dict(rng.sample(list(list_metric_specs(task, defaults_only=True).items()), 6))
    pool = [
        TrackedContainer(make_metrics(task, {name: spec.build() for name, spec in specs.items()}, mode=mode))
        for _ in range(2)
    ]
    checkpoints = []
    for operation in rng.choices(list(OPERATION_WEIGHTS), OPERATION_WEIGHTS.values(), k=OPERATION_COUNT):
        tracked, other = rng.sample(pool, 2)
        print(operation, pool[1] is tracked)  # pytest shows the sequence if it fails.
        match operation:
            case "update":
                update_randomly(tracked, task, rng)
            case "read":
                assert tracked.metrics.val.keys() == specs.keys()
                assert_matches_oracle(tracked, task, specs)
            case "reset":
                tracked.metrics.reset()
                tracked.batches = []
            case "merge":
                tracked.metrics.merge(other.metrics)
                tracked.batches += other.batches
            case "save":
                torch.save(tracked.metrics.state_dict(), file := io.BytesIO())
                checkpoints.append((file.getvalue(), tracked.batches.copy()))
            case "load" if checkpoints:
                content, batches = rng.choice(checkpoints)
                tracked.metrics.load_state_dict(torch.load(io.BytesIO(content), weights_only=True))
                tracked.batches = batches.copy()
            case "copy":
                tracked.metrics, tracked.batches = copy.deepcopy(other.metrics), other.batches.copy()
    for tracked in pool:
        assert_matches_oracle(tracked, task, specs)
