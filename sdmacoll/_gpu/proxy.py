"""The proxy engine: a host thread turns the packets of a ring into the runtime's copies."""

import itertools
import os
from collections.abc import Hashable

from .engine import CLOSE_SECONDS, Engine
from .errors import GpuError
from .kernels import kernels
from .proxy_thread import CONTROL_BYTES, ProxyThread, control_words
from .runtime import Runtime
from .scratch import Scratch, poll

RING_BYTES = 64 << 10
PROBE_SECONDS = 2.0

_PROBE_STREAMS = 4  # HIP deals its streams over this many hardware queues
_WARM_UP_BYTES = 4096
_OURS = 0  # the owner of the engine's own counters


class ProxyEngine(Engine):
    name = "proxy"

    def __init__(self, runtime: Runtime, device: int) -> None:
        super().__init__(runtime, device)
        self._host_queues: dict[str, int] = {}
        self._owners: dict[Hashable, int] = {}
        self._numbers = itertools.count(_OURS + 1)
        self._probed = False
        self.probe_failure: str | None = None  # why serves_kernels() is false
        self._bench = Scratch(runtime, device)
        self._warm_up()
        self.thread = ProxyThread(runtime, device, self._bench.stream)

    def host_queue_to(self, pci_bus_id: str) -> int:
        """The address of a Queue for host threads, which call `thread.wake` after writing."""
        key = pci_bus_id.lower()
        self._require_usable()
        with self._lock:
            if key not in self._host_queues:
                self._host_queues[key] = self.thread.create_host_queue(RING_BYTES)
            return self._host_queues[key]

    def register_signals(
        self, owner: Hashable, device_address: int, host_address: int, nbytes: int, bell: int = 0
    ) -> None:
        """Let signals go to this host memory. `bell` is the address of a Bell to ring, or 0."""
        self._require_usable()
        number = self._owners.setdefault(owner, next(self._numbers))
        self.thread.register_signals(number, device_address, host_address, nbytes, bell)

    def unregister(self, owner: Hashable) -> None:
        """Forget the owner's memory. A signal that is still on its way there is a fault."""
        if self._owner == os.getpid() and owner in self._owners:
            self.thread.unregister(self._owners.pop(owner))

    def drain(self, seconds: float) -> bool:
        """Wait until all published packets have taken effect, and return whether they have."""
        poll(lambda: self.fault() is not None or self.thread.idle(), seconds)
        return self.fault() is None and self.thread.idle()

    def serves_kernels(self) -> bool:
        """Whether our copies complete while a kernel spins for them. It is tried once."""
        with self._working():
            if not self._probed:
                try:
                    self.probe_failure = self._probe()
                except (GpuError, MemoryError) as error:
                    self.probe_failure = str(error)
                self._probed = True
            return self.probe_failure is None

    def fault(self) -> str | None:
        return super().fault() or self.thread.fault()

    def _warm_up(self) -> None:
        """A runtime may load its copy kernels at first use, which must not be behind a spin."""
        host = self._bench.pinned(_WARM_UP_BYTES).host
        first = self._bench.uncached(2 * _WARM_UP_BYTES)
        second = first + _WARM_UP_BYTES
        for source, target in itertools.pairwise((host, first, second, host)):
            self.runtime.copy_async(target, source, _WARM_UP_BYTES, self._bench.stream)
        self._bench.finish()

    def _probe(self) -> str | None:
        queue = self.queue_to(self.runtime.pci_bus_id(self.device))
        for _ in range(_PROBE_STREAMS):
            counter = self._bench.pinned(8)
            self.thread.register_signals(_OURS, counter.device, counter.host, 8, 0)
            stream = self._bench.new_stream()
            if failure := self._bench.prove(queue, counter.device, stream, PROBE_SECONDS):
                return self.thread.fault() or f"{failure} within {PROBE_SECONDS:g} s"
        return None

    def _create_queue(self, pci_bus_id: str) -> int:
        kernels(self.device)  # if that fails, nothing has been allocated
        memory = self._bench.pinned(RING_BYTES + CONTROL_BYTES)
        rptr, wptr, doorbell, quiets = control_words(memory.device + RING_BYTES)
        queue = self._bench.describe(memory.device, RING_BYTES, rptr, wptr, doorbell, quiets)
        host_quiets = quiets - memory.device + memory.host
        self.thread.register_signals(_OURS, quiets, host_quiets, 8, self.thread.progress_bell())
        self.thread.add_ring(memory.host, RING_BYTES, memory.host + RING_BYTES)
        return queue

    def _release(self) -> None:
        # Freeing memory that the thread or a copy may yet touch would crash, so rather leak it.
        if self.thread.stopped() and poll(self._bench.idle, CLOSE_SECONDS):
            self._bench.close()

    def close(self) -> None:
        if self._owner == os.getpid():
            self.drain(CLOSE_SECONDS)
            self.thread.request_stop()
            poll(self.thread.stopped, CLOSE_SECONDS)
        super().close()
