"""The stream, memory and kernels with which queues are prepared and proven."""

import ctypes
import struct
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass

from .errors import QueueError
from .kernels import kernels
from .runtime import Runtime

SETUP_SECONDS = 10.0

_LINE_BYTES = 128
_PROOF_WORDS = 128
_BLOCKS = 16  # which are dealt over all of a GPU's L2 caches
_PROOF_POLLS = 1 << 30  # ends the kernel even if this process is stopped
AREA_BYTES = 8 * _PROOF_WORDS + _LINE_BYTES
_FAILURES = (
    "the GPU did not start the test kernel",
    "a signal sent by a kernel did not arrive",
    "a copy sent by a kernel did not complete",
    "a copy sent by a kernel delivered wrong data",
    None,
)


def poll(condition: Callable[[], bool], seconds: float) -> bool:
    """Whether `condition` came true in time. The runtime's own waits have no deadline."""
    deadline = time.monotonic() + seconds
    while True:
        late = time.monotonic() > deadline
        if condition():
            return True
        if late:
            return False
        time.sleep(0.0002)


@dataclass(frozen=True)
class Pinned:
    host: int
    device: int


@dataclass(frozen=True)
class ProofArea:
    """AREA_BYTES of uncached memory: words for a pattern from `seed`, and then a counter."""

    address: int
    seed: int


class Scratch:
    """Use it with its device current. It frees nothing before `close`: that waits for kernels."""

    def __init__(self, runtime: Runtime, device: int) -> None:
        self._runtime = runtime
        self._device = device
        self._held = ExitStack()
        # High priority keeps it out of the hardware queues in which most users' kernels wait.
        self.stream = runtime.stream_create(high_priority=True)
        self._held.callback(runtime.stream_destroy, self.stream)
        self._counts = self.pinned(8 * _BLOCKS)

    def uncached(self, nbytes: int) -> int:
        address = self._runtime.allocate(nbytes, uncached=True)
        self._held.callback(self._runtime.free, address)
        return address

    def pinned(self, nbytes: int) -> Pinned:
        address = self._runtime.host_allocate(nbytes)
        self._held.callback(self._runtime.host_free, address)
        ctypes.memset(address, 0, nbytes)
        return Pinned(address, self._runtime.device_pointer(address))

    def finished(self, seconds: float) -> bool:
        return poll(self.idle, seconds)

    def finish(self) -> None:
        if not self.finished(SETUP_SECONDS):
            raise QueueError(
                f"GPU {self._device} did not run a queue's set-up within {SETUP_SECONDS:g} s. "
                "Let its earlier work finish before making a communicator."
            )

    def clear(self, address: int, nbytes: int) -> None:
        self._launch("sdmacoll_clear_words", 1, address, nbytes // 8)
        self.finish()

    def describe(self, ring: int, nbytes: int, rptr: int, wptr: int, doorbell: int) -> int:
        """Return a new Queue in device memory."""
        queue = self.uncached(3 * _LINE_BYTES)
        state, quiets_done = queue + _LINE_BYTES, queue + 2 * _LINE_BYTES
        words = (queue, ring, nbytes, rptr, wptr, doorbell, quiets_done, state)
        self._launch("sdmacoll_describe_queue", 1, *words)
        self.finish()
        return queue

    def own_area(self) -> ProofArea:
        area = ProofArea(self.uncached(AREA_BYTES), 1)
        self.clear(area.address, AREA_BYTES)
        return area

    def warm(self, area: ProofArea) -> None:
        """Have kernels write and read other words there, which caches may then hold."""
        old = ProofArea(area.address, area.seed ^ 1 << 63)
        self._launch(
            "sdmacoll_write_pattern", _BLOCKS, old.address, _PROOF_WORDS, old.seed, _BLOCKS
        )
        self.reads_right(old)

    def reads_right(self, area: ProofArea) -> bool:
        arguments = area.address, _PROOF_WORDS, area.seed, self._counts.device
        self._launch("sdmacoll_read_pattern", _BLOCKS, *arguments)
        self.finish()
        return set((ctypes.c_uint64 * _BLOCKS).from_address(self._counts.host)) == {_PROOF_WORDS}

    def prove(self, queue: int, area: ProofArea, seconds: float) -> str | None:
        """Have a kernel send a signal and the pattern through `queue`. Return what failed."""
        # Fresh memory each time, since a proof that was given up may yet use its own.
        source = self.uncached(8 * _PROOF_WORDS)
        words = self.pinned(2 * _LINE_BYTES)
        abort = ctypes.c_uint64.from_address(words.host)
        passed = ctypes.c_uint64.from_address(words.host + _LINE_BYTES)
        patience = (words.device, _PROOF_POLLS)
        sending = source, area.address, _PROOF_WORDS, area.seed, area.address + 8 * _PROOF_WORDS
        self._launch(
            "sdmacoll_prove_queue", 1, queue, *sending, *patience, words.device + _LINE_BYTES
        )
        try:
            self.finished(seconds)
            stages = passed.value  # now, since ending the kernel may release a blocked copy
        finally:
            abort.value = 1
        self.finished(seconds)
        return _FAILURES[stages]

    def idle(self) -> bool:
        return self._runtime.stream_query(self.stream)

    def close(self) -> None:
        self._held.close()

    def _launch(self, name: str, blocks: int, *words: int) -> None:
        arguments = struct.pack(f"{len(words)}Q", *words)
        self._runtime.launch(kernels(self._device)[name], blocks, 1, self.stream, arguments)
