"""Pools over sliding and adaptive windows, and unpooling."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from importlib.resources import files
from itertools import product
from typing import Any

import mlx.core as mx
import numpy as np

import mlxpool
from mlxpool.tools.cases import values
from mlxpool.tools.cases.dice import Dice
from mlxpool.tools.cases.record import FLOATS, Case, Record, Workload, call
from mlxpool.tools.cases.values import FIRST, LAST, LAYOUTS, Form, Sizes, Values, laid_out, parts

INTEGERS = ("int8", "uint8", "int32")


def _kind(stem: str) -> str:
    return next((kind for kind in ("adaptive", "global") if stem.startswith(kind)), "sliding")


def _pool(stem: str, shape: Sizes, form: Form, layout: str = LAST, **options: Any) -> Case:
    """For unpooling, `shape` is that of the result, and a max pool finds the indices."""
    rank, options = len(shape) - 2, options | {"layout": layout}
    name = stem if _kind(stem) == "global" else f"{stem}{rank}d"
    if stem != "max_unpool":
        return call(name, Values(shape, form), **options)

    def indices(x: mx.array) -> mx.array:
        with mlxpool.use_backend("mlx"):
            return getattr(mlxpool, f"max_pool{rank}d")(x, return_indices=True, **options)[1]

    operands = Values(indices(mx.zeros(shape)).shape, form), Values(shape, indices, fixed=True)
    return call(name, *operands, **options, output_size=parts(layout, shape)[2])


def window_workload(op: str, shape: Sequence[int], **options: Any) -> Workload:
    """`shape` has the channels first. Options are spelt as in mlxpool, but for `kernel`."""
    options = {{"kernel": "kernel_size"}.get(name, name): value for name, value in options.items()}
    if op.endswith("indices"):
        options["return_indices"] = True
    form = mx.abs if op == "lp" else values.normal

    def make(batch: int, layout: str) -> Case:
        return _pool(stem_of(op), laid_out(layout, batch, *shape[1:]), form, layout, **options)

    return Workload(make, shape[0], op=op)


def stem_of(op: str) -> str:
    """The name of the record, and of its functions but for their rank."""
    return "max_unpool" if op == "unpool" else f"{op.replace('indices', 'max')}_pool"


def _workloads(stem: str) -> Iterator[tuple[str, Workload]]:
    for entry in json.loads(files(__package__).joinpath("workloads.json").read_bytes()):
        fields: Any = {key: tuple(x) if type(x) is list else x for key, x in entry.items()}
        if stem_of(fields["op"]) == stem:
            yield fields.pop("name"), window_workload(**fields)


def _sliding(kernel: int, stride: int, **edges: Any) -> dict[str, Any]:
    return {"kernel_size": kernel, "stride": stride, **edges}


# Channels, spatial sizes and a window. Small, yet between them they lead to every variant.
_WINDOWS: list[tuple[int, Sizes, dict[str, Any]]] = [
    (16, (13, 13), _sliding(3, 2)),
    (8, (12, 32), _sliding(2, 2)),
    (3, (14, 32), _sliding(3, 2, padding=1)),
    (8, (11, 16), _sliding(5, 1, padding=2)),
    (6, (12, 15), _sliding(3, 2, ceil_mode=True)),
    (20, (13, 12), _sliding(3, 1, padding=1, dilation=2)),
    (3, (24, 32), _sliding(6, 6)),
    (8, (96,), _sliding(3, 2, padding=1)),
    (5, (301,), _sliding(25, 12)),
    (8, (12288,), _sliding(4096, 4096)),
    (32, (4096,), _sliding(4096, 4096)),
    (8, (5, 9, 16), _sliding(3, 2, padding=1)),
    (3, (6, 8, 16), _sliding(2, 2)),
    (8, (17, 23), {"output_size": 3}),
    (4, (50,), {"output_size": 7}),
    (8, (7, 9, 11), {"output_size": 2}),
    (32, (64, 96), {"output_size": 2}),
    (24, (7, 7), {}),
    (32, (64, 64), {}),
    (2, (384, 384), {}),
]
# The options that a function has no argument for.
LACKS = {"lp_pool": ("padding", "dilation"), "max_unpool": ("dilation", "ceil_mode")}


def _grid(stem: str, modes: Sequence[dict[str, Any]], form: Form) -> Iterator[Case]:
    for (channels, spatial, window), mode, layout in product(_WINDOWS, modes, LAYOUTS):
        kind = "sliding" if "kernel_size" in window else "adaptive" if window else "global"
        pointless = "count_include_pad" in mode and "padding" not in window
        if kind == _kind(stem) and window.keys().isdisjoint(LACKS.get(stem, ())) and not pointless:
            shape = laid_out(layout, 2, channels, *spatial)
            edges = [name for name in ("padding", "dilation", "ceil_mode") if name in window]
            case = _pool(stem, shape, form, layout, **window, **mode)
            yield replace(case, traits=(layout, len(spatial), kind, *edges))


def _random_window(dice: Dice, stem: str, rank: int) -> dict[str, Any]:
    squares = (2, 3) if rank == 3 else (2, 2, 3, 3, 3, 4, 5, 7, 9, 15, 32, 512)
    kernel = dice.pick(dice.each(rank, 1, {1: 12, 2: 5, 3: 3}[rank]), real=squares)
    strides = (None, kernel // 2) if np.max(kernel) > 32 else (None, None, 1, 2)
    pairs = tuple(zip(dice.each(rank, 0, 4), dice.each(rank, 0, 4), strict=True))
    halves = dice.each(rank, 0, np.array(kernel) // 2)
    window = {
        "kernel_size": kernel,
        "stride": dice.pick(None, 1, 2, dice.each(rank, 1, 4), real=strides),
        "padding": dice.pick(0, halves, pairs, "same", "same_lower", real=(0, 0, halves, "same")),
        "dilation": dice.pick(1, 1, dice.each(rank, 1, 3), real=(1, 1, 1, 1, 2)),
        "ceil_mode": dice.pick(False, True),
    }
    return {name: value for name, value in window.items() if name not in LACKS.get(stem, ())}


def _draw(stem: str, modes: Sequence[dict[str, Any]], dice: Dice) -> Case:
    rank, options = dice.pick(1, 2, 2, 3), dict(dice.pick(*modes))
    if _kind(stem) == "adaptive":
        sizes = tuple(dice.pick(n, n, n, None) for n in dice.each(rank, 1, dice.pick(1, 3, 12)))
        options["output_size"] = dice.pick(sizes, real=(1, 2, 3, 6, 7, 14, 40))
    elif _kind(stem) == "global":
        options["keepdims"] = dice.pick(False, True)
    else:
        options |= _random_window(dice, stem, rank)
    spans = np.subtract(options.get("kernel_size", 1), 1) * options.get("dilation", 1) + 1
    form = dice.pick(values.normal, mx.round, values.special)
    if stem == "lp_pool":
        options["norm_type"] = dice.pick(1, 2, 2, 3, 1.5, real=(1, 2, 2, 3, 1.5, 16))
        form = dice.pick(values.normal, mx.round) if options["norm_type"] == 2 else mx.abs
    elif stem == "avg_pool" and dice.rng.random() < 0.2:
        options["divisor_override"] = 7
    return _pool(stem, dice.shape(rank, spans), form, dice.layout, **options)


def _record(
    stem: str, examples: list[dict[str, Any]], modes: Sequence[dict[str, Any]] = ({},), **rest: Any
) -> Record:
    """`modes` are the sets of options that change what is computed over a window."""
    form = values.positive if stem == "lp_pool" else values.sixteenths
    if stem.endswith(("max_pool", "min_pool")):
        form, rest = values.two_nans, {"exact": True, "gradient_reads": "winners", **rest}
    return Record(
        stem,
        [_pool(stem, (2, 6, 6, 4), form, **options) for options in examples],
        partial(_draw, stem, modes),
        dict(_workloads(stem)),
        partial(_grid, stem, modes, form),
        planewise=True,
        **rest,
    )


_INDICES, _SPLIT = {"return_indices": True}, {"ties": "split"}

RECORDS = [
    _record(
        "max_pool",
        [_sliding(3, 2, padding=1), _sliding(3, 2, **_SPLIT, layout=FIRST)],
        [{}, _INDICES, _SPLIT],
        dtypes=FLOATS + INTEGERS,
    ),
    _record("min_pool", [_sliding(2, 2)], dtypes=(*FLOATS, "int8")),
    _record(
        "avg_pool", [_sliding(3, 2, padding=1, ceil_mode=True)], [{}, {"count_include_pad": False}]
    ),
    _record(
        "lp_pool",
        [_sliding(2, 1, norm_type=3)],
        [{"norm_type": 2}, {"norm_type": 3}],
        gradient_reads="input",
    ),
    _record("max_unpool", [_sliding(2, 2)], exact=True),
    _record(
        "adaptive_max_pool",
        [{"output_size": (4, None), "layout": FIRST}],
        [{}, _INDICES],
        dtypes=(*FLOATS, "uint8"),
    ),
    _record("adaptive_avg_pool", [{"output_size": (4, 7)}]),
    _record("global_max_pool", [{"keepdims": False}], dtypes=(*FLOATS, "int32")),
    _record("global_avg_pool", [{}]),
]
