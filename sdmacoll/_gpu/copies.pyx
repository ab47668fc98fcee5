"""Copies inside the GPU, between packed bytes and any strided view."""

cimport cython

from .native cimport kMostAxes, kStridedBlock

cdef u64 MOST_BLOCKS = 1024


cdef int enqueue_copy(Device device, const Copy* copy, u64 stream) noexcept nogil:
    cdef const Strided* strided = &copy.strided
    if strided.units == 0:
        return 0
    if copy.kernel:
        return device.runtime.native.launch(
            copy.kernel, strided.blocks, kStridedBlock, stream, strided, sizeof(Strided))
    if strided.packs:
        return device.runtime.native.copy_async(
            strided.packed, strided.scattered, strided.units, stream)
    return device.runtime.native.copy_async(
        strided.scattered, strided.packed, strided.units, stream)


cdef list merged(axes):
    """The fewest (length, stride) axes that visit the same bytes, the fastest first."""
    result = [(1, 1)]
    for length, stride in reversed(axes):
        if stride == result[-1][0] * result[-1][1]:
            result[-1] = result[-1][0] * length, result[-1][1]
        elif length != 1:
            result.append((length, stride))
    return result


@cython.final
cdef class GpuCopy:
    """`axes` are the (length, stride) pairs that lead to each byte of the view, the slowest first.
    It keeps `owners` alive. Contiguous bytes get the runtime's copy, unless `by_kernel`."""

    def __init__(self, gpu, u64 packed, u64 scattered, axes, bint packs, owners,
                 bint by_kernel=False):
        cdef Strided* strided = &self.copy.strided
        self.device, self.owners = gpu.device, owners
        (run, _), *outer = merged(axes)
        nbytes, bits = run, packed | scattered | run | 8
        for length, stride in outer:
            nbytes, bits = nbytes * length, bits | stride
        strided.packed, strided.scattered, strided.packs = packed, scattered, packs
        strided.units = nbytes
        if not (outer or by_kernel) or not nbytes:
            return
        if len(outer) >= kMostAxes:
            raise ValueError(
                f"a GPU view with {len(outer)} separate strides is more than the {kMostAxes - 1} "
                "that can be packed; make it contiguous first")
        strided.unit = bits & -bits
        strided.units, strided.axes = nbytes // strided.unit, 1 + len(outer)
        for axis, (length, stride) in enumerate([(run // strided.unit, strided.unit), *outer]):
            strided.lengths[axis], strided.strides[axis] = length, <u64><long long>stride
        strided.blocks = min((strided.units - 1) // (8 * kStridedBlock) + 1, MOST_BLOCKS)
        self.copy.kernel = gpu.kernels["sdmacoll_copy_strided"]

    def enqueue(self, u64 stream):
        with nogil:
            visit = self.device.arrive()
            code = enqueue_copy(self.device, &self.copy, stream)
            self.device.depart(visit)
        self.device.runtime.check(code, "starting a copy inside the GPU")

    def __call__(self):
        """Copy now. The view must be ready."""
        self.enqueue(self.device.stream)
        self.device.runtime.stream_synchronize(self.device.stream)
