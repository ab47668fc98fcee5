"""Starts MPI jobs, each with a deadline."""

import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
JOBS = ROOT / "tests" / "jobs"
HOSTS = ROOT / "scripts" / "hosts"
OPEN_MPI = Path(sys.prefix) / "openmpi"  # where scripts/setup puts it
SITES = Path(sys.prefix) / "sites"  # what scripts/sites installs
MPIS = ["mpich", pytest.param("openmpi", marks=pytest.mark.full)]
OPEN_MPI_LIBRARY = {"MPI4PY_LIBMPI": str(OPEN_MPI / "lib" / "libmpi.so.40")}
# MPI then loads UCX 1.22 in place of its own 1.20, and sdmacoll uses what MPI has loaded.
NEWER_UCX = {"LD_LIBRARY_PATH": str(Path(sys.prefix) / "ucx-1.22" / "libucx" / "lib")}
TWO_MACHINES = {"MPIR_CVAR_NUM_CLIQUES": "2"}  # MPICH then treats the ranks as on two machines
BY_MPI = TWO_MACHINES | {"SDMACOLL_NETWORK": "mpi"}
# Hides a rank's death from the launcher for a while.
LINGERING_SHELL = ["sh", "-c", '"$@"; status=$?; sleep 1.5; exit $status', "sh"]


def run(command, *, deadline=60, env=None, cwd=ROOT):
    """Returns the finished process, with both streams in `stdout`."""
    ours = {name: value for name, value in os.environ.items() if not name.startswith("SDMACOLL_")}
    with subprocess.Popen(
        list(map(str, command)),
        cwd=cwd,
        env=ours | {"OPENBLAS_NUM_THREADS": "1", "PYTHONFAULTHANDLER": "1"} | (env or {}),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    ) as process:
        try:
            output = process.communicate(timeout=deadline)[0]
        except BaseException as error:
            process.send_signal(signal.SIGTERM)  # a launcher passes it on to its ranks
            try:
                output = process.communicate(timeout=10)[0]
            finally:
                process.kill()
            raise AssertionError(f"{command} did not end in {deadline} s:\n{output}") from error
    return subprocess.CompletedProcess(command, process.returncode, output)


def launcher(ranks, mpi="mpich", hosts=None, interleave=False, python=sys.executable):
    """The command that starts the ranks, and the variables that it needs."""
    if mpi == "openmpi":
        command = [OPEN_MPI / "bin" / "mpirun", "--allow-run-as-root", "--oversubscribe"]
    else:
        command = [Path(python).with_name("mpirun")]
    if hosts:
        assert sum(map(int, hosts.split("+"))) == ranks
        placement = [hosts, *["--interleave"] * interleave]
        command = [HOSTS, *placement, "--mpi", mpi, "--launcher", command[0], "--"]
    else:
        command += ["-np", ranks]
    return command, OPEN_MPI_LIBRARY if mpi == "openmpi" else {}


def mpirun(
    ranks,
    *arguments,
    mpi="mpich",
    hosts=None,
    interleave=False,
    python=sys.executable,
    wrapper=(),
    env=None,
    **options,
):
    """`hosts`, such as "3+1", puts the ranks on test hosts: see scripts/hosts."""
    command, needs = launcher(ranks, mpi, hosts, interleave, python)
    return run([*command, *wrapper, python, *arguments], env=needs | (env or {}), **options)


def reports(output, text):
    """The ranks that reported something matching `text`."""
    return sorted(map(int, re.findall(rf"rank (\d+): [^\n]*?{text}", output)))


def succeeded(process):
    assert process.returncode == 0, process.stdout
    return process.stdout
