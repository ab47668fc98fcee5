"""The point-to-point methods: from mpi4py's arguments to a checked Message."""

cimport cython
cimport numpy as cnp
from libc.limits cimport INT_MAX
from libc.string cimport memset

from ..._base.native cimport back_off, load_system, u64
from ..call.buffers cimport READ, UPDATE, may_overlap, new_buffer, take
from ..call.layouts cimport sign
from ..collective.fifo cimport CollectiveQueue
from ..runtime.clock cimport now
from ..runtime.executor cimport GIL_FREE_BYTES
from ..runtime.mpi_progress cimport drain_mpi, drain_mpi_if_due
from ..runtime.progress_queue cimport admit, drive, hold, release
from ..runtime.progress_thread cimport progress_inline
from ..runtime.request_pool cimport report_status
from ..runtime.requests cimport check_status, hand_over, open_request, step_back
from ..runtime.team cimport leave
from ..runtime.wake_heuristic cimport WORTH_A_THREAD
from .message cimport ANY, NOBODY, PIECE, PROBING, RECEIVING, SENDING, Message, Role
from .messenger cimport Messenger
from .task cimport Counts, MessageTask

from mpi4py import MPI

from ..._base.errors import Error, MpiValueError, TimeoutError
from ..call.gpu_order import Order, gpu_requests

cnp.import_array()

cdef double INSPECT_EVERY = 0.1
cdef int ANY_SOURCE = MPI.ANY_SOURCE, ANY_TAG = MPI.ANY_TAG, PROC_NULL = MPI.PROC_NULL


@cython.final
cdef class PointToPoint:
    """Tagged messages with mpi4py's call shapes, in a matching space of their own."""

    cdef Messenger messenger
    cdef str no_requests    # why nonblocking calls are refused, or None
    cdef bint serves_gpus   # or else GPU arrays pass through host memory
    cdef object order
    cdef int size
    cdef double next_inspection
    cdef MessageTask spare, second_spare  # so that blocking calls allocate nothing
    cdef readonly Counts _counts

    def __cinit__(self):
        self._counts = Counts()

    def _connect(self, Messenger messenger, str no_requests, timeout, bint serves_gpus):
        self.size, self.messenger, self.serves_gpus = messenger.team.size, messenger, serves_gpus
        self.no_requests, self.order = no_requests, Order(timeout)

    def Send(self, buf, int dest, long tag=0):
        """Send, and return once the buffer may be reused."""
        self.perform(SENDING, buf, dest, tag, None)

    def Recv(self, buf, int source=ANY_SOURCE, long tag=ANY_TAG, status=None):
        """Receive a message, which may be shorter than the buffer."""
        if status is not None:
            check_status(status)
        self.perform(RECEIVING, buf, source, tag, status)

    def Isend(self, buf, int dest, long tag=0):
        """Start a Send, and return its request."""
        return self.start(SENDING, buf, dest, tag)

    def Irecv(self, buf, int source=ANY_SOURCE, long tag=ANY_TAG):
        """Start a Recv, and return its request."""
        return self.start(RECEIVING, buf, source, tag)

    def Sendrecv(self, sendbuf, int dest, long sendtag=0, recvbuf=None, int source=ANY_SOURCE,
                 long recvtag=ANY_TAG, status=None):
        """Send and receive at once. The buffers may overlap."""
        check_status(status)
        self.begin()
        cdef MessageTask send = self.borrow(), recv = self.borrow()
        try:
            self.prepare(send, SENDING, sendbuf, dest, sendtag, "sendbuf")
            self.prepare(recv, RECEIVING, recvbuf, source, recvtag, "recvbuf")
            if may_overlap(send.buffer, recv.buffer):
                send.buffer.make_private()
                send.message.address = send.buffer.address
            self.finish_preparing(send)
            self.finish_preparing(recv)
            self.submit(recv)
            try:
                self.submit(send)
                send.beside = recv
                self.wait_for(send, None)
            except BaseException as error:
                recv.abort(error)
                recv.deliver()
                raise
            finally:
                send.beside = None
            self.wait_for(recv, status)
        finally:
            self.give_back(send)
            self.give_back(recv)
            self.end()

    def Probe(self, int source=ANY_SOURCE, long tag=ANY_TAG, status=None):
        """Wait until a message could be received, and describe it in `status`."""
        return self.probe(source, tag, status, True)

    def Iprobe(self, int source=ANY_SOURCE, long tag=ANY_TAG, status=None):
        """Say whether a message could be received now, and describe it in `status`."""
        return self.probe(source, tag, status, False)

    def _move_piece(self, CollectiveQueue collectives, int peer, bint sends, piece):
        """Of the current call in `collectives`. It counts as no message."""
        self.begin()
        cdef MessageTask task = self.borrow()
        try:
            self.prepare(task, SENDING if sends else RECEIVING, piece, peer, 0, "buf")
            task.message.tag, task.message.helps, task.message.signature = PIECE, True, 0
            task.collectives = collectives
            self.submit(task)
            self.wait_for(task, None)
        finally:
            task.collectives = None
            self.give_back(task)
            self.end()

    cdef inline int perform(self, Role role, buf, int peer, long tag, status) except -1:
        self.begin()
        cdef MessageTask task = self.borrow()
        try:
            self.prepare(task, role, buf, peer, tag, "buf")
            self.finish_preparing(task)
            task.message.helps = True
            self.submit(task)
            return self.wait_for(task, status)
        finally:
            self.give_back(task)
            self.end()

    cdef object start(self, Role role, buf, int peer, long tag):
        if self.no_requests is not None:
            raise Error(self.no_requests)
        self.begin()
        cdef MessageTask task = self.new_task()
        try:
            self.prepare(task, role, buf, peer, tag, "buf")
            task.buffer.refuse_overreach()
            task.is_send = role == SENDING
            self.finish_preparing(task)
            open_request(task, <u64>WORTH_A_THREAD if task.event else task.message.nbytes)
            if task.buffer.on_gpu:
                gpu_requests.add(task)
            self.submit(task)
            return hand_over(task)
        finally:
            leave(self.messenger.team)

    cdef bint probe(self, int source, long tag, status, bint blocking) except -1:
        check_status(status)
        self.begin()
        cdef MessageTask task = self.borrow()
        try:
            self.prepare(task, PROBING, None, source, tag, "buf")
            self.submit(task)
            if not blocking and not load_system(&task.job.done):
                self.give_up_probe(task)
            if task.cancelled:  # the caller is likely to loop, as a wait does
                with nogil:
                    if self.messenger.team.spins == 0:
                        back_off()
                drain_mpi()
                return False
            self.wait_for(task, status)
            return True
        finally:
            self.give_back(task)
            self.end()

    cdef int give_up_probe(self, MessageTask task) except -1:
        """A loop around Iprobe is a wait, so now and then it looks for a rank that has failed."""
        try:
            if now() >= self.next_inspection:
                self.next_inspection, task.only_asks = now() + INSPECT_EVERY, True
                task.check()
        finally:
            task.only_asks = False
            if task.error is None:
                task.cancel()
        return 0

    cdef inline int prepare(self, MessageTask task, Role role, buf, int peer, long tag,
                            str name) except -1:
        cdef Message* message = &task.message
        memset(message, 0, sizeof(Message))
        message.role, message.peer, message.tag = role, peer, tag
        if not 0 <= peer < self.size or <u64>tag > INT_MAX:
            self.read_specials(message, tag)
        if message.peer != NOBODY and role != PROBING:
            if task.buffer.role is not name:
                task.buffer.role = name
            take(task.buffer, buf, READ if role == SENDING else UPDATE, 1)
            sign(task.buffer, False)
            message.signature = task.buffer.signature
            if task.buffer.on_gpu and not self.serves_gpus:
                task.buffer.move_to_host(READ if role == SENDING else UPDATE)
            message.address, message.nbytes = task.buffer.address, task.buffer.nbytes
        return 0

    cdef inline int finish_preparing(self, MessageTask task) except -1:
        if task.buffer.on_gpu and (task.message.nbytes or task.buffer.copies is not None):
            task.use_gpu()
        return 0

    cdef int read_specials(self, Message* message, long tag) except -1:
        cdef bint sending = message.role == SENDING
        if message.peer == PROC_NULL:
            message.peer = NOBODY
        elif message.peer == ANY_SOURCE and not sending:
            message.peer = ANY
        elif not 0 <= message.peer < self.size:
            raise MpiValueError(
                MPI.ERR_RANK,
                f"{'dest' if sending else 'source'} is {message.peer}, but the communicator has "
                f"ranks 0 to {self.size - 1}; for no rank, use MPI.PROC_NULL")
        if tag == ANY_TAG and not sending:
            message.tag = ANY
        elif <u64>tag > INT_MAX:
            raise MpiValueError(
                MPI.ERR_TAG,
                f"tag is {tag}, but tags are 0 to {INT_MAX}, and only a receive or a "
                "probe takes MPI.ANY_TAG")
        return 0

    cdef inline int submit(self, MessageTask task) except -1:
        hold(self.messenger)
        cdef bint started = self.messenger.submit(&task.message)
        if not task.job.done or self.messenger.requests:
            drive(self.messenger, GIL_FREE_BYTES)
        release(self.messenger)
        if not started:
            task.abort(MemoryError(
                f"no memory to keep a message of {task.message.nbytes} bytes from a rank to "
                "itself; post its receive first"))
        return 0

    cdef inline int wait_for(self, MessageTask task, status) except -1:
        if not load_system(&task.job.done):
            try:
                progress_inline(task)
            except BaseException as error:
                task.abort(error)
                if task.error is not None or not isinstance(error, TimeoutError):
                    task.deliver()
                    raise
        task.deliver()
        task.conclude()
        if status is not None:
            report_status(task, status)
        if task.error is not None:
            raise task.error
        return 0

    cdef inline int begin(self) except -1:
        if self.messenger is None:
            raise Error(
                "comm.p2p is not set up: the communicator is MPI.COMM_NULL, or is from Idup. For "
                "the latter, call Barrier() on all its ranks first")
        return admit(self.messenger)

    cdef inline int end(self) except -1:
        leave(self.messenger.team)
        if self.messenger.requests:
            step_back(self.messenger)
        drain_mpi_if_due()
        return 0

    cdef MessageTask new_task(self):
        cdef MessageTask task = MessageTask.__new__(MessageTask)
        task.queue, task.job, task.counts = self.messenger, &task.message.job, self._counts
        task.buffer = new_buffer("buf", self.order, self.messenger.team.transport.maps)
        return task

    cdef inline MessageTask borrow(self):
        cdef MessageTask task = self.spare
        if task is None:
            return self.new_task()
        self.spare, self.second_spare = self.second_spare, None
        return task

    cdef inline void give_back(self, MessageTask task) noexcept:
        task.let_go()
        task.error, task.cancelled = None, False
        self.spare, self.second_spare = task, self.spare
