"""The launcher: runs a program as Python would, with MPI.COMM_WORLD wrapped."""

import contextlib
import os
import sys
from argparse import REMAINDER, ArgumentParser, ArgumentTypeError, Namespace
from typing import Any

from .._api.install import install_then
from .._base import settings

_ROLL_CALL_SECONDS = 20.0
_USAGE = (
    "python -m sdmacoll [--timeout S] [--shared-arrays] [--profile[=FILE.json]] "
    "(script.py | -m module | -c code) [argument ...]"
)


def main() -> None:
    options, command = _parse(sys.argv[1:])
    if options.timeout:
        os.environ[settings.TIMEOUT.name] = str(options.timeout)
    from mpi4py.run import run_command_line, set_abort_status

    failures: list[BaseException] = []

    def on_start(world: Any) -> None:
        world._connected()
        if options.profile is not None:
            from .profile import start_profile

            start_profile(world, options.profile, failures)

    if options.shared_arrays:
        from .._memory.numpy_hook import install

        install()  # for good, so that exit handlers have it too
    install_then(on_start, options.timeout or _ROLL_CALL_SECONDS)
    try:
        run_command_line(command)
    except BaseException as error:
        if not isinstance(error, SystemExit) or error.code:
            failures.append(error)
        set_abort_status(error if isinstance(error, (SystemExit, KeyboardInterrupt)) else 1)
        raise


def _parse(words: list[str]) -> tuple[Namespace, list[str]]:
    parser = ArgumentParser(
        prog="python -m sdmacoll",
        usage=_USAGE,
        description="Run an unchanged mpi4py program, whose MPI.COMM_WORLD is a sdmacoll.Comm.",
        allow_abbrev=False,
    )
    parser.add_argument(
        "--timeout", metavar="S", type=_seconds, help="seconds that a call may wait for its peers"
    )
    parser.add_argument(
        "--shared-arrays", action="store_true", help="run it inside sdmacoll.shared_arrays()"
    )
    parser.add_argument(
        "--profile",
        metavar="=FILE.json",
        type=_output,
        help="print a table of its MPI calls at exit, and write them to the file if one is named",
    )
    parser.add_argument("program", nargs=REMAINDER, help="as Python takes it")
    count = 0
    while count < len(words) and words[count].startswith(("--", "-h")):
        count += 2 if words[count] == "--timeout" else 1
    own = [f"{word}=" if word == "--profile" else word for word in words[:count]]
    options, command = parser.parse_args(own), words[count:]
    if command and command[0][:2] in ("-m", "-c") and command[0][2:]:
        command[:1] = command[0][:2], command[0][2:]
    if not command or command in (["-m"], ["-c"]):
        parser.error("name a script, or -m and a module, or -c and some code")
    if command[0] not in ("-m", "-c", "-") and command[0].startswith("-"):
        parser.error(f"{command[0]} is not ours; put Python's own options before -m sdmacoll")
    if command[0] not in ("-m", "-c", "-") and not os.path.exists(command[0]):
        parser.error(f"the script {command[0]!r} does not exist, as seen from {os.getcwd()}")
    return options, command


def _seconds(text: str) -> float:
    with contextlib.suppress(ValueError):
        if float(text) > 0:
            return float(text)
    raise ArgumentTypeError(f"{text!r} is not a number of seconds above 0")


def _output(text: str) -> str:
    """Made absolute, as the program may change its directory."""
    path = text and os.path.abspath(text)
    target = path if os.path.exists(path) else os.path.dirname(path)
    if path and (os.path.isdir(path) or not os.access(target, os.W_OK)):
        raise ArgumentTypeError(f"cannot write to {text}; name a file in a writable directory")
    return path
