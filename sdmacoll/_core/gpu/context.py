"""A communicator's GPUs: the engine that they agree on, and the memory that they share."""

import sys
import warnings
from contextlib import ExitStack
from typing import Any

from ..._base import lifecycle, log, settings
from ..._base.bootstrap import Bootstrap
from ..._base.errors import MismatchError, SetupError
from ..._gpu.context import Pinned, this_gpu
from ..._gpu.errors import QueueError
from ..._gpu.hardware import HardwareEngine
from ..._gpu.heap import Block
from ..._gpu.scratch import AREA_BYTES, ProofArea
from ..._memory.processes import Machine

ENGINES = {
    "hardware": "hardware engine: kernels store short messages, and give long ones to SDMA queues",
    "stores": "stores engine: kernels store all messages",
}
_warned: set[str] = set()


class GpuContext:
    """Making one is collective, as are the methods that take a Bootstrap. Each of those adds what
    it takes to `lease`, which must stay open until no rank can write there."""

    def __init__(self, boot: Bootstrap, machine: Machine) -> None:
        self._machine = machine
        self.on_node_ranks = machine.on_node_ranks()
        self.off_node_ranks = sorted(set(range(boot.size)) - set(self.on_node_ranks))
        numbers: dict[int, int] = {}
        firsts = boot.share(self.on_node_ranks[0])
        self.machine_of = [numbers.setdefault(first, len(numbers)) for first in firsts]
        self.buses, wishes = zip(*boot.attempt("use a GPU", _start), strict=True)
        for rank, wish in enumerate(wishes):
            if wish != wishes[0]:
                raise MismatchError(
                    f"ranks disagree on {settings.ENGINE.name}: rank 0 has {wishes[0]!r} and rank "
                    f"{rank} has {wish!r}. Set the same on every rank."
                )
        self.gpu = this_gpu()
        self.name, self.why = self._choose(boot, wishes[0])
        if log.is_wanted():
            log.write(boot.rank, f"GPU {self.gpu.bus}: {self.describe()}")

    def describe(self) -> str:
        return f"{ENGINES[self.name]} ({self.why})" if self.why else ENGINES[self.name]

    def queues(self) -> list[int]:
        """The SDMA queue to each rank, or 0."""
        queues = [0] * len(self.buses)
        for rank in self.on_node_ranks if self.name == "hardware" else ():
            queues[rank] = HardwareEngine.of(self.gpu.ordinal).queue_to(self.buses[rank])
        return queues

    def upload(self, lease: ExitStack, address: int, nbytes: int) -> int:
        """A copy of a host table, for kernels."""
        block = self.gpu.allocate(nbytes)
        lease.callback(_keep, block)
        self.gpu.device.copy(block.address, address, nbytes)
        return block.address

    def share_on_gpus(
        self, boot: Bootstrap, lease: ExitStack, nbytes: int, zeroed: bool = True
    ) -> tuple[Block, list[int]]:
        """This rank's new block, and each rank's as our kernels address it, or 0 if they cannot."""
        blocks: list[Block] = []
        addresses = [0] * boot.size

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
                if rank == boot.rank:
                    addresses[rank] = blocks[0].address
                elif heap := self._machine.processes[rank].heap:
                    addresses[rank] = self.gpu.device.attach(heap, bytes.fromhex(handle), place)

        exports = boot.attempt("share GPU memory", export)
        lease.callback(_keep, blocks[0])
        boot.attempt("map its peers' GPU memory", attach)
        return blocks[0], addresses

    def share_on_host(self, boot: Bootstrap, lease: ExitStack, nbytes: int) -> list[int]:
        """Zeros on each rank, as our host addresses them, or 0 if it cannot."""
        pinned: list[Pinned] = []

        def take() -> int:
            pinned.append(self.gpu.take_pinned(nbytes))
            return pinned[0].block.offset

        offsets = boot.attempt("pin host memory", take)
        lease.callback(_keep, pinned[0])
        processes = zip(self._machine.processes, offsets, strict=True)
        return [it.heap.address_of(offset) if it.heap else 0 for it, offset in processes]

    def reach_pinned(self, boot: Bootstrap, pinned: Pinned) -> list[int]:
        """What each rank passes, as our kernels address it, or 0 if they cannot."""
        addresses = [0] * boot.size
        blocks = boot.share([pinned.block.offset, pinned.block.size])

        def attach() -> None:
            for rank, (offset, nbytes) in enumerate(blocks):
                if heap := self._machine.processes[rank].heap:
                    addresses[rank] = self.gpu.pin(heap.address_of(offset), nbytes)

        boot.attempt("pin its peers' host memory", attach)
        return addresses

    def _choose(self, boot: Bootstrap, wish: str) -> tuple[str, str]:
        """The engine that works on every rank, and why it is not the better one."""
        if wish == "stores" or (wish == "auto" and self.gpu.runtime.vendor != "amd"):
            return "stores", f"{settings.ENGINE.name}={wish}" * (wish != "auto")
        why: SetupError | None = None
        try:
            is_trusted = all(boot.attempt("use the hardware engine", self._is_trusted))
        except SetupError as error:
            why = error
        if why is None and not is_trusted:
            why = self._prove_hardware(boot)
        if why is None:
            return "hardware", f"{settings.ENGINE.name}={wish}" * (wish != "auto")
        if wish != "auto":
            raise why
        reason = str(why).rstrip(".")
        if boot.rank == 0 and reason not in _warned:
            _warned.add(reason)
            text = f"sdmacoll: {reason}. So all ranks fall back: {ENGINES['stores']}."
            warnings.warn(text, RuntimeWarning, stacklevel=_users_level())
        return "stores", reason

    def _is_trusted(self) -> bool:
        buses = {self.buses[rank] for rank in self.on_node_ranks}
        return HardwareEngine.of(self.gpu.ordinal).trusted >= buses

    def _prove_hardware(self, boot: Bootstrap) -> SetupError | None:
        """Each rank's kernels write an area for each peer, whose SDMA engine then overwrites it.
        The kernels must read the new words, with no cache keeping or writing back the old."""
        engine, ranks, lease = HardwareEngine.of(self.gpu.ordinal), self.on_node_ranks, ExitStack()
        starts = self.share_on_gpus(boot, lease, len(ranks) * AREA_BYTES)[1]
        seed = boot.share(boot.random_id())[0]

        def area(owner: int, sender: int) -> ProofArea:
            return ProofArea(starts[owner] + ranks.index(sender) * AREA_BYTES, seed + sender)

        def write() -> None:
            with self.gpu.current():
                for rank in ranks:
                    engine.scratch.warm(area(boot.rank, rank))

        def overwrite() -> None:
            for rank in ranks:
                engine.queue_to(self.buses[rank], area(rank, boot.rank))

        def read() -> None:
            with self.gpu.current():
                for rank in ranks:
                    if not engine.scratch.reads_right(area(boot.rank, rank)):
                        raise QueueError(
                            f"its kernels read old data where rank {rank}'s SDMA wrote"
                        )

        try:
            for step in (write, overwrite, read):
                boot.attempt("use the hardware engine", step)
        except BaseException as error:
            lifecycle.keep(lease)  # a queue may yet write there
            if isinstance(error, SetupError):
                return error
            raise
        engine.trusted.update(self.buses[rank] for rank in ranks)
        return None


def _start() -> tuple[str, str]:
    gpu = this_gpu()
    gpu.kernels  # noqa: B018  (they are compiled now, where a failure reaches all ranks)
    return gpu.bus, settings.ENGINE.get()


def _users_level() -> int:
    """The `stacklevel`, for its caller, of the first frame outside this package."""
    level = 1
    while sys._getframe(level).f_globals.get("__name__", "").startswith("sdmacoll._"):
        level += 1
    return level


def _keep(objects: Any) -> None:
    """A callback whose only job is to hold its argument."""
