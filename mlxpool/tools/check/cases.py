"""Every case that the check may choose from: an op, a window, a type, a layout and kernels."""

from collections.abc import Iterator
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import mlx.core as mx

import mlxpool
from mlxpool.api.explanation import problems_of
from mlxpool.schedules.choice import Choice
from mlxpool.schedules.planner import variants
from mlxpool.schedules.tables import Table
from mlxpool.tools.bench.workloads import LAYOUTS, Pool

FLOATS = ("float32", "float16", "bfloat16")
INTEGERS = ("int8", "uint8", "int32")


class Op(NamedTuple):
    stem: str  # of the function's name
    tasks: tuple[str, ...]  # those whose kernels a case dictates
    options: dict[str, Any] = {}  # noqa: RUF012
    gradient: bool = False
    dtypes: tuple[str, ...] = FLOATS


OPS = {
    "max": Op("max", ("pool",), dtypes=FLOATS + INTEGERS),
    "max indices": Op("max", ("indices",), {"return_indices": True}, dtypes=FLOATS + INTEGERS),
    "max gradient": Op("max", ("pool", "winners", "spread"), gradient=True),
    "max split gradient": Op("max", ("pool", "ties", "spread"), {"ties": "split"}, gradient=True),
    "avg gradient": Op("avg", ("pool", "spread"), gradient=True),
    "avg unpadded divisor": Op("avg", ("pool",), {"count_include_pad": False}),
    "lp": Op("lp", ("pool",), {"norm_type": 3}),
    # Its gradient is an average's, in float32, with whichever kernel the planner picks.
    "lp gradient": Op("lp", ("pool",), {"norm_type": 2}, gradient=True),
    "unpool": Op("unpool", ("cell", "place")),
}


class Window(NamedTuple):
    channels: int
    spatial: tuple[int, ...]
    kernel_size: int | None = None
    stride: int | None = None
    padding: int | None = None
    dilation: int | None = None
    ceil_mode: bool | None = None
    output_size: int | None = None  # with no kernel_size either, the pool is global

    @property
    def kind(self) -> str:
        return "sliding" if self.kernel_size else "adaptive" if self.output_size else "global"

    @property
    def options(self) -> dict[str, Any]:
        return {name: value for name, value in self._asdict().items() if value and name in _OPTIONS}

    def suits(self, op: Op) -> bool:
        if op.stem == "unpool":
            return self.kind == "sliding" and not (self.dilation or self.ceil_mode)
        if op.stem == "lp":
            return self.kind == "sliding" and not (self.dilation or self.padding)
        if "count_include_pad" in op.options:
            return bool(self.padding)
        if "return_indices" in op.options:
            return self.kind != "global"
        return self.kind == "sliding" or not op.options


_OPTIONS = Window._fields[2:]

# Small, yet between them they lead the planner to every variant.
WINDOWS = (
    Window(16, (13, 13), 3, 2),
    Window(8, (12, 32), 2, 2),
    Window(3, (14, 32), 3, 2, padding=1),
    Window(8, (11, 16), 5, 1, padding=2),
    Window(6, (12, 15), 3, 2, ceil_mode=True),
    Window(20, (13, 12), 3, 1, padding=1, dilation=2),
    Window(3, (24, 32), 6, 6),
    Window(8, (96,), 3, 2, padding=1),
    Window(5, (301,), 25, 12),
    Window(8, (12288,), 4096, 4096),
    Window(32, (4096,), 4096, 4096),
    Window(8, (5, 9, 16), 3, 2, padding=1),
    Window(3, (6, 8, 16), 2, 2),
    Window(8, (17, 23), output_size=3),
    Window(4, (50,), output_size=7),
    Window(8, (7, 9, 11), output_size=2),
    Window(32, (64, 96), output_size=2),
    Window(24, (7, 7)),
    Window(32, (64, 64)),
    Window(2, (384, 384)),
)
_BATCH = 2


def variant_name(choice: Choice) -> str:
    """Tells apart the forms of a schedule that run different code."""
    return "reduce in parts" if getattr(choice, "parts", 1) > 1 else choice.name


class Case(NamedTuple):
    op: str
    window: Window
    dtype_name: str
    layout: str
    kernels: tuple[tuple[str, str, Choice], ...] = ()  # with each variant's name

    @property
    def dtype(self) -> mx.Dtype:
        return getattr(mx, self.dtype_name)

    @property
    def shape(self) -> tuple[int, ...]:
        channels, spatial = self.window.channels, self.window.spatial
        if self.layout == "channels_last":
            return (_BATCH, *spatial, channels)
        return (_BATCH, channels, *spatial)

    @property
    def variants(self) -> dict[str, str]:
        return {task: name for task, name, _ in self.kernels}

    @property
    def choices(self) -> dict[str, Choice]:
        return {task: choice for task, _, choice in self.kernels}

    @property
    def function_name(self) -> str:
        stem, rank = OPS[self.op].stem, len(self.window.spatial)
        if stem == "unpool":
            return f"max_unpool{rank}d"
        if self.window.kind == "global":
            return f"global_{stem}_pool"
        return f"{'adaptive_' * (self.window.kind == 'adaptive')}{stem}_pool{rank}d"

    @property
    def options(self) -> dict[str, Any]:
        return {**self.window.options, **OPS[self.op].options, "layout": self.layout}

    @property
    def pool(self) -> Pool:
        return partial(getattr(mlxpool, self.function_name), **self.options)

    def __str__(self) -> str:
        options = " ".join(f"{name}={value}" for name, value in self.window.options.items())
        call = f"{self.function_name} {'x'.join(map(str, self.shape))} {options}".strip()
        kernels = [f"{task}: {name}" for task, name in self.variants.items()]
        return ", ".join([self.op, call, self.dtype_name, self.layout, *kernels])


def all_cases(table: Table | None) -> Iterator[Case]:
    """With no table, cases dictate no kernel."""
    for (name, op), window, layout in product(OPS.items(), WINDOWS, LAYOUTS):
        for dtype_name in op.dtypes if window.suits(op) else ():
            case = Case(name, window, dtype_name, layout)
            yield from _with_each_variant(case, table) if table else [case]


def _call(case: Case) -> None:
    op, x = OPS[case.op], mx.zeros(case.shape, case.dtype)
    if op.stem == "unpool":
        max_pool = getattr(mlxpool, case.function_name.replace("unpool", "pool"))
        with mlxpool.use_backend("mlx"):
            pooled = max_pool(x, **case.options, return_indices=True)
        case.pool(*pooled, output_size=case.window.spatial)
    elif op.gradient:
        mx.grad(lambda x: case.pool(x).sum())(x)
    else:
        case.pool(x)


def _with_each_variant(case: Case, table: Table) -> Iterator[Case]:
    jobs = [problem.op.job(problem) for problem in problems_of(_call, case)]
    by_task = [
        [(job.task, variant_name(choice), choice) for choice in variants(job, table)]
        for job in jobs
        if job and job.task in OPS[case.op].tasks
    ]
    for turn in range(max(map(len, by_task))):
        yield case._replace(kernels=tuple(named[turn % len(named)] for named in by_task))
