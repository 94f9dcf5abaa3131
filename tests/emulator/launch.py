"""One launch of one kernel: its limits, its two walks, and their agreement."""

import ctypes
import functools
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from . import device
from .buffers import Buffer, Operand, bind_input, bind_output
from .build import build_kernel
from .errors import SOURCE_NAME, RunError, quote_source
from .node import Memory
from .runner import Crash, Result, Runner, Walk
from .text.translate import parameters
from .toolchain import run_tool

MAX_THREADS_PER_THREADGROUP = 1024
MAX_BUFFERS = 31

# Each walk, by the byte that fills the outputs before it. As floats, the first one's poison is NaN
# and the second's is huge, so one or the other survives any max or sum. The second one's two bytes
# differ, to tell a missing write from a copy of garbage.
_WALKS = {0xFF: Walk(backwards=False, poison=0xFF), 0x7B: Walk(backwards=True, poison=0x7A)}

_runner = Runner()


class Program:
    """One source that MLX generated. Like Metal, the emulator compiles it when it first runs."""

    def __init__(self, name: str, source: str) -> None:
        self.name, self.source = name, source
        self.buffer_names = [item.name for item in parameters(source) if item.is_buffer]

    @functools.cached_property
    def library(self) -> Path:
        return build_kernel(self.name, self.source)

    def stack(self, offsets: Sequence[str]) -> str:
        """The lines of the source at these offsets in the library."""
        library = build_kernel(self.name, self.source, line_tables=True)
        frames = run_tool("addr2line", "-s", "-e", library, *offsets).splitlines()
        return quote_source("\n".join(f"at {f}" for f in frames if SOURCE_NAME in f), self.source)


class Launch(NamedTuple):
    program: Program
    inputs: list[Operand]
    outputs: list[Operand]
    grid: tuple[int, ...]
    threadgroup: tuple[int, ...]
    init_value: float | None
    ensure_row_contiguous: bool

    def run(self, memory: Sequence[Memory]) -> None:
        """Fill the outputs, whose memory follows the inputs'."""
        bound: dict[str, Buffer] = {}
        for index, operand in enumerate(self.inputs):
            bound |= bind_input(operand, memory[index], self.ensure_row_contiguous)
        results = []
        for poison, walk in _WALKS.items():
            bound |= {y.name: bind_output(y, self.init_value, poison) for y in self.outputs}
            results.append(self.walk(bound, walk).outputs)
        if results[0] != results[1]:
            # CUDA's rule starts a row's chunks elsewhere, which can change how a sum rounds.
            results[1] = self.walk(bound, walk, by_cudas_rule=False).outputs
        for index, (first, second) in enumerate(zip(*results, strict=True)):
            if first != second and device.current().reports_faults:
                raise self._error(_disagreement(self.outputs[index], first, second))
            ctypes.memmove(memory[len(self.inputs) + index].address, first, len(first))

    def walk(self, bound: Mapping[str, Buffer], walk: Walk, by_cudas_rule: bool = True) -> Result:
        if broken := self._broken_limit():
            raise self._error(broken)
        buffers = {name: bound[name] for name in self.program.buffer_names}
        gpu = device.current()
        # With every buffer aligned both rules nearly always give the same bits, so CUDA's is free.
        is_aligned = not any(x.padding for x in buffers.values())
        if by_cudas_rule and walk.backwards and gpu.reports_faults and is_aligned:
            gpu = gpu._replace(needs_alignment=True)
        try:
            library = self.program.library
            return _runner.run(library, buffers, self.grid, self.threadgroup, walk, gpu)
        except Crash as crash:
            raise self._error(f"{crash}\n{self.program.stack(crash.offsets)}") from None

    def _broken_limit(self) -> str | None:
        if len(self.grid) != 3 or not all(0 <= size < 2**31 for size in self.grid):
            return "the grid must be three sizes that fit int32"
        if len(self.threadgroup) != 3 or min(self.threadgroup) < 1:
            return "the threadgroup must be three positive sizes"
        if math.prod(self.threadgroup) > MAX_THREADS_PER_THREADGROUP:
            return f"a threadgroup holds at most {MAX_THREADS_PER_THREADGROUP} threads"
        if (count := len(self.program.buffer_names)) > MAX_BUFFERS:
            return f"a kernel takes at most {MAX_BUFFERS} buffers, not {count}"
        return None

    def _error(self, problem: str) -> RunError:
        where = f"{self.program.name}, grid {self.grid}, threadgroup {self.threadgroup}"
        return RunError(f"{where}:\n{problem}")


def _disagreement(output: Operand, *contents: bytes) -> str:
    """Say where and why the two walks left different bits in an output."""
    walks = np.stack([np.frombuffer(item, np.uint8) for item in contents])
    walks = walks.reshape(len(contents), -1, output.dtype.size)
    untouched = walks == np.reshape(list(_WALKS), (-1, 1, 1))
    wrong, problem = untouched.all(axis=(0, 2)), "never written"
    if not wrong.any():
        wrong = (walks[0] != walks[1]).any(axis=1)
        problem = "changed with the thread order: a race, or a read of uninitialized memory"
    position = [int(index) for index in np.unravel_index(wrong.argmax(), output.shape)]
    return f"{output.name}{position} {problem} ({wrong.sum()} of {wrong.size} elements)"
