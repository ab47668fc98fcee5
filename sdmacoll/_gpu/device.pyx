"""The process's GPU for code without the GIL: short copies, and the arenas that peers map.

Arenas are never freed or closed, as either would wait for kernels that are waiting for peers.
Calls return the runtime's error code.
"""

cimport cython
from libc.string cimport memcpy

from .._base.native cimport load_system, lock_briefly, store_system, unlock
from .._memory.arenas cimport Arenas, own_arenas
from .runtime cimport kCaptureRelaxed, kIpcLazyPeerAccess, kOutOfMemory

from .remedies import OPEN

cdef u64 DIRECTORY_OFFSET = 1 << 16  # in the host heap, below its first arena of arrays


@cython.final
cdef class Device:
    def __init__(self, Runtime runtime, int ordinal):
        """Make it with the device current."""
        cdef Arenas heap = own_arenas()
        self.runtime, self.ordinal = runtime, ordinal
        self.stream = runtime.stream_create(high_priority=True)
        heap.file.reserve(DIRECTORY_OFFSET, sizeof(Directory))
        self.directory = <Directory*>heap.address_of(DIRECTORY_OFFSET)

    cdef int publish(self, u64 base, u64 nbytes) noexcept nogil:
        """Let peers open a new arena."""
        cdef u64 index = self.directory.count
        cdef int code = kOutOfMemory if index == MOST_ARENAS else self.runtime.native.ipc_export(
            &self.directory.handles[index], base)
        if code == 0:
            self.bases[index], self.sizes[index] = base, nbytes
            store_system(&self.directory.count, index + 1)
        return code

    def export(self, u64 address):
        """The IPC handle of the arena that holds `address`, and its place."""
        cdef u64 place = self.place_of(address, 0)
        return self.directory.handles[arena_of(place)].bytes[:sizeof(IpcHandle)], place

    def attach(self, Arenas heap, bytes handle not None, u64 place):
        """The address here of what another process exported."""
        cdef IpcHandle value
        cdef u64 base = 0
        memcpy(&value, <const char*>handle, sizeof(value))
        with nogil:
            code = self.open(<void*>heap, arena_of(place), &value, &base)
        self.runtime.check(code, "opening a peer's GPU memory", OPEN[self.runtime.vendor])
        return base + offset_of(place)

    def copy(self, u64 target, u64 source, u64 nbytes):
        """Copy between any two memories now, in no order with other streams."""
        with nogil:
            code = self.copy_now(target, source, nbytes)
        if code:
            self.runtime.check(code, f"copying {nbytes} bytes to or from the GPU")

    cdef object error(self, int code, str doing):
        try:
            self.runtime.check(code, doing)
        except Exception as error:
            return error

    cdef Visit arrive(self) noexcept nogil:
        cdef Visit visit = Visit(self.runtime.native.chosen_device(), kCaptureRelaxed)
        self.runtime.native.set_device(self.ordinal)
        self.runtime.native.exchange_capture_mode(&visit.capture_mode)
        return visit

    cdef void depart(self, Visit visit) noexcept nogil:
        self.runtime.native.exchange_capture_mode(&visit.capture_mode)
        if visit.device >= 0 and visit.device != self.ordinal:
            self.runtime.native.set_device(visit.device)

    cdef int copy_now(self, u64 target, u64 source, u64 nbytes) noexcept nogil:
        if nbytes == 0:
            return 0
        cdef Visit visit = self.arrive()
        cdef int code = self.runtime.native.copy_async(target, source, nbytes, self.stream)
        if code == 0:
            code = self.runtime.native.stream_synchronize(self.stream)
        self.depart(visit)
        return code

    cdef int query(self, u64 event) noexcept nogil:
        cdef Visit visit = self.arrive()
        cdef int code = self.runtime.native.event_query(event)
        self.depart(visit)
        return code

    cdef u64 place_of(self, u64 address, u64 nbytes) noexcept nogil:
        """0 for memory outside the arenas."""
        cdef u64 index, inside
        for index in range(load_system(&self.directory.count)):
            inside = address - self.bases[index]
            if inside < self.sizes[index] and nbytes <= self.sizes[index] - inside:
                return (index + 1) << OFFSET_BITS | inside
        return 0

    cdef u64 count_arenas(self, void* heap) noexcept nogil:
        """Of a peer that is known to have a Device."""
        cdef Directory* directory = <Directory*>(<Arenas>heap).reach(DIRECTORY_OFFSET)
        return 0 if directory == NULL else load_system(&directory.count)

    cdef int reach(self, void* heap, u64 place, u64* address) noexcept nogil:
        """Find a peer's place here, and open its arena if that is new."""
        cdef Directory* directory = <Directory*>(<Arenas>heap).reach(DIRECTORY_OFFSET)
        if directory == NULL:
            return kOutOfMemory
        cdef int code = self.open(
            heap, arena_of(place), &directory.handles[arena_of(place)], address)
        address[0] += offset_of(place)
        return code

    cdef int open(self, void* heap, u64 index, const IpcHandle* handle, u64* base) noexcept nogil:
        cdef pair[u64, u64] key = pair[u64, u64](<u64>heap, index)
        cdef int code = 0
        cdef Visit visit
        lock_briefly(&self.opening)
        base[0] = self.opened[key]
        if base[0] == 0:
            visit = self.arrive()
            code = self.runtime.native.ipc_open(base, handle[0], kIpcLazyPeerAccess)
            self.depart(visit)
            self.opened[key] = 0 if code else base[0]
        unlock(&self.opening)
        return code
