"""Check and time an allgather: ``mpirun -np N python -m sdmacoll.allgather [CHUNK]``."""

from ._cli.launch import launch

if __name__ == "__main__":
    launch("allgather", "rounds")
