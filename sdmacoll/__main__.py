"""Run an mpi4py program through sdmacoll: ``mpirun -np N python -m sdmacoll script.py``."""

from ._cli.run import main

if __name__ == "__main__":
    main()
