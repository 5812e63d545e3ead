"""Keeps ``torch.compile`` from tracing the library, whose state and control flow do not belong in a graph."""

from collections.abc import Callable
from functools import wraps

import torch


def exclude_from_compilation[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Apply ``torch.compiler.disable`` only under compilation, since it imports the compiler, which takes seconds."""

    @wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        if torch.compiler.is_compiling():
            return torch.compiler.disable(function)(*args, **kwargs)
        return function(*args, **kwargs)

    return call
