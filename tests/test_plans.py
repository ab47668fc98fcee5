"""The plans that really run, checked for every job size; and the checker, on planted bugs."""

import random
from itertools import product

import pytest
from support import checker as model
from support.checker import Checker, Flaw
from support.planned_calls import (
    allgather,
    allgatherv,
    allreduce,
    bcast,
    call_of,
    personalized,
    reduce,
    reduction,
)

from sdmacoll._core.call.operation import Operation, Route
from sdmacoll._core.shm.autotuning import choices
from sdmacoll._core.shm.groups import MOST_READ_FLAT
from sdmacoll._core.shm.planner import HEADER_SLOTS
from sdmacoll._core.shm.preview import Preview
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
LONG = 3 << 20
QUICK = [*range(1, 9), 17]
FULL = dict.fromkeys([("shm", 12), ("staged", 13), ("sdma", 16), ("shm", 32)], pytest.mark.full)
# The cost grows with the square of the size, so most large sizes take the transports in turn.
JOBS = [
    pytest.param(
        transport,
        size,
        marks=[] if size in QUICK else FULL.get((transport, size), pytest.mark.matrix),
    )
    for size in range(1, 65)
    for turn, transport in enumerate(TRANSPORTS)
    if size <= 17 or size % 32 == 0 or size % 3 == turn
]


def training_calls(abilities, size, generator):
    """Personalized calls and reductions. Large jobs take a sample, as the cost grows so fast."""
    staging = Preview(
        abilities, Operation.BARRIER, 0, 0, total=0, largest=0, counts=[0] * size, offsets=[]
    ).staging_bytes()
    long = staging // size * 3 // 2 + 16  # reuses the slots of a partition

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
                calls.append(personalized(Operation[name], size, count, root(), **options))
            for count in (some(0, 1, 40), some(0, 5, 3000, 9000, long)):
                calls.append(personalized(Operation[name + "V"], size, count, root(), **options))
        for total in (0, 8, 4096, 8200, long * size, long * size):
            options["may_split"] = not options.get("may_split")
            calls += [allreduce(size, total, **options), reduce(size, total, root(), **options)]
        for counts in (
            shares(0, 8, 24),
            shares(2048),
            *[shares(long), shares(0, 8, 9000, long)] * 2,
        ):
            options["may_split"] = coin()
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
        bcast(size, 33000, root(), mapped=coin),
        only_root,
        allreduce(size, 8200),  # staged on every transport
    ]
    if size <= 8:  # long enough to be pulled in chunks
        calls.append(allgatherv(size, (8 << 20) + 1, generator, scattered=1, send=True))
        calls.append(allgather(size, (8 << 20) + 1, send=True, in_place=coin))
    calls += training_calls(abilities, size, generator)
    generator.shuffle(calls)
    # A root that runs ahead, for long enough to reuse its header slots.
    calls[5:5] = [bcast(size, 100, size // 2)] * (HEADER_SLOTS + 2) + [bcast(size, 1, root())]
    if size <= 8:
        ahead = [reduce(size, 8, 0), personalized(Operation.GATHERV, size, lambda: 50)]
        calls[2:2] = (
            ahead * HEADER_SLOTS + [personalized(Operation.SCATTER, size, 8)] * HEADER_SLOTS
        )
    return calls


@pytest.mark.parametrize(("transport", "size"), JOBS)
def test_no_deadlock_race_or_misplaced_byte(transport, size):
    abilities = TRANSPORTS[transport](size).abilities
    routes = Checker(abilities, size).run(program(abilities, size))
    assert set(routes) == ROUTES[transport] or (size == 1 and set(routes) <= ROUTES[transport])


def tree_abilities(transport, size, is_oversubscribed=False, most_read_flat=MOST_READ_FLAT):
    more = {"is_oversubscribed": is_oversubscribed, "most_read_flat": most_read_flat}
    return TRANSPORTS[transport](size).abilities | {"has_tree": True} | more


@pytest.mark.parametrize("size", [2, 3, 4, 7, 17])
@pytest.mark.parametrize(("transport", "is_oversubscribed"), [("shm", False), ("staged", True)])
def test_calls_on_the_tree_among_all_others(transport, is_oversubscribed, size):
    """At the odd sizes, the shortest calls take it too."""
    abilities = tree_abilities(
        transport, size, is_oversubscribed, 0 if size % 2 else MOST_READ_FLAT
    )
    checker = Checker(abilities, size)
    checker.run(program(abilities, size))
    assert len(checker.releases) > 5


@pytest.mark.parametrize(
    "size",
    [16, pytest.param(61, marks=pytest.mark.full), pytest.param(192, marks=pytest.mark.matrix)],
)
def test_each_plan_on_the_tree(size):
    long, mapped = size * (32 << 10) + 8, {"send": True, "recv": True}
    calls, routes = zip(
        (call_of(Operation.BARRIER, [0] * size), Route.EAGER),
        (allreduce(size, 8, in_place=True), Route.EAGER),
        (reduce(size, 4000, 5), Route.EAGER),
        (allreduce(size, 8000, **mapped), Route.EAGER),
        (bcast(size, 32 << 10, 0), Route.EAGER),
        (bcast(size, 33000, 0), Route.STAGED),
        (allreduce(size, 8200), Route.STAGED),
        (bcast(size, long, size - 1), Route.STAGED),
        (allreduce(size, long, in_place=True), Route.STAGED),
        (reduce(size, 9000, 3), Route.STAGED),
        (allreduce(size, long, may_split=True), Route.SPLIT),
        (bcast(size, long, 1, mapped=True), Route.PULL),
        (reduce(size, long, 2, **mapped), Route.PULL),
        (allreduce(size, 0), Route.EAGER),
        strict=True,
    )
    checker = Checker(tree_abilities("shm", size, is_oversubscribed=size == 61), size)
    assert checker.run(calls) == list(routes)
    assert not checker.signals


@pytest.mark.parametrize(
    "call", [allreduce(4, 8000), allreduce(4, LONG), bcast(4, LONG, 0), bcast(4, LONG, 0, True)]
)
def test_the_checker_finds_a_missing_barrier(call):
    def without_last_barrier(rank, plan):
        for step in plan["steps"]:
            step["pieces"] -= (
                step["kind"] >= model.ARRIVE and plan["steps"][0]["kind"] != model.POST
            )

    with pytest.raises(Flaw, match=r"race|out of bounds|misplaced"):
        Checker(tree_abilities("shm", 4), 4, without_last_barrier).run([call])


@pytest.mark.parametrize("size", [1, 2, 3])
def test_long_reductions_of_ordinary_arrays_take_the_route_that_the_root_chose(size):
    calls, routes = [], []
    for in_place, may_split in product([False, True], repeat=2):
        options = {"in_place": in_place, "may_split": may_split}
        calls += [allreduce(size, LONG + 8, **options), reduce(size, LONG, size - 1, **options)]
        calls.append(reduction(Operation.REDUCE_SCATTER, [LONG // 2] * size, **options))
        chosen = Route.SPLIT if may_split else Route.STAGED
        routes += [chosen, chosen, Route.STAGED if in_place and size > 1 else chosen]
    assert Checker(TRANSPORTS["shm"](size).abilities, size).run(calls) == routes
    assert set(Checker(TRANSPORTS["staged"](size).abilities, size).run(calls)) == {Route.STAGED}


def test_a_rank_keeps_to_the_faster_way_and_still_tries_the_other():
    def second_in(costs):
        return [call for call, second in enumerate(choices(costs)) if second]

    first_wins, second_wins = [(1, 2)], [(2, 1)]
    autotuner = [*range(0, 257, 32), 512]
    assert second_in(first_wins * 600) == [start + turn for start in autotuner for turn in (2, 3)]
    assert second_in(second_wins * 36) == [*range(2, 32), 34, 35]
    assert second_in(first_wins * 10 + [(1000, 2)] + first_wins * 10) == [2, 3]  # an accident
    assert second_in(first_wins * 10 + [(1, 0.5)] * 28) == [2, 3, 34, 35, 36, 37]
    assert second_in(first_wins * 10 + [(4, 2)] * 10) == [2, 3, 16, 17, 18, 19]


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


PUSHED, PLAIN = [allgather(3, LONG, recv=True)], [allgather(3, LONG)]
SUMMED, GATHERED = [allreduce(3, 3 * LONG)], [personalized(Operation.GATHER, 3, LONG)]
SPLIT = [allreduce(3, 3 * LONG, may_split=True, in_place=True)]
SWAPPED = [personalized(Operation.ALLTOALLV, 3, lambda: LONG)]
SHARING_SLOTS = [personalized(Operation.ALLTOALL, 3, LONG)]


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
        ("shm", SUMMED, adding("first", 3, kind=model.PUT, source=model.STAGE), "race"),
        ("sdma", SUMMED, dropping(kind=model.QUIET, first=1), "race"),
        ("shm", SPLIT, own_operand_first, "misordered"),
        ("shm", SPLIT, dropping(kind=model.WAIT), "race"),
        ("shm", SPLIT, adding("first", 1, kind=model.GET, peer=0), "misordered"),
        ("staged", GATHERED, dropping(kind=model.WAIT, signal=model.CREDIT), "race"),
        ("staged", SHARING_SLOTS, dropping(kind=model.WAIT, signal=model.CREDIT), "race|misplaced"),
        ("staged", SHARING_SLOTS, adding("first", 1, kind=model.GET), "race|misplaced"),
        ("shm", SWAPPED, adding("source_offset", 1, kind=model.GET, peer=0), "misplaced"),
    ],
)
def test_the_checker_finds_a_planted_bug(transport, calls, sabotage, verdict):
    abilities = TRANSPORTS[transport](3).abilities
    Checker(abilities, 3).run(calls)
    with pytest.raises(Flaw, match=verdict):
        Checker(abilities, 3, sabotage).run(calls)
