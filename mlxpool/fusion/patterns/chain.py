"""Pools that keep their input's size, chained or side by side, and joined along the channels."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import mlx.core as mx

from mlxpool.core.formula import formulas, writing
from mlxpool.core.job import Part, Reducer, Spec, type_name
from mlxpool.core.problem import Arrays, Problem, Run, Windowed
from mlxpool.core.windows.axes import Sliding
from mlxpool.core.windows.planes import Windows
from mlxpool.fusion.patterns.base import FusedOp
from mlxpool.fusion.patterns.transforms import Transform
from mlxpool.ops.average import Average
from mlxpool.ops.extreme import Extreme
from mlxpool.schedules.fused.chain import ChainJob, Margins

Halo = tuple[Margins, Margins]  # down, and across


class Link(NamedTuple):
    pool: Extreme | Average
    halo: Halo
    reads: int | None  # an earlier link, or None for the source
    part: int  # of the result

    @property
    def taps(self) -> tuple[int, int]:
        return sum(self.halo[0]) + 1, sum(self.halo[1]) + 1

    def extends(self, other: "Link") -> bool:
        """Whether pooling the other's result with a smaller window gives this one's."""
        if not (isinstance(self.pool, Extreme) and isinstance(other.pool, Extreme)):
            return False
        alike = self.pool.order == other.pool.order and self.reads == other.reads
        return alike and min(map(min, _added(self.halo, other.halo, -1))) >= 0


def _added(a: Halo, b: Halo, times: int = 1) -> Halo:
    down, across = ((x[0] + times * y[0], x[1] + times * y[1]) for x, y in zip(a, b, strict=True))
    return down, across


@dataclass(frozen=True)
class Chain(FusedOp[Windows]):
    """Links that pool a loaded source. Its problem's windows only give the source's shape."""

    # Fused into a load, each sum of two gradients would be worked out again for many windows.
    fuses_backward = False

    load: Transform
    links: tuple[Link, ...]
    own_part: int | None  # where the loaded source itself goes

    @property
    def parts(self) -> int:
        return len(self.links) + (self.own_part is not None)

    def operands(self, problem: Windowed) -> tuple[Spec, ...]:
        assert self.load.streamed
        shape = problem.windows.full_shape
        return Spec(shape, self.load.streamed[1]), *dict(self.load.buffers("load", shape)).values()

    def results(self, problem: Windowed) -> tuple[Spec, ...]:
        shape = list(problem.windows.full_shape)
        shape[problem.windows.channel_axis] *= self.parts
        return (Spec(tuple(shape), problem.dtype),)

    def unfused(self, problem: Windowed, run: Run, *arrays: mx.array) -> Arrays:
        source = self.load.evaluate(arrays[0], arrays[1:])
        joined = [source] * self.parts
        for link in self.links:
            read = source if link.reads is None else joined[self.links[link.reads].part]
            (joined[link.part],) = run(_pooling(problem, link), read)
        return (mx.concatenate(joined, problem.windows.channel_axis),)

    def contents(self, problem: Windowed) -> list[str]:
        pools = [link.pool.job(_pooling(problem, link)).name for link in self.links]
        return [*formulas.steps([self.load.formula]), *pools, "Concatenate"]

    def inexact_types(self) -> set[mx.Dtype]:
        return formulas.inexact_types([self.load.formula])

    def _shortened(self) -> Iterator[tuple[Link, Halo]]:
        """The links with the smallest windows that do, and how far each reaches in the source."""
        halos: list[Halo] = []
        for position, link in enumerate(self.links):
            own = link.halo
            halos.append(own if link.reads is None else _added(halos[link.reads], own))
            if within := [i for i in range(position) if link.extends(self.links[i])]:
                rest = _added(own, self.links[within[-1]].halo, -1)
                link = link._replace(halo=rest, reads=within[-1])
            yield link, halos[-1]

    def job(self, problem: Windowed) -> ChainJob:
        links, halos = zip(*self._shortened(), strict=True)
        down, across = (
            (max(halo[axis][0] for halo in halos), max(halo[axis][1] for halo in halos))
            for axis in range(2)
        )
        margins = down, across
        text = writing.struct("PoolLinks", self._members(problem, links, halos))
        part = Part("PoolLinks", ("reducers/extreme", "schedules/fused/chain"), text)
        sizes = (problem.dtype.size if isinstance(link.pool, Extreme) else 4 for link in links)
        state = sum(size * (link.taps[0] - 1) for size, link in zip(sizes, links, strict=True))
        reads = ["source", *(f"load.{name}" for name, _ in self.load.others)]
        load, reducer = self.load.as_load(problem.windows.frames()[0]), Reducer(part, state)
        return self.pose(
            ChainJob, "chain", problem, reducer, reads, load=load, parts=self.parts, margins=margins
        )

    def _members(
        self, problem: Windowed, links: tuple[Link, ...], halos: tuple[Halo, ...]
    ) -> Iterator[str]:
        numbers = range(len(links))
        for number, link in enumerate(links):
            yield from writing.block(f"struct Link{number}", _traits(problem, link), "};")
        kept = (f"PoolRowsAbove<Link{i}, N> link{i};" for i in numbers)
        yield from ["template <int N>", *writing.block("struct Above", kept, "};")]
        empty = ", ".join(f"pool_no_rows<Link{i}, N>()" for i in numbers)
        yield from writing.method("Above<N> start()", [f"return Above<N>{{{empty}}};"])

        own = self.own_part
        calls = [] if own is None else [f"pool_chain_store(b, me, {own}, h, source);"]
        for i, link in enumerate(links):
            read = "h, source"
            if link.reads is not None:
                read = f"h - {halos[link.reads][0][1]}, pooled{link.reads}"
            named = f"const auto pooled{i} = " * any(later.reads == i for later in links)
            calls.append(f"{named}pool_link<K, Link{i}>(p, b, t, me, above.link{i}, {read});")
        given = (
            "thread const PoolChainParams& p, PoolChainBuffers<K> b, PoolThread t, "
            "thread PoolWalker& me, thread Above<K::lanes>& above, int h, PoolChainValue<K> source"
        )
        yield from writing.method(f"void step({given})", calls, "typename K")


def _pooling(problem: Windowed, link: Link) -> Windowed:
    windows = problem.windows
    axes = tuple(
        Sliding(axis.size, axis.size, before + 1 + after, 1, 1, before, after)
        for axis, (before, after) in zip(windows.axes, link.halo[-len(windows.axes) :], strict=True)
    )
    return Problem(link.pool, windows._replace(axes=axes), problem.dtype)


def _traits(problem: Windowed, link: Link) -> Iterator[str]:
    element, (down, across), divisor = type_name(problem.dtype), link.taps, 0
    if isinstance(link.pool, Extreme):
        yield f"typedef PoolExtreme<{link.pool.order.struct}, {element}> Reducer;"
        yield "POOL_CONSTANT bool idempotent = true, counts = false;"
    else:
        divisor = link.pool.divisor.fixed or down * across * link.pool.divisor.counts_padding
        yield f"typedef PoolAverage<{element}, PoolCellCount> Reducer;"
        yield f"POOL_CONSTANT bool idempotent = false, counts = {str(not divisor).lower()};"
    (above, _), (left, _) = link.halo
    yield f"POOL_CONSTANT int down = {down}, above = {above}, across = {across}, left = {left};"
    yield f"POOL_CONSTANT int part = {link.part}, divisor = {divisor};"
