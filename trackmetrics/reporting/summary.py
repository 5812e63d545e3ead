"""The summary of an epoch, which leaves no value of an earlier epoch under a key that it does not write again."""

import math
from collections.abc import Collection, Mapping

from trackmetrics.formats.ledger import BestValue
from trackmetrics.records import Number
from trackmetrics.reporting.builder import ReportBuilder
from trackmetrics.reporting.keys import join_key


class SummaryKeys:
    """The keys that describe the last epoch of one phase at one destination, each with the container that wrote it."""

    def __init__(self) -> None:
        self.writer_ids: dict[str, str] = {}

    def add_missing(self, writer_ids: Mapping[str, str]) -> None:
        self.writer_ids = {**writer_ids, **self.writer_ids}

    def find_replaced(self, writer_id: str, keys: Collection[str]) -> list[str]:
        """Return the keys of `writer_id`, and those of any container that it succeeds by writing one of `keys`."""
        writer_ids = {writer_id, *map(self.writer_ids.get, keys)}
        return [key for key, other in self.writer_ids.items() if other in writer_ids]

    def replace(self, writer_id: str, keys: Collection[str]) -> None:
        for key in self.find_replaced(writer_id, keys):
            del self.writer_ids[key]
        self.writer_ids |= dict.fromkeys(keys, writer_id)


class EpochSummary:
    """`replaced_keys` are those of the previous epoch. Not every tracker can delete a key, so stale ones become NaN.

    Attributes:
        keys: The keys that have a current value, including those that a tracker summarizes from the epoch's scalars.
    """

    def __init__(
        self, builder: ReportBuilder, has_intervals: bool, best: dict[str, BestValue], replaced_keys: Collection[str]
    ) -> None:
        values: dict[str, Number] = {join_key(key, "epoch"): value for key, (value, _) in builder.epoch_values.items()}
        for key, (value, epoch, _) in best.items():
            values[join_key(key, "best")], values[join_key(key, "best_epoch")] = value, epoch
        if has_intervals:
            values |= builder.interval_ends
        current = values | builder.epoch_scalars
        self.best, self.keys = best, list(current)
        self.values = values | {key: math.nan for key in replaced_keys if key not in current}
