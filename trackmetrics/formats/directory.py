"""The directory format, version 2: a header line, then one report per line. See docs/trackers.md."""

import json
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path

from trackmetrics.formats.json_fields import JsonObject, encode_json, get_field, get_strings
from trackmetrics.formats.ledger import MATCH_ALL, DamagedLine, LedgerLine, SearchFilter
from trackmetrics.formats.report import decode_report, encode_report
from trackmetrics.records import TimestampedReport

RECORDS_FILE = "records.jsonl"
VERSION = 2
READABLE_VERSIONS = (1, 2)  # Version 2 adds optional fields to figures.
_HEADER_TEMPLATE = b'{"format":"trackmetrics","version":%d}\n'
HEADER = _HEADER_TEMPLATE % VERSION
READ_BUFFER_BYTES = 1 << 20


def encode_line(report: TimestampedReport, figures: list[JsonObject]) -> bytes:
    return encode_json(encode_report(report, figures)).encode() + b"\n"


def find_record_files(directory: Path) -> list[Path]:
    """Return the records files of `directory` and of its subdirectories, ordered by their first report."""
    return sorted([*directory.glob(RECORDS_FILE), *directory.glob(f"*/{RECORDS_FILE}")], key=_read_first_time)


def _read_first_time(file: Path) -> int:
    return next(read_times(file), 0)


def read_times(file: Path) -> Iterator[int]:
    """Yield the ``time`` of each undamaged report."""
    times = read_lines(file, lambda fields: get_field(fields, "time", int))
    return (time for _, time in times if not isinstance(time, DamagedLine))


def read_reports(file: Path) -> Iterator[TimestampedReport | DamagedLine]:
    decode = partial(decode_report, read_image=partial(read_image, file.parent))
    return (report for _, report in read_lines(file, decode))


def read_image(directory: Path, name: str) -> bytes:
    path = (directory / name).resolve()
    if not path.is_relative_to(directory.resolve()) or not path.is_file():
        raise ValueError(f"the image {name!r} is missing or outside {directory}")
    return path.read_bytes()


def read_ledger(files: Iterable[Path], search: SearchFilter = MATCH_ALL) -> Iterator[LedgerLine | DamagedLine]:
    for file in files:
        for line_number, texts in read_lines(file, partial(get_strings, name="ledger"), search.escape()):
            if isinstance(texts, DamagedLine):
                yield texts
            else:
                yield from (LedgerLine(text, f"{file}, line {line_number}") for text in texts)


def read_lines[T](
    file: Path, decode: Callable[[JsonObject], T], search: SearchFilter = MATCH_ALL
) -> Iterator[tuple[int, T | DamagedLine]]:
    """Yield the line number and decoded content of each line. A last line that a crash truncated is skipped."""
    with file.open("rb", buffering=READ_BUFFER_BYTES) as stream:
        _validate_header(file, stream.readline())
        for line_number, line in search.select(enumerate(stream, 2)):
            try:
                yield line_number, decode(json.loads(line))
            except (ValueError, RecursionError) as error:
                if line.endswith(b"\n") and line.strip():
                    yield line_number, DamagedLine(f"{file}, line {line_number}", str(error))


def _validate_header(file: Path, line: bytes) -> None:
    headers = (_HEADER_TEMPLATE % version for version in READABLE_VERSIONS)
    if any(header.startswith(line.rstrip(b"\0")) for header in headers):  # A crash may truncate the first write.
        return
    try:
        fields = json.loads(line)
        name, version = get_field(fields, "format", str), get_field(fields, "version", int)
    except ValueError as error:
        raise ValueError(f"{file}, line 1: expected the header {HEADER.decode().strip()}, got {line[:80]!r}") from error
    if name != "trackmetrics" or version not in READABLE_VERSIONS:
        raise ValueError(
            f"{file}, line 1: the format is {name!r} version {version}, and this release reads 'trackmetrics' version "
            f"{' and '.join(map(str, READABLE_VERSIONS))}; upgrade trackmetrics"
        )
