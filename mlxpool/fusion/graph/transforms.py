"""A formula as the load or the store of any pool's kernel. See metal/transforms/identity.metal."""

from collections.abc import Sequence
from typing import NamedTuple

import mlx.core as mx

from mlxpool.core.formula import formulas, graph, writing
from mlxpool.core.formula.elementwise import ELEMENTWISE
from mlxpool.core.formula.formulas import operand_name
from mlxpool.core.formula.graph import Node, Shape
from mlxpool.core.formula.operands import UNCUT, Operand
from mlxpool.core.job import Buffers, Job, Part, WindowJob, type_name
from mlxpool.core.windows.geometry import Frame
from mlxpool.fusion.graph.lowering import Lowering, stopped
from mlxpool.fusion.graph.views import cuts_of
from mlxpool.schedules.tables import SECTOR

RESULTS = "result", "second"  # a store's names for what the pool gave, and any second pool
_SITE = [
    (f"site.{size}", f"site.at.{at}")
    for size, at in (("depth", "d"), ("height", "h"), ("width", "w"), ("channels", "channel"))
]


class Transform(NamedTuple):
    """The schedule itself reads the `streamed` operand, which is full in size and comes first."""

    formula: Node
    streamed: tuple[str, Operand] | None
    others: tuple[tuple[str, Operand], ...]

    @staticmethod
    def lowered(
        formula: Node, lowering: Lowering, job: Job, frame: Frame, streams: bool = True
    ) -> tuple["Transform", list[Node]]:
        """The formula as a transform, and the arrays that it reads, the streamed one first."""
        given = {
            name.arguments[0]: _operand(array, job, frame)
            for array, name in lowering.operands.items()
        }
        full = [name for name, (x, _) in given.items() if streams and x == Operand(x.dtype)]
        main = max(full, key=lambda name: given[name][0].dtype.size, default=None)
        streamed, first = ((main, given[main][0]), [given.pop(main)[1]]) if main else (None, [])
        others = tuple((name, operand) for name, (operand, _) in given.items())
        return Transform(formula, streamed, others), [*first, *(x for _, x in given.values())]

    def with_source(self, arrays: list[Node]) -> tuple["Transform", list[Node]]:
        """A load of only slices streams a whole array and ignores it, so that nothing is read."""
        for (_, operand), array in zip(() if self.streamed else self.others, arrays, strict=False):
            if operand.cuts:
                return self._replace(streamed=("unread", operand)), [stopped(array), *arrays]
        return self, arrays

    @property
    def is_identity(self) -> bool:
        return self.formula.primitive == "Input" and not self.others

    def can_load(self, job: Job) -> bool:
        """A kernel and MLX may round a step differently, and then no cell would equal a note."""
        steps = formulas.steps([self.formula])
        return not job.reducer.matches or all(ELEMENTWISE[step].exact for step in steps)

    def buffers(self, role: str, shape: Shape) -> Buffers:
        return tuple((f"{role}.{name}", operand.spec(shape)) for name, operand in self.others)

    def evaluate(
        self, streamed: mx.array | None, others: Sequence[mx.array], **given: mx.array
    ) -> mx.array:
        for (name, operand), array in zip(self.others, others, strict=True):
            given[name] = operand.viewed(array)
        if self.streamed and streamed is not None:
            given[self.streamed[0]] = streamed
        return formulas.evaluate([self.formula], given)[0]

    def as_load(self, frame: Frame | None) -> Part | None:
        assert self.streamed
        name, operand = self.streamed
        given = f"{writing.vector(operand.dtype)} {name}"
        return self._part("PoolFusedLoad", frame, "int N", given, [])

    def as_store(self, frame: Frame | None, pooled: mx.Dtype) -> Part | None:
        twin = self.streamed[0] if self.streamed else ""
        given = f"pool_vec<Result, N> exact, pool_vec<Twin, N> {twin}"
        is_pair = RESULTS[1] in formulas.variables([self.formula])
        exact = ["pool_firsts(exact)", "pool_seconds(exact)"] if is_pair else ["exact"]
        rounding = [
            f"const auto {name} = pool_convert({value}, {type_name(pooled)}());"
            for name, value in zip(RESULTS, exact, strict=False)
        ]
        types = "typename Result, typename Twin, int N"
        return self._part("PoolFusedStore", frame, types, given, rounding)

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
            *(line for array, operand in self.others for line in operand.members(array)),
            *([f"int leading[{len(sizes)}];"] if sizes else []),
            *writing.method(signature, [*opening, *reads, *lines, f"return {value};"], types),
        ]
        fields = [(f"leading[{axis}]", size) for axis, size in enumerate(sizes)]
        fields += [field for array, operand in self.others for field in operand.fields(array)]
        fixed = [array for array, operand in self.others if not _varies(operand, frame)]
        repeated = formulas.on_cells(self.formula, fixed)
        return Part(
            name,
            ("common/places", *writing.FILES),
            writing.struct(name, members),
            tuple(fields),
            formulas.effort(repeated),
            formulas.length([repeated]),
        )


def identity(dtype: mx.Dtype, streams: bool) -> Transform:
    name = operand_name(0) if streams else RESULTS[0]
    streamed = (name, Operand(dtype)) if streams else None
    return Transform(formulas.variable(name, dtype), streamed, ())


def _operand(array: Node, job: Job, frame: Frame) -> tuple[Operand, Node]:
    """Slices are read cell by cell, which takes wide loads only across channels."""
    cuts = cuts_of(array) if array.shape == frame.shape else ()
    is_wide = frame.channels_last and frame.shape[-1] * array.dtype.size >= SECTOR
    # Other kernels may see several spatial axes as one.
    keeps_axes = isinstance(job, WindowJob) and not job.windows.is_global
    first = frame.leading if keeps_axes else len(cuts) - 1
    if cuts and is_wide and {*cuts[:first]} <= {UNCUT}:
        return Operand(array.dtype, cuts=cuts[first:]), array.inputs[0]
    return Operand.of(_addressable(array, frame), frame.shape)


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


def _varies(operand: Operand, frame: Frame) -> bool:
    """Whether it differs from cell to cell."""
    return any(axis - len(frame.shape) not in operand.repeats for axis in frame.spatial)


def _read(name: str, operand: Operand, frame: Frame) -> str:
    offset = _sample(operand, frame) or "0"
    if _varies(operand, frame) and len(operand.cuts) < 2:
        offset = f"pool_site_cell(site, {offset})"
    if operand.cuts:
        value = operand.read_cut(name, offset, _SITE[-len(operand.cuts) :])
    elif frame.channels_last and -1 not in operand.repeats:
        value = f"pool_load<N>(self.{name} + ({offset} * site.channels + site.at.channel))"
    else:
        value = f"pool_splat<N>(self.{name}[{offset}])"
    return f"const {writing.vector(operand.dtype)} {name} = {value};"
