"""From mpi4py's arguments for a collective to a checked Call and its buffers."""

cimport cython
cimport numpy as cnp

from .buffers cimport READ, UPDATE, WRITE, new_buffer, overlap, take
from .planner cimport ALLGATHER, ALLGATHERV, BCAST, ON_HOST, block_bytes, block_offset

from mpi4py import MPI

cnp.import_array()

cdef object IN_PLACE = MPI.IN_PLACE


cdef inline bint is_in_place(sendbuf) except -1:
    if isinstance(sendbuf, (list, tuple)):
        return len(sendbuf) > 1 and sendbuf[0] is IN_PLACE
    return sendbuf is IN_PLACE or sendbuf is None


cdef int refuse_conversion(sendbuf, wanted) except -1:
    """Bytes move unchanged, which would garble numbers of another byte order or time unit."""
    if cnp.PyArray_Check(sendbuf) and (sent := sendbuf.dtype) != wanted and (
            sent.kind == wanted.kind != "V" and sent.itemsize == wanted.itemsize):
        raise TypeError(
            f"sendbuf has dtype {sent} and recvbuf {wanted}, but nothing is converted on the way; "
            "use astype() first")
    return 0


@cython.final
cdef class Arguments:
    """A blocking call reuses its communicator's, and so allocates nothing."""

    cdef int read(self, Operation operation, sendbuf, recvbuf, int root) except -1:
        if operation != self.call.operation:
            self.recv.role = "buf" if operation == BCAST else "recvbuf"
        self.call.operation = operation
        self.call.root = self.call.total = self.call.largest = 0
        self.call.residence = ON_HOST
        self.call.packed = self.call.in_place = True
        if operation == ALLGATHER:
            self.take_allgather(sendbuf, recvbuf)
        elif operation == BCAST:
            self.take_bcast(recvbuf, root)
        elif operation == ALLGATHERV:
            self.take_allgatherv(sendbuf, recvbuf)
        return 0

    cdef int move_to_host(self) except -1:
        cdef bint is_source = self.call.operation == BCAST and self.call.root == self.call.rank
        self.recv.move_to_host(READ if is_source else UPDATE)
        if self.call.in_place:
            self.send.address = self.recv.address + block_offset(&self.call, self.call.rank)
            self.send.on_gpu = False
        return self.send.move_to_host(READ)

    cdef inline int take_bcast(self, buf, int root) except -1:
        if not 0 <= root < self.call.size:
            raise ValueError(
                f"root is {root}, but the communicator has ranks 0 to {self.call.size - 1}")
        take(self.recv, buf, READ if root == self.call.rank else WRITE, 1, True)
        self.call.root = root
        self.call.total = self.call.largest = self.recv.nbytes
        return self.take_own_block(IN_PLACE, True)

    cdef inline int take_allgather(self, sendbuf, recvbuf) except -1:
        cdef int size = self.call.size
        cdef bint in_place = is_in_place(sendbuf)
        if in_place:
            take(self.recv, recvbuf, UPDATE, size, False)
            self.call.largest = self.recv.entries(self.recv.itemsize, 0, size) * self.recv.itemsize
        else:
            take(self.send, sendbuf, READ, 1, False)
            take(self.recv, recvbuf, WRITE, size, False)
            self.call.largest = self.send.nbytes
            if self.recv.nbytes != size * self.send.nbytes:
                raise ValueError(
                    f"sendbuf has {self.send.nbytes} bytes, so on {size} ranks recvbuf needs "
                    f"{size * self.send.nbytes}, but it has {self.recv.nbytes}; for blocks of "
                    "different sizes, use Allgatherv")
        self.call.total = self.recv.nbytes
        return self.take_own_block(sendbuf, in_place)

    cdef int take_allgatherv(self, sendbuf, recvbuf) except -1:
        cdef bint in_place = is_in_place(sendbuf)
        cdef int rank
        self.counts.resize(self.call.size)
        self.offsets.resize(self.call.size)
        self.call.counts, self.call.offsets = self.counts.data(), self.offsets.data()
        self.recv.take_blocks(recvbuf, UPDATE if in_place else WRITE, self.call.size,
                              self.counts.data(), self.offsets.data())
        for rank in range(self.call.size):
            if self.counts[rank] and self.offsets[rank] != self.call.total:
                self.call.packed = False
            self.call.total += self.counts[rank]
            self.call.largest = max(self.call.largest, self.counts[rank])
        if not in_place:
            take(self.send, sendbuf, READ, 1, False)
            if self.send.nbytes != self.counts[self.call.rank]:
                raise ValueError(
                    f"sendbuf has {self.send.nbytes} bytes, but recvbuf's count for this rank, "
                    f"{self.call.rank}, comes to {self.counts[self.call.rank]}")
        return self.take_own_block(sendbuf, in_place)

    cdef inline int take_own_block(self, sendbuf, bint in_place) except -1:
        cdef u64 place = self.recv.address + block_offset(&self.call, self.call.rank)
        if in_place:
            self.send.address = place
            self.send.nbytes = block_bytes(&self.call, self.call.rank)
        elif self.send.address != place:
            self.call.in_place = False
            if (cnp.PyArray_DESCR(<cnp.ndarray>self.send.owner)
                    != cnp.PyArray_DESCR(<cnp.ndarray>self.recv.owner)):
                refuse_conversion(sendbuf, self.recv.owner.dtype)
            if overlap(self.send.address, self.send.nbytes, self.recv.address, self.recv.nbytes):
                self.send.make_private()
        return 0


cdef Arguments new_arguments(int rank, int size, order):
    cdef Arguments arguments = Arguments.__new__(Arguments)
    arguments.send, arguments.recv = new_buffer("sendbuf", order), new_buffer("recvbuf", order)
    arguments.call.rank, arguments.call.size = rank, size
    return arguments
