"""A window's set-up."""

import operator
import weakref
import zlib
from collections.abc import Callable

from mpi4py import MPI

from .._base.bootstrap import Bootstrap
from .._base.errors import Error, MismatchError
from .._core.call.operation import Operation
from .._core.gpu.window import GpuWindow
from .._core.rma.executor import WindowExecutor
from .._core.rma.window import Tally, Window
from .._core.runtime.team import Team, part_bytes
from .._transport.net.connect import fresh_ids, share_window
from .._transport.net.transport import NetTransport
from . import cupy_arrays
from .arrays import ArraySpec
from .connection import Connection
from .queues import Queues, machine_segment
from .rendezvous import rendezvous

MOST_SIGNALS = 1 << 16


def open_window(
    comm: MPI.Intracomm,
    connection: Connection,
    spec: ArraySpec,
    signals: int,
    timeout: float | None,
    tally: Tally,
    gpu_array: Callable[..., object] = cupy_arrays.over,
) -> Window:
    signals = operator.index(signals)
    if not 0 <= signals <= MOST_SIGNALS:
        raise ValueError(
            f"signals is {signals}, but a window has 0 to {MOST_SIGNALS} for each peer; a counter "
            "can be reused, as it only grows"
        )
    if spec.on_gpu and not connection.serves_gpus:
        raise Error(
            "a window in GPU memory needs a communicator that keeps GPU arrays there, which this "
            "one does not; use device='cpu', which GPU arrays can be put into too"
        )
    connection.calls.meet(Operation.NEW_WINDOW)
    with rendezvous(comm, timeout, "a window", connection.as_parent(comm)) as boot:
        lengths = _agree(boot, spec, signals)
        sizes = [length * spec.dtype.itemsize for length in lengths]
        gpu = None
        if spec.on_gpu:
            context = connection.context(boot)
            executor = _share_memory(boot, connection.queues, [0] * boot.size, 0)
            gpu = GpuWindow(boot, executor.team, context, sizes, signals)
            local = gpu_array(gpu.block, spec.shape, spec.dtype)
        else:
            executor = _share_memory(boot, connection.queues, sizes, signals)
            local = spec.over(executor.local_bytes(spec.nbytes))
    executor.team.connection = weakref.ref(connection)
    tally.is_logged = connection.calls.is_logged
    return Window(local, boot.rank, lengths, signals, timeout, tally, executor, gpu)


def _agree(boot: Bootstrap, spec: ArraySpec, signals: int) -> list[int]:
    """Returns the number of elements on each rank."""
    dtype, where = str(spec.dtype), "device='gpu', " * spec.on_gpu
    ours = f"{where}dtype {dtype:.100} and signals={signals}", zlib.crc32(dtype.encode()), spec.size
    kinds, checksums, lengths = zip(*boot.share(ours), strict=True)
    for rank in range(boot.size):
        if (kinds[rank], checksums[rank]) != (kinds[0], checksums[0]):
            raise MismatchError(
                f"ranks disagree on a window: rank 0 asked for {kinds[0]}, but rank {rank} for "
                f"{kinds[rank]}. Only the shape may differ between ranks."
            )
    return list(lengths)


def _share_memory(
    boot: Bootstrap, queues: Queues, sizes: list[int], signals: int
) -> WindowExecutor:
    on_node = len(queues.machine.on_node_ranks())
    parts = [part_bytes(on_node, signals, nbytes) for nbytes in sizes]
    segment = machine_segment(boot, queues.machine, parts, user_visible=True)
    parent = queues.collectives.team.transport
    if isinstance(parent, NetTransport):
        parent.renumber(fresh_ids(boot))
    transport = parent.sibling()
    team = Team("window", queues.machine, transport, segment, signals, exposed=sizes[boot.rank])
    if isinstance(transport, NetTransport):
        share_window(boot, transport)
    return WindowExecutor(team)
