"""The operations that the commands can time, by name."""

from collections.abc import Callable

from mpi4py import MPI

from . import exchanges, overlap, workloads

OPERATIONS: dict[str, Callable[[MPI.Intracomm, int, workloads.Allocator], workloads.Workload]] = {
    "allgather": workloads.Allgather,
    "allgatherv": workloads.Allgatherv,
    "broadcast": workloads.Bcast,
    "barrier": workloads.Barrier,
    "iallgather": workloads.Iallgather,
    "p2p": exchanges.Messages,
    "put_signal": exchanges.put_signal,
    "overlap": overlap.Overlap,
    "overlap_idle": overlap.IdleOverlap,
}
PAIRED = ("p2p", "put_signal")  # they need two ranks
