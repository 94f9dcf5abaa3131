"""A formula as the load or the store of any pool's kernel. See metal/transforms/identity.metal."""

from collections.abc import Sequence
from typing import NamedTuple

import mlx.core as mx

from mlxpool.core.formula import formulas, graph, writing
from mlxpool.core.formula.elementwise import ELEMENTWISE
from mlxpool.core.formula.formulas import Operand, operand_name
from mlxpool.core.formula.graph import Node, Shape
from mlxpool.core.job import Buffers, Job, Part, type_name
from mlxpool.core.windows.geometry import Frame
from mlxpool.fusion.graph.lowering import Lowering

RESULT = "result"  # a store's name for what the pool gave


class Transform(NamedTuple):
    """The schedule itself reads the `streamed` operand, which is full in size and comes first."""

    formula: Node
    streamed: tuple[str, mx.Dtype] | None
    others: tuple[tuple[str, Operand], ...]

    @staticmethod
    def lowered(
        formula: Node, lowering: Lowering, frame: Frame, streams: bool = True
    ) -> tuple["Transform", list[Node]]:
        """The formula as a transform, and the arrays that it reads, the streamed one first."""
        names = {array: name.arguments[0] for array, name in lowering.operands.items()}
        full = [array for array in names if array.shape == frame.shape and streams]
        main = max(full, key=lambda array: array.dtype.size, default=None)
        rest = [(name, _addressable(x, frame)) for x, name in names.items() if x is not main]
        transform = Transform(
            formula,
            (names[main], main.dtype) if main else None,
            tuple((name, Operand.of(array, frame.shape)) for name, array in rest),
        )
        return transform, [*([main] if main else []), *(array for _, array in rest)]

    @property
    def is_identity(self) -> bool:
        return self.formula.primitive == "Input"

    def can_load(self, job: Job) -> bool:
        """A kernel and MLX may round a step differently, and then no cell would equal a note."""
        steps = formulas.steps([self.formula])
        return not job.reducer.matches or all(ELEMENTWISE[step].exact for step in steps)

    def buffers(self, role: str, shape: Shape) -> Buffers:
        return tuple((f"{role}.{name}", operand.spec(shape)) for name, operand in self.others)

    def evaluate(
        self, streamed: mx.array | None, others: Sequence[mx.array], **given: mx.array
    ) -> mx.array:
        given.update(zip((name for name, _ in self.others), others, strict=True))
        if self.streamed and streamed is not None:
            given[self.streamed[0]] = streamed
        return formulas.evaluate([self.formula], given)[0]

    def as_load(self, frame: Frame | None) -> Part | None:
        assert self.streamed
        name, dtype = self.streamed
        return self._part("PoolFusedLoad", frame, "int N", f"{writing.vector(dtype)} {name}", [])

    def as_store(self, frame: Frame | None, pooled: mx.Dtype) -> Part | None:
        twin = self.streamed[0] if self.streamed else ""
        given = f"pool_vec<Result, N> exact, pool_vec<Twin, N> {twin}"
        rounding = f"const auto {RESULT} = pool_convert(exact, {type_name(pooled)}());"
        types = "typename Result, typename Twin, int N"
        return self._part("PoolFusedStore", frame, types, given, [rounding])

    def _part(
        self, name: str, frame: Frame | None, types: str, given: str, opening: list[str]
    ) -> Part | None:
        if self.is_identity or frame is None:
            return None
        lines, (value,) = writing.statements([self.formula])
        reads = [_read(*other, frame) for other in self.others]
        result = writing.vector(self.formula.dtype)
        signature = f"{result} apply({name} self, PoolSite site, {given})"
        by_sample = frame.leading > 1 and any(_sample(each, frame) for _, each in self.others)
        sizes = frame.shape[: frame.leading] if by_sample else ()
        members = [
            f"typedef {type_name(self.formula.dtype)} Value;",
            "POOL_CONSTANT bool identity = false;",
            *(f"const device {type_name(o.dtype)}* {array};" for array, o in self.others),
            *([f"int leading[{len(sizes)}];"] if sizes else []),
            *writing.method(signature, [*opening, *reads, *lines, f"return {value};"], types),
        ]
        return Part(
            name,
            ("common/places", *writing.FILES),
            writing.struct(name, members),
            tuple((f"leading[{axis}]", size) for axis, size in enumerate(sizes)),
            formulas.effort(self.formula),
            formulas.length([self.formula]),
        )


def identity(dtype: mx.Dtype, streams: bool) -> Transform:
    name = operand_name(0) if streams else RESULT
    return Transform(formulas.variable(name, dtype), (name, dtype) if streams else None, ())


def _addressable(array: Node, frame: Frame) -> Node:
    """A global pool's kernel sees one spatial axis, so an operand varies along all or none."""
    if all(array.shape[axis] == 1 for axis in frame.spatial):
        return array
    sizes = (frame.shape[i] if i in frame.spatial else size for i, size in enumerate(array.shape))
    return graph.view("Broadcast", array, [*sizes])


def _sample(operand: Operand, frame: Frame) -> str:
    """An expression for the operand's own sample at the site, or nothing if it has only one."""
    count, sample = frame.leading, "site.at.sample"
    varying = [axis for axis in range(count) if axis - len(frame.shape) not in operand.repeats]
    if len(varying) == count:
        return sample
    offset = ""
    for axis in varying:
        digit = "".join([sample, *(f" / self.leading[{i}]" for i in range(axis + 1, count))])
        digit += f" % self.leading[{axis}]" * (axis > 0)
        offset = f"({offset} * self.leading[{axis}] + {digit})" if offset else f"({digit})"
    return offset


def _read(name: str, operand: Operand, frame: Frame) -> str:
    offset = _sample(operand, frame) or "0"
    if any(axis - len(frame.shape) not in operand.repeats for axis in frame.spatial):
        offset = f"pool_site_cell(site, {offset})"
    if frame.channels_last and -1 not in operand.repeats:
        value = f"pool_load<N>(self.{name} + ({offset} * site.channels + site.at.channel))"
    else:
        value = f"pool_splat<N>(self.{name}[{offset}])"
    return f"const {writing.vector(operand.dtype)} {name} = {value};"
