"""Times the same echo over sdmacoll.ucx and over ucxx, in every progress mode, interleaved.

Run `scripts/setup full`, and then `.venv/bin/python scripts/compare_ucxx.py`. ucxx runs twice: as
it comes, and with the option that gives our connections shared memory. UCX_* variables reach both
libraries, so UCX_TLS=tcp compares them over TCP.
"""

import sys
from argparse import ArgumentParser
from contextlib import ExitStack
from pathlib import Path

from sdmacoll._base.sizes import format_bytes
from sdmacoll._cli import echo, echo_peer

UCXX_PYTHON = Path(sys.prefix, "ucxx", "bin", "python")
UCXX_SETTINGS = {"ucxx": {}, "ucxx+shm": {"UCX_MM_ERROR_HANDLING": "y"}}


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    options = echo.parse(parser, sys.argv[1:], "8,64M")
    if not UCXX_PYTHON.exists():
        parser.error(f"{UCXX_PYTHON} is missing: run `scripts/setup full`")
    with ExitStack() as stack:
        pairs = {
            f"sdmacoll {mode}": echo.Pair(stack, echo.our_command(mode), {}) for mode in echo.MODES
        }
        for label, env in UCXX_SETTINGS.items():
            for mode in (*echo.MODES, "thread-polling"):
                command = [str(UCXX_PYTHON), "-I", echo_peer.__file__, "ucxx", mode]
                pairs[f"{label} {mode}"] = echo.Pair(
                    stack, command, env | {"UCX_WARN_UNUSED_ENV_VARS": "n"}
                )
        for nbytes in options.sizes:
            times = echo.medians(pairs, nbytes, options.samples)
            bests = [
                min(seconds for name, seconds in times.items() if name.split()[0] == label)
                for label in UCXX_SETTINGS
            ]
            print(
                f"\n{format_bytes(nbytes)}: round trip; speed against the best ucxx, and ucxx+shm"
            )
            for name, seconds in times.items():
                speeds = "".join(f"{best / seconds:8.2f}x" for best in bests)
                print(f"  {name:<26}{1e6 * seconds:12.1f} us{speeds}", flush=True)


if __name__ == "__main__":
    main()
