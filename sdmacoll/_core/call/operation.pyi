from enum import IntEnum

class Operation(IntEnum):
    BARRIER = 0
    BCAST = 1
    ALLGATHER = 2
    ALLGATHERV = 3
    NEW_WINDOW = 4
    NEW_COMMUNICATOR = 5
    DEVICE_CALL = 6
    MPI_REDUCTION = 7
    GATHER = 8
    SCATTER = 9
    ALLTOALL = 10
    GATHERV = 11
    SCATTERV = 12
    ALLTOALLV = 13
    REDUCE = 14
    ALLREDUCE = 15
    REDUCE_SCATTER = 16

class MemoryType(IntEnum):
    ON_HOST = ...
    ON_GPU = ...
    ON_GPU_NONBLOCKING = ...

class Route(IntEnum):
    EAGER = 0
    PUSH = 1
    PULL = 2
    SPLIT = 3
    STAGED = 4

def reduces(operation: int) -> bool: ...
