"""A shared mapping of part of a memory file."""

import errno
import os
import weakref

from cpython.buffer cimport PyBuffer_FillInfo
from libc cimport errno as c_errno
from posix.mman cimport (
    MAP_FAILED, MAP_FIXED, MAP_NORESERVE, MAP_PRIVATE, MAP_SHARED, PROT_READ, PROT_WRITE, mmap,
    munmap)

_user_visible = weakref.WeakSet()


cdef class Mapping:
    """Unlike `mmap.mmap`, it may reach past the end of the file and duplicates no descriptor.

    A mapping that holds users' arrays is `user_visible`. It keeps its file open, so that a forked
    child can be given a copy-on-write view.
    """

    def __cinit__(self, file, Py_ssize_t offset, Py_ssize_t nbytes, bint user_visible=False):
        cdef int fd = file.fileno()
        cdef void* data = mmap(NULL, nbytes, PROT_READ | PROT_WRITE, MAP_SHARED, fd, offset)
        cdef int code = c_errno.errno
        if data == MAP_FAILED:
            if code == errno.ENOMEM:
                raise MemoryError(
                    f"cannot map {nbytes} bytes of shared memory; raise `ulimit -v` if it is set")
            raise OSError(code, f"mmap: {os.strerror(code)}")
        self.data = <char*>data
        self.nbytes = nbytes
        self.offset = offset
        if user_visible:
            self.file = file
            _user_visible.add(self)

    def __dealloc__(self):
        if self.data != NULL:
            munmap(self.data, self.nbytes)

    def __getbuffer__(self, Py_buffer* view, int flags):
        PyBuffer_FillInfo(view, self, self.data, self.nbytes, False, flags)

    @property
    def address(self):
        return <size_t>self.data


def _detach_from_parent():
    cdef Mapping mapping
    for mapping in _user_visible:
        mmap(mapping.data, mapping.nbytes, PROT_READ | PROT_WRITE,
             MAP_PRIVATE | MAP_FIXED | MAP_NORESERVE, mapping.file.fileno(), mapping.offset)
    _user_visible.clear()


os.register_at_fork(after_in_child=_detach_from_parent)
