"""The mean and standard deviation of runs of tokens. See metal/reducers/runs/statistics.metal."""

import math
from dataclasses import dataclass

import mlx.core as mx

from mlxpool.core.job import Part, Reducer, float_bits
from mlxpool.core.problem import Problem
from mlxpool.core.windows.runs import Runs
from mlxpool.ops.runs.base import TokenPool, Tokens


@dataclass(frozen=True)
class Moments(TokenPool):
    name = "stats"
    correction: float
    eps: float = 0.0
    min_variance: float = 0.0

    def reducer(self, problem: Problem[Runs]) -> Reducer:
        counted = problem.windows.weights in ("unweighted", "mask")
        return self._reducer("PoolCountedMoments" if counted else "PoolMoments<0>")

    def gradient_reducer(self, problem: Problem[Runs], of: str) -> Reducer:
        return self._reducer(f"PoolMoments<{int(of == 'weights')}>")

    def _reducer(self, struct: str) -> Reducer:
        rule = {"correction": self.correction, "eps": self.eps, "least": self.min_variance}
        fields = tuple((f"rule.{name}", float_bits(value)) for name, value in rule.items())
        part = Part(struct, ("reducers/runs/statistics",), fields=fields)
        return Reducer(part, 16, results=2, notes=4 * self.training)

    def scratch(self, problem: Problem[Runs]) -> float:
        return 8 if problem.windows.weights == "cell_weights" else 5

    def reduce(self, tokens: Tokens) -> tuple[list[mx.array], list[mx.array]]:
        on, weights = tokens.on, tokens.weights
        mass, squared_weights = tokens.total(weights), tokens.total(on.square(weights))
        divisor = on.where(on.equal(mass, 0), 1, mass)

        def weighted(terms: mx.array) -> mx.array:
            return tokens.total(on.multiply(weights, tokens.kept(terms)))

        # Distances from one of the values stay small however far those are from zero.
        origin = on.where(on.equal(mass, 0), 0, tokens.greatest(tokens.values, -math.inf))
        distances = on.subtract(tokens.values, origin)
        shift = on.divide(weighted(distances), divisor)
        squares = weighted(on.square(tokens.kept(on.subtract(distances, shift))))
        freedom = on.subtract(
            mass, on.multiply(self.correction, on.divide(squared_weights, divisor))
        )

        spent = on.less_equal(freedom, 0)
        variance = on.divide(on.where(spent, 0, squares), on.where(spent, 1, freedom))
        eps, least = (mx.array(each, tokens.dtype) for each in (self.eps, self.min_variance))
        variance = on.add(variance, eps)
        variance = on.where(on.less(variance, least), least, variance)
        # A root has no slope at zero, so it must not see one.
        flat = on.equal(variance, 0)
        deviation = on.where(flat, 0, on.sqrt(on.where(flat, 1, variance)))
        mean = on.add(origin, shift)
        results = [on.where(on.isfinite(mean), each, math.nan) for each in (mean, deviation)]
        return results, [mean, squares, mass, squared_weights]
