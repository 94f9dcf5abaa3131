"""How an array that a formula reads lies over a kernel's shape."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import mlx.core as mx

from mlxpool.core.formula.graph import Node, Shape, unshaped
from mlxpool.core.job import Spec, type_name

_WIDEST_LOAD = 8


class Cut(NamedTuple):
    """A slice along one axis, of any size. See metal/transforms/cuts.metal."""

    before: int = 0
    step: int = 1
    after: int = 0

    def whole(self, size: int) -> int:
        return self.before + (size - 1) * self.step + 1 + self.after


UNCUT = Cut()


class Operand(NamedTuple):
    """An array that broadcasts to a kernel's shape, or has a slice of that shape.

    Axes count from the end, as vmap adds one in front.
    """

    dtype: mx.Dtype
    repeats: tuple[int, ...] = ()  # its axes of size 1
    absent: tuple[int, ...] = ()  # those of them that the array lacks, which spares MLX a reshape
    cuts: tuple[Cut, ...] = ()  # along the last axes

    @staticmethod
    def of(node: Node, shape: Shape) -> tuple["Operand", Node]:
        """With the array to pass for `node`, which has the kernel's rank."""
        if node.shape == shape:
            return Operand(node.dtype), node
        ones = tuple(axis - len(shape) for axis, size in enumerate(node.shape) if size == 1)
        array = unshaped(node)
        added = len(shape) - len(array.shape)
        if node.shape != (1,) * added + array.shape:
            return Operand(node.dtype, ones), node
        return Operand(node.dtype, ones, ones[:added]), array

    def cut(self, axis: int) -> Cut:
        return self.cuts[axis] if -axis <= len(self.cuts) else UNCUT

    def spec(self, shape: Shape) -> Spec:
        sizes = (
            1 if axis in self.repeats else self.cut(axis).whole(size)
            for axis, size in enumerate(shape, -len(shape))
            if axis not in self.absent
        )
        return Spec(tuple(sizes), self.dtype)

    def viewed(self, array: mx.array) -> mx.array:
        """The array that was passed, as the formula sees it."""
        if self.cuts:
            return array[(..., *(slice(x.before, -x.after or None, x.step) for x in self.cuts))]
        return mx.expand_dims(array, self.absent) if self.absent else array

    def members(self, name: str) -> Iterator[str]:
        """Of the struct that reads it."""
        yield f"const device {type_name(self.dtype)}* {name};"
        yield from (f"PoolCut {name}_cut{-axis};" for axis in self._cut_axes())

    def fields(self, name: str) -> Iterator[tuple[str, int]]:
        for axis in self._cut_axes():
            yield from ((f"{name}_cut{-axis}.{x}", n) for x, n in self.cut(axis)._asdict().items())

    def _cut_axes(self) -> list[int]:
        return [axis for axis in range(-len(self.cuts), 0) if self.cut(axis) != UNCUT]

    def read_cut(self, name: str, offset: str, axes: Sequence[tuple[str, str]]) -> str:
        """An expression for N lanes, from the size of each last axis and the place along it."""
        for axis, (size, at) in enumerate(axes, -len(axes)):
            if self.cut(axis) == UNCUT:
                offset = f"({offset} * {size} + {at})"
            else:
                offset = f"pool_cut_offset(self.{name}_cut{-axis}, {offset}, {size}, {at})"
        last = self.cut(-1)
        anywhere = "_anywhere" if last.before % _WIDEST_LOAD or last.after % _WIDEST_LOAD else ""
        return f"pool_load{anywhere}<N>(self.{name} + {offset})"
