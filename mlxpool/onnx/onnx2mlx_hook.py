"""Lending the pooling and resizing converters to onnx2mlx."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import mlx.core as mx

from .graph.converter import CONVERTERS
from .ops.spatial.pooling import POOLING_OPS
from .ops.spatial.regions import REGION_OPS
from .ops.spatial.resize import RESIZING_OPS

_LENT = (*POOLING_OPS, *REGION_OPS, *RESIZING_OPS)


@contextmanager
def hook(opset: int | None = None) -> Iterator[None]:
    """Make onnx2mlx convert pooling and resizing nodes with mlxpool while the context is active.

    onnx2mlx picks its handlers when it converts, so the result keeps ours after the context ends::

        with mlxpool.onnx.hook():
            forward = onnx2mlx.convert_to_mlx(onnx.load("model.onnx"))

    Args:
        opset: The model's opset, which onnx2mlx does not pass on. It is needed only for a RoiAlign
            without `coordinate_transformation_mode`, whose default changed in opset 16.

    Raises:
        ModuleNotFoundError: onnx2mlx, which is optional, is not installed.
    """
    from onnx2mlx.ops import OP_REGISTRY

    replaced = {op_type: OP_REGISTRY[op_type] for op_type in _LENT if op_type in OP_REGISTRY}
    OP_REGISTRY.update({op_type: partial(_handle, op_type, opset) for op_type in _LENT})
    try:
        yield
    finally:
        for op_type in _LENT:
            del OP_REGISTRY[op_type]
        OP_REGISTRY.update(replaced)


def _handle(
    op_type: str,
    opset: int | None,
    inputs: Sequence[mx.array | None],
    attrs: Mapping[str, Any],
    context: object,
) -> Sequence[mx.array]:
    # onnx2mlx passes the values in scope among the attributes, for ops that have subgraphs.
    attributes = {name: value for name, value in attrs.items() if name != "_scope"}
    if opset is not None:
        attributes["opset"] = opset
    elif op_type == "Resize" and len(inputs) == 2:
        attributes["opset"] = 10  # the only one whose second input is the scales
    elif op_type == "RoiAlign" and "coordinate_transformation_mode" not in attributes:
        raise ValueError(
            "this RoiAlign shifts by half a pixel only from opset 16, and onnx2mlx does not say "
            "which the model has; use mlxpool.onnx.hook(opset=...)"
        )
    convert = partial(CONVERTERS[op_type], *inputs, **attributes)
    return _MaxPoolOutputs(convert) if op_type == "MaxPool" else convert()


class _MaxPoolOutputs(Sequence[mx.array]):
    """The values and, once they are asked for, the indices.

    A handler is not told how many outputs its node has. This way the values come from the faster
    kernel that tracks no index, and a node with one output never builds the other kernel.
    """

    def __init__(self, convert: Callable[..., list[mx.array]]) -> None:
        self._values, self._indices = convert()[0], cache(lambda: convert(output_count=2)[1])

    def __len__(self) -> int:
        return 2

    def __getitem__(self, index: Any) -> Any:
        return self._values if index == 0 else [self._values, self._indices()][index]
