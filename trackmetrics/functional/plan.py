"""Formulas bound to one task: which statistics to keep, how to reduce a batch to them, and how to evaluate them."""

import json
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any

import numpy as np
import torch

from trackmetrics.backends import get_backend, to_host
from trackmetrics.functional.custom import ExternalFormula
from trackmetrics.functional.formula import Binding, Formula, Terms
from trackmetrics.functional.state import create_confusion_statistic
from trackmetrics.functional.view import Scope, StatisticView
from trackmetrics.functional.wrapped import WrappedMetric
from trackmetrics.inputs.batch import Batch, join_planes, split_into_blocks
from trackmetrics.inputs.layout import LayoutResolver
from trackmetrics.inputs.parser import BatchParser
from trackmetrics.inputs.summary import SummaryFields
from trackmetrics.inputs.task import CLASSIFICATION_KINDS
from trackmetrics.inputs.validation import BatchValidator, ValidatedBatch
from trackmetrics.statistics.base import PROBABILITIES_SUFFIX, Statistic, StatisticValues
from trackmetrics.statistics.counts import MAX_CONFUSION_CLASSES, ClassCounts, Confusion, LabelCounts
from trackmetrics.statistics.grid import JointSketch
from trackmetrics.statistics.losses import LogLossSum, UnnormalizedCount, select_summary_fields
from trackmetrics.statistics.means import MetricValue
from trackmetrics.statistics.samples import (
    LOGIT_EVIDENCE,
    SAMPLE_COUNTS_KEY,
    SampleCounts,
    WeightTotals,
    has_logit_evidence,
)
from trackmetrics.statistics.schema import Schema, ScoreOverflow
from trackmetrics.statistics.scores import StoredScores
from trackmetrics.statistics.sketches import RankingSketch

_SUMMARY_READERS = ClassCounts, Confusion, LogLossSum, UnnormalizedCount  # They need only a `ClassSummary`.
_MIN_STREAMED_CLASSES = 48


class Plan:
    """An immutable description of what one task measures.

    Args:
        settings: The container's options, which formulas inherit.
        keeps_counts: Whether to keep what `confmat` and the per-class table need, whatever the formulas.
        overflow_bytes: The size past which stored scores become a sketch, if no callable needs them.
        max_group_score_bytes: The size past which the stored scores of groups are dropped.
    """

    def __init__(
        self,
        binding: Binding,
        formulas: Mapping[str, Formula],
        settings: Mapping[str, Any] = frozendict(),
        keeps_counts: bool = False,
        overflow_bytes: float | None = None,
        max_group_score_bytes: float | None = None,
    ) -> None:
        self.binding, self.task, self.is_stream = binding, binding.task, binding.is_stream
        self.formulas = frozendict({name: formula.bind(binding, settings) for name, formula in formulas.items()})
        task, bound = self.task, tuple(self.formulas.values())
        self._bound_formulas = bound
        self.external_formulas = [formula for formula in bound if isinstance(formula, ExternalFormula)]
        self.wrapped_metrics = {name: one for name, one in self.formulas.items() if isinstance(one, WrappedMetric)}
        self.requires_each_batch = task.kind == "plain" or any(formula.requires_each_batch for formula in bound)
        self.requires_full_pass = any(formula.requires_full_pass for formula in bound)

        statistics = [statistic for formula in bound for statistic in formula.statistics]
        statistics += [StoredScores(task)] if settings.get("store_scores") else []
        self.class_counts: ClassCounts | LabelCounts | None = None
        self.confusion: Confusion | LabelCounts | None = None
        thresholds = {formula.threshold for formula in bound if "threshold" in formula.options}
        self._thresholds = {value for threshold in thresholds for value in np.ravel(threshold).tolist()}
        if keeps_counts and task.kind in CLASSIFICATION_KINDS:
            only_threshold = thresholds.pop() if len(thresholds) == 1 else 0.5
            confusion = create_confusion_statistic(task, settings.get("threshold", only_threshold))
            self.class_counts = confusion if isinstance(confusion, LabelCounts) else ClassCounts(task, 1)
            if (
                isinstance(confusion, LabelCounts)
                or task.column_count <= MAX_CONFUSION_CLASSES
                or confusion in statistics
            ):
                self.confusion = confusion
            statistics += filter(None, (self.class_counts, self.confusion))
        self.statistics, self.stores_scores = tuple(statistics), StoredScores(task) in statistics
        batch_only = [one for formula in bound for one in formula.declare_batch_statistics() if one not in statistics]
        self.batch_only_keys = frozenset(Schema(task, batch_only).collected_entries)
        kept = statistics + batch_only
        self.reads_only_summary = task.kind == "multiclass" and all(isinstance(one, _SUMMARY_READERS) for one in kept)
        self.summary_fields = select_summary_fields(kept)
        ignores_score_type = self.reads_only_summary and not self.summary_fields.has_softmax
        detects_logits = task.kind in CLASSIFICATION_KINDS and task.from_logits is None and not ignores_score_type
        self._sample_counts = SampleCounts(task, detects_logits)
        overflow = None
        if (
            overflow_bytes
            and self.stores_scores
            and not any(one.statistics for one in self.external_formulas if one.preds_targets)
        ):
            overflow = ScoreOverflow(
                (JointSketch if task.kind == "regression" else RankingSketch)(task), overflow_bytes
            )
        collected = [self._sample_counts, WeightTotals(task), *statistics, *batch_only]
        self.schema = Schema(task, collected, overflow, max_group_score_bytes)
        entries = [(key, *entry) for key, entry in self.schema.collected_entries.items() if key != SAMPLE_COUNTS_KEY]
        self._entries_by_score_type = entries, [one for one in entries if not one[0].endswith(PROBABILITIES_SUFFIX)]

    @cached_property
    def spec(self) -> dict[str, Any]:
        """The specification in checkpoints and ledgers. Plans with equal ones can merge their values."""
        task = self.task
        spec = {
            "task": {
                "kind": task.kind,
                "columns": task.column_count,
                "ignore_index": task.ignore_index,
                "from_logits": task.from_logits,
                "ignore_nan": task.ignore_nan,
            },
            "mode": "stream" if self.is_stream else "global",
            "metrics": {name: formula.describe() for name, formula in self.formulas.items()},
            "statistics": sorted(key for key, one in self.schema.collected_entries.items() if not one[0].is_optional),
        }
        return json.loads(json.dumps(spec))

    def find_statistic[S: Statistic[Any]](self, kind: type[S]) -> S | None:
        """Return the first kept statistic of the class `kind`."""
        return next((statistic for statistic in self.statistics if isinstance(statistic, kind)), None)

    def create_parser(self, class_dim: int | None = None, defers_labels: bool = False) -> BatchParser:
        """Return a parser whose batches `reduce` takes."""
        task, logit_error = self.task, None
        if task.from_logits is False:
            logit_error = "from_logits=False promises probabilities from 0 to 1; pass from_logits=True for logits"
        elif task.kind in ("binary", "multilabel") and (extreme := self._thresholds & {0.0, 1.0}):
            logit_error = (
                f"threshold={min(extreme)} is a probability, which every logit lies on one side of; "
                "a logit of 0 is threshold=0.5"
            )
            if task.from_logits:
                raise ValueError(f"from_logits=True was given, but {logit_error}")
        score_metric = next((name for name, formula in self.formulas.items() if formula.requires_scores), None)
        validator = BatchValidator(task, logit_error, UnnormalizedCount(task) in self.statistics, defers_labels)
        resolver = LayoutResolver(task, class_dim, score_metric)
        return BatchParser(resolver, validator, self.binding.class_indices)

    @np.errstate(all="ignore")
    def reduce(self, data: ValidatedBatch, is_logits: bool, owns_memory: bool = False) -> StatisticValues:
        """Reduce a batch where it is. `is_logits` says that an earlier batch has shown the scores to be logits."""
        values: StatisticValues = {}
        if not len(data.labels):
            return values
        backend, (max_k, has_softmax, _) = get_backend(data.labels), self.summary_fields
        if self.requires_each_batch:
            blocks: Iterable[ValidatedBatch] = [data if self.task.kind == "plain" else join_planes(data)]
        else:
            # `summarize_classes` has blocks of its own for the rows of the host.
            has_rows = backend.is_host and data.scores.ndim > 1 and data.scores.strides[1] == data.scores.itemsize
            is_streamed = self.reads_only_summary and has_rows and data.distribution is None
            blocks = split_into_blocks(
                data, min(1, _MIN_STREAMED_CLASSES / self.task.column_count) if is_streamed else 1
            )
        for block in blocks:
            has_range = not is_logits and (has_softmax or (self._sample_counts.detects_logits and not backend.is_host))
            fields = SummaryFields(max_k, has_softmax, has_range)
            batch = Batch(self.task, block, not self.reads_only_summary, owns_memory, fields)
            if batch.size:
                values = self.schema.merge(values, self.reduce_block(batch, is_logits))
                is_logits = is_logits or (backend.is_host and has_logit_evidence(values))
        return values

    def reduce_block(self, batch: Batch, is_logits: bool) -> StatisticValues:
        counts = self._sample_counts.reduce(batch, is_logits)
        if self._sample_counts.detects_logits and not is_logits and (batch.backend.is_host or self.requires_each_batch):
            is_logits = any(to_host(counts[..., LOGIT_EVIDENCE]).flat)
        values = {SAMPLE_COUNTS_KEY: counts}
        for key, statistic, as_logits in self._entries_by_score_type[is_logits]:
            if (value := statistic.reduce(batch, as_logits)) is not None:
                values[key] = value
        return values

    def create_view(
        self,
        values: StatisticValues,
        is_logits: bool = False,
        scope: Scope = "rank",
        device: torch.device | None = None,
    ) -> StatisticView:
        """View finalized values, as logits if the task, the caller or the values themselves say so."""
        declared = self.task.from_logits
        is_logits = (is_logits or has_logit_evidence(values)) if declared is None else declared
        return StatisticView(self.task, values, is_logits, scope, device, self._bound_formulas)

    def evaluate(self, view: StatisticView, includes_full_pass: bool = True) -> dict[str, MetricValue]:
        """Evaluate every metric, or all but those that need a full pass. The results are cached in `view`."""
        results: dict[str, MetricValue] = view.memoize("results", dict)
        names = [name for name, one in self.formulas.items() if includes_full_pass or not one.requires_full_pass]
        if missing := [name for name in names if name not in results]:
            with np.errstate(all="ignore"):
                for name in missing:
                    results[name] = self.formulas[name].evaluate(view)
        return {name: results[name] for name in names}

    @np.errstate(all="ignore")
    def compute_terms(self, view: StatisticView) -> dict[str, Terms]:
        """Return the numerator and denominator of every metric that is one ratio."""
        if not view.values or (SAMPLE_COUNTS_KEY in view.values and not view.sample_count):
            return {}
        return {name: terms for name, formula in self.formulas.items() if (terms := formula.compute_terms(view))}
