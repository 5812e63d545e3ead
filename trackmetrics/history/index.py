"""An index of a ledger's phases, attempts and epochs, built without parsing the entries inside an epoch.

A *span* is one task's entries between two resets. A *pass* is the part of a span that has one phase and epoch number.
An *attempt* is the set of containers that logged one training run in one phase, including its resumes.
"""

import dataclasses
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from trackmetrics.formats.json_fields import JsonObject
from trackmetrics.formats.ledger import (
    BOUNDARY_FILTER,
    MATCH_ALL,
    BestValue,
    DamagedLine,
    Entry,
    LedgerReader,
    SearchFilter,
    UnsupportedVersionError,
    create_span_filter,
    decode_entry,
)

MAX_FILTERED_SPANS = 8  # With more, searching for each costs more than parsing every entry.
MAX_DAMAGED_LINES = 3

type TaskKey = tuple[str, tuple[str, ...]]  # The writer and the task's path.
type MetricKey = tuple[str, ...]


class SpanKey(NamedTuple):
    writer: str
    path: tuple[str, ...]
    reset_index: int


@dataclass(slots=True)
class Pass:
    span: SpanKey
    phase: str | None
    epoch: int
    last_id: int = 0
    has_data: bool = False


@dataclass
class Attempt:
    """`entries` holds the indexed entries in the order of writing, and `epochs` the passes with data by number."""

    entries: list[Entry] = field(default_factory=list)
    epochs: dict[int, list[Pass]] = field(default_factory=dict)
    max_epoch: int = -1

    def collect_best_values(self) -> dict[str, BestValue]:
        return {key: best for entry in self.entries if entry.best for key, best in entry.best.items()}


def get_span_key(entry: Entry) -> SpanKey:
    return SpanKey(entry.writer, entry.path, entry.reset_index)


class LedgerIndex:
    """Holds the entries at the boundaries of spans and at the end of each file, without their statistics.

    Attributes:
        attempts: By phase, oldest first.
        task_entries: The indexed entries of each task, by id and in that order.
        specs: The description of each task's metrics.
    """

    def __init__(self, read: LedgerReader) -> None:
        self._read = read
        self.damaged_lines: list[DamagedLine] = []
        self.task_entries: dict[TaskKey, dict[int, Entry]] = {}
        self.specs: dict[TaskKey, JsonObject] = {}
        self._writer_metric_keys: dict[str, set[MetricKey]] = {}
        self.attempts: dict[str | None, list[Attempt]] = {}
        entries = {(entry.writer, entry.id): self._strip(entry) for entry in self._decode(BOUNDARY_FILTER)}
        entries_by_phase: dict[str | None, list[Entry]] = {}
        for entry in sorted(entries.values(), key=lambda entry: entry.id):
            self.task_entries.setdefault((entry.writer, entry.path), {})[entry.id] = entry
            entries_by_phase.setdefault(entry.phase, []).append(entry)
        for phase, phase_entries in entries_by_phase.items():
            self.attempts[phase] = self._group_attempts(phase_entries)

    def _decode(self, search: SearchFilter) -> Iterator[Entry]:
        for line in self._read(search):
            if not isinstance(line, DamagedLine):
                try:
                    yield decode_entry(line)
                    continue
                except UnsupportedVersionError:
                    raise
                except (ValueError, RecursionError) as error:
                    line = DamagedLine(line.location, str(error))
            if len(self.damaged_lines) < MAX_DAMAGED_LINES and line not in self.damaged_lines:
                self.damaged_lines.append(line)

    def _strip(self, entry: Entry) -> Entry:
        """Drop the statistics, but keep whether there are any."""
        spec = entry.spec
        if spec is not None:
            self.specs.setdefault((entry.writer, entry.path), spec)
            self._writer_metric_keys.setdefault(entry.writer, set()).update(
                self.get_metric_keys(entry.writer, entry.path)
            )
            spec = {"process": spec["process"]}
        data, total = (values and dict.fromkeys(values) for values in (entry.data, entry.total))
        return dataclasses.replace(entry, data=data or {}, total=total, spec=spec)

    def get_metric_keys(self, writer: str, path: tuple[str, ...]) -> frozenset[MetricKey]:
        names = self.specs.get((writer, path), {}).get("metrics", ())
        return frozenset((*path, name) if name else path for name in names)

    def _group_attempts(self, entries: list[Entry]) -> list[Attempt]:
        # Within a process, the resumed containers go first, so that stateless ones beside them join their attempt.
        writers_by_process: dict[str, dict[str, list[Entry]]] = {}
        processes: dict[str, str] = {}
        for entry in entries:
            process = processes[entry.writer] = entry.spec["process"] if entry.spec else processes.get(entry.writer, "")
            writers_by_process.setdefault(process, {}).setdefault(entry.writer, []).append(entry)
        attempts: list[Attempt] = []
        writer_attempts: dict[str, Attempt] = {}
        for writers in writers_by_process.values():
            current: Attempt | None = None
            process_keys: set[MetricKey] = set()  # What this process has logged to `current`.
            for writer in sorted(writers, key=lambda writer: writer not in writer_attempts):
                first, keys = writers[writer][0], self._writer_metric_keys.get(writer, set())
                attempt = writer_attempts.get(writer)
                if attempt is None and current and process_keys.isdisjoint(keys):
                    attempt = current
                elif attempt is None and attempts:
                    latest = current or attempts[-1]
                    continues = first.continues or first.epoch > latest.max_epoch
                    attempt = latest if continues or (not current and self._runs_beside(first, latest)) else None
                if attempt is None:
                    attempts.append(attempt := Attempt())
                if attempt is not current:
                    current, process_keys = attempt, set()
                process_keys |= keys
                writer_attempts[writer] = attempt
                attempt.entries += writers[writer]
                attempt.max_epoch = max(attempt.max_epoch, *(entry.epoch for entry in writers[writer]))
        for attempt in attempts:
            attempt.entries.sort(key=lambda entry: entry.id)
            self._collect_passes(attempt)
        return sorted(attempts, key=lambda attempt: attempt.entries[-1].id)

    def _runs_beside(self, first: Entry, attempt: Attempt) -> bool:
        """Whether the container that starts with `first` logs other metrics while `attempt` is still being written."""
        keys = self._writer_metric_keys
        return any(entry.id > first.id for entry in attempt.entries) and all(
            keys.get(first.writer, set()).isdisjoint(keys.get(writer, ()))
            for writer in {entry.writer for entry in attempt.entries}
        )

    def _collect_passes(self, attempt: Attempt) -> None:
        """Fill `attempt.epochs`, ordered by the time at which each was last written."""
        passes: dict[tuple[SpanKey, int], Pass] = {}
        for entry in attempt.entries:
            key = get_span_key(entry), entry.epoch
            found = passes[key] = passes.pop(key, Pass(key[0], entry.phase, entry.epoch))
            is_linked = entry.opens or entry.previous_id in self.task_entries[entry.writer, entry.path]
            found.last_id = entry.id
            found.has_data = found.has_data or bool(entry.data or entry.total) or not is_linked
        epochs: dict[int, list[Pass]] = {}
        for found in passes.values():
            epochs[found.epoch] = epochs.pop(found.epoch, [])
            epochs[found.epoch].append(found)
        attempt.epochs = {epoch: found for epoch, found in epochs.items() if any(one.has_data for one in found)}

    def load_spans(self, spans: Collection[SpanKey]) -> dict[SpanKey, dict[int, Entry]]:
        """Read all entries of `spans`, each by id."""
        writers, reset_indices = {span.writer for span in spans}, {span.reset_index for span in spans}
        is_selective = len(writers) + len(reset_indices) <= MAX_FILTERED_SPANS
        loaded: dict[SpanKey, dict[int, Entry]] = {span: {} for span in spans}
        for entry in self._decode(create_span_filter(writers, reset_indices) if is_selective else MATCH_ALL):
            if (span_entries := loaded.get(get_span_key(entry))) is not None:
                span_entries[entry.id] = entry
        return loaded

    def describe_damage(self) -> str:
        return "".join(f" Damaged: {line}." for line in self.damaged_lines)
