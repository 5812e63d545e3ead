"""The keys that values are logged under."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any


def join_key(*segments: str | None) -> str:
    """Join the segments that are not empty."""
    return "/".join(filter(None, segments))


@lru_cache(maxsize=1 << 15)
def format_key(prefix: str | None, phase: str | None, path: tuple[str, ...], suffix: str) -> str:
    return join_key(prefix, phase, *path, suffix)


def flatten_value(output: dict[str, Any], key: str, suffix: str, value: Any, labels: Sequence[str] = ()) -> None:
    """Add a number to `output` under `key`, or each item of a dict or an array under its name, label or index.

    Names that contain ``/`` can produce the same key. The later one then gets a ``~``, so that neither is lost.
    """
    if isinstance(value, dict):
        for name, item in value.items():
            flatten_value(output, join_key(key, name), suffix, item, labels)
    elif getattr(value, "ndim", 0):
        names = labels if len(labels) == len(value) else map(str, range(len(value)))
        for name, item in zip(names, value.tolist() if value.ndim == 1 else value):
            flatten_value(output, join_key(key, name), suffix, item, labels)
    else:
        while (full_key := join_key(key, suffix)) in output:
            key += "~"
        output[full_key] = value if type(value) in (float, int) else value.item()


def deduplicate_names(names: Sequence[str]) -> list[str]:
    """Return class names, with the index appended to those that are empty or repeated."""
    first = {name: index for index, name in reversed(list(enumerate(names)))}
    return [name if name and first[name] == index else f"{name} ({index})".lstrip() for index, name in enumerate(names)]
