"""Answers queries about logs: one epoch, all epochs, or a comparison of runs."""
