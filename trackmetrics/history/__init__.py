"""Reads the ledger back: indexes it, selects entries and evaluates them."""
