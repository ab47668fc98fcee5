"""The ranks of one communicator or window, and how they learn that one is gone."""

import weakref

cimport cython
from libc.math cimport INFINITY

from ..._base.lines cimport LINE_PAIR
from ..._base.native cimport load_system, ring_bell, store_system
from ..._memory.arenas cimport Arenas
from ..._transport.net.native cimport Span, kAnswering
from ..._transport.net.networks cimport stop_mpi_thread
from .fences cimport full_fence, load_words, store_words

from mpi4py import MPI

from ..._base import lifecycle
from ..._base.errors import Error, MismatchError, PeerLostError
from ..._transport.net.networks import finish_at_finalize
from . import losses as words, mpi_progress


cdef enum:
    SPINS = 256  # a few microseconds

FINALIZED = "called MPI.Finalize"

cdef object teams = weakref.WeakSet()
cdef str farewell = None  # set once the process is on its way out
cdef bint is_failing = False


cdef inline u64 whole_lines(u64 nbytes) noexcept:
    return (nbytes + LINE_PAIR - 1) // LINE_PAIR * LINE_PAIR


cpdef u64 part_bytes(int size, int signals, u64 payload_bytes, u64 notice_bytes=0) noexcept:
    """Each rank's part of a team's segment holds its Presence, a row of counters for each rank
    of its machine to write, and a payload that belongs to the team's user."""
    return (whole_lines(sizeof(Presence) + notice_bytes) + size * whole_lines(signals * sizeof(u64))
            + whole_lines(payload_bytes))


@cython.final
cdef class Departures:
    """Called, it says whether all of this machine's ranks have left in good order, so that none of
    their writes can still be on its way. It does not keep the team from closing."""

    cdef object segment
    cdef vector[Presence*] presences

    def __call__(self):
        for presence in self.presences:
            if load_system(&presence.state) != LEFT or not presence.orderly:
                return False
        return True


# The collector finalizes a garbage cycle in any order, and a program's finalizers may communicate.
# Hidden from it, a team and all that it holds last until they have run.
@cython.no_gc
@cython.final
cdef class Team:
    """A signal rings its sender's bell, since a waiter knows whom it lacks. With `rings_receiver`
    it rings the receiver's, who can then wait for anyone.

    A rank on another machine has a mailbox here in place of a row: the mirror of its Presence, its
    counters, and `box_payload` bytes. It can also reach the first `exposed` bytes of the payload.
    """

    def __init__(self, str noun, machine, Transport transport, segment, int signals,
                 bint rings_receiver=False, u64 notice_bytes=0, u64 box_payload=0, u64 exposed=0):
        cdef u64 rows = whole_lines(sizeof(Presence) + notice_bytes)
        cdef u64 row = whole_lines(signals * sizeof(u64)), ours, theirs, boxes, state
        cdef int peer
        self.closed = True  # until there is something to close
        self.noun, self.rank, self.size = noun, machine.rank, len(machine.processes)
        self.processes, self.transport, self.segment = machine.processes, transport, segment
        self.timeout = INFINITY if machine.timeout is None else machine.timeout
        # Spinning only delays a peer, or an engine thread, that needs this CPU.
        self.spins = 0 if machine.oversubscribed or transport.abilities.queued else SPINS
        for process in self.processes:
            self.local_ranks.push_back(-1 if process.heap is None else self.seated)
            self.seated += process.heap is not None
        self.payload_offset = part_bytes(self.seated, signals, 0, notice_bytes)
        self.links.resize(self.size)
        ours = segment.address(self.rank)
        if isinstance(transport, NetTransport):
            self.network, state = transport, <u64>&(<Presence*>ours).state
            self.box_payload_offset = rows + row
            self.box_bytes = rows + row + whole_lines(box_payload)
            self.network.kept.append(segment)
            boxes = self.network.open(
                self.box_bytes, state - ours, Span(state, ours + rows - state),
                Span(ours + self.payload_offset, exposed), &(<Presence*>ours).bell)
        for peer in range(self.size):
            if is_off_node(self, peer):
                theirs = boxes + peer * self.box_bytes
                self.heaps.push_back(NULL)
                self.presences.push_back(<Presence*>theirs)
                self.parts.push_back(Part(0, 0, NULL))
                self.links[peer].inbox = <u64*>(theirs + rows)
                self.links[peer].outbox = <u64*>(self.rank * self.box_bytes + rows)
                continue
            theirs = segment.address(peer)
            heap = <Arenas?>self.processes[peer].heap
            self.heaps.push_back(<void*>heap)
            self.presences.push_back(<Presence*>theirs)
            self.parts.push_back(Part(
                theirs, segment.sizes[peer],
                &(<Presence*>(theirs if rings_receiver else ours)).bell))
            self.links[peer].inbox = <u64*>(ours + rows + self.local_ranks[peer] * row)
            self.links[peer].outbox = <u64*>(theirs + rows + self.local_ranks[self.rank] * row)
        transport.attach(self.links.data(), self.parts.data())
        self.closed = False
        teams.add(self)

    def __del__(self):
        self.close(farewell or f"dropped its last reference to the {self.noun}", not is_failing)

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
        """That of an off-node rank is the one in its mailbox here."""
        return <u64>self.presences[rank] + (
            self.box_payload_offset if is_off_node(self, rank) else self.payload_offset)

    cdef u64 place_with(self, int peer) noexcept nogil:
        """Of the payload in our mailbox with an off-node rank."""
        return self.rank * self.box_bytes + self.box_payload_offset

    cdef Bell* bell_of(self, int peer) noexcept nogil:
        """What to sleep on for a peer's signal."""
        return &self.presences[self.rank if is_off_node(self, peer) else peer].bell

    cdef bint help_out(self, bint stays_awake) noexcept nogil:
        if stays_awake:
            return self.transport.progress_inline()
        self.transport.stop_polling()
        return False

    cdef u64 reach(self, int peer, u64 offset) noexcept nogil:
        """The address of an offset in the peer's heap, or 0: see mapping_error."""
        return (<Arenas>self.heaps[peer]).reach(offset)

    cdef object mapping_error(self, int peer, str doing):
        return MemoryError(
            f"{doing} cannot map rank {peer}'s shared arrays; raise `ulimit -v` if it is set")

    cdef object departures(self):
        cdef Departures departures = Departures()
        departures.segment = self.segment
        for peer in range(self.size):
            if not is_off_node(self, peer):
                departures.presences.push_back(self.presences[peer])
        return departures

    cdef bint is_running(self, int peer) noexcept nogil:
        """Of an off-node rank, this and its Presence are as of an earlier time of asking."""
        if is_off_node(self, peer):
            return self.network.inquire(peer) == kAnswering
        return (<Arenas>self.heaps[peer]).has_owner()

    cdef bint has_answered(self, int peer) noexcept:
        return not is_off_node(self, peer) or self.network.has_answered(peer)

    cdef bint is_gone(self, int peer) noexcept nogil:
        return load_system(&self.presences[peer].state) != PRESENT or not self.is_running(peer)

    cdef bint is_anyone_gone(self) noexcept nogil:
        """Or may be: off-node ranks are asked only by a task that lacks them."""
        cdef int peer
        for peer in range(self.size):
            if is_off_node(self, peer) or self.is_gone(peer) or load_system(
                    &self.presences[peer].has_sent_all):
                return True
        return False

    cdef int refuse(self) except -1:
        raise self.refusal[0](self.refusal[1])

    cdef int fail(self, error) except -1:
        """A call was cut short, so this rank is out of step for good. Tell the peers why."""
        if self.refusal is not None:
            return 0
        self.stop(
            type(error) if isinstance(error, Error) else Error,
            words.failed_earlier(self.noun, error))
        if isinstance(error, MismatchError):
            self.announce(MISMATCHED, str(error), False)
        else:
            self.announce(FAILED, words.giving_up(error), False)
        return 0

    def set_timeout(self, double seconds):
        self.timeout = seconds

    def give_up(self, error):
        self.fail(error)

    def remark(self, str text):
        """Leave word for peers that wait in vain. It follows the end of an empty reason."""
        cdef bytes encoded = text.encode(errors="replace")[:REASON_BYTES - 2]
        if self.refusal is None and not read_reason(self, self.rank)[0]:
            write_reason(self, b"\0" + encoded)

    def remark_of(self, int peer):
        reason, remark = read_reason(self, peer)[:2]
        return "" if reason else remark

    cdef void announce(self, State state, str reason, bint orderly) noexcept:
        cdef Presence* presence = self.presences[self.rank]
        cdef bytes text = reason.encode(errors="replace")[:REASON_BYTES - 1]
        self.transport.settle()  # our last signals arrive before the news
        store_system(&presence.orderly, orderly)
        store_system(&presence.finished, self.finished)
        write_reason(self, text)
        store_system(&presence.state, state)  # the release publishes those
        full_fence()  # the news before the program's next write to a buffer that it had granted
        ring_bell(&presence.bell)
        if state >= FAILED and self.network is not None:
            self.network.withdraw_bulks()

    cdef object loss_of(self, int peer, str doing, bint is_gone=False):
        """The exception to raise if `peer` will do no more in this team, or else None."""
        cdef Presence* presence = self.presences[peer]
        running = not is_gone and self.is_running(peer)
        cdef u64 state = load_system(&presence.state)
        if running and state == PRESENT:
            return None
        reason = reason_of(self, peer)
        if state == MISMATCHED:
            return MismatchError(words.found_by(doing, peer, reason))
        return PeerLostError(words.loss(doing, self.name(peer), reason, is_orderly(self, peer)))

    def failure_of(self, int peer, str doing):
        """Likewise, but a rank that went in good order is taken to have done its part."""
        if self.closed or not self.is_gone(peer) or is_orderly(self, peer):
            return None
        return self.loss_of(peer, doing)

    cdef str name(self, int peer):
        return words.name(peer, self.processes[peer])


cdef void write_reason(Team team, bytes text) noexcept:
    text += bytes(sizeof(u64) - len(text) % sizeof(u64))
    store_words(team.presences[team.rank].reason, <char*>text, len(text))


cdef list read_reason(Team team, int peer):
    """The texts between its null characters."""
    cdef char text[REASON_BYTES]
    load_words(text, team.presences[peer].reason, REASON_BYTES)
    return text[:REASON_BYTES].decode(errors="replace").split("\0", 2)


cdef inline bint is_orderly(Team team, int peer) noexcept:
    return load_system(&team.presences[peer].orderly) != 0


cdef str reason_of(Team team, int peer):
    return read_reason(team, peer)[0] or (
        team.network.loss(peer, team.network.inquire(peer)) if is_off_node(team, peer)
        else "was killed or crashed")


def ending_of(process, int rank, str doing):
    """The exception to raise if the process has ended, or else None. Open teams may know why."""
    cdef Team team
    cdef int peer
    cdef bint has_ended = process.heap is not None and not (<Arenas>process.heap).has_owner()
    name = words.name(rank, process)
    for team in list(teams):
        if team.closed or process not in team.processes:
            continue
        peer = team.processes.index(process)
        if not team.is_gone(peer):
            continue
        reason = reason_of(team, peer)
        if reason != FINALIZED and team.is_running(peer):
            continue
        has_ended = True
        if load_system(&team.presences[peer].state) != LEFT or reason.startswith(
                ("exited", FINALIZED)):  # or else it left that team earlier
            return PeerLostError(words.loss(doing, name, reason, is_orderly(team, peer)))
    return PeerLostError(words.loss(doing, name, "has ended", False)) if has_ended else None


def _note_exit(str cause=None):
    """Leave word of why we are going. Later exit handlers may still communicate."""
    global farewell, is_failing
    cdef Team team
    if not is_failing:
        is_failing = cause is not None
        farewell = f"exited with {cause}" if is_failing else "exited"
    for team in list(teams):
        if team.refusal is None:
            team.announce(PRESENT, farewell, not is_failing)


def _close_all(*_):
    with nogil:
        stop_mpi_thread()
    lifecycle.run_finalize_hooks()
    for team in list(teams):
        team.close(FINALIZED)
    mpi_progress.stop()


def _disown():
    cdef Team team
    for team in teams:
        team.closed = True
        team.abort = NULL
        team.stop(Error, words.inherited(team.noun))


cdef bint watching_finalize = False


def watch_finalize():
    """MPI.Finalize waits for all ranks, so peers must hear first that this one is done."""
    global watching_finalize
    if not watching_finalize:
        watching_finalize = True
        lifecycle.watch_sys_exit()
        finish_at_finalize()
        mpi_progress.start()
        MPI.COMM_SELF.Set_attr(MPI.Comm.Create_keyval(delete_fn=_close_all), True)


lifecycle.at_failure(_note_exit)
lifecycle.at_exit(_note_exit)
lifecycle.after_fork(_disown)
