"""The collectives of Python objects."""
