"""What every container and meter can do."""

from collections.abc import Iterable, Mapping
from typing import Any, ClassVar, Self

from trackmetrics.backends import exclude_from_compilation
from trackmetrics.containers.checkpoint import load_state, merge_state, save_state
from trackmetrics.containers.display import FigureSet, create_figure_set, format_container_html
from trackmetrics.containers.evaluation import read_curves, read_intervals
from trackmetrics.containers.log_calls import complete_deferred_calls, log_container
from trackmetrics.containers.node import Node, report_invalid_batches
from trackmetrics.containers.reading import (
    ProgressFormatter,
    read_bounds,
    read_group_results,
    read_results,
    reset_tasks,
)
from trackmetrics.delivery.lifecycle import flush_briefly
from trackmetrics.functional.group_results import GroupResults
from trackmetrics.functional.results import Result, nest_results
from trackmetrics.inference.intervals import BootstrapOptions
from trackmetrics.reporting.request import create_request
from trackmetrics.state.task_state import LockSet


class Container:
    """The views, the logging and the state that all containers and meters share. They are thread-safe.

    What is marked collective must be called on every rank, in the same order. All else is local.
    """

    _fixed_options: ClassVar[frozenset[str]] = frozenset()

    def __init__(self, node: Node) -> None:
        vars(self).update(_node=node, _formatter=ProgressFormatter())
        self._node: Node
        self._formatter: ProgressFormatter

    def __setattr__(self, name: str, value: object) -> None:
        if name in self._fixed_options and type(self).__module__.startswith("trackmetrics."):
            remedy = "call set_sampler()" if name == "sampler" else f"make a new one with {name}={value!r}"
            raise AttributeError(f"assigning {name} would have no effect on this {type(self).__name__}; {remedy}")
        super().__setattr__(name, value)

    @exclude_from_compilation
    def value(self) -> Any:
        """Return the metrics of this rank's last update. NaN before the first."""
        return nest_results(read_results(self._node, "val"), self._node.is_bare)

    @exclude_from_compilation
    def batch(self) -> Any:
        """Collective: return the metrics of the last update of all ranks together."""
        return nest_results(read_results(self._node, "bat"), self._node.is_bare)

    @exclude_from_compilation
    def average(self) -> Any:
        """Collective: return the metrics of all data on all ranks since the last reset. NaN without data."""
        return nest_results(read_results(self._node, "avg"), self._node.is_bare)

    val, bat, avg = property(value), property(batch), property(average)

    @property
    def bounds(self) -> Result:
        """Collective: a ``(low, high)`` that contains the exact `avg`, for AUROC, AUPRC and FPR at recall."""
        return nest_results(read_bounds(self._node))

    def compute_curve(self, kind: str) -> Any:
        """Collective: return the curve of all data since the last reset, as float64 tensors by column.

        `kind` is ``"pr"`` for ``threshold``, ``precision`` and ``recall``, or ``"roc"`` for ``threshold``, ``fpr`` and
        ``tpr``. There is a row for each distinct score, or each bin of a sketch, from high to low, and a ROC curve
        starts with one for the origin. Several columns give a curve for each, by class name or else by index.
        """
        return read_curves(self._node, kind)

    def compute_intervals(
        self, level: float = 0.95, resample_count: int = 1000, seed: int = 0, *, names: Iterable[str] | None = None
    ) -> Any:
        """Collective: return a ``(low, high)`` percentile interval of each metric's `avg`, by a Poisson bootstrap.

        Samples are taken as independent, and each keeps its weight. Meters and means over tasks have no interval.

        Args:
            level: The confidence level.
            resample_count: The number of bootstrap replicates.
            seed: Equal seeds give equal intervals, on every rank. No global random state is used.
            names: The metrics to resample, by default all.

        Raises:
            ValueError: If a metric needs stored samples that this container does not have.
        """
        return read_intervals(self._node, names, BootstrapOptions(level, resample_count, seed))

    @property
    def by_group(self) -> GroupResults:
        """Collective: the `avg` of each id that `update` was given as `groups`. Its `counts` has their sizes."""
        return read_group_results(self._node)

    def sync(self) -> Self:
        """Collective: give every rank the data of all, so that any rank's `state_dict` holds the whole job."""
        with self._node.lock():
            report_invalid_batches(self._node.drain_and_synchronize("sync()", includes_last_batch=True))
        return self

    @exclude_from_compilation
    def reset(self) -> Self:
        """Start the next epoch. If this one was logged, the rest of its data goes out with the next `log_to`.

        Raises:
            ValueError: After the reset, if an accelerator left batches out of the epoch that no read has reported.
        """
        try:
            complete_deferred_calls()
        finally:
            reset_tasks(self._node)
        return self

    @exclude_from_compilation
    def log_to(
        self,
        *sinks: Any,
        step: int | None = None,
        phase: str | None = None,
        epoch: int | None = None,
        epoch_end: bool = False,
        figures: bool = True,
        extra: Mapping[str, Any] | None = None,
        views: str | Iterable[str] | None = None,
        intervals: bool = False,
    ) -> None:
        """Collective: log `val`, `bat`, `avg`, the terms of each ratio and the ledger. Only the first rank writes.

        It does not wait for an accelerator, except at `epoch_end`: such data is reported by a later call.

        Args:
            sinks: W&B or MLflow runs, TensorBoard writers, Lightning loggers, Accelerate trackers, directories, your
                own `Sink`, lists of these, or ``None``.
            step: Where the values go on the x axis. By default it counts updates and never goes back.
            phase: The first part of every key, such as ``"train"``.
            epoch: The number of this epoch. By default it counts resets from 0, or from the last number given.
            epoch_end: Also log the epoch's values, its figures and the run's summary.
            figures: Whether `epoch_end` makes figures and tables.
            extra: More numbers for this step, which are logged as the first rank gave them.
            views: Which of ``"val"``, ``"bat"``, ``"window"`` and ``"avg"`` to log. By default, all.
            intervals: Whether `epoch_end` adds the ends of `compute_intervals` to the summary, as ``low`` and ``high``.
        """
        targets = [one for sink in sinks for one in (sink if isinstance(sink, list | tuple) else (sink,))]
        is_writer = self._node.ranks.is_writer()
        log_container(
            self._node,
            create_request(targets, is_writer, step, phase, epoch, epoch_end, figures, extra, views, intervals),
        )

    def plot(self) -> FigureSet:
        """Collective: return the matplotlib figures of all data since the last reset, by name, and log nothing.

        They are those of ``log_to(..., epoch_end=True)``, such as ``"confusion_matrix"`` or ``"TASK/pr_curve"``.
        """
        return create_figure_set(self._node)

    def merge(self, other: Self) -> Self:
        """Add the data that `other`, which must measure the same, was given on this rank. `other` stays as it is."""
        if not isinstance(other, Container):
            raise TypeError(f"merge takes another container of the same metrics, got {type(other).__name__}")
        with LockSet(node.state for root in (self._node, other._node) for node in root.walk().values()):
            merge_state(self._node, other._node)
        return self

    def state_dict(self, local: bool = False) -> dict[str, Any]:
        """Return everything needed to resume, as data that ``torch.load(weights_only=True)`` reads.

        On several ranks, call `sync` first to save the whole job, or pass `local` and keep one file per rank.
        """
        with self._node.lock():
            complete_deferred_calls()
            flush_briefly()
            return save_state(self._node, local)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Resume from `state_dict`, on every rank. That of other metrics raises `ValueError` and changes nothing."""
        with self._node.lock():
            complete_deferred_calls()
            load_state(self._node, state_dict)
            self._formatter.clear()

    def __format__(self, spec: str) -> str:
        """Return ``name: val (avg)`` for each metric, with a line for each task, from what this rank knows."""
        return self._formatter.format(self._node, spec)

    def _repr_html_(self) -> str:
        return format_container_html(self._node, type(self).__name__)

    def __repr__(self) -> str:
        return f"{type(self).__name__}{tuple(self._node.plan.formulas)}"
