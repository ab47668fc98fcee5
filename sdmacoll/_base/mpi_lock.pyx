"""Lets other threads into MPI from inside one of its callbacks.

Up to 3.4a2, from which Cray's descends, MPICH holds its global lock while it polls a generalised
request, and at the start of MPI_Finalize. Our callbacks may need a lock there whose holder is
waiting to enter MPI. Between two polls of a Waitany, MPICH yields its own, however deep.
"""

from .mpi_library import address_in_mpi


cdef extern from * nogil:
    "static thread_local int callback_depth;"
    int callback_depth

ctypedef int (*StatusFunction)(void* state, void* status) noexcept nogil
ctypedef int (*StateFunction)(void* state) noexcept nogil
ctypedef int (*Start)(StatusFunction query, StateFunction free, void* cancel, StatusFunction poll,
                      void* wait, void* state, size_t* request) noexcept nogil
ctypedef int (*Complete)(size_t request) noexcept nogil
ctypedef int (*Waitany)(int count, size_t* requests, int* index, void* status) noexcept nogil


cdef struct Pause:
    size_t request
    int polls


cdef Start start = <Start><size_t>address_in_mpi("MPIX_Grequest_start")
cdef Complete complete = <Complete><size_t>address_in_mpi("MPI_Grequest_complete")
cdef Waitany wait_any = <Waitany><size_t>address_in_mpi("MPI_Waitany")


cdef int query(void* state, void* status) noexcept nogil:
    return 0


cdef int forget(void* state) noexcept nogil:
    return 0


cdef int poll(void* state, void* status) noexcept nogil:
    cdef Pause* pause = <Pause*>state
    pause.polls += 1
    return complete(pause.request) if pause.polls == 2 else 0


cdef void note_callback(bint is_entering) noexcept nogil:
    global callback_depth
    callback_depth += 1 if is_entering else -1


cdef bint yield_mpi_lock() noexcept nogil:
    """Call it without the GIL. Returns whether this thread may hold that lock."""
    cdef Pause pause = Pause(0, 0)
    cdef size_t status[8]
    cdef size_t request
    cdef int index
    if callback_depth == 0 or start == NULL:
        return False
    if start(query, forget, NULL, poll, NULL, &pause, &pause.request) == 0:
        request = pause.request
        wait_any(1, &request, &index, status)
    return True
