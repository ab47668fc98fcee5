"""Runs plans whose peers may be on other machines. Steps with near peers go to their own transport.

A far rank's addresses are places, as zone.h has them. These plans have one round, and no quiet
step with a far rank: `quiet` is for that.
"""

import atexit as python_exit
import os
import secrets

cimport cython
from cpython.pylifecycle cimport Py_AtExit
from cpython.ref cimport Py_DECREF, Py_INCREF
from libc.stdlib cimport atexit
from posix.mman cimport (
    MADV_DONTNEED, MAP_ANONYMOUS, MAP_FAILED, MAP_NORESERVE, MAP_PRIVATE, PROT_READ, PROT_WRITE,
    madvise, mmap, munmap)

from ..._base.native cimport (
    Link, Transfer, kGet, kNoSignal, kPut, kSignal, kWait, transfer_of, try_wait)
from ..._ucx.abi cimport check
from ..._ucx.context cimport Context, Memory
from ..._ucx.worker cimport Worker
from ..contract cimport BLOCKED, FAULTED, FINISHED, Part
from .native cimport Layout, Cargo, kBroken, kExited, kInWindow, kNoCounter, kSilent

from ..._base import settings
from ..._ucx import abi


cdef extern from "Python.h":
    int Py_AddPendingCall(int (*call)(void*) noexcept, void* argument) nogil


cdef enum:
    SHORT_PUT = 64 << 10  # up to here, a put into a window travels with its signal

cdef Wire* running = NULL
cdef list leaving = []


cdef void note_exit() noexcept nogil:
    # Just before mpi4py's MPI_Finalize, in which the thread goes on answering.
    if running != NULL:
        running.note_exit()


cdef void stop() noexcept nogil:
    if running != NULL:
        running.stop()


cdef int release_now(void* _) noexcept:
    release_memory()
    return 0


cdef void release_soon() noexcept nogil:
    # That needs the GIL, which the progress thread never takes. If Python's queue is full, it is
    # left to the next release, close or set-up.
    Py_AddPendingCall(release_now, NULL)


def _stop_releasing():
    if running != NULL:
        running.call_on_release(NULL)


def _forget_parent():
    global running
    running = NULL
    leaving.clear()


python_exit.register(_stop_releasing)
os.register_at_fork(after_in_child=_forget_parent)


@cython.final
cdef class Network:
    """Make one for the process. It is never torn down, which would need the peers' help."""

    def __init__(self, Context context):
        global running
        cdef Worker watched = Worker(context), rma = Worker(context)
        self.name, self.context, self.workers = secrets.randbits(63), context, (watched, rma)
        self.addresses = watched.address(), rma.address()
        self.wire = new Wire(context.ucp, context.handle, watched.handle, rma.handle, self.name)
        check(self.wire.start(), "start its progress thread")
        Py_INCREF(self)
        running = self.wire
        running.call_on_release(release_soon)
        Py_AtExit(note_exit)
        atexit(stop)

    def meet(self, u64 name, bytes watched_address, bytes rma_address):
        """Returns a handle for that process. It makes no connection."""
        return <size_t>self.wire.meet(name, watched_address, rma_address)

    def connections(self):
        return self.wire.connections()


cpdef release_memory():
    """Free what belonged to teams that all ranks have left."""
    for transport in leaving[:]:
        if (<UcxTransport>transport).reap():
            leaving.remove(transport)
    return len(leaving)


@cython.final
cdef class UcxTransport(Transport):
    def __init__(self, Network network, Transport near, peers, is_far, ids):
        """All ranks' `ids` give the same numbers, which no other team has."""
        self.name, self.rank, self.size = "ucx", near.rank, near.size
        self.network, self.near, self.is_far, self.ids = network, near, is_far, ids
        for peer in peers:
            self.peers.push_back(<Peer*><size_t>peer)
        self.id, self.kept, self.longest_silence = next(ids), [], settings.SILENCE.get()
        self.abilities, self.maps = near.abilities, near.maps
        self.abilities.queued = True

    def __dealloc__(self):
        if self.mailboxes.address:
            munmap(<void*>self.mailboxes.address, self.mailboxes.bytes)

    def subset(self, int rank, members):
        return UcxTransport(
            self.network, self.near.subset(rank, members),
            [<size_t>self.peers[member] for member in members],
            [self.is_far[member] for member in members], self.ids)

    def renumber(self, ids):
        """Give these ids to the transports that are made from it."""
        self.ids = ids

    def describe(self):
        between = f"UCX {'.'.join(map(str, abi.version()))}"
        if sum(self.is_far) == self.size - 1:
            return f"{between} to every other rank"
        return f"{between} between machines; within one, {self.near.describe()}"

    cdef u64 open(self, u64 box_bytes, u64 mirror_offset, Span status, Span window,
                  Bell* bell) except 0:
        """Returns the address of the mailboxes. They take memory only where peers write."""
        cdef u64 nbytes = box_bytes * self.size
        cdef void* start = mmap(NULL, nbytes, PROT_READ | PROT_WRITE,
                                MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0)
        if start == MAP_FAILED:
            raise MemoryError(f"cannot map {nbytes} bytes; raise `ulimit -v` if it is set")
        self.mailboxes, self.window, self.engine_bell = Span(<u64>start, nbytes), window, bell
        self.zone = new Zone(
            self.network.wire, self.id, self.rank, self.peers,
            Layout(self.mailboxes, box_bytes, mirror_offset, status, window, bell))
        Py_INCREF(self)  # not even the interpreter's end may free it before `reap`
        return <u64>start

    def expose_window(self):
        """Returns its address and packed key."""
        if self.window.bytes == 0:
            return 0, b""
        self.registration = Memory(self.network.context, self.window.bytes, self.window.address)
        return self.window.address, self.registration.pack()

    def learn_window(self, int peer, u64 address, bytes key):
        if self.is_far[peer]:
            self.zone.learn_window(peer, address, key)

    cdef int attach(self, Link* links, const Part* parts) except -1:
        Transport.attach(self, links, parts)
        return self.near.attach(links, parts)

    cdef void detach(self) noexcept nogil:
        self.zone.leave()
        with gil:
            leaving.append(self)
            release_memory()

    cdef bint reap(self) except -1:
        if self.zone == NULL or not self.zone.is_released():
            return False
        del self.zone
        self.zone = NULL
        if self.registration is not None:
            self.registration.close()
        self.kept.clear()
        madvise(<void*>self.mailboxes.address, self.mailboxes.bytes, MADV_DONTNEED)
        Py_DECREF(self)
        return True

    cdef bint attend(self) noexcept nogil:
        return self.network.wire.attend()

    cdef void stop_attending(self) noexcept nogil:
        self.network.wire.stop_attending()

    cdef str fault(self):
        return self.near.fault()

    cdef Progress advance(self, const Plan* plan, Cursor* cursor) noexcept nogil:
        cdef const Step* step
        while cursor.index < plan.count:
            step = &plan.steps[cursor.index]
            if step.kind == kWait:
                if not try_wait(step[0], self.links[step.peer], cursor[0]):
                    return BLOCKED
            elif not self.is_far[step.peer]:
                if self.run_near(plan, step) == FAULTED:
                    return FAULTED
            else:
                cursor.index += self.issue(plan, cursor) - 1
            cursor.index += 1
        return FINISHED

    cdef Progress run_near(self, const Plan* plan, const Step* step) noexcept nogil:
        cdef Plan single = plan[0]
        cdef Cursor cursor
        single.steps, single.count = <Step*>step, 1
        cursor.round = cursor.index = cursor.partial = 0
        cdef Progress progress = self.near.advance(&single, &cursor)
        self.peer_is_gone = self.near.peer_is_gone
        return progress

    cdef int issue(self, const Plan* plan, const Cursor* cursor) noexcept nogil:
        """Start a step, with the next if that completes a put-signal. Returns how many it took."""
        cdef const Step* step = &plan.steps[cursor.index]
        cdef Cargo pieces[2]
        cdef Transfer transfer
        cdef int count = 0, taken = 0
        while True:
            taken += 1
            if step.kind != kSignal:
                transfer = transfer_of(plan[0], step[0], 0, self.links, self.rank)
                if step.kind == kGet:
                    self.zone.transfer(
                        step.peer, False, transfer.target, transfer.source, transfer.bytes)
                elif transfer.target & kInWindow and transfer.bytes > SHORT_PUT:
                    self.zone.transfer(
                        step.peer, True, transfer.source, transfer.target, transfer.bytes)
                else:
                    pieces[count] = Cargo(transfer.source, transfer.target, transfer.bytes)
                    count += 1
            if (taken == 2 or step.signal != kNoSignal or cursor.index + 1 == plan.count
                    or step[1].kind != kPut or step[1].peer != step.peer):
                break
            step += 1
        if step.signal != kNoSignal:
            self.zone.put_signal(
                step.peer, pieces, count, <u64>(self.links[step.peer].outbox + step.signal))
        elif count:
            self.zone.put_signal(step.peer, pieces, count, kNoCounter)
        return taken

    cdef Standing inquire(self, int peer) noexcept nogil:
        return kExited if self.zone == NULL else self.zone.inquire(peer, self.longest_silence)

    cdef bint has_answered(self, int peer) noexcept:
        return self.zone != NULL and self.zone.has_answered(peer)

    cdef str loss(self, int peer, Standing standing):
        """What became of a rank that gave no reason."""
        if standing == kSilent:
            return (f"has not answered for {self.longest_silence:g} s, so it is cut off, down or "
                    f"stopped; {settings.SILENCE.name} sets that limit")
        if standing == kBroken:
            return ("was killed, crashed or cannot be reached (UCX says: "
                    f"{abi.status_text(self.zone.failure(peer))})")
        return "exited"

    cdef Condition quiet(self, int peer) noexcept nogil:
        return self.zone.quiet(peer)

    cdef Condition atomic(self, int peer, int operation, u64 offset, u64 width, u64 operand,
                          u64 reply) noexcept nogil:
        return self.zone.atomic(peer, operation, offset, width, operand, reply)

    cdef u64 atomic_reply(self, int peer) noexcept nogil:
        return self.zone.atomic_reply(peer)

    cdef bint lend(self, u64 address, u64 nbytes, Loan* loan) noexcept nogil:
        return self.zone.lend(address, nbytes, loan)

    cdef void take_back(self, Loan* loan) noexcept nogil:
        self.zone.take_back(loan)

    cdef Condition push(self, int peer, u64 source, u64 address, u64 nbytes,
                        const void* key) noexcept nogil:
        return self.zone.push(peer, source, address, nbytes, key)
