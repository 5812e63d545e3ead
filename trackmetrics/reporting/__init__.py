"""From statistics to tracker-neutral records: keys, the ledger, and the figures of an epoch."""
