"""Kernels with their grids and buffers. A back end launches these, and knows nothing of pooling."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import mlx.core as mx

from mlxpool.core.job import Spec

Launcher = Callable[[Sequence[mx.array], Any], list[mx.array]]  # takes inputs and a stream


class Kernel(NamedTuple):
    """All that is fixed at compile time. Equal kernels share one compilation.

    The entry is called as `entry<PoolKernel>(p, b, t)`. A field is a member of `p` or `b`, such as
    "p.h.size" or "b.load.scale".
    """

    entry: str
    files: tuple[str, ...]
    declarations: str  # generated text, which ends with the struct PoolKernel
    params: str  # the type of p
    buffers: str  # the type of b
    arguments: tuple[str, ...]  # integer fields that each launch passes
    constants: tuple[tuple[str, str], ...]  # other fields, as expressions
    inputs: tuple[tuple[str, mx.Dtype], ...]  # pointer fields
    outputs: tuple[tuple[str, mx.Dtype], ...]
    wide_index: bool
    shared_bytes: int
    max_threads: int
    detour: str = ""
    view_strides: tuple[tuple[str, int], ...] = ()  # fields that may take the source's own strides
    registers: int = 0  # that a thread should feel free to use, if the compiler can be told
    trusted_lanes: int = 1  # loads so wide skip their test of alignment if all inputs pass one
    widest_load: int = 1  # in elements, if it is wider than those
    scalars: tuple[str, ...] = ()  # inputs of which no vector is ever loaded


class Launch(NamedTuple):
    kernel: Kernel
    arguments: tuple[int, ...]
    reads: tuple[str, ...]  # the plan's buffer for each of the kernel's inputs
    writes: tuple[tuple[str, Spec], ...]
    grid: tuple[int, int, int]
    threadgroup: tuple[int, int, int]

    def options(self) -> dict[str, Any]:
        """The arguments that MLX's Metal and CUDA kernels share."""
        return {
            "output_shapes": [spec.shape for _, spec in self.writes],
            "output_dtypes": [spec.dtype for _, spec in self.writes],
            "grid": self.grid,
            "threadgroup": self.threadgroup,
        }


class Plan(NamedTuple):
    """Launches in order. Each reads the plan's inputs, or what any launch before it wrote."""

    inputs: tuple[str, ...]
    launches: tuple[Launch, ...]
    outputs: tuple[str, ...]

    def launcher(self, prepare: Callable[[Launch], Launcher]) -> Launcher:
        steps = [(launch, prepare(launch)) for launch in self.launches]
        (first, only), *others = steps
        if not others and (first.reads, (*dict(first.writes),)) == (self.inputs, self.outputs):
            return only

        def run(inputs: Sequence[mx.array], stream: Any) -> list[mx.array]:
            buffers = dict(zip(self.inputs, inputs, strict=True))
            for launch, step in steps:
                results = step([buffers[name] for name in launch.reads], stream)
                buffers.update(zip((name for name, _ in launch.writes), results, strict=True))
            return [buffers[name] for name in self.outputs]

        return run
