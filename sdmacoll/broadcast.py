"""Check and time a broadcast: ``mpirun -np N python -m sdmacoll.broadcast [CHUNK]``."""

from ._cli.launch import launch

if __name__ == "__main__":
    launch("broadcast", "rounds")
