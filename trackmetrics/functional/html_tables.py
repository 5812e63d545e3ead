"""Results as HTML tables, for notebooks."""

import html
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

MAX_ROWS = 200
MAX_ITEMS_PER_CELL = 10


def format_html_table(columns: Sequence[object], rows: Iterable[Sequence[object]], caption: str = "") -> str:
    """Return a table of the first `MAX_ROWS` rows. The first cell of each row is its header."""
    shown = list(itertools.islice(rows, MAX_ROWS + 1))
    if len(shown) > MAX_ROWS:
        shown[-1] = [f"Only the first {MAX_ROWS} rows are shown."]
    header = "".join(_format_element("th", column) for column in columns)
    body = "".join(
        f"<tr>{_format_element('th', name)}{''.join(_format_element('td', cell) for cell in cells)}</tr>"
        for name, *cells in shown
    )
    caption = caption and _format_element("caption", caption)
    return f"<table>{caption}<thead><tr>{header}</tr></thead><tbody>{body}</tbody></table>"


def format_html_result(result: Mapping[Any, Any]) -> str:
    """Return a row for each value, or a grid if all values have the same fields or the same length."""
    parts = [_get_fields(value) for value in result.values()]
    if parts and all(part and part.keys() == parts[0].keys() for part in parts):
        if not any(isinstance(value, Mapping) for value in parts[0].values()):
            rows = ([name, *map(part.get, parts[0])] for name, part in zip(result, parts))
            return format_html_table(["", *parts[0]], rows)
    elif len(shapes := {getattr(value, "shape", ()) for value in result.values()}) == 1 and len(shapes.pop()) == 1:
        names = getattr(next(iter(result.values())), "class_names", ())
        if all(getattr(value, "class_names", ()) == names for value in result.values()):
            columns = (value[: MAX_ROWS + 1].tolist() for value in result.values())
            return format_html_table(["", *result], zip(names or itertools.count(), *columns))
    return format_html_table(["metric", "value"], _iterate_leaves(result, ""))


def _get_fields(value: Any) -> Mapping[Any, Any]:
    return value if isinstance(value, Mapping) else value._asdict() if hasattr(value, "_asdict") else {}


def _iterate_leaves(result: Mapping[Any, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for name, value in result.items():
        names = getattr(value, "class_names", ())
        if fields := dict(zip(names, value.tolist())) if names else _get_fields(value):
            yield from _iterate_leaves(fields, f"{prefix}{name}/")
        else:
            yield f"{prefix}{name}", value


def _format_element(tag: str, value: object) -> str:
    # A notebook would typeset text between dollar signs, unless it has one of these classes.
    text = html.escape(_format_cell(value))
    return f'<{tag} class="tex2jax_ignore mathjax_ignore">{text}</{tag}>' if "$" in text else f"<{tag}>{text}</{tag}>"


def _format_cell(value: Any) -> str:
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, list | tuple):
        items = [*map(_format_cell, value[:MAX_ITEMS_PER_CELL]), *["..."] * (len(value) > MAX_ITEMS_PER_CELL)]
        return f"[{', '.join(items)}]"
    return f"{value:.6g}" if isinstance(value, float) else str(value)
