"""Lint a kernel's source and compile it into a sanitized shared library."""

import functools
import platform
import re
from collections.abc import Sequence
from pathlib import Path

import mlx.core as mx

from .alignment import with_cudas_rule
from .cache import cached, text_of
from .errors import SOURCE_NAME, KernelError, quote_source
from .text import lint
from .text.translate import to_cpp
from .toolchain import run_clang, run_tool

SANITIZERS = "-fsanitize=address,undefined"

SHIM = Path(__file__).parent / "shim" / "metal_stdlib.h"
_BUILD_FILES = ("alignment.py", "build.py", "text/*.py", "shim/*.h")

_PREPROCESS_FLAGS = (
    *("-xc++", "-std=c++14", "-nostdinc", "-undef"),
    *("-D__METAL__", "-D__METAL_VERSION__=310", "-Werror"),
)
_COMMON_FLAGS = (
    *("-nostdinc", "-ferror-limit=5", "-fno-caret-diagnostics", "-fno-show-column"),
    *("-Wno-unknown-attributes", "-Werror=return-type"),
    # Metal reads `0.5` as a float.
    *("-Xclang", "-cl-single-precision-constant"),
)
# C++ for OpenCL is the dialect of clang nearest to Metal: locals have an address space of their
# own, and a struct can be copied from one address space to another. It is C++17; Metal is C++14.
TYPE_CHECK_FLAGS = (
    *("-xclcpp", "-cl-std=clc++2021", "-cl-no-stdinc", *_COMMON_FLAGS),
    *("-Werror=pre-c++17-compat", "-Werror=c++20-extensions", "-Werror=c++2b-extensions"),
)
_COMPILE_FLAGS = (
    *("-xc++", "-std=c++14", *_COMMON_FLAGS),
    *("-O0", "-fPIC", "-fno-exceptions", "-fno-rtti", "-w", "-ftrivial-auto-var-init=pattern"),
    *("-ffp-contract=off", "-Xclang", "-ffloat16-excess-precision=none"),
    *(SANITIZERS, "-fno-sanitize-recover=all", "-fstrict-flex-arrays=3"),
    # Each of these costs compile time, and finds nothing that the runner's checks miss.
    "-fno-sanitize=function,vptr,null,pointer-overflow,object-size",
    *("-fsanitize-address-use-after-return=never", "-mllvm", "-asan-globals=0"),
    # Every load and store calls the runner, even one that repeats the last.
    *("-fsanitize-address-outline-instrumentation", "-mllvm", "-asan-opt-same-temp=0"),
    *("-mllvm", "-asan-memory-access-callback-prefix=emulator_"),
    # One section a function lets the lint read the call graph from the relocations.
    "-ffunction-sections",
    *(["-mf16c"] if platform.machine() == "x86_64" else []),
)
_LINE_TABLES = ("-gline-tables-only", "-gdwarf-4")


def build_kernel(name: str, source: str, *, line_tables: bool = False) -> Path:
    """Return the library for `source`. One exists only if the source passed every check.

    Line tables slow the build and move no instruction, so they wait until a fault needs them.
    """
    flags = _LINE_TABLES if line_tables else ()
    key = f"{text_of(*_BUILD_FILES)} {mx.__version__} {flags} {source}"
    try:
        return cached(key, lambda library: _build(name, source, library, flags))
    except KernelError as error:
        raise type(error)(f"{name}:\n{quote_source(str(error), source)}") from None


def preprocess(source: str) -> str:
    # The shim stands in for Metal's standard headers.
    text = re.sub(r"#include <metal_\w+>", "", source)
    # GCC's preprocessor starts in a quarter of clang's time.
    return run_tool("cpp", *_PREPROCESS_FLAGS, "-", stdin=f'#line 1 "{SOURCE_NAME}"\n{text}')


def _build(name: str, source: str, library: Path, flags: Sequence[str]) -> None:
    lint.check_ascii(source)
    preprocessed = preprocess(source)
    lint.check_tokens(preprocessed)

    cpp = to_cpp(name, source, preprocessed)
    run_clang(*_with_shim(TYPE_CHECK_FLAGS), "-fsyntax-only", "-", stdin=cpp)
    object_file, cpp = library.with_suffix(".o"), with_cudas_rule(cpp)
    run_clang(*_with_shim(_COMPILE_FLAGS), *flags, "-c", "-", "-o", object_file, stdin=cpp)
    lint.check_recursion(object_file)
    # Calling the linker directly saves starting clang twice more.
    run_tool("ld", "-shared", "-Bsymbolic", object_file, "-o", library)


@functools.cache
def _with_shim(flags: tuple[str, ...]) -> tuple[str | Path, ...]:
    """Return `flags` and the shim, precompiled for them."""

    def precompile(header: Path) -> None:
        options = ("-Xclang", "-emit-pch", "-Xclang", "-fno-pch-timestamp")
        run_clang(*flags, *options, "-c", SHIM, "-o", header)

    return (*flags, "-include-pch", cached(f"{SHIM} {flags} {text_of('shim/*.h')}", precompile))
