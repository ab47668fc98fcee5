"""From mpi4py's arguments for a collective to a checked Call and its buffers."""

cimport cython
cimport numpy as cnp

from ..._base.native cimport u32
from ..._base.reduction cimport Reduction, element_bytes, kMinLoc, kReduceOps
from .buffer_specs cimport datatype_in, is_in_place, read_numbers
from .buffers cimport PART, READ, UPDATE, WRITE, Access, may_overlap, new_buffer, take
from .datatypes cimport element_of
from .layouts cimport is_fortran, make_room_by_rows, reconcile, sign, turn_back
from .operation cimport (
    ALLGATHER, ALLGATHERV, ALLREDUCE, ALLTOALL, ALLTOALLV, BCAST, GATHER, GATHERV, MPI_REDUCTION,
    ON_HOST, REDUCE, REDUCE_SCATTER, SCATTER, SCATTERV, block_bytes, block_offset, bytes_from,
    has_own_counts, has_root, is_personalized, is_reduction, label_of, needs_one_layout,
    received_bytes, received_offset, result_bytes, sends_to, sent_bytes, sent_offset)
from .reductions cimport find_reduction, refuse_swapped
from .signatures cimport FITS, FORTRAN_ORDER, ORDER, TRANSPOSED, Fit, fit_of, fixed, types_clash

import numpy as np
from mpi4py import MPI

from ..._base.errors import MpiValueError
from .explain import conversion
from .operation import Operation as Operations

cnp.import_array()


class ConversionError(TypeError):
    """A root's own two dtypes differ. Its peers cannot know, so they must be told."""


ConversionError.__name__ = "TypeError"  # for messages

cdef object RAW_BYTE = np.dtype("V1"), MINLOC = MPI.MINLOC, MAXLOC = MPI.MAXLOC

# Up to here, applying a program's op to all ranks' inputs costs less than leaving it to MPI.
cdef enum:
    OWN_OP_RANKS = 4
    OWN_OP_BYTES = 64 << 10


cdef inline int refuse_in_place(message, Buffer buffer, const Call* call) except -1:
    if message is not None and is_in_place(message):
        raise MpiValueError(
            MPI.ERR_BUFFER,
            f"{buffer.role} is MPI.IN_PLACE on rank {call.rank}, but only the root, {call.root}, "
            "may pass that; pass this rank's array")
    return 0


cdef inline object type_of(message, Buffer buffer):
    """The dtype, datatype or type code of a message that has been taken."""
    dtype = <object>cnp.PyArray_DESCR(<cnp.ndarray>buffer.owner)
    if cnp.PyArray_CheckExact(message):
        return dtype
    if (datatype := datatype_in(message, buffer.role)) is not None:
        refuse_swapped(dtype)
        return datatype
    return "B" if dtype == RAW_BYTE and dtype.metadata is None else dtype


cdef inline u64 block_of(Buffer buffer, int blocks) except? 0:
    """The bytes in each of a buffer's equal blocks."""
    cdef u64 each = buffer.nbytes if blocks == 1 else buffer.nbytes // blocks
    if blocks == 1 or (each * blocks == buffer.nbytes and each & (buffer.itemsize - 1) == 0
                       and buffer.itemsize & (buffer.itemsize - 1) == 0):
        return each
    return buffer.entries(buffer.itemsize, 0, blocks) * buffer.itemsize


cdef inline u64* zeroed(vector[u64]& numbers, int size) noexcept:
    numbers.assign(size, 0)
    return numbers.data()


cdef str name_of(kind):
    return str(kind.name if isinstance(kind, MPI.Datatype) else kind)


@cython.final
cdef class Arguments:
    """A blocking call reuses its communicator's, and so allocates nothing."""

    cdef int read(self, Operation operation, sendbuf, recvbuf, int root, op=None,
                  counts=None) except -1:
        """Reduce_scatter has `counts` unless it is the block form, and an Alltoallv with any is an
        Alltoallw. A reduction that is not ours becomes an MPI_REDUCTION, without buffers. In other
        calls, an `op` is a label: see `label_of`."""
        if operation != self.call.operation:
            self.recv.role = "buf" if operation == BCAST else "recvbuf"
        self.call.operation = operation
        self.call.root = self.call.total = self.call.largest = 0
        self.call.signature = self.wanted = self.usual = 0
        self.call.reduction = Reduction(0, 0) if is_reduction(operation) else label_of(op)
        self.turned.clear()
        self.lacks_rows = self.has_other_shape = False
        self.call.memory_type = ON_HOST
        self.call.packed = self.call.in_place = True
        if operation == ALLGATHER:
            self.take_allgather(sendbuf, recvbuf)
        elif operation == BCAST:
            self.take_bcast(recvbuf, root)
        elif operation == ALLGATHERV:
            self.take_allgatherv(sendbuf, recvbuf)
        elif is_personalized(operation):
            self.take_personalized(sendbuf, recvbuf, root, counts is not None)
        elif is_reduction(operation) and not self.take_reduction(
                sendbuf, recvbuf, root, op, counts):
            drop_buffers(self)
            self.call.operation, self.call.reduction = MPI_REDUCTION, Reduction(0, 0)
        return 0

    cdef bint accepts(self, int peer, u64 theirs) noexcept nogil:
        """Compare the signature in a peer's call with ours, and note a block that needs turning."""
        cdef const Call* call = &self.call
        cdef Fit fit = FITS
        if needs_one_layout(call.operation):
            return fit_of(theirs, call.signature) == FITS
        if bytes_from(call, peer):
            fit = fit_of(theirs, self.wanted)
            if fit == TRANSPOSED:
                self.turned.push_back(peer)
            self.has_other_shape = <u32>theirs != <u32>self.wanted
        elif sends_to(call, peer):
            fit = fit_of(call.signature, theirs)
        return fit == FITS or (fit == TRANSPOSED and call.memory_type == ON_HOST)

    cdef void shorten(self, int peer, u64 nbytes) noexcept nogil:
        """In a Scatter(v) or Gatherv, the peer sends less than there is room for."""
        self.lacks_rows |= (self.call.operation != GATHERV and nbytes < self.recv.nbytes
                            and self.wanted & ORDER == FORTRAN_ORDER and peer != self.call.rank)
        if self.call.operation == SCATTER:
            self.call.largest, self.call.total = nbytes, nbytes * self.call.size
        else:
            self.counts[peer] = nbytes

    cdef int plan_turns(self) except -1:
        cdef const Call* call = &self.call
        if self.lacks_rows and not self.has_other_shape:
            turn_back(self.recv, 0, bytes_from(call, call.root), self.wanted, self.wanted)
        for peer in sorted(set(self.turned)):
            offset = received_offset(call, peer) if is_personalized(call.operation) else (
                block_offset(call, peer))
            turn_back(self.recv, offset, bytes_from(call, peer), self.wanted ^ ORDER, self.wanted)
        self.turned.clear()
        self.lacks_rows = False
        return 0

    cdef inline int match_ends(self, bint recv_leads, bint by_rows) except -1:
        """Sign both buffers, of which either may be missing, and bring their layouts into line."""
        # In a v-form whose only block is the root's own, that may be some rows of either buffer.
        cdef bint is_roomy = by_rows and self.send.nbytes != self.recv.nbytes and (
            self.call.size == 1 or (self.call.operation == SCATTERV
                                    and self.send_counts[self.call.rank] == self.send.nbytes))
        by_rows &= self.call.size > 1
        cdef Access access = UPDATE if self.recv.blocks == 1 or not by_rows else PART
        sign(self.send, by_rows)
        sign(self.recv, by_rows)
        self.usual = self.send.signature
        if is_fortran(self.send) or is_fortran(self.recv):
            if is_roomy:
                make_room_by_rows(self.send, self.recv)
            if recv_leads:
                reconcile(self.recv, access, self.send, READ, by_rows)
            else:
                reconcile(self.send, READ, self.recv, access, by_rows)
        self.wanted |= self.recv.signature
        return 0

    cdef inline int check_own_block(self) except -1:
        if types_clash(self.send.signature, self.recv.signature):
            kind = ConversionError if has_root(self.call.operation) else TypeError
            raise kind(conversion(self.send.signature, self.recv.signature))
        return 0

    cdef int take_roomy(self, recvbuf, int blocks, u64 nbytes) except -1:
        """As in MPI, the blocks of a receive buffer may be longer than what comes."""
        cdef Call* call = &self.call
        if self.recv.nbytes < blocks * nbytes or block_of(self.recv, blocks) < nbytes:
            raise MpiValueError(
                MPI.ERR_TRUNCATE,
                f"sendbuf has {self.send.nbytes} bytes, so on {call.size} ranks recvbuf needs "
                f"{blocks * nbytes}, but it has {self.recv.nbytes}; for blocks of different sizes, "
                f"use {Operations(call.operation).name.capitalize()}v")
        drop(self.recv)
        take(self.recv, recvbuf, UPDATE, blocks)
        cdef bint has_rows = make_room_by_rows(self.send, self.recv)
        sign(self.send, False)
        sign(self.recv, False)
        if nbytes:
            self.check_own_block()
        self.wanted = self.recv.signature >> 32 << 32
        if has_rows:
            self.wanted, self.recv.rest = self.wanted | <u32>self.send.signature, self.send.rest
        return self.recv.narrow_blocks(nbytes)

    cdef int move_to_host(self) except -1:
        cdef bint is_source = self.call.operation == BCAST and self.call.root == self.call.rank
        self.recv.move_to_host(READ if is_source else UPDATE)
        if is_reduction(self.call.operation):
            if self.call.in_place and self.send.nbytes <= self.recv.nbytes:
                self.send.address, self.send.on_gpu = self.recv.address, False
            elif self.send.on_gpu:
                self.call.in_place = False
        elif self.call.in_place and not is_personalized(self.call.operation):
            self.send.address = self.recv.address + block_offset(&self.call, self.call.rank)
            self.send.on_gpu = False
        return self.send.move_to_host(READ)

    cdef inline int take_root(self, int root) except -1:
        if not 0 <= root < self.call.size:
            raise MpiValueError(
                MPI.ERR_ROOT,
                f"root is {root}, but the communicator has ranks 0 to {self.call.size - 1}")
        self.call.root = root
        return 0

    cdef inline int take_bcast(self, buf, int root) except -1:
        self.take_root(root)
        take(self.recv, buf, READ if root == self.call.rank else WRITE, 1)
        self.call.total = self.call.largest = self.recv.nbytes
        sign(self.recv, False)
        self.call.signature = self.wanted = self.recv.signature
        return self.take_own_block(True)

    cdef inline int take_allgather(self, sendbuf, recvbuf) except -1:
        cdef int size = self.call.size
        cdef bint in_place = is_in_place(sendbuf)
        if in_place:
            take(self.recv, recvbuf, UPDATE, size)
            self.call.largest = self.recv.entries(self.recv.itemsize, 0, size) * self.recv.itemsize
        else:
            take(self.send, sendbuf, READ, 1)
            take(self.recv, recvbuf, WRITE, size)
            self.call.largest = self.send.nbytes
            if self.recv.nbytes != size * self.send.nbytes:
                self.take_roomy(recvbuf, size, self.send.nbytes)
        self.call.total = self.recv.nbytes
        self.match_ends(True, False)
        self.call.signature = self.wanted if in_place else self.send.signature
        return self.take_own_block(in_place)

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
            take(self.send, sendbuf, READ, 1)
            if self.send.nbytes != self.counts[self.call.rank]:
                raise MpiValueError(
                    MPI.ERR_TRUNCATE,
                    f"sendbuf has {self.send.nbytes} bytes, but recvbuf's count for this rank, "
                    f"{self.call.rank}, comes to {self.counts[self.call.rank]}")
        self.match_ends(True, True)
        self.call.signature = self.wanted if in_place else self.send.signature
        return self.take_own_block(in_place)

    cdef inline int take_own_block(self, bint in_place) except -1:
        cdef u64 place = self.recv.address + block_offset(&self.call, self.call.rank)
        if in_place:
            self.send.address = place
            self.send.nbytes = block_bytes(&self.call, self.call.rank)
            return 0
        self.check_own_block()
        if self.send.address != place:
            self.call.in_place = False
            self.keep_apart()
        return 0

    cdef inline int keep_apart(self) except -1:
        if may_overlap(self.send, self.recv):
            self.send.make_private()
        return 0

    cdef int take_personalized(self, sendbuf, recvbuf, int root, bint has_types) except -1:
        cdef Call* call = &self.call
        cdef bint to_all = call.operation == ALLTOALL or call.operation == ALLTOALLV
        cdef bint scatters = call.operation == SCATTER or call.operation == SCATTERV
        if to_all:
            call.in_place = is_in_place(sendbuf)
        else:
            self.take_root(root)
            call.in_place = root == call.rank and is_in_place(recvbuf if scatters else sendbuf)
            if root != call.rank:
                refuse_in_place(
                    recvbuf if scatters else sendbuf, self.recv if scatters else self.send, call)
        if has_own_counts(call.operation):
            self.take_unequal_blocks(sendbuf, recvbuf, call.in_place, has_types)
        else:
            self.take_equal_blocks(sendbuf, recvbuf, call.in_place)

        self.match_ends(not scatters, has_own_counts(call.operation))
        cdef bint sends = not call.in_place if to_all else scatters == (root == call.rank)
        call.signature = self.send.signature if sends else self.wanted

        if to_all and call.in_place:
            self.send.share(self.recv)
            return self.send.make_private()
        if call.in_place or not (to_all or root == call.rank):
            return 0
        if sent_bytes(call, call.rank) < received_bytes(call, call.rank) and not to_all:
            self.shorten(call.rank, sent_bytes(call, call.rank))
        if sent_bytes(call, call.rank) != received_bytes(call, call.rank):
            raise MpiValueError(
                MPI.ERR_TRUNCATE,
                f"rank {call.rank} sends itself {sent_bytes(call, call.rank)} bytes, but its "
                f"recvbuf expects {received_bytes(call, call.rank)}")
        if sent_bytes(call, call.rank):
            self.check_own_block()
        if to_all:
            self.usual = call.signature
            if call.signature != self.wanted:
                self.accepts(call.rank, call.signature)
        call.in_place = (self.send.address + sent_offset(call, call.rank)
                         == self.recv.address + received_offset(call, call.rank))
        return 0 if call.in_place and not to_all else self.keep_apart()

    cdef inline int take_equal_blocks(self, sendbuf, recvbuf, bint in_place) except -1:
        cdef Call* call = &self.call
        cdef bint is_root = call.rank == call.root
        cdef int sent = call.size, received = call.size  # blocks in each buffer
        if call.operation == GATHER:
            sent, received = not in_place, call.size * is_root
        elif call.operation == SCATTER:
            sent, received = call.size * is_root, not in_place
        elif in_place:
            sent = 0
        if received:  # Scatter's root may send less than there is room for
            take(self.recv, recvbuf, UPDATE if in_place or not sent else WRITE, received)
        if sent:
            take(self.send, sendbuf, READ, sent)
        call.largest = block_of(self.send, sent) if sent else block_of(self.recv, received)
        if sent and received and self.recv.nbytes != received * call.largest:
            self.take_roomy(recvbuf, received, call.largest)
        call.total = call.size * call.largest
        return 0

    cdef int take_unequal_blocks(self, sendbuf, recvbuf, bint in_place, bint has_types) except -1:
        cdef Call* call = &self.call
        cdef int rank
        call.counts, call.offsets = zeroed(self.counts, call.size), zeroed(self.offsets, call.size)
        call.send_counts = zeroed(self.send_counts, call.size)
        call.send_offsets = zeroed(self.send_offsets, call.size)
        call.packed = False
        if has_types:
            self.recv.take_typed_blocks(
                recvbuf, UPDATE if in_place else WRITE, call.size, self.counts.data(),
                self.offsets.data())
        elif call.operation == ALLTOALLV or (call.operation == GATHERV and call.rank == call.root):
            self.recv.take_blocks(
                recvbuf, UPDATE if in_place or call.operation == GATHERV else WRITE, call.size,
                self.counts.data(), self.offsets.data())
        elif call.operation == SCATTERV and not in_place:
            take(self.recv, recvbuf, UPDATE, 1)
            self.counts[call.root] = self.recv.nbytes

        if call.operation == GATHERV:
            if not in_place:
                take(self.send, sendbuf, READ, 1)
            self.send_counts[call.root] = self.counts[call.root] if in_place else self.send.nbytes
        elif call.operation == ALLTOALLV and in_place:
            for rank in range(call.size):
                self.send_counts[rank] = self.counts[rank]
                self.send_offsets[rank] = self.offsets[rank]
        elif has_types:
            self.send.take_typed_blocks(
                sendbuf, READ, call.size, self.send_counts.data(), self.send_offsets.data())
        elif call.operation == ALLTOALLV or call.rank == call.root:
            self.send.take_blocks(
                sendbuf, READ, call.size, self.send_counts.data(), self.send_offsets.data())
            if in_place:
                self.counts[call.root] = self.send_counts[call.root]
        for rank in range(call.size):
            call.largest = max(call.largest, self.counts[rank], self.send_counts[rank])
        return 0

    cdef int take_reduction(self, sendbuf, recvbuf, int root, op, counts) except -1:
        """Returns whether we can do it."""
        cdef Call* call = &self.call
        cdef Reduction wanted
        cdef bint in_place = is_in_place(sendbuf), receives = True
        cdef int blocks = call.size if call.operation == REDUCE_SCATTER and counts is None else 1
        if call.operation == REDUCE:
            self.take_root(root)
            receives = root == call.rank
            if not receives:
                refuse_in_place(sendbuf, self.send, call)
                in_place = False
        self.send.keeps_padding = self.recv.keeps_padding = op is MINLOC or op is MAXLOC
        cdef Buffer source = self.recv if in_place else self.send
        if in_place:
            take(self.recv, recvbuf, UPDATE, blocks)
            kind = type_of(recvbuf, self.recv)
        else:
            take(self.send, sendbuf, READ, blocks)
            kind = type_of(sendbuf, self.send)
        if not (find_reduction(op, kind, &call.reduction) or self.takes_own_op(op, kind, source)):
            return False
        if call.reduction.op >= kMinLoc and (
                source.on_gpu or source.itemsize != element_bytes(call.reduction)):
            return False
        if receives and not in_place:
            take(self.recv, recvbuf, WRITE, 1)
            if (other := type_of(recvbuf, self.recv)) is not kind and self.recv.nbytes and not (
                    find_reduction(op, other, &wanted) == (call.reduction.op != kReduceOps)
                    and wanted.type == call.reduction.type):
                raise TypeError(
                    f"sendbuf holds {name_of(kind)} and recvbuf {name_of(other)}, but nothing is "
                    "converted on the way; use astype() first")

        call.total = call.largest = source.nbytes
        if call.operation == REDUCE_SCATTER:
            self.take_shares(counts, source)
        if not in_place and self.recv.nbytes != result_bytes(call, call.rank):
            raise ValueError(
                f"sendbuf has {call.total} bytes, so this rank's result has "
                f"{result_bytes(call, call.rank)}, but recvbuf has {self.recv.nbytes}")
        if counts is not None:
            source.blocks, source.counts, source.offsets = call.size, call.counts, call.offsets
        self.match_ends(in_place or call.operation == ALLREDUCE, counts is not None)
        call.signature = fixed(source.signature)
        if in_place:
            self.send.share(self.recv)
            return True
        call.in_place = receives and self.send.address == self.recv.address
        if not call.in_place and may_overlap(self.send, self.recv):
            self.send.make_private()
        return True

    cdef int takes_own_op(self, op, kind, Buffer source) except -1:
        if not (self.applies_ops and self.call.reduction.op == kReduceOps
                and self.call.size <= OWN_OP_RANKS and self.call.operation != REDUCE_SCATTER
                and 0 < source.nbytes <= OWN_OP_BYTES and not op.is_predefined):
            return False
        if isinstance(kind, cnp.dtype):
            if kind.kind not in "biufc":
                return False
            kind = kind.char
        self.element = element_of(kind)
        return self.element.is_dense

    cdef int take_shares(self, counts, Buffer source) except -1:
        """Cut the input of a Reduce_scatter into the ranks' blocks."""
        cdef Call* call = &self.call
        cdef u64 width = max(source.itemsize, <u64>1), elements = call.total // width, taken = 0
        role = source.role
        cdef int rank
        call.counts, call.offsets = zeroed(self.counts, call.size), zeroed(self.offsets, call.size)
        if counts is not None:
            read_numbers(counts, self.counts.data(), call.size, "recvcounts", "count")
        call.largest = 0
        for rank in range(call.size):
            if counts is None:
                self.counts[rank] = elements // call.size
            self.offsets[rank] = taken * width
            taken += min(self.counts[rank], elements + 1)
            self.counts[rank] *= width
            call.largest = max(call.largest, self.counts[rank])
        if taken == elements:
            return 0
        if counts is None:
            raise ValueError(
                f"{role} has {elements} entries, which do not divide among {call.size} ranks; for "
                "blocks of different sizes, use Reduce_scatter")
        raise ValueError(f"{role} has {elements} entries, but recvcounts add up to {sum(counts)}")


cdef Arguments new_arguments(int rank, int size, order, bint maps=False):
    cdef Arguments arguments = Arguments.__new__(Arguments)
    arguments.send = new_buffer("sendbuf", order, maps)
    arguments.recv = new_buffer("recvbuf", order, maps)
    arguments.call.rank, arguments.call.size = rank, size
    return arguments
