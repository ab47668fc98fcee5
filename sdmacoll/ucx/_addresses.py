"""Host names, ports and this machine's addresses."""

import asyncio
import fcntl
import ipaddress
import operator
import os
import socket
import struct
from collections.abc import Sequence
from pathlib import Path
from typing import Any

_SIOCGIFFLAGS, _SIOCGIFADDR, _IFF_RUNNING = 0x8913, 0x8915, 0x40


def get_address(ifname: str | None = None, use_ipv6: bool = False) -> str:
    """The address of `ifname`. By default, of the first running interface; loopback comes last."""
    names = [name for _, name in socket.if_nameindex()]
    ifname = ifname or os.environ.get("UCXPY_IFNAME")
    if ifname and ifname not in names:
        raise ValueError(f"there is no interface {ifname!r}; choose from {', '.join(names)}")
    ranked = sorted(names, key=lambda name: (name == "lo", not name.startswith(("ib", "e"))))
    for name in [ifname] if ifname else filter(_is_running, ranked):
        if address := _ipv6(name) if use_ipv6 else _ipv4(name):
            return address
    raise OSError(
        f"there is no IPv{6 if use_ipv6 else 4} address on {ifname or 'any running interface'}; "
        f"the interfaces are {', '.join(names)}"
    )


def _ask(request: int, name: str) -> bytes:
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        return fcntl.ioctl(probe, request, struct.pack("40s", name.encode()))[16:]


def _is_running(name: str) -> bool:
    return bool(struct.unpack_from("H", _ask(_SIOCGIFFLAGS, name))[0] & _IFF_RUNNING)


def _ipv4(name: str) -> str | None:
    try:
        return socket.inet_ntoa(_ask(_SIOCGIFADDR, name)[4:8])
    except OSError:
        return None


def _ipv6(name: str) -> str | None:
    table = Path("/proc/net/if_inet6")
    for row in map(str.split, table.read_text().splitlines() if table.exists() else []):
        address = ipaddress.IPv6Address(int(row[0], 16))
        if row[-1] == name and not address.is_link_local:
            return str(address)
    return None


def check_port(port: int, lowest: int) -> int:
    try:
        number = operator.index(port)
    except TypeError:
        raise TypeError(f"port must be an integer, not {port!r}") from None
    if not lowest <= number <= 65535:
        raise ValueError(f"port must be from {lowest} to 65535, not {number}")
    return number


def resolve(host: str, flags: int = 0) -> str:
    """An address of `host`, IPv4 if it has one, as a listener's default is."""
    if not isinstance(host, str):
        raise TypeError(f"a host is a name or an address as a string, not {host!r}")
    try:
        if "\0" in host:  # at which the C library would stop reading
            raise UnicodeError("it holds a null character")
        found: Sequence[Any] = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM, flags=flags)
    except socket.gaierror as error:
        raise socket.gaierror(error.errno, f"cannot resolve {host!r}: {error.strerror}") from None
    except UnicodeError as error:
        raise socket.gaierror(socket.EAI_NONAME, f"cannot resolve {host!r}: {error}") from None
    address = min(found, key=lambda entry: entry[0] != socket.AF_INET)[4]
    return socket.getnameinfo(address, socket.NI_NUMERICHOST | socket.NI_NUMERICSERV)[0]


async def resolve_aside(host: str) -> str:
    """A name server may be slow, so names are looked up off the event loop."""
    try:
        return resolve(host, socket.AI_NUMERICHOST)
    except socket.gaierror:
        return await asyncio.to_thread(resolve, host)
