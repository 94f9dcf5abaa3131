"""Compile a kernel for a GPU that clang knows, to estimate what it costs on Apple's.

AMD's RDNA 2 stands in: like an M1 it has 32 lanes, 32-bit registers, separate registers for values
that all lanes share, and no bfloat instructions.
"""

import re
from pathlib import Path
from typing import NamedTuple

from .build import SHIM, TYPE_CHECK_FLAGS, preprocess
from .cache import cached, text_of
from .text.translate import entry_name, parameters, to_cpp
from .toolchain import run_clang

_FLAGS = (
    *TYPE_CHECK_FLAGS,
    *("--target=amdgcn-amd-amdhsa", "-mcpu=gfx1030", "-nogpulib", "-O2", "-S", "-w"),
    *("-Xclang", "-cl-ext=+__opencl_c_generic_address_space"),
    *("-Xclang", "-cl-ext=+__opencl_c_program_scope_global_variables"),
    *("-include", SHIM.with_name("stand_in_gpu.h")),
    *("-mllvm", "-amdgpu-function-calls=false"),
)


class Footprint(NamedTuple):
    registers: int
    code_bytes: int
    # Memory for locals that did not fit registers, or that are indexed at run time.
    stack_bytes: int

    @property
    def fits_an_m1(self) -> bool:
        """Its threads have 128 registers each, and its instruction cache holds 12 KB."""
        return self.registers <= 128 and self.code_bytes <= 12 * 1024


def footprint(source: str) -> Footprint:
    def compile_to(assembly: Path) -> None:
        cpp = to_cpp(entry_name(source), source, preprocess(source)) + _entry(source)
        run_clang(*_FLAGS, "-", "-o", assembly, stdin=cpp)

    key = text_of("stand_in.py", "text/translate.py", "shim/*.h") + source
    summary = cached(key, compile_to).read_text().rpartition("; Kernel info:")[2]
    labels = ("NumVgprs", "codeLenInByte", "ScratchSize")
    return Footprint(*(int(re.search(rf"; {label}\W+(\d+)", summary)[1]) for label in labels))


def _entry(source: str) -> str:
    names = [item.name for item in parameters(source) if item.is_buffer]
    return (
        f"__kernel void stand_in({', '.join(f'__global char* __restrict {x}' for x in names)}) {{\n"
        f"  emulator::Address buffers[] = {{{', '.join(f'ulong({x})' for x in names)}}};\n"
        "  emulator::Thread self = emulator::this_thread();\n"
        "  emulator_entry(buffers, &self);\n"
        "}\n"
    )
