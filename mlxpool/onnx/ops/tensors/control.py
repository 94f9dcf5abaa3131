"""Branches, loops, sequences and optional inputs. A subgraph arrives as a function."""

from functools import partial
from itertools import count

import mlx.core as mx
import numpy as np

from ...graph.converter import builtin
from ...graph.dtypes import NUMPY_DTYPES
from ...graph.nodes import Input, Subgraph, following
from ...graph.values import Tensor, TensorSequence, Value, in_onnx_order, on_device, on_host
from ...running.execution import Body
from .indexing import split as split_tensor
from .randomness import RANDOM_OPS

structural = partial(builtin, layout="own")


@structural("If", host_inputs=["condition"], max_outputs=None)
def if_(condition: np.ndarray, *, then_branch: Body, else_branch: Body) -> list[Value]:
    return then_branch() if condition.item() else else_branch()


@structural("Loop", host_inputs=["trips", "condition"], max_outputs=None)
def loop(
    trips: np.ndarray | None = None,
    condition: np.ndarray | None = None,
    *initial: Value,
    body: Body,
) -> list[Value]:
    """As in onnxruntime, the body's condition counts even if the node is given none."""
    declared = body.subgraph.declared
    trip_shape, going_shape = ((1,) * len(x.shape or ()) for x in declared[:2])
    carried, scanned = list(initial), []
    going = np.array(True) if condition is None else condition
    for trip in count() if trips is None else range(trips.item()):
        if not going.item():
            break
        if trip == 2 and trips is None and _never_stops(body.subgraph):
            raise ValueError("it has no trip count and its condition stays true, so it never ends")
        counter = np.full(trip_shape, trip, np.int64)
        still_going, *results = body(counter, going.reshape(going_shape), *carried)
        carried, going = results[: len(carried)], on_host(still_going)
        scanned.append(results[len(carried) :])
    if not scanned:
        return [*carried, *map(_no_steps, declared[2 * len(carried) + 3 :])]
    columns = (TensorSequence(column) for column in zip(*scanned, strict=True))
    return [*carried, *(concat_from_sequence(column, axis=0, new_axis=1) for column in columns)]


def _never_stops(body: Subgraph) -> bool:
    """Whether its condition follows from nothing that changes between trips."""
    drawn = (y for x in body.nodes if not x.kind or x.kind in RANDOM_OPS for y in x.outputs)
    return body.outputs[0] not in following([body.inputs[0], *body.inputs[2:], *drawn], body.nodes)


def _no_steps(step: Input) -> np.ndarray:
    """A scan output after no trip. As in onnxruntime, a size that is not known is 0."""
    sizes = (size if isinstance(size, int) else 0 for size in step.shape or ())
    return np.zeros((0, *sizes), NUMPY_DTYPES.get(step.element_type, np.float32))


structural("SequenceEmpty")(lambda *, dtype=None: TensorSequence(()))
structural("SequenceConstruct")(lambda *items: TensorSequence(items))
structural("SequenceAt", host_inputs=["position"])(
    lambda sequence, position: sequence.items[position.item()]
)
structural("SequenceLength")(lambda sequence: np.array(len(sequence.items), np.int64))
structural("OptionalHasElement")(lambda x=None: np.array(x is not None))


@structural("SequenceInsert", host_inputs=["position"])
def sequence_insert(
    sequence: TensorSequence, item: Value, position: np.ndarray | None = None
) -> TensorSequence:
    items = list(sequence.items)
    items.insert(len(items) if position is None else position.item(), item)
    return TensorSequence(tuple(items))


@builtin("SplitToSequence", host_inputs=["split"])
def split_to_sequence(
    x: Tensor, split: np.ndarray | None = None, *, axis: int = 0, keepdims: int = 1
) -> TensorSequence:
    length, sizes = x.shape[axis], np.array(1) if split is None else split
    if sizes.ndim == 0:
        sizes = np.diff([*range(0, length, sizes.item()), length])
    parts = split_tensor(x, sizes, axis=axis, output_count=len(sizes), channels_last=False)
    drops_axis = split is None and not keepdims
    return TensorSequence(tuple(part.squeeze(axis) if drops_axis else part for part in parts))


@structural("ConcatFromSequence")
def concat_from_sequence(sequence: TensorSequence, *, axis: int, new_axis: int = 0) -> Tensor:
    if not sequence.items:
        raise ValueError("the sequence is empty")
    parts = [in_onnx_order(on_device(item)) for item in sequence.items]
    return mx.stack(parts, axis) if new_axis else mx.concatenate(parts, axis)


@structural("OptionalGetElement")
def optional_get_element(x: Value | None) -> Value:
    if x is None:
        raise ValueError("the optional input was not given")
    return x
