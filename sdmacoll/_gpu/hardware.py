"""The hardware engine: AMD's SDMA engines, through queues that kernels ring themselves."""

import os
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass

from . import kfd_abi as abi
from . import topology
from .discovery import load, on_device
from .errors import GpuError, QueueError
from .kfd import Driver, DriverQueue
from .runtime import Runtime
from .scratch import ProofArea, Scratch, poll

RING_BYTES = 1 << 20
PROOF_SECONDS = 2.0
CLOSE_SECONDS = 5.0

_MOST_PROOFS = 3  # of engines for one peer, since each that fails takes its time
_RPTR_OFFSET = 128  # from wptr: each has its own writer, so its own cache line

_lock = threading.Lock()
_open: dict[int, "HardwareEngine"] = {}


@dataclass(frozen=True)
class _Buffers:
    ring: int
    wptr: int
    rptr: int


class HardwareEngine:
    """Gives one device's kernels queues that lead to GPUs. Get one with `of`."""

    def __init__(self, runtime: Runtime, device: int) -> None:
        if runtime.vendor != "amd":
            raise QueueError("only AMD GPUs have SDMA queues that a kernel can ring")
        self.runtime, self.device = runtime, device
        self._nodes = topology.read_nodes()
        self._node = topology.find_node(self._nodes, runtime.pci_bus_id(device))
        if self._node.target not in topology.TARGETS:
            raise QueueError(
                f"GPU {device} is a {runtime.architecture(device)}, and SDMA queues are known only "
                f"for {', '.join(topology.TARGETS.values())}"
            )
        self._owner, self._is_closed, self._lock = os.getpid(), False, threading.RLock()
        # These are by destination.
        self._queues: dict[str, int] = {}
        self._failures: dict[str, str] = {}
        self.driver_queues: dict[str, DriverQueue] = {}
        self.trusted: set[str] = set()  # both ends have seen the queue overwrite cached data
        with ExitStack() as undo:
            self._driver = Driver(self._node.gpu_id)
            undo.callback(self._driver.close)
            self.scratch = Scratch(runtime, device)
            undo.pop_all()

    @classmethod
    def of(cls, device: int) -> "HardwareEngine":
        """The process's engine for `device`, which all communicators share."""
        runtime = load()
        with _lock:
            if device not in _open or _open[device]._is_closed:
                with on_device(runtime, device):
                    _open[device] = cls(runtime, device)
            return _open[device]

    def queue_to(self, pci_bus_id: str, area: ProofArea | None = None) -> int:
        """The address, for kernels, of the sdmacoll::Queue that leads to that GPU. It is proven
        with `area`, in that GPU's memory. Without one, a new queue is proven within this GPU."""
        key = pci_bus_id.lower()
        with self._working():
            # A failure is remembered, since each try costs time and memory that stays.
            if key not in self._failures:
                try:
                    if key not in self._queues:
                        self._queues[key] = self._proven_queue(key, area)
                    elif area and (failure := self._prove(self._queues[key], area)):
                        raise QueueError(f"the queue to {key} failed its test: {failure}")
                    return self._queues[key]
                except (QueueError, MemoryError) as error:
                    self._failures[key] = str(error)
            raise QueueError(self._failures[key])

    def try_queue(self, pci_bus_id: str) -> DriverQueue:
        """Get a queue from the driver and give it back unrung, to tell its faults from others."""
        with self._working(), ExitStack() as offered:
            return next(self._audible_queues(pci_bus_id, offered))[0]

    def close(self) -> None:
        """Release the queues. No kernel may still use them, or this waits for it."""
        if self._owner != os.getpid():
            return
        with self._lock:
            if not self._is_closed:
                self._is_closed = True
                # A GPU that has faulted refuses every call, and the process's end frees the rest.
                with suppress(GpuError, MemoryError), on_device(self.runtime, self.device):
                    self._release()

    @contextmanager
    def _working(self) -> Iterator[None]:
        if self._owner != os.getpid():  # before the lock, which a child may inherit held
            raise QueueError(f"the queues belong to process {self._owner}, not this forked child")
        with self._lock:
            if self._is_closed:
                raise QueueError(f"the queues of GPU {self.device} are closed")
            with on_device(self.runtime, self.device):
                yield

    def _prove(self, queue: int, area: ProofArea | None, seconds: float = 0) -> str | None:
        return self.scratch.prove(queue, area or self.scratch.own_area(), seconds or PROOF_SECONDS)

    def _proven_queue(self, pci_bus_id: str, area: ProofArea | None) -> int:
        """The driver may recommend an engine that is fused off, so a failure is not the end."""
        failures: list[str] = []
        with ExitStack() as offered:
            candidates = self._audible_queues(pci_bus_id, offered)
            for queue, buffers in candidates:
                doorbell = self._driver.doorbell(queue)
                address = self.scratch.describe(
                    buffers.ring, RING_BYTES, buffers.rptr, buffers.wptr, doorbell
                )
                if not (failure := self._prove(address, area)):
                    self.driver_queues[pci_bus_id] = queue
                    return address
                failures.append(f"{failure} (doorbell {queue.doorbell_offset:#x})")
                if len(failures) == _MOST_PROOFS:
                    break
        raise QueueError(
            f"no queue to {pci_bus_id} passed its test within {PROOF_SECONDS:g} s: "
            f"{'; '.join(failures)}. Please report this with the output of "
            "`python -m sdmacoll.selftest`."
        )

    def _audible_queues(
        self, pci_bus_id: str, offered: ExitStack
    ) -> Iterator[tuple[DriverQueue, _Buffers]]:
        """One on each engine, best first. Those that are not taken stay open until `offered`
        closes, or the driver would offer them again."""
        peer = topology.find_node(self._nodes, pci_bus_id)
        engines = topology.engines_between(self._node, peer)
        buffers, found = self._new_buffers(), False
        for engine in engines:
            is_xgmi = engine >= self._node.general_engines
            while queue := self._driver.create_queue(
                engine, is_xgmi, buffers.ring, RING_BYTES, buffers.wptr, buffers.rptr
            ):
                offered.callback(self._destroy_unless_taken, queue)
                is_audible = not topology.is_deaf_to_shaders(queue.doorbell_offset)
                if is_audible:
                    found = True
                    yield queue, buffers
                buffers = self._new_buffers()
                if is_audible:
                    break
        if not found:
            raise QueueError(
                f"GPU {self.device} has no free queue that a kernel can ring on SDMA engines "
                f"{engines}. All processes share an engine's few queues: run fewer on this GPU."
            )

    def _destroy_unless_taken(self, queue: DriverQueue) -> None:
        if queue not in self.driver_queues.values():
            self._driver.destroy_queue(queue)

    def _new_buffers(self) -> _Buffers:
        ring = self._driver.allocate(RING_BYTES, abi.RING_FLAGS)
        pointers = self._driver.allocate(abi.PAGE_BYTES, abi.POINTER_FLAGS)
        self.scratch.clear(pointers, abi.PAGE_BYTES)
        return _Buffers(ring, pointers, pointers + _RPTR_OFFSET)

    def _release(self) -> None:
        # Unmapping memory under a running kernel or copy would fault the GPU, so rather leak it. A
        # proof's signals follow everything that the queue was given before.
        failures = (self._prove(queue, None, CLOSE_SECONDS) for queue in self._queues.values())
        if not any(failures) and poll(self.scratch.idle, CLOSE_SECONDS):
            self._driver.close()
            self.scratch.close()
        else:
            for queue in self.driver_queues.values():
                self._driver.destroy_queue(queue)


def close_all() -> None:
    for engine in list(_open.values()):
        engine.close()
