from . import runtime
from .device import Device
from .memory import Memory, MemoryPointer, UnownedMemory, alloc
from .stream import Event, Graph, Stream, get_current_stream

__all__ = [
    "Device",
    "Event",
    "Graph",
    "Memory",
    "MemoryPointer",
    "Stream",
    "UnownedMemory",
    "alloc",
    "get_current_stream",
    "is_available",
    "runtime",
]


def is_available():
    try:
        return runtime.getDeviceCount() > 0
    except runtime.CUDARuntimeError:
        return False
