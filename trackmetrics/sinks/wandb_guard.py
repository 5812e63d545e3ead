"""Shares a W&B run's history between the user's calls and ours, without loss on either side.

A run has one step counter, and W&B discards a row whose ``step=`` is below it. The guard sees every call to the run's
`log`, so it knows the counter and the open row:

- While the user passes ``step=``, our values join the open row if they overwrite nothing, which leaves the counter
  alone. Otherwise each report is one committed row.
- A row of the user's whose ``step=`` has fallen below the counter is logged without it, and its keys are charted
  against `USER_AXIS`, which holds the step that the user gave.

No value depends on which row it ends up in, so writers that the guard cannot see (TensorBoard sync, other processes)
lose nothing either.
"""

import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from trackmetrics.sinks.wandb_files import Row

USER_AXIS = "trackmetrics/user_step"
LEDGER_PREFIX = "trackmetrics/ledger/"
# Of ledger text. Escaping can double it, and the server drops a row above 10,383,360 bytes.
MAX_ROW_CHARACTERS = 2_000_000


class RowGuard:
    """Replaces ``run._log``, which `run.log` and `wandb.log` call even through a reference that was taken earlier."""

    def __init__(self, run: Any) -> None:
        run.define_metric(USER_AXIS, hidden=True, summary="none")  # This raises if the run has finished.
        self.lock = threading.RLock()
        self._before_user_row: Callable[[], None] | None = None
        self._run, self._log = run, run._log
        self._is_shared = run.settings.mode == "shared"  # That mode has no counter, and ignores ``step=``.
        self._counter = 0 if self._is_shared else run.step
        self._open_keys: set[str] = set()  # Our keys in the open row that must not be overwritten.
        self._open_axes: Row = {}
        self._open_entry_count = self._open_character_count = 0
        self._defined_entry_count = 0
        self._user_keys_on_axis: set[str] = set()
        self._has_user_values = self._is_own_call = False
        self._user_passes_step: bool | None = False if self._is_shared else None
        run._log = self

    @property
    def writes_own_rows(self) -> bool:
        """Whether it is known that the user passes no ``step=`` that our rows could overtake."""
        return self._user_passes_step is False

    def set_user_row_callback(self, callback: Callable[[], None]) -> None:
        """`callback` runs, with `lock` held, once the row for a user's call is open."""
        self._before_user_row = callback

    def __call__(self, data: Row, step: int | None = None, commit: bool | None = None) -> None:
        with self.lock:
            if self._is_own_call or not isinstance(data, Mapping):
                self._log(data, step, commit)
            elif step is None:
                self._user_passes_step = self._user_passes_step or False
                self._log_user_row(data, None, commit is not False, commit)
            elif step >= self._counter and not self._is_shared:
                self._user_passes_step = self._user_passes_step or not self._user_keys_on_axis
                if step > self._counter and self._open_axes:
                    self.commit_row()  # Under TensorBoard sync, W&B ignores ``step=`` and would keep the row open.
                if step > self._counter:
                    self._log({USER_AXIS: step}, step, False)
                    self._start_row(step)
                self._log_user_row({**data, USER_AXIS: step}, step, bool(commit), commit)
            else:
                self._move_to_user_axis(data, step)

    def _log_user_row(self, data: Row, step: int | None, closes_row: bool, commit: bool | None) -> None:
        if self._before_user_row:
            self._before_user_row()
        self._log(data, step, commit)
        self._has_user_values = True
        if closes_row:
            self._start_row(self._counter + 1)

    def _move_to_user_axis(self, data: Row, step: int) -> None:
        for key in _flatten_keys(data):
            if key not in self._user_keys_on_axis and key and "*" not in key:
                self._run.define_metric(key, step_metric=USER_AXIS)
                self._user_keys_on_axis.add(key)
        if self._has_user_values:
            self.commit_row()
        self._user_passes_step = False  # Joining rows no longer preserves anything.
        self._log_user_row({**data, USER_AXIS: step}, None, True, True)

    def _start_row(self, counter: int) -> None:
        self._counter, self._has_user_values = counter, False
        self._open_keys, self._open_axes = set(), {}
        self._open_entry_count = self._open_character_count = 0

    def commit_row(self) -> None:
        self._log({}, None, True)
        self._start_row(self._counter + 1)

    def fits_open_row(self, axes: Row, terms: Row, ledger_text: str) -> bool:
        return not self._open_axes or (
            self._open_keys.isdisjoint(terms)
            and all(self._open_axes.get(axis, step) == step for axis, step in axes.items())
            and self._open_character_count + len(ledger_text) <= MAX_ROW_CHARACTERS
        )

    def write(self, axes: Row, values: Row, terms: Row, ledger_text: str, *, keep_open: bool = False) -> None:
        """Log one report. `terms` are the values that must not be overwritten. The caller holds `lock`."""
        if not self.fits_open_row(axes, terms, ledger_text):
            self.commit_row()
            self._user_passes_step = self._user_passes_step or False
        row = {**axes, **values, **terms}
        if ledger_text:
            row[ledger_key := f"{LEDGER_PREFIX}{self._open_entry_count}"] = ledger_text
            if self._open_entry_count == self._defined_entry_count:
                self._run.define_metric(ledger_key, hidden=True, summary="none")
                self._defined_entry_count += 1
        if self._user_passes_step is None:
            row[USER_AXIS] = self._counter  # The open row may be one that the user logged before the guard existed.
        keep_open = keep_open or self._has_user_values or self._user_passes_step is not False
        self._is_own_call = True
        try:
            self._run.log(row, commit=not keep_open)
        finally:
            self._is_own_call = False
        if keep_open:
            self._open_keys.update(terms)
            self._open_axes |= axes
            self._open_entry_count += bool(ledger_text)
            self._open_character_count += len(ledger_text)
        else:
            self._start_row(self._counter + 1)


def install_guard(run: Any) -> RowGuard:
    return run._log if isinstance(run._log, RowGuard) else RowGuard(run)


def _flatten_keys(data: Mapping[str, Any], prefix: str = "") -> Iterator[str]:
    for key, value in data.items():
        if isinstance(value, Mapping):
            yield from _flatten_keys(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}"
