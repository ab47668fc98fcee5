"""What the kernel says of TCP sockets. Importing it does not start MPI."""

from pathlib import Path


def listening_sockets():
    """Those of this network namespace: the address and port of each, by its inode."""
    tables = [Path("/proc/net", name).read_text() for name in ("tcp", "tcp6")]
    rows = [line.split() for table in tables for line in table.splitlines()]
    return {row[9]: (row[1][:-5], int(row[1][-4:], 16)) for row in rows if row[3] == "0A"}
