"""The mean and standard deviation of runs of tokens. See metal/reducers/moments.metal."""

import math
from dataclasses import dataclass

import mlx.core as mx

from mlxpool.core.problem import Problem
from mlxpool.core.windows.runs import TokenReducer
from mlxpool.ops.runs.base import TokenPool, Tokens


@dataclass(frozen=True)
class Moments(TokenPool):
    correction: float
    eps: float = 0.0
    min_variance: float = 0.0

    def reducer(self, problem: Problem) -> TokenReducer:
        weighted = self.gradient_reducer(problem, "source")
        counted = problem.windows.weights in ("unweighted", "mask")
        return weighted._replace(struct="PoolCountedMoments") if counted else weighted

    def gradient_reducer(self, problem: Problem, of: str) -> TokenReducer:
        return TokenReducer(
            f"PoolMoments<{int(of == 'weights')}>",
            "reducers/moments",
            state_words=4,
            results=2,
            notes=4 * self.training,
            parameter=self.eps,
            constant=self.correction,
            floor=self.min_variance,
        )

    def scratch(self, problem: Problem) -> float:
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
