"""The figures and tables of an epoch, from whichever statistics a container holds."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np

from trackmetrics.functional import counting, ranking, regression
from trackmetrics.functional.decisions import Counts, compute_counts
from trackmetrics.functional.plan import Plan
from trackmetrics.functional.state import compute_confusion_matrix
from trackmetrics.functional.view import StatisticView
from trackmetrics.records import Curves, Heatmap, Line, Plot, Record, Table
from trackmetrics.reporting.curves import create_binned_figures, create_ranking_figures
from trackmetrics.reporting.keys import join_key
from trackmetrics.reporting.residuals import create_regression_figures
from trackmetrics.statistics.counts import BinnedCounts, LabelCounts
from trackmetrics.statistics.losses import ReliabilityBins
from trackmetrics.statistics.moments import Moments
from trackmetrics.statistics.sketches import Sketch

MAX_HEATMAP_CLASSES = 100
MAX_CONFUSIONS = 100
MAX_ROWS = 10_000


@np.errstate(all="ignore")
def create_epoch_figures(key: str, plan: Plan, view: StatisticView, names: Sequence[str]) -> list[Record]:
    """`names` has one name for each column, or for both classes of a binary task."""
    if not view.sample_count or plan.task.kind == "plain":
        return []
    count = view.sample_count
    return prefix_captions(_create_figures(key, plan, view, names), f"{count:,} sample{'s' * (count != 1)}")


def prefix_captions(records: Iterable[Record], *prefixes: str | None) -> list[Record]:
    """Return `records` with the `prefixes` that are not empty at the start of each plot's caption."""
    return [
        dataclasses.replace(record, caption=", ".join(filter(None, (*prefixes, record.caption))))
        if isinstance(record, Plot)
        else record
        for record in records
    ]


def _create_figures(key: str, plan: Plan, view: StatisticView, names: Sequence[str]) -> list[Record]:
    has_order = plan.stores_scores or plan.find_statistic(Sketch) is not None
    if plan.task.kind != "regression":
        return list(_create_classification_figures(key, plan, view, names, has_order))
    records = list(create_regression_figures(key, view, names)) if has_order else []
    if plan.task.column_count > 1 and plan.find_statistic(Moments):
        classes = regression.mse, regression.rmse, regression.mae, regression.r2_score, regression.pearson
        formulas = [formula_class(multioutput="raw_values").bind(plan.binding) for formula_class in classes]
        columns = {"support": view.target_weights} | {formula.name: formula.compute(view) for formula in formulas}
        records.append(_create_class_table(key, view, names, columns))
    return records


def create_confusion_figure(key: str, matrix: np.ndarray, names: Sequence[str]) -> Record:
    """Return a heatmap, or past `MAX_HEATMAP_CLASSES` a table of the most frequent errors."""
    if len(matrix) <= MAX_HEATMAP_CLASSES:
        return Heatmap(join_key(key, "confusion_matrix"), names, matrix)
    true, predicted = matrix.nonzero()
    true, predicted = true[true != predicted], predicted[true != predicted]
    counts, support = matrix[true, predicted], matrix.sum(1)
    top = (-counts).argsort(kind="stable")[:MAX_CONFUSIONS]
    cells = zip(*(array[top].tolist() for array in (true, predicted, counts, counts / support[true])))
    rows = [(names[row], names[column], count, share) for row, column, count, share in cells]
    return Table(join_key(key, "confusions"), ("true", "predicted", "count", "share of true"), rows)


def _create_classification_figures(
    key: str, plan: Plan, view: StatisticView, names: Sequence[str], has_order: bool
) -> Iterator[Record]:
    task = plan.task
    is_defined = not (view.nan_count and task.target_count == 1)
    if plan.confusion and task.kind != "multilabel" and is_defined:
        yield create_confusion_figure(key, compute_confusion_matrix(view, plan.confusion), names)
    names = names[1:] if task.kind == "binary" else names
    assert plan.class_counts is not None
    c = Counts._make(compute_counts(view, plan.class_counts))
    columns = {"support": c.tp + c.fn, "tp": c.tp, "fp": c.fp, "fn": c.fn}
    columns |= {metric.name: metric.value(c) for metric in (counting.Precision(), counting.Recall(), counting.F1())}
    figures: Iterable[Record] = ()
    if has_order and is_defined and any(formula.requires_scores for formula in plan.formulas.values()):
        auroc, auprc = ranking.AUROC().bind(plan.binding), ranking.AUPRC().bind(plan.binding)
        columns |= {"auroc": auroc.compute_columns(view, peers=[auprc])[0], "auprc": auprc.compute_columns(view)[0]}
        figures = create_ranking_figures(key, view, names, columns["auroc"], columns["auprc"])
    elif (binned := plan.find_statistic(BinnedCounts)) and is_defined:
        figures = create_binned_figures(key, view, names, binned)
    for figure in figures:
        yield _add_markers(figure, plan, c, names) if isinstance(figure, Curves) else figure
    yield _create_class_table(key, view, names, columns)
    if (reliability := plan.find_statistic(ReliabilityBins)) and not view.nan_count:
        weights, correct, confidence = view[reliability][:, view[reliability][0] > 0]
        labels = ("Confidence", "Accuracy") if task.kind == "multiclass" else ("Predicted probability", "Positive rate")
        line = Line("", confidence / weights, correct / weights)
        yield Curves(join_key(key, "reliability"), "reliability", "Reliability", *labels, [line])


def _add_markers(curves: Curves, plan: Plan, c: Counts, names: Sequence[str]) -> Curves:
    """Add the operating points, and to precision-recall curves the baselines."""
    indices = {name: index for index, name in enumerate(names)}
    columns = {line.name: indices[line.name] for line in curves.lines}
    recall = c.tp / (c.tp + c.fn)
    x, y = (recall, c.tp / (c.tp + c.fp)) if curves.kind == "pr" else (c.fp / (c.fp + c.tn), recall)
    points = {name: (x.item(column), y.item(column)) for name, column in columns.items() if y[column] == y[column]}
    positive_share = (c.tp + c.fn) / sum(c)
    baselines = {name: positive_share.item(column) for name, column in columns.items() if curves.kind == "pr"}
    rule = "top class"
    if isinstance(plan.class_counts, LabelCounts):
        threshold = plan.class_counts.threshold
        rule = "threshold of each label" if np.ndim(threshold) else f"threshold {threshold:.3g}"
    return dataclasses.replace(curves, operating_points=points, decision_rule=rule, baselines=baselines)


def _create_class_table(
    key: str, view: StatisticView, names: Sequence[str], columns: Mapping[str, np.ndarray]
) -> Table:
    shown = np.arange(len(names)) if view.unused_columns is None else np.flatnonzero(~view.unused_columns)
    if len(shown) > MAX_ROWS:
        shown = np.sort(shown[(-columns["support"][shown]).argsort(kind="stable")[:MAX_ROWS]])
    if view.nan_count:
        columns = {
            name: values if name == "support" else np.where(view.nan_counts, np.nan, values)
            for name, values in columns.items()
        }
    rows = zip([names[index] for index in shown.tolist()], *(values[shown].tolist() for values in columns.values()))
    return Table(join_key(key, "per_class"), ("class", *columns), list(rows))
