"""Comparing the shapes of each call with the file's, on the nodes as the file has them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import mlx.core as mx
import numpy as np

from ..graph.nodes import Graph, Input
from ..graph.values import Value
from ..passes.placement import place
from ..running.execution import run_as_written
from ..running.tracing import Shapes, Trace, placeholders, trace, unobserved
from .batches import BatchRewriter, batch_refusal
from .images import nodes_with_old_size


@dataclass(frozen=True)
class Mapped:
    """Run each sample of `inputs` alone, and join each output along its axis, if it has one."""

    inputs: Sequence[str]
    output_axes: Sequence[int | None]

    def samples(self, arguments: Mapping[str, Value]) -> list[dict[str, Value]]:
        return [
            {**arguments, **{name: arguments[name][n : n + 1] for name in self.inputs}}  # type: ignore[index]
            for n in range(arguments[self.inputs[0]].shape[0])
        ]

    def joined(self, results: Sequence[Sequence[mx.array]]) -> list[mx.array]:
        outputs = zip(zip(*results, strict=True), self.output_axes, strict=True)
        return [y[0] if axis is None else mx.concatenate(list(y), axis) for y, axis in outputs]


@dataclass(frozen=True)
class Finding:
    """What a call's shapes ask for: nothing, another graph, or a run for each sample."""

    warning: str = ""
    is_rewritten: bool = False
    mapped: Mapped | None = None


def with_free_axes(declared: Input) -> Input:
    """The input with its batch free and, if it is an image, its sizes too."""
    if declared.shape is None or len(declared.shape) < 2:
        return declared
    sizes = enumerate(declared.shape)
    free = (size if axis == 1 or isinstance(size, str) else "any" for axis, size in sizes)
    return replace(declared, shape=tuple(free))


def uniform_among(values: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Those that may be the same for every sample of a batch."""
    return {
        name: x
        for name, x in values.items()
        if x.ndim > 1 and x.size
        if any(size > 1 and _repeats(x, axis) for axis, size in enumerate(x.shape[:2]))
    }


def compare(graph: Graph, fixed: Mapping[str, Value], arguments: Mapping[str, Value]) -> Finding:
    """`graph` has its inputs as declared, and may be rewritten. `fixed` stands in for the rest."""
    shapes = {x.name: arguments[x.name].shape for x in graph.inputs if x.name in arguments}
    declared = {x.name: x.shape for x in graph.inputs if x.name in shapes and x.shape}
    exported = {name: _as_declared(shapes[name], sizes) for name, sizes in declared.items()}
    resized = {name: (shape[0], *shapes[name][1:]) for name, shape in exported.items()}
    batched = [name for name in resized if resized[name] != shapes[name]]
    if resized == exported and not batched:
        return Finding()

    def run_at(sizes: Shapes) -> Trace:
        on_device = (x for x in graph.inputs if isinstance(arguments.get(x.name), mx.array))
        values = {**fixed, **arguments, **placeholders(on_device, {**shapes, **sizes})}
        return unobserved(trace, graph.nodes, values, run_as_written)

    run = run_at(resized)
    warning = _image_size_warning(run_at(exported), run) if resized != exported else ""
    if not batched:
        return Finding(warning)
    batches = {(resized[name][0], shapes[name][0]) for name in batched}
    if len(batches) > 1:
        raise ValueError(f"the inputs {batched} must change to one batch size")
    [(old, new)] = batches
    for node, _ in place(graph).syncs:
        raise batch_refusal(f"{node} has a size that depends on tensor data", old, new)
    for error in run.failures.values():
        raise error
    rewriter = unobserved(BatchRewriter, graph, run.values, batched, old, new)
    if not rewriter.mapped:
        return Finding(warning, is_rewritten=True)
    places = map(rewriter.places.get, graph.outputs)
    return Finding(warning, mapped=Mapped(batched, [x.axis if x else None for x in places]))


def _repeats(x: np.ndarray, axis: int) -> bool:
    first, last = np.take(x, [0], axis), np.take(x, [-1], axis)
    return bool((first == last).all() and (x == first).all())


def _as_declared(shape: Sequence[int], declared: Sequence[int | str]) -> tuple[int, ...]:
    pairs = zip(shape, declared, strict=True)
    return tuple(size if isinstance(fixed, str) else fixed for size, fixed in pairs)


def _image_size_warning(exported: Trace, resized: Trace) -> str:
    """Raises if a node cannot run at the new size at all."""
    names = ", ".join(map(str, nodes_with_old_size(exported, resized)))
    baked = names and f"the image size of the export is baked into {names}"
    if resized.failures:
        raise ValueError("; ".join(filter(None, [*map(str, resized.failures.values()), baked])))
    return baked and (
        f"{baked}, so the outputs may be wrong at this size: export the model at this size, "
        "or with dynamic axes"
    )
