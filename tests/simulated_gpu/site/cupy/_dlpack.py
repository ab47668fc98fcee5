"""NumPy makes and consumes the capsules; only their device is rewritten here."""

import ctypes

import numpy as np

CPU, ROCM = 1, 10
_DEVICE_OFFSETS = {b"dltensor": 8, b"dltensor_versioned": 40}

_name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_pointer_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def relabelled(capsule, kind, number):
    name = _name_of(capsule)
    device = (ctypes.c_int32 * 2).from_address(_pointer_in(capsule, name) + _DEVICE_OFFSETS[name])
    device[:] = kind, number
    return capsule


class _AsIfOnHost:
    def __init__(self, capsule):
        self.capsule = relabelled(capsule, CPU, 0)

    def __dlpack__(self, **options):
        return self.capsule


def layout_in(capsule):
    return np.from_dlpack(_AsIfOnHost(capsule))
