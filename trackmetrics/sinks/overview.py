"""Selects the scalars that TensorBoard and MLflow repeat under keys that sort first.

Both dashboards order their charts by key and have no stored layout, so a key is the only way onto the first screen.
"""

from functools import lru_cache

from trackmetrics.records import TimestampedReport

EPOCH_SECTION, LOSS_SECTION = "0_epoch", "1_loss"
MAX_EPOCH_CHARTS = 12  # For each report.
_LOSS_VIEWS = ("", "window", "bat", "val", "avg")  # In order of preference. A value of `extra` has no view.


def create_overview_scalars(report: TimestampedReport) -> dict[str, float]:
    """Return one loss as ``1_loss/NAME.PHASE``, and the epoch values as ``0_epoch/NAME.PHASE``."""
    scalars = report.scalars
    return {alias: scalars[key] for alias, key in _select_keys(report.phase, tuple(scalars))}


@lru_cache(maxsize=64)
def _select_keys(phase: str | None, keys: tuple[str, ...]) -> list[tuple[str, str]]:
    epoch_keys: dict[str, str] = {}
    losses = []
    for key in keys:
        path = key.removeprefix(f"{phase}/") if phase else key
        name, _, view = path.rpartition("/")
        if view == "epoch" and name:
            epoch_keys[name] = key
            continue
        if view not in _LOSS_VIEWS:
            name, view = path, ""
        if "loss" in name.rpartition("/")[2].lower():
            losses.append((_get_priority(name), _LOSS_VIEWS.index(view), name, key))
    # A closing call may repeat only `avg`, which does not belong on a chart of the steps' losses.
    losses = [loss for loss in losses if not (epoch_keys and _LOSS_VIEWS[loss[1]] == "avg")]
    selected = [(LOSS_SECTION, name, key) for *_, name, key in sorted(losses)[:1]]
    epoch_names = sorted(epoch_keys, key=_get_priority)[:MAX_EPOCH_CHARTS]
    selected += [(EPOCH_SECTION, name, epoch_keys[name]) for name in epoch_names]
    return [(f"{section}/{_format_chart_name(name, phase)}", key) for section, name, key in selected]


def _get_priority(name: str) -> tuple[bool, int, bool, str]:
    """Sort the total loss first, and the values of the whole model before those of tasks, classes and groups."""
    return name.lower() != "loss", name.count("/"), not name.startswith("aggregate/"), name


def _format_chart_name(name: str, phase: str | None) -> str:
    """A slash would start a section of its own in MLflow. Dots are doubled, so that distinct names stay distinct."""
    return (f"{name}/{phase}" if phase else name).replace(".", "..").replace("/", ".")
