"""UCX between machines, beside shared memory within each."""
