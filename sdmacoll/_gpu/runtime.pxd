from libcpp cimport bool
from libcpp.string cimport string

from sdmacoll._base.native cimport u8, u32, u64


cdef extern from "gpu_runtime.h" namespace "sdmacoll" nogil:
    const int kOutOfMemory, kNoDevice, kNotReady, kCaptureRelaxed
    const u32 kHostPortableMapped, kIpcLazyPeerAccess, kStreamNonBlocking, kEventWithoutTiming

    cdef struct IpcHandle:
        char bytes[64]

    # Each call returns 0 or an error code. The queries return kNotReady while work is pending.
    cdef cppclass GpuRuntime:
        int current_device(int* device) noexcept
        int chosen_device()
        int set_device(int device) noexcept
        int launch(u64 function, u32 blocks, u32 threads, u64 stream,
                   const void* arguments, u64 nbytes) noexcept
        int copy_async(u64 target, u64 source, u64 nbytes, u64 stream) noexcept
        int memset_async(u64 target, u8 value, u64 nbytes, u64 stream) noexcept
        int stream_query(u64 stream) noexcept
        int stream_wait_event(u64 stream, u64 event) noexcept
        int stream_is_capturing(u64 stream, int* status) noexcept
        int event_record(u64 event, u64 stream) noexcept
        int event_query(u64 event) noexcept
        int exchange_capture_mode(int* mode) noexcept

        const char* bind(void* library, bool hip) noexcept
        string error_name(int code) except +
        int init(u32 flags) noexcept
        int version(int* version) noexcept
        int device_count(int* count) noexcept
        int pci_bus_id(char* text, int length, int device) noexcept
        int architecture(int device, string* name) except +
        int can_access_peer(int* can, int device, int peer) noexcept
        int enable_peer_access(int peer) noexcept
        int synchronize() noexcept
        int allocate(u64* address, u64 nbytes) noexcept
        int allocate_uncached(u64* address, u64 nbytes) noexcept
        int free(u64 address) noexcept
        int allocate_pinned(u64* address, u64 nbytes) noexcept
        int host_free(u64 address) noexcept
        int host_register(u64 address, u64 nbytes, u32 flags) noexcept
        int host_unregister(u64 address) noexcept
        int device_pointer(u64* pointer, u64 address, u32 flags) noexcept
        int address_range(u64* base, u64* nbytes, u64 address) noexcept
        int ipc_export(IpcHandle* handle, u64 base) noexcept
        int ipc_open(u64* base, IpcHandle handle, u32 flags) noexcept
        int ipc_close(u64 base) noexcept
        int priority_range(int* least, int* greatest) noexcept
        int stream_create(u64* stream, u32 flags, int priority) noexcept
        int stream_destroy(u64 stream) noexcept
        int stream_synchronize(u64 stream) noexcept
        int event_create(u64* event, u32 flags) noexcept
        int event_destroy(u64 event) noexcept
        int event_synchronize(u64 event) noexcept
        int module_load(u64* module, const void* image) noexcept
        int module_function(u64* function, u64 module, const char* name) noexcept


cdef class Runtime:
    cdef GpuRuntime native  # for callers without the GIL
    cdef readonly str vendor, library
    cdef readonly int dlpack_device_type
    cdef readonly tuple version

    cpdef int check(self, int code, str action, str remedy=*) except -1
