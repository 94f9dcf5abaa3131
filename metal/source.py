"""Assembles a kernel's text. Metal and CUDA differ only in the dialect and the signature."""

from collections.abc import Sequence
from functools import cache
from importlib.resources import files

from mlxpool.schedules.launch import Kernel


@cache
def kernel_file(name: str) -> str:
    return files("mlxpool.metal").joinpath(f"{name}.metal").read_text(encoding="ascii")


def header(kernel: Kernel, dialect: str) -> str:
    macros = "".join(f"#define {name} {value}\n" for name, value in kernel.macros)
    return "\n".join([macros, dialect, *map(kernel_file, kernel.files)])


def body(
    kernel: Kernel, arguments: Sequence[str], thread: Sequence[str], view_strides: bool = False
) -> str:
    """The entry function's statements.

    `arguments` are expressions for `kernel.arguments`, and `thread` for the group's x and y, the
    groups along x and y, the thread's index in its group and the group's size.
    """
    fields = dict([*zip(kernel.arguments, arguments, strict=True), *kernel.constants])
    if view_strides:
        fields.update({name: f"source_strides[{axis}]" for name, axis in kernel.view_strides})
    x, y, groups_x, groups_y, index, size = thread
    lines = [
        "PoolParams p = {};",
        *(f"p.{name} = {value};" for name, value in fields.items()),
        "PoolBuffers b = {};",
        *(f"b.{name} = {name};" for name, _ in kernel.inputs + kernel.outputs),
        "PoolThread t = {};",
        f"t.group = POOL_ITEM({y}) * POOL_ITEM({groups_x}) + POOL_ITEM({x});",
        f"t.groups = POOL_ITEM({groups_y}) * POOL_ITEM({groups_x});",
        f"t.index = int({index});",
        f"t.group_size = int({size});",
    ]
    if kernel.shared_bytes:
        lines += [f"POOL_SHARED uint4 memory[{kernel.shared_bytes // 16}];", "t.memory = memory;"]
    return "".join(f"  {line}\n" for line in [*lines, f"{kernel.entry}(p, b, t);"])
