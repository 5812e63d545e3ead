"""Writes and reads TensorBoard's event files. Its own code computes the checksums in Python, which is far slower."""

import os
import socket
import struct
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

lazy import fsspec
lazy import google_crc32c
lazy from google.protobuf.message import DecodeError
lazy from tensorboard.compat.proto.event_pb2 import Event

from trackmetrics.delivery.files import AppendFile
from trackmetrics.formats.ledger import MATCH_ALL, SearchFilter

EVENT_FILE_PATTERN = "*tfevents*"
MAX_EVENT_BYTES = 1 << 31  # The limit of protobuf. A greater length marks the end of the readable data.


def _compute_checksum(data: bytes) -> bytes:
    checksum = google_crc32c.value(data)
    return ((((checksum >> 15) | (checksum << 17)) + 0xA282EAD8) & 0xFFFFFFFF).to_bytes(4, "little")


def _frame_event(event: Any) -> bytes:
    data = event.SerializeToString()
    length = len(data).to_bytes(8, "little")
    return b"".join((length, _compute_checksum(length), data, _compute_checksum(data)))


class EventAppender:
    """Appends events synchronously to a new file in `directory`, and takes the role of a writer's ``event_writer``.

    Several readers follow only the last file by name, so the user's events and ours must share one file, which must
    sort directly after the one that the writer had opened. The process id keeps concurrent processes' files apart.
    """

    def __init__(self, directory: Path, event_class: Any, replaced: Any = None) -> None:
        self._directory, self._replaced, self._lock = directory, replaced, threading.Lock()
        names = [file.name for file in directory.glob("events.out.tfevents.*")]
        name = max(names, default=f"events.out.tfevents.{int(time.time()):010d}.{socket.gethostname()}")
        header = _frame_event(event_class(wall_time=time.time(), file_version="brain.Event:2"))
        self._file = AppendFile(directory / f"{name}.{os.getpid()}", header)
        self._flush_hook: Callable[[], None] = lambda: None

    def set_flush_hook(self, hook: Callable[[], None]) -> None:
        """`hook` adds the events that are still pending, before `flush` or `close` returns."""
        self._flush_hook = hook

    def add_event(self, event: Any) -> None:
        data = _frame_event(event)
        with self._lock:
            self._file.append(data)

    def get_logdir(self) -> str:
        return str(self._directory)

    def flush(self) -> None:
        self._flush_hook()
        if self._replaced:
            self._replaced.flush()

    def close(self) -> None:
        self._flush_hook()
        with self._lock:
            self._file.close()
        replaced, self._replaced = self._replaced, None
        if replaced:
            replaced.close()

    def reopen(self) -> None:
        """The next event opens the file."""


def find_event_files(directory: str) -> list[str]:
    """`directory` is a local path or a URL."""
    if "://" not in directory:
        return sorted(map(str, Path(directory).glob(EVENT_FILE_PATTERN)))
    file_system, path = fsspec.url_to_fs(directory)
    file_system.invalidate_cache()
    return sorted(map(file_system.unstrip_protocol, file_system.glob(f"{path}/{EVENT_FILE_PATTERN}")))


def read_events(
    files: Iterable[str | Path], search: SearchFilter = MATCH_ALL, event_class: Any = None
) -> Iterator[tuple[str, Any]]:
    """Yield the location and content of each complete, undamaged event, by default in TensorBoard's class."""
    for file in files:
        for index, frame in search.select(enumerate(_read_frames(str(file)), 1)):
            if _compute_checksum(data := frame[:-4]) == frame[-4:]:
                with suppress(DecodeError):
                    yield f"{file}, event {index}", (event_class or Event).FromString(data)


def _read_frames(file: str) -> Iterator[bytes]:
    """Yield the data of each event, followed by its checksum."""
    with fsspec.open(file, "rb") if "://" in file else open(file, "rb", buffering=1 << 20) as stream:
        while len(header := stream.read(12)) == 12:
            (length,) = struct.unpack("<Q4x", header)
            if length > 1 << 16 and (length > MAX_EVENT_BYTES or _compute_checksum(header[:8]) != header[8:]):
                return
            yield stream.read(length + 4)
