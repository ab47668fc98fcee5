"""The CPU copy kernels."""

from libcpp.vector cimport vector

from .typemap cimport copy_typed


cdef extern from "copy.h" namespace "sdmacoll" nogil:
    void native_fan_out "sdmacoll::fan_out"(
        char** targets, int count, int streamed, const char* source, size_t nbytes) noexcept
    size_t private_cache_bytes() noexcept
    size_t shared_cache_bytes() noexcept
    const char* copy_kernel_name(int index) noexcept
    void select_copy_kernel(int index) noexcept

# The output sizes from which stores are streamed. A peer gains nothing from lines in our cache once
# they overflow it. Our own output is worth caching for longer, as the caller will read it next.
STREAM_TO_PEERS = stream_to_peers = private_cache_bytes() * 3 // 2
STREAM_TO_SELF = stream_to_self = max(private_cache_bytes() * 6, shared_cache_bytes() // 6)


cdef void fan_out(
        char** targets, int count, int streamed, const char* source, size_t nbytes) noexcept nogil:
    cdef u64 addresses = <u64>source
    cdef char* target
    for target in targets[:count]:
        addresses |= <u64>target
    if not is_typed(addresses):
        native_fan_out(targets, count, streamed, source, nbytes)
        return
    for target in targets[:count]:
        copy_typed(target, source, nbytes)


def kernels():
    """The names of the kernels that this CPU can run. The first is the default."""
    names = []
    while copy_kernel_name(len(names)) != NULL:
        names.append(copy_kernel_name(len(names)).decode())
    return names


def select_kernel(name):
    select_copy_kernel(kernels().index(name))


cdef class LocalCopy:
    """`run` copies `source` to each of `targets`, streaming to the first `streamed`."""

    cdef const unsigned char[::1] source
    cdef vector[char*] addresses
    cdef list targets
    cdef int streamed

    def __init__(self, targets, source, int streamed):
        cdef unsigned char[::1] target
        self.source, self.targets, self.streamed = source, list(targets), streamed
        for target in self.targets:
            if len(target) != len(source):
                raise ValueError(f"cannot copy {len(source)} bytes to {len(target)}")
            if len(target):
                self.addresses.push_back(<char*>&target[0])

    def run(self):
        if not self.addresses.empty():
            fan_out(self.addresses.data(), self.addresses.size(), self.streamed,
                    <const char*>&self.source[0], self.source.shape[0])
