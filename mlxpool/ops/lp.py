"""Lp pooling: `(gain * average(x ** power)) ** (1 / power)`."""

from dataclasses import dataclass, replace

import mlx.core as mx
import numpy as np

from mlxpool.core.examples import draw
from mlxpool.core.job import Effort, Part, Reducer, Spec, WindowJob, float_bits, type_name
from mlxpool.core.problem import Arrays, Call, Op, Windowed
from mlxpool.core.streams import Placed
from mlxpool.core.windows.planes import Windows
from mlxpool.ops.average import SUM, Divisor, mean
from mlxpool.ops.plain.folding import Monoid, State
from mlxpool.ops.plain.windows import fold_back, fold_windows, folded_copies

_POW = 40  # instructions
_SCALES = {mx.float32: (2.0**-126, 2.0**127), mx.float64: (2.0**-1022, 2.0**1023)}


@dataclass(frozen=True)
class Lp(Op[Windows]):
    power: float
    divisor: Divisor = SUM
    gain: int = 1
    absolute: bool = False
    unrounded: bool = False  # whether the result stays in the type of sums

    def results(self, problem: Windowed) -> tuple[Spec, ...]:
        return (
            problem.pooled._replace(dtype=problem.sum_dtype if self.unrounded else problem.dtype),
        )

    def _powers_fit(self, dtype: mx.Dtype) -> bool:
        """Whether the power of any value of the type is within the range of float32."""
        return self.power <= (4 if dtype == mx.float16 else 1)

    def plain(self, problem: Windowed, on: Placed, x: mx.array) -> Arrays:
        base = on.astype(on.abs(x) if self.absolute else x, problem.sum_dtype)
        if self._powers_fit(x.dtype):
            scale, average = (
                mx.array(1),
                mean(problem, on, self.divisor, _power(on, base, self.power)),
            )
        else:
            sizes = _scale(on, base)
            state = sizes, _power(on, on.divide(base, sizes), self.power)
            scale, total = fold_windows(
                problem.windows, state, _scaled_sums(problem, on, self.power)
            )
            average = self.divisor.divide(problem.windows, on, total)
        root = _power(on, on.multiply(average, float(self.gain)), 1 / self.power)
        return (on.astype(on.multiply(scale, root), self.results(problem)[0].dtype),)

    def scratch(self, problem: Windowed) -> float:
        return (1 if self._powers_fit(problem.dtype) else 3) * folded_copies(problem.windows)

    def part(self, problem: Windowed, struct: str, *arguments: object) -> Part:
        count = self.divisor.part(problem.windows)
        fields = (*count.fields, ("gain_bits", float_bits(self.gain)))
        text = f"{struct}<{', '.join(map(str, (count.struct, *arguments)))}>"
        return Part(text, ("reducers/lp",), fields=fields)

    def job(self, problem: Windowed) -> WindowJob:
        power, result = _effort(self.power), self.results(problem)[0].dtype
        root = _effort(1 / self.power) if self.power != 2 else 3 if result.size == 2 else 9
        if self._powers_fit(problem.dtype):
            adding, state_bytes, effort = "PoolPlainPowers", 4, Effort(power, 1, root)
        elif self.power == 2:
            adding, state_bytes, effort = "PoolSquares", 12, Effort(4, 3, root + 6)
        else:
            adding, state_bytes, effort = "PoolScaledPowers", 8, Effort(4, power + 14, root)
        powers = f"{adding}<{float_bits(self.power)}, {float_bits(1 / self.power)}>"
        part = self.part(problem, "PoolLp", type_name(result), powers, int(self.absolute))
        return self.pose(WindowJob, "lp pool", problem, Reducer(part, state_bytes, effort=effort))

    def _exact(self, problem: Windowed) -> "Lp":
        """Above 2, the power would magnify the rounding of a 16-bit result in the derivatives."""
        return replace(self, unrounded=True) if self.power > 2 and problem.dtype.size == 2 else self

    def vjp(self, call: Call[Windows], outputs: Arrays, cotangents: Arrays) -> Arrays:
        exact, (x,) = self._exact(call.problem), call.inputs
        (y,) = outputs if exact == self else call.apply(exact, x)
        return call.apply(LpGradient(exact), cotangents[0], y, x)

    def jvp(self, call: Call[Windows], tangents: Arrays) -> Arrays:
        on, problem = call.on, call.problem
        x, tangent = (on.astype(each, problem.sum_dtype) for each in (call.inputs[0], tangents[0]))
        y = on.astype(call.apply(self._exact(problem), *call.inputs)[0], problem.sum_dtype)
        exponent = self.power - 1
        sizes = _scale(on, x) if exponent > 1 else on.ones_like(x)
        state = sizes, _product(on, tangent, self.slope(on, on.divide(x, sizes)))
        scale, total = fold_windows(
            problem.windows, state, _scaled_sums(problem, on, exponent * (exponent > 1))
        )
        ratio = _power(on, on.divide(scale, on.where(on.equal(y, 0), 1, y)), exponent)
        change = _product(on, self.weights(problem, on, ratio, y), total)
        return (on.astype(change, self.results(problem)[0].dtype),)

    def slope(self, on: Placed, x: mx.array) -> mx.array:
        slope = _power(on, on.abs(x) if self.absolute else x, self.power - 1)
        return _product(on, on.sign(x), slope) if self.absolute else slope

    def weights(self, problem: Windowed, on: Placed, values: mx.array, y: mx.array) -> mx.array:
        """A window whose result is zero has no derivative."""
        scaled = self.divisor.divide(problem.windows, on, on.multiply(values, float(self.gain)))
        return on.where(on.equal(y, 0), 0, scaled)


@dataclass(frozen=True)
class LpGradient(Op[Windows]):
    """Takes the cotangent, the pool's result and its input."""

    backward = True
    pool: Lp

    def operands(self, problem: Windowed) -> tuple[Spec, ...]:
        return problem.pooled, *self.pool.results(problem), problem.full

    def plain(self, problem: Windowed, on: Placed, *arrays: mx.array) -> Arrays:
        pool, exponent = self.pool, self.pool.power - 1
        gradient, y, x = (on.astype(each, problem.sum_dtype) for each in arrays)
        # Above an exponent of 1 the powers of x and y may not fit, so the least y is the unit.
        live = on.not_equal(y, 0)
        reciprocal = on.divide(1, on.where(live, y, 1))
        units = _scale(on, on.where(live, reciprocal, 0)) if exponent > 1 else on.ones_like(y)
        ratio = _power(on, on.where(live, on.divide(reciprocal, units), 1), exponent)
        state = units, on.multiply(pool.weights(problem, on, gradient, y), ratio)
        unit, total = fold_back(
            problem.windows, state, _scaled_sums(problem, on, exponent * (exponent > 1))
        )
        slope = pool.slope(on, on.multiply(x, unit) if exponent > 1 else x)
        return (on.astype(_product(on, total, slope), problem.dtype),)

    def scratch(self, problem: Windowed) -> float:
        return 4 * folded_copies(problem.windows)

    def job(self, problem: Windowed) -> WindowJob:
        pool, key = self.pool, self.operands(problem)[1].dtype
        shared, slope = pool.power <= 2, _effort(pool.power - 1)
        flags = float_bits(pool.power - 1), int(pool.absolute), int(shared)
        part = pool.part(problem, "PoolLpGradient", type_name(key), *flags)
        effort = Effort(9 + slope, 1, 3 + slope) if shared else Effort(9, 4 + slope, 1)
        reducer = Reducer(part, 8, uniform=shared, effort=effort)
        return self.pose(WindowJob, "lp spread", problem, reducer)

    def example(self, problem: Windowed, on: Placed, rng: np.random.Generator) -> Arrays:
        (x,) = self.pool.example(problem, on, rng)
        return draw(problem.pooled, on, rng), *self.pool.plain(problem, on, x), x


def _effort(power: float) -> int:
    return int(power).bit_length() if power == int(power) and 0 <= power < 32 else _POW


def _power(on: Placed, x: mx.array, power: float) -> mx.array:
    if power == 0:
        return on.ones_like(x)
    quick = {0.5: on.sqrt, 1: lambda x: x, 2: on.square}.get(power)
    return quick(x) if quick else on.power(x, mx.array(power, x.dtype))


def _scale(on: Placed, x: mx.array) -> mx.array:
    """The magnitude, kept finite and above zero. It cancels, so it has no derivative."""
    least, most = (mx.array(each, x.dtype) for each in _SCALES[x.dtype])
    sizes = on.abs(on.stop_gradient(x))
    return on.where(on.greater(sizes, least), on.minimum(sizes, most), least)


def _scaled_sums(problem: Windowed, on: Placed, power: float) -> Monoid:
    """A state (scale, sum) stands for scale ** power * sum."""

    def combine(a: State, b: State) -> State:
        scale = on.maximum(a[0], b[0])
        parts = (on.multiply(s[1], _power(on, on.divide(s[0], scale), power)) for s in (a, b))
        return scale, on.add(*parts)

    return Monoid(on, combine, (_SCALES[problem.sum_dtype][0], 0))


def _product(on: Placed, weight: mx.array, slope: mx.array) -> mx.array:
    """Zero where the weight is, even if the slope is infinite (x = 0 with p below 1)."""
    spoilt = on.logical_and(on.equal(weight, 0), on.logical_not(on.isfinite(slope)))
    return on.multiply(weight, on.where(spoilt, 0, slope))
