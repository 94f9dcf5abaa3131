"""Broadcasts, reshapes and transposes, seen as the strides that they give an array."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from mlxpool.core.formula import graph
from mlxpool.core.formula.graph import Node, Shape
from mlxpool.core.formula.operands import UNCUT, Cut

VIEWS = ("Broadcast", "Reshape", "Transpose")
_SMALLEST_SHARE = 8  # of an array, that a slice has to be. A caller's own view is copied whole.


class NeedsCopy(Exception):
    """A reshape merges axes that are not adjacent in memory."""


class View(NamedTuple):
    primitive: str
    argument: tuple[int, ...]  # a transpose's axes, or else the new shape

    @staticmethod
    def of(node: Node) -> "View":
        return View(node.primitive, node.arguments if node.primitive == "Transpose" else node.shape)


Views = tuple[View, ...]


def inverse(axes: Sequence[int]) -> tuple[int, ...]:
    return tuple(sorted(range(len(axes)), key=axes.__getitem__))


def viewed(node: Node, views: Views) -> Node:
    for primitive, argument in views:
        if primitive == "Transpose":
            node = graph.transpose(node, argument)
        else:
            node = graph.view(primitive, node, argument)
    return node


def beneath(node: Node) -> Node:
    """The array whose memory `node` shares."""
    while node.primitive in VIEWS:
        (node,) = node.inputs
    return node


def cuts_of(node: Node) -> tuple[Cut, ...]:
    """For each axis, if `node` is a slice that MLX would copy and a kernel can read in place."""
    if node.primitive != "Slice":
        return ()
    (whole,), (starts, steps) = node.inputs, node.arguments
    stored = graph.unshaped(whole)
    # If the whole array is a view itself, MLX copies that.
    if stored.primitive in (*VIEWS, "Slice", "Split") or whole.size > node.size * _SMALLEST_SHARE:
        return ()
    cuts = tuple(
        Cut(start, step, size - 1 - start - (count - 1) * step)
        for start, step, count, size in zip(starts, steps, node.shape, whole.shape, strict=True)
    )
    cut = [axis for axis, each in enumerate(cuts) if each != UNCUT]
    if not cut or min(steps) < 1 or steps[-1] > 1 or min(node.shape[axis] for axis in cut) < 2:
        return ()
    is_contiguous = math.prod(node.shape[: cut[-1]]) == steps[cut[-1]] == 1
    return () if is_contiguous else cuts


class Layout(NamedTuple):
    """Strides count elements, and are 0 along an axis that is broadcast or has size 1."""

    shape: Shape
    strides: tuple[int, ...]

    @staticmethod
    def dense(shape: Shape) -> "Layout":
        strides = (math.prod(shape[axis + 1 :]) * (size > 1) for axis, size in enumerate(shape))
        return Layout(shape, tuple(strides))

    def through(self, views: Views) -> "Layout":
        shape, strides = self
        for primitive, argument in views:
            if primitive == "Transpose":
                shape, strides = (tuple(old[axis] for axis in argument) for old in (shape, strides))
            elif primitive == "Broadcast":
                shape, strides = argument, (0,) * (len(argument) - len(shape)) + strides
            else:
                shape, strides = argument, _reshaped(Layout(shape, strides), argument)
        return Layout(shape, strides)

    @property
    def order(self) -> tuple[int, ...]:
        """The axes from slowest to fastest in memory. Those without a stride keep their places."""
        strided = (axis for axis, stride in enumerate(self.strides) if stride)
        moving = iter(sorted(strided, key=lambda axis: -self.strides[axis]))
        return tuple(next(moving) if stride else axis for axis, stride in enumerate(self.strides))

    def packed(self, node: Node) -> Node:
        """`node`, whose layout this is, with these axes. Those that repeat it have size 1."""
        sizes = [size if stride else 1 for size, stride in zip(*self, strict=True)]
        stored = graph.view("Reshape", node, [sizes[axis] for axis in self.order])
        return graph.transpose(stored, inverse(self.order))


def _reshaped(layout: Layout, shape: Shape) -> tuple[int, ...]:
    old = [(size, stride) for size, stride in zip(*layout, strict=True) if size > 1]
    strides = []
    left, step = 1, 0  # the part of the old axes that is not yet handed out, and its stride
    for size in reversed(shape):
        while left % size:
            more, stride = old.pop()
            if left > 1 and stride != step * left:
                raise NeedsCopy
            left, step = left * more, step if left > 1 else stride
        strides.append(step if size > 1 else 0)
        left, step = left // size, step * size
    return tuple(reversed(strides))
