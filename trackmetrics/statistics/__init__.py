"""Mergeable reductions of a batch, from which formulas compute the metrics."""
