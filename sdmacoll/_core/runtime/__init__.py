"""Teams of ranks, waiting, progress and requests."""
