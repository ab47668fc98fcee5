"""Hierarchical algorithms, as rounds of messages. They are pure, and machine-checked."""
