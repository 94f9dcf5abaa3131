"""Make a Python function a lazy node of MLX's graph, which transforms treat as a custom kernel."""

import ctypes
import functools
from collections.abc import Callable, Sequence
from pathlib import Path

import mlx.core as mx

from .cache import cached
from .toolchain import run_clang

_MLX = Path(mx.__file__).parent
_SOURCE = Path(__file__).parent / "host" / "node.cpp"


class Memory(ctypes.Structure):
    """Where an evaluated array lives. `offset` counts bytes from the start of its allocation."""

    _fields_ = (
        ("address", ctypes.c_void_p),
        ("offset", ctypes.c_long),
        ("allocated", ctypes.c_long),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
    )


# Reads the inputs' memory and fills the outputs', which follows it.
Launch = Callable[[Sequence[Memory]], None]

_Evaluate = ctypes.CFUNCTYPE(
    ctypes.c_bool, ctypes.c_long, ctypes.POINTER(Memory), ctypes.c_void_p, ctypes.c_long
)
# Never emptied: mx.compile may replay a node at any time, and MLX frees nodes on any thread.
_launches: list[Launch] = []


class _Description(ctypes.Structure):
    _fields_ = (
        ("evaluate", _Evaluate),
        ("launch", ctypes.c_long),
        ("name", ctypes.c_char_p),
        ("source", ctypes.c_char_p),
    )


@_Evaluate
def _evaluate(launch: int, memory: Sequence[Memory], error: int, limit: int) -> bool:
    try:
        _launches[launch](memory)
    except BaseException as failure:  # ctypes would print it and carry on
        message = f"{type(failure).__name__}: {failure}".encode("ascii", "replace")[:limit]
        ctypes.memmove(error, message, len(message))
        return False
    return True


def _compile(library: Path) -> None:
    link = (f"-L{_MLX / 'lib'}", f"-Wl,-rpath,{_MLX / 'lib'}", "-lmlx")
    run_clang(
        "-std=c++20", "-shared", "-fPIC", f"-I{_MLX / 'include'}", _SOURCE, *link, "-o", library
    )


@functools.cache
def _library() -> ctypes.PyDLL:
    key = f"{_MLX} {mx.__version__} {_SOURCE.read_text()}"
    return ctypes.PyDLL(cached(key, _compile))


def _native(arrays: Sequence[mx.array]) -> ctypes.Array[ctypes.c_void_p]:
    """The C++ objects inside `arrays`. nanobind keeps each one's offset after Python's header."""
    offsets = (ctypes.c_int32.from_address(id(x) + object.__basicsize__).value for x in arrays)
    addresses = [id(x) + offset for x, offset in zip(arrays, offsets, strict=True)]
    return (ctypes.c_void_p * len(arrays))(*addresses)


def attach(
    launch: Launch, name: str, source: str, inputs: Sequence[mx.array], outputs: Sequence[mx.array]
) -> None:
    """Turn `outputs`, fresh lazy arrays on the wanted stream, into the results of `launch`.

    What `launch` raises comes out of mx.eval as a RuntimeError that starts with the class's name.
    """
    _launches.append(launch)
    description = _Description(_evaluate, len(_launches) - 1, name.encode(), source.encode())
    _library().attach_node(
        ctypes.byref(description),
        _native(inputs),
        ctypes.c_long(len(inputs)),
        _native(outputs),
        ctypes.c_long(len(outputs)),
    )
