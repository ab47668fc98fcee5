"""The ranks of one communicator or window on a machine, and how they learn that one is gone."""

import atexit
import os
import sys
import weakref

cimport cython
from libc.math cimport INFINITY
from libc.string cimport memcpy

from .._base.native cimport load_system, ring_bell, store_system
from .._memory.arenas cimport Arenas

from mpi4py import MPI

from .._base.errors import Error, MismatchError, PeerLostError
from .._memory.processes import HOST


cdef enum:
    LINE_PAIR = 128  # what the adjacent-line prefetcher shares between cores
    SPINS = 256      # a few microseconds

finalize_hooks = []  # called at the start of MPI.Finalize

cdef object teams = weakref.WeakSet()
cdef str farewell = None  # set once the process is on its way out
cdef bint exit_error = False


cdef inline u64 whole_lines(u64 nbytes) noexcept:
    return (nbytes + LINE_PAIR - 1) // LINE_PAIR * LINE_PAIR


cpdef u64 part_bytes(int size, int signals, u64 payload_bytes) noexcept:
    """Each rank's part of a team's segment holds its Presence, a row of counters for each rank to
    write, and a payload that belongs to the team's user."""
    return (whole_lines(sizeof(Presence)) + size * whole_lines(signals * sizeof(u64))
            + whole_lines(payload_bytes))


@cython.final
cdef class Departures:
    """Called, it says whether all ranks have left in good order, so that none of their writes can
    still be on its way. It does not keep the team from closing."""

    cdef object segment
    cdef vector[Presence*] presences

    def __call__(self):
        for presence in self.presences:
            if load_system(&presence.state) != LEFT or not presence.orderly:
                return False
        return True


@cython.final
cdef class Team:
    """A signal rings its sender's bell, since a waiter knows whom it lacks. With `rings_receiver`
    it rings the receiver's, who can then wait for anyone."""

    def __init__(self, str noun, machine, Transport transport, segment, int signals,
                 bint rings_receiver=False):
        cdef u64 rows = whole_lines(sizeof(Presence)), row = whole_lines(signals * sizeof(u64))
        cdef u64 ours, theirs
        cdef int peer
        self.closed = True  # until there is something to close
        self.noun, self.rank, self.size = noun, machine.rank, len(machine.processes)
        self.processes, self.transport, self.segment = machine.processes, transport, segment
        self.timeout = INFINITY if machine.timeout is None else machine.timeout
        # Spinning only delays a peer, or an engine thread, that needs this CPU.
        self.spins = 0 if machine.crowded or transport.abilities.queued else SPINS
        self.payload_offset = part_bytes(self.size, signals, 0)
        self.links.resize(self.size)
        ours = segment.address(self.rank)
        for peer in range(self.size):
            theirs = segment.address(peer)
            heap = <Arenas?>self.processes[peer].heap
            self.heaps.push_back(<void*>heap)
            self.presences.push_back(<Presence*>theirs)
            self.parts.push_back(Part(
                theirs, segment.sizes[peer],
                &(<Presence*>(theirs if rings_receiver else ours)).bell))
            self.links[peer].inbox = <u64*>(ours + rows + peer * row)
            self.links[peer].outbox = <u64*>(theirs + rows + self.rank * row)
        transport.attach(self.links.data(), self.parts.data())
        self.closed = False
        teams.add(self)

    def __del__(self):
        self.close(farewell or f"dropped its last reference to the {self.noun}", not exit_error)

    def close(self, str reason, bint orderly=True):
        """Leave the team. This needs nothing from peers, and is no error if we did our part."""
        if self.closed:
            return
        self.closed = True
        cdef bint is_news = self.refusal is None
        self.stop(Error, f"the {self.noun} is closed: this rank {reason}")
        if is_news:
            # In the middle of a call, this takes back the buffers that its header granted.
            self.announce(FAILED if self.users else LEFT, reason, orderly)
        if self.users == 0:
            self.release()

    cdef void stop(self, kind, str message) noexcept:
        self.refusal = kind, message
        store_system(&self.stopped, True)
        if self.abort != NULL:
            store_system(self.abort, True)
            self.abort = NULL

    cdef void release(self) noexcept:
        self.transport.detach()
        self.segment = None

    cdef u64 payload_of(self, int rank) noexcept nogil:
        return <u64>self.presences[rank] + self.payload_offset

    cdef u64 reach(self, int peer, u64 offset) noexcept nogil:
        """The address of an offset in the peer's heap, or 0: see mapping_error."""
        return (<Arenas>self.heaps[peer]).reach(offset)

    cdef object mapping_error(self, int peer, str doing):
        return MemoryError(
            f"{doing} cannot map rank {peer}'s shared arrays; raise `ulimit -v` if it is set")

    cdef object departures(self):
        cdef Departures departures = Departures()
        departures.segment, departures.presences = self.segment, self.presences
        return departures

    cdef bint is_gone(self, int peer) noexcept nogil:
        return (load_system(&self.presences[peer].state) != PRESENT
                or not (<Arenas>self.heaps[peer]).has_owner())

    cdef bint is_anyone_gone(self) noexcept nogil:
        cdef int peer
        for peer in range(self.size):
            if self.is_gone(peer) or load_system(&self.presences[peer].has_sent_all):
                return True
        return False

    cdef int refuse(self) except -1:
        raise self.refusal[0](self.refusal[1])

    cdef int fail(self, error) except -1:
        """A call was cut short, so this rank is out of step for good. Tell the peers why."""
        if self.refusal is not None:
            return 0
        cause = f"{type(error).__name__}: {error}" if str(error) else type(error).__name__
        self.stop(
            type(error) if isinstance(error, Error) else Error,
            f"the {self.noun} failed earlier and can only be freed; the failure was {cause}")
        if isinstance(error, MismatchError):
            self.announce(MISMATCHED, str(error), False)
        else:
            self.announce(FAILED, f"gave up with {cause}", False)
        return 0

    cdef void announce(self, State state, str reason, bint orderly) noexcept:
        cdef Presence* presence = self.presences[self.rank]
        cdef bytes text = reason.encode(errors="replace")[:REASON_BYTES - 1]
        self.transport.settle()  # our last signals arrive before the news
        presence.orderly, presence.finished = orderly, self.finished
        memcpy(presence.reason, <char*>text, len(text) + 1)
        store_system(&presence.state, state)
        ring_bell(&presence.bell)

    cdef object loss_of(self, int peer, str doing, bint is_gone=False):
        """The exception to raise if `peer` will do no more in this team, or else None."""
        cdef Presence* presence = self.presences[peer]
        running = not is_gone and (<Arenas>self.heaps[peer]).has_owner()
        cdef u64 state = load_system(&presence.state)
        if running and state == PRESENT:
            return None
        reason = presence.reason.decode(errors="replace") or "was killed or crashed"
        if state == MISMATCHED:
            return MismatchError(f"{doing} cannot finish, because rank {peer} found that {reason}")
        return PeerLostError(f"{doing} needs {self.name(peer)}, which {reason}")

    cdef str name(self, int peer):
        return f"rank {peer} (pid {self.processes[peer].pid} on {HOST})"


def _note_exit():
    """Leave word of why we are going. Later exit handlers may still communicate."""
    global exit_error, farewell
    cdef Team team
    error = getattr(sys, "last_value", None)
    exit_error = error is not None
    farewell = "exited" if error is None else f"exited with {type(error).__name__}: {error}"
    for team in list(teams):
        if team.refusal is None:
            team.announce(PRESENT, farewell, not exit_error)


def _close_all(*_):
    for hook in finalize_hooks:
        hook()
    for team in list(teams):
        team.close("called MPI.Finalize")


def _disown():
    cdef Team team
    for team in teams:
        team.closed = True
        team.abort = NULL
        team.stop(
            Error, f"this {team.noun} belongs to the parent process: a forked child cannot use it")


cdef bint watching_finalize = False


def watch_finalize():
    """MPI.Finalize waits for all ranks, so peers must hear first that this one is done."""
    global watching_finalize
    if not watching_finalize:
        watching_finalize = True
        MPI.COMM_SELF.Set_attr(MPI.Comm.Create_keyval(delete_fn=_close_all), True)


atexit.register(_note_exit)
os.register_at_fork(after_in_child=_disown)
