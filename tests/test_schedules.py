"""The rounds that run across machines, and their bounds; and the checker, on planted bugs."""

import random
from collections import Counter, defaultdict

import pytest
from support.checker import Flaw
from support.planned_calls import (
    Personalized,
    Reduction,
    allgather,
    allgatherv,
    allreduce,
    bcast,
    call_of,
    personalized,
    reduce,
    reduction,
)
from support.schedule_checker import (
    COPY,
    LOCAL_REDUCE,
    OPERAND,
    RECEIVE,
    SEND,
    WORK,
    ScheduleChecker,
)

from sdmacoll._core.call.operation import Operation

SHORT = 4 << 10  # bytes that are one piece, for any job here
LONG = (1 << 20) + 8  # several pieces
HUGE = (75 << 20) + 8  # more steps than there are slots, or machines in a chain


def placement(groups, interleaved=False):
    """Each rank's machine, given each machine's number of ranks."""
    local_ranks = [
        (machine, local_rank) for machine, count in enumerate(groups) for local_rank in range(count)
    ]
    return [
        machine
        for machine, _ in sorted(local_ranks, key=lambda at: at[::-1] if interleaved else at)
    ]


def check(checker, call, dtype="float32"):
    """The call is right, and within the bounds that docs/clusters.md gives."""
    traffic, machine_of = checker.run(call, dtype), checker.machine_of
    size, machines = len(machine_of), max(machine_of) + 1
    levels = (machines - 1).bit_length()
    hops = 2 if checker.schedule.limits["group_size"] else 1
    if isinstance(call, Personalized):
        to_all = call.operation.name.startswith("ALL")
        if call.operation.name[-1] != "V" and max(map(max, call.send_counts)) <= 1 << 10:
            off_node = [(a, b) for a, b, *_ in traffic.messages if machine_of[a] != machine_of[b]]
            assert traffic.rounds <= (3 if to_all else levels + hops + 1)
            assert len(off_node) == (machines - 1) * (machines if to_all else 1)
            assert to_all or max(Counter(sum(off_node, ())).values(), default=0) <= levels
            return
        assert traffic.rounds == 1
        assert len(traffic.messages) == (size - 1) * (size if to_all else 1)
        assert all(nbytes == call.send_counts[a][b] for a, b, nbytes, _ in traffic.messages)
        assert to_all or all(call.root in message[:2] for message in traffic.messages)
        return

    off_node, entering = defaultdict(set), Counter()
    for sender, receiver, nbytes, area in traffic.messages:
        if machine_of[sender] != machine_of[receiver]:
            entering[machine_of[receiver]] += nbytes
            if call.operation != Operation.REDUCE_SCATTER or area == WORK:  # not its delivery
                off_node[sender].add(receiver)
                off_node[receiver].add(sender)
    assert max(map(len, off_node.values()), default=0) <= 2 * levels
    if (call.total if isinstance(call, Reduction) else max(call.counts)) <= SHORT:
        assert traffic.rounds <= 2 * levels + 2 * hops + 2
    if not isinstance(call, Reduction):
        own = Counter()
        for machine, count in zip(machine_of, call.counts, strict=True):
            own[machine] += count
        total = own.total()
        assert all(entering[machine] == total - own[machine] for machine in range(machines))
    elif call.operation == Operation.ALLREDUCE and call.total > 32 << 10:
        partial = call.total * (2 if dtype == "float16" else 1)
        assert entering.total() <= 2 * (machines - 1) * partial


def calls_of_every_kind(size, generator):
    def coin():
        return generator.random() < 0.5

    def root():
        return generator.randrange(size)

    def shares(*counts):
        return [generator.choice(counts) for _ in range(size)]

    def some():
        return generator.choice([0, 5, 3000, LONG])

    calls = [call_of(Operation.BARRIER, [0] * size)]
    calls += [bcast(size, nbytes, root()) for nbytes in (0, 9, LONG, HUGE)]
    calls += [allgather(size, nbytes, in_place=coin) for nbytes in (0, 9, 8193)]
    calls.append(allgather(size, LONG if size <= 12 else 300_000, in_place=coin))
    for largest in (100, LONG):
        calls.append(allgatherv(size, largest, generator, scattered=1, in_place=coin))
    for name in ("GATHER", "SCATTER", "ALLTOALL"):
        # An all-to-all in place sends from a private copy.
        options = {"in_place": name != "ALLTOALL" and coin}
        calls += [personalized(Operation[name], size, n, root(), **options) for n in (0, 24, 8193)]
        calls.append(personalized(Operation[name + "V"], size, some, root(), **options))
    for total in (0, 8, 32 << 10, (32 << 10) + 8, LONG, HUGE):
        calls += [allreduce(size, total, in_place=coin), reduce(size, total, root(), in_place=coin)]
    for counts in ([0], [8], [0, 8, 24], [0, 8, 9000, 300_000], [HUGE // size // 8 * 8]):
        calls.append(reduction(Operation.REDUCE_SCATTER, shares(*counts), in_place=coin))
    return calls


@pytest.mark.parametrize("groups", [[1], [2], [3], [8], [2, 2], [3, 1, 2], [8] * 4], ids=str)
@pytest.mark.parametrize("staging", [16 << 20, 128 << 20])
def test_every_call_on_gpus(groups, staging):
    generator, machine_of = random.Random(staging + sum(groups)), placement(groups)
    checker = ScheduleChecker(machine_of, gpu_staging=staging)
    calls = calls_of_every_kind(len(machine_of), generator)
    for call in calls if len(machine_of) <= 16 else generator.sample(calls, 8):
        checker.run(call, generator.choice(["float16", "float32", "float64"]))


@pytest.mark.parametrize("nbytes", [8, 1 << 20, 256 << 20])
def test_a_gpu_of_four_nodes_of_eight_talks_to_nine_in_an_allreduce(nbytes):
    checker, peers = ScheduleChecker(placement([8] * 4), gpu_staging=128 << 20), defaultdict(set)
    for sender, receiver, *_ in checker.run(allreduce(32, nbytes)).messages:
        peers[sender].add(receiver)
        peers[receiver].add(sender)
    assert max(map(len, peers.values())) == 9


@pytest.mark.parametrize("machines", range(2, 21))
def test_every_call_on_every_count_of_machines(machines):
    generator = random.Random(machines)
    uneven = [generator.randint(1, 3) for _ in range(machines)]
    # The cost grows with the square of the ranks, so larger jobs take a sample of the calls.
    for machine_of in [
        placement([1] * machines),
        placement([2] * machines, machines % 2),
        placement(uneven, not machines % 2),
        *([placement([count + 2 for count in uneven], True)] if machines <= 5 else []),
    ]:
        checker, calls = (
            ScheduleChecker(machine_of),
            calls_of_every_kind(len(machine_of), generator),
        )
        for call in calls if len(machine_of) <= 16 else generator.sample(calls, 12):
            check(checker, call, generator.choice(["float16", "float32", "float64"]))


@pytest.mark.parametrize("groups", [[4, 1], [5, 2], [7, 4, 6], [9, 3, 4, 1, 2]], ids=str)
@pytest.mark.parametrize("group_size", [2, 3])
def test_every_call_on_groups_within_machines(groups, group_size):
    machine_of = placement(groups, interleaved=group_size == 3)
    checker = ScheduleChecker(machine_of)
    checker.schedule.limits |= {"group_size": group_size}
    generator = random.Random(sum(groups) + group_size)
    for call in calls_of_every_kind(len(machine_of), generator):
        check(checker, call, generator.choice(["float16", "float32", "float64"]))


@pytest.mark.parametrize(("groups", "most"), [([128] * 2, 48), ([192, 150], 76)], ids=str)
def test_no_rank_of_a_large_machine_has_a_message_for_each_other(groups, most):
    size, checker = sum(groups), ScheduleChecker(placement(groups))
    for call in [
        call_of(Operation.BARRIER, [0] * size),
        allreduce(size, 8),
        reduce(size, 8, 77),
        bcast(size, 16 << 10, 77),
        allgather(size, 8),
        personalized(Operation.GATHER, size, 8, 77),
        personalized(Operation.SCATTER, size, 8, 200),
    ]:
        ends = Counter(rank for message in checker.run(call).messages for rank in message[:2])
        assert max(ends.values()) <= most


@pytest.mark.parametrize(("nbytes", "times"), [(8 << 10, 9), (32 << 10, 9), (1 << 20, 3)])
def test_the_ranks_of_a_large_machine_share_a_reduction(nbytes, times):
    """One leader would take in 127 times the input."""
    taken = Counter()
    traffic = ScheduleChecker(placement([128] * 2)).run(allreduce(256, nbytes))
    for _, receiver, count, _ in traffic.messages:
        taken[receiver] += count
    assert max(taken.values()) <= times * nbytes


@pytest.mark.full
@pytest.mark.parametrize(
    "machine_of",
    [placement([8] * 128), placement([1] * 1000), placement([600, *[4, 12] * 26, 8], True)],
    ids=["128 of 8", "1000 of 1", "54 uneven"],
)
def test_a_thousand_ranks(machine_of):
    size, checker = len(machine_of), ScheduleChecker(machine_of)

    def few(count):  # since with a block from each rank there would be a million copies
        return [count * (rank % 200 == 3) for rank in range(size)]

    for call in [
        call_of(Operation.BARRIER, [0] * size),
        bcast(size, 8, size - 1),
        bcast(size, LONG, 77),
        call_of(Operation.ALLGATHERV, few(24)),
        call_of(Operation.ALLGATHERV, few(9000)),
        personalized(Operation.GATHER, size, 8, 501),
        personalized(Operation.SCATTER, size, 8, 77),
        allreduce(size, SHORT),
        allreduce(size, 300_000, in_place=True),
        reduce(size, SHORT, 501),
        reduction(Operation.REDUCE_SCATTER, [4] * size),
        reduction(Operation.REDUCE_SCATTER, [256] * size, in_place=True),
    ]:
        check(checker, call, "float16")


def moves_of(rounds, act):
    return [(moves, at) for moves in rounds for at, move in enumerate(moves) if move[0] == act]


def dropping(act):
    def sabotage(rank, rounds):
        if rank == 0:
            moves, at = moves_of(rounds, act)[-1]
            del moves[at]

    return sabotage


FIELDS = "act peer area offset nbytes from_partials to_partials is_operand landing".split()  # noqa: SIM905


def adding(field, amount, act, which=-1):
    index = FIELDS.index(field)

    def sabotage(rank, rounds):
        if rank == 0:
            moves, at = moves_of(rounds, act)[which]
            moves[at] = (*moves[at][:index], moves[at][index] + amount, *moves[at][index + 1 :])

    return sabotage


def sending_first(rank, rounds):
    (moves,) = rounds
    rounds[:] = [[m for m in moves if m[0] == SEND], [m for m in moves if m[0] != SEND]]


def swapping_operands(rank, rounds):
    for moves, at in moves_of(rounds, LOCAL_REDUCE) if rank == 0 else ():
        moves[at - 2 : at] = moves[at - 1], moves[at - 2]


def joining_rounds(rank, rounds):
    rounds[:2] = [rounds[0] + rounds[1]]


def leaving_at_once(rank, rounds):
    rounds[1:-2] = []


SIZE = 5
BARRIER, SWAP = call_of(Operation.BARRIER, [0] * SIZE), personalized(Operation.ALLTOALL, SIZE, 2000)


@pytest.mark.parametrize(
    ("call", "sabotage", "verdict"),
    [
        (SWAP, sending_first, "deadlock"),
        (SWAP, dropping(RECEIVE), "unmatched"),
        (bcast(SIZE, LONG, 0), dropping(SEND), "unmatched"),
        (bcast(SIZE, LONG, 0), adding("nbytes", -1, SEND), "misordered"),
        (bcast(SIZE, LONG, 0), adding("offset", -1, SEND), "misplaced"),
        (SWAP, adding("offset", 4, RECEIVE), "race"),
        (allreduce(SIZE, 8), joining_rounds, "race"),
        (allgather(SIZE, 8), dropping(COPY), "misplaced"),
        (allgather(SIZE, 8), adding("offset", -8, OPERAND), "misplaced"),
        (allreduce(SIZE, LONG), adding("offset", 16 << 20, RECEIVE, 0), "out of bounds"),
        (allreduce(SIZE, 8), swapping_operands, "wrong order"),
        (allreduce(SIZE, 8), adding("to_partials", -1, LOCAL_REDUCE, 0), "misplaced"),
        (SWAP, adding("landing", 4, SEND), "misplaced"),
        (allgather(SIZE, 8), adding("is_operand", 1, RECEIVE, 0), "misplaced"),
        (BARRIER, leaving_at_once, "early"),
    ],
)
def test_the_checker_finds_a_planted_bug(call, sabotage, verdict):
    machine_of = placement([2, 1, 2])
    ScheduleChecker(machine_of).run(call, "float16")
    with pytest.raises(Flaw, match=verdict):
        ScheduleChecker(machine_of, sabotage).run(call, "float16")
