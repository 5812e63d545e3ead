"""The exact ranking of stored scores, sorted in blocks of columns where the scores are."""

import weakref
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
import torch

from trackmetrics.backends import Array, copy_to_host, get_backend
from trackmetrics.backends.protocol import DType
from trackmetrics.inputs.batch import Chunk, widen_scores
from trackmetrics.inputs.task import Task
from trackmetrics.statistics.keys import convert_magnitudes_to_keys, convert_to_descending_keys
from trackmetrics.statistics.levels import RankedSamples, ScoreLevels
from trackmetrics.statistics.ranking import Ranking, RankingOptions, Term, WeightedProbabilities
from trackmetrics.statistics.scores import Chunks, count_scores, has_ignored_labels, prepare_for_sorting
from trackmetrics.statistics.softmax import MAX_LOGITS, Softmax
from trackmetrics.statistics.sweep import Sweep, sweep_keys

MAX_FLOAT64_LOGITS = 1 << 17  # Up to this many logits, the softmax is always taken in float64.
_MAX_FLOAT32_TIE_SHARE = 1e-6  # If more pairs tie after a float32 softmax, it is taken again in float64.
_MIN_CACHED_CLASSES = 32  # With this many, the terms take a tenth of the memory of the scores.

_cached_softmax_terms: dict[tuple[int, DType], tuple[Array, ...]] = {}


class _SoftmaxTerms(NamedTuple):
    """What the ranking keys of each sample's classes share, in the precision of the keys."""

    top_class: Array
    top_logit: Array
    top_loss: Array
    top_ranking_key: Array
    has_infinities: bool


class ExactRanking(Ranking):
    """Multiclass logits go through the softmax here, unless `has_ranking_keys`, as in a sketch.

    Many narrow logits take it in float32. That can misplace a sample, which shows in one class but not in a mean.
    """

    def __init__(
        self, task: Task, chunks: Chunks, is_logits: bool, options: RankingOptions, has_ranking_keys: bool = False
    ) -> None:
        self.task, self.is_logits, self._options = task, is_logits, options
        self._chunks = chunks = prepare_for_sorting(chunks)
        self._backend = backend = get_backend(chunks[0].scores)
        self._is_multiclass, self._is_weighted = task.kind == "multiclass", chunks[0].weights is not None
        self._applies_softmax = self._is_multiclass and is_logits and not has_ranking_keys
        self._score_count = count_scores(chunks)
        self._sample_count = self._score_count // task.column_count
        self._uses_float32 = (
            self._applies_softmax
            and not options.is_precise
            and self._score_count > MAX_FLOAT64_LOGITS
            and all(chunk.scores.itemsize <= 4 for chunk in chunks)
        )
        if self._is_multiclass:
            self._labels = self._join([chunk.labels for chunk in chunks])
            self._weights = self._join([chunk.weights for chunk in chunks if chunk.weights is not None])
            weights = self._weights if self._is_weighted else None
            positives = backend.to_host(backend.bincount(self._labels, task.column_count, weights))
            negatives = (positives.sum() if self._is_weighted else self._sample_count) - positives
        else:
            self._has_ignored = self._is_weighted or has_ignored_labels(chunks)
            positives = self._sum_weights(1)
            negatives = self._sum_weights(0) if self._has_ignored else self._sample_count - positives
        if options.pooled_columns:
            positives, negatives = (
                totals.take(options.pooled_columns).sum(keepdims=True) for totals in (positives, negatives)
            )
        self.positives, self.negatives = (negatives, positives) if options.swaps_labels else (positives, negatives)

    def sum_terms(self, terms: Sequence[Term], tie_fraction: float = 0.5) -> np.ndarray:
        columns = self.positives.nonzero()[0]
        if self._applies_softmax and len(columns):
            _ = self._softmax  # Computed once, before the threads need it.
        all_terms = [*terms, _count_tied_pairs] if self._uses_float32 else terms

        def sum_block(block: np.ndarray) -> np.ndarray:
            sums = [np.array([sweep.sum_by_column(term(sweep)) for term in all_terms]) for sweep in self._sweep(block)]
            return sum(sums[1:], sums[0])

        step = max(1, self._backend.block_size // max(1, self._sample_count))
        if len(columns) == len(self.positives) <= step:
            totals = sum_block(columns)
        else:
            totals = np.zeros((len(all_terms), len(self.positives)))
            blocks = [columns[start : start + step] for start in range(0, len(columns), step)]
            for block, sums in zip(blocks, self._map_blocks(sum_block, blocks)):
                totals[:, block] = sums
        if not self._uses_float32:
            return totals
        pair_counts = self.positives * np.where(self.negatives > 0, self.negatives, 1.0)
        if len(columns) and (totals[-1] / pair_counts)[columns].mean() > _MAX_FLOAT32_TIE_SHARE:
            self._uses_float32 = False
            del self._softmax
            return self.sum_terms(terms)
        return totals[:-1]

    def sweep_column(self, column: int) -> Iterator[Sweep]:
        return self._sweep(np.array([column]))

    def list_levels(self, column: int) -> ScoreLevels:
        return ScoreLevels.from_samples(self.list_samples(column))

    def find_gaps(self, column: int, weights_above: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        backend, (values, labels, weights) = self._backend, self._select_column(column)
        valid = 0 if self._is_multiclass or not self._has_ignored else labels >= 0
        if weights is None:  # A count is an index into the sorted scores.
            ordered = backend.sort(values[valid])
            starts = len(ordered) - weights_above.round().astype(np.int64)
        else:
            (ordered,), (ordered_weights,) = backend.sort_pairs(values[valid][None], weights[valid][None])
            sums = ordered_weights.cumsum(0)
            weights_below = backend.to_scalar(sums[-1]) * (1 + 1e-11) - weights_above  # Weight sums are rounded.
            starts = backend.to_host(backend.searchsorted(sums, backend.from_host(weights_below, sums)))
        index = backend.from_host(np.array([starts - 1, starts]).clip(0, len(ordered) - 1), ordered)
        below, above = backend.to_host(ordered[index]).astype(np.float64)
        return np.where(starts > 0, below, -np.inf), np.where(starts < len(ordered), above, np.inf)

    def list_samples(self, column: int) -> RankedSamples:
        """Return the samples of one column, or those of each pooled column in turn."""
        parts = [copy_to_host(self._select_column(source)) for source in self._options.pooled_columns or (column,)]
        values, labels, *rest = (np.concatenate(arrays, None) for arrays in zip(*parts) if arrays[0] is not None)
        masks = labels == int(self._options.swaps_labels), labels == int(not self._options.swaps_labels)
        return RankedSamples(values, *([mask * rest[0] for mask in masks] if rest else masks))

    def _select_column(self, column: int) -> tuple[Array, Array, Array | None]:
        """Return the ranked values, the labels and the weights of one column, as rows."""
        columns = np.array([column])
        values = self._compute_ranked_values(columns) if self._applies_softmax else self._copy_scores(columns)
        labels = (self._labels == column)[None] if self._is_multiclass else self._select_labels(columns)
        return values, labels, self._select_weights(columns)

    def iterate_probabilities(self, column: int) -> Iterator[WeightedProbabilities]:
        (values, labels, weights), step = self._select_column(column), self._backend.block_size
        for start in range(0, self._sample_count, step):
            block = 0, slice(start, start + step)
            weight = 1.0 if weights is None else weights[block]
            negatives, positives = (
                self._backend.cast(labels[block] == n, self._backend.float64) * weight for n in (0, 1)
            )
            yield WeightedProbabilities(self.convert_to_probabilities(values[block]), negatives, positives)

    def _sum_weights(self, label: int) -> np.ndarray:
        totals = [
            self._backend.count_true(labels == label) if weights is None else ((labels == label) * weights).sum(1)
            for _, labels, weights in self._chunks
        ]
        return self._backend.to_host(sum(totals[1:], totals[0]))

    def _map_blocks[T, R](self, function: Callable[[T], R], blocks: Sequence[T]) -> list[R]:
        """Map over `blocks` on as many threads as torch may use, if there are enough scores for that to pay."""
        thread_count = min(len(blocks), self._score_count // self._backend.block_size, 8)
        if thread_count < 2 or not self._backend.is_host or torch.get_num_threads() < 2:
            return [function(block) for block in blocks]
        with ThreadPoolExecutor(min(thread_count, torch.get_num_threads())) as pool:
            return list(pool.map(np.errstate(all="ignore")(function), blocks))

    def _join(self, parts: Sequence[Array]) -> Array:
        return self._backend.concatenate(parts, -1) if len(parts) > 1 else parts[0] if parts else np.empty(0)

    def _select_rows(self, arrays: Sequence[Array], columns: np.ndarray) -> list[Array]:
        first, last = int(columns[0]), int(columns[-1])
        if last - first + 1 == len(columns):
            return [array[first : last + 1] for array in arrays]
        index = self._backend.from_host(columns, arrays[0])
        return [array[index] for array in arrays]

    def _copy_scores(self, columns: np.ndarray) -> Array:
        parts = [widen_scores(part) for part in self._select_rows([chunk.scores for chunk in self._chunks], columns)]
        return self._backend.copy(parts[0]) if len(parts) == 1 else self._backend.contiguous(self._join(parts))

    def _select_labels(self, columns: np.ndarray) -> Array:
        return self._join(self._select_rows([chunk.labels for chunk in self._chunks], columns))

    def _select_weights(self, columns: np.ndarray) -> Array | None:
        if not self._is_weighted:
            return None
        if self._is_multiclass:
            return self._backend.broadcast_to(self._weights, (len(columns), self._sample_count))
        return self._join(self._select_rows([c.weights for c in self._chunks if c.weights is not None], columns))

    @cached_property
    def _softmax(self) -> _SoftmaxTerms:
        backend = self._backend
        dtype = backend.float32 if self._uses_float32 else backend.float64

        parts = self._map_blocks(partial(_get_softmax_terms, dtype=dtype), self._chunks)
        top_class, top_logit, loss, ranking_key = map(self._join, zip(*parts))
        limit = MAX_LOGITS[4] / 10 if self._uses_float32 else MAX_LOGITS[8]
        has_infinities = backend.to_scalar((abs(top_logit) >= limit).any())
        if has_infinities and self._uses_float32:
            self._uses_float32 = False
            return self._softmax
        return _SoftmaxTerms(top_class, top_logit, loss, ranking_key, has_infinities)

    def _compute_ranked_values(self, columns: np.ndarray) -> Array:
        """Return the negated `compute_ranking_keys` of some columns, computed in place in one copy of their logits."""
        backend, softmax = self._backend, self._softmax
        values, top_logit = backend.cast(self._copy_scores(columns), softmax.top_logit.dtype), softmax.top_logit
        if softmax.has_infinities:
            values = backend.where(top_logit <= -MAX_LOGITS[8], top_logit, backend.minimum(values, top_logit))
        values -= top_logit
        values -= softmax.top_loss
        cells, samples = self._find_cells(softmax.top_class, columns)
        backend.put(values.reshape(-1), cells, -backend.take(softmax.top_ranking_key, samples))
        return values

    def _find_cells(self, classes: Array, columns: np.ndarray) -> tuple[Array, Array]:
        """Return the flat index, in a block of `columns`, of each entry of `classes` that is there, and its sample."""
        backend = self._backend
        if len(columns) == 1:
            samples = backend.nonzero(classes == int(columns[0]))
            return samples, samples
        if len(columns) == self.task.column_count:
            samples, rows = backend.arange(len(classes), classes), backend.cast(classes, backend.int64)
        else:
            samples = backend.nonzero((classes >= int(columns[0])) & (classes <= int(columns[-1])))
            rows = backend.cast(backend.take(classes, samples), backend.int64) - int(columns[0])
            if columns[-1] - columns[0] >= len(columns):
                row_of_class = np.full(columns[-1] - columns[0] + 1, -1)
                row_of_class[columns - columns[0]] = np.arange(len(columns))
                rows = backend.from_host(row_of_class, classes)[rows]
                present = backend.nonzero(rows >= 0)
                rows, samples = rows[present], samples[present]
        return rows * self._sample_count + samples, samples

    def _sweep(self, columns: np.ndarray) -> Iterator[Sweep]:
        pooled_columns = self._options.pooled_columns
        sources = np.array(pooled_columns) if pooled_columns else columns
        if self._applies_softmax:
            keys = convert_magnitudes_to_keys(self._compute_ranked_values(sources))
        elif self._is_multiclass and self.is_logits:  # Negated ranking keys, from a sketch.
            keys = convert_magnitudes_to_keys(self._copy_scores(sources))
        else:
            keys = convert_to_descending_keys(self._copy_scores(sources))
        if self._is_multiclass:
            flat, cells = keys.reshape(-1), self._find_cells(self._labels, sources)[0]
            self._backend.put(flat, cells, self._backend.take(flat, cells) | 1)
        else:
            labels = self._select_labels(sources)
            keys |= labels == 0 if self._options.swaps_labels else labels > 0
            if self._has_ignored:
                keys = self._backend.where(labels < 0, (1 << (8 * keys.itemsize - 1)) - 2, keys)
        weights = self._select_weights(sources)
        if pooled_columns:
            keys, weights = keys.reshape(1, -1), None if weights is None else weights.reshape(1, -1)
        return sweep_keys(keys, weights, columns)


def _get_softmax_terms(chunk: Chunk, dtype: DType) -> tuple[Array, ...]:
    """Return the arrays of `_SoftmaxTerms`. With many classes they are kept for later reads, as long as the chunk."""
    backend, key = get_backend(chunk.scores), (id(chunk.scores), dtype)
    if (terms := _cached_softmax_terms.get(key)) is None:
        softmax = Softmax.compute(backend.cast(widen_scores(chunk.scores), dtype))
        loss, ranking_key = backend.cast(softmax.top_loss, dtype), backend.cast(softmax.top_ranking_key, dtype)
        terms = backend.cast(softmax.top_class, chunk.labels.dtype), softmax.top_logit, loss, ranking_key
        if backend.is_host and len(chunk.scores) >= _MIN_CACHED_CLASSES:
            _cached_softmax_terms[key] = terms
            weakref.finalize(chunk.scores, _cached_softmax_terms.pop, key, None)
    return terms


def _count_tied_pairs(sweep: Sweep) -> Array:
    return sweep.size * sweep.tied + 0 * sweep.tp
