"""Percentile intervals and paired comparisons, from a seeded Poisson bootstrap."""

import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, Self

import numpy as np

from trackmetrics.functional.aggregates import per_group, per_sample
from trackmetrics.functional.formula import Formula
from trackmetrics.functional.options import validate_options
from trackmetrics.functional.view import StatisticView
from trackmetrics.functional.wrapped import WrappedMetric
from trackmetrics.inference.cells import can_resample_cells, resample_cells
from trackmetrics.inference.groups import list_group_ids, resample_groups
from trackmetrics.inference.samples import get_samples, reads_target_distribution, resample_samples
from trackmetrics.statistics.samples import WEIGHT_TOTALS_KEY
from trackmetrics.statistics.scores import SCORES_KEY, StoredScores


class Interval(NamedTuple):
    """The ends of a confidence interval: floats, or tensors for a value per class."""

    low: Any
    high: Any


class Comparison(NamedTuple):
    """The candidate's value minus the baseline's, its confidence interval, and the two-sided p-value."""

    difference: Any
    low: Any
    high: Any
    p_value: Any


class BootstrapOptions(NamedTuple):
    level: float = 0.95
    resample_count: int = 1000
    seed: int = 0

    def validate(self) -> Self:
        options = self._replace(**validate_options(self._asdict()))
        if options.level in (0, 1):
            raise ValueError(f"level must be between 0 and 1, got {self.level!r}")
        return options


@np.errstate(all="ignore")
def explain_missing_state(formula: Formula, view: StatisticView, is_paired: bool = False) -> str | None:
    """Return why the state of `view` is not enough to resample `formula`, and what is, or ``None`` if it is enough."""
    if isinstance(formula, WrappedMetric):
        return "keeps its own state, which cannot be resampled; use a descriptor or a callable"
    if isinstance(formula, per_sample):
        return "keeps only the sum over samples; use per_group, with an id for each sample in groups"
    if not view.sample_count or (
        not is_paired and (isinstance(formula, per_group) or can_resample_cells(formula, view))
    ):
        return None
    if SCORES_KEY not in view.values or formula.binding.is_stream:
        cause = " with sample_weight" if WEIGHT_TOTALS_KEY in view.values and not is_paired else ""
        if formula.binding.is_stream or StoredScores(view.task) not in formula.statistics:
            return f'needs stored samples{cause}; create the container with mode="global" and store_scores=True'
        return "needs stored samples, which a sketch has replaced; pass a larger max_stored_bytes="
    if not isinstance(formula, per_group) and reads_target_distribution(formula, view):
        return "was computed from target distributions, which are not stored; pass class indices as target"
    return None


@np.errstate(all="ignore")
def compute_intervals(
    formulas: Mapping[str, Formula], view: StatisticView, options: BootstrapOptions
) -> dict[str, Any]:
    """Return the `Interval` of each formula, or a dict of them for a dict. `explain_missing_state` must allow each."""
    replicates = _resample(formulas, view, options, is_paired=False)
    return _summarize(_evaluate(formulas, view), replicates, options.level, is_difference=False)


@np.errstate(all="ignore")
def compute_comparisons(
    formulas: tuple[Mapping[str, Formula], ...], views: tuple[StatisticView, ...], options: BootstrapOptions
) -> dict[str, Any]:
    """Return a `Comparison` for each name in the `formulas` of a baseline and a candidate."""
    _require_same_targets(*views)
    differences = _subtract(_evaluate(formulas[0], views[0]), _evaluate(formulas[1], views[1]), "")
    has_group_means = any(isinstance(formula, per_group) for formula in formulas[0].values())
    if has_group_means and not np.array_equal(list_group_ids(views[0]), list_group_ids(views[1])):
        raise ValueError("baseline and candidate must have the same ids in groups to compare a per_group metric")
    replicates = [_resample(side, view, options, is_paired=True) for side, view in zip(formulas, views)]
    return _summarize(differences, _subtract(replicates[0], replicates[1], ""), options.level, is_difference=True)


def _resample(
    formulas: Mapping[str, Formula], view: StatisticView, options: BootstrapOptions, is_paired: bool
) -> dict[str, Any]:
    if not view.sample_count:
        return {}
    arguments = view, options.resample_count, options.seed
    of_groups = {name: formula for name, formula in formulas.items() if isinstance(formula, per_group)}
    of_cells = {name: one for name, one in formulas.items() if not is_paired and can_resample_cells(one, view)}
    of_samples = {name: one for name, one in formulas.items() if name not in of_groups and name not in of_cells}
    return (
        resample_groups(of_groups, *arguments)
        | resample_cells(of_cells, *arguments)
        | resample_samples(of_samples, *arguments)
    )


def _evaluate(formulas: Mapping[str, Formula], view: StatisticView) -> dict[str, Any]:
    known: dict[str, Any] = view.memoize("results", dict)
    return {name: known[name] if name in known else formula.evaluate(view) for name, formula in formulas.items()}


def _require_same_targets(baseline: StatisticView, candidate: StatisticView) -> None:
    problem = next(_find_target_differences(baseline, candidate), None)
    if problem:
        raise ValueError(f"baseline and candidate must see the same targets in the same order, but {problem}")


def _find_target_differences(baseline: StatisticView, candidate: StatisticView) -> Iterator[str]:
    tasks = [(view.task.kind, view.task.column_count) for view in (baseline, candidate)]
    if tasks[0] != tasks[1]:
        yield f"their tasks and column counts are {tasks[0]} and {tasks[1]}"
    if baseline.sample_count != candidate.sample_count:
        yield f"they have {baseline.sample_count} and {candidate.sample_count} samples"
    if baseline.sample_count:
        chunks = get_samples(baseline), get_samples(candidate)
        weights = [np.ones(chunk.labels.shape) if chunk.weights is None else chunk.weights for chunk in chunks]
        for name, (left, right) in ("target", [chunk.labels for chunk in chunks]), ("sample_weight", weights):
            is_equal = np.isclose(left, right, 1e-6 if left.dtype.kind == "f" else 0, 0, equal_nan=True)
            if not is_equal.all():
                yield f"{name} differs at sample {is_equal.reshape(-1, is_equal.shape[-1]).all(0).argmin()}"


def _subtract(baseline: Any, candidate: Any, name: str) -> Any:
    if isinstance(baseline, dict) and isinstance(candidate, dict):
        return {key: _subtract(baseline[key], part, key) for key, part in candidate.items() if key in baseline}
    if isinstance(baseline, dict) or isinstance(candidate, dict) or np.shape(baseline) != np.shape(candidate):
        raise ValueError(f"the metric {name!r} has another shape in baseline than in candidate; give both one average")
    return candidate - baseline


def _summarize(value: Any, replicates: Any, level: float, is_difference: bool) -> Any:
    """Leave out the replicates where the metric is undefined. Where `value` is NaN, so is the result."""
    if isinstance(value, dict):
        return {
            name: _summarize(part, (replicates or {}).get(name), level, is_difference) for name, part in value.items()
        }
    replicates = np.full((1, *np.shape(value)), math.nan) if replicates is None else replicates
    counts = np.count_nonzero(replicates == replicates, 0)
    is_defined = (counts > 0) & (value == value)
    quantiles = np.nanquantile(np.where(is_defined, replicates, 0), [(1 - level) / 2, (1 + level) / 2], 0)
    low, high = np.where(is_defined, quantiles, math.nan)
    if not is_difference:
        return Interval(low, high)
    tail_counts = np.minimum(np.count_nonzero(replicates <= 0, 0), np.count_nonzero(replicates >= 0, 0))
    p_values = np.minimum(2 * (tail_counts + 1) / (counts + 1), 1)
    return Comparison(value, low, high, np.where(is_defined, p_values, math.nan))
