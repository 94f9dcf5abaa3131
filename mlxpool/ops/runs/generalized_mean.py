"""GeM pooling. See metal/reducers/runs/generalized_mean.metal."""

from dataclasses import dataclass

import mlx.core as mx

from mlxpool.core.job import Effort, Part, Reducer, float_bits
from mlxpool.core.problem import Problem
from mlxpool.core.windows.runs import Runs
from mlxpool.ops.runs.base import TokenPool, Tokens

# A billion of float16's largest value to this power still add up to a float32.
_LARGEST_WHOLE_POWER = 6


@dataclass(frozen=True)
class GeneralizedMean(TokenPool):
    name = "gem"
    power: float | None  # None if an operand gives it
    least: float

    def reducer(self, problem: Problem[Runs]) -> Reducer:
        general, power = self.gradient_reducer(problem, "source"), self.power or 0
        whole = power in range(1, _LARGEST_WHOLE_POWER + 1) and 1e-37 < self.least**power <= 1
        if whole and problem.dtype == mx.float16:
            part = general.part._replace(struct=f"PoolWholePowerMean<{int(power)}>")
            return general._replace(part=part, state_bytes=8, effort=Effort(6, 1, 10))
        return general

    def gradient_reducer(self, problem: Problem[Runs], of: str) -> Reducer:
        struct = f"PoolGeneralizedMean<{int(self.training and not self.power)}>"
        fields = ("power_bits", float_bits(self.power or 0)), ("least_bits", float_bits(self.least))
        part = Part(struct, ("reducers/runs/generalized_mean",), fields=fields)
        notes = self.training * (1 if self.power else 2)
        return Reducer(part, 16, effort=Effort(30, 1, 10), notes=notes)

    def scratch(self, problem: Problem[Runs]) -> float:
        return 3.5

    def reduce(self, tokens: Tokens) -> tuple[list[mx.array], list[mx.array]]:
        on, runs = tokens.on, tokens.runs
        power = mx.array(self.power or 0.0, tokens.dtype)
        if tokens.parameters is not None:
            shape = (runs.sizes[1], 1, -1) if runs.parameters > 1 else ()
            power = on.astype(on.reshape(tokens.parameters, shape), tokens.dtype)
        least = mx.array(self.least, tokens.dtype)
        values = on.where(on.less(tokens.values, least), least, tokens.values)
        largest = tokens.greatest(values, 0)
        scale = on.where(on.isfinite(largest), largest, 1)
        logarithms = on.subtract(on.log(values), on.log(scale))
        # Where the ratio underflows, its power has no finite slope unless that is fixed, from 1 up.
        terms = on.power(on.divide(values, scale), power)
        if not self.power or self.power < 1:
            terms = on.exp(on.multiply(logarithms, power))
        total = tokens.total(terms)
        logarithm = on.divide(on.log(on.divide(total, runs.length)), power)
        result = on.multiply(scale, on.exp(logarithm))
        excess = on.subtract(
            on.divide(tokens.total(on.multiply(terms, logarithms)), total), logarithm
        )
        return [result], [on.log2(result), on.divide(on.multiply(result, excess), power)]
