"""Decides which entries a later process or resume has superseded. `reporting.retraction` does the same for terms."""

import itertools
from collections.abc import Iterable, Sequence

from trackmetrics.formats.ledger import Entry
from trackmetrics.history.index import get_span_key


def remove_superseded(entries: Iterable[Entry], epoch: int | None) -> list[Entry]:
    """All `entries` have the same phase and metrics. `epoch` is the only epoch that is read, if there is one."""
    sessions: list[_Session] = []
    visible: list[Entry] = []
    for session_entries in _split_sessions(entries):
        sessions.append(session := _Session(session_entries, sessions, visible))
        if epoch is None or not session.has_restarts or epoch <= max(entry.epoch for entry in session_entries):
            visible = session.remove_superseded(visible)
        visible += session.steps
    return visible


def _split_sessions(entries: Iterable[Entry]) -> Iterable[list[Entry]]:
    sessions: dict[tuple[str, int], list[Entry]] = {}
    writer_states: dict[str, tuple[tuple[str, int], int]] = {}
    for entry in sorted(entries, key=lambda entry: entry.id):
        key, reset_index = writer_states.get(entry.writer, (("", 0), -1))
        if entry.spec:
            # Version 1 has no `resumes`, but the total or a repeated start of a span implies it.
            is_implied = entry.total is not None or (entry.opens and entry.reset_index <= reset_index)
            if entry.resumes or (entry.version == 1 and is_implied):
                key = entry.spec["process"], entry.id
            elif key[0] != entry.spec["process"]:
                key = entry.spec["process"], 0
        writer_states[entry.writer] = key, entry.reset_index
        sessions.setdefault(key, []).append(entry)
    return sessions.values()


class _Session:
    """The entries of one process or resume, oldest first.

    Attributes:
        tail: The rest of the checkpoint's epoch, which a reset closed. `steps` are the other entries.
        has_restarts: Its steps, or those of the history that it continues, restart. See `Series.is_restart`.
    """

    def __init__(self, entries: list[Entry], earlier: Sequence[_Session], visible: Sequence[Entry]) -> None:
        tail_length = next((index for index, entry in enumerate(entries) if entry.closes != {}), len(entries))
        self.tail, self.steps = entries[:tail_length], entries[tail_length:]
        self._start = start = entries[0]
        self._first = first = (self.steps or entries)[0]
        self._last_step = max(entry.step for entry in entries)
        checkpoint_id = start.previous_id or 0
        if parent := next((one for one in reversed(earlier) if one._start.id <= checkpoint_id), None):
            inherited = [entry for entry in parent.steps if entry.id <= checkpoint_id]
            ancestors = parent._ancestors + parent.tail + inherited
            self._inherits_restarts: bool = parent._inherits_restarts or _has_decreasing_step(inherited)
        else:  # A new process, or the checkpoint of a rank that does not write, has no link.
            end = start.epoch, start.step + (not (start.opens or start.data))
            ancestors = [entry for entry in visible if (entry.epoch, entry.step) < end]
            self._inherits_restarts = _has_decreasing_step(ancestors)
        self._ancestors: list[Entry] = ancestors
        self._repeats_ancestors = False
        if self.steps and ancestors:
            last = (self.tail or ancestors)[-1]
            spans_epochs = not self._inherits_restarts and last.epoch > ancestors[0].epoch
            if first.step < last.step and first.epoch > last.epoch and not spans_epochs:
                self._inherits_restarts = True
            else:
                is_same_pass = bool(self.tail) and first.step == last.step and first.epoch <= last.epoch
                self._repeats_ancestors = first.step < last.step or is_same_pass
        self.has_restarts = self._inherits_restarts or _has_decreasing_step(self.steps)

    def remove_superseded(self, entries: list[Entry]) -> list[Entry]:
        """Return those of the earlier `entries` and of `tail` that remain."""
        ancestor_ids = set(map(id, self._ancestors + self.tail))
        return [entry for entry in entries + self.tail if not self._supersedes(entry, id(entry) in ancestor_ids)]

    def _supersedes(self, entry: Entry, is_ancestor: bool) -> bool:
        first = self._first
        if is_ancestor:
            if not self._repeats_ancestors or entry.step < first.step:
                return False
            return entry.epoch >= first.epoch if self._inherits_restarts else entry.step <= self._last_step
        if self.has_restarts:
            return True
        if entry.step > self._last_step:
            return False
        is_in_resumed_span = not self._start.opens and get_span_key(entry) == get_span_key(self._start)
        return is_in_resumed_span or (bool(self.steps) and entry.step >= first.step)


def _has_decreasing_step(entries: Iterable[Entry]) -> bool:
    return any(later.step < earlier.step for earlier, later in itertools.pairwise(entries))
