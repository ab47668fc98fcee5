"""python -m sdmacoll, and sdmacoll.install(). The same program without them is the oracle."""

import json
import re
import sys

import pytest
from support.launch import JOBS, MPIS, ROOT, launcher, mpirun, run, succeeded

LAUNCH = ["-m", "sdmacoll"]
PROGRAMS = sorted(ROOT.glob("docs/examples/plain/*.py"))
COUNTED = """
from mpi4py import MPI
half = MPI.COMM_WORLD.Split(MPI.COMM_WORLD.rank % 2)
assert MPI.COMM_WORLD.allreduce(half.allreduce(1)) == 2
assert MPI.COMM_WORLD.stats()["shm"] == half.stats()["shm"] == 1
"""


def lines(process):
    return sorted(succeeded(process).splitlines())


@pytest.mark.parametrize("mpi", MPIS)
@pytest.mark.parametrize(
    "case",
    "world handles own_start thread_level left_to_right no_mpi pkl5 futures workers".split(),  # noqa: SIM905
)
def test_a_program_behaves_as_without_it(case, mpi):
    ranks, program = 2 + 2 * (case == "left_to_right"), [JOBS / "launched.py", case, "--timeout"]
    expected = lines(mpirun(ranks, *program, mpi=mpi))
    assert expected
    assert lines(mpirun(ranks, *LAUNCH, *program, mpi=mpi)) == expected


def test_it_takes_a_script_a_module_or_code(tmp_path):
    (tmp_path / "counted.py").write_text(COUNTED + "import sys; assert sys.argv[1:] == ['-h']")
    for program in (["counted.py"], ["-m", "counted"], ["-mcounted"], ["-c", "import counted"]):
        assert succeeded(mpirun(2, *LAUNCH, *program, "-h", cwd=tmp_path)) == ""


@pytest.mark.parametrize("before", ["", "from mpi4py import MPI; "], ids=["before", "after"])
def test_install_does_the_same(before):
    succeeded(
        mpirun(2, "-c", f"{before}import sdmacoll; sdmacoll.install(); sdmacoll.install(){COUNTED}")
    )


def test_futures_own_launcher_runs_under_it():
    output = succeeded(mpirun(3, *LAUNCH, "-m", "mpi4py.futures", JOBS / "launched.py", "pool"))
    assert output == "([0, 1, 4],)\n"


@pytest.mark.parametrize(("end", "status"), [("1 / 0", 1), ("raise SystemExit(7)", 7)])
def test_a_failure_on_one_rank_ends_the_job(end, status):
    code = f"from mpi4py import MPI\nif MPI.COMM_WORLD.rank: {end}\nMPI.COMM_WORLD.recv()"
    process = mpirun(2, *LAUNCH, "--profile", "-c", code, deadline=20)
    assert process.returncode == status
    assert ("ZeroDivisionError" in process.stdout) == (status == 1)


def test_the_timeout_names_the_call():
    code = "from mpi4py import MPI; c = MPI.COMM_WORLD; c.recv() if c.rank else c.allgather(0)"
    process = mpirun(2, *LAUNCH, "--timeout", "1", "-c", code, deadline=20)
    assert process.returncode == 1
    assert (
        "after 1 s: call 1 (allgather of objects) on rank 0 is waiting for rank 1" in process.stdout
    )


@pytest.mark.parametrize("flag", [[], ["--shared-arrays"]])
def test_shared_arrays(flag):
    code = "import numpy, sdmacoll._memory.pool as pool; a = numpy.ones(9999)"
    output = succeeded(
        run([sys.executable, *LAUNCH, *flag, "-c", f"{code}; print(pool.owns(a.ctypes.data))"])
    )
    assert output == f"{bool(flag)}\n"


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ([], "name a script"),
        (["-m"], "name a script"),
        (["absent.py"], "the script 'absent.py' does not exist"),
        (["--timeout", "soon", "x.py"], "'soon' is not a number of seconds"),
        (["--profile=/absent/x.json", "-c", "0"], "cannot write to /absent/x.json"),
        (["-u", "x.py"], "own options before -m sdmacoll"),
        (["--fast", "x.py"], "unrecognized arguments: --fast"),
    ],
)
def test_bad_arguments(arguments, words):
    process = run([sys.executable, *LAUNCH, *arguments])
    assert process.returncode == 2
    assert words in process.stdout


def test_ranks_that_were_not_all_started_through_it():
    program = ["-c", "from mpi4py import MPI; MPI.COMM_WORLD.recv()"]
    command = [*launcher(1)[0], sys.executable, *LAUNCH, "--timeout", "1", *program]
    process = run([*command, ":", "-np", "1", sys.executable, *program], deadline=20)
    assert process.returncode != 0
    assert "All must be started through the launcher" in process.stdout


PROFILED = """
import time, numpy as np
from mpi4py import MPI
comm = MPI.COMM_WORLD
half = comm.Dup()
for turn in range(1100):
    half.Allreduce(MPI.IN_PLACE, [np.ones(3), 2, MPI.DOUBLE])
time.sleep(0.5 * comm.rank)
comm.bcast(0) if comm.rank == 0 else comm.bcast(None)
if comm.rank:
    comm.allgather(np.ones(1000))
else:
    comm.allgather(np.ones(1000))
requests = [comm.Isend(np.ones(5), 1 - comm.rank), comm.Irecv(np.ones(5), 1 - comm.rank)]
requests.append(comm.Ibarrier())
assert all(isinstance(request, MPI.Request) for request in requests)
requests.pop(0).Wait()
MPI.Request.Waitall(requests)
"""


@pytest.mark.parametrize(("hosts", "end"), [(None, ""), (None, "MPI.Finalize()"), ("1+1", "")])
def test_the_profile(tmp_path, hosts, end):
    (script := tmp_path / "a b.py").write_text(PROFILED + end)
    option, ours = f"--profile={tmp_path / 'out.json'}", "ucx" if hosts else "shm"
    table = succeeded(mpirun(2, *LAUNCH, option, script, hosts=hosts))
    document = json.loads((tmp_path / "out.json").read_text())
    rows = {row["call"]: row for row in document["calls"]}
    assert {name: (row["path"], row["calls"]) for name, row in rows.items()} == {
        "Allreduce": (ours, 2200),
        **dict.fromkeys(["Dup", "bcast", "allgather", "Ibarrier"], (ours, 2)),
        **dict.fromkeys(["Isend", "Irecv"], ("mpi", 2)),
        **dict.fromkeys(["Request.Wait", "Request.Waitall"], (None, 2)),
    }
    assert (rows["Allreduce"]["bytes"], rows["Isend"]["bytes"]) == (2200 * 16, 80)
    assert 16000 < rows["allgather"]["bytes"] < 17000
    assert rows["bcast"]["waiting"] < rows["allgather"]["waiting"] > rows["allgather"]["moving"]
    late = rows["allgather"]["most_awaited"]
    assert (late["rank"], late["file"], late["line"]) == (1, str(script), 11)
    assert re.search(rf"^Allreduce +{ours} +2200 +34.38 KiB( +\d+\.\d+){{3}}$", table, re.M)
    assert re.search(r"Most waited for: rank \d, .* at .*a b.py:\d+", table)


AWKWARD = """
import atexit, contextlib, numpy as np
from mpi4py import MPI
comm, a = MPI.COMM_WORLD, np.ones(10)
atexit.register(comm.Barrier)
with contextlib.suppress(Exception):
    comm.gather(1 if comm.rank else (lambda: 0))
for _ in range(1100):
    comm.allreduce(op=MPI.SUM, sendobj=a)
comm.Bcast([a, 3])
comm.Alltoall([a, 4, MPI.DOUBLE], [a.copy(), 4, MPI.DOUBLE])
comm.Reduce([a, None, MPI.DOUBLE], a.copy())
class Mine(MPI.Request): pass
assert issubclass(MPI.Prequest, MPI.Request) and not isinstance(MPI.REQUEST_NULL, Mine)
"""


def test_the_profile_of_an_awkward_program(tmp_path):
    succeeded(mpirun(2, *LAUNCH, "--profile=out.json", "-c", AWKWARD, cwd=tmp_path))
    rows = json.loads((tmp_path / "out.json").read_text())["calls"]
    sizes = {row["call"]: row["bytes"] // row["calls"] for row in rows}
    assert [sizes[name] for name in ("Bcast", "Alltoall", "Reduce", "Barrier")] == [24, 64, 80, 0]
    assert sizes["allreduce"] > 160


@pytest.mark.parametrize("program", PROGRAMS, ids=lambda path: path.stem)
def test_the_plain_examples_give_the_same_answers_on_our_path(program, tmp_path):
    assert "sdmacoll" not in program.read_text()
    expected = succeeded(mpirun(2, program))
    output = succeeded(mpirun(2, *LAUNCH, f"--profile={tmp_path / 'out.json'}", program))
    assert output.startswith(expected)
    paths = {
        row["call"]: row["path"] for row in json.loads((tmp_path / "out.json").read_text())["calls"]
    }
    assert paths.pop("Sendrecv", "mpi") == "mpi"
    assert set(paths.values()) == {"shm"}
