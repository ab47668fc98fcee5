"""The two networks. A process has at most one of each, and never tears it down, which would need
its peers' help."""

import secrets

from cpython.pylifecycle cimport Py_AtExit
from cpython.ref cimport Py_INCREF
from libc.stdlib cimport atexit
from libcpp.vector cimport vector

from ..._base.mpi_lock cimport note_callback, yield_mpi_lock
from ..._ucx.abi cimport check
from ..._ucx.context cimport Context
from ..._ucx.worker cimport Worker
from .native cimport Peer, UcxNet

from mpi4py import MPI

from ..._base import lifecycle
from ..._base.mpi_library import address_in_mpi
from ..._ucx import abi


cdef extern from "Python.h" nogil:
    void* running_thread "_PyThreadState_UncheckedGet"()
    void* PyGILState_GetThisThreadState()
    void* PyEval_SaveThread()
    ctypedef struct PyThreadState
    void PyEval_RestoreThread(PyThreadState* state)

ctypedef int (*DeleteFunction)(size_t comm, int key, void* value, void* state) noexcept nogil
ctypedef int (*CopyFunction)(size_t comm, int key, void* state, void* value, void* copy,
                             int* is_copied) noexcept nogil
ctypedef int (*CreateKeyval)(CopyFunction copy, DeleteFunction delete, int* key,
                             void* state) noexcept
ctypedef int (*SetAttr)(size_t comm, int key, void* value) noexcept

# In the order of MpiCalls.
MPI_FUNCTIONS = "Isend Issend Irecv Improbe Get_count Imrecv Test Cancel Test_cancelled Iallreduce"

cdef vector[NetWorker*] running
cdef MpiNet* over_mpi = NULL
cdef NetWorker* mpi_worker = NULL
on_release = NULL


cdef void* release_gil() noexcept nogil:
    cdef void* state = running_thread()
    return PyEval_SaveThread() if state and state == PyGILState_GetThisThreadState() else NULL


cdef void retake_gil(void* state) noexcept nogil:
    PyEval_RestoreThread(<PyThreadState*>state)


cdef void note_exit() noexcept nogil:
    # Just before mpi4py's MPI_Finalize, in which peers still get answers.
    for worker in running:
        worker.note_exit()
    stop_mpi_thread()


cdef void stop_mpi_thread() noexcept nogil:
    """MPICH takes no locks inside MPI_Finalize, so only one thread may be in it from then on."""
    if mpi_worker != NULL:
        mpi_worker.stop_thread()


cdef void stop() noexcept nogil:
    while not running.empty():
        running.back().stop()
        running.pop_back()


cdef int finish(size_t comm, int key, void* value, void* state) noexcept nogil:
    if over_mpi != NULL:
        note_callback(True)
        over_mpi.finish()
        note_callback(False)
    return 0


cdef int copy_nothing(size_t comm, int key, void* state, void* value, void* copy,
                      int* is_copied) noexcept nogil:
    is_copied[0] = False
    return 0


def finish_at_finalize():
    """MPI runs these callbacks latest first, and this one also once Python has ended."""
    cdef int key = 0
    (<CreateKeyval><size_t>address_in_mpi("MPI_Comm_create_keyval"))(
        copy_nothing, finish, &key, NULL)
    (<SetAttr><size_t>address_in_mpi("MPI_Comm_set_attr"))(MPI.COMM_SELF.handle, key, NULL)


def _stop_releasing():
    for worker in running:
        worker.call_on_release(NULL)


def _forget_parent():
    global mpi_worker, over_mpi
    running.clear()
    over_mpi = NULL
    mpi_worker = NULL


lifecycle.at_exit(_stop_releasing)
lifecycle.after_fork(_forget_parent)


cdef class Network:
    cdef int start(self, Net* net, bint with_thread, LockHooks hooks) except -1:
        self.worker = new NetWorker(net, hooks)
        check(self.worker.start(with_thread), "start its thread")
        Py_INCREF(self)
        self.worker.call_on_release(on_release)
        running.push_back(self.worker)
        Py_AtExit(note_exit)
        atexit(stop)
        return 0

    def connections(self):
        return self.worker.connections()


cdef class UcxNetwork(Network):
    def __init__(self, Context context):
        cdef Worker watched = Worker(context), rma = Worker(context)
        self.name, self.has_rma = "ucx", True
        self.own_name, self.context, self.workers = secrets.randbits(63), context, (watched, rma)
        self.addresses = watched.address(), rma.address()
        self.start(new UcxNet(context.ucp, context.handle, watched.handle, rma.handle,
                              self.own_name), True, LockHooks(NULL, NULL, NULL))

    def meet(self, u64 name, bytes watched_address, bytes rma_address):
        """Returns a handle for that process. It makes no connection."""
        cdef Peer peer = Peer()
        peer.own_name = self.own_name
        peer.addresses[0], peer.addresses[1] = watched_address, rma_address
        return <size_t>self.worker.meet(name, peer)

    def describe(self):
        return f"UCX {'.'.join(map(str, abi.version()))}"

    def explain(self, int code):
        return f"UCX says: {abi.status_text(code)}"


cdef class MpiNetwork(Network):
    def __init__(self):
        global mpi_worker, over_mpi
        words = [address_in_mpi(f"MPI_{name}") for name in MPI_FUNCTIONS.split()]
        words += [MPI.BYTE.handle, MPI.INT64_T.handle, MPI.SUM.handle]
        words += [MPI.ANY_SOURCE, MPI.ANY_TAG, MPI.COMM_WORLD.Get_attr(MPI.TAG_UB)]
        cdef vector[u64] calls = [word % (1 << 64) for word in words]
        self.name = "mpi"
        self.net = new MpiNet(calls.data(), &mpi_callers)
        self.start(self.net, MPI.Query_thread() == MPI.THREAD_MULTIPLE,
                   LockHooks(release_gil, retake_gil, yield_mpi_lock))
        over_mpi, mpi_worker = self.net, self.worker

    def add_communicator(self, comm):
        """It must be private, and never be freed. Returns its number."""
        return self.net.add_communicator(comm.handle)

    def meet(self, u64 name, u64 own_name, size_t communicator, int rank):
        """Returns a handle for that rank of a communicator that has been added."""
        cdef Peer peer = Peer()
        peer.own_name, peer.communicator, peer.rank = own_name, communicator, rank
        return <size_t>self.worker.meet(name, peer)

    def describe(self):
        return "MPI's own messages"

    def explain(self, int code):
        reason = MPI.Get_error_string(code).splitlines()[-1] if code > 0 else "finalized"
        return f"MPI says: {reason}"
