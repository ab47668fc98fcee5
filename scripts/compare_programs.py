"""Times the plain mpi4py programs in docs/examples/plain whole, with and without the launcher.

    .venv/bin/python scripts/compare_programs.py [--mpirun "COMMAND ..."] [--runs N]

Runs take turns, and a figure is their median. Start-up is the time of a program that only imports
NumPy and MPI.
"""

import argparse
import os
import shlex
import statistics
import subprocess
import sys
import time
from pathlib import Path

PROGRAMS = Path(__file__).parents[1] / "docs" / "examples" / "plain"
CASES = [  # for each program, a size at which communication matters and one at which it does not
    ("conjugate_gradient.py", "24 600"),
    ("conjugate_gradient.py", "640 1"),
    ("slab_fft.py", "16 8000"),
    ("slab_fft.py", "128 30"),
    ("trainer.py", "8 6000"),
    ("trainer.py", "4096 150"),
]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--mpirun", default=f"{Path(sys.executable).with_name('mpirun')} -np 2")
    parser.add_argument("--runs", type=int, default=5)
    options = parser.parse_args()

    def medians(*program):
        times, outputs = ([], []), set()
        for run in range(2 * options.runs):
            is_launched = (run + run // 2) % 2
            command = [*shlex.split(options.mpirun), sys.executable]
            command += [*["-m", "sdmacoll"] * is_launched, *program]
            began = time.perf_counter()
            output = subprocess.check_output(
                command, env=os.environ | {"OPENBLAS_NUM_THREADS": "1"}
            )
            times[is_launched].append(time.perf_counter() - began)
            outputs.add(output)
        if len(outputs) > 1:
            sys.exit(f"FAIL: {program} printed different results: {outputs}")
        return list(map(statistics.median, times))

    start_up = medians("-c", "import numpy; from mpi4py import MPI")
    print(f"{'':<32}{'mpi4py s':>10}{'launcher s':>12}{'ratio':>8}{'beyond start-up':>17}")
    print(f"{'start-up':<32}{start_up[0]:>10.2f}{start_up[1]:>12.2f}")
    for name, sizes in CASES:
        plain, launched = medians(PROGRAMS / name, *sizes.split())
        beyond = (plain - start_up[0]) / (launched - start_up[1])
        title = f"{name} {sizes}"
        print(f"{title:<32}{plain:>10.2f}{launched:>12.2f}{plain / launched:>8.2f}{beyond:>17.2f}")


if __name__ == "__main__":
    main()
