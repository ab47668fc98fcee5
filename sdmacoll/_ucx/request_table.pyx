"""Keeps a worker's unfinished operations, moves them without the GIL, and lists those that end.

A tagged receive is never posted ahead: it waits here until a probe finds its message. So until
then it can be withdrawn, and a message that is too long stays queued.
"""

from cpython.buffer cimport PyBUF_SIMPLE, PyBUF_WRITABLE, PyBuffer_Release, PyObject_GetBuffer
from libc.stdint cimport UINT64_MAX, uint64_t
from libcpp.vector cimport vector
from posix.time cimport CLOCK_MONOTONIC, clock_gettime, timespec

from . cimport abi
from .abi cimport Calls, Status, kPlain, settle
from .worker cimport Endpoint, Listener, Worker


cdef extern from "<poll.h>" nogil:
    struct pollfd:
        int fd
        short events, revents
    enum:
        POLLIN
    int poll(pollfd*, unsigned long, int)


cdef enum Awaited:
    REQUEST, MESSAGE, FAILURE, CLIENT
    RECEIPT  # a request that waits for the peer's program, so it is no transfer under way

cdef enum:
    BURST = 64  # progress calls in a turn, so that a flood cannot hold up the event loop
    SPIN_NANOSECONDS = 30_000  # a few round trips through shared memory, or one over loopback
    LONGEST_PAUSE = 256  # receives that do not spin, after spins that were in vain
    JAM_NANOSECONDS = 20_000_000


cdef inline long long nanoseconds() noexcept nogil:
    cdef timespec now
    clock_gettime(CLOCK_MONOTONIC, &now)
    return now.tv_sec * 1_000_000_000LL + now.tv_nsec


cdef struct Slot:
    uint64_t request_id
    Awaited awaited
    void* subject  # the request, the buffer, the endpoint or the listener
    uint64_t tag
    Py_ssize_t length  # a buffer's room, and then its message's length
    Status status


cdef class RequestTable:
    cdef Worker worker
    cdef Calls* ucp
    cdef int descriptor
    cdef uint64_t request_ids
    cdef int pause, paused_for
    cdef long long refused_since  # when UCX began to refuse sleep with nothing happening, or 0
    cdef vector[Slot] waiting, ended  # under the worker's lock
    cdef dict subjects  # by request id: what an entry points into

    def __init__(self, Worker worker not None):
        self.worker, self.ucp, self.subjects = worker, worker.ucp, {}
        self.descriptor = worker.fileno()

    cdef bint advance(self, Slot* entry) noexcept nogil:
        """Whether it has ended."""
        cdef abi.TagInfo found
        cdef void* message
        if entry.awaited == FAILURE:
            entry.status = (<Endpoint>entry.subject).status
            return entry.status != abi.UCS_OK
        if entry.awaited == CLIENT:
            return not (<Listener>entry.subject).requests.empty()
        if entry.awaited == MESSAGE:
            if not self.ucp.ucp_tag_probe_nb(self.worker.handle, entry.tag, UINT64_MAX, 0, &found):
                return False
            if entry.length < 0 or found.length > <size_t>entry.length:
                entry.length, entry.status = found.length, abi.UCS_ERR_MESSAGE_TRUNCATED
                return True
            message = self.ucp.ucp_tag_probe_nb(
                self.worker.handle, entry.tag, UINT64_MAX, 1, &found)
            entry.awaited, entry.length = REQUEST, found.length
            entry.subject = self.ucp.ucp_tag_msg_recv_nbx(
                self.worker.handle, entry.subject, found.length, message, &kPlain)
        entry.status = settle(self.ucp, entry.subject)
        return entry.status != abi.UCS_INPROGRESS

    cdef bint spin(self, Slot* entry) noexcept nogil:
        """Wait a moment for a message, where that has paid lately: it saves two loop turns."""
        if self.paused_for:
            self.paused_for -= 1
            return False
        cdef long long deadline = nanoseconds() + SPIN_NANOSECONDS
        while entry.awaited == MESSAGE and nanoseconds() < deadline:
            if self.worker.progress() and self.advance(entry):
                self.pause = 0
                return True
        if entry.awaited == MESSAGE:
            self.paused_for = self.pause
            self.pause = min(2 * self.pause + 1, <int>LONGEST_PAUSE)
        return False

    cdef bint move(self) noexcept nogil:
        """Whether anything happened."""
        cdef size_t index, kept = 0
        cdef int calls = 0
        while calls < BURST and self.worker.progress():
            calls += 1
        cdef bint moved = calls > 0
        cdef Awaited before
        for index in range(self.waiting.size()):
            before = self.waiting[index].awaited
            # A failure is told only once all that the peer sent before it has been taken in.
            if not (before == FAILURE and calls) and self.advance(&self.waiting[index]):
                self.ended.push_back(self.waiting[index])
                moved = True
            else:
                moved |= self.waiting[index].awaited != before
                self.waiting[kept] = self.waiting[index]
                kept += 1
        self.waiting.resize(kept)
        if moved:
            self.refused_since = 0
        return moved

    cdef bint try_arm(self) noexcept nogil:
        cdef bint armed = self.worker.arm() != abi.UCS_ERR_BUSY
        self.refused_since = 0 if armed else self.refused_since or nanoseconds()
        return armed

    cdef bint is_jammed(self) noexcept nogil:
        cdef size_t index
        if not self.refused_since or nanoseconds() - self.refused_since < JAM_NANOSECONDS:
            return False
        for index in range(self.waiting.size()):
            if self.waiting[index].awaited == REQUEST:  # UCX does not report a send's progress
                return False
        return True

    cdef tuple enter(self, Awaited awaited, void* subject, keep, uint64_t tag, Py_ssize_t length):
        """Called with the lock, which it releases."""
        self.request_ids += 1
        self.refused_since = 0
        cdef Slot entry = Slot(self.request_ids, awaited, subject, tag, length, abi.UCS_OK)
        cdef bint ended
        with nogil:
            ended = awaited != FAILURE and self.advance(&entry)
            if not ended and entry.awaited == MESSAGE:
                ended = self.spin(&entry)
            if not ended:
                self.waiting.push_back(entry)
            self.worker.lock.unlock()
        if ended:
            return 0, entry.status, entry.length
        self.subjects[entry.request_id] = keep
        return entry.request_id, 0, 0

    def send(self, Endpoint endpoint not None, data, tag):
        cdef Py_buffer view
        cdef void* outcome
        cdef uint64_t number = 0 if tag is None else tag
        if endpoint.handle == NULL:
            return 0, abi.UCS_ERR_CANCELED, 0
        PyObject_GetBuffer(data, &view, PyBUF_SIMPLE)
        cdef void* start = view.buf
        cdef Py_ssize_t length = view.len
        PyBuffer_Release(&view)
        self.worker.acquire()
        if tag is None:
            outcome = self.ucp.ucp_stream_send_nbx(endpoint.handle, start, length, &kPlain)
        else:
            outcome = self.ucp.ucp_tag_send_nbx(endpoint.handle, start, length, number, &kPlain)
        return self.enter(REQUEST, outcome, data, 0, length)

    def send_with_receipt(self, Endpoint endpoint not None, bytes data not None, uint64_t tag):
        cdef const char* start = data
        cdef Py_ssize_t length = len(data)
        if endpoint.handle == NULL:
            return 0, abi.UCS_ERR_CANCELED, 0
        self.worker.acquire()
        cdef void* outcome = self.ucp.ucp_tag_send_sync_nbx(
            endpoint.handle, start, length, tag, &kPlain)
        return self.enter(RECEIPT, outcome, data, 0, length)

    def probe(self, uint64_t tag):
        cdef abi.TagInfo found
        self.worker.acquire()
        cdef void* seen = self.ucp.ucp_tag_probe_nb(self.worker.handle, tag, UINT64_MAX, 0, &found)
        self.worker.lock.unlock()
        return found.length if seen else None

    def receive(self, data, uint64_t tag):
        cdef Py_buffer view
        cdef void* start = NULL
        cdef Py_ssize_t room = -1
        if data is not None:
            PyObject_GetBuffer(data, &view, PyBUF_WRITABLE)
            start, room = view.buf, view.len
            PyBuffer_Release(&view)
        self.worker.acquire()
        return self.enter(MESSAGE, start, data, tag, room)

    def discard(self, uint64_t tag):
        cdef abi.TagInfo found
        cdef void* outcome
        self.worker.acquire()
        while True:
            outcome = self.ucp.ucp_tag_probe_nb(self.worker.handle, tag, UINT64_MAX, 1, &found)
            if outcome == NULL:
                break
            outcome = self.ucp.ucp_tag_msg_recv_nbx(self.worker.handle, NULL, 0, outcome, &kPlain)
            if abi.is_request(outcome):
                self.ucp.ucp_request_free(outcome)
        self.worker.lock.unlock()

    def receive_stream(self, Endpoint endpoint not None, bytearray data not None):
        cdef abi.RequestParams params = kPlain
        cdef size_t length = 0
        cdef void* start = <char*>data
        if endpoint.handle == NULL:
            return 0, abi.UCS_ERR_CANCELED, 0
        params.op_attr_mask = abi.UCP_OP_ATTR_FIELD_FLAGS
        params.flags = abi.UCP_STREAM_RECV_FLAG_WAITALL
        self.worker.acquire()
        start = self.ucp.ucp_stream_recv_nbx(endpoint.handle, start, len(data), &length, &params)
        return self.enter(REQUEST, start, data, 0, len(data))

    def watch_failure(self, Endpoint endpoint not None):
        self.worker.acquire()
        return self.enter(FAILURE, <void*>endpoint, endpoint, 0, 0)

    def watch_clients(self, Listener listener not None):
        self.worker.acquire()
        return self.enter(CLIENT, <void*>listener, listener, 0, 0)

    def flush(self, Endpoint endpoint not None):
        self.worker.acquire()
        return self.enter(REQUEST, endpoint.flush() if endpoint.handle else NULL, endpoint, 0, 0)

    def close(self, Endpoint endpoint not None, bint force):
        cdef void* outcome = endpoint.start_close(force)
        self.worker.acquire()
        return self.enter(REQUEST, outcome, endpoint, 0, 0)

    def withdraw(self, uint64_t request_id, bint abandon=False):
        cdef size_t index
        cdef bint withdrawn = False, started = False
        self.worker.acquire()
        for index in range(self.waiting.size()):
            if self.waiting[index].request_id == request_id:
                started = self.waiting[index].awaited in (REQUEST, RECEIPT)
                withdrawn = abandon or not started
                if withdrawn and started:
                    self.ucp.ucp_request_free(self.waiting[index].subject)
                if withdrawn:
                    self.waiting.erase(self.waiting.begin() + index)
                break
        self.worker.lock.unlock()
        if withdrawn and not started:  # UCX still knows the buffer of an abandoned request
            del self.subjects[request_id]
        return withdrawn

    def turn(self):
        cdef vector[Slot] ended
        cdef bint moved
        self.worker.acquire()
        with nogil:
            moved = self.move()
            ended.swap(self.ended)
            self.worker.lock.unlock()
        if not moved and ended.empty():
            return None
        results = []
        for entry in ended:
            del self.subjects[entry.request_id]
            results.append((entry.request_id, entry.status, entry.length))
        return results

    def arm(self):
        self.worker.acquire()
        cdef bint armed = self.ended.empty() and self.try_arm()
        self.worker.lock.unlock()
        return armed

    def jammed(self):
        self.worker.acquire()
        cdef bint jammed = self.is_jammed()
        self.worker.lock.unlock()
        return jammed

    def serve(self, int bell, int nap_milliseconds):
        cdef pollfd sources[2]
        cdef bint idle, jammed, news = False
        sources[0] = pollfd(bell, POLLIN, 0)
        sources[1] = pollfd(self.descriptor, POLLIN, 0)
        with nogil:
            while not news and not sources[0].revents:
                self.worker.lock.lock()
                before = self.ended.size()
                idle = not self.move() and self.try_arm()
                jammed = self.is_jammed()
                news = self.ended.size() > before
                self.worker.lock.unlock()
                if jammed:
                    poll(sources, 1, nap_milliseconds)
                else:
                    poll(sources, 2, -1 if idle else 0)
        return news
