"""Gets reports to a sink despite failures and kills: a write-ahead log, and one loop that consumes it."""
