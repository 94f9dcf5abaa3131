"""The module that holds a model's parameters."""

import warnings
from collections.abc import Collection, Iterable, Mapping
from types import MappingProxyType
from typing import Any, Literal

import mlx.core as mx
import mlx.nn as nn
from mlx.nn.layers.base import Module

from mlxpool.core.dtypes import dtype_name

from .graph.nodes import Graph, Node, walk

# How a matrix is used: as an embedding table, or as a product's weight with its outputs first
# (as in mlx.nn.Linear) or last.
MatrixUse = Literal["embedding", "outputs_first", "outputs_last"]


class Weights(Module):
    """Arrays by key. Being a module, it is reached by `freeze`, `unfreeze` and `nn.quantize`."""

    # The file's type of each array that is a position or a scale, and the type last given to one.
    _precise: Mapping[str, str] = MappingProxyType({})
    _given_type = ""

    def __init__(self, arrays: Mapping[str, mx.array], matrices: Mapping[str, MatrixUse]) -> None:
        super().__init__()
        dict.update(self, arrays)
        self._matrices = frozenset(matrices.items())

    def mark(self, buffers: Collection[str], precise_types: Mapping[str, str]) -> None:
        self._no_grad: FrozenKeys = FrozenKeys(self._no_grad, buffers)
        vars(self)["_precise"] = dict(precise_types)  # Module would file a dict as parameters.

    def __setitem__(self, key: str, value: Any) -> None:
        """`set_dtype` on any module above this one ends here. It rounds no position or scale."""
        held = self.get(key)
        if key in self._precise and isinstance(held, mx.array) and isinstance(value, mx.array):
            self._given_type, dtype = dtype_name(value.dtype), getattr(mx, self._precise[key])
            if value.itemsize == 2 and value.dtype != dtype and value.shape == held.shape:
                value = mx.where(held.astype(value.dtype) == value, held, value).astype(dtype)
        super().__setitem__(key, value)

    def given_type(self, key: str) -> mx.Dtype | None:
        """For an array that is kept precise, the type that it would have otherwise."""
        if key not in self._precise:
            return None
        return getattr(mx, self._given_type) if self._given_type else self[key].dtype

    def to_quantized(self, **options: Any) -> "Weights":
        """Replace each matrix whose rows divide into groups by MLX's quantized layer."""
        # Only a layer knows the default group size of each mode.
        group_size = nn.Linear(128, 1).to_quantized(**options).group_size
        layers = {}
        for key, use in self._matrices:
            if isinstance(self.get(key), mx.array):
                layer = nn.Embedding(1, 1) if use == "embedding" else nn.Linear(1, 1, bias=False)
                layer.weight = self[key].T if use == "outputs_last" else self[key]
                if layer.weight.shape[1] % group_size == 0:
                    layers[key] = layer.to_quantized(**options)
        if not layers:
            warnings.warn(
                "nn.quantize changed nothing: it applies to the matrices of MatMul, Gemm and "
                f"Gather nodes whose input size is a multiple of the group size, {group_size}",
                stacklevel=2,
            )
        dict.update(self, layers)
        return self


class FrozenKeys(set[str]):
    """A module's frozen keys. `unfreeze()` on it or above it clears all but those of buffers."""

    def __init__(self, keys: Iterable[str], buffers: Iterable[str] = ()) -> None:
        super().__init__(keys)
        self.buffers = frozenset(buffers)

    def clear(self) -> None:
        self.intersection_update(self.buffers)

    def __deepcopy__(self, memo: dict[int, Any]) -> "FrozenKeys":
        return FrozenKeys(self, self.buffers)

    def __reduce__(self) -> tuple[Any, ...]:
        return set, (list(self),)  # A model marks its buffers again when it is opened.


def matrix_uses(graph: Graph, matrices: Iterable[str]) -> dict[str, MatrixUse]:
    """Those of the named matrices that are used in one way only, which a quantized layer has."""
    uses: dict[str, set[MatrixUse | None]] = {name: set() for name in matrices}
    for node in walk(graph.nodes):
        for index, name in enumerate(node.inputs):
            uses.get(name, set()).add(_matrix_use(node, index))
    for name in graph.outputs:
        uses.pop(name, None)
    return {name: use for name, ways in uses.items() if len(ways) == 1 and (use := ways.pop())}


def _matrix_use(node: Node, index: int) -> MatrixUse | None:
    if node.kind in ("MatMul", "Gemm") and index == 1:
        return "outputs_first" if node.attributes.get("transB") else "outputs_last"
    is_table = node.kind == "Gather" and index == 0 and node.attributes.get("axis", 0) == 0
    return "embedding" if is_table else None
