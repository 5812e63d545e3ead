"""Whole precision-recall and ROC curves, with the threshold of each point."""

from collections.abc import Iterator

import numpy as np

from trackmetrics.functional.ordering import create_ranking
from trackmetrics.functional.view import StatisticView
from trackmetrics.statistics.levels import ScoreLevels, find_thresholds
from trackmetrics.statistics.ranking import Ranking, RankingOptions

CURVE_COLUMNS = frozendict(pr=("threshold", "precision", "recall"), roc=("threshold", "fpr", "tpr"))


def compute_curves(view: StatisticView, kind: str) -> Iterator[dict[str, np.ndarray]]:
    """Yield the curve of each column. It has no rows if the column has no data, or has NaN scores."""
    column_count = view.task.column_count
    ranking = create_ranking(view, RankingOptions(is_precise=True)) if view.sample_count else None
    for column in range(column_count):
        rows = np.empty((3, 0))
        if ranking is not None and not np.broadcast_to(view.nan_counts, column_count)[column]:
            levels = ranking.list_levels(column)
            rows = _compute_rows(ranking, levels, kind) if len(levels.lows) else rows
        yield dict(zip(CURVE_COLUMNS[kind], rows))


def compute_cut_thresholds(ranking: Ranking, below: np.ndarray, above: np.ndarray) -> np.ndarray:
    """Return a probability just under the lowest score `above` each cut, so that ``>`` and ``>=`` agree.

    Where there is none, and in a multiclass task, it is that score's own probability.
    """
    if ranking.task.kind == "multiclass":
        thresholds = np.full(len(above), np.nan)
    else:
        thresholds = find_thresholds(below, above, ranking.is_logits, is_tight=True)
    is_missing = np.isnan(thresholds)
    thresholds[is_missing] = ranking.convert_to_probabilities(above[is_missing]).clip(0, 1)
    return np.where(is_missing & (above == np.inf), 1.0, thresholds)


@np.errstate(all="ignore")
def _compute_rows(ranking: Ranking, levels: ScoreLevels, kind: str) -> np.ndarray:
    tp, fp = levels.accumulate()
    thresholds = compute_cut_thresholds(ranking, *levels.get_gaps(np.arange(len(tp))))
    if kind == "roc":
        return np.array([thresholds, fp / fp[-1], tp / tp[-1]])
    return np.array([thresholds, tp / (tp + fp), tp / tp[-1]])[:, 1:]
