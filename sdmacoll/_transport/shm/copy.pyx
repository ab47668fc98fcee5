"""The CPU copy kernels."""

from libcpp cimport bool
from libcpp.vector cimport vector


cdef extern from "copy.h" namespace "sdmacoll" nogil:
    void native_fan_out "sdmacoll::fan_out"(
        char** targets, int count, const char* source, size_t nbytes, bool streaming) noexcept
    size_t streaming_threshold() noexcept
    const char* copy_kernel_name(int index) noexcept
    void select_copy_kernel(int index) noexcept

STREAMING_BYTES = streaming_threshold()


cdef void fan_out(
        char** targets, int count, const char* source, size_t nbytes, bint streaming) noexcept nogil:
    native_fan_out(targets, count, source, nbytes, streaming)


def kernels():
    """The names of the kernels that this CPU can run. The first is the default."""
    names = []
    while copy_kernel_name(len(names)) != NULL:
        names.append(copy_kernel_name(len(names)).decode())
    return names


def select_kernel(name):
    select_copy_kernel(kernels().index(name))


cdef class LocalCopy:
    """`run` copies `source` to each of `targets`, as the transport would."""

    cdef const unsigned char[::1] source
    cdef vector[char*] addresses
    cdef list targets
    cdef bint streaming

    def __init__(self, targets, source, bint streaming):
        cdef unsigned char[::1] target
        self.source, self.targets, self.streaming = source, list(targets), streaming
        for target in self.targets:
            if len(target) != len(source):
                raise ValueError(f"cannot copy {len(source)} bytes to {len(target)}")
            if len(target):
                self.addresses.push_back(<char*>&target[0])

    def run(self):
        if not self.addresses.empty():
            fan_out(self.addresses.data(), self.addresses.size(), <const char*>&self.source[0],
                    self.source.shape[0], self.streaming)
