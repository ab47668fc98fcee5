"""No signal overtakes its data on InfiniBand or RoCE. TCP cannot show it, so calls must."""

from support.launch import run, succeeded


def test_a_put_is_flushed_and_read_back_before_its_signal(tmp_path):
    sources = [
        "tests/native/landing_order.cpp",
        *(f"csrc/host/{name}.cpp" for name in ("net_region", "net_worker", "net_ucx")),
    ]
    flags = ["-std=c++17", "-pthread", "-Icsrc/include", "-Icsrc/host"]
    succeeded(run(["c++", *flags, *sources, "-o", tmp_path / "check", "-ldl"], deadline=200))
    assert succeeded(run([tmp_path / "check"])) == "in order\n"
