"""A container of named containers."""

from collections.abc import ItemsView, Iterator, KeysView, Mapping, ValuesView
from typing import Any

from trackmetrics.containers.base import Container
from trackmetrics.functional.formula import Binding
from trackmetrics.functional.plan import Plan
from trackmetrics.inputs.task import Task
from trackmetrics.state.buffers import CounterBuffer
from trackmetrics.state.task_state import TaskState


class ContainerGroup(Container):
    """Children are reached by item or attribute. The group's own task has no data, and counts updates and epochs."""

    def _get_children(self) -> dict[str, Any]:
        raise NotImplementedError

    def __getitem__(self, name: str) -> Any:
        return self._get_children()[name]

    def __getattr__(self, name: str) -> Any:
        if "_node" in vars(self) and name in self._node.children:
            return self[name]
        raise AttributeError(f"{type(self).__name__} has no attribute {name!r}")

    def __iter__(self) -> Iterator[str]:
        return iter(self._node.children)

    def __len__(self) -> int:
        return len(self._node.children)

    def keys(self) -> KeysView[str]:
        return self._node.children.keys()

    def values(self) -> ValuesView[Any]:
        return self._get_children().values()

    def items(self) -> ItemsView[str, Any]:
        return self._get_children().items()

    def __repr__(self) -> str:
        return f"{type(self).__name__}{tuple(self)}"


def create_group_state() -> TaskState[CounterBuffer]:
    return TaskState(CounterBuffer(Plan(Binding(Task("plain")), {})))


def validate_name(name: object) -> None:
    if not isinstance(name, str) or not name:
        raise TypeError(f"a name must be a string that is not empty, got {name!r}")


def validate_mapping(value: object, name: str) -> Mapping[str, Any]:
    if not isinstance(value, Mapping | None):
        raise TypeError(f"{name} must be a mapping by name, got {type(value).__name__}")
    return value or {}
