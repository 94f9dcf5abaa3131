"""Lint a kernel's source and compile it into a sanitized shared library."""

import platform
import re
from pathlib import Path

from . import lint
from .cache import cached, text_of
from .errors import SOURCE_NAME, KernelError, quote_source
from .toolchain import run_clang, run_tool
from .translate import to_cpp

_BUILD_FILES = ("build.py", "lint.py", "tokens.py", "translate.py", "metal_shim.h", "interface.h")
SANITIZERS = "-fsanitize=address,undefined"

PREPROCESS_FLAGS = [
    *("-xc++", "-std=c++14", "-E", "-nostdinc", "-undef"),
    *("-D__METAL__", "-D__METAL_VERSION__=310", "-Werror=macro-redefined"),
]
COMMON_FLAGS = [
    f"-I{Path(__file__).parent}",
    *("-nostdinc", "-ferror-limit=5", "-fno-caret-diagnostics", "-fno-show-column"),
    *("-Wno-unknown-attributes", "-Werror=return-type"),
    # Metal reads `0.5` as a float.
    *("-Xclang", "-cl-single-precision-constant"),
]
# C++ for OpenCL is the dialect of clang nearest to Metal: locals have an address space of their
# own, and a struct can be copied from one address space to another. It is C++17; Metal is C++14.
TYPE_CHECK_FLAGS = [
    *COMMON_FLAGS,
    *("-xclcpp", "-cl-std=clc++2021", "-cl-no-stdinc", "-fsyntax-only"),
    *("-Werror=pre-c++17-compat", "-Werror=c++20-extensions", "-Werror=c++2b-extensions"),
]
COMPILE_FLAGS = [
    *COMMON_FLAGS,
    *("-xc++", "-std=c++14", "-c", "-O0", "-fPIC", "-fno-exceptions", "-fno-rtti", "-w"),
    *("-gline-tables-only", "-gdwarf-4", "-ftrivial-auto-var-init=pattern"),
    *("-ffp-contract=off", "-Xclang", "-ffloat16-excess-precision=none"),
    *(SANITIZERS, "-fno-sanitize=function,vptr", "-fno-sanitize-recover=all"),
    "-fsanitize-address-use-after-return=never",
    # One section a function lets the lint read the call graph from the relocations.
    "-ffunction-sections",
    *(["-mf16c"] if platform.machine() == "x86_64" else []),
]


def build_kernel(name: str, source: str) -> Path:
    """Return the library for `source`. One exists only if the source passed every check."""
    try:
        return cached(
            text_of(*_BUILD_FILES) + source, lambda library: _build(name, source, library)
        )
    except KernelError as error:
        raise type(error)(f"{name}:\n{quote_source(str(error), source)}") from None


def _build(name: str, source: str, library: Path) -> None:
    lint.check_ascii(source)
    # The shim stands in for Metal's standard headers.
    text = re.sub(r"#include <metal_\w+>", "", source)
    preprocessed = run_clang(*PREPROCESS_FLAGS, "-", stdin=f'#line 1 "{SOURCE_NAME}"\n{text}')
    lint.check_tokens(preprocessed)

    cpp = to_cpp(name, source, preprocessed)
    run_clang(*TYPE_CHECK_FLAGS, "-", stdin=cpp)
    object_file = library.with_suffix(".o")
    run_clang(*COMPILE_FLAGS, "-", "-o", object_file, stdin=cpp)
    lint.check_recursion(object_file)
    # Calling the linker directly saves starting clang twice more.
    run_tool("ld", "-shared", "-Bsymbolic", object_file, "-o", library)
