"""The write-ahead log of one destination.

Each process appends to a session of its own, ``DIRECTORY/SESSION/OFFSET.wal``, where ``OFFSET`` is the byte offset of
the segment's first line. It holds ``SESSION/lock`` while it lives, so a session whose lock is free is an orphan.
``SESSION/committed`` holds the offset before which the lines are durable at the destination.
"""

import io
import shutil
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

lazy import filelock

from trackmetrics.delivery.files import AppendFile

DEFAULT_ROOT_NAME = "trackmetrics-undelivered"
SEGMENT_BYTES = 16 << 20
MAX_LOG_BYTES = MIN_FREE_BYTES = 1 << 30  # A log passes the first only while its disk keeps the second.
MAX_MEMORY_BYTES = 64 << 20
DISK_RETRY_SECONDS = 1.0


@dataclass(slots=True)
class _Segment:
    offset: int
    size: int
    file: AppendFile


class WriteAheadLog:
    """A queue of lines, addressed by byte offset. It is not thread-safe.

    Lines that cannot be written to disk stay in memory, after those on disk, and `disk_error` holds the reason.
    """

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.start_offset = self.end_offset = 0
        self.disk_error: OSError | None = None
        self._segments: list[_Segment] = []
        self._memory = bytearray()
        self._disk_retry_time = 0.0
        self._session: Path | None = None
        self._lock: filelock.BaseFileLock | None = None

    @property
    def size(self) -> int:
        return self.end_offset - self.start_offset

    def has_capacity(self) -> bool:
        if len(self._memory) >= MAX_MEMORY_BYTES:
            return False
        if self.size < MAX_LOG_BYTES or not self.directory.exists():
            return True
        return shutil.disk_usage(self.directory).free > MIN_FREE_BYTES

    def append(self, line: bytes) -> None:
        self._memory += line
        self.end_offset += len(line)
        if self.disk_error is None or time.monotonic() >= self._disk_retry_time:
            self.persist()

    def persist(self) -> None:
        """Try to move the lines in memory to disk."""
        if not self._memory:
            return
        try:
            if not self._segments or self._segments[-1].size >= SEGMENT_BYTES:
                self._add_segment()
            segment = self._segments[-1]
            segment.file.append(bytes(self._memory))
        except OSError as error:
            self.disk_error, self._disk_retry_time = error.with_traceback(None), time.monotonic() + DISK_RETRY_SECONDS
        else:
            segment.size += len(self._memory)
            self._memory.clear()
            self.disk_error = None

    def _add_segment(self) -> None:
        if self._session is None:
            session = self.directory / f"{time.time_ns()}-{uuid.uuid4().hex[:8]}"
            session.mkdir(parents=True)
            self._session = session
        self._lock = self._lock or _acquire_lock(self._session)
        if self._segments:
            self._segments[-1].file.close()
        offset = self.end_offset - len(self._memory)
        self._segments.append(_Segment(offset, 0, AppendFile(self._session / f"{offset:016d}.wal")))

    def read(self, offset: int, max_bytes: int) -> list[bytes]:
        """Return consecutive lines from `offset`: about `max_bytes` in total, and at least one if there is any."""
        for segment in self._segments:
            if offset < segment.offset + segment.size:
                try:
                    with segment.file.path.open("rb") as stream:
                        stream.seek(offset - segment.offset)
                        lines = stream.readlines(max_bytes)
                except FileNotFoundError:
                    lines = []
                if lines:
                    return lines
                # The file was deleted or truncated. One damaged line of the same size keeps later offsets valid.
                segment.file.close()
                self._session = self._lock = None
                self._add_segment()
                return [bytes(segment.offset + segment.size - offset)]
        start = offset - (self.end_offset - len(self._memory))
        end = self._memory.find(b"\n", start + max_bytes) + 1 or len(self._memory)
        return io.BytesIO(self._memory[start:end]).readlines()

    def iterate(self, offset: int) -> Iterator[bytes]:
        while offset < self.end_offset:
            for line in self.read(offset, 1 << 16):
                offset += len(line)
                yield line

    def truncate(self, offset: int) -> None:
        """Discard the lines before `offset`. An empty log leaves no file or directory."""
        if offset <= self.start_offset:
            return
        self.start_offset = offset
        del self._memory[: max(0, len(self._memory) - self.size)]
        with suppress(OSError):  # A stale file only causes a repeated delivery after a kill.
            while self._segments and self._segments[0].offset + self._segments[0].size <= offset:
                file = self._segments.pop(0).file
                file.close()
                file.path.unlink(missing_ok=True)
            if self._session and self._segments:
                (self._session / "committed").write_text(str(offset))
        if self._session and not self._segments:
            session, self._session = self._session, None
            self.close()
            _remove_session(session)

    def close(self) -> None:
        """Release the session, so that another process or sink can recover the remaining lines."""
        lock, self._lock = self._lock, None
        if lock:
            lock.release()


def _acquire_lock(session: Path) -> filelock.BaseFileLock:
    """Raise `filelock.Timeout`, an `OSError`, if the session is in use."""
    lock = filelock.FileLock(session / "lock", timeout=0, thread_local=False)
    lock.acquire()
    return lock


def _remove_session(session: Path) -> None:
    shutil.rmtree(session, ignore_errors=True)
    with suppress(OSError):  # They are removed only if empty.
        session.parent.rmdir()
        if session.parents[1].name == DEFAULT_ROOT_NAME:
            session.parents[1].rmdir()


def find_sessions(directory: Path) -> list[Path]:
    return sorted({file.parent for file in directory.glob("*/*.wal")})


def read_session(session: Path) -> Iterator[bytes]:
    """Yield the complete, uncommitted lines of `session`. Its owner may be running, and deleting segments."""
    committed_offset = 0
    with suppress(FileNotFoundError, ValueError):
        committed_offset = int((session / "committed").read_text())
    for file in sorted(session.glob("[0-9]*.wal")):
        with suppress(FileNotFoundError), file.open("rb") as stream:
            stream.seek(max(0, committed_offset - int(file.stem)))
            yield from (line for line in stream if line.endswith(b"\n"))


@contextmanager
def claim_orphans(directory: Path) -> Iterator[list[Path]]:
    """Lock the sessions that have no owner. Those still in the yielded list when the block completes are deleted."""
    sessions = []
    with ExitStack() as locks:
        for session in find_sessions(directory):
            with suppress(OSError):
                locks.callback(_acquire_lock(session).release)
                sessions.append(session)
        yield sessions
        for session in sessions:
            _remove_session(session)
