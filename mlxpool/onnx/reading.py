"""Reading an ONNX file and its external weights, with one-line errors for bad files."""

import os
from collections.abc import Iterator
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError
from onnx import external_data_helper

_LFS_POINTER = b"version https://git-lfs"

ModelSource = str | os.PathLike[str] | onnx.ModelProto


def read_model(source: ModelSource) -> onnx.ModelProto:
    """The model at a path, with its external weights read in, or the given model itself."""
    if isinstance(source, onnx.ModelProto):
        for tensor in _external_tensors(source):
            raise ValueError(
                f"weight {tensor.name!r} is in an external file: pass the model's path instead"
            )
        return source
    if not isinstance(source, str | os.PathLike):
        raise TypeError(f"model must be a path or an onnx.ModelProto, got {type(source).__name__}")

    path = Path(source)
    _check_file(path, "model file")
    damaged = f"model file {str(path)!r} is truncated or is not an ONNX model"
    try:
        model = onnx.load_model_from_string(path.read_bytes())
    except DecodeError:
        raise ValueError(damaged) from None
    # A file cut between two fields still parses. The opsets are stored after the graph.
    if not model.graph.output or not model.opset_import:
        raise ValueError(damaged)
    for tensor in _external_tensors(model):
        _read_external(tensor, path.parent.resolve())
    return model


def with_free_sizes(model: onnx.ModelProto) -> onnx.ModelProto:
    """A copy of the model whose image inputs take any batch and spatial sizes."""
    relaxed = onnx.ModelProto()
    relaxed.CopyFrom(model)
    graph = relaxed.graph
    weights = {tensor.name for tensor in graph.initializer}
    for position, value in enumerate(graph.input):
        dims = value.type.tensor_type.shape.dim
        if value.name not in weights and len(dims) >= 3:
            for axis, dim in enumerate(dims):
                if axis != 1:
                    dim.dim_param = f"size{position}_{axis}"
    for value in graph.output:
        if value.type.HasField("tensor_type"):
            value.type.tensor_type.ClearField("shape")
    del graph.value_info[:]
    return relaxed


def _check_file(path: Path, role: str) -> None:
    if not path.exists():
        raise FileNotFoundError(f"{role} {str(path)!r} does not exist")
    if not path.is_file():
        raise ValueError(f"{role} {str(path)!r} is not a regular file")
    with path.open("rb") as file:
        if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
            raise ValueError(f"{role} {str(path)!r} is a Git LFS pointer: run `git lfs pull`")


def _external_tensors(model: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    attributes = (attribute.t for node in model.graph.node for attribute in node.attribute)
    return filter(external_data_helper.uses_external_data, [*model.graph.initializer, *attributes])


def _read_external(tensor: onnx.TensorProto, folder: Path) -> None:
    entries = {entry.key: entry.value for entry in tensor.external_data}
    location = entries.get("location", "")
    path = (folder / location).resolve()
    if not path.is_relative_to(folder):
        raise ValueError(f"weight file {location!r} is outside the model's folder {str(folder)!r}")
    _check_file(path, "weight file")

    size = path.stat().st_size
    offset = int(entries.get("offset", 0))
    length = int(entries.get("length", size - offset))
    if min(offset, length) < 0 or offset + length > size:
        raise ValueError(
            f"weight file {str(path)!r} is truncated: it has {size} bytes, "
            f"and {tensor.name!r} takes {length} from byte {offset}"
        )
    with path.open("rb") as file:
        file.seek(offset)
        tensor.raw_data = file.read(length)
    tensor.data_location = onnx.TensorProto.DEFAULT
    del tensor.external_data[:]
