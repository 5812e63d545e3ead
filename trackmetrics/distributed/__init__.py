"""The exchange of statistics between the ranks of a ``torch.distributed`` job."""
