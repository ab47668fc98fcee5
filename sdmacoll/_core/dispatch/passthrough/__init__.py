"""The calls that go to MPI's own collectives."""
