"""Accepts clients, greets them, and hands each to the user's callback."""

import asyncio
import errno
import inspect
import logging
import weakref
from collections.abc import Callable

from .._ucx import abi, worker
from ._connection import Connection
from ._driver import Driver, PendingRequest
from ._endpoint import Endpoint
from ._silent import drop_silent_clients
from .exceptions import UCXBusyError

Handler = Callable[[Endpoint], object]

_log = logging.getLogger("sdmacoll.ucx")
_SHORTEST_SWEEP_SECONDS = 0.1


class Acceptor:
    def __init__(
        self,
        driver: Driver,
        ip: str,
        port: int,
        timeout: float,
        max_unread: int,
        wrap: Callable[[Connection], Endpoint],
        handler: Handler,
    ) -> None:
        try:
            self._listener = worker.Listener(driver.worker, ip, port)
        except abi.UcxError as error:
            if error.status == abi.BUSY:
                message = f"port {port} is in use on {ip}; choose another, or 0 for any free one"
                raise UCXBusyError(errno.EADDRINUSE, message) from None
            raise OSError(
                f"{error}. Is that this machine's address, and a port you may use?"
            ) from None
        self.ip, self.port, self.in_use = ip, self._listener.port, True
        self._driver, self._timeout, self._wrap, self._handler = driver, timeout, wrap, handler
        self.active_clients, self._max_unread = 0, max_unread
        self._watch: PendingRequest | None = None
        self._timer: asyncio.TimerHandle | None = None
        driver.members.add(self)
        driver.on_attach.add(self._start)
        if driver.loop and driver.loop.is_running():
            self._start()

    def __str__(self) -> str:
        return f"the listener on port {self.port}"

    def _start(self) -> None:
        if self.in_use:
            self._sweep_later()
            if not (self._watch and self._watch.request_id):
                self._accept()

    def _accept(self, _: PendingRequest | None = None) -> None:
        while self.in_use and self._driver.loop and not self._driver.loop.is_closed():
            try:
                endpoint = self._listener.accept()
            except abi.UcxError as error:
                _log.info("%s lost a client: %s", self, error)
                continue
            if endpoint:
                peer = f"a client of port {self.port}"
                connection = Connection(self._driver, endpoint, peer, self._max_unread)
                self.active_clients += 1
                self._driver.spawn(self._serve(connection)).add_done_callback(self._served)
                continue
            completion = self._driver.requests.watch_clients(self._listener)
            self._watch = self._driver.track(completion, self._accept)
            if self._watch.request_id:
                return

    async def _serve(self, connection: Connection) -> None:
        try:
            await connection.greet(True, self._timeout)
        except OSError as error:
            _log.info("%s dropped a client: %s", self, error)
            return
        try:
            outcome = self._handler(self._wrap(connection))
            if inspect.isawaitable(outcome):
                await outcome
        except Exception as error:
            ordinary = isinstance(error, ConnectionError) and connection.has_raised
            level = logging.INFO if ordinary else logging.ERROR
            _log.log(level, "the callback of %s failed", self, exc_info=True)
            connection.close()

    def _served(self, _: object) -> None:
        self.active_clients -= 1

    def _sweep_later(self) -> None:
        if self._timer:
            self._timer.cancel()
        delay = max(self._timeout, _SHORTEST_SWEEP_SECONDS)
        self._timer = asyncio.get_running_loop().call_later(delay, self._sweep)

    def _sweep(self) -> None:
        drop_silent_clients(self.ip, self.port, self._timeout)
        self._sweep_later()

    def close(self) -> None:
        self._driver.check_owner()
        self.in_use = False
        self._driver.members.discard(self)
        self._driver.on_attach -= {self._start, self.close}
        if self._timer:
            self._timer.cancel()
        if self._watch:
            self._driver.withdraw(self._watch)
        self._listener.close()

    abort = close

    def dropped(self) -> None:
        if self.in_use:
            self.in_use = False
            self._driver.from_finalizer(self.close)


class Listener:
    """Listens until it is closed or dropped. Connections that it has accepted go on."""

    def __init__(self, acceptor: Acceptor) -> None:
        self._acceptor = acceptor
        weakref.finalize(self, acceptor.dropped).atexit = False

    @property
    def ip(self) -> str:
        return self._acceptor.ip

    @property
    def port(self) -> int:
        return self._acceptor.port

    @property
    def active_clients(self) -> int:
        """How many clients are being greeted, or have a callback that has not returned."""
        return self._acceptor.active_clients

    @property
    def closed(self) -> bool:
        return not self._acceptor.in_use

    def close(self) -> None:
        self._acceptor.close()
