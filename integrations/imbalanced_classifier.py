"""Evaluates two models of a rare event, on data that keeps one negative in ten.

Weights undo the down-sampling. Each model's threshold comes from the validation set and is applied to the test set,
which is read by customer segment, with confidence intervals, and as a comparison of the two models.
"""

import torch
from torch import nn

import trackmetrics as tm
from trackmetrics import functional as F

NEGATIVE_RATE = 0.1
SEGMENTS = ("consumer", "business", "enterprise")


def generate_split(size):
    """Return features, labels, weights and segment names."""
    features, segments = torch.randn(size, 4), torch.randint(len(SEGMENTS), (size,))
    logits = 1.5 * features[:, 0] + 1.5 * features[:, 1] * features[:, 2] + segments - 6
    labels = torch.bernoulli(logits.sigmoid())
    is_kept = (labels == 1) | (torch.rand(size) < NEGATIVE_RATE)
    weights = torch.where(labels == 1, 1, 1 / NEGATIVE_RATE)
    return features[is_kept], labels[is_kept], weights[is_kept], [SEGMENTS[index] for index in segments[is_kept]]


def train_model(model, features, labels, weights):
    optimizer = torch.optim.Adam(model.parameters(), lr=0.05)
    for _ in range(150):
        optimizer.zero_grad()
        nn.functional.binary_cross_entropy_with_logits(model(features)[:, 0], labels, weights).backward()
        optimizer.step()


def evaluate_model(model, metrics, features, labels, weights, segments):
    for start in range(0, len(labels), 256):
        rows = slice(start, start + 256)
        metrics.update(model(features[rows])[:, 0], labels[rows], sample_weight=weights[rows], groups=segments[rows])


torch.manual_seed(0)
splits = {phase: generate_split(20_000) for phase in ("train", "val", "test")}
models = {"linear": nn.Linear(4, 1), "network": nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, 1))}
thresholds, tests = {}, {}
for name, model in models.items():
    train_model(model, *splits["train"][:3])
    validation = tm.binary_metrics(cut=F.best_threshold(F.F1()), entropy=F.normalized_entropy())
    evaluate_model(model, validation, *splits["val"])
    validation.log_to(f"runs/imbalanced/{name}", phase="val", epoch_end=True, figures=False)
    thresholds[name] = validation.avg.cut

    tests[name] = test = tm.binary_metrics(F.AUPRC(), F.Precision(), F.Recall(), F.F1(), threshold=thresholds[name])
    evaluate_model(model, test, *splits["test"])
    test.log_to(f"runs/imbalanced/{name}", phase="test", epoch_end=True, intervals=True)
    print(f"{name}, at a threshold of {thresholds[name]:.3f}")
    for metric, (low, high) in test.compute_intervals().items():
        print(f"  {metric}: {test.avg[metric]:.3f} (95%: {low:.3f} to {high:.3f})")
    for segment, result in test.by_group.items():
        print(f"  {segment}\t{result:.3f}")

comparison = tm.compare_metrics(tests["linear"], tests["network"])
print("network minus linear")
for metric, (difference, low, high, p_value) in comparison.items():
    print(f"  {metric}: {difference:+.3f} (95%: {low:+.3f} to {high:+.3f}), p = {p_value:.3f}")
