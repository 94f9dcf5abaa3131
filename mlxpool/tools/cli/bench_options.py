"""Turns the arguments of `mlxpool bench` into workloads."""

from collections.abc import Sequence
from typing import Any

import click

from mlxpool.tools.bench.workloads import WORKLOADS, Sizes, Workload


def sizes(ctx: click.Context, param: click.Parameter, text: str | None) -> Sizes | None:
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


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def named_workloads(names: Sequence[str]) -> list[Workload]:
    for name in names:
        if name != "all" and name not in WORKLOADS:
            raise click.UsageError(f"no workload {name!r}; choose from all, {', '.join(WORKLOADS)}")
    return [WORKLOADS[name] for name in (WORKLOADS if "all" in names else dict.fromkeys(names))]


def own_workload(shape: Sizes, layout: str, window: dict[str, Any]) -> Workload:
    """`shape` is in the layout's own order, and `window` holds the options that were given."""
    if not 3 <= len(shape) <= 5:
        raise click.UsageError(f"--shape needs batch, channels and 1 to 3 more sizes; got {shape}")
    if layout == "channels_last":
        shape = (shape[0], shape[-1], *shape[1:-1])
    fields, rank = dict(window), len(shape) - 2
    op = fields.pop("op", "max")
    if "output_size" in fields:
        if others := [flag(name) for name in fields if name != "output_size"]:
            raise click.UsageError(f"--output-size cannot be combined with {others[0]}")
        op = f"adaptive_{op}"
    elif "kernel" not in fields:
        raise click.UsageError("--shape needs --kernel or --output-size")
    for name, value in fields.items():
        if name != "ceil_mode":
            if len(value) not in (1, rank):
                raise click.UsageError(
                    f"{flag(name)} has {len(value)} sizes, but --shape has {rank} spatial axes"
                )
            fields[name] = value * (rank // len(value))
    return Workload(f"{op}_pool{rank}d", op, shape, **fields)
