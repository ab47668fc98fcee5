"""The GPU runtimes, kernel loading, and the engines behind rings. Nothing here uses MPI."""
