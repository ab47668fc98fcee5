import ctypes
import errno
import fcntl
import mmap
import os
import struct
from pathlib import Path

import cupy
import numpy as np

from simulated_gpu import counters

from .common import DEFAULT, call, get, kernel, over, status
from .memory import exchange

NODES = Path("/sys/devices/virtual/kfd/kfd/topology/nodes")
RING, POINTERS, DOORBELLS = 0xF6000001, 0xD6000002, 0x94000008
VERSION, CREATE, DESTROY, ALLOC, MAP, UNMAP = (
    0x80084B01,
    0xC0604B02,
    0xC0084B03,
    0xC0284B16,
    0xC0184B18,
    0xC0184B19,
)
RING_BYTES = 4096


def properties(folder):
    lines = (folder / "properties").read_text().splitlines()
    return {name: int(value) for name, value in map(str.split, lines)}


def current_node():
    location = int(cupy.cuda.Device().pci_bus_id.split(":")[1], 16) << 8
    (node,) = (node for node in NODES.iterdir() if properties(node)["location_id"] == location)
    return node


def error_of(function, *arguments):
    try:
        function(*arguments)
    except OSError as error:
        return error.errno
    return 0


class Driver:
    def __init__(self):
        self.gpu = ctypes.c_uint32(int((current_node() / "gpu_id").read_text()))
        self.fd = os.open("/dev/kfd", os.O_RDWR)
        self.handles, self.reserved = {}, []
        self.doorbells = self.buffer(8192, DOORBELLS)

    def request(self, number, layout, *fields):
        argument = bytearray(struct.pack(layout, *fields))
        fcntl.ioctl(self.fd, number, argument)
        return struct.unpack(layout, argument)

    def change_mapping(self, number, address):
        self.request(number, "QQII", self.handles[address], ctypes.addressof(self.gpu), 1, 0)

    def buffer(self, size, flags):
        self.reserved.append(mmap.mmap(-1, size))
        address = np.frombuffer(self.reserved[-1]).ctypes.data
        self.handles[address] = self.request(
            ALLOC, "4Q2I", address, size, 0, 0, self.gpu.value, flags
        )[2]
        self.change_mapping(MAP, address)
        return address


class Queue:
    def __init__(self, driver, engine, ring=None):
        self.ring, page = ring or driver.buffer(RING_BYTES, RING), driver.buffer(4096, POINTERS)
        for word in page, page + 8:
            kernel("store")((1,), (1,), (word, 0))
        call("hipDeviceSynchronize")
        fields = self.ring, page, page + 8, 0, RING_BYTES, driver.gpu.value, 4, 100, 7, 0, engine
        reply = driver.request(CREATE, "4Q6I32xI4x", *fields)
        self.id, self.doorbell = reply[9], reply[3] & 0x1FFF
        self.state = cupy.zeros(5, "uint64")
        bell, state = driver.doorbells + self.doorbell, self.state.data.ptr
        words = self.ring, RING_BYTES, page + 8, page, bell, state + 32, state
        self.argument = np.array([words], ",".join(["u8"] * 7))

    def send(self, target, source, nbytes, polls=10**6):
        words = cupy.zeros(3, "uint64")
        kernel("send")((1,), (1,), (self.argument, target, source, nbytes, words, polls))
        return words.tolist()[:2] == [1, 1]


def sysfs_describes_the_board():
    assert sorted(os.listdir("/sys/class/kfd/kfd/topology/nodes")) == list("0123456789")
    nodes = []
    for ordinal in range(cupy.cuda.runtime.getDeviceCount()):
        with cupy.cuda.Device(ordinal) as device:
            nodes.append(int(current_node().name))
            assert Path("/sys/bus/pci/devices", device.pci_bus_id, "xgmi_physical_id").exists()
    assert nodes != sorted(nodes) == list(range(2, 10))
    links = map(properties, (current_node() / "io_links").iterdir())
    masks = [link["recommended_sdma_engine_id_mask"] for link in links if link["type"] == 11]
    assert sorted(masks) == [1 << engine for engine in range(2, 16, 2)]


def queues_follow_the_drivers_rules():
    driver = Driver()
    assert error_of(Queue, driver, 16) == errno.EINVAL
    assert error_of(Queue, driver, 2, get("hipMalloc", RING_BYTES)) == errno.EINVAL
    queues = [Queue(driver, 1) for _ in range(8)]
    assert error_of(Queue, driver, 1) == errno.ENOMEM
    assert [queue.doorbell for queue in queues[:3]] == [0x850, 0x1850, 0x858]
    assert [queue.send(0, 0, 0, polls=50) for queue in queues[:4]] == [False] * 4
    assert all(queue.send(0, 0, 0) for queue in queues[4:])

    source, target, before = cupy.asarray(np.arange(100)), cupy.zeros(100, int), counters()
    for index in range(100):  # the ring wraps
        assert queues[4].send(target[index:], source[index:], 8)
    assert target.tolist() == list(range(100))
    assert counters()["packets"] == before["packets"] + 300
    assert counters()["kernel_launches"] == before["kernel_launches"] + 100

    ring = queues[0].ring
    assert status("hipMemcpy", target.data.ptr, ring, 8, DEFAULT) == 1
    assert error_of(driver.change_mapping, UNMAP, ring) == errno.EBUSY
    driver.request(DESTROY, "II", queues[0].id, 0)
    driver.change_mapping(UNMAP, ring)
    assert counters()["live_queues"] == 7


def ranks_share_memory_and_engines():
    from mpi4py import MPI

    comm, driver = MPI.COMM_WORLD, Driver()
    queue = Queue(driver, 2)
    assert len(set(comm.allgather(queue.doorbell))) == comm.size
    source = cupy.full(4, comm.rank + 1, "uint64")
    for flags, counted in (3, 0), (0, 32):
        mine = get("hipExtMallocWithFlags", 64, flags)
        theirs = exchange(comm, mine + 40)
        assert queue.send(theirs, source, 16)
        call("hipMemcpy", theirs + 16, source.data.ptr, 16, DEFAULT)
        assert counters()["ipc_mappings"] == 1
        call("hipIpcCloseMemHandle", theirs)
        comm.Barrier()
        assert over(mine, 4).tolist() == [(comm.rank - 1) % comm.size + 1] * 4
        assert counters()["peer_bytes_into_cached"] == counted


def packet_touches_another_gpu():
    with cupy.cuda.Device(1):
        target = cupy.empty(1)
    Queue(Driver(), 2).send(target, cupy.empty(1), 8)


def is_denied():
    assert error_of(os.open, "/dev/kfd", os.O_RDWR) == errno.EACCES
    assert not os.access("/dev/kfd", os.W_OK)


def is_old():
    driver = Driver()
    assert driver.request(VERSION, "II", 0, 0) == (1, 16)
    assert error_of(Queue, driver, 2) == 524


def has_no_queues():
    assert error_of(Queue, Driver(), 2) == errno.ENOMEM


def is_deaf():
    assert not Queue(Driver(), 2).send(0, 0, 0, polls=50)


def has_no_masks():
    assert "recommended_sdma_engine_id_mask" not in properties(current_node() / "io_links" / "1")


def shows_two_devices():
    assert cupy.cuda.runtime.getDeviceCount() == 2
    assert current_node().name == "2"


def names_its_arch():
    described = ctypes.create_string_buffer(1472)
    call("hipGetDevicePropertiesR0600", described, 0)
    assert described.raw[1160:].rstrip(b"\0") == b"gfx950:sramecc+:xnack-"
    assert properties(current_node())["gfx_target_version"] == 90500


def is_absent():
    assert status("hipInit", 0) == 100
    assert error_of(os.open, "/dev/kfd", os.O_RDWR) == errno.ENOENT
    assert not NODES.exists()


CASES = [sysfs_describes_the_board, queues_follow_the_drivers_rules]
