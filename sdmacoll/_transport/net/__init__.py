"""Between machines: UCX, or the job's own MPI."""
