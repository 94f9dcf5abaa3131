"""A formula as the load or the store of a window kernel. See metal/transforms/identity.metal."""

from collections.abc import Sequence
from typing import NamedTuple

import mlx.core as mx

from mlxpool.core.formula import formulas, graph, writing
from mlxpool.core.formula.formulas import Operand, operand_name
from mlxpool.core.formula.graph import Node, Shape
from mlxpool.core.job import Part, Spec, type_name
from mlxpool.core.windows.planes import Windows
from mlxpool.fusion.graph.lowering import Lowering

RESULT = "result"  # a store's name for what the pool gave


class Transform(NamedTuple):
    """The schedule itself reads the `streamed` operand, which is full in size and comes first."""

    formula: Node
    streamed: tuple[str, mx.Dtype] | None
    others: tuple[tuple[str, Operand], ...]

    @staticmethod
    def lowered(
        formula: Node, lowering: Lowering, windows: Windows, shape: Shape, streams: bool = True
    ) -> tuple["Transform", list[Node]]:
        """With its arrays, in order."""
        names = {array: name.arguments[0] for array, name in lowering.operands.items()}
        full = [array for array in names if array.shape == shape and streams]
        main = max(full, key=lambda array: array.dtype.size, default=None)
        rest = [
            (name, _addressable(x, windows, shape)) for x, name in names.items() if x is not main
        ]
        transform = Transform(
            formula,
            (names[main], main.dtype) if main else None,
            tuple((name, Operand.of(array, shape)) for name, array in rest),
        )
        return transform, [*([main] if main else []), *(array for _, array in rest)]

    @property
    def is_identity(self) -> bool:
        return self.formula.primitive == "Input"

    def specs(self, shape: Shape) -> list[Spec]:
        return [operand.spec(shape) for _, operand in self.others]

    def evaluate(
        self, streamed: mx.array | None, others: Sequence[mx.array], **given: mx.array
    ) -> mx.array:
        given.update(zip((name for name, _ in self.others), others, strict=True))
        if self.streamed and streamed is not None:
            given[self.streamed[0]] = streamed
        return formulas.evaluate([self.formula], given)[0]

    def as_load(self, windows: Windows, shape: Shape) -> Part | None:
        assert self.streamed
        name, dtype = self.streamed
        given = f"{writing.vector(dtype)} {name}"
        return self._part("PoolFusedLoad", "source", windows, shape, "int N", given, [])

    def as_store(self, windows: Windows, shape: Shape, pooled: mx.Dtype) -> Part | None:
        twin = self.streamed[0] if self.streamed else ""
        given = f"pool_vec<Result, N> exact, pool_vec<Twin, N> {twin}"
        rounding = (
            f"const {writing.vector(pooled)} {RESULT} = pool_convert(exact, {type_name(pooled)}());"
        )
        types = "typename Result, typename Twin, int N"
        return self._part("PoolFusedStore", "target", windows, shape, types, given, [rounding])

    def _part(
        self,
        name: str,
        side: str,
        windows: Windows,
        shape: Shape,
        types: str,
        given: str,
        opening: list[str],
    ) -> Part | None:
        if self.is_identity:
            return None
        lines, (value,) = writing.statements([self.formula])
        reads = [_read(*other, side, windows, len(shape)) for other in self.others]
        result = writing.vector(self.formula.dtype)
        signature = (
            f"{result} apply({name} self, thread const PoolParams& p, PoolPlace at, {given})"
        )
        by_sample = any(_samples(operand, windows, len(shape)) != "" for _, operand in self.others)
        sizes = list(enumerate(windows.leading)) if by_sample and len(windows.leading) > 1 else []
        members = [
            f"typedef {type_name(self.formula.dtype)} Value;",
            "POOL_CONSTANT bool identity = false;",
            *(f"const device {type_name(o.dtype)}* {array};" for array, o in self.others),
            *([f"int leading[{len(sizes)}];"] if sizes else []),
            *writing.method(signature, [*opening, *reads, *lines, f"return {value};"], types),
        ]
        return Part(
            name,
            ("common/geometry", *writing.FILES),
            writing.struct(name, members),
            tuple((f"leading[{axis}]", size) for axis, size in sizes),
            tuple((array, operand.dtype) for array, operand in self.others),
            effort=formulas.effort(self.formula),
        )


def identity(dtype: mx.Dtype, streams: bool) -> Transform:
    name = operand_name(0) if streams else RESULT
    return Transform(formulas.variable(name, dtype), (name, dtype) if streams else None, ())


def _addressable(array: Node, windows: Windows, shape: Shape) -> Node:
    """A global pool's kernel sees one spatial axis, so an operand varies along all or none."""
    spatial = slice(len(windows.leading), len(windows.leading) + len(windows.axes))
    sizes = list(array.shape)
    if max(sizes[spatial]) > 1:
        sizes[spatial] = shape[spatial]
    return graph.view("Broadcast", array, sizes)


def _has_lanes(operand: Operand, windows: Windows) -> bool:
    return windows.channels_last and -1 not in operand.repeats


def _samples(operand: Operand, windows: Windows, rank: int) -> str:
    """An expression for the operand's own sample at `at`, or nothing if it has only one."""
    count = len(windows.leading)
    varying = [axis for axis in range(count) if axis - rank not in operand.repeats]
    if len(varying) == count:
        return "at.sample"
    offset = ""
    for axis in varying:
        digit = "".join(["at.sample", *(f" / self.leading[{i}]" for i in range(axis + 1, count))])
        digit += f" % self.leading[{axis}]" * (axis > 0)
        offset = f"({offset} * self.leading[{axis}] + {digit})" if offset else f"({digit})"
    return offset


def _read(name: str, operand: Operand, side: str, windows: Windows, rank: int) -> str:
    offset = _samples(operand, windows, rank) or "0"
    spatial = range(len(windows.leading) - rank, len(windows.leading) + len(windows.axes) - rank)
    if any(axis not in operand.repeats for axis in spatial):
        offset = f"(pool_{side}_row(p, {offset}, at.d, at.h) * p.w.{side} + at.w)"
    if _has_lanes(operand, windows):
        value = f"pool_load<N>(self.{name} + ({offset} * p.channels + at.channel))"
    else:
        value = f"pool_splat<N>(self.{name}[{offset}])"
    return f"const {writing.vector(operand.dtype)} {name} = {value};"
