"""The runtime and the SDMA queues on the simulated GPU. None of this is a run on a real one."""

import sys

import pytest
import simulated_gpu
from support.launch import JOBS, ROOT, run, succeeded

NATIVE = ROOT / "tests" / "native"


@pytest.fixture(scope="module")
def builds(tmp_path_factory):
    return tmp_path_factory.mktemp("gpu")


@pytest.fixture
def scenario(builds):
    def play(*arguments, **options):
        env = simulated_gpu.environment(**options)
        env["PYTHONPATH"] += f":{ROOT / 'tests'}"
        env |= {"GPU_TEST_BUILDS": str(builds), "SDMACOLL_CACHE": str(builds / "cache")}
        output = succeeded(run([sys.executable, JOBS / "gpu_layer.py", *arguments], env=env))
        assert output.endswith("done\n"), output

    return play


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("runtime_calls", {"latency_us": 2000}),
        ("no_device", {"no_device": True}),
        ("ipc", {}),
        ("no_ipc", {"no_ipc": True}),
        ("hardware_queues", {}),
        ("hardware_queues", {"no_engine_mask": True, "arch": "gfx950"}),
        ("hardware_transfers", {}),
        ("deaf_queues_are_passed_over", {}),
        ("an_old_driver_chooses_the_engine", {"kfd_minor": 16}),
        ("a_fused_off_engine_is_passed_over", {"dead_engines": 1 << 2}),
        ("a_graph_capture_is_left_intact", {}),
        ("the_heap_serves_torchs_allocator", {}),
        ("forked_child", {}),
    ],
)
def test_scenario(scenario, name, options):
    scenario(name, **options)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"kfd_denied": True}, "Permission denied. Join the group"),
        ({"free_queues": 0}, "no free queue.*run fewer"),
        ({"doorbells": "dead"}, "signal sent by a kernel did not arrive .doorbell 0x"),
    ],
    ids=["permission", "no free queue", "dead doorbell"],
)
def test_a_refused_hardware_queue_is_explained(scenario, options, reason):
    scenario("hardware_refused", reason, **options)


def test_cuda_contexts_on_a_stand_in_driver(scenario, builds):
    home = simulated_gpu.environment()["ROCM_PATH"]
    command = ["c++", "-std=c++20", "-shared", "-fPIC", "-Icsrc/include", "-Icsrc/host"]
    command += [NATIVE / "cuda_over_hip.cpp", f"-L{home}/lib", "-lamdhip64"]
    succeeded(run([*command, "-o", builds / "cuda_over_hip.so"]))
    scenario("cuda_contexts")
