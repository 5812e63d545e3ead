"""Compares the specifications of containers whose data is to be joined."""

from collections.abc import Iterator, Mapping


def describe_differences(left: object, right: object, left_name: str, right_name: str) -> str:
    """Say where two specifications, or mappings of them, differ. The names read like ``"on rank 0"``."""
    return "; ".join(sorted(_find_differences(left, right, left_name, right_name, "")))


def _find_differences(left: object, right: object, left_name: str, right_name: str, path: str) -> Iterator[str]:
    if not (isinstance(left, Mapping) and isinstance(right, Mapping)):
        if left != right:
            yield f"{path} is {_abbreviate(left)} {left_name} and {_abbreviate(right)} {right_name}"
        return
    # The statistics follow from the rest, so they are named only if nothing else differs.
    is_explained = "statistics" in left and any(left.get(key) != right.get(key) for key in ("task", "mode", "metrics"))
    for key in {*left, *right} - ({"statistics"} if is_explained else set()):
        child_path = ".".join(filter(None, (path, key)))
        if key in left and key in right:
            yield from _find_differences(left[key], right[key], left_name, right_name, child_path)
        else:
            yield f"{child_path} is only {left_name if key in left else right_name}"


def _abbreviate(value: object) -> str:
    text = repr(value)
    return text if len(text) < 120 else text[:116] + " ..."
