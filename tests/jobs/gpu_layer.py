"""Scenarios for test_gpu_engines.py. Each runs in a process of its own, on the simulated GPU."""

import ctypes
import mmap
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import simulated_gpu
from gpu_tools import check_transfers, download, kernel_producer, pattern, upload

from sdmacoll._gpu import hardware, heap, program, topology
from sdmacoll._gpu.context import this_gpu
from sdmacoll._gpu.device import Device
from sdmacoll._gpu.discovery import load, on_device
from sdmacoll._gpu.errors import GpuError, NoGpuError, QueueError
from sdmacoll._gpu.hardware import HardwareEngine, close_all
from sdmacoll._gpu.kernels import kernels
from sdmacoll._gpu.runtime import Runtime


def bus(device):
    return load().pci_bus_id(device)


def count(name):
    return simulated_gpu.counters()[name]


def runtime_calls():
    runtime = load()
    assert (runtime.vendor, runtime.dlpack_device_type, runtime.device_count()) == ("amd", 10, 8)
    assert runtime.architecture(0).startswith("gfx942")
    assert runtime.can_access_peer(0, 1)
    runtime.enable_peer_access(1)
    runtime.enable_peer_access(1)
    with pytest.raises(GpuError, match="selecting GPU 8 failed: hipErrorInvalidDevice"):
        runtime.set_device(8)
    with pytest.raises(MemoryError, match=f"allocating {1 << 50} bytes"):
        runtime.allocate(1 << 50)
    assert ctypes.CDLL(runtime.library).hipGetLastError() == 0

    address = runtime.allocate(8192, uncached=True)
    assert runtime.address_range(address + 100) == (address, 8192)
    file = os.memfd_create("test")
    os.ftruncate(file, 8192)
    host = np.frombuffer(mmap.mmap(file, 8192), np.uint8)
    first, second = runtime.stream_create(), runtime.stream_create(high_priority=True)
    event = runtime.event_create()
    alias = runtime.host_register(host.ctypes.data, 8192)
    runtime.memset_async(address, 7, 8192, first)
    runtime.event_record(event, first)
    runtime.stream_wait_event(second, event)
    runtime.copy_async(alias, address, 8192, second)
    runtime.stream_synchronize(second)
    assert (host == 7).all()
    assert runtime.event_query(event)
    assert runtime.stream_query(second)
    assert not runtime.stream_is_capturing(first)
    assert runtime.exchange_capture_mode(runtime.exchange_capture_mode()) == 2
    runtime.host_unregister(host.ctypes.data)
    runtime.free(address)
    assert count("live_allocations") == 0


def no_device():
    with pytest.raises(NoGpuError, match=r"finds no device.*HIP_VISIBLE_DEVICES"):
        load()


def ipc():
    runtime = load()
    handle, offset = runtime.ipc_export(upload(runtime, pattern(5000)) + 1000)
    assert offset == 1000
    with pytest.raises(GpuError, match="HSA_ENABLE_IPC_MODE_LEGACY"):
        runtime.ipc_open(handle)  # its own
    with pytest.raises(ValueError, match="64 bytes, not 3"):
        runtime.ipc_open(b"abc")
    subprocess.run([sys.executable, __file__, "ipc_peer", handle.hex()], check=True, timeout=30)


def ipc_peer(handle):
    runtime = load()
    base = runtime.ipc_open(bytes.fromhex(handle))
    assert np.array_equal(download(runtime, base, 5000), pattern(5000))
    runtime.ipc_close(base)
    assert count("ipc_mappings") == 0


def no_ipc():
    with pytest.raises(GpuError, match=r"expandable_segments.*HSA_ENABLE_IPC_MODE_LEGACY"):
        load().ipc_export(load().allocate(64))


def hardware_queues():
    runtime = load()
    engine = HardwareEngine.of(3)
    queues = [engine.queue_to(bus(peer)) for peer in range(8)]
    assert runtime.current_device() == 0
    assert queues == [HardwareEngine.of(3).queue_to(bus(peer).upper()) for peer in range(8)]
    assert len({queue.engine for queue in engine.driver_queues.values()}) == 8
    assert count("live_queues") == 8
    assert list(kernels(3)) == program.kernel_names(program.source())
    with pytest.raises(QueueError, match="is at 0000:ff"):
        engine.queue_to("0000:ff:00.0")
    close_all()
    engine.close()
    assert (count("live_queues"), count("live_allocations")) == (0, 0)
    with pytest.raises(QueueError, match="closed"):
        engine.queue_to(bus(0))


def hardware_transfers():
    queue = HardwareEngine.of(0).queue_to(bus(0))
    check_transfers(load(), kernel_producer(load(), "send_pieces"), queue)
    assert count("packets") > 40_000


def deaf_queues_are_passed_over():
    engine, queues = HardwareEngine.of(0), []
    for _ in range(12):  # as twelve processes would, of which the even engine serves eight
        engine._proven_queue(bus(0), None)
        queues.append(engine.driver_queues[bus(0)])
        engine.driver_queues[str(len(queues))] = queues[-1]
    assert [queue.engine for queue in queues] == [0] * 8 + [1] * 4
    assert not any(topology.is_deaf_to_shaders(queue.doorbell_offset) for queue in queues)
    with pytest.raises(QueueError, match="no free queue"):
        HardwareEngine.of(0).queue_to(bus(0))
    assert count("live_queues") == 12


def hardware_refused(reason):
    hardware.PROOF_SECONDS = 1.0
    for _ in range(2):
        with pytest.raises(QueueError, match=reason):
            HardwareEngine.of(0).queue_to(bus(1))
    assert count("live_queues") == 0
    close_all()
    assert count("live_allocations") == 0


def an_old_driver_chooses_the_engine():
    engine = HardwareEngine.of(0)
    queue = engine.queue_to(bus(1))
    assert engine.driver_queues[bus(1)].engine is None
    check_transfers(load(), kernel_producer(load(), "send_pieces"), queue)


def a_fused_off_engine_is_passed_over():
    """Its number is in the simulator's mask."""
    hardware.PROOF_SECONDS = 0.5
    engine, nodes = HardwareEngine.of(0), topology.read_nodes()
    best = topology.engines_between(*(topology.find_node(nodes, bus(gpu)) for gpu in (0, 1)))
    assert int(os.environ["SIMGPU_DEAD_ENGINES"]) == 1 << best[0], best
    engine.queue_to(bus(1))
    assert (engine.driver_queues[bus(1)].engine, count("live_queues")) == (best[1], 1)


def a_graph_capture_is_left_intact():
    runtime = load()
    hip, stream = ctypes.CDLL(runtime.library), ctypes.c_void_p(runtime.stream_create())
    assert hip.hipStreamBeginCapture(stream, 0) == 0  # in the mode that restricts every thread
    assert runtime.stream_is_capturing(stream.value)
    HardwareEngine.of(0).queue_to(bus(1))
    assert hip.hipStreamEndCapture(stream, ctypes.byref(ctypes.c_void_p())) == 0


def the_heap_serves_torchs_allocator():
    """As CUDAPluggableAllocator calls it: through ctypes, and so without the GIL."""
    gpu, library = this_gpu(), ctypes.CDLL(heap.__file__)
    allocate, free = library.sdmacoll_heap_allocate, library.sdmacoll_heap_free
    allocate.restype, size = ctypes.c_void_p, ctypes.c_size_t(2 << 20)
    with ThreadPoolExecutor(1) as thread:
        first, second = thread.map(lambda _: allocate(size, 0, None), range(2))
    assert abs(first - second) >= size.value
    assert gpu.device.export(second)[1] - gpu.device.export(first)[1] == second - first
    free(ctypes.c_void_p(first), size, 0, None)
    assert gpu.allocate(size.value).address == first
    assert (
        allocate(ctypes.c_size_t(1 << 50), 0, None) is None
    )  # so torch frees its cache, and retries


def forked_child():
    engine, own = HardwareEngine.of(0), bus(0)
    queue = engine.queue_to(own)
    if (child := os.fork()) == 0:
        try:
            close_all()
            for use in (load, lambda: engine.queue_to(own)):
                with pytest.raises(GpuError, match="forked child"):
                    use()
            os._exit(0)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
    check_transfers(load(), kernel_producer(load(), "send_pieces"), queue)


def cuda_contexts():
    runtime = Runtime("nvidia", f"{os.environ['GPU_TEST_BUILDS']}/cuda_over_hip.so")
    assert (runtime.dlpack_device_type, runtime.architecture(0)) == (2, "sm_86")
    runtime.set_device(2)
    with ThreadPoolExecutor(1) as thread:  # it has no context, which stands for device 0
        assert thread.submit(runtime.current_device).result() == 0
        address = thread.submit(upload, runtime, pattern(100)).result()
    assert runtime.current_device() == 2
    device, host = Device(runtime, 2), np.empty(100, np.uint8)

    def visit(chosen):
        if chosen is not None:
            runtime.set_device(chosen)
        with on_device(runtime, 2):
            pass
        device.copy(host.ctypes.data, address, 100)
        return runtime.chosen_device()

    with ThreadPoolExecutor(1) as thread:  # it gets no context on device 0, and keeps its choice
        assert list(thread.map(visit, [None, 1])) == [2, 1]
    runtime.enable_peer_access(0)
    runtime.memset_async(address, 9, 50, 0)
    assert list(download(runtime, address, 100)) == [9] * 50 + list(pattern(100)[50:])
    with pytest.raises(GpuError, match="selecting GPU 8"):
        runtime.set_device(8)
    with pytest.raises(QueueError, match="only AMD"):
        HardwareEngine(runtime, 2)


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
    close_all()
    print("done")
