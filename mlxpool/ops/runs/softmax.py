"""Softmaxes over runs of tokens. See metal/reducers/runs/softmax.metal."""

import math
from dataclasses import dataclass
from functools import partial, reduce
from typing import ClassVar, NamedTuple

import mlx.core as mx

from mlxpool.core.job import Part, Reducer, Spec
from mlxpool.core.problem import Arrays, Call, Op, Problem, Run
from mlxpool.core.streams import Placed
from mlxpool.core.windows.runs import Runs
from mlxpool.ops.plain.reductions import long_sum
from mlxpool.ops.runs.base import TokenGradient, TokenPool, Tokens
from mlxpool.ops.runs.sequences import TokenSum

_FILES = ("reducers/runs/softmax",)


class _Weighted(NamedTuple):
    """For each stretch of tokens: its largest logit, and two sums that are relative to that."""

    peak: mx.array
    mass: mx.array
    sum: mx.array


def _floored(on: Placed, peak: mx.array) -> mx.array:
    """Finite, so that padding less its peak is not NaN."""
    return on.maximum(on.stop_gradient(peak), mx.array(mx.finfo(peak.dtype).min, peak.dtype))


def _reciprocal(on: Placed, mass: mx.array) -> mx.array:
    empty = on.equal(mass, 0)
    return on.where(empty, 0, on.reciprocal(on.where(empty, 1, mass)))


def _weighted(on: Placed, values: mx.array, logits: mx.array) -> _Weighted:
    """Of arrays whose stretches lie along axis 2, and their tokens along axis 3."""
    peak = _floored(on, on.max(on.stop_gradient(logits), 3, keepdims=True))
    weights = on.exp(on.subtract(logits, peak))
    sums = (long_sum(on, terms, 3) for terms in (weights, on.multiply(weights, values)))
    return _Weighted(*(on.squeeze(x, 3) for x in (peak, *sums)))


def _joined(on: Placed, a: _Weighted, b: _Weighted) -> _Weighted:
    peak = on.maximum(a.peak, b.peak)
    of_a, of_b = (on.exp(on.subtract(each.peak, peak)) for each in (a, b))
    pairs = zip(a[1:], b[1:], strict=True)
    return _Weighted(peak, *(on.add(on.multiply(x, of_a), on.multiply(y, of_b)) for x, y in pairs))


def _windows(tokens: Tokens) -> _Weighted:
    """A window is some whole strides and the start of another. Stretches of strides double."""
    on, runs = tokens.on, tokens.runs
    kernel, stride = runs.window or (runs.length, runs.length)
    whole, rest = divmod(kernel, stride)
    strides = runs.segments + whole - (rest == 0)

    def by_stride(x: mx.array, padding: float) -> mx.array:
        if (missing := strides * stride - runs.length) > 0:
            x = on.pad(x, [(0, 0), (0, 0), (0, missing), (0, 0)], constant_values=padding)
        return on.unflatten(on.cut(x, 2, 0, strides * stride), 2, (strides, stride))

    def some(weighted: _Weighted, first: int, count: int) -> _Weighted:
        return _Weighted(*(on.cut(x, 2, first, count) for x in weighted))

    arrays, parts = (by_stride(tokens.values, 0), by_stride(tokens.weights, -math.inf)), []
    stretches = _weighted(on, *arrays)
    for span in (1 << bit for bit in range(whole.bit_length())):
        if whole & span:
            parts.append(some(stretches, whole & span - 1, runs.segments))
        if 2 * span <= whole:
            count = stretches.peak.shape[2] - span
            stretches = _joined(on, some(stretches, 0, count), some(stretches, span, count))
    if rest:
        starts = _weighted(on, *(on.cut(x, 3, 0, rest) for x in arrays))
        parts.append(some(starts, whole, runs.segments))
    return reduce(partial(_joined, on), parts)


@dataclass(frozen=True)
class SoftmaxMean(TokenPool):
    """The runs' weights are logits."""

    name = "softmax"

    def reducer(self, problem: Problem[Runs]) -> Reducer:
        return self.gradient_reducer(problem, "source")

    def gradient_reducer(self, problem: Problem[Runs], of: str) -> Reducer:
        struct = f"PoolSoftmaxMean<POOL_TO_{'LOGITS' if of == 'weights' else 'VALUES'}>"
        return Reducer(Part(struct, _FILES), 12, notes=3 * self.training, rereads=of == "weights")

    def scratch(self, problem: Problem[Runs]) -> float:
        kernel, stride = problem.windows.window or (1, 1)
        return 6 + 10 * math.log2(max(kernel / stride, 1)) / stride

    def reduce(self, tokens: Tokens) -> tuple[list[mx.array], list[mx.array]]:
        on, (peak, mass, total) = tokens.on, _windows(tokens)
        scale = _reciprocal(on, mass)
        mean = on.multiply(total, scale)
        return [mean], [peak, scale, mean]


@dataclass(frozen=True)
class _Normaliser(TokenPool):
    """Notes what a softmax needs. Its result has the value 1 and the slope of a logsumexp."""

    name = "normaliser"

    def reducer(self, problem: Problem[Runs]) -> Reducer:
        return Reducer(Part("PoolSoftmax", _FILES), 12, notes=2)

    def reduce(self, tokens: Tokens) -> tuple[list[mx.array], list[mx.array]]:
        peak, weights = _group_weights(tokens)
        on, mass = tokens.on, tokens.total(weights)
        fixed = on.stop_gradient(mass)
        scale = _reciprocal(on, fixed)
        return [on.add(on.multiply(on.subtract(mass, fixed), scale), 1)], [peak, scale]


def _group_weights(tokens: Tokens) -> Arrays:
    on = tokens.on
    peak = _floored(on, tokens.greatest(tokens.values, -math.inf))
    return peak, on.exp(tokens.kept(on.subtract(tokens.values, tokens.spread(peak)), -math.inf))


@dataclass(frozen=True)
class GroupSoftmax(Op[Runs]):
    """Each token's softmax among those of its run. A token that is in none gets 0."""

    batches: ClassVar[bool] = False

    def operands(self, problem: Problem[Runs]) -> tuple[Spec, ...]:
        return _Normaliser().operands(problem)

    def results(self, problem: Problem[Runs]) -> tuple[Spec, ...]:
        return (problem.full,)

    def scratch(self, problem: Problem[Runs]) -> float:
        return 8

    def plain(self, problem: Problem[Runs], on: Placed, *arrays: mx.array) -> Arrays:
        tokens = Tokens(problem, on, arrays)
        _, weights = _group_weights(tokens)
        scales = tokens.spread(_reciprocal(on, tokens.total(weights)))
        real = on.logical_and(tokens.real, on.not_equal(tokens.values, -math.inf))
        softmax = on.where(real, on.multiply(weights, scales), 0)
        return (on.reshape(on.astype(softmax, problem.dtype), problem.full.shape),)

    def steps(self, problem: Problem[Runs], on: Placed, run: Run, *arrays: mx.array) -> Arrays:
        noted = run(problem.replace(op=_Normaliser()), *arrays)
        return run(problem.replace(op=TokenGradient(_Normaliser())), *arrays, *noted)

    def vjp(self, call: Call[Runs], outputs: Arrays, cotangents: Arrays) -> Arrays:
        on, dtype, total = call.on, call.problem.sum_dtype, TokenSum("sum")
        softmax, ids = on.astype(outputs[0], dtype), call.fixed(1)
        # It selects, so that a NaN cotangent of padding stays out of its group.
        products = on.where(on.equal(softmax, 0), 0, on.multiply(softmax, cotangents[0]))
        sums = call.apply(total, products, ids, dtype=dtype)
        (spread,) = call.apply(TokenGradient(total), products, ids, *sums, dtype=dtype)
        return (on.astype(on.subtract(products, on.multiply(softmax, spread)), call.problem.dtype),)

    def jvp(self, call: Call[Runs], tangents: Arrays) -> Arrays:
        """The Jacobian is symmetric."""
        return self.vjp(call, call.apply(self, call.inputs[0], call.fixed(1)), tangents)
