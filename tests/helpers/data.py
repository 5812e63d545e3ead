"""Seeded scores and targets for each task."""

import math

import numpy as np
import torch

TASKS = ("binary", "multiclass", "multilabel", "regression")
CLASSIFICATION_TASKS = TASKS[:3]
COLUMN_COUNT = 4


def generate_batch(task, size=240, seed=0, *, variant="logits", column_count=COLUMN_COUNT):
    """Return tensors of `size` scores that correlate with their targets, and the targets.

    `variant` is "logits", "probabilities", "ties", "tied probabilities", "infinities", "missing" (ignored targets,
    NaN scores at ignored samples, and an absent class), or the name of the scores' dtype.
    """
    rng = np.random.default_rng(seed)
    shape = (size,) if task == "binary" else (size, column_count)
    if task == "regression":
        targets = signal = rng.normal(size=shape) * np.arange(1, column_count + 1)
    elif task == "multiclass":
        targets = rng.integers(0, column_count - (variant == "missing"), size)
        signal = targets[:, None] == np.arange(column_count)
    else:
        targets = signal = (rng.random(shape) < 0.35).astype(np.int64)
    scores = torch.from_numpy(1.5 * signal + 1.3 * rng.normal(size=shape) - 0.5)
    targets = torch.tensor(targets)
    if variant in ("ties", "tied probabilities"):
        scores, targets = scores.round(), targets.round()
    if "probabilities" in variant and task != "regression":
        scores = scores.softmax(1) if task == "multiclass" else scores.sigmoid()
    if variant == "infinities":
        extremes = torch.from_numpy(rng.choice([-math.inf, math.inf, -1e30, 1e-40, -0.0], size // 8))
        scores.view(size, -1)[: len(extremes), 0] = extremes.clamp(-1e30, 1e30) if task == "regression" else extremes
    if variant == "missing":
        missing = math.nan if task == "regression" else -100
        targets[torch.from_numpy(rng.random(targets.shape) < 0.25)] = missing
        targets[::7] = missing
        scores[::7] = math.nan
        if targets.ndim == 2:
            targets[:, 1] = missing
            targets[:, 2] = targets[:, 2].clamp(max=0)
        elif task == "multiclass":
            scores[:, -1] -= 30
    return scores.to(getattr(torch, variant, torch.float32)), targets


def generate_weights(size, seed=0):
    """Return float32 weights from 0 to 2.75 in steps of 0.25, whose sums are exact in any order."""
    return torch.from_numpy(np.random.default_rng([seed, 1]).integers(12, size=size)).float() / 4
