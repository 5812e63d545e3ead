"""Meters of totals and of rates, such as tokens and tokens per second."""

import math
import time
from typing import Any

import numpy as np

from trackmetrics.backends import exclude_from_compilation, get_device, is_array, move_arrays
from trackmetrics.containers.meters import AverageMeter, MeterNode, PreparedValue
from trackmetrics.functional.totals import SumFormula, ThroughputFormula
from trackmetrics.state.buffers import NumberBuffer
from trackmetrics.statistics.means import WeightedSum, convert_to_value, get_value_shape


class _SumNode(MeterNode):
    formula_class = SumFormula

    def prepare(self, value: object, n: object = None, is_total: bool = False, groups: object = None) -> PreparedValue:
        """A group of meters passes its `n` to each, which must not scale a total."""
        return super().prepare(
            value[0] if isinstance(value, tuple) and len(value) in (1, 2) else value, 1, False, groups
        )


class SumMeter(AverageMeter):
    """The total of numbers, or elementwise of tensors of one shape. `avg` is the total since the last reset, or 0.

    It takes the arguments of `AverageMeter`. `n` has no effect on a total.

    >>> meter = SumMeter("tokens")
    >>> meter.update(300)
    >>> meter.update(200)
    >>> meter.val, meter.avg
    (200.0, 500.0)
    """

    _node_class = _SumNode

    def update(self, value: Any, n: Any = None, groups: Any = None) -> None:
        """Add `value`. It never waits for an accelerator."""
        super().update(value, None, groups)


class _TimedBuffer(NumberBuffer):
    """Also holds the clock's reading at the last update, which a reset, a load or a copy discards."""

    start_time: float | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"start_time": None}

    def start_clock(self) -> None:
        self.start_time = time.perf_counter()

    def restart(self, is_logits: bool = False) -> None:
        super().restart()
        self.start_time = None


class _ThroughputNode(MeterNode):
    formula_class, buffer_class = ThroughputFormula, _TimedBuffer
    number_buffer: _TimedBuffer

    def prepare(
        self, value: Any, n: object = None, is_total: bool = False, groups: object = None, seconds: Any = None
    ) -> PreparedValue:
        """Time belongs to no group, so the `groups` that a group of meters passes has no effect."""
        if isinstance(value, tuple) and len(value) in (1, 2):
            value, seconds = (*value, None)[:2]
        item_count: Any = convert_to_value(value, "value")
        device = get_device(item_count) if is_array(item_count) else None
        if get_value_shape(item_count) != () or not (device or 0 <= item_count < math.inf):
            raise ValueError(f"value must be a number of items from 0, got {value!r}")
        if seconds is not None and not 0 <= seconds < math.inf:
            raise ValueError(f"seconds must be a finite number from 0, got {seconds!r}")
        if seconds is None:
            start_time = self.number_buffer.start_time
            item_count, seconds = (0.0, 0.0) if start_time is None else (item_count, time.perf_counter() - start_time)
        seconds_by_rank = np.zeros(self.ranks.get_world_size())
        seconds_by_rank[self.ranks.get_rank()] = seconds
        return PreparedValue(move_arrays(WeightedSum(seconds_by_rank, item_count), device), device)

    def commit(self, prepared: PreparedValue) -> None:
        super().commit(prepared)
        self.number_buffer.start_clock()


class ThroughputMeter(AverageMeter):
    """Items per second: the items of all ranks over the longest time of any. NaN before any time has passed.

    An update covers the time since the previous one, or since `start`. Without `start`, the first update of an epoch
    only starts the clock, and its items do not count, so start-up and the time between epochs never lower the rate.
    It takes the arguments of `AverageMeter`.

    >>> meter = ThroughputMeter("tokens_per_second")
    >>> meter.update(300, seconds=1.0)
    >>> meter.update(200, seconds=3.0)
    >>> meter.avg
    125.0
    """

    _node: _ThroughputNode
    _node_class = _ThroughputNode

    def start(self) -> None:
        """Start the next update's time now, as before the first batch or after a pause."""
        self._node.number_buffer.start_clock()

    @exclude_from_compilation
    def update(self, value: Any, seconds: float | None = None) -> None:  # type: ignore[override]
        """Add `value` items, which took `seconds` if that is given. It never waits for an accelerator."""
        with self._node.state.lock:
            self._node.commit(self._node.prepare(value, seconds=seconds))

    @property
    def sum(self) -> Any:
        """The items that `avg` covers, as does `count`."""
        return self.count
