"""Compare with plain mpi4py over a range of sizes: ``mpirun -np N python -m sdmacoll.bench``.

``python -m sdmacoll.bench echo`` times the asyncio endpoints, without MPI.
"""

import sys

from ._cli.launch import launch

if __name__ == "__main__":
    if sys.argv[1:2] == ["echo"]:
        from ._cli import echo

        echo.main(sys.argv[2:])
    else:
        launch("bench", "bench")
