"""Evaluates formulas for all groups of a task at once."""

import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property, reduce
from typing import Any, TypeGuard

import numpy as np

from trackmetrics.functional.custom import ExternalFormula, MeanFormula
from trackmetrics.functional.formula import Formula
from trackmetrics.functional.view import StatisticView
from trackmetrics.inputs.batch import Batch, Chunk, widen_scores
from trackmetrics.inputs.validation import ValidatedBatch
from trackmetrics.statistics.base import ArrayStatistic, Statistic
from trackmetrics.statistics.grouped_ranking import SegmentedScores
from trackmetrics.statistics.groups import (
    GROUP_SCORES_KEY,
    GROUPS_KEY,
    TOTAL_KEY,
    WEIGHT_KEY,
    GroupedChunks,
    GroupTable,
    find_ids,
    join_tables,
)
from trackmetrics.statistics.means import Mean, MetricValue, WeightedSum
from trackmetrics.statistics.scores import StoredScores


def is_segmentable(statistic: Statistic[Any]) -> TypeGuard[ArrayStatistic]:
    """Whether `statistic` is known to reduce a `SegmentedBatch` correctly."""
    return isinstance(statistic, ArrayStatistic) and type(statistic).__module__.startswith("trackmetrics.")


def requires_group_scores(formula: Formula) -> bool:
    """Whether a group's value of the bound `formula` needs more than the group's table."""
    return isinstance(formula, ExternalFormula) or not all(map(is_segmentable, formula.statistics))


def is_broadcastable(formula: Formula) -> bool:
    """Code from outside the library has only ever seen one group."""
    is_known = formula.ranks_groups or all(map(is_segmentable, formula.statistics))
    return is_known and "." not in formula.stored_name and not isinstance(formula, ExternalFormula)


class GroupView(StatisticView):
    """A view with a leading axis for the sorted `ids` of groups, or of samples."""

    def __init__(self, parent: StatisticView, table: GroupTable, scores: GroupedChunks | None) -> None:
        formulas = [formula.group_formula for formula in parent.formulas if isinstance(formula, Formula)]
        super().__init__(parent.task, table.values, parent.is_logits, parent.scope, parent.device, formulas)
        self.ids, self._scores = table.ids, scores
        self.counts = table.values[WEIGHT_KEY] if WEIGHT_KEY in table.values else self.sample_counts

    @property
    def has_scores(self) -> bool:
        return bool(self._scores and self._scores.chunks)

    def get_segmented_scores(self) -> SegmentedScores:
        def join() -> SegmentedScores:
            chunks, groups = zip(*self._indexed_chunks)
            index = groups[0] if len(groups) == 1 else np.concatenate(groups)
            return SegmentedScores(StoredScores(self.task).join(chunks), index, len(self.ids))

        return self.memoize(SegmentedScores, join)

    def evaluate_all(self, formula: Formula) -> np.ndarray | list[MetricValue]:
        """Return the value of each group. It is a list if `formula` is computed outside the library."""
        return self.memoize(formula, lambda: self._evaluate_all(formula))

    def evaluate_rows(self, formula: Formula, rows: np.ndarray) -> np.ndarray | list[MetricValue]:
        """Apply `evaluate_all` to the groups at the indices `rows`."""
        if type(formula) is MeanFormula or is_broadcastable(formula):
            return np.asarray(self.evaluate_all(formula))[rows]
        return [self.evaluate_one(formula, index) for index in rows.tolist()]

    def evaluate_one(self, formula: Formula, index: int) -> MetricValue:
        if WEIGHT_KEY in self.values:
            return formula.evaluate(self.create_row_view(index))
        if is_broadcastable(formula) or (requires_group_scores(formula) and not self.has_scores):
            value = np.asarray(self.evaluate_all(formula))[index]
            return value if value.ndim else float(value)
        # Stored scores make the value exact, also where the container's own is a mean over batches.
        exact = self.memoize((formula, "exact"), lambda: formula.bind(formula.binding._replace(is_stream=False)))
        with np.errstate(all="ignore"):
            return exact.evaluate(self.create_row_view(index, [*exact.statistics, *exact.declare_batch_statistics()]))

    def create_row_view(self, index: int, statistics: Sequence[Statistic[Any]] = ()) -> StatisticView:
        """View one group. Those of `statistics` that the table lacks are reduced from its stored scores."""
        values: dict[str, Any] = {key: array[index] for key, array in self.values.items()}
        if WEIGHT_KEY in values:
            total = values[TOTAL_KEY] if values[TOTAL_KEY].ndim else float(values[TOTAL_KEY])
            values = {Mean(self.task).key: WeightedSum(total, float(values[WEIGHT_KEY]))}
        for statistic in statistics:
            if (key := statistic.get_key(self.is_logits)) not in values and not statistic.is_optional:
                parts = (statistic.reduce(batch, self.is_logits) for batch in self._iterate_batches(index))
                values[key] = reduce(statistic.merge, parts)
        return StatisticView(self.task, values, self.is_logits, "batch", self.device)

    @np.errstate(all="ignore")
    def _evaluate_all(self, formula: Formula) -> Any:
        if WEIGHT_KEY in self.values:
            if type(formula) is MeanFormula:
                return (self.values[TOTAL_KEY].T / self.counts).T
        elif requires_group_scores(formula) and not self.has_scores:
            if self._scores:
                message = (
                    f"the scores of the groups have passed max_stored_bytes, so {formula.name} is NaN for each group; "
                    "raise that limit, or use metrics of counts such as binned_auprc"
                )
                warnings.warn(message, RuntimeWarning, skip_file_prefixes=(__file__.rpartition("functional")[0],))
            columns = formula.result_columns
            return np.full((len(self.ids), *(() if columns is None else (len(columns),))), math.nan)
        elif is_broadcastable(formula):
            return formula.evaluate(self)
        return [self.evaluate_one(formula, index) for index in range(len(self.ids))]

    @cached_property
    def _indexed_chunks(self) -> list[tuple[Chunk, np.ndarray]]:
        """The stored scores, with the index of each sample's group in `ids`."""
        indexed = []
        for ids, index, chunk in self._scores.chunks if self._scores else ():
            rows = find_ids(self.ids, ids)
            indexed.append((chunk, index if np.array_equal(rows, np.arange(len(rows))) else rows.take(index)))
        return indexed

    @cached_property
    def _sorted_chunks(self) -> list[tuple[Chunk, np.ndarray, np.ndarray]]:
        """Each chunk, with the order that sorts it by group, and its groups in that order."""
        chunks = self._indexed_chunks if self.task.kind == "plain" else [self.get_segmented_scores()[:2]]
        return [(chunk, order := groups.argsort(kind="stable"), groups.take(order)) for chunk, groups in chunks]

    def _iterate_batches(self, index: int) -> Iterator[Batch]:
        for chunk, order, groups in self._sorted_chunks:
            if len(rows := order[slice(*groups.searchsorted([index, index + 1]))]):
                scores, labels, weights = (None if x is None else np.moveaxis(x.take(rows, -1), -1, 0) for x in chunk)
                assert scores is not None and labels is not None
                scores = scores if self.task.kind == "plain" else widen_scores(scores)
                yield Batch(self.task, ValidatedBatch(scores, labels, weights))


def get_group_view(view: StatisticView) -> GroupView | None:
    """Return the groups of `view`, or ``None`` if it has none, or had more than its limit."""

    def create() -> GroupView | None:
        if (value := view.values.get(GROUPS_KEY)) is None or not value.tables:
            return None
        return GroupView(view, join_tables(value.tables), view.values.get(GROUP_SCORES_KEY))

    return view.memoize(GroupView, create)


def has_too_many_groups(values: Mapping[str, Any]) -> bool:
    return GROUPS_KEY in values and not values[GROUPS_KEY].tables
