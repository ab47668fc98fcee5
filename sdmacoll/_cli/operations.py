"""The operations that the commands can time, by name."""

from collections.abc import Callable

from mpi4py import MPI

from . import exchanges, overlap, personalized, sums, workloads

OPERATIONS: dict[str, Callable[[MPI.Intracomm, int, workloads.Allocator], workloads.Workload]] = {
    "allgather": workloads.Allgather,
    "allgatherv": workloads.Allgatherv,
    "broadcast": workloads.Bcast,
    "barrier": workloads.Barrier,
    "allreduce": sums.Allreduce,
    "reduce": sums.Reduce,
    "reduce_scatter": sums.ReduceScatter,
    "reduce_scatter_block": sums.ReduceScatterBlock,
    "alltoall": personalized.Alltoall,
    "alltoallv": personalized.Alltoallv,
    "gather": personalized.Gather,
    "gatherv": personalized.Gatherv,
    "scatter": personalized.Scatter,
    "scatterv": personalized.Scatterv,
    "iallgather": workloads.Iallgather,
    "p2p": exchanges.Messages,
    "put_signal": exchanges.put_signal,
    "overlap": overlap.Overlap,
    "overlap_idle": overlap.IdleOverlap,
}
PAIRED = ("p2p", "put_signal")  # they need two ranks
