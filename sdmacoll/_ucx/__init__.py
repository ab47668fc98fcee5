"""The one binding of UCX. It loads the library on first use, and never starts MPI."""
