"""Reductions have the bits of a NumPy model of their order, whatever the size, route and form."""

import random
from functools import lru_cache
from itertools import product

import ml_dtypes
import numpy as np
import pytest
from mpi4py import MPI
from support import order
from support.arrays import ON_GPU, Guarded, Tensor, host, place, same, sized, values, xp, zeros
from support.order import OPS, operands, reduced
from support.paths import connect, effective, set_up_gpu, takes_route

import sdmacoll

pytestmark = pytest.mark.mpi

WORLD = MPI.COMM_WORLD
MACHINES = order.machines_of(WORLD)
NAMES = ["Allreduce", "Reduce", "Reduce_scatter", "Reduce_scatter_block"]
# Bytes at: the header's own line, offers, slots, and partitions of staging that are used again.
SIZES = sized([0, 16, 40, 48, 1008, 1024, 8192, 8208, 70_000, 600_000], [0, 16, 5000, 150_000])


def bits(array):
    return np.ascontiguousarray(host(array)).view(np.uint8)


@lru_cache(128)
def model(name, count, dtype, turn=0):
    inputs = [operands(count, dtype, rank, turn) for rank in range(WORLD.size)]
    return reduced(name, inputs, MACHINES)


def shares_of(name, count, generator):
    """The start and length of each rank's result, and the arguments that say so."""
    size = WORLD.size
    if name == "Reduce_scatter":
        cuts = sorted(
            generator.choice([0, 1, generator.randint(0, count)]) for _ in range(size - 1)
        )
        cuts = np.minimum([0, *cuts, count], count)
        return cuts[:-1], np.diff(cuts), {"recvcounts": np.diff(cuts)}
    if name == "Reduce_scatter_block":
        return np.arange(size) * (count // size), [count // size] * size, {}
    if name == "Reduce":
        root = generator.randrange(size)
        return [0] * size, [count * (rank == root) for rank in range(size)], {"root": root}
    return [0] * size, [count] * size, {}


def check(comm, name, op, dtype, count, turn, shared=(False, False), in_place=False, blocks=True):
    """Make one call on guarded buffers, and compare all their bytes with the model's."""
    rank, width = comm.rank, np.dtype(dtype).itemsize
    count -= count % comm.size * (name == "Reduce_scatter_block")
    starts, lengths, options = shares_of(name, count, random.Random(turn))
    own = bits(operands(count, dtype, rank, turn))
    expected = bits(model(op, count, dtype, turn)[starts[rank] :][: lengths[rank]])
    shift = turn % 3 * sized(1, width)
    send, recv = Guarded(len(own), shared[0], shift), Guarded(len(expected), shared[1], shift)
    send.bytes[:] = place(own)
    in_place = in_place and options.get("root", rank) == rank
    buffers = send.bytes.view(dtype), recv.bytes.view(dtype)
    buffers = (MPI.IN_PLACE, buffers[0]) if in_place else buffers
    if blocks:
        getattr(comm, name)(*buffers, op=OPS[op][0], **options)
    else:
        getattr(comm, "I" + name.lower())(*buffers, op=OPS[op][0], **options).Wait()
    case = name, op, dtype, count, in_place
    if in_place:
        assert send.holds(np.concatenate([expected, own[len(expected) :]])), case
    else:
        assert recv.holds(expected), case
        assert send.holds(own), case


def test_the_models_bits_at_each_size(comm):
    generator = random.Random(0)
    for (turn, nbytes), name in product(enumerate(SIZES * sized(2, 1)), NAMES):
        op = generator.choice(["SUM", "AVG"])
        dtype = generator.choice(order.FLOATS[sized(0, 2) :] + order.COMPLEX[: sized(2, 1)])
        dtype = order.FLOATS[3] if nbytes > 100_000 else dtype  # the model is quickest with it
        mixed = [[generator.random() < 0.5 for _ in "sr"] for _ in range(comm.size)][comm.rank]
        shared = [True, True] if turn >= len(SIZES) else generator.choice([[False, False], mixed])
        in_place, blocks = generator.random() < 0.5, generator.random() < 0.7
        check(comm, name, op, dtype, nbytes // dtype.itemsize, turn, shared, in_place, blocks)


def test_in_place_through_every_slot(comm):
    for shared, name in product(sized([False, True], [False]), NAMES):
        count = sized(180_000, 12_000)
        check(comm, name, "SUM", np.float64, count, 1, (shared, shared), in_place=True)


@pytest.mark.any_route
def test_every_op_and_type(comm):
    generator = random.Random(0)
    cases = [(op, dtype) for op, (_, dtypes) in OPS.items() for dtype in dtypes]
    if ON_GPU:  # CuPy has no bfloat16
        cases = generator.sample([case for case in cases if case[1] != ml_dtypes.bfloat16], 16)
    for turn, (op, dtype) in enumerate(cases):
        check(comm, generator.choice(NAMES), op, dtype, generator.choice([7, 300, 2100]), turn)


@pytest.mark.host_memory
def test_the_route_that_reductions_take(comm, path):
    on_shm = [("eager", 5, False), ("pull", 5000, True), ("staged", 5000, False)]
    for (route, count, shared), name in product(on_shm, NAMES):
        with takes_route(comm, "staged" if path == "sdma" else route):
            check(comm, name, "SUM", np.float32, count, count, (shared, shared))


@pytest.mark.host_memory
@pytest.mark.parametrize("name", NAMES[:3])
def test_long_reductions_try_both_routes(comm, path, name):
    """Each size class begins with two calls by either. After those, the faster one wins."""
    may_split = effective(path, comm) == "shm"
    count = 100_000 * comm.size  # several pieces for each rank
    for second, in_place in product([False, True], repeat=2):
        starts, lengths, _ = shares_of(name, count, random.Random(1))
        shifts = in_place and any(map(min, starts, lengths))  # a result lies over other input
        route = "split" if may_split and second and not shifts else "staged"
        with takes_route(comm, route):
            check(comm, name, "SUM", np.float64, count, 1, in_place=in_place)


@pytest.mark.any_route
def test_within_rounding_of_plain_mpi(comm):
    arrays = [(np.float32, 9), (np.float64, 3000), (np.int32, 3000)]
    for op, (dtype, count) in product(["SUM", "PROD", "MIN", "MAX"], arrays):
        own = operands(count, dtype, comm.rank) % 50
        ours, theirs = zeros(count, dtype), np.zeros(count, dtype)
        comm.Allreduce(place(own), ours, OPS[op][0])
        WORLD.Allreduce(own, theirs, OPS[op][0])
        assert np.allclose(host(ours), theirs, rtol=1e-5)


@pytest.mark.host_memory
@pytest.mark.any_route
@pytest.mark.parametrize("count", [1, 20_000])
def test_bfloat16_rounds_once_and_nan_propagates(comm, count):
    total = np.full(count, 1 if comm.rank else 256, ml_dtypes.bfloat16)
    comm.Allreduce(MPI.IN_PLACE, total)
    assert (total == ml_dtypes.bfloat16(255 + comm.size)).all()
    for op in (MPI.MIN, MPI.MAX):
        extreme = np.tile(np.where(np.arange(comm.size) == comm.rank, np.nan, comm.rank), count)
        comm.Allreduce(MPI.IN_PLACE, extreme, op)
        assert np.isnan(extreme).all()


@pytest.mark.any_route
@pytest.mark.parametrize("count", [4, sized(3000, 30)])
def test_argument_forms(comm, count):
    own, expected = place(operands(count, "f4", comm.rank)), model("SUM", count, "f4")
    for sendbuf, recvbuf in [
        (lambda a: [a, MPI.FLOAT], lambda a: (a[:count], "f")),
        (lambda a: [a.view("u1"), count, MPI.FLOAT], lambda a: [a, (count, 0), MPI.FLOAT]),
        (Tensor, lambda a: Tensor(a[:count])),
        (lambda a: a.reshape(2, -1), lambda a: a[:count]),
    ]:
        out = zeros(count + 1, "f4")
        comm.Allreduce(sendbuf(own), recvbuf(out))
        assert same(out, [*expected, 0])

    evens = MPI.FLOAT.Create_vector(count, 1, 2).Commit()
    spaced = zeros(2 * count, "f4")
    spaced[::2] = own
    comm.Allreduce(MPI.IN_PLACE, [spaced, 1, evens])
    evens.Free()
    assert same(spaced.reshape(-1, 2), np.transpose([expected, np.zeros(count)]))

    columns = zeros((count, 3), "f4")
    columns[:, 0] = own
    comm.Iallreduce(columns[:, 0], columns[:, 1]).Wait()
    comm.Allreduce(MPI.IN_PLACE, columns[:, 0])
    assert same(columns, np.transpose([expected, expected, np.zeros(count)]))

    for shift in (0, 1):  # the very same array, and a shifted overlap
        both = zeros(count + 1, "f4")
        both[:count] = own
        comm.Allreduce(both[:count], both[shift:][:count])
        assert same(both[shift:][:count], expected)

    out = zeros(count, "f4")
    comm.Reduce(own, out if comm.rank == 0 else None)
    assert comm.rank or same(out, expected)
    length = count - 1 if comm.rank == comm.size - 1 else int(comm.rank == 0)
    length += comm.size == 1
    comm.Reduce_scatter(own, out[:length])  # the ranks find out each other's counts
    assert same(out[:length], expected[:1] if length == 1 else expected[count - length :])


@pytest.mark.parametrize("is_set_up", [True, False], ids=["ours", "fresh from Idup"])
def test_many_pending_calls_of_all_kinds(comm, is_set_up):
    """They take turns with the same staging and counters."""
    set_up_gpu(comm)
    chosen, request = (comm, MPI.REQUEST_NULL) if is_set_up else comm.Idup()
    request.Wait()
    rank, size, requests, results = comm.rank, comm.size, [], []
    for turn, each in enumerate([2, sized(40_000, 400), 3000, 1] * sized(3, 1)):
        count, own = each * size, slice(rank * each, (rank + 1) * each)
        inputs = [operands(count, "f4", peer, turn) for peer in range(size)]
        total = model("AVG", count, "f4", turn)
        for start, expected, options in [
            (chosen.Iallreduce, total, {"op": sdmacoll.AVG}),
            (chosen.Ialltoallv, np.concatenate([sent[own] for sent in inputs]), {}),
            (chosen.Ireduce, total[: count * (rank == 0)], {"op": sdmacoll.AVG}),
            (chosen.Iallgather, np.concatenate(inputs), {}),
            (chosen.Iscatter, inputs[0][own], {}),
            (chosen.Ireduce_scatter_block, total[own], {"op": sdmacoll.AVG}),
        ]:
            results.append((zeros(len(expected), "f4"), expected))
            requests.append(start(place(inputs[rank]), results[-1][0], **options))
    MPI.Request.Waitall(requests)
    if is_set_up:
        assert all(same(*pair) for pair in results)
    else:  # MPI makes them, in its own order
        assert all(np.allclose(host(got), expected, atol=1e-5) for got, expected in results)
        assert chosen.stats()["mpi"] == len(requests)
        chosen.Free()


@pytest.fixture
def last_wins():
    """An op that does not commute."""
    op = MPI.Op.Create(lambda earlier, later, datatype: None, commute=False)
    yield op
    op.Free()


@pytest.mark.any_route
def test_other_ops_and_types(path, last_wins):
    with connect(path) as comm:
        rank, size = comm.rank, comm.size
        out, own = zeros((4 * size, 2), "int32"), np.zeros(4, "int32")
        comm.Allreduce(values(4 * size, rank), out[:, 0], last_wins)
        with pytest.raises(ValueError, match="use the blocking call"):
            comm.Iallreduce(MPI.IN_PLACE, out[:, 1], last_wins)
        comm.Ireduce_scatter_block(host(values(4 * size, rank)), own, last_wins).Wait()
        assert same(out[:, 0], values(4 * size, size - 1))
        assert same(own, host(values(4 * size, size - 1))[4 * rank :][:4])
        pair = place(np.array([-rank, rank], "int32"))
        sendbuf = [pair, MPI.TWOINT] if rank else MPI.IN_PLACE
        comm.Reduce(sendbuf, None if rank else [pair, MPI.TWOINT], MPI.MINLOC)
        assert rank or same(pair, [1 - size, size - 1])
        long = np.full(size, rank + 1, np.longdouble)
        comm.Reduce_scatter(MPI.IN_PLACE, long, [1] * size)
        assert long[0] == size * (size + 1) / 2
        ours = (size <= 4) + (not ON_GPU)  # the first call, and MINLOC
        assert (comm._connected().calls.by_mpi, sum(comm.stats().values())) == (4 - ours, 4)


@pytest.mark.any_route
def test_bad_arguments_leave_the_communicator_usable(comm):
    size = comm.size
    floats, integers = xp.ones(2 * size, "f4"), xp.ones(2 * size, "i4")
    swapped = np.ones(2, np.dtype("f4").newbyteorder())
    for error, words, attempt in [
        (TypeError, "BAND", lambda: comm.Allreduce(MPI.IN_PLACE, floats, MPI.BAND)),
        (TypeError, "AVG", lambda: comm.Iallreduce(MPI.IN_PLACE, integers, sdmacoll.AVG)),
        (TypeError, "objects have no sdmacoll.AVG", lambda: comm.allreduce(0.5, sdmacoll.AVG)),
        (TypeError, "MAX", lambda: comm.Allreduce(MPI.IN_PLACE, xp.ones(2, "c8"), MPI.MAX)),
        (TypeError, "op", lambda: comm.Allreduce(MPI.IN_PLACE, floats, sum)),
        (TypeError, "f4", lambda: comm.Allreduce(MPI.IN_PLACE, swapped)),
        (TypeError, "float32 and recvbuf int32", lambda: comm.Allreduce(floats, integers)),
        (ValueError, "but recvbuf has 4", lambda: comm.Allreduce(floats, zeros(1, "f4"))),
        (ValueError, "root is -1", lambda: comm.Reduce(floats, None, root=-1)),
        (ValueError, "add up to", lambda: comm.Reduce_scatter(floats, floats[:1], [1] * size)),
        (ValueError, "negative", lambda: comm.Reduce_scatter(floats, floats[:1], [-1] * size)),
        (ValueError, "needs recvcounts", lambda: comm.Reduce_scatter(MPI.IN_PLACE, floats)),
        (ValueError, "result has 8", lambda: comm.Reduce_scatter_block(floats, floats[:1])),
    ]:
        with pytest.raises(error, match=words):
            attempt()
    assert comm.reduce(comm.rank, MPI.MAX, root=0) == (None if comm.rank else size - 1)
    comm.Allreduce(b"\x02", total := bytearray(1))
    assert total[0] == 2 * size
    comm.Allreduce(floats, floats)
    assert same(floats, [size] * 2 * size)


@pytest.mark.any_route
@pytest.mark.mpi(min_size=2)
@pytest.mark.parametrize(
    ("difference", "ours", "theirs"),
    [
        ({"op": MPI.MAX}, "SUM", "MAX"),
        ({"dtype": "i4"}, "float32", "int32"),
        ({"count": 50_000}, "of 16 bytes", "of 200000 bytes"),
        ({"dtype": "longdouble"}, "Allreduce", "only MPI has"),
        ({"name": "Reduce"}, "Allreduce", "to root 0"),
    ],
)
def test_ranks_that_disagree(path, difference, ours, theirs):
    with connect(path) as comm:
        set_up_gpu(comm)
        call = {"name": "Allreduce", "op": MPI.SUM, "dtype": "f4", "count": 4}
        call |= difference if comm.rank == 1 else {}
        library = np if call["dtype"] == "longdouble" else xp
        own, out = (make(call["count"], call["dtype"]) for make in (library.ones, library.zeros))

        def call_then_barrier():
            getattr(comm, call["name"])(own, out, call["op"])
            comm.Barrier()

        with pytest.raises(sdmacoll.MismatchError) as caught:
            call_then_barrier()
        assert ours in str(caught.value)
        assert theirs in str(caught.value)
        assert not host(out).any()


@pytest.mark.host_memory
@pytest.mark.any_route
@pytest.mark.mpi(min_size=2)
def test_a_request_that_only_one_rank_gives_to_mpi(path):
    for_mpi = np.ones(1, np.longdouble), np.zeros(1, np.longdouble)
    with connect(path) as comm:
        request = comm.Iallreduce(*((np.ones(2), np.zeros(2)) if comm.rank else for_mpi))
        with pytest.raises(sdmacoll.MismatchError, match="only MPI has"):
            request.Wait()
    MPI.Request.Wait(WORLD.Iallreduce(*for_mpi) if WORLD.rank else request)  # so that MPI's ends
