"""The stand-in for `mx.fast.metal_kernel`."""

import ctypes
import functools
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

from . import node
from .buffers import Buffer, Operand, bind_input, bind_output
from .build import build_kernel
from .errors import RunError, quote_source
from .runner import Runner
from .translate import parameters

MAX_THREADS_PER_THREADGROUP = 1024
MAX_BUFFERS = 31
# MLX declares an input with fewer elements `constant` rather than `device`.
CONSTANT_INPUT_LIMIT = 8

# Kept from import time, because callers replace the attribute with the emulator.
_mlx_metal_kernel = mx.fast.metal_kernel
_runner = Runner()


class _Pass(NamedTuple):
    backwards: bool
    output_poison: int
    threadgroup_poison: int


# As floats, the first pass's poison is NaN and the second's is huge, so one or the other survives
# any max or sum. The second pass's two differ, to tell a missing write from a copy of garbage.
_PASSES = (_Pass(False, 0xFF, 0xFF), _Pass(True, 0x7B, 0x7A))


class _Variant:
    """One source that MLX generated. Like Metal, the emulator compiles it when it first runs."""

    def __init__(self, name: str, source: str) -> None:
        self.name, self.source = name, source
        self.buffer_names = [item.name for item in parameters(source) if item.is_buffer]

    @functools.cached_property
    def library(self) -> Path:
        return build_kernel(self.name, self.source)


class _Launch(NamedTuple):
    variant: _Variant
    inputs: list[Operand]
    outputs: list[Operand]
    grid: tuple[int, ...]
    threadgroup: tuple[int, ...]
    init_value: float | None
    ensure_row_contiguous: bool

    def run(self, memory: Sequence[node.Memory]) -> None:
        bound = {}
        for index, operand in enumerate(self.inputs):
            bound |= bind_input(operand, memory[index], self.ensure_row_contiguous)
        try:
            _check_limits(self.grid, self.threadgroup, len(self.variant.buffer_names))
            results = [self._run_pass(bound, *settings) for settings in _PASSES]
            for output, first, second in zip(self.outputs, *results, strict=True):
                _check_agreement(first, second, *output)
        except RunError as error:
            where = f"{self.variant.name}, grid {self.grid}, threadgroup {self.threadgroup}"
            raise RunError(f"{where}:\n{quote_source(str(error), self.variant.source)}") from None
        for index, contents in enumerate(results[0], start=len(self.inputs)):
            ctypes.memmove(memory[index].address, contents, len(contents))

    def _run_pass(
        self, inputs: dict[str, Buffer], backwards: bool, output_poison: int, poison: int
    ) -> list[bytes]:
        outputs = {y.name: bind_output(y, self.init_value, output_poison) for y in self.outputs}
        buffers = [(inputs | outputs)[name] for name in self.variant.buffer_names]
        launch = (self.variant.library, buffers, self.grid, self.threadgroup)
        return _runner.run(*launch, backwards=backwards, poison=poison)


class EmulatedKernel:
    """Takes the arguments of `mx.fast.metal_kernel`. A call is a lazy node on a CPU stream."""

    def __init__(
        self,
        name: str,
        input_names: Sequence[str],
        output_names: Sequence[str],
        source: str,
        header: str = "",
        ensure_row_contiguous: bool = True,
        atomic_outputs: bool = False,
        compile_options: object | None = None,
    ) -> None:
        self._mlx_kernel = _mlx_metal_kernel(
            name,
            input_names,
            output_names,
            source,
            header,
            ensure_row_contiguous,
            atomic_outputs,
            compile_options,
        )
        self._input_names = list(input_names)
        self._output_names = list(output_names)
        self._ensure_row_contiguous = ensure_row_contiguous
        self._variants: dict[object, _Variant] = {}

    def __call__(
        self,
        *,
        inputs: Sequence[mx.array | float],
        output_shapes: Sequence[Sequence[int]],
        output_dtypes: Sequence[mx.Dtype],
        grid: Sequence[int],
        threadgroup: Sequence[int],
        template: Sequence[tuple[str, bool | int | mx.Dtype]] | None = None,
        init_value: float | None = None,
        verbose: bool = False,
        stream: mx.Stream | mx.Device | None = None,
    ) -> list[mx.array]:
        arrays = [item if isinstance(item, mx.array) else mx.array(item) for item in inputs]
        variant = self._variant(arrays, output_shapes, output_dtypes, template)
        if verbose:
            print(variant.source)

        outputs = [
            mx.zeros(shape, dtype, stream=stream)
            for shape, dtype in zip(output_shapes, output_dtypes, strict=True)
        ]
        launch = _Launch(
            variant,
            _operands(self._input_names, arrays),
            _operands(self._output_names, outputs),
            tuple(grid),
            tuple(threadgroup),
            init_value,
            self._ensure_row_contiguous,
        )
        node.attach(launch.run, variant.name, variant.source, arrays, outputs)
        return outputs

    def _variant(
        self,
        inputs: list[mx.array],
        output_shapes: Sequence[Sequence[int]],
        output_dtypes: Sequence[mx.Dtype],
        template: Sequence[tuple[str, bool | int | mx.Dtype]] | None,
    ) -> _Variant:
        """Return the source for these arguments. The key holds all that it depends on."""
        input_kinds = tuple((x.dtype, x.ndim == 0, x.size < CONSTANT_INPUT_LIMIT) for x in inputs)
        key = (input_kinds, tuple(output_dtypes), repr(template))
        if key not in self._variants:
            name, source = self._generated_source(
                inputs, output_shapes=output_shapes, output_dtypes=output_dtypes, template=template
            )
            self._variants[key] = _Variant(name, source)
        return self._variants[key]

    def _generated_source(self, inputs: list[mx.array], **arguments: Any) -> tuple[str, str]:
        """Return the kernel's name and source. Without Metal, MLX writes them only for export."""

        def launch(_: mx.array) -> list[mx.array]:
            stand_ins = [mx.zeros(x.shape, x.dtype) for x in inputs]
            one = (1, 1, 1)
            return self._mlx_kernel(inputs=stand_ins, grid=one, threadgroup=one, **arguments)

        events: list[dict[str, Any]] = []
        mx.export_function(events.append, launch, mx.array(0))
        kernel = next(event for event in events if event.get("name") == "CustomKernel")
        name, source = kernel["arguments"][:2]
        return name, source


metal_kernel = EmulatedKernel


def _operands(names: Sequence[str], arrays: Sequence[mx.array]) -> list[Operand]:
    return [Operand(name, x.shape, x.dtype) for name, x in zip(names, arrays, strict=True)]


def _check_limits(grid: Sequence[int], threadgroup: Sequence[int], buffer_count: int) -> None:
    if len(grid) != 3 or not all(0 <= size < 2**31 for size in grid):
        raise RunError("the grid must be three sizes that fit int32")
    if len(threadgroup) != 3 or min(threadgroup) < 1:
        raise RunError("the threadgroup must be three positive sizes")
    if math.prod(threadgroup) > MAX_THREADS_PER_THREADGROUP:
        raise RunError(f"a threadgroup holds at most {MAX_THREADS_PER_THREADGROUP} threads")
    if buffer_count > MAX_BUFFERS:
        raise RunError(f"a kernel takes at most {MAX_BUFFERS} buffers, not {buffer_count}")


def _check_agreement(
    first: bytes, second: bytes, name: str, shape: Sequence[int], dtype: mx.Dtype
) -> None:
    """Raise unless both passes left the same bits in an output."""
    if first == second:
        return
    forwards, backwards = (
        np.frombuffer(contents, np.uint8).reshape(-1, dtype.size) for contents in (first, second)
    )
    untouched = (forwards == _PASSES[0].output_poison) & (backwards == _PASSES[1].output_poison)
    wrong, problem = untouched.all(axis=1), "never written"
    if not wrong.any():
        wrong = (forwards != backwards).any(axis=1)
        problem = "changed with the thread order: a race, or a read of uninitialized memory"
    position = [int(index) for index in np.unravel_index(wrong.argmax(), shape)]
    raise RunError(f"{name}{position} {problem} ({wrong.sum()} of {wrong.size} elements)")
