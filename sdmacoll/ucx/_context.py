"""One UCX worker and its settings, from which listeners and endpoints are made."""

import asyncio
import errno
import operator
import os
import weakref
from collections.abc import Mapping
from typing import Any, SupportsIndex

from .._base import settings
from .._ucx import abi
from .._ucx.options import unless_in_environment
from . import _worker_address
from ._addresses import check_port, resolve, resolve_aside
from ._connection import UNREAD_BYTES, Connection
from ._driver import MODES, Driver
from ._endpoint import Endpoint
from ._listener import Acceptor, Handler, Listener
from ._mailbox import TagProbeResult, redeem
from ._window import RENDEZVOUS_BYTES
from ._worker import Worker
from ._worker_address import UCXAddress
from .exceptions import UCXInvalidParamError, UCXUnreachableError

_DEFAULTS = {
    # Without it, connections that detect failure cannot use shared memory.
    "MM_ERROR_HANDLING": "y",
    # Longer messages wait at the sender, so none takes memory here before its length is checked.
    "RNDV_THRESH": str(RENDEZVOUS_BYTES),
    # A server that restarts can have its port back at once.
    "TCP_CM_REUSEADDR": "y",
    # Other users of our group could attach its segments.
    "TLS": "^sysv",
}
_CONNECT_SECONDS = 5.0
_TRANSPORT_HINT = "UCX_TLS and UCX_NET_DEVICES leave the two sides a transport"


def with_defaults(
    options: Mapping[str, object] | None, env_takes_precedence: bool = False
) -> dict[str, str]:
    given = {name.removeprefix("UCX_"): str(value) for name, value in (options or {}).items()}
    if env_takes_precedence:
        given = unless_in_environment(given)
    return unless_in_environment(_DEFAULTS) | given


class ApplicationContext:
    """Serves one event loop at a time, and ends with its last listener, endpoint and reference.

    `enable_delayed_submission`, `enable_python_future` and `endpoint_error_handling` are accepted
    for programs written for ucxx, and have no effect: failures are always detected.
    """

    def __init__(
        self,
        config_dict: Mapping[str, object] | None = None,
        progress_mode: str | None = None,
        enable_delayed_submission: bool | None = None,
        enable_python_future: bool | None = None,
        connect_timeout: float | None = None,
        *,
        max_message_size: int | None = None,
        max_unread: int | None = None,
    ) -> None:
        self.progress_mode = progress_mode or os.environ.get("UCXPY_PROGRESS_MODE") or "thread"
        if self.progress_mode not in MODES:
            raise ValueError(
                f"progress_mode must be one of {', '.join(MODES)}, not {self.progress_mode!r}"
            )
        if max_message_size is None:
            max_message_size = settings.MAX_MESSAGE.get()
        self._limit = _bytes("max_message_size", max_message_size)
        self._max_unread = _bytes("max_unread", UNREAD_BYTES if max_unread is None else max_unread)
        self.connect_timeout = (
            _default_timeout()
            if connect_timeout is None
            else settings.check_timeout(connect_timeout)
        )
        try:
            self._driver = Driver(with_defaults(config_dict), self.progress_mode)
        except ValueError as error:
            raise UCXInvalidParamError(str(error)) from None
        self.worker = Worker(
            self._driver,
            self._limit,
            _flag(enable_delayed_submission, "UCXPY_ENABLE_DELAYED_SUBMISSION"),
            _flag(enable_python_future, "UCXPY_ENABLE_PYTHON_FUTURE"),
        )
        weakref.finalize(self, self._driver.release).atexit = False

    @property
    def config(self) -> dict[str, str]:
        return dict(self._driver.context.config)

    @property
    def ucp_context_info(self) -> str:
        return self._driver.context.info()

    @property
    def ucp_worker_info(self) -> str:
        return self.worker.info

    @property
    def ucp_worker(self) -> int:
        """UCX's ucp_worker_h."""
        return self.worker.handle

    @property
    def worker_address(self) -> UCXAddress:
        return self.worker.address

    def create_listener(
        self,
        callback_func: Handler,
        port: int | None = 0,
        endpoint_error_handling: bool = True,
        connect_timeout: float | None = None,
        *,
        host: str | None = None,
        remote_memory: bool = False,
    ) -> Listener:
        """Call `callback_func(endpoint)` for each client. By default on every IPv4 interface."""
        if not callable(callback_func):
            raise TypeError(f"callback_func must be a function, not {callback_func!r}")
        ip = "0.0.0.0" if host is None else resolve(host)
        port = check_port(0 if port is None else port, 0)
        timeout = _seconds(connect_timeout, self.connect_timeout)
        self._driver.enter()

        def wrap(connection: Connection) -> Endpoint:
            return Endpoint(self, connection, self._limit, remote_memory)

        return Listener(
            Acceptor(self._driver, ip, port, timeout, self._max_unread, wrap, callback_func)
        )

    async def create_endpoint(
        self,
        ip_address: str,
        port: int,
        endpoint_error_handling: bool = True,
        connect_timeout: float | None = None,
        *,
        remote_memory: bool = False,
    ) -> Endpoint:
        """Connect to a listener, by its host's name or address."""
        port = check_port(port, 1)
        timeout = _seconds(connect_timeout, self.connect_timeout)
        ip = await resolve_aside(ip_address)
        peer = f"{ip_address} port {port}"
        self._driver.attach()
        try:
            connection = Connection(
                self._driver, self._driver.worker.dial(ip, port), peer, self._max_unread
            )
            await connection.greet(False, timeout)
        except (abi.UcxError, ConnectionResetError) as error:
            raise UCXUnreachableError(
                errno.ECONNREFUSED,
                f"cannot connect to {peer}: {error}. Check that a listener is there, and that "
                + _TRANSPORT_HINT,
            ) from None
        return Endpoint(self, connection, self._limit, remote_memory)

    async def create_endpoint_from_worker_address(
        self, address: Any, endpoint_error_handling: bool = True
    ) -> Endpoint:
        """Connect to a context that need not listen. Messages need `force_tag`."""
        address = _worker_address.from_buffer(address)
        self._driver.attach()
        try:
            endpoint = self._driver.worker.connect(bytes(address), True)
        except abi.UcxError as error:
            raise UCXUnreachableError(
                errno.ECONNREFUSED,
                f"cannot connect to the worker: {error}. Check that its context is still open, "
                f"and that {_TRANSPORT_HINT}",
            ) from None
        connection = Connection(self._driver, endpoint, "a worker", self._max_unread)
        connection.depend_on(_worker_address.lifeline_of(address))
        return Endpoint(self, connection, self._limit, False)

    def continuous_ucx_progress(self, event_loop: asyncio.AbstractEventLoop | None = None) -> None:
        """Serve `event_loop` once it runs, or else the running loop, without awaiting first use."""
        if not isinstance(event_loop, asyncio.AbstractEventLoop | None):
            raise TypeError(f"event_loop must be an asyncio loop or None, not {event_loop!r}")
        if event_loop is None or event_loop is asyncio._get_running_loop():
            self._driver.enter()
        else:
            event_loop.call_soon_threadsafe(self._driver.attach)

    async def recv(self, buffer: Any, tag: SupportsIndex) -> Any:
        """Receive what any peer sent with `force_tag`. It returns what `Endpoint.recv` does."""
        return await self.worker.recv(buffer, tag)

    def tag_probe(self, tag: SupportsIndex, remove: bool = False) -> TagProbeResult:
        """Look for what any peer sent with `force_tag`, without waiting."""
        return self.worker.tag_probe(tag, remove)

    async def recv_with_handle(self, buffer: Any, probe_result: TagProbeResult) -> int:
        """Receive the message that `tag_probe` has removed, and return its length."""
        return await redeem(buffer, probe_result)


def _bytes(name: str, value: int) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be a whole number of bytes, not {value!r}") from None
    if number < 0:
        raise ValueError(f"{name} must be 0 or more bytes, not {number}")
    return number


def _flag(given: bool | None, variable: str) -> bool:
    return os.environ.get(variable, "0") != "0" if given is None else bool(given)


def _default_timeout() -> float:
    text = os.environ.get("UCXPY_CONNECT_TIMEOUT")
    try:
        return settings.check_timeout(float(text)) if text else _CONNECT_SECONDS
    except ValueError:
        raise ValueError(f"UCXPY_CONNECT_TIMEOUT must be 0 or more seconds, not {text!r}") from None


def _seconds(timeout: float | None, default: float) -> float:
    return default if timeout is None else settings.check_timeout(timeout)
