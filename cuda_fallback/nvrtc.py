"""A small ctypes binding to NVRTC, NVIDIA's run-time compiler. It needs no GPU."""

import ctypes
import sys
from collections.abc import Sequence
from functools import cache
from pathlib import Path

# Where NVIDIA's wheels, which mlx[cuda13] and mlx[cuda12] install, put the library.
_WHEEL_LIBRARIES = ("nvidia/cu13/lib/libnvrtc.so.13", "nvidia/cuda_nvrtc/lib/libnvrtc.so.12")


class NvrtcError(RuntimeError):
    """NVRTC is missing, or refused a program."""


def _candidates() -> list[str]:
    # The copy that MLX has loaded is the one known to suit this machine's driver.
    mapped = [
        line.split(maxsplit=5)[-1] for line in Path("/proc/self/maps").read_text().splitlines()
    ]
    loaded = [path for path in mapped if Path(path).name.startswith("libnvrtc.so")]
    wheels = [Path(folder, library) for library in _WHEEL_LIBRARIES for folder in sys.path]
    system = [Path(library).name for library in _WHEEL_LIBRARIES]
    return [*loaded[:1], *(str(path) for path in wheels if path.is_file()), *system]


@cache
def library() -> ctypes.CDLL:
    for path in _candidates() if sys.platform == "linux" else []:
        try:
            nvrtc = ctypes.CDLL(path)
        except OSError:
            continue
        # NVRTC opens its builtins by bare name, which finds them only if they are loaded.
        for builtins in Path(path).parent.glob("libnvrtc-builtins.so.*") if "/" in path else []:
            ctypes.CDLL(str(builtins))
        nvrtc.nvrtcGetErrorString.restype = ctypes.c_char_p
        return nvrtc
    raise NvrtcError(
        "libnvrtc was not found. Install 'mlxpool[cuda12]' or 'mlxpool[cuda13]' on Linux."
    )


def _call(function: str, *arguments: object) -> None:
    if status := getattr(library(), function)(*arguments):
        raise NvrtcError(f"{function}: {library().nvrtcGetErrorString(status).decode()}")


def _fetch(what: str, program: ctypes.c_void_p) -> bytes:
    size = ctypes.c_size_t()
    _call(f"nvrtcGet{what}Size", program, ctypes.byref(size))
    buffer = ctypes.create_string_buffer(size.value)
    _call(f"nvrtcGet{what}", program, buffer)
    return buffer.raw


def version() -> tuple[int, int]:
    major, minor = ctypes.c_int(), ctypes.c_int()
    _call("nvrtcVersion", ctypes.byref(major), ctypes.byref(minor))
    return major.value, minor.value


def compile_cubin(source: str, architecture: str, options: Sequence[str] = ()) -> bytes:
    """Machine code for an architecture such as "sm_90". An error carries the compiler's log."""
    program = ctypes.c_void_p()
    _call("nvrtcCreateProgram", ctypes.byref(program), source.encode(), b"pool.cu", 0, None, None)
    flags = [flag.encode() for flag in (f"--gpu-architecture={architecture}", *options)]
    try:
        _call("nvrtcCompileProgram", program, len(flags), (ctypes.c_char_p * len(flags))(*flags))
        return _fetch("CUBIN", program)
    except NvrtcError as error:
        log = _fetch("ProgramLog", program).rstrip(b"\0").decode(errors="replace")
        raise NvrtcError(f"{error}\n{log}") from None
    finally:
        _call("nvrtcDestroyProgram", ctypes.byref(program))
