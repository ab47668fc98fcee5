cimport cython
from libcpp.vector cimport vector

from ..._base.native cimport Plan, Step, u32, u64
from ..._transport.contract cimport Abilities
from ..call.arguments cimport Arguments
from ..collective.fifo cimport CollectiveQueue, Outcome
from .autotuning cimport Autotuner
from .combining_tree cimport CombiningTree
from .control_block cimport ControlBlock, Header, Places
from .planner cimport Extents


@cython.final
cdef class ShmExecutor(CollectiveQueue):
    cdef ControlBlock control
    cdef CombiningTree tree  # or None
    cdef Abilities can  # for the current call
    cdef u32 unchecked
    cdef readonly Autotuner autotuner

    # The current call.
    cdef Plan handshake  # a kPost, then kAwaits
    cdef vector[Step] handshake_steps
    cdef bint is_on_tree  # then `handshake` is only for ranks that turn out to differ
    cdef u64 token
    cdef u32 awaited
    cdef u32 typed  # TYPED, if we or an awaited rank offer that
    cdef bint is_starting  # its body is planned, but waits for peers' signal handlers
    cdef bint writes_to_peers  # to a receive buffer that it has mapped
    cdef vector[u32] offers  # of a personalized call: ours, and those of the awaited ranks

    cdef inline Places places_of(self, Arguments arguments, bint wanted) noexcept nogil
    cdef inline Places granted(self, Arguments arguments, Places places) noexcept nogil
    cdef inline void try_stores(self) noexcept nogil
    cdef bint bind_operands(self) noexcept nogil
    cdef bint lacks_header(self) noexcept nogil
    cdef inline bint meets_handler(self) noexcept nogil
    cdef inline void copy_inline_blocks(self) noexcept nogil
    cdef Outcome begin_body(self) noexcept nogil
    cdef Outcome begin_reduction(self) noexcept nogil
    cdef Outcome begin_personalized(self) noexcept nogil
    cdef inline Extents extents_of(self, int peer, Header* header) noexcept nogil
    cdef Outcome bind_blocks(self) noexcept nogil
    cdef Outcome run_body(self) noexcept nogil
    cdef bint bind_region(self, int peer, int region, u64 offset=*) noexcept nogil
