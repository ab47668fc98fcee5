"""Whatever we declare by hand agrees with its maker's headers."""

import ctypes
import importlib
import re

import pytest
from support.launch import ROOT, run, succeeded
from support.references import CUDA, HIP_HEADERS, LINUX_HEADERS, WHEELS

from sdmacoll._gpu import compiler, kfd_abi

pytestmark = pytest.mark.full

C_TYPES = {
    ctypes.c_int: "int",
    ctypes.c_size_t: "size_t",
    ctypes.c_void_p: "u64",
    ctypes.c_char_p: "char*",
}


def c_type(kind):
    return C_TYPES.get(kind) or c_type(kind._type_) + "*"


def output_of(folder, source, *flags):
    if isinstance(source, str):
        (folder / "main.cpp").write_text(source)
        source = folder / "main.cpp"
    includes = ["-Icsrc/include", "-Icsrc/host", f"-I{folder}"]
    succeeded(run(["c++", "-std=c++17", *includes, *flags, source, "-o", folder / "main"]))
    return succeeded(run([folder / "main"]))


def test_hip_cuda_and_nvrtc(tmp_path):
    checks = [
        f"CHECK_ONE({name}, int({', '.join(map(c_type, parameters))}))\n"
        for name, parameters in compiler.signatures("nvidia").items()
    ]
    (tmp_path / "nvrtc_checks.h").write_text("".join(checks))
    source = ROOT / "tests" / "native" / "gpu_declarations.cpp"
    # Without HIP's C++ overloads, a function's name has one type.
    flags = ["-D__HIP_PLATFORM_AMD__", "-D__HIP_DISABLE_CPP_FUNCTIONS__"]
    assert output_of(tmp_path, source, *flags, f"-I{HIP_HEADERS}", f"-I{CUDA}/include") == ""


def test_hiprtc():
    """No package of ours has hiprtc.h, but tinygrad has bindings that were generated from it."""
    text = (WHEELS / "tinygrad" / "runtime" / "autogen" / "hip.py").read_text()
    words = {"hiprtcProgram": "u64", "ctypes.c_int32": "int", "ctypes.c_char": "char"}
    for name, parameters in compiler.signatures("amd").items():
        result, *real = re.search(rf"@dll.bind\((.*)\)\ndef {name}\(", text)[1].split(", ")
        real = [kind.replace("c.POINTER[", "").replace("]", "*") for kind in real]
        real = [re.sub(r"[\w.]+", lambda word: words.get(word[0], word[0]), kind) for kind in real]
        assert (result, real) == ("ctypes.c_uint32", list(map(c_type, parameters))), name


def test_kfd(tmp_path):
    structures = {
        kfd_abi.Version: "get_version",
        kfd_abi.CreateQueue: "create_queue",
        kfd_abi.DestroyQueue: "destroy_queue",
        kfd_abi.Allocate: "alloc_memory_of_gpu",
        kfd_abi.Free: "free_memory_of_gpu",
        kfd_abi.Map: "map_memory_to_gpu unmap_memory_from_gpu",
    }
    assert set(structures) == {
        kind for kind in ctypes.Structure.__subclasses__() if kind.__module__ == kfd_abi.__name__
    }
    ours = {
        "KFD_IOC_QUEUE_TYPE_SDMA_BY_ENG_ID": kfd_abi.SDMA_BY_ENG_ID,
        "KFD_MAX_QUEUE_PERCENTAGE": kfd_abi.FULL_PERCENTAGE,
        "KFD_MAX_QUEUE_PRIORITY / 2": kfd_abi.NORMAL_PRIORITY,
        "KFD_IOCTL_MAJOR_VERSION": kfd_abi.FIRST_VERSION[0],
    }
    history = (LINUX_HEADERS / "linux" / "kfd_ioctl.h").read_text()
    assert re.search(r"{}\.{} - .*SDMA engine ID".format(*kfd_abi.FIRST_VERSION), history)
    for structure, requests in structures.items():
        for request in requests.split():
            real = f"kfd_ioctl_{request}_args"
            ours[f"AMDKFD_IOC_{request.upper()}"] = getattr(kfd_abi, request.upper())
            ours[f"sizeof({real})"] = ctypes.sizeof(structure)
            for name, _ in structure._fields_:
                if not name.startswith("_"):
                    ours[f"offsetof({real}, {name})"] = getattr(structure, name).offset
                    ours[f"sizeof({real}::{name})"] = getattr(structure, name).size
    flags = "VRAM GTT DOORBELL UNCACHED COHERENT NO_SUBSTITUTE PUBLIC EXECUTABLE WRITABLE"
    ours |= {f"KFD_IOC_ALLOC_MEM_FLAGS_{flag}": getattr(kfd_abi, flag) for flag in flags.split()}

    prints = "".join(f'printf("%u\\n", unsigned({expression}));' for expression in ours)
    headers = ["cstddef", "cstdio", "linux/kfd_ioctl.h"]
    source = "".join(f"#include <{name}>\n" for name in headers) + f"int main() {{{prints}}}"
    for folder in ("linux", "drm"):  # only these, since the C library there is not ours
        (tmp_path / folder).symlink_to(LINUX_HEADERS / folder)
    assert dict(zip(ours, map(int, output_of(tmp_path, source).split()), strict=True)) == ours


SOURCE, TARGET, VALUE = 0x7F12_3456_0001, 0x7E00_ABCD_1020, 0x1_CAFE_F00D


def halves(union, field, value):
    return {
        f"{union}_LO": {f"{field}_31_0": value & 0xFFFF_FFFF},
        f"{union}_HI": {f"{field}_63_32": value >> 32},
    }


def test_packets_equal_those_built_from_rocr_structures(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(WHEELS)
    rocr = importlib.import_module("tinygrad.runtime.autogen.amd_gpu")
    address, destination = halves("ADDR", "addr", TARGET), halves("DST_ADDR", "dst_addr", TARGET)
    cases = {
        f"copy_packet({TARGET}, {SOURCE}, kMaxCopyBytes)": (
            "COPY_LINEAR",
            {"op": rocr.SDMA_OP_COPY, "sub_op": rocr.SDMA_SUBOP_COPY_LINEAR},
            {"COUNT": {"count": 2**22 - 1}} | halves("SRC_ADDR", "src_addr", SOURCE) | destination,
        ),
        f"add_packet({TARGET}, {VALUE})": (
            "ATOMIC",
            {"op": rocr.SDMA_OP_ATOMIC, "operation": rocr.SDMA_ATOMIC_ADD64},
            address | halves("SRC_DATA", "src_data", VALUE),
        ),
        f"fence_packet({TARGET}, 77)": (
            "FENCE",
            {"op": rocr.SDMA_OP_FENCE},
            address | {"DATA": {"data": 77}},
        ),
        f"poll_packet({TARGET}, 7, 255)": (
            "POLL_REGMEM",
            {"op": rocr.SDMA_OP_POLL_REGMEM, "func": 5, "mem_poll": 1},
            address
            | {"VALUE": {"value": 7}, "MASK": {"mask": 255}}
            | {"DW5": {"interval": 4, "retry_count": 0xFFF}},
        ),
        f"timestamp_packet({TARGET})": (
            "TIMESTAMP",
            {"op": rocr.SDMA_OP_TIMESTAMP, "sub_op": rocr.SDMA_SUBOP_TIMESTAMP_GET_GLOBAL},
            address,
        ),
        f"fill_packet({TARGET}, 99, 256)": (
            "CONSTANT_FILL",
            {"op": rocr.SDMA_OP_CONST_FILL, "fillsize": 2},
            destination | {"DATA": {"src_data_31_0": 99}, "COUNT": {"count": 255}},
        ),
    }
    source = f"""
        #include <cstdio>
        #include "sdmacoll/packets.h"
        using namespace sdmacoll;
        int main() {{
          for (Packet packet : (const Packet[]){{{", ".join(cases)}}}) {{
            for (int i = 0; i < 32; ++i) printf("%02x", ((u8*)&packet)[i]);
            puts("");
          }}
        }}"""
    ours = output_of(tmp_path, source).split()
    for words, (name, header, unions) in zip(ours, cases.values(), strict=True):
        packet = getattr(rocr, f"rocr_AMD_SDMA_PKT_{name}_TAG")()
        for union, fields in ({"HEADER": header} | unions).items():
            part = getattr(packet, f"{union}_UNION")
            for field, value in fields.items():
                assert getattr(part, field) == 0
                setattr(part, field, value)
            setattr(packet, f"{union}_UNION", part)
        assert words == bytes(packet).ljust(32, b"\0").hex(), name
