"""Other sites' Pythons, MPIs and UCX, which scripts/sites installs, each run a short job."""

import json
import re
import sys

import pytest
from support.launch import HOSTS, JOBS, SITES, reports, run, succeeded

pytestmark = pytest.mark.full

OLD_MPICH = {"MPI4PY_LIBMPI": f"{SITES}/mpich33/lib/libmpi.so.12"}
INTEL = {
    "MPI4PY_LIBMPI": f"{SITES}/intel/lib/libmpi.so.12",
    "I_MPI_FABRICS": "shm",
    "I_MPI_ROOT": f"{SITES}/intel",
}
COLLECTIVE = "barrier|bcast|gather|scatter|alltoall|reduce|scan"
TWO = ["-np", "2"]
CASES = {  # the site's folder, the launcher's options, the variables, and what the job must report
    "conda-forge": ("conda", TWO, {}, r"Python 3\.13.*MPICH.*PETSc, by shm"),
    "oldest, Open MPI 4.1": (
        "oldest",
        ["--allow-run-as-root", "--oversubscribe", "--mca", "plm_rsh_agent", "false", *TWO],
        {"OMPI_MCA_btl": "self,vader", "OMPI_MCA_mca_base_component_show_load_errors": "0"},
        r"Python 3\.10.*NumPy 1\.24.*Open MPI 4\.1.*by shm",
    ),
    "newest, MPI 5 ABI": ("newest", TWO, {}, r"Python 3\.15.*8-byte handles.*by shm"),
    "MPICH 3.3": ("mpich33", TWO, OLD_MPICH, r"MPICH 3\.3\.2.*by shm"),
    "Intel MPI": ("intel", TWO, INTEL, r"Intel MPI.*by shm"),
    "UCX 1.13": (
        "mpich33",
        None,
        OLD_MPICH | {"LD_LIBRARY_PATH": f"{SITES}/ucx113/lib", "SDMACOLL_NETWORK": "ucx"},
        r"UCX 1\.13\.1.*by ucx",
    ),
    "two hosts without UCX": ("mpich33", None, OLD_MPICH, r"MPI does not use UCX.*by mpi"),
}


@pytest.mark.parametrize(("name", "options", "env", "facts"), CASES.values(), ids=CASES)
def test_a_site_takes_the_tuned_path(tmp_path, name, options, env, facts):
    def job(*arguments):
        return succeeded(run([*launcher, python, *arguments], env=env, cwd=tmp_path, deadline=120))

    folder = SITES / name / "bin"
    if not folder.exists():
        pytest.skip("scripts/sites has not installed it")
    python = folder / "python" if (folder / "pip").exists() else sys.executable
    launcher = [folder / "mpiexec", *(options or ())]
    if options is None:
        launcher = [HOSTS, "1+1", "--launcher", *launcher, "--"]
    output = job(JOBS / "site_check.py")
    assert reports(output, facts) == [0, 1], output
    assert len(output.splitlines()) == 2, output
    output = job("-m", "sdmacoll.allgather", "--device", "cpu")
    assert re.search(rf"transport: {facts.split()[-1]}.*PASS", output, re.DOTALL), output


@pytest.mark.parametrize(
    "library", ["mpi4py_fft", "openmdao", "pylops_mpi", "ultranest", "h5py", "petsc"]
)
def test_a_public_library_gives_the_same_answer_under_the_launcher(tmp_path, library):
    def job(*options):
        command = [folder / "mpiexec", *TWO, folder / "python", *options]
        return succeeded(
            run([*command, JOBS / "libraries.py", library], cwd=tmp_path, deadline=200)
        )

    if not (folder := SITES / "conda" / "bin").exists():
        pytest.skip("scripts/sites has not installed it")
    answer = job()
    assert re.search(r"\d", answer)
    assert job("-m", "sdmacoll", "--profile=calls.json").startswith(f"{answer}sdmacoll: sums")
    rows = json.loads((tmp_path / "calls.json").read_text())["calls"]
    collectives = [row for row in rows if re.search(COLLECTIVE, row["call"], re.IGNORECASE)]
    ours = sum(row["calls"] for row in collectives if row["path"] == "shm")
    assert ours >= 0.95 * sum(row["calls"] for row in collectives) > 0
