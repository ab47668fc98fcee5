"""The lower-case collectives. mpi4py's own are the oracle."""

import collections
import decimal
import pickle
import tracemalloc

import mpi4py
import numpy as np
import pytest
from mpi4py import MPI
from support.data import values
from support.paths import connect, only

import sdmacoll

pytestmark = [pytest.mark.mpi, pytest.mark.host_memory]
pair = pytest.mark.mpi(min_size=2)

WORLD = MPI.COMM_WORLD
RANK, SIZE = WORLD.rank, WORLD.size
LONG = 50_000
Point = collections.namedtuple("Point", "x y")


class Marked(np.ndarray):
    pass


def read_only(array):
    array.flags.writeable = False
    return array


OBJECTS = [
    lambda n: None,
    lambda n: n % 2 == 0,
    lambda n: n - 5,
    lambda n: (1 << 63) + n,
    lambda n: n / 3,
    lambda n: complex(n, 1),
    lambda n: np.float32(n),
    lambda n: np.complex128(n),
    lambda n: np.bool_(n % 2),
    lambda n: np.longdouble(n),
    lambda n: "é" * (40 * n),
    lambda n: bytearray([n % 256]) * LONG,
    lambda n: {"a": [n, 1.5, None, True, (b"b", "\ud800")], 1 << 70: {}},
    lambda n: [float(n)] * 300,
    lambda n: [bytearray(n), {n}],
    lambda n: Point(n, decimal.Decimal(n)),
    lambda n: np.array(n),
    lambda n: values(n % 3, n),
    lambda n: values(LONG + n, n),
    lambda n: values(6 * LONG, n).reshape(2, 3, -1).T,
    lambda n: values(2 * LONG, n)[::2],
    lambda n: values(7, n).astype(">i4"),
    lambda n: values(7, n).view(Marked),
    lambda n: read_only(values(LONG, n)),
    lambda n: np.array([n, "x"], object),
    lambda n: {"step": n, "small": values(3, n), "weights": [values(LONG, n, k) for k in (1, 2)]},
    lambda n: values(LONG, n) if n % 2 else n,
]


def facts(obj):
    """All that a program could tell apart."""
    if isinstance(obj, np.ndarray):
        flags = obj.flags
        layout = obj.dtype.str, obj.shape, flags.c_contiguous, flags.f_contiguous, flags.writeable
        return type(obj), layout, obj.tolist() if obj.dtype == object else obj.tobytes()
    if isinstance(obj, (list, tuple)):
        return type(obj), list(map(facts, obj))
    if isinstance(obj, dict):
        return {key: facts(value) for key, value in obj.items()}
    return type(obj), repr(obj)


def agree(comm, name, *arguments):
    expected = facts(getattr(WORLD, name)(*arguments))
    result = getattr(comm, name)(*arguments)
    is_same = facts(result) == expected
    assert is_same, (name, result)
    return result


def test_objects_move_as_in_mpi4py(comm, path):
    for number, make in enumerate(OBJECTS):
        root, own = number % SIZE, make(RANK + number)
        each = [make(3 * RANK + peer + number) for peer in range(SIZE)]
        copy = agree(comm, "bcast", own, root)
        assert not isinstance(own, np.ndarray) or not np.shares_memory(copy, own)
        agree(comm, "gather", own, root)
        agree(comm, "allgather", own)
        agree(comm, "scatter", each if root == RANK else None, root)
        agree(comm, "alltoall", each)
    assert comm.stats() == only(path, 5 * len(OBJECTS))


def test_objects_that_share_or_hold_themselves(comm):
    shared, ring = [RANK], [RANK]
    ring.append(ring)
    first, second = comm.bcast((shared, shared))
    assert first is second == [0]
    assert (copy := comm.bcast(ring))[1] is copy


def test_keywords_and_defaults_are_mpi4pys(comm):
    assert comm.bcast(obj=RANK, root=SIZE - 1) == SIZE - 1
    assert comm.scatter(sendobj=iter(range(SIZE))) == RANK
    assert comm.scatter(None) is None
    assert comm.gather(sendobj=RANK) == (None if RANK else list(range(SIZE)))
    assert comm.reduce(sendobj=RANK + 1, op=MPI.MAX, root=0) == (None if RANK else SIZE)


def bracket(first, second):
    return f"({first} {second})"


def floats(count, dtype=float):
    return (np.random.default_rng(RANK).standard_normal(count) * 10.0 ** (RANK % 4)).astype(dtype)


REDUCTIONS = [
    (RANK + 1, [MPI.SUM, MPI.PROD, MPI.MIN, MPI.MAX, MPI.LAND, MPI.LXOR, MPI.BOR, MPI.REPLACE]),
    (1 << 62, [MPI.SUM]),
    (RANK % 2 == 0, [MPI.SUM, MPI.LOR, MPI.BAND]),
    (float(floats(1)[0]), [MPI.SUM, MPI.MAX]),
    (RANK if RANK % 2 else 0.5, [MPI.SUM, MPI.MIN]),
    (floats(1, "f4")[0], [MPI.SUM]),
    (((RANK - 1) ** 2, RANK), [MPI.MINLOC, MPI.MAXLOC]),
    ([RANK] * 40 * RANK, [MPI.SUM]),
    (str(RANK), [MPI.SUM, bracket]),
    (str(RANK) * LONG, [bracket]),
    (collections.Counter({RANK: 1, "all": 2}), [MPI.SUM]),
    (floats(3), [MPI.SUM, np.maximum]),
    (floats(LONG + 1), [MPI.SUM, MPI.PROD, np.minimum]),
    (floats(LONG, "f2").reshape(2, -1), [MPI.SUM]),
    (floats(LONG, "c8"), [MPI.SUM, MPI.PROD]),
    (floats(LONG, "f4" if RANK else "f8"), [MPI.SUM]),
    (floats(LONG if RANK else 1), [MPI.SUM]),
    (values(LONG, RANK, dtype="int8"), [MPI.SUM, MPI.BXOR]),
    (values(LONG, RANK) % 3 == 0, [MPI.SUM]),
]


def test_an_op_is_applied_in_mpi4pys_order(comm, path):
    assert mpi4py.rc.fast_reduce
    cases = [(obj, op) for obj, ops in REDUCTIONS for op in ops]
    with np.errstate(all="ignore"):
        for number, (obj, op) in enumerate(cases):
            agree(comm, "reduce", obj, op, number % SIZE)
            for name in ("allreduce", "scan", "exscan"):
                agree(comm, name, obj, op)
    assert comm.stats() == only(path, 4 * len(cases))


def test_an_op_that_changes_its_operand_leaves_the_programs_alone(comm):
    def extend(first, second):
        first += second
        return first

    own = [RANK]
    for name in ("allreduce", "reduce"):
        agree(comm, name, own, extend)
    assert own == [RANK]


def test_the_programs_pickler_sees_every_object(comm):
    def dumps(obj):
        return pickle.dumps(["dumped", obj])

    MPI.pickle.__init__(dumps, pickle.loads)
    try:
        assert comm.bcast(RANK + 1.5) == ["dumped", 1.5]
        agree(comm, "allgather", values(LONG, RANK))
    finally:
        MPI.pickle.__init__()
    assert comm.bcast(RANK + 1.5) == 1.5


def test_an_object_may_communicate_while_it_is_pickled(comm):
    class Asking:
        def __reduce__(self):
            return int, (sum(comm.allgather(RANK + 1)),)

    assert comm.allgather(Asking()) == [SIZE * (SIZE + 1) // 2] * SIZE


def test_large_arrays_take_no_copy_on_the_way(comm):
    arrays = {name: values(1 << 20, RANK, turn) for turn, name in enumerate("ab")}
    tracemalloc.start()
    try:
        result = comm.bcast(arrays)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 9 << 20
    assert (result["b"] == values(1 << 20, 0, 1)).all()
    assert result["a"].flags.writeable


@pair
def test_pieces_never_meet_the_programs_messages(comm):
    request = comm.p2p.Irecv(got := np.zeros(LONG, "int32"))
    agree(comm, "alltoall", [values(LONG, RANK, peer) for peer in range(SIZE)])
    comm.p2p.Send(values(LONG, RANK, 9), (RANK + 1) % SIZE)
    request.Wait()
    assert (got == values(LONG, (RANK - 1) % SIZE, 9)).all()


class Unreadable:
    def __reduce__(self):
        return int, ("no number",)


CALLS = ["bcast", "gather", "scatter", "allgather", "alltoall", "reduce", "allreduce", "scan"]


@pair
@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("others", [1, values(LONG, RANK)], ids=["short", "long"])
def test_an_object_that_cannot_be_pickled(comm, name, others):
    obj = (letter for letter in "ab") if RANK == 0 else others
    arguments = [[obj] * SIZE if name in ("scatter", "alltoall") else obj]
    arguments += {"gather": [1], "reduce": [MPI.SUM, 1]}.get(name, [])
    if RANK == 0:
        with pytest.raises(TypeError, match="cannot pickle 'generator'"):
            getattr(comm, name)(*arguments)
    elif RANK == 1 or name not in ("gather", "reduce"):
        with pytest.raises(sdmacoll.Error, match=r"rank 0 could not pickle: TypeError.*generator"):
            getattr(comm, name)(*arguments)
    else:
        assert getattr(comm, name)(*arguments) is None
    assert comm.allreduce(RANK) == sum(range(SIZE))


@pytest.mark.parametrize("name", ["bcast", "allgather", "allreduce"])
def test_an_object_that_cannot_be_unpickled(comm, name):
    with pytest.raises(ValueError, match="no number"):
        getattr(comm, name)(Unreadable())
    assert comm.allreduce(RANK) == sum(range(SIZE))


@pair
def test_an_op_that_raises(comm):
    def refuse(first, second):
        raise KeyError("no sum")

    is_leaf = RANK % 2 or RANK == SIZE - 1
    with pytest.raises(sdmacoll.Error if is_leaf else KeyError, match="no sum"):
        comm.allreduce(RANK, refuse)
    with pytest.raises(TypeError, match="unsupported operand"):
        comm.allreduce(None)
    assert comm.allreduce(RANK) == sum(range(SIZE))


@pair
def test_a_scatter_of_too_few_objects(comm):
    with pytest.raises(sdmacoll.Error if RANK else ValueError, match=f"expecting {SIZE} items"):
        comm.scatter([0])
    with pytest.raises(ValueError, match=f"root is {SIZE}"):
        comm.bcast(RANK, SIZE)


@pair
@pytest.mark.parametrize("obj", [1, values(LONG, RANK)], ids=["short", "long"])
@pytest.mark.parametrize(
    ("first", "second", "words"),
    [
        (lambda c, obj: c.allgather(obj), lambda c, obj: c.allreduce(obj), r"allreduce \(SUM\)"),
        (lambda c, obj: c.gather(obj, 1), lambda c, obj: c.gather(obj, 0), "objects with root 1"),
        (lambda c, obj: c.Barrier(), lambda c, obj: c.gather(obj), "gather of objects"),
        (lambda c, obj: c.scan(obj, MPI.PROD), lambda c, obj: c.scan(obj), r"scan \(PROD\)"),
    ],
    ids=["calls", "roots", "a barrier", "ops"],
)
def test_ranks_that_disagree(path, first, second, words, obj):
    def call_then_barrier():
        (second if RANK else first)(comm, obj)
        comm.Barrier()

    with connect(path) as comm, pytest.raises(sdmacoll.MismatchError, match=words):
        call_then_barrier()


@pair
@pytest.mark.parametrize("obj", [1, values(40 * LONG, RANK)], ids=["short", "long"])
def test_a_peer_that_is_missing_is_named(path, obj):
    with connect(path, timeout=None if RANK != 1 else 1) as comm:
        if RANK == 1:
            with pytest.raises(sdmacoll.TimeoutError, match=r"call 1 \((all)?gather of objects"):
                comm.allgather(obj) if isinstance(obj, int) else comm.gather(obj)
        WORLD.Barrier()
        if RANK != 1:
            with pytest.raises(sdmacoll.PeerLostError, match=r"rank 1 .*gave up with Timeout"):
                list(map(comm.allgather if isinstance(obj, int) else comm.gather, [obj] * 40))
        WORLD.Barrier()
