"""The ways to move bytes, behind one contract."""
