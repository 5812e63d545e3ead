"""Another version of trackmetrics as a contender in the same run."""

import io
import subprocess
import sys
import tarfile
import tempfile
from contextlib import contextmanager
from pathlib import Path

BASELINE_HELP = "a git commit, or a directory that contains a trackmetrics package, to time as one more contender"


class Baseline:
    """The package at `source`, which is a directory or a commit of this repository."""

    def __init__(self, source):
        self._modules = {}
        if Path(source, "trackmetrics").is_dir():
            self.directory = str(Path(source).resolve())
            return
        self._temporary_directory = tempfile.TemporaryDirectory()
        self.directory = self._temporary_directory.name
        archive = subprocess.check_output(["git", "archive", source, "trackmetrics"], cwd=Path(__file__).parents[1])
        with tarfile.open(fileobj=io.BytesIO(archive)) as files:
            files.extractall(self.directory, filter="data")

    @contextmanager
    def activate(self):
        """Make imports of `trackmetrics`, lazy ones included, resolve to the baseline."""
        current_modules = pop_modules("trackmetrics")
        sys.modules.update(self._modules)
        sys.path.insert(0, self.directory)
        try:
            yield
        finally:
            sys.path.remove(self.directory)
            self._modules = pop_modules("trackmetrics")
            sys.modules.update(current_modules)


def pop_modules(package):
    """Remove `package` and its submodules from `sys.modules`, and return them by name."""
    return {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] == package}
