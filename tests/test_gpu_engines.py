"""The runtime and both engines on the simulated GPU. None of this is a run on a real one."""

import sys
import sysconfig

import pytest
import simulated_gpu
from support.launch import JOBS, ROOT, run, succeeded

NATIVE = ROOT / "tests" / "native"


@pytest.fixture(scope="module")
def builds(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gpu")
    build(folder, NATIVE / "producer.cpp")
    return folder


def build(folder, source, *flags):
    command = ["c++", "-std=c++20", "-shared", "-fPIC", "-Icsrc/include", "-Icsrc/host", source]
    succeeded(run([*command, *flags, "-o", folder / f"{source.stem}.so"]))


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
        ("proxy_transfers", {"hardware_queues": 1}),
        ("a_signal_follows_its_copy_and_rings_the_bell", {"latency_us": 50_000}),
        ("a_graph_capture_is_left_intact", {}),
        ("proxy_behind_a_kernel", {}),
        ("proxy_without_kernels", {}),
        ("forked_child", {}),
    ],
)
def test_scenario(scenario, name, options):
    scenario(name, **options)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"kfd_denied": True}, "Permission denied. Join the group"),
        ({"kfd_minor": 16}, r"interface 1\.16.*needs 1\.17\. Upgrade"),
        ({"free_queues": 0}, "no free queue.*run fewer"),
        ({"doorbells": "dead"}, "doorbell 0x.*signal sent by a kernel did not arrive"),
    ],
    ids=["permission", "old driver", "no free queue", "dead doorbell"],
)
def test_a_refused_hardware_queue_is_explained_and_leaves_the_proxy(scenario, options, reason):
    scenario("hardware_refused", reason, **options)


@pytest.mark.parametrize(
    ("kind", "reason"),
    [
        ("fence", "not opcode 5"),
        ("unregistered", "outside registered memory"),
        ("overrun", "copying 64 bytes"),
    ],
)
def test_a_bad_packet_stops_the_proxy(scenario, kind, reason):
    scenario("proxy_fault", kind, reason)


def test_cuda_contexts_on_a_stand_in_driver(scenario, builds):
    home = simulated_gpu.environment()["ROCM_PATH"]
    build(builds, NATIVE / "cuda_over_hip.cpp", f"-L{home}/lib", "-lamdhip64")
    scenario("cuda_contexts")


@pytest.mark.full
def test_another_extension_can_call_without_the_gil(scenario, builds):
    source = builds / "without_gil.cpp"
    cython = [sys.executable, "-m", "cython", "-3", "--cplus", "-I."]
    succeeded(run([*cython, NATIVE / "without_gil.pyx", "-o", source]))
    build(builds, source, f"-I{sysconfig.get_path('include')}")
    scenario("from_cython")
