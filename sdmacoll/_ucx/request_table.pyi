from typing import TypeAlias

from .worker import Endpoint, Listener, Worker

# A request id, a status and a length. Id 0 means that the operation has ended already.
Completion: TypeAlias = tuple[int, int, int]

class RequestTable:
    def __init__(self, worker: Worker) -> None: ...
    def send(self, endpoint: Endpoint, data: memoryview, tag: int | None) -> Completion:
        """Without a tag, send on the stream."""
    def send_with_receipt(self, endpoint: Endpoint, data: bytes, tag: int) -> Completion:
        """It ends only once the peer has received the message."""
    def probe(self, tag: int) -> int | None:
        """The length of the next message, if one has arrived."""
    def receive(self, data: memoryview | None, tag: int) -> Completion:
        """A message that does not fit (none fits None) stays, and gives TOO_LONG and its length."""
    def discard(self, tag: int) -> None: ...
    def receive_stream(self, endpoint: Endpoint, data: bytearray) -> Completion:
        """Fill `data`. Only closing the endpoint cancels it."""
    def watch_failure(self, endpoint: Endpoint) -> Completion: ...
    def watch_clients(self, listener: Listener) -> Completion: ...
    def flush(self, endpoint: Endpoint) -> Completion: ...
    def close(self, endpoint: Endpoint, force: bool) -> Completion: ...
    def withdraw(self, request_id: int, abandon: bool = False) -> bool:
        """Forget an operation that UCX has not started, or with `abandon` any that is left."""
    def turn(self) -> list[Completion] | None:
        """Progress, and return what has ended. None means that nothing happened."""
    def arm(self) -> bool:
        """Whether it is safe to sleep on the worker's descriptor."""
    def jammed(self) -> bool:
        """Whether UCX keeps refusing to be armed, with no transfer under way.

        It does so for good, once a peer has died with its shared-memory queue full.
        """
    def serve(self, bell: int, nap_milliseconds: int) -> bool:
        """Progress and sleep without the GIL until something ends (True) or `bell` is readable."""
