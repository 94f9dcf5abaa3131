"""Lending the pooling converters to onnx2mlx."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any

import mlx.core as mx

from .converter import CONVERTERS
from .ops.pooling import POOLING_OPS


@contextmanager
def hook() -> Iterator[None]:
    """Make onnx2mlx convert pooling nodes with mlxpool while the context is active.

    onnx2mlx picks its handlers when it converts, so the result keeps ours after the context ends::

        with mlxpool.onnx.hook():
            forward = onnx2mlx.convert_to_mlx(onnx.load("model.onnx"))

    Raises:
        ModuleNotFoundError: onnx2mlx, which is optional, is not installed.
    """
    from onnx2mlx.ops import OP_REGISTRY

    replaced = {op_type: OP_REGISTRY[op_type] for op_type in POOLING_OPS if op_type in OP_REGISTRY}
    OP_REGISTRY.update({op_type: partial(_handle, op_type) for op_type in POOLING_OPS})
    try:
        yield
    finally:
        for op_type in POOLING_OPS:
            del OP_REGISTRY[op_type]
        OP_REGISTRY.update(replaced)


def _handle(
    op_type: str, inputs: Sequence[mx.array | None], attrs: Mapping[str, Any], context: object
) -> Sequence[mx.array]:
    # onnx2mlx passes the values in scope among the attributes, for ops that have subgraphs.
    attributes = {name: value for name, value in attrs.items() if name != "_scope"}
    convert = partial(CONVERTERS[op_type], *inputs, **attributes)
    return _MaxPoolOutputs(convert) if op_type == "MaxPool" else convert()


class _MaxPoolOutputs(Sequence[mx.array]):
    """The values and, once they are asked for, the indices.

    A handler is not told how many outputs its node has. This way the values come from the faster
    kernel that tracks no index, and a node with one output never builds the other kernel.
    """

    def __init__(self, convert: Callable[..., list[mx.array]]) -> None:
        self._convert = convert
        self._values = convert()[0]

    @cached_property
    def _indices(self) -> mx.array:
        return self._convert(output_count=2)[1]

    def __len__(self) -> int:
        return 2

    def __getitem__(self, index: Any) -> Any:
        return self._values if index == 0 else [self._values, self._indices][index]
