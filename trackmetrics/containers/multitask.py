"""The metrics of several heads or datasets."""

import math
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

from trackmetrics.backends import exclude_from_compilation
from trackmetrics.containers.base import Container
from trackmetrics.containers.group import ContainerGroup, create_group_state, validate_mapping, validate_name
from trackmetrics.containers.meters import AverageMeter, AverageMeters
from trackmetrics.containers.metrics import MetricMeter, Metrics
from trackmetrics.containers.node import Node
from trackmetrics.distributed.transport import RankGroup
from trackmetrics.functional.results import AGGREGATE_KEY, Aggregation
from trackmetrics.state.task_state import LockSet

type _Child = Metrics | AverageMeter | AverageMeters

_LOCAL = RankGroup(distributed=False)


class MultiTaskMetrics(ContainerGroup):
    """Containers and meters by task, which are synced and logged together. Results are by task, then metric.

    Add tasks here, or later by item or attribute. A descriptor or callable becomes a `MetricMeter`.

    Args:
        aggregate: Adds the key ``"aggregate"``, with the mean over tasks of each metric path: plain for ``"macro"``, by
            samples for ``"micro"``, and by `aggregate_weights` for ``"weighted"``. Undefined values are left out.

    >>> metrics = MultiTaskMetrics(a=binary_metrics(), b=binary_metrics(), loss=AverageMeter(), aggregate="macro")
    >>> metrics.update({"a": ([0.9, 0.2], [1, 0]), "b": ([0.9, 0.2], [1, 1]), "loss": 0.3})
    >>> metrics.avg.b.acc, metrics.avg.aggregate.acc, metrics.avg.loss
    (0.5, 0.75, 0.3)
    """

    def __init__(
        self,
        tasks: Mapping[str, Any] | None = None,
        /,
        *,
        aggregate: str | None = None,
        aggregate_weights: Mapping[str, float] | None = None,
        **named_tasks: Any,
    ) -> None:
        if aggregate not in (None, "macro", "micro", "weighted"):
            raise ValueError(f"aggregate must be 'macro', 'micro', 'weighted' or None, got {aggregate!r}")
        weights = {
            name: float(value) for name, value in validate_mapping(aggregate_weights, "aggregate_weights").items()
        }
        if (aggregate == "weighted") != bool(weights) or not all(0 <= weight < math.inf for weight in weights.values()):
            raise ValueError(
                f"aggregate='weighted' and aggregate_weights from 0 go together, got {aggregate!r} and "
                f"{aggregate_weights!r}"
            )
        aggregation = Aggregation(aggregate, weights or None) if aggregate else None
        super().__init__(Node(create_group_state(), _LOCAL, aggregation=aggregation))
        self._children: dict[str, _Child]
        self._names_by_node: dict[Node, str]
        vars(self).update(_children={}, _names_by_node={})
        for name, child in {**validate_mapping(tasks, "tasks"), **named_tasks}.items():
            self[name] = child

    def __setitem__(self, name: str, child: Any) -> None:
        validate_name(name)
        if isinstance(child, MultiTaskMetrics) or not (isinstance(child, Container) or callable(child)):
            raise TypeError(f"task {name!r} must be one task's container, a meter or a metric, got {child!r}")
        container = child if isinstance(child, Metrics | AverageMeter | AverageMeters) else MetricMeter(child)
        node, aggregation = container._node, self._node.aggregation
        if (other_name := self._names_by_node.get(node, name)) != name:
            raise ValueError(f"tasks {other_name!r} and {name!r} are one object, so their data would mix; make two")
        if aggregation and name == AGGREGATE_KEY:
            raise ValueError(f"a task cannot be named {AGGREGATE_KEY!r}, which is the key of the means over tasks")
        if aggregation and aggregation.weights and name not in aggregation.weights and isinstance(container, Metrics):
            raise ValueError(f"aggregate_weights has no weight for task {name!r}; it has {list(aggregation.weights)}")
        with self._node.state.lock:
            if name in self._children:
                del self._names_by_node[self._children[name]._node]
            self._children[name], self._names_by_node[node] = container, name
            self._node.add_child(name, node)
            if node.ranks != self._node.ranks:
                distributed = (
                    other.ranks for _, other in sorted(self._node.children.items()) if other.ranks.distributed
                )
                self._node.set_ranks(next(distributed, _LOCAL))

    def __setattr__(self, name: str, child: Any) -> None:
        if name in ("aggregate", "aggregate_weights") and not (isinstance(child, Container) or callable(child)):
            raise AttributeError(f"assigning {name} would have no effect; make a new MultiTaskMetrics with it")
        if hasattr(type(self), name):
            raise ValueError(f"{name!r} is an attribute of MultiTaskMetrics; add that task as metrics[{name!r}]")
        self[name] = child

    @exclude_from_compilation
    def update(self, values: Mapping[str, Any] | None = None, /, **named_values: Any) -> None:
        """Update the named tasks, or none if one of them fails. The others keep their `val`.

        A task takes a tuple of its own `update`'s arguments, or a mapping of its keywords. A meter also takes a value.
        """
        arguments_by_task = {**validate_mapping(values, "values"), **named_values}
        if unknown := arguments_by_task.keys() - self._children.keys():
            raise ValueError(f"there is no task {min(unknown)!r} among {list(self)}")
        children = [self._children[name] for name in arguments_by_task]
        with LockSet([self._node.state, *(node.state for child in children for node in child._node.walk().values())]):
            updates = []
            for child, (name, arguments) in zip(children, arguments_by_task.items()):
                try:
                    updates.append(_prepare_update(child, arguments))
                except ValueError as error:
                    raise ValueError(f"task {name!r}: {error}") from error
            with ExitStack() as stack:
                for child, prepared in zip(children, updates):
                    if isinstance(child, Metrics) and child._state.plan.wrapped_metrics:
                        child._state.update_wrapped_metrics(prepared, stack)
            for child, prepared in zip(children, updates):
                (child._state if isinstance(child, Metrics) else child._node).commit(prepared)
            self._node.state.buffer.add_values({}, None)

    def _get_children(self) -> dict[str, _Child]:
        return self._children


def _prepare_update(child: _Child, arguments: Any) -> Any:
    if isinstance(child, AverageMeters):
        return child._node.prepare(*arguments) if isinstance(arguments, tuple) else child._node.prepare(arguments)
    if isinstance(child, AverageMeter):
        has_keywords = isinstance(arguments, Mapping) and "value" in arguments
        return child._node.prepare(**arguments) if has_keywords else child._node.prepare(arguments)
    if isinstance(arguments, Mapping):
        return child._prepare(**arguments)
    if not isinstance(arguments, tuple | list) or len(arguments) not in (2, 3):
        raise ValueError(f"expected (input, target) or a mapping of update's keywords, got {type(arguments).__name__}")
    return child._prepare(*arguments)
