"""Runs plans whose peers may be on other machines. Steps with on-node peers go to their own
transport.

An off-node rank's addresses are places, as net_region.h has them. These plans have one round, and
no quiet step with an off-node rank: `quiet` is for that.
"""

cimport cython
from cpython.ref cimport Py_DECREF, Py_INCREF
from posix.mman cimport (
    MADV_DONTNEED, MAP_ANONYMOUS, MAP_FAILED, MAP_NORESERVE, MAP_PRIVATE, PROT_READ, PROT_WRITE,
    madvise, mmap, munmap)

from ..._base.native cimport (
    Link, Transfer, kGet, kNoSignal, kPut, kSignal, kWait, transfer_of, try_wait)
from ..._ucx.context cimport Memory
from ..contract cimport BLOCKED, FAULTED, FINISHED, Part
from . cimport networks
from .native cimport Iov, Layout, kBroken, kInWindow, kNoCounter, kSilent

from ..._base import lifecycle, settings


cdef extern from "Python.h":
    int Py_AddPendingCall(int (*call)(void*) noexcept, void* argument) nogil


cdef enum:
    SHORT_PUT = 64 << 10  # up to here, a put into a window travels with its signal

cdef list leaving = []


cdef int release_now(void* _) noexcept:
    release_memory()
    return 0


cdef void release_soon() noexcept nogil:
    # That needs the GIL, which the worker's thread never takes. If Python's queue is full, it is
    # left to the next release, close or set-up.
    Py_AddPendingCall(release_now, NULL)


networks.on_release = release_soon
lifecycle.after_fork(leaving.clear)


cpdef release_memory():
    """Free what belonged to teams that all ranks have left."""
    for transport in leaving[:]:
        if (<NetTransport>transport).region.is_released() and transport in leaving:
            leaving.remove(transport)
            (<NetTransport>transport).reap()
    return len(leaving)


@cython.final
cdef class NetTransport(Transport):
    def __init__(self, Network network, Transport on_node, peers, is_off_node, ids, str reason):
        """All ranks' `ids` give the same numbers, which no other team has. `reason` is why the
        network was chosen."""
        self.reason = reason
        self.name, self.rank, self.size = network.name, on_node.rank, on_node.size
        self.network, self.on_node, self.is_off_node, self.ids = network, on_node, is_off_node, ids
        for peer in peers:
            self.peers.push_back(<Peer*><size_t>peer)
        self.id, self.kept, self.longest_silence = next(ids), [], settings.SILENCE.get()
        self.abilities, self.maps = on_node.abilities, on_node.maps
        self.abilities.queued = True

    def __dealloc__(self):
        del self.region
        if self.mailboxes.address:
            munmap(<void*>self.mailboxes.address, self.mailboxes.bytes)

    def subset(self, int rank, members):
        return NetTransport(
            self.network, self.on_node.subset(rank, members),
            [<size_t>self.peers[member] for member in members],
            [self.is_off_node[member] for member in members], self.ids, self.reason)

    def renumber(self, ids):
        """Give these ids to the transports that are made from it."""
        self.ids = ids

    def describe(self):
        between = self.network.describe()
        if sum(self.is_off_node) == self.size - 1:
            return f"{between} to every other rank, as {self.reason}"
        within = self.on_node.describe()
        return f"{between} between machines, as {self.reason}; within one, {within}"

    cdef u64 open(self, u64 box_bytes, u64 mirror_offset, Span status, Span window,
                  Bell* bell) except 0:
        """Returns the address of the mailboxes. They take memory only where peers write."""
        cdef u64 nbytes = box_bytes * self.size
        cdef void* start = mmap(NULL, nbytes, PROT_READ | PROT_WRITE,
                                MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0)
        if start == MAP_FAILED:
            raise MemoryError(f"cannot map {nbytes} bytes; raise `ulimit -v` if it is set")
        self.mailboxes, self.window, self.engine_bell = Span(<u64>start, nbytes), window, bell
        self.region = new NetRegion(
            self.network.worker, self.id, self.rank, self.peers,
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
        if self.is_off_node[peer]:
            self.region.learn_window(peer, address, key)

    cdef int attach(self, Link* links, const Part* parts) except -1:
        Transport.attach(self, links, parts)
        return self.on_node.attach(links, parts)

    cdef void detach(self) noexcept nogil:
        self.region.leave()
        with gil:
            leaving.append(self)
            release_memory()

    cdef int reap(self) except -1:
        if self.registration is not None:
            self.registration.close()
        self.kept.clear()
        madvise(<void*>self.mailboxes.address, self.mailboxes.bytes, MADV_DONTNEED)
        Py_DECREF(self)
        return 0

    cdef bint progress_inline(self) noexcept nogil:
        return self.network.worker.progress_inline()

    cdef void stop_polling(self) noexcept nogil:
        self.network.worker.stop_polling()

    cdef str fault(self):
        return self.on_node.fault()

    cdef Progress advance(self, const Plan* plan, Cursor* cursor) noexcept nogil:
        cdef const Step* step
        while cursor.index < plan.count:
            step = &plan.steps[cursor.index]
            if step.kind == kWait:
                if not try_wait(step[0], self.links[step.peer], cursor[0]):
                    return BLOCKED
            elif not self.is_off_node[step.peer]:
                if self.run_on_node(plan, step) == FAULTED:
                    return FAULTED
            else:
                cursor.index += self.issue(plan, cursor) - 1
            cursor.index += 1
        return FINISHED

    cdef Progress run_on_node(self, const Plan* plan, const Step* step) noexcept nogil:
        cdef Plan single = plan[0]
        cdef Cursor cursor
        single.steps, single.count = <Step*>step, 1
        cursor.round = cursor.index = cursor.partial = 0
        cdef Progress progress = self.on_node.advance(&single, &cursor)
        self.peer_is_gone = self.on_node.peer_is_gone
        return progress

    cdef int issue(self, const Plan* plan, const Cursor* cursor) noexcept nogil:
        """Start a step, with the next if that completes a put-signal. Returns how many it took."""
        cdef const Step* step = &plan.steps[cursor.index]
        cdef Iov pieces[2]
        cdef Transfer transfer
        cdef int count = 0, taken = 0
        while True:
            taken += 1
            if step.kind != kSignal:
                transfer = transfer_of(plan[0], step[0], 0, self.links, self.rank)
                if step.kind == kGet:
                    self.region.transfer(
                        step.peer, False, transfer.target, transfer.source, transfer.bytes)
                elif transfer.target & kInWindow and transfer.bytes > SHORT_PUT:
                    self.region.transfer(
                        step.peer, True, transfer.source, transfer.target, transfer.bytes)
                else:
                    pieces[count] = Iov(transfer.source, transfer.target, transfer.bytes)
                    count += 1
            if (taken == 2 or step.signal != kNoSignal or cursor.index + 1 == plan.count
                    or step[1].kind != kPut or step[1].peer != step.peer):
                break
            step += 1
        if step.signal != kNoSignal:
            self.region.put_signal(
                step.peer, pieces, count, <u64>(self.links[step.peer].outbox + step.signal))
        elif count:
            self.region.put_signal(step.peer, pieces, count, kNoCounter)
        return taken

    cdef Standing inquire(self, int peer) noexcept nogil:
        return self.region.inquire(peer, self.longest_silence)

    cdef bint has_answered(self, int peer) noexcept:
        return self.region.has_answered(peer)

    cdef str loss(self, int peer, Standing standing):
        """What became of a rank that gave no reason."""
        if standing == kSilent:
            return (f"has not answered for {self.longest_silence:g} s, so it is cut off, down or "
                    f"stopped; {settings.SILENCE.name} sets that limit")
        if standing == kBroken:
            return ("was killed, crashed or cannot be reached "
                    f"({self.network.explain(self.region.failure(peer))})")
        return "exited"

    cdef Condition quiet(self, int peer) noexcept nogil:
        return self.region.quiet(peer)

    cdef Condition atomic(self, int peer, int operation, u64 offset, u64 width, u64 operand,
                          u64 reply) noexcept nogil:
        return self.region.atomic(peer, operation, offset, width, operand, reply)

    cdef u64 atomic_reply(self, int peer) noexcept nogil:
        return self.region.atomic_reply(peer)

    cdef Bulk* open_bulk(self, int peer, bint is_send, u64 tag, u64 scratch_bytes) noexcept nogil:
        return self.region.open_bulk(peer, is_send, tag, scratch_bytes)

    cdef Condition move_slice(self, Bulk* bulk, u64 address, u64 nbytes) noexcept nogil:
        return self.network.worker.move_slice(bulk, address, nbytes)

    cdef void close_bulk(self, Bulk* bulk) noexcept nogil:
        self.network.worker.close_bulk(bulk)

    cdef void withdraw_bulks(self) noexcept nogil:
        self.region.withdraw_bulks()
