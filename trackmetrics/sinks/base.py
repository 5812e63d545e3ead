"""What the built-in sinks have in common beyond delivery: reading their ledger back."""

from trackmetrics.delivery.lifecycle import BuiltinSink
from trackmetrics.formats.ledger import LedgerReader


class TrackerSink(BuiltinSink):
    def open_ledger(self) -> LedgerReader:
        """Return a function that reads the entries at the destination. It can be called repeatedly."""
        return lambda search: iter(())

    def get_min_step_distance(self, step: int, key_count: int) -> int:
        """Return how many steps apart reports of `key_count` points must be at `step`, to stay within a quota."""
        return 0

    def has_terms_without_ledger(self) -> bool:
        """Whether the destination may hold terms although its ledger is empty."""
        return False
