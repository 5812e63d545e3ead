"""Append-only files that never end in a partial record."""

import io
from pathlib import Path


class AppendFile:
    """Opens `path` on demand, creating its directory. An empty file first gets `header`."""

    def __init__(self, path: Path, header: bytes = b"") -> None:
        self.path, self._name, self._header = path, str(path), header
        self._stream: io.FileIO | None = None
        self._size = 0

    def append(self, data: bytes) -> None:
        """Pass all of `data` to the operating system, normally in one system call, or raise and write none of it."""
        stream = self._stream or self._open()
        if not self._size:
            data = self._header + data
        try:
            written = stream.write(data)
            while written < len(data):
                written += stream.write(data[written:])
        except BaseException:
            self._stream = None
            with stream:
                stream.truncate(self._size)
            raise
        self._size += written

    def _open(self) -> io.FileIO:
        try:
            self._stream = io.FileIO(self._name, "a")
        except FileNotFoundError:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self._stream = io.FileIO(self._name, "a")
        self._size = self._stream.tell()
        return self._stream

    def close(self) -> None:
        """Release the file descriptor. The next `append` opens the file again."""
        stream, self._stream = self._stream, None
        if stream:
            stream.close()

    __del__ = close
