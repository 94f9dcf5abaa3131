"""The pools of a chain, and the op that routes a gradient back through all their winners."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

from mlxpool.core.examples import draw
from mlxpool.core.formula import writing
from mlxpool.core.job import Part, Reducer, Spec
from mlxpool.core.problem import Arrays, Problem, Run, Windowed
from mlxpool.core.streams import Placed
from mlxpool.core.windows.axes import Sliding
from mlxpool.core.windows.planes import Windows
from mlxpool.fusion.patterns.base import FusedOp
from mlxpool.ops.average import Average
from mlxpool.ops.extreme import Extreme, Winners
from mlxpool.ops.indexing import Route
from mlxpool.schedules.fused.chain import ChainJob, Margins

Halo = tuple[Margins, Margins]  # down, and across

_NO_HALO = (0, 0), (0, 0)


class Link(NamedTuple):
    pool: Extreme | Average
    halo: Halo
    reads: int | None  # an earlier link, or None for the source
    part: int  # of the result
    inner: Halo = _NO_HALO  # of the link that it reads, if the two make up one larger window

    @property
    def taps(self) -> tuple[int, int]:
        return sum(self.halo[0]) + 1, sum(self.halo[1]) + 1

    def extends(self, other: "Link") -> bool:
        """Whether pooling the other's result with a smaller window gives this one's."""
        if not (isinstance(self.pool, Extreme) and isinstance(other.pool, Extreme)):
            return False
        alike = self.pool.order == other.pool.order and self.reads == other.reads
        return alike and min(map(min, added(self.halo, other.halo, -1))) >= 0

    @property
    def whole(self) -> "Link":
        return self._replace(halo=added(self.halo, self.inner), inner=_NO_HALO)

    def own_taps(self, whole: mx.array) -> mx.array:
        """From those in the whole window. See `pool_link_tap`."""
        places = mx.divmod(whole.astype(mx.int32), self.whole.taps[1])
        row, column = (
            mx.clip(mx.array(before), place - sum(inner), place)
            for place, (before, _), inner in zip(places, self.halo, self.inner, strict=True)
        )
        return (row * self.taps[1] + column).astype(whole.dtype)

    def pooling(self, problem: Windowed, with_taps: bool = False) -> Windowed:
        """Its own problem, from the chain's."""
        windows, margins = problem.windows, self.halo[-len(problem.windows.axes) :]
        axes = tuple(
            Sliding(axis.size, axis.size, before + 1 + after, 1, 1, before, after)
            for axis, (before, after) in zip(windows.axes, margins, strict=True)
        )
        pool = self.pool
        op = Winners(pool.order, by_tap=True) if with_taps and isinstance(pool, Extreme) else pool
        return Problem(op, windows._replace(axes=axes), problem.dtype)

    def traits(self, number: int) -> Iterator[str]:
        (down, across), ((above, _), (left, _)) = self.taps, self.halo
        yield f"POOL_CONSTANT int down = {down}, above = {above}, across = {across}, left = {left};"
        yield f"POOL_CONSTANT int number = {number}, part = {self.part};"


def added(a: Halo, b: Halo, times: int = 1) -> Halo:
    down, across = ((x[0] + times * y[0], x[1] + times * y[1]) for x, y in zip(a, b, strict=True))
    return down, across


def shortened(links: Sequence[Link]) -> Iterator[Link]:
    """With the smallest windows that do."""
    for position, link in enumerate(links):
        if within := [i for i in range(position) if link.extends(links[i])]:
            inner = links[within[-1]].halo
            link = link._replace(halo=added(link.halo, inner, -1), reads=within[-1], inner=inner)
        yield link


def reaches(links: Sequence[Link]) -> list[Halo]:
    """How far each link reaches in the source."""
    halos: list[Halo] = []
    for link in links:
        halos.append(link.halo if link.reads is None else added(halos[link.reads], link.halo))
    return halos


def margins(links: Sequence[Link]) -> Halo:
    down, across = (
        (max(before for before, _ in axis), max(after for _, after in axis))
        for axis in zip(*reaches(links), strict=True)
    )
    return down, across


@dataclass(frozen=True)
class Linked(FusedOp[Windows]):
    """Its problem's windows only give the source's shape."""

    links: tuple[Link, ...]
    own_part: int | None  # where the source itself goes

    @property
    def parts(self) -> int:
        return len(self.links) + (self.own_part is not None)

    def joined(self, problem: Windowed) -> Spec:
        shape = list(problem.windows.full_shape)
        shape[problem.windows.channel_axis] *= self.parts
        return Spec(tuple(shape), problem.dtype)

    def taps(self, problem: Windowed) -> tuple[Spec, ...]:
        return (problem.full._replace(dtype=mx.uint8),) * len(self.links)


@dataclass(frozen=True)
class ChainRoutes(Linked):
    """From the cotangent of a chain's result and its links' taps, to the source's gradient."""

    backward = True

    def operands(self, problem: Windowed) -> tuple[Spec, ...]:
        return self.joined(problem), *self.taps(problem)

    def unfused(self, problem: Windowed, run: Run, *arrays: mx.array) -> Arrays:
        (cotangent, *taps), wide = arrays, problem.replace(dtype=mx.float32)
        parts = mx.split(cotangent.astype(wide.dtype), self.parts, problem.windows.channel_axis)
        sums: dict[int | None, mx.array] = {i: parts[x.part] for i, x in enumerate(self.links)}
        sums[None] = mx.zeros(*wide.full) if self.own_part is None else parts[self.own_part]
        for number, link in reversed([*enumerate(self.links)]):
            routing = link.pooling(wide).replace(op=Route(by_tap=True))
            (routed,) = run(routing, sums[number], mx.stop_gradient(taps[number]))
            sums[link.reads] = sums[link.reads] + routed
        return (sums[None].astype(problem.dtype),)

    def contents(self, problem: Windowed) -> list[str]:
        return ["max spread"] * len(self.links)

    def example(self, problem: Windowed, on: Placed, rng: np.random.Generator) -> Arrays:
        """With true winners: windows that choose the same row agree on its column."""
        poolings = (link.pooling(problem, with_taps=True) for link in self.links)
        taps = (each.op.plain(each, on, draw(problem.full, on, rng))[1] for each in poolings)
        return draw(self.joined(problem), on, rng), *taps

    def job(self, problem: Windowed) -> ChainJob:
        text = writing.struct("PoolLinks", self._members())
        # Rows count for more than their code, since each also holds registers.
        length = sum(20 * link.taps[0] + 4 * link.taps[1] for link in self.links)
        part = Part("PoolLinks", ("schedules/fused/chain_routes",), text, length=length)
        reducer = Reducer(part, sum(4 * x.taps[0] + 4 + problem.dtype.size for x in self.links))
        (above, below), (left, right) = margins(self.links)
        reads = ["source", *(f"taps[{i}]" for i in range(len(self.links)))]
        more: dict[str, Any] = {
            "parts": self.parts,
            "margins": ((below, above), (right, left)),
            "shared": 4,
        }
        return self.pose(ChainJob, "chain routes", problem, reducer, reads, **more)

    def _members(self) -> Iterator[str]:
        numbered = [*enumerate(self.links)]
        for i, link in numbered:
            yield from writing.block(f"struct Link{i}", link.traits(i), "};")
        kept = (f"PoolOpenRows<K, Link{i}> link{i};" for i, _ in numbered)
        yield from ["template <typename K>", *writing.block("struct Open", kept, "};")]

        def total(of: int | None, first: str) -> str:
            for i in (i for i, link in numbered if link.reads == of):
                first = f"pool_sum({first}, routed{i})" if first else f"routed{i}"
            return first

        own = self.own_part
        lines = [] if own is None else [f"const auto own = pool_joined_read(p, b, me, {own}, h);"]
        for (i, _), ((above, _), _) in reversed([*zip(numbered, reaches(self.links), strict=True)]):
            cotangent = total(i, f"pool_convert(open.link{i}.cotangent, 0.0f)")
            given = f"p, b, t, me, open.link{i}, h + {above}, {cotangent}"
            lines.append(f"const auto routed{i} = pool_route_link({given});")
        lines.append(f"return {total(None, '' if own is None else 'pool_convert(own, 0.0f)')};")
        given = (
            "thread const PoolChainParams& p, PoolRoutesBuffers<K> b, PoolThread t, "
            "thread PoolWalker& me, thread Open<K>& open, int h"
        )
        yield from writing.method(f"pool_vec<float, K::lanes> step({given})", lines, "typename K")
