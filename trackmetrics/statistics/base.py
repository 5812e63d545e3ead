"""The definition of a statistic."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, ClassVar

import numpy as np

from trackmetrics.backends import Array, copy_to_host
from trackmetrics.inputs.batch import Batch
from trackmetrics.inputs.task import Task

# The values of several statistics for some data, by key. Neither the mapping nor its values change once made.
type StatisticValues = Mapping[str, Any]

LOGITS_SUFFIX, PROBABILITIES_SUFFIX = ":logits", ":probabilities"


class Reduction(Enum):
    """How two values of a statistic combine, which decides how ranks exchange them."""

    SUM = auto()  # One array of a fixed shape: int64, or float64 with weights.
    MERGE = auto()  # A value of bounded size, combined by `Statistic.merge`.
    CONCATENATE = auto()  # A value that grows with the data.


@dataclass(frozen=True)
class Statistic[V]:
    """A way to reduce a batch to a value of type `V`, such that the values of two batches merge into that of both.

    Values are arrays or tuples of arrays, and live where the batch did. Statistics with equal parameters are equal, so
    metrics share them.

    Attributes:
        in_ledger: Whether the value stays small for a small batch, and so is logged at every step.
        is_optional: Whether most data has no value, which keeps the key out of a plan's specification.
    """

    task: Task

    reduction: ClassVar[Reduction] = Reduction.MERGE
    in_ledger: ClassVar[bool] = True
    is_optional: ClassVar[bool] = False

    @property
    def key(self) -> str:
        """The name and parameters under which checkpoints and ledgers store the value, such as ``counts(0.5)``."""
        raise NotImplementedError

    @property
    def depends_on_score_type(self) -> bool:
        """Whether logits give another value than probabilities. Both are then kept until the data decides."""
        return False

    def get_key(self, is_logits: bool) -> str:
        """Return the key of the value for one score type."""
        if self.depends_on_score_type:
            return self.key + (LOGITS_SUFFIX if is_logits else PROBABILITIES_SUFFIX)
        return self.key

    def reduce(self, batch: Batch, is_logits: bool) -> V | None:
        """Return the value of `batch`, without waiting for an accelerator."""
        raise NotImplementedError

    def merge(self, left: V, right: V) -> V:
        """Return the value of both, without waiting for an accelerator."""
        raise NotImplementedError

    def finalize(self, value: V) -> V:
        """Bring a value that was reduced on an accelerator to the form that formulas read. It waits."""
        return copy_to_host(value)

    def compact(self, value: V, for_reading: bool) -> V:
        """Do the work that `merge` deferred, if enough has accumulated or the value is needed `for_reading`."""
        return value

    def rebuild(self, value: Any) -> V:
        """Restore the named tuples in a value that has plain ones."""
        return value


@dataclass(frozen=True)
class ArrayStatistic(Statistic[Array]):
    """A statistic whose value is one array. Values add, unless a subclass overrides `merge`."""

    reduction = Reduction.SUM
    is_count: ClassVar[bool] = True  # Whether unweighted data gives int64.

    @property
    def shape(self) -> tuple[int, ...]:
        raise NotImplementedError

    def merge(self, left: Array, right: Array) -> Array:
        return left + right

    def is_plausible(self, value: np.ndarray, target_weights: np.ndarray) -> bool:
        """Whether data with these total weights of each target column can have `value`. It validates stored values."""
        return not (value < 0).any()


def is_at_most(left: np.ndarray, right: np.ndarray) -> bool:
    """Compare sums, which are rounded if they are weighted."""
    return bool((left <= right * (1 + 1e-9)).all())


def is_equal(left: np.ndarray, right: np.ndarray) -> bool:
    return is_at_most(left, right) and is_at_most(right, left)
