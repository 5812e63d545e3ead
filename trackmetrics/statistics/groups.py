"""The statistics of each group. They are always on the host, and merge in a log-structured way."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from trackmetrics.inputs.batch import Batch, Chunk
from trackmetrics.inputs.groups import factorize_ids
from trackmetrics.inputs.task import CLASSIFICATION_KINDS, Task
from trackmetrics.statistics.base import LOGITS_SUFFIX, PROBABILITIES_SUFFIX, ArrayStatistic, Reduction, Statistic
from trackmetrics.statistics.moments import Moments
from trackmetrics.statistics.scores import StoredScores, count_chunk_bytes

GROUPS_KEY, GROUP_SCORES_KEY = "groups", "group_scores"
CLOSING_GROUPS_KEY = "/groups"  # Beside the metrics' names, in the ledger entry that closes an epoch.
TOTAL_KEY, WEIGHT_KEY = "total", "weight"  # The arrays of a meter's table.
MAX_GROUP_COLUMNS = 1 << 24  # Groups times classes, labels or outputs.
MAX_GROUP_CELLS = 1 << 29  # Numbers in a table. Only statistics with many bins or thresholds reach it first.
MAX_LEDGER_GROUPS = 1000
DEFAULT_MAX_SCORE_BYTES = 1 << 31
_MAX_JOINED_BYTES = 1 << 18


class GroupTable(NamedTuple):
    """Sorted distinct `ids`, and the value of each array statistic by key, with a leading axis for them."""

    ids: np.ndarray
    values: dict[str, np.ndarray]

    def select(self, rows: np.ndarray) -> GroupTable:
        return GroupTable(self.ids.take(rows), {key: array.take(rows, 0) for key, array in self.values.items()})


class GroupTables(NamedTuple):
    """Tables of decreasing size, which may share ids. There are none once a limit was passed."""

    tables: tuple[GroupTable, ...]


def join_tables(tables: Sequence[GroupTable]) -> GroupTable:
    """Return one table. If some of `tables` have string ids, the integers of the others become strings."""
    if len(tables) == 1:
        return tables[0]
    values = {}
    for key, example in {key: array for table in tables for key, array in table.values.items()}.items():
        logits_key = key.removesuffix(PROBABILITIES_SUFFIX) + LOGITS_SUFFIX
        if all(key in table.values or logits_key not in table.values for table in tables):
            # An optional statistic is zero where it is missing, whereas that of probabilities has become obsolete.
            zeros = (np.broadcast_to(example.dtype.type(), (len(table.ids), *example.shape[1:])) for table in tables)
            values[key] = np.concatenate([table.values.get(key, zero) for table, zero in zip(tables, zeros)])
    return merge_rows(np.concatenate([table.ids for table in tables]), values)


@np.errstate(all="ignore")
def merge_rows(ids: np.ndarray, values: dict[str, np.ndarray]) -> GroupTable:
    """Sort rows by `ids`, and merge those of equal ids in pairs, round by round."""
    order = ids.argsort(kind="stable")  # It takes linear time for a few sorted runs.
    ids = ids.take(order)
    while True:
        positions, is_start = np.arange(len(ids)), np.ones(len(ids), bool)
        is_start[1:] = ids[1:] != ids[:-1]
        offsets = positions - np.maximum.accumulate(positions * is_start)
        left, right = ((offsets & 1 == parity).nonzero()[0] for parity in (0, 1))
        pairs, left_rows, right_rows = right - positions[: len(right)] - 1, order.take(left), order.take(right)
        merged = {}
        for key, array in values.items():
            merged[key] = rows = array.take(left_rows, 0)
            merge = Moments(Task("regression")).merge if key == Moments.key else np.add
            rows[pairs] = merge(rows.take(pairs, 0), array.take(right_rows, 0))
        ids, values, order = ids.take(left), merged, positions[: len(left)]
        if offsets.max(initial=0) < 2:
            return GroupTable(ids, values)


def find_ids(sorted_ids: np.ndarray, ids: np.ndarray) -> np.ndarray:
    """Return the index of each of `ids` in `sorted_ids`, where they may have become strings."""
    return sorted_ids.searchsorted(ids if ids.dtype.kind == sorted_ids.dtype.kind else ids.astype(str))


def limit_for_ledger(value: GroupTables) -> GroupTables:
    """Return `value` as one table, or as none if it has more than `MAX_LEDGER_GROUPS` groups."""
    if not value.tables or any(len(table.ids) > MAX_LEDGER_GROUPS for table in value.tables):
        return GroupTables(())
    table = join_tables(value.tables)
    return GroupTables((table,) if len(table.ids) <= MAX_LEDGER_GROUPS else ())


@dataclass(frozen=True)
class GroupStatistics(Statistic[GroupTables]):
    """The array statistics of up to `max_group_count` groups."""

    max_group_count: int
    key = GROUPS_KEY
    reduction, is_optional = Reduction.CONCATENATE, True

    def merge(self, left: GroupTables, right: GroupTables) -> GroupTables:
        if not (left.tables and right.tables):
            return GroupTables(())
        tables = list(left.tables)
        for table in right.tables:
            # A table joins those of similar size, so that a batch costs time by its size and not by that of the state.
            while tables and len(tables[-1].ids) <= 2 * len(table.ids):
                table = join_tables([tables.pop(), table])
            if len(table.ids) > self.max_group_count:
                return GroupTables(())
            tables.append(table)
        return GroupTables(tuple(tables))

    def rebuild(self, value: Any) -> GroupTables:
        return GroupTables(tuple(GroupTable(*table) for table in value[0]))


def compute_max_group_count(task: Task, statistics: Sequence[Statistic[Any]]) -> int:
    cell_count = sum(math.prod(one.shape) for one in statistics if isinstance(one, ArrayStatistic))
    return max(1, min(MAX_GROUP_COLUMNS // task.column_count, MAX_GROUP_CELLS // max(1, cell_count)))


class GroupedChunk(NamedTuple):
    """Stored scores, with the index of each sample's group in the sorted distinct `ids`."""

    ids: np.ndarray
    id_indices: np.ndarray
    chunk: Chunk

    def count_bytes(self) -> int:
        return self.ids.nbytes + self.id_indices.nbytes + count_chunk_bytes((self.chunk,))


class GroupedChunks(NamedTuple):
    """`chunks` is empty once `byte_count` has passed the limit."""

    chunks: tuple[GroupedChunk, ...]
    byte_count: int


@dataclass(frozen=True)
class GroupScores(Statistic[GroupedChunks]):
    """The scores of grouped samples, up to `max_bytes`, for the metrics that array statistics are not enough for."""

    max_bytes: float = field(default=DEFAULT_MAX_SCORE_BYTES, compare=False)
    key = GROUP_SCORES_KEY
    reduction, in_ledger, is_optional = Reduction.CONCATENATE, False, True

    def reduce(self, batch: Batch, is_logits: bool) -> None:
        """A `Batch` has no ids, so `GroupReducer` makes the value."""

    def merge(self, left: GroupedChunks, right: GroupedChunks) -> GroupedChunks:
        byte_count = left.byte_count + right.byte_count
        if byte_count > self.max_bytes or not (left.chunks and right.chunks):
            return GroupedChunks((), byte_count)
        chunks = list(left.chunks)
        for chunk in right.chunks:
            while chunks and self._should_join(chunks[-1], chunk):
                older = chunks.pop()
                ids, index = factorize_ids(np.concatenate([older.ids, chunk.ids]))
                index = np.concatenate([index.take(older.id_indices), index[len(older.ids) :].take(chunk.id_indices)])
                joined = StoredScores(self.task).join((older.chunk, chunk.chunk))
                chunk = GroupedChunk(ids, index.astype(np.int32), joined)
            chunks.append(chunk)
        return GroupedChunks(tuple(chunks), byte_count)

    def rebuild(self, value: Any) -> GroupedChunks:
        return GroupedChunks(tuple(GroupedChunk(ids, index, Chunk(*chunk)) for ids, index, chunk in value[0]), value[1])

    @staticmethod
    def _should_join(older: GroupedChunk, newer: GroupedChunk) -> bool:
        shapes = {(one.chunk.scores.shape[:-1], one.chunk.labels.shape[:-1]) for one in (older, newer)}
        return len(shapes) == 1 and older.count_bytes() <= 2 * newer.count_bytes() < _MAX_JOINED_BYTES


@dataclass(frozen=True)
class SampleSums(ArrayStatistic):
    """The weighted sum of a metric's defined values over the samples, and their weight, for each column."""

    label: str
    column_count: int
    is_count = False

    @cached_property
    def key(self) -> str:
        return f"per_sample({self.label})"

    @property
    def depends_on_score_type(self) -> bool:
        return self.task.kind in CLASSIFICATION_KINDS

    @property
    def shape(self) -> tuple[int, ...]:
        return 2, self.column_count

    def reduce(self, batch: Batch, is_logits: bool) -> None:
        """A `Batch` has no sample boundaries, so `GroupReducer` makes the value."""

    def is_plausible(self, value: np.ndarray, target_weights: np.ndarray) -> bool:
        return bool((value[1] >= 0).all())
