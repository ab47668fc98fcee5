"""What the program that started this process says about the job."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

# Innermost first: mpirun may start its daemons with srun, and either may start torchrun.
_SIZES = {
    "OMPI_COMM_WORLD_SIZE": "Open MPI's launcher",
    "PMI_SIZE": "an MPICH-family launcher",
    "SLURM_STEP_NUM_TASKS": "srun",
}
_PREFIXES = ("PMI_", "PMIX_", "OMPI_", "PRTE_", "HYDI_", "PALS_", "SLURM_")


def is_torchrun_worker() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ


def launched() -> tuple[str, int]:
    """The variable that says how many processes were started, and their number; or "" and 0."""
    for variable in ["WORLD_SIZE"] if is_torchrun_worker() else _SIZES:
        if os.environ.get(variable, "").isdigit():
            return variable, int(os.environ[variable])
    return "", 0


@contextmanager
def hiding_launcher() -> Iterator[None]:
    """An MPI that starts inside would otherwise claim the rank of the process's parent."""
    hidden = {name: os.environ.pop(name) for name in list(os.environ) if name.startswith(_PREFIXES)}
    try:
        yield
    finally:
        os.environ.update(hidden)


def launcher_mismatch(world_size: int, vendor: str) -> str | None:
    """Say so if the launcher started several ranks, yet each runs as a job of its own."""
    variable, started = launched()
    if world_size > 1 or started <= 1:
        return None
    alone = (
        f"{_SIZES.get(variable, 'torchrun')} started {started} ranks ({variable}={started}), but "
        "this process is alone in COMM_WORLD"
    )
    if variable == "WORLD_SIZE":
        return f"{alone}. Start it with mpirun; only sdmacoll.torch works under torchrun."
    if variable == "SLURM_STEP_NUM_TASKS":
        return (
            f"{alone}: mpi4py loaded {vendor}, which srun did not connect. Give srun the --mpi "
            f"option that suits it, such as pmix or pmi2, or start the job with {vendor}'s mpirun."
        )
    return (
        f"{alone}: mpi4py loaded {vendor}, and the launcher belongs to another MPI. Start the job "
        f"with {vendor}'s own mpirun, or set MPI4PY_LIBMPI to the library of the launcher's MPI."
    )
