"""The collective methods, and the choice of who carries each call out."""
