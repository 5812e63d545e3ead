"""What formulas read."""

from collections.abc import Callable, Hashable, Sequence
from functools import cached_property
from typing import Any, Literal, Protocol

import numpy as np
import torch

from trackmetrics.inputs.task import Task
from trackmetrics.statistics.base import Statistic, StatisticValues
from trackmetrics.statistics.correlation import RankSums
from trackmetrics.statistics.grouped_ranking import SegmentedScores
from trackmetrics.statistics.ranking import Ranking, RankingOptions
from trackmetrics.statistics.samples import FIRST_COLUMN, SAMPLE_COUNT, SAMPLE_COUNTS_KEY, compute_total_weights

type Scope = Literal["batch", "rank", "job"]


class Resampler(Protocol):
    """Replaces the sorting of stored scores in a view of bootstrap replicates."""

    def create_ranking(self, options: RankingOptions) -> Ranking: ...
    def compute_rank_sums(self) -> RankSums: ...


class StatisticView:
    """Finalized statistic values, read as logits or as probabilities. It changes only in its cache.

    The arrays may have leading axes, such as one for groups, and formulas broadcast over them.

    Attributes:
        scope: What the values cover: the last update, all of this rank's data, or that of every rank.
        device: Where the data came from.
        formulas: All formulas that will read the view, so that those that sort can share one sort.
        sample_count, nan_count: The numbers of samples and of NaN scores, summed over the leading axes.
        sample_counts, nan_counts: Those along the leading axes, the latter for each target column.
    """

    resampler: Resampler | None = None

    def __init__(
        self,
        task: Task,
        values: StatisticValues,
        is_logits: bool,
        scope: Scope = "rank",
        device: torch.device | None = None,
        formulas: Sequence[object] = (),
    ) -> None:
        self.task, self.values, self.is_logits = task, values, is_logits
        self.scope, self.device, self.formulas = scope, device, formulas
        self._cache: dict[Hashable, Any] = {}
        self.sample_count = self.nan_count = 0
        if (counts := values.get(SAMPLE_COUNTS_KEY)) is not None:
            self.sample_counts: np.ndarray = counts[..., SAMPLE_COUNT]
            self.nan_counts: np.ndarray = counts[..., FIRST_COLUMN + task.target_count :]
            self.sample_count = counts.item(SAMPLE_COUNT) if counts.ndim == 1 else int(self.sample_counts.sum())
            self.nan_count = int(self.nan_counts.sum()) if np.count_nonzero(self.nan_counts) else 0

    def __getitem__[V](self, statistic: Statistic[V]) -> V:
        return self.values[statistic.get_key(self.is_logits)]

    def get[V](self, statistic: Statistic[V]) -> V | None:
        return self.values.get(statistic.get_key(self.is_logits))

    def get_segmented_scores(self) -> SegmentedScores | None:
        """Return the stored scores with their index on the leading axis, if that axis is one of groups."""
        return None

    def memoize[T](self, key: Hashable, compute: Callable[[], T]) -> T:
        """Return the result of `compute`, which is called once for each `key`."""
        if key not in self._cache:
            self._cache[key] = compute()
        return self._cache[key]

    @property
    def target_counts(self) -> np.ndarray:
        """The number of valid targets in each target column."""
        return self.values[SAMPLE_COUNTS_KEY][..., FIRST_COLUMN : FIRST_COLUMN + self.task.target_count]

    @cached_property
    def _total_weights(self) -> tuple[np.ndarray, np.ndarray]:
        return compute_total_weights(self.values, self.task.target_count)

    @property
    def sample_weight(self) -> np.ndarray:
        """The total weight of the samples."""
        return self._total_weights[0]

    @property
    def target_weights(self) -> np.ndarray:
        """The total weight of the valid targets in each target column."""
        return self._total_weights[1]

    @cached_property
    def unused_columns(self) -> np.ndarray | None:
        """Marks the ignored class or the wholly ignored labels, if there are any."""
        task = self.task
        if task.kind == "multiclass":
            return np.arange(task.column_count) == task.ignore_index if task.ignores_class else None
        return None if np.count_nonzero(self.target_weights) == self.target_weights.size else self.target_weights == 0

    def propagate_nan(self, values: Any) -> Any:
        """Return `values`, which have the leading axes only, with NaN where any score was NaN."""
        return np.where(self.nan_counts.any(-1), np.nan, values) if self.nan_count else values
