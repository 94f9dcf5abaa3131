"""Lp pooling: `(gain * average(x ** power)) ** (1 / power)`."""

from dataclasses import dataclass

import mlx.core as mx

from mlxpool.core.job import Part, Reducer, WindowJob, float_bits, type_name
from mlxpool.core.problem import Arrays, Call, Op, Problem
from mlxpool.core.streams import Placed
from mlxpool.ops.average import SUM, Average, AverageGradient, Divisor, mean


@dataclass(frozen=True)
class Lp(Op):
    power: float
    divisor: Divisor = SUM
    gain: int = 1
    absolute: bool = False

    def plain(self, problem: Problem, on: Placed, x: mx.array) -> Arrays:
        base = on.astype(on.abs(x) if self.absolute else x, problem.sum_dtype)
        power = mx.array(self.power, base.dtype)
        average = mean(problem, on, self.divisor, on.power(base, power))
        total = on.multiply(average, mx.array(float(self.gain), base.dtype))
        return (on.astype(on.power(total, on.divide(1, power)), problem.dtype),)

    def job(self, problem: Problem) -> WindowJob:
        count = self.divisor.part(problem.windows)
        powers = f"{float_bits(self.power)}, {float_bits(1 / self.power)}, {int(self.absolute)}"
        struct = f"PoolLp<{type_name(problem.dtype)}, {count.struct}, {powers}>"
        fields = (*count.fields, ("gain_bits", float_bits(self.gain)))
        reducer = Reducer(Part(struct, ("reducers/lp",), fields=fields))
        return WindowJob("lp pool", problem.windows, reducer, problem.dtype, problem.dtype)

    def vjp(self, call: Call, outputs: Arrays, cotangents: Arrays) -> Arrays:
        on, problem = call.on, call.problem
        shares = on.multiply(cotangents[0], self._root_slope(call, outputs[0]))
        (weights,) = call.apply(AverageGradient(self.divisor), shares, dtype=problem.sum_dtype)
        return (on.astype(_product(on, weights, self._power_slope(call)), problem.dtype),)

    def jvp(self, call: Call, tangents: Arrays) -> Arrays:
        on, problem = call.on, call.problem
        terms = _product(on, tangents[0], self._power_slope(call))
        (change,) = call.apply(Average(self.divisor), terms, dtype=problem.sum_dtype)
        slope = self._root_slope(call, call.apply(self, *call.inputs)[0])
        return (on.astype(_product(on, slope, change), problem.dtype),)

    def _power_slope(self, call: Call) -> mx.array:
        on, x = call.on, call.on.astype(call.inputs[0], call.problem.sum_dtype)
        slope = on.power(on.abs(x) if self.absolute else x, self.power - 1)
        return on.multiply(on.sign(x), slope) if self.absolute else slope

    def _root_slope(self, call: Call, y: mx.array) -> mx.array:
        on, y = call.on, call.on.astype(y, call.problem.sum_dtype)
        zero = on.equal(y, 0)
        slope = on.multiply(float(self.gain), on.power(on.where(zero, 1, y), 1 - self.power))
        return on.where(zero, 0, slope)


def _product(on: Placed, weight: mx.array, slope: mx.array) -> mx.array:
    """Zero where the weight is, even if the slope is infinite (x = 0 with p below 1)."""
    spoilt = on.logical_and(on.equal(weight, 0), on.logical_not(on.isfinite(slope)))
    return on.multiply(weight, on.where(spoilt, 0, slope))
