"""The program behind hiprtc: options as arguments, files on stdin, a code object on stdout."""

import fcntl
import hashlib
import os
import re
import struct
import subprocess
import sys
import tempfile
from pathlib import Path

HOME = Path(__file__).parents[1]
INVALID_OPTION, COMPILATION = 5, 6
KERNEL = re.compile(
    rb'(?:extern\s*"C"|__attribute__\(\(used\)\))\s*void\s+(\w+)\s*\([^;{}]*\)\s*\{'
)
ARCH = re.compile(r"--(?:offload-arch|gpu-architecture)=(gfx[0-9a-f]{3,4})(:[a-z]+[+-])*")
PASSED_ON = ("-I", "-D", "-U", "-std=", "--std=", "-ffp-contract=")
IGNORED = ("-O", "-W", "-f", "-m", "-nogpu")


def fail(result, message):
    sys.stderr.write(message)
    sys.exit(result)


def parse(options):
    arch, flags = os.environ.get("SIMGPU_ARCH", "gfx942"), ["-std=c++17"]
    options = iter(options)
    for option in options:
        if match := ARCH.fullmatch(option):
            arch = match[1]
        elif option.startswith(PASSED_ON):
            flags.append(option + next(options, "") if len(option) == 2 else option)
        elif not option.startswith(IGNORED):
            fail(INVALID_OPTION, f"error: unknown argument: '{option}'\n")
    return arch, flags


def cxx(folder, *arguments):
    environment = {name: value for name, value in os.environ.items() if name != "LD_PRELOAD"}
    done = subprocess.run(["c++", *arguments], cwd=folder, env=environment, capture_output=True)
    if done.returncode:
        fail(COMPILATION, done.stderr.decode(errors="replace"))
    return done.stdout


def build(folder, source, flags):
    flags = [f"-I{Path(flag[2:]).absolute()}" if flag[:2] == "-I" else flag for flag in flags]
    flags = ["-x", "c++", "-I.", "-include", HOME / "include" / "kernel_prelude.h", *flags]
    text = cxx(folder, *flags, "-E", "-P", source)
    language = [flag for flag in flags if str(flag).startswith(("-std", "--std", "-f"))]
    library = HOME / "kernels" / hashlib.sha256(text + repr(language).encode()).hexdigest()
    with open(library.with_suffix(".lock"), "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not library.exists():
            with open(source, "ab") as file:
                file.writelines(b"\nSIMGPU_ENTRY(%s)" % name for name in KERNEL.findall(text))
            partial = library.with_suffix(".partial")
            shared = ["-O2", "-fno-strict-aliasing", "-fno-gnu-unique", "-fPIC", "-shared"]
            shared.append("-Wl,-Bsymbolic")  # a kernel may be named like a function of libc
            cxx(folder, "-ffp-contract=off", *flags, *shared, source, "-o", partial)
            partial.rename(library)
    return library.read_bytes()


def main():
    arch, flags = parse(sys.argv[1:])
    parts = sys.stdin.buffer.read().split(b"\0")[:-1]
    with tempfile.TemporaryDirectory(dir=HOME / "kernels") as folder:
        paths = [Path(folder, os.fsdecode(name).lstrip("/")) for name in parts[::2]]
        for path, text in zip(paths, parts[1::2], strict=True):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(text)
        library = build(folder, paths[0], flags)
    sys.stdout.buffer.write(
        struct.pack("8s48sQ", b"SIMGPU1", arch.encode(), len(library)) + library
    )


if __name__ == "__main__":
    main()
