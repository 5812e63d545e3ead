"""Runs a function in a process that a test may kill or restrict.

The test process has threads, so it cannot fork safely, and a new interpreter takes seconds to import torch and the
trackers. One single-threaded server process imports them and forks each child.
"""

import functools
import importlib
import multiprocessing
import os
import signal
import time
import traceback
import warnings
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from typing import Any, NamedTuple

PRELOADED_MODULES = ("trackmetrics", "wandb", "mlflow.store.tracking.sqlalchemy_store", "torch.utils.tensorboard")


class ForkResult(NamedTuple):
    """`warnings` holds the messages of the `SinkWarning`s. A killed process has no value."""

    exit_code: int
    value: Any = None
    warnings: Any = None


def run_in_fork(function, *arguments):
    """Call the module-level `function` in a process that leads its own process group, and wait for its exit."""
    return _get_server().submit(_fork_with_environment, dict(os.environ), function, arguments).result()


@functools.cache
def _get_server():
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def _fork_with_environment(environment, function, arguments):
    os.environ.update(environment)
    for name in [name for name in os.environ if name not in environment or name == "WANDB_SERVICE"]:
        del os.environ[name]
    for name in PRELOADED_MODULES:
        importlib.import_module(name)
    return fork_and_wait(function, *arguments)


def fork_and_wait(function, *arguments):
    """Fork this process itself. Raise if `function` raises."""
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=_call_and_send, args=(sender, function, arguments))
    process.start()
    try:
        wait_until(lambda: receiver.poll() or not process.is_alive(), timeout=200)
        error, value, messages = receiver.recv() if receiver.poll() else (None, None, None)
        wait_until(lambda: not process.is_alive(), timeout=60)
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
    assert error is None, error
    return ForkResult(process.exitcode, value, messages)


def _call_and_send(sender, function, arguments):
    os.setsid()
    try:
        with warnings.catch_warnings(record=True, action="always") as caught:
            value = function(*arguments)
    except Exception:
        sender.send((traceback.format_exc(), None, None))
    else:
        sender.send((None, value, [str(item.message) for item in caught if item.category.__name__ == "SinkWarning"]))


def wait_until(condition, timeout):
    deadline = time.monotonic() + timeout
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"the condition did not hold within {timeout} s")
        time.sleep(0.01)
