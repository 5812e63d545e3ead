"""Reads the transaction log that W&B keeps for a run, ``run-ID.wandb``: a LevelDB log with a 7-byte header."""

import json
import struct
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

lazy from wandb.proto.wandb_internal_pb2 import Record

from trackmetrics.formats.ledger import MATCH_ALL, SearchFilter

BLOCK_BYTES = 32768
HEADER_BYTES = 7
FULL, FIRST, MIDDLE, LAST = 1, 2, 3, 4  # The types of chunk.
RUN_FILE_PATTERN = "run-*.wandb"

type Row = dict[str, Any]


def find_run_files(file: Path) -> list[Path]:
    """Return one file for each time that the run of `file` was started or resumed, oldest first."""
    return sorted(path for directory in file.parents[1].glob("*run-*-*") if (path := directory / file.name).is_file())


def read_records(file: Path, search: SearchFilter = MATCH_ALL, first_block: int = 0) -> Iterator[Any]:
    """Yield the records that begin in or after `first_block`, up to the first damaged one."""
    return (Record.FromString(data) for _, data in search.select(enumerate(_read_payloads(file, first_block))))


def _read_payloads(file: Path, first_block: int) -> Iterator[bytes]:
    seeds = [zlib.crc32(bytes([chunk_type])) for chunk_type in range(256)]
    chunks: list[bytes] = []
    with file.open("rb") as stream:
        stream.seek(first_block * BLOCK_BYTES)
        position = 0 if first_block else HEADER_BYTES
        while block := stream.read(BLOCK_BYTES):
            while position + HEADER_BYTES <= len(block):
                checksum, length, chunk_type = struct.unpack_from("<IHB", block, position)
                position += HEADER_BYTES + length
                chunk = block[position - length : position]
                if zlib.crc32(chunk, seeds[chunk_type]) != checksum:
                    return
                if chunk_type == FULL:
                    yield chunk
                elif chunks or chunk_type == FIRST:
                    chunks.append(chunk)
                    if chunk_type == LAST:
                        yield b"".join(chunks)
                        chunks = []
            if len(block) < BLOCK_BYTES:
                return
            position = 0


def decode_row(record: Any, prefixes: tuple[str, ...] = ("",)) -> Row:
    """Return the history values of `record` whose keys start with one of `prefixes`."""
    items = ((item.key or ".".join(item.nested_key), item) for item in record.history.item)
    return {key: json.loads(item.value_json) for key, item in items if key.startswith(prefixes)}


def read_rows(files: Iterable[Path], prefixes: tuple[str, ...], search: SearchFilter) -> Iterator[tuple[str, Row]]:
    """Yield the location and the selected values of each history row."""
    for file in files:
        for record in read_records(file, search):
            if row := decode_row(record, prefixes):
                yield f"{file}, row {record.history.step.num}", row


def read_last_value(file: Path, key: str) -> Any:
    """Return the value of `key` in the last history row that has it, or `None`. It reads from the end of `file`."""
    block_count, window = file.stat().st_size // BLOCK_BYTES + 1, 2
    while True:
        records = read_records(file, SearchFilter(((key.encode(),),)), max(0, block_count - window))
        for record in reversed(list(records)):
            if row := decode_row(record, (key,)):
                return row[key]
        if window >= block_count:
            return None
        window *= 4


def has_exit_record(file: Path) -> bool:
    """Whether the run has finished. Only a few small records follow the exit record."""
    if not file.is_file():
        return False
    first_block = max(0, file.stat().st_size // BLOCK_BYTES - 8)
    return any(record.HasField("exit") for record in read_records(file, first_block=first_block))


def read_project(file: Path) -> str:
    return next((record.run.project for record in read_records(file) if record.HasField("run")), "")
