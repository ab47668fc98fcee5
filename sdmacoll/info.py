"""Show what is usable here, and why: ``mpirun -np N python -m sdmacoll.info``."""

from ._cli.launch import launch

if __name__ == "__main__":
    launch("info", "info")
