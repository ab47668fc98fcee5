"""The stream, memory and kernels with which an engine prepares and proves its queues."""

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
_PROOF_POLLS = 1 << 30  # ends the kernel even if this process is stopped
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


class Scratch:
    """Use it with its device current. It frees nothing before `close`: that waits for kernels."""

    def __init__(self, runtime: Runtime, device: int) -> None:
        self._runtime = runtime
        self._device = device
        self._held = ExitStack()
        self._streams: list[int] = []
        # High priority keeps it out of the hardware queues in which users' kernels wait.
        self.stream = self.new_stream(high_priority=True)

    def new_stream(self, high_priority: bool = False) -> int:
        stream = self._runtime.stream_create(high_priority)
        self._held.callback(self._runtime.stream_destroy, stream)
        self._streams.append(stream)
        return stream

    def uncached(self, nbytes: int) -> int:
        address = self._runtime.allocate(nbytes, uncached=True)
        self._held.callback(self._runtime.free, address)
        return address

    def pinned(self, nbytes: int) -> Pinned:
        address = self._runtime.host_allocate(nbytes)
        self._held.callback(self._runtime.host_free, address)
        ctypes.memset(address, 0, nbytes)
        return Pinned(address, self._runtime.device_pointer(address))

    def finished(self, stream: int, seconds: float) -> bool:
        return poll(lambda: self._runtime.stream_query(stream), seconds)

    def finish(self) -> None:
        if not self.finished(self.stream, SETUP_SECONDS):
            raise QueueError(
                f"GPU {self._device} did not run a queue's set-up within {SETUP_SECONDS:g} s. "
                "Let its earlier work finish before making a communicator."
            )

    def clear(self, address: int, nbytes: int) -> None:
        self._launch("sdmacoll_clear_words", self.stream, address, nbytes // 8)
        self.finish()

    def describe(
        self, ring: int, nbytes: int, rptr: int, wptr: int, doorbell: int, quiets_done: int = 0
    ) -> int:
        """Return a new Queue in device memory. Without `quiets_done`, that word lies there too."""
        queue = self.uncached(3 * _LINE_BYTES)
        state = queue + _LINE_BYTES
        quiets_done = quiets_done or state + _LINE_BYTES
        words = (queue, ring, nbytes, rptr, wptr, doorbell, quiets_done, state)
        self._launch("sdmacoll_describe_queue", self.stream, *words)
        self.finish()
        return queue

    def prove(self, queue: int, counter: int, stream: int, seconds: float) -> str | None:
        """Have a kernel wait for a signal and a copy through `queue`. Return what failed."""
        # Fresh memory each time, since a proof that was given up may yet write to its own.
        scratch = self.uncached(2 * 8 * _PROOF_WORDS)
        words = self.pinned(2 * _LINE_BYTES)
        abort = ctypes.c_uint64.from_address(words.host)
        passed = ctypes.c_uint64.from_address(words.host + _LINE_BYTES)
        patience = (words.device, _PROOF_POLLS)
        arguments = (queue, scratch, _PROOF_WORDS, counter, *patience, words.device + _LINE_BYTES)
        self._launch("sdmacoll_prove_queue", stream, *arguments)
        try:
            self.finished(stream, seconds)
            stages = passed.value  # now, since ending the kernel may release a blocked copy
        finally:
            abort.value = 1
        self.finished(stream, seconds)
        return _FAILURES[stages]

    def idle(self) -> bool:
        return all(self._runtime.stream_query(stream) for stream in self._streams)

    def close(self) -> None:
        self._held.close()

    def _launch(self, name: str, stream: int, *words: int) -> None:
        arguments = struct.pack(f"{len(words)}Q", *words)
        self._runtime.launch(kernels(self._device)[name], 1, 1, stream, arguments)
