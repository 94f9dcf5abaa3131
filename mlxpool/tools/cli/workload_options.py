"""The options that `bench` and `explain` share, which say what calls to look at."""

import math
import textwrap
from collections.abc import Callable, Sequence
from typing import Any

import click

from mlxpool.tools.bench.rows import GROUPS, WORKLOADS, Row, named_row, window_row
from mlxpool.tools.cases.values import LAYOUTS, Sizes, parts
from mlxpool.tools.cases.windows import LACKS, stem_of

OPS = ("max", "avg", "min", "lp", "indices", "unpool")
ADAPTIVE_OPS = ("max", "avg", "indices")
EPILOG = "\n\n".join(
    "\b\n"
    + textwrap.fill(f"Workloads in {group!r}: {', '.join(names)}", 76, break_on_hyphens=False)
    for group, names in GROUPS.items()
)


def _sizes(ctx: click.Context, param: click.Parameter, text: str | None) -> Sizes | None:
    """The callback for an option such as 3 or 8,56,56,64."""
    if text is None:
        return None
    numbers = text.replace("x", ",").split(",")
    least = 0 if param.name == "padding" else 1
    if not all(each.strip().isdecimal() and least <= int(each) < 2**31 for each in numbers):
        raise click.BadParameter(
            f"needs whole numbers from {least} to {2**31 - 1}, such as 3 or 3,3; got {text!r}"
        )
    return tuple(map(int, numbers))


def _sizes_option(name: str, text: str) -> Callable[[Any], Any]:
    return click.option(name, metavar="SIZES", callback=_sizes, help=text)


_OPTIONS = (
    click.argument("names", metavar="[WORKLOAD]...", nargs=-1),
    click.option("--layout", type=click.Choice(LAYOUTS), default=LAYOUTS[0], show_default=True),
    _sizes_option("--shape", "An array of your own shape, in the layout's order: 8,56,56,64."),
    click.option("--op", type=click.Choice(OPS), help="With --shape. [default: max]"),
    _sizes_option("--kernel", "With --shape: one size, or one for each axis."),
    _sizes_option("--stride", "With --kernel. [default: the kernel]"),
    _sizes_option("--padding", "With --kernel."),
    _sizes_option("--dilation", "With --kernel."),
    click.option("--ceil-mode", is_flag=True, help="With --kernel."),
    click.option(
        "--norm-type", type=click.FloatRange(0, min_open=True), help="With --op lp. [default: 2]"
    ),
    _sizes_option("--output-size", "With --shape: pool adaptively. 1 is a global pool."),
)


def workload_options(command: Callable[..., Any]) -> Callable[..., Any]:
    for option in reversed(_OPTIONS):
        command = option(command)
    return command


def chosen_rows(
    usual: Sequence[str],
    dtype_name: str,
    names: Sequence[str],
    layout: str,
    shape: Sizes | None,
    **window: Any,
) -> list[Row]:
    """The arguments from `names` on are the options' values."""
    window = {name: value for name, value in window.items() if value}
    if shape and names:
        raise click.UsageError("give either workloads or --shape, not both")
    if shape:
        return [_own_row(shape, layout, dtype_name, window)]
    if window:
        raise click.UsageError(f"{_flag(next(iter(window)))} needs --shape")
    return [named_row(name, layout, dtype_name) for name in _expanded(names or usual)]


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _expanded(names: Sequence[str]) -> list[str]:
    known = GROUPS | {name: [name] for name in WORKLOADS}
    for name in names:
        if name not in known:
            raise click.UsageError(f"no workload {name!r}; choose from {', '.join(known)}")
    return list(dict.fromkeys(member for name in names for member in known[name]))


def _own_row(shape: Sizes, layout: str, dtype_name: str, window: dict[str, Any]) -> Row:
    """`shape` is in the layout's own order, and `window` holds the options that were given."""
    if not 3 <= len(shape) <= 5:
        raise click.UsageError(f"--shape needs batch, channels and 1 to 3 more sizes; got {shape}")
    batch, channels, spatial = parts(layout, shape)
    fields, rank = dict(window), len(shape) - 2
    op = _checked_op(fields.pop("op", "max"), fields)
    for name, value in fields.items():
        if isinstance(value, tuple):
            if len(value) not in (1, rank):
                raise click.UsageError(
                    f"{_flag(name)} has {len(value)} sizes, but --shape has {rank} spatial axes"
                )
            fields[name] = value * (rank // len(value))
    if op == "lp" and not math.isfinite(fields.setdefault("norm_type", 2.0)):
        raise click.UsageError("--norm-type must be finite; for infinity, use --op max")
    return window_row(op, (batch, channels, *spatial), layout, dtype_name, **fields)


def _checked_op(op: str, fields: dict[str, Any]) -> str:
    if "output_size" in fields:
        if others := [_flag(name) for name in fields if name != "output_size"]:
            raise click.UsageError(f"--output-size cannot be combined with {others[0]}")
        if op not in ADAPTIVE_OPS:
            raise click.UsageError(
                f"--output-size needs --op to be one of {', '.join(ADAPTIVE_OPS)}"
            )
        return f"adaptive_{op}"
    if "kernel" not in fields:
        raise click.UsageError("--shape needs --kernel or --output-size")
    for name in (*LACKS.get(stem_of(op), ()), *["norm_type"] * (op != "lp")):
        if name in fields:
            raise click.UsageError(f"--op {op} takes no {_flag(name)}")
    return op
