"""Prove the GPU path on this machine: ``mpirun -np N python -m sdmacoll.selftest``."""

from ._cli.launch import launch

if __name__ == "__main__":
    launch("selftest", "selftest")
