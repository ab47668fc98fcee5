"""The collectives that combine objects, in the order in which mpi4py applies an op.

That is a binomial tree over the ranks, ((x0 + x1) + (x2 + x3)) + x4, and recursive doubling for the
scans. With mpi4py.rc.fast_reduce off it is from left to right.
"""

cimport numpy as cnp
from libc.string cimport memcmp

from ...call.operation cimport ALLGATHER, ALLGATHERV, ALLREDUCE, ALLTOALLV, BARRIER, BCAST, GATHER
from .exchange cimport received_slot, sent_slot
from .slots cimport ARRAY, Head, bytes_used

import mpi4py
import numpy as np
from mpi4py import MPI

from ...._base.average import AVG
from ...call.explain import OBJECT_OPS

cnp.import_array()

cdef list OPS = [getattr(MPI, name, None) for name in OBJECT_OPS]
cdef object SUM = MPI.SUM
cdef int USERS = len(OPS) - 1
cdef bint uses_tree = mpi4py.rc.fast_reduce not in (False, "no")
# For whole arrays, with the kinds of dtype for which our kernels give NumPy's values.
cdef dict UFUNCS = {
    "SUM": (np.add, "iufc"), "PROD": (np.multiply, "iuf"), "BAND": (np.bitwise_and, "iu"),
    "BOR": (np.bitwise_or, "iu"), "BXOR": (np.bitwise_xor, "iu")}


cdef int number_of(op) except -1:
    cdef int number
    for number in range(USERS):
        if op is OPS[number]:
            return number
    if op is AVG:
        raise TypeError(
            "objects have no sdmacoll.AVG; use MPI.SUM and divide, or pass arrays to Allreduce")
    return OPS.index(op) if isinstance(op, MPI.Op) and op in OPS else USERS


cdef inline object combine(Exchange exchange, op, first, second):
    if exchange.failure is not None:
        return exchange.failure
    try:
        return first + second if op is SUM else op(first, second)
    except Exception as error:
        return exchange.fail(error, "apply the op")


cdef object combine_slots(Exchange exchange, op, int first, int count):
    """What the tree makes of those ranks' short objects."""
    cdef int left = 1
    if count == 1:
        return exchange.take(received_slot(exchange, first), None, False)
    while 2 * left < count:
        left *= 2
    return combine(exchange, op, combine_slots(exchange, op, first, left),
                   combine_slots(exchange, op, first + left, count - left))


cdef object combine_upwards(Exchange exchange, op, value):
    """Rank 0 ends with the result. `value` is a copy of this rank's object."""
    cdef int rank = exchange.rank, distance = 1
    while distance < exchange.size:
        if not uses_tree and rank:
            exchange.send(value, 0)
            break
        if uses_tree and rank & distance:
            exchange.send(value, rank - distance)
            break
        if rank + distance < exchange.size:
            value = combine(exchange, op, value, exchange.receive(rank + distance))
        distance = 2 * distance if uses_tree else distance + 1
    return value


cdef object reduce(Exchange exchange, obj, op, int root):
    value = exchange.copy_of(obj)
    exchange.open(GATHER, root)
    try:
        value = combine_upwards(exchange, op, value)
        if root and exchange.rank == 0:
            exchange.send(value, root)
        elif root and exchange.rank == root:
            value = exchange.receive(0)
    except BaseException as error:
        exchange.give_up(error)
        raise
    return value if exchange.rank == root else None


cdef object allreduce(Exchange exchange, obj, op):
    """A program's own op may have effects, or differ by rank, so no rank applies it for another."""
    cdef list pieces = exchange.put(obj, 0)
    cdef const Head* own = sent_slot(exchange, 0)
    cdef const Head* theirs
    cdef bint is_open_to_all = exchange.op != USERS and uses_tree
    cdef bint are_short = True, are_alike = True
    cdef int peer
    exchange.open(ALLGATHER if is_open_to_all else GATHER, 0)
    for peer in range(exchange.size * is_open_to_all):
        theirs = received_slot(exchange, peer)
        are_short &= not theirs.is_long
        are_alike = are_alike and own.is_long and memcmp(own, theirs, bytes_used(own)) == 0
    if is_open_to_all and are_short:
        return combine_slots(exchange, op, 0, exchange.size)
    try:
        if is_open_to_all and are_alike and own.kind == ARRAY:
            ufunc, kinds = UFUNCS.get(OBJECT_OPS[exchange.op], (None, ""))
            if obj.dtype.kind in kinds and obj.dtype.char != "g":
                return combine_arrays(exchange, obj, op, ufunc)
        value = combine_upwards(exchange, op, exchange.take(own, pieces, True))
        pieces = exchange.put(value, 0) if exchange.rank == 0 else None
        exchange.go_on(BCAST, None, exchange.sent, 0)
        pieces = exchange.broadcast_pieces(own, pieces, 0)
    except BaseException as error:
        exchange.give_up(error)
        raise
    return exchange.take(own, pieces, False)


cdef object combine_arrays(Exchange exchange, array, op, ufunc):
    """Where Allreduce's order is not the tree's, each rank combines a slice of all the arrays."""
    cdef int size = exchange.size, peer, distance = 1
    result = np.empty(array.shape, array.dtype)
    if array.dtype.kind in "iu" or size <= 2:
        exchange.go_on(ALLREDUCE, array, result, 0, op)
        return result
    starts = [array.size * peer // size for peer in range(size + 1)]
    counts = [starts[peer + 1] - starts[peer] for peer in range(size)]
    rows = np.empty((size, counts[exchange.rank]), array.dtype)
    exchange.go_on(ALLTOALLV, [array.reshape(-1), counts], rows.reshape(-1), 0)
    with np.errstate(all="ignore"):  # as in Allreduce
        while distance < size:
            for peer in range(0, size - distance, 2 * distance):
                ufunc(rows[peer], rows[peer + distance], out=rows[peer])
            distance *= 2
    exchange.go_on(ALLGATHERV, rows[0], [result.reshape(-1), counts], 0)
    return result


cdef object scan(Exchange exchange, obj, op, bint is_exclusive):
    value = exchange.copy_of(obj)
    exchange.open(BARRIER, 0)
    try:
        if uses_tree:
            return scan_by_doubling(exchange, value, op, is_exclusive)
        before = exchange.receive(exchange.rank - 1) if exchange.rank else None
        if exchange.rank:
            value = combine(exchange, op, before, value)
        if exchange.rank + 1 < exchange.size:
            exchange.send(value, exchange.rank + 1)
        return before if is_exclusive else value
    except BaseException as error:
        exchange.give_up(error)
        raise


cdef object scan_by_doubling(Exchange exchange, value, op, bint is_exclusive):
    """`group` is what the ranks that it has heard of come to, and `result` those before it."""
    cdef int rank = exchange.rank, distance = 1, peer
    cdef bint has_result = not is_exclusive
    group, result = value, value if has_result else None
    while distance < exchange.size:
        peer = rank ^ distance
        distance *= 2
        if peer >= exchange.size:
            continue
        if rank < peer:
            exchange.send(group, peer)
            group = combine(exchange, op, group, exchange.receive(peer))
            continue
        theirs = exchange.receive(peer)
        exchange.send(group, peer)
        group = combine(exchange, op, theirs, group)
        result = combine(exchange, op, theirs, result) if has_result else theirs
        has_result = True
    return result
