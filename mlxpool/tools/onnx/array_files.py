"""The files that `mlxpool run` takes a model's inputs from, and saves its outputs to."""

import os
import tokenize
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from mlxpool.onnx.graph.dtypes import NUMPY_DTYPES, is_floating
from mlxpool.onnx.graph.nodes import Input
from mlxpool.onnx.reading.files import is_pickle
from mlxpool.onnx.running.inputs import describe_inputs, format_shape

_NUMPY_SUFFIXES = (".npy", ".npz")
_DAMAGE = (ValueError, EOFError, OSError, RuntimeError, SyntaxError, TypeError, MemoryError)
_IMAGE_CHANNELS = (1, 3, 4)


def by_input_name(arguments: Sequence[str], names: Sequence[str]) -> dict[str, str]:
    """Pair each ``NAME=VALUE`` with its name, and each bare value with the next input left."""
    paired: dict[str, str] = {}
    pairs = [_split_name(argument, names) for argument in arguments]
    for name, value in sorted(pairs, key=lambda pair: pair[0] is None):
        if name is None:
            name = next((name for name in names if name not in paired), None)
        if name is None:
            raise ValueError(f"{value!r} is one input too many: {describe_inputs(names)}")
        if name not in names:
            raise TypeError(f"unknown input {name!r}: {describe_inputs(names)}")
        if name in paired:
            raise ValueError(f"input {name!r} is given twice")
        paired[name] = value
    return paired


def _split_name(argument: str, names: Sequence[str]) -> tuple[str | None, str]:
    if "=" not in argument or os.path.exists(argument):
        return None, argument
    known = (name for name in names if argument.startswith(f"{name}="))
    name = max(known, key=len, default=argument.partition("=")[0])
    return name, argument[len(name) + 1 :]


def read_inputs(
    arguments: Sequence[str], declared: Sequence[Input], shapes: Mapping[str, Sequence[int]]
) -> dict[str, np.ndarray]:
    """The inputs that files give. `shapes` has the size to bring an image to."""
    inputs = {x.name: x for x in declared}
    names, arrays, singles = list(inputs), dict[str, np.ndarray](), []
    for argument in arguments:
        name, file = _split_name(argument, names)
        bundle = _read_arrays(file) if name is None and _kind(file) == ".npz" else {}
        # np.savez(file, x) stores an array that has no name.
        if not bundle or list(bundle) == ["arr_0"] != names:
            singles.append(argument)
            continue
        for name in bundle.keys() & arrays.keys():
            raise ValueError(f"input {name!r} is given twice")
        arrays.update(bundle)
    for name in arrays.keys() & {_split_name(argument, names)[0] for argument in singles}:
        raise ValueError(f"input {name!r} is given twice")
    remaining = [name for name in names if name not in arrays]
    for name, file in by_input_name(singles, remaining).items():
        if _kind(file) in _NUMPY_SUFFIXES:
            arrays[name] = _one_array(file, name)
        else:
            arrays[name] = _read_image(file, inputs[name], shapes.get(name))
    for name, x in arrays.items():
        sizes = inputs[name].shape if name in inputs else None
        x = arrays[name] = x[None] if sizes and x.ndim == len(sizes) - 1 else x
        if name in shapes and x.shape != tuple(shapes[name]):
            wanted = format_shape(shapes[name])
            raise ValueError(f"input {name!r} has shape {format_shape(x.shape)}, not {wanted}")
    return arrays


def _kind(file: str) -> str:
    """``.npy``, ``.npz`` or another suffix, by the file's first bytes and then by its name."""
    if not os.path.exists(file):
        raise FileNotFoundError(f"input file {file!r} does not exist")
    with open(file, "rb") as stream:
        start = stream.read(512)
    if is_pickle(start):
        raise ValueError(
            f"input file {file!r} is a PyTorch or pickle file: "
            "save the tensor with numpy.save(path, tensor.numpy())"
        )
    return {b"\x93NUM": ".npy", b"PK\x03\x04": ".npz"}.get(start[:4], Path(file).suffix.lower())


def _read_arrays(file: str) -> dict[str, np.ndarray]:
    """The arrays of a .npz file by their names, or that of a .npy file under no name."""
    try:
        with open(file, "rb") as stream:
            loaded = np.load(stream, allow_pickle=False)
            arrays = {"": loaded} if isinstance(loaded, np.ndarray) else dict(loaded)
        return {name: x.astype(x.dtype.newbyteorder("="), copy=False) for name, x in arrays.items()}
    except (*_DAMAGE, AttributeError, zipfile.BadZipFile, zlib.error, tokenize.TokenError):
        raise ValueError(
            f"input file {file!r} is truncated or is not a .npy or .npz file of numbers"
        ) from None


def _one_array(file: str, name: str) -> np.ndarray:
    arrays = _read_arrays(file)
    if name not in arrays and len(arrays) != 1:
        raise ValueError(f"input file {file!r} holds the arrays {list(arrays)}, and not {name!r}")
    return arrays[name] if name in arrays else next(iter(arrays.values()))


def _read_image(file: str, declared: Input, shape: Sequence[int] | None) -> np.ndarray:
    """Floats run from 0 to 1, and integers from 0 to 255."""
    from mlxpool.tools.onnx import images

    rgba = images.read_image(file)
    sizes = list(shape or declared.shape or ("batch", 3, "height", "width"))
    if len(sizes) not in (3, 4):
        raise ValueError(f"input {declared.name!r} takes {format_shape(sizes)}, which is no image")
    is_last = sizes[-1] in _IMAGE_CHANNELS and sizes[-3] not in _IMAGE_CHANNELS
    channels = sizes.pop(-1 if is_last else -3)
    pairs = zip(sizes[-2:], rgba.shape, strict=False)
    size = [own if isinstance(wanted, str) else wanted for wanted, own in pairs]
    pixels = images.with_channels(rgba, 3 if isinstance(channels, str) else channels)
    pixels = images.resized(pixels, size)
    dtype = NUMPY_DTYPES[declared.element_type]
    pixels = (pixels if is_floating(dtype) else np.round(pixels * 255)).astype(dtype)
    return pixels if is_last else np.moveaxis(pixels, -1, 0)


def check_destination(path: Path, output_count: int) -> None:
    """Raises now what saving would raise after the run."""
    if path.suffix.lower() not in _NUMPY_SUFFIXES:
        raise ValueError(f"--output must end in .npy or .npz, got {str(path)!r}")
    if path.suffix.lower() == ".npy" and output_count > 1:
        raise ValueError(f"the model has {output_count} outputs: save them in a .npz file")
    if not path.parent.is_dir():
        raise FileNotFoundError(f"output folder {str(path.parent)!r} does not exist")
    if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise ValueError(f"output file {str(path)!r} cannot be written")


def save_outputs(path: Path, outputs: Mapping[str, np.ndarray]) -> None:
    if path.suffix.lower() == ".npy":
        # Given a name, np.save would add ".npy" to one that ends in ".NPY".
        with path.open("wb") as file:
            np.save(file, next(iter(outputs.values())))
        return
    # np.savez takes names as keywords, so it would mistake an output called "file" for its own.
    with zipfile.ZipFile(path, "w") as archive:
        for name, array in outputs.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array)


def parse_shapes(arguments: Sequence[str], names: Sequence[str]) -> dict[str, tuple[int, ...]]:
    """The shape that each `--shape` gives to an input."""
    shapes = {}
    for name, text in by_input_name(arguments, names).items():
        sizes = text.replace("x", ",").split(",")
        if not all(size.strip().isdecimal() and int(size) < 2**31 for size in sizes):
            raise ValueError(f"--shape needs sizes such as 1,3,224,224, got {text!r}")
        shapes[name] = tuple(map(int, sizes))
    return shapes
