"""Bounded substitutes for stored scores, which serve the order-based metrics in stream mode."""

import math
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch

from trackmetrics.backends import Array, get_backend, get_device, move_arrays
from trackmetrics.inputs.batch import Batch, Chunk, expand_one_hot, widen_scores
from trackmetrics.statistics.base import Statistic
from trackmetrics.statistics.binning import Binning
from trackmetrics.statistics.bins import Bins, Histogram, Resolution
from trackmetrics.statistics.scores import Chunks, StoredScores, count_scores, prepare_for_sorting
from trackmetrics.statistics.softmax import compute_ranking_keys

MAX_EXACT_SCORES = 1 << 15  # Up to this many scores are kept as they are.
_FIRST_BLOCK_SCORES = 1 << 19  # A new table has no resolution yet, so its first block is the costliest.
MAX_CELLS = 1 << 20  # The most bins, or cells of a grid, in one sketch.
_MAX_UNJOINED_CHUNKS, _MIN_UNJOINED_SCORES = 16, 1 << 12


class SketchValue[T](NamedTuple):
    """The `pending` scores that are not summarized yet, and the `tables` of the others, which `compact` makes one."""

    pending: Chunks
    tables: tuple[T, ...] = ()


@dataclass(frozen=True)
class Sketch[T](Statistic[SketchValue[T]]):
    """A statistic that summarizes scores in a table of type `T`."""

    in_ledger = False

    def get_pending_limit(self, has_table: bool, for_reading: bool) -> float:
        """Return how many scores may stay outside the table."""
        raise NotImplementedError

    def add_to_table(self, table: T | None, chunk: Chunk) -> T:
        raise NotImplementedError

    def merge_tables(self, left: T, right: T) -> T:
        raise NotImplementedError

    def rebuild_table(self, table: Any) -> T:
        raise NotImplementedError

    def convert_chunk(self, chunk: Chunk, is_logits: bool) -> Chunk:
        """Return stored scores as the values that the table summarizes."""
        return chunk

    def reduce(self, batch: Batch, is_logits: bool) -> SketchValue[T]:
        return SketchValue((self.convert_chunk(batch.chunk, is_logits),))

    def merge(self, left: SketchValue[T], right: SketchValue[T]) -> SketchValue[T]:
        is_large = len(left.pending) < _MAX_UNJOINED_CHUNKS and count_scores(right.pending) >= _MIN_UNJOINED_SCORES
        if is_large or not left.pending:
            pending = left.pending + right.pending  # `compact` soon joins them, with one copy.
        else:
            pending = StoredScores(self.task).merge(left.pending, right.pending)
        return SketchValue(pending, left.tables + right.tables)

    def finalize(self, value: SketchValue[T]) -> SketchValue[T]:
        return value._replace(pending=StoredScores(self.task).finalize(value.pending))

    def compact(self, value: SketchValue[T], for_reading: bool) -> SketchValue[T]:
        pending, tables = value
        is_due = count_scores(pending) > self.get_pending_limit(bool(tables), for_reading)
        return self._merge_into_table(pending, tables, is_due) if is_due or len(tables) > 1 else value

    @np.errstate(all="ignore")
    def _merge_into_table(self, pending: Chunks, tables: tuple[T, ...], is_due: bool) -> SketchValue[T]:
        """Merge `tables`, and add the `pending` scores if that `is_due`."""
        pending = prepare_for_sorting(pending) if is_due else pending
        device = _get_first_device(pending if is_due else tables)
        table = None
        for other in tables:
            other = other if _get_first_device(other) == device else move_arrays(other, device)
            table = other if table is None else self.merge_tables(table, other)
        if is_due:
            table, pending = self._add_in_blocks(table, StoredScores(self.task).join(pending)), ()
        return SketchValue(pending, () if table is None else (table,))

    @np.errstate(all="ignore")
    def summarize(self, chunks: Chunks, is_logits: bool) -> SketchValue[T]:
        """Return the value of stored scores, with temporaries no larger than a few chunks."""
        value: SketchValue[T] = SketchValue(())
        for chunk in chunks:
            value = self.compact(self.merge(value, SketchValue((self.convert_chunk(chunk, is_logits),))), False)
        return value

    def rebuild(self, value: Any) -> SketchValue[T]:
        return SketchValue(StoredScores(self.task).rebuild(value[0]), tuple(map(self.rebuild_table, value[1])))

    def _add_in_blocks(self, table: T | None, chunk: Chunk) -> T | None:
        (column_count, sample_count), start = chunk.scores.shape, 0
        if 0 < column_count * sample_count <= _FIRST_BLOCK_SCORES:
            return self.add_to_table(table, chunk)
        while start < sample_count:
            score_count = _FIRST_BLOCK_SCORES if table is None else 4 * get_backend(chunk.scores).block_size
            block = ..., slice(start, start := start + max(1, score_count // column_count))
            table = self.add_to_table(table, Chunk._make(None if array is None else array[block] for array in chunk))
        return table


def _get_first_device(nested: Any) -> torch.device | None:
    """Return the device of the first array in `nested` tuples."""
    while isinstance(nested, tuple):
        nested = nested[0]
    return get_device(nested)


@dataclass(frozen=True)
class RankingSketch(Sketch[Histogram]):
    """A `Histogram` of each column's scores. Multiclass logits are kept and binned as their negated ranking keys."""

    key = "bins"

    @property
    def depends_on_score_type(self) -> bool:
        return self.task.kind == "multiclass"

    @cached_property
    def binning(self) -> Binning:
        capacity = {"binary": 1 << 15, "multilabel": 1 << 13, "multiclass": 1 << 12}[self.task.kind]
        return Binning(self.task.column_count, max(4, min(capacity, MAX_CELLS // self.task.column_count)))

    def get_pending_limit(self, has_table: bool, for_reading: bool) -> float:
        if for_reading:
            return 0 if has_table else MAX_EXACT_SCORES
        # Sorting many scores for each bin is several times faster than looking each score up.
        return min(16 * self.binning.column_count * self.binning.capacity, 2 * MAX_CELLS)

    def reduce(self, batch: Batch, is_logits: bool) -> SketchValue[Histogram]:
        # A kernel's top class of a sample with a NaN score need not be a valid index.
        top_class = batch.summary.top_classes if is_logits and batch.backend.is_host else None
        return SketchValue((self.convert_chunk(batch.chunk, is_logits, top_class),))

    def convert_chunk(self, chunk: Chunk, is_logits: bool, top_class: Array | None = None) -> Chunk:
        if not is_logits:
            return chunk
        backend = get_backend(chunk.scores)
        keys = compute_ranking_keys(backend.cast(widen_scores(chunk.scores), backend.float64), top_class)
        keys *= -1
        return Chunk(backend.contiguous(keys), chunk.labels, chunk.weights)

    def add_to_table(self, table: Histogram | None, chunk: Chunk) -> Histogram:
        scores, labels, weights = chunk
        backend = get_backend(scores)
        is_positive = expand_one_hot(labels, len(scores)) if self.depends_on_score_type else labels > 0
        if backend.may_be_true(labels < 0):
            scores = backend.where(labels < 0, math.nan, scores)
        weights = None if weights is None else backend.broadcast_to(weights, scores.shape)
        return self.binning.add(table, scores, is_positive, weights)

    def merge_tables(self, left: Histogram, right: Histogram) -> Histogram:
        return self.binning.merge(left, right)

    def rebuild_table(self, table: Any) -> Histogram:
        return Histogram(Bins(*table[0]), Resolution(*table[1]))


get_ranking_sketch = lru_cache(maxsize=256)(RankingSketch)  # An instance caches its `binning`.
