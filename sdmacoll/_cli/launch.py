"""Runs a command so that a failure on any rank ends the whole job."""

import contextlib
import importlib
import io
import sys
import traceback
from argparse import ArgumentParser, Namespace
from typing import NoReturn

from .._base.installation import check_installation


def launch(name: str, module: str) -> NoReturn:
    """`module` has `define(parser, name)` and `main(options)`, which returns the exit status."""
    try:
        check_installation()
    except ImportError as error:
        sys.stderr.write(f"sdmacoll.{name}: {error}\n")  # one write, since ranks share the stream
        sys.exit(1)
    from mpi4py import MPI

    from .._base.abort import abort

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
        abort(status)
    sys.exit(status)


def _parse(parser: ArgumentParser, quietly: bool) -> Namespace:
    with contextlib.ExitStack() as stack:
        if quietly:
            stack.enter_context(contextlib.redirect_stdout(io.StringIO()))
            stack.enter_context(contextlib.redirect_stderr(io.StringIO()))
        return parser.parse_args()
