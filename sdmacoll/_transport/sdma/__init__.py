"""SDMA packets in rings, executed by an engine."""
