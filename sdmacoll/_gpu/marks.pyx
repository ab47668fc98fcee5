"""Points in streams. A kernel clears a word of pinned memory as the stream passes one.

An event would not do for a caller's stream: under HIP, asking about one can spoil a capture that
has begun on the stream since.
"""

cimport cython

from .._base.native cimport load_system

from collections import deque


cdef enum:
    PAGE_WORDS = 512


@cython.final
@cython.no_gc_clear
cdef class Mark:
    @property
    def for_kernels(self):
        return self.word.for_kernels

    cpdef bint is_passed(self) noexcept:
        return not load_system(self.word.for_host)

    def __dealloc__(self):
        if self.is_passed():
            self.home.spare.push_back(self.word)


@cython.final
cdef class Marks:
    def __init__(self, take_pinned):
        self.take_pinned, self.pages, self.held = take_pinned, [], {}

    cpdef Mark take(self):
        cdef u64 index
        while self.spare.empty():
            page = self.take_pinned(PAGE_WORDS * sizeof(u64))
            self.pages.append(page)
            for index in range(PAGE_WORDS):
                self.spare.push_back(Word(<u64*><u64>page.block.address + index,
                                          page.for_kernels + index * sizeof(u64)))
        cdef Word word = self.spare.back()
        self.spare.pop_back()
        word.for_host[0] = 1
        cdef Mark mark = Mark.__new__(Mark)
        mark.word, mark.home = word, self
        return mark

    cpdef int keep(self, u64 stream, Mark mark, objects) except -1:
        """Until the mark is passed. It must follow those that the stream has already."""
        self.reclaim()
        if (waiting := self.held.get(stream)) is None:
            waiting = self.held.setdefault(stream, deque())
        waiting.append((mark, objects))
        return 0

    cpdef int reclaim(self) except -1:
        dropped = []  # at the end, as dropping an array may run any code
        for stream, waiting in list(self.held.items()):
            while waiting and (<Mark>waiting[0][0]).is_passed():
                dropped.append(waiting.popleft())
            if not waiting:
                self.held.pop(stream, None)
        return 0
