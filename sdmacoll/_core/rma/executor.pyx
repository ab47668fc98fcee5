"""Carries out a window's operations. Each is a plan of a step or so."""

cimport cython

from ..._base.native cimport (
    Condition, Link, Step, holds, kNoSignal, kPut, kQuiet, kRecv, kSend, kSignal, kWindow,
    load_system)
from ..._transport.net.native cimport Standing, kBroken, kInWindow, update_word
from ..._ucx.abi cimport UCP_ATOMIC_OP_CSWAP
from ..runtime.executor cimport TeamStall
from ..runtime.fences cimport full_fence
from ..runtime.steps cimport add, add_copy, begin
from ..runtime.team cimport Team, is_off_node
from ..runtime.wait cimport wait
from ..shm.autotuning cimport DIRECT_STORES, SHORTEST_STREAMED

import numpy as np

from ..._base.errors import PeerLostError
from ..runtime import losses as words


@cython.final
cdef class SignalStall(TeamStall):
    cdef int peer, signal

    cdef str doing(self):
        return (f"wait_signal for count {self.need.value} of signal {self.signal} on rank "
                f"{self.team.rank}")

    cdef list lacking(self):
        return [] if holds(self.need) else [self.peer]

    cdef str whereabouts(self, int peer):
        return (f", whose count is {load_system(self.need.word)}"
                + words.among_collectives(self.team, peer))


@cython.final
cdef class OffNodeStall(TeamStall):
    """A wait for an operation on an off-node rank's memory, which outlasts its part in the
    window."""

    cdef int peer
    cdef str operation

    cdef str doing(self):
        return f"a window's {self.operation} on rank {self.team.rank}"

    cdef list lacking(self):
        return [self.peer]

    cdef object trouble(self):
        if self.team.refusal is not None:
            return TeamStall.trouble(self)
        cdef Standing standing = self.team.network.inquire(self.peer)
        if standing < kBroken or holds(self.need):
            return None
        reason = self.team.network.loss(self.peer, standing)
        return PeerLostError(words.loss(self.doing(), self.team.name(self.peer), reason, False))


cdef int await_off_node(Team team, str operation, int peer, Condition need) except -1:
    if holds(need):
        return 0
    cdef OffNodeStall stall = OffNodeStall.__new__(OffNodeStall)
    stall.team, stall.need, stall.peer, stall.bell = team, need, peer, team.bell_of(peer)
    stall.operation = operation
    try:
        return wait(stall, team.timeout, 0)
    except BaseException as error:
        team.fail(error)  # the operation may yet take effect
        raise


@cython.final
cdef class WindowExecutor(Executor):
    def __init__(self, Team team):
        self.team, self.unquiet, self.autotuner = team, set(), Autotuner()
        self.reserve(team.size)
        for peer in range(team.size):
            team.links[peer].base[kWindow] = (
                kInWindow if is_off_node(team, peer) else team.payload_of(peer))

    def local_bytes(self, u64 nbytes):
        """This rank's memory, which stays mapped for as long as the array lives."""
        mapping = self.team.segment.mapping
        start = self.team.payload_of(self.team.rank) - mapping.address
        return np.frombuffer(mapping, np.uint8, nbytes, start)

    cdef int copy(self, u8 kind, u64 address, u64 nbytes, int peer, u64 offset,
                  int signal) except -1:
        cdef Link* own = &self.team.links[self.team.rank]
        cdef Step* step
        own.base[kSend] = own.base[kRecv] = address
        begin(&self.plan, nbytes)
        if nbytes == 0:
            step = add(&self.plan, kSignal, peer, kNoSignal)
        elif kind == kPut:
            step = add_copy(&self.plan, kind, peer, kSend, 0, kWindow, offset, nbytes)
        else:
            step = add_copy(&self.plan, kind, peer, kWindow, offset, kRecv, 0, nbytes)
        step.signal = signal
        if is_off_node(self.team, peer):
            self.unquiet.add(peer)
        self.team.transport.register(address, nbytes)
        if nbytes < SHORTEST_STREAMED or kind != kPut or not self.team.spins:
            return self.execute()
        self.autotuner.stores = NULL
        self.autotuner.choose_stores(DIRECT_STORES, peer, &self.plan)
        self.autotuner.start()
        self.execute()
        self.autotuner.stop(&self.plan, False)
        return 0

    cdef u64 atomic(self, int peer, u64 offset, int op, int width, u64 operand, u64 compare,
                    bint fetch) except? 0xfeed:
        """`op` is a UCP_ATOMIC_OP. The result is the old value if `fetch` asks for that."""
        cdef u64 word = self.team.payload_of(peer) + offset
        cdef bint swaps = op == UCP_ATOMIC_OP_CSWAP
        if is_off_node(self.team, peer):
            await_off_node(self.team, "atomic", peer, self.team.network.atomic(
                peer, op, offset, width, compare if swaps else operand, operand if swaps else 0))
            return self.team.network.atomic_reply(peer) & (~0ULL >> 64 - 8 * width)
        return update_word(<void*>word, width, op, operand, compare)

    cdef int quiet(self) except -1:
        full_fence()  # the CPU's puts and gets before any later one, such as of a flag
        if not self.team.transport.abilities.queued:
            return 0
        if self.team.network is not None:
            return self.quiet_off_node()
        begin(&self.plan, 0)
        for peer in range(self.team.size):
            add(&self.plan, kQuiet, peer, kNoSignal)
        self.execute()
        self.team.transport.unregister()
        return 0

    cdef int quiet_off_node(self) except -1:
        """Steps with on-node ranks were complete at once."""
        cdef int peer
        for peer in self.unquiet:  # start them all first
            self.team.network.quiet(peer)
        for peer in self.unquiet:
            await_off_node(self.team, "quiet", peer, self.team.network.quiet(peer))
        self.unquiet.clear()
        return 0

    cdef int wait_signal(self, int peer, u64 count, int signal, double timeout) except -1:
        """It leaves the plan alone, so one thread may wait while another puts."""
        cdef Condition need = Condition(self.team.links[peer].inbox + signal, count)
        if holds(need):
            return 0
        cdef SignalStall stall = SignalStall.__new__(SignalStall)
        stall.team, stall.need, stall.peer, stall.signal = self.team, need, peer, signal
        stall.bell = self.team.bell_of(peer)
        return wait(stall, timeout, self.team.spins)

    cdef str doing(self):
        return f"a window's transfer on rank {self.team.rank}"
