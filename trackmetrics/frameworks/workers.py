"""Return a container's state from a forked or spawned worker to the process that launched it."""

import gc
import os
import tempfile
from collections.abc import Callable, Mapping
from typing import Any, Self

import torch

from trackmetrics.containers.base import Container
from trackmetrics.frameworks.operations import start_training_run


class WorkerStates:
    """Loads `states` into the containers of the process that unpickles it. They are keyed by their ``id`` there.

    The states go through a file, because a launcher reads its result queue only after the worker has exited, and a
    large result would block.
    """

    def __init__(self, states: Mapping[int, Mapping[str, Any]], is_training: bool) -> None:
        with tempfile.NamedTemporaryFile(prefix="trackmetrics-", suffix=".pt", delete=False) as file:
            torch.save(dict(states), file)
        self._arguments = file.name, is_training

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self  # The default would call __reduce__, and load the states in the worker.

    def __reduce__(self) -> tuple[Callable[[str, bool], None], tuple[str, bool]]:
        return _load_worker_states, self._arguments


def _load_worker_states(path: str, is_training: bool) -> None:
    states = torch.load(path, weights_only=True)
    os.remove(path)
    # A callback from configure_callbacks exists only in the worker, so nothing here has a list of its containers.
    for candidate in gc.get_objects():
        if id(candidate) in states and isinstance(candidate, Container):
            load_state = start_training_run if is_training else Container.load_state_dict
            load_state(candidate, states[id(candidate)])
