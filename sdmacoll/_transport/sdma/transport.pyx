"""Runs plans with the GPU's own interpreter and ring producer, on the software engine."""

cimport cython
from libcpp cimport bool
from libcpp.vector cimport vector

from ..._base.native cimport Bell, Cursor, Link, Plan, Queue, kReduce, u64
from ..contract cimport BLOCKED, FAULTED, FINISHED, Part, Progress, Transport
from ..shm.reduce cimport local_reduce


cdef extern from "sdmacoll/interpreter.h" namespace "sdmacoll" nogil:
    bool interpret "sdmacoll::advance"(
        const Plan& plan, Link* links, int rank, Cursor& cursor) noexcept

cdef extern from "software_engine.h" namespace "sdmacoll" nogil:
    cdef enum Opcode:
        kOpCopy, kOpAtomic

    cdef cppclass SoftwareEngine:
        SoftwareEngine() except +
        void start() except +
        const Queue* create_queue(u64 ring_bytes, u64 position) except +
        void register_memory(const void* owner, u64 address, u64 nbytes, Bell* bell) noexcept
        void unregister_memory(const void* owner) noexcept
        void wake() noexcept
        void settle() noexcept
        Bell* progress_bell() noexcept
        const char* fault() noexcept
        u64 executed(Opcode op) noexcept

cdef enum:
    STAGING_BYTES = 2 << 20  # for each rank, shared out among its senders
    STAGING_DEPTH = 2
    PAGE = 4 << 10
    # Small, so that everyday runs wrap it and fill it.
    RING_BYTES = 4 << 10

# Just short of 2**32, so that everyday runs show a position that is cut to 32 bits.
cdef u64 FIRST_POSITION = (<u64>1 << 32) - RING_BYTES // 2

# One engine and one queue to each process serve all communicators, until the process ends.
cdef SoftwareEngine* engine = NULL
cdef dict queues = {}


cdef int start_engine() except -1:
    global engine
    cdef SoftwareEngine* created
    if engine == NULL:
        created = new SoftwareEngine()
        created.start()
        engine = created
    return 0


def packets_executed():
    """How many packets of each kind this process's engine has run."""
    start_engine()
    return {"copy": engine.executed(kOpCopy), "atomic": engine.executed(kOpAtomic)}


@cython.final
cdef class SdmaTransport(Transport):
    cdef list destinations
    cdef vector[const Queue*] queues

    def __init__(self, int rank, list destinations):
        """`destinations` has a name for the process of each rank."""
        start_engine()
        self.name = "sdma"
        self.rank, self.size, self.destinations = rank, len(destinations), destinations
        self.engine_bell = engine.progress_bell()
        self.abilities.queued = True
        self.abilities.direct_bytes = 1
        self.abilities.depth = STAGING_DEPTH
        self.abilities.chunk = max(STAGING_BYTES // (STAGING_DEPTH * self.size * PAGE), 1) * PAGE
        for name in destinations:
            if name not in queues:
                queues[name] = <size_t>engine.create_queue(RING_BYTES, FIRST_POSITION)
            self.queues.push_back(<const Queue*><size_t>queues[name])

    def subset(self, int rank, members):
        return SdmaTransport(rank, [self.destinations[member] for member in members])

    def describe(self):
        return "software engine: a host thread executes the SDMA packets; no GPU is involved"

    # The segment is registered under the address of the links, and buffers under our own.

    cdef int attach(self, Link* links, const Part* parts) except -1:
        cdef int peer
        Transport.attach(self, links, parts)
        with nogil:
            for peer in range(self.size):
                links[peer].queue = self.queues[peer]
                engine.register_memory(
                    links, parts[peer].address, parts[peer].nbytes, parts[peer].bell)
        return 0

    cdef void register(self, u64 address, u64 nbytes) noexcept nogil:
        engine.register_memory(<void*>self, address, nbytes, NULL)

    cdef void unregister(self) noexcept nogil:
        engine.unregister_memory(<void*>self)

    cdef void settle(self) noexcept nogil:
        engine.settle()

    cdef void detach(self) noexcept nogil:
        self.settle()
        self.unregister()
        engine.unregister_memory(self.links)

    cdef Progress advance(self, const Plan* plan, Cursor* cursor) noexcept nogil:
        cdef bint finished = interpret(plan[0], self.links, self.rank, cursor[0])
        engine.wake()
        while not finished and plan.steps[cursor.index].kind == kReduce:
            cursor.index += local_reduce(
                plan, plan.steps + cursor.index, cursor.round, self.links, self.rank)
            finished = interpret(plan[0], self.links, self.rank, cursor[0])
            engine.wake()
        if engine.fault() != NULL:
            return FAULTED
        return FINISHED if finished else BLOCKED

    cdef str fault(self):
        if engine.fault() == NULL:
            return None
        return (
            f"the software engine rejected a packet: {engine.fault().decode()}. This is a bug in "
            "sdmacoll; please report it, and use transport='shm' meanwhile")
