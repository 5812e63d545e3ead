"""What the two kinds of bootstrap share: formulas are evaluated on blocks of replicates, as on any leading axis."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from trackmetrics.functional.decisions import CountMetric
from trackmetrics.functional.formula import Formula
from trackmetrics.functional.view import Resampler, StatisticView
from trackmetrics.statistics.base import StatisticValues
from trackmetrics.statistics.samples import FIRST_COLUMN, SAMPLE_COUNT, SAMPLE_COUNTS_KEY


class ReplicateView(StatisticView):
    """Replicates of `view` with these statistic `values` and ``(replicates, target columns)`` `target_counts`.

    NaN scores are not counted, since the metrics that they affect have no interval.
    """

    def __init__(
        self,
        view: StatisticView,
        formulas: Sequence[Formula],
        resampler: Resampler,
        values: StatisticValues,
        target_counts: np.ndarray,
        sample_counts: np.ndarray | None = None,
    ) -> None:
        counts = np.zeros((len(target_counts), FIRST_COLUMN + 2 * view.task.target_count), np.int64)
        counts[:, SAMPLE_COUNT] = target_counts.max(-1) if sample_counts is None else sample_counts
        counts[:, FIRST_COLUMN : FIRST_COLUMN + view.task.target_count] = target_counts
        super().__init__(view.task, {**values, SAMPLE_COUNTS_KEY: counts}, view.is_logits, formulas=formulas)
        self.resampler, self.unused_columns = resampler, view.unused_columns


def split_replicates(replicate_count: int, replicate_size: int, block_size: int) -> Iterator[int]:
    """Yield the replicate counts of blocks that hold about `block_size` numbers."""
    step = max(1, block_size // max(1, replicate_size))
    return (min(step, replicate_count - start) for start in range(0, replicate_count, step))


def evaluate_blocks(
    formulas: Mapping[str, Formula], block_sizes: Iterator[int], create_view: Callable[[int], StatisticView]
) -> dict[str, Any]:
    """Return the value of each formula in every replicate, on the first axis."""
    blocks: dict[str, list[np.ndarray]] = {name: [] for name in formulas}
    for replicate_count in block_sizes:
        view = create_view(replicate_count)
        for name, formula in formulas.items():
            shape = (replicate_count, *([len(formula.result_columns)] if formula.result_columns else []))
            blocks[name].append(np.broadcast_to(np.asarray(_evaluate(formula, view)), shape))
    return {name: np.concatenate(values) for name, values in blocks.items()}


def _evaluate(formula: Formula, view: StatisticView) -> Any:
    """A user's `CountMetric` may treat pooled counts as Python numbers, so it gets one replicate at a time."""
    if "." not in formula.stored_name or not isinstance(formula, CountMetric):
        return formula.evaluate(view)
    rows = (dict(zip(view.values, arrays)) for arrays in zip(*view.values.values()))
    return [formula.evaluate(StatisticView(view.task, values, view.is_logits)) for values in rows]
