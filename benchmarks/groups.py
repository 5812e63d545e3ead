"""Metrics by group."""

import numpy as np
from fairlearn.metrics import MetricFrame
from sklearn import metrics as sk

import trackmetrics as tm
from benchmarks.data import generate_arrays
from benchmarks.measure import Workload
from trackmetrics import functional as F

GROUP_COUNT = 200


def generate_grouped_arrays(scale):
    scores, target = generate_arrays("binary", max(100 * GROUP_COUNT, int(500_000 * scale)))
    return scores, target, np.random.default_rng(1).integers(GROUP_COUNT, size=len(target))


def evaluate_with_trackmetrics(data):
    metrics = tm.binary_metrics(F.AUROC(), F.AUPRC())
    metrics.update(*data[:2], groups=data[2])
    results = list(metrics.by_group.values())
    return {name: np.mean([result[name] for result in results]) for name in ("auroc", "auprc")}


def evaluate_with_fairlearn(data):
    functions = {"auroc": sk.roc_auc_score, "auprc": sk.average_precision_score}
    frame = MetricFrame(metrics=functions, y_true=data[1], y_pred=data[0], sensitive_features=data[2])
    return frame.by_group.mean().to_dict()


WORKLOADS = [
    Workload(
        f"AUROC and AUPRC of {GROUP_COUNT} groups, 500k",
        100,
        generate_grouped_arrays,
        {"trackmetrics": evaluate_with_trackmetrics, "fairlearn": evaluate_with_fairlearn},
    )
]
