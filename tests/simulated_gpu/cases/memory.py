import ctypes
import mmap
import os
import signal
from contextlib import suppress
from pathlib import Path

import cupy
import numpy as np

from simulated_gpu import counters

from .common import DEFAULT, call, get, kernel, over, status


class IpcHandle(ctypes.Structure):
    _fields_ = (("reserved", ctypes.c_ubyte * 64),)


def allocations_hold_garbage_and_have_bounds():
    before, address, host = counters()["live_allocations"], get("hipMalloc", 64), np.zeros(9)
    assert counters()["live_allocations"] == before + 1
    assert over(address, 8).get().all()
    assert status("hipMemcpy", host.ctypes.data, address, 72, DEFAULT) == 1
    assert get("hipMemGetAddressRange", None, address + 63) == address
    assert status("hipFree", address + 8) == 1
    call("hipFree", address)
    assert status("hipMemGetAddressRange", None, None, address) == 500
    assert status("hipMemcpy", host.ctypes.data, address, 8, DEFAULT) == 1
    assert counters()["live_allocations"] == before


def kernels_reach_a_registered_memfd():
    fd = os.memfd_create("shared")
    os.ftruncate(fd, 3 * 4096)
    words = np.frombuffer(mmap.mmap(fd, 3 * 4096), "uint64")
    os.close(fd)
    page = words.ctypes.data + 4096
    call("hipHostRegister", page, 4096, 2)
    assert status("hipHostRegister", page, 4096, 2) == 712
    kernel("store")((1,), (1,), (get("hipHostGetDevicePointer", page + 8, 0), 5))
    call("hipHostUnregister", page)
    assert words[513] == words.sum() == 5


def arrays_behave_like_numpy():
    host = np.arange(24, dtype="int32").reshape(4, 6)
    device = cupy.asarray(host)
    for array in host, device:
        array[1:3, ::2] = -1
        array[0] = array[3, ::-1]
        array.T[5].fill(9)
    for view in [
        lambda a: a[::-1, 1::2],
        lambda a: a.T.reshape(3, 8),
        lambda a: a.view("uint8")[2],
        lambda a: a[2, 3],
        lambda a: a[:0],
    ]:
        assert view(device).tolist() == view(host).tolist()
    assert device[:, 1:].strides == host.strides


def dlpack_shares_memory_and_keeps_it_alive():
    array = cupy.asarray(np.arange(6.0))
    address, twin = array.data.ptr, cupy.from_dlpack(array[1::2])
    assert array.__dlpack_device__() == (10, 0)
    assert twin.data.ptr == address + 8
    del array
    assert cupy.empty(6).data.ptr != address
    assert twin.tolist() == [1, 3, 5]
    del twin
    assert cupy.empty(6).data.ptr == address
    assert get("hipMemGetAddressRange", None, address) < address


def kernels_take_structs_and_have_threads():
    fields = np.dtype([("tag", "i1"), ("slope", "f8"), ("shift", "i4")], align=True)
    out, arrived = cupy.empty((3, 8)), cupy.zeros(1, "uint64")
    kernel("reverse")((3,), (8,), (np.int8(1), np.array([(0, 0.5, 2)], fields), out))
    assert out.tolist() == (np.arange(24).reshape(3, 8)[:, ::-1] / 2 + 3).tolist()
    kernel("meet")((4,), (16,), (arrived,))
    assert arrived.item() == 64


def hiprtc_takes_headers_and_targets_one_arch():
    from cupy._kernel import _output

    rtc, program = ctypes.CDLL("libhiprtc.so"), ctypes.c_void_p()
    source = b'#include "a/b.h"\nextern "C" __global__ void f(char c, long* p) { *p = A + B + c; }'
    header, name = (ctypes.byref(ctypes.c_char_p(text)) for text in (b"#define A 30", b"a/b.h"))
    assert rtc.hiprtcCreateProgram(ctypes.byref(program), source, b"f.hip", 1, header, name) == 0

    def compile_with(*options):
        words = (ctypes.c_char_p * len(options))(*options)
        return rtc.hiprtcCompileProgram(program, len(options), words)

    assert compile_with(b"-O3") == 6
    assert b"f.hip:2" in _output(rtc, program, "ProgramLog")
    assert compile_with(b"-DB=4", b"--offload-arch=gfx90a") == 0
    unused = ctypes.byref(ctypes.c_void_p())
    assert status("hipModuleLoadData", unused, _output(rtc, program, "Code")) == 209
    assert compile_with(b"-DB=4", b"--offload-arch=gfx942:sramecc+:xnack-") == 0
    module = get("hipModuleLoadData", _output(rtc, program, "Code"))
    assert status("hipModuleGetFunction", unused, module, b"g") == 500
    out = cupy.zeros(1, "int64")
    arguments, size = np.array([2, out.data.ptr]), np.array(16)
    extra = np.array([1, arguments.ctypes.data, 2, size.ctypes.data, 3])
    function = get("hipModuleGetFunction", module, b"f")
    call("hipModuleLaunchKernel", function, 1, 1, 1, 1, 1, 1, 0, 0, None, extra.ctypes.data)
    call("hipModuleUnload", module)
    assert out.item() == 36


def exchange(comm, address):
    """Maps the next rank's allocation."""
    handle = IpcHandle()
    call("hipIpcGetMemHandle", ctypes.byref(handle), address)
    assert status("hipIpcOpenMemHandle", ctypes.byref(ctypes.c_void_p()), handle, 1) == 201
    theirs = comm.allgather(bytes(handle))[(comm.rank + 1) % comm.size]
    return get("hipIpcOpenMemHandle", IpcHandle.from_buffer_copy(theirs), 1)


def export_fails():
    assert status("hipIpcGetMemHandle", ctypes.byref(IpcHandle()), get("hipMalloc", 8)) == 1


def host_touches_device_memory():
    ctypes.string_at(get("hipMalloc", 8), 8)


def kernel_touches_pageable_memory():
    host = np.zeros(1)
    kernel("store")((1,), (1,), (host.ctypes.data, 1))
    call("hipDeviceSynchronize")


def killed_while_a_kernel_spins():
    kernel("hold")((1,), (1,), (cupy.zeros(1),))
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):
            if int(stat.read_text().rpartition(")")[2].split()[1]) == os.getpid():
                print(stat, flush=True)
    os.kill(os.getpid(), signal.SIGKILL)


CASES = [
    allocations_hold_garbage_and_have_bounds,
    kernels_reach_a_registered_memfd,
    arrays_behave_like_numpy,
    dlpack_shares_memory_and_keeps_it_alive,
    kernels_take_structs_and_have_threads,
    hiprtc_takes_headers_and_targets_one_arch,
]
