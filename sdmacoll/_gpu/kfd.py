"""SDMA queues and their memory, from /dev/kfd. HIP must have started on the GPU first."""

import ctypes
import errno
import fcntl
import mmap
import os
from contextlib import ExitStack, suppress
from dataclasses import dataclass

from . import kfd_abi as abi
from . import remedies
from .errors import QueueError

_PATH = "/dev/kfd"
_RETRIES = 100

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]


@dataclass(frozen=True)
class DriverQueue:
    id: int
    engine: int | None  # if the driver lets us choose
    doorbell_offset: int  # in the GPU's doorbell area


class Driver:
    """What we hold of one GPU's driver. Only kernels can touch the memory that it gives."""

    def __init__(self, gpu_id: int) -> None:
        self._gpu_id = gpu_id
        self._queues: list[DriverQueue] = []
        self._memory = ExitStack()
        self._doorbells = 0
        try:
            self._file = os.open(_PATH, os.O_RDWR)
        except OSError as error:
            raise QueueError(
                f"cannot open {_PATH}: {error.strerror}. {remedies.KFD_PERMISSION}"
            ) from None
        try:
            self._chooses_engines = self._version() >= abi.FIRST_VERSION
        except BaseException:
            os.close(self._file)
            raise

    def allocate(self, nbytes: int, flags: int) -> int:
        """Return the address of a GPU mapping of its own, which lasts until `close`."""
        try:
            with ExitStack() as undo:
                # Reserved on the CPU too, since the two share one address space.
                address: int = _libc.mmap(None, nbytes, 0, mmap.MAP_PRIVATE | mmap.MAP_ANON, -1, 0)
                if address == -1:
                    raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
                undo.callback(_libc.munmap, address, nbytes)
                memory = abi.Allocate(address, nbytes, gpu_id=self._gpu_id, flags=flags)
                self._request(abi.ALLOC_MEMORY_OF_GPU, memory)
                undo.callback(self._request, abi.FREE_MEMORY_OF_GPU, abi.Free(memory.handle))
                self._map(abi.MAP_MEMORY_TO_GPU, memory.handle)
                undo.callback(self._map, abi.UNMAP_MEMORY_FROM_GPU, memory.handle)
                self._memory.push(undo.pop_all())
        except OSError as error:
            raise QueueError(
                f"{_PATH} refused {nbytes} bytes of queue memory (flags {flags:#x}) on GPU "
                f"{self._gpu_id}: {error.strerror}. Check that the GPU has free memory, and that "
                "large BAR (above-4G decoding) is on."
            ) from None
        return address

    def create_queue(
        self, engine: int, is_xgmi: bool, ring: int, ring_bytes: int, wptr: int, rptr: int
    ) -> DriverQueue | None:
        """Return None if the engine has no free queue. An old driver takes any of the same kind."""
        any_engine = abi.SDMA_XGMI if is_xgmi else abi.SDMA
        request = abi.CreateQueue(
            ring_base_address=ring,
            write_pointer_address=wptr,
            read_pointer_address=rptr,
            ring_size=ring_bytes,
            gpu_id=self._gpu_id,
            queue_type=abi.SDMA_BY_ENG_ID if self._chooses_engines else any_engine,
            queue_percentage=abi.FULL_PERCENTAGE,
            queue_priority=abi.NORMAL_PRIORITY,
            sdma_engine_id=engine,
        )
        try:
            self._request(abi.CREATE_QUEUE, request)
        except OSError as error:
            if error.errno == errno.ENOMEM:
                return None
            raise QueueError(
                f"{_PATH} refused a queue on SDMA engine {engine} of GPU {self._gpu_id}: "
                f"{error.strerror}. `dmesg` may say why."
            ) from None
        chosen = engine if self._chooses_engines else None
        queue = DriverQueue(request.queue_id, chosen, request.doorbell_offset % abi.DOORBELL_BYTES)
        self._queues.append(queue)
        return queue

    def doorbell(self, queue: DriverQueue) -> int:
        if not self._doorbells:
            self._doorbells = self.allocate(abi.DOORBELL_BYTES, abi.DOORBELL_FLAGS)
        return self._doorbells + queue.doorbell_offset

    def destroy_queue(self, queue: DriverQueue) -> None:
        self._queues.remove(queue)
        with suppress(OSError):  # the driver takes it back when the process ends
            self._request(abi.DESTROY_QUEUE, abi.DestroyQueue(queue.id))

    def close(self) -> None:
        for queue in self._queues[::-1]:  # first, since their memory cannot be unmapped before
            self.destroy_queue(queue)
        with suppress(OSError):
            self._memory.close()
        os.close(self._file)

    def _version(self) -> tuple[int, int]:
        version = abi.Version()
        try:
            self._request(abi.GET_VERSION, version)
        except OSError as error:
            raise QueueError(f"{_PATH} does not give its version: {error.strerror}") from None
        return version.major_version, version.minor_version

    def _map(self, request: int, handle: int) -> None:
        gpu = ctypes.c_uint32(self._gpu_id)
        self._request(request, abi.Map(handle, ctypes.addressof(gpu), 1, 0))

    def _request(self, request: int, argument: ctypes.Structure) -> None:
        for _ in range(_RETRIES):
            with suppress(InterruptedError, BlockingIOError):
                fcntl.ioctl(self._file, request, argument)
                return
        fcntl.ioctl(self._file, request, argument)
