"""Shared mappings of parts of memory files.

One that holds a window's arrays is *user-visible*: a forked child gets a copy-on-write view in its
place. Its file must stay open.
"""

import os

from cpython.buffer cimport PyBuffer_FillInfo
from libc.errno cimport ENOMEM, errno
from libc.stdlib cimport free, malloc
from posix.mman cimport (
    MADV_HUGEPAGE, MAP_ANONYMOUS, MAP_FAILED, MAP_FIXED, MAP_NORESERVE, MAP_PRIVATE, MAP_SHARED,
    PROT_NONE, PROT_READ, PROT_WRITE, madvise, mmap, munmap)

from .._base.native cimport Lock, lock_briefly, unlock

from .._base import settings


cdef extern from "<sys/syscall.h>":
    enum: SYS_memfd_create

cdef extern from "<unistd.h>":
    long syscall(long number, ...)

cdef enum:
    CLOSE_ON_EXEC = 1  # MFD_CLOEXEC


cdef struct View:
    char* data
    u64 nbytes
    u64 offset
    int descriptor
    View* next

cdef View* user_views = NULL
cdef Lock views_lock  # held across a fork
cdef bint wants_huge_pages = settings.HUGE_PAGES.text() != "0"


cdef class Mapping:
    """Unlike `mmap.mmap`, it may reach past the end of the file and duplicates no descriptor."""

    def __cinit__(self, file, Py_ssize_t offset, Py_ssize_t nbytes, bint user_visible=False):
        self.data = map_file(file.fileno(), offset, nbytes, user_visible)
        if self.data == NULL:
            raise unmappable(nbytes, errno)
        self.nbytes = nbytes
        if user_visible:
            self.file = file

    def __dealloc__(self):
        if self.data != NULL:
            unmap(self.data, self.nbytes)

    def __getbuffer__(self, Py_buffer* view, int flags):
        PyBuffer_FillInfo(view, self, self.data, self.nbytes, False, flags)

    @property
    def address(self):
        return <size_t>self.data


def create_file(str name):
    """Returns a descriptor. conda-forge builds for a C library that has no memfd_create."""
    cdef bytes text = name.encode()
    cdef int descriptor = syscall(SYS_memfd_create, <char*>text, CLOSE_ON_EXEC), code = errno
    if descriptor < 0:
        raise OSError(code, os.strerror(code))
    return descriptor


def unmappable(nbytes, code):
    """Explains the errno of a mapping that failed."""
    if code != ENOMEM:
        return OSError(code, f"mmap: {os.strerror(code)}")
    return MemoryError(
        f"cannot map {nbytes} bytes of shared memory; raise `ulimit -v` if it is set, or "
        "vm.max_map_count if thousands of communicators and windows are alive")


cdef char* map_file(int descriptor, u64 offset, u64 nbytes, bint user_visible) noexcept nogil:
    """NULL, with errno set, if it fails."""
    cdef char* data = map_aligned(descriptor, offset, nbytes)
    global user_views
    if data == NULL or not user_visible:
        return data
    cdef View* view = <View*>malloc(sizeof(View))
    if view == NULL:
        munmap(data, nbytes)
        return NULL
    lock_briefly(&views_lock)
    view[0] = View(data, nbytes, offset, descriptor, user_views)
    user_views = view
    unlock(&views_lock)
    return data


cdef void unmap(char* data, u64 nbytes) noexcept nogil:
    cdef View** link = &user_views
    lock_briefly(&views_lock)
    while link[0] != NULL and link[0].data != data:
        link = &link[0].next
    cdef View* view = link[0]
    if view != NULL:
        link[0] = view.next
    unlock(&views_lock)
    free(view)
    munmap(data, nbytes)


cdef char* map_aligned(int descriptor, u64 offset, u64 nbytes) noexcept nogil:
    """A huge page of the file can be mapped as one only at an address that is a multiple of it."""
    cdef char* data
    if nbytes < HUGE_PAGE:
        data = <char*>mmap(NULL, nbytes, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, offset)
        return <char*>NULL if data == MAP_FAILED else data
    cdef u64 size = round_up(nbytes, getpagesize())
    cdef char* room = <char*>mmap(
        NULL, size + HUGE_PAGE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0)
    if room == MAP_FAILED:
        return NULL
    data = <char*>round_up(<u64>room, HUGE_PAGE)
    if mmap(data, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, descriptor, offset) != data:
        munmap(room, size + HUGE_PAGE)
        return NULL
    if data != room:
        munmap(room, data - room)
    munmap(data + size, room + HUGE_PAGE - data)
    if wants_huge_pages:
        madvise(data, size, MADV_HUGEPAGE)
    return data


cdef void before_fork() noexcept nogil:
    lock_briefly(&views_lock)


cdef void after_fork() noexcept nogil:
    unlock(&views_lock)


cdef bint remap(char* data, u64 nbytes, int descriptor, u64 offset, bint shared) noexcept nogil:
    """In one step, so that other threads may go on using it."""
    cdef int flags = MAP_FIXED | (MAP_SHARED if shared else MAP_PRIVATE | MAP_NORESERVE)
    if mmap(data, nbytes, PROT_READ | PROT_WRITE, flags, descriptor, offset) == MAP_FAILED:
        return False
    if shared and wants_huge_pages:  # as its neighbours have it, so that the kernel joins them
        madvise(data, nbytes, MADV_HUGEPAGE)
    return True


cdef void detach(char* data, u64 nbytes, int descriptor, u64 offset) noexcept nogil:
    """In a child. Strict overcommit may refuse, and a write had then better fault than reach the
    parent."""
    if not remap(data, nbytes, descriptor, offset, False):
        mmap(data, nbytes, PROT_READ, MAP_PRIVATE | MAP_FIXED, descriptor, offset)


cdef void detach_from_parent() noexcept nogil:
    global user_views
    cdef View* view
    while user_views != NULL:  # emptied, since a grandchild must keep this child's writes
        view, user_views = user_views, user_views.next
        detach(view.data, view.nbytes, view.descriptor, view.offset)
    unlock(&views_lock)


pthread_atfork(before_fork, after_fork, detach_from_parent)
