"""One UCX worker and its settings, from which listeners and endpoints are made."""

import asyncio
import errno
import operator
import os
import weakref
from collections.abc import Mapping

from .._base import settings
from .._ucx import abi
from ._addresses import check_port, resolve, resolve_aside
from ._connection import Connection
from ._driver import MODES, Driver
from ._endpoint import Endpoint
from ._listener import Acceptor, Handler, Listener

_DEFAULTS = {
    # Without it, connections that detect failure cannot use shared memory.
    "MM_ERROR_HANDLING": "y",
    # Longer messages wait at the sender, so none takes memory here before its length is checked.
    "RNDV_THRESH": "8192",
    # A server that restarts can have its port back at once.
    "TCP_CM_REUSEADDR": "y",
    # Other users of our group could attach its segments.
    "TLS": "^sysv",
}
_CONNECT_SECONDS = 5.0


def with_defaults(
    options: Mapping[str, object] | None, env_takes_precedence: bool = False
) -> dict[str, str]:
    def variable(name: str) -> str | None:
        return os.environ.get(f"SDMACOLL_UCX_{name}") or os.environ.get(f"UCX_{name}")

    merged = {name: variable(name) or value for name, value in _DEFAULTS.items()}
    for name, value in (options or {}).items():
        name = name.removeprefix("UCX_")
        merged[name] = (env_takes_precedence and variable(name)) or str(value)
    return merged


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
    ) -> None:
        self.progress_mode = progress_mode or os.environ.get("UCXPY_PROGRESS_MODE") or "thread"
        if self.progress_mode not in MODES:
            raise ValueError(
                f"progress_mode must be one of {', '.join(MODES)}, not {self.progress_mode!r}"
            )
        if max_message_size is None:
            max_message_size = settings.MAX_MESSAGE.get()
        self._limit = operator.index(max_message_size)
        if self._limit < 0:
            raise ValueError(f"max_message_size must be 0 or more bytes, not {max_message_size}")
        self._timeout = _seconds(connect_timeout, _CONNECT_SECONDS)
        self._driver = Driver(with_defaults(config_dict), self.progress_mode)
        weakref.finalize(self, self._driver.release).atexit = False

    @property
    def config(self) -> dict[str, str]:
        return dict(self._driver.context.config)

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
        timeout = _seconds(connect_timeout, self._timeout)
        self._driver.check_owner()
        if asyncio._get_running_loop():
            self._driver.attach()

        def wrap(connection: Connection) -> Endpoint:
            return Endpoint(self, connection, self._limit, remote_memory)

        return Listener(Acceptor(self._driver, ip, port, timeout, wrap, callback_func))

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
        timeout = _seconds(connect_timeout, self._timeout)
        ip = await resolve_aside(ip_address)
        peer = f"{ip_address} port {port}"
        self._driver.attach()
        try:
            connection = Connection(self._driver, self._driver.worker.dial(ip, port), peer)
            await connection.greet(False, timeout)
        except (abi.UcxError, ConnectionResetError) as error:
            raise ConnectionRefusedError(
                errno.ECONNREFUSED,
                f"cannot connect to {peer}: {error}. Check that a listener is there, and that "
                "UCX_TLS and UCX_NET_DEVICES leave the two sides a transport",
            ) from None
        return Endpoint(self, connection, self._limit, remote_memory)


def _seconds(timeout: float | None, default: float) -> float:
    return default if timeout is None else settings.check_timeout(timeout)
