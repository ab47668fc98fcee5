"""The hardware engine: AMD's SDMA engines, through queues that kernels ring themselves."""

from contextlib import ExitStack
from dataclasses import dataclass

from . import kfd_abi as abi
from . import topology
from .engine import CLOSE_SECONDS, Engine
from .errors import QueueError
from .kfd import Driver, DriverQueue
from .runtime import Runtime
from .scratch import Scratch, poll

RING_BYTES = 1 << 20
PROOF_SECONDS = 5.0

_RPTR_OFFSET = 128  # from wptr: each has its own writer, so its own cache line


@dataclass(frozen=True)
class _Buffers:
    ring: int
    wptr: int
    rptr: int


class HardwareEngine(Engine):
    name = "hardware"

    def __init__(self, runtime: Runtime, device: int) -> None:
        super().__init__(runtime, device)
        if runtime.vendor != "amd":
            raise QueueError("only AMD GPUs have SDMA queues that a kernel can ring")
        self._nodes = topology.read_nodes()
        self._node = topology.find_node(self._nodes, runtime.pci_bus_id(device))
        if self._node.target not in topology.TARGETS:
            raise QueueError(
                f"GPU {device} is a {runtime.architecture(device)}, and SDMA queues are known only "
                f"for {', '.join(topology.TARGETS.values())}"
            )
        self._failures: dict[str, str] = {}
        self.driver_queues: dict[str, DriverQueue] = {}  # by destination, for reports
        with ExitStack() as undo:
            self._driver = Driver(self._node.gpu_id)
            undo.callback(self._driver.close)
            self._bench = Scratch(runtime, device)
            undo.pop_all()

    def try_queue(self, pci_bus_id: str) -> DriverQueue:
        """Get a queue from the driver and give it back unrung, to tell its faults from others."""
        with self._working():
            peer = topology.find_node(self._nodes, pci_bus_id)
            queue, _ = self._audible_queue(topology.engines_between(self._node, peer))
            self._driver.destroy_queue(queue)
            return queue

    def _create_queue(self, pci_bus_id: str) -> int:
        # A failure is remembered, since each try costs time and memory that stays until the end.
        if pci_bus_id not in self._failures:
            try:
                return self._proven_queue(pci_bus_id)
            except QueueError as error:
                self._failures[pci_bus_id] = str(error)
        raise QueueError(self._failures[pci_bus_id])

    def _proven_queue(self, pci_bus_id: str) -> int:
        peer = topology.find_node(self._nodes, pci_bus_id)
        queue, buffers = self._audible_queue(topology.engines_between(self._node, peer))
        with ExitStack() as undo:
            undo.callback(self._driver.destroy_queue, queue)
            doorbell = self._driver.doorbell(queue)
            bench = self._bench
            address = bench.describe(buffers.ring, RING_BYTES, buffers.rptr, buffers.wptr, doorbell)
            if failure := bench.prove(address, bench.uncached(8), bench.stream, PROOF_SECONDS):
                raise QueueError(
                    f"the queue to {pci_bus_id} on SDMA engine {queue.engine} (doorbell "
                    f"{queue.doorbell_offset:#x}) failed its test within {PROOF_SECONDS:g} s: "
                    f"{failure}. Please report this with the output of "
                    "`python -m sdmacoll.selftest`."
                )
            undo.pop_all()
        self.driver_queues[pci_bus_id] = queue
        return address

    def _audible_queue(self, engines: list[int]) -> tuple[DriverQueue, _Buffers]:
        buffers = self._new_buffers()
        with ExitStack() as deaf:  # kept open meanwhile, or the driver would offer them again
            for engine in engines:
                while queue := self._driver.create_queue(
                    engine, buffers.ring, RING_BYTES, buffers.wptr, buffers.rptr
                ):
                    if not topology.is_deaf_to_shaders(queue.doorbell_offset):
                        return queue, buffers
                    deaf.callback(self._driver.destroy_queue, queue)
                    buffers = self._new_buffers()
        raise QueueError(
            f"GPU {self.device} has no free queue that a kernel can ring on SDMA engines "
            f"{engines}. All processes share an engine's few queues: run fewer on this GPU."
        )

    def _new_buffers(self) -> _Buffers:
        ring = self._driver.allocate(RING_BYTES, abi.RING_FLAGS)
        pointers = self._driver.allocate(abi.PAGE_BYTES, abi.POINTER_FLAGS)
        self._bench.clear(pointers, abi.PAGE_BYTES)
        return _Buffers(ring, pointers, pointers + _RPTR_OFFSET)

    def _release(self) -> None:
        # Unmapping memory under a running kernel or copy would fault the GPU, so rather leak it.
        if all(map(self._drained, self._queues.values())) and poll(self._bench.idle, CLOSE_SECONDS):
            self._driver.close()
            self._bench.close()
        else:
            for queue in self.driver_queues.values():
                self._driver.destroy_queue(queue)

    def _drained(self, queue: int) -> bool:
        """A proof's signals follow everything that the queue was given before."""
        bench = self._bench
        return bench.prove(queue, bench.uncached(8), bench.stream, CLOSE_SECONDS) is None
