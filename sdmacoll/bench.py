"""Compare with plain mpi4py over a range of sizes: ``mpirun -np N python -m sdmacoll.bench``."""

from ._cli.launch import launch

if __name__ == "__main__":
    launch("bench", "bench")
