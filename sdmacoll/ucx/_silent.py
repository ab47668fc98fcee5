"""Drops TCP clients that never ask for a UCX connection, which UCX would keep for ever."""

import os
import socket
import stat
import struct
from contextlib import suppress

# Of Linux's tcp_info: the state, milliseconds since data was sent, and data segments sent.
_TCP_INFO = struct.Struct("B43xI108xI")
_ESTABLISHED = 1


def drop_silent_clients(ip: str, port: int, seconds: float) -> None:
    """Shut down the listener's sockets that have had no answer from us in `seconds`."""
    with suppress(OSError):  # out of descriptors: a later sweep tries again
        for descriptor in map(int, os.listdir("/proc/self/fd")):
            with suppress(OSError, struct.error):
                if stat.S_ISSOCK(os.fstat(descriptor).st_mode):
                    _drop_if_silent(descriptor, ip, port, seconds)


def _drop_if_silent(descriptor: int, ip: str, port: int, seconds: float) -> None:
    # A duplicate, since UCX's thread may close the descriptor at any moment. SOCK_NONBLOCK keeps
    # Python from applying its default timeout, which would change the mode of others' sockets.
    kind = socket.SOCK_STREAM | socket.SOCK_NONBLOCK
    with socket.fromfd(descriptor, socket.AF_INET6, kind) as client:
        info = client.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size)
        state, milliseconds, segments = _TCP_INFO.unpack(info)
        if state == _ESTABLISHED and not segments and milliseconds >= 1000 * seconds:
            address = client.getsockname()
            wildcard = ip == "::" or (ip == "0.0.0.0" and ":" not in address[0])
            if address[1] == port and (wildcard or address[0] == ip):
                client.shutdown(socket.SHUT_RDWR)
