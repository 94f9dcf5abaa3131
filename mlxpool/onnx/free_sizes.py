"""Calling a model at other sizes than its file declares."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import mlx.core as mx
import numpy as np

from .batches import Adjustments, BatchFollower
from .graph import Graph, Input, Node
from .image_sizes import nodes_with_old_size
from .placement import place
from .tracing import Shapes, Trace, trace, unobserved
from .values import Value

_REMEMBERED_SHAPES = 64


def with_free_axes(declared: Input) -> Input:
    """The input with its batch free and, if it is an image, its sizes too."""
    if declared.shape is None or len(declared.shape) < 2:
        return declared
    sizes = enumerate(declared.shape)
    free = (size if axis == 1 or isinstance(size, str) else "any" for axis, size in sizes)
    return replace(declared, shape=tuple(free))


@dataclass
class FreeSizes:
    """Compares the shapes of each call with the file's, on the nodes as the file has them.

    Attributes:
        uniform: Stand-ins for the parameters that are the same for every sample of a batch.
    """

    inputs: list[Input]
    nodes: list[Node]
    syncs: list[Node]
    uniform: dict[str, np.ndarray]
    _findings: dict[tuple, tuple[Adjustments, str]] = field(default_factory=dict)

    @classmethod
    def of(cls, graph: Graph) -> "FreeSizes":
        constants = ((name, x) for name, x in graph.constants.items() if x.ndim > 1 and x.size)
        uniform = {
            name: x
            for name, x in constants
            if any(size > 1 and _repeats(x, axis) for axis, size in enumerate(x.shape[:2]))
        }
        syncs = [node for node, _ in place(graph).syncs]
        return cls(list(graph.inputs), list(graph.nodes), syncs, uniform)

    def adjustments(self, values: Mapping[str, Value]) -> Adjustments:
        """What a call with these tensors has to change. Warns of what it cannot."""
        shapes = {x.name: values[x.name].shape for x in self.inputs if x.name in values}
        key = tuple(shapes.items())
        if key not in self._findings:
            if len(self._findings) >= _REMEMBERED_SHAPES:
                self._findings.clear()
            self._findings[key] = self._compare({**values, **self.uniform}, shapes)
        adjustments, warning = self._findings[key]
        if warning:
            warnings.warn(warning, stacklevel=5)
        return adjustments

    def _compare(self, values: Mapping[str, Value], shapes: Shapes) -> tuple[Adjustments, str]:
        declared = {x.name: x.shape for x in self.inputs if x.name in shapes and x.shape}
        exported = {name: _as_declared(shapes[name], sizes) for name, sizes in declared.items()}
        resized = {name: (shape[0], *shapes[name][1:]) for name, shape in exported.items()}
        batched = [name for name in resized if resized[name] != shapes[name]]
        if resized == exported and not batched:
            return {}, ""
        run, warning = self._trace(values, resized), ""
        if resized != exported:
            warning = _image_size_warning(self._trace(values, exported), run)
        if not batched:
            return {}, warning
        batches = {(resized[name][0], shapes[name][0]) for name in batched}
        if len(batches) > 1:
            raise ValueError(f"the inputs {batched} must change to one batch size")
        [(old, new)] = batches
        if self.syncs:
            raise ValueError(
                f"{self.syncs[0]} has a size that depends on tensor data, so the model takes only "
                f"the batch of {old} that it was exported with, and not {new}"
            )
        follower = BatchFollower(run, batched, old, new)
        for error in unobserved(trace, self.nodes, values, follower).failures.values():
            raise error
        return follower.adjustments, warning

    def _trace(self, values: Mapping[str, Value], shapes: Shapes) -> Trace:
        changed = (name for name, shape in shapes.items() if values[name].shape != shape)
        zeros = {name: mx.zeros(shapes[name], values[name].dtype) for name in changed}  # type: ignore
        return unobserved(trace, self.nodes, {**values, **zeros})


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
