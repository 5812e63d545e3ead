"""Tells whether another process on this host is logging the same metrics to the same destination.

A claim is a POSIX lock on one byte of an empty file that all of a user's processes share. So it needs no descriptor of
its own, a fork does not inherit it, and it ends with its process.
"""

import functools
import hashlib
import os
import sys
import tempfile
import weakref
from collections.abc import Hashable
from contextlib import suppress
lazy import fcntl


class Claim:
    """It is held until it is freed."""


_claims: weakref.WeakValueDictionary[tuple[int, int], Claim] = weakref.WeakValueDictionary()


def acquire_claim(key: Hashable) -> Claim | None:
    """Return this process's claim on `key`, or `None` if another process holds one. Without locks, it succeeds."""
    offset = int.from_bytes(hashlib.sha256(ascii(key).encode()).digest()[:7])
    if claim := _claims.get((os.getpid(), offset)):
        return claim
    claim = Claim()
    if sys.platform != "win32":
        with suppress(OSError):
            try:
                fcntl.lockf(_open_lock_file(), fcntl.LOCK_EX | fcntl.LOCK_NB, 1, offset)
            except BlockingIOError:
                return None
            weakref.finalize(claim, _release_lock, os.getpid(), offset)
    _claims[os.getpid(), offset] = claim
    return claim


def _release_lock(process_id: int, offset: int) -> None:
    if process_id == os.getpid():
        with suppress(OSError):
            fcntl.lockf(_open_lock_file(), fcntl.LOCK_UN, 1, offset)


@functools.cache
def _open_lock_file() -> int:
    path = os.path.join(tempfile.gettempdir(), f"trackmetrics-{os.getuid()}.lock")
    return os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
