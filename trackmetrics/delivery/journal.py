"""A record of the terms that were sent to a sink which cannot be read back. A resume retracts from it."""

import io
import json
import tempfile
import uuid
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from itertools import batched
from pathlib import Path
from typing import IO, NamedTuple

from trackmetrics.delivery.files import AppendFile
from trackmetrics.formats.json_fields import decode_number, encode_json
from trackmetrics.records import Number, TimestampedReport

MAX_REPORTS_IN_MEMORY = 10_000

type _Item = tuple[int, int, dict[str, Number]]  # The time, step and terms of a report.


class Term(NamedTuple):
    """One point of a ``terms/...`` key. `time` is in microseconds since 1970."""

    time: int
    step: int
    key: str
    value: Number


class TermJournal:
    """It is in memory and an anonymous file, until a checkpoint needs it to outlive the process.

    From then on it is the file ``terms-ID.jsonl``, with one ``[time, step, terms]`` per line.
    """

    def __init__(self) -> None:
        self._items: list[_Item] = []
        self._overflow: IO[bytes] | None = None
        self._file: AppendFile | None = None
        self._journal_id: str | None = None

    def append(self, report: TimestampedReport) -> None:
        if report.terms:
            self._items.append((report.time, report.step, report.terms))
            if self._file or not len(self._items) % MAX_REPORTS_IN_MEMORY:
                self._write_items()

    def _write_items(self) -> None:
        with suppress(OSError):  # The items stay in memory, and the next write includes them.
            if self._file:
                for items in batched(self._items.copy(), MAX_REPORTS_IN_MEMORY, strict=False):
                    self._file.append(_encode_items(items))
                    del self._items[: len(items)]
            else:
                self._overflow = self._overflow or tempfile.TemporaryFile()  # noqa: SIM115
                self._overflow.seek(0, io.SEEK_END)
                self._overflow.write(_encode_items(self._items))
                self._items.clear()

    def persist(self, directory: Path, journal_id: str | None = None) -> str:
        """Move to the file of `journal_id`, by default the current or a new one, in `directory`. Return its id."""
        journal_id = journal_id or self._journal_id or uuid.uuid4().hex
        if journal_id != self._journal_id:
            self._items = list(self._read_items())
            self.close()
            self._journal_id, self._file = journal_id, AppendFile(directory / f"terms-{journal_id}.jsonl")
        self._write_items()
        return journal_id

    def _read_items(self) -> Iterator[_Item]:
        if self._overflow:
            self._overflow.seek(0)
            yield from _decode_items(self._overflow)
        if self._file:
            with suppress(OSError), self._file.path.open("rb") as stream:
                yield from _decode_items(stream)
        yield from self._items

    def read_terms(self, keys: Collection[str]) -> Iterator[Term]:
        """Yield the points of `keys`. A report that was delivered again after a kill counts once."""
        times = set()
        for time, step, terms in self._read_items():
            if time not in times:
                times.add(time)
                yield from (Term(time, step, key, value) for key, value in terms.items() if key in keys)

    def close(self) -> None:
        overflow, self._overflow = self._overflow, None
        if overflow:
            overflow.close()

    __del__ = close


def _encode_items(items: Iterable[_Item]) -> bytes:
    """The newline comes first, so a line that a kill truncated does not damage the next."""
    return "".join(f"\n{encode_json(item)}" for item in items).encode()


def _decode_items(lines: Iterable[bytes]) -> Iterator[_Item]:
    for line in lines:
        with suppress(ValueError):
            match json.loads(line):
                case [int(time), int(step), dict(terms)]:
                    yield time, step, {key: decode_number(value) for key, value in terms.items()}
