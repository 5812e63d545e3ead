"""The sweep of a GPU, where looking each negative up among the sorted positives is faster than sorting them all."""

import numpy as np

from trackmetrics.backends import Array, fused, get_backend


def can_search(keys: Array) -> bool:
    return keys.itemsize == 4 and keys.nbytes < 1 << 32 and fused.has_kernels(keys)


def count_groups(keys: Array, positions: Array) -> tuple[np.ndarray, Array, Array, Array]:
    """Count the groups of tied positives in rows of int32 `keys`, whose positives are at the flat `positions`.

    Return the index of each row's first group and then their number, and for each group its positives, its tied
    negatives, and the negatives that rank between the previous group and it.
    """
    backend, (row_count, row_length) = get_backend(keys), keys.shape
    positives = backend.take(keys.reshape(-1), positions)
    if row_count > 1:
        positives = (positions // row_length << 32) + positives
    positives = backend.sort(positives)
    is_last = positives == positives
    is_last[:-1] = positives[1:] != positives[:-1]
    ends = backend.nonzero(is_last)
    sizes = ends + 1
    sizes[1:] = ends[1:] - ends[:-1]
    edges = backend.take(positives, ends)
    if row_count > 1:
        starts = backend.searchsorted(edges, (backend.arange(row_count + 1, keys) << 32) - (1 << 31))
        host_starts = backend.to_host(starts)
    else:
        starts = backend.from_host(host_starts := np.array([0, len(edges)]), keys)
    counts = fused.count_between_edges(
        keys, backend.cast(edges, backend.int32), starts, int(np.diff(host_starts).max())
    )
    return host_starts, sizes, counts[:, 1], counts[:, 0]
