"""Scores, labels and weights, stored whole."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from trackmetrics.backends import Array, copy_to_host, get_backend, get_device
from trackmetrics.inputs.batch import Batch, Chunk, drop_ignored_samples, mark_ignored, widen_scores
from trackmetrics.statistics.base import Reduction, Statistic

type Chunks = tuple[Chunk, ...]

SCORES_KEY = "scores"
MIN_DEVICE_SCORES = 1 << 17  # Fewer scores are ranked faster on the host.
MAX_DEVICE_BYTES = 1 << 29  # More stored scores than this move to the host.


@dataclass(frozen=True)
class StoredScores(Statistic[Chunks]):
    """Every score, label and weight, in the order that they came."""

    key = SCORES_KEY
    reduction = Reduction.CONCATENATE
    in_ledger = False

    def reduce(self, batch: Batch, is_logits: bool) -> Chunks:
        return (batch.chunk,)

    def merge(self, left: Chunks, right: Chunks) -> Chunks:
        # Small chunks join those of similar size, so that there are few, and each score is copied only a few times.
        chunks = list(left)
        for chunk in right:
            while chunks and _should_join(chunks[-1], chunk):
                chunk = _concatenate([chunks.pop(), chunk])
            chunks.append(chunk)
        return tuple(chunks)

    def finalize(self, value: Chunks) -> Chunks:
        if self.task.kind == "plain" or not value:
            return value
        backend = get_backend(value[0].labels)
        # One transfer tells for all chunks whether there is anything to remove.
        has_ignored = backend.to_host(backend.stack([mark_ignored(chunk.labels).any() for chunk in value]))  # type: ignore[misc]
        return tuple(
            drop_ignored_samples(chunk) if is_affected else chunk for chunk, is_affected in zip(value, has_ignored)
        )

    def compact(self, value: Chunks, for_reading: bool) -> Chunks:
        on_device = tuple(chunk for chunk in value if get_device(chunk.scores))
        return copy_to_host(value) if count_chunk_bytes(on_device) > MAX_DEVICE_BYTES else value

    def rebuild(self, value: Any) -> Chunks:
        return tuple(Chunk(*chunk) for chunk in value)

    def join(self, chunks: Chunks) -> Chunk:
        """Return one chunk, with scores of at least 32 bits."""
        chunks = unify_chunks(chunks)
        if self.task.kind != "plain":
            chunks = tuple([Chunk(widen_scores(scores), labels, weights) for scores, labels, weights in chunks])
        elif len({(chunk.scores.shape[:-1], chunk.labels.shape[:-1]) for chunk in chunks}) > 1:
            chunks = tuple(map(_flatten_targets, copy_to_host(chunks)))
        return chunks[0] if len(chunks) == 1 else _concatenate(chunks)


def count_scores(chunks: Chunks) -> int:
    return sum([math.prod(chunk.scores.shape) for chunk in chunks])


def has_ignored_labels(chunks: Chunks) -> bool:
    """Whether any class label in `chunks` is ignored. It waits once for an accelerator."""
    backend, lows = get_backend(chunks[0].labels), [chunk.labels.min() for chunk in chunks if chunk.labels.shape[-1]]
    return bool(lows) and backend.to_scalar(lows[0] if len(lows) == 1 else backend.stack(lows).min()) < 0


def count_chunk_bytes(chunks: Chunks) -> int:
    return sum(array.nbytes for chunk in chunks for array in chunk if array is not None)


def unify_chunks(chunks: Chunks) -> Chunks:
    """Return `chunks` on one device, and all with weights if any has them."""
    if len(chunks) == 1:
        return chunks
    if len({get_device(chunk.scores) for chunk in chunks}) > 1:
        chunks = copy_to_host(chunks)
    weights = next((chunk.weights for chunk in chunks if chunk.weights is not None), None)
    if weights is None:
        return chunks
    backend = get_backend(weights)
    return tuple(
        chunk._replace(weights=backend.full((*weights.shape[:-1], chunk.labels.shape[-1]), 1, weights.dtype, weights))
        if chunk.weights is None
        else chunk
        for chunk in chunks
    )


def prepare_for_sorting(chunks: Chunks) -> Chunks:
    """Apply `unify_chunks`, and move them to the host if they are too few for an accelerator."""
    if get_device(chunks[0].scores) and count_scores(chunks) <= MIN_DEVICE_SCORES:
        chunks = copy_to_host(chunks)
    return unify_chunks(chunks)


def _concatenate(chunks: Sequence[Chunk]) -> Chunk:
    backend = get_backend(chunks[0].scores)
    return Chunk._make(None if arrays[0] is None else backend.concatenate(arrays, -1) for arrays in zip(*chunks))


def _should_join(older: Chunk, newer: Chunk) -> bool:
    return (
        older.scores.shape[-1] <= 2 * newer.scores.shape[-1]
        and math.prod(newer.scores.shape) < get_backend(newer.scores).block_size // 4
        and all(map(_has_same_layout, older, newer, strict=True))
    )


def _has_same_layout(left: Array | None, right: Array | None) -> bool:
    if left is None or right is None:
        return left is right
    return left.device == right.device and left.dtype == right.dtype and left.shape[:-1] == right.shape[:-1]


def _flatten_targets(chunk: Chunk) -> Chunk:
    """Make every target a sample, so that batches padded to different lengths can be joined."""
    scores, labels = np.moveaxis(chunk.scores, -1, 0), np.moveaxis(chunk.labels, -1, 0)
    if scores.shape[: labels.ndim] != labels.shape:
        raise ValueError(
            f"batches differ in shape, and input {scores.shape} does not start with the axes of target {labels.shape}; "
            "flatten them with preprocess="
        )
    weights = None if chunk.weights is None else chunk.weights.repeat(math.prod(labels.shape[1:]))
    return Chunk(np.moveaxis(scores.reshape(-1, *scores.shape[labels.ndim :]), 0, -1), labels.ravel(), weights)
