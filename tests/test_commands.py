import json
import re
import shutil
import sys

import pytest
from support.launch import JOBS, MPIS, ROOT, mpirun, run, succeeded

CPU = ["--device", "cpu"]


@pytest.mark.parametrize("mpi", MPIS)
@pytest.mark.parametrize(
    ("command", "arguments", "heading", "transport"),
    [
        ("allgather", [], "allgather of 1024 int32 (4 KiB) on 3 ranks", "shm, CPU copies"),
        ("allgather", ["0"], "0 int32 (0 B)", "shm"),
        (
            "broadcast",
            ["4k", "--transport", "sdma"],
            "4096 int32 (16 KiB)",
            "sdma, software engine",
        ),
    ],
)
def test_the_checking_commands(mpi, command, arguments, heading, transport):
    output = succeeded(mpirun(3, "-m", f"sdmacoll.{command}", *arguments, *CPU, mpi=mpi))
    assert heading in output
    assert f"transport: {transport}" in output
    assert {"mpich": "MPICH", "openmpi": "Open MPI"}[mpi] in output
    assert re.search(r"mpi4py, NumPy arrays +[\d.]+ +[\d.]+ +1.00x", output)
    assert output.count("PASS") == 1


@pytest.mark.parametrize("mpi", MPIS)
@pytest.mark.parametrize(
    ("ranks", "arguments", "heading"),
    [(2, [], "4 KiB in 1 pair"), (3, ["100k", "--transport", "sdma"], "100 KiB in 1 pair")],
)
def test_the_p2p_command(mpi, ranks, arguments, heading):
    output = succeeded(mpirun(ranks, "-m", "sdmacoll.p2p", *arguments, *CPU, mpi=mpi))
    assert f"ping-pong of {heading}" in output
    assert len(re.findall(r"^(?:mpi4py|sdmacoll), .* [\d.]+ +[\d.]+ +[\d.]+x$", output, re.M)) == 5
    assert output.count("PASS") == 1


@pytest.mark.parametrize("arguments", [["sdmacoll.p2p"], ["sdmacoll.bench", "put_signal"]])
def test_a_ping_pong_on_one_rank_says_what_to_type(arguments):
    job = mpirun(1, "-m", *arguments)
    assert job.returncode == 1
    assert "needs two ranks: start it with mpirun -np 2" in job.stdout


@pytest.mark.parametrize("command", ["allgather", "bench", "p2p"])
def test_a_wrong_byte_fails_the_job(command):
    job = mpirun(2, JOBS / "scenarios.py", "corrupt_command", command)
    assert job.returncode != 0
    assert re.search(r"FAIL: .*rank 1, round \d+: byte \d+ of rank \d's block", job.stdout)
    assert "PASS" not in job.stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["sdmacoll.allgather", "12x"], "'12x' is not a size"),
        (["sdmacoll.bench", "scan"], "'scan' is not one of allgather"),
        (["sdmacoll.bench", "--json", "no/such/folder.json"], "cannot write to"),
        (["sdmacoll.bench", "--json", "barrier"], "barrier is an operation"),
        (["sdmacoll.bench", "--plot", "picture.bmp"], "must end in .png"),
    ],
)
def test_a_usage_error_is_printed_once(arguments, message):
    job = mpirun(2, "-m", *arguments)
    assert job.returncode == 2
    assert job.stdout.count(message) == 1


def test_a_size_that_the_machine_lacks_is_refused():
    job = mpirun(2, "-m", "sdmacoll.allgather", "1T", *CPU)
    assert job.returncode != 0
    assert "MemoryError" in job.stdout
    assert "Traceback" not in job.stdout


def test_info_says_what_is_usable_and_why_not():
    output = succeeded(mpirun(2, "-m", "sdmacoll.info", env={"SDMACOLL_CMA": "0"}))
    for line in [
        r"MPI: +MPICH .*libmpi",
        r"auto: +uses shm",
        r"shm: +usable: .*through staging \(SDMACOLL_CMA=0 on rank 0\)",
        r"sdma: +usable: software engine",
        r"ucx: +usable: UCX 1\.\d+",
        r"path: +/\S+/libucp\.so",
        r"transports: +.*posix",
        r"memory types: host",
        r"hardware: (usable|not usable: \w+)",
    ]:
        assert re.search(line, output), line
    output = succeeded(mpirun(3, "-m", "sdmacoll.info", hosts="2+1", interleave=True))
    assert "host1: rank(s) 0, 2\n  host2: rank(s) 1\n" in output
    assert re.search(r"auto: +uses ucx(.|\n)*transports: +.*tcp/eth0", output)
    no_ucx = {"SDMACOLL_UCX_TLS": "none_such", "UCX_LOG_LEVEL": "fatal"}
    output = succeeded(mpirun(2, "-m", "sdmacoll.info", hosts="1+1", env=no_ucx))
    assert re.search("uses mpi: .*, as rank 0 could not start UCX", output)


SUMS = ["allreduce", "reduce", "reduce_scatter", "reduce_scatter_block"]
PUSHED = ["alltoall", "alltoallv", "gather", "gatherv"]


def test_bench_writes_a_table_json_and_a_plot(tmp_path):
    arguments = ["--sizes", "3,20k", "--samples", "1", "--json", tmp_path / "r.json", "--plot"]
    output = succeeded(mpirun(2, "-m", "sdmacoll.bench", *CPU, *arguments, cwd=tmp_path))
    records = json.loads((tmp_path / "r.json").read_text())["results"]
    assert [(record["operation"], record["shared"]["route"]) for record in records] == [
        ("allgather", "eager"),
        ("allgather", "push"),
        ("allgatherv", "eager"),
        ("allgatherv", "push"),
        ("broadcast", "eager"),
        ("broadcast", "split"),
        ("barrier", "eager"),
        *((name, route) for name in SUMS for route in ("eager", "pull")),
        *((name, route) for name in PUSHED for route in ("eager", "push")),
        *((name, route) for name in ("scatter", "scatterv") for route in ("eager", "pull")),
        ("iallgather", "eager"),
        ("iallgather", "push"),
        ("p2p", "eager"),
        ("p2p", "eager"),
        ("put_signal", "put"),
        ("put_signal", "put"),
        ("overlap", "eager"),
        ("overlap", "push"),
        ("overlap_idle", "eager"),
        ("overlap_idle", "push"),
    ]
    record, ours = records[1], records[1]["shared"]
    assert ours["ratio"] == pytest.approx(record["mpi_seconds"] / ours["seconds"])
    assert ours["algorithm_gb_per_s"] == pytest.approx(40960 / ours["seconds"] / 1e9)
    assert ours["bus_gb_per_s"] == pytest.approx(ours["algorithm_gb_per_s"] / 2)
    assert re.search(rf"20 KiB +{record['mpi_seconds'] * 1e6:.2f} ", output)
    assert (tmp_path / "bench.png").read_bytes().startswith(b"\x89PNG")


def test_bench_with_touch_prints_only_json_when_asked(tmp_path):
    quiet = ["sh", "-c", '"$@" 2>>progress', "sh"]
    arguments = ["bcast", "reduce", "scatterv", "allgather", "--sizes", "0,5k", "--samples", "1"]
    arguments += ["--touch", "--json"]
    job = mpirun(3, "-m", "sdmacoll.bench", *arguments, wrapper=quiet, cwd=tmp_path)
    results = json.loads(succeeded(job))
    assert (results["ranks"], results["touch"], len(results["results"])) == (3, True, 8)
    assert "[8/8] allgather 5 KiB" in (tmp_path / "progress").read_text()


def test_without_an_mpi_the_message_says_what_to_type():
    job = run([sys.executable, "-m", "sdmacoll.allgather"], env={"MPI4PY_LIBMPI": "libnone.so"})
    assert job.returncode == 1
    assert "-m pip install mpi4py mpich" in job.stdout
    assert "Traceback" not in job.stdout


def test_in_an_unbuilt_checkout_the_message_says_what_to_type(tmp_path):
    shutil.copytree(ROOT / "sdmacoll", tmp_path / "sdmacoll", ignore=shutil.ignore_patterns("*.so"))
    for arguments in (["-m", "sdmacoll.allgather"], ["-c", "import sdmacoll; sdmacoll.Comm"]):
        job = run([sys.executable, "-S", *arguments], cwd=tmp_path)
        assert job.returncode == 1
        assert "core is not built" in job.stdout
        assert "scripts/demo" in job.stdout


def test_bench_times_everyday_calls():
    output = succeeded(mpirun(2, "-m", "sdmacoll.bench", "everyday", "--samples", "1", "--json"))
    rows = {row["name"]: row for row in json.loads(output)["results"]}
    assert all(row["ratio"] == row["mpi_seconds"] / row["seconds"] for row in rows.values())
    assert rows["allreduce, a float"]["path"] == rows["Allreduce, MAXLOC"]["path"] == "shm"
    assert rows["Scan, inherited"]["path"] == ""
