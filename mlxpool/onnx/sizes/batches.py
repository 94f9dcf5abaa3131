"""Rewriting a graph that was exported at one batch size for another.

The batch is followed from the inputs, beside a run at the exported size. A node is rewritten only
if `axes` shows that it keeps samples apart, and is refused if it does not. If nothing is known of
a node, a graph that was exported for one sample runs on one sample at a time.
"""

import math
from collections import ChainMap
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import mlx.core as mx
import numpy as np

from ..graph.nodes import Graph, Node
from ..graph.values import TensorSequence, Value, integers, on_device
from ..ops.spatial.pytorch_pools import plane_offsets
from ..ops.tensors.randomness import RANDOM_OPS
from ..ops.tensors.shapes import reshaped_sizes
from ..passes.placement import SHAPE_READERS
from ..running.execution import run_as_written
from .axes import Labels, Subscripts, shape_of, subscripts_of
from .images import changed_axes

# The input that gives the output's shape.
_SHAPE_INPUTS = {"Reshape": 1, "Expand": 1, "Resize": 3, "MaxUnpool": 2, "torch.max_unpool": 3}
# The input that says how often these repeat what they are given.
_COUNT_INPUTS = {"ConstantOfShape": 0, "Expand": 1, "Tile": 1}
# The second input of these gives only a type or a rank.
_READ_ONE_INPUT = ("CastLike", "Align")
# A weight, or a second matrix, fixes the length of the axis that these work along.
_FIX_A_LENGTH = ("MatMul", "Gemm", "Einsum", "Conv", "Attention", "LayerNormalization")


@dataclass(frozen=True)
class Place:
    """The axis that holds the batch. It may hold more: `outer` cells lie around the batch.

    Attributes:
        is_assumed: The file fixes this axis at a length that only may include the batch of 1.
        counts_samples: The values are a MaxPool's indices, which count through the whole batch.
    """

    axis: int
    outer: int = 1
    is_assumed: bool = False
    counts_samples: bool = False


class BatchRewriter:
    """Turns `graph` into one for the new batch, unless it has to be `mapped` over the samples.

    Attributes:
        places: Where the batch lies in each tensor that holds it.
        rivals: Where else it may lie, after a Reshape that a batch of 1 leaves in doubt.
        sized: The tensors on the host that follow from the batch size.
    """

    def __init__(
        self, graph: Graph, exported: Mapping[str, Any], inputs: Sequence[str], old: int, new: int
    ) -> None:
        self.graph, self.exported, self.old, self.new = graph, exported, old, new
        self.places = dict.fromkeys(inputs, Place(0))
        self.rivals: dict[str, Place] = {}
        self.sized: set[str] = set()
        self.values = {**exported, **{name: self._placeholder(name) for name in inputs}}
        self.mapped = False
        nodes, graph.nodes, producers = graph.nodes, [], graph.producers()
        self._rewrite(nodes)
        for name in graph.outputs:
            self._check_output(name, producers.get(name) or f"the output {name!r}")

    def refusal(self, node: Node | str, reason: str = "mixes the samples of a batch") -> ValueError:
        return batch_refusal(f"{node} {reason}", self.old, self.new)

    def _rewrite(self, nodes: Iterable[Node]) -> None:
        for node in nodes:
            reads = node.reads[:1] if node.kind in _READ_ONE_INPUT else node.reads
            batched = [name for name in reads if name in self.places]
            if node.kind == "If" and node.inputs[0] not in self.sized:
                self._rewrite_branch(node)
            elif batched and node.kind not in SHAPE_READERS:
                self._rewrite_on_samples(node, batched)
            elif batched or self.sized.intersection(reads):
                self._rewrite_on_sizes(node)
            elif node.kind in RANDOM_OPS:
                raise self.refusal(node, "would draw the same numbers for every sample")
            else:
                self.graph.nodes.append(node)

    def _rewrite_branch(self, node: Node) -> None:
        taken = "then_branch" if self.exported[node.inputs[0]] else "else_branch"
        branch = node.subgraphs[taken]
        pairs = zip(branch.outputs, node.outputs, strict=False)
        self._rewrite([*branch.nodes, *(node.becomes("Identity", [x], [y]) for x, y in pairs if y)])

    def _rewrite_on_sizes(self, node: Node) -> None:
        """Shape arithmetic goes on at the new size. It may repeat a tensor for every sample."""
        slot = _COUNT_INPUTS.get(node.kind)
        if slot is not None and self.sized.isdisjoint(node.inputs[:slot]):
            self._rewrite_repetition(node, node.inputs[slot])
            return
        outputs = {} if node.subgraphs else run_as_written(node, self.values)
        if not outputs or not all(isinstance(y, np.ndarray) for y in outputs.values()):
            raise self.refusal(node, "computes with the size of the batch")
        self.sized.update(x for x, y in outputs.items() if not np.array_equal(y, self.exported[x]))
        self.values.update(outputs)
        self.graph.nodes.append(node)

    def _rewrite_repetition(self, node: Node, counts: str) -> None:
        before, after = (integers(x[counts]) for x in (self.exported, self.values))
        if len(before) != len(after):
            raise self.refusal(node, "computes with the size of the batch")
        from_end = changed_axes(before, after)[0] - len(before)
        self.places[node.outputs[0]] = Place(len(self._shape(node.outputs[0])) + from_end)
        source = () if node.kind == "ConstantOfShape" else self._shape(node.inputs[0])
        if -from_end <= len(source) and source[from_end] > 1 and node.kind == "Expand":
            node = self._repeating(node, 0, Place(len(source) + from_end))
        self._add(node)

    def _rewrite_on_samples(self, node: Node, batched: list[str]) -> None:
        if self._gathers_in_order(node):
            node = node.becomes("Reshape", node.inputs)
        shape_slot = _SHAPE_INPUTS.get(node.kind, len(node.inputs))
        replaced = node.inputs[2 if node.kind == "torch.max_unpool" else shape_slot :]
        if self.sized.intersection(node.reads).difference(replaced):
            raise self.refusal(node, "computes with the size of the batch")
        indices = node.inputs[1:2] if node.kind == "MaxUnpool" else ()
        if tuple(name for name in batched if self.places[name].counts_samples) != indices:
            raise self.refusal(node, "reads positions that count through the whole batch")

        if node.kind in ("Reshape", "Flatten"):
            self._follow_reshape(node)
        elif subscripts := subscripts_of(node, self.exported):
            node = self._follow(node, subscripts)
        else:
            self._map(node, batched)
            return
        self._add(self._with_new_shape(node, shape_slot))

    def _follow(self, node: Node, subscripts: Subscripts) -> Node:
        """Place the outputs, and repeat the inputs that have a row for each sample."""
        found = self._through(node, subscripts, self.places)
        if found is None:
            raise self.refusal(node)
        if not self.rivals.keys().isdisjoint(node.inputs):
            rivals = self._through(node, subscripts, ChainMap(self.rivals, self.places))
            if rivals is None and not node.kind.endswith(_FIX_A_LENGTH):
                raise self.refusal(node, "may mix the samples of a batch")
            self.rivals.update(rivals or {})
        self.places.update(found)
        name, place = next(iter(found.items()))
        if node.kind == "MaxPool":
            self.places.update({x: replace(place, counts_samples=True) for x in node.outputs[1:]})

        label = _output_labels(node, subscripts)[name][place.axis]
        for slot, labels in subscripts.inputs.items():
            x = node.inputs[slot] if slot < len(node.inputs) else ""
            if x and x not in self.places and label in labels[: len(self._shape(x))]:
                length = self._shape(x)[axis := labels.index(label)]
                if length == 1 and subscripts.broadcasts:
                    continue
                if length != self._shape(name)[place.axis]:
                    raise self.refusal(node)
                node = self._repeating(node, slot, replace(place, axis=axis))
        return node

    def _through(
        self, node: Node, subscripts: Subscripts, places: Mapping[str, Place]
    ) -> dict[str, Place] | None:
        """The outputs' places, if the batch lines up in every input and comes out whole."""
        lines, is_assumed = set(), False
        inputs = node.inputs[:1] if node.kind in _READ_ONE_INPUT else node.inputs
        for slot, name in enumerate(inputs):
            if place := places.get(name):
                labels = subscripts.inputs.get(slot, ())
                label = labels[place.axis] if place.axis < len(labels) else None
                lines.add((label, place.outer, self._shape(name)[place.axis]))
                is_assumed |= place.is_assumed
        (label, outer, length), *others = lines
        found = {}
        for name, labels in _output_labels(node, subscripts).items():
            if others or label is None or label not in labels:
                return None
            if self._shape(name)[labels.index(label)] != length:
                return None
            found[name] = Place(labels.index(label), outer, is_assumed)
        return found

    def _follow_reshape(self, node: Node) -> None:
        """The cells stay in order, so as many lie around the batch afterwards."""
        x, y = node.inputs[0], node.outputs[0]
        source, sizes = self.places[x], self._shape(y)
        around = math.prod(self._shape(x)[: source.axis]) * source.outer
        fits = [
            Place(axis, around // before, source.is_assumed)
            for axis, before in enumerate(math.prod(sizes[:n]) for n in range(len(sizes)))
            if before and around % before == 0 and before * sizes[axis] % (around * self.old) == 0
        ]
        if node.kind == "Flatten":
            axis = int(source.axis >= len(self._shape(x)[: node.attributes.get("axis", 1)]))
            fits, named = [place for place in fits if place.axis == axis], [axis]
        elif node.inputs[1] in self.sized:
            old, shape = self.values[x].shape, self.values[node.inputs[1]]
            target = reshaped_sizes(old, shape, node.attributes.get("allowzero", 0))
            fits = [place for place in fits if self._scaled(y, place) == target]
            named = [place.axis for place in fits]
        else:
            shape = integers(self.exported[node.inputs[1]])
            named = [axis for axis, size in enumerate(shape) if size == -1]
        if not fits:
            raise self.refusal(node)
        # A batch of 1 fits on either side of a boundary. The last axis holds features, not rows.
        alone = [Place(place.axis, place.outer) for place in fits if sizes[place.axis] == self.old]
        rows = [place for place in fits if place.axis < len(sizes) - 1]
        self.places[y] = place = alone[0] if alone else (rows or fits)[-1]
        if self.old == 1 and not alone and place.axis not in named:
            self.places[y] = replace(place, is_assumed=True)
            self.rivals.update((y, other) for other in fits if other != place)

    def _gathers_in_order(self, node: Node) -> bool:
        """PyTorch writes a change of strides so, which comes to a Reshape."""
        if node.kind != "Gather" or len(shape := self._shape(node.inputs[0])) != 1:
            return False
        cells = self.exported[node.inputs[1]]
        is_table = isinstance(cells, np.ndarray) and cells.ndim > 1
        is_table &= node.inputs[1] not in self.sized and node.inputs[1] not in self.places
        return is_table and np.array_equal(np.ravel(cells), np.arange(*shape))

    def _map(self, node: Node, batched: list[str]) -> None:
        """Run alone, a sample meets no other. That leaves to know where it is in the outputs."""
        names = [*batched, *filter(None, node.outputs)]
        is_first = all(self.places[name] == Place(0) for name in batched)
        is_first &= all(self._shape(name)[:1] == (1,) for name in names)
        if self.old != 1 or not self.new or not is_first:
            raise self.refusal(node, "is not known to keep the samples of a batch apart")
        self.mapped = True
        for name in filter(None, node.outputs):
            self.places[name] = Place(0)
            self.values[name] = self._placeholder(name)

    def _check_output(self, name: str, maker: Node | str) -> None:
        place = self.places.get(name)
        if name in self.sized:
            is_sound = not self.mapped
        elif place is None:
            is_sound = self._shape(name)[:1] != (self.old,)
        else:
            joins = place.outer == 1 and not place.counts_samples
            is_sound = not place.is_assumed and (joins or not self.mapped)
        if not is_sound:
            raise self.refusal(maker, "gives an output in which the batch has no clear place")

    def _add(self, node: Node) -> None:
        """Run a node that gives samples, to see that it gives all of them."""
        outputs = run_as_written(node, self.values)
        if any(shape_of(y) != self._scaled(x, self.places[x]) for x, y in outputs.items()):
            raise self.refusal(node)
        self.values.update(outputs)
        self.graph.nodes.append(node)

    def _with_new_shape(self, node: Node, slot: int) -> Node:
        has_scales = node.kind == "Resize" and self._shape(node.inputs[-1]) == (0,)
        if slot >= len(node.inputs) or has_scales:
            return node
        sizes = self._scaled(node.outputs[0], self.places[node.outputs[0]])
        named = [sizes[axis] for axis in node.attributes.get("axes", range(len(sizes)))]
        inputs = [*node.inputs[:slot], self._constant(node, named)]
        if node.kind == "torch.max_unpool":
            before = plane_offsets(self._shape(node.outputs[0]))
            if not np.array_equal(self.exported[inputs[2]], before):
                raise self.refusal(node)
            inputs[2] = self._constant(node, plane_offsets(sizes))
        attributes = {"allowzero": 1} if node.kind == "Reshape" else node.attributes
        return replace(node, inputs=tuple(inputs), attributes=attributes)

    def _repeating(self, node: Node, slot: int, place: Place) -> Node:
        """With a tensor that is the same for every sample, such as a class token, repeated."""
        name = node.inputs[slot]
        x, layout = self.exported[name], {"axis": place.axis, "outer": place.outer, "old": self.old}
        repeat = node.becomes(
            "Rebatch", [name], [self.graph.fresh_name(name)], **layout, new=self.old
        )
        if self.old > 1 and not (
            isinstance(x, np.ndarray)
            and np.array_equal(run_as_written(repeat, {name: x})[repeat.outputs[0]], x)
        ):
            raise self.refusal(node, f"reads {name!r}, which differs from sample to sample")
        repeat = replace(repeat, attributes={**layout, "new": self.new})
        self.values.update(run_as_written(repeat, self.values))
        self.graph.nodes.append(repeat)
        return replace(
            node, inputs=(*node.inputs[:slot], *repeat.outputs, *node.inputs[slot + 1 :])
        )

    def _constant(self, node: Node, value: Sequence[int] | np.ndarray) -> str:
        name = self.graph.fresh_name(f"{node.outputs[0]}_sizes")
        self.graph.constants[name] = self.values[name] = np.array(value, np.int64)
        return name

    def _shape(self, name: str) -> tuple[int, ...]:
        return shape_of(self.exported.get(name))

    def _scaled(self, name: str, place: Place) -> tuple[int, ...]:
        sizes = list(self._shape(name))
        sizes[place.axis] = sizes[place.axis] * self.new // self.old
        return tuple(sizes)

    def _placeholder(self, name: str) -> Any:
        def batch(x: Value) -> mx.array:
            return mx.zeros((self.new, *x.shape[1:]), on_device(x).dtype)

        if isinstance(x := self.exported[name], TensorSequence):
            return TensorSequence(tuple(map(batch, x.items)))
        return batch(x)


def batch_refusal(reason: str, old: int, new: int) -> ValueError:
    return ValueError(
        f"{reason}, so the model takes only the batch of {old} that it was exported with, "
        f"and not {new}"
    )


def _output_labels(node: Node, subscripts: Subscripts) -> dict[str, Labels]:
    last = len(subscripts.outputs) - 1
    return {name: subscripts.outputs[min(n, last)] for n, name in enumerate(node.outputs) if name}
