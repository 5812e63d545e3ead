"""The bootstrap of a mean over groups, which resamples whole groups."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from trackmetrics.functional.aggregates import per_group
from trackmetrics.functional.grouping import get_group_view
from trackmetrics.functional.view import StatisticView
from trackmetrics.inference.poisson import draw_sample_counts
from trackmetrics.inference.replicates import split_replicates

_BLOCK_SIZE = 1 << 22  # The numbers in one block of replicates.


def list_group_ids(view: StatisticView) -> np.ndarray:
    groups = get_group_view(view)
    return np.empty(0) if groups is None else groups.ids


def resample_groups(formulas: Mapping[str, per_group], view: StatisticView, count: int, seed: int) -> dict[str, Any]:
    """Return `count` replicates of each formula. Equal seeds give equal replicates of equal ids, which pairs them."""
    if not formulas or (groups := get_group_view(view)) is None:
        return {}
    replicates = {}
    for name, formula in formulas.items():
        values, is_included = formula.evaluate_parts(groups)
        terms, rng = np.array([np.where(is_included, values, 0).T, is_included.T]), np.random.default_rng(seed)
        blocks = split_replicates(count, len(values), _BLOCK_SIZE)
        totals, counts = np.concatenate([terms @ draw_sample_counts(rng, size, len(values)) for size in blocks], -1)
        replicates[name] = (totals / counts).T if formula.result_columns else (totals / counts)[0]
    return replicates
