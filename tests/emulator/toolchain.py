"""Find and run the compiler and the other tools."""

import functools
import shutil
import subprocess
import sys
from pathlib import Path

from .errors import CompileError

# The first release with `-ffloat16-excess-precision`, which makes `half` round as on a GPU.
OLDEST_CLANG = 16
PACKAGES = {"ld": "binutils", "readelf": "binutils", "addr2line": "binutils", "cpp": "g++"}


def run_tool(*command: str | Path, stdin: str = "") -> str:
    """Return a tool's output, or raise its diagnostics as a `CompileError`."""
    result = subprocess.run(command, input=stdin, capture_output=True, encoding="utf-8")
    if result.returncode:
        raise CompileError(result.stderr)
    return result.stdout


@functools.cache
def find_clang() -> str | None:
    """Return the newest usable clang++ on PATH."""
    for version in range(40, OLDEST_CLANG - 1, -1):
        if path := shutil.which(f"clang++-{version}"):
            return path
    path = shutil.which("clang++")
    if path and int(run_tool(path, "-dumpversion").split(".")[0]) >= OLDEST_CLANG:
        return path
    return None


def run_clang(*arguments: str | Path, stdin: str = "") -> str:
    clang = find_clang()
    if clang is None:
        raise RuntimeError(missing_tools())
    return run_tool(clang, *arguments, stdin=stdin)


@functools.cache
def missing_tools() -> str | None:
    """Return why the emulator cannot run on this machine, or None if it can."""
    if sys.platform != "linux":
        return "the Metal emulator runs on Linux only"
    if find_clang() is None:
        return f"the Metal emulator needs clang++ {OLDEST_CLANG} or later (apt install clang-19)"
    for tool, package in PACKAGES.items():
        if not shutil.which(tool):
            return f"the Metal emulator needs {tool} (apt install {package})"
    resources = Path(run_clang("-print-resource-dir").strip())
    if not any(resources.glob("lib/*/libclang_rt.asan*")):
        package = f"libclang-rt-{resources.name}-dev"
        return f"the Metal emulator needs clang's sanitizer runtime (apt install {package})"
    return None
