"""The HIP runtime or the CUDA driver, as methods on plain integers."""

from libc.string cimport memcpy
from posix.dlfcn cimport RTLD_NOW, dlerror, dlopen

import os

from .errors import GpuError, NoGpuError
from .remedies import EXPORT, OPEN


cdef class Runtime:
    """Calls act on the thread's current device. Nothing is ever released implicitly."""

    def __init__(self, str vendor, str library):
        cdef bytes path = os.fsencode(library)
        cdef const char* name = path
        cdef void* handle
        cdef int code, number = 0
        cdef bint hip = vendor == "amd"
        with nogil:
            handle = dlopen(name, RTLD_NOW)
        if handle == NULL:
            raise OSError(os.fsdecode(<bytes>dlerror()))
        name = self.native.bind(handle, hip)
        if name != NULL:
            raise OSError(f"{library} lacks {name.decode()}, so it is too old")
        self.vendor, self.library = vendor, library
        self.dlpack_device_type = 10 if hip else 2
        with nogil:
            code = self.native.init(0)
        if code or self.device_count() == 0:
            error = self.native.error_name(code or kNoDevice).decode()
            raise NoGpuError(f"{library} finds no device: {error}")
        self.check(self.native.version(&number), "reading the runtime's version")
        self.version = ((number // 10_000_000, number // 100_000 % 100) if hip
                        else (number // 1000, number // 10 % 100))

    cpdef int check(self, int code, str action, str remedy="") except -1:
        """Raise MemoryError or GpuError unless `code` is 0."""
        if code == 0:
            return 0
        message = f"{action} failed: {self.native.error_name(code).decode()}"
        kind = MemoryError if code == kOutOfMemory else GpuError
        raise kind(f"{message}. {remedy}" if remedy else message)

    def device_count(self):
        cdef int count = 0
        cdef int code = self.native.device_count(&count)
        self.check(0 if code == kNoDevice else code, "counting GPUs")
        return count

    def current_device(self):
        cdef int device = 0
        self.check(self.native.current_device(&device), "finding the current GPU")
        return device

    def chosen_device(self):
        return self.native.chosen_device()

    def set_device(self, int device):
        with nogil:
            code = self.native.set_device(device)
        self.check(code, f"selecting GPU {device}")

    def pci_bus_id(self, int device):
        cdef char[32] text
        self.check(self.native.pci_bus_id(text, 32, device), f"finding GPU {device}'s PCI address")
        return text.decode().lower()

    def architecture(self, int device):
        cdef string name
        with nogil:
            code = self.native.architecture(device, &name)
        self.check(code, f"finding GPU {device}'s architecture")
        return name.decode()

    def can_access_peer(self, int device, int peer):
        cdef int can = 0
        self.check(self.native.can_access_peer(&can, device, peer),
                   f"asking whether GPU {device} reaches GPU {peer}")
        return can != 0

    def enable_peer_access(self, int peer):
        with nogil:
            code = self.native.enable_peer_access(peer)
        self.check(code, f"enabling access to GPU {peer}")

    def synchronize(self):
        with nogil:
            code = self.native.synchronize()
        self.check(code, "waiting for the GPU")

    def allocate(self, u64 nbytes, bint uncached=False):
        cdef u64 address = 0
        with nogil:
            code = (self.native.allocate_uncached(&address, nbytes) if uncached
                    else self.native.allocate(&address, nbytes))
        self.check(code, f"allocating {nbytes} bytes of GPU memory")
        return address

    def free(self, u64 address):
        with nogil:
            code = self.native.free(address)
        self.check(code, f"freeing GPU memory at {address:#x}")

    def host_allocate(self, u64 nbytes):
        cdef u64 address = 0
        with nogil:
            code = self.native.allocate_pinned(&address, nbytes)
        self.check(code, f"allocating {nbytes} bytes of pinned host memory")
        return address

    def host_free(self, u64 address):
        with nogil:
            code = self.native.host_free(address)
        self.check(code, f"freeing pinned memory at {address:#x}")

    def host_register(self, u64 address, u64 nbytes):
        with nogil:
            code = self.native.host_register(address, nbytes, kHostPortableMapped)
        self.check(code, f"pinning {nbytes} bytes at {address:#x}")
        return self.device_pointer(address)

    def host_unregister(self, u64 address):
        with nogil:
            code = self.native.host_unregister(address)
        self.check(code, f"unpinning the memory at {address:#x}")

    def device_pointer(self, u64 address):
        cdef u64 pointer = 0
        with nogil:
            code = self.native.device_pointer(&pointer, address, 0)
        self.check(code, f"finding the GPU's address for host memory at {address:#x}")
        return pointer

    def address_range(self, u64 address):
        cdef u64 base = 0, nbytes = 0
        with nogil:
            code = self.native.address_range(&base, &nbytes, address)
        self.check(code, f"finding the GPU allocation around {address:#x}")
        return base, nbytes

    def ipc_export(self, u64 address):
        cdef IpcHandle handle
        cdef u64 base = 0, nbytes = 0
        with nogil:
            code = self.native.address_range(&base, &nbytes, address)
            if code == 0:
                code = self.native.ipc_export(&handle, base)
        self.check(code, f"exporting the GPU memory at {address:#x}", EXPORT[self.vendor])
        return handle.bytes[:sizeof(handle)], address - base

    def ipc_open(self, bytes handle not None):
        cdef IpcHandle value
        cdef u64 base = 0
        if len(handle) != sizeof(value):
            raise ValueError(f"an IPC handle has {sizeof(value)} bytes, not {len(handle)}")
        memcpy(&value, <const char*>handle, sizeof(value))
        with nogil:
            code = self.native.ipc_open(&base, value, kIpcLazyPeerAccess)
        self.check(code, "opening another process's GPU memory", OPEN[self.vendor])
        return base

    def ipc_close(self, u64 base):
        with nogil:
            code = self.native.ipc_close(base)
        self.check(code, f"closing another process's GPU memory at {base:#x}")

    def copy_async(self, u64 target, u64 source, u64 nbytes, u64 stream):
        with nogil:
            code = self.native.copy_async(target, source, nbytes, stream)
        if code:
            self.check(code, f"copying {nbytes} bytes from {source:#x} to {target:#x}")

    def memset_async(self, u64 target, u8 value, u64 nbytes, u64 stream):
        with nogil:
            code = self.native.memset_async(target, value, nbytes, stream)
        self.check(code, f"filling {nbytes} bytes at {target:#x}")

    def stream_create(self, bint high_priority=False):
        cdef u64 stream = 0
        cdef int code = 0, least = 0, priority = 0
        with nogil:
            if high_priority:
                code = self.native.priority_range(&least, &priority)
            if code == 0:
                code = self.native.stream_create(&stream, kStreamNonBlocking, priority)
        self.check(code, "creating a stream")
        return stream

    def stream_destroy(self, u64 stream):
        with nogil:
            code = self.native.stream_destroy(stream)
        self.check(code, "destroying a stream")

    def stream_query(self, u64 stream):
        with nogil:
            code = self.native.stream_query(stream)
        return code != kNotReady and self.check(code, "work on a stream") == 0

    def stream_synchronize(self, u64 stream):
        with nogil:
            code = self.native.stream_synchronize(stream)
        self.check(code, "waiting for a stream")

    def stream_wait_event(self, u64 stream, u64 event):
        with nogil:
            code = self.native.stream_wait_event(stream, event)
        self.check(code, "ordering a stream after an event")

    def stream_is_capturing(self, u64 stream):
        cdef int status = 0
        with nogil:
            code = self.native.stream_is_capturing(stream, &status)
        self.check(code, "asking whether a stream is being captured")
        return status != 0

    def exchange_capture_mode(self, mode=None):
        cdef int value = kCaptureRelaxed if mode is None else mode
        self.check(self.native.exchange_capture_mode(&value), "changing the capture mode")
        return value

    def event_create(self):
        cdef u64 event = 0
        with nogil:
            code = self.native.event_create(&event, kEventWithoutTiming)
        self.check(code, "creating an event")
        return event

    def event_destroy(self, u64 event):
        with nogil:
            code = self.native.event_destroy(event)
        self.check(code, "destroying an event")

    def event_record(self, u64 event, u64 stream):
        with nogil:
            code = self.native.event_record(event, stream)
        self.check(code, "recording an event")

    def event_query(self, u64 event):
        with nogil:
            code = self.native.event_query(event)
        return code != kNotReady and self.check(code, "work before an event") == 0

    def event_synchronize(self, u64 event):
        with nogil:
            code = self.native.event_synchronize(event)
        self.check(code, "waiting for an event")

    def module_load(self, bytes image not None):
        cdef const char* start = image
        cdef u64 module = 0
        with nogil:
            code = self.native.module_load(&module, start)
        self.check(code, "loading compiled kernels")
        return module

    def module_function(self, u64 module, str name not None):
        cdef bytes encoded = name.encode()
        cdef const char* text = encoded
        cdef u64 function = 0
        with nogil:
            code = self.native.module_function(&function, module, text)
        self.check(code, f"finding the kernel {name}")
        return function

    def launch(self, u64 function, u32 blocks, u32 threads, u64 stream, bytes arguments not None):
        cdef const char* start = arguments
        cdef u64 nbytes = len(arguments)
        with nogil:
            code = self.native.launch(function, blocks, threads, stream, start, nbytes)
        self.check(code, "launching a kernel")
