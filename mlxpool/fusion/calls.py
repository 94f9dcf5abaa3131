"""Traces one call of a user's function, with what it captures and what it changes."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn

from mlxpool.api import patching
from mlxpool.fusion import graph, tracing, trees
from mlxpool.fusion.graph import Node, Unfusable
from mlxpool.fusion.state import Assignment, State, random_key, set_random_key, standing_in
from mlxpool.fusion.trees import Tree


class Call(NamedTuple):
    """Its inputs are the arrays among the arguments, the captured arrays and the random key."""

    function: Callable[..., Any]
    arguments: Tree  # of (args, kwargs)
    state: State
    captured: list[mx.array]

    def inputs(self) -> list[mx.array]:
        return [*self.arguments.arrays, *self.captured, random_key()]


class Effects(NamedTuple):
    """What to do with the arrays that a traced call computes, which are in this order."""

    returned: Tree
    assigned: tuple[Assignment, ...]
    overwritten: tuple[int, ...]  # the inputs that were changed in place

    def perform(self, call: Call, inputs: Sequence[mx.array], arrays: Sequence[mx.array]) -> Any:
        if self.assigned or self.overwritten:
            updates = iter(arrays[len(self.returned.arrays) :])
            for place, update in zip(self.assigned, updates, strict=False):
                call.state.assign(place, update)
            for position, update in zip(self.overwritten, updates, strict=True):
                if position == len(inputs) - 1:
                    set_random_key(update)
                else:
                    inputs[position][...] = update
        return self.returned.holding(arrays)


def trace_call(call: Call) -> tuple[list[Node], Effects]:
    """Runs the function on placeholders, and leaves everything as it was before."""
    found: list[tuple[Tree, tuple[Assignment, ...]]] = []

    def run(placeholders: Sequence[mx.array]) -> list[mx.array]:
        count = len(call.arguments.arrays)
        given = [copy.copy(array) for array in placeholders[:count]]
        tree = call.arguments.holding(given)
        with (
            call.state.undoing_changes() as assignments,
            standing_in(call.captured, placeholders[count:-1]),
            _drawing_from(placeholders[-1]),
            _our_pooling_layers(),
        ):
            returned = trees.flatten(call.function(*tree[0], **tree[1]))
            assigned = assignments()
            _check(call, returned, trees.flatten(tree), given)
            arrays = [*returned.arrays, *assigned.values(), *given, *call.captured, random_key()]
            found.append((returned._replace(arrays=[None] * len(returned.arrays)), tuple(assigned)))
            return [copy.copy(array) for array in arrays]

    inputs = call.inputs()
    nodes = tracing.trace(run, inputs)
    results, after = nodes[: -len(inputs)], nodes[-len(inputs) :]
    changed = {
        i: node for i, node in enumerate(after) if node is not graph.placeholder(i, inputs[i])
    }
    if any(
        graph.placeholder(i, node) is not graph.placeholder(i, inputs[i])
        for i, node in changed.items()
    ):
        raise Unfusable("it changes the shape or type of an array in place")
    return [*results, *changed.values()], Effects(*found[0], tuple(changed))


def _check(call: Call, returned: Tree, arguments: Tree, given: list[mx.array]) -> None:
    if returned.objects:
        raise Unfusable(f"it returns a {type(returned.objects[0]).__name__}")
    same_arrays = [*map(id, arguments.arrays)] == [*map(id, given)]
    if not same_arrays or arguments.structure != call.arguments.structure:
        raise Unfusable("it changes a list or dictionary that it is given")


@contextmanager
def _drawing_from(key: mx.array) -> Iterator[None]:
    saved = random_key()
    set_random_key(key)
    try:
        yield
    finally:
        set_random_key(saved)


@contextmanager
def _our_pooling_layers() -> Iterator[None]:
    patched = "__call__" in vars(mlx.nn.MaxPool2d)
    patching.patch()
    try:
        yield
    finally:
        if not patched:
            patching.unpatch()
