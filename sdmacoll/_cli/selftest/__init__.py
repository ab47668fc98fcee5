"""The selftest command: proves the GPU path stage by stage, and writes a report."""

from .command import define, main

__all__ = ["define", "main"]
