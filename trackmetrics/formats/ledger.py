"""Ledger entries: one line of strict JSON for each task and call. See docs/ledger.md."""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from trackmetrics.formats.json_fields import JsonObject, decode_number, encode_json, get_field, get_strings

VERSION = 2
READABLE_VERSIONS = (1, 2)


class BestValue(NamedTuple):
    value: float
    epoch: int
    step: int


@dataclass(slots=True)
class Entry:
    """`data`, `total` and `closes` hold encoded values, which only a plan can validate (see `formats.values`)."""

    id: int
    previous_id: int | None
    writer: str
    path: tuple[str, ...]
    reset_index: int
    phase: str | None
    epoch: int
    step: int
    data: JsonObject
    opens: bool = False
    resumes: bool = False
    continues: bool = False
    total: JsonObject | None = None
    spec: JsonObject | None = None
    closes: JsonObject | None = None
    best: dict[str, BestValue] | None = None
    summary_keys: Sequence[str] | None = None
    version: int = VERSION
    location: str = ""


class UnsupportedVersionError(ValueError):
    """An entry was written by a newer release."""


class LedgerLine(NamedTuple):
    """The text of an entry, and its location for error messages."""

    text: str
    location: str


class DamagedLine(NamedTuple):
    """Stored data that cannot be decoded."""

    location: str
    reason: str

    def __str__(self) -> str:
        return f"{self.location}: {self.reason}"


class SearchFilter(NamedTuple):
    """Lets a reader skip stored chunks (lines, events, rows) without parsing them.

    A chunk matches if it contains at least one substring of every group.
    """

    groups: tuple[tuple[bytes, ...], ...] = ()

    def escape(self) -> SearchFilter:
        """Return the filter for chunks that hold entries as JSON strings. It also matches zeroed disk blocks."""
        groups = ((*(text.replace(b'"', b'\\"') for text in group), b"\0") for group in self.groups)
        return SearchFilter(tuple(groups))

    def select(self, chunks: Iterable[tuple[int, bytes]]) -> Iterator[tuple[int, bytes]]:
        """Yield the ``(index, chunk)`` pairs that match, and always the last two, which show where the log ends."""
        skipped = earlier_skipped = None
        for item in chunks:
            chunk = item[1]
            for group in self.groups:
                for text in group:
                    if text in chunk:
                        break
                else:
                    earlier_skipped, skipped = skipped, item
                    break
            else:
                earlier_skipped, skipped = skipped, None
                yield item
        yield from filter(None, (earlier_skipped, skipped))


MATCH_ALL = SearchFilter()

type LedgerReader = Callable[[SearchFilter], Iterator[LedgerLine | DamagedLine]]

# Matches the entries that start or end an epoch, a resume or a change of the epoch number.
BOUNDARY_FILTER = SearchFilter(((b'spec"', b'closes"'),))


def create_span_filter(writers: Iterable[str], reset_indices: Iterable[int]) -> SearchFilter:
    """Match at least the entries that have one of `writers` and one of `reset_indices`, also if reformatted."""
    spans = (*(b'span":%d,' % index for index in reset_indices), b'span": ')
    return SearchFilter((spans, tuple(json.dumps(writer)[1:-1].encode() for writer in writers)))


def encode_entry(entry: Entry) -> str:
    fields: JsonObject = {
        "version": VERSION,
        "id": entry.id,
        "previous": entry.previous_id,
        "writer": entry.writer,
        "path": entry.path,
        "span": entry.reset_index,
        "phase": entry.phase,
        "epoch": entry.epoch,
        "step": entry.step,
        "data": entry.data,
    }
    if entry.spec is not None or entry.closes is not None:
        flags = {"opens": entry.opens, "resumes": entry.resumes, "continues": entry.continues}
        objects = {"total": entry.total, "spec": entry.spec, "closes": entry.closes, "best": entry.best}
        fields |= {name: True for name, flag in flags.items() if flag}
        fields |= {name: value for name, value in objects.items() if value is not None}
        if entry.summary_keys is not None:
            fields["summary"] = entry.summary_keys
    return encode_json(fields)


def decode_entry(line: LedgerLine) -> Entry:
    """Raise `ValueError` unless `line` is a valid entry."""
    fields = json.loads(line.text)
    if (version := get_field(fields, "version", int)) not in READABLE_VERSIONS:
        raise UnsupportedVersionError(
            f"{line.location}: the ledger has version {version}, and this release reads {READABLE_VERSIONS}; "
            "upgrade trackmetrics"
        )
    entry = Entry(
        id=get_field(fields, "id", int),
        previous_id=get_field(fields, "previous", int, None),
        writer=get_field(fields, "writer", str),
        path=tuple(get_strings(fields, "path")),
        reset_index=get_field(fields, "span", int),
        phase=get_field(fields, "phase", str, None),
        epoch=get_field(fields, "epoch", int),
        step=get_field(fields, "step", int),
        data=get_field(fields, "data", dict),
        version=version,
        location=line.location,
    )
    if entry.previous_id is not None and entry.previous_id >= entry.id:
        raise ValueError(f"field 'previous' must be less than 'id', got {entry.previous_id} and {entry.id}")
    if "spec" in fields or "closes" in fields:
        _decode_boundary_fields(fields, entry)
    return entry


def _decode_boundary_fields(fields: JsonObject, entry: Entry) -> None:
    entry.opens, entry.resumes, entry.continues = (
        bool(get_field(fields, name, bool, None)) for name in ("opens", "resumes", "continues")
    )
    entry.total, entry.spec, entry.closes = (
        get_field(fields, name, dict, None) for name in ("total", "spec", "closes")
    )
    if entry.spec is not None:
        get_field(entry.spec, "metrics", dict)
        get_field(entry.spec, "process", str)
        get_field(entry.spec, "bare", bool)
        get_field(entry.spec, "aggregate", list, None)
    if best := get_field(fields, "best", dict, None):
        entry.best = {key: decode_best_value(value) for key, value in best.items()}
    if "summary" in fields:
        entry.summary_keys = get_strings(fields, "summary")


def decode_best_value(fields: object) -> BestValue:
    match fields:
        case [value, int(epoch), int(step)]:
            return BestValue(decode_number(value), epoch, step)
    raise ValueError(f"a best value must be [value, epoch, step], got {fields!r}")
