"""Sums and extremes of runs of tokens, padded or packed. See metal/reducers/runs/tokens.metal."""

import math
from dataclasses import dataclass

import mlx.core as mx

from mlxpool.core.job import Part, Reducer
from mlxpool.core.problem import Arrays, Problem, Run
from mlxpool.core.streams import Placed
from mlxpool.core.windows.runs import Runs
from mlxpool.ops.orders import GREATEST, LEAST
from mlxpool.ops.runs.base import TokenPool, Tokens, segment_slots, spread

_FILES = ("reducers/runs/tokens",)
_NO_WINNER = -(2**31)
_DIGIT_BITS = 24  # a float32 holds every integer of so many


@dataclass(frozen=True)
class TokenSum(TokenPool):
    mode: str  # sum, mean, mean_sqrt_len or weighted_mean

    @property
    def name(self) -> str:
        return f"token {self.mode}"

    def reducer(self, problem: Problem[Runs]) -> Reducer:
        runs = problem.windows
        counted = (
            runs.weights == "unweighted" and runs.bounds != "ids" and self.mode != "weighted_mean"
        )
        noted = int(self.training and self.mode != "sum" and not counted)
        struct = f"PoolTokenSum<POOL_{self.mode.upper()}, {noted}>"
        return Reducer(Part(struct, _FILES), 8, notes=noted, rereads=False)

    def scratch(self, problem: Problem[Runs]) -> float:
        return 1.5

    def reduce(self, tokens: Tokens) -> tuple[list[mx.array], list[mx.array]]:
        on, values, weights = tokens.on, tokens.values, tokens.weights
        if self.mode == "weighted_mean":
            weights = on.multiply(weights, on.add(tokens.positions, 1))
        if tokens.weighted or self.mode == "weighted_mean":
            values = on.multiply(values, weights)
        total, mass = tokens.total(values), tokens.total(weights)
        divisor = on.where(on.equal(mass, 0), 1, mass)
        divisor = on.sqrt(divisor) if self.mode == "mean_sqrt_len" else divisor
        return [total if self.mode == "sum" else on.divide(total, divisor)], [mass]


@dataclass(frozen=True)
class TokenExtreme(TokenPool):
    """The gradient goes to the winner, or is split among equal tokens."""

    maximum: bool
    split_ties: bool = False
    indices: bool = False  # then the winners' positions are the second result

    @property
    def name(self) -> str:
        return "token max" if self.maximum else "token min"

    def reducer(self, problem: Problem[Runs]) -> Reducer:
        order = (GREATEST if self.maximum else LEAST).struct
        if not (self.training or self.indices):
            return Reducer(Part(f"PoolTokenBest<{order}>", _FILES), 8)
        if self.split_ties and not self.indices:
            return Reducer(Part(f"PoolTokenTies<{order}>", _FILES), 8, notes=2, matches=True)
        return Reducer(Part(f"PoolTokenWinner<{order}>", _FILES), 8, tags=1, rereads=False)

    def gradient_reducer(self, problem: Problem[Runs], of: str) -> Reducer:
        kept = self.reducer(problem)
        return kept._replace(part=Part("PoolToWinningToken", _FILES)) if kept.tags else kept

    def scratch(self, problem: Problem[Runs]) -> float:
        return 8 if self.split_ties else 5

    def reduce(self, tokens: Tokens) -> tuple[list[mx.array], list[mx.array]]:
        on, values, positions = tokens.on, tokens.values, tokens.positions
        nan = on.isnan(values)
        keys = on.where(nan, math.inf, values if self.maximum else on.negative(values))
        equal = on.equal(keys, tokens.spread(tokens.greatest(keys, -math.inf)))
        # Any NaN outranks any number. Later NaNs, and earlier numbers, outrank their like.
        ranks = on.where(nan, positions, on.where(equal, on.subtract(-1, positions), _NO_WINNER))
        rank = tokens.greatest(ranks, _NO_WINNER)
        empty = on.equal(rank, _NO_WINNER)
        winner = on.where(empty, -1, on.where(on.less(rank, 0), on.subtract(-1, rank), rank))
        best = on.where(empty, 0, on.take_along_axis(values, on.maximum(winner, 0), 2))
        if not self.split_ties or self.indices:
            return [best], [winner]

        best = on.stop_gradient(best)
        tied = tokens.kept(on.logical_or(on.equal(values, tokens.spread(best)), nan), False)
        count = tokens.total(on.astype(tied, tokens.dtype))
        # The mean of the tied values, taken about their value so that it is exact.
        origin = on.where(on.isfinite(best), best, 0)
        excess = tokens.total(on.where(tied, on.subtract(values, tokens.spread(origin)), 0))
        return [on.add(origin, on.divide(excess, on.maximum(count, 1)))], [best, count]


def integer_extremes(
    runs: Runs, on: Placed, run: Run, x: mx.array, offsets: mx.array, maximum: bool
) -> Arrays:
    """The values and winners of segments of integers, exactly, from pools of their digits."""

    def pool(keys: mx.array, indices: bool) -> mx.array:
        problem = Problem(TokenExtreme(maximum, True, indices), runs, mx.float32)
        results = run(problem, on.reshape(keys, runs.full_shape), offsets)
        return on.stop_gradient(on.reshape(results[-1], runs.reduced_sizes))

    x = on.stop_gradient(on.reshape(x, runs.sizes))
    keys, *lower = _digits(on, x)
    for digit in lower:
        best = spread(runs, on, segment_slots(runs, on, offsets), pool(keys, indices=False))
        keys = on.where(on.equal(keys, best), digit, -math.inf if maximum else math.inf)
    winners = pool(keys, indices=True)
    values = on.where(on.less(winners, 0), 0, on.take_along_axis(x, on.maximum(winners, 0), 2))
    return on.reshape(values, runs.pooled_shape), on.reshape(winners, runs.pooled_shape)


def _digits(on: Placed, x: mx.array) -> list[mx.array]:
    """Integers cut into digits that floats hold exactly. The first is highest, and has the sign."""
    lower: list[mx.array] = []
    for _ in range(8 * x.itemsize // _DIGIT_BITS):
        digit = on.remainder(x, 2**_DIGIT_BITS)
        lower.insert(0, on.astype(digit, mx.float32))
        x = on.floor_divide(on.subtract(x, digit), 2**_DIGIT_BITS)
    return [on.astype(x, mx.float32), *lower]
