"""Records a call of MLX, or of a custom kernel, as one node that makes the same call again."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import mlx.core as mx
from mlx.utils import tree_map

from mlxpool.api import patching
from mlxpool.core.formula.elementwise import ELEMENTWISE
from mlxpool.core.job import Spec
from mlxpool.core.problem import Problem
from mlxpool.fusion.capture import trees, trust
from mlxpool.fusion.graph import tracing
from mlxpool.fusion.refusals import UNFUSED, Unfusable
from mlxpool.runtime.reliance import relies_on

Function = Callable[..., Any]

# A call that makes only these is taken apart, so that its steps can join kernels.
_SEEN_THROUGH = {
    *ELEMENTWISE,
    *("And", "Max", "Min", "Or", "Sum", "Convolution", "Concatenate", "Slice", "Split"),
    *("Broadcast", "Copy", "ExpandDims", "Flatten", "Reshape", "Squeeze", "Transpose", "Unflatten"),
    "Full",
}


@dataclass(frozen=True)
class RecordedCall:
    """If it draws random numbers, its last input and result are the state of `mx.random`."""

    function: Function
    arguments: trees.Tree
    draws: bool
    reading: object  # a custom function's: it reads what no node shows, so it equals no other
    results: tuple[Spec, ...] = field(compare=False)
    name: str = field(compare=False)
    pools: tuple[Problem, ...] = field(compare=False)

    def __call__(self, *arrays: mx.array) -> list[mx.array]:
        args, kwargs = trees.build(self.arguments, arrays)
        if not self.draws:
            return trees.with_arrays(self.function(*args, **kwargs))[1]
        with drawing_from(arrays[-1]):
            return [*trees.with_arrays(self.function(*args, **kwargs))[1], random_key()]


def stand_in(value: Any) -> Function | None:
    """What a traced function gets for `value`, if that computes arrays."""
    if replacement := patching.replacement_for(value):
        return replacement
    if value is mx.compile:  # the whole graph is compiled anyway
        return lambda fun, *_, **__: as_if_compiled(fun)
    if trust.makes_custom_kernels(value):
        return lambda *args, **kwargs: recording(value(*args, **kwargs))
    if trust.is_custom_kernel(value):
        return recording(value)
    if trust.is_operation(value):
        return recording(value, may_see_through=not trust.is_compound(value))
    return None


def as_if_compiled(function: Function) -> Function:
    """`mx.compile` hands over new arrays both ways, so that a change in place stays inside."""

    def anew(tree: Any) -> Any:
        return tree_map(lambda x: copy.copy(x) if type(x) is mx.array else x, tree)

    return lambda *args, **kwargs: anew(function(*anew(args), **anew(kwargs)))


def recording(
    function: Function, trial: Function | None = None, may_see_through: bool = False
) -> Function:
    """`trial` runs in the place of `function`, to show its results and what else it reads."""

    def as_it_is(args: Any, kwargs: Any) -> Any:
        if trial is not None:
            raise Unfusable("a custom function in it takes or gives more than arrays and numbers")
        return function(*args, **kwargs)

    def record(*args: Any, **kwargs: Any) -> Any:
        try:
            arguments, arrays = trees.with_arrays((args, kwargs))
        except trees.NotATree:
            return as_it_is(args, kwargs)
        key = random_key()
        with tracing.trying() as look:
            tried, named = trees.build(arguments, [tracing.placeholder(0, x) for x in arrays])
            outcome = (trial or function)(*tried, **named)
            draws = random_key() is not key
            if draws:
                set_random_key(key)
            try:
                returned, results = trees.with_arrays(outcome)
            except trees.NotATree:
                results = []
            primitives, pools, reads_graph = look(results)
        is_here = kwargs.get("stream") is None
        is_plain = may_see_through and is_here and not draws and primitives <= _SEEN_THROUGH
        if is_plain or not results:
            return as_it_is(args, kwargs)
        if trial and reads_graph:
            raise Unfusable("a custom function in it reads an array that it is not given")
        specs = tuple(Spec(x.shape, x.dtype) for x in [*results, *[key] * draws])
        own = sorted(primitives - _SEEN_THROUGH) if may_see_through else []
        name = "+".join(own) or getattr(trial or function, "__name__", "") or "CustomKernel"
        call = RecordedCall(function, arguments, draws, trial and object(), specs, name, pools)
        results = tracing.mark("Call", (call,), [*arrays, *[key] * draws], specs)
        if draws:
            set_random_key(results[-1])
        return trees.build(returned, results)

    return record


def random_key() -> mx.array:
    """The key behind `mx.random`'s functions. Each thread has its own."""
    return mx.random.state[0]  # type: ignore[index]


def set_random_key(key: mx.array) -> None:
    # The state has no setter. Seeding puts a new array there, which nothing else holds.
    mx.random.seed(0)
    random_key()[...] = key


@contextmanager
def drawing_from(key: mx.array) -> Iterator[None]:
    saved = random_key()
    set_random_key(key)
    try:
        yield
    finally:
        set_random_key(saved)


@relies_on("the state of mx.random being a key that can be replaced", UNFUSED)
def random_state_is_a_key() -> bool:
    """A draw splits it, and keeps the first half."""
    with drawing_from(key := mx.array([1, 2], mx.uint32)):
        mx.random.uniform(stream=mx.cpu)
        after = random_key()
    return after.tolist() == mx.random.split(key, stream=mx.cpu).tolist()[0]  # type: ignore[index]
