"""The window's methods: from users' arguments to checked one-sided operations."""

cimport cython
cimport numpy as cnp
from libc.math cimport INFINITY
from libc.string cimport memmove
from libcpp.vector cimport vector

from ..._base.native cimport kGet, kNoSignal, kPut, u64, u8
from ..call.buffers cimport READ, WRITE, Buffer, drop, new_buffer, overlap, take
from ..call.layouts cimport is_fortran
from ..gpu.window cimport GpuWindow
from ..runtime.mpi_progress cimport drain_mpi_if_due
from ..runtime.team cimport enter, leave
from .executor cimport WindowExecutor

from ..._base import log
from ..._base.errors import Error
from ..._base.settings import check_timeout
from ..._ucx.abi import ATOMICS
from ..call.gpu_order import Order
from .remote import RemoteMemory

cnp.import_array()


cdef enum:
    MOST_PENDING = 256  # beyond this we call quiet ourselves, so that held buffers are bounded


@cython.final
cdef class Tally:
    """Counts the transfers of all the windows of a communicator."""

    cdef readonly u64 count
    cdef readonly u64 on_gpu  # of those
    cdef public bint is_logged


@cython.final
@cython.no_gc_clear
cdef class Window:
    """An array on each rank, which any rank can write and read. Make one with Comm.window.

    Offsets count elements of the flattened array. A transfer may use its buffer until `quiet`.
    """

    cdef readonly object local
    cdef object model  # a NumPy array like `local`
    cdef WindowExecutor executor
    cdef GpuWindow gpu    # moves the data, if the window is in GPU memory
    cdef vector[u64] lengths
    cdef int rank, signals
    cdef object timeout, order
    cdef Tally tally
    cdef Buffer buffer
    cdef list pending  # the owner and final copies of each buffer that may still be in use
    cdef bint busy, closed

    def __init__(self, local, int rank, lengths, int signals, timeout, Tally tally not None,
                 WindowExecutor executor not None, GpuWindow gpu=None):
        self.local, self.rank, self.lengths, self.signals = local, rank, lengths, signals
        self.timeout, self.tally = timeout, tally
        self.executor = executor
        self.gpu, self.order = gpu, Order(timeout)
        self.model = local if gpu is None else gpu.adopt(local, self.order)
        self.buffer = new_buffer("src", self.order)
        self.pending = []
        if executor.team.network is not None:
            executor.team.network.kept.append(self.pending)

    def __del__(self):
        if self.pending and not self.executor.team.closed:
            self.executor.team.transport.settle()  # before the buffers go

    def __enter__(self):
        return self

    def __exit__(self, kind, error, traceback):
        if error is None:
            self.close()
        else:
            self.shut(f"left the window with {kind.__name__}: {error}", False)

    def put(self, src, int peer, long long offset=0, *, stream=None):
        """Write `src` into the peer's array."""
        self.transfer(kPut, src, peer, offset, kNoSignal, stream)

    def put_signal(self, src, int peer, long long offset=0, int signal=0, *, stream=None):
        """Put, then count one signal at the peer, after this and all earlier puts to it."""
        self.check_signal(signal)
        self.transfer(kPut, src, peer, offset, signal, stream)

    def get(self, dst, int peer, long long offset=0, *, stream=None):
        """Read from the peer's array into `dst`."""
        self.transfer(kGet, dst, peer, offset, kNoSignal, stream)

    def wait_signal(self, int peer, long long count, int signal=0, timeout=None, *, stream=None):
        """Wait until `peer` has signalled this rank `count` times in all."""
        self.check_peer(peer)
        self.check_signal(signal)
        if count < 0:
            raise ValueError(f"count is {count}, but signals are counted from 0")
        timeout = self.timeout if timeout is None else check_timeout(timeout)
        order = self.order_for(stream)
        self.hold()
        try:
            if self.gpu is not None:
                self.gpu.wait_signal(
                    peer, count, signal, INFINITY if timeout is None else timeout, order)
            else:
                self.executor.wait_signal(
                    peer, count, signal, INFINITY if timeout is None else timeout)
        finally:
            self.let_go()

    def quiet(self, *, stream=None):
        """Wait until all of this rank's puts and gets are complete."""
        order = self.order_for(stream)
        self.begin()
        try:
            self.complete() if self.gpu is None else self.gpu.quiet(order)
        finally:
            self.end()

    def remote(self, int peer):
        """The peer's array, with blocking transfers and atomics."""
        self.check_peer(peer)
        return RemoteMemory(self, peer, self.lengths[peer], self.model.dtype)

    def _autotuner(self):
        return self.executor.autotuner

    def _atomic(self, int peer, atomic):
        if self.gpu is not None:
            raise ValueError(
                "atomics do not work on a window in GPU memory; keep such words in a window made "
                "with device='cpu'")
        self.begin()
        try:
            old = self.executor.atomic(peer, atomic.start, ATOMICS[atomic.update], atomic.width,
                                       atomic.value, atomic.expected, atomic.fetches)
            self.tally.count += 1
            if self.tally.is_logged:
                log.write(self.rank, f"atomic {atomic.update}, byte {atomic.start} of rank {peer}")
            return old
        finally:
            self.end()

    def device_handle(self):
        """The argument for a kernel's `sdmacoll::Window`, as a NumPy array of one structure."""
        if self.gpu is None:
            raise ValueError("kernels cannot use a window in host memory; pass device='gpu'")
        self.hold()
        try:
            return self.gpu.device_handle()
        finally:
            self.let_go()

    def close(self):
        """Complete this rank's transfers and leave the window. `local` stays valid."""
        try:
            if self.gpu is not None and not self.closed:
                self.gpu.finish(self.order)
            elif self.has_off_node_work():
                self.quiet()
        except BaseException as error:
            self.shut(f"gave up closing the window with {error!r}", False)
            raise
        self.shut("closed the window", True)

    cdef bint has_off_node_work(self) except -1:
        return (not self.closed and not self.busy and self.executor.team.refusal is None
                and len(self.executor.unquiet))

    cdef inline object order_for(self, stream):
        if stream is None:
            return self.order
        if self.gpu is None:
            raise ValueError(
                "stream= orders work on a GPU, but the window is in host memory; make it with "
                "device='gpu'")
        return Order(self.timeout, stream)

    cdef int shut(self, str reason, bint orderly) except -1:
        if self.closed:
            return 0
        self.executor.team.close(reason, orderly)
        if not self.executor.unquiet:  # or else the network may still be using the buffers
            self.deliver()
        self.closed = True
        return 0

    cdef int transfer(self, u8 kind, memory, int peer, long long offset, int signal,
                      stream) except -1:
        cdef u64 nbytes
        self.check_peer(peer)
        order = self.order_for(stream)
        self.begin()
        try:
            self.buffer.order = order
            self.buffer.role = "src" if kind == kPut else "dst"
            take(self.buffer, memory, READ if kind == kPut else WRITE, 1)
            if is_fortran(self.buffer) and cnp.PyArray_NDIM(self.model) > 1:
                self.buffer.turn(READ if kind == kPut else WRITE)
            self.check_fit(memory, peer, offset)
            offset *= cnp.PyArray_ITEMSIZE(self.model)
            nbytes = self.buffer.nbytes
            if self.gpu is not None:
                self.gpu.transfer(kind, self.buffer, peer, offset, signal)
                self.tally.on_gpu += 1
            else:
                if self.buffer.on_gpu:
                    self.buffer.move_to_host(READ if kind == kPut else WRITE)
                self.move(kind, peer, offset, signal)
            self.tally.count += 1
            if self.tally.is_logged:
                name = "get" if kind == kGet else "put" if signal == kNoSignal else "put_signal"
                log.write(self.rank, f"{name} of {nbytes} bytes at byte {offset} of rank {peer}")
        finally:
            self.end()
        return 0

    cdef int move(self, u8 kind, int peer, u64 offset, int signal) except -1:
        cdef Buffer buffer = self.buffer
        cdef u64 own = <u64>cnp.PyArray_DATA(self.local) + offset
        if peer == self.rank and overlap(buffer.address, buffer.nbytes, own, buffer.nbytes):
            self.complete()  # no engine defines an overlapping copy
            if kind == kPut:
                memmove(<void*>own, <void*>buffer.address, buffer.nbytes)
            else:
                memmove(<void*>buffer.address, <void*>own, buffer.nbytes)
            buffer.nbytes = 0
        if not self.executor.team.transport.abilities.queued:
            self.executor.copy(kind, buffer.address, buffer.nbytes, peer, offset, signal)
            return buffer.deliver()
        if len(self.pending) >= MOST_PENDING:
            self.complete()
        self.pending.append((buffer.owner, buffer.copies or ()))
        return self.executor.copy(kind, buffer.address, buffer.nbytes, peer, offset, signal)

    cdef int complete(self) except -1:
        self.executor.quiet()
        return self.deliver()

    cdef int deliver(self) except -1:
        for _, copies in self.pending:
            for copy in copies:
                copy()
        self.pending.clear()
        return 0

    cdef int check_peer(self, int peer) except -1:
        if not 0 <= peer < <int>self.lengths.size():
            raise ValueError(
                f"peer is {peer}, but the window has ranks 0 to {self.lengths.size() - 1}")
        return 0

    cdef int check_signal(self, int signal) except -1:
        if not 0 <= signal < self.signals:
            raise ValueError(
                f"signal is {signal}, but the window was made with signals={self.signals}, and "
                "they are numbered from 0")
        return 0

    cdef int check_fit(self, memory, int peer, long long offset) except -1:
        cdef Buffer buffer = self.buffer
        cdef u64 itemsize = cnp.PyArray_ITEMSIZE(self.model), count = buffer.nbytes // itemsize
        is_typed = cnp.PyArray_Check(memory) or not (
            isinstance(memory, (list, tuple)) or cnp.PyArray_TYPE(buffer.owner) == cnp.NPY_VOID)
        if is_typed and count and not cnp.PyArray_EquivArrTypes(buffer.owner, self.model):
            raise TypeError(
                f"{buffer.role} has dtype {buffer.owner.dtype}, but the window has "
                f"{self.local.dtype}; convert it with astype(), or reinterpret it with view()")
        if buffer.nbytes % itemsize:
            raise ValueError(
                f"{buffer.role} has {buffer.nbytes} bytes, which is no whole number of the "
                f"window's {itemsize}-byte elements")
        if offset < 0 or offset + count > self.lengths[peer]:
            raise ValueError(
                f"{count} elements at offset {offset} do not fit rank {peer}'s window of "
                f"{self.lengths[peer]} elements")
        return 0

    cdef inline int hold(self) except -1:
        if self.closed:
            raise Error("the window is closed")
        if self.gpu is not None:
            self.gpu.watch.check()
        return enter(self.executor.team)

    cdef inline void let_go(self) noexcept:
        leave(self.executor.team)
        drain_mpi_if_due()

    cdef inline int begin(self) except -1:
        if self.busy:
            raise Error(
                "another thread is in a transfer on this window; guard them with a lock, or give "
                "each thread its own window")
        self.hold()
        self.busy = True
        return 0

    cdef inline void end(self) noexcept:
        drop(self.buffer)
        self.busy = False
        self.let_go()
