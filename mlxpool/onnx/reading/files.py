"""Reading an ONNX file and its external weights, with one-line errors for bad files."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError
from onnx import external_data_helper

from .ordering import nodes_within

_LFS_POINTER = b"version https://git-lfs"
_PICKLE = rb"PK\x03\x04.{26,400}/(data\.pkl|data/)|\x80[\x02-\x05]"
_EXPORT = ", and not ONNX: export the model to ONNX first"
# How the files start that people mistake for ONNX models, and what to do about each.
_OTHER_FORMATS = (
    (_PICKLE, f"a PyTorch or pickle file{_EXPORT}"),
    (rb'.{4}\0{4}\{"', f"a safetensors file, which holds only weights{_EXPORT}"),
    (rb"\x89HDF", f"an HDF5 or Keras file{_EXPORT}"),
    (rb".{4}TFL3", f"a TensorFlow Lite file{_EXPORT}"),
    (rb".{4}ORTM", "in onnxruntime's own format: use the .onnx file that it was made from"),
    (rb"PK\x03\x04|\x1f\x8b", "an archive: unpack it first"),
    (rb"(?i)\s*<(!doctype|html)", "a web page: download the raw file"),
)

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
    data = path.read_bytes()
    for kind in (kind for start, kind in _OTHER_FORMATS if re.match(start, data, re.DOTALL)):
        raise ValueError(f"model file {str(path)!r} is {kind}")
    try:
        model = onnx.load_model_from_string(data)
    except DecodeError:
        raise ValueError(damaged) from None
    # A file cut between two fields still parses. The opsets are stored after the graph.
    if not model.graph.output or not model.opset_import:
        raise ValueError(damaged)
    for tensor in _external_tensors(model):
        _read_external(tensor, path)
    return model


def is_pickle(start: bytes) -> bool:
    """Whether a file that starts so was written by `torch.save` or by pickle."""
    return re.match(_PICKLE, start, re.DOTALL) is not None


def _check_file(path: Path, role: str) -> None:
    if not path.exists():
        raise FileNotFoundError(f"{role} {str(path)!r} does not exist")
    if not path.is_file():
        raise ValueError(f"{role} {str(path)!r} is not a regular file")
    with path.open("rb") as file:
        if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
            raise ValueError(f"{role} {str(path)!r} is a Git LFS pointer: run `git lfs pull`")


def _external_tensors(model: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    nodes = nodes_within(node for body in (model.graph, *model.functions) for node in body.node)
    held = (x for node in nodes for each in node.attribute for x in (each.t, *each.g.initializer))
    return filter(external_data_helper.uses_external_data, [*model.graph.initializer, *held])


def _weight_file(location: str, model_path: Path) -> Path:
    folder = model_path.parent.resolve()
    path = (folder / location).resolve()
    # A Hugging Face cache keeps every file in one folder, and links to them under their names.
    blobs = model_path.resolve().parent
    is_cached = model_path.is_symlink() and blobs.name == "blobs" and path.parent == blobs
    stays_inside = not Path(location).is_absolute() and ".." not in Path(location).parts
    if not (path.is_relative_to(folder) or (is_cached and stays_inside)):
        raise ValueError(f"weight file {location!r} is outside the model's folder {str(folder)!r}")
    _check_file(path, "weight file")
    return path


def _read_external(tensor: onnx.TensorProto, model_path: Path) -> None:
    entries = {entry.key: entry.value for entry in tensor.external_data}
    path = _weight_file(entries.get("location", ""), model_path)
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
