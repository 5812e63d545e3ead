"""A connection between ranks that is opened on demand, names the ranks that it waits for, and survives a timeout."""

import threading
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass

import torch.distributed as dist

from trackmetrics.distributed.connection import Connection, PeerError
from trackmetrics.distributed.rendezvous import CONNECT_SEQUENCE, Failure, Rendezvous

_MAX_SECONDS_BEFORE_WARNING = 60.0
_WATCHDOG_INTERVAL = 0.1
_STORE_TIMEOUT = 2.0  # For diagnostics only: the store may be behind the link that failed.
_ADVICE = (
    "bat, avg, bounds, log_to and sync() must be called on every rank, in the same order. The usual cause is a read "
    "under `if rank == 0:`; read on all ranks and print on one, or pass distributed=False"
)


@dataclass(slots=True)
class _PendingCall:
    sequence: int
    start_time: float
    timeout: float
    is_marked: bool = False
    has_warned: bool = False


class Channel:
    """Runs one operation at a time, from any thread, among the global ranks in `members`.

    A timeout closes the connection. The ranks that were waiting raise, and the ranks that were late retry on a new
    connection, so a job that catches the error can go on.
    """

    def __init__(self, store: dist.Store, members: tuple[int, ...], global_rank: int) -> None:
        self._members, self._rank = members, members.index(global_rank)
        self._rendezvous = Rendezvous(store, self._rank, len(members))
        self._connection: Connection | None = None
        self._sequence = CONNECT_SEQUENCE
        self._pending_call: _PendingCall | None = None
        self._lock, self._closed = threading.Lock(), threading.Event()
        # Gloo's point-to-point operations cannot be polled, and a wait that expires closes the group.
        threading.Thread(target=self._run_watchdog, name="trackmetrics-watchdog", daemon=True).start()

    def close(self) -> None:
        """Release the sockets and the store at once. A store that stays alive breaks the next process group."""
        self._closed.set()
        self._connection = None
        del self._rendezvous

    def run[Result](self, operation: Callable[[Connection], Result], timeout: float) -> Result:
        with self._lock:
            while True:
                start_time, cause = time.monotonic(), ""
                try:
                    connection = self._connection or self._connect(timeout)
                    if isinstance(connection, Connection):
                        connection.set_timeout(timeout)
                        self._sequence += 1
                        self._pending_call = _PendingCall(self._sequence, time.monotonic(), timeout)
                        return operation(connection)
                    failure = connection
                except PeerError as error:
                    cause = str(error.__cause__ or "")  # The exception itself would keep the sockets open.
                    failure = self._diagnose_failure(error.peer, is_timeout=time.monotonic() - start_time >= timeout)
                except BaseException:
                    self._diagnose_failure(None, is_timeout=True)  # Peers must not pair with the remaining messages.
                    self._disconnect()
                    raise
                finally:
                    self._pending_call = None
                is_late = self._rank in failure.missing_ranks or self._sequence > failure.sequence
                self._disconnect()
                if not (failure.is_timeout and is_late):
                    message = self._describe_failure(failure, time.monotonic() - start_time)
                    raise RuntimeError(message) from (ConnectionError(cause) if cause else None)

    def _connect(self, timeout: float) -> Connection | Failure:
        self._pending_call = _PendingCall(CONNECT_SEQUENCE, time.monotonic(), timeout, is_marked=True)
        for remaining_seconds in _poll_until_timeout(timeout):
            outcome = _call_store(self._rendezvous.poll_connect, remaining_seconds + _STORE_TIMEOUT)
            if outcome is not False:
                break
        else:
            outcome = _call_store(self._rendezvous.cancel_connect)
        if outcome is None:
            raise PeerError(None)
        if isinstance(outcome, Failure):
            return outcome
        self._connection = Connection(self._rendezvous.get_generation_store(), self._rank, len(self._members), timeout)
        return self._connection

    def _disconnect(self) -> None:
        if self._connection is not None:
            self._connection.close()
        self._connection, self._sequence = None, CONNECT_SEQUENCE
        self._rendezvous.start_next_generation()

    def _diagnose_failure(self, peer: int | None, is_timeout: bool) -> Failure:
        """Return the failure that the first rank to notice recorded, or this rank's own if the store is unreachable."""
        rendezvous, sequence = self._rendezvous, self._sequence
        own_failure = Failure(sequence, is_timeout, [], peer)

        def agree_on_failure() -> Failure:
            if is_timeout:
                if sequence == CONNECT_SEQUENCE:
                    rendezvous.cancel_connect()
                return rendezvous.record_failure(Failure(sequence, True, rendezvous.find_missing_ranks(sequence), peer))
            # A peer that times out closes its sockets before it can record why.
            for _ in _poll_until_timeout(_STORE_TIMEOUT):
                if recorded_failure := rendezvous.get_failure():
                    return recorded_failure
            return rendezvous.record_failure(own_failure)

        return _call_store(agree_on_failure, _STORE_TIMEOUT * (1 if is_timeout else 2)) or own_failure

    def _describe_failure(self, failure: Failure, elapsed_seconds: float) -> str:
        if failure.missing_ranks:
            return self._describe_wait(failure.missing_ranks, elapsed_seconds)
        peer = "the other ranks" if failure.peer is None else f"ranks {[self._members[failure.peer]]}"
        problem = f"has waited {elapsed_seconds:.0f} s for" if failure.is_timeout else "lost the connection to"
        return (
            f"rank {self._members[self._rank]} {problem} {peer} while reading metrics: a process has exited or the "
            f"network is down. Between hosts, check GLOO_SOCKET_IFNAME. {_ADVICE}"
        )

    def _describe_wait(self, missing_ranks: list[int], elapsed_seconds: float) -> str:
        return (
            f"rank {self._members[self._rank]} has waited {elapsed_seconds:.0f} s for ranks "
            f"{[self._members[rank] for rank in missing_ranks]} to read metrics. {_ADVICE}"
        )

    def _run_watchdog(self) -> None:
        while not self._closed.wait(_WATCHDOG_INTERVAL):
            if (call := self._pending_call) is not None:
                # The waiting thread reports an unreachable store, and a warning filter of "error" has no caller here.
                with suppress(RuntimeError, OSError, RuntimeWarning):
                    self._report_wait(call)

    def _report_wait(self, call: _PendingCall) -> None:
        elapsed_seconds = time.monotonic() - call.start_time
        if not call.is_marked and elapsed_seconds >= min(1.0, call.timeout / 16):
            call.is_marked = True
            self._rendezvous.mark_waiting(call.sequence)
        if not call.has_warned and elapsed_seconds >= min(_MAX_SECONDS_BEFORE_WARNING, call.timeout / 2):
            call.has_warned = True
            if missing_ranks := self._rendezvous.find_missing_ranks(call.sequence):
                warnings.warn(self._describe_wait(missing_ranks, elapsed_seconds), RuntimeWarning, stacklevel=1)


def _poll_until_timeout(timeout: float) -> Iterator[float]:
    """Yield the remaining seconds, with exponential backoff."""
    deadline, interval = time.monotonic() + timeout, 0.001
    while (remaining_seconds := deadline - time.monotonic()) > 0:
        yield remaining_seconds
        time.sleep(interval)
        interval = min(2 * interval, 0.05)


def _call_store[Result](function: Callable[[], Result], timeout: float = _STORE_TIMEOUT) -> Result | None:
    """Return the result of `function`, or ``None`` if the store fails or does not answer within `timeout` seconds."""
    results: list[Result] = []

    def call_function() -> None:
        with suppress(RuntimeError, OSError):
            results.append(function())

    thread = threading.Thread(target=call_function, name="trackmetrics-store", daemon=True)
    thread.start()
    thread.join(timeout)
    return results[0] if results else None
