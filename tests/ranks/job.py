"""Real processes on loopback, which run the functions that they are sent."""

import multiprocessing
import multiprocessing.connection
import os
import pickle
import sys
import tempfile
import time
import traceback
import warnings
from datetime import timedelta

TIMEOUT = 180

# Ranks are forked from a server process that has imported torch once, and has none of the test process's threads.
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["pytest", "torch", "torchmetrics", "trackmetrics", "tests.helpers"])


class Job:
    """`size` processes in a default process group of `backend`. With ``backend=None`` they create their own."""

    def __init__(self, size, backend="gloo"):
        self.size, self.closed, self._directory = size, False, tempfile.TemporaryDirectory()
        self._pipes, self._processes = [], []
        for rank in range(size):
            pipe, child_pipe = _context.Pipe()
            process = _context.Process(target=_serve, args=(rank, size, backend, self._directory.name, child_pipe))
            process.start()
            child_pipe.close()
            self._pipes.append(pipe)
            self._processes.append(process)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.close()

    def run(self, function, *arguments):
        """Return each rank's ``function(rank, size, *arguments)``, or ``None`` for a rank that exits.

        An unexpected `RuntimeWarning` fails the call.
        """
        for pipe in self._pipes:
            pipe.send((function, arguments))
        deadline, results = time.monotonic() + TIMEOUT, {}
        try:
            while pending := [pipe for pipe in self._pipes if pipe not in results]:
                ready = multiprocessing.connection.wait(pending, deadline - time.monotonic())
                if not ready:
                    raise TimeoutError(f"ranks {list(map(self._pipes.index, pending))} took more than {TIMEOUT} s")
                for pipe in ready:
                    results[pipe] = self._receive_result(self._pipes.index(pipe))
        except BaseException:
            self.close()
            raise
        return [results[pipe] for pipe in self._pipes]

    def close(self):
        self.closed = True
        for process in self._processes:
            process.kill()
            process.join()
        self._directory.cleanup()

    def _receive_result(self, rank):
        try:
            error, result = pickle.loads(self._pipes[rank].recv_bytes())
        except EOFError:
            self._processes[rank].join()
            error, result = self._processes[rank].exitcode, None
        assert not error, f"rank {rank} failed:\n{error}"
        return result


def _serve(rank, size, backend, directory, pipe):
    import torch.distributed as dist

    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    if backend:
        dist.init_process_group(backend, f"file://{directory}/store", timedelta(seconds=TIMEOUT), size, rank)
    while True:
        function, arguments = pipe.recv()
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("error", RuntimeWarning)
                reply = None, function(rank, size, *arguments)
        except BaseException:
            reply = traceback.format_exc(), None
        pipe.send_bytes(pickle.dumps(reply))
