"""Gives a back end's operations their derivative and vmap rules.

Around any input, a max or average pool is a linear map. `select` applies that map and `spread`
applies its transpose. Each is the other's derivative, so derivatives of every order need no more.
"""

from collections.abc import Callable
from functools import cached_property, lru_cache, partial
from typing import Any

import mlx.core as mx

from mlxpool.api import explanation
from mlxpool.core.problem import Problem
from mlxpool.core.streams import StreamOrDevice, current_stream, on_stream
from mlxpool.runtime import backends, plain
from mlxpool.runtime.backends import Backend

Function = Callable[..., Any]


def apply(problem: Problem, name: str, stream: StreamOrDevice, *arrays: mx.array) -> Any:
    """Runs "pool", "pool_with_indices" or "unpool" on the back end that serves the stream."""
    with on_stream(stream):
        backend = backends.choose()
        if problem.dtype == mx.float64 and mx.default_device() != mx.cpu:
            raise TypeError("x is float64, which a GPU cannot pool; cast it or pass stream=mx.cpu")
        explanation.record(backend, problem, name)
        if not arrays[0].size:
            return _empty_result(problem, name)
        if backends.exporting():
            return getattr(backend, name)(problem, *arrays)
        result = _operation(problem, backend).call(name, arrays)
        if name == "pool_with_indices":
            return result[0], mx.stop_gradient(result[1])
        return result


def replayed(function: Function, bare: Function, like: tuple[mx.array, ...]) -> Function:
    """`function`, at a third of its cost in Python when no transform is watching.

    Given ordinary arrays, mx.compile replays what it traced, which here is the bare launch. Given
    a transform's arrays, or on any cache miss, it calls the Python function, which has the rules.
    """
    current = bare
    compiled = mx.compile(lambda *arrays: current(*arrays))
    compiled(*(mx.zeros(array.shape, array.dtype) for array in like))
    current = function
    return compiled


def _empty_result(problem: Problem, name: str) -> Any:
    shape = problem.full_shape if name == "unpool" else problem.pooled_shape
    values = mx.zeros(shape, problem.dtype)
    return (values, mx.zeros(shape, problem.index_dtype)) if name == "pool_with_indices" else values


def _operation(problem: Problem, backend: Backend) -> "Operation":
    # Equal streams hash differently, so the key holds the stream's name.
    return _cached_operation(problem, backend, repr(current_stream()))


@lru_cache(maxsize=1024)
def _cached_operation(problem: Problem, backend: Backend, stream_name: str) -> "Operation":
    return Operation(problem, backend, current_stream())


class Operation:
    """The transformable functions of one problem. Their rules run on the stream of the call."""

    def __init__(self, problem: Problem, backend: Backend, stream: mx.Stream) -> None:
        self.problem, self.backend, self.stream = problem, backend, stream
        self._replays: dict[str, Function] = {}

    def call(self, name: str, arrays: tuple[mx.array, ...]) -> Any:
        if self.backend is plain.PLAIN:
            return getattr(self, name)(*arrays)
        if name not in self._replays:
            bare = partial(getattr(self.backend, name), self.problem)
            self._replays[name] = replayed(getattr(self, name), bare, arrays)
        return self._replays[name](*arrays)

    @cached_property
    def pool(self) -> Function:
        return self._with_rules("pool", self._pool_vjp, self._pool_jvp)

    @cached_property
    def pool_with_indices(self) -> Function:
        no_change = (self.problem.pooled_shape, self.problem.index_dtype)
        return self._with_rules(
            "pool_with_indices",
            lambda x, cotangents, outputs: self._pool_vjp(x, cotangents[0], outputs[0]),
            lambda x, tangent: (self._pool_jvp(x, tangent), mx.zeros(*no_change)),
        )

    @cached_property
    def select(self) -> Function:
        return self._linear("select", lambda cotangent, x: self.spread(cotangent, x))

    @cached_property
    def spread(self) -> Function:
        return self._linear("spread", lambda cotangent, x: self.select(cotangent, x))

    @cached_property
    def unpool(self) -> Function:
        return self._linear("unpool", lambda cotangent, indices: self.pick(cotangent, indices))

    @cached_property
    def pick(self) -> Function:
        return lambda full, indices: plain.pick(self.problem, full, indices)

    def _pool_vjp(self, x: mx.array, cotangent: mx.array, y: mx.array) -> mx.array:
        fixed = mx.stop_gradient(x)
        if self.problem.reduction.kind != "lp":
            return self.spread(cotangent, fixed)
        weights = self._inner_average().spread(cotangent * self._root_slope(y), fixed)
        return _product(weights, self._power_slope(x)).astype(x.dtype)

    def _pool_jvp(self, x: mx.array, tangent: mx.array) -> mx.array:
        if self.problem.reduction.kind != "lp":
            return self.select(tangent, mx.stop_gradient(x))
        change = self._inner_average().pool(_product(tangent, self._power_slope(x)))
        return _product(self._root_slope(self.pool(x)), change).astype(x.dtype)

    def _inner_average(self) -> "Operation":
        """The average of x ** p inside an Lp pool."""
        reduction = self.problem.reduction._replace(kind="avg", power=1.0, absolute=False, gain=1)
        problem = self.problem._replace(reduction=reduction, dtype=self.problem.sum_dtype)
        return _operation(problem, self.backend)

    def _power_slope(self, x: mx.array) -> mx.array:
        reduction, x = self.problem.reduction, x.astype(self.problem.sum_dtype)
        slope = (mx.abs(x) if reduction.absolute else x) ** (reduction.power - 1)
        return mx.sign(x) * slope if reduction.absolute else slope

    def _root_slope(self, y: mx.array) -> mx.array:
        reduction, y = self.problem.reduction, y.astype(self.problem.sum_dtype)
        slope = float(reduction.gain) * mx.where(y == 0, 1, y) ** (1 - reduction.power)
        return mx.where(y == 0, 0, slope)

    def _linear(self, name: str, transpose: Function) -> Function:
        """A function linear in its first argument; callers stop the gradient of the second."""
        return self._with_rules(
            name,
            lambda given, cotangent, _: (transpose(cotangent, given[1]), mx.zeros_like(given[1])),
            lambda given, tangents: getattr(self, name)(tangents[0], given[1]),
        )

    def _with_rules(self, name: str, vjp: Function, jvp: Function) -> Function:
        run, problem = getattr(self.backend, name), self.problem
        function = mx.custom_function(lambda *arrays: run(problem, *arrays))
        function.vjp(self._on_own_stream(vjp))
        function.jvp(self._on_own_stream(jvp))
        function.vmap(self._on_own_stream(lambda arrays, axes: self._mapped(name, arrays, axes)))
        return function

    def _on_own_stream(self, rule: Function) -> Function:
        def placed(*values: Any) -> Any:
            with on_stream(self.stream):
                return rule(*values)

        return placed

    def _mapped(self, name: str, arrays: Any, axes: Any) -> tuple[Any, Any]:
        """The vmap rule: the mapped axis becomes one more leading axis."""
        if isinstance(arrays, mx.array):
            arrays, axes = [arrays], [axes]
        pairs = list(zip(arrays, axes, strict=True))
        count = next(array.shape[axis] for array, axis in pairs if axis is not None)
        stacked = [
            mx.broadcast_to(array, (count, *array.shape))
            if axis is None
            else mx.moveaxis(array, axis, 0)
            for array, axis in pairs
        ]
        problem = self.problem._replace(leading=(count, *self.problem.leading))
        if count:
            result = getattr(_operation(problem, self.backend), name)(*stacked)
        else:
            result = _empty_result(problem, "unpool" if name == "spread" else name)
        return result, ((0, 0) if name == "pool_with_indices" else 0)


def _product(weight: mx.array, slope: mx.array) -> mx.array:
    """Zero where the weight is, even if the slope is infinite (x = 0 with p below 1)."""
    return weight * mx.where(mx.logical_and(weight == 0, ~mx.isfinite(slope)), 0, slope)
