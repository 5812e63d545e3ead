"""Reductions that need the host, and so are deferred until an accelerator's data arrives there."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from trackmetrics.statistics.base import Reduction, Statistic, StatisticValues

DEFERRED_KEY = "deferred"


class DeferredCall(NamedTuple):
    """A `function` of `arguments`, whose arrays take `byte_count` bytes, and which are copied to the host first."""

    function: Callable[..., StatisticValues]
    arguments: tuple[Any, ...]
    byte_count: int


@dataclass(frozen=True)
class DeferredCalls(Statistic[tuple[DeferredCall, ...]]):
    """It exists only in buffers. `Schema.finalize` replaces it with the results of the calls."""

    key = DEFERRED_KEY
    reduction, in_ledger, is_optional = Reduction.CONCATENATE, False, True

    def merge(self, left: tuple[DeferredCall, ...], right: tuple[DeferredCall, ...]) -> tuple[DeferredCall, ...]:
        return left + right
