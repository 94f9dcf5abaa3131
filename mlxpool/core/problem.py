"""An op, and one call of it with every argument resolved."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any, ClassVar, Generic, TypeVar

import mlx.core as mx
import numpy as np
from typing_extensions import NamedTuple

from mlxpool.core.derivatives import pulled_back, pushed_on
from mlxpool.core.examples import draw
from mlxpool.core.job import Job, Reducer, Spec
from mlxpool.core.streams import Placed
from mlxpool.core.windows.geometry import G
from mlxpool.core.windows.planes import Windows

Arrays = tuple[mx.array, ...]
Gradients = tuple[mx.array | None, ...]
Run = Callable[..., Arrays]  # takes a problem and its operands
_Job = TypeVar("_Job", bound=Job)


@dataclass(frozen=True)
class Problem(Generic[G]):
    """All that back ends and schedules know of a call."""

    op: "Op[Any]"
    windows: G
    dtype: mx.Dtype

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:
        return hash((self.op, self.windows, self.dtype))

    @cached_property
    def operands(self) -> tuple[Spec, ...]:
        return self.op.operands(self)

    @cached_property
    def results(self) -> tuple[Spec, ...]:
        return self.op.results(self)

    @cached_property
    def dtypes(self) -> tuple[mx.Dtype, ...]:
        """Of the operands."""
        return tuple(spec.dtype for spec in self.operands)

    def replace(self, **changes: Any) -> "Problem[G]":
        return replace(self, **changes)

    def with_op(self, op: "Op[Any]") -> "Problem[G]":
        return _with_op(self, op)

    @property
    def full(self) -> Spec:
        return Spec(self.windows.full_shape, self.dtype)

    @property
    def pooled(self) -> Spec:
        return Spec(self.windows.pooled_shape, self.dtype)

    @property
    def sum_dtype(self) -> mx.Dtype:
        return mx.float64 if self.dtype == mx.float64 else mx.float32


Windowed = Problem[Windows]


@lru_cache(maxsize=1024)
def _with_op(problem: Problem, op: "Op[Any]") -> Problem[Any]:
    """Each step of training asks again, and the caches know the same object soonest."""
    return Problem(op, problem.windows, problem.dtype)


def plain_steps(on: Placed) -> Run:
    """Runs each of an op's `steps` in its plain form."""
    return lambda step, *arrays: step.op.plain(step, on, *arrays)


class Call(NamedTuple, Generic[G]):
    """What a derivative rule has to work with."""

    problem: Problem[G]
    inputs: Arrays
    on: Placed
    run: Run  # with derivative rules of its own
    has_kernels: bool
    moving: tuple[int, ...] = ()  # in a jvp: the operands whose tangents are not mere zeros

    def apply(self, op: "Op[Any]", *arrays: mx.array, **changes: Any) -> Arrays:
        """Another op over the same windows and type, unless `changes` replaces them."""
        posed = self.problem.replace(op=op, **changes) if changes else self.problem.with_op(op)
        return self.run(posed, *arrays)

    def fixed(self, index: int) -> mx.array:
        return self.on.stop_gradient(self.inputs[index])

    def others(self) -> Arrays:
        """All operands but the first, fixed."""
        return (*map(self.on.stop_gradient, self.inputs[1:]),)

    def fixed_but(self, varying: Sequence[int]) -> Arrays:
        return tuple(x if i in varying else self.fixed(i) for i, x in enumerate(self.inputs))

    def plain(self, *arrays: mx.array) -> list[mx.array]:
        return list(self.problem.op.plain(self.problem, self.on, *arrays))

    def smooth(self, *arrays: mx.array) -> list[mx.array]:
        """The results that have derivatives."""
        return self.plain(*arrays)[: self.problem.op.smooth_results]


class Op(ABC, Generic[G]):
    """What is computed over the windows. Subclasses are frozen dataclasses.

    The defaults suit an op from the full array to the pooled one, whose plain form MLX can
    differentiate.
    """

    takes_integers: ClassVar[bool] = False
    # Whether every operand and result can take one more leading axis, which is how vmap keeps
    # the kernels.
    batches: ClassVar[bool] = True
    smooth_results: ClassVar[int | None] = None  # how many have derivatives, if not all
    backward: bool = False  # whether it runs from the pooled array to the full one

    def operands(self, problem: Problem[G]) -> tuple[Spec, ...]:
        return (problem.pooled if self.backward else problem.full,)

    def results(self, problem: Problem[G]) -> tuple[Spec, ...]:
        return (problem.full if self.backward else problem.pooled,)

    @abstractmethod
    def plain(self, problem: Problem[G], on: Placed, /, *arrays: Any, **kwargs: Any) -> Arrays:
        """The results, from plain MLX operations."""

    def is_cheap_to_compile(self, problem: Problem[G]) -> bool:
        """Whether the plain form on a CPU has no elementwise steps in a row.

        For those, `mx.compile` would run a C++ compiler.
        """
        return False

    def scratch(self, problem: Problem[G]) -> float:
        """About how many arrays of sums, each as large as the job's largest, the plain form makes.

        Given that, a large problem is computed in slabs: see `slabs.in_slabs` for what they need.
        """
        return 0

    def job(self, problem: Problem[G]) -> Job | None:
        """What it asks of a kernel, or None if it has only a plain form."""
        return None

    def pose(
        self,
        kind: type[_Job],
        name: str,
        problem: Problem[G],
        reducer: Reducer,
        reads: Sequence[str] = ("source", "key", "twin"),
        writes: Sequence[str] = ("target", "tags"),
        **more: Any,
    ) -> _Job:
        """The job whose buffers are the operands and results, under the first of these names."""
        operands = tuple(zip(reads, self.operands(problem), strict=False))
        results = tuple(zip(writes, self.results(problem), strict=False))
        return kind(name, problem.windows, operands, results, reducer, self.backward, **more)

    def steps(
        self, problem: Problem[G], on: Placed, run: Run, /, *arrays: Any, **kwargs: Any
    ) -> Arrays:
        """The results on a GPU, where `run` launches one job. An op may need several."""
        return run(problem, *arrays)

    def over_whole_windows(self, cells: int) -> "Op[G]":
        """The same op, given that every window holds exactly so many cells."""
        return self

    def for_training(self, problem: Problem[G]) -> "Op[G]":
        """An op with the same results first, and then whatever makes its gradient cheaper."""
        return self

    def varying(self, problem: Problem[G]) -> Sequence[int]:
        """The places of the operands by which MLX differentiates the plain form."""
        return range(len(self.operands(problem)))

    def vjp(self, call: Call[G], outputs: Arrays, cotangents: Arrays) -> Gradients:
        """A gradient for each operand. None, or nothing at the end, stands for zeros."""
        varying, given = self.varying(call.problem), cotangents[: self.smooth_results]
        gradients = pulled_back(call.smooth, call.fixed_but(varying), varying, given)
        return tuple(map(dict(zip(varying, gradients, strict=True)).get, range(len(call.inputs))))

    def jvp(self, call: Call[G], tangents: Arrays) -> Gradients:
        """A tangent for each result, likewise."""
        varying = self.varying(call.problem)
        return tuple(pushed_on(call.smooth, call.fixed_but(varying), varying, tangents))

    def inexact_types(self) -> set[mx.Dtype]:
        """Those in which a step of its kernel may round otherwise than the plain form's."""
        return set()

    def example(self, problem: Problem[G], on: Placed, rng: np.random.Generator) -> Arrays:
        """Valid operands, for trying a kernel on."""
        return tuple(draw(spec, on, rng) for spec in self.operands(problem))

    def example_beside(
        self, problem: Problem[G], on: Placed, rng: np.random.Generator, source: mx.array
    ) -> Arrays:
        """The other operands, to go with a given first one."""
        return self.example(problem, on, rng)[1:]


class Linear(Op[G]):
    """Linear in its first operand. The others, such as indices, have no derivative."""

    def transposed(self) -> Op[G] | None:
        """The gradient, from the cotangent and the other operands. None leaves it to MLX."""
        return None

    def vjp(self, call: Call[G], outputs: Arrays, cotangents: Arrays) -> Gradients:
        if transposed := self.transposed():
            return call.apply(transposed, cotangents[0], *call.others())
        return tuple(pulled_back(call.plain, call.fixed_but([0]), [0], cotangents))

    def jvp(self, call: Call[G], tangents: Arrays) -> Gradients:
        return call.apply(self, tangents[0], *call.others())
