"""Nameless shared memory, and the processes that share it."""
