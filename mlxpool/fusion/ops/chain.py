"""Pools that keep their input's size, chained or side by side, and joined along the channels."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import mlx.core as mx

from mlxpool.core.axes import Sliding
from mlxpool.core.job import Part, Spec, type_name
from mlxpool.core.problem import Arrays, Problem, Run
from mlxpool.core.windows import Windows
from mlxpool.fusion import formulas, writing
from mlxpool.fusion.ops.base import FusedOp
from mlxpool.fusion.transforms import Transform
from mlxpool.ops.average import Average
from mlxpool.ops.extreme import Extreme
from mlxpool.schedules.chain import RUN, ChainJob, Margins


class Link(NamedTuple):
    pool: Extreme | Average
    margins: tuple[Margins, Margins]  # of its window, down and across
    reads: int | None  # another part, or None for the source

    def extends(self, other: "Link") -> bool:
        """Whether pooling the other's result with a smaller window gives this one's."""
        if not (isinstance(self.pool, Extreme) and isinstance(other.pool, Extreme)):
            return False
        alike = self.pool.order == other.pool.order and self.reads == other.reads
        return alike and min(map(min, _added(self.margins, other.margins, -1))) >= 0


def _added(
    a: tuple[Margins, Margins], b: tuple[Margins, Margins], times: int = 1
) -> tuple[Margins, Margins]:
    down, across = ((x[0] + times * y[0], x[1] + times * y[1]) for x, y in zip(a, b, strict=True))
    return down, across


def passes(parts: tuple[Link | None, ...]) -> list[tuple[int, Link]] | None:
    """The links in an order in which each reads the source or the one before, if there is one."""
    waiting = {part: link for part, link in enumerate(parts) if link}
    order: list[tuple[int, Link]] = []
    while waiting:
        last = order[-1][0] if order else None
        ready = [part for part, link in waiting.items() if link.reads == last]
        ready = ready or [part for part, link in waiting.items() if link.reads is None]
        if not ready:
            return None
        part = min(ready, key=lambda part: waiting[part].margins)
        link = waiting.pop(part)
        if last is not None and (previous := parts[last]) and link.extends(previous):
            link = Link(link.pool, _added(link.margins, previous.margins, -1), last)
        order.append((part, link))
    return order


@dataclass(frozen=True)
class Chain(FusedOp):
    """The problem's windows are single cells. A part that is None is the loaded source itself."""

    load: Transform
    parts: tuple[Link | None, ...]

    def operands(self, problem: Problem) -> tuple[Spec, ...]:
        assert self.load.streamed
        shape = problem.windows.full_shape
        return Spec(shape, self.load.streamed[1]), *self.load.specs(shape)

    def results(self, problem: Problem) -> tuple[Spec, ...]:
        shape = list(problem.windows.full_shape)
        shape[channel_axis(problem.windows)] *= len(self.parts)
        return (Spec(tuple(shape), problem.dtype),)

    def unfused(self, problem: Problem, run: Run, *arrays: mx.array) -> Arrays:
        source = self.load.evaluate(arrays[0], arrays[1:])
        done: dict[int | None, mx.array] = {None: source}
        for part, _ in passes(self.parts) or ():
            link = self.parts[part]
            assert link
            (done[part],) = run(_pooling(problem, link), done[link.reads])
        joined = [done.get(part, source) for part in range(len(self.parts))]
        return (mx.concatenate(joined, channel_axis(problem.windows)),)

    def contents(self, problem: Problem) -> list[str]:
        pools = [link.pool.job(_pooling(problem, link)).name for link in self.parts if link]
        return [*formulas.steps([self.load.formula]), *pools, "Concatenate"]

    def job(self, problem: Problem) -> ChainJob:
        order, source = passes(self.parts) or [], self.operands(problem)[0]
        reach: dict[int, tuple[Margins, Margins]] = {}
        for part, link in order:
            reach[part] = (
                link.margins if link.reads is None else _added(reach[link.reads], link.margins)
            )
        down, across = (
            (
                max(each[axis][0] for each in reach.values()),
                max(each[axis][1] for each in reach.values()),
            )
            for axis in range(2)
        )
        extremes = [link.pool for _, link in order if isinstance(link.pool, Extreme)]
        files = (*(pool.order.file for pool in extremes), "schedules/chain")
        return ChainJob(
            problem.windows,
            source.dtype,
            self.results(problem)[0],
            len(self.parts),
            self.load.as_load(problem.windows, source.shape),
            Part("PoolLinks", files, writing.struct("PoolLinks", self._members(problem, order))),
            (down, across),
            problem.dtype.size if len(extremes) == len(order) else 4,
        )

    def _members(self, problem: Problem, order: list[tuple[int, Link]]) -> Iterator[str]:
        own = self.parts.index(None) if None in self.parts else len(self.parts)
        calls, holds_source = [f"pool_chain_load<K, {own}>(p, b, t, box);"], True
        for position, (part, link) in enumerate(order):
            feeds = any(later.reads == part for _, later in order[position + 1 :])
            yield from writing.block(
                f"struct Link{part}", _traits(problem, part, link, feeds), "};"
            )
            if link.reads is None and not holds_source:
                calls.append(f"pool_chain_load<K, {len(self.parts)}>(p, b, t, box);")
            calls.append(f"pool_link<K, Link{part}>(p, b, t, box);")
            holds_source = link.reads is None and not feeds
        given = (
            "thread const PoolChainParams& p, PoolChainBuffers<K> b, PoolThread t, PoolChainBox box"
        )
        yield from writing.method(f"void run({given})", calls, "typename K")


def channel_axis(windows: Windows) -> int:
    return len(windows.full_shape) - 1 if windows.channels_last else len(windows.leading) - 1


def _pooling(problem: Problem, link: Link) -> Problem:
    windows = problem.windows
    axes = tuple(
        Sliding(axis.size, axis.size, before + 1 + after, 1, 1, before, after)
        for axis, (before, after) in zip(
            windows.axes, link.margins[-len(windows.axes) :], strict=True
        )
    )
    return Problem(link.pool, windows._replace(axes=axes), problem.dtype)


def _traits(problem: Problem, part: int, link: Link, feeds: bool) -> Iterator[str]:
    element, divisor, counts = type_name(problem.dtype), 0, False
    if isinstance(link.pool, Extreme):
        yield f"typedef PoolExtreme<{link.pool.order.struct}, {element}> Reducer;"
    else:
        yield f"typedef PoolAverage<{element}, PoolCellCount> Reducer;"
        taps = _pooling(problem, link).windows.taps
        divisor = link.pool.divisor.fixed or taps * link.pool.divisor.counts_padding
        counts = not divisor
    for name, (before, after) in zip(("Down", "Across"), link.margins, strict=True):
        yield f"typedef PoolLinkAxis<{before + 1 + after}, {before}, {RUN}> {name};"
    yield f"POOL_CONSTANT int part = {part}, divisor = {divisor};"
    yield f"POOL_CONSTANT bool counts = {str(counts).lower()}, feeds = {str(feeds).lower()};"
