"""The disk cache of compiled kernels, and the source text that it is keyed by."""

import os
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from support.launch import ROOT

from sdmacoll._base import settings
from sdmacoll._base.installation import get_include
from sdmacoll._gpu import program
from sdmacoll._gpu.cache import cached


def entry(folder):
    (path,) = (path for path in folder.iterdir() if not path.suffix)
    return path


def test_an_entry_is_built_once_and_is_private(tmp_path):
    folder = tmp_path / "new" / "cache"
    assert cached(folder, b"key", lambda: b"first") == b"first"
    assert cached(folder, b"key", lambda: b"second") == b"first"
    assert all(path.stat().st_mode & 0o077 == 0 for path in [folder, *folder.iterdir()])
    assert cached(folder, b"other key", lambda: b"third") == b"third"


def test_of_many_at_once_one_builds(tmp_path):
    builds = []

    def build():
        builds.append(None)
        time.sleep(0.1)
        return b"code" * 100_000

    with ThreadPoolExecutor(8) as pool:
        results = set(pool.map(lambda _: cached(tmp_path, b"key", build), range(8)))
    assert (len(builds), results) == (1, {b"code" * 100_000})


@pytest.mark.parametrize(
    "spoil",
    [
        lambda path: path.write_bytes(b""),
        lambda path: path.write_bytes(path.read_bytes()[:-1]),
        lambda path: path.write_bytes(path.read_bytes()[:-1] + b"!"),
        lambda path: path.chmod(0o666),
        lambda path: path.symlink_to(path.rename(path.with_suffix(".moved"))),
        lambda path: (path.unlink(), os.mkfifo(path)),
    ],
    ids=["empty", "cut", "changed", "writable", "link", "pipe"],
)
def test_a_doubtful_entry_is_replaced(tmp_path, spoil):
    cached(tmp_path, b"key", lambda: b"first")
    spoil(entry(tmp_path))
    assert cached(tmp_path, b"key", lambda: b"second") == b"second"
    assert cached(tmp_path, b"key", lambda: b"third") == b"second"


@pytest.mark.parametrize("trouble", ["writable", "foreign"])
def test_a_folder_that_others_control_is_not_used(tmp_path, monkeypatch, trouble):
    cached(tmp_path, b"key", lambda: b"first")
    before = entry(tmp_path).read_bytes()
    if trouble == "writable":
        tmp_path.chmod(0o777)
    else:
        monkeypatch.setattr(os, "geteuid", lambda: tmp_path.stat().st_uid + 1)
    assert cached(tmp_path, b"key", lambda: b"second") == b"second"
    assert entry(tmp_path).read_bytes() == before


def test_trouble_with_writing_only_costs_a_build(tmp_path):
    (tmp_path / "file").touch()
    assert cached(tmp_path / "file" / "cache", b"key", lambda: b"code") == b"code"
    assert cached(None, b"key", lambda: b"code") == b"code"

    folder = tmp_path / "cache"
    cached(folder, b"key", lambda: b"first")
    path = entry(folder)
    path.unlink()
    path.mkdir()
    assert cached(folder, b"key", lambda: b"second") == b"second"
    assert {path.suffix for path in folder.iterdir()} == {"", ".lock"}


def test_a_failed_build_leaves_no_entry(tmp_path):
    with pytest.raises(ZeroDivisionError):
        cached(tmp_path, b"key", lambda: 1 / 0)
    assert cached(tmp_path, b"key", lambda: b"code") == b"code"


@pytest.mark.parametrize(
    ("text", "base", "folder"),
    [
        ("", "", Path("/home/someone/.cache/sdmacoll")),
        ("", "/fast", Path("/fast/sdmacoll")),
        ("~/kernels", "/fast", Path("/home/someone/kernels")),
        ("none", "", None),
    ],
)
def test_the_setting(monkeypatch, text, base, folder):
    monkeypatch.setenv("HOME", "/home/someone")
    monkeypatch.setenv("XDG_CACHE_HOME", base)
    monkeypatch.setenv("SDMACOLL_CACHE", text)
    assert settings.CACHE.get() == folder


def test_the_program_holds_every_kernel_and_each_header_once():
    source = program.source()
    written = "".join(path.read_text() for path in ROOT.glob("csrc/kernels/*.cpp"))
    assert len(set(program.kernel_names(source))) == written.count("SDMACOLL_KERNEL ") > 0
    assert '#include "' not in source
    assert source.count("struct Queue {") == 1
    assert Path(get_include(), "sdmacoll", "ring.h").is_file()
