"""What the pools over runs of tokens share: operands, plain forms and the gradient."""

import math
from abc import abstractmethod
from dataclasses import dataclass, field, replace

import mlx.core as mx
import numpy as np

from mlxpool.core.derivatives import pulled_back
from mlxpool.core.job import Reducer, Spec
from mlxpool.core.problem import Arrays, Call, Gradients, Op, Problem, Run
from mlxpool.core.streams import Placed
from mlxpool.core.windows.runs import RunGradientJob, RunJob, Runs
from mlxpool.ops.plain.reductions import long_sum


def nan_unless_valid(on: Placed, weights: mx.array) -> mx.array:
    """Zero for each weight that is zero or more."""
    return on.where(on.greater_equal(on.stop_gradient(weights), 0), 0.0, math.nan)


def segment_slots(runs: Runs, on: Placed, offsets: mx.array) -> mx.array:
    """Each token's segment, counted from 1, with `Tokens`' axes. The ends stand for none."""
    if runs.bounds == "ids":
        slots = on.add(on.clip(offsets, -1, runs.segments), 1)
        return on.reshape(slots, (-1, 1, runs.length, 1))
    # mx.searchsorted would do, but cannot be mapped over the offsets.
    room, cuts = on.zeros(runs.length + 1, mx.int32), on.clip(offsets, 0, runs.length)
    slots = on.cumsum(on.add_along_axis(room, cuts, on.ones_like(cuts), 0))
    return on.reshape(on.cut(slots, 0, 0, runs.length), (1, 1, -1, 1))


def spread(runs: Runs, on: Placed, slots: mx.array, pooled: mx.array) -> mx.array:
    """Each token's segment's value."""
    segments = on.clip(on.subtract(slots, 1), 0, runs.segments - 1)
    if len(segments) > 1:
        return on.take_along_axis(pooled, segments, 2)
    return on.take(pooled, on.flatten(segments), 2)


class Tokens:
    """An op's operands in plain MLX, with four axes: sequence, row, token or run, and channel.

    A weight that is negative or NaN makes all of its token NaN.
    """

    def __init__(self, problem: Problem[Runs], on: Placed, arrays: Arrays) -> None:
        runs = problem.windows
        named = dict(zip(runs.operands(problem.dtype), arrays, strict=True))
        self.runs, self.on, self.dtype = runs, on, problem.sum_dtype
        self.positions = on.reshape(on.arange(runs.length), (1, 1, -1, 1))
        self.real = self._within(on.stop_gradient(named.get("bounds", mx.array(0))))
        values, weights = on.astype(self.shaped(named["source"]), self.dtype), self.real
        no_weight = -math.inf if runs.logits else 0
        if "weights" in named:
            weights = self.shaped(named["weights"])
            self.real = on.logical_and(self.real, on.not_equal(weights, no_weight))
        self.weighted, self.weights = weights.dtype != mx.bool_, on.astype(weights, self.dtype)
        if self.weighted and not runs.logits:
            spoilt = nan_unless_valid(on, self.weights)
            values, self.weights = on.add(values, spoilt), on.add(self.weights, spoilt)
        self.values, self.weights = self.kept(values), self.kept(self.weights, no_weight)
        self.parameters = named.get("parameters")

    def shaped(self, x: mx.array) -> mx.array:
        """Takes a value for each cell, or for each token."""
        runs = self.runs
        return self.on.reshape(
            x, runs.sizes if x.shape == runs.full_shape else (-1, 1, runs.length, 1)
        )

    def _within(self, bounds: mx.array) -> mx.array:
        on, runs, positions = self.on, self.runs, self.positions
        if runs.packed:
            self._slots = segment_slots(runs, on, bounds)
            return on.equal(self._slots, on.clip(self._slots, 1, runs.segments))
        bounds = on.reshape(bounds, (-1, 1, 1, 1))
        if runs.bounds == "single":
            return on.equal(positions, bounds)
        if runs.bounds == "trailing":
            return on.less(on.subtract(runs.length - 1, positions), bounds)
        return on.less(positions, bounds if runs.bounds == "leading" else runs.length)

    def kept(self, values: mx.array, elsewhere: float = 0) -> mx.array:
        """Selects, since multiplying would let a NaN out of the padding."""
        if (self.runs.bounds, self.runs.weights) == ("all", "unweighted"):
            return values
        return self.on.where(self.real, values, elsewhere)

    def total(self, values: mx.array) -> mx.array:
        on = self.on
        if not self.runs.packed:
            return long_sum(on, values, 2)
        room = self._room(values, 0)
        totals = on.add_along_axis(room, on.broadcast_to(self._slots, values.shape), values, 2)
        return on.cut(totals, 2, 1, self.runs.segments)

    def greatest(self, values: mx.array, lowest: float) -> mx.array:
        """Each run's maximum, of values that are not NaN. An empty run gives `lowest`."""
        on, values = self.on, self.on.stop_gradient(self.kept(values, lowest))
        if not self.runs.packed:
            return on.max(values, 2, keepdims=True)
        slots, room = self._slots, self._room(values, lowest)
        # Sequences with slots of their own are laid end to end, and the others side by side.
        own, count = len(slots), self.runs.segments + 2
        slots = on.add(slots, on.reshape(on.arange(0, own * count, count), (-1, 1, 1, 1)))

        def by_slot(x: mx.array) -> mx.array:
            return on.flatten(on.moveaxis(on.unflatten(x, 0, (own, -1)), 3, 1), 0, 1)

        greatest = on.scattered(by_slot(room), on.flatten(slots), "maximum", by_slot(values))
        greatest = on.flatten(on.moveaxis(on.unflatten(greatest, 0, (own, count)), 1, 3), 0, 1)
        return on.cut(greatest, 2, 1, self.runs.segments)

    def spread(self, pooled: mx.array) -> mx.array:
        """Each token's run's value."""
        return spread(self.runs, self.on, self._slots, pooled) if self.runs.packed else pooled

    def _room(self, like: mx.array, fill: float) -> mx.array:
        shape = (*like.shape[:2], self.runs.segments + 2, like.shape[3])
        return self.on.full(shape, fill, like.dtype)


@dataclass(frozen=True)
class TokenPool(Op[Runs]):
    """The result is followed by the reducer's tags and notes, if it has them."""

    batches = False
    smooth_results = 1
    training: bool = field(default=False, kw_only=True)

    @property
    @abstractmethod
    def name(self) -> str: ...

    @abstractmethod
    def reducer(self, problem: Problem[Runs]) -> Reducer:
        """With `training`, it keeps all that its gradient needs."""

    @abstractmethod
    def reduce(self, tokens: Tokens) -> tuple[list[mx.array], list[mx.array]]:
        """The results, and then every tag and note that the reducer might keep, in that order."""

    def gradient_reducer(self, problem: Problem[Runs], of: str) -> Reducer:
        return self.reducer(problem)

    def operands(self, problem: Problem[Runs]) -> tuple[Spec, ...]:
        return tuple(problem.windows.operands(problem.dtype).values())

    def results(self, problem: Problem[Runs]) -> tuple[Spec, ...]:
        runs, reducer = problem.windows, self.reducer(problem)
        tags, notes = Spec(runs.pooled_shape, mx.int32), (reducer.notes, *runs.reduced_sizes)
        return problem.pooled, *[tags] * reducer.tags, *[Spec(notes, mx.float32)] * bool(notes[0])

    def job(self, problem: Problem[Runs]) -> RunJob:
        reducer, reads = self.reducer(problem), [*problem.windows.operands(problem.dtype)]
        writes = ("target", *["tags"] * reducer.tags, "notes")
        return self.pose(RunJob, f"{self.name} pool", problem, reducer, reads, writes)

    def plain(self, problem: Problem[Runs], on: Placed, *arrays: mx.array) -> Arrays:
        runs, reducer = problem.windows, self.reducer(problem)
        results, kept = self.reduce(Tokens(problem, on, arrays))
        whole = [on.broadcast_to(each, runs.reduced_sizes) for each in kept]
        outputs = [on.stack(results, 1), *whole[: reducer.tags]]
        if reducer.notes:
            outputs.append(
                on.stack(whole[-reducer.notes :] if reducer.tags else whole[: reducer.notes])
            )
        pairs = zip(outputs, self.results(problem), strict=True)
        return tuple(on.astype(on.reshape(x, spec.shape), spec.dtype) for x, spec in pairs)

    def for_training(self, problem: Problem[Runs]) -> "TokenPool":
        return replace(self, training=True)

    def vjp(self, call: Call[Runs], outputs: Arrays, cotangents: Arrays) -> Gradients:
        problem, on = call.problem, call.on
        pool = self.for_training(problem) if call.has_kernels else self
        if len(outputs) < len(pool.results(problem)):
            outputs = call.apply(pool, *map(on.stop_gradient, call.inputs))
        given = (*call.inputs, cotangents[0], *map(on.stop_gradient, outputs[1:]))
        gradients: list[mx.array | None] = [None] * len(call.inputs)
        for name, place in _varying(problem).items():
            (gradients[place],) = call.apply(TokenGradient(pool, name), *given)
        return tuple(gradients)

    def varying(self, problem: Problem[Runs]) -> list[int]:
        return [*_varying(problem).values()]

    def example(self, problem: Problem[Runs], on: Placed, rng: np.random.Generator) -> Arrays:
        runs = problem.windows

        def operand(name: str, shape: tuple[int, ...]) -> np.ndarray:
            if name == "bounds" and runs.bounds == "ids":
                return rng.integers(-1, runs.segments + 1, shape) * (rng.random(shape) < 0.7)
            if name == "weights" and runs.logits:
                return np.where(rng.random(shape) < 0.3, -np.inf, rng.integers(-16, 17, shape) / 8)
            if name == "bounds":
                bounds = rng.integers(0, runs.length + 1, shape)
                return np.sort(bounds) if runs.packed else bounds
            low, high = {"source": (-7, 8), "weights": (0, 3), "parameters": (8, 24)}[name]
            return rng.integers(low, high, shape) / (1 if name == "weights" else 8)

        specs = runs.operands(problem.dtype).items()
        return tuple(on.astype(mx.array(operand(name, s.shape)), s.dtype) for name, s in specs)


def _varying(problem: Problem[Runs]) -> dict[str, int]:
    """The operands that have a gradient, with their places."""
    places = enumerate(problem.windows.operands(problem.dtype).items())
    return {name: place for place, (name, spec) in places if mx.issubdtype(spec.dtype, mx.floating)}


@dataclass(frozen=True)
class TokenGradient(Op[Runs]):
    """Takes a pool's operands, its cotangent and what it kept. Gives one operand's gradient.

    The plain form needs nothing that was kept, so higher derivatives see all that depends on x.
    """

    batches = False
    backward = True
    pool: TokenPool
    of: str = "source"

    def operands(self, problem: Problem[Runs]) -> tuple[Spec, ...]:
        return (*self.pool.operands(problem), *self.pool.results(problem))

    def results(self, problem: Problem[Runs]) -> tuple[Spec, ...]:
        return (problem.windows.operands(problem.dtype)[self.of],)

    def plain(self, problem: Problem[Runs], on: Placed, *arrays: mx.array) -> Arrays:
        count = len(self.pool.operands(problem))
        place, operands = _varying(problem)[self.of], arrays[:count]
        (gradient,) = pulled_back(
            lambda *xs: self.pool.plain(problem, on, *xs)[:1], operands, [place], [arrays[count]]
        )
        if self.of == "parameters":
            return (gradient,)
        # MLX's gradient of a selection multiplies, and so lets a NaN into the padding.
        tokens = Tokens(problem, on, operands)
        return (on.reshape(tokens.kept(tokens.shaped(gradient)), gradient.shape),)

    def scratch(self, problem: Problem[Runs]) -> float:
        return 2 * self.pool.scratch(problem)

    def job(self, problem: Problem[Runs]) -> RunGradientJob | None:
        # A mask's gradient is seldom wanted, and a kernel would be compiled whether it is or not.
        if self.of == "weights" and problem.windows.weights == "mask":
            return None
        reducer = self.pool.gradient_reducer(problem, self.of)
        reads = [*problem.windows.operands(problem.dtype), "cotangents", *["key"] * reducer.tags]
        name = f"{self.pool.name} spread" + " to weights" * (self.of == "weights")
        return self.pose(RunGradientJob, name, problem, reducer, [*reads, "noted"])

    def steps(self, problem: Problem[Runs], on: Placed, run: Run, *arrays: mx.array) -> Arrays:
        runs = problem.windows
        if self.of == "parameters":  # the last note is the result's derivative by its parameter
            slopes = on.cut(arrays[-1], 0, arrays[-1].shape[0] - 1, 1)
            terms = on.multiply(on.flatten(slopes), on.flatten(arrays[-2]))
            return (on.sum(on.reshape(terms, (-1, runs.parameters)), 0),)
        if self.of == "source" or runs.weights != "token_weights":
            return run(problem, *arrays)
        # A token's weight gets the sum of what its cells' weights would get.
        place, operands = _varying(problem)["weights"], list(arrays)
        weights = on.broadcast_to(on.reshape(arrays[place], (-1, 1, runs.length, 1)), runs.sizes)
        operands[place] = on.reshape(weights, runs.full_shape)
        (cells,) = run(problem.replace(windows=runs._replace(weights="cell_weights")), *operands)
        return (on.sum(on.reshape(cells, runs.sizes), (1, 3)),)

    def varying(self, problem: Problem[Runs]) -> list[int]:
        return [*self.pool.varying(problem), len(self.pool.operands(problem))]

    def example(self, problem: Problem[Runs], on: Placed, rng: np.random.Generator) -> Arrays:
        source, *_ = self.pool.example(problem, on, rng)
        return source, *self.example_beside(problem, on, rng, source)

    def example_beside(
        self, problem: Problem[Runs], on: Placed, rng: np.random.Generator, source: mx.array
    ) -> Arrays:
        others = self.pool.example_beside(problem, on, rng, source)
        result, *kept = self.pool.plain(problem, on, source, *others)
        scale = 2.0 ** int(math.log2(problem.windows.length) - 3)
        cotangent = mx.array(rng.integers(-7, 8, result.shape) * scale)
        return (*others, on.astype(cotangent, result.dtype), *kept)
