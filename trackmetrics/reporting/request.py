"""The first half of `log_to`: validates its arguments and resolves its sinks."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from trackmetrics.backends import copy_to_host, find_device
from trackmetrics.delivery.sink import Sink
from trackmetrics.functional.options import validate_option
from trackmetrics.sinks.registry import check, resolve
from trackmetrics.state.accumulator import ViewName
from trackmetrics.statistics.means import convert_to_value

VIEW_NAMES = ("val", "bat", "window", "avg")
_SNAPSHOT_VIEWS: tuple[ViewName, ...] = ("val", "bat", "avg")


@dataclass(slots=True)
class LogRequest:
    """The validated arguments of a `log_to` call.

    Attributes:
        sinks: By the `repr` of their identity. Empty on the ranks that do not write.
        extra: Its values may be on an accelerator until `copy_to_host`.
        views: The requested views that a snapshot has. `has_window` is set if the window is requested too.
    """

    sinks: dict[str, Sink]
    step: int | None
    phase: str | None
    epoch: int | None
    epoch_end: bool
    figures: bool
    extra: dict[str, Any]
    views: Sequence[ViewName]
    has_window: bool
    intervals: bool = False

    @property
    def devices(self) -> list[torch.device]:
        return list(filter(None, map(find_device, self.extra.values())))

    def copy_to_host(self) -> None:
        if self.extra:
            self.extra = copy_to_host(self.extra)


def create_request(
    targets: Sequence[object],
    is_writer: bool,
    step: int | None,
    phase: str | None,
    epoch: int | None,
    epoch_end: bool,
    figures: bool,
    extra: Mapping[str, Any] | None,
    views: str | Iterable[str] | None,
    intervals: bool = False,
) -> LogRequest:
    """Raise for any invalid argument, on every rank, before a sink is resolved, which may start a tracker's run."""
    for target in targets:
        check(target)
    step, epoch = validate_option("step", step), validate_option("epoch", epoch)
    if not isinstance(phase, str | None) or not isinstance(extra, Mapping | None):
        raise TypeError(f"phase must be a string and extra a mapping of names to numbers, got {phase!r} and {extra!r}")
    extra_values = {
        str(name): convert_to_value(value, f"extra[{name!r}]")
        for name, value in (extra or {}).items()
        if value is not None
    }
    view_names = VIEW_NAMES if views is None else _validate_views(views)
    sinks = resolve_sinks(targets) if is_writer else {}
    snapshot_views = _SNAPSHOT_VIEWS if views is None else [name for name in _SNAPSHOT_VIEWS if name in view_names]
    has_window = "window" in view_names
    return LogRequest(
        sinks, step, phase, epoch, bool(epoch_end), figures, extra_values, snapshot_views, has_window, intervals
    )


def resolve_sinks(targets: Iterable[object]) -> dict[str, Sink]:
    """Return one sink for each destination, by the `repr` of its identity."""
    return {repr(sink.identity): sink for sink in map(resolve, targets) if sink is not None}


def _validate_views(views: object) -> Sequence[object]:
    names = list(views) if isinstance(views, Iterable) and not isinstance(views, str) else [views]
    if not all(name in VIEW_NAMES for name in names):
        raise ValueError(f"views must be one or several of {VIEW_NAMES}, got {views!r}")
    return names
