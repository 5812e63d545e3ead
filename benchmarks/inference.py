"""Sample weights and bootstrap intervals."""

import numpy as np
import torch
import torchmetrics

import trackmetrics as tm
from benchmarks.data import generate_arrays
from benchmarks.measure import Workload
from benchmarks.peers import torcheval_metrics
from trackmetrics import functional as F

REPLICATE_COUNT = 200


def generate_weighted_batch(size):
    scores, target = generate_arrays("binary", max(64, int(size)))
    weights = 0.5 + np.random.default_rng(0).random(len(target), np.float32)
    return tuple(map(torch.from_numpy, (scores, target, weights)))


def bootstrap_with_trackmetrics(batch):
    metrics = tm.binary_metrics(F.AUROC())
    metrics.update(*batch)
    return metrics.compute_intervals(resample_count=REPLICATE_COUNT).auroc._asdict()


def bootstrap_with_torchmetrics(batch):
    auroc = torchmetrics.AUROC("binary", validate_args=False)
    metric = torchmetrics.BootStrapper(auroc, REPLICATE_COUNT, quantile=torch.tensor([0.025, 0.975]))
    metric.update(*batch)
    return dict(zip(("low", "high"), metric.compute()["quantile"]))


WORKLOADS = [
    Workload(
        "Weighted AUROC, 2M",
        4,
        lambda scale: generate_weighted_batch(2_000_000 * scale),
        {
            "trackmetrics": lambda batch: {"auroc": F.auroc(*batch[:2], sample_weight=batch[2])},
            "torcheval": lambda batch: {
                "auroc": torcheval_metrics.functional.binary_auroc(*batch[:2], weight=batch[2])
            },
        },
    ),
    Workload(
        f"{REPLICATE_COUNT} bootstrap replicates of AUROC, 20k",
        15,
        lambda scale: generate_weighted_batch(20_000 * scale)[:2],
        {"trackmetrics": bootstrap_with_trackmetrics, "torchmetrics": bootstrap_with_torchmetrics},
        approximate=("torchmetrics",),  # Its replicates are other random draws.
    ),
]
