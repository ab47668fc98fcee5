"""The packet encoders, the ring producer and the software engine, through tests/native."""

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


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    program = tmp_path_factory.mktemp("native") / "ring_cases"
    sources = [
        "tests/native/ring_cases.cpp",
        "csrc/host/decoder.cpp",
        "csrc/host/software_engine.cpp",
    ]
    flags = ["-std=c++17", "-O2", "-Wall", "-Wextra", "-pthread", "-Icsrc/include", "-Icsrc/host"]
    succeeded(run([os.environ.get("CXX", "c++"), *flags, *sources, "-o", program], deadline=200))
    return lambda name: succeeded(run([program, name])).splitlines()


def test_golden_packets(cases):
    slots = [line.split() for line in cases("print_packets")[:-1]]
    assert slots == [(packet.split() + ["00000000"] * 8)[:8] for packet in GOLDEN]


@pytest.mark.parametrize(
    "name",
    [
        "wrap_around",
        "full_ring",
        "transfer_longer_than_the_ring",
        "concurrent_producers",
        "copies_are_unordered_until_a_barrier",
        "optional_packets",
        "kernel_entry_point",
        "rejections",
    ],
)
def test_case(cases, name):
    assert cases(name)[-1] == "done"
