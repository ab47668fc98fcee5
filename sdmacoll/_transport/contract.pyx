"""What a transport does. It never waits: it says what it lacks, and the caller waits for that."""


cdef class Transport:
    """Runs the plans of one communicator or window."""

    cdef int attach(self, Link* links, const Part* parts) except -1:
        """Take on the links to all ranks, and their parts of the segment."""
        self.links = links
        self.parts = parts
        return 0

    cdef Progress advance(self, const Plan* plan, Cursor* cursor) noexcept nogil:
        """Run the plan as far as it goes without waiting."""
        return FAULTED

    cdef void register(self, u64 address, u64 nbytes) noexcept nogil:
        """Allow plans to touch memory outside the segment. Only queued transports need it."""

    cdef void unregister(self) noexcept nogil:
        """Withdraw all registered memory, which no step in flight may still use."""

    cdef void settle(self) noexcept nogil:
        """Let every step in flight take effect. This needs nothing from peers."""

    cdef void detach(self) noexcept nogil:
        """Settle, and let go of the segment."""

    cdef bint progress_inline(self) noexcept nogil:
        """Lend a waiting thread to the transport's background work. Returns whether any moved."""
        return False

    cdef void stop_polling(self) noexcept nogil:
        """That thread is going to sleep."""

    cdef str fault(self):
        """Why the transport cannot go on, or None."""
        return None

    def describe(self):
        """The engine, and the choices made at set-up."""
        raise NotImplementedError

    def subset(self, int rank, members):
        """An unattached transport to those of its ranks, of which this one is then `rank`."""
        raise NotImplementedError

    def sibling(self):
        return self.subset(self.rank, range(self.size))
