"""The ways in which people start PyTorch. torchrun's store listens on every interface, so it runs
on test hosts."""

import sys

import pytest
from support.launch import JOBS, ROOT, mpirun, reports, run, succeeded

pytestmark = pytest.mark.full

JOB = JOBS / "torch_launched.py"
EXAMPLES = ROOT / "docs" / "examples" / "pytorch"
ON_HOSTS = {"GLOO_SOCKET_IFNAME": "eth0", "OMP_NUM_THREADS": "1"}
OFFLINE = {"HF_HUB_OFFLINE": "1", "JAX_PLATFORMS": "cpu"}
ALONE = """
import pytest, sdmacoll.torch
with pytest.raises(sdmacoll.Error) as caught:
    sdmacoll.torch.init_process_group()
print(caught.value)
"""


def torchrun(workers, *arguments, nodes=1, env=None):
    """mpirun starts each node's torchrun, so workers inherit variables that are not theirs."""
    place = f"--nnodes {nodes} --node-rank $PMI_RANK --master-addr host1 --nproc-per-node {workers}"
    wrapper = ["sh", "-c", f'exec "$0" -m torch.distributed.run {place} "$@"']
    hosts, env = "+".join("1" * nodes), ON_HOSTS | (env or {})
    return mpirun(nodes, *arguments, hosts=hosts, wrapper=wrapper, env=env, deadline=300)


@pytest.mark.parametrize(("nodes", "workers", "path"), [(1, 2, "shm"), (2, 2, "ucx")])
def test_ddp_and_fsdp2_match_one_process_under_torchrun(nodes, workers, path):
    output = succeeded(torchrun(workers, JOB, "trains", nodes=nodes))
    assert reports(output, f"trained over {path}\n") == list(range(nodes * workers))


def test_a_store_that_is_used_again():
    output = succeeded(torchrun(2, "--max-restarts", 1, JOB, "restarts"))
    assert reports(output, "started again") == [0, 1]


def test_only_the_gather_moves_beside_another_backend():
    output = succeeded(torchrun(2, JOB, "beside_gloo"))
    assert reports(output, "gathered over shm\n") == [0, 1]


def test_a_worker_that_dies_is_named():
    job = torchrun(2, JOB, "loses_rank_1")
    for doing in ("all_reduce", "set-up of a process group"):
        assert reports(job.stdout, rf"{doing}.* rank 1 \(pid.* was killed") == [0], job.stdout


def test_a_rank_that_raises_is_named_by_those_that_make_groups():
    output = mpirun(
        2, JOB, "fails_before_new_groups", env={"GLOO_SOCKET_IFNAME": "lo"}, deadline=200
    ).stdout
    assert reports(output, r"rank 1 \(pid.*KeyError") == [0, 0], output


def test_nodes_with_no_ucx_are_told_to_use_mpirun():
    output = succeeded(torchrun(1, JOB, "refused", nodes=2, env={"SDMACOLL_UCX_TLS": "cuda_ipc"}))
    assert reports(output, "need UCX between machines.*Start the job with mpirun") == [0, 1]


def test_spawned_processes():
    output = succeeded(run([sys.executable, JOB, "spawns"], deadline=200))
    assert reports(output, r"summed over \['shm'\]") == [0, 1]


def test_under_mpirun_there_are_torchs_variables_and_no_port():
    job = mpirun(3, JOB, "under_mpirun", hosts="2+1", env=ON_HOSTS, deadline=300)
    found = [reports(succeeded(job), places) for places in ("3 0 2", "3 1 2", "3 0 1")]
    assert found == [[0], [1], [2]]


def test_a_data_loaders_workers_start_no_mpi():
    assert reports(succeeded(mpirun(2, JOB, "loads_data", deadline=300)), "loaded") == [0, 1]


@pytest.mark.parametrize(
    ("env", "words"),
    [
        ({"WORLD_SIZE": "2", "RANK": "1"}, "lacks MASTER_ADDR and MASTER_PORT"),
        ({"RANK": "1"}, "no WORLD_SIZE says how many"),
        ({"SLURM_STEP_NUM_TASKS": "4"}, "srun started 4 ranks"),
    ],
)
def test_no_process_trains_alone_by_mistake(env, words):
    assert words in succeeded(run([sys.executable, "-c", ALONE], env=env, deadline=120))


@pytest.mark.parametrize("name", ["with_accelerate", "with_trainer", "with_jax"])
def test_a_recipe_under_mpirun(name, tmp_path):
    output = succeeded(mpirun(2, EXAMPLES / f"{name}.py", cwd=tmp_path, env=OFFLINE, deadline=300))
    assert "2 ranks agree" in output


def test_accelerate_under_torchrun():
    assert "2 ranks agree" in succeeded(torchrun(2, EXAMPLES / "with_accelerate.py"))


def test_lightnings_launcher(tmp_path):
    no_mpirun = ["env", "-u", "PMI_SIZE", "-u", "PMI_RANK", "-u", "PMI_FD"]
    example = EXAMPLES / "with_lightning.py"
    job = mpirun(1, example, hosts="1", wrapper=no_mpirun, cwd=tmp_path, deadline=300)
    assert "2 ranks agree" in succeeded(job)
