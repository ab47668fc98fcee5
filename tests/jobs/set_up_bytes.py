"""Prints what each further rank adds to the bytes that a rank receives in set-up."""

from mpi4py import MPI

import sdmacoll
from sdmacoll._base import mpi_bootstrap
from sdmacoll._base.mpi_bootstrap import MpiBootstrap, compressed

SIZE, gather, added = MPI.COMM_WORLD.size, MpiBootstrap._gather, []


def counting(boot, *arguments):
    records = gather(boot, *arguments)
    if boot.size == SIZE:  # the others are within a machine
        added.append(len(compressed(records)) - len(compressed(records[: SIZE // 2])))
    return records


MpiBootstrap._gather, mpi_bootstrap.MOST_UNCOMPRESSED = counting, 0
assert sdmacoll.Comm(MPI.COMM_WORLD).allgather(MPI.COMM_WORLD.rank) == list(range(SIZE))
if MPI.COMM_WORLD.rank == 0:
    print(f"{sum(added) / (SIZE // 2)} bytes for each rank, in {len(added)} exchanges")
