"""Reductions along the same axes, with the elementwise work before, beside and after them."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import mlx.core as mx

from mlxpool.core import limits
from mlxpool.core.formula import formulas, writing
from mlxpool.core.formula.formulas import operand_name
from mlxpool.core.formula.graph import Node
from mlxpool.core.formula.operands import UNCUT, Operand
from mlxpool.core.job import Effort, Part, Reducer, Spec, type_name
from mlxpool.core.problem import Arrays, Call, Gradients, Problem, Run
from mlxpool.fusion.graph import replay
from mlxpool.fusion.patterns.base import FusedOp
from mlxpool.ops.extreme import Extreme
from mlxpool.schedules.fused.sweep import Domain, SweepJob

# The reducer of each, and the floats in its state.
TALLIES = {
    "Sum": ("PoolAverage<float, PoolCellCount>", 1),
    "Max": ("PoolExtreme<PoolGreatest, float>", 1),
    "Min": ("PoolExtreme<PoolLeast, float>", 1),
    "Deviation": ("PoolDeviation", 3),
}
_REDUCTIONS: dict[str, replay.Rule] = {**replay.REDUCTIONS, "Deviation": replay.deviation}
SUMS = ("Sum", "Deviation")
_BODY = "PoolBody"


class Tally(NamedTuple):
    kind: str
    term: Node
    pool: Extreme | None = None  # if it stands for a pool, whose rule for ties it keeps


def tally_name(position: int) -> str:
    return f"tally{position}"


@dataclass(frozen=True)
class Sweep(FusedOp[Domain]):
    """Over a `Domain`. The results are `stored`, of its whole shape, then `finished`.

    Those read the tallies, and operands that repeat along every reduced axis.
    """

    arrays: tuple[Operand, ...]
    tallies: tuple[Tally, ...]
    stored: tuple[Node, ...]
    finished: tuple[Node, ...]
    apart: bool = True  # whether no result's gradient passes through the work of an unused one

    def operands(self, problem: Problem[Domain]) -> tuple[Spec, ...]:
        return tuple(operand.spec(problem.windows.full_shape) for operand in self.arrays)

    def results(self, problem: Problem[Domain]) -> tuple[Spec, ...]:
        domain = problem.windows
        return (
            *(Spec(domain.full_shape, formula.dtype) for formula in self.stored),
            *(Spec(domain.pooled_shape, formula.dtype) for formula in self.finished),
        )

    @property
    def _passing(self) -> list[Node]:
        return [*self.stored, *(tally.term for tally in self.tallies)]

    def unfused(self, problem: Problem[Domain], run: Run, *arrays: mx.array) -> Arrays:
        domain, given = problem.windows, formulas.named([*map(Operand.viewed, self.arrays, arrays)])
        values = [
            mx.broadcast_to(x, domain.full_shape) for x in formulas.evaluate(self._passing, given)
        ]
        for position, (kind, _, pool) in enumerate(self.tallies):
            terms = values[len(self.stored) + position]
            given[tally_name(position)] = (
                replay.global_pool(
                    run, pool, terms, range(min(domain.reduced), max(domain.reduced) + 1)
                )
                if pool
                else _REDUCTIONS[kind](terms, domain.reduced, keepdims=True)
            )
        return *values[: len(self.stored)], *formulas.evaluate(self.finished, given)

    def for_training(self, problem: Problem[Domain]) -> "Sweep":
        """Keeps the sums, so that the backward pass need not sweep for them again."""
        sums = [
            formulas.variable(tally_name(position), tally.term.dtype)
            for position, tally in enumerate(self.tallies)
            if tally.kind in SUMS
        ]
        return replace(
            self, finished=(*self.finished, *(x for x in sums if x not in self.finished))
        )

    def vjp(self, call: Call[Domain], outputs: Arrays, cotangents: Arrays) -> Gradients:
        if self.apart:
            return super().vjp(call, outputs, cotangents)
        return self.vjp_by_result(call, cotangents)

    def contents(self, problem: Problem[Domain]) -> list[str]:
        kinds = [tally.kind for tally in self.tallies]
        return [*formulas.steps(self._passing), *kinds, *formulas.steps(self.finished)]

    def inexact_types(self) -> set[mx.Dtype]:
        """A sum is inexact too, since its terms are added in another order."""
        sums = {tally.term.dtype for tally in self.tallies if tally.kind in SUMS}
        return sums | formulas.inexact_types([*self._passing, *self.finished])

    def job(self, problem: Problem[Domain]) -> SweepJob:
        domain, merged = _merged(problem.windows, self.arrays)
        text = writing.struct(_BODY, _Body(replace(self, arrays=merged), domain).members())
        words = sum(TALLIES[tally.kind][1] for tally in self.tallies)
        arrays = {operand_name(i): operand for i, operand in enumerate(merged)}
        fields = tuple(field for name, operand in arrays.items() for field in operand.fields(name))
        part = Part(_BODY, ("schedules/fused/sweep", *writing.FILES), text, fields)
        # Besides its formulas, a step widens each operand and adds to each word.
        step = formulas.length(self._passing) + 2 * len(self.arrays)
        body = Reducer(
            part, 4 * words, effort=Effort(step, 3 * words, formulas.length(self.finished))
        )
        passed = [arrays[name] for name in formulas.variables(self._passing)]
        streamed = tuple(sorted(each.dtype.size for each in passed if not each.repeats))
        reads = [f"body.{name}" for name in arrays]
        writes = [f"body.result{i}" for i in range(len(self.stored + self.finished))]
        more = {"stores": len(self.stored), "streamed": streamed}
        job = self.pose(SweepJob, "sweep", problem, body, reads, writes, **more)
        return replace(job, windows=domain)


def _merged(domain: Domain, operands: Sequence[Operand]) -> tuple[Domain, tuple[Operand, ...]]:
    """With one axis for adjacent ones that everything treats alike, and none of size 1."""
    rank, sizes, firsts = len(domain.full_shape), list[int](), list[int]()

    def kind(axis: int) -> list[int]:
        is_cut = any(x.cut(axis) != UNCUT for x in operands)
        return [
            axis * is_cut,
            axis + rank in domain.reduced,
            *(axis in x.repeats for x in operands),
        ]

    for axis, size in enumerate(domain.full_shape, -rank):
        if firsts and kind(firsts[-1]) == kind(axis) and sizes[-1] * size <= limits.MAX_AXIS:
            sizes[-1] *= size
        elif size > 1:
            sizes.append(size)
            firsts.append(axis)

    def seen(x: Operand) -> Operand:
        repeats = (i for i, axis in enumerate(firsts, -len(firsts)) if axis in x.repeats)
        return Operand(x.dtype, tuple(repeats), cuts=tuple(map(x.cut, firsts if x.cuts else ())))

    reduced = (i for i, axis in enumerate(firsts) if axis + rank in domain.reduced)
    return Domain(tuple(sizes), tuple(reduced)), tuple(map(seen, operands))


class _Body:
    """Writes the struct that metal/schedules/fused/sweep.metal calls K::Body."""

    def __init__(self, op: Sweep, domain: Domain) -> None:
        self._op, self._domain, self._rank = op, domain, len(domain.full_shape)
        self._arrays = {operand_name(i): operand for i, operand in enumerate(op.arrays)}
        self._passed = formulas.variables(op._passing)
        self._place = (
            f"{_BODY} self, thread const PoolSweepParams<{self._rank}>& p, "
            f"PoolSweepPlace<{self._rank}> at"
        )
        words = itertools.accumulate((TALLIES[tally.kind][1] for tally in op.tallies), initial=0)
        self._words = [
            (f"PoolTally<{TALLIES[tally.kind][0]}>", word)
            for tally, word in zip(op.tallies, words, strict=False)
        ]

    def members(self) -> Iterator[str]:
        op, words = self._op, "thread PoolWord<N>* words"
        for name, operand in self._arrays.items():
            yield from operand.members(name)
        for position, formula in enumerate([*op.stored, *op.finished]):
            yield f"device {type_name(formula.dtype)}* result{position};"
        cells = [f"{writing.vector(self._arrays[name].dtype)} {name};" for name in self._passed]
        yield from ["template <int N>", *writing.block("struct Cells", cells, "};")]
        reads = ", ".join(map(self._read, self._passed))
        yield from writing.method(f"Cells<N> read({self._place})", [f"return Cells<N>{{{reads}}};"])
        yield from writing.method(
            f"void start({words})", (f"{kind}::start(words + {at});" for kind, at in self._words)
        )
        yield from writing.method(f"void add({self._place}, Cells<N> cells, {words})", self._add())
        yield from writing.method(
            f"void merge({words}, thread const PoolWord<N>* other)",
            (f"{kind}::merge(words + {at}, other + {at});" for kind, at in self._words),
        )
        yield from writing.method(f"void finish({self._place}, {words})", self._finish())

    def _offset(self, repeats: Sequence[int]) -> str:
        varying = sum(1 << axis for axis in range(self._rank) if axis - self._rank not in repeats)
        return f"pool_sweep_offset<{varying}>(p, at)"

    def _read(self, name: str) -> str:
        _, repeats, _, cuts = operand = self._arrays[name]
        if cuts:
            sizes = [*(f"p.by_size[{axis}].value" for axis in range(self._rank - 1)), "p.columns"]
            axes = [(size, f"at.at[{axis}]") for axis, size in enumerate(sizes)]
            return operand.read_cut(name, "pool_index(0)", axes)
        if -1 in repeats:
            return f"pool_splat<N>(self.{name}[{self._offset(repeats)}])"
        return f"pool_load<N>(self.{name} + {self._offset(repeats)})"

    def _add(self) -> Iterator[str]:
        lines, values = writing.statements(self._op._passing)
        count = len(self._op.stored)
        yield from (f"const auto {name} = cells.{name};" for name in self._passed)
        yield from lines
        for position, value in enumerate(values[:count]):
            yield f"pool_store(self.result{position} + {self._offset(())}, {value});"
        for (kind, word), value in zip(self._words, values[count:], strict=True):
            yield f"{kind}::add(words + {word}, pool_convert({value}, 0.0f));"

    def _finish(self) -> Iterator[str]:
        op = self._op
        for position, (tally, (_, word)) in enumerate(zip(op.tallies, self._words, strict=True)):
            rounded = f"pool_convert(words[{word}], {type_name(tally.term.dtype)}())"
            yield f"const auto {tally_name(position)} = {rounded};"
        for name in formulas.variables(op.finished):
            if name in self._arrays:
                yield f"const auto {name} = {self._read(name)};"
        lines, values = writing.statements(op.finished)
        yield from lines
        offset = self._offset([axis - self._rank for axis in self._domain.reduced])
        for position, value in enumerate(values, len(op.stored)):
            yield f"pool_store(self.result{position} + {offset}, {value});"
