"""Selects the ledger entries that make up an epoch or a window of steps.

Each entry links to the one that its container wrote before. Following the links back from an epoch's last entry skips
the steps that a resume repeated, and a broken link shows that entries are missing.
"""

import itertools
import math
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from trackmetrics.formats.json_fields import JsonObject
from trackmetrics.formats.ledger import Entry
from trackmetrics.history.index import Attempt, LedgerIndex, MetricKey, Pass, SpanKey, TaskKey, get_span_key
from trackmetrics.history.supersession import remove_superseded

type LoadedSpans = dict[SpanKey, dict[int, Entry]]


class LedgerGapError(ValueError):
    """Entries that the result depends on are missing from the log."""


class NotLoggedError(ValueError):
    """The log has no such epoch or steps."""


class PartialEpochWarning(RuntimeWarning):
    """An epoch's values may not cover all of its data."""


class Segment(NamedTuple):
    """Entries of one span, whose statistics add up.

    Attributes:
        entries: Oldest first.
        is_whole: They cover the span from its start, and the first has either that start or the total so far.
        context: All entries of the span, which together decide whether its scores are logits.
    """

    span: SpanKey
    spec: JsonObject
    entries: list[Entry]
    is_whole: bool
    context: Sequence[Entry] = ()


@dataclass
class Selector:
    """Answers queries about one phase. `attempt_index` restricts them to one attempt."""

    index: LedgerIndex
    phase: str | None
    attempt_index: int | None = None

    def __post_init__(self) -> None:
        phases = self.index.attempts
        if self.phase is None and len(phases) == 1:
            (self.phase,) = phases
        if self.phase not in phases:
            known = f"its phases are {list(phases)}" if phases else "it has no ledger"
            raise ValueError(f"the log has nothing for phase={self.phase!r}; {known}.{self.index.describe_damage()}")
        self.attempts = [attempt for attempt in phases[self.phase] if attempt.epochs]
        if self.attempt_index is not None and not -len(self.attempts) <= self.attempt_index < len(self.attempts):
            raise ValueError(
                f"attempt={self.attempt_index}, but phase {self.phase!r} has {len(self.attempts)} attempts"
            )
        self._candidates = self.attempts if self.attempt_index is None else [self.attempts[self.attempt_index]]

    def get_attempt(self) -> Attempt:
        """Return the selected or the newest attempt."""
        return self._candidates[-1]

    def list_epochs(self) -> list[int]:
        """Return the epoch numbers of the selected or the newest attempt, from the least recently written."""
        return list(self._candidates[-1].epochs) if self._candidates else []

    def select(self, epoch: int, steps: Sequence[int] | None) -> list[Segment]:
        """The arguments are those of `replay`."""
        if steps is None:
            return self.select_epoch(self.find_passes(epoch))
        return self.select_window(steps[0], steps[1], None if epoch == -1 else epoch)

    def find_passes(self, epoch: int) -> list[Pass]:
        """Return the newest pass of each task in `epoch`. A negative `epoch` counts back from the newest."""
        attempt, epoch = self._find_epoch(epoch)
        self._warn_of_other_attempts(attempt)
        selected: list[Pass] = []
        metric_keys: set[MetricKey] = set()
        reset_indices: dict[str, int] = {}
        for found in reversed(attempt.epochs[epoch]):
            writer, path, reset_index = found.span
            keys = self.index.get_metric_keys(writer, path)
            if reset_indices.setdefault(writer, reset_index) == reset_index and metric_keys.isdisjoint(keys):
                selected.append(found)
                metric_keys |= keys
        return sorted(selected, key=lambda found: next(iter(self.index.task_entries[found.span[:2]])))

    def _find_epoch(self, epoch: int) -> tuple[Attempt, int]:
        numbers = self.list_epochs()
        if -len(numbers) <= epoch < 0:
            return self._candidates[-1], numbers[epoch]
        for attempt in reversed(self._candidates):
            if epoch in attempt.epochs:
                return attempt, epoch
        known = f"epochs {min(numbers)} to {max(numbers)}" if numbers else "no data"
        if numbers and min(numbers) < epoch < max(numbers):
            known += " except this one, which was not logged or whose entries are missing"
        damage = self.index.describe_damage()
        raise NotLoggedError(f"there is no epoch {epoch} in phase {self.phase!r}, which has {known}.{damage}")

    def _warn_of_other_attempts(self, attempt: Attempt) -> None:
        if self.attempt_index is None and len(self.attempts) > 1:
            number = next(number for number, other in enumerate(self.attempts) if other is attempt)
            warnings.warn(
                f"phase {self.phase!r} has {len(self.attempts)} attempts, and attempt {number} is read; "
                f"select another with attempt=0 to attempt={len(self.attempts) - 1}",
                RuntimeWarning,
                stacklevel=6,
            )

    def select_epoch(self, passes: Sequence[Pass], loaded: LoadedSpans | None = None) -> list[Segment]:
        """`passes` is the result of `find_passes`. `loaded` may hold their spans already."""
        loaded = loaded or self.index.load_spans([found.span for found in passes])
        segments = [self._follow_links(found, loaded[found.span]) for found in passes]
        if unclosed := [segment.entries[-1] for segment in segments if segment.entries[-1].closes is None]:
            phase = "" if self.phase is None else f" of phase {self.phase!r}"
            warnings.warn(
                f"epoch {unclosed[0].epoch}{phase} has no closing entry, so it may be partial; the log reaches step "
                f"{max(entry.step for entry in unclosed)}.{self.index.describe_damage()}",
                PartialEpochWarning,
                stacklevel=4,
            )
        return segments

    def _follow_links(self, found: Pass, entries: dict[int, Entry]) -> Segment:
        own = (entry for entry in entries.values() if (entry.phase, entry.epoch) == (found.phase, found.epoch))
        chain = [last := max(own, key=lambda entry: entry.id)]
        while not chain[-1].opens and chain[-1].total is None:
            if (previous := entries.get(chain[-1].previous_id or 0)) is None:
                older_ids = [other for other in entries if other < (chain[-1].previous_id or 0)]
                raise self._create_gap_error(entries[max(older_ids)] if older_ids else None, chain[-1])
            chain.append(previous)
        if last.closes is None:
            for older, newer in self._find_gaps(found.span[:2], entries):
                if older and older.id == last.id:
                    raise self._create_gap_error(older, newer)
        return Segment(found.span, self._get_spec(found.span, chain[-1]), chain[::-1], is_whole=True)

    def _find_gaps(self, task: TaskKey, loaded: dict[int, Entry]) -> Iterator[tuple[Entry | None, Entry]]:
        """Yield the entries on both sides of each broken link."""
        entries = self.index.task_entries[task] | loaded
        for older, entry in itertools.pairwise([None, *map(entries.get, sorted(entries))]):
            assert entry is not None
            # Of the spans that are not loaded, only the first and the last entry are known.
            starts_span = entry.opens or (older is not None and older.reset_index < entry.reset_index)
            is_checkable = starts_span or entry.id in loaded
            if is_checkable and entry.previous_id is not None and entry.previous_id not in entries:
                yield older, entry

    def _create_gap_error(self, older: Entry | None, newer: Entry) -> LedgerGapError:
        steps = f"between steps {older.step} and {newer.step}" if older else f"before step {newer.step}"
        return LedgerGapError(
            f"ledger entries are missing {steps} (phase {newer.phase!r}, epoch {newer.epoch}), so there is no exact "
            f"value.{self.index.describe_damage()} If logging was interrupted, push its write-ahead log; or choose "
            "steps= outside the gap"
        )

    def _get_spec(self, span: SpanKey, entry: Entry) -> JsonObject:
        if spec := entry.spec or self.index.specs.get(span[:2]):
            return spec
        raise LedgerGapError(
            f"the first entries of phase {self.phase!r}, which describe its metrics, are missing."
            f"{self.index.describe_damage()}"
        )

    def select_window(self, first_step: int, last_step: int, epoch: int | None) -> list[Segment]:
        """Return the entries in the inclusive range of steps, from the newest attempt that has any."""
        if epoch is not None:
            attempt, epoch = self._find_epoch(epoch)
        for candidate in reversed(self._candidates) if epoch is None else [attempt]:
            if segments := self._select_window_of(candidate, first_step, last_step, epoch):
                self._warn_of_other_attempts(candidate)
                return segments
        raise NotLoggedError(f"nothing was logged in phase {self.phase!r} in steps {(first_step, last_step)}")

    def _select_window_of(self, attempt: Attempt, first_step: int, last_step: int, epoch: int | None) -> list[Segment]:
        indexed: dict[SpanKey, list[Entry]] = {}
        for entry in attempt.entries:
            indexed.setdefault(get_span_key(entry), []).append(entry)
        loaded = self.index.load_spans(
            [
                span
                for span, entries in indexed.items()
                if (not entries[0].opens or min(entry.step for entry in entries) <= last_step)
                and (entries[-1].closes is None or max(entry.step for entry in entries) >= first_step)
                and epoch in (None, *(entry.epoch for entry in entries))
            ]
        )
        by_task: dict[TaskKey, dict[int, Entry]] = {span[:2]: {} for span in indexed}
        for span, entries in loaded.items():
            by_task[span[:2]] |= entries
        by_metrics: dict[frozenset[MetricKey], list[Entry]] = {}
        for task, entries in by_task.items():
            self._check_window(task, entries, first_step, last_step, epoch)
            known = (self.index.task_entries[task] | entries).values()
            own = by_metrics.setdefault(self.index.get_metric_keys(*task), [])
            own += (entry for entry in known if entry.phase == self.phase)
        selected: dict[SpanKey, list[Entry]] = {}
        for own in by_metrics.values():
            for entry in remove_superseded(own, epoch):
                span = get_span_key(entry)
                if span in loaded and first_step <= entry.step <= last_step and epoch in (None, entry.epoch):
                    selected.setdefault(span, []).append(entry)
        return [
            Segment(span, self._get_spec(span, entries[0]), entries, False, list(loaded[span].values()))
            for span, entries in selected.items()
        ]

    def _check_window(
        self, task: TaskKey, loaded: dict[int, Entry], first_step: int, last_step: int, epoch: int | None
    ) -> None:
        for older, newer in self._find_gaps(task, loaded):
            before = older.step if older else -math.inf
            margin = newer.step - before > 1  # With no step between the two, the lost entries were at one of them.
            overlaps = before + margin <= last_step and first_step <= newer.step - margin
            sides = [newer, older] if older else [newer]
            if overlaps and any(entry.phase == self.phase and epoch in (None, entry.epoch) for entry in sides):
                raise self._create_gap_error(older, newer)
