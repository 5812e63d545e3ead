"""The environment that a launcher gives to a framework's processes."""

import os
from contextlib import contextmanager
from unittest import mock

from accelerate.state import AcceleratorState, GradientState


@contextmanager
def set_launcher_environment(rank=0, size=1):
    """Set the variables of `rank`, and isolate Accelerate's process-wide state."""
    variables = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size}
    variables["MASTER_ADDR"] = "127.0.0.1"
    with mock.patch.dict(os.environ, {name: str(value) for name, value in variables.items() if size > 1}):
        try:
            yield
        finally:
            AcceleratorState._reset_state(True)
            GradientState._reset_state()
