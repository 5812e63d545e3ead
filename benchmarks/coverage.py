"""How often 95% intervals cover the truth, and how often `compare_metrics` rejects equal models at the 5% level.

Run with ``python -m benchmarks.coverage [SIMULATION_COUNT]``.
"""

import sys
from statistics import NormalDist

import numpy as np

import trackmetrics as tm
from trackmetrics import functional as F

SAMPLE_COUNT, BASE_RATE, SEPARATION, NOISE = 1000, 0.3, 1.5, 2.0
RECALL = NormalDist().cdf(SEPARATION / 2)  # And the specificity: the logits are unit normals around +-SEPARATION / 2.
TRUE_VALUES = {
    "acc": RECALL,
    "f1": 2 * BASE_RATE * RECALL / (2 * BASE_RATE * RECALL + 1 - RECALL),
    "auroc": NormalDist().cdf(SEPARATION / 2**0.5),
    "rmse": NOISE,
}


def create_equal_models(seed):
    """Return the metrics of two equally good models with correlated errors, on one sample."""
    rng = np.random.default_rng([seed, 1])
    labels, values = (rng.random(SAMPLE_COUNT) < BASE_RATE).astype(int), rng.normal(size=SAMPLE_COUNT)
    models = []
    for errors in (rng.normal(size=SAMPLE_COUNT) + rng.normal(size=(2, SAMPLE_COUNT))) / 2**0.5:
        model = tm.MultiTaskMetrics(
            label=tm.binary_metrics(F.Accuracy(), F.F1(), F.AUROC(), from_logits=True),
            value=tm.regression_metrics(F.rmse(), store_scores=True),
        )
        model.update(label=(SEPARATION * (labels - 0.5) + errors, labels), value=(values + NOISE * errors, values))
        models.append(model)
    return models


def simulate(simulation_count, resample_count=1000):
    """Return the coverage rate and the rejection rate of each metric."""
    covered, rejected = dict.fromkeys(TRUE_VALUES, 0), dict.fromkeys(TRUE_VALUES, 0)
    for seed in range(simulation_count):
        baseline, candidate = create_equal_models(seed)
        intervals = baseline.compute_intervals(resample_count=resample_count, seed=seed)
        comparisons = tm.compare_metrics(baseline, candidate, resample_count=resample_count, seed=seed)
        for task in baseline:
            for name, (low, high) in intervals[task].items():
                covered[name] += low <= TRUE_VALUES[name] <= high
                rejected[name] += comparisons[task][name].p_value < 0.05
    return {name: (covered[name] / simulation_count, rejected[name] / simulation_count) for name in TRUE_VALUES}


if __name__ == "__main__":
    print("| Metric | Coverage | Equal models rejected |\n|---|---|---|")
    for name, (coverage, rejection_rate) in simulate(int(sys.argv[1]) if len(sys.argv) > 1 else 1000).items():
        print(f"| {name} | {coverage:.1%} | {rejection_rate:.1%} |")
