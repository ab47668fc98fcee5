"""All that one collective does on the GPU, and its launches.

On a caller's stream the launches are all there is. A call that the host sees to its end has a
kernel that yields instead of waiting long, and is launched again. Streams share a few hardware
queues, so it could otherwise hold up what its peer needs first.
"""

cimport cython
from libc.string cimport memcpy

from ..._base.native cimport load_system, store_system
from ..._base.reduction cimport element_bytes
from ..._gpu.copies cimport enqueue_copy
from ..._gpu.device cimport Visit
from ..._gpu.native cimport (
    Launch, is_stopped, kBlockThreads, kCopy, kMostBlocks, kMostOps, kOperand, kReduce)
from ..._gpu.runtime cimport kNotReady
from ..._transport.contract cimport BLOCKED, FAULTED, FINISHED
from .net_proxy cimport wake_net_proxies


cdef enum:
    BYTES_FOR_A_BLOCK = 64 << 10


@cython.final
cdef class Program:
    def __del__(self):
        if self.event:
            self.watch.context.gpu.spare_events.append(self.event)

    cdef int launch_from(self, size_t first) noexcept nogil:
        cdef Launch launch
        cdef const Op* op
        cdef size_t index, end
        cdef u64 moved
        cdef int code = 0
        launch.header = self.header
        launch.header.ends_call = False
        while not (code or launch.header.ends_call):
            end = min(self.ops.size(), first + kMostOps)
            while end < self.ops.size() and self.ops[end - 1].kind == kOperand:
                end -= 1
            moved = launch.header.work_end = 0
            for index in range(first, end):
                op = &self.ops[index]
                if op.kind == kCopy:
                    moved, launch.header.work_end = moved + op.bytes, index + 1 - first
                elif op.kind == kReduce:
                    moved += op.bytes * element_bytes(self.header.reduction) * self.header.ranks
                    launch.header.work_end = index + 1 - first
            launch.header.first, launch.header.count = first, end - first
            launch.header.blocks = min(moved // BYTES_FOR_A_BLOCK + 1, <u64>kMostBlocks)
            launch.header.ends_call = end == self.ops.size()
            launch.header.mark = self.header.mark if launch.header.ends_call else NULL
            memcpy(launch.ops, self.ops.data() + first, (end - first) * sizeof(Op))
            code = self.device.runtime.native.launch(
                self.kernel, launch.header.blocks, kBlockThreads, self.stream, &launch,
                sizeof(Launch))
            first = end
        if self.watch.net_proxy is not None:
            wake_net_proxies()
        return code

    cdef int unpack(self) noexcept nogil:
        cdef size_t index
        cdef int code = 0
        for index in range(self.copies.size()):
            code = code or enqueue_copy(self.device, &self.copies[index], self.stream)
        return code

    cdef Progress advance(self) noexcept nogil:
        cdef Visit visit = self.device.arrive()
        cdef int code = self.go_on()
        self.device.depart(visit)
        if code and code != kNotReady:
            self.watch.gpu_error = code
        if self.watch.gpu_error or is_stopped(self.watch.status):
            return FAULTED
        return BLOCKED if code else FINISHED

    cdef int go_on(self) noexcept nogil:
        cdef int code = 0
        cdef u64 yielded
        if self.stage == UNSTARTED:
            self.stage = COMMUNICATING
            if self.follows_event:
                code = self.device.runtime.native.stream_wait_event(self.stream, self.event)
            code = code or self.launch_from(0)
        elif code := self.device.runtime.native.event_query(self.event):
            return code
        elif yielded := load_system(&self.watch.status.yielded):
            store_system(&self.watch.status.yielded, 0)
            code = self.launch_from(yielded - 1)
        elif self.stage == COMMUNICATING and self.copies.size():
            self.stage, code = UNPACKING, self.unpack()
        else:
            return 0
        return code or self.device.runtime.native.event_record(self.event, self.stream) or kNotReady
