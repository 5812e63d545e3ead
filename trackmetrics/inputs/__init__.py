"""From the arguments of an update to a batch that statistics can reduce."""
