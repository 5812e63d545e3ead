"""Draws figures in a child process. A thread would hold the GIL, which training needs again after every operation."""

import atexit
import os
import pickle
import subprocess
import sys
from contextlib import suppress

lazy import matplotlib
lazy from matplotlib import font_manager

from trackmetrics.records import Plot
lazy from trackmetrics.sinks.drawing import draw_figure

# The child skips the packages' ``__init__``, and so imports NumPy and matplotlib but not torch.
_PROGRAM = """
import importlib.util, sys
sys.path[:] = sys.argv[1:]
for name in "trackmetrics", "trackmetrics.sinks":
    sys.modules[name] = importlib.util.module_from_spec(importlib.util.find_spec(name))
from trackmetrics.sinks.drawing_process import serve_requests
serve_requests()
"""


class DrawingProcess:
    """It starts at the first request, and ends with its parent. It is not thread-safe."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._parent_id = os.getpid()
        # The executable of a frozen application is that application.
        self._is_available = bool(sys.executable) and not getattr(sys, "frozen", False)
        atexit.register(self.close)

    def draw(self, figure: Plot) -> bytes | None:
        """Return the PNG data, or `None` if `figure` is invalid or the process has failed."""
        if not self._is_available:
            return None
        settings, fonts = {}, []
        if "matplotlib" in sys.modules:  # Otherwise the user has changed neither.
            settings = {name: matplotlib.rcParams[name] for name in matplotlib.rcParams if name != "backend"}
            fonts = font_manager.fontManager.ttflist
        try:
            process = self._process = self._process or _start_process()
            assert process.stdin and process.stdout
            process.stdin.write(pickle.dumps((figure, settings, fonts)))
            process.stdin.flush()
            return pickle.load(process.stdout)
        except Exception:
            self.close()
            return None

    def close(self) -> None:
        process, self._process, self._is_available = self._process, None, False
        if process and self._parent_id == os.getpid():
            with suppress(OSError), process:
                process.kill()


def _start_process() -> subprocess.Popen[bytes]:
    """In a session of its own, the process does not receive the terminal's Ctrl-C."""
    command = [sys.executable, "-P", "-c", _PROGRAM, *map(str, sys.path)]
    pipe = subprocess.PIPE
    return subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, start_new_session=True)


def serve_requests() -> None:
    """Answer `DrawingProcess.draw` until standard input is closed, which raises `EOFError`."""
    while True:
        figure, settings, fonts = pickle.load(sys.stdin.buffer)
        if fonts:
            font_manager.fontManager.ttflist = fonts
        png = None
        with suppress(Exception), matplotlib.rc_context(settings):
            png = draw_figure(figure)
        sys.stdout.buffer.write(pickle.dumps(png))
        sys.stdout.buffer.flush()
