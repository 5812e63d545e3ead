"""Evaluates the views of tasks with equal formulas in one call, over a leading axis."""

import itertools
import json
import weakref
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from trackmetrics.backends import get_device
from trackmetrics.functional.formula import Formula
from trackmetrics.functional.grouping import is_broadcastable, is_segmentable
from trackmetrics.functional.plan import Plan
from trackmetrics.functional.view import StatisticView
from trackmetrics.statistics.grouped_ranking import SegmentedScores
from trackmetrics.statistics.samples import SAMPLE_COUNTS_KEY, WEIGHT_TOTALS_KEY
from trackmetrics.statistics.scores import Chunks, StoredScores, count_scores
from trackmetrics.statistics.sketches import RankingSketch, Sketch

MIN_STACKED_VIEWS = 4  # Fewer are evaluated faster one by one.
MAX_STACKED_VIEWS = 256  # It bounds the temporaries.
MAX_STACKED_SCORES = 4096  # Of one view. More take longer in a shared sort than the separate call that it saves.


class Evaluation(NamedTuple):
    """The arguments of a call of `Plan.evaluate`."""

    plan: Plan
    view: StatisticView
    includes_full_pass: bool = True


class _FormulaSet(NamedTuple):
    """Formulas that are stacked together. Sets with an equal `signature` compute the same."""

    signature: str
    formulas: Mapping[str, Formula]
    is_ranking: bool


class _StackedView(StatisticView):
    """`views` along a leading axis. Their values under `keys` are stacked, and their `scores` joined."""

    def __init__(
        self, views: Sequence[StatisticView], keys: Iterable[str], scores: Sequence[Chunks], formulas: Sequence[Formula]
    ) -> None:
        first, values = views[0], {key: np.array([view.values[key] for view in views]) for key in keys}
        super().__init__(first.task, values, first.is_logits, formulas=formulas)
        self._scores = None
        if all(scores):
            sizes = [count_scores(chunks) // first.task.column_count for chunks in scores]
            chunk = StoredScores(first.task).join(tuple(itertools.chain.from_iterable(scores)))
            self._scores = SegmentedScores(chunk, np.arange(len(views)).repeat(sizes), len(views))

    def get_segmented_scores(self) -> SegmentedScores | None:
        return self._scores


_formula_sets: weakref.WeakKeyDictionary[Plan, list[_FormulaSet]] = weakref.WeakKeyDictionary()


def precompute_results(evaluations: Sequence[Evaluation]) -> None:
    """Cache in each view the results that are cheaper to compute together. `Plan.evaluate` computes the others."""
    if len(evaluations) < MIN_STACKED_VIEWS:
        return
    stacks: dict[Hashable, tuple[_FormulaSet, dict[StatisticView, Chunks]]] = {}
    for plan, view, includes_full_pass in evaluations:
        if not view.sample_count or view.nan_count:
            continue
        for formula_set in _get_formula_sets(plan):
            if formula_set.formulas.keys() <= view.memoize("results", dict).keys():
                continue
            scores = _get_small_scores(view, formula_set) if formula_set.is_ranking and includes_full_pass else ()
            if scores or not formula_set.is_ranking:
                key = formula_set.signature, view.is_logits, tuple(view.values)
                stacks.setdefault(key, (formula_set, {}))[1][view] = scores
    for formula_set, scores_by_view in stacks.values():
        for views in itertools.batched(scores_by_view, MAX_STACKED_VIEWS, strict=False):
            # A shared ranking takes one sort for each column.
            if len(views) >= MIN_STACKED_VIEWS + formula_set.is_ranking * (views[0].task.column_count - 1):
                _evaluate_stack(formula_set.formulas, views, [scores_by_view[view] for view in views])


def _get_formula_sets(plan: Plan) -> list[_FormulaSet]:
    if (formula_sets := _formula_sets.get(plan)) is None:
        formula_sets = _formula_sets[plan] = []
        for is_ranking in False, True:
            formulas = {
                name: formula
                for name, formula in plan.formulas.items()
                if formula.group_formula is formula and is_broadcastable(formula) and formula.ranks_groups == is_ranking
            }
            if formulas:
                descriptions = {name: formula.describe() for name, formula in formulas.items()}
                formula_sets.append(_FormulaSet(json.dumps([repr(plan.task), descriptions]), formulas, is_ranking))
    return formula_sets


def _get_small_scores(view: StatisticView, formula_set: _FormulaSet) -> Chunks:
    """Return the scores of `view` if they are few, unsummarized and on the host, and otherwise none."""
    statistic = next(iter(formula_set.formulas.values())).statistics[-1]
    value = view.get(statistic)
    if value and isinstance(statistic, Sketch):
        has_ranking_keys = isinstance(statistic, RankingSketch) and statistic.depends_on_score_type and view.is_logits
        value = None if value.tables or has_ranking_keys else value.pending
    if not value or count_scores(value) > MAX_STACKED_SCORES or any(get_device(chunk.scores) for chunk in value):
        return ()
    return value


@np.errstate(all="ignore")
def _evaluate_stack(formulas: Mapping[str, Formula], views: Sequence[StatisticView], scores: Sequence[Chunks]) -> None:
    first = views[0]
    keys = {SAMPLE_COUNTS_KEY, WEIGHT_TOTALS_KEY} & first.values.keys()
    computable = {}
    for name, formula in formulas.items():
        required = {one.get_key(first.is_logits) for one in formula.statistics if is_segmentable(one)}
        if required <= first.values.keys():  # A window has only the ledger's statistics.
            computable[name] = formula
            keys |= required
    stacked = _StackedView(views, keys, scores, list(computable.values()))
    caches: list[dict[str, object]] = [view.memoize("results", dict) for view in views]
    for name, formula in computable.items():
        values = np.asarray(formula.evaluate(stacked))
        for cache, value in zip(caches, values.tolist() if values.ndim == 1 else values, strict=True):
            cache[name] = value
