"""Assembles a kernel's text. Metal and CUDA differ only in the dialect and the signature."""

import re
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from importlib.resources import files

from mlxpool.core.launch import Kernel

_INCLUDE = re.compile(r'#include "(.+)\.metal"')


@cache
def kernel_file(name: str) -> str:
    return files("mlxpool.metal").joinpath(f"{name}.metal").read_text(encoding="ascii")


def _lines(name: str, read: Callable[[str], str], seen: set[str]) -> Iterator[str]:
    """Neither compiler is given a folder to include from, so each file is spliced in, once."""
    if name in seen:
        return
    seen.add(name)
    for line in read(name).splitlines():
        if included := _INCLUDE.fullmatch(line):
            yield from _lines(included[1], read, seen)
        elif line != "#pragma once":
            yield line
    yield ""


def header(kernel: Kernel, read: Callable[[str], str]) -> str:
    """`read` gives the text of a file, such as "schedules/windows/direct" or "dialect"."""
    seen: set[str] = set()
    lines = [line for name in ("dialect", *kernel.files) for line in _lines(name, read, seen)]
    settings = [f"#define POOL_TRUSTED_LANES {kernel.trusted_lanes}"]
    settings += ["#define POOL_WIDE_INDEX"] * kernel.wide_index
    return "\n".join([*settings, *lines, kernel.declarations])


def parameter(pointer: str) -> str:
    """The entry function's name for the buffer behind a field such as "b.load.scale"."""
    return re.sub(r"\W+", "_", pointer.removeprefix("b.")).rstrip("_")


def memory(kernel: Kernel, space: str) -> str:
    """Declares the threadgroup memory that `body` uses."""
    chunks = -(-kernel.shared_bytes // 16)
    return f"  {space} uint4 memory[{chunks}];\n" if chunks else ""


def must_be_wary(kernel: Kernel, scope: str = "") -> str:
    """The one test of alignment, of every input. Outputs are new arrays, which are aligned.

    Scalars need none, and would often fail it: on CUDA, MLX packs them 8 bytes apart.
    """
    names = (parameter(name) for name, _ in kernel.inputs if name not in kernel.scalars)
    tests = (f"{scope}pool_misalignment<POOL_TRUSTED_LANES>({x})" for x in names)
    return " | ".join(["0", *tests])


def body(
    kernel: Kernel, arguments: Sequence[str], thread: Sequence[str], view_strides: bool = False
) -> str:
    """The entry function's statements.

    `arguments` are expressions for `kernel.arguments`, and `thread` for the group's x and y, the
    groups along x and y, the thread's index in its group and the group's size.
    """
    fields = dict([*zip(kernel.arguments, arguments, strict=True), *kernel.constants])
    fields.update({name: parameter(name) for name, _ in kernel.inputs + kernel.outputs})
    if view_strides:
        fields.update({name: f"source_strides[{axis}]" for name, axis in kernel.view_strides})
    x, y, groups_x, groups_y, index, size = thread
    lines = [
        f"{kernel.params} p = {{}};",
        f"{kernel.buffers} b = {{}};",
        *(f"{name} = {value};" for name, value in fields.items()),
        "PoolThread t = {};",
        f"t.group = pool_index({y}) * pool_index({groups_x}) + pool_index({x});",
        f"t.groups = pool_index({groups_y}) * pool_index({groups_x});",
        f"t.index = int({index});",
        f"t.group_size = int({size});",
    ]
    if kernel.shared_bytes:
        lines.append("t.memory = memory;")
    if kernel.detour:
        lines.append(f"if ({kernel.detour}(p, b, t)) return;")
    return "".join(f"  {line}\n" for line in [*lines, f"{kernel.entry}<PoolKernel>(p, b, t);"])
