"""MPI's generalised requests.

MPICH and its kin get their extended kind, which mpi4py does not offer. With the standard kind,
MPICH's Waitall (5.0 and earlier) aborts the job if its list also has a null request. The extended
kind is also polled by MPI's waits and tests, so that those can do our work.

MPICH 3.3 and 3.4a2, from which Cray's descends, hold their global lock all through such a Waitall.
So while a program may be waiting for a request, it is completed from a poll, of whichever request.
"""

from cpython.ref cimport Py_DECREF, Py_INCREF
from libc.string cimport memcmp, memcpy

from ..._base.mpi_lock cimport note_callback

from mpi4py import MPI

from ..._base.mpi_library import address_in_mpi

ctypedef int (*StatusFunction)(void* state, void* status) noexcept
ctypedef int (*FreeFunction)(void* state) noexcept
ctypedef int (*CancelFunction)(void* state, int completed) noexcept
ctypedef int (*WaitFunction)(int count, void** states, double timeout, void* status) noexcept
ctypedef int (*StartFunction)(StatusFunction query, FreeFunction free, CancelFunction cancel,
                              StatusFunction poll, WaitFunction wait, void* state,
                              void* handle) noexcept nogil

cdef object NULL_REQUEST = MPI.REQUEST_NULL
cdef size_t HANDLE_AT = MPI._addressof(NULL_REQUEST) - id(NULL_REQUEST)
cdef size_t HANDLE_BYTES = MPI._sizeof(NULL_REQUEST)
cdef StartFunction start_extended = <StartFunction><size_t>address_in_mpi("MPIX_Grequest_start")

IS_POLLED = start_extended != NULL


cdef inline void* handle_of(request) noexcept:
    return <char*><void*>request + HANDLE_AT


cdef bint is_null(request) noexcept:
    return memcmp(handle_of(request), handle_of(NULL_REQUEST), HANDLE_BYTES) == 0


cdef void make_null(request) noexcept:
    memcpy(handle_of(request), handle_of(NULL_REQUEST), HANDLE_BYTES)


def nullify(request):
    """Make an MPI.Request forget its handle."""
    make_null(request)


def holding(request, anchor):
    """The same request, keeping the anchor alive until it completes. mpi4py does that only for a
    buffer, and not in all calls, so this borrows the hold of a send that is never started."""
    send = MPI.Comm.Send_init(MPI.COMM_SELF, anchor, 0)
    holder = MPI.Request(send)
    send.Free()
    memcpy(handle_of(holder), handle_of(request), HANDLE_BYTES)
    return holder


def start_request(state):
    """MPI calls the state's `on_query`, `on_free` and `on_cancel`, and `on_poll` if IS_POLLED."""
    if start_extended == NULL:
        return MPI.Grequest.Start(state.on_query, state.on_free, state.on_cancel)
    request = MPI.Request()
    cdef void* handle = handle_of(request)
    cdef int code
    with nogil:
        code = start_extended(query, free, cancel, poll, wait, <void*>state, handle)
    if code:
        raise MPI.Exception(code)
    Py_INCREF(state)
    return MPI.Grequest.fromhandle(request.handle)


# The callbacks of the extended kind. Each returns an MPI error code.

cdef int query(void* state, void* target) noexcept with gil:
    status = MPI.Status()
    try:
        (<object>state).on_query(status)
    except BaseException as error:
        return getattr(error, "error_code", MPI.ERR_OTHER)
    finally:
        memcpy(target, <void*><size_t>MPI._addressof(status), MPI._sizeof(status))
    return 0


cdef int free(void* state) noexcept with gil:
    held = <object>state
    Py_DECREF(held)
    held.on_free()
    return 0


cdef int cancel(void* state, int completed) noexcept with gil:
    try:
        (<object>state).on_cancel(completed)
    except MPI.Exception as error:
        return error.error_code
    return 0


cdef int poll(void* state, void* status) noexcept nogil:
    return drive(&state, 1, False)


cdef int wait(int count, void** states, double timeout, void* status) noexcept nogil:
    return drive(states, count, True)


cdef int drive(void** states, int count, bint patiently) noexcept nogil:
    note_callback(True)
    call_on_poll(states, count, patiently)
    note_callback(False)
    return 0


cdef void call_on_poll(void** states, int count, bint patiently) noexcept with gil:
    for state in states[:count]:
        (<object>state).on_poll(patiently)
