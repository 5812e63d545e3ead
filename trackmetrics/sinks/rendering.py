"""The PNG of a figure, rendered once however many sinks need it."""

import hashlib
import os
import pickle
import threading
from collections.abc import Callable, Iterable, Iterator
from functools import cache

from trackmetrics.delivery.lifecycle import is_unawaited_worker
from trackmetrics.delivery.sink import Sink, warn_of_error
from trackmetrics.records import Curves, Figure, Heatmap, Histogram, Image
from trackmetrics.sinks.drawing_process import DrawingProcess
lazy from trackmetrics.sinks.drawing import draw_figure

MAX_CACHED_IMAGES = 64
_cache: dict[bytes, bytes] = {}
_locks: dict[int, threading.Lock] = {}  # By process id, since a fork may inherit a held lock.


@cache
def _get_process(parent_id: int) -> DrawingProcess:
    return DrawingProcess()


def render_png(figure: Heatmap | Curves | Histogram | Image) -> bytes:
    """A worker thread has a child process draw, unless a flush waits for it: then there is no training to slow down."""
    if isinstance(figure, Image):
        return figure.png
    key = hashlib.sha256(pickle.dumps(figure)).digest()  # The record as a key would keep its arrays alive.
    with _locks.setdefault(os.getpid(), threading.Lock()):
        if key not in _cache:
            if len(_cache) == MAX_CACHED_IMAGES:
                del _cache[next(iter(_cache))]
            png = _get_process(os.getpid()).draw(figure) if is_unawaited_worker() else None
            _cache[key] = png or draw_figure(figure)
        return _cache[key]


def convert_figures[F: Figure, T](sink: Sink, figures: Iterable[F], convert: Callable[[F], T]) -> Iterator[T]:
    """Apply `convert` to each figure. One that is invalid gives a warning, and only an I/O error causes a retry."""
    for figure in figures:
        try:
            yield convert(figure)
        except Exception as error:
            if isinstance(error, OSError) and error.errno:
                raise
            warn_of_error(sink, error, f"The figure {figure.key!r}")
