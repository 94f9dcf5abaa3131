"""Pools that keep their input's size, chained or side by side, and joined along the channels."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import mlx.core as mx

from mlxpool.core.formula import writing
from mlxpool.core.job import Part, Reducer, Spec, type_name
from mlxpool.core.problem import Arrays, Call, Gradients, Run, Windowed
from mlxpool.core.windows.planes import Windows
from mlxpool.fusion.patterns.links import ChainRoutes, Link, Linked, margins, reaches, shortened
from mlxpool.ops.average import Average
from mlxpool.ops.extreme import Extreme
from mlxpool.schedules.fused.chain import ChainJob

_LONGEST_SIDE = 15  # of a window, so that a tap takes one byte
_LONGEST_STEP = 7  # of a shortened one, so that a word holds a column for each of its rows
_MOST_STEPS = 21  # of all of those together. With more, a kernel for each pool is quicker.


@dataclass(frozen=True)
class Chain(Linked):
    with_taps: bool = False  # whether the taps of each link's winners follow the result

    @property
    def is_routed(self) -> bool:
        """Whether each window has one winner, and the kernels have room for their taps."""
        if any(type(x.pool) is not Extreme or x.pool.split_ties for x in self.links):
            return False
        downs, acrosses = zip(*(link.taps for link in shortened(self.links)), strict=True)
        is_small = (
            max(*downs, *acrosses) <= _LONGEST_STEP
            and max(sum(downs), sum(acrosses)) <= _MOST_STEPS
        )
        return is_small and max(max(link.taps) for link in self.links) <= _LONGEST_SIDE

    def results(self, problem: Windowed) -> tuple[Spec, ...]:
        return self.joined(problem), *(self.taps(problem) if self.with_taps else ())

    def unfused(self, problem: Windowed, run: Run, *arrays: mx.array) -> Arrays:
        joined, taps = [*arrays] * self.parts, list[mx.array]()
        for link, short in zip(self.links, shortened(self.links), strict=True):
            read = arrays[0] if link.reads is None else joined[self.links[link.reads].part]
            joined[link.part], *kept = run(link.pooling(problem, self.with_taps), read)
            taps += map(short.own_taps, kept)
        return mx.concatenate(joined, problem.windows.channel_axis), *taps

    def for_training(self, problem: Windowed) -> "Chain":
        return replace(self, with_taps=self.is_routed)

    def vjp(self, call: Call[Windows], outputs: Arrays, cotangents: Arrays) -> Gradients:
        if not self.is_routed:
            return super().vjp(call, outputs, cotangents)
        if not self.with_taps:
            outputs = call.apply(self.for_training(call.problem), call.fixed(0))
        taps = map(call.on.stop_gradient, outputs[1:])
        return call.apply(
            ChainRoutes(tuple(shortened(self.links)), self.own_part), cotangents[0], *taps
        )

    def contents(self, problem: Windowed) -> list[str]:
        return [*(link.pool.job(link.pooling(problem)).name for link in self.links), "Concatenate"]

    def job(self, problem: Windowed) -> ChainJob:
        links = tuple(shortened(self.links))
        text = writing.struct("PoolLinks", self._members(problem, links))
        length = sum(sum(link.taps) for link in links) * (7 if self.with_taps else 4)
        part = Part("PoolLinks", ("reducers/extreme", "schedules/fused/chain"), text, length=length)
        shared = problem.dtype.size * (1 + self.with_taps)
        state = sum((4 if type(x.pool) is Average else shared) * (x.taps[0] - 1) for x in links)
        name, reducer = "chain winners" if self.with_taps else "chain", Reducer(part, state)
        writes = ["target", *(f"taps[{i}]" for i in range(len(links)))]
        more = {"parts": self.parts, "margins": margins(links), "shared": shared}
        return self.pose(ChainJob, name, problem, reducer, ["source"], writes, **more)

    def _members(self, problem: Windowed, links: Sequence[Link]) -> Iterator[str]:
        numbers = range(len(links))
        for i, link in enumerate(links):
            traits = [*self._reducer(problem, link), *link.traits(i)]
            traits += self._numbering(link) if self.with_taps else ()
            yield from writing.block(f"struct Link{i}", traits, "};")
        kept = (f"PoolRowsAbove<Link{i}, N> link{i};" for i in numbers)
        yield from ["template <int N>", *writing.block("struct Above", kept, "};")]
        empty = ", ".join(f"pool_no_rows<Link{i}, N>()" for i in numbers)
        yield from writing.method("Above<N> start()", [f"return Above<N>{{{empty}}};"])

        own = self.own_part
        calls = [] if own is None else [f"pool_chain_store(b, me, {own}, h, source);"]
        for i in numbers:
            named = f"const auto pooled{i} = " * any(later.reads == i for later in links)
            calls.append(f"{named}{self._call(links, i)};")
        given = (
            "thread const PoolChainParams& p, PoolChainBuffers<K> b, PoolThread t, "
            "thread PoolWalker& me, thread Above<K::lanes>& above, int h, PoolChainValue<K> source"
        )
        yield from writing.method(f"void step({given})", calls, "typename K")

    def _call(self, links: Sequence[Link], number: int) -> str:
        link, kinds, row, read = links[number], f"<K, Link{number}>", "h", "source"
        if link.reads is not None:
            row, read = f"h - {reaches(links)[link.reads][0][1]}", f"pooled{link.reads}"
        # One that extends another takes over its winners, so that the first of equals stays first.
        if self.with_taps and link == self.links[number]:
            best = (
                read if link.reads is None else f"pool_chain_best<K, Link{link.reads}>(p, {read})"
            )
            read = f"pool_chain_lift{kinds}(p, me, {row}, {best})"
        function = "pool_winning_link" if self.with_taps else "pool_link"
        return f"{function}{kinds}(p, b, t, me, above.link{number}, {row}, {read})"

    def _numbering(self, link: Link) -> Iterator[str]:
        pitch, (rows, columns) = max(x.taps[1] for x in self.links), map(sum, link.inner)
        (above, _), (left, _) = link.whole.halo
        yield f"POOL_CONSTANT int pitch = {pitch}, centre = {above * pitch + left};"
        yield f"POOL_CONSTANT int inner_rows = {rows}, inner_columns = {columns};"

    def _reducer(self, problem: Windowed, link: Link) -> Iterator[str]:
        pool, element, (down, across) = link.pool, type_name(problem.dtype), link.taps
        if isinstance(pool, Average):
            divisor = pool.divisor.fixed or down * across * pool.divisor.counts_padding
            yield f"typedef PoolAverage<{element}, PoolCellCount> Reducer;"
            yield f"POOL_CONSTANT bool idempotent = false, counts = {str(not divisor).lower()};"
            yield f"POOL_CONSTANT int divisor = {divisor};"
        elif not self.with_taps:
            yield f"typedef PoolExtreme<{pool.order.struct}, {element}> Reducer;"
            yield "POOL_CONSTANT bool idempotent = true, counts = false;"
            yield "POOL_CONSTANT int divisor = 0;"
        elif problem.dtype.size == 2:
            yield f"typedef PoolPackedWinner<{pool.order.struct}, {element}, PoolByTap> Reducer;"
        else:
            yield f"typedef PoolWinner<{pool.order.struct}, float, int, PoolByTap> Reducer;"
