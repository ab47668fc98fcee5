"""What the scenarios of the GPU layer share."""

import ctypes
import struct

import numpy as np
from support.launch import ROOT

from sdmacoll._base.installation import get_include
from sdmacoll._gpu import compiler


def pinned(runtime, nbytes):
    address = runtime.host_allocate(nbytes)
    array = np.ctypeslib.as_array((ctypes.c_uint8 * nbytes).from_address(address))
    array[:] = 0
    return array


def upload(runtime, data):
    address = runtime.allocate(data.nbytes)
    runtime.copy_async(address, data.ctypes.data, data.nbytes, 0)
    runtime.stream_synchronize(0)
    return address


def download(runtime, address, nbytes):
    data = np.empty(nbytes, np.uint8)
    runtime.copy_async(data.ctypes.data, address, nbytes, 0)
    runtime.stream_synchronize(0)
    return data


def pattern(nbytes):
    return np.random.default_rng(nbytes).integers(0, 256, nbytes, np.uint8)


def kernel_producer(runtime, name):
    source = (ROOT / "tests" / "native" / "producer.cpp").read_text()
    source = source.replace('#include "', f'#include "{get_include()}/')
    found = compiler.find_compiler(runtime.vendor, runtime.library, runtime.version)
    module = runtime.module_load(found.compile(source, runtime.architecture(0)))
    function = runtime.module_function(module, name)
    stream = runtime.stream_create()

    def launch(*words):
        runtime.launch(function, 1, 1, stream, struct.pack(f"{len(words)}Q", *words))
        runtime.stream_synchronize(stream)

    return launch


def check_transfers(runtime, send, queue):
    """One copy of several packets, then enough small ones to wrap the ring."""
    for nbytes, pieces in ((9 << 20, 1), (20_000 * 3, 20_000)):
        data, words = pattern(nbytes), pinned(runtime, 16).view(np.uint64)
        source, target = upload(runtime, data), runtime.allocate(nbytes, uncached=True)
        send(queue, target, source, nbytes, pieces, words.ctypes.data, words.ctypes.data + 8)
        assert words[0] == pieces
        assert np.array_equal(download(runtime, target, nbytes), data)
