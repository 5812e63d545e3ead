"""The error for a framework that is not installed."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def require_extra(extra: str, package: str) -> Iterator[None]:
    """Wrap the imports of `package`, so that its absence names the `extra` that installs it."""
    try:
        yield
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] != package:
            raise
        raise ModuleNotFoundError(
            f"trackmetrics.frameworks.{extra} requires {package}. Install it with: pip install 'trackmetrics[{extra}]'",
            name=package,
        ) from None
