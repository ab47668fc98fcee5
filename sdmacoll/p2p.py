"""Check and time a ping-pong: ``mpirun -np 2 python -m sdmacoll.p2p [BYTES]``."""

from ._cli.launch import launch

if __name__ == "__main__":
    launch("p2p", "p2p")
