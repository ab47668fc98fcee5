"""Gather, Scatter, Alltoall and their v-forms: exact bytes on every route, and every argument."""

import random
from itertools import accumulate, product

import numpy as np
import pytest
from mpi4py import MPI
from support import data
from support.arrays import FILLER, ON_GPU, Guarded, host, place, same, sized, values, xp, zeros
from support.paths import NETWORK_PATHS, connect, effective, set_up_gpu, takes_route

import sdmacoll

pytestmark = pytest.mark.mpi

WORLD = MPI.COMM_WORLD
NAMES = ["Gather", "Scatter", "Alltoall", "Gatherv", "Scatterv", "Alltoallv"]
PEERS = max(WORLD.size - 1, 1)
# The header's own line, offers, slots, and a partition of staging that is used again.
EDGES = [edge + step for edge in (40 // PEERS, 1024, 8192 // PEERS, 8192) for step in (0, 1)]
SIZES = sized([0, 1, 1023, *EDGES, 20_000, 33_000, 2_200_000 // WORLD.size], [0, 3, 5000, 70_001])


def call(comm, name, blocks, *arguments):
    if blocks:
        getattr(comm, name)(*arguments)
    else:
        getattr(comm, "I" + name.lower())(*arguments).Wait()


def rooted(name, root):
    return () if name.startswith("Alltoall") else (root,)


def matrix_of(name, size, root, count):
    """What each rank sends to each. `count` gives a block's length."""
    joins = {"G": lambda i, j: j == root, "S": lambda i, j: i == root, "A": lambda i, j: True}
    return [[count() * joins[name[0]](i, j) for j in range(size)] for i in range(size)]


def laid_out(counts, generator):
    """Displacements in a random order and with gaps, and the length that they need."""
    offsets, end = [0] * len(counts), 0
    for peer in generator.sample(range(len(counts)), len(counts)):
        offsets[peer] = end + generator.randrange(4)
        end = offsets[peer] + counts[peer]
    return offsets, end


def exchange(comm, name, root, matrix, turn, shared, in_place=False, blocks=True):
    """Make one call on guarded bytes, and check both buffers."""
    rank, size, generator = comm.rank, comm.size, random.Random(turn * 100 + comm.rank)
    sent, received = matrix[rank], [row[rank] for row in matrix]
    sends_many = name[0] == "A" or (name[0] == "S" and rank == root)
    receives_many = name[0] == "A" or (name[0] == "G" and rank == root)

    def side(counts, has_many, sender, receiver, shared):
        offsets, length = list(accumulate(counts, initial=0)), sum(counts)
        if has_many and name.endswith("v"):
            offsets, length = laid_out(counts, generator)
        buffer = Guarded(length, shared, shift=turn % 3)
        image = np.full(length, FILLER, np.uint8)
        for peer, count in enumerate(counts):
            pair = sender(peer) * size + receiver(peer)
            image[offsets[peer] :][:count] = data.block(count, pair, turn)
        counted = has_many and name.endswith("v")
        message = [buffer.bytes, counts, offsets, MPI.BYTE] if counted else buffer.bytes
        is_passed = has_many or any(counts) or turn % 2 or ON_GPU  # None does not say where
        return buffer, image, offsets, message if is_passed else None

    send, sent_image, _, sendbuf = side(sent, sends_many, lambda _: rank, int, shared[0])
    recv, expected, offsets, recvbuf = side(received, receives_many, int, lambda _: rank, shared[1])
    send.bytes[:] = place(sent_image)
    if in_place and name[0] == "S" and rank == root:
        recvbuf, expected = MPI.IN_PLACE, np.full_like(expected, FILLER)
    elif in_place and receives_many:
        sendbuf = MPI.IN_PLACE
        for peer in range(size) if name[0] == "A" else [rank]:
            own = data.block(sent[peer], rank * size + peer, turn)
            recv.bytes[offsets[peer] : offsets[peer] + len(own)] = place(own)
    call(comm, name, blocks, sendbuf, recvbuf, *rooted(name, root))
    assert recv.holds(expected), (name, matrix, turn)
    assert send.holds(sent_image), (name, matrix, turn)


def test_exact_bytes_at_each_size(comm):
    generator = random.Random(0)
    for (turn, nbytes), name in product(enumerate(SIZES), NAMES):
        in_place, blocks = generator.random() < 0.3, generator.random() < 0.7
        lengths = [nbytes, nbytes, nbytes // 3, 0, 5] if name.endswith("v") else [nbytes]
        root = generator.randrange(comm.size)
        matrix = matrix_of(name, comm.size, root, lambda: generator.choice(lengths))  # noqa: B023
        if in_place and name == "Alltoallv":
            matrix = np.maximum(matrix, np.transpose(matrix)).tolist()
        sharing = [[generator.random() < 0.5 for _ in "sr"] for _ in range(comm.size)]
        exchange(comm, name, root, matrix, turn, sharing[comm.rank], in_place, blocks)


def test_a_rank_with_nothing_to_exchange_stays_in_step(comm):
    ranks = range(comm.size)
    for turn, (idle, nbytes) in enumerate(product(ranks, [5, 20_000])):
        matrix = [[nbytes * (idle not in (i, j)) for j in ranks] for i in ranks]
        exchange(comm, "Alltoallv", 0, matrix, turn, [False, False])
    exchange(comm, "Alltoallv", 0, [[3 + i + j for j in ranks] for i in ranks], 0, [False, False])


@pytest.mark.host_memory
@pytest.mark.mpi(min_size=2)
@pytest.mark.parametrize(
    ("name", "mapped", "ordinary"),
    [("Gather", "push", "push"), ("Scatter", "pull", "pull"), ("Alltoall", "push", "pull")],
)
def test_the_route_that_blocks_take(comm, path, name, mapped, ordinary):
    routes = {
        "shm": ["eager", mapped, ordinary],
        "staged": ["eager", mapped, "staged"],
        "sdma": ["staged", "push", "staged"],
        **dict.fromkeys(NETWORK_PATHS, ["eager"] * 3),
    }[effective(path, comm)]
    cases = zip([8, 20_000, 20_000], [False, True, False], routes, strict=True)
    for turn, (nbytes, shared, route) in enumerate(cases):
        matrix = matrix_of(name, comm.size, 1, lambda: nbytes)  # noqa: B023
        for form in (name, name + "v"):
            with takes_route(comm, route):
                exchange(comm, form, 1, matrix, turn, (shared, shared))


@pytest.mark.any_route
def test_senders_run_ahead_without_overwriting_their_headers(comm):
    got, rounds = [], sized(40, 4)
    for turn in range(rounds):
        got.append(zeros(2 * comm.size, "int32"))
        comm.Gatherv(values(2, comm.rank, turn), got[-1])
    for turn in range(rounds):
        own = zeros(3, "int32")
        comm.Scatter(values(3 * comm.size, comm.rank, turn), own)
        assert same(own, data.values(3 * comm.size, 0, turn)[3 * comm.rank :][:3])
    for turn, gathered in enumerate(got if comm.rank == 0 else ()):
        assert same(gathered, data.gathered(data.values, 2, comm.size, turn))


@pytest.fixture
def pairs():
    """Entries 0 and 2 of every 3."""
    vector = MPI.INT.Create_vector(2, 1, 2).Commit()
    yield vector
    vector.Free()


@pytest.mark.any_route
def test_argument_forms_as_in_plain_mpi(comm, pairs):
    for name in NAMES:
        compare_forms(comm, name, pairs)


def compare_forms(comm, name, pairs):
    size, root = comm.size, comm.size - 1
    many = {
        "bare": lambda array: array[: 4 * size],
        "typed": lambda array: [array[: 4 * size], "i"],
        "count": lambda array: [array, 4, MPI.INT],
        "derived": lambda array: [array, 2, pairs],
        "displaced": lambda array: [array, (4, 5), MPI.INT],
        "strided": lambda array: array[::2][: 4 * size],
    }
    one = many | {
        "bare": lambda array: array[:4],
        "typed": lambda array: [array[:4], "i"],
        "strided": lambda array: array[::2][:4],
    }
    if name.endswith("v"):
        backwards = np.arange(size)[::-1] * 2
        many["derived"] = lambda array: [array, ([2] * size, backwards), pairs]
    sent, received = one if name[0] == "G" else many, one if name[0] == "S" else many
    for turn, (first, second) in enumerate(zip(many, [*list(many)[2:], *many], strict=False)):
        source = data.values(10 * size, comm.rank, turn)
        ours, theirs = xp.full(10 * size, -1, "int32"), np.full(10 * size, -1, "int32")
        arguments = sent[first](place(source)), received[second](ours), *rooted(name, root)
        call(comm, name, turn % 2, *arguments)
        send, recv = sent[first](source), received[second](theirs)
        dense = recv.copy() if second == "strided" else recv
        getattr(WORLD, name)(send.copy() if first == "strided" else send, dense, *arguments[2:])
        if second == "strided":
            recv[:] = dense
        assert same(ours, theirs), (first, second)


@pytest.mark.any_route
@pytest.mark.parametrize("count", [2, sized(5000, 50)])
def test_overlapping_buffers(comm, count):
    rank, size, total = comm.rank, comm.size, count * comm.size
    own = slice(rank * count, (rank + 1) * count)
    swapped = np.concatenate([data.values(total + 1, peer)[own] for peer in range(size)])
    for shift in (0, 1):
        both = values(total + 1, rank)
        comm.Alltoall(both[:total], both[shift:][:total])
        assert same(both[shift:][:total], swapped)
    both = values(total + 1, rank)[:total]
    comm.Gather(both[own], both, root=size - 1)
    comm.Scatter(both, both[:count], root=size - 1)
    assert same(both[:count], data.values(total, rank)[own])
    comm.Scatterv([both, [count] * size, [0] * size, MPI.INT], both[:count])  # the same to all
    assert same(both[:count], data.values(count, 0))


@pytest.mark.any_route
def test_bad_arguments_leave_the_communicator_usable(comm):
    size, rank = comm.size, comm.rank
    one, many, counts = values(2, rank), zeros(2 * size, "int32"), [2] * size
    for error, words, attempt in [
        (ValueError, "root is", lambda: comm.Scatterv(many, one, size)),
        (ValueError, "use Gatherv", lambda: comm.Gather(one, zeros(size, "int32"), rank)),
        (ValueError, "use Scatterv", lambda: comm.Scatter(many, one[:1], rank)),
        (ValueError, "use Alltoallv", lambda: comm.Alltoall(many, zeros(size, "int32"))),
        (ValueError, "sends itself 8 bytes", lambda: comm.Gatherv(one, [many, 1], rank)),
        (ValueError, "sendbuf holds", lambda: comm.Alltoallv([many, [3] * size], [many, counts])),
        (ValueError, "negative count", lambda: comm.Ialltoallv([many, [-1] * size], many)),
        (ValueError, "needs one for each", lambda: comm.Scatterv([many, [*counts, 0]], one, rank)),
        (BufferError, "read-only", lambda: comm.Alltoall(many, bytes(8 * size))),
    ]:
        with pytest.raises(error, match=words):
            attempt()
    if size > 1:
        with pytest.raises(ValueError, match="only the root"):
            comm.Gather(MPI.IN_PLACE, many, (rank + 1) % size)
        with pytest.raises(ValueError, match="overlapping blocks"):
            comm.Alltoallv(many.copy(), [many, counts, [0] * size, MPI.INT])
    comm.Gather(one, many, root=0)
    assert rank or same(many, data.gathered(data.values, 2, size))


@pytest.mark.any_route
@pytest.mark.mpi(min_size=2)
@pytest.mark.parametrize(
    ("name", "count"), [("Gatherv", 3), ("Scatterv", 3), ("Gatherv", 9000), ("Alltoallv", 9000)]
)
def test_a_send_count_that_its_receiver_does_not_expect(path, name, count):
    with connect(path) as comm:
        set_up_gpu(comm)
        rank, size, root = comm.rank, comm.size, int(name == "Gatherv")
        send, recv = values(count * size + 1, rank), zeros(count * size, "int32", shared=rank == 0)
        sent = [count + (rank == 0 and peer == 1) for peer in range(size)]
        sendbuf = send[: sent[1]] if name == "Gatherv" else [send, sent]
        recvbuf = recv[:count] if name == "Scatterv" else [recv, [count] * size]

        def call_then_barrier():
            getattr(comm, name)(sendbuf, recvbuf, *rooted(name, root))
            comm.Barrier()

        words = f"rank 0 sends {4 * count + 4} bytes to rank 1, which expects {4 * count}"
        with pytest.raises(sdmacoll.MismatchError, match=words):
            call_then_barrier()
        if path in NETWORK_PATHS or (name == "Gatherv" and size > 2):  # others' blocks may come
            assert rank != 1 or not host(recv)[:count].any()
        else:
            assert not host(recv).any() or (name == "Scatterv" and rank != 1)


@pytest.mark.host_memory
@pytest.mark.parametrize("count", [2, 30_000])
@pytest.mark.parametrize("step", [1, 2], ids=["dense", "strided"])
def test_receive_buffers_may_have_room_to_spare(comm, count, step):
    rank, size, room = comm.rank, comm.size, count + 1
    counts = [room - (peer + 1) % 2 for peer in range(size)]

    def receive(name, send, blocks, *root, **spec):
        recv = np.full(blocks * room * step, -1, "int32")[::step]
        getattr(comm, name)(send, [recv, *spec.values()] if spec else recv, *root)
        return recv.reshape(blocks, room).tolist()

    def padded(block):
        return [*block, *[-1] * (room - len(block))]

    whole = values(room * size, rank)
    for root in {0, size - 1}:
        roots = values(room * size, root)
        got = receive("Scatterv", [whole, counts], 1, root)
        assert got == [padded(roots[sum(counts[:rank]) :][: counts[rank]])]
        got = receive("Scatter", whole[: count * size], 1, root)
        assert got == [padded(roots[rank * count :][:count])]
        got = receive("Gatherv", values(counts[rank], rank), size, root, counts=room)
        assert rank != root or got == [padded(values(counts[at], at)) for at in range(size)]
        got = receive("Gather", values(count, rank), size, root)
        assert rank != root or got == [padded(values(count, at)) for at in range(size)]
    got = receive("Allgather", values(count, rank), size)
    assert got == [padded(values(count, at)) for at in range(size)]
    got = receive("Alltoall", whole[: count * size], size)
    assert got == [padded(values(room * size, at)[rank * count :][:count]) for at in range(size)]


@pytest.mark.mpi(min_size=2)
@pytest.mark.parametrize(("count", "room"), [(3, 2), (30_000, 2), (30_000, 29_999)])
def test_too_little_room_in_a_scatter(path, count, room):
    with connect(path) as comm:
        set_up_gpu(comm)
        whole = zeros(count, "int32", shared=True)

        def call_then_barrier():
            comm.Scatter(values(count * comm.size, 0), whole[: room if comm.rank == 1 else count])
            comm.Barrier()

        with pytest.raises(sdmacoll.MismatchError) as caught:
            call_then_barrier()
        assert all(f" {4 * number}" in str(caught.value) for number in (count, room))
        assert comm.rank != 1 or not host(whole).any()
