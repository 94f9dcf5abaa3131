"""From a kernel's Metal source, through clang and SPIR-V, to Mesa's report on its machine code."""

import functools
import itertools
import os
import re
import subprocess
import sys
from inspect import getsource
from pathlib import Path
from typing import NamedTuple

from ..build import TYPE_CHECK_FLAGS, preprocess
from ..cache import cached, text_of
from ..errors import CompileError
from ..text.translate import entry_name, parameters, to_cpp
from ..toolchain import run_tool
from .legalize import for_mesa, for_the_optimizer

INSTRUCTION_CACHE = 12 * 1024

_HERE = Path(__file__).parent
_USER_CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
ROOT = Path(os.environ.get("MLXPOOL_M1_ROOT") or _USER_CACHE / "mlxpool-m1")

# Text passes from it to the root's tools, so it is of their release of LLVM.
_CLANG = "clang++-19"
_FLAGS = (
    *(*TYPE_CHECK_FLAGS, "--target=spir64", "-include", _HERE / "spirv.h", "-w"),
    *("-O2", "-Xclang", "-disable-llvm-passes", "-S", "-emit-llvm"),
)
_OPTIMIZE = (
    "-passes=default<O2>,function(infer-address-spaces)",
    "-assume-default-is-flat-addrspace",
    # An M1's instructions are scalar.
    *("-vectorize-loops=false", "-vectorize-slp=false", "-disable-vector-combine"),
    "-disable-loop-idiom-all",  # a GPU has no memmove to call
)
_MESA = {
    "OCL_ICD_VENDORS": "libRusticlOpenCL.so.1",
    "RUSTICL_ENABLE": "asahi",
    "AGX_MESA_DEBUG": "shaderdb",
    "MESA_SHADER_CACHE_DISABLE": "true",
}


class Footprint(NamedTuple):
    instructions: int
    code_bytes: int
    registers: int  # of 32 bits
    threads: int  # that a threadgroup could have with so many registers, of 1,024
    spills: int  # stores to the stack
    stack_bytes: int  # for spills, and for locals that are indexed at run time

    @property
    def fits(self) -> bool:
        return not self.spills and self.code_bytes <= INSTRUCTION_CACHE


def footprint(source: str, threadgroup: int) -> Footprint:
    """Raises `CompileError` if clang, the translator or Mesa fails."""
    code = for_mesa(_to_llvm(source, threadgroup))

    def compile_to(report: Path) -> None:
        report.write_text(_by_mesa(_to_spirv(code, report.parent)))

    report = cached(f"{_MESA} {code}", compile_to).read_text()
    summary = re.search(r"shader: \d+ instrs.*", report)
    if not summary:
        raise CompileError(report)
    labels = ("instrs", "code size", "gprs", "threads", "spills", "scratch")
    counts = Footprint(*(int(re.search(rf"(\d+)(:\d+)? {x}", summary[0])[1]) for x in labels))
    # Mesa counts registers in halves.
    return counts._replace(registers=-(-counts.registers // 2))


def _to_llvm(source: str, threadgroup: int) -> str:
    source = source.replace("metal::fast::", "native::")
    # So that Mesa, like Metal, may load the arguments once for all threads.
    source = source.replace("\n  const constant ", "\n  const __constant ")
    name = entry_name(source)
    cpp = to_cpp(name, source, preprocess(source)) + _entry(source, threadgroup)
    # Inline functions leave no copies of their own to compile.
    cpp = re.sub(rf'void {name}\(|(?<="C" )void', r"inline \g<0>", cpp)

    def compile_to(file: Path) -> None:
        plain = run_tool(_CLANG, *_FLAGS, "-", "-o", "-", stdin=cpp)
        _run_llvm("opt", *_OPTIMIZE, "-S", "-o", file, stdin=for_the_optimizer(plain))

    recipe = _FLAGS, _OPTIMIZE, getsource(for_the_optimizer), text_of("m1/*.h", "shim/*.h")
    return cached(f"{recipe} {cpp}", compile_to).read_text()


def _to_spirv(code: str, folder: Path) -> Path:
    bitcode, spirv = folder / "kernel.bc", folder / "kernel.spv"
    tidying = "-passes=sroa,scalarizer,instcombine<no-verify-fixpoint>"
    _run_llvm("opt", tidying, "-o", bitcode, stdin=code)
    # For version 1.4, the translator leaves constants out of the entry's interface.
    _run_llvm("llvm-spirv", "--spirv-max-version=1.3", bitcode, "-o", spirv)
    return spirv


def _run_llvm(tool: str, *arguments: str | Path, stdin: str = "") -> None:
    run_tool(*_loader(), ROOT / f"usr/bin/{tool}-19", *arguments, stdin=stdin)


def _entry(source: str, threadgroup: int) -> str:
    buffers = [item for item in parameters(source) if item.is_buffer]
    spaces = ("__constant" if "constant" in item.type else "__global" for item in buffers)
    declared = (
        f"{space} char* __restrict {x.name}" for space, x in zip(spaces, buffers, strict=True)
    )
    return (
        f"__attribute__((flatten, reqd_work_group_size({threadgroup}, 1, 1)))\n"
        f"__kernel void measured({', '.join(declared)}) {{\n"
        f"  emulator::Address buffers[] = {{{', '.join(f'ulong({x.name})' for x in buffers)}}};\n"
        f"  emulator::Thread self = emulator::this_thread({threadgroup});\n"
        "  emulator_entry(buffers, &self);\n"
        "}\n"
    )


def _loader() -> tuple[str | Path, ...]:
    """Starts a program with the root's own C library, which may be newer than this machine's."""
    loader = next(ROOT.glob("usr/lib/*/ld-linux*"), None)
    if loader is None:
        raise RuntimeError(f"Mesa is not in {ROOT}. Run scripts/install-m1-compiler.")
    return (loader, "--library-path", loader.parent)


@functools.cache
def _server() -> subprocess.Popen[str]:
    """One process serves many kernels, since Mesa takes a second to start."""

    def compile_to(library: Path) -> None:
        run_tool(_CLANG, "-xc", "-shared", "-nostdlib", _HERE / "fences.c", "-o", library)

    shim = ("--preload", f"libasahi_noop_drm_shim.so {cached(text_of('m1/*.c'), compile_to)}")
    return subprocess.Popen(
        (*_loader(), *shim, Path(sys.executable).resolve(), "-I", _HERE / "server.py"),
        cwd=ROOT,
        env=_MESA,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def _by_mesa(spirv: Path) -> str:
    server, lines = _server(), []
    print(spirv, file=server.stdin, flush=True)
    # Some of Mesa's errors repeat without end.
    for line in itertools.islice(server.stdout, 100):
        if line == "done\n":
            return "".join(lines)
        lines.append(line)
    _server.cache_clear()
    server.kill()
    raise CompileError(f"Mesa ended with status {server.wait()}:\n{''.join(lines[:10])}")
