"""The packets, the ring producer and the software engine, through tests/native and sanitizers."""

import functools
import os

import pytest
from support.launch import run, succeeded

# These agree with the packet macros of Linux's amdgpu driver and with ROCr's structures. They prove
# the bit layout, not what hardware does with it.
GOLDEN = [
    "00000001 00000FFF 00000000 34560000 00007F12 ABCD1000 00007E00",
    "00000001 00000000 00000000 34560001 00007F12 ABCD1003 00007E00",
    "00000001 003FFFFF 00000000 34560000 00007F12 ABCD1000 00007E00",
    "5E00000A DEADBEE0 00007F00 00000001 00000000 00000000 00000000 00000000",
    "5E00000A DEADBEE0 00007F00 00000002 00000001 00000000 00000000 00000000",
    "00000005 DEADBEE0 00007F00 CAFEF00D",
    "D0000008 DEADBEE0 00007F00 00000007 FFFFFFFF 0FFF0004",
    "0000020D DEADBEE0 00007F00",
    "8000000B ABCD1000 00007E00 A5A5A5A5 000000FF",
    "00030000 00000000 00000000 00000000",
]


SANITIZERS = {
    "address": ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"],
    "thread": ["-fsanitize=thread"],
    "none": ["-O2"],
}
THREADED = ["wrap_around", "full_ring", "concurrent_producers", "collective_kernel"]
SERIAL = [
    "transfer_longer_than_the_ring",
    "copies_are_unordered_until_a_barrier",
    "optional_packets",
    "rejections",
]

pytestmark = pytest.mark.xdist_group("ring")  # so that each program is compiled once


@pytest.fixture(scope="module")
def native(tmp_path_factory):
    """Runs a program of tests/native under a sanitizer, which makes any report a failure."""
    folder = tmp_path_factory.mktemp("native")
    flags = ["-std=c++17", "-Wall", "-Wextra", "-pthread", "-Icsrc/include", "-Icsrc/host"]

    @functools.cache
    def make(sanitizer, *inputs):
        output = folder / f"{sanitizer}-{len(list(folder.iterdir()))}"
        command = [*os.environ.get("CXX", "c++").split(), *flags, *SANITIZERS[sanitizer]]
        succeeded(run([*command, *inputs, "-o", output], deadline=300))
        return output

    def execute(sanitizer, program, *arguments, **options):
        sources = [f"tests/native/{program}", "csrc/host/decoder", "csrc/host/software_engine"]
        objects = [make(sanitizer, "-c", f"{source}.cpp") for source in sources]
        linked = make(sanitizer, *objects)
        # Leak detection needs ptrace, which containers may forbid.
        return run([linked, *arguments], env={"ASAN_OPTIONS": "detect_leaks=0"}, **options)

    return execute


def finished(process):
    return succeeded(process).endswith("done\n")


def test_golden_packets(native):
    lines = succeeded(native("address", "ring_cases", "print_packets")).splitlines()
    slots = [line.split() for line in lines[:-1]]
    assert slots == [(packet.split() + ["00000000"] * 8)[:8] for packet in GOLDEN]


@pytest.mark.parametrize(
    ("sanitizer", "name"),
    [
        *(("address", name) for name in THREADED + SERIAL),
        *(("thread", name) for name in THREADED[2:]),
        *(pytest.param("thread", name, marks=pytest.mark.matrix) for name in THREADED[:2]),
        *(pytest.param("none", name, marks=pytest.mark.matrix) for name in THREADED + SERIAL),
    ],
)
def test_case(native, sanitizer, name):
    assert finished(native(sanitizer, "ring_cases", name, deadline=200))


@pytest.mark.parametrize(
    ("sanitizer", "name", "report"),
    [("thread", "planted_race", "data race"), ("address", "planted_overflow", "buffer-overflow")],
)
def test_a_planted_fault_is_reported(native, sanitizer, name, report):
    process = native(sanitizer, "ring_cases", name)
    assert process.returncode != 0
    assert report in process.stdout


def test_damaged_packets_are_refused_or_stay_in_bounds(native, pytestconfig):
    scale = pytestconfig.getoption("--fuzz")
    process = native("address", "packet_fuzz", 1, 1000 * scale, deadline=60 + 5 * scale)
    print(process.stdout)
    assert finished(process)
