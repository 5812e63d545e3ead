"""`replay`: an epoch's or a window's values, from a log alone."""

from typing import Any, Literal

from trackmetrics.analysis.epochs import Mode, find_best_epoch
from trackmetrics.functional.results import nest_results
from trackmetrics.history.evaluation import decode_segments, evaluate_groups, evaluate_sources
from trackmetrics.history.index import LedgerIndex
from trackmetrics.history.selection import Selector
from trackmetrics.sinks.sources import open_ledger


def replay(
    source: Any,
    *,
    phase: str | None = None,
    epoch: int | Literal["best"] = -1,
    steps: tuple[int, int] | None = None,
    attempt: int | None = None,
    by_group: bool = False,
    by: str | None = None,
    mode: Mode | None = None,
) -> Any:
    """Recompute `avg` from a log alone, including the reports that are still in its write-ahead log.

    Metrics of counts and moments come from the ledger, exactly. The others come from the entry that `epoch_end` wrote,
    and are absent without one, for a window and for a pool. An epoch that was never closed gives a warning.

    Args:
        source: A directory, a TensorBoard directory, an MLflow run or ``"mlflow:RUN_ID"``, or a W&B run, its offline
            directory or a run from ``wandb.Api()``. A list of sources is pooled.
        phase: As given to `log_to`. It may be omitted if there is only one.
        epoch: Its number. Negative numbers count back from the one that was logged last. ``"best"`` is the first
            complete epoch with the best value of `by`, in each source.
        steps: The first and last step of a window. It spans epochs, unless `epoch` is other than -1.
        attempt: Which of several independent runs in one log to read, counted from 0 or back from -1. By default it
            is the newest that has the epoch or the steps, with a warning if there are others.
        by_group: Return `by_group` in place of `avg`, for an epoch of up to 1,000 groups.
        by: The metric for ``epoch="best"``, such as ``"auroc"`` or ``"TASK/f1"``.
        mode: ``"max"`` or ``"min"``, to replace the direction of `by`, or for a metric that has none.

    Raises:
        LedgerGapError: If entries that the result depends on are missing.

    >>> metrics = binary_metrics()
    >>> metrics.update([0.9, 0.2], [1, 1])
    >>> metrics.log_to("runs/replayed", phase="val", epoch_end=True)
    >>> replay("runs/replayed", phase="val").acc
    0.5
    """
    sources = list(source) if isinstance(source, list | tuple) else [source]
    if not sources or (steps is not None and (len(steps) != 2 or steps[0] > steps[1])):
        raise ValueError(f"replay needs a source, and steps as (first, last); got {source!r} and {steps!r}")
    if isinstance(epoch, str) and epoch != "best":
        raise ValueError(f"epoch must be an integer or 'best', got {epoch!r}")
    if epoch != "best" and (by, mode) != (None, None):
        raise ValueError(f"by={by!r} and mode={mode!r} apply only to epoch='best', got epoch={epoch!r}")
    decoded = []
    for item in sources:
        selector = Selector(LedgerIndex(open_ledger(item)), phase, attempt)
        number = find_best_epoch(selector, by, mode) if epoch == "best" else epoch
        decoded.append(decode_segments(selector.select(number, steps)))
    return evaluate_groups(decoded) if by_group else nest_results(*evaluate_sources(decoded))
