"""One collective of objects, as its rank sees it.

It opens with a collective of slots, whose fingerprint names the call, and which is all that short
objects need. The pieces of long ones follow in further collectives, or in messages that no program
can receive. An object that cannot be pickled, unpickled or combined leaves the ranks in step: the
call goes on with a Failure in its place, and raises at its end.
"""

from functools import partial

cimport cython

from ...call.operation cimport ALLGATHER, ALLGATHERV, ALLTOALL, BCAST
from ...runtime.mpi_progress cimport drain_mpi_if_due
from ..shortcut cimport take_shortcut
from .slots cimport bytes_used, failure_of, pack, receive_pieces, unpack

import numpy as np
from mpi4py.MPI import BYTE

from ...._base.errors import Error
from ...call.explain import LABELS

cnp.import_array()

cdef object NOTHING = np.empty(0, np.uint8)

cdef enum:
    PULLED_BYTES = 256 << 10


cdef Exchange begin(comm, Calls calls, Name name, int op=0):
    """A communicator keeps one for each call, but not while pickling could call it again."""
    if calls.exchanges is None:
        calls.exchanges = [None] * NAMES
    cdef Exchange exchange = <Exchange>calls.exchanges[name]
    if exchange is None:
        exchange = Exchange(name, calls.arguments.call.rank, calls.arguments.call.size)
    calls.exchanges[name] = None
    if op != exchange.op:
        exchange.op, exchange.label = op, name | op << 8
    exchange.comm, exchange.calls = comm, calls
    return exchange


@cython.final
cdef class Exchange:
    def __init__(self, Name name, int rank, int size):
        cdef bint sends_each = name in (OBJECT_SCATTER, OBJECT_ALLTOALL)
        cdef bint hears_each = name in (
            OBJECT_GATHER, OBJECT_ALLGATHER, OBJECT_ALLTOALL, OBJECT_ALLREDUCE)
        self.name, self.label, self.rank, self.size = name, name, rank, size
        # Every byte of a slot crosses between cores, and most reductions are of numbers.
        self.slot_bytes = 96 if name == OBJECT_ALLREDUCE else 256
        self.sent = np.zeros(self.slot_bytes * (size if sends_each else 1), np.uint8)
        self.received = np.zeros(self.slot_bytes * (size if hears_each else 1), np.uint8)

    cdef int open(self, Operation operation, int root) except -1:
        sendbuf, recvbuf = self.sent, self.sent if operation == BCAST else self.received
        if operation in (ALLGATHER, ALLTOALL) and take_shortcut(
                self.calls, operation, sendbuf, recvbuf, self.label):
            drain_mpi_if_due()
            return 0
        if self.name >= OBJECT_REDUCE and operation != ALLGATHER:  # the objects go in messages
            sendbuf = recvbuf = NOTHING
        return self.calls.perform(self.comm, operation, sendbuf, recvbuf, root, None, self.label)

    cdef int go_on(self, Operation operation, sendbuf, recvbuf, int root, op=None) except -1:
        return self.calls.perform_uncounted(
            self.comm, operation, sendbuf, recvbuf, root, self.label if op is None else op)

    cdef int give_up(self, error) except -1:
        """The call was cut short after its opening."""
        return self.calls.executor.team.fail(error)

    cdef object finish(self, result):
        cdef Failure failure = self.failure
        self.calls.exchanges[self.name] = self
        self.comm = self.calls = self.failure = None
        if failure is None:
            return result
        if failure.error is not None:
            raise failure.error
        raise Error(
            f"{LABELS[self.name]} on rank {self.rank} has no result, because {failure.text}. "
            "Mend that rank's error; the communicator stays usable.")

    cdef object fail(self, error, str doing):
        if self.failure is None or self.failure.error is None:
            self.failure = failure_of(error, self.rank, doing)
        return self.failure

    cdef list put(self, obj, int index):
        """Into a slot that it sends. Returns the pieces, if it is long."""
        try:
            return pack(obj, sent_slot(self, index), self.slot_bytes)
        except Exception as error:
            return pack(self.fail(error, "pickle"), sent_slot(self, index), self.slot_bytes)

    cdef object take(self, const Head* head, list pieces, bint copies):
        try:
            obj = unpack(head, pieces, copies)
        except Exception as error:
            return self.fail(error, "unpickle")
        if type(obj) is Failure and self.failure is None:
            self.failure = obj
        return obj

    cdef object mover_of_pieces(self, int peer, bint sends):
        return partial(self.comm.p2p._move_piece, self.calls.executor, peer, sends)

    cdef int send_pieces(self, list pieces, int peer) except -1:
        for piece in pieces or ():
            self.mover_of_pieces(peer, True)(piece)
        return 0

    cdef list pieces_from(self, const Head* head, int peer):
        return receive_pieces(head, self.mover_of_pieces(peer, False)) if head.is_long else None

    cdef list broadcast_pieces(self, const Head* head, list pieces, int root):
        """Returns this rank's copies of the root's."""
        if not head.is_long:
            return None
        if self.rank != root:
            return receive_pieces(head, partial(self.broadcast_piece, root))
        return [self.broadcast_piece(root, piece) for piece in pieces]

    def broadcast_piece(self, int root, piece):
        """Returns a copy on the root. Peers on its machine read a long one while it makes that."""
        if piece.nbytes < PULLED_BYTES or self.calls.executor.team.network is not None:
            self.go_on(BCAST, None, piece, root)
            return piece.copy() if self.rank == root else piece
        copy, counts = np.empty_like(piece) if self.rank == root else piece, [0] * self.size
        counts[root] = piece.nbytes
        self.go_on(
            ALLGATHERV, [piece if self.rank == root else NOTHING, BYTE], [copy, counts, BYTE], 0)
        return copy

    cdef int send(self, obj, int peer) except -1:
        pieces = self.put(obj, 0)
        return self.send_pieces([self.sent[:bytes_used(sent_slot(self, 0))], *(pieces or ())], peer)

    cdef object receive(self, int peer):
        self.mover_of_pieces(peer, False)(self.received)
        return self.take(
            received_slot(self, 0), self.pieces_from(received_slot(self, 0), peer), False)

    cdef object copy_of(self, obj):
        pieces = self.put(obj, 0)
        return self.take(sent_slot(self, 0), pieces, True)
