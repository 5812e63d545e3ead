"""What the adapters need of a container beyond its public methods."""

import copy
import weakref
from typing import Any

from trackmetrics.containers.base import Container
from trackmetrics.containers.log_calls import complete_deferred_calls
from trackmetrics.containers.reading import compute_reset_states, read_results, reset_tasks
from trackmetrics.state.batch_state import BatchState, RowFilter

_trained_containers: weakref.WeakSet[Container] = weakref.WeakSet()


def compute_scalar_averages(metrics: Container) -> dict[str, float]:
    """Collective: return `avg` by ``task/metric``, without the per-class results."""
    results = read_results(metrics._node, "avg")
    return {"/".join(path): float(value) for path, value in results.items() if not getattr(value, "ndim", 0)}


def discard_data(metrics: Container) -> None:
    """Reset `metrics`. Unlike after `reset`, data that was added since the last `log_to` is never logged."""
    complete_deferred_calls()
    reset_tasks(metrics._node, keeps_unlogged_data=False)


def save_state_without_data(metrics: Container) -> dict[str, Any]:
    """Collective: return the `state_dict` that `metrics` would have after `discard_data`, and leave it unchanged."""
    with metrics.sync()._node.lock():
        complete_deferred_calls()
        reset_states = compute_reset_states(metrics._node.walk().values(), keeps_unlogged_data=False)
        current_states = {node: node.state.accumulator.state for node in reset_states}
        try:
            for node, state in reset_states.items():
                node.state.accumulator.commit(state)
            return metrics.state_dict()
        finally:
            for node, state in current_states.items():
                node.state.accumulator.commit(state)


def set_row_filter(metrics: Container, row_filter: RowFilter | None) -> None:
    """Make each task of `metrics` keep only the rows ``row_filter(target)`` of its updates, or all of them."""
    for node in metrics._node.walk().values():
        if isinstance(node.state, BatchState):
            node.state.set_row_filter(row_filter)


def start_training_run(metrics: Container, state: dict[str, Any] | None) -> None:
    """Collective: resume from `state`, or start from step 0.

    A container that served an earlier run, as in a hyperparameter search, then becomes a new writer. Otherwise a sink
    that both runs share would carry the earlier best values over.
    """
    if state is not None:
        metrics.load_state_dict(state)
    elif metrics in _trained_containers:
        discard_data(metrics)
        metrics.load_state_dict(copy.deepcopy(metrics.sync()).state_dict())
    _trained_containers.add(metrics)
