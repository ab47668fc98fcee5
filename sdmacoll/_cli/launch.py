"""Runs a command so that a failure on any rank ends the whole job."""

import contextlib
import importlib
import io
import sys
import time
import traceback
from argparse import ArgumentParser, Namespace
from typing import NoReturn

from .._base.installation import check_installation

_OUTPUT_GRACE_SECONDS = 0.2  # launchers drop what they have not yet forwarded when a job aborts


def launch(name: str, module: str) -> NoReturn:
    """`module` has `define(parser, name)` and `main(options)`, which returns the exit status."""
    try:
        check_installation()
    except ImportError as error:
        sys.stderr.write(f"sdmacoll.{name}: {error}\n")  # one write, since ranks share the stream
        sys.exit(1)
    from mpi4py import MPI

    world = MPI.COMM_WORLD
    command = importlib.import_module(f"{__package__}.{module}")
    parser = ArgumentParser(prog=f"python -m sdmacoll.{name}")
    command.define(parser, name)
    options = _parse(parser, quietly=world.rank != 0)
    try:
        sys.exit(command.main(options))
    except (MPI.Exception, MemoryError, OSError, ValueError, ImportError) as error:
        sys.stderr.write(f"sdmacoll.{name}: rank {world.rank}: {type(error).__name__}: {error}\n")
        status = 1
    except KeyboardInterrupt:
        status = 130
    except Exception:
        traceback.print_exc()
        status = 1
    if world.size > 1:
        sys.stdout.flush()
        sys.stderr.flush()
        time.sleep(_OUTPUT_GRACE_SECONDS)
        world.Abort(status)
    sys.exit(status)


def _parse(parser: ArgumentParser, quietly: bool) -> Namespace:
    with contextlib.ExitStack() as stack:
        if quietly:
            stack.enter_context(contextlib.redirect_stdout(io.StringIO()))
            stack.enter_context(contextlib.redirect_stderr(io.StringIO()))
        return parser.parse_args()
