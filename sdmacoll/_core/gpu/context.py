"""A communicator's GPUs: the engine that they agree on, and the memory that they share."""

import sys
import warnings
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

from ..._base import log, settings
from ..._base.bootstrap import Bootstrap
from ..._base.errors import MismatchError, SetupError
from ..._gpu.context import Pinned, this_gpu
from ..._gpu.engine import Engine
from ..._gpu.errors import QueueError
from ..._gpu.hardware import HardwareEngine
from ..._gpu.heap import Block
from ..._gpu.proxy import ProxyEngine
from ..._memory.processes import Machine
from .net_proxy import address_on

ENGINES = {
    "hardware": "hardware engine: kernels write to the GPU's SDMA queues",
    "proxy": "proxy engine: kernels write SDMA packets, and a host thread issues the copies",
    "host": "the host issues the copies",
}
_warned: set[str] = set()


@dataclass(frozen=True)
class Signals:
    """Zero-filled counters on each rank."""

    targets: list[int]  # each rank's, as our packets name them; 0 for those on other machines
    for_kernels: int  # our own
    for_host: int  # the same, or 0 if they are in GPU memory


class GpuContext:
    """Making one is collective, as are the methods that take a Bootstrap. Each of those adds what
    it takes to `lease`, which must stay open until no rank can write there."""

    def __init__(self, boot: Bootstrap, machine: Machine) -> None:
        self._machine = machine
        self._on_node = machine.on_node_ranks()
        self.off_node_ranks = sorted(set(range(boot.size)) - set(self._on_node))
        self.spans_machines = bool(self.off_node_ranks)
        numbers: dict[int, int] = {}
        self.machine_of = [
            numbers.setdefault(n, len(numbers)) for n in boot.share(self._on_node[0])
        ]
        self.buses, wishes = zip(
            *boot.attempt("use a GPU", lambda: (this_gpu().bus, settings.ENGINE.get())), strict=True
        )
        for rank, wish in enumerate(wishes):
            if wish != wishes[0]:
                raise MismatchError(
                    f"ranks disagree on {settings.ENGINE.name}: rank 0 has {wishes[0]!r} and rank "
                    f"{rank} has {wish!r}. Set the same on every rank."
                )
        self.gpu = this_gpu()
        boot.attempt("start the GPU's copy thread", self._start_proxy)
        self.name, self.why = self._choose(boot, wishes[0])
        self.proxy = ProxyEngine.of(self.gpu.ordinal)
        self.uses_proxy = self.name == "proxy" or self.spans_machines  # for kernels' packets
        self.engine: Engine = self.proxy
        if self.name == "hardware":
            self.engine = HardwareEngine.of(self.gpu.ordinal)
        if log.is_wanted():
            log.write(boot.rank, f"GPU {self.gpu.bus}: {self.describe()}")

    def describe(self) -> str:
        return f"{ENGINES[self.name]} ({self.why})" if self.why else ENGINES[self.name]

    def queues(self, for_host: bool) -> list[int]:
        """To each rank, or 0 for those on other machines."""
        queue_to = self.proxy.host_queue_to if for_host else self.engine.queue_to
        on_node = {rank: queue_to(self.buses[rank]) for rank in self._on_node}
        return [on_node.get(rank, 0) for rank in range(len(self.buses))]

    def fault(self) -> str | None:
        return self.engine.fault() or self.proxy.fault()

    def upload(self, lease: ExitStack, address: int, nbytes: int) -> int:
        """A copy of a host table, for kernels."""
        block = self.gpu.allocate(nbytes)
        lease.callback(_keep, block)
        self.gpu.device.copy(block.address, address, nbytes)
        return block.address

    def share_on_gpus(
        self, boot: Bootstrap, lease: ExitStack, nbytes: int, zeroed: bool = True
    ) -> tuple[Block, list[int]]:
        """This rank's new block, and what our packets call each rank's."""
        blocks: list[Block] = []
        addresses: list[int] = []

        def export() -> tuple[str, int]:
            blocks.append(self.gpu.allocate_shared(nbytes))
            if zeroed:
                with self.gpu.current():
                    stream = self.gpu.device.stream
                    self.gpu.runtime.memset_async(blocks[0].address, 0, blocks[0].nbytes, stream)
                    self.gpu.runtime.stream_synchronize(stream)
            handle, place = self.gpu.device.export(blocks[0].address)
            return handle.hex(), place

        def attach() -> None:
            for rank, (handle, place) in enumerate(exports):
                heap = self._machine.processes[rank].heap
                if rank == boot.rank:
                    addresses.append(blocks[0].address)
                elif heap is None:
                    addresses.append(address_on(rank, place))
                else:
                    addresses.append(self.gpu.device.attach(heap, bytes.fromhex(handle), place))

        exports = boot.attempt("share GPU memory", export)
        lease.callback(_keep, blocks[0])
        boot.attempt("map its peers' GPU memory", attach)
        return blocks[0], addresses

    def share_on_host(self, boot: Bootstrap, lease: ExitStack, nbytes: int) -> Signals:
        """Pinned memory that the proxy may signal to."""
        pinned: list[Pinned] = []
        targets: list[int] = []

        def take() -> int:
            pinned.append(self.gpu.take_pinned(nbytes))
            return pinned[0].block.offset

        def attach() -> None:
            for process, offset in zip(self._machine.processes, offsets, strict=True):
                targets.append(process.heap.address_of(offset) if process.heap else 0)
                if process.heap:
                    self.proxy.register_signals(owner, targets[-1], targets[-1], nbytes)

        offsets, owner = boot.attempt("pin host memory", take), object()
        lease.callback(self.gpu.give_back, pinned[0])
        lease.callback(self.proxy.unregister, owner)
        boot.attempt("map its peers' host memory", attach)
        return Signals(targets, pinned[0].for_kernels, pinned[0].block.address)

    def share_signals(self, boot: Bootstrap, lease: ExitStack, nbytes: int) -> Signals:
        """Counters where the engine can raise them."""
        if self.name != "hardware":
            return self.share_on_host(boot, lease, nbytes)
        block, addresses = self.share_on_gpus(boot, lease, nbytes)
        return Signals(addresses, block.address, 0)

    def _start_proxy(self) -> None:
        for rank in self._on_node:
            ProxyEngine.of(self.gpu.ordinal).host_queue_to(self.buses[rank])

    def _choose(self, boot: Bootstrap, wish: str) -> tuple[str, str]:
        """The first engine that works on every rank, and why the better ones do not."""
        if wish != "auto":
            if wish != "host":
                boot.attempt(f"use the {wish} engine", partial(self._prove, wish))
            return wish, f"{settings.ENGINE.name}={wish}"
        reasons = []
        chosen = "host"
        is_amd = self.gpu.runtime.vendor == "amd"
        for name in ("hardware", "proxy") if is_amd else ("proxy",):
            try:
                boot.attempt(f"use the {name} engine", partial(self._prove, name))
            except SetupError as error:
                reasons.append(str(error).rstrip("."))
            else:
                chosen = name
                break
        why = "; and ".join(reasons)
        if why and boot.rank == 0 and why not in _warned:
            _warned.add(why)
            text = f"sdmacoll: {why}. So all ranks fall back: {ENGINES[chosen]}."
            warnings.warn(text, RuntimeWarning, stacklevel=_users_level())
        return chosen, why

    def _prove(self, name: str) -> None:
        engine = (HardwareEngine if name == "hardware" else ProxyEngine).of(self.gpu.ordinal)
        proxy = ProxyEngine.of(self.gpu.ordinal)
        if (engine is proxy or self.spans_machines) and not proxy.serves_kernels():
            whose = "its" if engine is proxy else "other machines need the proxy, whose"
            raise QueueError(f"{whose} test failed: {proxy.probe_failure}")
        for rank in self._on_node:
            engine.queue_to(self.buses[rank])


def _users_level() -> int:
    """The `stacklevel`, for its caller, of the first frame outside this package."""
    level = 1
    while sys._getframe(level).f_globals.get("__name__", "").startswith("sdmacoll._"):
        level += 1
    return level


def _keep(objects: Any) -> None:
    """A callback whose only job is to hold its argument."""
