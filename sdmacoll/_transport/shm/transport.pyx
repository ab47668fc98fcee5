"""Runs plans with CPU copies: into mapped memory, or through the kernel's cross-memory attach."""

import os

cimport cython
from libc.errno cimport EIO, ESRCH, errno
from libcpp.vector cimport vector
from posix.uio cimport iovec

from ..._base.native cimport (
    Cursor, Link, Plan, Step, Transfer, kArrive, kGet, kNoSignal, kPut, kReduce, kWait,
    load_system, ring_bell, runs_in, store_system, transfer_of, try_wait, u64)
from ..contract cimport BLOCKED, FAULTED, FINISHED, Progress, Transport
from .copy cimport copy_bytes, fan_out, streams
from .reduce cimport local_reduce

from .copy import kernels


cdef extern from "<sys/uio.h>" nogil:
    ssize_t process_vm_readv(int pid, iovec* ours, long n, iovec* theirs, long m, long flags)
    ssize_t process_vm_writev(int pid, iovec* ours, long n, iovec* theirs, long m, long flags)

cdef enum:
    INLINE_BYTES = 8 << 10
    DIRECT_BYTES = 1 << 10
    STAGING_CHUNK = 64 << 10
    STAGING_DEPTH = 4
    UNMERGED_BYTES = 4 << 10  # up to here, looking for puts to merge costs more than it saves
    MOST_MERGED = 16


cdef int cross_copy(int pid, Transfer transfer, bint write) noexcept nogil:
    """Copy to or from another process's ordinary memory. Returns 0 or an errno."""
    cdef iovec source, target
    cdef ssize_t moved
    cdef u64 done = 0
    while done < transfer.bytes:  # one call moves 2 GiB at most
        source.iov_base = <void*>(transfer.source + done)
        target.iov_base = <void*>(transfer.target + done)
        source.iov_len = target.iov_len = transfer.bytes - done
        if write:
            moved = process_vm_writev(pid, &source, 1, &target, 1, 0)
        else:
            moved = process_vm_readv(pid, &target, 1, &source, 1, 0)
        if moved <= 0:
            return errno if moved < 0 else EIO
        done += moved
    return 0


def try_cross_memory(int pid, u64 address, u64 expected):
    """Read a known word of another process and write it back. Returns what went wrong, or None."""
    cdef u64 word = 0
    cdef int code = cross_copy(pid, Transfer(address, <u64>&word, sizeof(word)), False)
    if code:
        return f"process_vm_readv: {os.strerror(code)}"
    if word != expected:
        return "process_vm_readv reached another process"
    code = cross_copy(pid, Transfer(<u64>&word, address, sizeof(word)), True)
    return f"process_vm_writev: {os.strerror(code)}" if code else None


@cython.final
cdef class ShmTransport(Transport):
    cdef vector[int] pids
    cdef str no_cross_memory  # the reason, or None if it works
    cdef u64 error_code  # stored after the peer; a thread outside the queue may read them
    cdef int error_peer

    def __init__(self, int rank, pids, str no_cross_memory):
        self.name, self.maps = "shm", True
        self.rank, self.size, self.pids = rank, len(pids), pids
        self.no_cross_memory = no_cross_memory
        self.abilities.inline_bytes = INLINE_BYTES
        self.abilities.direct_bytes = DIRECT_BYTES
        self.abilities.pull = True
        self.abilities.any_memory = no_cross_memory is None
        self.abilities.chunk = STAGING_CHUNK
        self.abilities.depth = STAGING_DEPTH

    def subset(self, int rank, members):
        return self.among(rank, [self.pids[member] for member in members])

    def among(self, int rank, pids):
        """The same, for a larger communicator whose other ranks it is never asked to reach."""
        return ShmTransport(rank, pids, self.no_cross_memory)

    def describe(self):
        ordinary = "in one copy (process_vm_readv)"
        if self.no_cross_memory is not None:
            ordinary = f"through staging ({self.no_cross_memory})"
        return f"CPU copies ({kernels()[0]}); large ordinary arrays move {ordinary}"

    cdef str fault(self):
        if load_system(&self.error_code) == 0:
            return None
        return (
            f"the kernel refused a copy with rank {self.error_peer}'s memory "
            f"({os.strerror(self.error_code)}). Set SDMACOLL_CMA=0 to stage such "
            "arrays instead")

    cdef Progress advance(self, const Plan* plan, Cursor* cursor) noexcept nogil:
        cdef const Step* step
        cdef int done
        while cursor.round < plan.rounds:
            while cursor.index < plan.count:
                step = &plan.steps[cursor.index]
                done = 1
                if not runs_in(step[0], cursor.round):
                    pass
                elif step.kind == kWait:
                    if not try_wait(step[0], self.links[step.peer], cursor[0]):
                        return BLOCKED
                elif step.kind == kPut or step.kind == kGet:
                    done = self.copy(plan, step, cursor.round)
                    if done == 0:
                        return FAULTED
                elif step.kind == kReduce:
                    done = local_reduce(plan, step, cursor.round, self.links, self.rank)
                elif step.kind >= kArrive:
                    cursor.needed_from = self.rank
                    return BLOCKED
                else:
                    self.signal(step)
                cursor.index += done
            cursor.round += 1
            cursor.index = 0
        return FINISHED

    cdef inline void signal(self, const Step* step) noexcept nogil:
        cdef u64* counter
        if step.signal != kNoSignal:
            counter = self.links[step.peer].outbox + step.signal
            # Only we write it. The release publishes the copies before it.
            store_system(counter, load_system(counter) + 1)
            ring_bell(self.parts[step.peer].bell)

    cdef inline bint is_mapped(self, const Step* step) noexcept nogil:
        cdef const Link* link = &self.links[step.peer]
        return not link.unmapped >> (step.target if step.kind == kPut else step.source) & 1

    cdef int copy(self, const Plan* plan, const Step* step, unsigned round) noexcept nogil:
        """Run this step, with any puts of the same bytes that follow. Returns how many, or 0."""
        cdef Transfer transfer = transfer_of(plan[0], step[0], round, self.links, self.rank)
        cdef char* targets[MOST_MERGED]
        cdef int count = 1, streamed = 0, i, code
        if not self.is_mapped(step):
            # The kernel copies on this CPU, so our acquires and releases order that too.
            code = cross_copy(self.pids[step.peer], transfer, step.kind == kPut)
            if code:
                self.error_peer, self.peer_is_gone = step.peer, code == ESRCH
                store_system(&self.error_code, code)
                return 0
            if self.error_code:  # a message's peer was gone, and others go on
                store_system(&self.error_code, 0)
        elif transfer.bytes <= UNMERGED_BYTES:
            copy_bytes(<char*>transfer.target, <char*>transfer.source, transfer.bytes)
        else:
            targets[0] = <char*>transfer.target
            while (count < MOST_MERGED and step + count < plan.steps + plan.count
                   and self.can_merge(step, step + count)):
                targets[count] = <char*>transfer_of(
                    plan[0], step[count], round, self.links, self.rank).target
                count += 1
            while streamed < count and streams(plan, step + streamed, self.rank):
                streamed += 1
            fan_out(targets, count, streamed, <char*>transfer.source, transfer.bytes)
        for i in range(count):
            self.signal(step + i)
        return count

    cdef inline bint can_merge(self, const Step* a, const Step* b) noexcept nogil:
        return (a.kind == kPut and b.kind == kPut and a.source == b.source and a.target == b.target
                and a.source_offset == b.source_offset and a.bytes == b.bytes
                and a.first == b.first and self.is_mapped(b))
