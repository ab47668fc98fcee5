"""The plans that really run, checked for every job size; and the checker, on planted bugs."""

import random

import pytest
from support import checker as model
from support.checker import Checker, Flaw
from support.planned_calls import Gathering, Personal, Reduction, end_to_end

from sdmacoll._core.planner import HEADER_SLOTS, Operation, Route
from sdmacoll._core.preview import Preview
from sdmacoll._transport.sdma.transport import SdmaTransport
from sdmacoll._transport.shm.transport import ShmTransport

TRANSPORTS = {
    "shm": lambda size: ShmTransport(0, [0] * size, None),
    "staged": lambda size: ShmTransport(0, [0] * size, "denied"),
    "sdma": lambda size: SdmaTransport(0, ["a process"] * size),
}
ROUTES = {
    "shm": set(Route),
    "staged": set(Route),
    "sdma": {Route.EAGER, Route.PUSH, Route.STAGED},
}
QUICK = [*range(1, 9), 17]
# The cost grows with the square of the size, so most large sizes take the transports in turn.
JOBS = [
    pytest.param(transport, size, marks=[] if size in QUICK else pytest.mark.full)
    for size in range(1, 65)
    for turn, transport in enumerate(TRANSPORTS)
    if size <= 17 or size % 32 == 0 or size % 3 == turn
]


def by_rank(size, send=False, recv=False, in_place=False):
    """`send`, `recv` and `in_place` are one value for all ranks, or a function that gives each."""
    values = {"send_mapped": send, "recv_mapped": recv, "in_place": in_place}
    return {
        name: [value() if callable(value) else value for _ in range(size)]
        for name, value in values.items()
    }


def call_of(operation, counts, root=0, **options):
    offsets, options = [end_to_end(counts)] * len(counts), by_rank(len(counts), **options)
    return Gathering(operation=operation, root=root, counts=counts, offsets=offsets, **options)


def bcast(size, nbytes, root, mapped=False):
    counts = [nbytes * (rank == root) for rank in range(size)]
    call = call_of(Operation.BCAST, counts, root, recv=mapped, in_place=True)
    call.send_mapped, call.offsets = call.recv_mapped, [[0] * size] * size
    return call


def allgather(size, nbytes, **options):
    return call_of(Operation.ALLGATHER, [nbytes] * size, **options)


def allgatherv(size, largest, generator, scattered, **options):
    counts = [generator.choice([0, 1, largest // 3, largest]) for _ in range(size)]
    call = call_of(Operation.ALLGATHERV, counts, **options)
    for rank in generator.sample(range(size), scattered):
        call.offsets[rank] = [(size - peer) * (largest + 5) for peer in range(size)]
    return call


def personal(operation, size, count, root=0, **options):
    """`count` is the bytes in every block, or in a v-form a function that gives each block's."""

    def count_of(sender, receiver):
        ends = {"GA": receiver, "SC": sender, "AL": root}
        return (count() if callable(count) else count) * (ends[operation.name[:2]] == root)

    def layout(counts):
        if not callable(count):
            return end_to_end(counts) if all(counts) else [0] * size
        return end_to_end([count + 3 for count in counts[::-1]])[::-1]  # backwards, with gaps

    ranks = range(size)
    sent = [[count_of(sender, receiver) for receiver in ranks] for sender in ranks]
    return Personal(
        operation=operation,
        root=root,
        send_counts=sent,
        send_offsets=list(map(layout, sent)),
        offsets=[layout([row[rank] for row in sent]) for rank in ranks],
        **by_rank(size, **options),
    )


def reduction(operation, counts, root=0, **options):
    """`counts` are the bytes of each rank's result."""
    total = sum(counts) if operation == Operation.REDUCE_SCATTER else max(counts)
    options = by_rank(len(counts), **options)
    options["in_place"] = [
        wish and (operation != Operation.REDUCE or rank == root)
        for rank, wish in enumerate(options["in_place"])
    ]
    return Reduction(operation=operation, root=root, total=total, counts=counts, **options)


def allreduce(size, nbytes, **options):
    return reduction(Operation.ALLREDUCE, [nbytes] * size, **options)


def reduce(size, nbytes, root, **options):
    counts = [nbytes * (rank == root) for rank in range(size)]
    return reduction(Operation.REDUCE, counts, root, **options)


def training_calls(abilities, size, generator):
    """Personal calls and reductions. Large jobs take a sample, as the cost grows so fast."""
    staging = Preview(
        abilities, Operation.BARRIER, 0, 0, total=0, largest=0, counts=[0] * size, offsets=[]
    ).staging_bytes()
    long = staging // size * 3 // 2 + 16  # reuses the slots of a lane

    def coin():
        return generator.random() < 0.5

    def root():
        return generator.randrange(size)

    def some(*counts):
        return lambda: generator.choice(counts)

    def shares(*counts):
        return [generator.choice(counts) for _ in range(size)]

    memories = [{}, {"send": True, "recv": True}, {"send": coin, "recv": coin}]
    calls = []
    for options in ({**memory, "in_place": coin} for memory in memories):
        for name in ("GATHER", "SCATTER", "ALLTOALL"):
            for count in (0, 8, 3000, long):
                calls.append(personal(Operation[name], size, count, root(), **options))
            for count in (some(0, 1, 40), some(0, 5, 3000, 9000, long)):
                calls.append(personal(Operation[name + "V"], size, count, root(), **options))
        for total in (0, 8, 4096, 8200, long * size):
            calls += [allreduce(size, total, **options), reduce(size, total, root(), **options)]
        for counts in (shares(0, 8, 24), shares(2048), shares(long), shares(0, 8, 9000, long)):
            calls.append(reduction(Operation.REDUCE_SCATTER, counts, **options))
    return calls if size <= 4 else generator.sample(calls, max(1200 // size**2, 2))


def program(abilities, size):
    """Every route and operation, in a seeded order, so that each meets others' leftovers."""
    generator = random.Random(size)
    long = max(abilities["chunk"], 8192) * (abilities["depth"] + 1) + 13  # reuses staging slots

    def coin():
        return generator.random() < 0.5

    def root():
        return generator.randrange(size)

    only_root = bcast(size, long, 0)
    only_root.recv_mapped[0] = True
    calls = [
        call_of(Operation.BARRIER, [0] * size),
        allgather(size, 0),
        allgather(size, 8, in_place=coin),
        allgather(size, 4096, send=coin, recv=coin),
        allgather(size, long, in_place=coin),
        allgather(size, long, send=coin, recv=True),
        allgatherv(size, 100, generator, scattered=1),
        allgatherv(size, long, generator, scattered=0, recv=True, in_place=coin),
        allgatherv(size, long, generator, scattered=1, send=coin, recv=True),
        bcast(size, long, root()),
        bcast(size, long, root(), mapped=True),
        bcast(size, 9000, root(), mapped=coin),
        only_root,
    ]
    if size <= 8:  # long enough to be pulled in chunks
        calls.append(allgatherv(size, (8 << 20) + 1, generator, scattered=1, send=True))
        calls.append(allgather(size, (8 << 20) + 1, send=True, in_place=coin))
    calls += training_calls(abilities, size, generator)
    generator.shuffle(calls)
    # A root that runs ahead, for long enough to reuse its header slots.
    calls[5:5] = [bcast(size, 100, size // 2)] * (HEADER_SLOTS + 2) + [bcast(size, 1, root())]
    if size <= 8:
        ahead = [reduce(size, 8, 0), personal(Operation.GATHERV, size, lambda: 50)]
        calls[2:2] = ahead * HEADER_SLOTS + [personal(Operation.SCATTER, size, 8)] * HEADER_SLOTS
    return calls


@pytest.mark.parametrize(("transport", "size"), JOBS)
def test_no_deadlock_race_or_misplaced_byte(transport, size):
    abilities = TRANSPORTS[transport](size).abilities
    routes = Checker(abilities, size).run(program(abilities, size))
    assert set(routes) == ROUTES[transport] or (size == 1 and set(routes) <= ROUTES[transport])


def dropping(**fields):
    def sabotage(rank, plan):
        if rank == 1:
            plan["steps"] = [step for step in plan["steps"] if not fields.items() <= step.items()]

    return sabotage


def adding(field, amount, **fields):
    def sabotage(rank, plan):
        for step in plan["steps"]:
            if fields.items() <= step.items():
                step[field] += amount
                plan["rounds"] = max(plan["rounds"], step["first"] + step["pieces"])

    return sabotage


def waiting_first(rank, plan):
    plan["steps"].sort(key=lambda step: step["kind"] != model.WAIT)


def own_operand_first(rank, plan):
    steps = plan["steps"]
    operands = [at for at, step in enumerate(steps) if step["kind"] == model.REDUCE]
    if operands:
        steps.insert(operands[0], steps.pop(operands[rank]))


def root_never_looks_back(rank, plan):
    if rank == 0:
        plan["steps"] = [step for step in plan["steps"] if step["kind"] != model.AWAIT]


LONG = 3 << 20
PUSHED, PLAIN = [allgather(3, LONG, recv=True)], [allgather(3, LONG)]
SUMMED, GATHERED = [allreduce(3, 3 * LONG)], [personal(Operation.GATHER, 3, LONG)]
SWAPPED = [personal(Operation.ALLTOALLV, 3, lambda: LONG)]


@pytest.mark.parametrize(
    ("transport", "calls", "sabotage", "verdict"),
    [
        ("shm", PUSHED, waiting_first, "deadlock"),
        ("staged", PLAIN, dropping(kind=model.SIGNAL), "deadlock"),
        ("shm", PLAIN, dropping(kind=model.WAIT), "race|out of bounds"),
        ("shm", PUSHED, dropping(kind=model.AWAIT, peer=2), "race"),
        (
            "staged",
            [bcast(3, LONG, 0)],
            adding("first", 1, kind=model.WAIT, signal=model.CREDIT),
            "race",
        ),
        ("sdma", PLAIN, dropping(kind=model.QUIET, first=1), "race"),
        ("sdma", PUSHED, dropping(kind=model.QUIET, peer=0), "race"),
        ("shm", [bcast(3, 8, 0)] * (HEADER_SLOTS + 1), root_never_looks_back, "race"),
        ("shm", [allgather(3, 8)], adding("bytes", -1, kind=model.GET), "misplaced"),
        ("shm", [allgather(3, 8)], adding("target_offset", 8, kind=model.GET, peer=0), "misplaced"),
        ("shm", PLAIN, adding("target_offset", 1, kind=model.GET, peer=2), "out of bounds"),
        ("shm", [allreduce(3, 8)], own_operand_first, "misordered"),
        ("sdma", SUMMED, own_operand_first, "misordered"),
        ("shm", SUMMED, dropping(kind=model.REDUCE, peer=2), "misordered"),
        ("shm", SUMMED, adding("first", 3, kind=model.GET), "race"),
        ("sdma", SUMMED, dropping(kind=model.QUIET, first=1), "race"),
        ("staged", GATHERED, dropping(kind=model.WAIT, signal=model.CREDIT), "race"),
        ("shm", SWAPPED, adding("source_offset", 1, kind=model.GET, peer=0), "misplaced"),
    ],
)
def test_the_checker_finds_a_planted_bug(transport, calls, sabotage, verdict):
    abilities = TRANSPORTS[transport](3).abilities
    Checker(abilities, 3).run(calls)
    with pytest.raises(Flaw, match=verdict):
        Checker(abilities, 3, sabotage).run(calls)
