"""The requests of /dev/kfd that we make. The tests compare them with Linux's kfd_ioctl.h."""

from ctypes import Structure, c_uint32, c_uint64, sizeof


class Version(Structure):
    _fields_ = (("major_version", c_uint32), ("minor_version", c_uint32))


class CreateQueue(Structure):
    _fields_ = (
        ("ring_base_address", c_uint64),
        ("write_pointer_address", c_uint64),
        ("read_pointer_address", c_uint64),
        ("doorbell_offset", c_uint64),
        ("ring_size", c_uint32),
        ("gpu_id", c_uint32),
        ("queue_type", c_uint32),
        ("queue_percentage", c_uint32),
        ("queue_priority", c_uint32),
        ("queue_id", c_uint32),
        ("_for_compute_queues", c_uint64 * 4),
        ("sdma_engine_id", c_uint32),
        ("_padding", c_uint32),
    )


class DestroyQueue(Structure):
    _fields_ = (("queue_id", c_uint32), ("_padding", c_uint32))


class Allocate(Structure):
    _fields_ = (
        ("va_addr", c_uint64),
        ("size", c_uint64),
        ("handle", c_uint64),
        ("mmap_offset", c_uint64),
        ("gpu_id", c_uint32),
        ("flags", c_uint32),
    )


class Free(Structure):
    _fields_ = (("handle", c_uint64),)


class Map(Structure):
    _fields_ = (
        ("handle", c_uint64),
        ("device_ids_array_ptr", c_uint64),
        ("n_devices", c_uint32),
        ("n_success", c_uint32),
    )


def _request(direction: int, number: int, argument: type[Structure]) -> int:
    return direction << 30 | sizeof(argument) << 16 | ord("K") << 8 | number


_IN, _OUT = 1, 2

GET_VERSION = _request(_OUT, 0x01, Version)
CREATE_QUEUE = _request(_IN | _OUT, 0x02, CreateQueue)
DESTROY_QUEUE = _request(_IN | _OUT, 0x03, DestroyQueue)
ALLOC_MEMORY_OF_GPU = _request(_IN | _OUT, 0x16, Allocate)
FREE_MEMORY_OF_GPU = _request(_IN, 0x17, Free)
MAP_MEMORY_TO_GPU = _request(_IN | _OUT, 0x18, Map)
UNMAP_MEMORY_FROM_GPU = _request(_IN | _OUT, 0x19, Map)

SDMA, SDMA_XGMI, SDMA_BY_ENG_ID = 1, 3, 4
FIRST_VERSION = (1, 17)  # that has the last of those queue types
FULL_PERCENTAGE = 100
NORMAL_PRIORITY = 7

VRAM = 1 << 0
GTT = 1 << 1
DOORBELL = 1 << 3
UNCACHED = 1 << 25
COHERENT = 1 << 26
NO_SUBSTITUTE = 1 << 28
PUBLIC = 1 << 29
EXECUTABLE = 1 << 30
WRITABLE = 1 << 31

DOORBELL_FLAGS = DOORBELL | COHERENT | NO_SUBSTITUTE | WRITABLE
POINTER_FLAGS = GTT | UNCACHED | COHERENT | NO_SUBSTITUTE | EXECUTABLE | WRITABLE
RING_FLAGS = VRAM | UNCACHED | COHERENT | NO_SUBSTITUTE | EXECUTABLE | WRITABLE | PUBLIC

PAGE_BYTES = 4096
DOORBELL_BYTES = 8192
