"""The lower-case collectives, which move Python objects."""
