"""The table of every metric with its options, and its expected values."""

import math
from functools import cache
from typing import NamedTuple

from tests.helpers.data import COLUMN_COUNT, generate_batch
from tests.helpers.oracle import Oracle
from trackmetrics import functional as F

ORDER_BASED_METRICS = frozenset(
    {"auroc", "auprc", "fpr_at_recall", "recall_at_precision", "precision_at_recall", "spearman"}
)
_SIZE_OPTIONS = {"multiclass": "num_classes", "multilabel": "num_labels", "regression": "num_outputs"}
_AVERAGES = ("macro", "micro", "weighted", None)
_TOP_K_METRICS = ("accuracy", "hamming_loss", "precision", "recall", "specificity", "f1_score")


class MetricSpec(NamedTuple):
    """A descriptor's name in `trackmetrics.functional`, and its keyword arguments."""

    factory_name: str
    options: dict

    def build(self):
        return getattr(F, self.factory_name)(**self.options)

    @property
    def key(self):
        return self.build().name


def get_size_option(task, column_count=COLUMN_COUNT):
    return {_SIZE_OPTIONS[task]: column_count} if task in _SIZE_OPTIONS else {}


def list_metric_specs(task, column_count=COLUMN_COUNT, defaults_only=False):
    """Return a `MetricSpec` for each metric and option of `task`, keyed by a name that shows the options."""
    specs = {}

    def add_specs(factory_name, *variants, **required):
        for variant in ({}, *(() if defaults_only else variants)):
            options = required | variant
            specs[f"{factory_name}{options}"] = MetricSpec(factory_name, options | get_size_option(task, column_count))

    if task == "regression":
        for factory_name in ("mse", "rmse", "mae", "r2_score", "pearson", "spearman"):
            add_specs(factory_name, {"multioutput": "raw_values"}, {"multioutput": "variance_weighted"})
        return specs
    averages = [] if task == "binary" else [{"average": average} for average in _AVERAGES]
    subsets = [options | {"classes": [column_count - 1, 0]} for options in averages]
    thresholds = [] if task == "multiclass" else [{"threshold": 0.3}]
    if task == "multilabel" and column_count == COLUMN_COUNT:
        thresholds.append({"threshold": [0.2, 0.7, 0.5, 0.35]})
    top_k = [{"k": 2}, {"k": column_count, "average": None}] if task == "multiclass" else []
    for stem in (*_TOP_K_METRICS, "jaccard_index", "iou", "dice"):
        add_specs(f"{task}_{stem}", *averages, *subsets, *thresholds, *(top_k if stem in _TOP_K_METRICS else ()))
    add_specs(f"{task}_fbeta_score", *averages, *thresholds, *top_k, beta=2.0)
    add_specs(f"{task}_balanced_accuracy", *thresholds, *subsets[:1], *(averages if task == "multilabel" else ()))
    add_specs("mcc", *averages, *subsets, *thresholds, task=task)
    weightings = [{"weights": weights} for weights in ("linear", "quadratic")]
    add_specs("CohenKappa", *averages, *subsets[:1], *thresholds, *weightings, task=task)
    for stem in ("precision", "recall", "f1_score") if not defaults_only else ():
        for value in (1, math.nan):
            add_specs(f"{task}_{stem}", *averages[2:], zero_division=value)
    add_specs(f"{task}_auroc", *averages, *subsets)
    add_specs(f"{task}_auprc", *averages, *subsets)
    levels = [{"recall_level": level} for level in (0, 0.5, 1)]
    add_specs("fpr_at_recall", *averages, *subsets, *levels, *([] if top_k else [{"pos_label": 0}]), task=task)
    for factory_name in ("recall_at_precision", "precision_at_recall"):
        add_specs(factory_name, *averages[1:], {"level": 0}, {"level": 1}, task=task, level=0.6)
    add_specs("binned_auprc", *averages, *subsets, {"threshold": [0, 0.1, 0.45, 0.9, 1]}, {"threshold": 5}, task=task)
    add_specs(f"{task}_log_loss")
    add_specs("perplexity", task=task)
    add_specs("normalized_entropy", task=task)
    add_specs(f"{task}_brier_score")
    add_specs(f"{task}_calibration_error", {"bins": 7}, {"bins": 1})
    if task == "multilabel":
        add_specs("multilabel_exact_match", *thresholds)
    return specs


def make_metric_table(task, column_count=COLUMN_COUNT, defaults_only=False):
    """Return a new descriptor for each entry of `list_metric_specs`."""
    return {name: spec.build() for name, spec in list_metric_specs(task, column_count, defaults_only).items()}


@cache
def compute_expected_table(task, variant="logits", size=240, column_count=COLUMN_COUNT, defaults_only=False):
    """Return the oracle's value for each entry of the table, on the data of `generate_batch` with seed 0."""
    oracle = Oracle(task, *generate_batch(task, size, variant=variant, column_count=column_count))
    return oracle.compute_table(list_metric_specs(task, column_count, defaults_only))
