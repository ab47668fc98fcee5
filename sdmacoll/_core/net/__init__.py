"""Collectives across nodes: the executor of a Schedule for host memory."""
