"""Weighted means of values that are computed elsewhere, such as a loss."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import torch
from torch.compiler import is_compiling

from trackmetrics.backends import (
    exclude_from_compilation,
    find_device,
    get_device,
    is_array,
    is_host_device,
    move_arrays,
    read_host_scalar,
)
from trackmetrics.containers.base import Container
from trackmetrics.containers.group import ContainerGroup, create_group_state, validate_mapping, validate_name
from trackmetrics.containers.node import Node
from trackmetrics.containers.reading import read_known_view, read_last_batch_view
from trackmetrics.distributed.transport import RankGroup
from trackmetrics.functional.custom import MeanFormula
from trackmetrics.functional.formula import Binding
from trackmetrics.functional.options import validate_option
from trackmetrics.functional.plan import Plan
from trackmetrics.functional.results import convert_to_public
from trackmetrics.inputs.groups import convert_group_ids
from trackmetrics.inputs.task import Task
from trackmetrics.state.buffers import METER_KEY, NumberBuffer
from trackmetrics.state.meter_groups import reduce_grouped_values
from trackmetrics.state.task_state import TaskState
from trackmetrics.statistics.base import StatisticValues
from trackmetrics.statistics.means import (
    MetricValue,
    WeightedSum,
    convert_to_value,
    get_value_shape,
    map_value,
    select_where,
)

_EMPTY_SUM = WeightedSum(0.0, 0)


class PreparedValue(NamedTuple):
    weighted_sum: WeightedSum
    device: torch.device | None
    groups: StatisticValues = frozendict()


class MeterNode(Node):
    formula_class, buffer_class = MeanFormula, NumberBuffer

    def __init__(
        self, name: str, higher_is_better: bool | None, device: Any, ranks: RankGroup, is_optional: bool = False
    ) -> None:
        formula = self.formula_class(higher_is_better=higher_is_better)
        state = TaskState(self.buffer_class(Plan(Binding(Task("plain")), {name: formula})))
        super().__init__(state, ranks, is_bare=bool(name), is_optional=is_optional)
        self.device = None if device is None or is_host_device(torch.device(device)) else torch.device(device)
        self.number_buffer = state.buffer

    def prepare(self, value: object, n: object = None, is_total: bool = False, groups: object = None) -> PreparedValue:
        """Do all that can fail, without changing the data."""
        if isinstance(value, tuple) and n is None:
            if len(value) not in (1, 2):
                raise ValueError(f"a tuple must be (value, n), got {len(value)} items; pass a list for a vector")
            value, n = (*value, None)[:2]
        if groups is not None:
            prepared = PreparedValue(*reduce_grouped_values(value, n, convert_group_ids(groups), is_total, self.device))
            return self._check_shape(prepared)
        weight: Any = 1 if n is None else n if type(n) is int else convert_to_value(n, "n")
        if get_value_shape(weight) != () or not ((is_array(weight) and get_device(weight)) or 0 <= weight < math.inf):
            raise ValueError(f"n must be a number of samples, or a weight, from 0; got {n!r}")
        converted: MetricValue = convert_to_value(value, "value")
        if device := self.device or find_device((converted, weight)):
            converted, weight = move_arrays((converted, weight), device)
        if is_total:  # A sum over no samples may still be a number, but not NaN.
            total = map_value(lambda part: select_where((weight > 0) | (abs(part) < math.inf), part, 0.0), converted)
            weighted_sum = WeightedSum(total, weight)
        else:
            weighted_sum = WeightedSum.from_mean(converted, weight)
        return self._check_shape(PreparedValue(weighted_sum, device))

    def _check_shape(self, prepared: PreparedValue) -> PreparedValue:
        self.number_buffer.flush()
        self.state.check_value_shapes({METER_KEY: prepared.weighted_sum})
        return prepared

    def commit(self, prepared: PreparedValue) -> None:
        self.number_buffer.add_sum(*prepared)
        if prepared.groups:
            self.state.limit_deferred_calls(self.number_buffer)


class AverageMeter(Container):
    """The weighted mean of numbers, or elementwise of tensors of one shape. NaN without data, or once a value is NaN.

    Args:
        name: Its key in logs.
        higher_is_better: Which way is `best` in the run's summary. By default there is none, except that lower is
            better under a name that contains "loss".
        distributed, device, process_group, timeout: As for `Metrics`.

    >>> meter = AverageMeter("loss")
    >>> meter.update(1.0, n=3)
    >>> meter.update(5.0)
    >>> meter.val, meter.avg
    (5.0, 2.0)
    """

    _node: MeterNode
    _node_class = MeterNode
    _fixed_options = frozenset({"name", "higher_is_better", "distributed", "device", "process_group", "timeout"})

    def __init__(
        self,
        name: str = "",
        *,
        higher_is_better: bool | None = None,
        distributed: bool = True,
        device: torch.device | str | None = None,
        process_group: Any = None,
        timeout: float | None = None,
    ) -> None:
        ranks = RankGroup.create(distributed, process_group, validate_option("timeout", timeout))
        super().__init__(self._node_class(name, higher_is_better, device, ranks))

    @classmethod
    def _from_node(cls, node: Node) -> Self:
        meter = cls.__new__(cls)
        Container.__init__(meter, node)
        return meter

    def update(self, value: Any, n: Any = None, groups: Any = None) -> None:
        """Add `value`, which is the mean of `n` samples, by default one. It never waits for an accelerator.

        `groups` is one id, or an array of them. `value` then starts with its axes, and `n` may have its shape.
        """
        if groups is None and not is_compiling():
            # Appending is atomic, so a plain number needs no lock, which would cost more than all the rest.
            buffer, weight = self._node.number_buffer, 1 if n is None else n
            if type(weight) is int and weight > 0 and len(buffer.items) < buffer.number_limit:
                if type(value) is float:
                    return buffer.items.append((value, weight))
                if (number := read_host_scalar(value)) is not None:
                    return buffer.items.append((number, weight))
        return self._update(value, n, False, groups)

    def update_total(self, total: Any, n: Any, groups: Any = None) -> None:
        """Add `total`, which is the sum over `n` samples."""
        self._update(total, n, True, groups)

    @exclude_from_compilation
    def _update(self, value: object, n: object, is_total: bool, groups: object) -> None:
        with self._node.state.lock:
            self._node.commit(self._node.prepare(value, n, is_total, groups))

    @property
    def n(self) -> float:
        """The weight of this rank's last update."""
        return read_last_batch_view(self._node).values.get(METER_KEY, _EMPTY_SUM).weight

    @property
    def sum(self) -> Any:
        """The weighted total: of all ranks between a sync and the next update, otherwise of this one."""
        return convert_to_public(read_known_view(self._node).values.get(METER_KEY, _EMPTY_SUM).total)

    @property
    def count(self) -> float:
        """The weight of `sum`."""
        return read_known_view(self._node).values.get(METER_KEY, _EMPTY_SUM).weight


class _MeterGroupNode(Node):
    def __init__(self, higher_is_better: bool | None, device: Any, ranks: RankGroup) -> None:
        super().__init__(create_group_state(), ranks)
        self._meter_options = higher_is_better, device

    def create_child(self, name: str) -> MeterNode:
        validate_name(name)
        return MeterNode("", *self._meter_options, self.ranks, is_optional=True)

    def prepare(
        self, values: Mapping[str, Any], n: object = None, groups: object = None
    ) -> list[tuple[str, MeterNode, PreparedValue]]:
        prepared = []
        for name, value in validate_mapping(values, "values").items():
            child = self.children.get(name) or self.create_child(name)
            assert isinstance(child, MeterNode)
            # A pair has a weight of its own.
            prepared.append((name, child, child.prepare(value, None if isinstance(value, tuple) else n, False, groups)))
        return prepared

    def commit(self, prepared: list[tuple[str, MeterNode, PreparedValue]]) -> None:
        for name, child, value in prepared:
            if name not in self.children:
                self.add_child(name, child)
            child.commit(value)
        self.state.buffer.add_values({}, None)


class AverageMeters(ContainerGroup):
    """`AverageMeter`s by name, which are made as values arrive. Ranks need not have the same ones.

    It takes the keywords of `AverageMeter`, and meters to start with by name.

    >>> meters = AverageMeters()
    >>> meters.update(loss=2.0, n=3)
    >>> meters.update({"loss": 6.0, "kl": (0.5, 10)})
    >>> meters.avg
    {'loss': 3.0, 'kl': 0.5}
    """

    _node: _MeterGroupNode
    _fixed_options = AverageMeter._fixed_options

    def __init__(
        self,
        meters: Mapping[str, AverageMeter] | None = None,
        /,
        *,
        higher_is_better: bool | None = None,
        distributed: bool = True,
        device: torch.device | str | None = None,
        process_group: Any = None,
        timeout: float | None = None,
        **named_meters: AverageMeter,
    ) -> None:
        ranks = RankGroup.create(distributed, process_group, validate_option("timeout", timeout))
        super().__init__(_MeterGroupNode(higher_is_better, device, ranks))
        self._meters: dict[str, AverageMeter] = {}
        for name, meter in {**validate_mapping(meters, "meters"), **named_meters}.items():
            validate_name(name)
            if not isinstance(meter, AverageMeter) or meter in self._meters.values():
                raise TypeError(f"{name}={meter!r} is neither an option nor an AverageMeter of its own")
            self._meters[name] = meter
            self._node.add_child(name, meter._node)

    @exclude_from_compilation
    def update(
        self, values: Mapping[str, Any] | None = None, /, *, n: Any = 1, groups: Any = None, **named_values: Any
    ) -> None:
        """Add a value with the weight `n`, or a tuple ``(value, n)``, to each named meter. All share `groups`."""
        with self._node.lock():
            self._node.commit(self._node.prepare({**validate_mapping(values, "values"), **named_values}, n, groups))

    def _get_children(self) -> dict[str, AverageMeter]:
        known = {id(meter._node): meter for meter in self._meters.values()}
        children = self._node.children.items()
        self._meters = {name: known.get(id(node)) or AverageMeter._from_node(node) for name, node in children}
        return self._meters
