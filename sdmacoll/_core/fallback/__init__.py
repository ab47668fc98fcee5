"""What MPI carries out, for communicators that our transports cannot serve."""
