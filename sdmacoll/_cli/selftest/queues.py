"""The stages that only SDMA hardware can pass. They drive that engine, whatever a Comm chooses."""

import struct
from functools import partial

import numpy as np
from mpi4py import MPI

from ..._gpu.hardware import RING_BYTES, HardwareEngine
from ..._gpu.scratch import poll
from .. import gpu_bytes
from .fixture import ROW, WORDS, Fixture, agree, pattern, together
from .runner import Skipped

_WAIT_SECONDS = 2.5  # within the stage's deadline, so that the kernel can say how far it came
_POLLS = 1 << 30
_READERS = 32  # blocks, which are dealt over all of a GPU's L2 caches
_SMALL = 512  # words
_TURNS = 3
_PROBLEMS = (
    "the kernel did not start",
    "the engine stopped taking packets from the ring",
    "the signal from rank {} did not arrive",
    "the signal from rank {} arrived, but the kernel then read wrong data",
    None,
)


def _engine(fixture: Fixture) -> HardwareEngine:
    if fixture.gpu.runtime.vendor != "amd":
        raise Skipped("only AMD GPUs have SDMA queues that a kernel can ring")
    engine: HardwareEngine = together(partial(HardwareEngine.of, fixture.gpu.ordinal))
    return engine


def create(fixture: Fixture) -> str:
    engine, buses = _engine(fixture), dict.fromkeys(fixture.buses())
    engines = together(lambda: [engine.try_queue(bus).engine for bus in buses])
    where = "of its own choice" if None in engines else engines
    return f"the driver gave a queue to each of {len(buses)} GPU(s), on SDMA engines {where}"


def ring_doorbells(fixture: Fixture) -> str:
    engine, buses = _engine(fixture), dict.fromkeys(fixture.buses())
    together(lambda: [engine.queue_to(bus) for bus in buses])
    offsets = ", ".join(f"{engine.driver_queues[bus].doorbell_offset:#x}" for bus in buses)
    return f"a kernel rang doorbells {offsets}, and each engine signalled and copied"


def deliver(fixture: Fixture) -> str:
    for _ in range(_TURNS):
        for distance in range(fixture.size):
            _pass_on(fixture, distance, _SMALL, _SMALL)
    gpus = len(set(fixture.buses()))
    reach = f"between all of {gpus} GPUs" if gpus > 1 else "within one GPU only"
    return f"kernels sent and checked changing data {reach}, {_TURNS} times"


def wrap(fixture: Fixture) -> str:
    _pass_on(fixture, 1, WORDS, 1)
    return f"all of {WORDS} copies arrived through a ring of {RING_BYTES // 32} slots"


def read_after_warming(fixture: Fixture) -> str:
    """Each turn's reading leaves in the caches what the next turn must replace."""
    for _ in range(1 + _TURNS):
        seed = _pass_on(fixture, 1, _SMALL, _SMALL)
        _read_everywhere(fixture, fixture.areas[fixture.rank], seed, "uncached memory")
    array = gpu_bytes.ordinary(8 * _SMALL)
    for turn in range(1 + _TURNS):
        root, seed = turn % fixture.size, fixture.seeds()[0]
        if fixture.rank == root:
            array.set(pattern(seed, _SMALL))
        fixture.comm.Bcast(array, root)
        _read_everywhere(fixture, array.address, seed, "an ordinary array after Bcast")
    return f"{_READERS} blocks read new data where they had read old: direct, and through staging"


def _pass_on(fixture: Fixture, distance: int, words: int, each: int) -> int:
    """Collective: send new words round the ranks, `each` in a packet. Returns the seed received."""
    engine, seeds = _engine(fixture), fixture.seeds()
    peer, sender = (
        (fixture.rank + distance) % fixture.size,
        (fixture.rank - distance) % fixture.size,
    )
    queue, here, there = (
        engine.queue_to(fixture.buses()[peer]),
        fixture.areas[fixture.rank],
        fixture.areas[peer],
    )
    source = gpu_bytes.ordinary(8 * words)
    source.set(pattern(seeds[fixture.rank], words))
    fixture.signals[sender] += 1
    pinned = fixture.gpu.take_pinned(2 * ROW)
    fixture.kept += [source, pinned]
    abort, reached = np.asarray(pinned.block)[: 2 * ROW].view(np.uint64).reshape(2, -1)
    sending = queue, there, source.address, words, each, there + 8 * WORDS + ROW * fixture.rank
    receiving = here, seeds[sender], here + 8 * WORDS + ROW * sender, fixture.signals[sender]
    watching = pinned.for_kernels, _POLLS, pinned.for_kernels + ROW
    MPI.COMM_WORLD.Barrier()
    stream = _launch(fixture, "sdmacoll_selftest_pass_on", 1, *sending, *receiving, *watching)
    poll(lambda: fixture.gpu.runtime.stream_query(stream), _WAIT_SECONDS * fixture.patience)
    problem = _PROBLEMS[int(reached[0])]
    abort[0] = 1
    agree(problem and f"rank {fixture.rank}: {problem.format(sender)}")
    _finish(fixture, stream)
    return seeds[sender]


def _read_everywhere(fixture: Fixture, address: int, seed: int, what: str) -> None:
    counts = gpu_bytes.shared(8 * _READERS)
    counts.set(np.zeros(_READERS, np.uint64))
    arguments = address, _SMALL, seed, counts.address
    _finish(fixture, _launch(fixture, "sdmacoll_read_pattern", _READERS, *arguments))
    stale = np.count_nonzero(counts.get().view(np.uint64) != _SMALL)
    agree(
        f"rank {fixture.rank}: {stale} of {_READERS} blocks read old data in {what}" * bool(stale)
    )


def _launch(fixture: Fixture, name: str, blocks: int, *words: int) -> int:
    stream, arguments = fixture.gpu.take_stream(), struct.pack(f"{len(words)}Q", *words)
    fixture.gpu.runtime.launch(fixture.gpu.kernels[name], blocks, 1, stream, arguments)
    return stream


def _finish(fixture: Fixture, stream: int) -> None:
    fixture.gpu.runtime.stream_synchronize(stream)
    fixture.gpu.spare_streams.append(stream)
