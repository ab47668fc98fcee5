"""Sets up what carries a communicator's calls, on one machine or across several."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from .._base.bootstrap import Bootstrap, Machines
from .._core.collective.fifo import CollectiveQueue
from .._core.dispatch.calls import Calls
from .._core.net.executor import NetExecutor
from .._core.p2p.channels import Channels
from .._core.p2p.messenger import Messenger
from .._core.shm.executor import ShmExecutor
from .._memory.parts import Part, Parts, join_parts
from .._memory.processes import Machine, meet_processes, name_processes
from .._memory.segment import Segment, create_segment
from .._transport.contract import Transport
from .._transport.net import connect as net
from .._transport.net.transport import NetTransport, release_memory
from .._transport.sdma import connect as sdma
from .._transport.shm import connect as shm

T = TypeVar("T")


@dataclass
class Queues:
    machine: Machine
    collectives: CollectiveQueue
    messages: Messenger


def join_machine(boot: Bootstrap, name: str, oversubscribed: bool, timeout: float | None) -> Queues:
    machine = Machine(boot.rank, meet_processes(boot), oversubscribed, timeout)
    transport = (sdma if name == "sdma" else shm).connect(boot, machine.processes)
    sizes = _part_bytes(transport, boot.size)
    front, back = create_segment(boot, [sum(sizes)] * boot.size).split(sizes[0])
    return _open(machine, transport, [range(boot.size)], front, back)


def join_network(
    boot: Bootstrap,
    machines: Machines,
    oversubscribed: bool,
    timeout: float | None,
    demands_ucx: bool = False,
) -> Queues:
    numbers = {rank: number for number, ranks in enumerate(machines) for rank in ranks}
    on_node = list(machines[numbers[boot.rank]])
    choice = net.choose_network(boot, demands_ucx)
    processes = name_processes(boot)

    def meet(local: Bootstrap) -> Transport:
        met = meet_processes(local)
        for rank, process in zip(on_node, met, strict=True):
            processes[rank] = process
        return shm.connect(local, met).among(boot.rank, [process.pid for process in processes])

    is_off_node = [number != numbers[boot.rank] for _, number in sorted(numbers.items())]
    transport = net.connect(boot, _on_each_machine(boot, on_node, meet), choice, is_off_node)
    machine = Machine(boot.rank, processes, oversubscribed, timeout)
    sizes = _part_bytes(transport, len(on_node))
    front, back = machine_segment(boot, machine, [sum(sizes)] * boot.size).split(sizes[0])
    made = []
    boot.attempt(  # after which any rank may write to them
        "open its mailboxes", lambda: made.append(_open(machine, transport, machines, front, back))
    )
    return made[0]


def derive_queues(
    parent: Queues,
    calls: Calls,
    members: list[int],
    machines: Machines,
    is_on_node: bool,
    serial: int,
) -> Queues | None:
    """Collective over the parent, whose `calls` carry the set-up. It needs nothing from MPI or the
    kernel, as the ranks already reach each other's heaps. See Connection.derive."""
    old, queues, failure = parent.machine, None, None
    words = np.zeros(len(old.processes), np.int64)
    if members:
        processes = [old.processes[member] for member in members]
        machine = Machine(members.index(old.rank), processes, old.oversubscribed, old.timeout)
        transport = parent.collectives.team.transport
        if isinstance(transport, NetTransport):
            release_memory()
            transport.renumber(itertools.count(serial % (1 << 62)))
            transport = transport.on_node if is_on_node else transport
        transport = transport.subset(machine.rank, members)
        on_node = len(machine.on_node_ranks())
        sizes = _part_bytes(transport, on_node)
        try:
            part = Part(sum(sizes), on_node)
            words[old.rank] = part.offset
        except MemoryError as error:
            words[old.rank], failure = -1, error
    offsets = _share(calls, words, failure)
    if members:
        try:
            offsets = [offsets[member] for member in members]
            front, back = join_parts(part, processes, offsets, machine.rank, sizes[0])
            queues = _open(machine, transport, machines, front, back)
        except MemoryError as error:
            words[old.rank], failure = -1, error
    _share(calls, words, failure)  # after which any rank may write to the mailboxes
    return queues


def _share(calls: Calls, words: NDArray[np.int64], failure: MemoryError | None) -> list[int]:
    """Each rank's word, which is -1 if it has failed."""
    calls.share("Dup, Split or the like", None, words)
    if -1 in (shared := words.tolist()):
        raise failure or MemoryError(
            f"rank {shared.index(-1)} has no memory for the new communicator; its own error says "
            "how much it needs"
        )
    return list(shared)


def _part_bytes(transport: Transport, on_node_ranks: int) -> tuple[int, int]:
    """For a rank's collectives, and for its messages."""
    executor = NetExecutor if isinstance(transport, NetTransport) else ShmExecutor
    return executor.part_bytes(transport, on_node_ranks), Channels.part_bytes(
        transport, on_node_ranks
    )


def _open(
    machine: Machine,
    transport: Transport,
    machines: Machines,
    front: Segment | Parts,
    back: Segment | Parts,
) -> Queues:
    collectives: CollectiveQueue
    if isinstance(transport, NetTransport):
        numbers = {rank: number for number, ranks in enumerate(machines) for rank in ranks}
        collectives = NetExecutor(
            machine, transport, front, [n for _, n in sorted(numbers.items())]
        )
    else:
        collectives = ShmExecutor(machine, transport, front)
    return Queues(machine, collectives, Messenger(Channels(machine, transport.sibling(), back)))


def machine_segment(
    boot: Bootstrap, machine: Machine, part_bytes: list[int], user_visible: bool = False
) -> Segment:
    """Collective: each machine's ranks get a segment, with those ranks' parts."""
    on_node = machine.on_node_ranks()
    create = partial(
        create_segment, part_bytes=[part_bytes[rank] for rank in on_node], user_visible=user_visible
    )
    if len(on_node) == boot.size:
        return create(boot)
    return _on_each_machine(boot, on_node, create).among(on_node, boot.size)


def _on_each_machine(boot: Bootstrap, on_node: list[int], action: Callable[[Bootstrap], T]) -> T:
    """If it fails on one machine, all ranks raise."""
    results = []
    with boot.within(on_node[0]) as local:
        boot.attempt("share memory within its machine", lambda: results.append(action(local)))
    return results[0]
