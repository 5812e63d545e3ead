"""What is inferred from the statistics beyond the metrics: curves, confidence intervals and comparisons."""
