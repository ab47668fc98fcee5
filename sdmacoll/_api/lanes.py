"""Sets up what carries a communicator's calls, on one machine or across several."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from .._base.bootstrap import Bootstrap
from .._base.machines import Machines
from .._core.collective import CollectiveExecutor
from .._core.p2p.channels import Channels
from .._core.p2p.messenger import Messenger
from .._core.relay.lane import RelayLane
from .._core.turns import CollectiveLane
from .._memory.processes import Machine, meet_processes, name_processes
from .._memory.segment import Segment, create_segment
from .._transport.contract import Transport
from .._transport.sdma import connect as sdma
from .._transport.shm import connect as shm
from .._transport.ucx import connect as ucx

T = TypeVar("T")


@dataclass(frozen=True)
class Lanes:
    machine: Machine
    collectives: CollectiveLane
    messages: Messenger


def join_machine(boot: Bootstrap, name: str, crowded: bool, timeout: float | None) -> Lanes:
    machine = Machine(boot.rank, meet_processes(boot), crowded, timeout)
    transport = (sdma if name == "sdma" else shm).connect(boot, machine.processes)
    first, second = (
        user.part_bytes(transport, boot.size) for user in (CollectiveExecutor, Channels)
    )
    front, back = create_segment(boot, [first + second] * boot.size).split(first)
    messages = Messenger(Channels(machine, transport.sibling(), back))
    return Lanes(machine, CollectiveExecutor(machine, transport, front), messages)


def join_network(
    boot: Bootstrap, machines: Machines, crowded: bool, timeout: float | None
) -> Lanes:
    numbers = {rank: number for number, ranks in enumerate(machines) for rank in ranks}
    near = list(machines[numbers[boot.rank]])
    peers = ucx.meet_peers(boot)
    processes = name_processes(boot)

    def meet(local: Bootstrap) -> Transport:
        met = meet_processes(local)
        for rank, process in zip(near, met, strict=True):
            processes[rank] = process
        return shm.connect(local, met).among(boot.rank, [process.pid for process in processes])

    is_far = [number != numbers[boot.rank] for _, number in sorted(numbers.items())]
    transport = ucx.connect(boot, _on_each_machine(boot, near, meet), peers, is_far)
    machine = Machine(boot.rank, processes, crowded, timeout)
    first, second = (user.part_bytes(transport, len(near)) for user in (RelayLane, Channels))
    front, back = machine_segment(boot, machine, [first + second] * boot.size).split(first)
    made = []

    def make() -> None:
        collectives = RelayLane(machine, transport, front, [numbers[r] for r in range(boot.size)])
        messages = Messenger(Channels(machine, transport.sibling(), back))
        made.append(Lanes(machine, collectives, messages))

    boot.attempt("open its mailboxes", make)  # after which any rank may write to them
    return made[0]


def machine_segment(
    boot: Bootstrap, machine: Machine, part_bytes: list[int], user_visible: bool = False
) -> Segment:
    """Collective: each machine's ranks get a segment, with those ranks' parts."""
    near = machine.near_ranks()
    create = partial(
        create_segment, part_bytes=[part_bytes[rank] for rank in near], user_visible=user_visible
    )
    if len(near) == boot.size:
        return create(boot)
    return _on_each_machine(boot, near, create).among(near, boot.size)


def _on_each_machine(boot: Bootstrap, near: list[int], action: Callable[[Bootstrap], T]) -> T:
    """If it fails on one machine, all ranks raise."""
    results = []
    with boot.within(near[0]) as local:
        boot.attempt("share memory within its machine", lambda: results.append(action(local)))
    return results[0]
