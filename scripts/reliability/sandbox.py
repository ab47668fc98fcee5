"""Runs a command where all that it leaves behind can be told from other jobs' things."""

import os
import signal
import subprocess
import time
from contextlib import suppress
from pathlib import Path

MARK = "CAMPAIGN_FOLDER"
# It outlives the command, so that its namespaces can be searched.
KEEPER = f"""
mount -t tmpfs tmpfs /dev/shm && mount -t sysfs sysfs /sys && ip link set lo up || exit
{MARK}=$0 TMPDIR=$0/tmp "$@" < /dev/null
echo $? > "$0/ending"; mv "$0/ending" "$0/status"
read for_ever
"""


class Sandbox:
    """Gives the command a /dev/shm, a temporary folder and a network of its own."""

    def __init__(self, folder, command, env):
        self.folder = folder
        (folder / "tmp").mkdir()
        ours = {key: value for key, value in os.environ.items() if not key.startswith("SDMACOLL_")}
        unshare = [
            "unshare",
            "--mount",
            "--ipc",
            "--net",
            *["--map-root-user"] * bool(os.geteuid()),
        ]
        with (folder / "output").open("w") as output:
            self.keeper = subprocess.Popen(
                [*unshare, "sh", "-c", KEEPER, folder, *map(str, command)],
                env=ours | {"PATH": ours["PATH"] + ":/usr/sbin:/sbin"} | env,
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
            )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.keeper.kill()
        self.keeper.communicate()
        while self.processes():
            self.send(signal.SIGKILL)
            time.sleep(0.01)

    def status(self):
        """The command's, or None while it runs."""
        if self.keeper.poll() is not None:
            raise RuntimeError(f"could not make namespaces: {self.output()}")
        with suppress(FileNotFoundError):
            return int((self.folder / "status").read_text())

    def output(self):
        return (self.folder / "output").read_text(errors="replace")

    def processes(self):
        """The command and its descendants, with their command lines."""
        mark, found = f"{MARK}={self.folder}".encode(), {}
        for process in Path("/proc").glob("[0-9]*"):
            with suppress(OSError):
                if mark in (process / "environ").read_bytes().split(b"\0"):
                    found[int(process.name)] = (process / "cmdline").read_text().replace("\0", " ")
        return found

    def send(self, number, program=""):
        for pid, line in self.processes().items():
            with suppress(ProcessLookupError):
                if line.startswith(program):
                    os.kill(pid, number)

    def leftovers(self, grace):
        """`grace` is the seconds that killed processes get to go."""
        end = time.monotonic() + grace
        while (found := self._processes_and_sockets()) and time.monotonic() < end:
            time.sleep(0.05)
        shared = os.listdir(f"/proc/{self.keeper.pid}/root/dev/shm")
        found += [f"file /dev/shm/{name}" for name in shared]
        return found + [f"file $TMPDIR/{name}" for name in os.listdir(self.folder / "tmp")]

    def _processes_and_sockets(self):
        """Memory files and test hosts' namespaces last only while some process holds them."""
        found = [f"process {line}" for line in self.processes().values()]
        for table, inode in [("unix", 6), ("tcp", 9), ("udp", 9)]:
            rows = Path(f"/proc/{self.keeper.pid}/net/{table}").read_text().splitlines()[1:]
            found += [f"socket {table} {row}" for row in rows if row.split()[inode] != "0"]
        return found
