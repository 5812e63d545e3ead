"""The names of classes, for labels, options, keys and figures."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from trackmetrics.inputs.conversion import ClassIndices
from trackmetrics.inputs.task import Task


def list_class_names(task: Task, names: Any) -> list[str]:
    """Return the name of each column, or of both classes of a binary task, from a list, a mapping or ``None``."""
    size = 2 if task.kind == "binary" else task.column_count
    if names is None:
        return ["negative", "positive"] if task.kind == "binary" else [str(index) for index in range(size)]
    if isinstance(names, Mapping):
        if set(names) != set(range(size)):
            raise ValueError(f"class_names must map each index from 0 to {size - 1} to a name, got {list(names)[:8]}")
        names = [names[index] for index in range(size)]
    if isinstance(names, str) or len(names) != size:
        raise ValueError(f"class_names must be a list of {size} names, got {len(names)} in a {type(names).__name__}")
    return [str(name) for name in (names.tolist() if hasattr(names, "tolist") else names)]


def index_class_names(names: Sequence[str]) -> ClassIndices | None:
    """Return the index of each name that occurs once, or ``None`` without names."""
    counts = Counter(names)
    return {name: index for index, name in enumerate(names) if counts[name] == 1} if names else None
