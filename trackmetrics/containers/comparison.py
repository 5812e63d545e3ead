"""Compares two models on the same data."""

from collections.abc import Iterable
from typing import Any

from trackmetrics.containers.base import Container
from trackmetrics.containers.evaluation import read_comparisons
from trackmetrics.inference.intervals import BootstrapOptions


def compare_metrics(
    baseline: Container,
    candidate: Container,
    level: float = 0.95,
    resample_count: int = 1000,
    seed: int = 0,
    *,
    names: Iterable[str] | None = None,
) -> Any:
    """Collective: return the paired bootstrap of ``candidate - baseline`` for each metric that both have.

    Each result has `difference`, the ends `low` and `high` of its interval, and the two-sided `p_value`. The other
    arguments are those of `Metrics.compute_intervals`.

    Raises:
        ValueError: Unless both containers store their scores, and saw the same targets and weights in the same order.

    >>> baseline, candidate = binary_metrics(), binary_metrics()
    >>> baseline.update([0.9, 0.6, 0.4, 0.2] * 20, [1, 0, 1, 0] * 20)
    >>> candidate.update([0.9, 0.4, 0.6, 0.2] * 20, [1, 0, 1, 0] * 20)
    >>> result = compare_metrics(baseline, candidate).acc
    >>> result.difference, result.p_value < 0.01
    (0.5, True)
    """
    for name, container in ("baseline", baseline), ("candidate", candidate):
        if not isinstance(container, Container):
            raise TypeError(f"{name} must be a container of metrics, got {type(container).__name__}")
    return read_comparisons(baseline._node, candidate._node, names, BootstrapOptions(level, resample_count, seed))
