from .._base.native cimport Bell, Cursor, Link, Plan, u32, u64


# All that a planner may know of a transport. Every rank of a communicator has the same.
cdef struct Abilities:
    u64 inline_bytes  # the largest block that travels with a header; 0 for none
    u64 direct_bytes  # from here up, a receive buffer that peers can map is offered instead
    u64 chunk         # size of one staging slot; 0 if there is no staging
    u32 depth         # staging slots for each sender
    bint pull         # receivers can read peers' memory, so one staged copy serves them all
    bint any_memory   # it reaches peers' ordinary memory too, not only what they have mapped
    bint queued       # steps take effect later, in order only as ring.h describes
    # A communicator's executor sets these.
    bint has_tree     # it has a combining tree
    bint is_oversubscribed
    u64 most_read_flat  # of all ranks' headers by each; a call that needs more takes the tree


cdef enum Progress:
    FINISHED
    BLOCKED  # the cursor says on what
    FAULTED  # fault() says why


# A rank's part of the segment, which holds its counters and staging.
cdef struct Part:
    u64 address
    u64 nbytes
    Bell* bell  # to be rung after each signal to that rank


cdef class Transport:
    cdef readonly str name
    cdef readonly Abilities abilities
    cdef readonly bint maps  # its copies follow typemaps
    cdef int rank
    cdef int size
    cdef Link* links
    cdef const Part* parts
    cdef Bell* engine_bell
    cdef bint peer_is_gone  # after FAULTED: the step's peer no longer exists

    cdef int attach(self, Link* links, const Part* parts) except -1
    cdef Progress advance(self, const Plan* plan, Cursor* cursor) noexcept nogil
    cdef void register(self, u64 address, u64 nbytes) noexcept nogil
    cdef void unregister(self) noexcept nogil
    cdef void settle(self) noexcept nogil
    cdef void detach(self) noexcept nogil
    cdef bint progress_inline(self) noexcept nogil
    cdef void stop_polling(self) noexcept nogil
    cdef str fault(self)
