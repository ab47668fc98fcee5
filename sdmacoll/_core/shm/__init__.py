"""Collectives on one node: the control block, the planners and their executor."""
