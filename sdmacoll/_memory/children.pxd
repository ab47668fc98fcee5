# Forked children, which go on reading the heap's pages. An extent that a child inherited is held
# when the parent frees it, or the child's array would turn into zeros or into another array.

from libc.stdlib cimport free, malloc
from posix.fcntl cimport O_CLOEXEC
from posix.unistd cimport close

from .._base.native cimport u32
from .extents cimport Extent


cdef extern from "<poll.h>" nogil:
    cdef struct pollfd:
        int fd
        short events
        short revents

    int poll(pollfd* descriptors, unsigned long count, int milliseconds)

cdef extern from "<unistd.h>" nogil:
    int pipe2(int* ends, int flags)


cdef struct Child:
    int pipe      # hangs up once the child and its own children have ended or called exec
    u32 number    # it inherited the taken extents that were born before this
    Extent* held  # freed extents that no younger child has, linked by `next`
    Child* older


cdef inline int add_child(Child** youngest, u32 number) noexcept nogil:
    """Call before a fork. Returns the descriptor that the parent must close after it, or -1.
    A child for which there is no pipe counts as living for good."""
    cdef int ends[2]
    cdef Child* child = <Child*>malloc(sizeof(Child))
    if child == NULL:
        return -1
    if pipe2(ends, O_CLOEXEC) != 0:
        ends[0] = ends[1] = -1  # which poll passes over
    child[0] = Child(ends[0], number, NULL, youngest[0])
    youngest[0] = child
    return ends[1]


cdef inline bint hold(Child* youngest, Extent* extent) noexcept nogil:
    """Keeps a freed extent if that child has it. If it does not, no older one does."""
    if youngest == NULL or extent.born >= youngest.number:
        return False
    extent.next, youngest.held = youngest.held, extent
    return True


cdef inline Extent* forget_ended(Child** link) noexcept nogil:
    """Returns the extents that no child has any longer, linked by `next`."""
    cdef Extent* released = NULL
    cdef Extent* extent
    cdef Child* child
    cdef pollfd end
    while link[0] != NULL:
        child = link[0]
        end = pollfd(child.pipe, 0, 0)
        if poll(&end, 1, 0) != 1:
            link = &child.older
            continue
        while child.held != NULL:
            extent, child.held = child.held, child.held.next
            if not hold(child.older, extent):
                extent.next, released = released, extent
        link[0] = child.older
        close(child.pipe)
        free(child)
    return released
