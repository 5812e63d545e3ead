"""Poisson counts for the bootstrap, and sums of weighted samples under them."""

import math
from functools import cache

import numpy as np
import torch

_TABLE_SIZE = 1 << 16
_MAX_TABLE_MEAN = 16


@cache
def _build_quantile_table() -> np.ndarray:
    """Return evenly spaced quantiles of each whole mean up to `_MAX_TABLE_MEAN`, as one flat array."""
    counts, shares = np.arange(80), (np.arange(_TABLE_SIZE) + 0.5) / _TABLE_SIZE
    factorials = np.array([float(math.factorial(count)) for count in counts])
    cumulative = [
        (math.exp(-mean) * float(mean) ** counts / factorials).cumsum() for mean in range(_MAX_TABLE_MEAN + 1)
    ]
    return np.concatenate([probabilities.searchsorted(shares) for probabilities in cumulative]).astype(np.uint8)


def _draw_quantile_indices(rng: np.random.Generator, replicate_count: int, size: int) -> np.ndarray:
    """Each replicate takes whole words, so the draws do not depend on how replicates are split into blocks."""
    words = np.asarray(rng.bit_generator.random_raw((replicate_count, -(-size // 4))))
    return words.view(np.uint16)[:, :size]


def draw_sample_counts(rng: np.random.Generator, replicate_count: int, sample_count: int) -> np.ndarray:
    """Return how often each replicate has each sample, as float64 of shape ``(samples, replicates)``."""
    table = _build_quantile_table()[_TABLE_SIZE : 2 * _TABLE_SIZE]
    return table.take(_draw_quantile_indices(rng, replicate_count, sample_count)).T.astype(np.float64, "C")


def draw_cell_counts(rng: np.random.Generator, replicate_count: int, counts: np.ndarray) -> np.ndarray:
    """Resample cells that hold `counts` samples, on a new first axis. A sum of Poisson counts is a Poisson count."""
    means = counts.ravel()
    offsets = np.minimum(means, _MAX_TABLE_MEAN).astype(np.intp) * _TABLE_SIZE
    draws = _build_quantile_table().take(_draw_quantile_indices(rng, replicate_count, len(means)) + offsets)
    draws = draws.astype(np.float64)
    if len(large := np.flatnonzero(means > _MAX_TABLE_MEAN)):
        draws[:, large] = rng.poisson(means[large], (replicate_count, len(large)))
    return draws.reshape(replicate_count, *counts.shape)


class CellIndex:
    """Assigns weighted samples to cells.

    Args:
        cells: Flat indices in ``[0, cell_count]``, one for each sample, or for each in several passes over the samples.
            The index `cell_count` is discarded.
        weights: One for each of `cells`, if they are not all 1.
    """

    def __init__(self, cells: np.ndarray, cell_count: int, sample_count: int, weights: np.ndarray | None) -> None:
        sizes = np.bincount(cells, minlength=cell_count + 1)[:cell_count]
        order = cells.astype(np.min_scalar_type(cell_count)).argsort(kind="stable")[: sizes.sum()]
        dtype = np.int32 if len(cells) < 1 << 31 else np.int64
        self._samples = torch.from_numpy((order % sample_count).astype(dtype))
        self._starts = torch.from_numpy((sizes.cumsum() - sizes).astype(dtype))
        self._weights = None if weights is None else torch.from_numpy(weights[order].astype(np.float64))

    def sum_cells(self, counts: np.ndarray) -> np.ndarray:
        """Return the ``(replicates, cells)`` weights under the `counts` of `draw_sample_counts`."""
        sums = torch.nn.functional.embedding_bag(
            self._samples, torch.from_numpy(counts), self._starts, mode="sum", per_sample_weights=self._weights
        )
        return sums.numpy().T
